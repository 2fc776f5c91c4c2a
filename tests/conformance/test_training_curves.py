"""100 seeded steps with dropout and AdamW. In float64, since in float32 eager drifts from itself by percents.

`python -m tests.conformance.test_training_curves` runs them at the benchmark's sizes.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitnb
from benchmarks.workloads import GPT, convnet
from tests.conformance.observing import kernels_run


def gpt_task(is_small):
    model = GPT(32, 16, 2, 8) if is_small else GPT()
    for block in model.blocks:
        block.mlp.append(nn.Dropout(0.1))
    ids = torch.randint(model.tokens.num_embeddings, (5, 4, model.places.num_embeddings))
    return model, [(x, x.roll(-1, 1).flatten()) for x in ids]


def convnet_task(is_small):
    model, (batch, side) = convnet(), (4, 4) if is_small else (16, 32)
    model.insert(3, nn.Dropout(0.1))
    return model, [(torch.randn(batch, 3, side, side).double(), torch.randint(10, (batch,))) for _ in range(5)]


def losses(task, is_small, compile):
    torch.manual_seed(0)
    model, batches = task(is_small)
    optimizer = torch.optim.AdamW(model.double().parameters())

    @compile
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).flatten(0, -2), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return torch.stack([step(*batches[i % len(batches)]) for i in range(100)])


def largest_gap(task, is_small):
    jitnb.reset()
    gap = (losses(task, is_small, jitnb.compile) - losses(task, is_small, lambda step: step)).abs().max()
    facts = jitnb.report().to_dict()
    assert kernels_run("generated") and not facts["breaks"] and not facts["fallbacks"] and not facts["recompiles"]
    return gap.item()


@pytest.mark.parametrize("task", [gpt_task, convnet_task])
def test_the_loss_follows_eagers(task):
    assert largest_gap(task, is_small=True) < 1e-6


if __name__ == "__main__":
    print({task.__name__: largest_gap(task, is_small=False) for task in (gpt_task, convnet_task)})
