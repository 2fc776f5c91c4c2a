from xml.etree import ElementTree

import ipywidgets
import pytest
import torch
from torch import nn

import jitnb

WIDGET = "application/vnd.jupyter.widget-view+json"


def leaves(*values):
    return [torch.tensor(value, requires_grad=True) for value in values]


def shared(x, w):
    h = x * w
    loss = h.sin() + h.exp()
    return loss


def texts(stepper):
    """What the still picture says."""
    picture = ElementTree.fromstring(stepper._repr_mimebundle_()["image/svg+xml"])
    return [element.text for element in picture.iter("{http://www.w3.org/2000/svg}text")]


def controls(stepper):
    model = stepper._repr_mimebundle_()[WIDGET]["model_id"]
    row, view = ipywidgets.widget_serialization["from_json"](f"IPY_MODEL_{model}", None).children
    return *row.children, view


def test_the_tape_is_recorded_and_then_run_in_reverse():
    steps = jitnb.step_through("tape", shared, *leaves(0.5, 2.0)).steps
    forward = [(step["node"], step["name"], step["saved"]) for step in steps if step["phase"] == "forward"]
    assert forward == [
        ("AccumulateGrad", "x", []),
        ("AccumulateGrad", "w", []),
        ("MulBackward0", "h", ["w", "x"]),
        ("SinBackward0", "", ["h"]),
        ("ExpBackward0", "", ["its result"]),
        ("AddBackward0", "loss", []),
    ]
    assert [step["node"] for step in steps[6:]] == [node for node, _, _ in forward[:1:-1]]


@pytest.mark.parametrize(("stage", "spelling"), [("tape", "grad {:.4g}"), ("joint", "{:.4g}")])
def test_the_last_picture_has_eagers_gradients_and_no_grad_changes(stage, spelling):
    x, w = leaves(0.5, 2.0)
    shown = texts(jitnb.step_through(stage, shared, x, w).at(-1))
    assert x.grad is None and w.grad is None
    for gradient in torch.autograd.grad(shared(x, w), (x, w)):
        assert spelling.format(gradient.item()) in shown


def test_the_tape_has_custom_functions_several_results_writes_and_unused_branches():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    def f(x):
        x.cos()
        a, b = Double.apply(x).unbind()
        return (a + 1).mul_(b)

    (x,) = leaves([1.0, 2.0])
    stepper = jitnb.step_through("tape", f, x)
    backward = {step["node"]: step for step in stepper.steps if step["phase"] == "backward"}
    assert backward["DoubleBackward"]["saved"] == ["x"]
    assert "CosBackward0" not in backward and "CosBackward0" in texts(stepper.at(-1))
    assert "grad [8, 6]" in texts(stepper.at(-1))


def test_a_modules_parameters_have_their_names():
    model = nn.Sequential(nn.Linear(2, 1))
    for target, prefix in (model, "0"), (lambda x: model(x), "model.0"):
        steps = jitnb.step_through("tape", target, torch.ones(1, 2)).steps
        names = {step["name"] for step in steps if step["node"] == "AccumulateGrad"}
        assert names == {f"{prefix}.weight", f"{prefix}.bias"}


def test_capture_adds_each_node_and_guard_at_its_instruction():
    def f(x, scale):
        top, _ = x.max(0)
        with torch.no_grad():
            shift = top.cos()
        if scale > 1:
            top = top * scale
        return top - shift

    steps = jitnb.step_through("capture", f, torch.ones(2, 3), 2).steps
    grown = [step for before, step in zip(steps, steps[1:]) if step["graph"] != before["graph"]]
    assert [step["code"] for step in grown] == [
        "top, _ = x.max(0)",
        "shift = top.cos()",
        "top = top * scale",
        "return top - shift",
    ]
    assert [len(step["graph"]) for step in grown] == [2, 4, 6, 7]  # with two switches of grad mode
    assert grown[-1]["instruction"] == "APPLY sub" and grown[-1]["stack"] == ["sub"]
    assert next(step for step in steps if "scale is 2" in step["guards"])["code"] == "if scale > 1:"
    assert "x is float32, shape (2, 3)" in steps[-1]["guards"]


def test_capture_goes_on_after_a_break_and_runs_the_call_once(capsys):
    def f(x):
        y = x.sin()
        print("<once>")
        return y.cos()

    units = len(jitnb.report().to_dict()["functions"])
    stepper = jitnb.step_through("capture", f, torch.ones(2))
    ends = [step for step in stepper.steps if not step["instruction"]]
    assert [step["graph"] for step in ends] == [["y: float32[2] = x.sin()"], ["cos: float32[2] = y.cos()"]]
    assert ends[0]["caption"].startswith("Graph break: printing")
    assert capsys.readouterr().out == "<once>\n"
    assert len(jitnb.report().to_dict()["functions"]) == units

    *_, slider, view = controls(stepper)
    for index in range(len(stepper.steps)):
        slider.value = index
        assert "<once>" not in view.value
    slider.value = 0
    assert "&lt;once&gt;" in view.value


def test_the_buttons_move_the_picture_and_stop_at_the_ends():
    stepper = jitnb.step_through("tape", shared, *leaves(0.5, 2.0))
    back, forward, slider, view = controls(stepper)
    back.click()
    assert slider.value == 0 and "MulBackward0" not in view.value
    for _ in range(20):
        forward.click()
    assert slider.value == len(stepper.steps) - 1
    assert stepper.at(-1)._repr_mimebundle_()["image/svg+xml"] in view.value
    with pytest.raises(IndexError, match="from 0 to 9"):
        stepper.at(10)


def test_each_cut_is_the_one_that_its_options_give():
    model = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 4))
    loss, x = lambda x: model(x).square().sum(), torch.ones(8, 4)
    stepper = jitnb.step_through("cuts", loss, x)
    saved = [step["saved_bytes"] for step in stepper.steps]
    assert saved == sorted(saved, reverse=True) and saved[0] > saved[1] > saved[-1] == 0
    for step in stepper.steps[:2]:
        compiled = jitnb.compile(loss, partitioner=step["partitioner"], memory_budget=step["memory_budget"])
        compiled(x)
        assert jitnb.report(compiled).to_dict()["graphs"][0]["saved_bytes"] == step["saved_bytes"]
    assert "gelu" in stepper.steps[1]["recomputed"] and "recomputed" in map(str.strip, texts(stepper.at(1)))
    assert model[0].weight.grad is None


def chain(x):
    for _ in range(2000):
        x = x.sin()
    return x


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (("tapes", shared), ValueError, "choose from tape, capture, joint, cuts"),
        (("tape", torch.ones(1)), TypeError, "a function or an nn.Module"),
        (("tape", torch.sin, *leaves([1.0, 2.0])), ValueError, r"one number, not float32\[2\]"),
        (("joint", torch.sin, torch.ones(1)), ValueError, "nothing that requires grad"),
        (("cuts", lambda x: x, *leaves(1.0)), ValueError, "no tensor operation"),
        (("joint", lambda x: x * x.item(), *leaves(1.0)), jitnb.GraphBreakError, "tensor_value"),
        (("tape", chain, *leaves(1.0)), ValueError, "2,001 nodes"),
        (("capture", lambda x: 1 / 0, torch.ones(1)), ZeroDivisionError, "division"),
    ],
)
def test_refusals_name_the_cause(arguments, error, words):
    with pytest.raises(error, match=words):
        jitnb.step_through(*arguments)
