"""A compiled module under DistributedDataParallel: this file runs itself as two gloo ranks on loopback."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import jitnb


def train(model, rank):
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(6, 4, dtype=torch.float64)).square().mean().backward()
        optimizer.step()
    return list(model.state_dict().values())


def run_rank(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 2)).double()
    model.spare = nn.Parameter(torch.ones(2))
    parallel = lambda module: DistributedDataParallel(module, find_unused_parameters=True)
    want = train(parallel(copy.deepcopy(model)), rank)
    for compiled in (parallel(jitnb.compile(copy.deepcopy(model))), jitnb.compile(parallel(copy.deepcopy(model)))):
        jitnb.reset()
        torch.testing.assert_close(train(compiled, rank), want)
        assert any(kernel["kind"] == "generated" and kernel["calls"] for kernel in jitnb.report().to_dict()["kernels"])
    dist.destroy_process_group()


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="this build of torch has no gloo")
def test_two_ranks_follow_eager(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    root = str(Path(jitnb.__file__).parents[1])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": root}
    command = lambda rank: [sys.executable, __file__, str(rank), str(tmp_path / "store")]
    ranks = [subprocess.Popen(command(rank), env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
