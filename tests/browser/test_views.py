"""The dashboard's views, as a saved page shows them. The journal is hand-made, so every figure is known."""

import json
import re
from pathlib import Path

import pytest

from jitnb.reporting import Report, load_report
from tests.reporting.records import ten_line_model, training_step

expect = pytest.importorskip("playwright.sync_api", reason="browser tests need Playwright").expect

TABS = ["Source", "Breaks", "Recompiles", "Guards", "Modules", "Kernels", "Autograd", "Verdict"]
LIT = '[data-lit="true"]'


@pytest.fixture
def report():
    units = [ten_line_model(), training_step()]
    return Report(lambda: units)


@pytest.fixture
def board(page, report, tmp_path):
    page.goto(report.save(tmp_path / "report.html").as_uri())
    return page


def turn_to(page, name):
    page.get_by_role("tab", name=name).click()


def column(page, table, index):
    return page.get_by_role("table", name=table).locator(f"tbody td:nth-child({index})")


def test_breaks_rank_by_cost_and_then_sort_and_filter(page, tmp_path):
    unit = ten_line_model()
    unit.breaks[1].seconds = 1e-4  # the later line is the dearer
    page.goto(Report(lambda: [unit]).save(tmp_path / "report.html").as_uri())
    turn_to(page, "Breaks")
    lines = column(page, "Graph breaks", 1)
    expect(lines).to_contain_text(["In[3]:9", "In[3]:8"])
    page.get_by_role("button", name="Cost").click()
    expect(lines).to_contain_text(["In[3]:8", "In[3]:9"])
    page.get_by_label("Filter").fill("torch.where")
    expect(lines).to_have_text(["In[3]:9 if h.sum().item() > 0:"])


def test_line_node_and_kernel_lead_to_each_other(board):
    board.locator(".jitnb-line", has_text="self.a(x).sigmoid()").click()
    expect(board.locator(f".jitnb-box{LIT}")).to_contain_text(["addmm", "h = sigmoid"])
    board.get_by_role("option", name="h = aten.sigmoid").click()
    board.locator(".jitnb-inspector").get_by_role("button", name="sigmoid 6.00 µs").click()
    expect(board.locator(f"tr{LIT}")).to_contain_text(["sigmoid"])
    expect(board.locator(".jitnb-detail")).to_contain_text("Why fusion stopped: a break")
    expect(board.locator(".jitnb-listing")).to_contain_text("out[i] = sigmoid(x[i])")
    board.locator(".jitnb-detail").get_by_role("button", name="In[3]:7").click()
    expect(board.locator(f".jitnb-line{LIT}")).to_contain_text(["self.a(x).sigmoid()"])


def test_one_function_can_be_shown_and_its_kernels_add_up(board):
    turn_to(board, "Kernels")
    board.get_by_label("Function").select_option(label="step")
    expect(column(board, "Kernels", 7)).to_have_text(["210 ms", "200 ms", "40.0 ms", "30.0 ms", "20.0 ms", "20.0 ms"])
    expect(board.locator("tfoot")).to_contain_text("520 ms")


def test_recompiles_guards_and_verdict(board):
    turn_to(board, "Recompiles")
    expect(column(board, "Compiles", 3)).to_have_text(["first compile", "changed input", "edit"])
    expect(column(board, "Compiles", 7)).to_have_text(["300 ms", "100 ms", "600 ms"])
    expect(board.locator(".jitnb-change").first).to_have_text("k 1 → 2")
    turn_to(board, "Guards")
    expect(column(board, "Guards", 1)).to_have_text(["V1", "V2", "V3", "V1"])
    expect(column(board, "Guards", 4)).to_contain_text(["x is float32", "k is 1", "k is an int", "tag is"])
    expect(column(board, "Guards", 4).first).not_to_contain_text("print")
    board.get_by_label("routine").check()
    expect(column(board, "Guards", 4).first).to_contain_text("print is unchanged")
    turn_to(board, "Verdict")
    expect(board.locator(".jitnb-verdict")).to_contain_text(["Not measured", "167 more calls to repay"])


def test_the_icicle_leads_from_the_model_down_to_a_kernel(board):
    turn_to(board, "Modules")
    board.get_by_label("Function", exact=True).select_option(label="step")
    box = lambda name: board.locator(".jitnb-icicle").get_by_role("button", name=re.compile(f"^{name}"))
    width = lambda name: box(name).bounding_box()["width"] / box("step").bounding_box()["width"]
    assert (width("layers.0-1: 480 ms"), width("attn: 410 ms")) == pytest.approx((48 / 52, 41 / 52), abs=0.01)
    box("attn").click()
    expect(box("act")).to_have_count(0)
    assert width("∂ mm: 210 ms") == pytest.approx(21 / 41, abs=0.01)
    box("step").click()
    board.get_by_role("button", name="memory").click()
    expect(box("attn")).to_contain_text("262 kB")
    board.get_by_role("button", name="backward", exact=True).first.click()
    box("∂ mm").click()
    expect(board.locator(f"tr{LIT}")).to_contain_text(["backward"])
    board.get_by_label("Filter").fill("attn")
    expect(column(board, "Kernels", 1)).to_have_text(["mm", "mm"])


