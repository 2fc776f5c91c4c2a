"""Generates the instructions for each primitive of the loop IR.

In a register a bool is one bit, and a half-precision number is its 16 bits.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from jitnb.backends.cpu import maths
from jitnb.backends.cpu.builder import BOOL, F16, F32, F64, I16, I32, I64, IrBuilder, Register, Type
from jitnb.backends.cpu.step import STORED_TYPES
from jitnb.loops.values import HALVES, combiner

_SMALL, _ANCHOR, _ANCHOR_BITS = 1 << 51, 1.5 * 2**52, 0x4338 << 48


def register_type(dtype: torch.dtype) -> Type:
    return BOOL if dtype == torch.bool else STORED_TYPES[dtype]


def constant(b: IrBuilder, value: float, dtype: torch.dtype) -> Register:
    if dtype in HALVES:
        return _narrow(b.constant(value, F32), dtype)
    return b.constant(value, register_type(dtype))


def apply(op: str, operands: list[Register], source: torch.dtype, result: torch.dtype) -> Register:
    """`source` is the dtype of the operands."""
    b = operands[0].builder
    if op == "where":
        return b.select(*operands)
    if op == "cast":
        return _cast(operands[0], source, result)
    if op == "bitcast":
        return b.convert("bitcast", operands[0], register_type(result))
    if op in ("truncdiv", "rem"):
        x, y = b.unify(*operands)
        quotient = _quotient(x, y, source.is_signed)
        return quotient if op == "truncdiv" else x - quotient * y
    rules = _ON_FLOATS if source.is_floating_point else _ON_SIGNED if source.is_signed else _ON_UNSIGNED
    return rules[op](*b.unify(*operands))


def cut_to_bfloat16(x: Register) -> Register:
    """For a float32 that needs no rounding."""
    return x.builder.convert("trunc", x.builder.convert("bitcast", x, I32) >> 16, I16)


def accumulate(reduction: str, terms: list[Register], dtype: torch.dtype) -> Register:
    wide = torch.float32 if dtype in HALVES else dtype
    return _cast(apply(combiner(reduction, wide), [_cast(x, dtype, wide) for x in terms], wide, wide), wide, dtype)


def fold_logic(op: str, operands: list[Register]) -> Register | None:
    """The result, if a constant operand decides it. Conditions on an unrolled axis then choose at compile time."""
    if op == "not" and operands[0].name in ("true", "false"):
        return operands[0].builder.constant(operands[0].name == "false", BOOL)
    if op in ("and", "or"):
        for known, other in (operands, operands[::-1]):
            if known.name in ("true", "false"):
                return other if (known.name == "true") == (op == "and") else known
    return None


def _instruction(name: str) -> Callable[..., Register]:
    return lambda x, y: x.builder.binary(name, x, y)


def _intrinsic(name: str) -> Callable[..., Register]:
    return lambda *operands: operands[0].builder.intrinsic(name, *operands)


def _comparison(predicate: str) -> Callable[..., Register]:
    return lambda x, y: x.builder.compare(predicate, x, y)


def _choice(predicate: str) -> Callable[..., Register]:
    return lambda x, y: x.builder.select(x.builder.compare(predicate, x, y), x, y)


def _letting_nan_win(predicate: str) -> Callable[..., Register]:
    # The inner choice gives x if either is NaN. Where y is a constant, as in relu, that is all that remains.
    return lambda x, y: x.builder.select(x.builder.compare("uno", y, y), y, _choice(predicate)(y, x))


_COMMON: dict[str, Callable[..., Register]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le")},
    **{name: _comparison(name) for name in ("eq", "ne")},
}
_ON_SIGNED = {
    **_COMMON,
    **{name: _instruction(name) for name in ("and", "or", "xor", "shl")},
    "not": operator.invert,
    "abs": lambda x: x.builder.select(x < 0, -x, x),
    "maximum": _choice("sgt"),
    "minimum": _choice("slt"),
    "shr": _instruction("ashr"),
}
_ON_UNSIGNED = {
    **_ON_SIGNED,
    "abs": lambda x: x,
    "lt": _comparison("ult"),
    "le": _comparison("ule"),
    "maximum": _choice("ugt"),
    "minimum": _choice("ult"),
    "shr": _instruction("lshr"),
}
_ON_FLOATS = {
    **_COMMON,
    **{name: _intrinsic(name) for name in ("sqrt", "copysign", "floor", "ceil", "trunc")},
    **{name: getattr(maths, name) for name in "exp expm1 log log1p tanh erf sin cos atan2 fmod".split()},  # noqa: SIM905
    "pow": maths.power,
    "div": operator.truediv,
    "abs": _intrinsic("fabs"),
    "round": _intrinsic("rint"),
    "fma": _intrinsic("fmuladd"),
    "maximum": _letting_nan_win("gt"),
    "minimum": _letting_nan_win("lt"),
}


def _quotient(x: Register, y: Register, is_signed: bool) -> Register:
    """Processors divide integers one at a time, but floats in vectors. A float with digits to spare gives the same."""
    b, sign = x.builder, "s" if is_signed else "u"
    if x.type.lanes == 1 or (y.is_constant and x.type.bits < 64):  # LLVM multiplies by a reciprocal
        return b.binary(f"{sign}div", x, y)
    if x.type.bits == 64:
        quick = _small_integer(_small_double(x) / _small_double(y))
        return _unless(_is_large(x) | _is_large(y), quick, lambda: b.emit(x.type, f"{sign}div {x}, {y.name}"))
    real = F32 if x.type.bits <= 16 else F64
    ratio = b.convert(f"{sign}itofp", x, real) / b.convert(f"{sign}itofp", y, real)
    return b.convert("trunc", b.convert(f"fpto{sign}i", ratio, I32), x.type)


# Before AVX-512, x86 converts between int64 and floats one lane at a time. But a *small* integer, one under 2**51 in
# size, is the low bits of the float64 that is its sum with `_ANCHOR`.


def _is_large(x: Register) -> Register:
    return x.builder.compare("ne", x.builder.binary("lshr", x + _SMALL, 52), 0)


def _small_double(x: Register) -> Register:
    return x.builder.convert("bitcast", x + _ANCHOR_BITS, F64) - _ANCHOR


def _small_integer(x: Register) -> Register:
    return x.builder.convert("bitcast", x.builder.intrinsic("trunc", x) + _ANCHOR, I64) - _ANCHOR_BITS


def _converts_by_lanes(x: Register) -> bool:
    return x.type.lanes > 1 and x.builder.machine.is_x86 and not x.builder.machine.has_avx512


def _unless(is_rare: Register, usual: Register, rare: Callable[[], Register]) -> Register:
    """`usual`, or `rare()` for the whole vector if some lane needs it."""
    b = usual.builder
    result = b.variable(usual)
    with b.when(b.any(is_rare), likely=False):
        result.value = rare()
    return result.value


def _cast(x: Register, source: torch.dtype, result: torch.dtype) -> Register:
    b, type = x.builder, register_type(result)
    if source == result:
        return x
    if source in HALVES:
        return _cast(_widen(x, source), torch.float32, result)
    if result in HALVES:
        return _narrow(_cast(x, source, torch.float32), result)
    if result == torch.bool:
        return b.compare("ne", x, 0)
    grows = type.bits > x.type.bits
    if source.is_floating_point:
        return b.convert("fpext" if grows else "fptrunc", x, type) if type.is_float else _to_integer(x, result)
    if type.is_float and source == torch.int64 and _converts_by_lanes(x):
        quick = b.convert("fptrunc", _small_double(x), type)
        return _unless(_is_large(x), quick, lambda: b.emit(quick.type, f"sitofp {x} to {quick.type}"))
    if type.is_float:
        return b.convert("sitofp" if source.is_signed else "uitofp", x, type)
    return b.convert("trunc" if not grows else "sext" if source.is_signed else "zext", x, type)


def _to_integer(x: Register, dtype: torch.dtype) -> Register:
    """LLVM leaves a float that is out of range undefined. Eager gives what the processor does, so spell that out."""
    b = x.builder
    wide = I32 if dtype in (torch.int8, torch.int16, torch.int32, torch.uint16) else I64
    if b.machine.is_x86:
        if dtype == torch.uint8 and x.type.scalar == F32:  # beyond an int32, its low bits are 0 either way
            wide = I32
        size, type = b.intrinsic("fabs", x), wide.vector(x.type.lanes)
        checked = lambda whole: b.select(size < 2.0 ** (wide.bits - 1), whole, -(1 << (wide.bits - 1)))
        if wide == I64 and _converts_by_lanes(x):
            quick, is_large = _small_integer(b.convert("fpext", x, F64)), b.compare("uge", size, _SMALL)
            whole = _unless(is_large, quick, lambda: checked(b.emit(type, f"fptosi {x} to {type}")))
        else:
            whole = checked(b.convert("fptosi", x, wide))
    else:
        type = wide.vector(x.type.lanes)
        whole = b.call(f"llvm.fptosi.sat.{type.suffix}.{x.type.suffix}", type, x, pure=True)
    if dtype == torch.uint64:
        whole = b.select((x >= 2.0**63) & (x < 2.0**64), b.convert("fptoui", x, I64), whole)
    return b.convert("trunc", whole, register_type(dtype))


def _converts_float16(b: IrBuilder) -> bool:
    return not b.machine.is_x86 or "f16c" in b.machine.features


def _widen(x: Register, dtype: torch.dtype) -> Register:
    b = x.builder
    bits = b.convert("zext", x, I32)
    if dtype == torch.bfloat16:
        return b.convert("bitcast", bits << 16, F32)
    if _converts_float16(b):
        return b.convert("fpext", b.convert("bitcast", x, F16), F32)
    shifted = (bits & 0x7FFF) << 13
    finite = b.convert("bitcast", b.convert("bitcast", shifted, F32) * 2.0**112, I32)  # corrects the exponent's bias
    size = b.select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite)
    return b.convert("bitcast", size | ((bits & 0x8000) << 16), F32)


def _narrow(x: Register, dtype: torch.dtype) -> Register:
    """Round float32 to the nearest half-precision number, ties to even."""
    b = x.builder
    bits, is_nan = b.convert("bitcast", x, I32), b.compare("uno", x, x)
    if dtype == torch.bfloat16:
        return b.convert("trunc", b.select(is_nan, 0x7FC0, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16), I16)
    if _converts_float16(b):
        # LLVM could join this to a rounding from float64, and would then call a library function that is not loaded.
        return b.convert("bitcast", b.convert("fptrunc", b.intrinsic("arithmetic.fence", x), F16), I16)
    size = b.minimum(b.intrinsic("fabs", x), 65536.0)
    size_bits = b.convert("bitcast", size, I32)
    normal = (size_bits + ((size_bits >> 13) & 1) + (0xFFF - (112 << 23))) >> 13
    subnormal = b.convert("bitcast", size + 0.5, I32) - 0x3F000000  # the sum's last place is float16's smallest step
    rounded = b.select(is_nan, 0x7E00, b.select(size < 2.0**-14, subnormal, normal))
    return b.convert("trunc", rounded | ((bits >> 16) & 0x8000), I16)
