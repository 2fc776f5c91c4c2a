"""A mistake of the user's is left for eager to raise. A mistake of the recorder's is never taken for one."""

import pytest
import torch
import torch.nn.functional as F

from jitnb.recording import effects, fakes, graph, modes, recorder, rewrites, trials
from tests.recording.compiling import compile, facts


def program(x, index):
    with torch.no_grad():
        return F.one_hot(index, 3) * x.softmax(1)[x.shape[0] - 1] + F.conv1d(x, x[None])


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        *[
            (owner, name, error)
            for owner, name in [
                (recorder.Recorder, "_check_result"),
                (graph.GraphBuilder, "add_operator"),
                (graph.GraphBuilder, "add_query"),
                (modes.Modes, "call"),
                (effects.Effects, "observe"),
                (fakes.RecordingMode, "_corrected"),
                (trials, "_dummy"),
                (rewrites, "rewritten"),
            ]
            for error in (NameError, TypeError)
        ],
        (rewrites, "_select_symbols", NameError),
        (fakes, "_with_example_sizes", NameError),
    ],
)
def test_a_planted_error_is_raised(monkeypatch, owner, name, error):
    def planted(*args, **kwargs):
        raise error("planted")

    trials.try_call.cache_clear()
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(error, match="planted"):
        compile(program, dynamic=True)(torch.ones(2, 3), torch.tensor(1))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: F.one_hot(3),
        lambda x: F.one_hot(x.long(), None),
        lambda x: F.dropout(None, 0.5),
        lambda x: F.interpolate(x),
        lambda x: torch.lerp(x),
        lambda x: torch.lstm(x, x, x),
        lambda x: torch.tensor([x.sum(), [x.sum()]]),
        lambda x: torch.add(x, x, out=3),
        lambda x: torch.as_strided(3, (1,), (1,)),
        lambda x: torch.autograd.grad(x),
        lambda x: torch.autograd.grad(3, x, create_graph=True),
        lambda x: torch.is_autocast_enabled("abacus"),
        lambda x: torch.set_autocast_enabled("cpu", "yes"),
        lambda x: torch.Tensor.type(3),
        lambda x: x.size(4),
        lambda x: len(x.sum()),
    ],
)
@pytest.mark.breaks
def test_the_users_mistake_raises_as_in_eager(mistake):
    with pytest.raises(Exception) as eager:
        mistake(torch.ones(2))
    compiled = compile(lambda x: mistake(x + 1))
    with pytest.raises(eager.type) as ours:
        compiled(torch.zeros(2))
    assert str(ours.value) == str(eager.value) and facts(compiled)["graphs"]
