"""Decides which of a program's varying sizes may be 1.

Tracing takes every varying size to be at least 2, and code may do something else at 1. So 1 is allowed only if the
graph gives the same results there as a graph that is traced at size 1.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from jitnb.exporting.arguments import ExampleCall
from jitnb.exporting.program import ExportedProgram
from jitnb.exporting.signature import Interface
from jitnb.torch_private import Keywords


@dataclasses.dataclass
class Built:
    graph: fx.Graph
    interface: Interface
    state: dict[str, torch.Tensor]  # the model's own tensors
    arguments: ExampleCall
    call: dict[str, Any]  # the arguments that it was traced with, by name


Build = Callable[[Mapping[str, int]], Built]


def allowing_size_one(general: Built, build: Build) -> Interface:
    arguments, allowed = general.arguments, dict[str, int]()
    program = _with_any_size(general)
    for name, (low, _) in arguments.ranges.items():
        if not (traced := arguments.least(name, 2)) or (low or 1) >= traced:
            continue
        value = traced - 1  # `n - 1` is 1 where n is 2
        counts = sorted({0, 1, 2, len(allowed)})  # of the other sizes to shrink with it; each trial costs a trace
        trials = [
            dict([*others, (name, value)]) for n in counts for others in itertools.combinations(allowed.items(), n)
        ]
        if value >= (arguments.least(name, 1) or 1) and all(_agrees(program, build, shrunk) for shrunk in trials):
            allowed[name] = value
        if low and allowed.get(name) != low:
            least = allowed.get(name, traced)
            raise ValueError(f"the code does something else where {name} is {least - 1}. Give that Dim min={least}")
    ranges = {name: (allowed.get(name, low), high) for name, (low, high) in general.interface.ranges.items()}
    return dataclasses.replace(general.interface, ranges=ranges)


def _with_any_size(built: Built) -> ExportedProgram:
    interface = dataclasses.replace(built.interface, ranges=dict.fromkeys(built.interface.ranges, (None, None)))
    return ExportedProgram(built.graph, interface, built.state)


def _agrees(general: ExportedProgram, build: Build, shrunk: dict[str, int]) -> bool:
    def compare(wanted: list[object]) -> None:
        torch.testing.assert_close(_outputs(general, built.call), wanted, equal_nan=True, rtol=1e-3, atol=1e-4)

    try:
        built = build(shrunk)
        exact = _with_any_size(built)
        compare(_outputs(exact, built.call))
        # An example of zeros or ones would hide most differences. These tensors are our own copies.
        generator = torch.Generator().manual_seed(0)
        for tensor in built.arguments.copies:
            if tensor.is_floating_point():
                tensor.detach().copy_(torch.rand(tensor.shape, generator=generator, device="cpu"))
        try:
            wanted = _outputs(exact, built.call)
        except RuntimeError:  # the values break something that it assumes of them
            return True
        compare(wanted)
    except Exception:
        return False
    return True


def _outputs(program: ExportedProgram, call: Keywords) -> list[Any]:
    """With nothing written. A number that one graph computes may be a constant in the other's result."""
    with torch.random.fork_rng():
        _, outputs = program._run((), call)
    leaves = [tree for tree in program._interface.result.walk() if tree.kind in ("number", "constant")]
    numbers = [outputs[tree.value] if tree.kind == "number" else tree.value for tree in leaves]
    tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
    return [*tensors, *(float(number) for number in numbers if isinstance(number, int | float))]
