"""Regions: a body that is compiled once, and called between its caller's segments with each layer's weights.

A region is a program of its own. Its ordinary guards decide at run time whether a layer can reuse what another
compiled, so constants, closures, flags and repeated arguments need no rules here.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from jitnb.capture import limits
from jitnb.capture.breaks import RegionBreak
from jitnb.capture.handlers.regions import parameters_of
from jitnb.capture.markers import RegionSettings
from jitnb.capture.running import postponing
from jitnb.capture.running.jumps import MISS, Jump, follow, interrupted
from jitnb.capture.running.misses import Miss, explain
from jitnb.capture.running.native import unspread
from jitnb.capture.running.points import NativeCall, Point
from jitnb.capture.running.program import CapturedProgram
from jitnb.capture.running.segments import Segment
from jitnb.capture.tracing.frames import entry_shape
from jitnb.journal.timesheet import Activity, Watcher, doing
from jitnb.journal.units import INLINED, RegionRecord

_HALF_TYPES = (torch.bfloat16, torch.float16)
_CALLS_WITH_NEW_VERSIONS = 4  # so many times `max_reuse_entries` are kept in all, for other shapes and modes


class Regions:
    """The regions that one program calls."""

    def __init__(self, caller: CapturedProgram) -> None:
        self.caller = caller
        self.bodies: dict[Any, Body] = {}
        self.slow_layers = SlowLayers(self)

    def call_site(self, cause: RegionBreak, call: NativeCall) -> _CallSite:
        return _CallSite(self, cause, call)

    def body(self, site: _CallSite, reuse_hash: int | None) -> Body:
        key = site.name, repr(site.settings.options), reuse_hash
        if key not in self.bodies:
            self.bodies[key] = Body(self.caller, site.name, site.settings, site.is_one_of_many, self.caller.watcher)
        return self.bodies[key]

    def has_room(self, name: str, limit: int) -> bool:
        """The limit is on how much the layers differ, so it holds for one call of the compiled function."""
        bodies = [body for body in self.bodies.values() if body.name == name]
        new = sum(body.versions_by_call[self.caller.unit.calls] for body in bodies)
        return new < limit and sum(body.entry.spent for body in bodies) < limit * _CALLS_WITH_NEW_VERSIONS

    def renew(self) -> None:
        for body in self.bodies.values():
            body.renew()

    def reset(self) -> None:
        self.bodies.clear()


class Body(CapturedProgram):
    """A region's compiled code. Its graphs and breaks are entered in its caller's unit."""

    def __init__(
        self,
        caller: CapturedProgram,
        name: str,
        settings: RegionSettings,
        is_one_of_many: bool,
        watcher: Watcher | None,
    ) -> None:
        options = dataclasses.replace(caller.options, **dict(settings.options))
        super().__init__(caller.unit, options, caller.journal, caller.compile_graph, caller.step_optimizer, watcher)
        self.name = self.subject = name
        self.is_repeated = is_one_of_many or caller.is_repeated
        self.regions, self.ledger, self.root = Regions(self), caller.ledger, caller.root
        self.natively = self.eagerly  # a call that finds no room is inlined next time, so its layers need no code
        self.site: _CallSite | None = None  # the one that is compiling
        self.versions_by_call: Counter[int] = Counter()  # how many each call of the compiled function has added
        self.last_call = 0  # of the compiled function, in which this ran
        self.latest: dict[_CallSite, Segment] = {}  # since layers of two kinds may take turns

    def renew(self) -> None:
        super().renew()
        self.latest.clear()

    def admits(self, point: Point, miss: Miss | None) -> bool:
        if point is not self.entry or self.site is None:
            return super().admits(point, miss)
        point.shape = entry_shape(self.site.module)
        return self.site.admits(self, miss)

    def report_recompile(self, miss: Miss, segment: Segment, seconds: float) -> None:
        if self.site is None or self.site.has_run:  # a layer that differs from the last is no recompile
            super().report_recompile(miss, segment, seconds)


class SlowLayers:
    """The watcher of a prompt, which runs in Python. It makes regions of layers with large half-precision matrices.

    ATen multiplies those slowly on most processors. Such a layer compiles in a moment, and for prompts of any length.
    """

    def __init__(self, regions: Regions) -> None:
        self._regions = regions

    def entry_of(self, module: nn.Module) -> Callable[..., object] | None:
        if isinstance(module, nn.Embedding) or list(nn.Module.children(module)):
            return None
        weights = [each for each in parameters_of(module) if each.is_cpu and each.dtype in _HALF_TYPES]
        if sum(each.numel() for each in weights if each.dim() == 2) < limits.WEIGHTS_OF_A_SLOW_LAYER:
            return None
        if type(module).__call__ is not nn.Module.__call__:  # it has run by now, and must not run again
            return None
        caller, bodies, name = self._regions.caller, self._regions.bodies, type(module).__name__
        if (key := (name, *(each.shape for each in weights))) not in bodies:
            settings = RegionSettings(options=(("dynamic", caller.options.dynamic is not False),))
            bodies[key] = Body(caller, name, settings, is_one_of_many=True, watcher=None)
            bodies[key].subject = "self"

        def run(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            with doing(Activity(caller.unit)):
                result = follow(Jump(bodies[key].entry, (module, args, kwargs)))
            if type(result) is Jump:
                raise result.state[0]
            return result

        return run

    def resting_unit(self, module: nn.Module) -> None:
        return None

    def gains(self) -> bool:
        return False

    def compiled(self, value: object) -> object:
        return value

    def step(self, optimizer: object, closure: object) -> None:
        return None


class _CallSite:
    """The target of a segment's jump, in place of the native call that leads to a region."""

    def __init__(self, regions: Regions, cause: RegionBreak, call: NativeCall) -> None:
        self.regions = regions
        self.name, self.settings, self.place = cause.subject, cause.settings, cause.site
        self.is_one_of_many = cause.is_one_of_many
        self.module = cause.module
        self.call, call.through = call, self._run_slowly
        self.interrupt = call.interrupt
        self.has_run = False
        self.why_not_reused = ""
        self.body = None if self.settings.reuse_hash_fn else regions.body(self, None)

    def run(self, *call: Any) -> Any:
        """Go on from region to region for as long as their kernels can be postponed."""
        jump: Any = Jump(self, call)
        try:
            while type(jump) is Jump and type(jump.target) is _CallSite:
                jump = jump.target.enter(*jump.state)
                between = jump.target.segments if type(jump.target) is Point and postponing.may_go_on() else ()
                if not between or between[0].postponing is None:
                    break
                if (result := between[0].run(*jump.state, *between[0].postponing)) is MISS:
                    break
                jump = result
            late = postponing.catch_up() if postponing.is_behind() else None
        except BaseException as error:
            postponing.catch_up()
            if isinstance(error, Exception):
                raise
            return interrupted(jump, error)
        return interrupted(jump, late) if late else jump

    def enter(self, callee: object, args: Sequence[object], kwargs: dict[str, object], state: tuple[Any, ...]) -> Jump:
        """Try the segment that served here last. It runs none of the user's code, and needs no frame for its caller."""
        call, body = self.call, self.body
        if body and (segment := body.latest.get(self)) and segment in body.entry.segments:
            if segment.postponing is None and postponing.is_behind():
                return Jump(self, (callee, args, kwargs, state))
            function, positional, keywords = unspread(callee, args, kwargs)
            result = segment.run(function, tuple(positional), dict(keywords), *segment.postponing or ())
            if type(result) is not Jump:
                call.after.reached_by, call.variant.last_call = call.record, body.unit.calls
                return Jump(call.after, (*state, result))
            if result is not MISS:
                callee, args, kwargs = result, (), {}
        return Jump(call, (callee, args, kwargs, state))

    def _run_slowly(self, callee: object, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        """`callee` is a jump if the region has begun already."""
        state = callee, tuple(args), dict(kwargs)
        body = self.body or self.regions.body(self, self._hash(*state))
        if self.settings.verify_reuse_hash:
            self._verify_hash(body, state)
        body.site = self
        if isinstance(callee, nn.Module):
            body.subject = "self"
        result = follow(callee if type(callee) is Jump else Jump(body.entry, state))
        if body.entry.segments and type(callee) is not Jump and not self.settings.verify_reuse_hash:
            body.latest[self] = body.entry.segments[0]
        if not self.has_run or self.why_not_reused:
            reason = self.why_not_reused or "its guards hold for this call"
            place = self.call.record.origin, self.call.variant, self.module
            body.unit.add_region(RegionRecord(self.name, not self.why_not_reused, reason, *place))
            self.has_run, self.why_not_reused = True, ""
        if type(result) is Jump:
            try:
                raise result.state[0]
            finally:
                del result, state, callee, args, kwargs  # the traceback keeps this frame
        return result

    def _hash(self, callee: object, args: tuple[object, ...], kwargs: dict[str, object]) -> int | None:
        assert self.settings.reuse_hash_fn
        if not isinstance(callee, nn.Module) and not hasattr(callee, "__jitnb_region__"):
            return None  # a call that only leads to the region, such as a checkpoint, has other arguments
        owner = callee if isinstance(callee, nn.Module) else getattr(callee, "__self__", None)
        key = self.settings.reuse_hash_fn(*(args if owner is None else (owner, *args)), **kwargs)
        if type(key) not in (int, bool):
            raise TypeError(f"the reuse_hash_fn of {self.name} must return an int, not {type(key).__name__}")
        return key

    def _verify_hash(self, body: Body, state: tuple[object, ...]) -> None:
        """A key holds for one call of the compiled function, and need say nothing of the tensors' shapes or flags."""
        is_repeated, body.last_call = body.last_call == body.unit.calls, body.unit.calls
        if is_repeated and body.entry.segments and (miss := explain(body.entry.segments[0], state)).python_guards:
            raise ValueError(f"{self.name}: {_collision(miss)}")

    def admits(self, body: Body, miss: Miss | None) -> bool:
        """Whether to compile another version for this call. If not, the caller inlines it from the next call on."""
        is_collision = self.settings.reuse_hash_fn and body.versions_by_call[body.unit.calls]
        changes = "" if miss is None else _collision(miss) if is_collision else _differences(miss)
        self.why_not_reused = changes or "compiled for its first call"
        limit = self.settings.max_reuse_entries
        if self.regions.has_room(self.name, limit):
            body.versions_by_call[body.unit.calls] += 1
            return True
        cause = f"max_reuse_entries={limit} is reached{changes and ' and ' + changes}"
        self.why_not_reused = f"{INLINED} {cause}. This one call ran eagerly"
        caller = self.regions.caller
        caller.lessons = dataclasses.replace(
            caller.lessons, inlined_regions=caller.lessons.inlined_regions | {self.place}
        )
        self.call.before.drop(self.call.variant)
        return False


def _differences(miss: Miss) -> str:
    return "; ".join(f"{each.name} is {each.new}, not {each.old}" for each in miss.changes[:3])


def _collision(miss: Miss) -> str:
    return f"reuse_hash_fn gave the key of an earlier call, but {_differences(miss)}"
