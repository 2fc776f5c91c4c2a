"""Generates vector code for elementary functions of float32 or float64, at any vector width.

Each function reduces its argument to a small range, evaluates a polynomial there, and undoes the reduction. Results
are within three units in the last place, and zeros, infinities and NaNs give what the C library gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from jitnb.backends.cpu import polynomials
from jitnb.backends.cpu.builder import F32, F64, I16, I32, I64, Register, Type

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628")
_LOG_2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")


class _Format(NamedTuple):
    integer: Type  # of the same width
    fraction_bits: int
    bias: int  # of the exponent


_FORMATS = {32: _Format(I32, 23, 127), 64: _Format(I64, 52, 1023)}


def exp(x: Register) -> Register:
    n, biased, r = _split_exponent(x.builder.minimum(_exp_range(x)[1], x))
    near_one = _horner(r, (1.0, 1.0, *polynomials.EXP[x.type.bits]))
    return x.builder.select(x < _exp_range(x)[0], 0.0, _scaled(near_one, n, biased))


def exp_of_negative(x: Register) -> Register:
    """Half the work of `exp`, for a softmax. `x` is not above 0, and most results that would be subnormal are 0."""
    x = x.builder.maximum(-_FORMATS[x.type.bits].bias * math.log(2), x)
    _, biased, r = _split_exponent(x)
    return _horner(r, (1.0, 1.0, *polynomials.EXP[x.type.bits])) * _power_of_two(_to_bits(biased), x.type)


def expm1(x: Register) -> Register:
    b, form = x.builder, _FORMATS[x.type.bits]
    _, biased, r = _split_exponent(b.maximum(-40.0, b.minimum((form.bias + 1.25) * math.log(2), x)))
    half = _power_of_two(_to_bits(biased) - 1, x.type)  # the whole power might overflow when the result does not
    result = b.fma(half, _expm1_near_zero(r), half - 0.5) * 2.0
    return b.select(_abs(x) < 2.0 ** -(form.fraction_bits + 1), x, result)


def tanh(x: Register) -> Register:
    b = x.builder
    x = b.maximum(-20.0, b.minimum(20.0, x))
    # x = n * log(2) / 2 + r. The tanh of the first term is (2^n - 1) / (2^n + 1); the rule for a sum does the rest.
    n, power = _nearest_power(x, 2 / math.log(2))
    r = b.fma(n, -math.log(2) / 2, x)
    near_zero = r * _horner(r * r, (1.0, *polynomials.TANH[x.type.bits]))
    above, below = power + 1.0, 1.0 - power
    return b.fma(above, near_zero, -below) / b.fma(-below, near_zero, above)


def erf(x: Register) -> Register:
    b = x.builder
    size = b.minimum(4.0 if x.type.bits == 32 else 6.0, _abs(x))
    log_of_rest = b.fma(size, _horner(size, polynomials.ERF[x.type.bits]), -size)
    n, power = _nearest_power(log_of_rest, 1 / math.log(2))
    grown = _expm1_near_zero(b.fma(n, -math.log(2), log_of_rest))
    return b.intrinsic("copysign", b.fma(-power, grown, 1.0 - power), x)


def log(x: Register) -> Register:
    return _log_unless_special(x, _log_of_parts(*_split_fraction(x)))


def log1p(x: Register) -> Register:
    b, rounded = x.builder, x + 1.0
    e, f, whole = _split_normal(rounded)
    lost = (x - (rounded - 1.0)) * _power_of_two(-b.minimum(whole, 64), x.type)
    return b.select(b.compare("eq", x, 0.0), x, _log_unless_special(rounded, _log_of_parts(e, f + lost)))


def _log_of_parts(e: Register, f: Register) -> Register:
    """log(2^e * (1 + f)). log(1 + f) = 2 atanh(s), arranged so that the largest term, f, is exact."""
    b = f.builder
    s, half_square = f / (f + 2.0), f * f * 0.5
    high, low = _pieces(_LOG_2, 2, _FORMATS[f.type.bits].fraction_bits - 10)
    small = b.fma(s, b.fma(s * s, _horner(s * s, polynomials.LOG[f.type.bits]), half_square), e * low)
    return b.fma(e, high, f - (half_square - small))


def sin(x: Register) -> Register:
    return x.builder.select(x.builder.compare("eq", x, 0.0), x, _sine(x, "sin", quarter_turns=0))


def cos(x: Register) -> Register:
    return _sine(x, "cos", quarter_turns=1)


def atan2(y: Register, x: Register) -> Register:
    b = x.builder
    steep = _abs(y) > _abs(x)
    small, large = b.select(steep, _abs(x), _abs(y)), b.select(steep, _abs(y), _abs(x))
    equal = b.select(large > 0.0, b.constant(1.0, x.type), 0.0)  # 0 / 0 and inf / inf have an angle too
    t = b.select(b.compare("eq", small, large), equal, small / large)
    angle = b.fma(t * (t * t), _horner(t * t, polynomials.ATAN[x.type.bits]), t)
    angle = b.select(steep, math.pi / 2 - angle, angle)
    return b.intrinsic("copysign", b.select(_to_bits(x) < 0, math.pi - angle, angle), y)


def power(x: Register, y: Register) -> Register:
    b = x.builder
    # The logarithm needs more digits than the result, since the exponential magnifies its error.
    if x.type.bits == 32:
        size = b.convert("fptrunc", exp(b.convert("fpext", y, F64) * log(b.convert("fpext", _abs(x), F64))), F32)
    elif b.machine.has_fma:
        high, low = _log_in_two_parts(_abs(x))
        product, lost = _exact_product(y, high)
        size = _exp_of_two_parts(product, b.fma(y, low, lost))
    else:
        return _from_c_library("pow", x, y)
    whole = b.compare("eq", b.intrinsic("trunc", y), y)
    odd = whole & b.compare("ne", b.intrinsic("trunc", y * 0.5), y * 0.5)
    result = b.select(
        (x < 0.0) & (x > -math.inf) & ~whole, math.nan, b.select(odd, b.intrinsic("copysign", size, x), size)
    )
    unit_base = b.compare("eq", x, 1.0) | (b.compare("eq", x, -1.0) & b.compare("eq", _abs(y), math.inf))
    return b.select(unit_base | b.compare("eq", y, 0.0), 1.0, result)


def fmod(x: Register, y: Register) -> Register:
    b = x.builder
    if not b.machine.has_fma:
        return _from_c_library("fmod", x, y)
    # A fused multiply-add makes the remainder exact. The rounded quotient is too large by at most 1.
    quotient = b.intrinsic("trunc", _abs(x) / _abs(y))
    quotient = b.select(b.intrinsic("fma", -quotient, _abs(y), _abs(x)) < 0.0, quotient - 1.0, quotient)
    result = b.intrinsic("copysign", b.intrinsic("fma", -quotient, _abs(y), _abs(x)), x)
    hard = (quotient >= 2.0 ** _FORMATS[x.type.bits].fraction_bits) | b.compare("eq", _abs(y), math.inf)
    return _except_where(hard, result, "fmod", x, y)


def _sine(x: Register, name: str, quarter_turns: int) -> Register:
    """sin(x + quarter_turns * pi / 2)."""
    b, bits = x.builder, x.type.bits
    # Each product of the count of quarter turns and a piece of pi / 2 must be exact.
    if b.machine.has_fma:
        pieces, limit = _pieces(_PI / 2, 3, _FORMATS[bits].fraction_bits + 1), 2.0 ** (17 if bits == 32 else 30)
    else:
        pieces, limit = (_pieces(_PI / 2, 5, 11), 2.0**12) if bits == 32 else (_pieces(_PI / 2, 4, 32), 2.0**20)
    biased = b.fma(x, 2 / math.pi, _rounder(x))
    r = x
    for piece in pieces:
        r = b.fma(biased - _rounder(x), -piece, r)
    quadrant, z = _to_bits(biased) + quarter_turns, r * r
    sine, cosine = b.fma(r * z, _horner(z, polynomials.SIN[bits]), r), _horner(z, (1.0, *polynomials.COS[bits]))
    unsigned = b.select(b.compare("eq", quadrant & 1, 0), sine, cosine)
    result = b.convert("bitcast", _to_bits(unsigned) ^ ((quadrant & 2) << (bits - 2)), x.type)
    return _except_where(_abs(x) > limit, result, name, x)


def _except_where(hard: Register, result: Register, name: str, *operands: Register) -> Register:
    """`result`, but with the C library's function in the rare lanes that are `hard`."""
    b = result.builder
    chosen = b.variable(result)
    with b.when(b.any(hard), likely=False):
        chosen.value = b.select(hard, _from_c_library(name, *operands), result)
    return chosen.value


