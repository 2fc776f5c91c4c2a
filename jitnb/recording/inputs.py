"""Makes a fake for each real input, with the same metadata and sharing of memory, and keeps what guards need."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from jitnb import torch_private as private
from jitnb.journal.origin import Origin
from jitnb.recording.policy import Policy, Range
from jitnb.recording.refusal import Refusal
from jitnb.recording.sources import Path
from jitnb.recording.symbols import SymbolTable
from jitnb.torch_private import FakeTensor, FakeTensorMode, hooks_of, storage_id


def why_untraceable(value: Any) -> str:
    """Empty for a dense tensor whose operators are PyTorch's own."""
    cls = type(value)
    if not issubclass(cls, torch.Tensor):
        return "no tensor"
    if cls is not torch.Tensor and (
        cls.__torch_function__ is not private.disabled_torch_function
        or cls.__torch_dispatch__ is not private.disabled_torch_dispatch
    ):
        return f"a {cls.__name__}"
    if value.is_nested or value.is_quantized:
        return "nested" if value.is_nested else "quantized"
    if value.layout is not torch.strided:
        return f"laid out as {value.layout}"
    if value.is_neg() or value.is_conj():
        return "a lazily conjugated view"
    if not private.has_storage(value) or private.is_functorch_wrapped_tensor(value):
        return "a wrapper without memory of its own"
    if value.is_leaf and value.requires_grad and value.grad_dtype is not value.dtype:
        return "set to have a gradient of another dtype"
    if value.requires_grad and not (value.is_floating_point() or value.is_complex()):
        return "an integer tensor that requires grad"  # as after a differentiable value is written to a view of it
    return ""


def is_traceable(value: Any) -> bool:
    """Whether `Recorder.add_tensor` accepts `value`."""
    return not why_untraceable(value)


@dataclass(eq=False)
class Memory:
    """One storage, and the inputs that live in it."""

    span: range  # its addresses
    is_foreign: bool  # NumPy's, say, so that another storage may cover the same addresses
    tensors: list[TensorInput] = field(default_factory=list)
    is_written: bool = False
    is_written_with_history: bool = False  # in a way that autograd records


@dataclass(eq=False)
class TensorInput:
    key: Hashable
    name: str
    kind: str
    origin: Origin | None
    cls: type
    dtype: torch.dtype
    device: torch.device
    sizes: list[Any]
    strides: list[Any]
    offset: int
    requires_grad: bool
    is_leaf: bool
    is_inference: bool
    memory: Memory
    has_hooks: bool
    fake: Any = None
    duplicates: list[tuple[Hashable, str]] = field(default_factory=list)  # other keys and names of this very tensor
    is_leaf_read: bool = False
    must_have_no_hooks: bool = False


