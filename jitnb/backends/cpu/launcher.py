"""Generates the *launcher*: native code that reads a `RunTable`, and calls and times each step of that run.

It is a CPython built-in function, since a call through ctypes alone would cost more than a small run does. It is the
same for every run, which is only a table to it, so a deeper model brings no more code to compile.
"""

from __future__ import annotations

import ctypes
import functools

from jitnb.backends.cpu.builder import BOOL, F64, I8, I32, I64, PTR, VOID, IrBuilder, Register, StackVariable, Type
from jitnb.backends.cpu.machine import Processor
from jitnb.backends.cpu.openmp import Interface
from jitnb.backends.cpu.signals import define_poll, schedule_check, ticks
from jitnb.backends.cpu.step import OUT_OF_MEMORY, StepContext
from jitnb.backends.cpu.team import MAX_THREADS, Fields, MemoryBlock, Workspace, atomic_add, define_team
from jitnb.backends.pages import HUGE_PAGE

ZERO_SLOT, ARENA_SLOT, FIRST_ARGUMENT_SLOT = range(3)
_WORDS_OF_A_SIZE = 9  # three terms
_LARGEST_KEPT_BLOCK = 512 << 20  # one huge call must not hold on to its memory for good
# On a huge page, a packed block spreads evenly over the L2 cache's sets, and needs one entry of the TLB.
_WORTH_A_HUGE_PAGE = 128 << 10
_MADV_HUGEPAGE = 14


class Environment(ctypes.Structure):
    """The Python objects that the launcher uses."""

    _fields_ = [
        *((name, ctypes.py_object) for name in ("none", "data_ptr", "numel", "get_num_threads", "workspace_key")),
        *((name, ctypes.py_object) for name in ("kernel_error", "check_message", "type_error", "count_message")),
        *((name, ctypes.py_object) for name in ("no_memory_message", "too_large_message", "failed_after_write")),
        ("main_thread", ctypes.c_int64),
        ("has_threads", ctypes.c_int64),
    ]


class RunTable(ctypes.Structure):
    """A run as a table.

    The launcher fills an array of *slots*: 0, the arena's address, the arguments, and then sizes worked out from them.
    A *term* is three words, `(first, second, constant)`, and stands for `slots[first] + slots[second] + constant`.
    `words` holds, in order:

    - for each of `sizes`, the terms x, y and z of `x * y + z`, which must not overflow
    - the term for the size of the arena
    - for each step: its address, whether it is indivisible, its number of arguments, and a term for each argument
    """

    _fields_ = [
        *((name, ctypes.c_int64) for name in ("tensors", "integers", "floats", "sizes", "steps")),
        ("widest_frame", ctypes.c_int64),
        ("may_use_threads", ctypes.c_int64),
        ("first_write", ctypes.c_int64),  # the position of the first step that writes an input, or `steps`
        ("environment", ctypes.c_void_p),
        ("words", ctypes.c_void_p),
        ("clocks", ctypes.c_void_p),  # calls and ticks of each step
    ]


@functools.cache
def launcher_text(machine: Processor, interface: Interface | None) -> str:
    """A module that exports `jitnb_ticks()` and these built-in functions:

    - `launch(*arguments)` runs its owner's table.
    - `prepare(*arguments)` gives that launch as bytes instead: a *record*, which is the table's address and the slots.
    - `launch_all(records)` runs records that have been joined, with one team of threads.
    - `recall(table)` checks a seal.
    """
    b = IrBuilder(machine)
    define_team(b, interface)
    define_poll(b)
    with b.function("jitnb_ticks", [], I64, exported=True):
        b.leave(ticks(b))
    with b.function("grow", [PTR, PTR, I64], PTR) as (context, block, size):
        _grow(b, Fields(b, StepContext, context), Fields(b, MemoryBlock, block), size)
    with b.function("reserve", [PTR, I64], PTR) as (workspace, size):
        b.leave(b.call("grow", PTR, workspace, Fields(b, Workspace, workspace).address("scratch"), size))
    with b.function("free_workspace", [PTR]) as (capsule,):
        workspace = b.call("jitnb_PyCapsule_GetPointer", PTR, capsule, _null(b))
        _free_blocks(b, Fields(b, Workspace, workspace), above=0)
        b.call("jitnb_PyMem_RawFree", VOID, workspace)
    with b.function("fill", [PTR, PTR, I64], PTR) as (record, arguments, count):
        _fill(b, record, arguments, count)
    with b.function("execute", [PTR, I64], PTR) as (records, length):
        _execute(b, records, length)
    with b.function("jitnb_launch", [PTR, PTR, I64], PTR, exported=True) as (owner, arguments, count):
        record, length = _prepared(b, owner, arguments, count)
        b.leave(b.call("execute", PTR, record, length))
    with b.function("jitnb_prepare", [PTR, PTR, I64], PTR, exported=True) as (owner, arguments, count):
        record, length = _prepared(b, owner, arguments, count)
        b.leave(b.call("jitnb_PyByteArray_FromStringAndSize", PTR, record, length * 8))
    with b.function("jitnb_launch_all", [PTR, PTR], PTR, exported=True) as (_, records):
        length = b.call("jitnb_PyByteArray_Size", I64, records) // 8
        b.leave(b.call("execute", PTR, b.call("jitnb_PyByteArray_AsString", PTR, records), length))
    with b.function("jitnb_recall", [PTR, PTR], PTR, exported=True) as (none, table):
        _recall(b, none, table)
    return b.text()