def _from_c_library(name: str, *operands: Register) -> Register:
    b, type = operands[0].builder, operands[0].type
    function = f"each_{name}_{type.suffix}"
    if not b.defines(function):
        with b.function(function, [type] * len(operands), type) as parameters:
            results = b.stack(type.scalar, type.lanes)
            with b.loop(0, type.lanes) as lane:
                scalars = [b.extract(parameter, lane) for parameter in parameters]
                b.store(b.binary("frem", *scalars) if name == "fmod" else b.intrinsic(name, *scalars), results, lane)
            b.leave(b.load(type, results))
    return b.call(function, type, *operands)


def _split_exponent(x: Register) -> tuple[Register, Register, Register]:
    """x = n * log(2) + r. Gives n, a float whose low bits are n, and r."""
    b = x.builder
    biased = b.fma(x, 1 / math.log(2), _rounder(x))
    n = biased - _rounder(x)
    high, low = _pieces(_LOG_2, 2, _FORMATS[x.type.bits].fraction_bits - 10)
    return n, biased, b.fma(n, -low, b.fma(n, -high, x))


def _nearest_power(x: Register, scale: float) -> tuple[Register, Register]:
    """n, the integer nearest to `x * scale`, and 2^n, which must be a normal number."""
    b, form = x.builder, _FORMATS[x.type.bits]
    biased = b.fma(x, scale, _rounder(x) + form.bias)
    return biased - (_rounder(x) + form.bias), b.convert("bitcast", _to_bits(biased) << form.fraction_bits, x.type)


