"""Fourier transforms are ATen's. This asks it for one of half the size where only the real part is read.

That is so in the gradient of every real transform, and in the common `ifft(x).real`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from jitnb.graphs.notes import value_of
from jitnb.loops import indexing
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Formula, indices_for, read, resized
from jitnb.loops.pairs import Complex, Form, in_form
from jitnb.loops.rules.joining import overlaid, within
from jitnb.loops.rules.table import complex_rule
from jitnb.loops.rules.views import flip, roll

aten = torch.ops.aten


def _is_read_as_real(node: fx.Node) -> bool:
    if not node.args[1] or not all(isinstance(value_of(node).shape[dim], int) for dim in node.args[1]):
        return False
    last = (-1, value_of(node).dim())
    takes_real = lambda pick: pick.target is aten.select.int and pick.args[1] in last and pick.args[2] == 0
    return all(user.target is aten.view_as_real.default and all(map(takes_real, user.users)) for user in node.users)


def _at_negated_frequencies(b: Builder, x: Formula, dims: Sequence[int]) -> Formula:
    """For the first half of the last of `dims`."""
    *others, last = dims
    x, length = roll(b, flip(b, x, others), [1] * len(others), others) if others else x, x.shape[last]
    shape = resized(x.shape, last, length // 2 + 1)
    indices = indices_for(shape)
    is_mirrored = within(indexing.shifted(indices[last], -1), length)
    indices[last] = indexing.combine([(indices[last], -1)], length)
    return overlaid(shape, x.narrow(last, 0, 1), x, indices, is_mirrored)


@complex_rule("_fft_c2c.default", applies=_is_read_as_real)
def real_part_of_transform(b: Builder, z: Complex, dims: Sequence[int], normalisation: int, forward: bool) -> Formula:
    """It is the transform of `(z[k] + conj(z[-k])) / 2`, whose second half is the mirror image of its first."""
    dims, z = sorted(dim % z.real.ndim for dim in dims), z.conj() if forward else z
    length = z.real.shape[dims[-1]]
    first_half = z.map(lambda part: part.narrow(dims[-1], 0, length // 2 + 1) * 0.5)
    mirrored = z.map(lambda part: _at_negated_frequencies(b, part, dims) * 0.5)
    spectrum = (first_half + mirrored.conj()).joined()
    memory = in_form(b.view(spectrum, range(spectrum.ndim)), Form(is_complex=True))
    return read(b.call(aten._fft_c2r.default, (memory, dims, normalisation, length), b.shape, b.dtype))
