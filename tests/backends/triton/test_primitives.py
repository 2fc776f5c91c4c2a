"""Every primitive, cast, constant and reduction, for every type: right in the interpreter, and compilable for a GPU."""

import itertools
import math

import pytest
import torch

from jitnb.backends.triton.offline import compile_offline, requests_for
from jitnb.loops.ir import PRIMITIVES, Axis, Constant, Kernel, Load, Reduce, Store
from tests.backends.triton.building import apply, at, buffer_for, run

pytest.importorskip("triton")

FLOATS = [torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
ORACLES = {
    **{op: getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "truncdiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "rem": torch.fmod,
    "fma": lambda a, b, c: a * b + c,
}
UNARY = {"neg", "abs", "not", "sqrt", "floor", "ceil", "trunc", "round"}
UNARY |= {"exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"}


def samples(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        return torch.tensor(
            [0.0, -0.0, 0.1, -0.5, 1, 1.5, 2.5, -7, 1e-20, 100.3, math.inf, -math.inf, math.nan], dtype=dtype
        )
    return torch.tensor([0, 1, 2, 7, -3, -100, torch.iinfo(dtype).min, torch.iinfo(dtype).max]).to(dtype)


class Sheet:
    """One kernel with many stores, each beside the tensor that eager gives."""

    def __init__(self, length, row=None):
        self.i, self.r = Axis("i", length), row and Axis("r", row)
        self.tensors, self.stores, self.wanted = {}, [], {}

    def load(self, tensor):
        buffer = buffer_for(tensor)
        self.tensors[buffer] = tensor.contiguous()
        return Load(buffer, at((self.i, self.r.extent), (self.r, 1)) if self.r else at((self.i, 1)), None)

    def expect(self, label, value, wanted):
        buffer = buffer_for(wanted, label)
        self.tensors[buffer], self.wanted[buffer] = torch.empty(wanted.shape, dtype=wanted.dtype), wanted
        self.stores.append(Store(buffer, at((self.i, 1)), value))

    def kernel(self):
        return Kernel((self.i,), (self.r,) if self.r else (), tuple(self.stores))

    def check(self, **tolerance):
        run(self.kernel(), self.tensors)
        for buffer, wanted in self.wanted.items():
            got = self.tensors[buffer]
            torch.testing.assert_close(
                got, wanted, equal_nan=True, msg=lambda m, b=buffer: f"{b.name}: {m}", **tolerance
            )
            if wanted.is_floating_point() and buffer.name not in ("maximum", "minimum"):
                assert torch.equal(got.signbit()[wanted == 0], wanted.signbit()[wanted == 0]), buffer.name


def operations(dtype):
    a, b = torch.cartesian_prod(samples(dtype), samples(dtype)).unbind(1)
    kind = "b" if dtype == torch.bool else "f" if dtype.is_floating_point else "i"
    sheet = Sheet(len(a))
    loads = {id(a): sheet.load(a), id(b): sheet.load(b)}
    for op, kinds in PRIMITIVES.items():
        if kind in kinds and op not in ("cast", "bitcast"):
            args = [a] if op in UNARY else [a, b, a] if op == "fma" else [a < b, a, b] if op == "where" else [a, b]
            if op in ("shl", "shr", "truncdiv", "rem"):
                args[1] = b % 7 if op.startswith("sh") else b.masked_fill(b == 0, 5)
            value = apply(op, *(loads.get(id(arg)) or sheet.load(arg) for arg in args))
            sheet.expect(op, value, (ORACLES.get(op) or getattr(torch, op))(*args))
    return sheet


def casts():
    numbers = torch.tensor(
        [0, 1, -1, 2.7, -2.7, 200.5, -129, 1.00390625, 1.01171875, 1.007, 1e-39], dtype=torch.float64
    )
    sheet, wide = Sheet(len(numbers)), [torch.bool, *INTEGERS, *FLOATS]
    pairs = [*itertools.permutations(wide, 2), *((h, torch.float32)[::step] for h in HALVES for step in (1, -1))]
    loads = {dtype: sheet.load(numbers.to(dtype)) for dtype in (*wide, *HALVES)}
    for source, target in pairs:
        sheet.expect(f"{source} to {target}", apply("cast", loads[source], dtype=target), numbers.to(source).to(target))
    sheet.expect(
        "bitcast", apply("bitcast", loads[torch.float32], dtype=torch.int32), numbers.float().view(torch.int32)
    )
    return sheet


def constants():
    sheet = Sheet(2)
    for dtype in (torch.bool, *INTEGERS, *FLOATS, *HALVES):
        values = samples(dtype).tolist() + ([torch.finfo(dtype).max] if dtype.is_floating_point else [])
        for value in values:
            sheet.expect(f"{dtype} {value}", Constant(value, dtype), torch.full((2,), value, dtype=dtype))
            if dtype in (*FLOATS, torch.int64, torch.int8):
                operand = torch.tensor([value, 1], dtype=dtype)
                sheet.expect(
                    f"{dtype} == {value}", apply("eq", Constant(value, dtype), sheet.load(operand)), operand == value
                )
    return sheet


def reductions(row):
    generator, sheet = torch.Generator().manual_seed(0), Sheet(3, row)
    for dtype in (torch.bool, torch.int8, torch.uint8, torch.int64, *FLOATS):
        noise = torch.rand(3, row, generator=generator)
        if dtype.is_floating_point:
            data = (1 + (noise - 0.5) / 100).to(dtype)
            data[1, row // 2] = math.nan
        else:
            data = torch.stack([noise[0] * 100 + 1, noise[1] * 2, noise[2] * 0]).long().to(dtype)
        wanted = {"max": data.amax(1), "min": data.amin(1)}
        if dtype != torch.bool:
            wanted |= {"sum": data.sum(1, dtype=dtype), "prod": data.prod(1, dtype=dtype)}
        load = sheet.load(data)
        for op, result in wanted.items():
            sheet.expect(f"{op} {dtype}", Reduce(op, load, (sheet.r,)), result)
    return sheet


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *FLOATS], ids=str)
def test_operations(dtype):
    operations(dtype).check()


def test_casts():
    casts().check(rtol=0, atol=0)


def test_constants():
    constants().check(rtol=0, atol=0)


@pytest.mark.parametrize("row", [37, 3000, 40_000])
def test_reductions(row):
    reductions(row).check(rtol=1e-4, atol=0)


def test_all_of_them_compile_for_a_gpu():
    sheets = [*map(operations, [torch.bool, torch.uint8, torch.int64, *FLOATS]), casts(), reductions(37)]
    binaries = compile_offline([(request, 80) for sheet in sheets for request in requests_for(sheet.kernel(), {})])
    assert all(binary.cubin.startswith(b"\x7fELF") for binary in binaries)
    float32 = binaries[3].ptx
    assert "div.rn.f32" in float32 and "sqrt.rn.f32" in float32 and "max.NaN.f32" in float32
