"""A dispatch mode that turns the ATen calls made on fake tensors into a pure graph.

It sits below autograd, which therefore sees views and in-place operators just as it does in eager mode. Here
each piece of memory is a `Buffer` whose content is a graph node, and each tensor is an `Alias` of a buffer. A write
gives the buffer a new node, and an alias that is read afterwards replays its views on that node.
"""

from __future__ import annotations

import bisect
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from jitnb.autograd import views, writes
from jitnb.autograd.nodes import aten, surely_equal, value
from jitnb.autograd.sizes import Sizes
from jitnb.errors import Unsupported
from jitnb.torch_private import (
    SYMBOLIC,
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    current_autograd_node,
    has_kernel,
    is_dispatched,
    next_sequence_number,
)

_DEVICE_QUERY = torch.ops.prim.device.default
_QUERIES = {aten.is_contiguous, aten.numel, aten.dim, aten.storage_offset}


@dataclass(eq=False)
class Buffer:
    version: int = 0
    input: fx.Node | None = None
    written: bool = False  # through one of its own aliases
    neighbours: list[Alias] = field(default_factory=list)  # the inputs in its storage, if there are several


@dataclass(eq=False)
class Alias:
    tensor: torch.Tensor
    buffer: Buffer
    node: fx.Node  # its value, as of `version`
    version: int = 0
    parent: Alias | None = None
    view: views.ViewCall | None = None
    piece: int | None = None  # which result of `view`, if it has several
    restrided: bool = False  # one side of an in-place view such as `t_()`

    def overlapping(self) -> list[Alias]:
        others = (other for other in self.buffer.neighbours if other is not self)
        return [other for other in others if views.may_overlap(self.tensor, other.tensor)]

    def chain(self) -> list[Alias]:
        """This alias, the one that it views, and so on up to the one that owns the buffer."""
        return [self, *self.parent.chain()] if self.parent else [self]


