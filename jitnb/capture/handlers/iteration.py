"""`iter`, `next` and generators, and the builtins that make iterators."""

from __future__ import annotations

import itertools
import operator
import types
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from jitnb.capture import limits
from jitnb.capture.breaks import Break, Hint, Restart, native
from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY, Op
from jitnb.capture.bytecode.machine import Raised
from jitnb.capture.handlers import dictionaries, folding, sequences, stand_ins, tensors
from jitnb.capture.handlers.attributes import special
from jitnb.capture.handlers.table import DECLINE, Callee, handles, handles_each
from jitnb.capture.handlers.world import attributes_of, error, is_error, iterate, kind_of, new_object
from jitnb.capture.tracing.lifetimes import is_held
from jitnb.capture.tracing.storage import Items, Table
from jitnb.capture.tracing.values import Generator, Lazy, Number, Object, Traced, View, is_tensor

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


def _iterator(t: Tracer, cls: type, **state: Traced) -> Object:
    made = new_object(t, cls)
    attributes_of(t, made).entries.update(state)
    return made


def _walk(t: Tracer, sequence: Traced, start: Traced = 0, step: int = 1) -> Object:
    return _iterator(t, stand_ins.SequenceIterator, sequence=sequence, index=start, step=step)


def _walk_dictionary(t: Tracer, mapping: Object, part: str, step: int = 1) -> Object:
    entries = mapping.table.all()
    if not issubclass(mapping.kind, dict):
        return _walk(t, tuple(getattr(entries, part)())[::step])
    keys = _walk(t, tuple(entries)[::step])
    return _iterator(t, stand_ins.DictIterator, mapping=mapping, part=part, keys=keys, size=len(entries))


@handles(iter)
def _iter(t: Tracer, iterable: Traced) -> Any:
    if sequences.is_unopened(iterable, t):
        return _walk(t, iterable)
    value = t.resolve(iterable)
    kind = type(value)
    if is_tensor(value):
        return _iter_tensor(t, value)
    if kind is Number and value.source.is_unnamed and not value.source.parents and not t.options.fullgraph:
        raise Break("varying", "the length of the loop")  # the range has just been left to Python for that reason
    if isinstance(value, (tuple, str, bytes)) or kind_of(t, value) is range:
        return _walk(t, value)
    if kind is frozenset:
        return _walk(t, tuple(value))
    if kind is View:
        return _walk_dictionary(t, value.owner, value.part)
    if kind is Generator:
        return value
    if (method := special(t, value, "__iter__")) is not EMPTY:
        if type(t.resolve(method.function)) is types.WrapperDescriptorType and hasattr(kind_of(t, value), "__next__"):
            return value
        return t.call(method)
    if special(t, value, "__getitem__") is EMPTY:
        raise Break("raises")
    return t.call(stand_ins.walk_by_index, value)


@handles(torch.Tensor.__iter__)
def _iter_tensor(t: Tracer, tensor: Traced) -> Object:
    length = tensors.record(t, len, (tensor,), {})
    if t.concrete(length) > limits.UNROLLED_PASSES:
        raise Break("limit", "the tensor has too many rows to unroll")
    return _walk(t, tuple(tensors.record(t, torch.Tensor.unbind, (tensor,), {})))


@handles(tuple.__iter__, list.__iter__)
def _iter_sequence(t: Tracer, container: Traced) -> Object:
    value = t.resolve(container)
    if kind_of(t, value) is list:
        return _walk(t, value)  # the list itself, so that the loop sees what is added to it
    return _walk(t, tuple(sequences.values_of(t, value)))


@handles(deque.__iter__, set.__iter__)
def _iter_snapshot(t: Tracer, container: Traced) -> Object:
    """Walk a copy. Only the real iterator can tell what a change does to the walk, so if one may come, that is used."""
    items, step = sequences.items_of(t, container), t.step
    made = _walk(t, items.in_order())

    def check(survivors: Sequence[object] = ()) -> None:
        is_finished = attributes_of(t, made).entries["sequence"] == ()
        if not is_finished and is_held(made, t.frames, survivors):
            raise Restart(step, Break("outside_iterator"))

    items.before_change.append(check)
    t.before_stop.append(check)
    return made


@handles_each(*dictionaries.methods("__iter__", "__reversed__"))
def _iter_dictionary(t: Tracer, method: Callee, mapping: Traced) -> Object:
    return _walk_dictionary(t, t.resolve(mapping), "keys", 1 if method.__name__ == "__iter__" else -1)


