"""Decides what a call does during a trace. It gives the call's result, or a frame in which to interpret the callee.

The first of these that applies is used: a handler from the table, the recorder (for a torch operator), the interpreter
(for a Python function), and Python itself (for a pure function of constants). If none does, the graph breaks.
"""

from __future__ import annotations

import inspect
import re
import sys
import types
from typing import TYPE_CHECKING, Any

from jitnb.capture import advice, limits
from jitnb.capture.breaks import Break, Hint, native
from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.decoder import Undecodable, decode
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.handlers import (  # noqa: F401 - importing a module enters its handlers in the table
    arrays,
    attributes,
    builtin_functions,
    caches,
    control_flow,
    custom_functions,
    dictionaries,
    draws,
    duals,
    folding,
    iteration,
    modules,
    objects,
    operators,
    regions,
    sequences,
    sets,
    standard_library,
    stateless,
    steps,
    subclasses,
    tensors,
    text,
    transforms,
    triton_launches,
    variables,
)
from jitnb.capture.handlers.table import DECLINE, HANDLERS, Args, Callee, Keywords, handles
from jitnb.capture.handlers.world import as_object, attributes_of, closure_of, code_of, fields_of, iterate, new_dict
from jitnb.capture.markers import DISABLED_CODE
from jitnb.capture.ownership import is_library_file, is_our_file, is_torch_file
from jitnb.capture.tracing.frames import TracedFrame, publish_source
from jitnb.capture.tracing.sources import describe
from jitnb.capture.tracing.values import Generator, Lazy, Method, Object, Traced, is_constant
from jitnb.journal.quoting import as_name
from jitnb.recording import is_handled

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_PATH = re.compile(r"[\w.]+")
_SPELLINGS = {"bool": "the test", "getitem": "indexing", "store_item": "assignment to an item", "unpack": "unpacking"}


def dispatch(t: Tracer, function: Traced, args: Args, kwargs: Keywords) -> Any:
    function = t.resolve(function)
    kind = type(function)
    if kind is Method:
        return dispatch(t, function.function, (function.owner, *args), kwargs)
    if kind is Object:
        if function.kind is types.FunctionType:
            return _call_python(t, function, args, kwargs)
        if issubclass(function.kind, type):
            return objects.call_class(t, function, args, kwargs)
        method = attributes.special(t, function, "__call__")
        if method is EMPTY:
            raise Break("raises")
        return dispatch(t, method, args, kwargs)
    if kind in (types.BuiltinFunctionType, types.FunctionType) or (callable(function) and is_constant(function)):
        return _call_constant(t, function, args, kwargs)
    raise Break("raises")


def dispatch_within_step(t: Tracer, function: Traced, args: Args, kwargs: Keywords) -> Any:
    """For a frame that cannot be resumed, such as a property's. Its break is reported at the step that ran it."""
    try:
        return dispatch(t, function, args, kwargs)
    except Break as cause:
        files = [each.decoded.code.co_filename for each in t.frames]
        if cause.kind != "native_call" or is_our_file(files[-1]):
            raise advice.fitted(cause, files) from None
        cause.subject = cause.subject or name_of(t, function, args, kwargs)
        raise advice.fitted(cause, files).of_outer_call() from None


def _call_constant(t: Tracer, function: Callee, args: Args, kwargs: Keywords) -> Any:
    is_python = type(function) is types.FunctionType
    is_named = is_python and "<locals>" not in function.__code__.co_qualname  # a closure's handler is called later
    handler = HANDLERS.get(function) or (is_named and HANDLERS.get(_full_name(function)))
    if handler and (result := _apply(t, handler, args, kwargs)) is not DECLINE:
        return result
    if is_handled(function) and (result := tensors.record(t, function, args, kwargs)) is not DECLINE:
        return result
    if is_python:
        return _call_python(t, function, args, kwargs)
    if folding.is_pure(function) and (result := folding.fold(t, function, args, kwargs)) is not DECLINE:
        return result
    if (result := arrays.call(t, function, args, kwargs)) is not DECLINE:
        return result
    if isinstance(function, type):
        return objects.call_class(t, function, args, kwargs)
    raise native("is not written in Python, and has no tracing rule")