def _recall(b: IrBuilder, none: Register, table: Register) -> None:
    """Checks a seal, which `capture/running/seals.py` describes. It stops at the first word that differs."""
    with b.when(b.compare("ne", table, none)):
        start = b.call("jitnb_PyBytes_AsString", PTR, table)
        words, objects = b.load(I64, start), b.load(I64, start, 1)
        found = b.call("jitnb_PyTuple_New", PTR, objects)  # first, since it may start a collection
        with b.when(b.compare("eq", found, 0), likely=False):
            b.leave(found)
        with b.loop(2, words * 2 + 2, 2) as at:
            now, before = b.load(I64, b.load(PTR, start, at)), b.load(I64, start, at + 1)
            with b.when(b.compare("ne", now, before), likely=False):
                b.call("jitnb_Py_DecRef", VOID, found)
                b.call("jitnb_Py_IncRef", VOID, none)
                b.leave(none)
        with b.loop(0, objects) as position:
            value = b.load(PTR, start, words * 2 + 2 + position)
            b.call("jitnb_Py_IncRef", VOID, value)
            b.call("jitnb_PyTuple_SetItem", I32, found, position, value)
        b.leave(found)
    b.call("jitnb_Py_IncRef", VOID, none)
    b.leave(none)


def _prepared(b: IrBuilder, owner: Register, arguments: Register, count: Register) -> tuple[Register, Register]:
    """A record on the stack, and its length in words."""
    # `owner` is a tuple that keeps the code and the table alive. Its first item is the table's address.
    address = b.call("jitnb_PyLong_AsVoidPtr", PTR, b.call("jitnb_PyTuple_GetItem", PTR, owner, 0))
    length = _record_length(Fields(b, RunTable, address))
    record = b.emit(PTR, f"alloca i64, {length}")
    b.store(address, record)
    with b.when(b.compare("eq", b.call("fill", PTR, record, arguments, count), 0), likely=False):
        b.leave(_null(b))
    return record, length


def _record_length(table: Fields) -> Register:
    return table["tensors"] + table["integers"] + table["floats"] + table["sizes"] + (1 + FIRST_ARGUMENT_SLOT)


def _fill(b: IrBuilder, record: Register, arguments: Register, count: Register) -> None:
    """Gives null if it has raised."""
    table, slots = Fields(b, RunTable, b.load(PTR, record)), b.offset(record, I64, 1)
    environment = Fields(b, Environment, table["environment"])
    with b.when(b.compare("ne", count, table["tensors"] + table["integers"] + table["floats"])):
        _raise(b, environment["type_error"], environment["count_message"])
    b.store(b.constant(0, I64), slots, ZERO_SLOT)
    _unpack(b, table, environment, arguments, count, b.offset(slots, I64, FIRST_ARGUMENT_SLOT))
    cursor = b.variable(table["words"])
    with b.loop(0, table["sizes"]) as size:
        x, y, z = (_term(b, cursor, slots) for _ in range(3))
        product = _unless_overflowing(b, environment, "smul", x, y)
        b.store(_unless_overflowing(b, environment, "sadd", product, z), slots, count + FIRST_ARGUMENT_SLOT + size)
    b.leave(record)


