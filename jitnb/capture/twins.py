"""A module in, its twin out: another object with the very same `__dict__`, that differs only in how it is called."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any


def twin_of(module: Any, wrap: Callable[[Any], Any]) -> Any:
    """`wrap` turns a callable, the module or its `forward`, into the function that the twin calls in its place."""
    cls = type(module)

    @functools.wraps(types.MethodType(cls.forward, module), updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    members = {
        "__call__": staticmethod(wrap(module)),
        "forward": staticmethod(functools.wraps(forward, updated=())(wrap(forward))),
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),  # a slice of a Sequential is not this module
        # Parametrizations and lazy layers give a module another class.
        "__class__": property(lambda _: type(module), lambda _, new: setattr(module, "__class__", new)),
        "__getattr__": lambda _, name: getattr(module, name),
        "__deepcopy__": lambda _, memo: twin_of(copy.deepcopy(module, memo), wrap),
        "__reduce_ex__": lambda _, protocol: (copy.copy, (module,)),  # it loads as the plain module, without jitnb
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
    }
    twin: Any = object.__new__(types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(members)))
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin
