"""What Triton's interpreter cannot do by itself, in hand-written kernels. `interpreter.py` makes up for each."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SCRIPT = """
import json, triton, triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.errors import InterpreterError

@triton.jit
def tanh():
    tl.sum(libdevice.tanh(tl.zeros([2], tl.float32)))

@triton.jit
def to_bfloat16():
    found["bfloat16"] = float(tl.full([1], 1.007, tl.float32).to(tl.bfloat16).to(tl.float32).handle.data[0])

@triton.jit
def scalar_mask():
    (tl.arange(0, 2) < 1) & (tl.full([], 1.0, tl.float32) > 0)

found = {}
for kernel in (tanh, to_bfloat16, scalar_mask):
    try:
        kernel[(1,)]()
    except InterpreterError:
        found[kernel.fn.__name__] = "raises"
print(json.dumps({name: float(v.handle.data[0]) if hasattr(v, "handle") else v for name, v in found.items()}))
"""


def test_the_plain_interpreter_has_the_documented_limits(tmp_path):
    """If this fails with a newer Triton, a repair in `interpreter.py` may no longer be needed."""
    (tmp_path / "limits.py").write_text(SCRIPT)
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    child = subprocess.run([sys.executable, tmp_path / "limits.py"], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert json.loads(child.stdout) == {"tanh": "raises", "bfloat16": 1.0, "scalar_mask": "raises"}  # not 1.0078125
