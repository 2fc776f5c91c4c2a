"""Training loops, interrupts, and what a long day of calls and edits leaves behind."""

import subprocess
import sys

import pytest

from tests.notebook.kernel import ROOT

SETUP = """\
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
data = TensorDataset(torch.randn(77, 8).double(), torch.randint(3, (77,)))
loader = DataLoader(data, batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 3)).double()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500)
losses, graphs, step = [], [], 0
"""
LOOP = """\
for epoch in range(50):
    for xb, yb in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(xb), yb) * (1 + step / 1000)
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        if step % 100 == 0:
            print(step, f"{loss.item():.6f}")
        step += 1
    if epoch in (0, 49):
        graphs.append(len(jitnb.report().to_dict()["graphs"]))
"""


def test_500_steps_follow_eager_and_compile_nothing_after_the_first_epoch(kernel):
    kernel.ok(SETUP)
    eager, expected = kernel.ok(LOOP), kernel.value("losses")
    kernel.ok(SETUP)
    ours = kernel.ok("%%compile\n" + LOOP)
    assert ours.printed == eager.printed and len(expected) == 500
    assert kernel.value("losses") == pytest.approx(expected, rel=1e-8)
    after_one, after_all = kernel.value("graphs")
    assert after_one == after_all > 0
    assert "0 breaks" in ours.shown and "500 calls" in ours.shown and "fallback" not in ours.shown
    assert kernel.facts("graphs", "line")[0] == 4  # the compiled statements start with `zero_grad()`


def test_an_interrupt_leaves_the_variables_of_one_pass(kernel):
    cell = """\
%%compile
total = torch.zeros((), dtype=torch.int64)
for i in range(10**9):
    total = total + 1
    if i == 200:
        print("running", flush=True)
"""
    outcome = kernel.run(cell, interrupt_on="running")
    assert outcome.error[0] == "KeyboardInterrupt" and "1 graph" in outcome.shown
    assert kernel.value("total.item() - i") in (0, 1)
    assert kernel.ok("%%compile\n(total - total + 5).item()").value == "5"


def test_memory_stops_growing_and_a_deleted_model_is_freed(kernel):
    cell = (
        "%%compile --backend eager -q\nclass Net(nn.Linear):\n"
        "    def forward(self, t):\n        return t @ self.weight + {}\n"
        "net = Net(2, 2)\nfor _i in range(500):\n    y = net(x)\nz = y.detach() * 2"
    )
    kernel.ok(
        "import gc, weakref, jitnb\nx = torch.ones(2)\n"
        "def edit(numbers):\n    for n in numbers:\n"
        f"        get_ipython().run_cell({cell!r}.format(n))\n"
        "    jitnb.recording.trials.try_call.cache_clear()\n"  # it is bounded, but takes thousands of edits to fill
        "    gc.collect()\n    homes = [str(type(each).__module__) for each in gc.get_objects()]\n"
        "    ours = [home for home in homes if home.startswith('jitnb') and '.bytecode.' not in home]\n"
        "    return len(ours), len(homes)"
    )
    (ours, everything), (ours_later, everything_later) = kernel.value("(edit(range(150)), edit(range(150, 200)))")
    assert kernel.facts("functions", "version", "calls")[0] == (200, 500)
    assert ours_later <= ours
    # A few objects stay for each edit: in IPython, in torch's cache of fake results, and in the decoder's bounded one.
    assert everything_later - everything < 50 * 40
    assert kernel.ok("gone = weakref.ref(net.weight)\ndel net, y\ngc.collect()\ngone() is None").value == "True"


def test_a_terminal_gets_text():
    cells = ["%load_ext jitnb", "import torch", "%%compile\ndef f(t, k):\n    return t * k", "f(torch.ones(1), 1)"]
    script = f"for cell in {[*cells, 'f(torch.ones(1), 2)']}: get_ipython().run_cell(cell, store_history=True)"
    command = [sys.executable, "-m", "IPython", "--quick", "--HistoryManager.enabled=False", "-c", f"exec({script!r})"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert printed.count("f   waiting for a call") == printed.count("f   1 graph | 0 breaks") == 1
    assert printed.count("k changed 1 -> 2") == 1 and "<div" not in printed


def test_clipping_and_averaging_in_a_loop_get_kernels(kernel):
    kernel.ok(SETUP + "averaged = torch.optim.swa_utils.AveragedModel(model)")
    kernel.ok(
        "%%compile -q\n"
        "for xb, yb in list(loader)[:3]:\n"
        "    F.cross_entropy(model(xb), yb).backward()\n"
        "    nn.utils.clip_grad_value_(model.parameters(), 0.1)\n"
        "    averaged.update_parameters(model)"
    )
    names = "{graph['name'] for graph in jitnb.report().to_dict()['graphs']}"
    assert kernel.value(f"{{'clip_grad_value_', 'AveragedModel.update_parameters'}} <= {names}")
