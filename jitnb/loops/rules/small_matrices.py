"""Factorisations and solutions for matrices of up to 4 x 4, written out so that a kernel's lanes run along the batch.

ATen calls LAPACK once for each matrix. Whether LAPACK finds a nearly singular matrix singular depends on its rounding,
so a kernel only marks the doubtful ones, and ATen is asked about those. Errors are thus exactly eager's.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from jitnb.graphs.notes import is_backward, value_of
from jitnb.loops.builder import Builder
from jitnb.loops.formulas import Decline, Formula, log, maximum, positions, read, scalar, sqrt, where
from jitnb.loops.rules.arithmetic import sign
from jitnb.loops.rules.table import rule
from jitnb.loops.sizes import dense_strides, same_layout
from jitnb.torch_private import outside_modes, unset_fake_temporarily

aten = torch.ops.aten
_LARGEST = 4  # the scheduler unrolls no longer axis, and each element of the result would then repeat all the work
# Matrices that lie further apart would be gathered element by element, so the batch is first made the inner dimension.
_LONGEST_STEP, _WORTH_TRANSPOSING = 9, 256
_DOUBT = 256  # in units of rounding: a relative determinant below this may be 0 in another order of arithmetic

# A row of a right-hand side, or one element of a matrix, is a formula of the shape (*batch, 1, columns or 1).
Rows = list[Formula]
Matrix = list[list[Formula]]


def _is_small(node: fx.Node) -> bool:
    matrix = value_of(node.args[node.target is aten.cholesky_solve.default])
    is_fixed = isinstance(matrix.shape[-1], int) and matrix.shape[-1] <= _LARGEST
    return is_fixed and matrix.dtype in (torch.float32, torch.float64) and matrix.is_cpu


def _is_small_and_checked(node: fx.Node) -> bool:
    """If the caller looks at `info` itself, it also sees what LAPACK leaves of a matrix that it gives up on."""
    infos = [pick for pick in node.users if pick.args[1] == len(value_of(node)) - 1]
    checks = [user.target is aten._linalg_check_errors.default for info in infos for user in info.users]
    return _is_small(node) and any(checks) and not node.kwargs.get("check_errors")


def _rows(x: Formula) -> Rows:
    return [x.narrow(-2, row, 1) for row in range(x.shape[-2])]


def _elements(b: Builder, x: Formula) -> Matrix:
    x = b.reusable(x)
    if x.shape[-2] * x.shape[-1] > _LONGEST_STEP and b.symbols.estimate(x.numel) >= _WORTH_TRANSPOSING:
        x = read(b.view(x, (x.ndim - 2, x.ndim - 1, *range(x.ndim - 2))))
    return [[row.narrow(-1, column, 1) for column in range(x.shape[-1])] for row in _rows(x)]


def _stacked(parts: Sequence[Formula], dim: int) -> Formula:
    place, result = positions((len(parts), *[1] * (-1 - dim)), 0), parts[-1]
    for number, part in enumerate(parts[:-1]):
        result = where(place.eq(number), part, result)
    return result


def _matrix(elements: Matrix) -> Formula:
    return _stacked([_stacked(row, -1) for row in elements], -2)


def _product(factors: Sequence[Formula]) -> Formula:
    return functools.reduce(operator.mul, factors)


def _exchanged(rows: Rows, first: int, pivot: Formula) -> Rows:
    """With row `first` and row `pivot`, which is not before it, exchanged."""
    result = list(rows)
    for other in range(first + 1, len(rows)):
        result[first] = where(pivot.eq(other), rows[other], result[first])
        result[other] = where(pivot.eq(other), rows[first], rows[other])
    return result


def _substituted(triangle: Matrix, rows: Rows, is_upper: bool, is_unit: bool = False) -> Rows:
    rows, order = list(rows), sorted(range(len(rows)), reverse=is_upper)
    for count, i in enumerate(order):
        for j in order[:count]:
            rows[i] = rows[i] - triangle[i][j] * rows[j]
        rows[i] = rows[i] if is_unit else rows[i] / triangle[i][i]
    return rows


def _transposed(elements: Matrix) -> Matrix:
    return list(map(list, zip(*elements)))


class Factors(NamedTuple):
    """An LU factorisation as LAPACK packs it, but with pivots counted from 0."""

    lu: Matrix
    pivots: list[Formula]

    @property
    def diagonal(self) -> list[Formula]:
        return [row[k] for k, row in enumerate(self.lu)]

    @property
    def parity(self) -> Formula:
        one = scalar(1, self.lu[0][0].dtype)
        return _product([where(pivot.eq(k), one, -one) for k, pivot in enumerate(self.pivots)])

    def packed(self) -> tuple[Formula, Formula]:
        pivots = _stacked(self.pivots, -1) + 1
        return _matrix(self.lu), pivots.reshape(pivots.shape[:-2] + pivots.shape[-1:])

    def solve(self, rows: Rows, adjoint: bool = False) -> Rows:
        exchanges = list(enumerate(self.pivots))
        if adjoint:
            rows = _substituted(_transposed(self.lu), _substituted(_transposed(self.lu), rows, False), True, True)
        for first, pivot in exchanges[::-1] if adjoint else exchanges:
            rows = _exchanged(rows, first, pivot)
        return rows if adjoint else _substituted(self.lu, _substituted(self.lu, rows, False, True), True)


def _factored(a: Matrix) -> Factors:
    """Gaussian elimination with partial pivoting."""
    pivots = []
    for k in range(len(a)):
        best, pivot = abs(a[k][k]), scalar(k, torch.int32).expand(a[k][k].shape)
        for i in range(k + 1, len(a)):
            is_better = abs(a[i][k]) > best
            best, pivot = where(is_better, abs(a[i][k]), best), where(is_better, i, pivot)
        pivots.append(pivot)
        a = _transposed([_exchanged(column, k, pivot) for column in _transposed(a)])
        for row in a[k + 1 :]:
            row[k] = row[k] / where(a[k][k].eq(0), 1, a[k][k])
            row[k + 1 :] = [x - row[k] * above for x, above in zip(row[k + 1 :], a[k][k + 1 :])]
    return Factors(a, pivots)


@functools.cache
def _factors_the_transpose(op: Callable[..., Sequence[torch.Tensor]]) -> bool:
    """Some operators do so with a contiguous matrix, depending on the release. Their gradients count on it."""
    with outside_modes(), unset_fake_temporarily():
        a = torch.tensor([[2, 1], [0, 1]], dtype=torch.float32, device="cpu")
        results = op(a, a)[:-1] if op is aten._linalg_solve_ex.default else op(a)
        return not results[-2][0, 1]


def _is_transposed(b: Builder, op: Callable[..., Sequence[torch.Tensor]]) -> bool:
    shape, strides = b.symbols.shape(matrix := value_of(b.node.args[0])), b.symbols.strides(matrix)
    return _factors_the_transpose(op) and same_layout(shape, strides, dense_strides(shape))


def _factored_as_in_eager(b: Builder, a: Formula) -> Factors:
    return _factored(_elements(b, a.transpose(-2, -1) if _is_transposed(b, b.node.target) else a))


def lapack_info(a: torch.Tensor, is_doubtful: torch.Tensor, factorise: Callable[..., Any]) -> torch.Tensor:
    info = torch.zeros_like(is_doubtful, dtype=torch.int32)
    if is_doubtful.any():
        info[is_doubtful] = factorise(a[is_doubtful]).info
    return info


def _info(b: Builder, a: Formula, shares: Sequence[Formula], factorise: Callable[..., Any]) -> Formula:
    """`shares` are the pivots, each relative to the size that it would have in a sound matrix."""
    is_doubtful = ~(_product(shares) > _DOUBT * torch.finfo(a.dtype).eps)
    flags = b.view(is_doubtful.reshape(a.shape[:-2]), range(a.ndim - 2))
    return read(b.call(lapack_info, (b.view(a), flags, factorise), a.shape[:-2], torch.int32))


def _solvable(b: Builder, a: Formula) -> tuple[Factors, Formula]:
    """The factors and `info`. A pivot of 0 either raises, or is a rounding error away from LAPACK's."""
    elements = _elements(b, a := b.store(a))
    factors, scale = _factored(elements), functools.reduce(maximum, [abs(x) for row in elements for x in row])
    info = _info(b, a, [abs(pivot) / scale for pivot in factors.diagonal], torch.linalg.lu_factor_ex)
    for k, pivot in enumerate(factors.diagonal):
        factors.lu[k][k] = where(pivot.eq(0), scale * torch.finfo(a.dtype).eps, pivot)
    return factors, info


