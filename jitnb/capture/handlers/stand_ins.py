"""Python versions of things that CPython does in C, for the tracer to interpret. They also run natively, unchanged.

The iterators keep their place in ordinary attributes. So a segment can hand a half-used one to the next, where its
index is a number like any other.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from jitnb.capture.bytecode.instructions import DONE, MISSING
from jitnb.capture.handlers.table import stands_in

T = TypeVar("T")


def counter(number: T) -> T:
    """Marks a number that differs on each pass of a loop."""
    return number


class Iterator:
    def __iter__(self) -> Any:
        return self


class SequenceIterator(Iterator):
    def __init__(self, sequence: Sequence[object], index: int = 0, step: int = 1) -> None:
        self.sequence, self.index, self.step = sequence, index, step

    def __next__(self) -> Any:
        index = counter(self.index)
        if not 0 <= index < len(self.sequence):
            self.sequence = ()
            raise StopIteration
        self.index = index + self.step
        return self.sequence[index]


class DictIterator(Iterator):
    def __init__(self, mapping: dict[object, object], part: str, keys: SequenceIterator, size: int) -> None:
        self.mapping, self.part, self.keys, self.size = mapping, part, keys, size

    def __next__(self) -> Any:
        if dict.__len__(self.mapping) != self.size:
            raise RuntimeError("dictionary changed size during iteration")
        key = next(self.keys)
        if self.part == "keys":
            return key
        value = dict.__getitem__(self.mapping, key)
        return value if self.part == "values" else (key, value)


@stands_in(enumerate)
class Enumerate(Iterator):
    def __init__(self, iterable: Iterable[object], start: int = 0) -> None:
        self.inner, self.count = iter(iterable), start

    def __next__(self) -> tuple[int, Any]:
        item, count = next(self.inner), counter(self.count)
        self.count = count + 1
        return count, item


@stands_in(zip)
class Zip(Iterator):
    def __init__(self, *iterables: Iterable[object], strict: bool = False) -> None:
        self.inners, self.strict = tuple([iter(each) for each in iterables]), strict

    def __next__(self) -> tuple[Any, ...]:
        items: tuple[object, ...] = ()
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


@stands_in(map)
class Map(Iterator):
    def __init__(self, function: Callable[..., object], *iterables: Iterable[object]) -> None:
        self.function, self.inner = function, Zip(*iterables)

    def __next__(self) -> Any:
        return self.function(*next(self.inner))


@stands_in(filter)
class Filter(Iterator):
    def __init__(self, function: Callable[..., object] | None, iterable: Iterable[object]) -> None:
        self.function, self.inner = bool if function is None else function, iter(iterable)

    def __next__(self) -> Any:
        while True:
            item = next(self.inner)
            if self.function(item):
                return item


@stands_in(itertools.count)
class Count(Iterator):
    def __init__(self, start: float = 0, step: float = 1) -> None:
        self.count, self.step = start, step

    def __next__(self) -> Any:
        count = counter(self.count)
        self.count = count + self.step
        return count


@stands_in(itertools.repeat)
class Repeat(Iterator):
    def __init__(self, object: object, times: int | None = None) -> None:
        self.item, self.left = object, times

    def __next__(self) -> Any:
        if self.left is not None:
            if counter(self.left) <= 0:
                raise StopIteration
            self.left -= 1
        return self.item


# --- generators. One that is still alive when a trace stops is replaced by the real thing.


@stands_in(itertools.chain)
def chain(*iterables: Iterable[object]) -> Any:
    return chain_from(None, iterables)


@stands_in(vars(itertools.chain)["from_iterable"])
def chain_from(cls: object, iterables: Iterable[Iterable[object]]) -> Any:
    for iterable in iterables:
        yield from iterable


@stands_in(itertools.islice)
def islice(iterable: Iterable[object], *bounds: int | None) -> Any:
    part, inner, index = slice(*bounds), iter(iterable), 0
    start, step = part.start or 0, part.step or 1
    while (part.stop is None or index < max(part.stop, start)) and (item := next(inner, DONE)) is not DONE:
        if index >= start and (index - start) % step == 0:
            yield item
        index += 1


@stands_in(itertools.accumulate)
def accumulate(iterable: Iterable[Any], func: Callable[..., object] | None = None, *, initial: object = None) -> Any:
    total = MISSING if initial is None else initial
    if initial is not None:
        yield initial
    for item in iterable:
        total = item if total is MISSING else total + item if func is None else func(total, item)
        yield total


@stands_in(itertools.starmap)
def starmap(function: Callable[..., object], iterable: Iterable[Iterable[object]]) -> Any:
    for args in iterable:
        yield function(*args)


@stands_in(itertools.pairwise)
def pairwise(iterable: Iterable[object]) -> Any:
    inner = iter(iterable)
    previous = next(inner, DONE)
    for item in inner:
        yield previous, item
        previous = item


@stands_in(itertools.zip_longest)
def zip_longest(*iterables: Iterable[object], fillvalue: object = None) -> Any:
    inners = [iter(each) for each in iterables]
    while True:
        items = [next(each, DONE) for each in inners]
        if all(each is DONE for each in items):
            return
        yield tuple([fillvalue if each is DONE else each for each in items])


def walk_by_index(sequence: Sequence[object]) -> Any:
    """How Python iterates over an object that has only `__getitem__`."""
    for index in Count():
        try:
            item = sequence[index]
        except IndexError:
            return
        yield item


# --- functions


def initialize(initializer: Callable[..., object], made: object, /, *args: object, **kwargs: object) -> Any:
    initializer(made, *args, **kwargs)
    return made


def make_partial(function: Callable[..., object], args: tuple[object, ...], keywords: dict[str, object]) -> Any:
    return functools.partial(function, *args, **keywords)


def make_property(cls: type[property], *parts: Any) -> Any:
    made = property.__new__(cls)
    property.__init__(made, *parts)
    return made


def fill_in(template: str, args: tuple[object, ...], keywords: tuple[tuple[str, object], ...]) -> str:
    return template.format(*args, **dict(keywords))


def is_same(first: object, second: object) -> bool:
    return first is second


@stands_in(math.prod)
def product(iterable: Iterable[complex], /, *, start: complex = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


@stands_in(any)
def any_true(iterable: Iterable[object], /) -> bool:
    return next((True for item in iterable if item), False)


@stands_in(all)
def all_true(iterable: Iterable[object], /) -> bool:
    return next((False for item in iterable if not item), True)


def extreme(beats: Callable[..., object], items: Iterable[object], key: Callable[..., object] | None) -> Any:
    best: object = MISSING
    best_key = None
    for item in items:
        item_key = item if key is None else key(item)
        if best is MISSING or beats(item_key, best_key):
            best, best_key = item, item_key
    return best


@stands_in(functools.reduce)
def reduce(function: Callable[..., object], iterable: Iterable[object], initial: object = MISSING, /) -> Any:
    for item in iterable:
        initial = item if initial is MISSING else function(initial, item)
    if initial is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return initial


def compare_sequences(compare: Callable[..., object], first: tuple[object, ...], second: tuple[object, ...]) -> Any:
    for index in range(min(len(first), len(second))):
        if first[index] is not second[index] and not first[index] == second[index]:  # noqa: SIM201
            return compare(first[index], second[index])
    return compare(len(first), len(second))


def get_items(keys: tuple[object, ...], owner: Mapping[object, object]) -> Any:
    return owner[keys[0]] if len(keys) == 1 else tuple([owner[key] for key in keys])


def get_attributes(paths: tuple[str, ...], owner: object) -> Any:
    found = tuple([reduce(getattr, path.split("."), owner) for path in paths])
    return found[0] if len(paths) == 1 else found


@stands_in(functools.cached_property.__get__)
def get_cached(descriptor: Any, owner: object, cls: object = None) -> Any:
    if owner is None:
        return descriptor
    if descriptor.attrname not in owner.__dict__:
        owner.__dict__[descriptor.attrname] = descriptor.func(owner)
    return owner.__dict__[descriptor.attrname]


@stands_in(vars(collections)["_count_elements"])
def count_elements(counts: dict[object, int], items: Iterable[object]) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def step(optimizer: torch.optim.Optimizer, /, *args: object, **kwargs: object) -> Any:
    return optimizer.step(*args, **kwargs)


def zero_grad(owner: torch.optim.Optimizer | torch.nn.Module, /, *args: object, **kwargs: object) -> Any:
    return owner.zero_grad(*args, **kwargs)
