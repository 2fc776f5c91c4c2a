"""Time and memory along a model's tree, from the real compiler."""

import re

import pytest
import torch
from torch import nn

import jitnb
from jitnb.capture import limits
from jitnb.reporting import text, views
from jitnb.reporting.modules import Folding


class Block(nn.Module):
    def __init__(self, talks):
        super().__init__()
        self.attn, self.mlp, self.talks = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh()), talks

    def forward(self, x):
        x = self.attn(x).sin()
        if self.talks:
            print(end="")
        return self.mlp(x)


class Net(nn.Module):
    def __init__(self, layers, talks=False):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block(talks) for _ in range(layers)), nn.Linear(8, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def trained(model, *batches):
    jitnb.reset()
    compiled = jitnb.compile(model, backend="reference")
    for batch in batches:
        compiled(torch.ones(batch, 8, requires_grad=True)).sum().backward()
    facts = jitnb.report(compiled).to_dict()
    return facts, {row["module"]: row for row in facts["modules"]}


@pytest.mark.breaks("print")
def test_layers_are_folded_and_paths_hold_across_a_break():
    facts, modules = trained(Net(2, talks=True), 4)
    assert {"", "blocks", "blocks.0-1", "blocks.0-1.attn", "blocks.0-1.mlp", "blocks.0-1.mlp.0", "head"} <= set(modules)
    assert set(modules) <= {"", "blocks", "head"} | {path for path in modules if path.startswith("blocks.0-1")}
    block = modules["blocks.0-1"]
    assert (block["kind"], block["repeats"], block["breaks"]) == ("Block", 2, 1)
    assert block["python_seconds"] == facts["breaks"][0]["seconds"] and 0 < block["backward_seconds"] < block["seconds"]
    assert modules[""]["seconds"] == pytest.approx(sum(row["seconds"] for row in facts["kernels"] + facts["overheads"]))
    attention = [row["seconds"] for row in facts["kernels"] if row["module"] == "blocks.0-1.attn"]
    assert len(attention) >= 6 and modules["blocks.0-1.attn"]["seconds"] == pytest.approx(sum(attention))
    assert re.search(r"blocks.0-1 .* Block x2 +1 break", text.tables(facts, views.modules))


def test_layers_that_share_their_code_each_keep_their_memory(monkeypatch):
    monkeypatch.setattr(limits, "REPEATED_BLOCKS", 3)
    _, inlined = trained(Net(3), 4)
    monkeypatch.setattr(limits, "MULTIPLICATIONS_WORTH_A_REGION", 0)
    facts, shared = trained(Net(3), 4)
    assert len(facts["regions"]) == 3 and shared["blocks.0-2.attn"]["seconds"] > 0
    assert shared["blocks.0-2.attn"]["saved_bytes"] == inlined["blocks.0-2.attn"]["saved_bytes"] == 3 * 4 * 8 * 4


def test_saved_bytes_are_those_of_the_largest_call_and_say_so():
    fixed, at_once = trained(Net(1), 256)
    facts, modules = trained(Net(1), 2, 4, 256, 3)
    assert modules[""]["saved_bytes"] == at_once[""]["saved_bytes"] > 0
    assert views.saved_totals(facts["graphs"]) == views.saved_totals(fixed["graphs"])
    assert "largest sizes so far: n = 256" in text.tables(facts, views.autograd)


@pytest.mark.parametrize(
    ("classes", "folded"),
    [
        ({"0": "Linear", "1": "ReLU", "2": "Linear"}, ["0", "1", "2"]),
        ({"0": "Linear", "1": "ReLU", "2": "Linear", "4": "Linear"}, ["0,2,4", "1", "0,2,4", "0,2,4"]),
        ({"h.0": "A", "h.0.a": "B", "h.1": "A", "h.2": "C"}, ["h.0-1", "h.0-1.a", "h.0-1", "h.2"]),
    ],
)
def test_only_layers_that_are_alike_are_folded(classes, folded):
    assert list(map(Folding(classes).fold, classes)) == folded


def test_the_kernel_of_one_piece_of_a_cat_names_only_that_pieces_nodes():
    x = torch.ones(300)
    compiled = jitnb.compile(lambda x: torch.cat([x.sin(), x[1:].cos(), x[2:].exp(), x[3:].tanh(), x[4:].neg()]))
    compiled(x)
    kernels = jitnb.report(compiled).to_dict()["kernels"]
    assert [len({"sin", "cos", "exp", "tanh", "neg"} & set(each["nodes"])) for each in kernels] == [1] * 5
