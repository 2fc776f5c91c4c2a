"""The loop IR: what a kernel computes at each point of its axes. How to tile, order and vectorise is left to a target.

A kernel means this, where the passes follow from which reductions each value needs:

    for each point of `axes`, in any order:
        for each pass:
            for each point of `reduction_axes`: accumulate `Reduce`s; do the stores and checks that depend on the point
            do the stores and checks that depend on no reduction axis

Evaluating any expression at any point is safe: indices are in range or masked, and integer divisors are not 0.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import torch

from jitnb.deferred import sympy
from jitnb.journal.origin import Origin

# A size known only at run time is an expanded polynomial with integer coefficients in integer symbols.
# Whatever else a size needs (floor division, max) is computed by the host, and arrives as a symbol of its own.
Size: TypeAlias = "int | sympy.Expr"

_LIVE: WeakValueDictionary[tuple[object, ...], object] = WeakValueDictionary()
# For pure functions of sizes and interned nodes. A model's layers ask the same few questions over and over.
remembered = lru_cache(maxsize=4096)


class Interned(type):
    """Makes equal nodes one object, so that comparing takes constant time and common subexpressions are shared.

    It is the metaclass of frozen dataclasses with `eq=False`, whose fields must all be given by position.
    """

    def __call__(cls, *fields: object) -> Any:
        # 0.0, -0.0, 0 and False are equal to Python, and NaN is not equal to itself.
        key = (cls, *[field.hex() if type(field) is float else field for field in fields])
        node = _LIVE.get(key)
        if node is None:
            node = _LIVE[key] = super().__call__(*fields)
        return node


@dataclass(frozen=True, eq=False)
class Buffer:
    """Flat memory. Element 0 is at the tensor's `data_ptr()`; a bool takes one byte."""

    name: str
    dtype: torch.dtype
    length: Size  # in elements
    device: torch.device


# Indices


@dataclass(frozen=True, eq=False)
class Axis(metaclass=Interned):
    name: str
    extent: Size  # never the constant 0 or 1, but a symbolic extent may turn out to be either


@dataclass(frozen=True, eq=False)
class Quotient(metaclass=Interned):
    """`index // divisor`. The divisor is positive, and the index is not negative wherever the result is used."""

    index: Index
    divisor: Size


@dataclass(frozen=True, eq=False)
class Remainder(metaclass=Interned):
    """`index % divisor`, on the same terms."""

    index: Index
    divisor: Size


@dataclass(frozen=True, eq=False)
class Lookup(metaclass=Interned):
    """An int64 value used as an index, as in a gather."""

    value: Value


Atom: TypeAlias = Axis | Quotient | Remainder | Lookup


@dataclass(frozen=True, eq=False)
class Index(metaclass=Interned):
    """`offset + sum(atom * coefficient)`. Build these with `indexing.py`, which keeps them simplified."""

    terms: tuple[tuple[Atom, Size], ...]
    offset: Size

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(axes_of(atom) for atom, _ in self.terms))


def axes_of(atom: Atom) -> frozenset[Axis]:
    if isinstance(atom, Axis):
        return frozenset([atom])
    return atom.value.axes if isinstance(atom, Lookup) else atom.index.axes


@remembered
def lookups_in(index: Index) -> tuple[Value, ...]:
    found: list[Value] = []
    for atom, _ in index.terms:
        if isinstance(atom, Lookup):
            found.append(atom.value)
        elif not isinstance(atom, Axis):
            found += lookups_in(atom.index)
    return tuple(found)


# Values. float16 and bfloat16 are only loaded, stored and cast: all arithmetic on them is written out in float32.


class Value(metaclass=Interned):
    dtype: torch.dtype
    operands: tuple[Value, ...]  # the values that this one needs, those inside its index included
    axes: frozenset[Axis]  # the axes along which it varies

    def _link(self, operands: tuple[Value, ...], axes: frozenset[Axis] = frozenset()) -> None:
        object.__setattr__(self, "operands", operands)
        object.__setattr__(self, "axes", axes.union(*[operand.axes for operand in operands]))


@dataclass(frozen=True, eq=False)
class Constant(Value):
    value: bool | int | float  # exactly representable in `dtype`
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self._link(())


@dataclass(frozen=True, eq=False)
class FloatInput(Value):
    """A Python float that is passed at run time."""

    symbol: sympy.Symbol
    dtype = torch.float64

    def __post_init__(self) -> None:
        self._link(())


@dataclass(frozen=True, eq=False)
class Position(Value):
    """An index as a value: `arange`, a bound to compare with, or a run-time int."""

    index: Index
    dtype = torch.int64

    def __post_init__(self) -> None:
        self._link(lookups_in(self.index), self.index.axes)


@dataclass(frozen=True, eq=False)
class Load(Value):
    buffer: Buffer
    index: Index
    mask: Value | None  # where false, no memory is touched and the result is 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.buffer.dtype)
        self._link(lookups_in(self.index) + ((self.mask,) if self.mask else ()), self.index.axes)


