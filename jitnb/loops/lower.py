"""The passes that turn an ATen graph into a program of fused kernels, in order."""

from __future__ import annotations

import re

from jitnb.graphs.contracts import AtenGraph
from jitnb.loops.fusion import fuse
from jitnb.loops.ir import Kernel, Step
from jitnb.loops.printer import function_name
from jitnb.loops.program import LibraryCall, Program
from jitnb.loops.pruning import copy_in_place, drop_dead_steps, write_back_changes_only
from jitnb.loops.reuse import overwrite_dead_operands
from jitnb.loops.siblings import join_sibling_products
from jitnb.loops.target import Target
from jitnb.loops.translation import translate
from jitnb.loops.verifier import verify

_UNREMARKABLE = {"view", "unsafe_view", "t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "getitem"}
_UNREMARKABLE |= {"detach", "alias", "select", "slice", "split"}


def lower(graph: AtenGraph, target: Target) -> Program:
    program = translate(graph, target)
    drop_dead_steps(program)
    copy_in_place(program)
    write_back_changes_only(program)
    drop_dead_steps(program)
    join_sibling_products(program, target)
    fuse(program)
    overwrite_dead_operands(program)
    operators = {
        node.name: function_name(node.target) for node in graph.module.graph.nodes if node.op == "call_function"
    }
    for position, step in enumerate(program.steps):
        step.name = f"{_title(step, operators)}_{position}"
    verify(program)
    return program


def _title(step: Step, operators: dict[str, str]) -> str:
    """An identifier made of the operators that it computes, such as `add_mul_tanh`."""
    if isinstance(step, LibraryCall):
        names = [function_name(step.function)]
    else:
        names = [operators[node] for node in step.nodes if node in operators]
    words = [re.sub(r"\W", "_", name.rpartition(".")[2]).strip("_").removeprefix("native_") for name in names]
    telling = [word for word in dict.fromkeys(words) if word not in _UNREMARKABLE]
    if isinstance(step, Kernel) and not step.stores:
        return "_".join(["check", *telling[-1:]])
    return "_".join(telling if len(telling) <= 4 else [*telling[:2], *telling[-2:]]) or "_".join(words[-1:]) or "copy"
