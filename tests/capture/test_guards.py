"""Guard fuzzing: compile, change one thing that the function can reach, call again, and compare with eager."""

import collections
import gc
import random
import types
import weakref

import pytest
import torch
from torch import nn

from tests.capture.harness import run_cell
from tests.comparing import assert_same

WORLD = """
import collections, dataclasses, enum, functools, types, torch
from torch import nn

class Mode(enum.Enum):
    ON = 1
    OFF = 2

class Base:
    bias = 1
    def method(self, x): return x + self.bias

class Thing(Base):
    @property
    def double(self): return self.size * 2

class Slotted:
    __slots__ = ("a", "b")

Pair = collections.namedtuple("Pair", "a b")

def make(k):
    def scale(x, by=2, *, plus=0): return x * k * by + plus
    return scale

gain, name, flag, mode, shape = 2, "sum", None, Mode.ON, (3, 1)
thing, other, slotted, pair = Thing(), Thing(), Slotted(), Pair(1, 2)
thing.size, other.size, slotted.a = 3, 4, 5
scale, partial = make(3), functools.partial(torch.mul, other=2)
items, table, members, queue = [1, 2], {"a": 1, "b": 2}, {1, 2}, collections.deque([1])
written, read, counts = [0], [0], collections.defaultdict(int)
by_object = {thing: 5}
net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.0), nn.ReLU())

def f(x):
    written[0] += 1
    counts["calls"] += 1
    other.seen = written[0]
    x = net(x) * gain + read[0] + getattr(thing, "seen", 0) + abs(-1)
    x = thing.method(x) + thing.double + getattr(slotted, "b", slotted.a) + pair.b + queue[-1]
    x = partial(scale(x)) + sum(items) + table.get("c", 0) + (3 in members) + by_object.get(other, 0)
    for key, value in table.items():
        x = x * 0.5 + value * len(key)
    if flag is not None or mode is Mode.OFF or isinstance(other, Slotted) or thing is other:
        x = -x
    return getattr(x.view(shape), name)(0), list(written), dict(counts)
"""

CHANGES = [
    *("gain = 3", "gain = 2.0", "gain = True", "gain = torch.tensor(4.0)", "del gain", "abs = lambda n: 7"),
    *("name = 'mean'", "flag = 0", "mode = Mode.OFF", "shape = (1, 3)", "shape = [3]", "pair = Pair(1, 9)"),
    *("Base.bias = 5", "Thing.bias = 6", "thing.bias = 7", "thing.size = 8", "del thing.size", "other = thing"),
    *("Base.method = lambda self, x: -x", "thing.method = torch.sin", "Thing.double = 1", "thing.__class__ = Base"),
    *("Thing.seen = property(lambda self: 9, lambda self, v: None)", "Thing.__getattr__ = lambda self, name: 11"),
    *("Thing.__bases__ = (type('New', (Base,), {'bias': 30}),)", "slotted.b = 1", "slotted.a = 6"),
    *("scale = make(4)", "scale.__defaults__ = (5,)", "scale.__kwdefaults__['plus'] = 1", "scale = torch.cos"),
    *("scale.__closure__[0].cell_contents = 9", "partial.keywords['other'] = 3", "partial = torch.neg"),
    *("items.append(3)", "items[0] = 1.5", "items = (4,)", "items.clear()", "queue.append(5)", "members.add(3)"),
    *("table['c'] = 3", "table['a'] = table.pop('a')", "table['b'] = 0", "table = collections.OrderedDict(table)"),
    *("read = written", "read[0] = 4", "counts.clear()", "counts = {}", "by_object[other] = 2"),
    *("net[0].bias = None", "net[0].weight = nn.Parameter(torch.ones(3, 3))", "net[0].weight.data.zero_()"),
    *("net[1].p = 1.0", "net[2] = nn.Tanh()", "net.append(nn.Sigmoid())", "del net[2]", "net[2].forward = torch.abs"),
    *("net[0].register_forward_hook(lambda m, a, y: y + 1)", "net.register_forward_pre_hook(lambda m, a: -a[0])"),
    *("nn.utils.parametrize.register_parametrization(net[0], 'weight', nn.Tanh())", "net.double()"),
]


def _call(function):
    try:
        return function(torch.arange(3.0))
    except Exception as error:
        return type(error), str(error)


def _compare(capture, changes):
    worlds = []
    for _ in range(2):
        torch.manual_seed(0)
        worlds.append(run_cell(WORLD, {}))
    compiled = capture(worlds[0]["f"], recompile_limit=50)
    for change in ["", *changes]:
        for world in worlds:
            try:
                run_cell(change, world)
            except Exception:
                assert len(changes) > 1  # an earlier change has removed what this one needs
        assert_same(_call(compiled), _call(worlds[1]["f"]))
    assert capture.graphs and not capture.fallbacks


@pytest.mark.parametrize("change", CHANGES)
def test_one_change_is_noticed(capture, change):
    _compare(capture, [change])


@pytest.mark.parametrize("seed", range(2))
def test_a_run_of_changes_is_noticed(capture, seed):
    _compare(capture, random.Random(seed).sample(CHANGES, 10))