@dataclass(frozen=True, eq=False)
class Apply(Value):
    """One of `PRIMITIVES`. Operands have one dtype, but for the condition of "where"."""

    op: str
    args: tuple[Value, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self._link(self.args)


@dataclass(frozen=True, eq=False)
class Reduce(Value):
    """`value` combined over all of the kernel's reduction axes, in any order, in `value`'s own dtype.

    A float sum must be as accurate as a blocked one. "max" and "min" let NaN win; on bools they are any and all.
    """

    op: str  # a key of `REDUCTIONS`
    value: Value
    over: tuple[Axis, ...]  # the kernel's `reduction_axes`

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.value.dtype)
        object.__setattr__(self, "operands", (self.value,))
        object.__setattr__(self, "axes", self.value.axes.difference(self.over))


@dataclass(frozen=True, eq=False)
class Product(Value):
    """In the epilogue of a matmul or convolution: the result's element at (`row`, `column`)."""

    row: Axis
    column: Axis
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self._link((), frozenset([self.row, self.column]))


# Name -> the kinds of operand it takes: b(ool), i(nteger), f(loat32 or 64). Each is rounded by itself: a target never
# contracts a product and a sum, since `x * k - max(x * k)` must be exactly 0 somewhere. Integers wrap.
PRIMITIVES = {
    **dict.fromkeys(["add", "sub", "mul", "neg", "abs"], "if"),
    **dict.fromkeys(["maximum", "minimum"], "if"),  # NaN wins
    **dict.fromkeys(["eq", "ne", "lt", "le"], "if"),  # give bool; only "ne" is true of NaN
    **dict.fromkeys(["and", "or", "xor", "not"], "bi"),
    **dict.fromkeys(["shl", "shr"], "i"),  # by 0 to width - 1; "shr" copies the sign of a signed type
    **dict.fromkeys(["truncdiv", "rem"], "i"),  # as in C; the divisor is never 0 or -1
    **dict.fromkeys(["div", "fma", "fmod", "sqrt", "copysign", "floor", "ceil", "trunc", "round"], "f"),  # ties to even
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "pow", "atan2"], "f"),
    "where": "bif",  # (condition, if true, if false)
    "cast": "bif",  # as `Tensor.to`; half types are cast only to and from float32
    "bitcast": "if",  # between types of one width
}

# Name -> the primitive that combines two terms.
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


# Steps of a program


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    index: Index
    value: Value  # of the buffer's dtype
    mask: Value | None = None  # where false, nothing is written
    accumulate: bool = False  # add to what is there
    # A scatter: points that differ along these axes may write one element, so they go in order, or atomically.
    collides: frozenset[Axis] = frozenset()
    reduction: str = "sum"  # how it accumulates: one of the target's `scatter_reductions`

    @property
    def operands(self) -> list[Value]:
        return [self.value, *lookups_in(self.index), *([self.mask] if self.mask else [])]

    @property
    def axes(self) -> frozenset[Axis]:
        return self.index.axes.union(self.collides, *(value.axes for value in self.operands))


@dataclass(eq=False, kw_only=True)
class Step:
    name: str = ""
    origins: tuple[Origin, ...] = ()
    nodes: tuple[str, ...] = ()  # the graph nodes that it computes
    boundary: str = ""  # why fusion stopped here


@dataclass(eq=False)
class Kernel(Step):
    """A kernel reads a buffer that it also writes only at the element that the same point writes, and sees the old
    value there. Apart from that, what it writes overlaps nothing that it reads.
    """

    axes: tuple[Axis, ...]  # those that can be merged have been; the last has the smallest stride in the first store
    reduction_axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    checks: tuple[Value, ...] = ()  # bools. If one is false anywhere, the run stops after this kernel and raises.


@dataclass(frozen=True)
class BufferView:
    """A strided tensor inside a buffer."""

    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0


def all_values(roots: Sequence[Value], known: Container[Value] = ()) -> list[Value]:
    """Every value that `roots` need, each after its operands, stopping short of those that are `known`.

    Iterative, since chains can be thousands deep.
    """
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order.append(value)
        elif value not in seen and value not in known:
            seen.add(value)
            stack.append((value, True))
            stack += [(operand, False) for operand in reversed(value.operands) if operand not in seen]
    return order


def roots_of(kernel: Kernel) -> list[Value]:
    return [*kernel.checks, *(value for store in kernel.stores for value in store.operands)]


def values_in(kernel: Kernel) -> list[Value]:
    return list(_values_of(tuple(roots_of(kernel))))


_values_of = lru_cache(maxsize=1024)(all_values)


def loads_in(kernel: Kernel) -> list[Load]:
    return [value for value in values_in(kernel) if isinstance(value, Load)]


def indices_in(kernel: Kernel) -> list[Index]:
    found = [value.index for value in values_in(kernel) if isinstance(value, Load | Position)]
    return list(dict.fromkeys([*(store.index for store in kernel.stores), *found]))
