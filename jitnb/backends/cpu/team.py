"""Generates the native code behind `StepBuilder.parallel`, which runs a task's ranges on PyTorch's OpenMP threads.

Entering and leaving an OpenMP region costs microseconds, so a run enters one only once, at its first parallel task,
and stays in it to the end. In between, the workers wait for pieces of work. Each thread is dealt the same part of
every range, whose data is likely to be in its cache, and takes pieces from the others when it runs out. So nobody
waits for a thread that the operating system has put to sleep, unless it is in the middle of a piece.

That needs OpenMP's GNU interface. Intel's cannot return to its caller inside a region, so there each task is a region.
"""

from __future__ import annotations

import ctypes
from typing import Any

from jitnb.backends.cpu.builder import I8, I32, I64, PTR, VOID, IrBuilder, Register
from jitnb.backends.cpu.openmp import Interface
from jitnb.backends.cpu.step import StepContext

MAX_THREADS = 128
_PIECES_PER_THREAD = 4
_SPINS_BEFORE_YIELDING = 2000
_LINE = 8  # words in a cache line


class MemoryBlock(ctypes.Structure):
    """Memory that grows on demand and is reused."""

    _fields_ = [("allocation", ctypes.c_void_p), ("capacity", ctypes.c_int64)]


class Workspace(ctypes.Structure):
    """All that belongs to one calling thread. It starts as zeros."""

    _fields_ = [
        ("context", StepContext),  # first, so that a pointer to one is a pointer to the other
        ("arena", MemoryBlock),
        ("scratch", MemoryBlock),
        ("interpreter", ctypes.c_void_p),  # CPython's thread state, while the GIL is released
        # For `signals.py`:
        ("key", ctypes.c_void_p),  # of this workspace, in CPython's dictionary for the thread
        ("main_thread", ctypes.c_int64),
        ("next_check", ctypes.c_int64),  # in ticks
        ("holds_signals", ctypes.c_int64),
        ("padding", ctypes.c_int64 * _LINE),
        ("in_region", ctypes.c_int64),
        ("more_padding", ctypes.c_int64 * _LINE),
        # The task at hand. A worker reads these only while it holds a piece, so they cannot change under it.
        ("task", ctypes.c_void_p),
        ("closure", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("pieces", ctypes.c_int64),
        ("finished", ctypes.c_int64),
        ("unclaimed", ctypes.c_int64 * (_LINE * (MAX_THREADS + 1))),  # of each thread's pieces, a cache line apart
    ]


class Fields:
    """Reads and writes the 8-byte fields of a ctypes structure from generated code."""

    def __init__(self, b: IrBuilder, layout: Any, pointer: Register) -> None:
        self._b, self._layout, self.pointer = b, layout, pointer

    def address(self, name: str) -> Register:
        return self._b.offset(self.pointer, I8, getattr(self._layout, name).offset)

    def __getitem__(self, name: str) -> Register:
        is_integer = dict(self._layout._fields_)[name] is ctypes.c_int64
        return self._b.load(I64 if is_integer else PTR, self.address(name))

    def __setitem__(self, name: str, value: Register | int) -> None:
        self._b.store(self._b.typed(value, I64), self.address(name))


def atomic_add(b: IrBuilder, address: Register, amount: Register | int) -> Register:
    """Gives the old value."""
    return b.emit(I64, f"atomicrmw add {address}, {b.typed(amount, I64)} acq_rel")


def define_team(b: IrBuilder, interface: Interface | None) -> None:
    """Define `parallel(workspace, task, closure, count)`, and `disband(workspace)`, which ends every run.

    Without an interface to OpenMP, the workspace must have one thread.
    """
    with b.function("parallel", [PTR, PTR, PTR, I64]) as (workspace, task, closure, count):
        _parallel(b, Fields(b, Workspace, workspace), task, closure, count, interface)
    with b.function("disband", [PTR]) as (workspace,):
        _disband(b, Fields(b, Workspace, workspace), interface)


def _parallel(
    b: IrBuilder, workspace: Fields, task: Register, closure: Register, count: Register, interface: Interface | None
) -> None:
    with b.when(count <= 0):
        b.leave()
    with b.when(b.compare("eq", workspace["interpreter"], 0)):  # the work is big, so let other Python threads run
        workspace["interpreter"] = b.call("jitnb_PyEval_SaveThread", PTR)
    threads = _threads(b, workspace)
    with b.when(b.minimum(threads, count) <= 1):
        b.call(task, VOID, closure, 0, count, 0)
        b.leave()
    if interface is None:
        return
    pieces = b.minimum(count, threads * _PIECES_PER_THREAD)
    for name, value in (("task", task), ("closure", closure), ("count", count), ("pieces", pieces)):
        workspace[name] = value
    _publish(b, workspace.address("finished"), 0)
    with b.loop(0, threads) as thread:
        dealt = _first_piece(thread + 1, pieces, threads) - _first_piece(thread, pieces, threads)
        _publish(b, _unclaimed(b, workspace, thread), dealt)
    with b.function("work", [PTR, I64]) as (pointer, thread):
        _work(b, Fields(b, Workspace, pointer), thread)
    (_share_by_gnu if interface == "gnu" else _share_by_intel)(b, workspace)


def _share_by_gnu(b: IrBuilder, workspace: Fields) -> None:
    with b.function("worker", [PTR]) as (pointer,):
        _worker(b, Fields(b, Workspace, pointer))
    with b.when(b.compare("eq", workspace["in_region"], 0)):
        _publish(b, workspace.address("in_region"), 1)
        threads = b.convert("trunc", _threads(b, workspace), I32)
        b.call("jitnb_GOMP_parallel_start", VOID, Register(b, PTR, "@worker"), workspace.pointer, threads)
    _lead(b, workspace)


def _share_by_intel(b: IrBuilder, workspace: Fields) -> None:
    """The region has as many threads as `torch.set_num_threads` asked for. The calling thread is number 0."""
    with b.function("member", [PTR, PTR, PTR]) as (_, number, pointer):
        shared, thread = Fields(b, Workspace, pointer), b.convert("sext", b.load(I32, number), I64)
        with b.when(b.compare("eq", thread, 0)):
            _lead(b, shared)
        with b.when((thread > 0) & (thread < _threads(b, shared))):
            b.call("work", VOID, pointer, thread)
    # OpenMP wants to know a region's place in the source: four words, of which the second is flags, and a text.
    b.declare("nowhere", '@nowhere = private constant [23 x i8] c";unknown;unknown;0;0;;\\00"')
    b.declare(
        "place", "@place = private global {[4 x i32], ptr} {[4 x i32] [i32 0, i32 2, i32 0, i32 22], ptr @nowhere}"
    )
    b.declare("fork", "declare void @jitnb___kmpc_fork_call(ptr, i32, ptr, ...)")
    b.line(
        f"call void (ptr, i32, ptr, ...) @jitnb___kmpc_fork_call(ptr @place, i32 1, ptr @member, {workspace.pointer})"
    )


def _lead(b: IrBuilder, workspace: Fields) -> None:
    """The calling thread's share of a task: work like any other, and then wait until every piece is finished."""
    b.call("work", VOID, workspace.pointer, 0)
    spins = b.variable(0)
    with b.repeat() as until:
        until(_observe(b, workspace.address("finished")) >= workspace["pieces"])
        spins.value = _pause(b, spins.value)
        with b.when(spins.value > _SPINS_BEFORE_YIELDING):  # another thread has a long piece
            b.call(Fields(b, StepContext, workspace.pointer)["poll"], VOID, workspace.pointer)


def _work(b: IrBuilder, workspace: Fields, thread: Register) -> None:
    threads, done = _threads(b, workspace), b.variable(0)
    with b.loop(0, threads) as distance:
        owner = (thread + distance) % threads
        unclaimed = _unclaimed(b, workspace, owner)
        with b.repeat() as until:
            until(_observe(b, unclaimed) <= 0)
            remaining = atomic_add(b, unclaimed, -1)
            until(remaining <= 0)
            pieces, count = workspace["pieces"], workspace["count"]
            piece = _first_piece(owner + 1, pieces, threads) - remaining
            begin, end = piece * count // pieces, (piece + 1) * count // pieces
            b.call(workspace["task"], VOID, workspace["closure"], begin, end, thread)
            done.value += 1
    with b.when(done.value > 0):
        atomic_add(b, workspace.address("finished"), done.value)


def _worker(b: IrBuilder, workspace: Fields) -> None:
    thread = b.convert("sext", b.call("jitnb_omp_get_thread_num", I32), I64)
    spins = b.variable(0)
    with b.repeat() as until:
        until(b.compare("eq", _observe(b, workspace.address("in_region")), 0))
        for has_work in b.branches(_observe(b, _unclaimed(b, workspace, thread)) > 0):
            if has_work:
                b.call("work", VOID, workspace.pointer, thread)
            spins.value = 0 if has_work else _pause(b, spins.value)


def _disband(b: IrBuilder, workspace: Fields, interface: Interface | None) -> None:
    if interface == "gnu":
        with b.when(workspace["in_region"] > 0):
            _publish(b, workspace.address("in_region"), 0)
            b.call("jitnb_GOMP_parallel_end", VOID)
    interpreter = workspace["interpreter"]
    with b.when(b.compare("ne", interpreter, 0)):
        workspace["interpreter"] = 0
        b.call("jitnb_PyEval_RestoreThread", VOID, interpreter)


def _threads(b: IrBuilder, workspace: Fields) -> Register:
    return Fields(b, StepContext, workspace.pointer)["threads"]


def _first_piece(thread: Register, pieces: Register, threads: Register) -> Register:
    return thread * pieces // threads


def _unclaimed(b: IrBuilder, workspace: Fields, thread: Register) -> Register:
    return b.offset(workspace.address("unclaimed"), I64, (thread + 1) * _LINE)


def _observe(b: IrBuilder, address: Register) -> Register:
    return b.emit(I64, f"load atomic i64, {address} acquire, align 8")


def _publish(b: IrBuilder, address: Register, value: Register | int) -> None:
    b.line(f"store atomic {b.typed(value, I64)}, {address} release, align 8")


def _pause(b: IrBuilder, spins: Register) -> Register:
    """Wait a moment. After a while, offer the core to others: the thread that we wait for may need it."""
    if b.machine.is_x86:
        b.call("llvm.x86.sse2.pause", VOID)
    with b.when(spins > _SPINS_BEFORE_YIELDING):
        b.call("jitnb_sched_yield", I32)
    return spins + 1
