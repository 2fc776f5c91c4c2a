import copy

import pytest
import torch
from torch import nn

import jitnb
from tests.autograd.harness import leaf


def replace_output(joint, role, make):
    graph, position = joint.graph.graph, [str(role) for role in joint.outputs].index(role)
    end = graph.output_node()
    results = list(end.args[0])
    with graph.inserting_before(end):
        results[position] = make(graph, results[position])
    end.args = (tuple(results),)


def test_roles_and_that_tracing_runs_nothing():
    model, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    twin = copy.deepcopy(model)
    joint = jitnb.joint_graph(model, (x,))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    kinds = lambda roles: sorted(role.kind for role in roles)
    assert kinds(joint.inputs) == ["buffer"] * 3 + ["parameter"] * 2 + ["tangent", "user"]
    assert kinds(joint.outputs) == ["gradient"] * 2 + ["mutation"] * 3 + ["output"]
    assert "gradient of self.weight" in repr(joint)
    for run in (joint.compile(), twin):
        run(x).pow(3).sum().backward()
    torch.testing.assert_close((model.state_dict(), model.weight.grad), (twin.state_dict(), twin.weight.grad))


def test_joint_graph_runs_as_it_is():
    x = leaf(3)
    joint = jitnb.joint_graph(lambda x: x.sin(), (x,))
    torch.testing.assert_close(joint.graph(x, torch.ones_like(x)), (x.sin(), x.cos()))


@pytest.mark.parametrize("compiler", [None, "check"])
def test_edit_takes_effect(compiler):
    x = leaf(8)
    joint = jitnb.joint_graph(lambda x, k: (x * x * k).sum(), (x,), {"k": 3})
    replace_output(joint, "gradient of x", lambda graph, node: graph.call_method("clamp", (node, -1, 1)))
    joint.compile(compiler)(x, k=3).backward()
    torch.testing.assert_close(x.grad, (6 * x).clamp(-1, 1))


@pytest.mark.parametrize("strict", ["0", "1"])
def test_call_with_another_graph_is_refused(strict, monkeypatch):
    monkeypatch.setenv("JITNB_STRICT", strict)
    run = jitnb.joint_graph(lambda x, k: x.sin() * k, (leaf(3), 2)).compile("aot_eager")
    for arguments in ((leaf(4), 2), (leaf(3), 5), (leaf(3).detach(), 2)):
        with pytest.raises(ValueError, match="does not match the joint graph"):
            run(*arguments)
    assert run(leaf(3), 2).requires_grad


def test_edit_that_changes_a_type_is_refused():
    joint = jitnb.joint_graph(lambda x: x.sin(), (leaf(3),))
    replace_output(joint, "gradient of x", lambda graph, node: graph.call_function(torch.sum, (node,)))
    with pytest.raises(ValueError, match=r"gradient of x must be float64\[3\], but the edited graph gives float64\[\]"):
        joint.compile()


def test_calls_without_one_graph_are_refused():
    with pytest.raises(jitnb.GraphBreakError):
        jitnb.joint_graph(lambda x: x.sin() if x.sum() > 0 else x, (leaf(3),))
    with pytest.raises(ValueError, match="no tensor operation"):
        jitnb.joint_graph(lambda x: x, (leaf(3),))
    with pytest.raises(TypeError, match="must be a tuple"):
        jitnb.joint_graph(torch.sin, leaf(3))


def test_a_joint_graph_holds_the_whole_call():
    body, x = jitnb.region(lambda x: x.sin()), torch.ones(3, requires_grad=True)
    f = lambda x: body(x * 2).exp()
    joint = jitnb.joint_graph(f, (x,))
    assert "aten.sin" in repr(joint) and "aten.exp" in repr(joint)
    torch.testing.assert_close(joint.compile("aot_eager")(x), f(x))
    with pytest.raises(ValueError, match="no joint graph: the test chooses which graph runs next"):
        jitnb.joint_graph(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (x,))
