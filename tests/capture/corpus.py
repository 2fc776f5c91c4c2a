"""Functions that between them use nearly all of Python. Each takes a number or a tensor, and a log to write to.

This file imports no torch, so the decoder can be checked against it on any Python.
"""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import logging
import math
import operator
import sys
import types
import typing

CORPUS = {}
SCALE = 3
LOGGER = logging.Logger("corpus", logging.ERROR)


def case(function):
    CORPUS[function.__name__] = function
    return function


@case
def arithmetic(x, log):
    a, b = 7, len(log) + 2
    a += b
    a **= 2
    log.append((a // b, a % b, -a, ~b, a << 1, a & b, a | b, a ^ b, a / b, divmod(a, b), 1 < b <= 3, not a, abs(-b)))
    log.append((round(a / 7, 2), int(a / 7), float(b), max(a, b), min([a, 4]), math.sqrt(b), pow(b, 2), sum([0.1] * 9)))
    return +x * SCALE - a


@case
def branches(x, log):
    first = log and log[0] or None
    if first is not None:
        x = x + 1
    elif len(log) in (0, 5):
        x = x * 2
    log.append("a" if first is None else "b")
    return x


@case
def loops(x, log):
    for i in range(4):
        if i == 1:
            continue
        if i == 3:
            break
        x = x + i
    else:
        log.append("never")
    n = 2
    while n:
        n -= 1
        for _ in "ab":
            x = x * 2
    else:
        log.append(n)
    return x


@case
def comprehensions(x, log):
    i = "kept"
    rows = [[x * i + j for j in range(2)] for i in (1, 2, 3) if i != 2]
    log.append(({k: v for k, v in zip("ab", (1, 2))}, {n % 2 for n in range(4)}, i, (last := len(rows)), last))
    return sum(each for row in rows for each in row)


@case
def unpacking(x, log):
    a, (b, c), *rest, z = x, [1, 2], 3, 4, 5
    a, b = b, a
    log.append([*rest, *(a, c), {**{"k": z}, "j": 0}, {*rest}])
    try:
        _, _ = rest + [0]
    except ValueError:
        log.append("too many")
    return b + 1


def _signature(a, b=2, /, c=3, *rest, d, e=5, **others):
    return a * b + c + sum(rest) + d + e + sum(others.values())


@case
def calls(x, log):
    log.append((_signature(1, d=0), _signature(1, 2, 3, 4, 5, d=1, z=9), _signature(*[1, 2], **{"d": 1}, c=0)))
    log.append(list(inspect.signature(_signature).parameters))
    try:
        _signature(1)
    except TypeError as error:
        log.append(str(error))
    return functools.partial(_signature, x, d=1)(4, e=0)


@case
def closures(x, log):
    count = 0

    def bump(by: int = 1, *, twice=False) -> int:
        nonlocal count
        count += by * (1 + twice)
        return count

    late = [lambda: i for i in range(2)]  # noqa: B023
    log.append((bump(), bump(2, twice=True), [each() for each in late], bump.__name__))
    del late
    return (lambda y: y * count)(x)


def _doubling(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@case
def decorators(x, log):
    @_doubling
    def inner(y):
        return y + 1

    log.append(inner.__name__)
    return inner(x)


def _factorial(n):
    return 1 if n < 2 else n * _factorial(n - 1)


@case
def recursion(x, log):
    return x * _factorial(4)


@case
def global_writes(x, log):
    global _SCRATCH
    _SCRATCH = x + 1
    y = _SCRATCH
    del _SCRATCH
    try:
        return _SCRATCH
    except NameError:
        log.append("gone")
    return y


@case
def unbound_variables(x, log):
    if len(log) > 99:
        y = 0
    try:
        return y
    except UnboundLocalError as error:
        log.append(str(error))
    return x + 1


class Problem(ValueError):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


def _fail(code, log):
    try:
        raise Problem(code)
    finally:
        log.append("leaving")


@case
def exceptions(x, log):
    try:
        try:
            _fail(4, log)
        except (KeyError, Problem) as error:
            log.append((error.code, error.args, str(error)))
            x = x + 1
            raise RuntimeError("outer") from error
    except RuntimeError as error:
        log.append((type(error.__cause__).__name__, type(error.__context__).__name__))
    else:
        log.append("never")
    finally:
        x = x * 2
    for key in (0, 1):
        try:
            log.append({0: "zero"}[key] * (1 // (1 - key)))
        except LookupError:
            continue
    return x


@case
def current_exception(x, log):
    try:
        [][0]
    except IndexError:
        log.append(sys.exc_info()[0])
    log.append(sys.exc_info()[0])
    return x + 1


@case
def escaping_exception(x, log):
    try:
        log.append(x + 1)
        _fail(5, log)
    except Problem:
        log.append("seen")
        raise


@case
def failed_assertion(x, log):
    assert len(log) >= 0
    log.append(x * 2)
    assert not log, f"the log holds {len(log)}"


class Manager:
    def __init__(self, log, swallows):
        self.log, self.swallows = log, swallows

    def __enter__(self):
        self.log.append("in")
        return 5

    def __exit__(self, kind, error, traceback):
        self.log.append(kind)
        return self.swallows


@contextlib.contextmanager
def _managed(log):
    log.append("open")
    try:
        yield 2
    except KeyError:
        log.append("caught")
    finally:
        log.append("close")


@case
def context_managers(x, log):
    with Manager(log, False) as a, _managed(log) as b, contextlib.nullcontext():
        x = x * a + b
    with Manager(log, True):
        raise OverflowError
    with _managed(log):
        raise KeyError(1)
    with Manager(log, False):
        return x + 1


def _counting(n, log):
    for i in range(n):
        log.append((yield i))
    return "done"


def _delegating(log):
    log.append((yield from _counting(2, log)))
    yield from [7, 8]


@case
def generators(x, log):
    for each in _delegating(log):
        x = x + each
    generator = _counting(3, log)
    log.append((next(generator), generator.send("sent"), any(i > 1 for i in range(9)), all(()), next(iter(()), None)))
    return x


@case
def iterators(x, log):
    for index, (a, b) in enumerate(zip(reversed([1, 2, 3]), map(abs, (-4, -5))), 1):
        x = x + index * a * b
    log.append(list(filter(None, (0, 1))) + list(itertools.chain("a", itertools.islice(itertools.count(3), 1, 3))))
    log.append((list(itertools.product((0, 1), "a")), list(itertools.accumulate([1, 2])), [*itertools.repeat(0, 2)]))
    log.append((sorted("bca", reverse=True), sorted([(2, 0), (1, 1)], key=operator.itemgetter(0)), max("ab", key=ord)))
    return functools.reduce(operator.mul, (2, 3), x)


@case
def lists(x, log):
    items = [3, 1, x]
    items[1:2] = [5, 6]
    items.insert(0, items.pop())
    items += (9,)
    del items[1]
    items.remove(9) if items[1:].count(9) == 2 else items.reverse()
    queue = collections.deque([1, 2], maxlen=2)
    queue.append(3)
    log.extend([items[:2] * 2, items[:3].index(6), [1, 2] < [1, 3], (1, 2) + (3,), queue, items[:1] == [9]])
    log[0], log[-1] = log[-1], log[0]
    return items[-1] + 1


@case
def dictionaries(x, log):
    table = dict(a=1, b=x) | {"c": 3}
    table.setdefault("d", []).append(table.pop("a"))
    table.update([("e", 5)], f=6)
    groups = collections.defaultdict(list)
    for key in table:
        groups[key > "c"].append(key)
    ordered = collections.OrderedDict.fromkeys("xyz", 0)
    ordered.move_to_end("x")
    log.append((groups, ordered, "b" in table, table.get("q"), list(table.keys() & {"c"}), table.popitem(), len(table)))
    return table["b"] * 2


@case
def sets(x, log):
    seen = {19, 4, 33}
    seen.add(2)
    seen -= {4}
    log.append((sorted(seen | {1}), 2 in seen, seen <= {2, 19, 33}, frozenset(seen) == seen, len(seen)))
    return x + 1


@case
def text(x, log):
    n, name = len(log) + 0.5, "a b"
    log.append(f"{n:.2f} {name!r:>8} {n=} {[1, 'a']}" + "%d-%s" % (3, name) + "{}{k}".format(n, k=1))  # noqa: UP031, UP032
    log.append(("-".join(part.upper() for part in name.split()), name[::-1], str(n), name.startswith(("a", "z"))))
    return x + 1


class Base:
    kind = "base"

    def __init__(self, value):
        self._value = value

    @property
    def value(self):
        return self._value

    @value.setter
    def value(self, new):
        self._value = new * 2

    def scaled(self, by):
        return self.value * by

    @functools.cached_property
    def once(self):
        return []

    @classmethod
    def make(cls, value):
        return cls(value)

    @staticmethod
    def one():
        return 1


class Child(Base):
    def scaled(self, by):
        return super().scaled(by) + super(Child, self).one()  # noqa: UP008

    def __getattr__(self, name):
        if name == "magic":
            return 42
        raise AttributeError(name)

    def __call__(self):
        return self.kind

    def __radd__(self, other):
        return other + 100

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (10, 20)[index]


class Slotted:
    __slots__ = ("a", "b")


@case
def classes(x, log):
    child = Child.make(x)
    child.value = child.value + 1
    slotted = Slotted()
    slotted.a = types.SimpleNamespace(n=1)
    log.append((child.magic, hasattr(child, "no"), getattr(slotted, "b", 0), child(), 1 + child, [*child], slotted.a))
    log.append((isinstance(child, Base | int), issubclass(Child, Slotted), type(child).__name__, list(vars(child))))
    log.append((bool(child), 20 in child, callable(slotted), child == slotted, child is not slotted))
    log.append((child.once is child.once, collections.Counter("aba")["a"], LOGGER.debug("unseen")))
    return child.scaled(3)


@case
def class_made_inside(x, log):
    class Local(Base):
        kind = "local"

    log.append(Local.kind)
    return Local(x).scaled(2)


class Colour(enum.Enum):
    RED = 1
    BLUE = 2

    def doubled(self):
        return self.value * 2


class Pair(typing.NamedTuple):
    left: typing.Any
    right: int = 1


@dataclasses.dataclass(frozen=True)
class Config:
    size: int
    tags: list = dataclasses.field(default_factory=list)


@case
def records(x, log):
    pair, config = Pair(x)._replace(right=3), dataclasses.replace(Config(1), size=2)
    twin = copy.deepcopy(config)
    twin.tags.append(Colour(2).name)
    log.append((config, twin, config == Config(2), pair._fields, {Colour.RED: 0}[Colour["RED"]], Colour.BLUE.doubled()))
    left, right = pair
    return pair._replace(left=left * right)


@case
def matching(x, log):
    for subject in (0, [1, 2, 3], {"k": 4, "j": 5}, Pair(6), Config(7), "s", 2.5, Colour.RED, None):
        match subject:
            case 0 | None:
                log.append("nothing")
            case Pair(left, right=right):
                x = x + left + right
            case [first, *rest]:
                log.append((first, rest))
            case {"k": value, **rest}:
                log.append((value, rest))
            case Config(size) if size > 1:
                x = x * size
            case str(word):
                log.append(word)
            case _:
                log.append("other")
    return x


@case
def imports(x, log):
    import os.path
    from math import pi as half_turn

    log.append(os.path.sep)
    return x * half_turn


@case
def cycles(x, log):
    node = types.SimpleNamespace(value=x + 1)
    node.peers = [node, (node,)]
    log.append(len(node.peers))
    return node.peers[1][0].value, node.peers[0] is node


@case
def iterables_that_read_what_they_fill(x, log):
    powers, table = [x], {0: x}
    powers.extend(powers[-1] * 2 for _ in range(3))
    table.update((i + 1, table[i] + 1) for i in range(2))
    best = max((log.append(k) or k for k in (1, 3, 2)), key=lambda k: log.append(-k) or k)
    return powers, table, best, min((), default=x)


@case
def messages_of_caught_errors(x, log):
    def split(values):
        _, _ = values

    attempts = [
        lambda: [1].index(3),
        lambda: (1,).index(3),
        lambda: [1].remove(3),
        lambda: split([1, 2, 3]),
        lambda: split(iter([1, 2, 3])),
    ]
    for attempt in attempts:
        try:
            attempt()
        except ValueError as error:
            log.append(str(error))
    return x + 1


@functools.singledispatch
def weight_of(value):
    return 1


weight_of.register(str, len)


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@case
def functools_wrappers(x, log):
    return x * fibonacci(12) + weight_of("abc") + weight_of(None)


@case
def property_made_inside(x, log):
    made = property(abs)
    return x + made.fget(-2)


def outcome(function, x):
    """All that a call can be seen to do."""
    log = []
    try:
        return function(x, log), log
    except Exception as error:
        return (type(error), str(error)), log
