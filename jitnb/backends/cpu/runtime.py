"""Loads the launcher, and wraps each run as a Python built-in function with a clock for each step."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MappingProxyType
from typing import Any, NamedTuple

import torch

from jitnb.backends.cpu.launcher import ARENA_SLOT, FIRST_ARGUMENT_SLOT, ZERO_SLOT, Environment, RunTable, launcher_text
from jitnb.backends.cpu.machine import host_machine
from jitnb.backends.cpu.native import Compilation, name_for, provide_symbol
from jitnb.backends.cpu.openmp import find_pool
from jitnb.backends.cpu.team import Workspace
from jitnb.deferred import sympy
from jitnb.disk import DiskCache
from jitnb.errors import FailedAfterWrite, KernelError
from jitnb.graphs.contracts import RowOrder, RunForMany
from jitnb.loading import SOURCE_HASH
from jitnb.loops.ir import Buffer, Size
from jitnb.loops.target import MOST_POINTS, TOO_LARGE, Run
from jitnb.options import cache_directory
from jitnb.torch_private import TensorBase

_LARGEST_WORD = (1 << 63) - 1
_METH_O, _METH_FASTCALL = 0x08, 0x80
_FORKED_WITHOUT_EXEC = 0x40
_WORKSPACE_KEY = "jitnb.workspace"

Clock = Callable[[], tuple[int, float]]


class SharedCode(NamedTuple):
    """The machine code of a `SharedFunction`."""

    name: str


class StepCode(NamedTuple):
    """All that it takes to load a step, in this process or a later one."""

    name: str  # of its module, in the disk cache too
    arguments: list[Buffer | sympy.Symbol | SharedCode]
    may_use_threads: bool
    is_optimised: bool
    shifts: dict[int, int]  # as in `NativeStep`


class NativeStep(NamedTuple):
    address: int
    arguments: Sequence[Buffer | sympy.Symbol | int]  # an int is the address of a shared function
    may_use_threads: bool
    shifts: Mapping[int, int] = MappingProxyType({})  # the position of a buffer -> bytes to add to its address


class _Owner(NamedTuple):
    """The `self` of a launcher, which reads only the first item."""

    table: int
    kept_alive: object
    run: Run
    steps: Sequence[NativeStep]
    repeats: list[list[Clock]]  # of each step, in launches for many rows


class _Term(NamedTuple):
    first: int = ZERO_SLOT
    second: int = ZERO_SLOT
    constant: int = 0


class _MethodDefinition(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


class _Runtime:
    """The launcher, loaded and linked to CPython and to PyTorch's OpenMP library."""

    def __init__(self) -> None:
        pool, text = find_pool(), _launcher_text()
        for name in set(re.findall(r"declare \S+ @jitnb_(\w+)", text)):
            function = pool.functions[name] if pool and name in pool.functions else ctypes.pythonapi[name]
            provide_symbol(f"jitnb_{name}", ctypes.cast(function, ctypes.c_void_p).value or 0)
        with Compilation(host_machine()) as compilation:
            self._library = compilation.load([compilation.add(text)])
        conventions = {"launch": _METH_FASTCALL, "prepare": _METH_FASTCALL, "launch_all": _METH_O, "recall": _METH_O}
        self._methods = {
            name: _MethodDefinition(name.encode(), self._library.address(f"jitnb_{name}"), flags, None)
            for name, flags in conventions.items()
        }
        self.environment = Environment(
            data_ptr=TensorBase.data_ptr,
            numel=TensorBase.numel,
            get_num_threads=torch.get_num_threads,
            none=None,
            workspace_key=_WORKSPACE_KEY,
            kernel_error=KernelError,
            failed_after_write=FailedAfterWrite,
            check_message="a kernel met an index out of range, a zero divisor or another value that it must refuse",
            type_error=TypeError,
            count_message="a run was launched with the wrong number of arguments",
            no_memory_message="a kernel was given a tensor that has elements but no memory",
            too_large_message=TOO_LARGE,
            main_thread=threading.main_thread().ident,
            has_threads=pool is not None and not _was_forked(),
        )
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._adapt_to_fork)
        self._ticks = ctypes.PYFUNCTYPE(ctypes.c_int64)(self._library.address("jitnb_ticks"))
        self._first_reading = self._ticks(), time.perf_counter()

    def builtin(self, name: str, owner: object = None) -> Any:
        new = _python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        return new(ctypes.addressof(self._methods[name]), ctypes.py_object(owner), None)

    def _adapt_to_fork(self) -> None:
        self.environment.main_thread = threading.get_ident()  # the thread that forks is the child's main one
        self.environment.has_threads = 0  # OpenMP's threads do not survive, and it would wait for them for ever

    def seconds(self, ticks: int) -> float:
        """The processor's counter runs at a steady rate, which is measured over the time since we started."""
        first_ticks, first_seconds = self._first_reading
        return ticks * (time.perf_counter() - first_seconds) / max(self._ticks() - first_ticks, 1)


