"""`sort` and `topk`. A kernel turns the elements into integer *keys*, a routine ranks those, and the values are read at
the places that it gives.

Where eager's sort is not stable, the order of equal elements follows from the C++ library that PyTorch was built with.
The routine leaves them as GNU's library does, so it is used only where a trial shows that eager does the same.
"""

from __future__ import annotations

import zlib
from functools import cache
from typing import NamedTuple

import torch

from jitnb.graphs.notes import value_of
from jitnb.loops import values
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, apply, indices_for, positions, read, resized, scalar, where
from jitnb.loops.ir import BufferView, Size
from jitnb.loops.routines import Ranking
from jitnb.loops.rules.arithmetic import is_nan
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import dense_strides, product
from jitnb.torch_private import unset_fake_temporarily

_LONGEST_ROW = 2**31 - 64  # the routine keeps places in 32 bits
_RADIX_SORTED = 32768  # from so many integers in one ascending row, eager may use a radix sort on all its threads
_GNU_SORT, _GNU_TOPK = 4232046497, 258764585  # checksums of the places in `_eagers_ties`


class Ties(NamedTuple):
    sort_is_stable: bool
    sort_is_gnus: bool
    topk_is_gnus: bool


@cache
def _eagers_ties() -> Ties:
    checksum = lambda *found: zlib.crc32(str([each.indices.tolist() for each in found]).encode())
    with unset_fake_temporarily():
        x = torch.tensor([place * place % 13 for place in range(640)], dtype=torch.float32, device="cpu")
        unstable, stable = checksum(x.sort()), checksum(x.sort(stable=True))
        chosen = checksum(x.topk(10), x.topk(11), x.topk(200), x.topk(200, sorted=False))
    return Ties(unstable == stable, unstable == _GNU_SORT, chosen == _GNU_TOPK)


def _keys(x: Formula, is_descending: bool) -> Formula:
    """Integers that rise in the wanted order. The two zeros are equal, and so are all NaNs, which count as largest."""
    x, dtype = x.widened(), torch.int64 if x.dtype.itemsize == 8 else torch.int32
    if x.dtype.is_floating_point:
        bits, largest = (x + 0.0).bits_as(dtype), torch.iinfo(dtype).max
        x = where(is_nan(x), largest, where(bits < 0, bits ^ largest, bits))
    return ~x.to(dtype) if is_descending else x.to(dtype)


def _ranked(b: Builder, x: Formula, keys: Formula, dim: int, count: Size, method: str) -> tuple[Formula, Formula]:
    length, shape = x.shape[dim], resized(x.shape, dim, count)
    b.require(scalar(length, torch.int64) < _LONGEST_ROW)
    order = [*(each for each in range(x.ndim) if each != dim), dim]
    source, out = b.view(keys, order), b.allocate(shape, torch.int64, dense_strides(shape, order))
    rows = product(resized(shape, dim, 1))
    matrices = [BufferView(v.buffer, (rows, n), (n, 1), v.offset) for v, n in ((source, length), (out, count))]
    routine = Ranking(matrices[0], matrices[1], method)
    if not b.target.implements(routine, b.symbols.hints):
        raise Decline
    b.emit(routine)
    indices = indices_for(shape)
    indices[dim] = values.lookup(read(out).value)
    return Formula(shape, x.at(indices)), read(out)


@rule("sort.default")
def sort(b: Builder, x: Formula, dim: int, descending: bool, stable: bool | None = False) -> tuple[Formula, Formula]:
    if not x.ndim or b.device.type != "cpu" or b.symbols.strides(value_of(b.node.args[0]))[dim] == 0:
        raise Decline  # eager leaves a row of one repeated element as it is
    may_be_long = not isinstance(x.numel, int) or x.numel >= _RADIX_SORTED
    if x.ndim == 1 and may_be_long and not descending and not x.dtype.is_floating_point:
        raise Decline
    dim, x, ties = dim % x.ndim, b.reusable(x), _eagers_ties()
    keys = _keys(x, descending)
    if stable or ties.sort_is_stable:
        if keys.dtype == torch.int64:
            raise Decline
        keys = apply("shl", keys.to(torch.int64), 32) | positions(x.shape, dim)  # no two are equal
    elif not ties.sort_is_gnus:
        raise Decline
    return _ranked(b, x, keys, dim, x.shape[dim], "sort")


rule("sort.stable")(lambda b, x, stable, dim, descending: sort(b, x, dim, descending, stable))


@rule("topk.default")
def topk(b: Builder, x: Formula, count: Size, dim: int, largest: bool, is_sorted: bool) -> tuple[Formula, Formula]:
    if not x.ndim or x.dtype == torch.bool or b.device.type != "cpu" or not _eagers_ties().topk_is_gnus:
        raise Decline
    x = b.reusable(x)
    return _ranked(b, x, _keys(x, largest), dim % x.ndim, count, "select and sort" if is_sorted else "select")
