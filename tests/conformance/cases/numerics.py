"""Special values, integer arithmetic, dtypes and accuracy.

Odd lengths such as 37 are meant to cover both a vector loop and its tail.
"""

import torch
import torch.nn.functional as F

from tests.conformance.observing import outcome

NAN, INF = float("nan"), float("inf")


def _cycle(values, dtype=torch.float32, length=37):
    return torch.tensor([values[i % len(values)] for i in range(length)], dtype=dtype)


def _within(actual, exact, tolerance):
    return bool(((actual.double() - exact).abs() <= tolerance * exact.abs()).all())


def case_nan_through_min_max_clamp(compile):
    """NaN in either operand survives min, max, clamp and relu, but not fmax."""

    def f(a, b):
        return (
            torch.maximum(a, b),
            torch.minimum(a, b),
            a.clamp(-1, 1),
            a.clamp(min=b),
            a.relu(),
            torch.fmax(a, b),
            a.amax(),
            b.amin(),
        )

    return compile(f)(_cycle([NAN, 2, -INF, -3, INF]), _cycle([1, NAN, -2]))


def case_argmax_ties_and_nan(compile):
    """Arg reductions pick the first of tied values, and the first NaN beats every number."""

    def f(x):
        return x.argmax(1), x.argmin(1), tuple(x.max(1)), tuple(x.min(1))

    x = torch.zeros(5, 37)
    x[1, [9, 17, 36]] = 4
    x[2, [20, 35]] = NAN
    x[2, 3] = INF
    x[3] = -INF
    x[4, 36] = NAN
    return compile(f)(x)


def case_softmax_huge_and_infinite(compile):
    """Softmax stays finite for huge scaled logits and gives NaN only where infinities force it."""

    def f(x, gain):
        scores = x * gain
        return scores.softmax(1), scores.logsumexp(1)

    g = compile(f)
    plain = torch.linspace(-1.3, 2.9, 38).view(2, 19)
    masked = plain.clone()
    masked[0], masked[1, ::2] = -INF, -INF
    return [g(x, torch.tensor(k)) for x, k in ((plain, 3.7e13), (masked, 1.0), (plain, 3e38))]


def case_integer_division_signs(compile):
    """Floor and truncating division, remainder and fmod get every sign combination right."""

    def f(a, b):
        return a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a.fmod(b), a // -4, a % -4

    g = compile(f)
    return [
        g(_cycle([11, -11, 0, 8, -big], dtype), _cycle([4, -4, 3], dtype))
        for dtype, big in ((torch.int32, 2**30 + 1), (torch.int64, 2**60 + 1))
    ]


def case_integer_division_by_zero_raises(compile):
    """A zero integer divisor raises a catchable error, and later calls still work."""

    def quotient(a, b):
        return a // b

    def rest(a, b):
        return a % b

    a, good = torch.arange(37), torch.full((37,), 5)
    bad = good.clone()
    bad[21] = 0
    return [[outcome(g, a, b) for b in (good, bad, good)] for g in (compile(quotient), compile(rest))]


def case_narrow_integers_wrap_each_step(compile):
    """Eight-bit intermediates wrap before they are compared, divided or widened."""

    def f(x):
        return (x * 3).to(torch.int32), (x + 100) // 2, -x > 20, (x - 120).float()

    g = compile(f)
    return (
        g(_cycle([0, 7, 130, 255], torch.uint8)),
        g(torch.tensor(250, dtype=torch.uint8)),
        g(_cycle([-128, -9, 60, 127], torch.int8)),
    )


def case_int32_wraps_but_sum_widens(compile):
    """Pointwise int32 arithmetic wraps, while its sum is taken in int64."""

    def f(x):
        return (x * 48271).long(), x + 1 > x, x.sum()

    g = compile(f)
    top = 2**31 - 1
    return g(_cycle([top, 70001, -5], torch.int32)), g(torch.tensor(top, dtype=torch.int32))


def case_promotion_ranks(compile):
    """A zero-dimensional operand widens the result only when it is of a higher category."""

    def f(x, other):
        return x / other, x + other

    g = compile(f)
    x = torch.tensor([1.0, 6.0], requires_grad=True)
    wide = torch.tensor(4.0, dtype=torch.float64)
    small = torch.tensor([1, 6], dtype=torch.int16)
    return [
        g(*pair)
        for pair in (
            (x, wide),
            (x, wide.view(1)),
            (small, wide),
            (small, torch.tensor(4)),
            (x.detach().half(), x.detach().bfloat16()),
        )
    ]


def case_bool_arithmetic(compile):
    """Bool addition saturates; bool sums and scans count, in the requested dtype."""

    def f(a, b):
        always = torch.ones(5, dtype=torch.bool)
        return (
            (a + b).int(),
            a * b,
            (~a).int(),
            a ^ b,
            a.sum(),
            a.cumsum(0),
            always.cumsum(0),
            always.cumsum(0, dtype=torch.float16),
        )

    return compile(f)(_cycle([1, 0], torch.bool), _cycle([1, 1, 0], torch.bool))


def case_explicit_downcast_rounds(compile):
    """A written-out trip through a 16-bit float really rounds and really overflows."""

    def f(x):
        return x - x.half().float(), x - x.bfloat16().float()

    return compile(f)(_cycle([1025.3, -3001.7, 70000.0, 259.0]))


def case_long_sum_stays_accurate(compile):
    """Summing four million floats is accurate to one part in ten thousand."""

    def f(x):
        return x.sum(), x.mean()

    x = torch.full((1 << 22,), 0.1)
    one = x[0].double()
    total, mean = compile(f)(x)
    return _within(total, one * x.numel(), 1e-4), _within(mean, one, 1e-4), str(total.dtype)


def case_variance_with_large_mean(compile):
    """Variance and layer norm do not cancel away when the mean dwarfs the spread."""

    def f(x):
        return x.var(1), x.var(1, correction=0), F.layer_norm(x, x.shape[1:])

    x = (torch.arange(606.0).view(2, 303) * 7 % 13) / 4 + 5000
    sample, population, normed = compile(f)(x)
    exact = x.double()
    return (
        _within(sample, exact.var(1), 1e-3),
        _within(population, exact.var(1, correction=0), 1e-3),
        bool((normed - F.layer_norm(exact, (303,))).abs().max() < 1e-2),
        str(sample.dtype),
    )


def case_std_at_extreme_scale(compile):
    """A standard deviation that fits the dtype is returned even if its square would not fit."""

    def f(x):
        return x.std()

    g = compile(f)
    inputs = [_cycle([1, -2, 4]) * scale for scale in (1e25, 1e-25)]
    return [_within(g(x), x.double().std(), 1e-3) for x in inputs]


def case_float_floor_division_edges(compile):
    """Float floor division rounds the exact quotient down, not the rounded quotient."""

    def f(a, b):
        return a // b

    g = compile(f)
    return [
        g(_cycle([2, 3, -2, 4, 9], dtype), _cycle([0.2, 0.1, 0.4], dtype)) for dtype in (torch.float32, torch.float64)
    ]
