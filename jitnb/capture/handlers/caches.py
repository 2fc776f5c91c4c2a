"""Functions under `functools.cache` or `lru_cache`.

A cache may be cleared, so compiled code calls the function again on every run, while it checks its guards. That is
earlier than eager code would, which is only safe if the function is pure. A library's function is assumed to be pure,
and the user's is traced to find out.
"""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture.breaks import Break, Hint, Restart, native
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.bytecode.machine import Raised
from jitnb.capture.handlers import folding
from jitnb.capture.handlers.table import DECLINE, Args, Callee, Keywords, handles
from jitnb.capture.handlers.world import attributes_of
from jitnb.capture.ownership import is_permanent
from jitnb.capture.tracing.lifetimes import is_held, objects_made_in
from jitnb.capture.tracing.sources import call_template
from jitnb.capture.tracing.storage import FUNCTION, Table
from jitnb.capture.tracing.values import SYMBOLS, Lazy, Object, Traced, is_constant, is_literal
from jitnb.journal.quoting import is_public

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_CACHED = type(functools.cache(len))


@handles(_CACHED.__call__)
def _call_cached(t: Tracer, cached: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    if not all(name.isidentifier() and is_public(name) for name in kwargs):  # they are spelt out in the segment
        raise native("passes a cached function a keyword that is not a plain name", Hint.REMOVE_CACHE)
    cached = t.resolve(cached)
    wrapped = t.resolve(attributes_of(t, cached).get("__wrapped__"))
    call = _call_librarys if type(wrapped) is types.FunctionType else _call_users
    return call(t, cached, wrapped, args, kwargs)


def _call_librarys(t: Tracer, cached: Object, wrapped: Callee, args: Args, kwargs: Keywords) -> Any:
    assert cached.source
    values = [t.resolve(each) for each in (*args, *kwargs.values())]
    if _varies(t, tuple(values)) and (sizes := _work_out_sizes(t, wrapped, args, kwargs)) is not DECLINE:
        return sizes
    held = [type(each) is Object and each.source is not None and each.source.is_routine for each in values]
    reals = [each.real if is_held else folding.to_real(t, each) for each, is_held in zip(values, held)]
    if any(each is DECLINE for each in reals):
        return t.call(wrapped, *args, **kwargs)
    result = folding.evaluate(t, cached.real, *reals[: len(args)], **dict(zip(kwargs, reals[len(args) :])))
    sources = [
        each.source if is_held else t.outside.checklist.literal(real)
        for each, real, is_held in zip(values, reals, held)
    ]
    found = t.outside.read(
        result, call_template(len(reals), list(kwargs)), cached.source, *sources, label=f"{wrapped.__name__}()"
    )
    found.source.is_routine = True
    return found


def _varies(t: Tracer, argument: Traced) -> bool:
    value = t.resolve(argument)
    if isinstance(value, tuple):
        return any(_varies(t, each) for each in value)
    return type(value) in SYMBOLS or t.outside.is_varying(value)


def _work_out_sizes(t: Tracer, function: Traced, args: Args, kwargs: Keywords) -> Any:
    """Trace past the cache if the function only does arithmetic, since a key would fix the sizes. Else DECLINE."""
    region, ops, earlier = t.recorder.region(), t.recorder.ops, t.outside.on_read
    variables: list[object] = []  # the globals that it reads and that may change, which a cached result outlasts

    def note(table: Table, key: object) -> None:
        entry = table.entries.get(key)
        if (
            type(entry) is Lazy
            and type(table.real) is dict
            and "__builtins__" in table.real
            and not _is_fixed(entry.real)
        ):
            variables.append(key)

    t.outside.on_read = note
    with t.watching_effects() as has_effects:
        try:
            result = t.resolve(t.invoke(function, *args, **kwargs))
        except (Break, Raised):
            result = DECLINE
        finally:
            t.outside.on_read = earlier
        if has_effects() or region.draws_random or region.writes_outside:
            raise native("is cached, has side effects, and is given a number that keeps changing", Hint.LIBRARY)
    if t.recorder.ops > ops or variables:
        region.cut([])  # the real function makes the tensors
        return DECLINE
    # A list or an object that is the whole result may be state that its callers share.
    if not (isinstance(result, tuple) or folding.is_numeric(result)):
        return DECLINE
    given = set(map(id, objects_made_in([*args, *kwargs.values()])))
    _require_only_read(t, [each for each in objects_made_in([result]) if id(each) not in given])
    return result


def _require_only_read(t: Tracer, copies: list[Object]) -> None:
    """These stand for objects that a cache shares out. If one is changed or kept, the call is a break after all."""
    step, start = t.step, len(t.outside.written)
    parts = {id(part) for each in copies for part in (each.content, each.attributes, each.fields)}

    def check(survivors: list[Traced]) -> None:
        kept = [*survivors, *(operand for effect in t.outside.effects for operand in effect.operands)]
        is_changed = not parts.isdisjoint(map(id, t.outside.written[start:]))
        if is_changed or any(is_held(each, t.frames, kept) for each in copies):
            raise Restart(step, native("is cached, and a part of its result is changed or kept", Hint.LIBRARY))

    if copies:
        t.before_stop.append(check)


def _call_users(t: Tracer, cached: Object, wrapped: Traced, args: Args, kwargs: Keywords) -> Any:
    assert cached.source
    keys = [_key(t, each) for each in (*args, *kwargs.values())]
    signature = tuple(kwargs), *((type(each), each) for each in keys)
    calls = cached.memo.setdefault("calls", set())
    if signature not in calls:  # which spares a recursive function an exponential trace
        _require_purity(t, wrapped, keys[: len(args)], dict(zip(kwargs, keys[len(args) :])))
        calls.add(signature)
    room = cached.real.cache_info().maxsize
    if room is not None and len(calls) > room:  # the segment makes equal calls once, so none may be evicted
        raise native("makes more calls than its cache has room for", Hint.REMOVE_CACHE)
    reals = [each.real if type(each) is Object else each for each in keys]
    sources: Any = [each.source if type(each) is Object else t.outside.checklist.literal(each) for each in keys]
    result = folding.evaluate(t, cached.real, *reals[: len(args)], **dict(zip(kwargs, reals[len(args) :])))
    return t.outside.read(result, call_template(len(keys), list(kwargs)), cached.source, *sources)


def _key(t: Tracer, argument: Traced) -> Any:
    """A constant, or an outside object. A number that keeps changing is cheaper as a break than as a guard."""
    value = t.resolve(argument)
    if _varies(t, value) and not t.options.fullgraph:
        raise native("is cached, and is given a number that keeps changing", Hint.REMOVE_CACHE)
    key = t.outside.key(value)
    if not (is_constant(key) or (type(key) is Object and key.source)):
        raise native("is cached, and is given a tensor or a new object", Hint.REMOVE_CACHE)
    return key


def _require_purity(t: Tracer, function: Traced, args: list[Traced], kwargs: Keywords) -> None:
    def check(table: Table, key: object) -> None:
        entry = table.entries.get(key, EMPTY)
        is_fixed = entry is EMPTY or table.access is FUNCTION or (type(entry) is Lazy and _is_fixed(entry.real))
        if any(key == written for written, _ in table.writes) or not (is_fixed or not t.frames[-1].is_users):
            raise native("is cached, and reads a variable that may change", Hint.REMOVE_CACHE)

    region, earlier, t.outside.on_read = t.recorder.region(), t.outside.on_read, check
    grad_mode_uses = t.recorder.grad_mode_uses
    try:
        with t.watching_effects() as has_effects:
            t.invoke(function, *args, **kwargs)
            is_pure = not (has_effects() or region.draws_random or region.writes_outside)
    except (Break, Raised):
        is_pure = False
    finally:
        t.outside.on_read = earlier
    if not is_pure or t.recorder.has_switched_autocast:
        raise native("is cached, and has side effects or reads a variable that may change", Hint.REMOVE_CACHE)
    # Among the guards it would see the mode that the segment starts in.
    if t.recorder.grad_mode_uses > grad_mode_uses and t.invoke(torch.is_grad_enabled) != torch.is_grad_enabled():
        raise native("is cached, and depends on the grad mode", Hint.REMOVE_CACHE)
    region.cut([])  # the real function makes the tensors


def _is_fixed(real: object) -> bool:
    return is_literal(real) or is_permanent(real) or issubclass(type(real), (types.FunctionType, type, _CACHED))
