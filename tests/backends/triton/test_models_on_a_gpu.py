"""What a GPU is asked to do for whole models, counted on the simulated driver, and the operators that only it has."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitnb
from jitnb.torch_private import TorchDispatchMode
from tests.autograd.harness import agree, graphs, leaf
from tests.backends.triton.building import DEVICE
from tests.loops.tracing import build

aten = torch.ops.aten


class Operators(TorchDispatchMode):
    """Counts the ATen calls that would launch a kernel."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        on_counters = all(not each.ndim for each in args if isinstance(each, torch.Tensor))  # which stay on the host
        self.count += not (op.is_view or "empty" in op.name() or "view" in op.name() or on_counters)
        return op(*args, **(kwargs or {}))


def kernels(kind):
    return [each for each in jitnb.report().to_dict()["kernels"] if each["kind"] == kind]


def calls(kind):
    return sum(kernel.clock()[0] for graph in graphs() for kernel in graph.kernels if kernel.kind == kind)


@pytest.fixture(autouse=True)
def afresh():
    jitnb.reset()
    torch.manual_seed(0)


def test_a_training_step_never_waits_and_launches_less_than_eager(simulated):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 8, "vocab_size": 32}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))
    twin, ids = copy.deepcopy(model), torch.randint(32, (2, 8))

    def step(model):
        model(input_ids=ids, labels=ids).loss.backward()

    compiled = jitnb.compile(step, backend="triton")
    compiled(model)
    model.zero_grad()
    launches, library_calls = simulated.launches, calls("library")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(model)
    launches = simulated.launches - launches + calls("library") - library_calls
    reads = [event for event in profile.events() if event.name in ("aten::_local_scalar_dense", "aten::nonzero")]
    assert not reads and not simulated.waits and not simulated.failed_assertions
    with Operators() as eager:
        step(twin)
    torch.testing.assert_close([each.grad for each in model.parameters()], [each.grad for each in twin.parameters()])
    assert 0 < launches < eager.count
    assert any("tl.device_assert" in each["source"] for each in kernels("generated"))


def after_three_steps(optimizer, compile):
    params, step = optimizer.param_groups[0]["params"], compile(lambda: optimizer.step())
    for _ in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        step()
    return params


def test_an_optimizer_launches_once_for_all_its_parameters(gpu):
    def train(compile):
        torch.manual_seed(0)
        params = [torch.randn(shape, device=DEVICE).requires_grad_() for shape in [(3,), (40, 70), (), (5, 2)]]
        return after_three_steps(torch.optim.AdamW(params), compile)

    torch.testing.assert_close(train(jitnb.compile(backend="triton")), train(lambda step: step))
    assert calls("generated") == 3 and not calls("library")
    assert gpu is None or gpu.launches == 3


def test_float32_is_never_computed_in_float64(gpu):
    def function(x):
        ramp = torch.arange(0, 3, 0.5, device=x.device)
        return x.var(1), torch.std_mean(x, 0), (x + 1).log2(), x.log10(), x.hypot(x + ramp), x.cumsum(1)

    x = torch.rand(7, 6, device=DEVICE) + 3
    torch.testing.assert_close(jitnb.compile(function, backend="triton")(x), function(x))
    assert not any("tl.float64" in each["source"] for each in kernels("generated"))


def test_nothing_is_asserted_that_eager_does_not_assert(gpu):
    """On a GPU an integer may be divided by zero."""
    function = lambda x, y: (x // y + 1, x % 3)
    x, y = torch.arange(8, device=DEVICE), torch.arange(1, 9, device=DEVICE)
    torch.testing.assert_close(jitnb.compile(function, backend="triton")(x, y), function(x, y))
    assert len(kernels("library")) == 1 and not any("assert" in each["source"] for each in kernels("generated"))


def test_dropout_between_pointwise_operators_fuses_and_draws_eagers_mask():
    def scenario(compile):
        x = leaf(5, 8).to(DEVICE)
        y = compile(lambda x: torch.native_dropout(x.sin(), 0.3, True)[0].cos())(x)
        return y, torch.autograd.grad(y.sum(), x), torch.rand(2, device=DEVICE)

    agree(scenario, "auto")
    assert [each["phase"] for each in kernels("generated")] == ["forward", "backward"]


@pytest.fixture
def cudnn():
    """Without a GPU, ATen's batch norm answers for cuDNN's in eager."""
    if DEVICE.type == "cuda":
        yield
        return

    def forward(*args):
        return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)

    def backward(x, gradient, *rest):
        return aten.native_batch_norm_backward(gradient, x, *rest[:5], True, rest[5], [True] * 3)

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_batch_norm", forward, "CPU")
    library.impl("cudnn_batch_norm_backward", backward, "CPU")
    yield
    library._destroy()


@pytest.mark.parametrize("training", [True, False])
def test_cudnn_batch_norm_fuses(cudnn, training):
    def scenario(compile):
        norm, x = nn.BatchNorm2d(3, device=DEVICE), leaf(4, 3, 5, 2, dtype=torch.float32).to(DEVICE)
        state = norm.weight, norm.bias, norm.running_mean, norm.running_var
        y = compile(lambda x: torch.cudnn_batch_norm(x, *state, training, 0.1, 1e-5)[0].sin())(x)
        return y, torch.autograd.grad(y.sum(), (x, *state[:2])), state

    agree(scenario, "auto")
    left_to_aten = [each["phase"] for each in kernels("library") if "norm" in each["name"]]
    assert left_to_aten in ([], [] if training else ["backward"])  # outside training a CPU saves empty statistics


@pytest.mark.parametrize("shape, has_weight", [((6,), True), ((3, 6), True), ((6,), False)])
def test_the_backward_of_rms_norm(shape, has_weight):
    x, weight, gradient = leaf(4, 3, 6), leaf(*shape) if has_weight else None, torch.randn(4, 3, 6).double()
    y, rstd = aten._fused_rms_norm(x, shape, weight, 1e-5)
    want = torch.autograd.grad(y, [x, weight][: 1 + has_weight], gradient)

    def backward(gradient, x, rstd, weight):
        return aten._fused_rms_norm_backward(gradient, x, shape, rstd, weight, [True, has_weight])[: 1 + has_weight]

    with torch.no_grad():
        compiled, record = build(backward, gradient, x, rstd, weight)
        torch.testing.assert_close(compiled(gradient, x, rstd, weight), want)
    assert {kernel.kind for kernel in record.kernels} == {"generated"}


def test_rms_norm_fuses():
    def scenario(compile):
        x, weight = leaf(4, 6).to(DEVICE), leaf(6).to(DEVICE)
        y = compile(lambda x, weight: F.rms_norm(x + 1, (6,), weight).sin())(x, weight)
        return y, torch.autograd.grad(y.sum(), (x, weight))

    agree(scenario, "auto")
    assert not kernels("library")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimizers_step_is_one_launch(simulated, dtype):
    def scenario(compile):
        params = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in [(700, 3), (), (5,), (2, 2)]]
        return after_three_steps(torch.optim.AdamW(params, 0.1), compile)

    agree(scenario, "triton", fullgraph=False)
    assert simulated.launches == 3 and not simulated.waits