def _apply(t: Tracer, handler: Callee, args: Args, kwargs: Keywords) -> Any:
    try:
        return handler(t, *args, **kwargs)
    except TypeError as error:
        entry: Any = error.__traceback__
        while entry.tb_next and entry.tb_next.tb_frame.f_code.co_name == "<lambda>":
            entry = entry.tb_next
        if entry.tb_next is None:  # the arguments do not fit the handler's signature
            raise Break("raises") from None
        raise


def _full_name(function: Callee) -> str:
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"


def _call_python(t: Tracer, function: Traced, args: Args, kwargs: Keywords) -> Any:
    code = code_of(t, function)
    if code is DISABLED_CODE:
        raise Break("disabled")
    if type(function) is Object and is_torch_file(code.co_filename) and (handler := HANDLERS.get(code)):
        return _apply(t, handler, (function, *args), kwargs)  # a closure, which may have been made in this trace
    real: Any = function.real if type(function) is Object else function
    if real is not None:
        if type(function) is Object and is_library_file(code.co_filename):
            handler = HANDLERS.get(_full_name(real))  # a library's closure, which the handler is given first
            if handler and (result := _apply(t, handler, (function, *args), kwargs)) is not DECLINE:
                return result
        if real.__dict__ and (result := _obey_marks(t, function, real, args, kwargs)) is not DECLINE:
            return result
    try:
        decoded = decode(code)
    except Undecodable as error:
        hint = Hint.LIBRARY if is_library_file(code.co_filename) else ""
        raise Break("unsupported_code", f"{code.co_name} {error}", hint=hint) from None
    publish_source(decoded)
    if cause := t.lessons.native_code.get(decoded.key):
        raise Break(cause.kind, cause.subject, cause.why, cause.hint)
    if len(t.frames) > limits.INLINING_DEPTH:
        raise Break("limit", f"calls are nested over {limits.INLINING_DEPTH} deep")
    slots = _bind(t, function, code, args, kwargs)
    slots += [EMPTY] * (len(decoded.names) - len(slots) - len(code.co_freevars))
    slots += [*closure_of(t, function, code), None, function]
    frame = TracedFrame(decoded, slots, [])
    frame.born, frame.ops_before, frame.module = t.step, t.recorder.ops, t.frames[-1].module
    frame.is_forward |= getattr(real, "__name__", "") == "forward"  # a decorator's wrapper round one
    if code.co_flags & inspect.CO_GENERATOR:
        t.generators.append(Generator(frame, t.outside.changes, (function, args, dict(kwargs))))
        return t.generators[-1]
    return frame


def _obey_marks(t: Tracer, function: Traced, real: Callee, args: Args, kwargs: Keywords) -> Any:
    """Honour `torch.compiler.disable` and `assume_constant_result`, except where torch has marked its own code."""
    if real.__dict__.get("_torchdynamo_disable"):
        original = inspect.unwrap(real)
        if not is_torch_file(getattr(getattr(original, "__code__", None), "co_filename", "")):
            raise Break("disabled")
        return t.call(attributes_of(t, as_object(t, function)).get("__wrapped__"), *args, **kwargs)
    if "_torchdynamo_orig_callable" in real.__dict__:  # traced, it would set the other compiler on our own frames
        raise native("is compiled by torch.compile", Hint.REMOVE_PEER)
    if real.__dict__.get("_dynamo_marked_constant"):
        return folding.assume_constant(t, real, args, kwargs)
    return DECLINE


def _bind(t: Tracer, function: Traced, code: types.CodeType, args: Args, kwargs: Keywords) -> list[Any]:
    """The slots of the parameters. If the arguments do not fit, Python makes the call and words the error."""
    positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    names = code.co_varnames
    slots = [*args[:positional], *[EMPTY] * (named - min(len(args), positional))]
    others = {}
    for name, value in kwargs.items():
        if name in names[code.co_posonlyargcount : named]:
            if slots[names.index(name)] is not EMPTY:
                raise Break("raises")
            slots[names.index(name)] = value
        else:
            others[name] = value
    for index, value in enumerate(slots):
        if value is EMPTY:
            slots[index] = value = _default(t, function, names[index], index - positional)
        if (
            type(value) is Lazy
            and value.source.name.startswith(("args[", "kwargs["))
            and not is_our_file(code.co_filename)
        ):
            value.source.name = names[index]
    if code.co_flags & inspect.CO_VARARGS:
        slots.append(args[positional:])
    elif len(args) > positional:
        raise Break("raises")
    if code.co_flags & inspect.CO_VARKEYWORDS:
        slots.append(new_dict(t, others))
    elif others:
        raise Break("raises")
    return slots


