"""The plain functions that `APPLY` instructions call where `operator` and the builtins have none.

Natively they are simply called. In a trace, each has a handler or is interpreted like the user's own code.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Generator, Iterable, Mapping, MutableMapping
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

from jitnb.capture.bytecode.instructions import EMPTY, MISSING

# --- variables


def load_global(function: FunctionType, name: str) -> Any:
    for namespace in (function.__globals__, function.__builtins__):  # type: ignore[attr-defined]
        if name in namespace:
            return namespace[name]
    raise NameError(f"name {name!r} is not defined", name=name)


def store_global(value: object, function: FunctionType, name: str) -> None:
    function.__globals__[name] = value


def delete_global(function: FunctionType, name: str) -> None:
    if name not in function.__globals__:
        raise NameError(f"name {name!r} is not defined", name=name)
    del function.__globals__[name]


def make_cell(value: object) -> CellType:
    return CellType() if value is EMPTY else CellType(value)


def load_cell(cell: CellType, name: str, is_free: bool) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        pass
    unbound(name, is_free)


def store_cell(value: object, cell: CellType) -> None:
    if value is EMPTY:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def unbound(name: str, is_free: bool = False) -> NoReturn:
    problem = f"variable {name!r} where it is not associated with a value"
    if is_free:
        raise NameError(f"cannot access free {problem} in enclosing scope", name=name)
    raise UnboundLocalError(f"cannot access local {problem}")


def import_name(level: int, names: tuple[str, ...], function: FunctionType, module: str) -> Any:
    return __import__(module, function.__globals__, None, names, level)


def import_from(module: ModuleType, name: str) -> Any:
    found = getattr(module, name, MISSING)
    if found is MISSING:
        found = sys.modules.get(f"{module.__name__}.{name}", MISSING)
    if found is MISSING:
        place = getattr(module, "__file__", "unknown location")
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r} ({place})", name=module.__name__)
    return found


# --- attributes and items, with operands in the order of CPython's stack


def store_attribute(value: object, owner: object, name: str) -> None:
    setattr(owner, name, value)


def store_item(value: object, container: MutableMapping[object, object], key: object) -> None:
    container[key] = value


def contains(item: object, container: Container[object]) -> bool:
    return item in container


def special_method(manager: object, name: str) -> Any:
    """`__enter__` or `__exit__`, looked up on the class and bound."""
    for cls in type(manager).__mro__:
        if name in vars(cls):
            method = vars(cls)[name]
            return method.__get__(manager, type(manager)) if hasattr(method, "__get__") else method
    raise TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol")


# --- displays


def build_tuple(*items: object) -> tuple[Any, ...]:
    return items


def build_list(*items: object) -> list[Any]:
    return list(items)


def build_set(*items: object) -> set[Any]:
    return set(items)


def build_dict(*keys_and_values: object) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2]))


def build_keyed_dict(*values_then_keys: Any) -> dict[Any, Any]:
    return dict(zip(values_then_keys[-1], values_then_keys))


def build_string(*parts: str) -> str:
    return "".join(parts)


def add_entry(key: object, value: object, target: dict[object, object]) -> None:
    target[key] = value


def add_entries(target: dict[object, object], mapping: Mapping[object, object]) -> None:
    target.update({**mapping})


def add_keywords(target: dict[str, object], mapping: Mapping[str, object]) -> None:
    for key, value in {**mapping}.items():
        if key in target:
            raise TypeError(f"got multiple values for keyword argument {key!r}")
        target[key] = value


def unpack(values: Iterable[object], before: int, after: int | None) -> tuple[Any, ...]:
    """The targets of an assignment. `after` counts those that follow a starred one, if there is one."""
    return _unpacker(before, after)(values)


@cache
def _unpacker(before: int, after: int | None) -> Callable[[Any], tuple[Any, ...]]:
    # A real assignment, so that a wrong length raises with this version's own words.
    names = [f"v{i}, " for i in range(before if after is None else before + 1 + after)]
    targets = ["*" * (i == before) + name for i, name in enumerate(names)]
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(f"def unpack(values):\n    ({''.join(targets)}) = values\n    return ({''.join(names)})", namespace)
    return namespace["unpack"]


# --- functions


def make_function(code: CodeType, parent: FunctionType) -> Any:
    return FunctionType(code, parent.__globals__, closure=tuple(CellType() for _ in code.co_freevars))


def with_attribute(value: Any, function: FunctionType, name: str) -> Any:
    """Finish a new function. Its closure, which cannot be assigned, always comes first."""
    if name == "__closure__":
        return FunctionType(function.__code__, function.__globals__, closure=value)
    setattr(function, name, dict(zip(value[::2], value[1::2])) if name == "__annotations__" else value)
    return function


def call_spread(
    first: Callable[..., object], second: Callable[..., object], args: Iterable[object], kwargs: Mapping[str, object]
) -> Any:
    """`f(*args, **kwargs)`. One of the first two operands is the callee and the other its NULL."""
    callee = second if first is EMPTY else first
    return callee(*args) if kwargs is EMPTY else callee(*args, **kwargs)


def send(receiver: Generator[object, object, object], value: object) -> tuple[bool, Any]:
    """One step of `yield from`: whether the receiver has finished, and what it gave."""
    try:
        return False, next(receiver) if value is None else receiver.send(value)
    except StopIteration as stop:
        return True, stop.value


# --- exceptions


def throw(error: BaseException, cause: Any = EMPTY) -> NoReturn:
    if cause is EMPTY:
        raise error
    raise error from cause


def throw_again(error: BaseException | None) -> NoReturn:
    if error is None:
        raise  # whatever a caller is handling
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context


def exception_matches(error: BaseException, classes: type | tuple[type, ...]) -> bool:
    for cls in classes if isinstance(classes, tuple) else (classes,):
        if not (isinstance(cls, type) and issubclass(cls, BaseException)):
            raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return isinstance(error, classes)


def exit_with(leave: Callable[..., object], error: BaseException) -> Any:
    return leave(type(error), error, error.__traceback__)


# --- `match`

SEQUENCE_FLAG, MAPPING_FLAG, MATCHES_SELF_FLAG = 1 << 5, 1 << 6, 1 << 22


def has_flag(subject: object, flag: int) -> bool:
    return bool(type(subject).__flags__ & flag)


def match_keys(subject: Mapping[object, object], keys: tuple[object, ...]) -> tuple[Any, ...] | None:
    values = []
    for key in keys:
        values.append(subject.get(key, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)


def match_class(subject: object, cls: type, keywords: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    if not isinstance(subject, cls):
        return None
    names = getattr(cls, "__match_args__", None) if positional else ()
    values = []
    if names is None:
        names = ()
        if cls.__flags__ & MATCHES_SELF_FLAG:
            values.append(subject)
    if positional > len(values) + len(names):
        raise TypeError(f"{cls.__name__}() accepts {len(values) + len(names)} positional sub-patterns")
    for name in names[:positional] + keywords:
        values.append(getattr(subject, name, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)
