"""Python versions of things that CPython does in C, for the tracer to interpret. They also run natively, unchanged.

The iterators keep their place in ordinary attributes. So a segment can hand a half-used one to the next, where its
index is a number like any other.
"""

from __future__ import annotations

import functools
from typing import Any

from jitnb.capture.bytecode.instructions import DONE, MISSING


def counter(number: Any) -> Any:
    """Marks a number that differs on each pass of a loop."""
    return number


class Iterator:
    def __iter__(self) -> Any:
        return self


class SequenceIterator(Iterator):
    def __init__(self, sequence: Any, index: int = 0, step: int = 1) -> None:
        self.sequence, self.index, self.step = sequence, index, step

    def __next__(self) -> Any:
        index = counter(self.index)
        if not 0 <= index < len(self.sequence):
            self.sequence = ()
            raise StopIteration
        self.index = index + self.step
        return self.sequence[index]


class DictIterator(Iterator):
    def __init__(self, mapping: Any, part: str, keys: SequenceIterator, size: int) -> None:
        self.mapping, self.part, self.keys, self.size = mapping, part, keys, size

    def __next__(self) -> Any:
        if dict.__len__(self.mapping) != self.size:
            raise RuntimeError("dictionary changed size during iteration")
        key = next(self.keys)
        if self.part == "keys":
            return key
        value = dict.__getitem__(self.mapping, key)
        return value if self.part == "values" else (key, value)


class Enumerate(Iterator):
    def __init__(self, iterable: Any, start: int = 0) -> None:
        self.inner, self.count = iter(iterable), start

    def __next__(self) -> tuple[int, Any]:
        item, count = next(self.inner), counter(self.count)
        self.count = count + 1
        return count, item


class Zip(Iterator):
    def __init__(self, *iterables: Any, strict: bool = False) -> None:
        self.inners, self.strict = tuple([iter(each) for each in iterables]), strict

    def __next__(self) -> tuple[Any, ...]:
        items: tuple[Any, ...] = ()
        for inner in self.inners:
            item = next(inner, DONE)
            if item is DONE:
                if self.strict:
                    self._check_lengths(len(items))
                raise StopIteration
            items += (item,)
        if not items:
            raise StopIteration
        return items

    def _check_lengths(self, ended: int) -> None:
        word, index = "shorter", ended
        if not ended:
            word = "longer"
            index = next((i for i, each in enumerate(self.inners) if i and next(each, DONE) is not DONE), 0)
        if index:
            others = "argument 1" if index == 1 else f"arguments 1-{index}"
            raise ValueError(f"zip() argument {index + 1} is {word} than {others}")


class Map(Iterator):
    def __init__(self, function: Any, *iterables: Any) -> None:
        self.function, self.inner = function, Zip(*iterables)

    def __next__(self) -> Any:
        return self.function(*next(self.inner))


class Filter(Iterator):
    def __init__(self, function: Any, iterable: Any) -> None:
        self.function, self.inner = bool if function is None else function, iter(iterable)

    def __next__(self) -> Any:
        while True:
            item = next(self.inner)
            if self.function(item):
                return item


class Count(Iterator):
    def __init__(self, start: Any = 0, step: Any = 1) -> None:
        self.count, self.step = start, step

    def __next__(self) -> Any:
        count = counter(self.count)
        self.count = count + self.step
        return count


class Repeat(Iterator):
    def __init__(self, object: Any, times: int | None = None) -> None:
        self.item, self.left = object, times

    def __next__(self) -> Any:
        if self.left is not None:
            if counter(self.left) <= 0:
                raise StopIteration
            self.left -= 1
        return self.item


# --- generators. One that is still alive when a trace stops is replaced by the real thing.


def chain(*iterables: Any) -> Any:
    return chain_from(None, iterables)


def chain_from(cls: Any, iterables: Any) -> Any:
    for iterable in iterables:
        yield from iterable


def islice(iterable: Any, *bounds: Any) -> Any:
    part, inner, index = slice(*bounds), iter(iterable), 0
    start, step = part.start or 0, part.step or 1
    while (part.stop is None or index < max(part.stop, start)) and (item := next(inner, DONE)) is not DONE:
        if index >= start and (index - start) % step == 0:
            yield item
        index += 1


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    total = MISSING if initial is None else initial
    if initial is not None:
        yield initial
    for item in iterable:
        total = item if total is MISSING else total + item if func is None else func(total, item)
        yield total


def starmap(function: Any, iterable: Any) -> Any:
    for args in iterable:
        yield function(*args)


def pairwise(iterable: Any) -> Any:
    inner = iter(iterable)
    previous = next(inner, DONE)
    for item in inner:
        yield previous, item
        previous = item


def zip_longest(*iterables: Any, fillvalue: Any = None) -> Any:
    inners = [iter(each) for each in iterables]
    while True:
        items = [next(each, DONE) for each in inners]
        if all(each is DONE for each in items):
            return
        yield tuple([fillvalue if each is DONE else each for each in items])


def walk_by_index(sequence: Any) -> Any:
    """How Python iterates over an object that has only `__getitem__`."""
    for index in Count():
        try:
            item = sequence[index]
        except IndexError:
            return
        yield item


# --- functions


def initialize(initializer: Any, made: Any, /, *args: Any, **kwargs: Any) -> Any:
    initializer(made, *args, **kwargs)
    return made


def make_partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def make_property(cls: Any, *parts: Any) -> Any:
    made = property.__new__(cls)
    property.__init__(made, *parts)
    return made


def fill_in(template: str, args: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]) -> str:
    return template.format(*args, **dict(keywords))


def is_same(first: Any, second: Any) -> bool:
    return first is second


def product(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def any_true(iterable: Any, /) -> bool:
    return next((True for item in iterable if item), False)


def all_true(iterable: Any, /) -> bool:
    return next((False for item in iterable if not item), True)


def extreme(beats: Any, items: Any, key: Any) -> Any:
    best, best_key = MISSING, None
    for item in items:
        item_key = item if key is None else key(item)
        if best is MISSING or beats(item_key, best_key):
            best, best_key = item, item_key
    return best


def reduce(function: Any, iterable: Any, initial: Any = MISSING, /) -> Any:
    for item in iterable:
        initial = item if initial is MISSING else function(initial, item)
    if initial is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return initial


def compare_sequences(compare: Any, first: tuple[Any, ...], second: tuple[Any, ...]) -> Any:
    for index in range(min(len(first), len(second))):
        if first[index] is not second[index] and not first[index] == second[index]:  # noqa: SIM201
            return compare(first[index], second[index])
    return compare(len(first), len(second))


def get_items(keys: tuple[Any, ...], owner: Any) -> Any:
    return owner[keys[0]] if len(keys) == 1 else tuple([owner[key] for key in keys])


def get_attributes(paths: tuple[str, ...], owner: Any) -> Any:
    found = tuple([reduce(getattr, path.split("."), owner) for path in paths])
    return found[0] if len(paths) == 1 else found


def get_cached(descriptor: Any, owner: Any, cls: Any = None) -> Any:
    if owner is None:
        return descriptor
    if descriptor.attrname not in owner.__dict__:
        owner.__dict__[descriptor.attrname] = descriptor.func(owner)
    return owner.__dict__[descriptor.attrname]


def count_elements(counts: Any, items: Any) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def step(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return optimizer.step(*args, **kwargs)


def zero_grad(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return owner.zero_grad(*args, **kwargs)
