"""Training in several processes. This file runs itself as two gloo ranks on loopback, which share one disk cache."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import jitnb

DEPTH = 10
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(4, 8), nn.ModuleList(Block() for _ in range(DEPTH))
        self.double()

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x.tanh()


def train(model):
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(6, 4, dtype=torch.float64)).square().mean().backward()
        optimizer.step()
    return list(model.state_dict().values())


def kernel_calls(phase):
    """Of each generated kernel so far, once it is clear that nothing ran eagerly."""
    facts = jitnb.report().to_dict()
    assert not (facts["breaks"] or facts["fallbacks"] or facts["recompiles"]), jitnb.report()
    kernels = [each for each in facts["kernels"] if (each["kind"], each["phase"]) == ("generated", phase)]
    return [each["calls"] for each in kernels]


def compiled_before_and_after(parallel, make):
    for wrap in (lambda module: parallel(jitnb.compile(module)), lambda module: jitnb.compile(parallel(module))):
        jitnb.reset()
        yield wrap(make())


@scenario
def ddp_follows_eager():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 2)).double()
        model.spare = nn.Parameter(torch.ones(2))
        return model

    parallel = lambda module: DistributedDataParallel(module, find_unused_parameters=True)
    want = train(parallel(make()))
    for compiled in compiled_before_and_after(parallel, make):
        torch.testing.assert_close(train(compiled), want)
        assert set(kernel_calls("backward")) == {3} and len(jitnb.report().to_dict()["graphs"]) == 1


@scenario
def ddp_reduces_during_the_backward_pass():
    progress = []

    def reduce(_, bucket):
        progress.append(sum(kernel_calls("backward")))
        return dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future().then(lambda done: done.value()[0])

    def parallel(module):
        replica = DistributedDataParallel(module, bucket_cap_mb=0.004)
        replica.register_comm_hook(None, reduce)
        return replica

    want = train(parallel(Deep()))
    for compiled in compiled_before_and_after(parallel, Deep):
        torch.testing.assert_close(train(compiled), want)
        progress.clear()
        compiled(torch.ones(6, 4, dtype=torch.float64)).sum().backward()
        assert len(set(progress)) >= DEPTH // 2, progress


@scenario
def fully_shard_follows_eager():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        return model

    mesh, whole = init_device_mesh("cpu", (2,)), lambda shards: [each.full_tensor() for each in shards]
    want = whole(train(sharded(Deep())))
    torch.testing.assert_close(whole(train(jitnb.compile(sharded(Deep())))), want)
    assert max(kernel_calls("forward")) == max(kernel_calls("backward")) == 3 * DEPTH
    assert len(jitnb.report().to_dict()["graphs"]) == 3  # before the blocks, of all the blocks, and after them


@scenario
def a_collective_runs_between_graphs():
    def total(x):
        x = x * 2
        dist.all_reduce(x)
        return x + 1

    assert jitnb.compile(total, fullgraph=True)(torch.full((2,), 1.0 + dist.get_rank())).tolist() == [7, 7]
    assert kernel_calls("inference") == [1, 1]


@scenario
def ranks_fill_one_cache_at_once():
    """Both compile the same new graph at the same moment, and then both read what was stored."""
    x = torch.linspace(-1, 1, 35).view(5, 7)
    for _ in range(2):
        jitnb.reset()
        dist.barrier()
        torch.testing.assert_close(jitnb.compile(lambda x: x.sin().softmax(1))(x), x.sin().softmax(1))
        assert kernel_calls("inference") == [1]
    dist.barrier()
    names = [path.name for path in Path(os.environ["JITNB_CACHE_DIR"]).rglob("*") if path.is_file()]
    assert names and not any(name.endswith(".partial") for name in names)


def run_rank(rank, folder):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    outcomes = {}
    for each in SCENARIOS:
        jitnb.reset()
        try:
            outcomes[each.__name__] = each()
        except AssertionError:
            outcomes[each.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("this build of torch has no gloo")
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(jitnb.__file__).parents[1]),
        "JITNB_CACHE_DIR": str(folder / "cache"),
    }
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), folder], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", [each.__name__ for each in SCENARIOS])
def test_two_ranks(outcomes, name):
    for rank in outcomes:
        assert rank[name] is None, rank[name]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
