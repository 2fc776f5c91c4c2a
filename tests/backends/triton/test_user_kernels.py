"""The user's own Triton kernels, called from compiled code."""

import pytest
import torch

import jitnb
from jitnb.recording.triton_writes import written_parameters
from tests.backends.triton.building import DEVICE

triton = pytest.importorskip("triton")
tl = triton.language


def jit(function):
    """`triton.jit`; on a CPU, as it is under TRITON_INTERPRET=1."""
    from triton.runtime.interpreter import InterpretedFunction

    return triton.jit(function) if DEVICE.type == "cuda" else InterpretedFunction(function)


@jit
def axpy(x, y, out, scale, n, BLOCK: tl.constexpr = 8, DTYPE: tl.constexpr = tl.float32):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, (scale * tl.load(x + i, i < n) + tl.load(y + i, i < n)).to(DTYPE), i < n)


def blocks(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@pytest.fixture(autouse=True)
def fresh():
    jitnb.reset()
    torch.manual_seed(0)


def compare(function, *calls, **options):
    """Returns the report's facts. Each call is a size, and more arguments."""
    compiled = jitnb.compile(function, **options)
    for n, *rest in calls:
        x = torch.randn(n, device=DEVICE)
        ours, theirs = x.clone(), x.clone()
        torch.testing.assert_close((compiled(ours, *rest), ours), (function(theirs, *rest), theirs))
    facts = jitnb.report().to_dict()
    assert not facts["fallbacks"]
    return facts


def test_a_launch_is_a_node_with_symbolic_sizes_and_numbers():
    def f(x, scale):
        out = torch.empty_like(x)
        axpy[blocks(len(x))](x.sin(), x, out, scale, len(x), DTYPE=tl.float16, num_warps=2)
        return out * 2

    facts = compare(f, (20, 0.5), (33, 2.0), (50, -3.0), fullgraph=True)
    assert len(facts["graphs"]) == 2
    assert sum(k["calls"] for k in facts["kernels"] if k["kind"] == "library" and "axpy" in k["name"]) == 3


def test_writes_to_an_input_and_keeps_what_it_does_not_write():
    def f(x):
        before, partly = x * 1, torch.ones_like(x)
        axpy[(3,)](x, x, x, 2, x.numel())
        axpy[1, 1](x, before, out=partly, scale=1.0, n=5)
        return before, partly, x + 1

    compare(f, (20,), (20,), fullgraph=True)


def test_autotuners_and_heuristics():
    timings = iter([2, 1] * 9)
    configs = [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 4})]
    tuned = triton.autotune(configs, key=["n"], do_bench=lambda call, quantiles: [next(timings)] * 3)(axpy)
    guessed = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"]) // 4})(axpy)

    def f(x):
        first, second = torch.zeros_like(x), torch.zeros_like(x)
        tuned[blocks(len(x))](x, x, first, 2.0, len(x))
        guessed[blocks(len(x))](x, first, second, 3.0, len(x))
        return second

    compare(f, (20,), (40,), fullgraph=True)
    assert tuned.best_config is configs[1]


def test_autograd_does_not_see_a_launch():
    weight = torch.ones(20, device=DEVICE, requires_grad=True)

    def f(x):
        y, out = x * weight, torch.empty_like(x)
        axpy[(3,)](y, x, out, 2.0, 20)
        return (out * y).sum()

    x = torch.randn(20, device=DEVICE)
    got, want = (torch.autograd.grad(g(x), weight) for g in (jitnb.compile(f, fullgraph=True), f))
    torch.testing.assert_close(got, want)


def part_of_a_tensor(x):
    y = x * 2
    axpy[(3,)](x, x, y[:4], 1.0, 20)  # writes past the view, as a pointer may
    return y + 1


def two_views(x):
    y = x * 2
    axpy[(3,)](y.view(4, 5), x, y, 1.0, 20)
    return y + 1


def result_is_used(x):
    y = x * 2
    launched = axpy[(3,)](x, x, y, 3.0, 20)
    return y + (launched is None)


@pytest.mark.parametrize("function", [part_of_a_tensor, two_views, result_is_used])
@pytest.mark.breaks
def test_what_a_graph_cannot_express_is_a_break(function):
    (entry,) = compare(function, (20,), (20,))["breaks"]
    assert "triton" in entry["reason"].lower()


def test_finding_the_written_parameters():
    def kernel(read, indices, stored, added, carried, handed_on, n):
        later = read
        for _ in range(n):
            tl.store(later, tl.load(indices).to(read.dtype.element_ty))
            later = carried + 1
        tl.store(stored + tl.load(indices), tl.load(indices))
        tl.atomic_add(tl.multiple_of(added, 16), 1)
        blocks(handed_on + 1)

    assert written_parameters(kernel) - {"n"} == {"read", "stored", "added", "carried", "handed_on"}
    assert written_parameters(axpy.fn) - {"BLOCK", "n", "scale", "DTYPE"} == {"out"}
