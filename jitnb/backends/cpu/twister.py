"""Dropout masks: the ones that `bernoulli_` would draw from torch's generator, a vector at a time.

ATen steps its Mersenne Twister (Matsumoto and Nishimura, 1998) one word at a time, which can take a third of a training
step. This borrows the generator's state, advances it in native code and hands it back. Nothing promises that a build of
torch draws in this way, so the two are compared before the first use.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch

from jitnb.backends.cpu.builder import BOOL, I8, I32, I64, PTR, VOID, IrBuilder, Register
from jitnb.backends.cpu.machine import Processor, host_machine
from jitnb.backends.cpu.native import Compilation

_WORDS, _LAG = 624, 397  # word k + 624 follows from words k, k + 1 and k + 397
_LANES = 16
# The state tensor, in 64-bit slots: the count of words left (plus 1), the next word's position, and the words.
_LEFT, _NEXT, _FIRST_WORD = 1, 2, 3
_FEWEST_ELEMENTS = 2048  # below this, moving the state costs more than is saved


def twister_text(machine: Processor) -> str:
    """A module that exports `jitnb_bernoulli(state, mask, count, threshold)`."""
    b, words = IrBuilder(machine), I32.vector(_LANES)
    with b.function("jitnb_bernoulli", [PTR, PTR, I64, I64], exported=True) as (state, mask, count, threshold):
        stream, flags = b.stack(I32, 2 * _WORDS), b.stack(I8, _WORDS // 2)  # this block of words, and the next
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
                b.store(b.convert("zext", fractions < threshold, I8), flags, i)
            b.call("llvm.memcpy.p0.p0.i64", VOID, b.offset(mask, I8, done), flags, wanted, b.constant(0, BOOL))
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
    def __init__(self) -> None:
        with Compilation(host_machine()) as compilation:
            self._library = compilation.load([compilation.add(twister_text(host_machine()))])
        signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self._draw = signature(self._library.address("jitnb_bernoulli"))
        self._lock = threading.Lock()

    def fill(self, mask: torch.Tensor, probability: float, generator: torch.Generator) -> bool:
        """False, with the generator untouched, if another thread drew from it meanwhile."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            before, after = generator.get_state(), generator.get_state()
            self._draw(after.data_ptr(), mask.data_ptr(), mask.numel(), math.ceil(probability * 2**53))
            if is_undisturbed := torch.equal(before, generator.get_state()):
                generator.set_state(after)
            return is_undisturbed
        finally:
            self._lock.release()

    def agrees_with_torch(self) -> bool:
        ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
        mask = torch.empty(_FEWEST_ELEMENTS + 1, dtype=torch.bool, device="cpu")
        if ours.get_state().numel() < 8 * (_FIRST_WORD + _WORDS):
            return False
        try:
            self.fill(mask, 0.3, ours)
        except RuntimeError:  # it refused the state
            return False
        expected = torch.empty_like(mask).bernoulli_(0.3, generator=theirs)
        return torch.equal(mask, expected) and torch.equal(ours.get_state(), theirs.get_state())


@functools.cache
def _checked_twister() -> _Twister | None:
    twister = _Twister()
    return twister if twister.agrees_with_torch() else None


def faster_bernoulli(draw: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`draw` is the pure form of `bernoulli_` for a number, and makes a mask of bools."""
    twister = _checked_twister()
    if twister is None:
        return draw

    def draw_bernoulli(
        size: Any, stride: Any, dtype: Any, device: Any, p: float = 0.5, *, generator: Any = None
    ) -> Any:
        if device.type == "cpu" and math.prod(size) >= _FEWEST_ELEMENTS and 0 <= p <= 1 and generator is None:
            mask = torch.empty_strided(size, stride, dtype=dtype, device=device)
            is_dense = 0 not in stride and mask.untyped_storage().nbytes() == mask.numel()
            if is_dense and twister.fill(mask, p, torch.default_generator):
                return mask
        return draw(size, stride, dtype, device, p, generator=generator)

    return draw_bernoulli
