"""A notebook in a real JupyterLab, with a real kernel and the real compiler."""

import json
import re

import nbformat
import pytest

from tests.browser.lab import ROOT
from tests.ten_line_model import TEN_LINE_MODEL

expect = pytest.importorskip("playwright.sync_api", reason="browser tests need Playwright").expect

CELLS = {
    "setup": """\
%load_ext jitnb
import ipywidgets, jitnb, time, torch
from torch import nn
torch.manual_seed(0);""",
    "model": TEN_LINE_MODEL,
    "call": "net, x = Net(), torch.randn(4, 8)\nnet(x, 1).sum().backward()",
    "dashboard": "jitnb.dashboard()",
    "recompile": "net(x, 2);",
    "views": """\
breaks, source = jitnb.dashboard(view="breaks"), jitnb.dashboard(view="source")
ipywidgets.jslink((breaks, "selection"), (source, "selection"))
ipywidgets.HBox([breaks, source])""",
    "busy": """\
import contextlib, io, os
with contextlib.redirect_stdout(io.StringIO()):
    while not os.path.exists("stop"):
        net(x, 1)
        time.sleep(0.001)""",
    "save": 'jitnb.report().save("net.jitnb.json");',
    "loop": """\
%%compile --backend eager
import helpers
for i in range(30):
    y = x.sin()
    if y.sum() > 0: y = y + 1
    z = helpers.act(y)""",
    "twin": "if False:\n    if y.sum() > 0: y = y + 1",
}
AT = {name: index for index, name in enumerate(CELLS)}


@pytest.fixture(scope="module")
def first_run(running_lab):
    lab, _ = running_lab
    lab.server.write_notebook("net.ipynb", CELLS.values())
    (lab.server.files / "helpers.py").write_text("def act(t):\n    t.tolist()\n    return t * 2\n")
    lab.open_notebook("net.ipynb")
    lab.run(AT["setup"], AT["model"], AT["call"], AT["dashboard"])


@pytest.fixture
def notebook(first_run, lab):
    lab.open_notebook("net.ipynb")
    return lab


def test_the_card_and_every_view(notebook):
    expect(notebook.cell(AT["model"]).locator(".jitnb-card")).to_contain_text("2 breaks")
    board = notebook.cell(AT["dashboard"])
    for tab, text in {
        "Source": "self.a(x).sigmoid()",
        "Breaks": 'In[2]:8 print("shape", h.shape)',
        "Recompiles": "first compile",
        "Guards": "float32",
        "Modules": "Linear",
        "Autograd": "gradient",
        "Verdict": "Compiled in",
        "Kernels": "generated",
    }.items():
        board.get_by_role("tab", name=tab).click()
        expect(board.get_by_role("tabpanel")).to_contain_text(text)
    board.locator("tr", has_text="generated").first.get_by_role("button").first.click()
    board.get_by_role("button", name="assembly").click()  # this one has to be asked of the kernel
    expect(board.locator(".jitnb-listing")).to_contain_text(re.compile(r"\bretq?\b"))


def test_arrows_stay_in_the_dashboard(notebook):
    board = notebook.cell(AT["dashboard"])
    board.get_by_role("tab", name="Source").click()
    board.locator(".jitnb-line", has_text="sigmoid").click()
    notebook.page.keyboard.press("ArrowDown")
    expect(board.locator('.jitnb-line[data-lit="true"]')).to_contain_text("print")
    expect(board).to_have_class(re.compile("jp-mod-active"))


def test_ctrl_s_saves_and_escape_leaves_the_dashboard(notebook):
    page, board = notebook.page, notebook.cell(AT["dashboard"])
    board.get_by_role("tab", name="Source").click()
    page.keyboard.press("a")  # in the notebook, this would add a cell
    assert page.evaluate("jupyterapp.shell.currentWidget.context.model.dirty")
    page.keyboard.press("Control+s")
    page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")
    assert len(nbformat.read(notebook.server.files / "net.ipynb", 4).cells) == len(CELLS)
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowDown")
    expect(notebook.cell(AT["dashboard"] + 1)).to_have_class(re.compile("jp-mod-active"))


def test_a_recompile_from_another_cell_arrives(notebook):
    board, model = notebook.cell(AT["dashboard"]), notebook.cell(AT["model"])
    board.get_by_role("tab", name="Recompiles").click()
    expect(board.get_by_role("tabpanel")).to_contain_text("Nothing has recompiled")
    notebook.run(AT["recompile"])
    expect(board.locator(".jitnb-change")).to_have_text(["k 1 → 2"])
    expect(model.locator(".jitnb-card")).to_contain_text("1 recompile")
    expect(model.locator(".jitnb-gutter .jitnb-mark-recompile").first).to_be_visible()


def test_counts_move_while_a_cell_runs(notebook):
    summary = notebook.cell(AT["dashboard"]).locator(".jitnb-summary")
    notebook.start_running(AT["busy"])
    try:
        expect(summary).to_contain_text(re.compile(r"\d\d calls"))
    finally:
        (notebook.server.files / "stop").touch()


def test_gutter_marks_explain_and_follow_edits(notebook):
    page, model = notebook.page, notebook.cell(AT["model"])
    marks, underlines = model.locator(".jitnb-gutter .jitnb-mark-break"), model.locator(".jitnb-underline-break")
    expect(marks).to_have_count(2)
    marks.first.hover()
    expect(page.get_by_role("tooltip")).to_contain_text(re.compile("Graph break: .*print"))

    source = CELLS["model"]
    notebook.set_source(
        AT["model"], source.replace("class", "# moved\nclass").replace('print("shape", h.shape)', "pass")
    )
    expect(underlines).to_have_text(["if h.sum().item() > 0:"])
    notebook.set_source(AT["model"], source)
    expect(marks).to_have_count(2)


