"""Shape rules for an export whose sizes may be 0 or 1, since a mask may select nothing.

PyTorch's rules normally assume that a symbolic size is at least 2. While smaller ones are possible, they are told to
take their general path. This file handles the operators for which that is not enough.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from jitnb.deferred import sympy
from jitnb.recording.policy import INT64_MAX
from jitnb.torch_private import Arguments, Keywords, OpOverload, pytree, shape_settings, statically_known_true

aten = torch.ops.aten


def sizes_may_be_small(is_so: bool) -> contextlib.AbstractContextManager[Any]:
    return shape_settings.patch(backed_size_oblivious=is_so)


def result(
    free: set[sympy.Symbol],
    op: OpOverload,
    args: Arguments,
    kwargs: Keywords,
    run: Callable[[], object],
    apply: Callable[..., object],
) -> Any:
    """`free` holds the symbols that may be small. `run` applies PyTorch's rule, and `apply` one of ours."""
    is_general = op.overloadpacket is not aten.squeeze  # the rank of whose result depends on the sizes
    if is_general and op.is_view:
        x, numbers = args[0], [each for each in pytree.tree_leaves(args[1:]) if isinstance(each, torch.SymInt)]
        sizes = [size for size in (*x.shape, *x.stride(), x.storage_offset()) if isinstance(size, torch.SymInt)]
        is_general = any(each.node.expr.free_symbols & free for each in (*numbers, *sizes))
        for number in numbers if is_general else ():
            bool(number < 0)  # a guard, since a negative one counts from the end
    if is_general:
        with contextlib.suppress(RuntimeError):  # as when the example broadcasts a size that happens to be 1
            return apply(_slice, *args, **kwargs) if op is aten.slice.Tensor else run()
    with sizes_may_be_small(False):
        return run()


def _slice(
    x: torch.Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> torch.Tensor:
    """Some releases of PyTorch give up on the size of the result, and make a symbol that has no example value."""
    sizes, strides = list(x.shape), list(x.stride())
    size = sizes[dim]

    def clamped(index: int) -> Any:
        if index < 0:
            return _larger(index + size, 0)
        return size if statically_known_true(index >= INT64_MAX) else _smaller(index, size)

    first, last = 0 if start is None else clamped(start), size if end is None else clamped(end)
    offset = x.storage_offset() + first * strides[dim]
    sizes[dim], strides[dim] = (_larger(last - first, 0) + step - 1) // step, strides[dim] * step
    return x.as_strided(sizes, strides, offset)


def _smaller(a: int, b: int) -> Any:
    return a if statically_known_true(a <= b) else b if statically_known_true(b <= a) else torch.sym_min(a, b)


def _larger(a: int, b: int) -> Any:
    return a if statically_known_true(a >= b) else b if statically_known_true(b >= a) else torch.sym_max(a, b)
