"""torch.nn's harder layers, and how many compiles changing sizes cost. `layers.py` runs all of torch.nn."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import jitnb
from tests.recording.compiling import compile, facts, leaf, with_gradients
from tests.recording.layers import check

CAUSAL = nn.Transformer.generate_square_subsequent_mask(3)


@pytest.mark.parametrize(
    ("make", "args"),
    [
        (lambda: nn.LSTM(4, 3, 2, dropout=0.5, bidirectional=True), (leaf(2, 2, 4),)),
        (lambda: nn.GRU(4, 3, batch_first=True), (leaf(2, 3, 4), leaf(1, 2, 3))),
        (lambda: nn.RNN(4, 3), (leaf(3, 4),)),
        (lambda: nn.LSTM(4, 3, 2, dropout=0.5, bidirectional=True, batch_first=True), (leaf(2, 20, 4),)),
        (lambda: nn.LSTM(4, 3, proj_size=2, bias=False), (leaf(50, 2, 4), (leaf(1, 2, 2), leaf(1, 2, 3)))),
        (lambda: nn.GRU(4, 3, 2, dropout=0.5), (leaf(30, 2, 4).detach(),)),
        (lambda: nn.RNN(4, 3, nonlinearity="relu"), (leaf(50, 4),)),
        (lambda: nn.CTCLoss(), (leaf(5, 2, 4), torch.tensor([[1, 2], [3, 3]]), [5, 4], [1, 2])),
        (lambda: nn.CTCLoss(reduction="none"), (leaf(5, 4), torch.tensor([1, 2]), torch.tensor(5), torch.tensor(2))),
        (
            lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1),
            (leaf(2, 3, 4), CAUSAL),
        ),
        (lambda: nn.FractionalMaxPool3d(2, output_size=2), (leaf(1, 1, 4, 4, 4),)),
        (lambda: nn.MultiMarginLoss(), (leaf(2, 3), torch.tensor([2, 0]))),
        (lambda: nn.InstanceNorm1d(3, track_running_stats=True), (leaf(2, 3, 4),)),
    ],
)
def test_layer_is_one_graph(make, args):
    torch.manual_seed(0)
    report = check(make(), args, {}, backend="aot_eager")
    assert len(report["graphs"]) == 1 and not report["breaks"]


def test_lazy_layer_is_compiled_once_it_has_its_parameters():
    assert check(nn.LazyLinear(3), (leaf(2, 4),), {}, backend="aot_eager")["graphs"]


def test_recurrent_layer_over_varying_lengths_is_not_unrolled_for_each():
    layer = nn.LSTM(4, 3)
    function = lambda x: layer(x.sin())[0].cos()
    compiled = compile(function, fullgraph=True)
    for steps in (2, 3, 4, 5, 100):
        x = leaf(steps, 2, 4)
        torch.testing.assert_close(with_gradients(compiled, x), with_gradients(function, x))
    assert len(facts(compiled)["graphs"]) == 2 and not facts(compiled)["breaks"]


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, lambda: saved_tensors_hooks(torch.clone, torch.clone)])
def test_long_recurrent_layer_has_eagers_strides_draws_and_derivatives(hooks):
    layer = nn.GRU(2, 3, 2, dropout=0.5, batch_first=True)
    function = lambda x: layer(x.sin())[0]

    def observe(call):
        torch.manual_seed(0)
        x = leaf(2, 25, 2)
        with hooks():
            y = call(x)
        firsts = [torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=i == 2)[0] for i in range(3)]
        return y, y.stride(), firsts, torch.autograd.grad(firsts[2].square().sum(), x), torch.rand(1)

    torch.testing.assert_close(observe(jitnb.compile(function, fullgraph=True)), observe(function))


@pytest.mark.falls_back("unsupported")
def test_long_recurrent_layer_takes_batched_gradients():
    layer, x, rows = nn.GRU(2, 3), leaf(50, 2), torch.eye(3)
    function = lambda x: layer(x.sin())[1][0]

    def observe(call):
        y = call(x)
        of_row = lambda row: torch.autograd.grad(y, x, row, retain_graph=True)[0]
        return (
            torch.vmap(torch.vmap(of_row))(torch.stack([rows, -rows])),
            torch.autograd.grad(y, [x, *layer.parameters()], rows, is_grads_batched=True),
            torch.autograd.functional.hessian(lambda k: call(x * k).sum(), torch.ones(2), vectorize=True),
        )

    torch.testing.assert_close(observe(jitnb.compile(function, fullgraph=True)), observe(function))


def test_ctc_loss_takes_new_lengths_and_rejects_bad_ones():
    targets = torch.tensor([[1, 2, 1], [3, 3, 2]])
    function = lambda x, lengths: F.ctc_loss(x.log_softmax(-1), targets, torch.full((2,), 6), lengths)
    compiled = compile(function, fullgraph=True)
    for lengths in ([1, 2], [3, 3], [0, 1]):
        args = leaf(6, 2, 4), torch.tensor(lengths)
        torch.testing.assert_close(with_gradients(compiled, *args), with_gradients(function, *args))
    assert len(facts(compiled)["graphs"]) == 1
    with pytest.raises(RuntimeError, match="Expected tensor to have size at least 4"):
        compiled(leaf(6, 2, 4), torch.tensor([4, 1]))


def test_a_changing_weight_of_lerp_is_an_input():
    function = lambda x, weight: torch.lerp(x, x.sin(), weight) + x.cos().lerp_(x, weight=1 - weight)
    compiled = compile(function, fullgraph=True)
    for weight in (0.1, 0.2, 0.9, 1.0, 0.0, -3.0):
        torch.testing.assert_close(with_gradients(compiled, leaf(3), weight), with_gradients(function, leaf(3), weight))
    assert len(facts(compiled)["graphs"]) == 2


def test_a_changing_deviation_of_normal_is_an_input():
    function = lambda x, std: (torch.normal(x, std), torch.normal(std, std, (3,)), torch.normal(1, std, size=(40,)))
    compiled, x = compile(function), leaf(5, 7).detach()
    for std in (0.1, 0.2, 3.0, 0.0):
        torch.testing.assert_close(with_gradients(compiled, x, std), with_gradients(function, x, std))
    assert len(facts(compiled)["graphs"]) == 2 and not facts(compiled)["breaks"]
    with pytest.raises(RuntimeError, match="std >= 0"):
        compiled(x, -1.0)


@pytest.mark.breaks("data_dependent_shape", "tensor_value", "unsupported_operator")
def test_packed_sequences():
    layer = nn.GRU(4, 3)

    def function(x):
        packed = nn.utils.rnn.pack_padded_sequence(x.sin(), [3, 2])
        return nn.utils.rnn.pad_packed_sequence(layer(packed)[0])[0].cos()

    compiled = compile(function)
    for _ in range(2):
        torch.testing.assert_close(with_gradients(compiled, leaf(3, 2, 4)), with_gradients(function, leaf(3, 2, 4)))
    assert facts(compiled)["graphs"]


def test_forty_batch_sizes_cost_two_compiles():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(2), nn.Linear(9, 8),
        nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
    )  # fmt: skip
    compiled = compile(model, fullgraph=True)
    for batch in range(2, 42):
        x = leaf(batch, 2, 6, 6)
        torch.testing.assert_close(with_gradients(compiled, x), with_gradients(model, x), rtol=1e-3, atol=1e-3)
    assert len(facts(compiled)["graphs"]) == 2


@pytest.mark.parametrize(
    ("options", "graphs"),
    [
        ({"scale_factor": 2, "mode": "bilinear"}, 2),
        ({"size": (7, 4), "mode": "bicubic", "align_corners": True}, 2),
        ({"scale_factor": 1.125}, 2),
    ],
)
def test_interpolation_with_changing_sizes(options, graphs):
    function = lambda x: F.interpolate(x, **options)
    compiled = compile(function, fullgraph=True)
    for n in (3, 4, 5):
        x = leaf(n, 2, n, n + 1)
        torch.testing.assert_close(with_gradients(compiled, x), with_gradients(function, x))
    assert len(facts(compiled)["graphs"]) == graphs


@pytest.mark.parametrize("numbers", [(2, 3, 0, -1), (0.5, 0.25, 2.0)])
def test_a_changing_exponent_or_base_is_an_input(numbers):
    function = lambda x, k: (x**k, (k * k + 1) ** x.type(torch.DoubleTensor))
    compiled = compile(function, fullgraph=True)
    for k in numbers:
        got, want = with_gradients(compiled, leaf(3), k), with_gradients(function, leaf(3), k)
        torch.testing.assert_close(got, want, equal_nan=True)
    assert len(facts(compiled)["graphs"]) == 2


def test_a_changing_subscript_is_an_input():
    def function(x, t):
        y = x * 2
        y[t] = y[t - 1] * 0.5
        y[..., t, 0] += 1
        y[x[:, :, 0] > 0, t] = 3.0
        return y, x[None, [0, 1], t, [1, 2]], x[t, t, t], x[:t].sum(0)

    compiled, x = compile(function, fullgraph=True), leaf(9, 9, 9)
    for t in range(2, 8):
        torch.testing.assert_close(with_gradients(compiled, x, t), with_gradients(function, x, t))
    assert len(facts(compiled)["graphs"]) == 2
    torch.testing.assert_close(with_gradients(compiled, x, -2), with_gradients(function, x, -2))
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        compiled(x, 9)


@pytest.mark.parametrize(
    ("make", "batch"),
    [
        (lambda: nn.GRU(2, 3, 2, dropout=0.3, bidirectional=True), 4),
        (lambda: nn.GRU(2, 41, bias=False), 29),  # several tasks, the last of them narrow, and on several threads
        (lambda: nn.LSTM(2, 3, 2, dropout=0.3, bidirectional=True), 1),
        (lambda: nn.LSTM(2, 41), 29),
        (lambda: nn.RNN(2, 3, 2, bidirectional=True), 4),
        (lambda: nn.RNN(2, 3, nonlinearity="relu", bias=False), 4),
    ],
)
def test_long_layers_with_a_loop_of_ours_have_eagers_gradients(make, batch, monkeypatch):
    layer = make().double()
    x = leaf(50, batch, 2).double()
    first = leaf(2, layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size).double()

    def function(x, first):
        output, last = layer(x, tuple(first) if layer.mode == "LSTM" else first[0])
        return [each.sin().sum() for each in (output, last[0], last[-1])]

    def observe(call):
        torch.manual_seed(0)
        losses = call(x, first)
        return losses, [torch.autograd.grad(y, [x, first, *layer.parameters()], retain_graph=True) for y in losses]

    want = observe(function)
    monkeypatch.setattr("jitnb.recording.whole_calls._run", None)
    torch.testing.assert_close(observe(jitnb.compile(function, fullgraph=True)), want)


@pytest.mark.no_kernels
def test_a_long_layer_with_weights_of_the_wrong_shape_raises_eagers_error():
    weights = [torch.ones(9, 2), torch.ones(9, 2)]
    function = lambda x, first: torch.gru(x, first, weights, False, 1, 0.0, False, False, False)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        jitnb.compile(function)(torch.ones(50, 1, 2), torch.ones(1, 1, 3))
