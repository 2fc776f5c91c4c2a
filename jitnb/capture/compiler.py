"""Gives a function or module its compiled twin. One that is defined again reuses the code compiled for it before."""

from __future__ import annotations

import functools
import inspect
import platform
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from jitnb.capture.bytecode import decoder
from jitnb.capture.bytecode.instructions import content_key
from jitnb.capture.handlers.table import handles
from jitnb.capture.handlers.world import kind_of
from jitnb.capture.running.checkpointed import run_under_hooks
from jitnb.capture.running.jumps import MISS, Jump, follow
from jitnb.capture.running.misses import nearest_miss
from jitnb.capture.running.points import OptimizerSteps
from jitnb.capture.running.postponing import Runtime
from jitnb.capture.running.program import CapturedProgram
from jitnb.capture.running.regions import Regions
from jitnb.capture.tracing.tools import Tool
from jitnb.capture.tracing.tracer import Tracer
from jitnb.capture.twins import is_twin, original_of, twin_of
from jitnb.capture.watching import Programs, Watch
from jitnb.journal.book import UNITS_KEPT, Journal
from jitnb.journal.clock import running_time
from jitnb.journal.origin import Origin
from jitnb.journal.timesheet import FOLLOWED, Activity, switch
from jitnb.journal.units import Change, Unit
from jitnb.journal.versions import restart
from jitnb.options import Options
from jitnb.torch_private import peer_frame_callback, top_saved_tensor_hooks


