"""An operator on fakes whose sizes may be 0 or 1 in; its result out, with as little assumed of those sizes as is sound.

A mask may well select nothing. So while such sizes are about, PyTorch's shape rules are told to take their general
path, where they would otherwise assume that a size is not 0 or 1. Here are the cases in which that path is not enough.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitnb.recording.policy import INT64_MAX
from jitnb.torch_private import OpOverload, pytree, shape_settings, statically_known_true

aten = torch.ops.aten


def sizes_may_be_small(is_so: bool) -> contextlib.AbstractContextManager[Any]:
    return shape_settings.patch(backed_size_oblivious=is_so)


def result(
    free: set[Any], op: OpOverload, args: Sequence[Any], kwargs: Any, run: Callable[[], Any], apply: Callable[..., Any]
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


def _slice(x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> torch.Tensor:
    """Some releases of PyTorch give up on the size of the result, and make a symbol that has no example value."""
    sizes, strides = list(x.shape), list(x.stride())
    size = sizes[dim]

    def clamped(index: Any) -> Any:
        if index < 0:
            return _larger(index + size, 0)
        return size if statically_known_true(index >= INT64_MAX) else _smaller(index, size)

    first, last = 0 if start is None else clamped(start), size if end is None else clamped(end)
    offset = x.storage_offset() + first * strides[dim]
    sizes[dim], strides[dim] = (_larger(last - first, 0) + step - 1) // step, strides[dim] * step
    return x.as_strided(sizes, strides, offset)


def _smaller(a: Any, b: Any) -> Any:
    return a if statically_known_true(a <= b) else b if statically_known_true(b <= a) else torch.sym_min(a, b)


def _larger(a: Any, b: Any) -> Any:
    return a if statically_known_true(a >= b) else b if statically_known_true(b >= a) else torch.sym_max(a, b)