def _execute(b: IrBuilder, records: Register, length: Register) -> None:
    environment = Fields(b, Environment, Fields(b, RunTable, b.load(PTR, records))["environment"])
    position, may_use_threads, widest = b.variable(0), b.variable(0), b.variable(0)
    with b.repeat() as until:
        until(position.value >= length)
        table = Fields(b, RunTable, b.load(PTR, records, position.value))
        may_use_threads.value |= table["may_use_threads"]
        widest.value = b.maximum(widest.value, table["widest_frame"])
        position.value += _record_length(table)
    frame, threads = b.emit(PTR, f"alloca i64, {widest.value + 1}"), b.variable(1)
    with b.when((may_use_threads.value & environment["has_threads"]) > 0):
        wanted = _take_integer(b, b.call("jitnb_PyObject_CallNoArgs", PTR, environment["get_num_threads"]))
        threads.value = b.minimum(wanted, MAX_THREADS)

    # From here on only `poll` runs Python code, so nothing else can be using this thread's workspace.
    workspace = _workspace(b, environment)
    context = Fields(b, StepContext, workspace.pointer)
    context["threads"], context["failure"] = threads.value, 0
    context["interrupted"], workspace["main_thread"] = 0, environment["main_thread"]
    b.store(workspace.pointer, frame)
    schedule_check(b, workspace, ticks(b))
    position.value, past_first_write = 0, b.variable(0)
    with b.repeat() as until:
        until((position.value >= length) | ((context["failure"] | context["interrupted"]) > 0))
        table = Fields(b, RunTable, b.load(PTR, records, position.value))
        slots = b.offset(records, I64, position.value + 1)
        cursor = b.variable(b.offset(table["words"], I64, table["sizes"] * _WORDS_OF_A_SIZE))
        arena = b.call("grow", PTR, workspace.pointer, workspace.address("arena"), _term(b, cursor, slots))
        b.store(arena, slots, ARENA_SLOT)
        past_first_write.value = _run_steps(b, table, workspace, cursor, slots, frame) - 1 - table["first_write"]
        position.value += _record_length(table)
    b.call("disband", VOID, workspace.pointer)
    _free_blocks(b, workspace, above=_LARGEST_KEPT_BLOCK)

    with b.when(context["interrupted"] > 0):  # the handler's exception is set
        b.leave(_null(b))
    with b.when(b.compare("eq", context["failure"], OUT_OF_MEMORY), likely=False):
        # A step asks for its memory before it writes anything, so only the steps before the last one count.
        error = b.select(past_first_write.value > 0, environment["failed_after_write"], environment["kernel_error"])
        _raise(b, error, environment["too_large_message"])
    with b.when(context["failure"] > 0):
        _raise(b, environment["kernel_error"], environment["check_message"])
    b.call("jitnb_Py_IncRef", VOID, environment["none"])
    b.leave(environment["none"])


def _unpack(
    b: IrBuilder, table: Fields, environment: Fields, arguments: Register, count: Register, slots: Register
) -> None:
    first_integer = table["tensors"]
    first_float = first_integer + table["integers"]
    with b.loop(0, first_integer) as i:
        tensor = b.load(PTR, arguments, i)
        address = _take_integer(b, b.call("jitnb_PyObject_CallOneArg", PTR, environment["data_ptr"], tensor))
        b.store(address, slots, i)
        # An empty tensor has no address. Neither have autograd's implicit zeros, nor a tensor whose storage was freed.
        with b.when(b.compare("eq", address, 0), likely=False):
            elements = _take_integer(b, b.call("jitnb_PyObject_CallOneArg", PTR, environment["numel"], tensor))
            with b.when(elements > 0):
                _raise(b, environment["kernel_error"], environment["no_memory_message"])
    with b.when(first_integer < count):
        overflow = b.stack(I32, 1)
        with b.loop(first_integer, first_float) as i:
            b.store(b.call("jitnb_PyLong_AsLongLongAndOverflow", I64, b.load(PTR, arguments, i), overflow), slots, i)
            _refuse_as_too_large(b, environment, b.compare("ne", b.load(I32, overflow), 0))
        with b.loop(first_float, count) as i:
            b.store(b.call("jitnb_PyFloat_AsDouble", F64, b.load(PTR, arguments, i)), slots, i)
        with b.when(b.compare("ne", b.call("jitnb_PyErr_Occurred", PTR), 0)):
            b.leave(_null(b))


def _unless_overflowing(b: IrBuilder, environment: Fields, operation: str, left: Register, right: Register) -> Register:
    pair = b.call(f"llvm.{operation}.with.overflow.i64", Type("{i64, i1}"), left, right)
    _refuse_as_too_large(b, environment, b.emit(BOOL, f"extractvalue {pair}, 1"))
    return b.emit(I64, f"extractvalue {pair}, 0")


def _refuse_as_too_large(b: IrBuilder, environment: Fields, condition: Register) -> None:
    with b.when(condition, likely=False):
        _raise(b, environment["kernel_error"], environment["too_large_message"])


def _run_steps(
    b: IrBuilder, table: Fields, workspace: Fields, cursor: StackVariable, slots: Register, frame: Register
) -> Register:
    """Gives the number of steps that were started."""
    context = Fields(b, StepContext, workspace.pointer)
    step, started = b.variable(0), b.variable(ticks(b))
    with b.repeat() as until:
        until((step.value >= table["steps"]) | ((context["failure"] | context["interrupted"]) > 0))
        with b.when(started.value >= workspace["next_check"], likely=False):
            workspace["holds_signals"] = 0
            b.call("poll", VOID, workspace.pointer)
        until(context["interrupted"] > 0)
        function, count = b.load(PTR, cursor.value), b.load(I64, cursor.value, 2)
        workspace["holds_signals"] = b.load(I64, cursor.value, 1)
        cursor.value = b.offset(cursor.value, I64, 3)
        with b.loop(0, count) as position:
            b.store(_term(b, cursor, slots), frame, position + 1)
        b.call(function, VOID, frame)
        now, clock = ticks(b), b.offset(table["clocks"], I64, step.value * 2)
        atomic_add(b, clock, 1)
        atomic_add(b, b.offset(clock, I64, 1), b.maximum(now - started.value, 0))
        step.value, started.value = step.value + 1, now
    return step.value


