"""Globals, cells, imports, new functions and `raise`: the primitives that concern a frame's surroundings."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import sys
import types
from typing import TYPE_CHECKING, Any

from jitnb.capture.breaks import Break, Hint, native
from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY, HANDLING, MISSING
from jitnb.capture.bytecode.machine import Raised
from jitnb.capture.handlers.table import DECLINE, Callee, handles, handles_each
from jitnb.capture.handlers.world import error, fields_of, is_class, kind_of, new_dict, new_object
from jitnb.capture.tracing.sources import call_template
from jitnb.capture.tracing.storage import Table
from jitnb.capture.tracing.values import Lazy, Object, Traced, is_literal
from jitnb.fixed_sizes import unhooked

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


def _globals_of(t: Tracer, function: Traced) -> Table:
    if type(function) is Lazy:  # the function of a resumed frame
        function = t.outside.object(function.real, function.source, is_type_known=True)
    if type(function) is not Object:
        assert isinstance(function, types.FunctionType)
        namespace = function.__globals__
        return t.outside.namespace(namespace, t.outside.checklist.constant(namespace, function.__module__), "{0}.{key}")
    if function.source is None:
        return _globals_of(t, function.memo["parent"])
    if "globals" not in function.memo:
        found = fields_of(t, function).get("__globals__")
        found.source.is_setting = found.source.is_routine = False
        function.memo["globals"] = t.outside.namespace(found.real, found.source, "{key}")
    return function.memo["globals"]


@handles(primitives.load_global)
def _load_global(t: Tracer, function: Traced, name: str) -> Any:
    table = _globals_of(t, function)
    builtins = table.real.get("__builtins__", sys.modules["builtins"])
    builtins = builtins if isinstance(builtins, dict) else vars(builtins)
    if table.real.get("__name__", "").startswith("jitnb.capture.") and name in table.real:
        return t.outside.constant(table.real[name], name)
    if not t.frames[-1].is_users and name not in table.real and name in builtins and name not in table.entries:
        return t.outside.constant(unhooked(builtins[name]), name)
    if (found := table.get(name)) is EMPTY:
        found = t.outside.namespace(builtins, t.outside.checklist.constant(builtins, "builtins"), "{key}").get(name)
    if found is EMPTY:
        raise error(t, NameError, f"name {name!r} is not defined")
    return found


@handles(primitives.store_global)
def _store_global(t: Tracer, value: Traced, function: Traced, name: str) -> None:
    t.name(value, name)
    _globals_of(t, function).set(name, value)


@handles(primitives.delete_global)
def _delete_global(t: Tracer, function: Traced, name: str) -> None:
    if _globals_of(t, function).get(name) is EMPTY:
        raise Break("raises")
    _globals_of(t, function).set(name, EMPTY)


def _cell(t: Tracer, cell: Lazy | Object) -> Table:
    if isinstance(cell, Lazy):
        cell = t.outside.object(cell.real, cell.source, is_type_known=True)
    return fields_of(t, cell)


@handles(primitives.make_cell)
def _make_cell(t: Tracer, value: Traced) -> Object:
    return new_object(
        t, types.CellType, None, (types.CellType,), **({} if value is EMPTY else {"cell_contents": value})
    )


@handles(primitives.load_cell)
def _load_cell(t: Tracer, cell: Lazy | Object, name: str, is_free: bool) -> Any:
    found = _cell(t, cell).get("cell_contents")
    return found if found is not EMPTY else t.call(primitives.unbound, name, is_free)


@handles(primitives.store_cell)
def _store_cell(t: Tracer, value: Traced, cell: Lazy | Object) -> None:
    if value is not EMPTY or _cell(t, cell).get("cell_contents") is not EMPTY:
        _cell(t, cell).set("cell_contents", value)


@handles(primitives.unbound)
def _unbound(t: Tracer, name: str, is_free: bool = False) -> None:
    try:
        primitives.unbound(name, is_free)
    except NameError as caught:
        raise error(t, type(caught), *caught.args) from None


@handles(primitives.import_name)
def _import_name(t: Tracer, level: int, names: tuple[str, ...] | None, function: Traced, module: str) -> Any:
    if level:
        package = t.concrete(_globals_of(t, function).get("__package__"))
        if not isinstance(package, str) or not package:
            raise Break("raises")
        module = importlib.util.resolve_name("." * level + module, package)
    found = sys.modules.get(module)
    if found is None or not all(name in vars(found) for name in names or ()):
        # The first import of a library has no effect that the program could see, and would cost a break for good.
        if t.frames[-1].is_users:
            raise native("is the module's first import", Hint.DEFINE_OUTSIDE, f"importing {module}")
        try:
            found = __import__(module, fromlist=names or ("__name__",))
        except Exception:
            raise Break("raises") from None
    return found if names else sys.modules[module.partition(".")[0]]


def _look_for(function: Callee, *names: object) -> object:
    try:
        return function(*names)
    except importlib.metadata.PackageNotFoundError:
        return MISSING


@handles_each(importlib.import_module, importlib.util.find_spec, importlib.metadata.version)
def _ask_what_is_installed(t: Tracer, function: Callee, /, *args: Traced, **kwargs: Traced) -> Any:
    """Libraries do this on first use, and a break there would stay for good. So it is asked again among the guards."""
    if t.frames[-1].is_users:
        raise native("looks for an installed package", Hint.DEFINE_OUTSIDE)
    if kwargs or not is_literal(names := t.concrete(args)):
        return DECLINE
    try:
        real = _look_for(function, *names)
    except Exception:
        raise Break("raises") from None
    sources = map(t.outside.checklist.literal, (_look_for, function, *names))
    found = t.outside.read(real, call_template(1 + len(names)), *sources, label=f"{function.__name__}()")
    if t.resolve(found) is MISSING:
        raise error(t, importlib.metadata.PackageNotFoundError, *names)
    return found


@handles(primitives.make_function)
def _make_function(t: Tracer, code: types.CodeType, parent: Traced) -> Object:
    doc = code.co_consts[0] if code.co_consts and isinstance(code.co_consts[0], str) else None
    module = _globals_of(t, parent).real.get("__name__")
    made = new_object(t, types.FunctionType, None, (primitives.make_function,), __code__=code, __closure__=None)
    fields = {"__name__": code.co_name, "__qualname__": code.co_qualname, "__module__": module, "__doc__": doc}
    made.memo.update(parent=parent, untouched={**fields, "__defaults__": None, "__kwdefaults__": None})
    made.memo["untouched"] |= {"__type_params__": (), "__annotate__": None}
    if not hasattr(_make_function, "__annotate__"):  # from Python 3.14 they are made on demand, by that function
        made.memo["untouched"]["__annotations__"] = new_dict(t, {})
    fields_of(t, made).entries.update(made.memo["untouched"])
    return made


@handles(primitives.with_attribute)
def _with_attribute(t: Tracer, value: Traced, function: Object, name: str) -> Object:
    if type(function) is not Object or type(value) is Lazy:
        raise native("defines a function whose defaults or annotations have a break")
    if name == "__annotations__":
        value = t.invoke(primitives.build_dict, *t.resolve(value))
    fields_of(t, function).entries[name] = value
    return function


def _as_exception(t: Tracer, value: Traced) -> Object:
    value = t.resolve(value)
    value = t.invoke(value) if is_class(value) else value
    if not issubclass(kind_of(t, value), BaseException) or value.source:
        raise Break("raises")
    return value


@handles(primitives.throw)
def _throw(t: Tracer, value: Traced, cause: Traced = EMPTY) -> None:
    exception = _as_exception(t, value)
    fields = fields_of(t, exception).entries
    if cause is not EMPTY:
        fields["__cause__"] = None if t.resolve(cause) is None else _as_exception(t, cause)
        fields["__suppress_context__"] = True
    for frame in t.frames[1:]:
        handled = t.resolve(frame.slots[HANDLING])
        if handled is not None and handled is not exception:
            fields["__context__"] = handled
    raise Raised(exception)


@handles(primitives.throw_again)
def _throw_again(t: Tracer, value: Traced) -> None:
    if t.resolve(value) is None:
        raise Break("raises")
    raise Raised(_as_exception(t, value))
