"""Steps that differ only in their buffers share their code, and no others do."""

import pytest
import torch

import jitnb
from jitnb.backends.cpu import modules
from jitnb.loops.ir import Apply, Axis, Buffer, Constant, Index, Kernel, Load, Lookup, Store
from jitnb.loops.likeness import likeness

ROW = Axis("i", 4)
EACH = Index(((ROW, 1),), 0)


def buffer(dtype=torch.float32, length=4):
    return Buffer("any", dtype, length, torch.device("cpu"))


def kernel(number=0.0, op="add", length=4, in_place=False, place=EACH):
    source, picks = buffer(length=length), Load(buffer(torch.int64), place, None)
    gathered = Load(source, Index(((Lookup(picks), 1),), 0), None)
    value = Apply(op, (gathered, Constant(number, torch.float32)), torch.float32)
    return Kernel((ROW,), (), (Store(source if in_place else buffer(), EACH, value),), name=str(id(source)))


def test_like_kernels_have_one_pattern_and_their_own_buffers():
    first, second = likeness(kernel()), likeness(kernel())
    assert first.pattern == second.pattern
    assert len({*first.buffers, *second.buffers}) == 6


@pytest.mark.parametrize(
    "change", [{"number": -0.0}, {"op": "mul"}, {"length": 5}, {"in_place": True}, {"place": Index(((ROW, -1),), 3)}]
)
def test_any_other_difference_shows(change):
    assert likeness(kernel(**change)).pattern != likeness(kernel()).pattern


def test_code_is_written_for_one_of_several_like_layers(monkeypatch):
    written, write = [], modules.step_module
    monkeypatch.setattr(modules, "step_module", lambda *step: written.append(step) or write(*step))
    layers = [each for _ in range(4) for each in (torch.nn.Linear(9, 9), torch.nn.LayerNorm(9))]
    model, x = torch.nn.Sequential(*layers), torch.randn(5, 9)
    with torch.no_grad():
        torch.testing.assert_close((compiled := jitnb.compile(model))(x), model(x))
    assert len(jitnb.report(compiled).to_dict()["kernels"]) == 8 and len(written) == 2


def test_code_is_written_once_for_the_passes_of_a_loop_over_slices(monkeypatch):
    def function(xs, weight):
        return torch.stack([(x @ weight + x).softmax(1) for x in xs])

    written, write = [], modules.step_module
    monkeypatch.setattr(modules, "step_module", lambda *step: written.append(step) or write(*step))
    arguments = torch.randn(6, 5, 9, dtype=torch.float64), torch.randn(9, 9, dtype=torch.float64)
    torch.testing.assert_close((compiled := jitnb.compile(function))(*arguments), function(*arguments))
    assert len(jitnb.report(compiled).to_dict()["kernels"]) == 12 and len(written) == 2