load_runtime = functools.cache(_Runtime)


@functools.cache
def start_on_launcher() -> None:
    """Every program needs the launcher, so LLVM may compile it while the rest of jitnb is imported."""
    with contextlib.suppress(RuntimeError):  # the first program meets the same error, and reports it
        Compilation(host_machine()).start_early(_launcher_text())


def _launcher_text() -> str:
    """Writing it takes longer than loading a model's code does, so the text is kept on disk too."""
    machine, interface = host_machine(), (pool := find_pool()) and pool.interface
    disk = DiskCache(cache_directory() / "cpu")
    key = "launcher_" + name_for(f"{SOURCE_HASH} {interface} {sys.version}", machine)
    if (stored := disk.read(key)) is None:
        disk.write(key, stored := launcher_text(machine, interface).encode())
    return stored.decode()


def load_recall() -> Callable[[bytes | None], tuple[object, ...] | None]:
    return load_runtime().builtin("recall")


@functools.cache
def load_launch_all() -> Callable[[bytearray], None]:
    return load_runtime().builtin("launch_all")


def _was_forked() -> bool:
    """Whether this process is a fork of one that may have started OpenMP's threads. Only Linux tells."""
    if sys.platform != "linux":
        return False
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, IndexError, ValueError):
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC)


def arena_bytes() -> int:
    """The working memory that the calling thread holds between runs."""
    capsule = _thread_dictionary().get(_WORKSPACE_KEY)
    if capsule is None:
        return 0
    unwrap = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    workspace = Workspace.from_address(unwrap(capsule, None))
    return workspace.arena.capacity + workspace.scratch.capacity


def release_memory() -> None:
    """Free the calling thread's working memory. Its next run takes as much as that run needs."""
    _thread_dictionary().pop(_WORKSPACE_KEY, None)


def _thread_dictionary() -> dict[str, object]:
    return ctypes.cast(_python_api("PyThreadState_GetDict", ctypes.c_void_p)(), ctypes.py_object).value


def _python_api(name: str, returns: Any, *parameters: Any) -> Any:
    """A prototype of our own, since those on `ctypes.pythonapi` are shared with every other library."""
    return ctypes.PYFUNCTYPE(returns, *parameters)((name, ctypes.pythonapi))


def make_launch(run: Run, steps: Sequence[NativeStep], code: object) -> tuple[Callable[..., None], list[Clock]]:
    """`launch(*tensors, *integers, *floats)`, which keeps `code` alive, and a clock for each step, which does not."""
    runtime, terms = load_runtime(), _Terms(run)
    words = list(terms.of_size(run.arena_bytes))
    for count in run.counts:
        terms.require_below(count, MOST_POINTS)
    for original, step in zip(run.steps, steps, strict=True):
        words += [step.address, original in run.indivisible, len(step.arguments)]
        for position, term in enumerate(map(terms.of_argument, step.arguments)):
            words += term.first, term.second, term.constant + step.shifts.get(position, 0)
    words[:0] = [word for size in terms.sizes for term in size for word in term]
    table, clocks = (ctypes.c_int64 * len(words))(*words), (ctypes.c_int64 * (2 * len(steps)))()
    plan = RunTable(
        tensors=len(run.tensors),
        integers=len(run.integers),
        floats=len(run.floats),
        sizes=len(terms.sizes),
        steps=len(steps),
        widest_frame=max((len(step.arguments) for step in steps), default=0),
        may_use_threads=any(step.may_use_threads for step in steps),
        first_write=next((n for n, step in enumerate(run.steps) if step in run.indivisible), len(steps)),
        environment=ctypes.addressof(runtime.environment),
        words=ctypes.addressof(table),
        clocks=ctypes.addressof(clocks),
    )
    owner = _Owner(ctypes.addressof(plan), (plan, table, clocks, code, runtime), run, steps, [[] for _ in steps])
    launch = runtime.builtin("launch", owner)
    return launch, [functools.partial(_read_clock, clocks, *each) for each in enumerate(owner.repeats)]


