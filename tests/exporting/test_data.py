"""Numbers and sizes that data decides, and ints that vary: each program is saved, loaded and compared with eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import jitnb
from jitnb import Dim
from tests.exporting.test_export import reloaded

EXAMPLE = torch.tensor([1.0, -2.0, 3.0, 3.0, -5.0, 6.0])
# With many, one and no positive elements.
OTHERS = [torch.tensor(each) for each in ([2.0, 2, 4, 1, 7, 2], [-1.0, -1, 2, -3, -4, -1], [-1.0] * 6)]


def scatter_back(x):
    y, mask = x.clone(), x > 0
    y[mask] = x[mask].sqrt() * (x * 2)[mask]
    return y


def read_between_writes(x):
    y = x.clone()
    before = y[0].item()
    y.add_(10)
    return y * before + y[0].item()


def checked_length(x):
    n = (x > 0).sum().item()
    torch._check(n >= 0)
    return torch.ones(n), x[:n], x[n:], torch.arange(n) * 2, n + 1


READERS = {
    "item": lambda x: (x / x.abs().max().item(), x.sum().item(), (x[0] > 0).item()),
    "int and float": lambda x: x * int(x[0] * 1.5) + math.sqrt(float(x.abs().sum())),
    "powers": lambda x: ((-1) ** (n := (x > 1).sum().item()), x.long() * math.pow(n, 2)),
    "index": lambda x: x[x.argmax().item()] + x[x.argmin()],
    "tolist": lambda x: [part.sum() for part in x.split(torch.stack([(x > 0).sum(), (x <= 0).sum()]).tolist())],
    "nonzero": lambda x: ((x.view(2, 3) > 0).nonzero() + 1, *torch.where(x > 0), len(x.relu().nonzero())),
    "mask": lambda x: (x[x > 0].exp().sum(), x.view(3, 2)[x[:3] > 0] @ x.view(2, 3), x[x > 0][:2], x[x > 0][1::2]),
    "masked_select": lambda x: torch.cat([x.masked_select(x > 0), x]).softmax(0),
    "unique": lambda x: (*x.unique(return_inverse=True, return_counts=True), x.unique_consecutive()),
    "unique rows": lambda x: (x.view(2, 3).sign().unique(dim=1) * 2, x.view(3, 2).sign().unique(dim=0).flatten()),
    "counts": lambda x: (x.abs().long().bincount(), x.repeat_interleave((x > 0) * 2)),
    "nested": lambda x: (y := x[x > 0])[y > 2].unique(),
    "scatter back": scatter_back,
    "between writes": read_between_writes,
    "checked length": checked_length,
}


@pytest.mark.parametrize("name", READERS)
def test_a_program_reads_the_data_of_each_call(name, tmp_path):
    function = READERS[name]
    program = reloaded(jitnb.export(function, (EXAMPLE,)), tmp_path)
    for x in (EXAMPLE, *OTHERS):
        assert_close(program(x), function(x))


@pytest.mark.parametrize("example", OTHERS[1:])
def test_the_example_may_select_one_element_or_none(example):
    function = lambda x: (x[x > 0] * 2).cumsum(0)
    assert_close(jitnb.export(function, (example,))(EXAMPLE), function(EXAMPLE))


@pytest.mark.breaks("data_dependent_shape", "tensor_value")
def test_it_can_be_compiled_and_its_input_may_vary_too(tmp_path):
    function = lambda x, k: (scatter_back(x), *checked_length(x), x[-k:] * k)
    program = jitnb.export(function, (EXAMPLE, 2), dynamic_shapes=({0: Dim("n", min=2)}, "k"))
    compiled = jitnb.compile(reloaded(program, tmp_path), backend="aot_eager")
    for x, k in ((EXAMPLE, 3), (OTHERS[2][:4], 1)):
        assert_close(compiled(x, k), function(x, k))
    facts = jitnb.report(compiled).to_dict()
    assert facts["graphs"] and not facts["fallbacks"]


def test_gradients_flow_through_masks():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])

        def forward(self, x):
            y = torch.zeros_like(x)
            for sign, expert in zip((1, -1), self.experts):
                chosen = x[:, 0] * sign > 0
                y[chosen] = expert(x[chosen]).tanh()
            return y.square().sum() / x.abs().max().item()

    torch.manual_seed(0)
    model = Experts()
    program = jitnb.export(model, (EXAMPLE.view(3, 2),), loss_index=0)
    for x in (each.view(3, 2) for each in OTHERS):
        wanted = torch.autograd.grad(model(x), list(model.parameters()))
        assert_close(list(program(x)[1].values()), list(wanted))


def asserting(x):
    assert x.sum().item() > 0, "a positive sum"
    return x + 1


def checking(x):
    torch._check((x > 0).sum().item() >= 2)
    return x + 1


def asserting_a_tensor(x):
    assert (x > 0).any()
    return x + 1


ASSUMERS = [
    (asserting, r"with .*u0 > 0.*, where u0 is the number read at test_data.py, line \d+"),
    (checking, "with u0 >= 2, where u0 is the number read"),
    (asserting_a_tensor, r"the test at test_data.py, line \d+ being True"),
    (lambda x: x + 1 if len(x[x > 0]) else x - 1, "with u0 != 0, where u0 is the size found"),
    (lambda x: x + 1 if torch.equal(x[4], -x[0] * 5) or torch.allclose(x[0], x[1] - 1) else x, "being True"),
    (lambda x: x[x > -1.5].neg()[:4] + torch.ones(4) + (x > 0).nonzero()[:1].squeeze(), "exported with"),
    (lambda x: sum(x[i] for i in range((x > 0).sum().item())), "with u0 == 4"),
]


@pytest.mark.parametrize(("function", "message"), ASSUMERS)
@pytest.mark.breaks
def test_an_assumption_on_data_is_asserted(function, message, tmp_path):
    program = reloaded(jitnb.export(function, (EXAMPLE,)), tmp_path)
    assert_close(program(EXAMPLE * 1.25), function(EXAMPLE * 1.25))
    for run in (program, jitnb.compile(program, backend="aot_eager")):
        with pytest.raises(RuntimeError, match=message):
            run(OTHERS[2])


def test_a_size_that_is_found_to_equal_a_named_one_is_asserted_to():
    function = lambda x: torch.arange(len(x)) + x + x[x > 0]
    program = jitnb.export(function, (OTHERS[0],), dynamic_shapes=({0: Dim("n", min=2)},))
    assert_close(program(OTHERS[0][:4]), function(OTHERS[0][:4]))
    with pytest.raises(RuntimeError, match="u0 == n|n == u0"):
        program(EXAMPLE)


def test_an_int_argument_may_vary(tmp_path):
    function = lambda x, options: (x[: options["k"]] * options["k"], x.new_ones(options["size"]) + x, options["k"])
    shapes = {"x": {0: "n"}, "options": {"k": Dim("k", max=9), "size": "n"}}
    program = reloaded(jitnb.export(function, (EXAMPLE, {"k": 3, "size": 6}), dynamic_shapes=shapes), tmp_path)
    for size, k in ((6, 0), (4, 1), (1, 9)):
        args = EXAMPLE[:size], {"k": k, "size": size}
        assert_close(program(*args), function(*args))
    for options, message in [
        ({"k": 10, "size": 6}, r"options\['k'\]: expected k <= 9, got k = 10"),
        ({"k": -1, "size": 6}, "sizes: expected k >= 0, as when the program was exported, got k = -1"),
        ({"k": 1.0, "size": 6}, "expected an int, got a float"),
        ({"k": 1, "size": 5}, r"options\['size'\]: expected n = 6, got 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            program(EXAMPLE, options)
    with pytest.raises(ValueError, match="works only where k = 2"):
        jitnb.export(lambda x, k: x.sum(k - 2), (EXAMPLE, 2), dynamic_shapes={"k": "k"})


@pytest.mark.parametrize("scale", [1.5, 0.7])
def test_a_fractional_scale_leaves_the_sizes_free(scale, tmp_path):
    function = lambda x: F.interpolate(x, scale_factor=scale, mode="linear") + 1
    program = reloaded(jitnb.export(function, (torch.ones(1, 2, 8),), dynamic_shapes=({2: Dim("n", min=3)},)), tmp_path)
    compiled = jitnb.compile(program, backend="aot_eager")
    for x in (torch.arange(2.0 * n).view(1, 2, n) for n in (5, 10, 31)):
        assert_close((program(x), compiled(x)), (function(x),) * 2)
