import json
import runpy
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.backends.debugging.check import checked
from tests.autograd.harness import agree, graphs, leaf

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JITNB_DEBUG_DIR", str(tmp_path))
    return tmp_path


def step(batch, weight, scale):
    hidden = F.dropout(batch["<x>"] @ weight, 0.5) * scale
    return hidden.masked_fill(torch.eye(hidden.shape[0], 4).bool(), float("-inf")).logsumexp(1).mean()


def training(compile):
    weight = leaf(3, 4)
    loss = compile(step)({"<x>": torch.randn(3, 5, dtype=torch.float64).t()}, weight, 0.5)
    return loss, torch.autograd.grad(loss, weight)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "check"])
def test_results_are_eagers(backend, dynamic):
    (graph,) = agree(training, backend, dynamic=dynamic)
    assert not graph.fallbacks


@pytest.mark.parametrize("dynamic", [False, True])
def test_torchscript_runs_where_torch_has_it(dynamic):
    jitnb.reset()
    results = []
    for compile in (lambda fn: fn, jitnb.compile(backend="torchscript", dynamic=dynamic)):
        torch.manual_seed(0)
        results.append(training(compile))
    torch.testing.assert_close(*results)
    reasons = [entry["reason"] for entry in jitnb.report().to_dict()["fallbacks"]]
    assert reasons == ([] if hasattr(torch.jit, "script") else ["this release of PyTorch has no TorchScript"])
    assert graphs()


def test_print_shows_both_graphs(capsys):
    agree(training, "print")
    shown = capsys.readouterr().out
    assert "def forward(" in shown and "def backward(" in shown and "grad_weight: float64[3, 4] = aten.mm(" in shown


def test_draw_writes_pictures_in_which_names_stay_text(folder):
    agree(training, "draw")
    backward, forward = (ElementTree.parse(path) for path in sorted(folder.glob("*.svg")))
    assert "gradient of weight" in backward.getroot().itertext()
    assert any("<x>" in text for text in forward.getroot().itertext())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.breaks
def test_dumped_graphs_replay(folder, dynamic):
    agree(training, "dump", dynamic=dynamic)
    scripts = {phase: runpy.run_path(str(folder / f"step_{phase}_0.py")) for phase in ("forward", "backward", "joint")}
    loss, gradient = scripts["joint"]["replay"]()
    torch.testing.assert_close(scripts["forward"]["replay"]()[0], loss)
    torch.testing.assert_close(scripts["joint"]["replay"](jitnb.compile), (loss, gradient))
    assert scripts["backward"]["replay"]()[0].shape == (3, 4)


def test_inputs_keep_their_format(folder):
    agree(training, "dump")
    sample, written = SAMPLES / "inputs_1.json", folder / "step_joint_0.json"
    assert json.loads(written.read_text()) == json.loads(sample.read_text())
    make_inputs = runpy.run_path(str(written.with_suffix(".py")))["make_inputs"]
    shutil.copy(sample, written)
    assert make_inputs()[0].stride() == (1, 5)
    written.write_text('{"format": 2}')
    with pytest.raises(ValueError, match="format 1, not 2"):
        make_inputs()


def test_check_reports_a_wrong_prediction():
    def tampering(graph, inputs):
        (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
        node.meta["val"] = node.meta["val"].t()
        found.append(checked(graph, inputs))
        return graph

    found = []
    jitnb.aot_function(lambda x: x.sin(), tampering, dynamic=True)(torch.ones(3, 4))
    with pytest.raises(AssertionError, match=r"sin = aten.sin .*predicted shape \(\w+, \w+\) = \(6, 5\), got \(5, 6\)"):
        found[0](torch.ones(5, 6))
