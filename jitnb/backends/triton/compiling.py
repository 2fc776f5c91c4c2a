"""Compiles Triton text for one GPU architecture. Compiling needs no GPU.

Run as a script, this is the process that `offline.py` asks for PTX: requests on standard input, answers on standard
output, both as JSON. It imports neither jitnb nor torch, so that it starts quickly.
"""

from __future__ import annotations

import hashlib
import json
import linecache
import sys
from typing import Any, NamedTuple

# Products and sums round separately, and subnormal numbers are kept, as in eager.
EXACT_ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


class CompileRequest(NamedTuple):
    text: str
    function: str
    types: tuple[tuple[str, str], ...]  # each run-time parameter, in order: ("in0", "*fp32")
    constants: tuple[tuple[str, int], ...]  # the parameters after those
    multiples_of_16: tuple[str, ...]
    warps: int
    asserts: bool


def execute(text: str) -> dict[str, Any]:
    """The globals of `text`, run as a module."""
    file = f"<jitnb triton {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)  # `triton.jit` reads the source
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, file, "exec", dont_inherit=True), namespace)
    return namespace


def compile_request(request: CompileRequest, target: Any = None) -> Any:
    """Triton's `CompiledKernel` for `target`, or for the current device. Triton keeps it in its own disk cache."""
    import triton
    from triton.compiler import ASTSource

    signature = dict(request.types) | {name: "constexpr" for name, _ in request.constants}
    places = {name: place for place, name in enumerate(signature)}
    attributes = {(places[name],): [["tt.divisibility", 16]] for name in request.multiples_of_16}
    source = ASTSource(execute(request.text)[request.function], signature, dict(request.constants), attributes)
    # `debug` compiles the assertions in. By default it would add its own, on integers that overflow.
    options = {"num_warps": request.warps, "debug": request.asserts, "sanitize_overflow": False}
    return triton.compile(source, target=target, options=options | EXACT_ARITHMETIC)


def serve() -> None:
    from triton.backends.compiler import GPUTarget

    answers, channel, sys.stdout = [], sys.stdout, sys.stderr  # Triton prints when it fails
    for fields, capability in json.load(sys.stdin):
        try:
            compiled = compile_request(CompileRequest(*fields), GPUTarget("cuda", capability, 32))
            answers.append({"ptx": compiled.asm["ptx"], "cubin": compiled.asm["cubin"].hex()})
        except Exception as error:
            answers.append({"error": f"{type(error).__name__}: {error}"})
    json.dump(answers, channel)


if __name__ == "__main__":
    serve()