@handles(reversed)
def _reversed(t: Tracer, sequence: Traced) -> Any:
    value = t.resolve(sequence)
    if type(value) is View:
        return _walk_dictionary(t, value.owner, value.part, -1)
    method: Any = special(t, value, "__reversed__") if type(value) is Object else EMPTY
    if method is not EMPTY and method.function not in (list.__reversed__, deque.__reversed__):
        return t.call(method)
    if is_tensor(value):
        return t.call(torch.Tensor.flip, value, 0)
    if not hasattr(kind_of(t, value), "__getitem__"):
        raise Break("raises")
    return _walk(t, value, t.invoke(operator.sub, t.invoke(len, value), 1), -1)


@handles(range)
def _range(t: Tracer, *bounds: Traced) -> Any:
    values = [t.resolve(each) for each in bounds]
    if any(type(each) is Number and each.varies for each in values) and all(type(e) in (int, Number) for e in values):
        return folding.compute(t, range, values)
    return folding.evaluate(t, range, *[sequences.index(t, each) for each in values])


@handles_each(itertools.product, itertools.permutations, itertools.combinations)
def _arrange(t: Tracer, function: Callee, *args: Traced, **options: Traced) -> Object:
    pools = len(args) if function is itertools.product else 1
    operands = [tuple(iterate(t, each)) for each in args[:pools]] + [t.concrete(each) for each in args[pools:]]
    made = folding.evaluate(t, function, *operands, **{name: t.concrete(each) for name, each in options.items()})
    values = tuple(itertools.islice(made, limits.UNROLLED_PASSES + 1))
    if len(values) > limits.UNROLLED_PASSES:
        raise native(f"makes more than {limits.UNROLLED_PASSES:,} items", Hint.USE_A_TENSOR)
    return _walk(t, values)


@handles(stand_ins.counter)
def _counter(t: Tracer, number: Traced) -> Any:
    if type(number) is int:
        t.unrolled.add(t.place)
    elif type(number) is Lazy and not any(loop.is_over_layers for frame in t.frames for _, loop in frame.open_loops()):
        t.outside.expect_change(number.source)
    return number


@handles(next)
def _next(t: Tracer, iterator: Traced, *default: Traced) -> Any:
    iterator = t.resolve(iterator)
    if (item := _advance_plainly(t, iterator)) is not DECLINE:
        if item is EMPTY and not default:
            raise error(t, StopIteration)
        return default[0] if item is EMPTY else item
    try:
        if type(iterator) is Generator:
            return _resume(t, iterator, None)
        if (method := special(t, iterator, "__next__")) is EMPTY:
            raise Break("raises")
        if type(t.resolve(method.function)) is types.WrapperDescriptorType:
            raise Break("outside_iterator")
        return t.invoke(method)
    except Raised as raised:
        if default and is_error(t, raised, StopIteration):
            return default[0]
        raise


def _advance_plainly(t: Tracer, iterator: Traced) -> Any:
    """The next item, or EMPTY, of an iterator that the trace has made over a container whose items it knows.

    This does what the stand-ins' `__next__` do. Interpreting those would be half of all the steps of many a trace.
    """
    if type(iterator) is not Object or iterator.source:
        return DECLINE
    if iterator.kind is stand_ins.DictIterator:
        state = attributes_of(t, iterator).entries
        entries, part = state["mapping"].table.all(), state["part"]
        if len(entries) != state["size"] or (key := _advance_plainly(t, state["keys"])) is DECLINE:
            return DECLINE
        if key is EMPTY or part == "keys":
            return key
        value = entries[key] if key in entries else t.invoke(dict.__getitem__, state["mapping"], key)
        return value if part == "values" else (key, value)
    if iterator.kind is not stand_ins.SequenceIterator:
        return DECLINE
    table = attributes_of(t, iterator)
    sequence, index, step = table.entries["sequence"], table.entries["index"], table.entries["step"]
    is_own_list = type(sequence) is Object and sequence.kind is list and not sequence.source
    if type(index) is not int or not (is_own_list or type(sequence) in (tuple, range)):
        return DECLINE
    items = sequence.items.all() if is_own_list else sequence
    t.unrolled.add(t.place)
    if index < 0 or not items[index : index + 1]:  # a range may be too long for `len`
        table.set("sequence", ())
        return EMPTY
    table.set("index", index + step)
    return items[index]


# --- generators