def address_span(storage: torch.UntypedStorage) -> range:
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def intersect(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


class Inputs:
    def __init__(self, mode: FakeTensorMode, symbols: SymbolTable, policy: Policy) -> None:
        self._mode, self._symbols, self._policy = mode, symbols, policy
        self.tensors: list[TensorInput] = []
        self.by_fake: dict[int, TensorInput] = {}
        self.memories: dict[int, Memory] = {}  # by fake storage
        self._foreign: list[Memory] = []
        self._by_real: dict[int, TensorInput] = {}
        self._by_real_storage: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()
        self._shared_sizes: dict[Hashable, Any] = {}

    def add(self, tensor: torch.Tensor, key: Hashable, name: str, kind: str, origin: Origin | None) -> TensorInput:
        if reason := why_untraceable(tensor):
            raise Refusal("unsupported_tensor", f"{name} is {reason}")
        # An id may be that of a tensor that has died. Its storage tells, since a weak reference to the tensor itself
        # would stop `swap_tensors`.
        known = self._by_real.get(id(tensor))
        if known is not None and known.memory is self._by_real_storage.get(tensor.untyped_storage()):
            if key != known.key and (key, name) not in known.duplicates:
                known.duplicates.append((key, name))
            return known
        memory = self._memory_of(tensor, name)
        sizes = self._sizes(tensor, key, name, kind, origin)
        new = TensorInput(
            key, name, kind, origin, type(tensor), tensor.dtype, tensor.device, sizes,
            self._strides(tensor, sizes, key, name, origin), tensor.storage_offset(), tensor.requires_grad,
            tensor.is_leaf, tensor.is_inference(), memory, bool(hooks_of(tensor)),
        )  # fmt: skip
        new.fake = self.make_fake(new)
        if memory.is_foreign and not memory.tensors:
            self._foreign.append(memory)
        memory.tensors.append(new)
        self.tensors.append(new)
        self.by_fake[id(new.fake)] = self._by_real[id(tensor)] = new
        self.memories[storage_id(new.fake)] = self._by_real_storage[tensor.untyped_storage()] = memory
        return new

    def _memory_of(self, tensor: torch.Tensor, name: str) -> Memory:
        storage = tensor.untyped_storage()
        memory = self._by_real_storage.get(storage) or Memory(address_span(storage), not storage.resizable())
        if memory.is_written_with_history or (memory.is_written and tensor.requires_grad and torch.is_grad_enabled()):
            raise Refusal("shared_memory", f"{name} and {memory.tensors[0].name}")
        for other in self._foreign_neighbours(memory):
            if other.is_written:
                raise Refusal("shared_memory", f"{name} and {other.tensors[0].name}")
        return memory

    def _foreign_neighbours(self, memory: Memory) -> list[Memory]:
        others = self.memories.values() if memory.is_foreign else self._foreign
        return [other for other in others if other is not memory and intersect(other.span, memory.span)]

    def check_write(self, memory: Memory, with_history: bool) -> None:
        """Refuse a write whose effect on other inputs the fakes would not show."""
        sharers = memory.tensors if with_history else memory.tensors[:1]
        sharers = sharers + [other.tensors[0] for other in self._foreign_neighbours(memory)]
        if len(sharers) > 1:
            raise Refusal("shared_memory", f"{sharers[0].name} and {sharers[1].name}")

    def is_same_view(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        """Whether two fakes are alike in every call. That inputs share memory is guarded only if it is written."""
        memory = self.memories.get(storage_id(a))
        if storage_id(a) != storage_id(b) or (memory and len(memory.tensors) > 1 and not memory.is_written):
            return False
        placement = lambda x: (x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg())
        return placement(a) == placement(b)

    def _sizes(self, tensor: torch.Tensor, key: Hashable, name: str, kind: str, origin: Origin | None) -> list[Any]:
        sizes = list(tensor.shape)
        for dim, varying in enumerate(self._policy.sizes(tensor, key, kind)):
            if varying is None:
                continue
            # Like items of a collection, such as the layers of a cache, share a symbol while they have always agreed.
            # A bare item of a list may be anything, so it must first have been seen to change along with the others.
            path = Path.of(key)
            member = path if len(varying.past) > 1 else path.parent
            collection = member.collection if member and self._policy.dynamic is not False else None
            family = (None if varying.measure else (collection or path, dim), sizes[dim], varying)
            if family not in self._shared_sizes:
                self._shared_sizes[family] = self._symbols.new_size(
                    sizes[dim], varying.range, f"{name}.shape[{dim}]", key, f".size({dim})", origin
                )
            sizes[dim] = self._shared_sizes[family]
        return sizes

    def _strides(
        self, tensor: torch.Tensor, sizes: list[int], key: Hashable, name: str, origin: Origin | None
    ) -> list[Any]:
        """Where it can be, a stride is written as the extent of an inner dimension, and so follows the sizes."""
        strides = list(tensor.stride())
        extents: dict[int, Any] = {}
        for dim in sorted(reversed(range(len(sizes))), key=tensor.stride):
            stride, size = strides[dim], tensor.size(dim)
            if stride in extents:
                strides[dim] = extents[stride]
            elif self._policy.stride_varies(key, dim, stride):
                accessor = f".stride({dim})"
                strides[dim] = self._symbols.new_size(stride, Range(), name + accessor, key, accessor, origin)
            if stride and size > 1:
                extents[stride * size] = strides[dim] * sizes[dim]
        return strides

    def make_fake(self, source: TensorInput) -> Any:
        """A fake of the input as it was when the segment began."""
        with torch.inference_mode(source.is_inference), self._symbols.env.suppress_guards():
            meta = torch.empty_strided(source.sizes, source.strides, dtype=source.dtype, device="meta")
            if source.memory.tensors or source.offset:
                owner = source.memory.tensors[0].fake if source.memory.tensors else meta
                meta.set_(owner.untyped_storage(), source.offset, source.sizes, source.strides)
            fake = FakeTensor(self._mode, meta, source.device).requires_grad_(source.requires_grad)
            if not source.is_leaf and source.requires_grad:
                # A fake that is asked for its device outside its mode makes torch import DTensor.
                with torch.enable_grad(), self._mode:
                    fake = private.autograd_nodes.DelayedError("a fake tensor has no history to differentiate", 1)(fake)
        return fake
