"""A 12-layer transformer, really compiled, must stay usable when drawn."""

import itertools

import pytest
import torch
from torch import nn

import jitnb
from jitnb.capture import limits
from jitnb.reporting import files

expect = pytest.importorskip("playwright.sync_api", reason="browser tests need Playwright").expect


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU())

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        weights = (q @ k.T).softmax(-1)
        return x + self.mlp(weights @ v)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(8) for _ in range(12)))

    def forward(self, x):
        return self.blocks(x).sum()


@pytest.fixture(scope="module")
def report(browser):
    torch.manual_seed(0)
    model = jitnb.compile(Transformer())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "REPEATED_BLOCKS", 100)  # so that all the blocks are in one graph
        model(torch.randn(4, 8)).backward()
    assert len(jitnb.report(model).to_dict()["nodes"]) > 1000
    return jitnb.report(model)


@pytest.fixture
def board(page, report, tmp_path):
    page.goto(report.save(tmp_path / "report.html").as_uri())
    return page


def test_it_starts_folded_by_layer_and_unfolds(board):
    titles = board.locator(".jitnb-box-group text:first-of-type")
    expect(titles).to_have_text([f"+ blocks.{layer}" for layer in range(12)])
    board.get_by_role("option", name="blocks.1:").click()
    expect(titles.filter(has_text="blocks.1.mlp")).to_have_count(1)
    board.get_by_role("button", name="Fold blocks.1").click()
    expect(titles).to_have_count(12)


def test_a_kernel_and_its_nodes_inside_a_folded_layer_lead_to_each_other(page, report, tmp_path):
    """The kernel is one of several that write the parts of a concatenation, so it shares a node with others."""
    facts = report.to_dict()
    kernels = [row for row in facts["kernels"] if row["phase"] == "backward"]
    later = itertools.pairwise(kernels[len(kernels) // 2 :])
    chosen = next(row for row, following in later if row["nodes"][-1] == following["nodes"][-1])
    for row in facts["kernels"]:
        row["seconds"] = 0.5 if row is chosen else 1.0  # so that it ranks behind the others, and past the first page
    board, name = page, chosen["name"]
    board.goto(files.write(facts, tmp_path / "report.html").as_uri())
    board.get_by_role("tab", name="Kernels").click()
    board.get_by_label("One row for a kernel").uncheck()
    board.get_by_role("button", name="Show more").click()
    board.get_by_role("button", name=name, exact=True).click()
    board.locator(".jitnb-inspector .jitnb-chips button").last.click()
    expect(board.locator('[data-stage="backward"] [aria-selected="true"]')).to_be_in_viewport()
    board.get_by_role("tab", name="Kernels").click()
    board.get_by_label("One row for a kernel").uncheck()
    expect(board.locator('tr[data-lit="true"]').filter(has=board.get_by_title(name, exact=True))).to_have_count(1)


def test_unfolded_it_draws_only_what_is_near_and_no_boxes_overlap(board):
    board.get_by_role("tab", name="Autograd").click()
    backward = board.locator('[data-stage="backward"]')
    backward.get_by_role("button", name="Unfold all").click()
    backward.get_by_role("listbox").press("End")
    last = backward.locator('[data-cursor="true"]')
    expect(last).to_be_in_viewport()
    boxes = backward.locator(".jitnb-box rect").evaluate_all("all => all.map(box => box.getBoundingClientRect())")
    assert 0 < len(boxes) < int(last.get_attribute("aria-setsize")) / 4
    for a, b in itertools.combinations(boxes, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
