"""What crosses the boundaries between stages: the verifiers, the printers, and the stored form of an ATen graph."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import jitnb
from jitnb.autograd import Compilers, nodes
from jitnb.autograd.storing import decode_aten, encode_aten, key_of
from jitnb.backends.host import compile_aten
from jitnb.backends.reference import ReferenceTarget
from jitnb.graphs.contracts import CapturedGraph, CompiledGraph
from jitnb.graphs.notes import annotate, set_backward
from jitnb.journal.graphs import GraphRecord
from tests.comparing import assert_same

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


def key(function, *args, **options):
    return key_of(graphs_of(function, *args, **options)[0])


def training(x, w):
    return F.dropout(F.layer_norm((x @ w).t().tanh(), (x.shape[0],)), 0.3)[1:].square() / x.shape[1]


def writing(x, y):
    x[1:, ::2].add_(y[0, 0])
    z = x * 2
    z[0].zero_()
    return z.t()[1:].cumsum(0).masked_fill(z.t()[1:] > 1, float("-inf"))


def numbers(x, scale, count):
    return x[: x.shape[0] // 2] * (scale / 3 + 0.5) + count % 4


def conjugates(x):
    z = torch.view_as_complex(x.view(-1, 2))
    return (z.conj() * z).real + z.conj().imag + x.view(torch.int32).sum()


X, W = torch.linspace(-1, 1, 24).view(4, 6), torch.linspace(0, 1, 30).view(6, 5).requires_grad_()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function, args", [(training, (X, W)), (writing, (X, X)), (numbers, (X, 0.7, 9)), (conjugates, (X,))]
)
def test_a_stored_graph_keeps_its_key_its_program_and_its_results(function, args, dynamic):
    phases = []

    def through_json(graph):
        again = decode_aten(json.loads(json.dumps(encode_aten(graph), allow_nan=False)))
        again.verify()
        assert again.contract == graph.contract and encode_aten(again) == encode_aten(graph)
        (first, first_record), (second, second_record) = lowered(graph), lowered(again)
        assert (first.output_orders, first.overwrites) == (second.output_orders, second.overwrites)
        work = lambda record: [(each.kind, each.bytes_moved, each.flops) for each in record.kernels]
        assert work(first_record) == work(second_record) != []
        phases.append(graph.phase)
        return second

    got = run_through(through_json, function, *args, dynamic=dynamic)
    assert_same(got, results_of(function, args))
    assert phases == (["forward", "backward"] if function is training else ["inference"])


def test_the_key_ignores_names_lines_files_and_the_process(tmp_path):
    def here(x, w):
        hidden = (x @ w).relu()
        return hidden.view(-1) * x.shape[0]

    script = tmp_path / "elsewhere.py"
    script.write_text(
        "from tests.autograd.test_contracts import W, X, key\n"
        "print(key(lambda a, b: (a @ b).relu().view(-1) * a.shape[0], X * 2, W, dynamic=True))"
    )
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(script)!r})"]
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == key(here, X, W, dynamic=True)


def test_the_key_changes_with_all_that_lowering_reads():
    double = lambda: lambda x: x * 2
    keys = [
        *(key(double(), x) for x in (X, X.double(), X[:3], X.t().contiguous().t(), X.to("meta"))),
        *(key(double(), x, dynamic=True) for x in (X, X[:3])),
        *(key(lambda x, by=by: x * by, X) for by in (2.0, 0.0, -0.0, True, 1)),
        key(lambda x: x + 2, X),
        key(lambda x: x.mul_(2), X),
    ]
    forward, backward = graphs_of(training, X, W)
    changes = [
        (forward, {}),
        (forward, {"free_outputs": ()}),
        (forward, {"eager_peak": None}),
        (backward, {}),
        (backward, {"input_orders": {}}),
        (backward, {"handed_over": None}),
        (backward, {"handed_over": dict.fromkeys(backward.contract.handed_over, False)}),
    ]
    for graph, change in changes:
        keys.append(key_of(dataclasses.replace(graph, contract=dataclasses.replace(graph.contract, **change))))
    annotate(nodes.outputs(forward.module.graph)[0], is_effect=True)
    keys.append(key_of(forward))
    assert len(set(keys)) == len(keys)


def test_the_key_ignores_the_value_of_a_float_input():
    assert key(numbers, X, 0.7, 9, dynamic=True) == key(numbers, X, 0.2, 9, dynamic=True)


def test_a_call_of_python_has_no_key():
    (graph,) = graphs_of(lambda x: x.sin(), X)
    nodes.outputs(graph.module.graph)[0].target = lambda x: x
    with pytest.raises(ValueError, match="no ATen operator"):
        key_of(graph)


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
