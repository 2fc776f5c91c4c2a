"""Real calls made on behalf of interpreted frames, so that tracebacks, warnings and `sys.exc_info` are eager's."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType, FunctionType, TracebackType
from typing import Any

from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY, Decoded
from jitnb.capture.ownership import is_our_file
from jitnb.capture.tracing.frames import current_code

Stub = Callable[[Any, Any, Any], Any]


def _call(callee: Any, args: Any, kwargs: Any) -> Any:
    return callee(*args, **kwargs)


def stub_for(function: Any, decoded: Decoded, position: int) -> Stub:
    """A function that makes one call, and whose frame claims to be `function`'s at that position."""
    if is_our_file(decoded.code.co_filename):
        return _call
    decoded = current_code(decoded, function)
    code, line = decoded.code, decoded.instructions[position].line
    return FunctionType(
        _stub_code(code.co_filename, code.co_name, code.co_qualname, code.co_firstlineno, line), function.__globals__
    )


@lru_cache(maxsize=4096)
def _stub_code(file: str, name: str, qualified_name: str, first_line: int, line: int) -> CodeType:
    tree: Any = ast.parse("def stub(callee, args, kwargs): return callee(*args, **kwargs)")
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            node.lineno, node.end_lineno = min(first_line, line) if node is tree.body[0] else line, line  # type: ignore[attr-defined]
            node.col_offset = node.end_col_offset = -1  # type: ignore[attr-defined]
    code = next(each for each in compile(tree, file, "exec").co_consts if isinstance(each, CodeType))
    return code.replace(co_name=name, co_qualname=qualified_name)


def call_through(stub: Stub, handling: Iterable[Any], callee: Any, args: Any, kwargs: Any) -> Any:
    """Call `callee`. `handling` holds what each frame's `except` clause has caught, innermost first."""
    if callee is primitives.throw_again and args[0] is not None:
        return callee(*args)  # the traceback already has this frame
    if callee is primitives.call_spread:
        first, second, args, kwargs = args
        callee, kwargs = second if first is EMPTY else first, {} if kwargs is EMPTY else kwargs
    for handled in handling:
        if isinstance(handled, BaseException):
            traceback, context = handled.__traceback__, handled.__context__
            try:
                raise handled
            except BaseException:
                handled.__traceback__, handled.__context__ = traceback, context
                return stub(callee, args, kwargs)
    return stub(callee, args, kwargs)


def hide_our_frames(error: BaseException) -> BaseException:
    entries, entry = [], error.__traceback__
    while entry:
        frame = entry.tb_frame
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
        stub(next, (iter(()),), {})
    except StopIteration as probe:
        entry: Any = probe.__traceback__.tb_next  # type: ignore[union-attr]
        error.__traceback__ = TracebackType(error.__traceback__, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
