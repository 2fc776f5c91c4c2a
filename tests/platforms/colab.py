"""A Colab user's first notebook, on the versions in `.ci/colab.txt`. It installs jitnb, so only `make matrix` runs it.

Colab's own page cannot be had. Notebook 6, which Colab also ships, stands in for it, and draws ipywidgets 7 too.
"""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import time
from importlib import metadata

import nbformat
import pytest
from playwright.sync_api import expect

from tests.browser.conftest import browser  # noqa: F401
from tests.notebook.kernel import ROOT
from tests.ten_line_model import TEN_LINE_MODEL

(INSTALL,) = re.findall(r"`(%pip install [^`]+)`", (ROOT / "README.md").read_text(encoding="utf-8"))
CELLS = {
    "install": INSTALL,
    "setup": """\
%load_ext jitnb
import jitnb, torch
from torch import nn
torch.manual_seed(0)
def noisy(x):
    print("called")
    return x.sin()""",
    "model": TEN_LINE_MODEL,
    "call": "net, x = Net(), torch.randn(4, 8)\nnet(x, 1).sum().backward()",
    "dashboard": "jitnb.dashboard()",
    "recompile": "net(x, 2);",
    "silent": "%%compile\nnoisy(x + 1);",
    "why": "%jitnb why",
    "stepper": "jitnb.step_through('tape', lambda x: x.sin().sum(), torch.ones(2, requires_grad=True))",
    "origin": "print(jitnb.__file__)",
}


def installed():
    return {each.name.lower(): each.version for each in metadata.distributions() if each.name != "jitnb"}


@pytest.fixture
def address(tmp_path):
    """Of the notebook, in a folder that holds the clone, as Colab's /content would."""
    files, token = tmp_path / "content", secrets.token_hex()
    files.mkdir()
    (files / "jitnb").symlink_to(ROOT)
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = [nbformat.v4.new_code_cell(source) for source in CELLS.values()]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), files / "first.ipynb")
    folders = ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(folders, str(tmp_path)) | {"JUPYTER_TOKEN": token, "PYTHONPATH": ""}
    subprocess.run([sys.executable, "-m", "pip", "uninstall", "--quiet", "--yes", "jitnb"], check=True)
    command = [sys.executable, "-m", "notebook", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    with subprocess.Popen(command, env=environment, cwd=files) as server:
        try:
            yield f"http://127.0.0.1:{port_of(server, tmp_path)}/notebooks/first.ipynb?token={token}"
        finally:
            server.terminate()


def port_of(server, folder):
    while server.poll() is None:
        with contextlib.suppress(StopIteration, ValueError):
            return json.loads(next(folder.glob("nbserver-*.json")).read_text())["port"]
        time.sleep(0.1)
    raise RuntimeError("Notebook did not start")


def test_the_first_notebook(browser, address):  # noqa: F811
    page, errors, before = browser.new_page(), [], installed()
    page.set_default_timeout(300_000)
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.goto(address)
    page.wait_for_function("() => window.Jupyter?.notebook?.kernel?.info_reply?.status && !!Jupyter.WidgetManager")

    def run(name):
        index = list(CELLS).index(name)
        page.evaluate("i => Jupyter.notebook.get_cell(i).execute()", index)
        page.wait_for_function("i => Number.isInteger(Jupyter.notebook.get_cell(i).input_prompt_number)", arg=index)
        output = page.locator(".cell").nth(index).locator(".output")
        assert output.locator(".output_error").all_inner_texts() == []
        return output

    expect(run("install")).to_contain_text("Successfully installed jitnb")
    assert installed() == before
    run("setup")
    card = run("model").locator(".jitnb-card")
    run("call")
    expect(card).to_contain_text("2 breaks")

    board = run("dashboard")
    board.get_by_role("tab", name="Breaks").click()
    expect(board.get_by_role("tabpanel")).to_contain_text('In[3]:8 print("shape", h.shape)')
    board.get_by_role("tab", name="Kernels").click()
    board.locator("tr", has_text="generated").first.get_by_role("button").first.click()
    board.get_by_role("button", name="assembly").click()  # this one has to be asked of the kernel
    expect(board.locator(".jitnb-listing")).to_contain_text(re.compile(r"\bretq?\b"))
    board.get_by_role("tab", name="Recompiles").click()
    run("recompile")
    expect(board.locator(".jitnb-change")).to_have_text(["k 1 → 2"])
    expect(card).to_contain_text("1 recompile")

    silent = run("silent")
    expect(silent).to_contain_text("called")
    expect(silent.locator(".output_result")).to_have_count(0)
    expect(run("why")).to_contain_text("In[2]:6")  # a plain cell, which began before jitnb was loaded
    expect(run("stepper").get_by_role("slider")).to_be_visible()
    expect(run("origin")).to_contain_text(sys.prefix)
    assert errors == []
