"""Writes LLVM IR as text: `x + 1` on a `Register` emits `%v2 = add i64 %v1, 1`.

Text is written directly, which is several times faster than building `llvmlite.ir` objects and printing them.
`Register`s overload Python's operators and accept plain numbers, so code that computes with a size reads the same
whether the size is an `int` or is known only at run time. Integers are signed unless an instruction says otherwise.

An instruction without effects is emitted once, and outside every loop that its operands do not vary in. So callers
simply compute what they need where they need it, and LLVM's slow passes for the same purpose are never run.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import llvmlite.binding as llvm

from jitnb.backends.cpu.machine import Processor

_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
_TRUTHS = {"false": False, "true": True}
_NEUTRAL = {"add": "0", "sub": "0", "mul": "1", "udiv": "1"}
_WIDEST_VALUE, _PAGE = 512, 4096  # in bytes
_HAS_SPLAT_SYNTAX = llvm.llvm_version_info >= (18,)


class Type(NamedTuple):
    element: str
    lanes: int = 1  # 1 is a scalar

    @functools.cache  # noqa: B019 (there are only so many types)
    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def vector(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def scalar(self) -> Type:
        return Type(self.element)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        """The width of one element."""
        return _FLOAT_BITS.get(self.element) or (64 if self.element == "ptr" else int(self.element[1:]))

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        element = "p0" if self.element == "ptr" else f"f{self.bits}" if self.is_float else self.element
        return element if self.lanes == 1 else f"v{self.lanes}{element}"


BOOL, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F16, F32, F64, PTR, VOID = map(Type, ("half", "float", "double", "ptr", "void"))


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Any:
    def method(self: Register, other: Operand) -> Register:
        left, right = (other, self) if reflected else (self, other)
        return self.builder.binary(on_floats if self.type.is_float else on_integers, left, right)

    return method


def _comparison(predicate: str) -> Any:
    return lambda self, other: self.builder.compare(predicate, self, other)


class Register:
    """A value in the generated code. `//` and `%` are for integers that are not negative."""

    __slots__ = ("builder", "depth", "name", "type")

    def __init__(self, builder: IrBuilder, type: Type, name: str, depth: int = 0) -> None:
        self.builder, self.type, self.name = builder, type, name
        self.depth = depth  # of the scope that defines it

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time: use IrBuilder.when or IrBuilder.select")

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", "", True)
    __mod__, __rmod__ = _operator("urem"), _operator("urem", "", True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))

    def __neg__(self) -> Register:
        return self.builder.pure(self.type, f"fneg {self}", self) if self.type.is_float else 0 - self

    def __invert__(self) -> Register:
        return self ^ -1


Operand: TypeAlias = "Register | int | float"
Integer: TypeAlias = "Register | int"  # known at compile time, or only at run time
Truth: TypeAlias = "Register | bool"


class StackVariable:
    """A register that can be assigned to, as in `total.value += x`."""

    def __init__(self, slot: Register, type: Type) -> None:
        self._slot, self._type = slot, type

    @property
    def value(self) -> Register:
        return self._slot.builder.emit(self._type, f"load {self._type}, {self._slot}")

    @value.setter
    def value(self, value: Operand) -> None:
        self._slot.builder.line(f"store {self._slot.builder.typed(value, self._type)}, {self._slot}")


@dataclass
class _Nesting:
    """A function's body, a loop or a branch. Its lines join its parent's when it ends, so until then a line added to
    the parent comes before it."""

    is_loop: bool = False
    lines: list[str] = field(default_factory=list)
    known: dict[str, Register] = field(default_factory=dict)  # the results of its pure instructions, by their text


@dataclass
class _OpenFunction:
    depth: int  # of its outermost scope
    slots: list[str] = field(default_factory=list)  # on the stack
    counter: StackVariable | None = None
    computes: bool = False  # it has vectors, or a loop whose turns may be short


class IrBuilder:
    """One LLVM module. Register names are unique in the whole module."""

    # LLVM does not optimise a function of more lines than this if it only works out sizes and calls others.
    longest_optimised_driver: float = math.inf

    def __init__(self, machine: Processor) -> None:
        self.machine = machine
        self.makes_long_calls = False  # so long that the speed of the loops around them does not matter
        self._globals: dict[str, str] = {}  # declarations and finished functions, by name
        self._open: list[_OpenFunction] = []
        self._scopes: list[_Nesting] = []
        self._types: dict[str, Type] = {}
        self._labels = 0
        self._factors: dict[str, list[Register]] = {}  # a mask -> the scalar and the vector whose `and` it is
        self._counts: dict[str, Register] = {}  # a mask that `first_lanes` made -> its count

    def text(self) -> str:
        width = self.machine.vector_bytes * 8
        # Without these, LLVM splits 512-bit vectors in two on Intel processors.
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        return "\n".join([*self._globals.values(), f"attributes #0 = {{ {attributes} }}\n"])

    def lanes(self, type: Type) -> int:
        """How many elements of this type fill a vector register."""
        return self.machine.vector_bytes * 8 // type.bits

    # Instructions

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(f"  {text}")

    def fresh(self, type: Type, stem: str = "v") -> Register:
        name = f"%{stem}{len(self._types)}"
        self._types[name] = type
        if type.lanes > 1 and self._open:
            self._open[-1].computes = True
        return Register(self, type, name, len(self._scopes) - 1)

    def emit(self, type: Type, instruction: str) -> Register:
        result = self.fresh(type)
        self._scopes[-1].lines.append(f"  {result.name} = {instruction}")
        return result

    def pure(self, type: Type, instruction: str, *operands: Register, anywhere: bool = False) -> Register:
        """An instruction that depends only on its operands, and is safe even if a loop around it never runs.

        It stays under the conditions that are outside those loops, unless it is wanted `anywhere` in the function.
        """
        depth = min(max([self._open[-1].depth, *[operand.depth for operand in operands]]), len(self._scopes) - 1)
        for scope in self._scopes[depth:]:
            if instruction in scope.known:
                return scope.known[instruction]
        while not anywhere and depth + 1 < len(self._scopes) and not self._scopes[depth + 1].is_loop:
            depth += 1
        result = self._scopes[depth].known[instruction] = self.fresh(type)
        result.depth = depth
        self._scopes[depth].lines.append(f"  {result.name} = {instruction}")
        return result

    def constant(self, value: float | Sequence[float], type: Type) -> Register:
        """One number in every lane, or a number for each."""
        if isinstance(value, (int, float)) or not isinstance(value, Sequence):  # the first test is the quick one
            number = Register(self, type.scalar, _literal(value, type.scalar))
            return number if type.lanes == 1 else self.splat(number, type.lanes)
        if type.lanes == 1:
            return self.constant(value[0], type)
        return Register(self, type, f"<{', '.join(f'{type.element} {_literal(item, type)}' for item in value)}>")

    def typed(self, value: Operand, type: Type) -> Register:
        """A number as a constant of `type`; a scalar broadcast to its lanes."""
        return self.splat(value, type.lanes) if isinstance(value, Register) else self.constant(value, type)

    def unify(self, *operands: Operand) -> list[Register]:
        widest = None
        for operand in operands:
            if isinstance(operand, Register) and (widest is None or operand.type.lanes > widest.lanes):
                widest = operand.type
        widest = widest or I64
        return [self.typed(operand, widest) for operand in operands]

    def splat(self, value: Register, lanes: int) -> Register:
        if value.type.lanes == lanes:
            return value
        type = value.type.vector(lanes)
        if value.is_constant:
            return Register(
                self, type, f"splat ({value})" if _HAS_SPLAT_SYNTAX else f"<{', '.join([str(value)] * lanes)}>"
            )
        first = self.pure(type, f"insertelement {type} poison, {value}, i32 0", value)
        return self.pure(type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer", first)

    def binary(self, instruction: str, left: Operand, right: Operand) -> Register:
        for kept, other in ((left, right), (right, left)):
            if isinstance(kept, Register) and (instruction, other) in (("add", 0), ("mul", 1)):
                return kept
        is_and = instruction == "and" and isinstance(left, Register) and isinstance(right, Register)
        if is_and and (mask := self._factored(left, right)) is not None:  # type: ignore[arg-type]
            return mask
        left, right = self.unify(left, right)
        if instruction in ("and", "or") and left.type == BOOL:
            for kept, other in ((left, right), (right, left)):
                if other.name in _TRUTHS:
                    return kept if _TRUTHS[other.name] == (instruction == "and") else other
        if right.name == _NEUTRAL.get(instruction):
            return left
        if instruction in ("udiv", "urem", "sdiv", "srem") and not right.is_constant:  # it might trap
            return self.emit(left.type, f"{instruction} {left}, {right.name}")
        return self.pure(left.type, f"{instruction} {left}, {right.name}", left, right)

    def _factored(self, left: Register, right: Register) -> Register | None:
        """The `and` of masks of which some parts are the same in all lanes. `load` has a quicker way for those."""
        parts = [part for mask in (left, right) for part in self._factors.get(mask.name, [mask])]
        scalars, vectors = ([part for part in parts if (part.type.lanes > 1) == kind] for kind in (False, True))
        if left.type.scalar != BOOL or not scalars or not vectors:
            return None
        whole, lanes = (functools.reduce(Register.__and__, group) for group in (scalars, vectors))
        mask = self.binary("and", self.splat(whole, lanes.type.lanes), lanes)
        self._factors[mask.name] = [whole, lanes]
        return mask

    def compare(self, predicate: str, left: Operand, right: Operand) -> Register:
        """By "eq", "ne", "lt", "le", "gt" or "ge"; or by any predicate of LLVM's, such as "ult" and "uno"."""
        left, right = self.unify(left, right)
        if left.type.is_float:
            instruction = "fcmp " + (
                predicate if len(predicate) == 3 else "une" if predicate == "ne" else "o" + predicate
            )
        elif left.name == right.name and predicate in ("lt", "gt") and left.type == I64:
            return self.constant(False, BOOL)
        else:
            instruction = "icmp " + ("s" + predicate if predicate in ("lt", "le", "gt", "ge") else predicate)
        return self.pure(BOOL.vector(left.type.lanes), f"{instruction} {left}, {right.name}", left, right)

    def select(self, condition: Register | bool, if_true: Operand, if_false: Operand) -> Register:
        if_true, if_false = self.unify(if_true, if_false)
        if isinstance(condition, bool):
            return if_true if condition else if_false
        if condition.name in _TRUTHS or (if_true.name == if_false.name and condition.type == BOOL):
            return if_false if condition.name == "false" else if_true
        if condition.type.lanes > 1:
            if_true, if_false = (self.splat(value, condition.type.lanes) for value in (if_true, if_false))
        return self.pure(if_true.type, f"select {condition}, {if_true}, {if_false}", condition, if_true, if_false)

    def minimum(self, left: Operand, right: Operand) -> Any:
        """A number if both are numbers. If either is NaN it gives `right`."""
        if isinstance(left, Register) or isinstance(right, Register):
            return self.select(left < right, left, right)
        return min(left, right)

    def maximum(self, left: Operand, right: Operand) -> Any:
        if isinstance(left, Register) or isinstance(right, Register):
            return self.select(left > right, left, right)
        return max(left, right)

    def fma(self, left: Operand, right: Operand, addend: Operand) -> Register:
        """`left * right + addend`, rounded once where the machine can."""
        return self.intrinsic("fmuladd", left, right, addend)

    def convert(self, instruction: str, value: Register, element: Type) -> Register:
        """A cast such as "sitofp", "trunc" or "bitcast", lane by lane."""
        type = element.vector(value.type.lanes)
        return value if type == value.type else self.pure(type, f"{instruction} {value} to {type}", value)

    def extract(self, vector: Register, lane: Integer) -> Register:
        if vector.type.lanes == 1:
            return vector
        lane = self.typed(lane, I64)
        return self.pure(vector.type.scalar, f"extractelement {vector}, {lane}", vector, lane)

    def shuffle(self, first: Register, second: Register, picks: Sequence[int]) -> Register:
        """Lanes of `first` and `second`, which are numbered as if joined."""
        picked = self.constant(picks, I32.vector(len(picks)))
        return self.pure(first.type.vector(len(picks)), f"shufflevector {first}, {second}, {picked}", first, second)

    def part(self, vector: Register, start: int, count: int) -> Register:
        return self.shuffle(vector, vector, range(start, start + count)) if count > 1 else self.extract(vector, start)

    def fold(self, vector: Register, combine: Callable[[Register, Register], Register]) -> Register:
        """Combine the lanes of a vector pairwise, with `combine(left, right)`, into a scalar."""
        while half := vector.type.lanes // 2:
            vector = combine(self.part(vector, 0, half), self.part(vector, half, half))
        return vector

    def all_finite(self, vector: Register) -> Register:
        return ~self.any(self.compare("ne", vector - vector, 0))

    def any(self, mask: Register) -> Register:
        if mask.type.lanes == 1:
            return mask
        bits = Type(f"i{mask.type.lanes}")
        return self.compare("ne", self.pure(bits, f"bitcast {mask} to {bits}", mask), 0)

    def first_lanes(self, count: Integer, lanes: int) -> Register:
        """A mask of the lanes below `count`, which may be any integer."""
        if isinstance(count, int):
            return self.constant([lane < count for lane in range(lanes)], BOOL.vector(lanes))
        count = self.maximum(self.minimum(count, lanes), 0)
        if not self.machine.has_avx512:
            mask = self.constant(range(lanes), I32.vector(lanes)) < self.convert("trunc", count, I32)
            self._counts[mask.name] = count
            return mask
        word = self.call("llvm.x86.bmi.bzhi.64", I64, -1, count, pure=True)  # its masks are the bits of an integer
        bits = self.convert("trunc", word, Type(f"i{lanes}"))
        return self.pure(BOOL.vector(lanes), f"bitcast {bits} to {BOOL.vector(lanes)}", bits)

    # Calls

    def declare(self, name: str, text: str) -> None:
        self._globals[name] = text

    def call(self, callee: str | Register, returns: Type, *arguments: Integer, pure: bool = False) -> Register:
        """Call a function by name, declaring it if it is not defined here, or through a pointer. Numbers are i64."""
        values = [value if isinstance(value, Register) else self.constant(value, I64) for value in arguments]
        if isinstance(callee, str) and callee not in self._globals:
            self.declare(callee, f"declare {returns} @{callee}({', '.join(str(value.type) for value in values)})")
        target = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {returns} {target}({', '.join(map(str, values))})"
        if returns == VOID:
            self.line(instruction)
            return Register(self, VOID, "")
        return self.pure(returns, instruction, *values) if pure else self.emit(returns, instruction)

    def intrinsic(self, name: str, *operands: Operand) -> Register:
        """An intrinsic whose operands and result have one type, such as "sqrt" or "copysign"."""
        values = self.unify(*operands)
        return self.call(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values, pure=True)

    # Memory. A pointer has no type, so each access names one; offsets count its elements.

    def offset(self, pointer: Register, element: Type, index: Integer) -> Register:
        if not isinstance(index, Register):
            if index == 0:
                return pointer
            index = self.constant(index, I64)
        return self.pure(
            PTR.vector(index.type.lanes), f"getelementptr {element.element}, {pointer}, {index}", pointer, index
        )

    def load(
        self, type: Type, pointer: Register, index: Integer = 0, mask: Register | None = None, pure: bool = False
    ) -> Register:
        """Consecutive elements, or a gather if `index` is a vector. Masked lanes touch no memory, and are 0.

        A `pure` load is of memory that does not change, so that it can be shared and hoisted.
        """
        address = self.offset(pointer, type, index)
        if mask is None and address.type.lanes == 1:
            instruction = f"load {type}, {address}, align {type.bits // 8}"
            return self.pure(type, instruction, address) if pure else self.emit(type, instruction)
        if mask is not None and mask.type.lanes == 1 == address.type.lanes:
            return self.load(type, self._or_zeros(mask, address), pure=pure)
        if address.type.lanes == 1:
            assert mask is not None
            if mask.name in self._factors:
                whole, mask = self._factors[mask.name]
                address = self._or_zeros(whole, address)
            has_instruction = self.machine.has_avx512 or (self.machine.vector_bytes == 32 and type.bits >= 32)
            is_few = mask.is_constant and 0 < mask.name.count("true") <= 4 and not mask.name.startswith("splat")
            if self.machine.is_x86 and not has_instruction and not is_few:
                return self.select(mask, self.load(type, self._readable(type, address, mask)), 0)
            arguments = (address, *self._alignment_and_mask(type, mask), self.constant(0, type))
            return self.call(f"llvm.masked.load.{type.suffix}.p0", type, *arguments, pure=pure)
        assert isinstance(index, Register)
        address = address if mask is None else self._or_zeros(mask, address)
        result = self.constant(0, type)
        for lane in range(type.lanes):  # on most processors this is quicker than their gather instruction
            if mask is None:
                item = self.load(type.scalar, pointer, self.extract(index, lane), pure=pure)
            else:
                item = self.load(type.scalar, self.extract(address, lane), pure=pure)
            result = self.pure(type, f"insertelement {result}, {item}, i32 {lane}", result, item)
        return result

    def _or_zeros(self, mask: Register, address: Register) -> Register:
        """Reading zeros instead is cheaper than a branch or a masked load."""
        self.declare("zeros", f"@zeros = private constant [{_WIDEST_VALUE} x i8] zeroinitializer, align 64")
        return self.select(mask, address, Register(self, PTR, "@zeros"))

    def _readable(self, type: Type, address: Register, mask: Register) -> Register:
        """Where a whole vector can be read that has the lanes of `mask`, which LLVM would load one by one.

        That is in place unless the vector crosses into another page, since memory is protected only by whole pages.
        """
        size, word = type.lanes * type.bits // 8, Type(f"i{type.lanes}")
        if not self.defines(name := f"copy_lanes_{type.suffix}"):
            with self.function(name, [PTR, PTR, word]) as (copy, source, bits), self.loop(0, type.lanes) as lane:
                is_wanted = self.convert("trunc", self.convert("zext", bits, I64) >> lane, BOOL)
                self.store(self.load(type.scalar, source, lane, is_wanted), copy, lane)
        address = self._or_zeros(self.any(mask), address)
        found = self.variable(address)
        with self.when((self.convert("ptrtoint", address, I64) & _PAGE - 1) > _PAGE - size, likely=False):
            found.value = copy = self.stack(type, 1)
            self.call(name, VOID, copy, address, self.pure(word, f"bitcast {mask} to {word}", mask))
        return found.value

    def store(self, value: Register, pointer: Register, index: Integer = 0, mask: Register | None = None) -> None:
        """Consecutive elements, or a scatter from the lowest lane up if `index` is a vector."""
        address, type = self.offset(pointer, value.type, index), value.type
        if mask is None and address.type.lanes == 1:
            self.line(f"store {value}, {address}, align {type.bits // 8}")
        elif mask is not None and type.lanes == 1:
            with self.when(mask):
                self.store(value, address)
        elif mask is not None and address.type.lanes == 1 and (count := self._leading_count(mask)):
            # Narrower plain stores are quick on every processor, and hold up no load of what follows them.
            self.store(self.part(value, 0, count), address)
        else:
            kind = "store" if address.type.lanes == 1 else "scatter"
            may_be_narrowed = kind == "store" and self.machine.has_avx512 and type.scalar in (I8, I16, I32)
            if mask is not None and may_be_narrowed:
                # Where LLVM 22 sees that only one lane of a narrowed vector is stored, it stores that lane at its
                # old width, past the end of the tensor.
                mask = self._opaque(mask)
            name = f"llvm.masked.{kind}.{type.suffix}.{address.type.suffix}"
            self.call(name, VOID, value, address, *self._alignment_and_mask(type, mask))

    def store_by_halves(self, value: Register, pointer: Register, mask: Register | None) -> None:
        """As `store`, but the tail of a row goes as plain stores of half a vector, a quarter, and so on.

        Without AVX-512 a masked store is slow, and every row of a tensor takes these branches alike.
        """
        count = None if mask is None else self._counts.get(mask.name)
        if count is None:
            return self.store(value, pointer, mask=mask)
        with self.when(count >= value.type.lanes):
            self.store(value, pointer)
        while width := value.type.lanes // 2:
            low, high = (self.part(value, start, width) for start in (0, width))
            with self.when(is_stored := self.compare("ne", count & width, 0)):
                self.store(low, pointer, count & -2 * width)
            value = self.select(is_stored, high, low)

    def _leading_count(self, mask: Register) -> int:
        """How many lanes are set, if it is a constant of which only the first are; or else 0."""
        count = mask.name.count("true")
        return count if mask.type.lanes > 1 and mask.name == self.first_lanes(count, mask.type.lanes).name else 0

    def _opaque(self, mask: Register) -> Register:
        """The same mask, combined with all ones that LLVM cannot see: they come out of empty assembly."""
        ones, bits = self.pure(I64, 'call i64 asm "", "=r,0"(i64 -1)'), Type(f"i{mask.type.lanes}")
        ones = ones if bits == I64 else self.convert("trunc", ones, bits)
        return mask & self.pure(mask.type, f"bitcast {ones} to {mask.type}", ones)

    def prefetch(self, address: Register, locality: int = 3) -> None:
        self.call("llvm.prefetch.p0", VOID, address, *(self.constant(flag, I32) for flag in (0, locality, 1)))

    def stack(self, element: Type, count: int) -> Register:
        """Memory that lasts as long as the function, aligned to a cache line."""
        slot = self.fresh(PTR)
        slot.depth = self._open[-1].depth
        self._open[-1].slots.append(f"  {slot.name} = alloca [{count} x {element}], align 64")
        return slot

    def variable(self, initial: Operand, type: Type = I64) -> StackVariable:
        """`type` is that of a plain number."""
        type = initial.type if isinstance(initial, Register) else type
        slot = self.fresh(PTR)
        slot.depth = self._open[-1].depth
        self._open[-1].slots.append(f"  {slot.name} = alloca {type}")
        variable = StackVariable(slot, type)
        variable.value = initial
        return variable

    def counter(self) -> StackVariable:
        """The one variable that is 0 on entering this function, however deep in its loops it is asked for."""
        function = self._open[-1]
        if function.counter is None:
            slot = self.stack(I64, 1)
            function.slots.append(f"  store i64 0, {slot}")
            function.counter = StackVariable(slot, I64)
        return function.counter

    def _alignment_and_mask(self, type: Type, mask: Register | None) -> tuple[Register, Register]:
        return self.constant(type.bits // 8, I32), self.typed(1 if mask is None else mask, BOOL.vector(type.lanes))

    # Control flow

    @contextmanager
    def function(
        self, name: str, parameters: Sequence[Type | Register], returns: Type = VOID, exported: bool = False
    ) -> Iterator[list[Register]]:
        """Define a function, even in the middle of another. One that returns a value ends with `leave`."""
        registers = [given if isinstance(given, Register) else self.fresh(given) for given in parameters]
        self.declare(name, "")
        self._open.append(function := _OpenFunction(len(self._scopes)))
        self._scopes.append(body := _Nesting())
        yield registers
        self.line("ret void" if returns == VOID else "unreachable")
        self._open.pop()
        self._scopes.pop()
        linkage = "" if exported else "internal "
        effort = "" if function.computes or len(body.lines) <= self.longest_optimised_driver else " noinline optnone"
        head = f"define {linkage}{returns} @{name}({', '.join(map(str, registers))}){effort} #0 {{"
        self.declare(name, "\n".join([head, *function.slots, *body.lines, "}\n"]))

    def defines(self, name: str) -> bool:
        return name in self._globals

    def leave(self, result: Register | None = None) -> None:
        self.line("ret void" if result is None else f"ret {result}")
        self._place(self._label("after"))

    @contextmanager
    def when(self, condition: Register | bool, likely: bool | None = None) -> Iterator[None]:
        condition = self.typed(condition, BOOL)
        if likely is not None:
            self.declare(
                "weights", '!0 = !{!"branch_weights", i32 1, i32 999}\n!1 = !{!"branch_weights", i32 999, i32 1}'
            )
        then, end = self._label("then"), self._label("end")
        with self._scope():
            self.line(
                f"br {condition}, label %{then}, label %{end}" + ("" if likely is None else f", !prof !{likely:d}")
            )
            self._place(then)
            yield
            self.line(f"br label %{end}")
        self._place(end)

    def branches(self, condition: Register | bool) -> Iterator[bool]:
        """If and else, as `for taken in b.branches(condition)`. A `bool` gives only the side that it takes."""
        if isinstance(condition, bool) or condition.name in _TRUTHS:
            yield condition if isinstance(condition, bool) else _TRUTHS[condition.name]
            return
        then, otherwise, end = self._label("then"), self._label("else"), self._label("end")
        with self._scope() as scope:
            self.line(f"br {condition}, label %{then}, label %{otherwise}")
            for label in (then, otherwise):
                self._place(label)
                yield label is then
                self.line(f"br label %{end}")
                scope.known.clear()
        self._place(end)

    @contextmanager
    def loop(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Register]:
        """`for i in range(start, stop, step)`, with a positive step."""
        before, body, latch, end = (self._label(stem) for stem in ("before", "loop", "next", "done"))
        enters = self.typed(start < stop, BOOL)
        with self._scope(is_loop=True) as scope:
            counter, following = self.fresh(I64, "i"), self.fresh(I64, "i")
            self.line(f"br label %{before}")
            self._place(before)
            self.line(f"br {enters}, label %{body}, label %{end}")
            self._place(body)
            self.line(
                f"{counter.name} = phi i64 [{self.typed(start, I64).name}, %{before}], [{following.name}, %{latch}]"
            )
            yield counter
            if not (self.makes_long_calls and any(line.startswith("  call void %") for line in scope.lines)):
                self._open[-1].computes = True
            self.line(f"br label %{latch}")
            self._place(latch)
            self.line(f"{following.name} = add nsw {counter}, {self.typed(step, I64).name}")
            self.line(f"br {following < stop}, label %{body}, label %{end}")
        self._place(end)

    @contextmanager
    def repeat(self) -> Iterator[Any]:
        """An endless loop. It gives a function `until(condition)`, which leaves the loop there if that holds."""
        top, end = self._label("repeat"), self._label("done")

        def until(condition: Register) -> None:
            rest = self._label("rest")
            self.line(f"br {condition}, label %{end}, label %{rest}")
            self._place(rest)

        with self._scope(is_loop=True):
            self.line(f"br label %{top}")
            self._place(top)
            yield until
            self.line(f"br label %{top}")
        self._place(end)

    @contextmanager
    def _scope(self, is_loop: bool = False) -> Iterator[_Nesting]:
        self._scopes.append(scope := _Nesting(is_loop))
        yield scope
        self._scopes.pop()
        self._scopes[-1].lines += scope.lines

    def _label(self, stem: str) -> str:
        self._labels += 1
        return f"{stem}{self._labels}"

    def _place(self, label: str) -> None:
        self._scopes[-1].lines.append(f"{label}:")


def _literal(value: float, type: Type) -> str:
    if type.is_float:
        if type.element == "float":  # LLVM spells a float as the double that equals it
            (value,) = struct.unpack("f", struct.pack("f", value))
        return "0x" + struct.pack(">d", value).hex().upper()
    if type.element == "ptr":
        return f"inttoptr (i64 {value} to ptr)" if value else "null"
    return ("true" if value else "false") if type.element == "i1" else str(int(value))
