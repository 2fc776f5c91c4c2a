"""The kernels of consecutive regions run after the Python between them, and no other code can tell."""

import pytest
import torch
from torch import nn

import jitnb
from jitnb.backends.cpu import runtime
from jitnb.capture import limits
from jitnb.capture.running import postponing

X = torch.linspace(-1, 1, 8).view(2, 4)


class Block(nn.Linear):
    def __init__(self, after=lambda y: y):
        super().__init__(4, 4)
        self.after = after

    @jitnb.region
    def forward(self, x, kept):
        kept.append(y := x + super().forward(x).tanh())
        return self.after(y)


class Model(nn.Module):
    def __init__(self, blocks, between=lambda x: x):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(blocks), between

    def forward(self, x, kept):
        for block in self.blocks:
            x = self.between(block(x, kept))
        return x * 2


@pytest.fixture(autouse=True)
def batches(monkeypatch):
    """How many launches have waited together, each time."""
    sizes, catch_up = [], postponing.catch_up
    monkeypatch.setattr(postponing, "catch_up", lambda: (sizes.append(len(postponing._queue.launches)), catch_up())[1])
    jitnb.reset()
    with torch.no_grad():
        yield sizes
    assert not postponing.is_behind()


def check(model, batches):
    compiled = jitnb.compile(model)
    for x in (X, X + 1, X * 3):
        batches.clear()
        got, want = [], []
        torch.testing.assert_close((compiled(x, got), got), (model(x, want), want))
    return [size for size in batches if size]


def test_all_layers_and_what_follows_them_are_launched_together(batches):
    assert check(Model(Block() for _ in range(4)), batches) == [5]


@pytest.mark.parametrize("after", [lambda y: y[:, :].T.T, lambda y: y.masked_fill(y > 1, 0)])
def test_so_are_layers_that_return_views_or_use_masks(after, batches):
    assert check(Model(Block(after) for _ in range(4)), batches) == [5]


def test_a_graph_with_a_backward_pass_is_not_postponed(batches):
    with torch.enable_grad():
        assert not check(Model(Block() for _ in range(4)), batches)


def test_layers_of_two_kinds_may_take_turns(batches):
    assert check(Model(Block(after) for after in (torch.sin, torch.cos) * 2), batches) == [5]


def test_only_so_many_bytes_of_results_wait(batches, monkeypatch):
    monkeypatch.setattr(limits, "BYTES_POSTPONED", 2 * X.nbytes)
    assert check(Model(Block() for _ in range(4)), batches) == [2, 2]


@pytest.mark.parametrize("after", [lambda y: y[(y[:, 0] > 0).long()], lambda y: torch.linalg.qr(y.T)[0].T + 1])
def test_a_layer_that_can_raise_or_calls_aten_waits_for_those_before(after, batches):
    assert check(Model([Block(), Block(), Block(after), Block()]), batches) == [2, 2]


@pytest.mark.breaks
@pytest.mark.parametrize("is_inside", [False, True])
def test_python_sees_finished_values(is_inside, batches):
    look = lambda y: y * (y.tolist()[0][0] > -100) + torch.tensor(y.tolist())
    model = Model([Block(), Block(), Block(look)]) if is_inside else Model([Block(), Block(), Block()], look)
    assert check(model, batches)


SEEN = []


class Telling(Block):
    @jitnb.region
    def forward(self, x, kept):
        self.after(self, y := x + nn.Linear.forward(self, x))
        return y


@pytest.mark.parametrize("tell", [lambda layer, y: setattr(layer, "latest", y), lambda _, y: SEEN.append(y)])
def test_what_another_thread_could_find_in_a_module_or_a_global_has_its_values(tell, batches):
    assert max(check(Model(Telling(tell) for _ in range(4)), batches), default=0) <= 1


def test_a_finalizer_sees_finished_values(batches):
    class Recorder:
        def __del__(self):
            seen.append(self.value.clone())

    def between(x):
        model.recorders[-1].value = x
        model.recorders.pop()
        return x

    model, seen = Model([Block(), Block()], between), []
    for function in (compiled := jitnb.compile(model), compiled, model):
        model.recorders = [Recorder(), Recorder()]
        function(X * 7 if seen else X, [])
    torch.testing.assert_close(seen[2:4], seen[4:])
    assert batches


def test_an_interrupt_leaves_no_result_unwritten(monkeypatch):
    def interrupted_once(records):
        monkeypatch.undo()
        postponing._queue.launch_all = runtime.load_launch_all()
        raise KeyboardInterrupt

    monkeypatch.setattr(runtime, "load_launch_all", lambda: interrupted_once)
    model, got, want = Model(Block() for _ in range(4)), [], []
    compiled = jitnb.compile(model)
    compiled(X, [])
    with pytest.raises(KeyboardInterrupt):
        compiled(X + 5, got)
    model(X + 5, want)
    torch.testing.assert_close(got, want)
