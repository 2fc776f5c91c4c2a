import copy
import runpy

import pytest
import torch
from torch import fx, nn

import jitnb

aten = torch.ops.aten


def wrong_tanh_gradient(graph, inputs):
    class Faulty(fx.Interpreter):
        def call_function(self, target, args, kwargs):
            return (
                super().call_function(target, args, kwargs) * 2
                if target is aten.tanh_backward.default
                else target(*args, **kwargs)
            )

    return Faulty(graph).run


def refuses_relu_of_a_product(graph, inputs):
    for node in graph.graph.find_nodes(op="call_function", target=aten.relu.default):
        if node.args[0].target is aten.addmm.default:
            raise NotImplementedError("no epilogues")
    return graph


@pytest.mark.parametrize(
    ("compiler", "symptom", "operators"),
    [
        (wrong_tanh_gradient, "inaccuracy", ["tanh_backward"]),
        (refuses_relu_of_a_product, "NotImplementedError: no epilogues", ["addmm", "relu"]),
    ],
)
def test_fault_is_shrunk_to_a_script_that_shows_it(compiler, symptom, operators, tmp_path, monkeypatch):
    monkeypatch.setenv("JITNB_DEBUG_DIR", str(tmp_path))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4), nn.Dropout(), nn.Linear(4, 4), nn.ReLU())
    twin, x = copy.deepcopy(model), torch.randn(5, 4)
    with pytest.warns(UserWarning, match=symptom):
        for run in (twin, jitnb.minify(model, compiler)):
            torch.manual_seed(1)
            run(x).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
    (script,) = tmp_path.glob("*.py")
    assert [line.split(".")[1] for line in script.read_text().splitlines() if " = aten." in line] == operators
    replay = runpy.run_path(str(script))["replay"]
    with pytest.raises((AssertionError, NotImplementedError)):
        torch.testing.assert_close(replay(lambda graph: jitnb.aot_function(graph, compiler)), replay())


def test_sound_back_end_leaves_no_script(tmp_path, monkeypatch):
    monkeypatch.setenv("JITNB_DEBUG_DIR", str(tmp_path))
    x = torch.randn(3, 4, requires_grad=True)
    jitnb.minify(lambda x: x.softmax(1).square().sum(), "cpu")(x).backward()
    assert x.grad is not None and not list(tmp_path.iterdir())
