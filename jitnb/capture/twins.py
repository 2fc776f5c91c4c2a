"""Makes the twin of a callable: an object that looks like it and shares its state, but is called another way.

Tools that take code apart (pickle, `inspect`, TorchScript, fx) find the original's class, name, code and globals on a
twin, and so work on the original. A function or a builtin gets a proxy. A module, or any other instance of a Python
class, gets an instance of a subclass with the very same `__dict__`, so that its methods call the twin.
"""

from __future__ import annotations

import copy
import functools
import operator
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from jitnb.torch_private import METHODS_TIED_TO_IDENTITY, is_fx_symbolic_tracing

Wrap = Callable[[Any], Callable[..., Any]]  # given a callable, makes the function that its twin calls in its place

_HOOK_REGISTRARS = (
    "register_forward_hook",
    "register_forward_pre_hook",
    "register_backward_hook",
    "register_full_backward_hook",
    "register_full_backward_pre_hook",
)


def twin_of(original: Any, wrap: Wrap) -> Any:
    kind = type(original)
    if kind is types.MethodType:  # still a method, so that a deep copy of its owner binds it to the copy
        return types.MethodType(twin_of(original.__func__, wrap), original.__self__)
    if kind in (staticmethod, classmethod):
        return kind(twin_of(original.__func__, wrap))
    if issubclass(kind, _Instance):
        kind = _original_class(kind)
    if kind.__dictoffset__ and _is_written_in_python(kind):
        return _Instance._adopt(object.__new__(_subclass_of(kind)), original, wrap)
    binds = hasattr(kind, "__get__") and (kind is not functools.partial or sys.version_info >= (3, 14))
    return (_BindingProxy if binds else _Proxy)(original, wrap)


def is_twin(value: object) -> bool:
    return issubclass(type(value), (_Proxy, _Instance))


def original_of(value: Any) -> Any:
    """What a twin stands for. Any other value stands for itself."""
    return value._jitnb_original if is_twin(value) else value


def _is_written_in_python(kind: type) -> bool:
    """Whether its instances have no part that is made by C code."""
    return not any(type(vars(each).get("__new__")) is types.BuiltinFunctionType for each in kind.__mro__[:-1])


def _pickled_as(value: object) -> tuple[Any, ...]:
    """A recipe that loads as `value` itself, where there is no jitnb too."""
    return operator.getitem, ((value,), 0)


def _stores_functions_itself(caller: types.FrameType) -> bool:
    """Whether this is a pickler that, like dill, stores a function's code. Caches are keyed by what it stores."""
    if caller.f_code is not pickle._Pickler.save.__code__:  # type: ignore[attr-defined]
        return False
    return caller.f_locals["self"].dispatch[types.FunctionType] is not pickle._Pickler.dispatch[types.FunctionType]


# --- functions, builtins and other objects made by C code

_OWN_NAMES = frozenset({"__call__", "__get__", "__reduce_ex__", "__deepcopy__", "_jitnb_original", "_jitnb_wrap"})


class _Proxy:
    """Every attribute is the original's, `__class__` included."""

    __slots__ = ("__call__", "_jitnb_original", "_jitnb_wrap", "__weakref__")
    _jitnb_original: Any
    _jitnb_wrap: Wrap

    def __init__(self, original: Any, wrap: Wrap) -> None:
        object.__setattr__(self, "__call__", wrap(original))
        object.__setattr__(self, "_jitnb_original", original)
        object.__setattr__(self, "_jitnb_wrap", wrap)

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN_NAMES:
            return object.__getattribute__(self, name)
        original = object.__getattribute__(self, "_jitnb_original")
        return original if name == "__wrapped__" else getattr(original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._jitnb_original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._jitnb_original, name)

    def __repr__(self) -> str:
        return repr(self._jitnb_original)

    def __dir__(self) -> list[str]:
        return dir(self._jitnb_original)

    def __copy__(self) -> Any:
        return _Proxy._of_copy(self, copy.copy(self._jitnb_original))

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return _Proxy._of_copy(self, copy.deepcopy(self._jitnb_original, memo))

    def _of_copy(self, duplicate: object) -> Any:
        return self if duplicate is self._jitnb_original else twin_of(duplicate, self._jitnb_wrap)

    def __reduce_ex__(self, protocol: object) -> str | tuple[Any, ...]:
        """A function is pickled by its name, which a decorator or a cell has given to a twin."""
        original = self._jitnb_original
        if _stores_functions_itself(sys._getframe(1)):
            return _pickled_as(original)
        try:
            named = operator.attrgetter(original.__qualname__)(sys.modules[original.__module__])
        except (AttributeError, KeyError):
            return _pickled_as(original)
        if named is self:
            return original.__qualname__
        return _pickled_as(named if original_of(named) is original else original)


