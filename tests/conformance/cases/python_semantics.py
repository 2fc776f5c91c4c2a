"""Captured code keeps the meaning it has in ordinary Python."""

import collections
import dataclasses
import random

import pytest
import torch

from tests.conformance.observing import outcome


def case_closures_share_one_cell(compile):
    """A write through one closure is seen by its sibling and by the caller."""
    level = 0

    def raise_level(by):
        nonlocal level
        level += by

    def make_reader():
        return lambda t: t * level

    def f(x):
        read = make_reader()
        before = read(x)
        raise_level(2)
        return before, read(x)

    g = compile(f)
    return [(g(torch.arange(3.0)), level) for _ in range(3)]


def case_method_mutates_captured_container(compile):
    """A method of an object built inside the call still updates containers it closes over."""
    widths, tally = [], {"rows": 0}

    class Probe:
        def see(self, t):
            widths.append(t.shape[1])
            tally["rows"] += t.shape[0]
            return t

    def f(x):
        return Probe().see(x + 1).sum(0)

    g = compile(f)
    outs = [g(torch.ones(2, 3)) for _ in range(3)]
    return outs, widths, tally


def case_worklist_grows_during_loop(compile):
    """A for loop visits items appended to its list while it runs."""

    def f(x):
        pending, leaves = [x], []
        for piece in pending:
            if piece.shape[0] > 2:
                pending.extend(piece.chunk(2))
            else:
                leaves.append(piece.sum())
        return leaves, len(pending)

    g = compile(f)
    return g(torch.arange(8.0)), g(torch.arange(8.0) * 2)


@pytest.mark.breaks("live_generator")
def case_returned_generator_is_live(compile):
    """A returned generator is lazy, accepts send, and delivers its return value."""
    log = []

    def running(total):
        log.append("started")
        for _ in range(2):
            step = yield total
            total = total + (step or 0)
        return total * 10

    def f(x):
        return running(x * 2)

    gen = compile(f)(torch.ones(2))
    log.append("handed over")
    seen = [next(gen), gen.send(3)]
    try:
        gen.send(4)
    except StopIteration as stop:
        seen.append(stop.value)
    return seen, log


def case_tensor_op_error_reaches_handler(compile):
    """Shape errors and data-dependent errors both reach the function's own except clauses."""

    def f(x, w, rows):
        path = []
        try:
            y = (x @ w)[rows]
        except IndexError:
            path.append("bad row")
            y = x - 1
        except RuntimeError:
            path.append("bad shape")
            y = x + 1
        else:
            path.append("fine")
        finally:
            path.append("done")
        return y, path

    g = compile(f)
    x, w = torch.arange(6.0).view(2, 3), torch.ones(3, 2)
    good, bad = torch.tensor([1, 0]), torch.tensor([1, 6])
    return [outcome(g, x, *a) for a in ((w, good), (w, bad), (w.t(), good), (w, good))]


@pytest.mark.breaks("assertion")
def case_effects_before_raise_are_kept(compile):
    """Effects before a raise happen once and in order; effects after it do not happen."""
    log = []

    def f(x, limit):
        log.append("enter")
        x.add_(1)
        if x.sum() > limit:
            log.append("refuse")
            raise ValueError("over the limit")
        x.mul_(2)
        log.append("leave")
        return x + 0.5

    g = compile(f)
    x = torch.zeros(3)
    return [(outcome(g, x, 8), x.clone(), list(log)) for _ in range(3)]


@pytest.mark.breaks("varying")
def case_mapping_reorder_is_visible(compile):
    """Reordering a caller's mapping changes both the in-call iteration and the caller's view."""

    def f(x, stages, key):
        stages.move_to_end(key, last=False)
        for gain in stages.values():
            x = x * gain + 1
        return x

    g = compile(f)
    stages = collections.OrderedDict(low=2, mid=3, high=5)
    return [(g(torch.ones(2), stages, k), list(stages)) for k in ("high", "mid", "high", "low")]


def case_set_iterates_in_interpreter_order(compile):
    """A set of integers iterates in the interpreter's order, not in insertion order."""

    def f(x):
        picks = set()
        for n in (19, 4, 33, 2, 4):
            picks.add(n)
        for n in picks:
            x = x * 2 + n
        return x, list(picks)

    g = compile(f)
    return g(torch.zeros(2)), g(torch.ones(2))


def case_dataclass_built_inside(compile):
    """Dataclass factories, post-init, equality and replace all behave as usual."""

    @dataclasses.dataclass
    class Batch:
        data: torch.Tensor = dataclasses.field(compare=False)
        tag: int = 0
        notes: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            self.data = self.data - self.data.min()

    def f(x):
        first, second = Batch(x), Batch(x * 2)
        same_before = first == second
        first.notes.append("seen")
        return first, dataclasses.replace(second, tag=7), same_before, first == second

    g = compile(f)
    result = []
    for _ in range(2):
        a, b, before, after = g(torch.tensor([3.0, 5.0]))
        result.append((isinstance(a, Batch), a.data, a.notes, b.data, b.tag, b.notes, before, after))
    return result


def case_nested_container_alias(compile):
    """A write through one name of an inner container is read back through every other name."""

    def f(x, state):
        recent = state["history"]["recent"]
        recent[0] = x * 3
        state["history"]["recent"].append(state["shortcut"][0] + 1)
        return recent[-1], len(state["shortcut"])

    g = compile(f)
    inner = [0]
    state = {"history": {"recent": inner}, "shortcut": inner}
    outs = [g(torch.full((2,), v), state) for v in (1.0, 2.0)]
    return outs, inner, state["shortcut"] is state["history"]["recent"]


@pytest.mark.breaks("native_call")
def case_python_shuffle_is_redrawn(compile):
    """The standard library's shuffle gives a fresh permutation per call and follows its seed."""

    def f(x):
        order = list(range(16))
        random.shuffle(order)
        return x[order]

    saved = random.getstate()
    try:
        g = compile(f)
        x = torch.arange(16)
        random.seed(11)
        runs = [g(x).tolist() for _ in range(3)]
        random.seed(11)
        again = g(x).tolist()
    finally:
        random.setstate(saved)
    return {
        "distinct": len({tuple(r) for r in runs}),
        "sorted": [sorted(r) for r in runs],
        "follows_seed": again == runs[0],
    }
