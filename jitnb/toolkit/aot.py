"""Runs a function's pure forward and backward graphs through compilers that the user supplies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from jitnb import api
from jitnb.autograd import Compilers
from jitnb.autograd.plan import Decompositions
from jitnb.backends.debugging import GRAPH_COMPILERS
from jitnb.errors import as_users_code
from jitnb.graphs.contracts import AtenCompiler, GraphCompiler, without_contract
from jitnb.options import Options
from jitnb.torch_private import OpOverload, OpOverloadPacket, get_decompositions

Replacements = Mapping[object, Callable[..., object]] | Iterable[object]  # see `aot_function`'s decompositions
Partitioner = str | Callable[[torch.fx.GraphModule], Iterable[torch.fx.Node]]


def aot_function(
    fn: Callable[..., object],
    fw_compiler: str | GraphCompiler = "aot_eager",
    bw_compiler: str | GraphCompiler | None = None,
    *,
    inference_compiler: str | GraphCompiler | None = None,
    partitioner: Partitioner = "save_all",
    memory_budget: float = 1.0,
    decompositions: Replacements | None = None,
    keep_input_writes: bool = False,
    fullgraph: bool = False,
    dynamic: bool | None = None,
) -> Any:
    """A differentiable stand-in for `fn`, whose ATen graphs are compiled by the given compilers.

    Args:
        fw_compiler: `(fx.GraphModule, fake_inputs) -> callable(*inputs)`, or the name of a debugging back end.
        bw_compiler: for backward graphs, on the first backward pass. By default, `fw_compiler`.
        inference_compiler: for graphs that have no backward. By default, `fw_compiler`.
        partitioner: "save_all", "min_cut", or a function from the joint graph to the forward nodes to save.
        memory_budget: from 0 to 1, the share of the min cut's saved bytes that may be kept.
        decompositions: a mapping from ATen operators to functions that replace them, or a list of operators
            to replace by PyTorch's own decompositions.
        keep_input_writes: let a graph end in `copy_` to its inputs, where autograd need not see the write.
        fullgraph: raise `GraphBreakError` rather than break the graph.
        dynamic: as for `jitnb.compile`.

    An exception in one of the user's compilers, or in what it returns, is raised as it is.
    """
    forward, backward, inference = graph_compilers(fw_compiler, bw_compiler, inference_compiler)
    compilers = Compilers(forward, backward, inference, keep_input_writes, decomposition_table(decompositions))
    options = Options(
        backend=compilers, fullgraph=fullgraph, dynamic=dynamic, partitioner=partitioner, memory_budget=memory_budget
    )
    return api.COMPILER.compile(fn, options)


def aot_module(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`aot_function` for a module. The result shares the module's parameters and `state_dict` keys."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"aot_module takes an nn.Module, not {type(module).__name__}: use aot_function")
    return aot_function(module, *args, **kwargs)


def memory_efficient_fusion(fn_or_module: Callable[..., object], **overrides: Any) -> Any:
    """Save little for the backward pass, and recompute the rest inside fused kernels.

    Takes the keywords of `jitnb.compile`, such as `memory_budget`, or with `fw_compiler` those of `aot_function`.
    """
    entry = aot_function if "fw_compiler" in overrides else api.compile
    return entry(fn_or_module, **{"partitioner": "min_cut", **overrides})


def graph_compilers(first: str | GraphCompiler, *others: str | GraphCompiler | None) -> list[AtenCompiler]:
    """Each compiler as a callable. One that is None is the same as the first."""
    return [_graph_compiler(first if choice is None else choice) for choice in (first, *others)]


def _graph_compiler(choice: str | GraphCompiler) -> AtenCompiler:
    if isinstance(choice, str) and choice in GRAPH_COMPILERS:
        return GRAPH_COMPILERS[choice]
    if not callable(choice):
        raise ValueError(f"a graph compiler must be a callable or one of {', '.join(GRAPH_COMPILERS)}, not {choice!r}")

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[object]) -> Callable[..., Any]:
        compiled = choice(graph, inputs)
        if not callable(compiled):
            raise TypeError(f"a graph compiler must return a callable, such as the graph, not {compiled!r}")
        # Compilers written for PyTorch may take their inputs as one list.
        is_boxed = getattr(compiled, "_boxed_call", False)
        return as_users_code((lambda *args: compiled(list(args))) if is_boxed else compiled)

    return without_contract(as_users_code(compile_graph))


def decomposition_table(choice: Replacements | None) -> Decompositions:
    table = {}
    for op in choice or ():
        if not isinstance(op, (OpOverload, OpOverloadPacket)):
            raise TypeError(f"decompositions takes operators such as torch.ops.aten.gelu, not {op!r}")
        if isinstance(choice, Mapping):
            overloads = [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
            table.update(dict.fromkeys(overloads, as_users_code(choice[op])))
        elif known := get_decompositions([op]):
            table.update(known)
        else:
            raise ValueError(f"PyTorch has no decomposition of {op}: pass a mapping that gives one")
    return table
