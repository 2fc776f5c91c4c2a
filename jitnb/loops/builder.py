"""Decides when a formula is stored in memory, and adds the steps that store it to the program.

Each step made here is as small as it can be. `fusion.py` then joins steps, and drops the buffers between them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import fx

from jitnb.journal.origin import Origin
from jitnb.loops import indexing, ir, values
from jitnb.loops.formulas import Decline, Formula, Shape, axes_for, indices_for, read, scalar, where
from jitnb.loops.program import LibraryCall
from jitnb.loops.routines import Routine
from jitnb.loops.sizes import buffer_length, dense_strides, product, same_layout
from jitnb.loops.symbols import Symbols
from jitnb.loops.target import Target

# The cost of computing one element, in additions. Reading a whole tensor from memory costs `_STREAM`.
_COSTS = {
    **dict.fromkeys(["div", "sqrt"], 4),
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "truncdiv", "rem"], 12),
    **dict.fromkeys(["pow", "atan2", "fmod"], 40),
}
_STREAM = 4
CHEAP = 10  # up to this cost, computing a formula again beats storing it and reading it back
_UNROLLED_REDUCTION = 4  # a reduction over so few elements is written out


class Builder:
    def __init__(self, symbols: Symbols, target: Target) -> None:
        self.symbols = symbols
        self.target = target
        self.steps: list[ir.Step] = []
        self.pieced: set[ir.Buffer] = set()  # as in `Program`
        self.foreign: set[ir.Buffer] = set()  # allocated by the caller or by ATen
        self.node: fx.Node  # the operator being lowered
        # Of the (first) result of the operator being lowered:
        self.device = torch.device("cpu")
        self.dtype = torch.float32
        self.shape: Shape = ()
        self.will_be_stored = False  # a library call, a routine or the caller needs it in memory
        # Of all its results. A routine has one type, and torch 2.11 records float32 sums for float64 attention.
        self.result_dtypes: set[torch.dtype] = set()
        self.sources: dict[str, Origin | None] = {}  # the graph nodes that the next step will compute
        self.piece_sources: list[dict[str, Origin | None]] = []  # the same for each piece, if the node joins some
        self._stored: dict[tuple[object, ...], Formula] = {}
        self.products: set[ir.Buffer] = set()  # the results of routines
        self._buffer_count = 0

    @property
    def is_on_gpu(self) -> bool:
        return self.target.is_gpu(self.device)

    def emit(self, step: ir.Step) -> None:
        step.nodes = tuple(self.sources)
        step.origins = tuple(dict.fromkeys(origin for origin in self.sources.values() if origin))
        self.steps.append(step)

    def allocate(
        self, shape: Shape, dtype: torch.dtype, strides: Sequence[ir.Size] | None = None, name: str = ""
    ) -> ir.BufferView:
        strides = dense_strides(shape) if strides is None else tuple(strides)
        self._buffer_count += 1
        buffer = ir.Buffer(name or f"buf{self._buffer_count}", dtype, buffer_length(shape, strides), self.device)
        return ir.BufferView(buffer, shape, strides)

    def write(self, view: ir.BufferView, formula: Formula) -> None:
        place = read(view).value
        assert isinstance(place, ir.Load)
        value = formula.to(view.buffer.dtype).expand(view.shape).value
        self.emit(ir.Kernel(_live_axes(view.shape), (), (ir.Store(view.buffer, place.index, value),)))

    def copy(self, formula: Formula, strides: Sequence[ir.Size] | None = None) -> ir.BufferView:
        """The formula's elements, in memory of their own."""
        strides = dense_strides(formula.shape, self.natural_order(formula)) if strides is None else strides
        view = self.allocate(formula.shape, formula.dtype, strides)
        self.write(view, formula)
        return view

    def store(self, formula: Formula) -> Formula:
        """The same tensor as a plain read of memory. Broadcast dimensions take no memory."""
        if formula.as_view():
            return formula
        varying = tuple(axis.extent if axis in formula.value.axes else 1 for axis in _all_axes(formula.shape))
        key = (formula.value, self.device)
        if key not in self._stored:
            self._stored[key] = read(self.copy(Formula(varying, formula.value)))
        return Formula(formula.shape, self._stored[key].value)

    def view(self, formula: Formula, order: Sequence[int] | None = None) -> ir.BufferView:
        """Where the tensor is in memory: dense in `order` if that is given, and otherwise with any forward strides."""
        found = (formula if order else self.store(formula)).as_view()
        if order is None and found and all(self.symbols.estimate(stride) >= 0 for stride in found.strides):
            return found
        strides = dense_strides(formula.shape, order)
        if not (found and same_layout(formula.shape, found.strides, strides)):
            key = (formula.value, formula.shape, strides, self.device)
            if key not in self._stored:
                self._stored[key] = read(self.copy(formula, strides))
            found = self._stored[key].as_view()
        assert found is not None
        return replace(found, strides=strides)

    def cost(self, formula: Formula) -> int:
        total, count = 0, self.symbols.estimate(formula.numel)
        for value in ir.all_values([formula.value]):
            if isinstance(value, ir.Apply):
                total += _COSTS.get(value.op, 1) if value.axes else 0
            elif isinstance(value, ir.Load):
                total += _STREAM if 2 * self._points(value.axes) > count else 1
        return total

    def reusable(self, formula: Formula) -> Formula:
        """The same tensor, in a form that is cheap to read several times."""
        return self.store(formula) if self.cost(formula) > CHEAP else formula

    def broadcastable(self, formula: Formula, shape: Shape) -> Formula:
        """The same tensor, stored if broadcasting it to `shape` would repeat much work."""
        if formula.shape == shape or not formula.value.axes or isinstance(formula.value, ir.Load):
            return formula
        repeats = self.symbols.estimate(product(shape)) // max(1, self._points(formula.value.axes))
        return self.store(formula) if repeats > _UNROLLED_REDUCTION and self.cost(formula) > _STREAM + 2 else formula

    def _points(self, axes: frozenset[ir.Axis]) -> int:
        return math.prod(self.symbols.estimate(axis.extent) for axis in axes)

    def natural_order(self, formula: Formula) -> tuple[int, ...]:
        """The order of dimensions, outermost first, in which the formula reads its largest operand."""
        axes = axes_for(formula.shape)
        loads = [value for value in ir.all_values([formula.value]) if isinstance(value, ir.Load)]
        steps: dict[ir.Axis | None, int] = {}
        if loads:
            widest = max(loads, key=lambda load: len(load.index.axes))
            for atom, coefficient in widest.index.terms:
                for axis in ir.axes_of(atom):
                    steps[axis] = max(steps.get(axis, 0), abs(self.symbols.estimate(coefficient)))
        # Dimensions that the operand says nothing about keep their places.
        known = iter(sorted((d for d, axis in enumerate(axes) if axis in steps), key=lambda d: -steps[axes[d]]))
        return tuple(next(known) if axis in steps else dim for dim, axis in enumerate(axes))

    def reduce(self, op: str, formula: Formula, dims: Sequence[int]) -> Formula:
        """Reduce over `dims`, which are kept with size 1."""
        formula = formula.widened()
        dims = sorted({dim % formula.ndim for dim in dims}) if formula.ndim else []
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(formula.shape))
        extents = [formula.shape[dim] for dim in dims]
        count = product(extents)
        if isinstance(count, int) and count <= _UNROLLED_REDUCTION:
            return Formula(shape, self._unrolled(op, formula, shape, dims, count))
        key = (op, formula.value, formula.shape, tuple(dims), self.device)
        if key not in self._stored:
            over = tuple(axis for dim, axis in enumerate(axes_for(formula.shape)) if axis and dim in dims)
            result = read(self.allocate(shape, formula.dtype, dense_strides(shape, self.natural_order(formula))))
            assert isinstance(result.value, ir.Load)
            store = ir.Store(result.value.buffer, result.value.index, ir.Reduce(op, formula.value, over))
            self.emit(ir.Kernel(_live_axes(shape), over, (store,)))
            self._stored[key] = result
        return self._stored[key]

    def _unrolled(self, op: str, formula: Formula, shape: Shape, dims: list[int], count: int) -> ir.Value:
        parts = []
        for flat in range(count):
            indices = indices_for(shape)
            for dim, index in zip(dims, indexing.unflatten(ir.Index((), flat), [formula.shape[d] for d in dims])):
                indices[dim] = index
            parts.append(formula.at(indices))
        if op == "sum" and formula.dtype.is_floating_point:
            parts.append(values.constant(0, formula.dtype))  # eager's sum of -0.0 is 0.0
        return functools.reduce(lambda a, b: values.apply(ir.REDUCTIONS[op], a, b), parts)

    def sum(self, formula: Formula, dims: Sequence[int]) -> Formula:
        return self.reduce("sum", formula, dims)

    def mean(self, formula: Formula, dims: Sequence[int]) -> Formula:
        total = self.sum(formula, dims)
        return total / scalar(product(formula.shape[dim] for dim in dims) if formula.ndim else 1, total.dtype)

    def centre(self, formula: Formula, dims: Sequence[int]) -> Formula:
        """The mean, but exact if all the elements are equal, so that subtracting it from them gives exactly 0."""
        formula = formula.widened()
        bits = formula.bits_as(torch.int64 if formula.dtype == torch.float64 else torch.int32)  # these have no NaN
        mean, low, high = self.mean(formula, dims), self.reduce("min", bits, dims), self.reduce("max", bits, dims)
        return where(low.eq(high), high.bits_as(formula.dtype), mean)

    def require(self, condition: Formula, gpu_asserts: bool = False) -> None:
        """Make the program fail unless `condition` holds everywhere. The eager rerun then raises the error.

        A failure on a GPU is the end of the process's CUDA context, so it is allowed only where eager's kernel asserts.
        """
        if condition.value is not values.TRUE and self.is_on_gpu and not gpu_asserts:
            raise Decline
        key = ("require", condition.value)
        if condition.value is not values.TRUE and key not in self._stored:
            self._stored[key] = condition
            axes = tuple(axis for axis in _live_axes(condition.shape) if axis in condition.value.axes)
            self.emit(ir.Kernel(axes, (), (), (condition.value,)))

    def scatter(
        self, view: ir.BufferView, indices: Sequence[ir.Index], source: Formula, mask: Formula | None, reduction: str
    ) -> None:
        """Write each element of `source` to `view` at `indices`, which are in terms of the source's axes.

        It is combined with what is there by `reduction`, or replaces it if that is empty.
        """
        if reduction and reduction not in self.target.scatter_reductions:
            raise Decline
        place = read(view).at(indices)
        assert isinstance(place, ir.Load)
        axes = _live_axes(source.shape)
        # Two points can meet only if they agree on every axis that indexes a dimension by itself.
        distinct = {index.terms[0][0] for index in indices if len(index.terms) == 1}
        condition = None if mask is None or mask.value is values.TRUE else mask.expand(source.shape).value
        collides = frozenset(axis for axis in axes if axis not in distinct)
        store = ir.Store(
            view.buffer, place.index, source.value, condition, bool(reduction), collides, reduction or "sum"
        )
        self.emit(ir.Kernel(axes, (), (store,)))

    def offer(self, routine: Routine) -> None:
        """Add a routine to the program, or raise `Decline` if its operator must be a library call."""
        dtypes = {view.buffer.dtype for view in routine.operands + routine.results}
        dtypes = {torch.float32 if dtype == routine.half else dtype for dtype in dtypes | self.result_dtypes}
        if len(dtypes) > 1 or not self.target.implements(routine, self.symbols.hints):
            raise Decline
        self.emit(routine)
        self.products.update(view.buffer for view in routine.results)

    def call(
        self, function: Callable[..., object], args: tuple, shape: Shape, dtype: torch.dtype, draws: bool = False
    ) -> ir.BufferView:
        """Add a library call that stands for only a part of the operator's work. It gives one new tensor."""
        result = self.allocate(shape, dtype)
        self.foreign.add(result.buffer)
        self.emit(LibraryCall(function, args, {}, result, draws, False))
        return result

    def take_back_draws(self, start: int) -> None:
        """A rule has declined after adding the steps from `start` on. Nothing reads them, so let pruning drop them."""
        for step in self.steps[start:]:
            if isinstance(step, LibraryCall):
                step.is_ordered = False

    def is_adding_to_product(self, formula: Formula) -> bool:
        """Whether it combines a routine's whole result with another tensor of that size.

        Stored now, it becomes the routine's epilogue. Left as a formula, a sum of many products keeps them all alive.
        """
        loads = (value for value in ir.all_values([formula.value]) if isinstance(value, ir.Load))
        whole = {load.buffer for load in loads if load.buffer.length == formula.numel}
        return len(whole) > 1 and not whole.isdisjoint(self.products)


def _all_axes(shape: Shape) -> list[ir.Axis]:
    return [axis or ir.Axis("unit", 1) for axis in axes_for(shape)]


def _live_axes(shape: Shape) -> tuple[ir.Axis, ...]:
    return tuple(axis for axis in axes_for(shape) if axis)
