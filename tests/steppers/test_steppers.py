import pytest
import torch
from torch import nn

import jitnb
from tests.steppers.pictures import pictures, still, texts


def leaves(*values):
    return [torch.tensor(value, requires_grad=True) for value in values]


def shared(x, w):
    h = x * w
    loss = h.sin() + h.exp()
    return loss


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
    assert any(guard.startswith("x is float32, shape (2, 3)") for guard in steps[-1]["guards"])


@pytest.mark.breaks("print")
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

    assert not any("<once>" in picture for picture in pictures(stepper))
    assert "&lt;once&gt;" in pictures(stepper)[0]


def test_a_stepper_opened_at_a_step_tells_nothing_of_later_ones():
    stepper = jitnb.step_through("tape", shared, *leaves(0.5, 2.0))
    assert "Backward" in repr(stepper) and "Backward:" not in repr(stepper.at(5))
    assert still(stepper.at(5)) == pictures(stepper)[5] and "grad" not in pictures(stepper)[5]
    with pytest.raises(IndexError, match="from 0 to 9"):
        stepper.at(10)


def test_a_long_slider_holds_the_steps_round_the_one_that_it_opens_at():
    def f(x):
        for _ in range(100):
            x = x.sin()
        return x

    stepper = jitnb.step_through("capture", f, torch.ones(2))
    shown = pictures(stepper.at(-1))
    assert len(stepper.steps) > len(shown) == 500
    assert "The graph has 100 operators" in shown[-1] and "(60 earlier lines)" in shown[-1]


def captions(stage, *call):
    return [step["caption"].partition(": ")[2] for step in jitnb.step_through(stage, *call).steps]


def test_each_value_of_a_variable_has_a_name_of_its_own():
    def f(x):
        x = x * 2
        x = x.sin()
        return x

    assert captions("tape", f, *leaves(0.5))[-2:] == [
        "SinBackward0 gets 1, and sends 0.5403 to x_1.",
        "MulBackward0 gets 0.5403, and sends 1.081 to x.",
    ]
    joint = captions("joint", f, *leaves(0.5))
    assert "grad_x_2 = input = 1" in joint and joint[-1] == "grad_x = mul(mul_1, 2) = 1.081"
    listing = repr(jitnb.joint_graph(f, leaves(0.5)))
    assert "grad_x_2: float32[],  # tangent of x_2" in listing and "return (x_2, grad_x)" in listing


def test_each_result_of_an_operator_gets_its_own_gradient():
    def f(x):
        a, b = x.unbind()
        return torch.add(a, b, alpha=10)

    assert captions("tape", f, *leaves([1.0, 2.0]))[-2:] == [
        "AddBackward0 gets 1, and sends 1 to a and 10 to b.",
        "UnbindBackward0 gets 1 for a and 10 for b, and sends [1, 10] to x.",
    ]
    assert any(each.endswith(", alpha=10) = 21") for each in captions("joint", f, *leaves([1.0, 2.0])))


def test_a_written_input_gets_the_shares_of_its_old_and_its_new_value():
    def f(x):
        y = x * 3
        x.mul_(2)
        return y + x

    x = leaves(1.0)[0].clone()
    step = jitnb.step_through("joint", f, x).steps[-1]
    assert (step["name"], step["operator"], step["value"]) == ("grad_x", "sum_by_autograd", "5")
    assert "(mul, mul_2)" in step["caption"] and x.item() == 2


def test_repeated_blocks_are_drawn_in_full():
    @jitnb.region
    def block(x):
        return x.sin()

    steps = jitnb.step_through("joint", lambda x: block(block(x)), *leaves(0.5)).steps
    assert [step["value"] for step in steps if step["operator"] == "sin"] == ["0.4794", "0.4613"]
    assert steps[-1]["value"] == "0.7786"


def test_the_tape_follows_hooks_and_derivatives_inside_the_call():
    def f(x):
        y = x * x
        torch.autograd.grad(y, x)
        y.register_hook(lambda gradient: gradient * 10)
        return y + 1

    (x,) = leaves(3.0)
    x.register_hook(torch.neg)
    stepper = jitnb.step_through("tape", f, x)
    assert "MulBackward0 gets 10," in stepper.steps[-1]["caption"] and "grad -60" in texts(stepper.at(-1))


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
    assert stepper.steps[-1]["caption"].startswith("memory_budget=0 keeps 0 B")
    assert model[0].weight.grad is None


def chain(x):
    for _ in range(1500):
        x = x.sin()
    return x


def trains(x):
    loss = x * x
    loss.backward()
    return loss


@pytest.mark.parametrize("stage", ["tape", "joint", "cuts"])
def test_backward_inside_the_call_is_refused_before_it_runs(stage):
    (x,) = leaves(1.0)
    with pytest.raises(ValueError, match=r"take backward\(\) out of the function"):
        jitnb.step_through(stage, trains, x)
    assert x.grad is None


def test_an_argument_with_a_long_history():
    x = chain(*leaves(1.0))
    with pytest.raises(ValueError, match=r"1,501 nodes from before this call.*detach"):
        jitnb.step_through("tape", torch.exp, x)
    assert jitnb.step_through("joint", torch.exp, x).steps[-1]["value"] == f"{x.exp().item():.4g}"


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (("tapes", shared), ValueError, "choose from tape, capture, joint, cuts"),
        (("tape", torch.ones(1)), TypeError, "a function or an nn.Module"),
        (("tape", torch.sin, *leaves([1.0, 2.0])), ValueError, r"one number, not float32\[2\]"),
        (("joint", torch.sin, torch.ones(1)), ValueError, "nothing that requires grad"),
        (("cuts", lambda x: x, *leaves(1.0)), ValueError, "no tensor operation"),
        (("joint", lambda x: x * x.item(), *leaves(1.0)), jitnb.GraphBreakError, "tensor_value"),
        (("tape", chain, *leaves(1.0)), ValueError, "1,501 nodes"),
        (("tape", lambda x: x.sin().item(), *leaves(1.0)), ValueError, r"as a tensor, without \.item"),
        (("joint", lambda x: x.sin().item(), *leaves(1.0)), jitnb.GraphBreakError, "Keep it a tensor"),
        (("cuts", lambda x: x.sin().item(), *leaves(1.0)), jitnb.GraphBreakError, "Keep it a tensor"),
        (("tape", lambda x: (x, x), *leaves(1.0)), ValueError, "the loss alone, not a tuple"),
        (("capture", lambda x: 1 / 0, torch.ones(1)), ZeroDivisionError, "division"),
    ],
)
def test_refusals_name_the_cause(arguments, error, words):
    with pytest.raises(error, match=words):
        jitnb.step_through(*arguments)
