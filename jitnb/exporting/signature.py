"""Plain data: what each input and output of an exported graph means, and which calls the graph is right for."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from jitnb.exporting.dimensions import linear_text
from jitnb.exporting.expressions import Expression, text_of
from jitnb.exporting.structures import Tree

STATE_KINDS = ("parameter", "buffer", "non_persistent_buffer", "constant")
INPUT_KINDS = (*STATE_KINDS, "user", "size")
OUTPUT_KINDS = ("mutation", "user", "loss", "gradient")


@dataclass(frozen=True)
class Input:
    kind: str
    name: str  # in the graph: "p_blocks_0_qkv_weight"
    targets: tuple[str, ...]  # to the user: "blocks.0.qkv.weight". A tied weight has several.
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    shape: tuple[int | tuple[str, int, int], ...] = ()  # (name, factor, offset) where a size varies
    expression: Expression = None  # of a size

    def __str__(self) -> str:
        if self.kind == "size":
            return f"size {text_of(self.expression)}"
        shape = ", ".join(str(size) if isinstance(size, int) else linear_text(*size) for size in self.shape)
        return f"{self.kind} {' = '.join(self.targets)}: {str(self.dtype).removeprefix('torch.')}[{shape}]"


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
    ranges: dict[str, tuple[int, int | None]]  # of each named size
    conditions: tuple[Expression, ...]  # what else the graph assumes of the sizes
    positional: tuple[str, ...]  # the names that positional arguments take
    arguments: Tree  # a dict, by name. A tensor is the name of its input.
    result: Tree  # a tensor is its position among the outputs

    def __str__(self) -> str:
        ranges = [f"{low} <= {name}" + f" <= {high}" * (high is not None) for name, (low, high) in self.ranges.items()]
        sections = {
            "inputs": [f"{each.name}: {each}" for each in self.inputs],
            "outputs": [f"{position}: {each}" for position, each in enumerate(self.outputs)],
            "sizes": [*ranges, *map(text_of, self.conditions)],
        }
        return "\n".join(f"{title}:" + "".join(f"\n  {x}" for x in lines) for title, lines in sections.items() if lines)
