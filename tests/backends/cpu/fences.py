"""Tensors that lie against a page which cannot be touched, so that code which strays past one crashes."""

import ctypes
import mmap
import sys

import torch

_PAGE_NOACCESS = 1


def fenced(count, dtype, at_end=True):
    page, size = mmap.PAGESIZE, count * dtype.itemsize
    memory = mmap.mmap(-1, (size // page + 3) * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _forbid(start)
    _forbid(start + len(memory) - page)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=len(memory) - page - size if at_end else page)


def _forbid(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.CDLL("kernel32").VirtualProtect(*page, _PAGE_NOACCESS, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0
