"""Numbers from Python's `random`, as inputs of the graph.

Compiled code may have no side effect until all its guards hold. So while it checks them it draws from a copy of the
generator, and after the graph it makes the same draws from the real one.
"""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING, Any

from jitnb.capture import limits
from jitnb.capture.breaks import Break, native
from jitnb.capture.handlers.table import Callee, handles_each
from jitnb.capture.handlers.world import attributes_of, kind_of
from jitnb.capture.tracing.sources import call_template
from jitnb.capture.tracing.values import Lazy, Number, Traced
from jitnb.recording.sources import Source

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_METHODS = ("random", "uniform", "gauss", "normalvariate", "expovariate", "betavariate", "randint", "randrange")


def copy_generator(generator: Random) -> Random:
    copy = Random.__new__(Random)  # which, unlike the constructor, spends no time on a seed
    copy.setstate(generator.getstate())
    return copy


def _gauss_with_spare(generator: Random, spare: float | None, *parameters: float) -> tuple[float, float | None]:
    """`gauss` makes two numbers at a time. It keeps the spare one in an attribute, which other code can use too."""
    generator.gauss_next = spare  # type: ignore[attr-defined]
    return generator.gauss(*parameters), generator.gauss_next  # type: ignore[attr-defined]


@handles_each(*(getattr(Random, name) for name in _METHODS))
def _draw(t: Tracer, method: Callee, generator: Traced, /, *args: Traced, **kwargs: Traced) -> Number:
    outside, generator = t.outside, t.resolve(generator)
    operands = [each if type(each) is Number else t.concrete(each) for each in map(t.resolve, args)]
    is_plain = kind_of(t, generator) is Random and generator.source and not kwargs
    if not is_plain or outside.draws == limits.DRAWS or any(kind_of(t, each) not in (int, float) for each in operands):
        raise native(f"is not one of the first {limits.DRAWS} draws with plain numbers from an existing random.Random")
    if "copy" not in generator.memo:
        outside.note_compared(generator)
        sources = generator.source, outside.checklist.constant(copy_generator)
        generator.memo["copy"] = outside.read(copy_generator(generator.real), "{1}({0})", *sources)
    copy = generator.memo["copy"]
    if method is Random.gauss:
        attributes = attributes_of(t, generator)
        spare = attributes.get("gauss_next")
        if type(spare) not in (Lazy, Number, float, type(None)):
            raise native("uses a generator whose state has been replaced")
        pair, source = _foresee(t, _gauss_with_spare, [copy, spare, *operands])
        drawn, spare = (outside.read(each, f"{{0}}[{index}]", source) for index, each in enumerate(pair))
        real, source = drawn.real, drawn.source
    else:
        real, source = _foresee(t, method, [copy, *operands])
    outside.add_effect(call_template(1 + len(operands)), method, generator, *operands)
    if method is Random.gauss:
        attributes.set("gauss_next", spare)
    source.name, source.is_routine = f"random.{method.__name__}()", False
    outside.checklist.guard_builtin_type(source, real)
    return Number(real, source, varies=True)


def _foresee(t: Tracer, function: Callee, operands: list[Traced]) -> tuple[Any, Source]:
    """Draw from the copy, now and among the segment's guards."""
    reals = [getattr(each, "real", each) for each in operands]
    try:
        real = function(*reals)
    except (ArithmeticError, TypeError, ValueError):
        raise Break("raises") from None
    t.outside.draws += 1
    # The count keeps two equal calls from being taken for one.
    template = f"({call_template(len(operands))}, {t.outside.draws})[0]"
    source = t.outside.compute(real, template, [function, *operands]).source
    source.draw = t.step
    return real, source
