"""Compiles LLVM IR text to machine code, and loads that into this process. No other module drives LLVM."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from jitnb.backends.cpu.machine import Processor
from jitnb.disk import DiskCache
from jitnb.forks import forks_put_off
from jitnb.loops.target import MissingCode
from jitnb.options import cache_directory

_PIPELINE_VERSION = 3  # of how `_optimised` and `_target_machine` treat a text; part of every cache key
_MOST_THREADS = 8
_IS_LLVM_15 = llvm.llvm_version_info < (16,)  # llvmlite 0.44: typed pointers by default, and the old pass manager
_IDLE: dict[tuple[Processor, bool], list[llvm.TargetMachine]] = {}
_STARTED_EARLY: dict[str, Future[bytes]] = {}
if hasattr(os, "register_at_fork"):  # a child has no thread to finish them
    os.register_at_fork(after_in_child=_STARTED_EARLY.clear)


class Compilation:
    """Compiles modules on other threads while its caller writes the next ones. Use it in a `with` statement."""

    def __init__(self, machine: Processor) -> None:
        self._machine = machine
        self._cache = DiskCache(cache_directory() / "cpu")
        helpers = min(os.cpu_count() or 1, _MOST_THREADS) - 1  # one core is the caller's
        self._pool = ThreadPoolExecutor(max(helpers, 1), "jitnb-llvm")
        self._jobs: dict[str, Callable[[], bytes]] = {}  # what the pool was given, in case the caller gets to it first
        self._code: dict[str, bytes | Future[bytes]] = {}

    def __enter__(self) -> Compilation:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add(self, identity: str, make_text: Callable[[], str] | None = None, optimises: bool = True) -> str:
        """Start on a module. Gives its name, which is also the new name of its function `step`, if it has one.

        `identity` is the module's text, or else something that determines the text that `make_text` would give.
        """
        name = name_for(identity, self._machine, optimises)
        if name not in self._code:
            code = self._cache.read(name) or _STARTED_EARLY.pop(name, None)
            self._code[name] = code or self._start(name, make_text() if make_text else identity, optimises)
        return name

    def start_early(self, text: str) -> None:
        """Compile a module that a later `Compilation` will add, without waiting for it. That ends this one."""
        if isinstance(code := self._code[name := self.add(text)], Future):
            _STARTED_EARLY[name] = code
        self._pool.shutdown(wait=False)

    def load(self, names: Iterable[str]) -> Library:
        """Modules that `add` gave these names to, in this process or another. Raises `MissingCode`."""
        while self._jobs:  # the pool starts on the oldest, and the caller on the newest
            name, job = self._jobs.popitem()
            if isinstance(code := self._code[name], Future) and code.cancel():
                self._code[name] = code = job()
                self._cache.write(name, code)
        return Library([self._finished(name) for name in dict.fromkeys(names)], self._machine)

    def _finished(self, name: str) -> bytes:
        # The other threads write no files, since after each system call they would wait for the interpreter's lock.
        if (code := self._code.get(name) or self._cache.read(name)) is None:
            raise MissingCode(name)
        if isinstance(code, Future):
            code = self._code[name] = code.result()
            self._cache.write(name, code)
        return code

    def _start(self, name: str, text: str, optimises: bool) -> Future[bytes]:
        module = _optimised(text.replace("@step(", f"@{name}("), self._machine)

        def finish() -> bytes:
            with forks_put_off():
                return _emit(module, self._machine, optimises, as_object=True)

        self._jobs[name] = finish
        try:
            return self._pool.submit(finish)
        except RuntimeError:  # no thread can be started, as when Python is exiting
            (done := Future[bytes]()).set_result(finish())
            return done


class Library:
    """Object code in executable memory, which is freed with this object."""

    def __init__(self, codes: list[bytes], machine: Processor) -> None:
        empty = llvm.parse_assembly("")
        empty.triple = machine.triple
        self._engine = llvm.create_mcjit_compiler(empty, _target_machine(machine))
        for code in codes:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return self._engine.get_function_address(symbol)


def name_for(identity: str, machine: Processor, optimises: bool = True) -> str:
    versions = (_PIPELINE_VERSION, optimises, llvmlite.__version__, llvm.llvm_version_info)
    described = f"{versions} {machine.triple} {machine.cpu} {machine.feature_string}\n{identity}"
    return "step_" + hashlib.sha256(described.encode()).hexdigest()[:40]


def provide_symbol(name: str, address: int) -> None:
    llvm.add_symbol(name, address)


def assembly(text: str, machine: Processor, optimises: bool = True) -> str:
    return _emit(_optimised(text, machine), machine, optimises, as_object=False).decode()


def _optimised(text: str, machine: Processor) -> llvm.ModuleRef:
    """The text is already vectorised, unrolled and hoisted, so all that is left is to keep variables in registers."""
    # A context of its own lets another thread work on the module, and takes its constants along when it goes.
    context = llvm.ContextRef(ffi.lib.LLVMPY_ContextCreate(True)) if _IS_LLVM_15 else llvm.create_context()
    module, target = llvm.parse_assembly(text, context), _machine_for_passes(machine)
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_module_pass_manager() if _IS_LLVM_15 else llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    if _IS_LLVM_15:
        passes.add_cfg_simplification_pass()
        passes.run(module)
    else:
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return module


def _emit(module: llvm.ModuleRef, machine: Processor, optimises: bool, as_object: bool) -> bytes:
    """Generate machine code, which is most of a compilation's time, and dispose of the module."""
    with module, _idle_target_machine(machine, optimises) as target, ffi.OutputString() as error:
        buffer = _emit_without_lock()(target, module, as_object, error)
        if not buffer:
            raise RuntimeError(f"LLVM could not generate code: {error}")
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code


@contextmanager
def _idle_target_machine(machine: Processor, optimises: bool) -> Iterator[llvm.TargetMachine]:
    """One that no other thread is using. They are kept, since each fills large tables when it is first used."""
    idle = _IDLE.setdefault((machine, optimises), [])
    try:
        target = idle.pop()
    except IndexError:
        target = _target_machine(machine, optimises)
    yield target
    idle.append(target)


@functools.cache
def _emit_without_lock() -> Any:
    """llvmlite holds one lock around every call. LLVM needs none here: each call has its own context and target."""
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    return getattr(locked, "_cfn", locked)


def _target_machine(machine: Processor, optimises: bool = True) -> llvm.TargetMachine:
    _initialise()
    target = llvm.Target.from_triple(machine.triple)
    # On x86, LLVM maps each section wherever there is room, and with the small code model it aborts the process when
    # code and constants land over 2 GB apart. On AArch64, llvmlite's own memory manager keeps them together. But there
    # a direct call reaches only 128 MB, and LLVM's loader extends that for ELF alone: Mach-O must call through a table.
    reloc = "static" if machine.is_x86 else "pic"
    model = "large" if machine.is_x86 or "-apple-" in machine.triple else "small"
    return target.create_target_machine(
        machine.cpu, machine.feature_string, opt=2 if optimises else 0, reloc=reloc, codemodel=model, jit=True
    )


_machine_for_passes = functools.cache(_target_machine)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
