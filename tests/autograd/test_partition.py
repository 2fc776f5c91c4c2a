"""What is saved for the backward, and what the journal says of it."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitnb
from jitnb.autograd import mincut
from tests.autograd.harness import agree, leaf, saved_bytes


def training(make_model, *shape):
    def scenario(compile):
        model = make_model().double()
        loss = compile(lambda x: model(x).square().mean())(torch.randn(shape, dtype=torch.float64))
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    return scenario


def mlp():
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16))))


def convnet():
    return nn.Sequential(*(m for _ in range(3) for m in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())))


@pytest.mark.parametrize("scenario", [training(mlp, 32, 16), training(convnet, 4, 4, 8, 8)])
def test_min_cut_saves_far_less_than_eager(scenario):
    (everything,), (cut,) = agree(scenario, partitioner="save_all"), agree(scenario)
    assert saved_bytes(everything) == everything.eager_saved_bytes == cut.eager_saved_bytes
    assert saved_bytes(cut) < 0.55 * saved_bytes(everything)


def test_eagers_bytes_are_those_that_eager_saves():
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    model, x = mlp().double(), torch.randn(32, 16, dtype=torch.float64)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x).square().mean()
    for given in (x, *model.parameters()):
        storages.pop(given.data_ptr(), None)
    (graph,) = agree(training(mlp, 32, 16))
    assert graph.eager_saved_bytes == sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("budget", [0.75, 0.5, 0.0])
def test_memory_budget_is_kept(budget):
    (usual,), (frugal,) = agree(training(mlp, 32, 16)), agree(training(mlp, 32, 16), memory_budget=budget)
    assert saved_bytes(frugal) <= budget * saved_bytes(usual)


def test_dropout_saves_a_byte_an_element():
    (graph,) = agree(lambda compile: torch.autograd.grad(compile(lambda x: F.dropout(x, 0.5))(x := leaf(100)).sum(), x))
    assert [(tensor.type, tensor.bytes) for tensor in graph.saved] == [("bool[100]", 100)]


def test_checkpoint_saves_only_what_enters_it():
    def scenario(compile):
        blocks, x = [mlp().double() for _ in range(2)], leaf(32, 16)

        def f(x):
            for block in blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x.sum()

        return torch.autograd.grad(compile(f)(x), [x, *blocks[0].parameters()])

    (graph,) = agree(scenario)
    assert saved_bytes(graph) == graph.eager_saved_bytes == 32 * 16 * 8


def test_maximum_finds_its_winners_after_fusion():
    def scenario(compile):
        x = leaf(8, 33, dtype=torch.float32)
        return torch.autograd.grad(compile(lambda x: (x * x + x).tanh().amax(1).sum())(x), x)

    agree(scenario, "cpu")


def test_journal_speaks_in_the_users_names():
    def f(x, weight):
        hidden = x @ weight
        return hidden.sin().sum()

    line = f.__code__.co_firstlineno + 1
    (graph,) = agree(lambda compile: compile(f)(leaf(2, 3), leaf(3, 4)))
    saved = {tensor.name: tensor for tensor in graph.saved}
    assert {name: tensor.is_input for name, tensor in saved.items()} == {"x": True, "weight": True, "hidden": False}
    assert (saved["hidden"].bytes, saved["hidden"].origin.line, saved["hidden"].consumers) == (64, line, ("cos",))
    backward = {node.name: node for node in graph.listings["backward"].nodes}
    assert (backward["grad_weight"].forward_node, backward["grad_weight"].origin.line) == ("hidden", line)
    assert {node.role for node in backward.values() if node.op == "output"} == {"gradient of x", "gradient of weight"}
    assert "hidden: float64[2, 4] = aten.mm(x, weight)" in graph.listings["forward"].text
    assert "= forward(x, weight)" in graph.wrapper


def test_graph_that_needs_no_wrapper_has_none():
    (graph,) = agree(lambda compile: compile(lambda x: x * 2)(torch.randn(3)))
    assert (graph.wrapper, set(graph.listings)) == ("", {"captured", "inference"})


@pytest.mark.parametrize("seed", range(20))
def test_cut_is_the_minimum_of_all_cuts(seed):
    pick = random.Random(seed)
    edges = [(*pick.sample(range(8), 2), pick.randint(0, 9)) for _ in range(24)]
    edges += [(*pick.sample(range(2, 8), 2), math.inf) for _ in range(3)]
    cost = lambda behind: sum(capacity for tail, head, capacity in edges if head in behind and tail not in behind)
    every = ({mincut.SINK, *some} for size in range(7) for some in itertools.combinations(range(2, 8), size))
    assert cost(mincut.sink_side(8, edges)) == min(map(cost, every))


def test_bad_choice_of_a_partitioner_is_named():
    compiled = jitnb.aot_function(lambda x: x.sin(), partitioner=lambda joint: ["sin"])
    with pytest.raises(ValueError, match="chose 'sin', which is not a tensor"):
        compiled(leaf(2))


def test_a_norm_is_recomputed_from_copies_of_its_parameters():
    (graph,) = agree(training(lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)), 32, 8))
    assert [tensor.bytes for tensor in graph.saved if tensor.name.startswith("copy of")] == [64, 64]
    assert sum(tensor.type == "float64[32, 8]" and not tensor.is_input for tensor in graph.saved) == 1