def _on_side(solve: Callable[[Rows], Rows], rhs: Formula, left: bool) -> Formula:
    result = _stacked(solve(_rows(rhs if left else rhs.transpose(-2, -1))), -2)
    return result if left else result.transpose(-2, -1)


@rule("_linalg_det.default", applies=_is_small)
def determinant(b: Builder, a: Formula) -> tuple[Formula, ...]:
    factors = _factored_as_in_eager(b, a)
    return factors.parity * _product(factors.diagonal), *factors.packed()


@rule("_linalg_slogdet.default", applies=_is_small)
def log_determinant(b: Builder, a: Formula) -> tuple[Formula, ...]:
    factors = _factored_as_in_eager(b, a)
    size = functools.reduce(operator.add, [log(abs(pivot)) for pivot in factors.diagonal])
    return factors.parity * _product([sign(pivot) for pivot in factors.diagonal]), size, *factors.packed()


@rule("_linalg_solve_ex.default", applies=_is_small_and_checked)
def solve(b: Builder, a: Formula, rhs: Formula, left: bool, check_errors: bool) -> tuple[Formula, ...]:
    is_vector = rhs.ndim == 1 or rhs.shape == a.shape[:-1]
    is_transposed = _is_transposed(b, aten._linalg_solve_ex.default)
    factors, info = _solvable(b, a.transpose(-2, -1) if is_transposed else a)
    solver = functools.partial(factors.solve, adjoint=is_transposed == left)
    return _on_side(solver, b.reusable(rhs.unsqueeze(-1) if is_vector else rhs), left), *factors.packed(), info


