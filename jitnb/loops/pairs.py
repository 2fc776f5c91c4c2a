"""Complex tensors, and tensors whose conjugation or negation PyTorch has put off, in terms of real memory.

Kernels know only real numbers. A complex tensor is the real one that `torch.view_as_real` gives, whose last dimension
holds the two *parts* of each element. A rule takes that formula apart into a `Complex`, and its result is joined again:

    z * 1j    ->    where(i1 == 0, z[2*i0] * 0 - z[2*i0 + 1], z[2*i0] + z[2*i0 + 1] * 0)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from jitnb.loops import indexing, values
from jitnb.loops.formulas import Formula, broadcast_shape, indices_for, positions, read, where
from jitnb.loops.ir import Apply, BufferView, Load, Size
from jitnb.loops.sizes import exact_quotient
from jitnb.torch_private import negated_view


def negated(x: Formula) -> Formula:
    """Negating twice gives a plain read of memory back."""
    if isinstance(x.value, Apply) and is_negated(x):
        return Formula(x.shape, x.value.args[0])
    return (-x.widened()).to(x.dtype)


def is_negated(x: Formula) -> bool:
    return isinstance(x.value, Apply) and x.value.op == "neg"


@dataclass(frozen=True)
class Complex:
    """The arithmetic is eager's, term for term, so infinities and signed zeros come out alike."""

    real: Formula
    imag: Formula

    @staticmethod
    def of(joined: Formula) -> Complex:
        shape = joined.shape[:-1]
        return Complex(*(Formula(shape, joined.at([*indices_for(shape), indexing.index_of(part)])) for part in (0, 1)))

    def joined(self) -> Formula:
        shape = broadcast_shape([self.real, self.imag])
        real, imag = (part.expand(shape).unsqueeze(-1) for part in (self.real, self.imag))
        part, first = positions((*shape, 2), -1), real.value
        if isinstance(first, Load) and imag.value is Load(first.buffer, indexing.shifted(first.index, 1), first.mask):
            index = indexing.combine([(first.index, 1), (indices_for(part.shape)[-1], 1)])
            return Formula(part.shape, values.load(first.buffer, index, first.mask))
        return where(part.eq(0), real, imag)

    def map(self, function: Callable[[Formula], Formula]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conj(self) -> Complex:
        return Complex(self.real, negated(self.imag))

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)


class Form(NamedTuple):
    """How a tensor differs from the real numbers in its memory."""

    is_complex: bool = False
    is_conj: bool = False
    is_neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> Form:
        return Form(tensor.dtype.is_complex, tensor.dtype.is_complex and tensor.is_conj(), tensor.is_neg())

    def signed(self, x: Formula) -> Formula:
        """From the numbers in memory to the tensor's values, or back."""
        if not self.is_complex:
            return negated(x) if self.is_neg else x
        if not (self.is_conj or self.is_neg):
            return x
        z = Complex.of(x).map(negated) if self.is_neg else Complex.of(x)
        return (z.conj() if self.is_conj else z).joined()

    def flagged(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of the tensor with the flags of this form switched."""
        tensor = tensor.conj() if self.is_conj else tensor
        return negated_view(tensor) if self.is_neg else tensor

    def put_on(self, memory: torch.Tensor) -> torch.Tensor:
        return self.flagged(torch.view_as_complex(memory) if self.is_complex else memory)

    def take_off(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.view_as_real(self.flagged(tensor)) if self.is_complex else self.flagged(tensor)

    def impose(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values, with the flags of this form."""
        is_alike = (tensor.is_conj(), tensor.is_neg()) == (self.is_conj, self.is_neg)
        return tensor if is_alike else self.flagged(self.flagged(tensor).resolve_conj().resolve_neg())


@dataclass(frozen=True)
class FormedView(BufferView):
    """Real memory that ATen and the caller see in another form."""

    form: Form = Form()


def in_form(view: BufferView, form: Form) -> BufferView:
    place = view.buffer, view.shape, view.strides, view.offset
    return FormedView(*place, form) if any(form) else BufferView(*place)


def form_of(item: object) -> Form:
    return item.form if isinstance(item, FormedView) else Form()


def contents(view: BufferView) -> Formula:
    return form_of(view).signed(read(view))


def tensor_layout(view: BufferView) -> tuple[tuple[Size, ...], tuple[Size, ...], torch.dtype]:
    """The shape, strides and type of the tensor that ATen sees."""
    if not form_of(view).is_complex:
        return view.shape, view.strides, view.buffer.dtype
    strides = tuple(exact_quotient(stride, 2) for stride in view.strides[:-1])
    return view.shape[:-1], strides, view.buffer.dtype.to_complex()
