"""A dispatch mode that turns the ATen calls made on fake tensors into a pure graph, with a handler for each kind.

It sits below autograd, which therefore sees views and in-place operators just as it does in eager mode.
"""

from __future__ import annotations

import functools
import operator
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from jitnb.ambient import has_dual_level
from jitnb.autograd import views, writes
from jitnb.autograd.aliases import Alias, Allocation, PureGraph, fresh_like, layout_of, placement_of
from jitnb.autograd.nodes import aten, surely_equal, value
from jitnb.autograd.plan import Decompositions
from jitnb.errors import Unsupported
from jitnb.graphs.notes import annotate
from jitnb.graphs.operators import HIDDEN_WRITES, Draw, by_name, is_random
from jitnb.graphs.readings import WITHOUT_MASKS, Reading, checked_size, is_mask
from jitnb.graphs.tangents import NumberTangents
from jitnb.torch_private import (
    SYMBOLIC,
    Arguments,
    FakeTensor,
    Keywords,
    OpOverload,
    TorchDispatchMode,
    has_kernel,
    increment_versions,
    is_dispatched,
    schema_of,
)

_DEVICE_QUERY = torch.ops.prim.device.default
_QUERIES = {aten.is_contiguous, aten.numel, aten.dim, aten.storage_offset}

_NUMBER_DTYPES: dict[type, torch.dtype] = {
    bool: torch.bool,
    complex: torch.complex128,
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float64),
}