def _split_fraction(x: Register) -> tuple[Register, Register]:
    """x = 2^e * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Gives e and f."""
    b, form = x.builder, _FORMATS[x.type.bits]
    subnormal = x < 2.0 ** (1 - form.bias)
    e, f, _ = _split_normal(x * b.select(subnormal, b.constant(2.0**form.fraction_bits, x.type), 1.0))
    return b.select(subnormal, e - form.fraction_bits, e), f


def _split_normal(x: Register) -> tuple[Register, Register, Register]:
    """The same for a number that is not subnormal. Also gives e as an integer."""
    b, form, bits = x.builder, _FORMATS[x.type.bits], _to_bits(x)
    whole = (bits - _to_bits(b.constant(math.sqrt(0.5), x.type))) >> form.fraction_bits
    e = b.convert("sitofp", b.convert("trunc", whole, I32), x.type)
    return e, b.convert("bitcast", bits - (whole << form.fraction_bits), x.type) - 1.0, whole


def _log_unless_special(x: Register, usual: Register) -> Register:
    b = x.builder
    result = b.select(x > 0.0, usual, b.select(b.compare("eq", x, 0.0), b.constant(-math.inf, x.type), math.nan))
    return b.select(x < math.inf, result, x)


def _log_in_two_parts(x: Register) -> tuple[Register, Register]:
    """Two float64s whose sum is log(x) to about 65 bits: e * log(2) + 2s + 2s^3/3 + ..., with s = f / (2 + f)."""
    b = x.builder
    e, f = _split_fraction(x)
    divisor, divisor_low = _exact_sum(b.constant(2.0, x.type), f)
    reciprocal = 1.0 / divisor
    s = f * reciprocal
    s_low = (b.intrinsic("fma", -s, divisor, f) - s * divisor_low) * reciprocal
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    two_thirds, two_thirds_low = _pieces(Fraction(2, 3), 2, 53)
    third, third_low = _exact_product(cube, b.constant(two_thirds, x.type))
    third_low = b.fma(b.fma(square_low, s, cube_low), two_thirds, b.fma(cube, two_thirds_low, third_low))
    rest = b.fma(cube * square, _horner(square, [2 / n for n in range(5, 27, 2)]), third_low)
    rest = b.fma(s_low + s_low, _horner(square, (1.0, 1.0, 1.0)), rest)  # the series' slope, times what s lacks
    log_2, log_2_low = _pieces(_LOG_2, 2, 42)
    series, first_lost = _exact_sum(s + s, third)
    total, second_lost = _exact_sum(e * log_2, series)
    high, low = _exact_sum(total, b.fma(e, log_2_low, rest + first_lost + second_lost))
    return _log_unless_special(x, high), low


