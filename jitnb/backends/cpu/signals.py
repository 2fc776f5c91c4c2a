"""The native code that lets Ctrl-C, and every other signal that Python handles, reach a long run.

Python runs signal handlers on its main thread, between bytecodes. So long loops call `poll` now and then, and about
ten times a second the main thread's call runs the handlers that are due. If they return, the work goes on. If one
raises, every thread leaves its loops at its next poll, and the launcher raises that exception.
"""

from __future__ import annotations

import ctypes

from jitnb.backends.cpu.builder import I32, I64, PTR, VOID, IrBuilder, Register
from jitnb.backends.cpu.step import StepContext
from jitnb.backends.cpu.team import Fields, Workspace

_X86_TICKS_BETWEEN_CHECKS = 1 << 28  # its counter runs at a few GHz
_THREAD_ID = I64 if ctypes.sizeof(ctypes.c_ulong) == 8 else I32


def define_poll(b: IrBuilder) -> None:
    """Define `poll(workspace)`, which any thread of the run may call."""
    with b.function("poll", [PTR]) as (pointer,):
        workspace, context = Fields(b, Workspace, pointer), Fields(b, StepContext, pointer)
        thread = b.convert("zext", b.call("jitnb_PyThread_get_thread_ident", _THREAD_ID), I64)
        with b.when(b.compare("ne", thread, workspace["main_thread"])):
            b.leave()
        with b.when((ticks(b) < workspace["next_check"]) | (workspace["holds_signals"] > 0)):
            b.leave()
        with b.when(b.compare("ne", workspace["interpreter"], 0)):
            b.call("jitnb_PyEval_RestoreThread", VOID, workspace["interpreter"])
        with b.when(_run_handlers(b, workspace) < 0):
            b.line(f"store atomic i64 1, {context.address('interrupted')} monotonic, align 8")
            workspace["holds_signals"] = 1  # no more Python may run while the exception is pending
        workspace["interpreter"] = b.call("jitnb_PyEval_SaveThread", PTR)
        schedule_check(b, workspace, ticks(b))


def schedule_check(b: IrBuilder, workspace: Fields, now: Register) -> None:
    period = _X86_TICKS_BETWEEN_CHECKS if b.machine.is_x86 else _system_register(b, "cntfrq_el0", 3) // 10
    workspace["next_check"] = now + period


def ticks(b: IrBuilder) -> Register:
    # On ARM the cycle counter is privileged, but the timer is not.
    return b.call("llvm.readcyclecounter", I64) if b.machine.is_x86 else _system_register(b, "cntvct_el0", 2)


def _run_handlers(b: IrBuilder, workspace: Fields) -> Register:
    """Negative if one raised. A handler may call compiled code, so meanwhile the thread's workspace is out of sight."""
    owner, key = b.call("jitnb_PyThreadState_GetDict", PTR), workspace["key"]
    capsule = b.call("jitnb_PyDict_GetItem", PTR, owner, key)
    b.call("jitnb_Py_IncRef", VOID, capsule)
    b.call("jitnb_PyDict_DelItem", I32, owner, key)
    status = b.call("jitnb_PyErr_CheckSignals", I32)
    is_back = b.call("jitnb_PyDict_SetItem", I32, owner, key, capsule) >= 0
    with b.when(is_back):  # or else it is leaked, since other threads are still using it
        b.call("jitnb_Py_DecRef", VOID, capsule)
    return b.select(is_back, status, -1)


def _system_register(b: IrBuilder, name: str, metadata: int) -> Register:
    b.declare("read_register", "declare i64 @llvm.read_volatile_register.i64(metadata)")
    b.declare(name, f'!{metadata} = !{{!"{name}"}}')
    return b.emit(I64, f"call i64 @llvm.read_volatile_register.i64(metadata !{metadata})")
