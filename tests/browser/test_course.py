"""The lessons as a student meets them: in the JupyterLab that `make lab` starts."""

import re
import shutil

import pytest

from tests.browser.conftest import Witness
from tests.browser.lab import ROOT, Lab, Server

expect = pytest.importorskip("playwright.sync_api", reason="browser tests need Playwright").expect
pytest.importorskip("jupyterlab", reason="browser tests need JupyterLab")

LESSON = "examples/course/1-the-tape.ipynb"


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    home = tmp_path_factory.mktemp("course")
    for folder in ("examples", "docs"):
        shutil.copytree(ROOT / folder, home / "files" / folder)
    server = Server(home, re.search(r"jupyter lab (.*)", (ROOT / "Makefile").read_text())[1].split())
    page = Witness(browser, server.url).page
    try:
        lab = Lab(page, server)
        lab.start()
        yield lab
    finally:
        page.close()
        server.stop()


def test_a_lesson_has_its_pictures_before_it_is_trusted_and_after_its_kernel_has_gone(lab):
    lab.open_notebook(LESSON)
    output = lab.cell(5).locator(".jp-OutputArea")
    expect(output.locator("img")).to_be_visible()
    assert output.locator("img").evaluate("image => image.naturalWidth") > 0
    assert "Backward" not in output.inner_text()
    expect(lab.page.locator("details pre").first).to_be_hidden()  # a solution

    lab.run(1, 3, 5)
    lab.page.evaluate("""async () => {
        const { context, sessionContext } = jupyterapp.shell.currentWidget;
        for (const cell of context.model.cells) cell.trusted = true;  // as running them all would
        await context.save();
        await sessionContext.shutdown();
    }""")
    lab.start()
    lab.command("docmanager:open", path=LESSON, kernelPreference={"shouldStart": False, "canStart": False})
    output = lab.cell(5).locator(".jp-OutputArea")
    expect(output.locator("output")).to_have_text("step 5 of 9")
    output.get_by_role("button", name="Next").click()
    expect(output.locator("section svg")).to_contain_text("sends 1 to s and 1 to e")
    output.get_by_role("slider").press("End")
    output.get_by_role("button", name="Next").click()
    expect(output.locator("section svg")).to_contain_text("grad 6.517")
    output.get_by_role("slider").press("ArrowDown")
    output.get_by_role("button", name="Back").click()
    expect(output.locator("output")).to_have_text("step 7 of 9")


def test_a_link_out_of_the_examples_opens_its_file(lab):
    lab.command("docmanager:open", path="examples/course/4-graph-breaks.ipynb")
    lab.page.get_by_role("link", name="breaks.md").click()
    lab.page.wait_for_function("jupyterapp.shell.currentWidget?.context?.path === 'docs/breaks.md'")
