"""Numbers from Python's `random`, as inputs of the graph.

A segment may do nothing until all its guards hold. So it draws from a copy of the generator among its guards, and
makes the same draws from the real one with its other effects.
"""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING, Any

from jitnb.capture import limits
from jitnb.capture.breaks import Break
from jitnb.capture.handlers.table import handles_each
from jitnb.capture.handlers.world import kind_of
from jitnb.capture.tracing.sources import call_template
from jitnb.capture.tracing.values import Number

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_METHODS = ("random", "uniform", "gauss", "normalvariate", "expovariate", "betavariate", "randint", "randrange")


def copy_generator(generator: Random) -> Random:
    copy = Random.__new__(Random)  # which, unlike the constructor, spends no time on a seed
    copy.setstate(generator.getstate())
    return copy


@handles_each(*(getattr(Random, name) for name in _METHODS))
def _draw(t: Tracer, method: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Number:
    outside, generator = t.outside, t.resolve(generator)
    operands = [each if type(each) is Number else t.concrete(each) for each in map(t.resolve, args)]
    is_plain = kind_of(t, generator) is Random and generator.source and not kwargs
    if not is_plain or outside.draws == limits.DRAWS or any(kind_of(t, each) not in (int, float) for each in operands):
        raise Break("native_call")
    if "copy" not in generator.memo:
        outside.note_compared(generator)
        sources = generator.source, outside.checklist.constant(copy_generator)
        generator.memo["copy"] = outside.read(copy_generator(generator.real), "{1}({0})", *sources)
    copy = generator.memo["copy"]
    try:
        real = method(copy.real, *(getattr(each, "real", each) for each in operands))
    except Exception:
        raise Break("raises") from None
    outside.draws += 1
    call = call_template(1 + len(operands))
    outside.add_effect(call, method, generator, *operands)
    # The count keeps two equal calls from being taken for one.
    source = outside.compute(real, f"({call}, {outside.draws})[0]", [method, copy, *operands]).source
    source.name, source.draw, source.is_routine = f"random.{method.__name__}()", t.step, False
    outside.checklist.guard_builtin_type(source, real)
    return Number(real, source, varies=True)
