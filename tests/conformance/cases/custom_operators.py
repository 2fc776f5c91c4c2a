"""Operators defined with torch.library. Their bodies and backward formulas are ordinary Python, run on every call."""

import itertools

import torch
from torch.utils.checkpoint import checkpoint

from tests.conformance.observing import outcome

_serials = itertools.count()


def _define(body, writes=(), fake=torch.empty_like, name=None):
    op = torch.library.custom_op(name or f"conformance::op{next(_serials)}", body, mutates_args=writes)
    op.register_fake(fake)
    return op


def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def _noise(x: torch.Tensor) -> torch.Tensor:
    return torch.randn_like(x)


def _logging_to(log):
    def body(x: torch.Tensor) -> torch.Tensor:
        log.append(x.tolist())
        return x.clone()

    return _define(body)


def _gradient(f):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    return torch.autograd.grad(f(x), x)[0]


def case_backward_reads_the_present_setting(compile):
    settings, op = {}, _define(_copy)
    op.register_autograd(lambda ctx, gradient: gradient * settings["scale"])
    f = compile(lambda x: op(x * 3).sum())
    return [_gradient(f) for settings["scale"] in (2.0, -0.25)]


def case_backward_and_setup_context_run_on_real_tensors_each_time(compile):
    log, op = [], _define(_copy)

    def setup_context(ctx, inputs, output):
        ctx.turn = len(log)
        log.append(inputs[0].tolist())

    def backward(ctx, gradient):
        log.append(type(gradient).__name__)
        return gradient * ctx.turn

    op.register_autograd(backward, setup_context=setup_context)
    f = compile(lambda x: op(x * 3).sum())
    return [_gradient(f) for _ in range(3)], log


def case_backward_is_registered_after_the_first_call(compile):
    op = _define(_copy)
    f = compile(lambda x: op(x * 3).sum())
    before = outcome(_gradient, f)
    op.register_autograd(lambda ctx, gradient: -gradient)
    return before, _gradient(f)


def case_body_draws_under_checkpoint(compile):
    noise = _define(_noise)
    block = lambda x: (noise(x.detach()) * x).cos()
    return _gradient(compile(lambda x: checkpoint(block, x * 3, use_reentrant=False).sum())), torch.rand(1)


def case_body_draws_in_its_turn_even_if_unused(compile):
    noise = _define(_noise)

    def f(x):
        first = torch.rand(2)
        noise(x)
        return first + noise(x) * torch.rand(2)

    return compile(f)(torch.ones(2)), torch.rand(1)


def case_body_takes_its_turn_among_side_effects(compile):
    log = []
    tap = _logging_to(log)

    def f(x):
        log.append("before")
        tap(x + 1)
        log.append("between")
        return tap(x * 2) + tap(x * 2)

    return compile(f)(torch.ones(1)), log


def case_body_runs_once_when_a_later_operator_raises(compile):
    log = []
    tap = _logging_to(log)
    f = compile(lambda x, index: tap(x + 1)[index] * 2)
    return [outcome(f, torch.ones(2), torch.tensor([index])) for index in (1, 2)], log


def case_body_runs_under_autocast(compile):
    def gram(x: torch.Tensor) -> torch.Tensor:
        return x @ x.T

    op = _define(gram)  # its fake says float32

    def switches(x):
        with torch.autocast("cpu"):
            return op(x + 1) * 2

    with torch.autocast("cpu"):
        outside = compile(lambda x: op(x + 1) * 2)(torch.eye(4))
    return outside, compile(switches)(torch.eye(4))


def case_written_arguments_alias_or_overlap(compile):
    def bump(a: torch.Tensor, b: torch.Tensor, read: torch.Tensor) -> None:
        a += 1
        b += read * 10

    op = _define(bump, ("a", "b"), lambda a, b, read: None)

    def f(x):
        y = x * 2
        op(x, x, x)
        op(y[:2], y[1:], x[:2])
        return x + y

    x = torch.arange(3.0)
    return compile(f)(x), x


def case_operator_is_defined_again(compile):
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x.double().repeat(2)

    name = f"op{next(_serials)}"
    f, results = compile(lambda x: getattr(torch.ops.conformance, name)(x + 1) * 2), []
    for body in (_copy, doubled):
        _define(body, name=f"conformance::{name}")
        results.append(f(torch.ones(2)))
    return results


def case_composite_operator_of_a_library_reads_a_setting(compile):
    library, name, settings = torch.library.Library("conformance", "FRAGMENT"), f"op{next(_serials)}", {}
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, lambda x: x * settings["scale"], "CompositeImplicitAutograd")
    packet = getattr(torch.ops.conformance, name)
    f = compile(lambda x: (packet(x.sin()) + packet.default(x)).sum())
    return [_gradient(f) for settings["scale"] in (2.0, 5.0)]


def case_operator_inside_a_custom_function(compile):
    log = []
    tap = _logging_to(log)

    class Tapped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: tap(x))
        backward = staticmethod(lambda ctx, gradient: tap(gradient))

    f = compile(lambda x: Tapped.apply(x * 3).sum())
    return _gradient(f), _gradient(f), log