def test_values_that_are_only_passed_along_have_no_guard(capture):
    history = []

    def f(x, note, table):
        history.append(note)
        table["last"] = note
        return x + table["k"], note

    compiled = capture(f, fullgraph=True)
    for index, note in enumerate([1, "a", None, torch.ones(2), object(), [3]]):
        table = {"k": 1, index: "unrelated"}
        assert compiled(torch.ones(2), note, table)[1] is note is history[index] is table["last"]
    assert len(capture.graphs) == 1


def test_a_counter_that_no_tensor_sees_compiles_once(capture):
    state = types.SimpleNamespace(steps=0, losses=[], recent=collections.deque(maxlen=2))

    def f(x):
        state.steps += 1
        state.losses.append(f"step {state.steps / 2:.1f}")
        state.recent.append(len(state.losses))
        return x * 2

    compiled = capture(f, fullgraph=True)
    for _ in range(5):
        compiled(torch.ones(2))
    assert (state.steps, state.losses[-1], list(state.recent), len(capture.graphs)) == (5, "step 2.5", [4, 5], 1)


def test_a_global_hook_is_noticed(capture):
    layer, x = nn.Tanh(), torch.ones(2)
    compiled = capture(layer, fullgraph=True)
    compiled(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        assert_same(compiled(x), layer(x))


def test_a_patched_library_function_is_noticed(capture, monkeypatch):
    layer, x = nn.ReLU(), torch.tensor([-1.0, 2.0])
    compiled = capture(layer, fullgraph=True)
    compiled(x)
    monkeypatch.setattr(nn.functional, "relu", lambda x, inplace: x * 5)
    assert_same(compiled(x), x * 5)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x * 7)
    assert_same(compiled(x), x * 7)


@pytest.mark.breaks("tensor_value")
def test_compiled_code_keeps_none_of_the_users_objects_alive(capture):
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y * y.sum().tolist()

    model, x = Model(3, 3), torch.ones(3)
    compiled = capture(lambda model, x: model(x))
    compiled(model, x)
    references = [weakref.ref(each) for each in (model, model.weight, x, Model)]
    del model, x, Model
    gc.collect()
    assert [each() for each in references] == [None] * 4 and len(capture.graphs) == 2


def test_the_report_words_guards_in_the_users_names(capture):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Linear(3, 3)])

        def forward(self, x, k):
            for block in self.blocks:
                x = block(x)
            return x * k

    capture(Net())(torch.ones(3), k=2)
    shown = {each.name: each.text for each in capture.variants[0].guards if not each.is_routine}
    assert shown["k"] == "k is 2" and "x" in shown and len(shown) < 6
    assert "self.blocks[0].weight" in [each.name for each in capture.variants[0].guards]


def test_a_class_of_the_users_is_not_taken_for_a_librarys(capture):
    class Mine(nn.Module):
        pass

    class Plain:
        pass

    def f(x, thing):
        return x + isinstance(thing, nn.Tanh) + 2 * isinstance(thing, int)

    compiled, x = capture(f, fullgraph=True), torch.ones(2)
    for thing in (Mine(), nn.Tanh(), Plain(), 5):
        assert_same(compiled(x, thing), f(x, thing))


def test_two_dictionaries_that_become_one_are_noticed(capture):
    def f(x, written, measured):
        written["new"] = 0
        return x + (len(measured) > 0)

    compiled, x, shared = capture(f), torch.ones(2), {}
    assert_same([compiled(x, {}, {}), compiled(x, shared, shared)], [x, x + 1])


def test_an_edit_of_a_method_that_the_user_has_added_to_tensors_is_noticed(capture, monkeypatch):
    compiled, x = capture(lambda x: x.scaled()), torch.ones(2)
    for method in (lambda self: self * 2, lambda self: self * 3):
        monkeypatch.setattr(torch.Tensor, "scaled", method, raising=False)
        assert_same(compiled(x), method(x))
    assert len(capture.graphs) == 2


@pytest.mark.breaks("native_call")
def test_a_patch_of_a_tensor_method_is_applied_once(capture, monkeypatch):
    x, original = torch.ones(2), torch.Tensor.sin
    capture(lambda x: x.sin())(x)
    monkeypatch.setattr(torch.Tensor, "sin", lambda self: original(self) + 1, raising=False)
    assert_same(capture(lambda y: y.sin() * 2)(x), x.sin() * 2)
    assert capture.graphs[-1].ops == 2


def test_the_identity_of_tuples_and_the_flags_of_tensors_are_guarded(capture):
    def f(x, first, second):
        return x + (first is second) + 2 * isinstance(x, nn.Buffer)

    compiled, x = capture(f, fullgraph=True), torch.ones(2)
    pair = (x, 1)
    for args in ((x, pair, pair), (x, pair, (x, 1)), (nn.Buffer(x), pair, pair)):
        assert_same(compiled(*args), f(*args))


def test_a_set_is_walked_in_its_own_order(capture):
    members = set(range(40))
    for each in set(range(40)) - {7, 16, 33}:
        members.discard(each)
    assert list(members) != list(members.copy())
    assert capture(lambda x: (x + 1, list(members)), fullgraph=True)(torch.ones(1))[1] == list(members)
