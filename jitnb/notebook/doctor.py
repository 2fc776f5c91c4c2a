"""`%jitnb doctor`: describes this installation for a bug report, and tries a compile."""

from __future__ import annotations

import os
import platform
import time
from importlib import metadata

import torch

import jitnb
from jitnb import api
from jitnb.options import cache_directory, default_backend, is_strict
from jitnb.reporting.wording import count, duration


def diagnosis() -> str:
    cache = cache_directory()
    nearest = next(folder for folder in (cache, *cache.parents) if folder.exists())
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rows = {
        "jitnb": jitnb.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{name: _version(name) for name in ("torch", "llvmlite", "triton", "ipython", "ipywidgets", "jupyterlab")},
        "CPU": f"{torch.backends.cpu.get_cpu_capability()}, {count(torch.get_num_threads(), 'thread')}",
        "GPU": ", ".join(gpus) or "none",
        "back end": default_backend(),
        "strict": "yes: a failure of the compiler raises" if is_strict() else "no",
        "cache": f"{cache}{'' if os.access(nearest, os.W_OK) else ' (not writable: set JITNB_CACHE_DIR)'}",
        "trial compile": _trial(),
    }
    return "\n".join(f"{name:15}{value}" for name, value in rows.items())


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _trial() -> str:
    def probe(x: torch.Tensor) -> torch.Tensor:
        return (x.sin() + 1).sum(-1)

    x, start = torch.arange(64.0).reshape(4, 16), time.perf_counter()
    try:
        compiled = api.compile(probe)
        is_right = torch.allclose(compiled(x), probe(x), rtol=1e-4)
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}"
    if fallbacks := api.report(compiled).to_dict()["fallbacks"]:
        return f"FAILED: it ran eagerly: {fallbacks[0]['reason']}"
    return f"correct, in {duration(time.perf_counter() - start)}" if is_right else "FAILED: the result is not eager's"