@rule("linalg_inv_ex.default", applies=_is_small_and_checked)
def inverse(b: Builder, a: Formula, check_errors: bool) -> tuple[Formula, Formula]:
    is_transposed = _is_transposed(b, aten._linalg_solve_ex.default)
    factors, info = _solvable(b, a.transpose(-2, -1) if is_transposed else a)
    identity = positions(a.shape[-2:], 0).eq(positions(a.shape[-2:], 1)).to(a.dtype)
    return _stacked(factors.solve(_rows(identity), is_transposed), -2), info


@rule("linalg_lu_solve.default", applies=_is_small)
def solve_factored(b: Builder, lu: Formula, pivots: Formula, rhs: Formula, left: bool, adjoint: bool) -> Formula:
    if not (is_backward(b.node) or b.node.args[1].target is operator.getitem):
        raise Decline  # the user's own pivots, which ATen checks
    factors = Factors(_elements(b, lu), [pivot - 1 for pivot in _elements(b, pivots.unsqueeze(-2))[0]])
    return _on_side(functools.partial(factors.solve, adjoint=adjoint == left), b.reusable(rhs), left)


@rule("linalg_cholesky_ex.default", applies=_is_small_and_checked)
def cholesky(b: Builder, a: Formula, upper: bool, check_errors: bool) -> tuple[Formula, Formula]:
    a = b.store(a)
    factor, shares = _elements(b, a.transpose(-2, -1) if upper else a), []
    for i, row in enumerate(factor):
        scale = abs(row[i])
        for j in range(i + 1):
            rest = functools.reduce(operator.sub, [row[k] * factor[j][k] for k in range(j)], row[j])
            row[j] = rest / factor[j][j] if j < i else sqrt(where(rest <= 0, scale * torch.finfo(a.dtype).eps, rest))
        shares.append(maximum(rest, 0) / scale)
        row[i + 1 :] = [scalar(0, a.dtype)] * (len(row) - i - 1)
    info = _info(b, a, shares, functools.partial(torch.linalg.cholesky_ex, upper=upper))
    return _matrix(_transposed(factor) if upper else factor), info


@rule("linalg_solve_triangular.default", applies=_is_small)
def solve_triangular(b: Builder, a: Formula, rhs: Formula, upper: bool, left: bool, unitriangular: bool) -> Formula:
    triangle = _elements(b, a if left else a.transpose(-2, -1))
    return _on_side(lambda rows: _substituted(triangle, rows, upper == left, unitriangular), b.reusable(rhs), left)


@rule("cholesky_solve.default", applies=_is_small)
def solve_with_cholesky(b: Builder, rhs: Formula, factor: Formula, upper: bool) -> Formula:
    lower = _elements(b, factor.transpose(-2, -1) if upper else factor)
    return _stacked(_substituted(_transposed(lower), _substituted(lower, _rows(b.reusable(rhs)), False), True), -2)
