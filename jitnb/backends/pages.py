"""Huge pages for large results, as NumPy asks for its own.

malloc often hands a large tensor memory that it has just taken from the system. With 4 KB pages, the faults of the
first write then take longer than a fused kernel's own work.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable

import torch

HUGE_PAGE = 2 << 20


def is_worth_huge_pages(size: int, device: torch.device) -> bool:
    """From two huge pages up, at least one lies wholly inside."""
    return sys.platform == "linux" and device.type == "cpu" and size >= 2 * HUGE_PAGE


@functools.cache
def _madvise() -> Callable[..., int]:
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))


def on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Give a new, dense tensor back. It is only advice, which the system is free to ignore."""
    start = tensor.data_ptr()
    first, end = -(-start // HUGE_PAGE) * HUGE_PAGE, (start + tensor.nbytes) // HUGE_PAGE * HUGE_PAGE
    if first < end:
        _madvise()(first, end - first, getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL))
    return tensor
