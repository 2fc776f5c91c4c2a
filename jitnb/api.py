"""The public functions, and the pipeline that joins the stages."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jitnb.autograd import Compilers, compile_with_autograd
from jitnb.autograd.pipeline import Assembled
from jitnb.backends import registry
from jitnb.backends.cpu import runtime
from jitnb.backends.many import run_for_many
from jitnb.caching import compile_cached, is_cacheable
from jitnb.capture import Compiler
from jitnb.errors import Unsupported, as_users_code
from jitnb.graphs.contracts import CapturedGraph, RunForMany
from jitnb.journal.book import Journal
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.units import Unit
from jitnb.loops.target import devices_of
from jitnb.optimizers import FusedSteps
from jitnb.options import Options, is_strict
from jitnb.reporting import Report


def compile_graph(captured: CapturedGraph, options: Options, record: GraphRecord) -> Callable[..., Any]:
    """Capture calls this with each graph that it finds.

    Autograd makes the graph pure and splits it into forward and backward. It hands each of those to `compilers`,
    which lower them to fused loops and generate code.
    """
    if is_strict():
        captured.verify()
    graph, backend = captured.module, registry.resolve(options.backend)
    record.backend = backend if isinstance(backend, str) else getattr(backend, "__name__", "custom")
    if backend == registry.CAPTURE_ONLY:
        compiled = graph.forward
    elif reason := registry.why_no_kernels(options, devices_of(graph)):
        record.backend = registry.CAPTURE_ONLY
        raise Unsupported(reason)  # unfused, the pure graph would copy a whole tensor for each write to a part of it
    elif isinstance(backend, str | Compilers):
        compiled = _compile_fully(captured, options, record).run
    else:
        compiled = as_users_code(backend)(graph, list(captured.inputs))
    return options.observer(graph, compiled, record) if options.observer else compiled


def compile_for_many(
    captured: CapturedGraph, options: Options, record: GraphRecord
) -> tuple[Callable[..., Any], RunForMany | None]:
    """For the update of one parameter: the compiled graph, and if it can be had, one launch for many parameters."""
    if reason := registry.why_no_kernels(options, devices_of(captured.module)):
        raise Unsupported(reason)
    run, forward = _compile_fully(captured, options, record)
    return run, run_for_many(forward.run, list(captured.inputs))


def _compile_fully(captured: CapturedGraph, options: Options, record: GraphRecord) -> Assembled:
    compile_with = compile_cached if is_cacheable(registry.resolve(options.backend)) else compile_with_autograd
    return compile_with(captured, registry.compilers_for(options, record), options, record)


JOURNAL = Journal()
COMPILER = Compiler(
    compile_graph, JOURNAL, step_optimizer=FusedSteps(compile_for_many, registry.why_no_kernels), runtime=runtime
)


def compile(
    fn_or_module: Callable[..., object] | None = None,
    *,
    backend: str | Callable[..., object] = "auto",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    recompile_limit: int = 8,
    partitioner: str = "min_cut",
    memory_budget: float = 1.0,
    rng: str = "eager",
    autotune: bool = False,
    cuda_graphs: bool = False,
) -> Any:
    """Compile a function or an `nn.Module`, on its first call. Also a decorator, with or without arguments.

    The result does all that the original does. A compiled module shares the original's parameters and `state_dict`
    keys, and the original is left as it was.

    Args:
        backend: a back end's name, or a callable `(fx.GraphModule, example_inputs) -> callable`.
        fullgraph: raise `GraphBreakError` rather than break the graph.
        dynamic: make sizes and numbers symbolic from the start (True), never (False), or once they change (None).
        recompile_limit: how many variants to keep at one point of the code.
        partitioner: "min_cut" recomputes cheap values in the backward pass; "save_all" keeps them.
        memory_budget: from 0 to 1, the share of the min cut's saved bytes that may be kept.
        rng: "eager" draws eager's random numbers; "philox" draws other ones, inside the kernels.
        autotune: time several block sizes for each GPU kernel.
        cuda_graphs: replay GPU work as CUDA graphs.
    """
    registry.resolve(backend)
    options = Options(
        backend=backend,
        fullgraph=fullgraph,
        dynamic=dynamic,
        recompile_limit=recompile_limit,
        partitioner=partitioner,
        memory_budget=memory_budget,
        rng=rng,
        autotune=autotune,
        cuda_graphs=cuda_graphs,
    )
    decorate = partial(COMPILER.compile, options=options)
    return decorate if fn_or_module is None else decorate(fn_or_module)


def report(target: object = None) -> Report:
    """What the compiler did with one compiled function or module, or with all: text in print, HTML on display."""
    if target is None:
        return Report(JOURNAL.reported)
    unit = _unit_of(target)
    return Report(unit.with_reached, partial(COMPILER.would_recompile, target))


def reset() -> None:
    """Forget all compiled code and the journal. The disk cache stays."""
    COMPILER.reset()
    JOURNAL.clear()
    runtime.release_memory()


@contextmanager
def assert_no_recompiles() -> Iterator[None]:
    """Raise `AssertionError`, saying what changed, if anything inside the block is compiled a second time."""
    before = {recompile for unit in JOURNAL.units for recompile in unit.recompiles}
    yield
    findings = [
        f"{unit.name}: "
        + (", ".join(f"{c.name} changed {c.old} -> {c.new}" for c in recompile.changes) or recompile.cause)
        for unit in JOURNAL.units
        for recompile in unit.recompiles
        if recompile not in before
    ]
    if findings:
        raise AssertionError("\n".join(["jitnb recompiled:", *findings]))


def _unit_of(target: object) -> Unit:
    unit = COMPILER.unit_of(target)
    if unit is None:
        name = getattr(target, "__name__", type(target).__name__)
        raise ValueError(f"{name} is not compiled: pass what jitnb.compile returned, or what a %%compile cell defined")
    return unit
