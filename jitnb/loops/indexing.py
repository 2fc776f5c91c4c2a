"""Simplifies indices, so that a view of a view is still a strided view: `(4*i + j) // 4` is `i` if `j < 4`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jitnb.loops.ir import Atom, Axis, Index, Lookup, Quotient, Remainder, Size, axes_of, remembered
from jitnb.loops.sizes import dense_strides, exact_quotient, surely_at_most, tidy

ZERO = Index((), 0)


@remembered
def index_of(item: Index | Atom | Size) -> Index:
    if isinstance(item, Index):
        return item
    if isinstance(item, Axis | Quotient | Remainder | Lookup):
        return Index(((item, 1),), 0)
    return Index((), tidy(item))


def combine(parts: Iterable[tuple[Index | Atom, Size]], offset: Size = 0) -> Index:
    """`offset + sum(part * factor)`."""
    return _combined(tuple(parts), offset)


@remembered
def _combined(parts: tuple[tuple[Index | Atom, Size], ...], offset: Size) -> Index:
    terms: dict[Atom, Size] = {}
    for part, factor in parts:
        offset = offset + _add_terms(terms, index_of(part), factor)
    while (whole := _take_whole_division(terms)) is not None:
        offset = offset + whole
    return Index(tuple(sorted(terms.items(), key=_rank)), tidy(offset))


def shifted(index: Index, offset: Size) -> Index:
    return Index(index.terms, tidy(index.offset + offset))


def _add_terms(terms: dict[Atom, Size], index: Index, factor: Size) -> Size:
    for atom, coefficient in index.terms:
        terms[atom] = tidy(terms.get(atom, 0) + coefficient * factor)
        if terms[atom] == 0:
            del terms[atom]
    return index.offset * factor


def _take_whole_division(terms: dict[Atom, Size]) -> Size | None:
    """Rewrite one `x // d * d + x % d` as `x`, which undoes a reshape. Returns the change in the offset."""
    for atom, factor in terms.items():
        if isinstance(atom, Remainder):
            whole, step = quotient(atom.index, atom.divisor), factor * atom.divisor
            if whole.terms and all(terms.get(a) == tidy(c * step) for a, c in whole.terms):
                del terms[atom]
                return _add_terms(terms, whole, -step) + _add_terms(terms, atom.index, factor)
    return None


def _rank(term: tuple[Atom, Size]) -> tuple[str, ...]:
    atom = term[0]
    if isinstance(atom, Axis):
        return ("", atom.name)
    return (type(atom).__name__, *sorted(axis.name for axis in axes_of(atom)))


def lower_bound(index: Index) -> Size | None:
    return _bound(index, upper=False)


def upper_bound(index: Index) -> Size | None:
    return _bound(index, upper=True)


@remembered
def _bound(index: Index, upper: bool) -> Size | None:
    total = index.offset
    for atom, coefficient in index.terms:
        is_rising = surely_at_most(0, coefficient)
        if not is_rising and not surely_at_most(coefficient, 0):
            return None
        extreme = _largest(atom) if is_rising == upper else _smallest(atom)
        if extreme is None:
            return None
        total = total + coefficient * extreme
    return tidy(total)


def _smallest(atom: Atom) -> Size | None:
    if isinstance(atom, Quotient | Remainder):
        return 0 if is_nonnegative(atom.index) else None
    return 0  # a lookup has been clamped into its range


def _largest(atom: Atom) -> Size | None:
    if isinstance(atom, Axis):
        return atom.extent - 1
    if isinstance(atom, Remainder):
        return atom.divisor - 1
    if isinstance(atom, Lookup) or (top := upper_bound(atom.index)) is None:
        return None
    if isinstance(top, int) and isinstance(atom.divisor, int):
        return max(top, 0) // atom.divisor
    count = exact_quotient(tidy(top + 1), atom.divisor)
    return None if count is None else count - 1


def is_nonnegative(index: Index) -> bool:
    low = lower_bound(index)
    return low is not None and surely_at_most(0, low)


def is_below(index: Index, limit: Size) -> bool:
    top = upper_bound(index)
    return top is not None and surely_at_most(top + 1, limit)


def _split(index: Index, divisor: Size) -> tuple[Index, Index]:
    """`whole` and `rest` with `index == whole * divisor + rest`. `rest` is not negative where `index` is not."""
    whole, rest = [], []
    for atom, coefficient in index.terms:
        share = exact_quotient(coefficient, divisor)
        if share is None:
            rest.append((atom, coefficient))
        else:
            whole.append((atom, share))
    if isinstance(index.offset, int) and isinstance(divisor, int):
        carried, left = divmod(index.offset, divisor)
    else:
        share = exact_quotient(index.offset, divisor)
        carried, left = (0, index.offset) if share is None else (share, 0)
    for whole_offset, rest_offset in ((carried, left), (0, index.offset)):
        if is_nonnegative(remaining := Index(tuple(rest), rest_offset)):
            return Index(tuple(whole), whole_offset), remaining
    return ZERO, index


def _common_step(index: Index, divisor: Size) -> tuple[Size, Index, Index] | None:
    """A factor `step` of the divisor such that `index == coarse * step + fine` and `fine < step`."""
    for _, step in index.terms:
        if step != 1 and surely_at_most(1, step) and exact_quotient(divisor, step) is not None:
            coarse, fine = _split(index, step)
            if coarse.terms and is_below(fine, step):
                return step, coarse, fine
    return None


@remembered
def quotient(index: Index, divisor: Size) -> Index:
    if divisor == 1:
        return index
    whole, rest = _split(index, divisor)
    if is_below(rest, divisor):
        return whole
    if found := _common_step(rest, divisor):
        part = quotient(found[1], exact_quotient(divisor, found[0]))
    elif rest.offset == 0 and len(rest.terms) == 1 and isinstance(inner := rest.terms[0][0], Quotient):
        is_nested = rest.terms[0][1] == 1
        part = quotient(inner.index, tidy(inner.divisor * divisor)) if is_nested else index_of(Quotient(rest, divisor))
    else:
        part = index_of(Quotient(rest, divisor))
    return part if whole is ZERO else combine([(whole, 1), (part, 1)])


@remembered
def remainder(index: Index, divisor: Size) -> Index:
    if divisor == 1:
        return ZERO
    _, rest = _split(index, divisor)
    if is_below(rest, divisor):
        return rest
    if found := _common_step(rest, divisor):
        step, coarse, fine = found
        return combine([(remainder(coarse, exact_quotient(divisor, step)), step), (fine, 1)])
    return index_of(Remainder(rest, divisor))


def flatten(indices: Sequence[Index | Atom], shape: Sequence[Size]) -> Index:
    """The row-major position of an element."""
    return combine(zip(indices, dense_strides(shape)))


def unflatten(flat: Index, shape: Sequence[Size]) -> list[Index]:
    parts = []
    for size in reversed(shape[1:]):
        parts.append(remainder(flat, size))
        flat = quotient(flat, size)
    return [flat, *reversed(parts)] if shape else []


def strides_of(index: Index) -> dict[Axis, Size] | None:
    """The coefficient of each axis, if the index is a plain strided one."""
    strides = {atom: coefficient for atom, coefficient in index.terms if isinstance(atom, Axis)}
    return strides if len(strides) == len(index.terms) else None


def atoms_in(index: Index) -> list[Atom]:
    """Its atoms, those nested in divisions included."""
    found: list[Atom] = []
    for atom, _ in index.terms:
        found.append(atom)
        if isinstance(atom, Quotient | Remainder):
            found += atoms_in(atom.index)
    return found
