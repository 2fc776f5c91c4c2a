"""The settings of one compiled function: a frozen object that is passed to every stage."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

FUSING_BACKENDS = ("auto", "cpu", "triton", "reference")  # any other is there to be shown the ordinary graphs


@dataclass(frozen=True)
class Options:
    backend: object = "auto"  # a name, a user's function of captured graphs, or autograd's `Compilers`
    fullgraph: bool = False  # raise at the first graph break
    dynamic: bool | None = None  # None: a size or number is a constant until it is seen to change
    recompile_limit: int = 8  # variants kept at one resume point
    partitioner: str | Callable[..., Any] = "min_cut"  # or "save_all"
    memory_budget: float = 1.0  # share of the min cut's saved bytes that may be kept; the rest is recomputed
    rng: str = "eager"  # "philox" draws inside the kernels, and so gives other numbers than eager
    autotune: bool = False  # time several block sizes of each GPU kernel
    cuda_graphs: bool = False
    # (captured graph, its compiled form, its record) -> what to run. The magic's --check and --bench use it.
    observer: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in _RULES.items():
            if not is_valid(value := getattr(self, name)):
                raise ValueError(f"{name} must be {expected}, not {value!r}")


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "dynamic": (lambda value: value is None or isinstance(value, bool), "True, False or None"),
    "recompile_limit": (lambda value: type(value) is int and value >= 1, "a whole number of at least 1"),
    "partitioner": (lambda value: value in ("min_cut", "save_all") or callable(value), '"min_cut" or "save_all"'),
    "memory_budget": (lambda value: isinstance(value, int | float) and 0 <= value <= 1, "a number from 0 to 1"),
    "rng": (lambda value: value in ("eager", "philox"), '"eager" or "philox"'),
}


def is_strict() -> bool:
    """Whether a failure of the compiler raises, rather than running the code eagerly."""
    return os.environ.get("JITNB_STRICT", "0") not in ("", "0")


def caches_graphs() -> bool:
    """Whether whole graphs are kept on disk, and not only each kernel's machine code."""
    return os.environ.get("JITNB_GRAPH_CACHE") != "0"


def default_backend() -> str:
    return os.environ.get("JITNB_BACKEND") or "auto"


def cache_directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("JITNB_CACHE_DIR") or platformdirs.user_cache_dir("jitnb")))