class Tracer(TorchDispatchMode):
    def __init__(self, decompositions: Mapping[Any, Callable[..., Any]], kept: Collection[Any] = ()) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.sizes = Sizes(self.graph)
        self.constants: dict[fx.Node, torch.Tensor] = {}
        self.meta: dict[str, Any] = {}  # given to every new node
        self.in_backward = False
        self.in_python = False  # whether torch's Python versions of composite operators are in use
        self.backward_effects: dict[fx.Node, Any] = {}  # with the autograd node that was running
        self.decompositions = decompositions
        self.kept = kept  # composite operators that stay whole
        self._aliases: dict[int, Alias] = {}
        self._valued: dict[int, list[fx.Node]] = defaultdict(list)  # nodes, by the id of their fake value
        self._last_input: fx.Node | None = None
        # Autograd numbers its nodes in order, so a number leads back to the forward operator that made the node.
        self._sequence_numbers: list[int] = []
        self._forward_nodes: list[fx.Node] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import Dynamo in order to hide this class from it

    # --- tensors and their nodes

    def add_input(self, name: str, fake: Any) -> fx.Node:
        last = self._last_input
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            node = self._last_input = self.graph.create_node("placeholder", name, name=name)
        node.target = node.name
        node.meta.update(self.meta, val=fake)
        if isinstance(fake, torch.Tensor):
            self._aliases[id(fake)] = Alias(fake, Buffer(input=node), node)
        return node

    def alias(self, tensor: torch.Tensor) -> Alias:
        if id(tensor) not in self._aliases:
            if isinstance(tensor, FakeTensor):
                raise Unsupported("an operator reads a tensor that is neither an input nor computed in the graph")
            self._add_constant(tensor)
        return self._aliases[id(tensor)]

    def _add_constant(self, tensor: torch.Tensor) -> None:
        node = self.add_input("constant", torch.empty_strided(**_layout(tensor)))
        self.constants[node] = tensor
        self._aliases[id(tensor)] = self._aliases[id(value(node))]

    def read(self, alias: Alias) -> fx.Node:
        if alias.version != alias.buffer.version:
            assert alias.parent is not None and alias.view is not None
            self._check_strided_view(alias.view, alias.buffer)
            view, node = alias.view, self.read(alias.parent)
            if alias.piece is not None:
                node = self.call(operator.getitem, self.call(view.op, node, *view.args, **view.kwargs), alias.piece)
            elif view.op not in views.IDENTITIES:
                node = self.emit(view.op, (node, *view.args), view.kwargs, alias.tensor)
            alias.node, alias.version = node, alias.buffer.version
        return alias.node

    def argument(self, item: Any) -> Any:
        """`item`, with nodes in place of its tensors and symbolic numbers."""
        if isinstance(item, torch.Tensor):
            return self.read(self.alias(item))
        if isinstance(item, (list, tuple)):
            parts = [self.argument(part) for part in item]
            return parts if isinstance(item, list) else tuple(parts)
        return self.sizes.argument(item) if isinstance(item, SYMBOLIC) else item

    def emit(self, target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> fx.Node:
        args, kwargs = self.argument(args), {name: self.argument(item) for name, item in kwargs.items()}
        name = getattr(target, "overloadpacket", target).__name__.strip("_")
        node = self.graph.create_node("call_function", target, args, kwargs, name)
        node.meta.update(self.meta, val=result)
        self._valued[id(result)].append(node)
        if self.in_backward:
            self._link_to_forward(node)
        else:
            self._sequence_numbers.append(next_sequence_number())
            self._forward_nodes.append(node)
        return node

    def emit_effect(self, target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> fx.Node:
        node = self.emit(target, args, kwargs, result)
        node.meta["effect"] = True
        if self.in_backward:
            self.backward_effects[node] = current_autograd_node()
        return node

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Append an operator that the program did not call. Its arguments may be nodes or tensors."""
        return self.emit(op, args, kwargs, op(*fx.node.map_arg(args, value), **kwargs))

    def _link_to_forward(self, node: fx.Node) -> None:
        node.meta["backward"] = True
        if (running := current_autograd_node()) is not None and self._forward_nodes:
            at = bisect.bisect_right(self._sequence_numbers, running._sequence_nr())
            forward = self._forward_nodes[min(at, len(self._forward_nodes) - 1)]
            node.meta.update(origin=forward.meta.get("origin"), forward_node=forward)

    def track(self, result: Any, node: fx.Node) -> Any:
        """Note that the new tensors in `result` are computed by `node`."""
        if isinstance(result, torch.Tensor):
            if result.layout != torch.strided:
                raise Unsupported(f"{node.target} gives a tensor of layout {result.layout}")
            self._aliases[id(result)] = Alias(result, Buffer(), node)
        elif isinstance(result, (tuple, list)):
            for index, part in enumerate(result):
                if part is not None:
                    self.track(part, self.emit(operator.getitem, (node, index), {}, part))
        return result

    # --- writes

    def write(self, tensor: torch.Tensor, new: fx.Node) -> None:
        """Make `new` the content of `tensor`, and so change all that shares its memory."""
        *through, owner = self.alias(tensor).chain()
        buffer = owner.buffer
        if buffer.input is not None and (self.in_backward or buffer.input in self.constants):
            raise Unsupported("a constant is written to, or the backward pass writes to an input")
        if value(new).dtype != tensor.dtype or not surely_equal(value(new).shape, tensor.shape):
            new = self._cast_for(tensor, new)
        if all(alias.view.op in views.INVERSES for alias in through):  # type: ignore[union-attr]
            for alias in through:
                assert alias.parent is not None and alias.view is not None
                back = views.WriteBack(self.call, self.read(alias.parent), alias.view, alias.piece, new)
                new = views.INVERSES[alias.view.op](back)
        else:
            new = self._write_strided(tensor, through, owner, new)
        if not surely_equal(value(new).stride(), owner.tensor.stride()):
            new = self._laid_out_like(owner.tensor, new)
        for other in owner.overlapping():
            if other.tensor.dtype != owner.tensor.dtype:
                raise Unsupported("an input is written to, and shares memory with an input of another dtype")
            args = (other.buffer.input, other.node, buffer.input, new)
            self._set_content(other, self.emit(views.write_overlap, args, {}, _fresh_like(other.tensor)))
        buffer.written = True
        self._set_content(owner, new)

    def _set_content(self, owner: Alias, node: fx.Node) -> None:
        owner.buffer.version += 1
        owner.node, owner.version = node, owner.buffer.version

    def _laid_out_like(self, tensor: torch.Tensor, source: Any) -> fx.Node:
        layout = _layout(tensor)
        blank = self.call(aten.empty_strided.default, layout.pop("size"), layout.pop("stride"), **layout)
        return self.emit(aten.copy.default, (blank, source), {}, _fresh_like(tensor))

    def _cast_for(self, tensor: torch.Tensor, source: Any) -> fx.Node:
        """`source` in the shape and dtype of `tensor`. A view's strides may have gaps, and need not be kept."""
        like = torch.empty_like(tensor) if self.alias(tensor).parent else tensor
        fake = value(source) if isinstance(source, fx.Node) else source
        is_plain_cast = isinstance(fake, FakeTensor) and fake.dtype != like.dtype and fake.device == like.device
        if is_plain_cast and surely_equal((*fake.shape, *fake.stride()), (*like.shape, *like.stride())):
            return self.call(aten._to_copy.default, source, dtype=like.dtype)
        return self._laid_out_like(like, source)

    def _write_strided(self, tensor: torch.Tensor, through: list[Alias], owner: Alias, new: fx.Node) -> fx.Node:
        for alias in through:
            assert alias.view is not None
            self._check_strided_view(alias.view, owner.buffer)
        if any(t.is_conj() or t.is_neg() for t in (tensor, owner.tensor)):
            raise Unsupported("a conjugated view is written to")
        start = owner.tensor.storage_offset() * owner.tensor.element_size() // tensor.element_size()
        args = (owner.node, new, list(tensor.stride()), tensor.storage_offset() - start)
        return self.emit(views.write_strided, args, {}, _fresh_like(owner.tensor))

    def _check_strided_view(self, view: views.ViewCall, buffer: Buffer) -> None:
        if view.op is aten.as_strided.default and buffer.input is not None:
            raise Unsupported("as_strided may reach outside an input that is written to")

    # --- one handler for each kind of operator

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op is _DEVICE_QUERY:
            return args[0].fake_device
        if op in self.decompositions:
            with self:
                result = self.decompositions[op](*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return _handler(op)(self, op, args, kwargs or {})

    def _pure(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*self._fakes(args), **kwargs)
        if isinstance(result, SYMBOLIC) or _has_unknown_size(op, result):
            raise Unsupported(f"the result of {op} depends on a tensor's data")
        if isinstance(result, (int, float, complex)):
            return result
        seeded = torch.Tag.nondeterministic_seeded in op.tags
        node = (self.emit_effect if result is None or seeded and self.in_backward else self.emit)(
            op, args, kwargs, result
        )
        return self.track(result, node)

    def _fakes(self, args: Any) -> Any:
        """The arguments, with a fake in place of each real tensor that a custom function holds."""
        real = any(type(arg) is torch.Tensor for arg in args)
        return [self.alias(arg).tensor if type(arg) is torch.Tensor else arg for arg in args] if real else args

    def _constant_like(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`zeros_like(x)` reads nothing of `x`, so the backward can redo it without having `x` saved."""
        result = op(*self._fakes(args), **kwargs)
        if not result.is_contiguous() or result.layout != torch.strided:
            return self.track(result, self.emit(op, args, kwargs, result))
        number = args[-1] if "full" in op.__name__ else int("ones" in op.__name__)
        return self.track(
            result, self.emit(aten.full.default, (list(result.shape), number), _placement(result), result)
        )

    def _query(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _composite(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        may_alias = op.is_view or op._schema.is_mutable or torch.Tag.maybe_aliasing_or_mutating in op.tags
        if op.overloadpacket in self.kept and not may_alias:
            return self._pure(op, args, kwargs)
        with self:
            return op.decompose(*args, **kwargs)

    def _literal(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`torch.tensor(...)`: every call makes a new tensor."""
        (data,), result = args, op(*args)
        if isinstance(data, FakeTensor):
            return data
        if data.dim() == 0 and not data.is_complex() and result.constant is not None:
            where = {"dtype": data.dtype, "device": data.device}
            return self.track(result, self.emit(aten.full.default, ([], result.item()), where, result))
        return self.track(result, self.emit(aten.clone.default, (data,), {}, result))

    def _view(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(args[0], complex):  # the gradient of `x * 1j` conjugates the number
            args = (self._pure(aten.full.default, ([], args[0]), {"dtype": torch.complex128}), *args[1:])
        parent = self.alias(args[0])
        result = op(parent.tensor, *args[1:], **kwargs)
        view = views.ViewCall(op, args[1:], kwargs, torch.is_grad_enabled())
        if parent.buffer.version:
            self._check_strided_view(view, parent.buffer)
        node = self.read(parent) if op in views.IDENTITIES else self.emit(op, args, kwargs, result)
        buffer = parent.buffer
        if isinstance(result, torch.Tensor):
            self._aliases[id(result)] = Alias(result, buffer, node, buffer.version, parent, view)
        else:
            for piece, part in enumerate(result):
                item = self.emit(operator.getitem, (node, piece), {}, part)
                self._aliases[id(part)] = Alias(part, buffer, item, buffer.version, parent, view, piece)
        return result

    def _retire(self, tensor: torch.Tensor) -> Alias:
        """Hand the alias and nodes of `tensor`, whose shape is about to change, to a snapshot of it."""
        old = self.alias(tensor)
        if old.buffer.input is not None and old.parent is None:
            raise Unsupported("the shape or strides of an input are changed in place")
        old.tensor, old.restrided = aten.detach.default(tensor), True
        self._aliases[id(old.tensor)] = old
        for node in self._valued.pop(id(tensor), ()):
            for holder in (node, node.args[0]) if node.target is operator.getitem else (node,):
                holder.meta["val"] = fx.node.map_aggregate(value(holder), lambda t: old.tensor if t is tensor else t)
        return old

    def _restride(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, twin = args[0], writes.pure_twin(op)
        if twin is None or not twin.is_view:
            raise Unsupported(f"{op} changes which memory a tensor uses")
        alias = self.alias(self._view(twin, (self._retire(tensor).tensor, *args[1:]), kwargs))
        alias.tensor, alias.restrided = op(*args, **kwargs), True  # the node keeps the twin's result as its value
        self._aliases[id(tensor)] = alias
        return tensor

    def _resize(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, size = args[:2]
        if surely_equal(tensor.shape, size) and not kwargs.get("memory_format"):
            return tensor
        if tensor.numel() != 0 or self._retire(tensor).parent is not None:
            raise Unsupported("a tensor that has elements is resized in place")
        layout = _layout(op(*args, **kwargs))
        return self.track(
            tensor, self.call(aten.empty_strided.default, layout.pop("size"), layout.pop("stride"), **layout)
        )

    def _copy(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.write(args[0], self._cast_for(args[0], args[1]))
        return _forget_constant(args[0])

    def _fill(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, number = args[0], args[1] if len(args) > 1 else 0
        self.write(tensor, self.call(aten.full.default, list(tensor.shape), number, **_placement(tensor)))
        return _forget_constant(tensor)

    def _draw(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        layout = _layout(tensor)
        if op.overloadpacket is aten.bernoulli_:
            layout["dtype"] = torch.bool  # the same draws, and a mask that is cheap to save
        fake = torch.empty_strided(**layout)
        self.write(tensor, self.emit_effect(writes.Draw(op), (*layout.values(), *args[1:]), kwargs, fake))
        return _forget_constant(tensor)

    def _dropout(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The Python version of `dropout` calls this, which on a CPU draws another mask than eager's `dropout`."""
        x, rate = args[:2]
        if not self.in_python or x.device.type != "cpu" or rate in (0, 1) or args[2] is False:
            return self._pure(op, args, kwargs)
        with self:
            mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate)
            return x * (mask.to(x.dtype) / (1 - rate)), mask

    def _batch_norm(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        running, training = args[3:5], args[5]
        if not training or all(statistic is None for statistic in running):
            return self._pure(aten.native_batch_norm.default if op._schema.is_mutable else op, args, kwargs)
        if "native" not in op.__name__ or any(statistic is None for statistic in running):
            return self._on_copies(op, args, kwargs)
        results = self._pure(aten._native_batch_norm_legit_functional.default, args, kwargs)
        for statistic, new in zip(running, results[3:]):
            self.write(statistic, self.argument(new))
        return tuple(results[:3])

    def _batch_norm_backward(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        training = args[7]  # then the running statistics, which the forward has overwritten, are not read
        return self._pure(op, (*args[:3], None, None, *args[5:]) if training else args, kwargs)

    def _in_place(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        twin = writes.pure_twin(op)
        targets = writes.written_tensors(op, writes.by_name(op, args, kwargs))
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
        return None if not op._schema.returns else targets[0] if len(op._schema.returns) == 1 else tuple(targets)

    def _on_copies(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        targets = writes.written_tensors(op, writes.by_name(op, args, kwargs))
        copies = [_fresh_like(target) for target in targets]
        result = op(*args, **kwargs)
        if not all(surely_equal(target.shape, copy.shape) for target, copy in zip(targets, copies)):
            raise Unsupported(f"{op} resizes its output")
        values = (*copies, *writes.new_results(result, targets))
        ordered = op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags
        self.track(values, (self.emit_effect if ordered else self.emit)(writes.OnCopies(op), args, kwargs, values))
        for target, copy in zip(targets, copies):
            self.write(target, self.argument(copy))
        return result


def _renamed(twin: OpOverload, keep: int | None = None) -> Callable[..., Any]:
    return lambda tracer, op, args, kwargs: tracer.__torch_dispatch__(twin, (), args[:keep], kwargs)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.lift_fresh.default: Tracer._literal,
    aten.copy_.default: Tracer._copy,
    aten.fill_.Tensor: Tracer._copy,
    aten.fill_.Scalar: Tracer._fill,
    aten.zero_.default: Tracer._fill,
    aten.resize_.default: Tracer._resize,
    **{
        getattr(aten, name).default: Tracer._constant_like
        for name in ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
    },
    aten.native_dropout.default: Tracer._dropout,
    aten._native_batch_norm_legit.default: Tracer._batch_norm,
    **dict.fromkeys(writes.HIDDEN_WRITES, Tracer._batch_norm),
    aten.native_batch_norm_backward.default: Tracer._batch_norm_backward,
    aten._index_put_impl_.default: _renamed(aten.index_put_.default, 4),
    aten._efficientzerotensor.default: _renamed(aten.zeros.default),  # which has no memory for a kernel to read
    aten.detach_.default: lambda tracer, op, args, kwargs: args[0],
}


@functools.cache
def _handler(op: OpOverload) -> Callable[..., Any]:
    if op in _HANDLERS:
        return _HANDLERS[op]
    schema = op._schema
    if not is_dispatched(op.name()) or op.overloadpacket in _QUERIES or op.__name__.startswith("sym_"):
        return Tracer._query
    if has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU"):
        return Tracer._composite  # autograd expands these, unless the call comes from below it
    if op.is_view:
        return Tracer._view
    if not schema.is_mutable:
        return Tracer._pure
    if torch.Tag.inplace_view in op.tags:
        return Tracer._restride
    if torch.Tag.nondeterministic_seeded in op.tags:
        fills = op.namespace == "aten" and writes.written_names(op) == ("self",)
        return Tracer._draw if fills else Tracer._on_copies
    return Tracer._in_place if writes.pure_twin(op) else Tracer._on_copies


def _placement(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "device": tensor.device}


def _layout(tensor: torch.Tensor) -> dict[str, Any]:
    return {"size": list(tensor.shape), "stride": list(tensor.stride()), **_placement(tensor)}


def _fresh_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(**_layout(tensor))


def _forget_constant(tensor: Any) -> torch.Tensor:
    """A fake made from a literal knows its data, which is out of date once it has been written to."""
    if tensor.constant is not None:
        tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)
    return tensor


def _has_unknown_size(op: OpOverload, result: Any) -> bool:
    if torch.Tag.dynamic_output_shape not in op.tags:
        return False
    tensors = result if isinstance(result, (tuple, list)) else [result]
    return any(isinstance(n, torch.SymInt) and n.node.hint is None for tensor in tensors for n in tensor.shape)
