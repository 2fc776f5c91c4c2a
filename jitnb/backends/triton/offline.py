"""Gives the Triton text, PTX and cubin of any kernel, on a machine that need not have a GPU.

Triton compiles in a child process: a process that was started with `TRITON_INTERPRET=1` cannot compile at all.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from jitnb.backends.triton import compiling
from jitnb.backends.triton.compiling import CompileRequest
from jitnb.backends.triton.emit import emit
from jitnb.backends.triton.installed import unavailable_reason
from jitnb.backends.triton.tiling import TYPICAL_PROCESSORS, choose_tiling
from jitnb.loops.ir import Kernel
from jitnb.loops.sizes import Hints
from jitnb.options import cache_directory

TYPICAL_CAPABILITY = 90  # sm_90, the H100


@dataclass(frozen=True)
class Binary:
    ptx: str
    cubin: bytes


def requests_for(kernel: Kernel, hints: Hints, processors: int = TYPICAL_PROCESSORS) -> list[CompileRequest]:
    """What a GPU would be asked to compile for `kernel`."""
    tiling = choose_tiling(kernel, hints, processors)
    source = emit(kernel, tiling.layout)
    return [source.request(function, tiling, hints) for function in source.functions]


def compile_offline(jobs: Sequence[tuple[CompileRequest, int]]) -> list[Binary]:
    """Compile each request for its compute capability, such as 80 for sm_80."""
    environment = {"TRITON_CACHE_DIR": str(cache_directory() / "triton"), **os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-P", compiling.__file__]
    child = subprocess.run(command, input=json.dumps(jobs), env=environment, capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(f"Triton's compiler stopped with status {child.returncode}:\n{child.stderr[-2000:]}")
    binaries = []
    for (request, capability), answer in zip(jobs, json.loads(child.stdout)):
        if "error" in answer:
            raise RuntimeError(f"Triton cannot compile {request.function} for sm_{capability}. {answer['error']}")
        binaries.append(Binary(answer["ptx"], bytes.fromhex(answer["cubin"])))
    return binaries


def triton_text(kernel: Kernel, hints: Hints, processors: int = TYPICAL_PROCESSORS) -> str:
    """The kernel's module, then a comment on how a GPU launches it at the sizes of the first call."""
    tiling = choose_tiling(kernel, hints, processors)
    source = emit(kernel, tiling.layout)
    launches = []
    for function in source.functions:
        request = source.request(function, tiling, hints)
        arguments = [text if b in source.partials else b.name for b, text in function.pointers.items()]
        arguments += [str(symbol) for symbol in (*function.integers, *function.floats)]
        arguments += [f"{name}={value}" for name, value in (*request.constants, ("num_warps", request.warps))]
        launch = f"# {function.name}[({function.programs(tiling)},)]({', '.join(arguments)})"
        launches.append(" ".join(launch.split()))  # a name stays on the comment's line, whatever it holds
    return "\n".join([source.text, "", "# Launched on a GPU as:", *launches, ""])


def ptx_text(kernel: Kernel, hints: Hints, processors: int, capability: int) -> str:
    try:
        binaries = compile_offline([(request, capability) for request in requests_for(kernel, hints, processors)])
    except RuntimeError as error:  # a report must still display
        return "".join(f"// {line}\n" for line in str(error).splitlines())
    return "\n".join(_without_debug_information(binary.ptx) for binary in binaries)


def _without_debug_information(ptx: str) -> str:
    code = re.split(r"^\s*\.(?:file|section\s+\.debug)", ptx, maxsplit=1, flags=re.MULTILINE)[0]
    return re.sub(r"^\s*(\.loc\s.*|\$L__(tmp|func_\w+?)\d+:|// (begin|end) inline asm)\n", "", code, flags=re.MULTILINE)


def listings(
    kernel: Kernel, hints: Hints, processors: int = TYPICAL_PROCESSORS, capability: int = TYPICAL_CAPABILITY
) -> dict[str, Callable[[], str]]:
    """Text on demand, as in `KernelRecord`: "triton" always, and "ptx" where Triton is installed."""
    texts: dict[str, Callable[[], str]] = {"triton": cache(lambda: triton_text(kernel, hints, processors))}
    if unavailable_reason() is None:
        texts["ptx"] = cache(lambda: ptx_text(kernel, hints, processors, capability))
    return texts