def _default(t: Tracer, function: Traced, name: str, from_end: int) -> Any:
    """A parameter's default. `from_end` is negative for a positional one."""
    if type(function) is types.FunctionType:
        real: Any = function.__defaults__ or () if from_end < 0 else function.__kwdefaults__ or {}
        if (-from_end > len(real)) if from_end < 0 else (name not in real):
            raise Break("raises")
        return t.outside.constant(real[from_end if from_end < 0 else name], name)
    defaults = fields_of(t, as_object(t, function)).get("__defaults__" if from_end < 0 else "__kwdefaults__")
    if type(defaults) is Lazy and from_end < 0 and -from_end <= len(defaults.real or ()):
        return t.outside.read(defaults.real[from_end], f"{{0}}[{from_end}]", defaults.source, label=name)
    defaults = t.resolve(defaults)
    if defaults is not None and from_end < 0 and -from_end <= len(defaults):
        return defaults[from_end]
    if defaults is not None and from_end >= 0 and (value := defaults.table.get(name)) is not EMPTY:
        return value
    raise Break("raises")


@handles(primitives.call_spread)
def _call_spread(t: Tracer, first: Traced, second: Traced, args: Traced, kwargs: Traced) -> Any:
    keywords = {}
    if kwargs is not EMPTY:
        keywords = t.resolve(kwargs).table.all()
        if not all(type(key) is str for key in keywords):
            raise Break("raises")
    return dispatch(t, second if first is EMPTY else first, tuple(iterate(t, args)), dict(keywords))


@handles("jitnb.capture.compiler._entry.<locals>.compiled")
def _call_compiled(t: Tracer, compiled: Object, /, *args: Traced, **kwargs: Traced) -> Any:
    """A compiled function that is called from another is part of it, unless the user has given it a compiler."""
    code = code_of(t, compiled)
    if compiled.real is not None and not t.options.fullgraph and isinstance(t.options.backend, str):
        program = compiled.real.__closure__[code.co_freevars.index("program")].cell_contents
        if not isinstance(program.options.backend, str):
            raise native("is compiled on its own, by the back end that it was given")
    cell = closure_of(t, compiled, code)[code.co_freevars.index("target")]
    cell.source.name = compiled.source.name if compiled.source else "target"
    return dispatch(t, t.invoke(primitives.load_cell, cell, "target", True), args, kwargs)


def _callee(function: object, args: tuple[object, ...]) -> Any:
    if function is primitives.call_spread:
        return args[1] if args[0] is EMPTY else args[0]
    return function


def guard_callee(t: Tracer, function: Traced, args: Args, kwargs: Keywords) -> None:
    """Tie a decision to call something natively to that thing, so that an edit of it is traced afresh."""
    callee = t.resolve(_callee(function, args))
    if type(callee) is Method:
        callee = t.resolve(callee.function)
    if type(callee) is Object and callee.kind is types.FunctionType:
        code_of(t, callee)


def name_of(t: Tracer, function: Traced, args: Args, kwargs: Keywords) -> str:
    """What to call an operation in the report."""
    callee = _callee(function, args)
    if callee in (getattr, primitives.store_attribute) if is_constant(callee) else False:
        name = args[1] if callee is getattr and len(args) > 1 else args[-1]
        return f".{as_name(name)}" if type(name) is str else "an attribute"
    path = callee.source.name if type(callee) is Lazy and _PATH.fullmatch(callee.source.name) else ""
    if "." in path and path.partition(".")[0] in sys.modules:  # `rand()` alone could be NumPy's or torch's
        return f"{path}()"
    while type(callee) is Method:
        callee = callee.function
    if type(callee) is Object and callee.source is None:
        return f"{code_of(t, callee).co_name}()" if callee.kind is types.FunctionType else callee.kind.__name__
    real = getattr(callee, "real", callee) if type(callee) in (Lazy, Object) else callee
    if isinstance(
        real, (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodType, type)
    ):
        name = getattr(real, "__name__", "a method")
        return _SPELLINGS.get(name) or f"{name}()"
    return f"{path}()" if path else f"calling {describe(real)}"
