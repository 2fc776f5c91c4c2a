"""Finds the entry points of PyTorch's OpenMP library. A thread pool of our own would compete with it for the cores."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path
from typing import Literal, NamedTuple

import torch

Interface = Literal["gnu", "intel"]

# The first that a library has is used. The GNU interface lets a whole run stay in one parallel region, and LLVM's
# libomp, which torch has on macOS, offers both. On Windows, libiomp5md.dll offers only Intel's.
_ENTRY_POINTS: dict[Interface, tuple[str, ...]] = {
    "gnu": ("GOMP_parallel_start", "GOMP_parallel_end", "omp_get_thread_num"),
    "intel": ("__kmpc_fork_call",),
}
NO_POOL = "this build of torch has no OpenMP threads that jitnb's kernels can use"


class Pool(NamedTuple):
    interface: Interface
    functions: dict[str, ctypes._NamedFuncPointer]  # by the names that `team.py` calls


@functools.cache
def find_pool() -> Pool | None:
    if not torch.backends.openmp.is_available():
        return None
    try:
        library = _library()
    except OSError:
        return None
    offer_core = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    for interface, names in _ENTRY_POINTS.items():
        if all(hasattr(library, name) for name in names):
            return Pool(interface, {name: library[name] for name in names} | {"sched_yield": offer_core})
    return None


def is_outnumbered() -> bool:
    """Whether ATen has several threads where generated code has one."""
    return find_pool() is None and torch.get_num_threads() > 1


def _library() -> ctypes.CDLL:
    if sys.platform == "win32":  # a bare name finds the library that torch has already loaded
        return ctypes.CDLL("libiomp5md.dll")
    # A lookup through torch's own library goes on into whichever OpenMP library it was linked with.
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / name))
