"""A segment that runs often skips the guards whose memory is unchanged, and still notices every change."""

import gc
import weakref
from types import MappingProxyType

import pytest
import torch
from torch import nn

import jitnb
from jitnb.capture import limits
from jitnb.capture.running import seals, words

pytestmark = pytest.mark.skipif(not words.ARE_KNOWN, reason="this Python's dictionaries have no versions")

X = torch.linspace(-1, 1, 8).view(2, 4)
OFFSET = 1.0


def make_model():
    """Its classes are new each time, so that a test may change them."""

    def scaled_by(factor):
        return lambda x, shift=0.5: x * factor + shift

    class Inner(nn.Linear):
        gain = 2.0

        def forward(self, x):
            return self.scale(super().forward(x)) * self.gain + self.sizes[1] + self.table["a"] + OFFSET

    class Other(Inner):
        gain = 7.0

    torch.manual_seed(0)
    inner = Inner(4, 4)
    inner.scale, inner.sizes, inner.table, inner.other = scaled_by(3.0), (1, 2), {"a": 1}, Other
    return nn.Sequential(inner, nn.Dropout(1.0), nn.Tanh()).eval().requires_grad_(False)


@pytest.fixture(autouse=True)
def unsealed_runs(monkeypatch):
    """Has an item for each run of all the guards."""
    monkeypatch.setattr(limits, "RUNS_BEFORE_SEALING", 0)
    runs, note = [], seals.Sealer.note
    monkeypatch.setattr(seals.Sealer, "note", lambda self, variables: (runs.append(None), note(self, variables)))
    jitnb.reset()
    return runs


def seal(compiled, runs):
    for _ in range(4):
        compiled(X)
    runs.clear()
    compiled(X)
    assert not runs


def replace_twice(cell):
    """The second number is likely to get the address of the original."""
    for text in ("4.0", "5.0"):
        cell.cell_contents = float(text)


CHANGES = {
    "attribute": lambda m: setattr(m[0], "gain", -1.0),
    "class attribute": lambda m: setattr(type(m[0]), "gain", -1.0),
    "class": lambda m: setattr(m[0], "__class__", m[0].other),
    "__dict__": lambda m: setattr(m[0], "__dict__", {**vars(m[0]), "sizes": (1, -9)}),
    "entry": lambda m: m[0].table.update(a=-9),
    "cell": lambda m: replace_twice(m[0].scale.__closure__[0]),
    "default": lambda m: setattr(m[0].scale, "__defaults__", (-9.0,)),
    "code": lambda m: setattr(m[0].scale, "__code__", (lambda x, shift: x - m).__code__),
    "forward": lambda m: setattr(m[2], "forward", torch.sin),
    "hook": lambda m: m[0].register_forward_hook(lambda self, args, result: -result),
    "child": lambda m: m.__setitem__(2, nn.Sigmoid()),
    "another child": lambda m: m.append(nn.Sigmoid()),
    "mode": lambda m: m.train(),
    "parameter": lambda m: setattr(m[0], "bias", nn.Parameter(torch.full((4,), -3.0), False)),
    "data": lambda m: setattr(m[0].bias, "data", torch.full((4,), -3.0)),
    "strides": lambda m: m[0].weight.t_(),
    "shape": lambda m: setattr(m[0].bias, "data", torch.full((1,), -3.0)),
    "swap": lambda m: torch.utils.swap_tensors(m[0].weight, nn.Parameter(m[0].weight.t(), False)),
    "requires_grad": lambda m: m.requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_sealed_segment_notices_a_change(change, unsealed_runs):
    model = make_model()
    model[0].scale.__closure__[0].cell_contents = float("0.1")  # so that the cell is its only owner
    model[0].weight.mul_(0.5)
    model[0].table["a"] = -4  # which keeps tanh away from 1
    compiled = jitnb.compile(model)
    seal(compiled, unsealed_runs)
    before = model(X)
    CHANGES[change](model)
    got, want = compiled(X), model(X)
    assert want.requires_grad or not torch.allclose(want, before)
    assert got.requires_grad == want.requires_grad
    torch.testing.assert_close(got, want)


def test_a_changed_dtype_or_global_is_noticed(unsealed_runs, monkeypatch):
    model = make_model()
    compiled = jitnb.compile(model)
    seal(compiled, unsealed_runs)
    monkeypatch.setitem(globals(), "OFFSET", -6.0)
    torch.testing.assert_close(compiled(X), model(X))
    seal(compiled, unsealed_runs)
    model[0].weight.data = model[0].weight.data.view(torch.int32)
    with pytest.raises(RuntimeError, match="dtype"):
        compiled(X)


def test_a_dictionary_that_changes_between_all_calls_is_left_out(unsealed_runs):
    model = make_model()
    compiled = jitnb.compile(model)
    for step in range(6):
        model[0].table["step"] = step
        unsealed_runs.clear()
        compiled(X)
    assert not unsealed_runs
    model[0].table["a"] = -6
    torch.testing.assert_close(compiled(X), model(X))


def test_a_change_by_another_thread_between_the_guards_and_the_seal_is_noticed(unsealed_runs, monkeypatch):
    model, make_seal = make_model(), seals.Sealer._seal
    old = model[0].bias

    def after_a_change(self, variables):
        if model[0].bias is old:
            model[0].bias = nn.Parameter(torch.full((4,), -3.0), False)
        return make_seal(self, variables)

    monkeypatch.setattr(seals.Sealer, "_seal", after_a_change)
    seal(compiled := jitnb.compile(model), unsealed_runs)
    assert model[0].bias is not old
    torch.testing.assert_close(compiled(X), model(X))


def test_a_proxy_at_the_address_of_another_is_noticed(unsealed_runs):
    model, tables = make_model(), ({"a": 0.0}, {"a": -9.0})
    proxy = MappingProxyType(tables[0])
    model[0].scale = lambda x: x * proxy["a"] - 2
    seal(compiled := jitnb.compile(model), unsealed_runs)
    gc.collect()
    address, others = id(proxy), map(MappingProxyType, [tables[1]] * 10_000)
    proxy = None
    proxy = min(list(others), key=lambda each: id(each) != address)
    torch.testing.assert_close(compiled(X), model(X))


def test_a_field_that_was_unset_is_noticed(unsealed_runs):
    model, identity = make_model(), lambda x: x
    model[0].scale = lambda x: x if identity.__defaults__ else x - 9
    seal(compiled := jitnb.compile(model), unsealed_runs)
    identity.__defaults__ = (1,)
    torch.testing.assert_close(compiled(X), model(X))


def test_each_layer_of_a_region_has_its_own_seal(unsealed_runs, monkeypatch):
    monkeypatch.setattr(limits, "MULTIPLICATIONS_WORTH_A_REGION", 1)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()) for _ in range(3)))
    compiled = jitnb.compile(model.requires_grad_(False))
    seal(compiled, unsealed_runs)
    torch.testing.assert_close(compiled(X), model(X))
    model[1][1].eps = 5.0
    torch.testing.assert_close(compiled(X), model(X))
    assert sum(call["reused"] for call in jitnb.report().to_dict()["regions"]) == 2


def test_a_seal_keeps_nothing_alive(unsealed_runs):
    model = make_model()
    compiled = jitnb.compile(model)
    seal(compiled, unsealed_runs)
    weight = weakref.ref(model[0].weight)
    model[0].weight = nn.Parameter(torch.ones(4, 4), False)
    gc.collect()
    assert weight() is None
    torch.testing.assert_close(compiled(X), model(X))