class Compiler:
    """`compile_graph(captured_graph, options, record)` makes a callable of each graph that is found.

    `step_optimizer(options, unit, boundary, optimizer)` is offered each `optimizer.step()`, and says if it did it.
    """

    def __init__(
        self,
        compile_graph: Callable[..., Callable[..., object]],
        journal: Journal,
        step_optimizer: OptimizerSteps | None = None,
        tool: Tool | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        self._compile_graph = compile_graph
        self._journal = journal
        self._tool = tool
        self._runtime = runtime
        self._step_optimizer = step_optimizer
        self._by_identity: dict[Any, CapturedProgram] = {}  # the most recently used comes last
        self._programs: weakref.WeakSet[CapturedProgram] = weakref.WeakSet()

    def compile(self, target: Any, options: Options) -> Any:
        if type(target) is types.MethodType:
            return types.MethodType(self.compile(target.__func__, options), target.__self__)
        if type(target) in (staticmethod, classmethod):
            return type(target)(self.compile(target.__func__, options))
        if isinstance(target, type) or not callable(target):
            advice = "an instance, or its `forward`" if isinstance(target, type) else "a function or an nn.Module"
            raise TypeError(f"jitnb.compile takes {advice}, not {target!r}")
        if is_twin(target) and _call_of(target):
            target = original_of(target)
        program = self._program_for(target, options)
        program.renew()
        if not decoder.IS_SUPPORTED:
            program.give_up(f"jitnb does not know the bytecode of Python {platform.python_version()}")
        return twin_of(target, functools.partial(_entry, program))

    def watch(self, options: Options, owner: Unit | None = None) -> Watch | None:
        """What compiles the modules that uncompiled code calls. A tool that only wants a graph has none."""
        if self._tool or not decoder.IS_SUPPORTED:
            return None
        return Watch(Programs(self._program_for, _entry, self.unit_of, self._step_optimizer), options, owner)

    def unit_of(self, compiled: object) -> Unit | None:
        found = _call_of(compiled)
        return found.program.unit if found else None

    def would_recompile(self, compiled: object, /, *args: object, **kwargs: object) -> list[Change]:
        """What would keep this call from reusing code, up to its first graph break. Nothing is run."""
        found = _call_of(compiled)
        if not found:
            raise ValueError(f"{compiled!r} is not compiled")
        program = found.program
        if not program.entry.segments:
            return [Change(program.unit.name, "not compiled", "first call")]
        state = found.target, (*found.bound, *args), kwargs
        return min((nearest_miss([each], state).changes for each in program.entry.segments), key=len)

    def reset(self) -> None:
        self._by_identity.clear()
        for program in list(self._programs):
            program.reset()

    def _program_for(self, target: object, options: Options) -> CapturedProgram:
        name, origin, identity = _identify(target)
        key = (
            identity,
            tuple(value if isinstance(value, (str, int, float)) else _token(value) for value in vars(options).values()),
        )
        program = self._by_identity.pop(key, None)
        if program is None:
            unit = Unit(name, origin)
            watch = self.watch(options, unit)
            program = CapturedProgram(unit, options, self._journal, self._compile_graph, self._step_optimizer, watch)
            if isinstance(target, nn.Module):
                program.subject = "self"
            program.regions, program.tool, program.runtime = Regions(program), self._tool, self._runtime
            self._programs.add(program)
        if origin.file != program.unit.origin.file:  # its cell has been edited
            restart(program.unit)
        program.unit.origin = origin
        self._by_identity[key] = program
        if len(self._by_identity) > UNITS_KEPT:
            del self._by_identity[next(iter(self._by_identity))]
        self._journal.add(program.unit)
        return program


def _token(option: object) -> Any:
    try:
        hash(option)
    except TypeError:
        return id(option)
    return option


def _entry(program: CapturedProgram, target: Callable[..., object]) -> Any:
    def compiled(*args: object, **kwargs: object) -> Any:
        if is_dynamo_compiling() or peer_frame_callback():  # torch.compile must see the user's code, and none of ours
            return target(*args, **kwargs)
        unit = program.unit
        if unit.detour:
            __tracebackhide__ = True
            return unit.detour(_entry(program, target), target, args, kwargs)
        unit.calls += 1
        if resting := program.resting:
            resting.calls += 1
            if resting.calls >= resting.next_look:
                program.look_for_changes(target, args, kwargs)
        else:
            program.calls_to_review -= 1
            if program.calls_to_review < 0:
                program.review(target)
        outer = switch(Activity(unit)) if FOLLOWED and not program.resting else None
        start = running_time()
        try:
            if top_saved_tensor_hooks(False):
                result = run_under_hooks(program, target, args, kwargs)
            elif program.resting:  # `follow` keeps our frames from counting against the recursion limit
                result = Jump(program.eagerly, (target, args, kwargs))
            else:
                result = program.entry.run(target, args, kwargs)
            if type(result) is Jump:
                result = follow(program.entry.search(target, args, kwargs) if result is MISS else result)
                if type(result) is Jump:  # raised here, so that the traceback has no more of our frames than this one
                    __tracebackhide__ = True  # IPython and pytest then leave this one out too
                    context = result.state[0].__context__
                    try:
                        raise result.state[0]
                    finally:
                        result.state[0].__context__, result = context, None
            return result
        finally:
            seconds = running_time() - start
            unit.seconds += seconds
            if seconds > unit.slowest:
                unit.slowest = seconds
            if outer:
                switch(outer)

    return compiled


_ENTRY_CODE = _entry(None, None).__code__  # type: ignore[arg-type]


@handles(twin_of)
def _skip_twin(t: Tracer, original: object, wrap: object) -> Any:
    """Traced code has reached a twin's `forward`. A compiled one would be inlined, so the original will do."""
    return original if kind_of(t, wrap) is functools.partial else t.call(wrap, original)


class _Call(NamedTuple):
    program: CapturedProgram
    target: Any
    bound: tuple[Any, ...]  # the arguments that come before the caller's


def _call_of(value: Any, bound: tuple[object, ...] = ()) -> _Call | None:
    """What calling a twin, its method, or a module with a compiled `forward` runs. None of the user's code is run."""
    kind = type(value)
    if kind is types.MethodType:
        return _call_of(value.__func__, (value.__self__, *bound))
    if is_twin(value):
        return _call_of(value.__call__, bound)
    if kind is types.FunctionType and value.__code__ is _ENTRY_CODE:
        cells = dict(zip(_ENTRY_CODE.co_freevars, value.__closure__))
        return _Call(cells["program"].cell_contents, cells["target"].cell_contents, bound)
    if issubclass(value if issubclass(kind, type) else kind, nn.Module):
        forward = inspect.getattr_static(value, "forward", None)
        return _call_of(forward, () if type(forward) is types.MethodType else (value,))
    return None


def _identify(target: object) -> tuple[str, Origin, Any]:
    """A name, a place, and what stays the same when the target is defined again or edited."""
    function: Any = target
    structure: Any = None
    if isinstance(target, nn.Module):
        function = inspect.getattr_static(target.__class__, "forward")
        structure = tuple((name, type(each).__qualname__) for name, each in target.named_modules())
        parameters = nn.Module.named_parameters(target)  # the user's class may give that name another meaning
        structure += tuple((name, getattr(each.data, "shape", None)) for name, each in parameters)
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(getattr(function, "__func__", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    name = type(target).__qualname__ if structure else getattr(function, "__qualname__", type(function).__qualname__)
    origin = Origin(code.co_filename, code.co_firstlineno, code.co_qualname) if code else Origin("<built in>", 0, name)
    content = content_key(code) if code and code.co_name == "<lambda>" else None
    identity = name, id(getattr(function, "__globals__", None)), content, structure
    return name.rpartition("<locals>.")[2], origin, identity
