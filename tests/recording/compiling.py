"""Whole compiled calls, for tests of what capture makes of torch's features."""

import torch

import jitnb


def compile(function, **options):
    jitnb.reset()
    return jitnb.compile(function, backend="aot_eager", **options)


def facts(compiled):
    report = jitnb.report(compiled).to_dict()
    assert not report["fallbacks"]
    return report


def break_kinds(compiled):
    return [entry["kind"] for entry in facts(compiled)["breaks"]]


def with_gradients(function, *args):
    """The results of a seeded call on copies of the arguments, and the gradients of those that require one."""
    args = [x.detach().clone().requires_grad_(x.requires_grad) if type(x) is torch.Tensor else x for x in args]
    torch.manual_seed(0)
    result = function(*args)
    leaves = torch.utils._pytree.tree_leaves(result)
    live = [y for y in leaves if isinstance(y, torch.Tensor) and y.requires_grad]
    if live:
        sum((y * torch.linspace(1, 2, y.numel()).view(y.shape)).sum() for y in live).backward()
    return result, [getattr(y, "requires_grad", None) for y in leaves], [getattr(x, "grad", None) for x in args]


def assert_as_eager(function, *args, breaks=(), **options):
    compiled = compile(function, **options)
    for _ in range(2):
        torch.testing.assert_close(with_gradients(compiled, *args), with_gradients(function, *args))
    assert break_kinds(compiled) == list(breaks), jitnb.report(compiled)
    assert facts(compiled)["graphs"] and not facts(compiled)["recompiles"], jitnb.report(compiled)
    return compiled


def leaf(*shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel()).view(shape).requires_grad_()
