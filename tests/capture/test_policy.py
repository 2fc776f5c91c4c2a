"""The policy's decisions as a table, and what follows from them in compiled code."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitnb
from jitnb.capture import limits, policy
from jitnb.capture.policy import Action, MissFacts, Work
from tests.capture.harness import run_cell
from tests.comparing import assert_same

PINNED = {"can_split": True, "is_pinned": True}
TINY = Work(segments=1, guards=40, graphs=1, operators=1, elements=30)


@pytest.mark.parametrize(
    ("facts", "action", "reason"),
    [
        ({}, Action.COMPILE, ""),
        ({"misses": 2, "values": 2, **PINNED}, Action.COMPILE, ""),
        ({"misses": 3, "values": 3, **PINNED}, Action.SPLIT, "n keeps changing"),
        ({"misses": 3, "values": 3, "can_split": True}, Action.COMPILE, ""),
        ({"misses": 3, "values": 3, "is_pinned": True}, Action.COMPILE, ""),
        ({"misses": 3, "values": 3, "splits_here": 4, **PINNED}, Action.COMPILE, ""),
        ({"splits": 1, **PINNED}, Action.SPLIT, "n has changed"),
        ({"splits": 3, "has_parameters": True, **PINNED}, Action.SPLIT, "n has changed"),
        ({"splits": 3, **PINNED}, Action.EAGER_FUNCTION, "n has changed, like other values, so f runs in Python"),
        ({"variants": 8, "values": 8, "can_split": True}, Action.SPLIT, "n keeps changing"),
        ({"variants": 8, "values": 8}, Action.EAGER_CALL, "n keeps changing: after 8 variants, new cases run eagerly"),
        ({"variants": 8, "misses": 5}, Action.EAGER_CALL, "n has changed: after 8 variants, new cases run eagerly"),
    ],
)
def test_after_a_miss(facts, action, reason):
    assert policy.after_miss(MissFacts("n", function="f", **facts)) == policy.Decision(action, reason)


@pytest.mark.parametrize(
    ("decide", "arguments", "action"),
    [
        (policy.for_loop, ("f", 100, 20, True, False), Action.COMPILE),
        (policy.for_loop, ("f", 101, 20, True, False), Action.SPLIT),
        (policy.for_loop, ("f", 101, 20, True, True), Action.COMPILE),
        (policy.for_loop, ("f", 101, 20, False, False), Action.EAGER_FUNCTION),
        (policy.for_loop, ("f", 1000, 5, True, False), Action.EAGER_FUNCTION),
        (policy.for_trace, ("f", 101_000, 2), Action.COMPILE),
        (policy.for_trace, ("f", 101_000, 1), Action.EAGER_FUNCTION),
        (policy.for_operator, (19_999, limits.OPERANDS), Action.COMPILE),
        (policy.for_operator, (20_000, 0), Action.SPLIT),
        (policy.for_operator, (0, limits.OPERANDS + 1), Action.SPLIT),
        (policy.for_work, ("f", Work()), Action.COMPILE),
        (policy.for_work, ("f", TINY), Action.EAGER_FUNCTION),
        (policy.for_work, ("f", Work().plus(TINY, 256), True), Action.COMPILE),
        (policy.for_work, ("f", Work().plus(TINY.plus(Work(native_calls=1), 40), 16), True), Action.EAGER_FUNCTION),
        (policy.for_work, ("f", TINY.plus(Work(operators=1), 20)), Action.COMPILE),
        (policy.for_work, ("f", TINY.plus(Work(elements=1e6), 1)), Action.COMPILE),
        (policy.for_work, ("f", TINY.plus(Work(elements=math.inf), 1)), Action.COMPILE),
        (policy.for_work, ("f", TINY.plus(Work(elements=math.inf), 0)), Action.EAGER_FUNCTION),
    ],
)
def test_other_decisions(decide, arguments, action):
    assert decide(*arguments).action is action


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(limits, "CALLS_BEFORE_REVIEW", 4)
    monkeypatch.setattr(limits, "PASSES_BEFORE_REVIEW", 4)


def run_natively(model, inputs):
    return eval("[model(x) for x in inputs]", {"model": model, "inputs": inputs})


def hits(capture):
    return sum(each.hits for each in capture.variants)


@pytest.mark.falls_back("limit")
def test_a_tiny_module_is_compiled_at_first_and_then_runs_eagerly(capture):
    model, x = nn.Sequential(nn.Linear(2, 2)).requires_grad_(False), torch.ones(2)
    compiled = capture(model)
    for _ in range(limits.CALLS_BEFORE_REVIEW + 50):
        result = compiled(x)
    assert_same(result, model(x))
    assert hits(capture) == limits.CALLS_BEFORE_REVIEW and len(capture.graphs) == 1  # and none for its child
    assert ["too little tensor work" in each.reason for each in capture.fallbacks] == [True]


@pytest.mark.breaks("print")
@pytest.mark.falls_back("limit")
def test_a_function_that_is_nearly_all_breaks_soon_runs_eagerly(capture):
    def f(x):
        for _ in range(20):
            print(end="")
        return x + 1

    compiled = capture(f)
    for _ in range(100):
        compiled(torch.ones(2))
    assert [each.hits for each in capture.variants if each.graph] == [32]


@pytest.mark.breaks("unsupported_code")
@pytest.mark.falls_back("limit")
def test_a_tiny_module_that_a_library_calls_is_left_alone_with_its_children(capture, soon):
    model, inputs = nn.Sequential(nn.Linear(2, 2)), list(torch.randn(40, 2))
    f = lambda: run_natively(model, inputs)
    assert_same(capture(f)(), f())
    _, reached = capture.journal.units
    assert (reached.calls, reached.variants[0].hits, len(capture.graphs)) == (40, 4, 1)


@pytest.mark.parametrize(("width", "rests"), [(2, True), (600, False)])
@pytest.mark.breaks("unsupported_code")
@pytest.mark.falls_back
def test_a_caller_stays_compiled_for_the_sake_of_a_module_that_pays(capture, soon, width, rests):
    model, inputs = nn.Linear(width, width), [torch.ones(width)]
    compiled = capture(lambda: run_natively(model, inputs))
    for _ in range(12):
        compiled()
    assert [any("too little" in each.reason for each in unit.fallbacks) for unit in capture.journal.units] == [
        rests
    ] * 2


@pytest.mark.parametrize(("size", "options"), [(200_000, {}), (2, {"fullgraph": True})])
def test_code_that_pays_or_must_be_a_graph_stays_compiled(capture, soon, size, options):
    compiled = capture(lambda x: x.sin(), **options)
    for _ in range(12):
        compiled(torch.ones(size))
    assert hits(capture) == 12 and not capture.fallbacks


@pytest.mark.falls_back("limit")
def test_larger_inputs_are_compiled_again(capture, soon):
    compiled = capture(lambda x: x.sin())
    for size in [2] * 5 + [200_000] * 20:
        compiled(torch.ones(size))
    assert capture.fallbacks and capture.variants[1].hits > 8


CELL = """
import torch
data = torch.ones(2)
def step(x): return x + data
def f(x):
    for _ in range(8):
        print(end="")
        y = step(x)
    return y
