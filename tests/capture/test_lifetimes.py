"""Objects are released when CPython would release them, from the first call on, with the cyclic collector off."""

import collections
import gc
import json
import os
import tempfile
import weakref

import pytest
import torch

import jitnb
from jitnb.capture.running.program import CapturedProgram

X = torch.ones(3)
LOG = []
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Resource:
    def __init__(self, name):
        self.name = name

    def __del__(self):
        LOG.append(f"released {self.name}")

    def fail(self):
        raise ValueError(self.name)


class Holder:
    def __init__(self, item=None):
        self.item = item


def source():
    try:
        yield from (1, 2, 3)
    finally:
        LOG.append("closed")


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


@case
def deleted(x):
    resource = Resource("a")
    x = x + 1
    LOG.append("before")
    del resource
    LOG.append(len(LOG))
    return x * 2


@case
def never_stored(x):
    Resource("a")
    LOG.append(Resource("b").name)
    return x + 1


@case
def rebound_in_a_loop(x):
    for index in range(4):
        _resource = Resource(index)
        x = x + 1
        LOG.append(index)
    return x


@case
def in_the_order_of_the_variables(x):
    def inner():
        _a, _b, _c = Resource("a"), Resource("b"), Resource("c")
        return x + 1

    _d, _e = Resource("d"), Resource("e")
    y = inner()
    LOG.append("returned")
    return y


@case
def held_by_an_unused_container(x):
    held = [Holder(Resource("a"))]
    jitnb.graph_break()
    LOG.append("working")
    held = None
    LOG.append(held)
    return x + 1


@case
def in_the_order_of_their_container(x):
    _items = [Resource("a"), Resource("b")]
    _items = None
    _items = (Resource("c"), Resource("d"))
    _items = None
    LOG.append("after")
    return x + 1


SHARED, TABLE, QUEUE = Holder(), {}, collections.deque(maxlen=1)


@case
def taken_out_of_outside_storage(x):
    SHARED.item, TABLE["k"] = Resource("attribute"), Resource("entry")
    QUEUE.append(Resource("item"))
    jitnb.graph_break()
    SHARED.item = None
    LOG.append(len(LOG))
    TABLE.pop("k")
    LOG.append(len(LOG))
    QUEUE.append(None)
    LOG.append(len(LOG))
    return x + 1


@case
def generator_left_early(x):
    for step in source():
        x = x + step
        if step == 2:
            break
    LOG.append("after")
    return x


@case
def generator_that_switches_a_mode(x):
    def without_grad():
        with torch.no_grad():
            yield

    weight = torch.ones(3, requires_grad=True)
    for _ in without_grad():
        break
    y = x * weight
    LOG.append(y.requires_grad)
    return y.detach()


@case
def finalized(x):
    holder, tensor = Holder(), x + 1
    weakref.finalize(holder, LOG.append, "holder")
    weakref.finalize(tensor, LOG.append, "tensor")
    y = tensor * 2
    del tensor
    LOG.append("between")
    del holder
    LOG.append("after")
    return y


@case
def weakly_referred_to(x):
    tensor = x + 1
    reference = weakref.ref(tensor)
    y = tensor * 2
    LOG.append(reference() is None)
    del tensor
    LOG.append(reference() is None)
    return y


@case
def temporary_directory(x):
    path = tempfile.TemporaryDirectory().name
    LOG.append(os.path.exists(path))
    return x + 1


@case
def exception_caught_inside(x):
    def inner():
        _kept = Resource("variable")
        for _ in source():
            Resource("receiver").fail()

    try:
        inner()
    except ValueError:
        LOG.append("caught")
    LOG.append("after")
    return x + 1


@case
def exception_that_leaves(x):
    _first, _second = Resource("first"), Resource("second")
    for _ in source():
        with torch.no_grad():
            x = x + 1
            int("no number")


@case
def exception_from_a_graph(x):
    _kept = Resource("variable")
    dropped = Resource("dropped")
    try:
        x = x[torch.tensor([7])]
    except IndexError:
        del dropped
        LOG.append("caught")
    return x[torch.tensor([7])]


def _log_of(function):
    LOG.clear()
    try:
        LOG.append(function(X).tolist())
    except (ValueError, IndexError) as error:
        LOG.append(type(error).__name__)
    return [*LOG, "end"]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.breaks
def test_objects_are_released_in_eagers_order(capture, name):
    compiled, want = capture(CASES[name]), _log_of(CASES[name])
    assert [_log_of(compiled) for _ in range(3)] == [want] * 3
    assert capture.graphs and not capture.fallbacks


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.breaks
def test_the_interpreter_releases_them_in_that_order_too(capture, monkeypatch, name):
    """Only the first segment is compiled, as when the others have spent their budgets."""
    admits = CapturedProgram.admits
    monkeypatch.setattr(
        CapturedProgram, "admits", lambda self, point, miss: point is self.entry and admits(self, point, miss)
    )
    compiled, want = capture(CASES[name]), _log_of(CASES[name])
    assert [_log_of(compiled) for _ in range(2)] == [want] * 2
    assert len(capture.variants) == 1


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.breaks("native_call")
def test_a_training_loop_loses_no_line_of_a_file_that_it_never_closes(tmp_path):
    path, model = tmp_path / "log", torch.nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def train():
        json.dump({"epochs": 3}, open(path, "w"))  # noqa: SIM115
        epochs = json.load(open(path))["epochs"]  # noqa: SIM115
        unclosed = open(path, "a")  # noqa: SIM115
        for epoch in range(epochs):
            optimizer.zero_grad()
            model(X).square().mean().backward()
            optimizer.step()
            open(path, "a").write(f"{epoch};")  # noqa: SIM115
            unclosed.write(".")

    compiled = jitnb.compile(train)
    for _ in range(2):
        compiled()
        assert path.read_text() == '{"epochs": 3}0;1;2;...'
    report = jitnb.report(compiled).to_dict()
    assert report["graphs"] and not report["fallbacks"]


@pytest.mark.breaks("native_call")
def test_the_first_call_keeps_neither_its_tensors_nor_its_callers_variables():
    def step(x, weight):
        hidden = (x * weight).sin()
        seen.append(weakref.ref(hidden))
        loss = hidden.sum()
        del hidden
        loss.backward()

    def caller():
        x, weight, _resource = torch.ones(3), torch.ones(3, requires_grad=True), Resource("caller")
        seen.extend(map(weakref.ref, (x, weight)))
        compiled(x, weight)

    seen, compiled = [], jitnb.compile(step)
    LOG.clear()
    caller()
    assert [each() for each in seen] == [None] * 3 and LOG == ["released caller"]
    assert len(jitnb.report(compiled).to_dict()["graphs"]) == 2
