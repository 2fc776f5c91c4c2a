"""Plain data: what each input and output of an exported graph means, and which calls the graph is right for."""

from __future__ import annotations

import builtins
import keyword
import re
from dataclasses import dataclass
from typing import Any

import torch

from jitnb.exporting.dimensions import Range, range_text
from jitnb.exporting.structures import Tree
from jitnb.graphs.expressions import Expression, text_of

STATE_KINDS = ("parameter", "buffer", "non_persistent_buffer", "constant")
INPUT_KINDS = (*STATE_KINDS, "user", "size")
OUTPUT_KINDS = ("mutation", "user", "loss", "gradient")


@dataclass(frozen=True)
class Input:
    kind: str
    name: str  # in the graph: "p_blocks_0_qkv_weight"
    targets: tuple[str, ...]  # to the user: "blocks.0.qkv.weight", or a `Dim`'s name. A tied weight has several.
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    shape: tuple[int | str, ...] = ()  # such as "2*n+1" where a size varies

    def __str__(self) -> str:
        what, dtype = f"{self.kind} {' = '.join(self.targets)}", str(self.dtype).removeprefix("torch.")
        return what if self.kind == "size" else f"{what}: {dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Output:
    kind: str
    target: str = ""  # the name of the input whose new value or gradient this is

    def __str__(self) -> str:
        return f"{self.kind} of {self.target}" if self.target else self.kind


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]  # mutations, then results, then gradients

    def __str__(self) -> str:
        inputs = _section("inputs", [f"{each.name}: {each}" for each in self.inputs])
        return (inputs + _section("outputs", [f"{i}: {each}" for i, each in enumerate(self.outputs)])).strip()


@dataclass(frozen=True)
class Demands:
    """What the code looked at beyond its arguments' values, so that a call must be like the example in that too."""

    by_position: int | None = None  # if set, so many arguments come by position, and the rest in the example's order
    distinct: tuple[str, ...] = ()  # the names of inputs, no two of which may be one tensor
    contiguous: bool = False  # every tensor argument


@dataclass(frozen=True)
class Interface:
    """The signature, which users see, and how a call in Python maps to it."""

    name: str  # of what was exported
    signature: Signature
    ranges: dict[str, Range]  # of each name
    conditions: tuple[Expression, ...]  # what else the graph assumes of the names
    positional: tuple[str, ...]  # the names that positional arguments take
    defaults: dict[str, Any]  # of the parameters whose defaults are constants
    arguments: Tree  # a dict, by name
    result: Tree
    demands: Demands

    def varying(self) -> list[str]:
        """The text of each size and int argument that varies."""
        sizes = [size for spec in self.signature.inputs for size in spec.shape if isinstance(size, str)]
        return sizes + [tree.value for tree in self.arguments.walk() if tree.kind == "number"]

    def __str__(self) -> str:
        ranges = [range_text(name, limits) for name, limits in self.ranges.items()]
        return f"{self.signature}{_section('sizes', [*ranges, *map(text_of, self.conditions)])}"


def _section(title: str, lines: list[str]) -> str:
    return f"\n{title}:" + "".join(f"\n  {line}" for line in lines) if lines else ""


PREFIXES = {
    "parameter": "p_",
    "buffer": "b_",
    "non_persistent_buffer": "b_",
    "constant": "c_",
    "size": "s_",
    "user": "",
}
_RESERVED = frozenset([*keyword.kwlist, *dir(builtins), "self", "torch", "math", "operator", "device", "inf", "nan"])


class NodeNames:
    """Readable, distinct names. The user's arguments choose first, then the model's state, then the operators."""

    def __init__(self) -> None:
        self._taken = set(_RESERVED)
        self._highest: dict[str, int] = {}

    def new(self, path: str, prefix: str = "") -> str:
        """`batch["Img"][1]` becomes `batch_img_1`."""
        stem = prefix + "_".join(re.findall(r"[0-9a-z]+", path.removeprefix("self.").lower()))
        stem = name = stem if stem[:1].isalpha() else f"x_{stem}".rstrip("_")
        while name in self._taken:
            self._highest[stem] = self._highest.get(stem, 0) + 1
            name = f"{stem}_{self._highest[stem]}"
        self._taken.add(name)
        return name