def _term(b: IrBuilder, cursor: StackVariable, slots: Register) -> Register:
    first, second, constant = (b.load(I64, cursor.value, position) for position in range(3))
    cursor.value = b.offset(cursor.value, I64, 3)
    return b.load(I64, slots, first) + b.load(I64, slots, second) + constant


def _workspace(b: IrBuilder, environment: Fields) -> Fields:
    """The calling thread's. It lives in CPython's dictionary for that thread, and so is freed when the thread ends."""
    owner, key = b.call("jitnb_PyThreadState_GetDict", PTR), environment["workspace_key"]
    capsule = b.variable(b.call("jitnb_PyDict_GetItem", PTR, owner, key))
    with b.when(b.compare("eq", capsule.value, 0), likely=False):
        context = Fields(b, StepContext, b.call("jitnb_PyMem_RawCalloc", PTR, 1, ctypes.sizeof(Workspace)))
        capsule.value = b.call(
            "jitnb_PyCapsule_New", PTR, context.pointer, _null(b), Register(b, PTR, "@free_workspace")
        )
        with b.when(b.compare("eq", capsule.value, 0)):
            b.leave(_null(b))
        context["parallel"], context["reserve"] = Register(b, PTR, "@parallel"), Register(b, PTR, "@reserve")
        context["poll"] = Register(b, PTR, "@poll")
        Fields(b, Workspace, context.pointer)["key"] = key
        status = b.call("jitnb_PyDict_SetItem", I8, owner, key, capsule.value)
        b.call("jitnb_Py_DecRef", VOID, capsule.value)
        with b.when(status < 0):
            b.leave(_null(b))
    return Fields(b, Workspace, b.call("jitnb_PyCapsule_GetPointer", PTR, capsule.value, _null(b)))


def _grow(b: IrBuilder, context: Fields, block: Fields, size: Register) -> None:
    """Gives `size` bytes at a multiple of 64, or null. What the block held is lost."""
    has_huge_pages = "linux" in b.machine.triple

    def alignment(capacity: Register) -> Register:
        return b.select(capacity > _WORTH_A_HUGE_PAGE, HUGE_PAGE if has_huge_pages else 64, 64)

    def start() -> Register:
        unit = alignment(block["capacity"])
        return b.convert("inttoptr", (b.convert("ptrtoint", block["allocation"], I64) + unit - 1) & -unit, PTR)

    with b.when(size >= block["capacity"], likely=False):
        b.call("jitnb_PyMem_RawFree", VOID, block["allocation"])
        unit = alignment(size + 1)
        block["allocation"], block["capacity"] = b.call("jitnb_PyMem_RawMalloc", PTR, size + 2 * unit), size + 1
        with b.when(b.compare("eq", block["allocation"], 0)):
            block["capacity"], context["failure"] = 0, OUT_OF_MEMORY
            b.leave(_null(b))
        if has_huge_pages:
            with b.when(unit > 64):
                b.call("jitnb_madvise", I32, start(), (size + unit) & -unit, b.constant(_MADV_HUGEPAGE, I32))
    b.leave(start())


def _free_blocks(b: IrBuilder, workspace: Fields, above: int) -> None:
    for name in ("arena", "scratch"):
        block = Fields(b, MemoryBlock, workspace.address(name))
        with b.when(block["capacity"] > above, likely=False):
            b.call("jitnb_PyMem_RawFree", VOID, block["allocation"])
            block["allocation"], block["capacity"] = 0, 0


def _take_integer(b: IrBuilder, result: Register) -> Register:
    """The value of the int that a call of Python gave. If the call raised, so does the launcher."""
    with b.when(b.compare("eq", result, 0), likely=False):
        b.leave(_null(b))
    value = b.convert("ptrtoint", b.call("jitnb_PyLong_AsVoidPtr", PTR, result), I64)
    b.call("jitnb_Py_DecRef", VOID, result)
    return value


def _raise(b: IrBuilder, error: Register, message: Register) -> None:
    b.call("jitnb_PyErr_SetObject", VOID, error, message)
    b.leave(_null(b))


def _null(b: IrBuilder) -> Register:
    return b.constant(0, PTR)
