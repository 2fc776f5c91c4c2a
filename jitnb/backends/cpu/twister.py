"""Dropout masks and waiting times: what `bernoulli_` and `exponential_` would draw, a vector at a time.

ATen steps its Mersenne Twister (Matsumoto and Nishimura, 1998) one word at a time, which can take a third of a training
step. This borrows the generator's state, advances it in native code and hands it back. Nothing promises that a build of
torch draws in this way, so the two are compared before the first use.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jitnb.backends.cpu import maths
from jitnb.backends.cpu.builder import BOOL, F32, F64, I8, I32, I64, PTR, VOID, IrBuilder, Register
from jitnb.backends.cpu.machine import Processor, host_machine
from jitnb.backends.cpu.native import Compilation
from jitnb.backends.cpu.step import STORED_TYPES
from jitnb.graphs.operators import Draw
from jitnb.loops.ir import Size
from jitnb.loops.values import HALVES
from jitnb.torch_private import OpOverload

_WORDS, _LAG = 624, 397  # word k + 624 follows from words k, k + 1 and k + 397
_LANES = 16
# The state tensor, in 64-bit slots: the count of words left (plus 1), the next word's position, and the words.
_LEFT, _NEXT, _FIRST_WORD = 1, 2, 3
_FEWEST_ELEMENTS = 1024  # below this, moving the state costs more than is saved


class Distribution(NamedTuple):
    """Each element comes from one fraction of 53 bits, and from a number that the caller gives."""

    op: OpOverload
    dtype: torch.dtype
    element_of: Callable[[Register, Register], Register]
    default: float
    most: float  # of that number. Eager refuses a larger one


def _is_below(fraction: Register, probability: Register) -> Register:
    b = fraction.builder
    threshold = b.convert("fptosi", b.intrinsic("ceil", probability * 2.0**53), I64)
    return b.convert("zext", fraction < threshold, I8)


def _waiting_time(fraction: Register, rate: Register) -> Register:
    """Our `log1p` may differ from the C library's in the last digits of a float64, which rounding all but hides."""
    b = fraction.builder
    return b.convert("fptrunc", -1.0 / rate * maths.log1p(b.convert("sitofp", fraction, F64) * -(2.0**-53)), F32)


BERNOULLI = Distribution(torch.ops.aten.bernoulli_.float, torch.bool, _is_below, 0.5, 1.0)
EXPONENTIAL = Distribution(torch.ops.aten.exponential_.default, torch.float32, _waiting_time, 1.0, math.inf)


