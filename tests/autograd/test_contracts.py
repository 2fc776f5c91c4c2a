"""What crosses the boundaries between stages: the verifiers and the printers."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.autograd import Compilers, nodes
from jitnb.backends.host import compile_aten
from jitnb.backends.reference import ReferenceTarget
from jitnb.graphs.contracts import CapturedGraph, CompiledGraph
from jitnb.graphs.notes import set_backward
from jitnb.journal.graphs import GraphRecord

pytestmark = pytest.mark.no_kernels


def lowered(graph):
    record = GraphRecord("test")
    return compile_aten(graph, ReferenceTarget(), record), record


def run_through(compiler, function, *args, **options):
    backend = Compilers(compiler, compiler, compiler, keep_input_writes=True, takes_over_saved=True)
    return results_of(jitnb.compile(function, backend=backend, fullgraph=True, **options), args)


def results_of(function, args):
    torch.manual_seed(0)
    args = [
        each.detach().clone().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each for each in args
    ]
    result = function(*args)
    if result.requires_grad:
        result.sum().backward()
    return [result.detach(), *(each.grad if each.requires_grad else each for each in args if torch.is_tensor(each))]


def graphs_of(function, *args, **options):
    graphs = []
    run_through(lambda graph: graphs.append(graph) or lowered(graph)[0], function, *args, **options)
    return graphs


def training(x, w):
    return F.dropout(F.layer_norm((x @ w).t().tanh(), (x.shape[0],)), 0.3)[1:].square() / x.shape[1]


X, W = torch.linspace(-1, 1, 24).view(4, 6), torch.linspace(0, 1, 30).view(6, 5).requires_grad_()


def test_the_verifiers_catch_broken_contracts():
    forward, backward = graphs_of(training, X, W)
    broken = [
        (lambda: CapturedGraph(forward.module, []).verify(), "takes 2 inputs, and has 0"),
        (lambda: CompiledGraph(print, {0: (0, 1)}).verify(forward), "visible output"),
        (lambda: CompiledGraph(print, {forward.contract.free_outputs[0]: (7,)}).verify(forward), "no order"),
        (lambda: CompiledGraph(print, overwrites=(len(backward.inputs) - 1,)).verify(backward), "without permission"),
    ]
    for verify, message in broken:
        with pytest.raises(AssertionError, match=message):
            verify()
    nodes.outputs(forward.module.graph)[0].target = torch.ops.aten.div_.Tensor
    with pytest.raises(AssertionError, match="not pure"):
        forward.verify()
    joint = jitnb.joint_graph(training, (X, W))._joint
    set_backward(nodes.outputs(joint.graph)[0])
    with pytest.raises(AssertionError, match="of the backward"):
        joint.verify()


def test_strict_mode_verifies_what_a_back_end_returns():
    with pytest.raises(Exception, match="overwritten without permission"):
        run_through(lambda graph: CompiledGraph(graph.module, overwrites=(0,)), lambda x: x.sin(), X)


def test_the_printers_show_the_contract():
    forward, backward = graphs_of(training, X, W)
    assert re.match(r"# free_outputs: \(1, .*\n# eager_peak: \d+\ndef forward\(", str(forward))
    assert "# handed_over: {" in str(backward) and "def backward(_inputs)" in str(lowered(backward)[0])


def test_one_file_touches_the_meta_of_nodes():
    """The notebook's code holds no graphs, and IPython's shell has a `meta` of its own."""
    package = Path(jitnb.__file__).parent
    sources = set(package.rglob("*.py")) - set(package.glob("notebook/*.py"))
    assert {path.name for path in sources if re.search(r"\.meta\b", path.read_text(encoding="utf-8"))} == {"notes.py"}
