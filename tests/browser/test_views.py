"""The dashboard's views, as a saved page shows them. The journal is hand-made, so every figure is known."""

import json

import pytest

from jitnb.reporting import Report
from tests.reporting.records import ten_line_model, training_step

expect = pytest.importorskip("playwright.sync_api", reason="browser tests need Playwright").expect

TABS = ["Source", "Breaks", "Recompiles", "Guards", "Kernels", "Autograd", "Verdict"]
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
    expect(column(board, "Kernels", 6)).to_have_text(["210 ms", "200 ms", "40.0 ms", "30.0 ms", "20.0 ms", "20.0 ms"])
    expect(board.locator("tfoot")).to_contain_text("520 ms")


def test_recompiles_guards_and_verdict(board):
    turn_to(board, "Recompiles")
    expect(column(board, "Compiles", 3)).to_have_text(["first compile", "changed input", "first compile", "edit"])
    expect(board.locator(".jitnb-change").first).to_have_text("k 1 → 2")
    turn_to(board, "Guards")
    expect(column(board, "Guards", 1)).to_have_text(["x", "k", "tag"])
    board.get_by_label("routine").check()
    expect(column(board, "Guards", 1)).to_have_text(["x", "print", "k", "tag"])
    turn_to(board, "Verdict")
    expect(board.locator(".jitnb-verdict")).to_contain_text(["Not measured", "167 more calls to repay"])


def test_forward_and_backward_are_linked_on_hover(board):
    turn_to(board, "Autograd")
    forward, backward = (board.locator(f'[data-stage="{stage}"]') for stage in ("forward", "backward"))
    forward.get_by_role("option", name="y = aten.tanh").hover()
    expect(backward.locator(f".jitnb-box{LIT}")).to_contain_text(["recomputed", "tanh_backward"])
    backward.get_by_role("option", name="aten.mm").hover()
    expect(forward.locator(f".jitnb-box{LIT}")).to_contain_text(["h = mm"])
    expect(column(board, "Saved tensors", 4)).to_have_text(["y", "h"])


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


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": "other"}, 'no "format"'),
        ({"kernels": None}, 'no list "kernels"'),
        ({"lines": [{}]}, "cannot be drawn"),
    ],
)
def test_a_damaged_report_says_so(page, report, tmp_path, damage, message):
    page.goto(rewrite_data(report.save(tmp_path / "report.html"), lambda facts: facts | damage))
    expect(page.get_by_role("alert")).to_contain_text(message)
