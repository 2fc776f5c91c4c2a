"""Code for Apple silicon. LLVM picks its loader by an object's format, so AArch64 Linux can load and run it too."""

import ctypes
import dataclasses
import re

import pytest
import torch

from jitnb.backends.cpu import native, runtime
from jitnb.backends.cpu.launcher import launcher_text
from jitnb.backends.cpu.machine import Processor
from tests.backends.cpu import random_kernels
from tests.backends.cpu.by_hand import HOST
from tests.backends.cpu.routines.checking import check, new_case
from tests.backends.cpu.routines.test_machines import CASES
from tests.platforms.test_threads import another_launcher, roll_call

TRIPLE = "arm64-apple-darwin23.0.0"


def test_no_call_leaves_the_module_by_a_direct_branch():
    """Such a branch reaches 128 MB, and CPython is usually further away than that."""
    apple = Processor(TRIPLE, "apple-m1", frozenset())
    listing = native.assembly(launcher_text(apple, "gnu"), apple)
    assert "_jitnb_PyEval_SaveThread@GOTPAGE" in listing
    assert set(re.findall(r"\bbl?\s+(_\w+)", listing)) <= set(re.findall(r"^(_\w+):", listing, re.M))


@pytest.fixture
def apple(monkeypatch):
    if not HOST.triple.startswith("aarch64") or "linux" not in HOST.triple:
        pytest.skip("only AArch64 Linux can stand in for Apple silicon")

    def provide_symbol(name, address):  # on a Mac, LLVM itself takes the underscore off
        native.provide_symbol(f"_{name}", address)

    for name in ("bzero", "memcpy", "memmove", "memset"):
        provide_symbol(name, ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value)
    runtime.load_runtime()  # the one that later tests use is made for the real host
    machine = dataclasses.replace(HOST, triple=TRIPLE)
    monkeypatch.setattr(runtime, "provide_symbol", provide_symbol)
    monkeypatch.setattr(runtime, "host_machine", lambda: machine)
    with another_launcher(monkeypatch):
        yield machine


def test_the_launcher_kernels_and_routines_run(apple):
    threads = min(torch.get_num_threads(), 2)
    assert roll_call(threads, apple) == [1] * threads
    for seed in range(8):
        random_kernels.check(seed, apple)
    for make, *arguments in CASES[::2]:
        check(make(new_case(), *arguments), apple)