class _BindingProxy(_Proxy):
    """For what becomes a method when it is stored on a class."""

    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]


# --- modules and other instances of Python classes


class _CallOfTwin:
    """A twin's `__call__`. The code that it runs is given the original as `self`, unless identity matters."""

    def __get__(self, twin: Any, owner: type) -> Any:
        if twin is None:
            return _original_class(owner).__call__
        if twin._jitnb_has_hooks:  # a hook is given the module that it was set on
            return twin_of(types.MethodType(type(twin._jitnb_original).__call__, twin), twin._jitnb_wrap)
        if is_fx_symbolic_tracing() and isinstance(twin, nn.Module):  # fx looks the module up among its root's
            return types.MethodType(type(twin._jitnb_original).__call__, twin)
        return twin._jitnb_call


class _ForwardOfTwin:
    """A twin's `forward`. It is looked up each time, since a class can be given another."""

    def __get__(self, twin: Any, owner: type) -> Any:
        if twin is None:
            return _original_class(owner).forward
        return twin_of(twin._jitnb_original.forward, twin._jitnb_wrap)


class _Instance:
    """Comes before the original's class in a twin's ancestors.

    Parametrizations and lazy layers give the original another class, so writes and failed reads are passed on to it.
    """

    __slots__ = ()
    __call__ = _CallOfTwin()
    _jitnb_original: Any
    _jitnb_wrap: Wrap
    _jitnb_has_hooks: bool

    def __init_subclass__(cls) -> None:
        """The original's may register the class, or require keywords."""

    def __new__(cls, /, *args: object, **kwargs: object) -> Any:
        return _original_class(cls)(*args, **kwargs)  # a slice of a Sequential is not this module

    def _adopt(self, original: Any, wrap: Wrap) -> Any:
        object.__setattr__(self, "_jitnb_original", original)
        object.__setattr__(self, "_jitnb_wrap", wrap)
        object.__setattr__(self, "_jitnb_call", wrap(original))
        object.__setattr__(self, "_jitnb_has_hooks", False)
        object.__setattr__(self, "__dict__", original.__dict__)
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._jitnb_original.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_jitnb_original"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._jitnb_original, name, value)
        if name == "__dict__":
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._jitnb_original, name)

    def __copy__(self) -> Any:
        return twin_of(copy.copy(self._jitnb_original), self._jitnb_wrap)

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))  # the original's state may refer to its twin
        _Instance._adopt(twin, copy.deepcopy(self._jitnb_original, memo), self._jitnb_wrap)
        object.__setattr__(twin, "_jitnb_has_hooks", self._jitnb_has_hooks)
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _pickled_as(self._jitnb_original)


def _original_class(twin_class: type) -> Any:
    return twin_class.__bases__[1]


def _subclass_of(cls: type) -> type:
    """The class of all twins of `cls`'s instances. Making it runs no code of `cls` or of its metaclass."""
    subclasses: list[type] = type.__subclasses__(cls)
    for each in subclasses:
        if each.__bases__[0] is _Instance:
            return each
    members: dict[str, Any] = {
        "__slots__": ("_jitnb_original", "_jitnb_wrap", "_jitnb_call", "_jitnb_has_hooks"),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
    }
    if hasattr(cls, "__del__"):  # what it would release is the original's
        members["__del__"] = lambda twin: None
    if issubclass(cls, nn.Module):
        members["forward"] = _ForwardOfTwin()
        members |= {name: _noting_hooks(cls, name) for name in _HOOK_REGISTRARS}
        members |= {name: _left_to_original(name) for name in METHODS_TIED_TO_IDENTITY if hasattr(cls, name)}
    else:
        members["__wrapped__"] = property(original_of)
    return type.__new__(type(cls), cls.__name__, (_Instance, cls), members)


def _noting_hooks(cls: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(cls, name))
    def register(twin: _Instance, /, *args: object, **kwargs: object) -> Any:
        handle = getattr(twin._jitnb_original, name)(*args, **kwargs)
        object.__setattr__(twin, "_jitnb_has_hooks", True)
        return handle

    return register


def _left_to_original(name: str) -> Callable[..., Any]:
    return lambda twin, /, *args, **kwargs: getattr(twin._jitnb_original, name)(*args, **kwargs)