_SHUFFLES = (Op.PEEK, Op.STORE, Op.COPY, Op.SWAP)


def _generator(t: Tracer, value: Traced) -> Generator:
    if type(value := t.resolve(value)) is not Generator:
        raise Break("outside_iterator")
    return value


@handles(types.GeneratorType.send, types.GeneratorType.__next__)
def _resume(t: Tracer, generator: Traced, sent: Traced = None) -> Any:
    generator = _generator(t, generator)
    frame = generator.frame
    if generator.is_finished:
        raise error(t, StopIteration)
    if frame in t.frames or (not generator.is_started and t.resolve(sent) is not None):
        raise Break("raises")
    frame.stack.append(sent)
    frame.position += generator.is_started
    return _run(t, generator)


def _run(t: Tracer, generator: Generator) -> Any:
    t.outside.oldest_write = min(t.outside.oldest_write, generator.born)
    generator.is_started = generator.is_finished = True
    try:
        value = t.finish(generator.frame)
    except Raised as raised:
        if is_error(t, raised, StopIteration):
            raise t.restart_for(generator) from None  # Python turns it into a RuntimeError
        raise
    if generator.frame.instruction.op is Op.RETURN:
        raise error(t, StopIteration, *([] if value is None else [value]))
    generator.is_finished = False
    return value


@handles(types.GeneratorType.throw)
def _throw(t: Tracer, generator: Traced, exception: Traced, *legacy: Traced) -> Any:
    generator = _generator(t, generator)
    exception = t.resolve(legacy[0] if legacy else exception)
    if generator.is_finished or not generator.is_started or not issubclass(kind_of(t, exception), BaseException):
        raise t.restart_for(generator)
    frame = generator.frame
    if frame.decoded.instructions[frame.position - 1].op is Op.JUMP:  # it waits in a `yield from`
        raise t.restart_for(generator)
    if not (handler := frame.instruction.handler):
        generator.is_finished = True
        raise Raised(exception)
    frame.enter_handler(handler, exception)
    return _run(t, generator)


@handles(types.GeneratorType.close)
def _close(t: Tracer, generator: Traced) -> None:
    generator = _generator(t, generator)
    if runs_code_when_closed(generator):
        raise t.restart_for(generator)
    generator.is_finished = True


def runs_code_when_closed(generator: Generator) -> bool:
    """Whether it waits inside a `with`, a `finally` or an `except` that could catch `GeneratorExit`."""
    if not generator.is_started or generator.is_finished:
        return False
    instructions, handler = generator.frame.decoded.instructions, generator.frame.instruction.handler
    position = handler and handler.target
    while position is not None:
        op, arg, _, handler = instructions[position]
        function = arg[0] if op is Op.APPLY else None
        position += 1
        if function is primitives.throw_again:
            position = handler and handler.target
        elif op is Op.JUMP_IF_FALSE:  # the clause is for another exception
            position = arg
        elif function is primitives.load_global and arg[2][0] not in ("GeneratorExit", "BaseException"):
            continue
        elif op not in _SHUFFLES and function not in (primitives.exception_matches, primitives.build_tuple, bool):
            return True
    return False


def survey(iterator: Traced) -> tuple[int | None, tuple[str, ...]]:
    """How many passes a new loop will make, if that is plain, and the classes of any modules it walks. No guards."""
    if type(iterator) is not Object or not issubclass(iterator.kind, stand_ins.Iterator) or iterator.source:
        return None, ()
    state = iterator.attributes.entries if iterator.attributes else {}
    if "sequence" not in state and "mapping" not in state:
        inner = [survey(each) for each in state.get("inners", (state.get("inner"),))]
        return min((length for length, _ in inner if length), default=None), max(
            (each for _, each in inner), default=()
        )
    values = _glimpse(state["sequence"] if "sequence" in state else state["mapping"])
    if not isinstance(values, (tuple, list, range, dict)):
        return None, ()
    if len(values) > limits.UNROLLED_LAYERS:
        return len(values), ()
    items = values.values() if isinstance(values, dict) else values
    kinds = [each.kind if type(each) is Object else type(_glimpse(each)) for each in items]
    return len(values), tuple(each.__name__ for each in kinds if issubclass(each, torch.nn.Module))


def _glimpse(value: Traced) -> Any:
    if type(value) is Object and isinstance(value.content, (Items, Table)) and not value.source:
        return value.content.all()
    return value.real if isinstance(value, (Lazy, Number, Object)) else value