def test_the_side_panel_leads_to_the_line(notebook):
    notebook.page.evaluate("jupyterapp.shell.activateById('jitnb-panel')")
    notebook.page.locator(".jitnb-finding", has_text="Graph break, line 9").click()
    expect(notebook.cell(AT["model"]).locator(".cm-content")).to_be_focused()
    assert (
        notebook.page.evaluate("jupyterapp.shell.currentWidget.content.activeCell.editor.getCursorPosition().line") == 8
    )


def test_views_fit_in_a_layout_and_link(notebook):
    notebook.run(AT["views"])
    boards = notebook.cell(AT["views"]).locator(".jitnb-board")
    boards.first.get_by_role("button", name="In[2]:9").click()
    expect(boards.last.locator('.jitnb-line[data-lit="true"]')).to_contain_text("if h.sum()")
    left, right = (board.bounding_box() for board in boards.all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"] + 1


def test_it_follows_the_theme(notebook):
    board = notebook.cell(AT["dashboard"]).locator(".jitnb-board")
    notebook.set_theme("Dark")
    expect(board).to_have_css("background-color", "rgb(33, 33, 33)")
    notebook.set_theme("Light")
    expect(board).to_have_css("background-color", "rgb(255, 255, 255)")


def test_the_viewer_opens_saved_reports_and_refuses_others(notebook):
    notebook.run(AT["save"])
    notebook.command("docmanager:open", path="net.jitnb.json")
    expect(notebook.page.locator(".jitnb-viewer .jitnb-summary")).to_contain_text("Net.forward")
    (notebook.server.files / "other.jitnb.json").write_text("{not json")
    notebook.command("docmanager:open", path="other.jitnb.json")
    expect(notebook.page.locator(".jitnb-viewer").get_by_role("alert")).to_contain_text("not a report")


def test_after_a_fix_the_card_the_marks_the_panel_and_the_dashboard_agree(notebook):
    page, loop, board = notebook.page, notebook.cell(AT["loop"]), notebook.cell(AT["dashboard"])
    underlines, findings = loop.locator(".jitnb-underline-break"), page.locator(".jitnb-finding")
    page.evaluate("jupyterapp.shell.activateById('jitnb-panel')")
    notebook.run(AT["twin"], AT["loop"])
    expect(underlines).to_have_text(["if y.sum() > 0: y = y + 1", "z = helpers.act(y)"])
    expect(findings.filter(has_text="helpers.act(y)")).to_contain_text("helpers.py:2 t.tolist()")

    notebook.set_source(AT["loop"], CELLS["loop"].replace("    if y.sum() > 0: y = y + 1\n", ""))
    expect(findings.filter(has_text="line since edited")).to_have_count(1)
    expect(notebook.cell(AT["twin"]).locator(".jitnb-mark")).to_have_count(0)
    notebook.run(AT["loop"])
    expect(findings.filter(has_text="y.sum()")).to_have_count(0)
    expect(underlines).to_have_text(["z = helpers.act(y)"])
    gain = re.compile("version 2 against 1: .* 1 break, was 2")
    expect(loop.locator(".jitnb-card")).to_contain_text(gain)
    expect(board.locator(".jitnb-news")).to_contain_text(gain)
    for view in ("Breaks", "Source"):
        board.get_by_role("tab", name=view).click()
        expect(board.get_by_role("tabpanel")).to_contain_text("t.tolist()")
        expect(board.get_by_role("tabpanel")).not_to_contain_text("y.sum()")
    board.get_by_role("tab", name="Verdict").click()
    board.get_by_text("Earlier versions (1)").click()
    expect(board.get_by_role("table", name="Versions").locator("td:first-child")).to_have_text(
        ["2, current", "1, earlier"]
    )


def test_a_saved_notebook_needs_no_kernel(notebook):
    notebook.command("docmanager:save")
    saved = nbformat.read(notebook.server.files / "net.ipynb", 4)
    del saved.cells[AT["dashboard"] :]  # no widget outlives its kernel
    stored = json.loads((ROOT / "tests/reporting/sample-v1.card.json").read_text())
    old = nbformat.v4.new_output("display_data", {"text/plain": "a card"}, metadata=stored)
    saved.cells[0] = nbformat.v4.new_code_cell(TEN_LINE_MODEL, execution_count=3, outputs=[old])
    nbformat.write(saved, notebook.server.files / "copy.ipynb")
    notebook.command("docmanager:open", path="copy.ipynb", kernelPreference={"shouldStart": False, "canStart": False})
    expect(notebook.cell(0)).to_contain_text("a card")
    expect(notebook.cell(0).locator(".jitnb-gutter .jitnb-mark-break")).to_have_count(2)
    model = notebook.cell(AT["model"])
    model.scroll_into_view_if_needed()
    expect(model.locator(".jitnb-card")).to_contain_text("2 breaks")
    expect(model.locator(".jitnb-gutter .jitnb-mark-break")).to_have_count(2)
    assert notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session") is None


def test_a_dashboard_whose_kernel_has_gone_says_so(notebook):
    board = notebook.cell(AT["dashboard"])
    board.get_by_role("tab", name="Kernels").click()
    board.locator("tr", has_text="generated").first.get_by_role("button").first.click()
    notebook.page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.shutdown() }")
    expect(board.get_by_role("status")).to_contain_text("The kernel has stopped")
    board.get_by_role("button", name="llvm").click()
    expect(board.locator(".jitnb-detail")).to_contain_text("There is no kernel to make the llvm")
