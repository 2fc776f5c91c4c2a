"""What only a real object can tell: the order of a set, a change to what is being walked, a cache, a frame."""

import copy
import fnmatch
import functools
import inspect
import random
import sys
from collections import deque

import pytest
import torch

from tests.comparing import assert_same

X = torch.ones(3)

# Each takes two sets, a list and a dictionary, and gives a set.
SETS = {
    "from a list": lambda a, b, items, table: set(items),
    "from a set": lambda a, b, items, table: set(a),
    "from a dictionary": lambda a, b, items, table: set(table),
    "a comprehension": lambda a, b, items, table: {each * 8 for each in items},
    "algebra": lambda a, b, items, table: (a | set(items)) - (b & a) ^ {1, 64, 128},
    "methods": lambda a, b, items, table: a.union(items, table).difference(b).copy(),
    "views": lambda a, b, items, table: (table.keys() - b) | (table.keys() & a),
    "frozen": lambda a, b, items, table: frozenset(a) | frozenset(table),
    "copies": lambda a, b, items, table: copy.copy(a) | copy.deepcopy(set(items)),
    "changes": lambda a, b, items, table: _changed(set(items), a, items, table),
}


def _changed(made, other, items, table):
    for each in items[::2]:
        made.discard(each)
    before = made | set()
    made |= other
    made.pop()
    made.update(table, before)
    return made


@pytest.mark.parametrize("name", SETS)
def test_a_set_has_eagers_order_inside_the_graph_and_after_it(capture, name):
    def f(x, *operands):
        made = SETS[name](*operands)
        return x * next(iter(made)), list(made), made

    compiled, draw = capture(f, fullgraph=True, dynamic=False), random.Random(0)
    for size in (5, 6, 19, 21, 40):
        a, b, items, keys = (draw.sample(range(0, 1000, 8), size) for _ in range(4))
        operands = set(a), set(b), items, dict.fromkeys(keys)
        got, want = ((*result[:2], list(result[2])) for result in (compiled(X, *operands), f(X, *operands)))
        assert_same(got, want)
    assert len(capture.graphs) == 5


@pytest.mark.breaks("native_call")
def test_a_set_of_objects_is_walked_by_python(capture):
    layers = [torch.nn.Linear(3, 3) for _ in range(9)]
    f = lambda x: (x + 1, [layers.index(each) for each in list(set(layers))])
    assert_same(capture(f)(X), f(X))
    assert "native_call" in capture.kinds and capture.graphs


@pytest.mark.parametrize("pause", [lambda: None, sys.stdout.flush], ids=["whole", "with a break"])
@pytest.mark.breaks
def test_a_loop_sees_changes_to_the_deque_that_it_walks(capture, pause):
    def f(x):
        queue = deque([1, 2, 3], maxlen=3)
        for index, item in enumerate(queue):
            pause()
            queue[(index + 1) % 3] += item
            x = x * item
        try:
            for item in queue:
                queue.append(item)
        except RuntimeError as error:
            return x, str(error)

    assert_same(capture(f)(X), f(X))
    assert "outside_iterator" in capture.kinds and capture.graphs


@pytest.mark.parametrize("add", [set.add, deque.append])
@pytest.mark.breaks("outside_iterator")
def test_growing_what_a_loop_walks_raises_eagers_error(capture, add):
    def f(x):
        container = add.__objclass__([1])
        try:
            for item in container:
                add(container, item + 10)
        except RuntimeError as error:
            return x + 1, str(error)

    assert_same(capture(f)(X), f(X))
    assert "outside_iterator" in capture.kinds and capture.graphs


def test_a_loop_over_the_traces_own_container_sees_changes_to_it(capture):
    def f(x):
        items, table, seen = [1, 2, 3], {"a": 1, "b": 2}, []
        walk = iter(items)
        for item in walk:
            items += [item * 10] * (item < 3)
            x = x * 2 + item
        items.append(7)
        for key, value in table.items():
            table["b"] = 5
            seen.append((key, value))
        backwards = reversed(items)
        del items[2:]
        try:
            for key in table:
                table[key + "c"] = 0
        except RuntimeError as error:
            seen.append(str(error))
        return x, seen, next(walk, "ended"), next(backwards, "ended"), next(iter(range(1 << 70)))

    assert_same(capture(f, fullgraph=True)(X), f(X))
    assert len(capture.graphs) == 1


def test_a_deque_that_is_changed_after_its_loop_needs_no_break(capture):
    def f(x, queue):
        for item in queue:
            x = x * item
        queue.append(4)
        return x

    assert_same(capture(f, fullgraph=True)(X, deque([2, 3])), X * 6)
    assert len(capture.graphs) == 1


def test_a_librarys_cache_is_asked_on_each_call(capture, monkeypatch):
    cached = functools.cache(fnmatch.translate)
    compiled = capture(lambda x: x * len(cached("a")), fullgraph=True)
    compiled(X)
    cached.cache_clear()
    monkeypatch.setattr(fnmatch.re, "escape", lambda text: text * 5)
    assert_same(compiled(X), X * len(fnmatch.translate("a")))
    assert len(capture.graphs) == 2


@pytest.mark.breaks("native_call")
def test_a_cached_function_sees_the_grad_mode_of_its_call(capture):
    @functools.cache
    def gain():
        return 2 if torch.is_grad_enabled() else 3

    def f(x):
        with torch.no_grad():
            return x * gain()

    assert_same(capture(f)(X), X * 3)
    assert capture.kinds == ["native_call"] and capture.graphs


def _reads_its_frame(x):
    gain = 2  # noqa: F841
    return x * inspect.currentframe().f_locals["gain"]


def _makes_a_query(x):
    gain = 2  # noqa: F841
    return x * _Table().query("a > @gain")


class _Table:
    def query(self, expression):
        return sys._getframe(1).f_locals[expression.partition("@")[2]]


@pytest.mark.parametrize("f", [_reads_its_frame, _makes_a_query])
@pytest.mark.breaks("unsupported_code")
def test_a_function_whose_variables_are_read_by_name_runs_in_python(capture, f):
    assert_same(capture(lambda x: f(x + 1))(X), X * 4)
    assert capture.kinds == ["unsupported_code"] and capture.graphs


class Box:
    pass


def reassign(box, x):
    box.y = x + 1
    box.log.append(box.y.sum())
    box.z = x
    box.y = box.y * 2
    box.y = box.y.sin()


def delete_between(box, x):
    box.y = x + 1
    box.z = x
    del box.y
    box.y = x * 2


@pytest.mark.parametrize(("function", "results"), [(reassign, 2), (delete_between, 2)])
def test_only_the_last_value_of_a_variable_leaves_the_graph(capture, function, results):
    boxes = Box(), Box()
    for box, run in zip(boxes, (function, capture(function, fullgraph=True))):
        box.log = []
        run(box, X)
    assert_same(*(list(vars(box).items()) for box in boxes))
    assert capture.variants[0].source.partition("= graph(")[0].splitlines()[-1].count(",") == results
