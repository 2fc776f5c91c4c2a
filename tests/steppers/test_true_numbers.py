"""The numbers in the pictures of seeded random programs, against eager autograd."""

import random
import re
from collections import defaultdict

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

import jitnb
from tests.steppers.pictures import boxes

# x, y and z are vectors, and a and b are single numbers. Each statement comes with the variables that it changes.
STATEMENTS = [
    ("{u} = {v}.sin()", "{u}"),
    ("{u} = {v} * {w}", "{u}"),
    ("{u} = {v} * {p} + {q}", "{u}"),
    ("{u} = torch.add({v}, {w}, alpha=3)", "{u}"),
    ("{u} = torch.where({v} > 0, {w}, {v}.tanh())", "{u}"),
    ("{u} = torch.stack([{p}, {q}])", "{u}"),
    ("{u} = {v}.detach() * {w}", "{u}"),
    ("{p} = {v}.sum()", "{p}"),
    ("{p} = torch.sub({q}, {p}.cos(), alpha=2)", "{p}"),
    ("{p}, {q} = {v}.cos().unbind()", "{p}{q}"),
    ("{p}, _ = {v}.max(0)", "{p}"),
    ("{u}.mul_(2)", "{u}"),
    ("x.add_({v}, alpha=2)", "x"),
    ("{u}[0] = {p}", "{u}"),
]
NUMBER = r"\[[^\]]*\]|-?[\d.]+(?:e[-+]\d+)?"


def arguments():
    """They are no leaves, so that the program may write to them."""
    values = [0.3, -0.8], [1.1, 0.4], [-0.6, 0.9], 0.7, -1.3
    return [torch.tensor(value, dtype=torch.float64, requires_grad=True).clone() for value in values]


def define(lines, **names):
    exec("\n    ".join(["def f(x, y, z, a, b):", *lines]), namespace := {"torch": torch, **names})
    return namespace["f"]


def program(seed):
    """A function that eager can differentiate, and for each variable its values in turn, each with its gradient."""
    rng = random.Random(seed)
    while True:
        steps = []
        for statement, changed in rng.choices(STATEMENTS, k=6):
            names = dict(zip("uvwpq", [*rng.choices("xyz", k=3), *rng.sample("ab", 2)]))
            steps.append((statement.format(**names), changed.format(**names)))
        ending = "return (x * y + z).sum() * a + b"
        lines = [f"{line}; note({', '.join(f'{name}={name}' for name in names)})" for line, names in steps]
        noted = []

        def note(noted=noted, **variables):
            noted += [(name, each.detach().clone(), get_gradient_edge(each)) for name, each in variables.items()]

        try:
            note(**dict(zip("xyzab", given := arguments())))
            loss = define([*lines, ending], note=note)(*given)
            gradients = torch.autograd.grad(loss, [edge for *_, edge in noted], allow_unused=True)
        except RuntimeError:  # it overwrote a saved tensor
            continue
        truth = defaultdict(list)
        for (name, value, _), gradient in zip(noted, gradients):
            truth[name].append((value, torch.zeros_like(value) if gradient is None else gradient))
        return define([*(line for line, _ in steps), ending]), truth


def read(text):
    value = eval(text)
    return tuple(map(torch.tensor, value)) if isinstance(value, tuple) else torch.tensor(value, dtype=torch.float64)


def assert_shows(shown, true, about):
    """A picture has four digits."""
    torch.testing.assert_close(shown, true, rtol=3e-3, atol=2e-2, check_dtype=False, msg=lambda why: f"{about}: {why}")


@pytest.mark.parametrize("seed", range(25))
def test_the_tape(seed):
    function, truth = program(seed)
    stepper = jitnb.step_through("tape", function, *arguments())
    delivered = defaultdict(int)
    for step in stepper.steps:
        for gradient, name in re.findall(rf"({NUMBER}) to (?!a leaf)(\w+)", step["caption"]):
            delivered[name] = delivered[name] + read(gradient)

    checked = set()
    for lines in boxes(stepper.at(-1)):
        for name, variable, count, value in re.findall(r"^(([xyzab])(?:_(\d+))?) = (.*)", "\n".join(lines), re.M):
            true_value, true_gradient = truth[variable][int(count or 0)]
            nothing = torch.zeros_like(true_value)
            shown = re.search(rf"^grad (?:of {name}: )?({NUMBER})", "\n".join(lines), re.M)
            assert_shows(read(value), true_value, name)
            assert_shows(read(shown[1]) if shown else nothing, true_gradient, f"the gradient of {name}")
            assert_shows(nothing + delivered[name], true_gradient, f"what is sent to {name}")
            checked.add(name)
    assert len(checked) >= sum(len(values) - 1 for values in truth.values())


@pytest.mark.parametrize("seed", range(8))
def test_the_joint_graph(seed):
    function, truth = program(seed)
    stepper = jitnb.step_through("joint", function, *arguments())
    functions = {"sum_by_autograd": lambda *parts: sum(parts), "same_as": lambda x: x, "getitem": tuple.__getitem__}
    shown = {}
    for name, call, text in boxes(stepper.at(-1)):
        assert name not in shown
        operator = call.partition("(")[0]
        if call != "input":  # each box follows from the numbers in the boxes that it names
            run = functions.get(operator) or getattr(torch.ops.aten, operator)
            names = {"torch": torch, "device": torch.device, "run": run}
            shown[name] = eval("run" + call.removeprefix(operator), names, shown)
        if re.fullmatch(r"[-+\d.e,()\[\] ]+", text):
            if call == "input":
                shown[name] = read(text)
            elif isinstance(shown[name], (tuple, list)):
                shown[name] = tuple(shown[name])
                assert_shows(read(text), shown[name], name)
            else:
                assert_shows(read(text), shown[name].double(), name)

    gradients = {name.removeprefix("grad_"): value for name, value in shown.items() if name.startswith("grad_")}
    for name, ((value, gradient), *_) in truth.items():
        assert_shows(gradients.pop(name, torch.zeros_like(value)), gradient, f"grad_{name}")
    loss = [step["name"] for step in stepper.steps if step["phase"] == "forward"][-1]
    assert gradients == {loss: 1}
