"""LLVM IR text in; machine code, loaded into this process, out. The only module that drives LLVM."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm

from jitnb.backends.cpu.cache import DiskCache
from jitnb.backends.cpu.machine import Machine
from jitnb.options import cache_directory

_PIPELINE_VERSION = 1  # of how `_optimised` and `_target_machine` treat a text; part of every cache key


class Library:
    """Modules in executable memory, which is freed with this object."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._cache = DiskCache(cache_directory() / "cpu")
        self._engine = llvm.create_mcjit_compiler(_parse("", machine), _target_machine(machine))
        self._keys: set[str] = set()

    def add(self, identity: str, make_text: Callable[[], str] | None = None) -> str:
        """Add a module, and give the name under which its function `step`, if it has one, is found.

        `identity` is the module's text, or else something that determines the text that `make_text` would give.
        """
        key = _key(identity, self._machine)
        symbol = f"step_{key[:24]}"
        if key not in self._keys:
            self._keys.add(key)
            code = self._cache.read(key)
            if code is None:
                text = make_text() if make_text else identity
                code = object_code(text.replace("@step(", f"@{symbol}("), self._machine)
                self._cache.write(key, code)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        return symbol

    def address(self, symbol: str) -> int:
        self._engine.finalize_object()
        return self._engine.get_function_address(symbol)


def provide_symbol(name: str, address: int) -> None:
    llvm.add_symbol(name, address)


def object_code(text: str, machine: Machine) -> bytes:
    return _shared_target_machine(machine).emit_object(_optimised(text, machine))


def assembly(text: str, machine: Machine) -> str:
    return _shared_target_machine(machine).emit_assembly(_optimised(text, machine))


def _key(text: str, machine: Machine) -> str:
    versions = (_PIPELINE_VERSION, llvmlite.__version__, llvm.llvm_version_info)
    return hashlib.sha256(
        f"{versions} {machine.triple} {machine.cpu} {machine.feature_string}\n{text}".encode()
    ).hexdigest()


def _parse(text: str, machine: Machine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, llvm.create_context())  # a context keeps every constant, so none is shared
    module.triple = machine.triple
    module.data_layout = str(_shared_target_machine(machine).target_data)
    return module


def _optimised(text: str, machine: Machine) -> llvm.ModuleRef:
    """The text is already vectorised, unrolled and hoisted, so all that is left is to keep variables in registers."""
    module = _parse(text, machine)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(_shared_target_machine(machine), llvm.create_pipeline_tuning_options()))
    return module


def _target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(
        machine.cpu, machine.feature_string, opt=2, reloc="pic", codemodel="small", jit=True
    )


_shared_target_machine = functools.cache(_target_machine)  # an engine owns its machine, so it cannot have this one
