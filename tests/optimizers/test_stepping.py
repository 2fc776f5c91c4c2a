"""Whole training steps inside compiled code."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import jitnb
from tests.autograd.harness import agree


def training(make_optimizer, prepare=lambda optimizer: None):
    def scenario(compile):
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Dropout(), nn.Flatten(), nn.Linear(12, 1)).double()
        model = model.to(memory_format=torch.channels_last)
        optimizer = make_optimizer([*model.parameters(), nn.Parameter(torch.ones(2))], lr=0.05)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        prepare(optimizer)

        @compile
        def step(x):
            optimizer.zero_grad()
            loss = F.softplus(model(x)).mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        losses = []
        for _ in range(7):
            losses.append(step(torch.randn(4, 2, 3, 3, dtype=torch.float64)))
            scheduler.step()
        return losses, model.state_dict(), copy.deepcopy(optimizer.state_dict()["state"])

    return scenario


def fused(graphs):
    return [graph for graph in graphs if graph.name.endswith(".step") and graph.name[0].isupper()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make_optimizer", "variants"),
    [
        (optim.SGD, 1),
        (partial(optim.SGD, weight_decay=0.1), 1),
        (partial(optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.1), 2),
        (partial(optim.SGD, momentum=0.9, nesterov=True, maximize=True), 2),
        (partial(optim.Adam, weight_decay=0.1, amsgrad=True), 1),
        (optim.AdamW, 1),
        (lambda params, lr: optim.Adam(params, torch.tensor(lr)), 1),
        (optim.Adadelta, 1),
        (partial(optim.Adagrad, lr_decay=0.1), 1),
        (optim.Adamax, 1),
        (partial(optim.ASGD, t0=1), 2),  # it starts to average
        (optim.NAdam, 1),
        (partial(optim.RAdam, betas=(0.9, 0.99)), 2),  # it starts to rectify
        (partial(optim.RMSprop, centered=True, momentum=0.5), 1),
        (optim.Rprop, 1),
    ],
)
def test_update_is_one_kernel_whatever_the_scheduler_does(make_optimizer, variants):
    graphs = fused(agree(training(make_optimizer), "cpu", fullgraph=False))
    assert [[kernel.kind for kernel in graph.kernels] for graph in graphs] == [["generated"]] * variants
    assert sum(graph.kernels[0].clock()[0] for graph in graphs) == 7 * 4


@pytest.mark.parametrize("make_optimizer", [optim.AdamW, optim.Rprop, partial(optim.SGD, momentum=0.9)])
def test_complex_parameters_are_updated_by_a_kernel(make_optimizer):
    def scenario(compile):
        params = [nn.Parameter(torch.randn(shape, dtype=torch.complex128)) for shape in ((3, 2), ())]
        optimizer = make_optimizer(params, lr=0.05)
        for _ in range(4):
            optimizer.zero_grad()
            (params[0] * params[1] - 1).abs().sum().backward()
            compile(lambda: optimizer.step())()
        return [param.detach() for param in params], copy.deepcopy(optimizer.state_dict()["state"])

    graphs = fused(agree(scenario, "cpu", fullgraph=False))
    assert graphs and all([kernel.kind for kernel in graph.kernels] == ["generated"] for graph in graphs)


def test_counters_of_float64_share_a_launch():
    torch.set_default_dtype(torch.float64)
    try:
        (graph,) = fused(agree(training(optim.NAdam), "cpu", fullgraph=False))
    finally:
        torch.set_default_dtype(torch.float32)
    assert [each.hits for each in jitnb.api.JOURNAL.units[0].variants if each.graph is graph] == [7]


def test_a_step_that_writes_to_the_gradients_still_does():
    def scenario(compile):
        param = nn.Parameter(torch.ones(4))
        param.grad, optimizer = torch.ones(4), optim.SGD([param], momentum=0.9, nesterov=True, foreach=True)
        return compile(lambda: (optimizer.step(), param.grad * 2)[1])()

    assert not fused(agree(scenario, "cpu", fullgraph=False))


class Doubled(optim.SGD):
    def step(self):
        super().step()
        super().step()


def halve_gradients(optimizer, args, kwargs):
    optimizer.param_groups[0]["params"][0].grad.mul_(0.5)


@pytest.mark.parametrize(
    "scenario",
    [
        training(optim.Adafactor),
        training(Doubled),
        training(optim.SGD, lambda optimizer: optimizer.register_step_pre_hook(halve_gradients)),
    ],
)
def test_other_optimizers_and_hooks_run_torchs_step(scenario):
    assert not fused(agree(scenario, "cpu", fullgraph=False))


@pytest.mark.parametrize("make_optimizer", [partial(optim.SGD, momentum=0.9, dampening=0.5), optim.Adam])
def test_an_interrupt_while_the_kernel_is_compiled_leaves_no_half_made_state(monkeypatch, make_optimizer):
    def interrupt(*args):
        raise KeyboardInterrupt

    jitnb.reset()
    param = nn.Parameter(torch.ones(4))
    param.grad, optimizer = torch.ones(4), make_optimizer([param])
    monkeypatch.setattr("jitnb.optimizers.kernels._capture", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jitnb.compile(lambda: optimizer.step())()
    assert not optimizer.state and torch.equal(param, torch.ones(4))


def test_a_steady_step_is_one_launch_and_runs_none_of_torchs_python(monkeypatch):
    params = [nn.Parameter(torch.ones(size)) for size in (3, 1, 5)]
    optimizer, calls = optim.AdamW(params), []
    for param in params:
        param.grad = torch.ones_like(param)
    step = jitnb.compile(lambda: optimizer.step())
    for _ in range(4):
        step()
    monkeypatch.setattr("jitnb.optimizers.stepping.next_update", None)
    optimizer.param_groups[0]["lr"] = 0.5
    with monkeypatch.context() as patch:
        patch.setattr("jitnb.optimizers.kernels.increment_versions", calls.append)  # only a launch for many calls it
        step()
    assert calls and optimizer.state[params[1]]["step"] == 5


@pytest.mark.parametrize("make_optimizer", [optim.Adam, optim.NAdam, partial(optim.SGD, momentum=0.9)])
def test_changes_between_steady_steps_are_followed(make_optimizer):
    def scenario(compile):
        params = [nn.Parameter(torch.randn(2, 3)) for _ in range(3)]
        optimizer = make_optimizer(params, lr=0.1)
        group, step = optimizer.param_groups[0], compile(lambda: optimizer.step())
        changes = [
            lambda: group.update(weight_decay=0.5),
            lambda: group.update(weight_decay=0.0, maximize=True),
            lambda: setattr(params[0], "grad", None),
            lambda: setattr(params[1], "grad", torch.randn(3, 2).t()),
            lambda: optimizer.state[params[2]].clear(),
            lambda: group.update(lr=torch.tensor(0.01)),
        ]
        for change in changes:
            for turn in range(5):
                for param in params:
                    param.grad = torch.randn(2, 3)
                change() if turn == 3 else None
                step()
        return params, [each._version > 20 for each in params], optimizer.state_dict()["state"]

    assert fused(agree(scenario, "cpu", fullgraph=False))


def test_parameters_that_come_to_share_their_state_are_stepped_in_turn():
    def scenario(compile):
        params = [nn.Parameter(torch.randn(2, 3)) for _ in range(2)]
        optimizer = optim.Adam(params, lr=0.1)
        step = compile(lambda: optimizer.step())
        for turn in range(4):
            for param in params:
                param.grad = torch.randn(2, 3)
            if turn == 2:
                optimizer.state[params[1]] = optimizer.state[params[0]]
            step()
        return params, optimizer.state_dict()["state"]

    assert fused(agree(scenario, "cpu", fullgraph=False))
