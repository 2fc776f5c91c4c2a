"""With a torch that lacks a private name that jitnb needs, code runs eagerly and one message says why."""

import os
import subprocess
import sys

import torch

import jitnb

SCRIPT = """
import pytest, torch
from IPython.core.interactiveshell import InteractiveShell

del torch._C._get_privateuse1_backend_name
import jitnb

@jitnb.compile(fullgraph=True)
def double(x):
    jitnb.graph_break()
    return jitnb.disable(torch.mul)(x, 2)

x, layer = torch.ones(2), torch.nn.Linear(2, 2)
jitnb.mark_dynamic(x, 0)
with jitnb.assert_no_recompiles():
    assert double(x).tolist() == [2, 2]
    assert torch.equal(jitnb.compile(layer)(x), layer(x))
with pytest.raises(RuntimeError, match="jitnb.report is not available.*_get_privateuse1_backend_name"):
    jitnb.report()

shell = InteractiveShell.instance(user_ns={"x": x})
shell.run_cell("%load_ext jitnb").raise_error()
assert shell.run_cell("# a comment\\n%%compile --dynamic\\ny = x + 2\\ny.tolist()").result == [3, 3]
"""


def test_a_torch_that_lacks_a_name_runs_eagerly_with_one_message(tmp_path):
    env = os.environ | {"IPYTHONDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (message,) = [line for line in done.stderr.splitlines() if "jitnb" in line]
    assert "cannot compile with torch" in message and "_get_privateuse1_backend_name" in message


def test_a_missing_attribute_is_named_as_a_missing_import_is(monkeypatch):
    assert jitnb._problem_with_torch() == ""
    monkeypatch.delattr(torch.library, "_impls")
    monkeypatch.delitem(sys.modules, "jitnb.torch_private")
    assert jitnb._problem_with_torch().endswith("torch.library has no attribute '_impls'")
