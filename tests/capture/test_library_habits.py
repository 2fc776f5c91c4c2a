"""What libraries do around their tensor work, and which needs no break."""

import enum
import types

import einops
import pytest
import torch

from tests.capture.harness import run_cell
from tests.comparing import assert_same

SOURCE = """
import functools, importlib, importlib.metadata, importlib.util, random, torch

@functools.lru_cache
def plan(shape, heads):
    return [shape[0], heads, shape[1] // heads], None

def split(x, heads):
    return x.reshape(plan(x.shape, heads)[0]) * 2

@functools.cache
def noise(size):
    return torch.rand(size), None

@functools.cache
def offset(size):
    return random.random()

@functools.cache
def calls(size):
    return []

def count(x):
    calls(len(x)).append(1)
    return x * len(calls(len(x)))

SCALES = [2]

@functools.cache
def scaled(size):
    return size * SCALES[0]

@functools.cache
def entry(size):
    return [], size

@functools.cache
def ramp(size):
    return torch.arange(size), None

def probe(x):
    has_torch = importlib.util.find_spec("torch") is not None and importlib.metadata.version("torch") > "1"
    try:
        importlib.metadata.version("no-such-package")
    except ImportError:
        x = x + 1
    is_plain = not torch._C._are_functorch_transforms_active()
    return importlib.import_module("torch").sin(x) if has_torch and is_plain else x
"""
ROWS = [torch.arange(4.0 * rows * rows).reshape(rows, -1) for rows in (2, 3, 5, 7)]


@pytest.fixture
def library():
    return types.SimpleNamespace(**run_cell(SOURCE, {"__name__": "shapes"}, "/site-packages/shapes.py"))


def test_cached_arithmetic_on_sizes_serves_every_size(capture, library):
    compiled = capture(lambda x, heads: library.split(x, heads), dynamic=True)
    for x, heads in zip(ROWS, (2, 4, 2, 4)):
        assert_same(compiled(x, heads), library.split(x, heads))
    assert len(capture.graphs) == 1 and not capture.breaks


@pytest.mark.breaks("native_call")
def test_a_cache_of_more_than_arithmetic_keeps_what_it_holds(capture, library):
    def function(x):
        return x[:, 0] + library.noise(len(x))[0] + library.offset(len(x)) + library.ramp(len(x))[0]

    compiled = capture(function, dynamic=True)
    for x in ROWS[:2] * 2:
        assert_same(compiled(x), function(x))
    assert capture.graphs


def test_a_cached_list_is_still_shared(capture, library):
    compiled = capture(lambda x: library.count(x), dynamic=True)
    assert_same([compiled(ROWS[0]) for _ in range(3)], [ROWS[0] * times for times in (1, 2, 3)])
    assert capture.graphs


@pytest.mark.breaks("native_call")
def test_a_write_to_a_list_in_a_cached_tuple_lasts(capture, library):
    def function(x):
        calls, _ = library.entry(len(x))
        calls.append(1)
        return x * len(calls)

    compiled = capture(function, dynamic=True)
    assert_same([compiled(ROWS[0]) for _ in range(3)], [ROWS[0] * times for times in (1, 2, 3)])
    assert capture.graphs


@pytest.mark.breaks("native_call")
def test_a_list_in_a_cached_tuple_is_handed_on_as_itself(capture, library):
    x, kept = ROWS[0], []
    _, returned = capture(lambda x: (x * 2, library.entry(len(x))[0]), dynamic=True)(x)
    capture(lambda x: (x * 2, kept.append(library.entry(len(x))[0])), dynamic=True)(x)
    assert returned is kept[0] is library.entry(len(x))[0] and capture.graphs


def test_a_cached_number_outlasts_the_variable_that_it_came_from(capture, library):
    compiled, x = capture(lambda x: x * library.scaled(len(x)), dynamic=True), torch.ones(3)
    assert compiled(x).tolist() == [6] * 3
    library.SCALES[0] = 5
    assert compiled(x).tolist() == [6] * 3 and capture.graphs


def test_a_library_may_ask_what_is_installed_and_active(capture, library):
    assert_same(capture(lambda x: library.probe(x), fullgraph=True)(ROWS[0]), (ROWS[0] + 1).sin())


def test_a_new_subclass_is_seen(capture):
    class Backend:
        pass

    compiled, kept = capture(lambda x: x + len(Backend.__subclasses__()), fullgraph=True), []
    for count in range(3):
        assert_same(compiled(ROWS[0]), ROWS[0] + count)
        kept.append(type("Another", (Backend,), {}))


def test_a_read_only_mapping_sees_writes_and_lists_an_enumerations_members(capture):
    task, scales = enum.Enum("Task", "binary multiclass"), {"a": 1}

    def function(x):
        view = types.MappingProxyType(scales)
        scales["a"] += 1
        return x * view["a"] + len([name for name in task.__members__ if "class" in name]), view

    compiled = capture(function, fullgraph=True)
    for scale in (2, 3):
        result, view = compiled(ROWS[0])
        assert_same(result, ROWS[0] * scale + 1)
        assert type(view) is types.MappingProxyType and view == {"a": scale}


def test_einops_serves_every_size_with_one_graph(capture):
    def function(x):
        heads = einops.rearrange(x, "b (h d) -> b h d", h=2)
        return einops.reduce(heads, "b h d -> b h", "max") + einops.repeat(x[0, :2], "h -> b h", b=len(x))

    function(ROWS[0])  # einops finds its back end on first use, which takes one more compile
    compiled = capture(function, dynamic=True, fullgraph=True)
    for x in ROWS:
        assert_same(compiled(x), function(x))
    assert len(capture.graphs) == 1


def test_a_message_may_list_a_set_whose_copy_has_another_order(capture):
    allowed = set(range(40))
    for each in set(range(40)) - {1, 8, 16}:
        allowed.remove(each)
    assert list(set(iter(allowed))) != list(allowed)
    compiled = capture(lambda x: (x + 1, f"expected one of {allowed}"), fullgraph=True)
    for _ in range(2):
        assert compiled(ROWS[0])[1] == f"expected one of {allowed}"
        allowed.remove(8 if 8 in allowed else 1)