"""


@pytest.mark.parametrize(
    ("edit", "is_afresh"),
    [
        ("unrelated = 1", False),
        ("def step(x): return x - data", True),
        ("data = torch.ones(100_000, 2)", True),
    ],
)
@pytest.mark.breaks("print")
@pytest.mark.falls_back("limit")
def test_an_edit_of_what_it_uses_starts_a_light_loop_afresh(capture, soon, edit, is_afresh):
    world, x = run_cell(CELL, {}), torch.ones(2)
    compiled = capture(world["f"])
    compiled(x)
    before = hits(capture)
    run_cell(edit, world)
    assert_same(compiled(x), world["f"](x))
    assert capture.fallbacks and (hits(capture) > before) == is_afresh


@pytest.mark.falls_back("limit")
def test_a_cell_that_runs_again_leaves_compiled_code_at_the_same_call(capture, soon):
    model, counts = nn.Linear(2, 2), []
    for _ in range(3):
        compiled = capture(model)
        for _ in range(9):
            compiled(torch.ones(2))
        counts.append(hits(capture))
    assert counts == [4, 8, 12]


@pytest.mark.falls_back("limit", "unsupported")
def test_a_checkpoint_recomputes_a_call_that_has_since_been_left_to_python(soon, seen):
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    gradients = []
    for block in (layer, jitnb.compile(layer, backend="aot_eager")):
        total = sum(checkpoint(lambda x, block=block: block(x).sin(), x * k, use_reentrant=False) for k in range(8))
        gradients.append(torch.autograd.grad(total.sum(), [x, layer.weight]))
    assert_same(*gradients)
    assert seen.graphs and "too little" in seen.fallbacks["limit"]


@pytest.mark.breaks("limit")
@pytest.mark.falls_back("limit")
@pytest.mark.parametrize(
    "join",
    [torch.stack, lambda xs: torch.stack(*[xs]), lambda xs: torch.stack((*xs,)), lambda xs: torch.stack([*xs, xs[0]])],
)
def test_an_operator_on_very_many_outside_tensors_is_left_to_python(capture, join):
    def f(samples):
        return join(samples).sum(0) * len(samples)

    samples = list(torch.randn(limits.OPERANDS + 1, 2))
    assert_same(capture(f)(samples), f(samples))
    assert [each.ops for each in capture.graphs] == [2] and "faster in Python" in capture.fallbacks[0].reason
