"""Finds a debugger or a coverage tool. Either needs each line to run, and compiled code runs none."""

from __future__ import annotations

import os
import sys

_MONITORING = getattr(sys, "monitoring", None)  # from Python 3.12
_TOOLS = (_MONITORING.DEBUGGER_ID, _MONITORING.COVERAGE_ID) if _MONITORING else ()


def line_watcher() -> str:
    """The name of what is following this thread line by line, or nothing. It is asked on every compiled call."""
    if (tracer := sys.gettrace()) is not None and _needs_lines(name := _package_of(tracer)):
        return name
    for tool in _TOOLS:
        if (name := _MONITORING.get_tool(tool)) and _needs_lines(name):  # type: ignore[union-attr]
            return name
    return ""


def _package_of(tracer: object) -> str:
    module = getattr(getattr(tracer, "__self__", tracer), "__module__", None) or type(tracer).__module__
    package = module.partition(".")[0]
    return "sys.settrace" if package in ("__main__", "builtins", "functools") else package


def _needs_lines(name: str) -> bool:
    if os.environ.get("JITNB_IGNORE_TRACER") == "1" or "profiler" in name:
        return False
    return _has_a_reason_to_stop() if "pydevd" in name else True


def _has_a_reason_to_stop() -> bool:
    """pydevd, the engine of debugpy, goes on tracing a notebook's kernel when nobody is debugging."""
    debugger = getattr(sys.modules.get("pydevd"), "get_global_debugger", lambda: None)()
    if debugger is None:
        return False
    thread = debugger.threading_current_thread()
    is_stepping = getattr(getattr(thread, "additional_info", None), "pydev_step_cmd", -1) != -1
    stops = (*debugger.breakpoints.values(), debugger.function_breakpoint_name_to_breakpoint)
    return is_stepping or any(stops)
