"""Writes the values, stores and checks of a kernel as the statements of one Triton function.

A value is a block with a lane for each point of the block dimensions along which it varies, and one lane along the
others; or a scalar, if it varies along none. Triton's broadcasting does the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from jitnb.backends.triton import primitives
from jitnb.backends.triton.tiling import GridLayout
from jitnb.deferred import sympy
from jitnb.loops import ir
from jitnb.loops.passes import Pass
from jitnb.loops.sizes import points_of, tidy
from jitnb.loops.values import identity
from jitnb.writing import FunctionWriter


class TritonBody(FunctionWriter):
    """The statements written so far, the variables in scope, and the parameters that they mention."""

    def __init__(self, kernel: ir.Kernel, layout: GridLayout, buffer_names: dict[ir.Buffer, str]) -> None:
        super().__init__()
        self.layout = layout
        groups = {"y": layout.y, "x": layout.x, "r": kernel.reduction_axes, "s": layout.serial}
        self.groups = {name: axes for name, axes in groups.items() if axes}
        self.dimensions = [name for name in self.groups if name != "s"]  # of a block; `s` is a scalar
        self.index_type = "tl.int64" if layout.wide else "tl.int32"
        self.buffer_names = buffer_names
        self.pointers: dict[ir.Buffer, str] = {}
        self.integers: dict[sympy.Symbol, str] = {}
        self.floats: dict[sympy.Symbol, str] = {}
        self.names: dict[ir.Value, str] = {}
        self._axis_lines: dict[str, set[str]] = {}  # for each group, the definitions of the axes that are in use
        self._group_ends: list[tuple[int, str, set[str]]] = []  # where those go: (position, indent, lines)
        self._variables = 0

    def fresh(self, stem: str) -> str:
        self._variables += 1
        return f"{stem}{self._variables - 1}"

    def define_axes(self) -> None:
        """Insert the definitions of axes. Only when the body is complete is it known which are needed."""
        for position, indent, lines in reversed(self._group_ends):
            self.lines[position:position] = [indent + line for line in sorted(lines)]

    @contextmanager
    def loop(self, header: str) -> Iterator[None]:
        outer_names = self.names.copy()
        with self.block(header):
            yield
        self.names = outer_names

    # Blocks

    def lanes(self, dimension: str, count: str = "") -> str:
        text = f"tl.arange(0, {count or dimension.upper() + '_BLOCK'})"
        if len(self.dimensions) > 1:
            text += f"[{', '.join(':' if other == dimension else 'None' for other in self.dimensions)}]"
        return text + (".to(tl.int64)" if self.layout.wide else "")

    def define_group(self, group: str, points: str) -> None:
        self.line(f"{group} = {points}")
        if group != "s":
            self.line(f"{group}_mask = {group} < {self.extent(group)}")
        self._axis_lines[group] = set()
        self._group_ends.append((len(self.lines), self.indent, self._axis_lines[group]))

    def extent(self, group: str) -> str:
        return self.size(points_of(self.groups[group]))

    def dimensions_of(self, axes: frozenset[ir.Axis]) -> list[str]:
        return [name for name in self.dimensions if not axes.isdisjoint(self.groups[name])]

    def shape(self, dimensions: Sequence[str]) -> str:
        return f"[{', '.join(f'{name.upper()}_BLOCK' if name in dimensions else '1' for name in self.dimensions)}]"

    def mask(self, axes: frozenset[ir.Axis], condition: ir.Value | None = None) -> str:
        masks = [f"{name}_mask" for name in self.dimensions_of(axes)]
        return " & ".join([*masks, *([self.names[condition]] if condition else [])])

    # Sizes and indices

    def size(self, size: ir.Size) -> str:
        """Text that binds at least as tightly as a product does."""
        if isinstance(size, int) or size.is_Integer:
            return str(size)
        if size.is_Symbol:
            return self.integers.setdefault(size, f"n{len(self.integers)}")
        if size.is_Pow:
            return " * ".join([self.size(size.base)] * int(size.exp))
        parts = [self.size(part) for part in size.args]
        return f"({_sum(parts)})" if size.is_Add else " * ".join(parts)

    def _divisor(self, size: ir.Size) -> str:
        text = self.size(size)
        return f"({text})" if " " in text and not sympy.sympify(size).is_Add else text

    def _axis(self, axis: ir.Axis) -> str:
        group, axes = next(item for item in self.groups.items() if axis in item[1])
        if len(axes) == 1:
            return group
        place = axes.index(axis)
        text = group if axis is axes[-1] else f"{group} // {self._divisor(points_of(axes[place + 1 :]))}"
        text += f" % {self._divisor(axis.extent)}" if place else ""
        self._axis_lines[group].add(f"{group}{place} = {text}")
        return f"{group}{place}"

    def _atom(self, atom: ir.Atom) -> str:
        if isinstance(atom, ir.Axis):
            return self._axis(atom)
        if isinstance(atom, ir.Lookup):
            return self.names[atom.value]
        operator = "//" if isinstance(atom, ir.Quotient) else "%"
        return f"({_grouped(self.index(atom.index))} {operator} {self._divisor(atom.divisor)})"

    def index(self, index: ir.Index) -> str:
        remaining = dict(index.terms)
        terms: list[tuple[str, ir.Size]] = []
        for group, axes in self.groups.items():
            # Where memory is laid out as the group is, the flat position serves, and nothing needs dividing.
            step = remaining.get(axes[-1])
            strides = [points_of(axes[place + 1 :]) for place in range(len(axes))]
            if step is not None and all(remaining.get(a, 0) == tidy(step * s) for a, s in zip(axes, strides)):
                terms.append((group, step))
                remaining = {atom: coefficient for atom, coefficient in remaining.items() if atom not in axes}
        terms += [(self._atom(atom), coefficient) for atom, coefficient in remaining.items()]
        parts = [name if k == 1 else f"-{name}" if k == -1 else f"{self.size(k)} * {name}" for name, k in terms]
        return _sum([*parts, *([self.size(index.offset)] if index.offset != 0 or not parts else [])])

    def pointer(self, buffer: ir.Buffer) -> str:
        return self.pointers.setdefault(buffer, self.buffer_names[buffer])

    def _address(self, buffer: ir.Buffer, index: ir.Index, axes: frozenset[ir.Axis]) -> str:
        """A pointer for each point of `axes`: Triton broadcasts values and masks to pointers, not the other way."""
        offset = self.index(index)
        text = self.pointer(buffer) + ("" if offset == "0" else f" + {_grouped(offset)}")
        missing = set(self.dimensions_of(axes)).difference(self.dimensions_of(index.axes))
        return f"{text} + tl.zeros({self.shape(list(missing))}, tl.int32)" if missing else text

    # Values

    def compute(self, roots: Sequence[ir.Value]) -> None:
        for value in ir.all_values(roots, self.names):
            if isinstance(value, ir.Constant):
                self.names[value] = primitives.typed(value.value, value.dtype)
            elif isinstance(value, ir.FloatInput):
                self.names[value] = self.floats.setdefault(value.symbol, f"f{len(self.floats)}")
            else:
                self.names[value] = self.assign("v", self._expression(value))

    def _expression(self, value: ir.Value) -> str:
        match value:
            case ir.Apply():
                return primitives.applied(value, [self.names[arg] for arg in value.args])
            case ir.Position():
                return f"tl.cast({self.index(value.index)}, tl.int64)"
            case ir.Load():
                address = self._address(value.buffer, value.index, value.axes)
                other = f"other={'0.0' if value.dtype.is_floating_point else '0'}" if value.mask else ""
                return _call("tl.load", address, self.mask(value.axes, value.mask), other)
            case ir.Reduce():  # of a row that is all in the block
                return self.reduce_lanes(value, self.assign("v", self.masked_operand(value)))
        raise TypeError(f"Triton kernels cannot compute a {type(value).__name__}")

    def masked_operand(self, reduction: ir.Reduce) -> str:
        neutral = primitives.typed(identity(reduction.op, reduction.dtype), reduction.dtype)
        return f"tl.where(r_mask, {self.names[reduction.value]}, {neutral})"

    def reduce_lanes(self, reduction: ir.Reduce, block: str) -> str:
        axis = len(self.dimensions) - 1 if self.dimensions_of(reduction.axes) else None
        return primitives.reduced(reduction.op, reduction.dtype, block, axis)

    # Effects

    def perform(self, work: Pass, read: set[ir.Buffer]) -> None:
        """Compute all that `work` needs, and only then do its checks and stores."""
        self.compute(work.roots)
        for check in work.checks:
            mask = self.mask(check.axes)
            holds = f"{self.names[check]} | ~{_grouped(mask)}" if mask else self.names[check]
            self.line(_call("tl.device_assert", holds, '"an index or a value is out of range"'))
        if any(store.buffer in read for store in work.stores):
            self.line("tl.debug_barrier()  # every thread has read what is about to be overwritten")
        for store in work.stores:
            self._store(store)

    def _store(self, store: ir.Store) -> None:
        axes = store.axes
        address, mask = self._address(store.buffer, store.index, axes), self.mask(axes, store.mask)
        value = self.names[store.value]
        if store.accumulate and store.collides and not self.layout.ordered:
            self.line(_call("tl.atomic_add", address, value, mask, 'sem="relaxed"'))
            return
        if store.accumulate:
            old = self.assign("v", _call("tl.load", address, mask))
            value = self.assign("v", primitives.combined("sum", store.buffer.dtype, old, value))
        self.line(_call("tl.store", address, value, mask))
        if store.collides and self.layout.ordered:
            self.line("tl.debug_barrier()  # the next step may touch the same element")

    def loop_bound(self, group: str) -> str:
        """Triton would take a literal between 2**31 and 2**32 for unsigned."""
        extent = self.extent(group)
        return primitives.typed(int(extent), torch.int64) if self.layout.wide and extent.isdigit() else extent


def _sum(parts: list[str]) -> str:
    return parts[0] + "".join(f" - {part[1:]}" if part[0] == "-" else f" + {part}" for part in parts[1:])


def _grouped(text: str) -> str:
    return f"({text})" if " " in text else text


def _call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(filter(None, arguments))})"
