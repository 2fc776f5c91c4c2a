"""A random tensor program as plain data, and as the Python that it stands for."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "b8": torch.bool,
    "c64": torch.complex64,
    "c128": torch.complex128,
}

PRELUDE = """\
import torch
import torch.nn.functional as F

def data(shape, dtype, seed, special=False):
    if dtype.is_complex:
        return torch.complex(data(shape, dtype.to_real(), seed, special), data(shape, dtype.to_real(), seed + 100))
    values = torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(seed)).to(device)
    if not dtype.is_floating_point:
        return values > 0 if dtype == torch.bool else values.to(dtype)
    values = values.to(dtype) / 4
    return values.masked_fill(values == 2, torch.nan).masked_fill(values == -2, -torch.inf) if special else values
"""


@dataclass(frozen=True)
class Statement:
    text: str  # `t3 = ...` defines a variable; anything else writes to the first variable that it names
    kind: str = "exact"  # see `operations.py`

    @property
    def result(self) -> str | None:
        match = re.match(r"(\w+) = ", self.text)
        return match and match[1]

    @property
    def operands(self) -> list[str]:
        return [name for name in dict.fromkeys(re.findall(r"\b(?:[xt]\d+|ids)\b", self.text)) if name != self.result]


@dataclass(frozen=True)
class Program:
    inputs: tuple[Statement, ...]  # may use the size `n`, and each other
    body: tuple[Statement, ...]
    outputs: tuple[str, ...]
    sizes: tuple[int, ...]  # the value of `n` on each call
    dynamic: bool | None = None
    device: str = "cpu"

    def text(self) -> str:
        names = ", ".join(statement.result for statement in self.inputs)
        return "\n".join(
            [
                "def inputs(n):",
                *(f"    {statement.text}" for statement in self.inputs),
                f"    return [{names}]",
                "",
                f"def program({names}):",
                *(f"    {statement.text}" for statement in self.body),
                f"    return [{', '.join(self.outputs)}]",
                "",
            ]
        )

    def script(self, backend: str) -> str:
        """A file that shows the program's results, eager and compiled."""
        used = [f"{name} = {dtype}" for name, dtype in DTYPES.items() if re.search(rf"\b{name}\b", self.text())]
        calls = f"for n in {self.sizes}:\n    print(program(*inputs(n)), compiled(*inputs(n)), sep='\\n')\n"
        compiled = f"compiled = jitnb.compile(program, backend={backend!r}, dynamic={self.dynamic})"
        return "\n".join(
            ["import jitnb", PRELUDE, f"device = {self.device!r}", *used, "", self.text(), compiled, calls]
        )


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def namespace(precise: bool = False, device: str = "cpu") -> dict:
    """The globals of a program. With `precise`, every floating type is float64 or complex128."""
    names = {name: widest(dtype) if precise else dtype for name, dtype in DTYPES.items()}
    names |= {"__name__": "random_program", "device": device}
    exec(PRELUDE, names)
    return names


def functions(program: Program, precise: bool = False):
    names = namespace(precise, program.device)
    exec(compile(program.text(), "<random program>", "exec"), names)
    return names["inputs"], names["program"]
