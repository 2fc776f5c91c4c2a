"""Prepares the launches that perform a kernel at given sizes. Only the addresses are left to fill in."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from jitnb.backends.triton.devices import Device, Launcher
from jitnb.backends.triton.source import KernelSource
from jitnb.backends.triton.tiling import Tiling
from jitnb.deferred import sympy
from jitnb.loops.ir import Buffer, Size
from jitnb.loops.sizes import Hints, ceil_div, estimate

ALIGNMENT = 128  # bytes: a cache line of the GPU

Slot: TypeAlias = Buffer | sympy.Symbol  # something that has an address or a value only at run time


@dataclass(frozen=True)
class Launch:
    launcher: Launcher
    programs: int
    places: tuple[int, ...]  # where each of its arguments is, in the list of all the slots' values


def launches_of(
    source: KernelSource,
    tiling: Tiling,
    sizes: Hints,
    misaligned: Collection[Buffer],
    slots: Mapping[Slot, int],
    device: Device,
) -> list[Launch]:
    launches = []
    for function in source.functions if tiling.programs else ():
        launcher = device.load(source.request(function, tiling, sizes, misaligned))
        places = tuple(slots[slot] for slot in (*function.pointers, *function.integers, *function.floats))
        launches.append(Launch(launcher, function.programs(tiling), places))
    return launches


def perform(launches: Sequence[Launch], values: Sequence[int | float]) -> None:
    for launch in launches:
        launch.launcher(launch.programs, [values[place] for place in launch.places])


def bytes_of(buffer: Buffer, sizes: Hints, copies: int = 1) -> int:
    return round_up(buffer.length * copies * buffer.dtype.itemsize, sizes)


def round_up(size: Size, sizes: Hints) -> int:
    return ceil_div(estimate(size, sizes), ALIGNMENT) * ALIGNMENT
