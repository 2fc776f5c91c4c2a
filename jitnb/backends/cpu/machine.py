"""The processor that code is generated for, as plain data: the host, or the host less some features."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
import torch

# Each generation of x86 vector instructions -> LLVM's generic processor for it, and the features that we ask about.
_X86_LEVELS = {
    "sse2": ("x86-64", ("sse2",)),
    "sse4": ("x86-64-v2", ("sse2", "sse4.1")),
    "avx2": ("x86-64-v3", ("sse2", "sse4.1", "avx", "avx2", "fma", "f16c")),
}


@dataclass(frozen=True)
class Processor:
    triple: str
    cpu: str
    features: frozenset[str]
    absent: frozenset[str] = frozenset()  # what `cpu` usually has and this one lacks, as in a virtual machine
    l1_bytes: int = 32 << 10  # of data, for one core
    l2_bytes: int = 512 << 10

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512bw", "avx512dq", "avx512vl", "bmi2"} <= self.features

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.is_x86 and not self.has_avx512 else 32

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    def multiplies(self, half: torch.dtype) -> bool:
        """Whether it may have instructions for products of this type, which oneDNN uses and our routines do not."""
        own = {"avx512bf16", "amx-bf16"} if half == torch.bfloat16 else {"avx512fp16", "amx-fp16"}
        return not self.is_x86 or not self.features.isdisjoint(own)

    @property
    def feature_string(self) -> str:
        return ",".join([f"+{name}" for name in sorted(self.features)] + [f"-{name}" for name in sorted(self.absent)])


@functools.cache
def host_machine() -> Processor:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name then implies them
        features = {}
    present = frozenset(name for name, enabled in features.items() if enabled)
    machine = Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), present, frozenset(features) - present)
    return dataclasses.replace(
        machine, l1_bytes=_cache_bytes(0) or machine.l1_bytes, l2_bytes=_cache_bytes(2) or machine.l2_bytes
    )


def narrowed(machine: Processor, level: str) -> Processor:
    """An x86 `machine` with nothing newer than `level`: "sse2", "sse4" or "avx2"."""
    cpu, features = _X86_LEVELS[level]
    if not machine.features.issuperset(features):
        raise ValueError(f"this processor ({machine.cpu}) cannot run {level} code")
    return dataclasses.replace(machine, cpu=cpu, features=frozenset(features), absent=frozenset())


def _cache_bytes(index: int) -> int | None:
    try:
        return int(Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text().strip()[:-1]) << 10
    except (OSError, ValueError):
        return None