def _read_clock(clocks: Any, step: int, repeats: list[Clock]) -> tuple[int, float]:
    own = clocks[2 * step], load_runtime().seconds(clocks[2 * step + 1])
    return functools.reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), (clock() for clock in repeats), own)


def with_launches_given_to(function: Any, take: Callable[..., None]) -> Any:
    """A copy of a driver, or of a generated function that calls one, with `take(prepare, *arguments)` for each launch.

    None if it leads to no launch.
    """
    if type(function) is BuiltinFunctionType and type(function.__self__) is _Owner:
        return functools.partial(take, load_runtime().builtin("prepare", function.__self__))
    if type(function) is not FunctionType or not function.__code__.co_filename.startswith("<jitnb "):
        return None
    scope = function.__globals__
    copies = {name: copy for name, each in scope.items() if (copy := with_launches_given_to(each, take))}
    return FunctionType(function.__code__, scope | copies) if copies else None


def launch_for_rows(launch: object, order: RowOrder) -> RunForMany | None:
    """The same steps for each of many rows, as one longer table. None for another target's launcher."""
    owner = getattr(launch, "__self__", None)
    if type(owner) is not _Owner or not isinstance(owner.run.arena_bytes, int):
        return None
    run = owner.run

    @functools.cache
    def launcher(count: int) -> Callable[..., None]:
        tensors: tuple[Any, ...] = tuple(object() for _ in range(count * order.width))
        lengths, floats = (tuple(sympy.Dummy() for _ in range(size)) for size in (count, order.floats))
        steps = []
        for row in range(count):
            passed = [tensors[row * order.width + each] for each in order.tensors]
            passed += [lengths[row], *(floats[each] for each in order.numbers)]
            own = dict(zip((*run.tensors, *run.integers, *run.floats), passed, strict=True))
            steps += [step._replace(arguments=[own.get(x, x) for x in step.arguments]) for step in owner.steps]
        whole = replace(run, steps=run.steps * count, tensors=tensors, integers=lengths, floats=floats, counts=())
        launch, clocks = make_launch(whole, steps, owner)
        for position, repeats in enumerate(owner.repeats):
            repeats += clocks[position :: len(run.steps)]
        return launch

    return lambda tensors, lengths, numbers: launcher(len(lengths))(*tensors, *lengths, *numbers)


class _Terms:
    """Says where the launcher finds each argument of a step, in the terms of `RunTable`."""

    def __init__(self, run: Run) -> None:
        passed = [*run.tensors, *run.integers, *run.floats]
        self._known = {key: _Term(FIRST_ARGUMENT_SLOT + position) for position, key in enumerate(passed)}
        self._first_size = FIRST_ARGUMENT_SLOT + len(passed)
        self._arena = run.arena
        self.sizes: list[tuple[_Term, _Term, _Term]] = []

    def of_argument(self, argument: Buffer | sympy.Symbol | int) -> _Term:
        if isinstance(argument, int):
            return _Term(constant=argument)
        if argument in self._arena:
            return self.of_size(self._arena[argument])._replace(second=ARENA_SLOT)
        return self._known[argument]

    def require_below(self, size: Size, limit: int) -> None:
        """Add a product that overflows otherwise. `limit` is a power of two."""
        self.sizes.append((self.of_size(size), _Term(constant=(_LARGEST_WORD + 1) // limit), _Term()))

    def of_size(self, size: Size) -> _Term:
        if isinstance(size, int) or size.is_Integer:
            return _Term(constant=min(int(size), _LARGEST_WORD))  # no allocation of either size can succeed
        if size not in self._known:
            if size.is_Symbol:
                raise KeyError(f"the run is not given the size {size}")
            result, *others = map(self.of_size, [size.base] * int(size.exp) if size.is_Pow else size.args)
            for other in others:
                self.sizes.append((result, _Term(constant=1), other) if size.is_Add else (result, other, _Term()))
                result = _Term(self._first_size + len(self.sizes) - 1)
            self._known[size] = result
        return self._known[size]