@pytest.mark.parametrize("width", [420, 800])
def test_the_column_that_ranks_a_table_is_in_view(board, width):
    board.set_viewport_size({"width": width, "height": 600})
    for view, title in {"Breaks": "Cost", "Modules": "Time", "Kernels": "Time", "Autograd": "Memory"}.items():
        turn_to(board, view)
        heading = board.locator('th[aria-sort="descending"]')
        expect(heading).to_have_text(title)
        box, frame = heading.bounding_box(), board.locator(".jitnb-table").first.bounding_box()
        assert frame["x"] <= box["x"] and box["x"] + box["width"] <= frame["x"] + frame["width"] <= width


def test_forward_and_backward_are_linked_on_hover(board):
    turn_to(board, "Autograd")
    forward, backward = (board.locator(f'[data-stage="{stage}"]') for stage in ("forward", "backward"))
    forward.get_by_role("option", name="y = aten.tanh").hover()
    expect(backward.locator(f".jitnb-box{LIT}")).to_contain_text(["recomputed", "tanh_backward"])
    backward.get_by_role("option", name="aten.mm").hover()
    expect(forward.locator(f".jitnb-box{LIT}")).to_contain_text(["h = mm"])
    expect(column(board, "Saved tensors", 5)).to_have_text(["y", "h"])


def test_the_keyboard_is_enough(board):
    board.get_by_role("tab", name="Source").focus()
    for key in ("ArrowLeft", "Home", "Tab", "ArrowDown"):
        board.keyboard.press(key)
    expect(board.locator(f".jitnb-line{LIT}")).to_contain_text(["sigmoid"])
    canvas = board.get_by_role("listbox")
    canvas.focus()
    width = float(canvas.locator("svg").get_attribute("width"))
    for key in ("ArrowDown", "Enter", "+"):
        board.keyboard.press(key)
    expect(board.locator(".jitnb-inspector")).to_contain_text("h = aten.sigmoid(addmm)")
    assert float(canvas.locator("svg").get_attribute("width")) > width


def rewrite_data(path, change):
    before, tag, rest = path.read_text().partition('id="jitnb-data">')
    data, end, after = rest.partition("</script>")
    path.write_text(before + tag + json.dumps(change(json.loads(data))).replace("<", "\\u003c") + end + after)
    return path.as_uri()


def test_every_text_stays_text(page, report, tmp_path):
    markup = '"><u class="stray">x</u>'
    names = {"format", "id", "function_id", "graph", "stage", "op", "kernel", "variant"}  # these must still match

    def taint(value, key=""):
        if isinstance(value, dict):
            return {name: taint(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [taint(item, key) for item in value]
        return value + markup if isinstance(value, str) and key not in names else value

    page.goto(rewrite_data(report.save(tmp_path / "report.html"), taint))
    page.locator(".jitnb-line").nth(1).click()
    for name in TABS:
        turn_to(page, name)
        for summary in page.locator("summary").all():
            summary.click()
        expect(page.get_by_role("tabpanel")).to_contain_text(markup)
        assert page.locator(".stray").count() == 0


def test_the_viewer_refuses_what_load_report_refuses(page, report, tmp_path):
    def first_row(table, **columns):
        return lambda facts: facts | {table: [facts[table][0] | columns]}

    for damage, message in [
        (lambda facts: facts | {"version": 3}, "format version 3"),
        (lambda facts: facts | {"version": "1"}, "no version number"),
        (lambda facts: facts | {"format": "other"}, 'no "format"'),
        (lambda facts: facts | {"kernels": None}, "no list .kernels"),
        (lambda facts: facts | {"lines": [{}]}, r"lines\[0\] has no"),
        (first_row("functions", calls="3"), r"functions\[0\].calls cannot be"),
        (first_row("functions", calls=True), r"functions\[0\].calls cannot be"),
        (first_row("graphs", phases={"capture": None}), r"graphs\[0\].phases.capture cannot be"),
        (first_row("recompiles", changes=[{"name": "k"}]), r"changes\[0\] has no .old"),
    ]:
        page.goto(rewrite_data(report.save(tmp_path / "report.html"), damage))
        expect(page.get_by_role("alert")).to_contain_text(re.compile(message))
        with pytest.raises(ValueError, match=message):
            load_report(tmp_path / "report.html")


def test_a_report_of_version_1_is_drawn(page, report, tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "reporting/sample-v1.jitnb.json").read_text())
    page.goto(rewrite_data(report.save(tmp_path / "report.html"), lambda _: stored))
    for name, text in zip(
        TABS, ["sigmoid", "print", "k 1", "float32", "no module", "mm", "262 kB", "1.9x"], strict=True
    ):
        turn_to(page, name)
        expect(page.get_by_role("tabpanel")).to_contain_text(text)
