"""Autotuning: times the tilings near the heuristic's choice on this GPU, and keeps the fastest on disk.

Each choice is a file `triton-tuning/<key>.json` in the cache directory. One that cannot be read is measured again.
"""

from __future__ import annotations

import hashlib
import json
import statistics
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch

from jitnb import saving
from jitnb.backends.triton.devices import Gpu
from jitnb.backends.triton.launches import Launch, Slot, bytes_of, launches_of, perform
from jitnb.backends.triton.source import KernelSource
from jitnb.backends.triton.tiling import Blocks, Tiling, neighbours, power_of_two
from jitnb.deferred import sympy
from jitnb.loops.sizes import Hints
from jitnb.options import cache_directory

FORMAT_VERSION = 1
REPEATS = 9
FLUSHED_BYTES = 128 * 2**20  # more than the L2 cache holds
WORTHWHILE = 0.98  # a smaller gain is noise, and the heuristic's choice stays


def tuned(source: KernelSource, tiling: Tiling, sizes: Hints, gpu: Gpu) -> Tiling:
    import triton

    candidates = neighbours(tiling)
    lengths = [sympy.sympify(buffer.length) for function in source.functions for buffer in function.pointers]
    if len(candidates) == 1 or not tiling.programs or any(length.free_symbols - set(sizes) for length in lengths):
        return tiling  # nothing to choose; or, on a later call, no way to know how much memory to try it on
    buckets = [power_of_two(size) for size in (tiling.x_size, tiling.y_size, tiling.r_size)]
    key = json.dumps([source.text, buckets, asdict(tiling.blocks), gpu.name, triton.__version__])
    path = cache_directory() / "triton-tuning" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    best = read_choice(path, candidates)
    if best is None and not torch.cuda.is_current_stream_capturing():
        with suppress(torch.OutOfMemoryError):
            seconds = _time_all(source, [replace(tiling, blocks=blocks) for blocks in candidates], sizes, gpu)
            seconds[0] *= WORTHWHILE
            best = candidates[seconds.index(min(seconds))]
            write_choice(path, best)
    return replace(tiling, blocks=best or tiling.blocks)


def read_choice(path: Path, candidates: list[Blocks]) -> Blocks | None:
    """Only a candidate is ever returned: other blocks might not cover a persistent row."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(stored, dict) or stored.get("version") != FORMAT_VERSION:
        return None
    return next((blocks for blocks in candidates if asdict(blocks) == stored.get("blocks")), None)


def write_choice(path: Path, blocks: Blocks) -> None:
    with suppress(OSError):  # a read-only cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        saving.write_text(path, json.dumps({"version": FORMAT_VERSION, "blocks": asdict(blocks)}), is_cache=True)


def _time_all(source: KernelSource, tilings: list[Tiling], sizes: Hints, gpu: Gpu) -> list[float]:
    """Candidates run on memory of their own, filled with zeros: a kernel may update its operands in place."""
    source = replace(source, asserts=False)  # zeros may fail a check, and a kernel is safe on any data without it
    splits = tilings[0].blocks.splits
    memory = {
        buffer: torch.zeros(
            bytes_of(buffer, sizes, splits if buffer in source.partials else 1), dtype=torch.uint8, device=gpu.device
        )
        for buffer in {buffer for function in source.functions for buffer in function.pointers}
    }
    values: dict[Slot, int | float] = {buffer: tensor.data_ptr() for buffer, tensor in memory.items()}
    for function in source.functions:
        values |= {symbol: sizes[symbol] for symbol in function.integers} | dict.fromkeys(function.floats, 1.0)
    slots = {slot: place for place, slot in enumerate(values)}
    flushed = torch.empty(FLUSHED_BYTES, dtype=torch.uint8, device=gpu.device)
    loaded = [launches_of(source, tiling, sizes, (), slots, gpu) for tiling in tilings]
    return [_median_seconds(launches, list(values.values()), flushed) for launches in loaded]


def _median_seconds(launches: list[Launch], values: list[int | float], flushed: torch.Tensor) -> float:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(REPEATS)]
    for start, end in events:
        flushed.zero_()  # empties the cache, and keeps the GPU busy while Python queues the launch
        start.record()
        perform(launches, values)
        end.record()
    events[-1][1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1000
