"""Real calls made on behalf of interpreted frames, so that tracebacks, warnings and `sys.exc_info` are eager's."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from traceback import walk_tb
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, cast

from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY, Decoded
from jitnb.capture.ownership import is_our_file
from jitnb.capture.tracing.frames import current_code

Stub = Callable[[list[Any]], Any]  # takes a callee, its arguments and its keywords

_MARK = "stands for an interpreted frame"
_STUB = f"""
def stub(call{{}}):
    {_MARK!r}
    try:
        return call[0](*call[1], **call[2])
    except:
        call.clear()
        raise
"""


def _call(call: list[Any]) -> Any:
    return call[0](*call[1], **call[2])


def stub_for(function: FunctionType | None, decoded: Decoded, position: int) -> Stub:
    """A function that makes one call, and whose frame claims to be `function`'s at that position."""
    if function is None or is_our_file(decoded.code.co_filename):
        return _call
    decoded = current_code(decoded, function)
    code = _stub_code(decoded.code, decoded.code.co_filename, decoded.instructions[position].line)
    return FunctionType(code, function.__globals__, argdefs=(None,) * (code.co_argcount - 1))


@lru_cache(maxsize=4096)
def _stub_code(original: CodeType, file: str, line: int) -> CodeType:
    parameters = original.co_varnames[: original.co_argcount + original.co_kwonlyargcount] or ("_",)
    others = "".join(f", p{index}" for index in range(1, len(parameters)))
    tree: Any = ast.parse(_STUB.format(others))
    nodes: Any = [node for node in ast.walk(tree) if hasattr(node, "lineno")]
    for node in nodes:
        node.lineno, node.end_lineno, node.col_offset, node.end_col_offset = line, line, -1, -1
    tree.body[0].lineno = min(original.co_firstlineno, line)
    code = next(each for each in compile(tree, file, "exec", optimize=0).co_consts if isinstance(each, CodeType))
    return code.replace(co_name=original.co_name, co_qualname=original.co_qualname, co_varnames=parameters)


def _is_stub(frame: FrameType) -> bool:
    return any(type(each) is str and each == _MARK for each in frame.f_code.co_consts[:1])


def call_through(
    stub: Stub, handling: Iterable[object], callee: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> Any:
    """Call `callee`. `handling` holds what each frame's `except` clause has caught, innermost first."""
    if callee is primitives.throw_again and args[0] is not None:
        return callee(cast(BaseException, args[0]))  # the traceback already has this frame
    if callee is primitives.call_spread:
        callee, args, kwargs = unspread(callee, args, kwargs)
    for handled in handling:
        if isinstance(handled, BaseException):
            traceback, context = handled.__traceback__, handled.__context__
            try:
                raise handled
            except BaseException:
                handled.__traceback__, handled.__context__ = traceback, context
                return stub([callee, args, kwargs])
    return stub([callee, args, kwargs])


def unspread(callee: object, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, Any, Any]:
    """The call that the user wrote, if this one is `call_spread`."""
    if callee is not primitives.call_spread:
        return callee, args, kwargs
    first, second, spread, keywords = args
    return second if first is EMPTY else first, spread, {} if keywords is EMPTY else keywords


def hide_our_frames(error: BaseException) -> BaseException:
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        frame = entry.tb_frame
        if entries and _is_stub(frame):  # from here on it is an inner compiled call's, which has done the same
            break
        if not (is_our_file(frame.f_code.co_filename) or frame.f_globals.get("__name__") == primitives.__name__):
            entries.append(entry)
        entry = entry.tb_next
    for each in reversed(entries):
        each.tb_next, entry = entry, each
    return error.with_traceback(entry)


def add_frame(error: BaseException, stub: Stub) -> None:
    """Put the stub's frame at the head of the traceback, as if the exception had passed through it."""
    if stub is _call:
        return
    try:
        stub([next, (iter(()),), {}])
    except StopIteration as probe:
        entry: Any = probe.__traceback__.tb_next  # type: ignore[union-attr]
        error.__traceback__ = TracebackType(error.__traceback__, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)


def keep_in_traceback(error: BaseException, variables: list[object]) -> None:
    """The variables of a frame that an exception has left live as long as its traceback. Its stub's frame has them."""
    if error.__traceback__ and _is_stub(frame := error.__traceback__.tb_frame):
        frame.f_locals.get(frame.f_code.co_varnames[0], []).extend(variables)


def clear_our_frames(error: BaseException, entries: int) -> None:
    """Empty our finished frames behind the first entries of the traceback.

    A frame in a traceback keeps its callers. Ours hold live values and the exception itself, which makes a cycle.
    """
    for entry, _ in islice(walk_tb(error.__traceback__), entries):
        frame = entry if is_our_file(entry.f_code.co_filename) else entry.f_back
        while frame and is_our_file(frame.f_code.co_filename) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            try:
                frame.clear()
            except RuntimeError:  # it is still running
                break
            frame = frame.f_back