class AtenTracer(PureGraph, TorchDispatchMode):
    def __init__(self, decompositions: Decompositions, kept: Collection[object] = ()) -> None:
        super().__init__()
        self.in_python = False  # whether torch's Python versions of composite operators are in use
        self.decompositions = decompositions
        self.kept = kept  # composite operators that stay whole
        self.readings: deque[Reading] = deque()  # those that the running call has still to make
        self._positions: dict[fx.Node, fx.Node] = {}  # a mask that has been counted -> its `nonzero`
        self._number_tangents = NumberTangents()
        self._absent: set[Allocation] = set()  # zeros that stand for a missing tangent

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import Dynamo in order to hide this class from it

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if op is _DEVICE_QUERY:
            return args[0].fake_device
        if has_dual_level() and (zero := self._number_tangents.real_zero(op, args, kwargs or {})) is not None:
            return zero
        if (self.readings or self._positions) and (
            result := self._on_data(op, args, kwargs or {})
        ) is not NotImplemented:
            return result
        if op in self.decompositions:
            with self:
                result = self.decompositions[op](*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return _handler(op)(self, op, args, kwargs or {})

    def _on_data(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """Make a reading, with the symbol that recording gave it. The backward reuses the forward's count of a mask."""
        if self.readings and self.readings[0].op is op:
            return self.read_data(self.readings.popleft(), args, kwargs)
        if op is aten.nonzero.default and (positions := self._positions.get(self.argument(args[0]))):
            return self.track(fresh_like(value(positions)), positions)
        if op not in WITHOUT_MASKS:
            return NotImplemented
        masks = filter(is_mask, args[1] if isinstance(args[1], list | tuple) else args[1:2])
        if not self.readings and not all(self.argument(mask) in self._positions for mask in masks):
            return NotImplemented
        with self:
            return WITHOUT_MASKS[op](*args, **kwargs)

    def read_data(self, reading: Reading, args: Arguments, kwargs: Keywords) -> Any:
        result = reading.result(args, kwargs)
        node = self.emit_effect(reading.op, args, kwargs, result)
        self.track(result, node)
        first = self.argument(result[0]) if isinstance(result, tuple) else node
        annotate(first, readings=(reading,))
        if reading.op is aten.nonzero.default:
            self._positions[self.argument(args[0])] = node
        if reading.failure:
            node = self.emit_effect(checked_size, (first, reading.dim, reading.failure), {}, reading.symbol)
        if isinstance(value(node), SYMBOLIC):
            self.sizes.bind([node])
        return result

    def _pure(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        try:
            result = op(*self._fakes(args), **kwargs)
        except RuntimeError as error:  # of an operator that torch's own derivatives call, and so capture has not seen
            if "on tensor with symbolic sizes" not in str(error):
                raise
            raise Unsupported(f"torch cannot trace {op} with symbolic sizes") from error
        if isinstance(result, SYMBOLIC) or _has_unknown_size(op, result):
            raise Unsupported(f"the result of {op} depends on a tensor's data")
        if isinstance(result, (int, float, complex)):
            return result
        node = (self.emit_effect if result is None or is_random(op) and self.in_backward else self.emit)(
            op, args, kwargs, result
        )
        return self.track(result, node)

    def _fakes(self, args: Arguments) -> Any:
        """The arguments, with a fake in place of each real tensor that a custom function holds."""
        real = any(type(arg) is torch.Tensor for arg in args)
        return [self.alias(arg).tensor if type(arg) is torch.Tensor else arg for arg in args] if real else args

    def _constant_like(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """`zeros_like(x)` reads nothing of `x`, so the backward can redo it without having `x` saved."""
        result = op(*self._fakes(args), **kwargs)
        if not result.is_contiguous() or result.layout != torch.strided:
            return self.track(result, self.emit(op, args, kwargs, result))
        number = args[-1] if "full" in op.__name__ else int("ones" in op.__name__)
        return self.track(
            result, self.emit(aten.full.default, (list(result.shape), number), placement_of(result), result)
        )

    def _absent_tangent(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """Eager's stand-in for zeros has no memory for a kernel to read."""
        result = self._pure(aten.zeros.default, args, kwargs)
        self._absent.add(self.alias(result).buffer)
        return result

    def _linear(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """In eager a missing tangent times anything is missing too, and not NaN where the factor is infinite."""
        if op is aten.mul.Tensor and has_dual_level() and type(args[0]) in (int, float) and not args[0]:  # a number's
            like = op(*args[::-1])
            return self._absent_tangent(op, (list(like.shape),), placement_of(like))
        if self._absent:
            buffers = [self.alias(x).buffer if isinstance(x, FakeTensor) else None for x in args[:2]]
            if _STAYS_ABSENT[op](*(buffer in self._absent and not buffer.version for buffer in buffers)):
                like = op(*self._fakes(args), **kwargs)
                return self._absent_tangent(op, (list(like.shape),), placement_of(like))
        return self._pure(op, args, kwargs)

    def _roll(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """Eager joins two slices, which keeps a channels-last layout. The fake operator does not."""
        x, has_dims = args[0], len(args) > 2 and args[2]
        if not has_dims or x.dim() < 4 or x.is_contiguous():
            return self._pure(op, args, kwargs)
        result = fresh_like(torch.cat([x, x]).narrow(0, 0, x.shape[0]))
        return self.track(result, self.emit(op, args, kwargs, result))

    def _for_each(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """On a CPU, eager's `_foreach_` operators are loops over the plain ones. As such they can be fused."""
        if schema_of(op).is_mutable:  # eager counts these writes below autograd
            increment_versions(args[0])
        if not all(tensor.device.type == "cpu" for tensor in args[0]):
            return _by_schema(op)(self, op, args, kwargs)
        name = op.overloadpacket.__name__.removeprefix("_foreach_")
        rows = [[each[i] if isinstance(each, list | tuple) else each for each in args] for i in range(len(args[0]))]
        with self:
            results = [getattr(first, name)(*others, **kwargs) for first, *others in rows]
        return results if schema_of(op).returns else None

    def _query(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        return op(*args, **kwargs)

    def _composite(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        may_alias = op.is_view or schema_of(op).is_mutable or torch.Tag.maybe_aliasing_or_mutating in op.tags
        if op.overloadpacket in self.kept and not may_alias:
            return self._pure(op, args, kwargs)
        with self:
            return op.decompose(*args, **kwargs)

    def _literal(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """`torch.tensor(...)`: every call makes a new tensor."""
        (data,), result = args, op(*args)
        if isinstance(data, FakeTensor):
            return data
        if data.dim() == 0 and not data.is_complex() and result.constant is not None:
            where = {"dtype": data.dtype, "device": data.device}
            return self.track(result, self.emit(aten.full.default, ([], result.item()), where, result))
        return self.track(result, self.emit(aten.clone.default, (data,), {}, result))

    def _from_number(self, args: Arguments) -> Arguments:
        """torch treats the number in `x * 2` as a tensor: `vmap` casts it, and a gradient conjugates it."""
        if (dtype := _NUMBER_DTYPES.get(type(args[0]))) is None:
            return args
        return self._pure(aten.full.default, ([], args[0]), {"dtype": dtype}), *args[1:]

    def _cast(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        return self._pure(op, self._from_number(args), kwargs)

    def _view(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        args = self._from_number(args)
        parent = self.alias(args[0])
        result = op(parent.tensor, *args[1:], **kwargs)
        view = views.ViewCall(op, args[1:], kwargs, torch.is_grad_enabled())
        if parent.buffer.version:
            self.check_strided_view(view, parent.buffer)
        node = self.read(parent) if op in views.IDENTITIES else self.emit(op, args, kwargs, result)
        buffer = parent.buffer
        if isinstance(result, torch.Tensor):
            self.aliases[id(result)] = Alias(result, buffer, node, buffer.version, parent, view)
        else:
            for piece, part in enumerate(result):
                item = self.emit(operator.getitem, (node, piece), {}, part)
                self.aliases[id(part)] = Alias(part, buffer, item, buffer.version, parent, view, piece)
        return result

    def _restride(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        tensor, twin = args[0], writes.pure_twin(op)
        if twin is None or not twin.is_view:
            raise Unsupported(f"{op} changes which memory a tensor uses")
        alias = self.alias(self._view(twin, (self.retire(tensor).tensor, *args[1:]), kwargs))
        alias.tensor, alias.restrided = op(*args, **kwargs), True  # the node keeps the twin's result as its value
        self.aliases[id(tensor)] = alias
        return tensor

    def _resize(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        tensor, size = args[:2]
        if surely_equal(tensor.shape, size) and not kwargs.get("memory_format"):
            return tensor
        if tensor.numel() != 0 or self.retire(tensor).parent is not None:
            raise Unsupported("a tensor that has elements is resized in place")
        layout = layout_of(op(*args, **kwargs))
        return self.track(
            tensor, self.call(aten.empty_strided.default, layout.pop("size"), layout.pop("stride"), **layout)
        )

    def _copy(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        self.write(args[0], self.cast_for(args[0], args[1]))
        return _forget_constant(args[0])

    def _fill(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        tensor, number = args[0], args[1] if len(args) > 1 else 0
        self.write(tensor, self.call(aten.full.default, list(tensor.shape), number, **placement_of(tensor)))
        return _forget_constant(tensor)

    def _draw(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        tensor = args[0]
        layout = layout_of(tensor)
        if op.overloadpacket is aten.bernoulli_:
            layout["dtype"] = torch.bool  # the same draws, and a mask that is cheap to save
        fake = torch.empty_strided(**layout)
        self.write(tensor, self.emit_effect(Draw(op), (*layout.values(), *args[1:]), kwargs, fake))
        return _forget_constant(tensor)

    def _dropout(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """A GPU's `dropout` calls this, and so does the Python version of it, which symbolic sizes need."""
        x, rate = args[:2]
        if rate in (0, 1) or args[2] is False:
            return self._pure(op, args, kwargs)
        if self.in_python and x.device.type == "cpu":  # where this operator draws another mask than eager's `dropout`
            with self:
                mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate)
                return x * (mask.to(x.dtype) / (1 - rate)), mask
        if torch.Tag.pointwise not in getattr(self.argument(x).target, "tags", ()) or not x.is_contiguous():
            return self._pure(op, args, kwargs)  # `x` is in memory anyway, so nothing would be saved
        # The mask depends only on the layout. Drawn for a blank tensor, it leaves all the arithmetic free to fuse.
        blank = self._pure(aten.empty_permuted.default, (list(x.shape), [*range(x.dim())]), placement_of(x))
        _, mask = self._pure(op, (blank, *args[1:]), kwargs)
        with self:
            return x * mask * (1 / (1 - rate)), mask

    def _cudnn_batch_norm(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """ATen's own has the same results, and can be fused. Only cuDNN's backward would read the last one."""
        workspace = self._pure(aten.zeros.default, ([0],), {"dtype": torch.uint8, "device": args[0].device})
        return *self._batch_norm(aten.native_batch_norm.default, args, kwargs), workspace

    def _cudnn_batch_norm_backward(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        x, gradient, *parameters, eps, _ = args
        native = gradient, x, *parameters, True, eps, [True] * 3
        return self._batch_norm_backward(aten.native_batch_norm_backward.default, native, kwargs)

    def _batch_norm(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        running, training = args[3:5], args[5]
        if not training or all(statistic is None for statistic in running):
            return self._pure(aten.native_batch_norm.default if schema_of(op).is_mutable else op, args, kwargs)
        if "native" not in op.__name__ or any(statistic is None for statistic in running):
            return self._on_copies(op, args, kwargs)
        results = self._pure(aten._native_batch_norm_legit_functional.default, args, kwargs)
        for statistic, new in zip(running, results[3:]):
            self.write(statistic, self.argument(new))
        return tuple(results[:3])

    def _batch_norm_backward(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        training = args[7]  # then the running statistics, which the forward has overwritten, are not read
        return self._pure(op, (*args[:3], None, None, *args[5:]) if training else args, kwargs)

    def _in_place(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        twin = writes.pure_twin(op)
        targets = writes.written_tensors(op, by_name(op, args, kwargs))
        outs = writes.written_names(op)
        result = self.__torch_dispatch__(twin, (), args, {k: v for k, v in kwargs.items() if k not in outs})
        news = [result] if isinstance(result, torch.Tensor) else list(result)
        for target, new in zip(targets, news):
            if outs[0] in kwargs and not surely_equal(target.shape, new.shape):
                self._resize(aten.resize_.default, (target, new.shape), {})
        if outs[0] in kwargs and any(target.dtype != new.dtype for target, new in zip(targets, news)):
            return self._on_copies(op, args, kwargs)  # the dtype of `out` may be the one to compute in
        for target, new in zip(targets, [self.argument(new) for new in news]):
            self.write(_forget_constant(target), new)
        return None if not schema_of(op).returns else targets[0] if len(schema_of(op).returns) == 1 else tuple(targets)

    def _on_copies(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        targets = writes.written_tensors(op, by_name(op, args, kwargs))
        copies = [fresh_like(target) for target in targets]
        result = op(*args, **kwargs)
        if not all(surely_equal(target.shape, copy.shape) for target, copy in zip(targets, copies)):
            raise Unsupported(f"{op} resizes its output")
        values = (*copies, *writes.new_results(result, targets))
        ordered = op.namespace != "aten" or is_random(op)
        self.track(values, (self.emit_effect if ordered else self.emit)(writes.OnCopies(op), args, kwargs, values))
        for target, copy in zip(targets, copies):
            self.write(target, self.argument(copy))
        return result


def _renamed(twin: OpOverload, keep: int | None = None) -> Callable[..., Any]:
    return lambda tracer, op, args, kwargs: tracer.__torch_dispatch__(twin, (), args[:keep], kwargs)


# Whether the result is a missing tangent, given which of the two operands are.
_STAYS_ABSENT: dict[OpOverload, Callable[[bool, bool], bool]] = {
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.dot.default, aten.vdot.default), operator.or_),
    **dict.fromkeys((aten.add.Tensor, aten.sub.Tensor), operator.and_),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), lambda first, second: first and not second),
}

_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.lift_fresh.default: AtenTracer._literal,
    aten._to_copy.default: AtenTracer._cast,
    aten.copy_.default: AtenTracer._copy,
    aten.fill_.Tensor: AtenTracer._copy,
    aten.fill_.Scalar: AtenTracer._fill,
    aten.zero_.default: AtenTracer._fill,
    aten.resize_.default: AtenTracer._resize,
    **{
        getattr(aten, name).default: AtenTracer._constant_like
        for name in ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
    },
    aten.roll.default: AtenTracer._roll,
    aten.native_dropout.default: AtenTracer._dropout,
    aten._native_batch_norm_legit.default: AtenTracer._batch_norm,
    **{packet.default: AtenTracer._batch_norm for packet in HIDDEN_WRITES},
    aten.native_batch_norm_backward.default: AtenTracer._batch_norm_backward,
    aten.cudnn_batch_norm.default: AtenTracer._cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: AtenTracer._cudnn_batch_norm_backward,
    aten._index_put_impl_.default: _renamed(aten.index_put_.default, 4),
    aten._efficientzerotensor.default: AtenTracer._absent_tangent,
    **dict.fromkeys(_STAYS_ABSENT, AtenTracer._linear),
    aten.detach_.default: lambda tracer, op, args, kwargs: args[0],
}


# Their arguments are those of the tensor's method.
_FOR_EACH = frozenset(
    f"_foreach_{name}{end}"
    for name in ("add", "sub", "mul", "div", "lerp", "copy", "neg", "abs", "sqrt", "sign", "zero")
    for end in ("", "_")
) - {"_foreach_copy", "_foreach_zero"}


@functools.cache
def _handler(op: OpOverload) -> Callable[..., Any]:
    is_loop = op.overloadpacket.__name__ in _FOR_EACH and "out" not in op.__name__
    return _HANDLERS.get(op) or (AtenTracer._for_each if is_loop else _by_schema(op))


def _by_schema(op: OpOverload) -> Callable[..., Any]:
    schema = schema_of(op)
    if not is_dispatched(op.name()) or op.overloadpacket in _QUERIES or op.__name__.startswith("sym_"):
        return AtenTracer._query
    if has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU"):
        return AtenTracer._composite  # autograd expands these, unless the call comes from below it
    if op.is_view:
        return AtenTracer._view
    if not schema.is_mutable:
        return AtenTracer._pure
    if torch.Tag.inplace_view in op.tags:
        return AtenTracer._restride
    if is_random(op):
        fills = op.namespace == "aten" and writes.written_names(op) == ("self",)
        return AtenTracer._draw if fills else AtenTracer._on_copies
    return AtenTracer._in_place if writes.pure_twin(op) else AtenTracer._on_copies


def _forget_constant(tensor: FakeTensor) -> torch.Tensor:
    """A fake made from a literal knows its data, which is out of date once it has been written to."""
    if tensor.constant is not None:
        tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)
    return tensor


def _has_unknown_size(op: OpOverload, result: Any) -> bool:
    if torch.Tag.dynamic_output_shape not in op.tags:
        return False
    tensors = result if isinstance(result, (tuple, list)) else [result]
    return any(isinstance(n, torch.SymInt) and n.node.hint is None for tensor in tensors for n in tensor.shape)
