"""Spells the loop IR's types, constants, primitives and reductions as Triton expressions.

Triton's short spellings (`/`, `tl.exp`, `tl.sqrt`, `tl.max`) are approximate or drop NaN. The ones here round as
eager's CUDA kernels do, which call the same `libdevice` functions.
"""

from __future__ import annotations

import math

import numpy
import torch

from jitnb.loops.ir import Apply, Constant
from jitnb.loops.values import HALVES, combiner

# dtype -> its name in `triton.language`, and in a kernel's signature
TYPES = {
    torch.bool: ("tl.int1", "i1"),
    torch.int8: ("tl.int8", "i8"),
    torch.int16: ("tl.int16", "i16"),
    torch.int32: ("tl.int32", "i32"),
    torch.int64: ("tl.int64", "i64"),
    torch.uint8: ("tl.uint8", "u8"),
    torch.uint16: ("tl.uint16", "u16"),
    torch.uint32: ("tl.uint32", "u32"),
    torch.uint64: ("tl.uint64", "u64"),
    torch.float16: ("tl.float16", "fp16"),
    torch.bfloat16: ("tl.bfloat16", "bf16"),
    torch.float32: ("tl.float32", "fp32"),
    torch.float64: ("tl.float64", "fp64"),
}

# These take a bare Python number beside a typed operand. Triton's `//` and `%` truncate, as in C.
INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "truncdiv": "//", "rem": "%", "eq": "==", "ne": "!=", "lt": "<", "le": "<="},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
}
LIBDEVICE = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "pow", "atan2", "fmod", "copysign", "trunc")
TEMPLATES = {
    **{op: f"{{}} {symbol} {{}}" for op, symbol in INFIX.items()},
    **{op: f"libdevice.{op}({{all}})" for op in LIBDEVICE},
    **{op: f"tl.{op}({{all}})" for op in ("abs", "floor", "ceil", "fma", "where", "maximum", "minimum", "sqrt")},
    "round": "libdevice.rint({})",
    "div": "{} / {}",
    "neg": "-{}",
    "not": "~{}",
}
FLOAT_TEMPLATES = {
    "maximum": "maximum({all})",
    "minimum": "minimum({all})",
    "neg": "{} * -1.0",  # some Triton releases negate as `0 - x`, which loses the sign of zero
}
FLOAT32_TEMPLATES = {**FLOAT_TEMPLATES, "div": "tl.div_rn({all})", "sqrt": "tl.sqrt_rn({})"}

# Functions that are printed above a kernel that names them.
HELPERS = {
    "maximum": "def maximum(a, b):\n    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "def minimum(a, b):\n    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "multiply": "def multiply(a, b):\n    return a * b",
}


def type_of(dtype: torch.dtype) -> str:
    return TYPES[dtype][0]


def number(value: bool | int | float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return str(int(value))
    if not math.isfinite(value):
        return f'float("{value}")'
    short = float(str(numpy.float32(value))) if dtype == torch.float32 else value
    return repr(float(short if dtype != torch.float32 or numpy.float32(short) == value else value))


def typed(value: bool | int | float, dtype: torch.dtype) -> str:
    if dtype in HALVES:
        return f"{typed(value, torch.float32)}.to({type_of(dtype)})"
    if dtype.is_floating_point and value == 0 and math.copysign(1, value) < 0:  # some releases read -0.0 as 0
        return f"({typed(0.0, dtype)} * -1.0)"
    return f"tl.full([], {number(value, dtype)}, {type_of(dtype)})"


def can_be_bare(constant: Constant) -> bool:
    """Whether the number survives Triton's own guess at its type, float32 or int32, and changes no result type."""
    value, dtype = constant.value, constant.dtype
    if dtype in (torch.int32, torch.int64):
        return abs(value) < 2**31
    if dtype not in (torch.float32, torch.float64) or math.isnan(value):
        return False
    if value == 0 or math.isinf(value):
        return value != 0 or math.copysign(1, value) > 0
    return 1e-30 < abs(value) < 1e30 and float(numpy.float32(value)) == value


def operation(op: str, dtype: torch.dtype, *operands: str) -> str:
    if op == "not" and dtype != torch.bool and not dtype.is_signed:  # `~` overflows in Triton 3.6's interpreter
        return f"{operands[0]} ^ {typed(torch.iinfo(dtype).max, dtype)}"
    special = FLOAT32_TEMPLATES if dtype == torch.float32 else FLOAT_TEMPLATES if dtype.is_floating_point else {}
    return special.get(op, TEMPLATES[op]).format(*operands, all=", ".join(operands))


def applied(value: Apply, operands: list[str]) -> str:
    """`operands` are the typed expressions of `value.args`."""
    source = value.args[-1].dtype
    if value.op == "cast":
        return cast(operands[0], source, value.dtype)
    if value.op == "bitcast":
        return f"{operands[0]}.to({type_of(value.dtype)}, bitcast=True)"
    if value.op in INFIX or value.op in ("where", "maximum", "minimum"):
        for position in (-1, -2):
            constant = value.args[position]
            if isinstance(constant, Constant) and can_be_bare(constant):
                operands = list(operands)
                operands[position] = number(constant.value, constant.dtype)
                break  # the other one keeps the type
    return operation(value.op, source, *operands)


def cast(operand: str, source: torch.dtype, target: torch.dtype) -> str:
    if target == torch.bool and source != torch.bool:
        return f"{operand} != 0"
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        operand += ".to(tl.int64)" if target == torch.uint8 else ".to(tl.int32)"  # eager wraps where a GPU saturates
    return f"{operand}.to({type_of(target)})"


def combined(op: str, dtype: torch.dtype, left: str, right: str) -> str:
    """One step of a reduction, lane by lane."""
    if dtype in HALVES:
        step = combined(op, torch.float32, f"{left}.to(tl.float32)", f"{right}.to(tl.float32)")
        return f"({step}).to({type_of(dtype)})"
    return operation(combiner(op, dtype), dtype, left, right)


def reduced(op: str, dtype: torch.dtype, block: str, axis: int | None) -> str:
    """`block` reduced along `axis`, which stays with one lane; or to a scalar."""
    kept = "" if axis is None else ", keep_dims=True"
    if dtype == torch.bool:
        extreme = "max" if combiner(op, dtype) == "or" else "min"
        return f"{reduced(extreme, torch.int32, f'{block}.to(tl.int32)', axis)} != 0"
    if op == "prod" or (op != "sum" and dtype.is_floating_point):
        return f"tl.reduce({block}, {axis}, {'multiply' if op == 'prod' else combiner(op, dtype)}{kept})"
    text = f"tl.{op}({block}{'' if axis is None else f', {axis}'}{kept})"
    return text if dtype.itemsize >= 4 else f"{text}.to({type_of(dtype)})"  # Triton widens small integers
