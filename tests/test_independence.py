"""jitnb needs no C compiler, no IPython, and none of PyTorch's own compiler."""

import os
import subprocess
import sys

SCRIPT = """
import shutil, sys
import torch, torch._dynamo, torch._inductor.compile_fx, torch.export
from torch._functorch import aot_autograd, partitioners

assert not any(map(shutil.which, ["cc", "gcc", "g++", "clang", "ld"]))

def refuse(*args, **kwargs):
    raise SystemExit("the peer compiler was called")

for module, names in {
    torch: "compile",
    torch._dynamo: "optimize export",
    torch._dynamo.eval_frame: "optimize _optimize",
    torch._dynamo.convert_frame: "_compile",
    torch._inductor: "compile",
    torch._inductor.compile_fx: "compile_fx compile_fx_inner",
    torch.export: "export",
    aot_autograd: "aot_function aot_module aot_module_simplified aot_export_module create_aot_state",
    partitioners: "default_partition min_cut_rematerialization_partition",
}.items():
    for name in names.split():
        setattr(module, name, refuse)

import jitnb

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))

def loss(x):
    y = model(x)
    return y.sin().sum() if y[0, 0] > 0 else y.cos().sum()

compiled = jitnb.compile(loss)
for rows in (4, 5, 6):
    x = torch.randn(rows, 8)
    got, want = (torch.autograd.grad(f(x), list(model.parameters())) for f in (compiled, loss))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
kernels = [k for k in jitnb.report().to_dict()["kernels"] if k["kind"] == "generated" and k["calls"]]
assert {"forward", "backward"} <= {kernel["phase"] for kernel in kernels}
assert "IPython" not in sys.modules

from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance(user_ns={"x": x})
shell.run_cell("%load_ext jitnb").raise_error()
jitnb.reset()
shell.run_cell("%%compile\\ny = (x * 2).relu()").raise_error()
torch.testing.assert_close(shell.user_ns["y"], (x * 2).relu())
assert any(k["kind"] == "generated" and k["calls"] for k in jitnb.report().to_dict()["kernels"])
"""


def test_it_works_with_an_empty_path_and_the_peer_made_to_raise(tmp_path):
    env = os.environ | {"PATH": str(tmp_path), "JITNB_CACHE_DIR": str(tmp_path), "IPYTHONDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