def twister_text(machine: Processor, distribution: Distribution) -> str:
    """A module that exports `jitnb_draw(state, out, count, number)`."""
    b, words, element = IrBuilder(machine), I32.vector(_LANES), STORED_TYPES[distribution.dtype]
    with b.function("jitnb_draw", [PTR, PTR, I64, F64], exported=True) as (state, out, count, number):
        stream, drawn = b.stack(I32, 2 * _WORDS), b.stack(element, _WORDS // 2)  # this block of words, and the next
        with b.loop(0, _WORDS, _LANES) as k:
            b.store(b.convert("trunc", b.load(I64.vector(_LANES), state, k + _FIRST_WORD), I32), stream, k)
        left = b.offset(state, I64, _LEFT)
        position = b.variable(_WORDS + 1 - b.convert("sext", b.load(I32, left), I64))
        with b.loop(0, count, _WORDS // 2) as done:  # an element takes two words
            with b.loop(0, _WORDS, _LANES) as k:
                b.store(_twisted(b, *(b.load(words, stream, k + lag) for lag in (0, 1, _LAG))), stream, k + _WORDS)
            first, wanted = position.value, b.minimum(count - done, _WORDS // 2)
            with b.loop(0, wanted, _LANES // 2) as i:
                fractions = _fractions(b, _tempered(b, b.load(words, stream, first + 2 * i)))
                b.store(distribution.element_of(fractions, number), drawn, i)
            size = wanted * distribution.dtype.itemsize
            b.call("llvm.memcpy.p0.p0.i64", VOID, b.offset(out, element, done), drawn, size, b.constant(0, BOOL))
            position.value = first + 2 * wanted
            with b.when(position.value > _WORDS):
                position.value -= _WORDS
                with b.loop(0, _WORDS, _LANES) as k:
                    b.store(b.load(words, stream, k + _WORDS), stream, k)
        with b.loop(0, _WORDS, _LANES) as k:
            b.store(b.convert("zext", b.load(words, stream, k), I64), state, k + _FIRST_WORD)
        b.store(b.convert("trunc", _WORDS + 1 - position.value, I32), left)
        b.store(position.value, state, _NEXT)
    return b.text()


def _twisted(b: IrBuilder, word: Register, following: Register, lagged: Register) -> Register:
    mixed = (word & 0x80000000) | (following & 0x7FFFFFFF)
    return lagged ^ b.binary("lshr", mixed, 1) ^ (-(following & 1) & 0x9908B0DF)


def _tempered(b: IrBuilder, word: Register) -> Register:
    word ^= b.binary("lshr", word, 11)
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ b.binary("lshr", word, 18)


def _fractions(b: IrBuilder, words: Register) -> Register:
    """53 bits from each pair of words, the earlier of which is the more significant."""
    swapped, wide = b.shuffle(words, words, [lane ^ 1 for lane in range(_LANES)]), I64.vector(_LANES // 2)
    return b.pure(wide, f"bitcast {swapped} to {wide}", swapped) & (1 << 53) - 1


class _Twister:
    def __init__(self, distribution: Distribution) -> None:
        self._distribution = distribution
        with Compilation(host_machine()) as compilation:
            self._library = compilation.load([compilation.add(twister_text(host_machine(), distribution))])
        signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_double)
        self._draw = signature(self._library.address("jitnb_draw"))
        self._lock = threading.Lock()

    def fill(self, out: torch.Tensor, number: float, generator: torch.Generator) -> bool:
        """False, with the generator untouched, if another thread drew from it meanwhile."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            before, after = generator.get_state(), generator.get_state()
            self._draw(after.data_ptr(), out.data_ptr(), out.numel(), number)
            if is_undisturbed := torch.equal(before, generator.get_state()):
                generator.set_state(after)
            return is_undisturbed
        finally:
            self._lock.release()

    def agrees_with_torch(self) -> bool:
        ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
        out = torch.empty(_FEWEST_ELEMENTS + 1, dtype=self._distribution.dtype, device="cpu")
        if ours.get_state().numel() < 8 * (_FIRST_WORD + _WORDS):
            return False
        try:
            self.fill(out, 0.3, ours)
        except RuntimeError:  # it refused the state
            return False
        expected = self._distribution.op(torch.empty_like(out), 0.3, generator=theirs)
        return torch.equal(out, expected) and torch.equal(ours.get_state(), theirs.get_state())


@functools.cache
def _checked_twister(distribution: Distribution) -> _Twister | None:
    twister = _Twister(distribution)
    return twister if twister.agrees_with_torch() else None


def faster_draw(draw: Draw, shape: Sequence[Size]) -> Callable[..., torch.Tensor]:
    """A function that gives what `draw` does. Nothing is compiled for a shape that is known to be small."""
    if all(isinstance(size, int) for size in shape) and math.prod(shape) < _FEWEST_ELEMENTS:
        return draw
    distribution = next((each for each in (BERNOULLI, EXPONENTIAL) if each.op is draw.op), None)
    if distribution is None or (twister := _checked_twister(distribution)) is None:
        return draw

    def drawing(size: Any, stride: Any, dtype: Any, device: Any, *numbers: float, generator: Any = None) -> Any:
        (number,) = numbers or (distribution.default,)
        is_ours = generator is None and device.type == "cpu" and dtype in (distribution.dtype, *HALVES)
        if is_ours and math.prod(size) >= _FEWEST_ELEMENTS and 0 < number <= distribution.most:
            out = torch.empty_strided(size, stride, dtype=distribution.dtype, device=device)
            is_dense = 0 not in stride and out.untyped_storage().nbytes() == out.nbytes
            if is_dense and twister.fill(out, number, torch.default_generator):
                return out if dtype is distribution.dtype else out.to(dtype)  # eager too rounds to float32 first
        return draw(size, stride, dtype, device, *numbers, generator=generator)

    drawing.__name__ = draw.__name__
    return drawing