def _exact_sum(larger: Register, smaller: Register) -> tuple[Register, Register]:
    """The rounded sum, and what the rounding lost. `larger` may also be 0."""
    total = larger + smaller
    return total, smaller - (total - larger)


def _exact_product(x: Register, y: Register) -> tuple[Register, Register]:
    return x * y, x.builder.intrinsic("fma", x, y, -(x * y))


def _exp_range(x: Register) -> tuple[float, float]:
    """Below it exp is 0, and at its top exp has overflowed."""
    form = _FORMATS[x.type.bits]
    return -(form.bias + form.fraction_bits) * math.log(2), (form.bias + 2) * math.log(2)


def _scaled(x: Register, n: Register, biased: Register) -> Register:
    """x * 2^n, with n in both forms of `_split_exponent`. It may be subnormal, or overflow."""
    b = x.builder
    if "avx512f" in b.machine.features and x.type.lanes * x.type.bits >= 512:
        return _by_register(_scale_avx512, x, n)
    whole = _to_bits(biased) - _to_bits(b.constant(_rounder(x), x.type))
    return x * _power_of_two(whole >> 1, x.type) * _power_of_two(whole - (whole >> 1), x.type)


def _exp_of_two_parts(high: Register, low: Register) -> Register:
    """exp(high + low), rounded so carefully that a result which a float64 can hold, like 10^3, is exact."""
    b, (lowest, highest) = high.builder, _exp_range(high)
    n, biased, r = _split_exponent(clamped := b.minimum(highest, high))
    log_2, log_2_low = _pieces(_LOG_2, 2, 42)
    r_low = b.fma(n, -log_2_low, b.fma(n, -log_2, clamped) - r) + b.select(high < highest, low, 0.0)
    start, lost = _exact_sum(b.constant(1.0, high.type), r)
    curve = r * r * _horner(r, polynomials.EXP[64])
    return b.select(high < lowest, 0.0, _scaled(start + (b.fma(r_low, start + curve, lost) + curve), n, biased))


def _expm1_near_zero(r: Register) -> Register:
    return r.builder.fma(r * r, _horner(r, polynomials.EXP[r.type.bits]), r)


def _rounder(x: Register) -> float:
    """A number so large that adding it rounds to an integer, which is then found in the low bits of the sum."""
    return 1.5 * 2.0 ** _FORMATS[x.type.bits].fraction_bits


def _power_of_two(exponent: Register, type: Type) -> Register:
    """Only the low bits of `exponent` count."""
    form = _FORMATS[type.bits]
    return exponent.builder.convert("bitcast", (exponent + form.bias) << form.fraction_bits, type)


def _scale_avx512(x: Register, n: Register) -> Register:
    b = x.builder
    every_lane, usual_rounding = b.constant(-1, I16 if x.type.bits == 32 else Type("i8")), b.constant(4, I32)
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.type.bits == 32 else 'pd'}.512"
    return b.call(name, x.type, x, n, x, every_lane, usual_rounding, pure=True)


def _by_register(function: Callable[..., Register], *operands: Register) -> Register:
    """Apply a function of single registers to vectors that may take several."""
    b, lanes = operands[0].builder, operands[0].type.lanes
    if lanes == b.lanes(operands[0].type):
        return function(*operands)
    low, high = (
        _by_register(function, *(b.shuffle(operand, operand, half) for operand in operands))
        for half in (range(lanes // 2), range(lanes // 2, lanes))
    )
    return b.shuffle(low, high, range(lanes))


def _pieces(number: Fraction, count: int, bits: int) -> list[float]:
    """Floats that add up to `number`, all but the last with only `bits` significant bits."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        pieces.append(round(number / unit) * unit)
        number -= pieces[-1]
    return [*map(float, pieces), float(number)]


def _horner(x: Register, coefficients: Sequence[float]) -> Register:
    result = x.builder.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = x.builder.fma(result, x, coefficient)
    return result


def _abs(x: Register) -> Register:
    return x.builder.intrinsic("fabs", x)


def _to_bits(x: Register) -> Register:
    return x.builder.convert("bitcast", x, _FORMATS[x.type.bits].integer)
