"""The `__torch_function__` protocol: tensor subclasses, and other classes that override torch's functions.

An instance of a subclass is an ordinary `Object` that also has a plain fake tensor, an alias of its data. Operators
on it are sent to its class's `__torch_function__`, which is interpreted, and the graph sees only plain tensors.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from jitnb.capture.breaks import Break
from jitnb.capture.bytecode import primitives
from jitnb.capture.handlers import operands
from jitnb.capture.handlers.table import DECLINE, Args, Callee, Keywords, handles
from jitnb.capture.handlers.world import ancestors, iterate, new_dict, new_list, new_object, real_class
from jitnb.capture.tracing.values import Object, Traced, is_tensor
from jitnb.recording import is_traceable
from jitnb.torch_private import (
    DisableTorchFunctionSubclass,
    disabled_torch_dispatch,
    disabled_torch_function,
    is_torch_function_enabled,
)

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_DISABLED = "subclasses are disabled"  # in the tracer's memo: how many blocks that disable them are open


def is_instance(value: Traced) -> TypeGuard[Object]:
    """Whether a resolved value is an instance of a tensor subclass that has a `__torch_function__`."""
    return overrides(value) and issubclass(value.kind, torch.Tensor)


def overrides(value: Traced) -> TypeGuard[Object]:
    if type(value) is not Object or value.kind is torch.Tensor:
        return False
    return getattr(value.kind, "__torch_function__", disabled_torch_function) is not disabled_torch_function


def _is_enabled(t: Tracer) -> bool:
    return not t.memo.get(_DISABLED) and operands.record(t, is_torch_function_enabled, (), {})


def _overriders(t: Tracer, values: Iterable[Traced]) -> list[Object]:
    """The first instance of each overriding class, subclasses ahead of their bases."""
    found: list[Object] = []
    for value in map(t.resolve, values):
        if overrides(value) and all(value.cls is not each.cls for each in found):
            bases = (index for index, each in enumerate(found) if each.cls in ancestors(t, value.cls))
            found.insert(next(bases, len(found)), value)
    return found if not found or _is_enabled(t) else []


def _flattened(t: Tracer, values: Iterable[Traced]) -> Iterator[Any]:
    for value in map(t.resolve, values):
        if type(value) is tuple or (type(value) is Object and value.kind is list):
            yield from _flattened(t, iterate(t, value))
        else:
            yield value


def call(t: Tracer, function: Callee, args: Args, kwargs: Keywords) -> Any:
    """Apply an operator written in C to arguments of which some may override it; DECLINE if none does."""
    leaves = list(_flattened(t, (*args, *kwargs.values())))
    if overriders := _overriders(t, leaves):
        if getattr(function, "__module__", "") == "_operator":  # indexing a plain tensor by an overrider
            function = getattr(torch.Tensor, f"__{function.__name__}__")
        return _ask(t, _as_overriders_see_it(function), overriders, args, kwargs)
    instances = list(filter(is_instance, leaves))
    if not instances:
        return DECLINE
    plain_kwargs = {name: _unwrapped(t, each) for name, each in kwargs.items()}
    result = operands.record(t, function, _unwrapped(t, args), plain_kwargs)
    return next((each for each in instances if _plain(t, each) is result), result)  # in place, it returns its argument


def _ask(t: Tracer, function: Traced, overriders: list[Object], args: Args, kwargs: Keywords) -> Any:
    classes = tuple(each.cls for each in overriders)
    keywords = (new_dict(t, dict(kwargs)),) if kwargs or type(function) is types.FunctionType else ()
    for each in overriders:
        override = t.invoke(primitives.special_method, each, "__torch_function__")
        result = t.resolve(t.invoke(override, function, classes, args, *keywords))
        if result is not NotImplemented:
            return result
    raise Break("raises")


class _Spy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: object, types: object, args: object = (), kwargs: object = None) -> Any:
        raise LookupError(func)


@functools.cache
def _as_overriders_see_it(function: Callee) -> Any:
    """`x + y` reaches `__torch_function__` as `Tensor.add`. Which special method goes by which name, torch is asked."""
    if not getattr(function, "__name__", "").startswith("__") or type(function) is types.FunctionType:
        return function
    for count in range(3):
        try:
            function(torch.empty(1).as_subclass(_Spy), *[0] * count)
        except LookupError as caught:
            return caught.args[0]
        except TypeError:
            continue
    return function


def _unwrapped(t: Tracer, value: Traced) -> Any:
    value = t.resolve(value)
    if type(value) is tuple:
        return tuple(_unwrapped(t, each) for each in value)
    if type(value) is Object and value.kind is list:
        return new_list(t, [_unwrapped(t, each) for each in iterate(t, value)])
    return _plain(t, value) if is_instance(value) else value


def _plain(t: Tracer, instance: Object) -> Any:
    if "plain" not in instance.memo:
        assert instance.source
        with DisableTorchFunctionSubclass():
            is_dense = instance.real.layout is torch.strided and not instance.real.is_nested
        if not is_dense or instance.real.__torch_dispatch__ is not disabled_torch_dispatch:
            raise Break("unsupported_tensor")
        if not is_traceable(alias := plain_alias(instance.real)):
            raise Break("unsupported_tensor")
        sources = instance.source, t.outside.checklist.constant(plain_alias)
        instance.memo["plain"] = t.resolve(t.outside.read(alias, "{1}({0})", *sources, label="{0}"))
    return instance.memo["plain"]


def plain_alias(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():  # the segment may turn grad mode on later
        return torch.Tensor.as_subclass(tensor, torch.Tensor)


def read_attribute(t: Tracer, instance: Object, descriptor: types.GetSetDescriptorType) -> Any:
    """`shape`, `T` and the like go through the protocol too, as `descriptor.__get__`."""
    if overriders := _overriders(t, [instance]):
        return _ask(t, descriptor.__get__, overriders, (instance,), {})
    if descriptor.__name__ in ("grad", "grad_fn", "is_leaf", "retains_grad"):  # the alias has its own
        raise Break("tensor_identity")
    return t.invoke(getattr, _plain(t, instance), descriptor.__name__)


@handles(torch.Tensor.as_subclass)
def _as_subclass(t: Tracer, tensor: Traced, cls: Traced) -> Any:
    fake, cls = _unwrapped(t, tensor), t.resolve(cls)
    kind = real_class(cls)
    if not (is_tensor(fake) and isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise Break("unsupported_tensor")
    alias = operands.record(t, torch.ops.aten.alias.default, (fake,), {})
    return alias if cls is torch.Tensor else _wrapped(t, alias, cls)


def _wrapped(t: Tracer, fake: Traced, cls: Traced) -> Object:
    made = new_object(t, cls, recipe=(torch.Tensor.as_subclass, fake, cls))
    if not overrides(made) or made.kind.__torch_dispatch__ is not disabled_torch_dispatch:  # type: ignore[attr-defined]
        raise Break("unsupported_tensor")
    made.memo["plain"] = fake
    return made


@handles(vars(torch.Tensor)["__torch_function__"].__func__)
def _default(t: Tracer, cls: Traced, func: Traced, types: Traced, args: Traced = (), kwargs: Traced = None) -> Any:
    """Run the function on the plain tensors, and give its results the class."""
    cls, func, kwargs = t.resolve(cls), t.resolve(func), t.resolve(kwargs)
    if not all(t.resolve(each) in ancestors(t, cls) for each in iterate(t, types)):
        return NotImplemented
    args = tuple(iterate(t, args))
    _count_disabling(t, 1)
    try:
        if getattr(func, "__name__", "") == "__get__":
            result = read_attribute(t, t.resolve(args[0]), func.__self__)
        else:
            result = t.invoke(func, *args, **(kwargs.table.all() if kwargs else {}))
    finally:
        _count_disabling(t, -1)
    return _converted(t, result, cls)


def _converted(t: Tracer, value: Traced, cls: Traced) -> Any:
    value = t.resolve(value)
    if is_tensor(value) or (is_instance(value) and cls not in ancestors(t, value.cls)):
        return _as_subclass(t, value, cls)
    if isinstance(value, tuple):
        return type(value)([_converted(t, each, cls) for each in value])
    if type(value) is Object and value.kind is list:
        return new_list(t, [_converted(t, each, cls) for each in iterate(t, value)])
    return value


@handles(torch.overrides.has_torch_function_unary, torch.overrides.has_torch_function_variadic)
def _has_torch_function(t: Tracer, *values: Traced) -> Any:
    return True if _overriders(t, values) else operands.record(t, torch.overrides.has_torch_function_unary, (None,), {})


@handles(torch.overrides.has_torch_function)
def _any_has_torch_function(t: Tracer, values: Traced) -> Any:
    return _has_torch_function(t, *iterate(t, values))


@handles(torch.overrides.handle_torch_function)
def _handle_torch_function(
    t: Tracer, public_api: Traced, relevant_args: Traced, /, *args: Traced, **kwargs: Traced
) -> Any:
    return _ask(t, t.resolve(public_api), _overriders(t, iterate(t, relevant_args)), args, kwargs)


# --- `with torch._C.DisableTorchFunctionSubclass():`


def count_disabling(change: int) -> None:
    """Only ever interpreted."""


@handles(count_disabling)
def _count_disabling(t: Tracer, change: int) -> None:
    t.memo[_DISABLED] = t.memo.get(_DISABLED, 0) + change


class Disabling:
    def __enter__(self) -> None:
        count_disabling(1)

    def __exit__(self, *exception: object) -> None:
        count_disabling(-1)


@handles(DisableTorchFunctionSubclass)
def _disabling(t: Tracer) -> Any:
    """Only where no break can come inside the block, as in an override, which is traced whole or not at all."""
    if not t.is_in_handler:
        raise Break("global_state")
    return t.call(Disabling)
