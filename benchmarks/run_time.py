"""Speed once compiled."""

import contextlib
import math
import statistics
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import jitnb
from benchmarks import harness
from benchmarks.harness import PEER, header, race, row
from benchmarks.routines import fma_limit
from benchmarks.workloads import GPT, WORKLOADS, convnet, training


def _copy_bandwidth():
    """Bytes read and written per second, by a copy the size of the fusion workloads' tensors."""
    source, target = torch.ones(1 << 20), torch.ones(1 << 20)
    return 2 * source.nbytes / min(harness.seconds(lambda: target.copy_(source), 20) for _ in range(10))


def kernels_per_call(step, calls):
    """The wall time of a call, and each kernel with the number of times it ran and the time it took in one."""
    before = harness.facts()["kernels"]
    wall = harness.seconds(step, calls)
    pairs = zip(before, harness.facts()["kernels"], strict=True)
    return wall, [(b, (b["calls"] - a["calls"]) / calls, (b["seconds"] - a["seconds"]) / calls) for a, b in pairs]


class _OneTotal(contextlib.nullcontext):
    """In place of the counter's hooks on modules, which `autograd.grad` refuses where a module's input is a leaf."""

    parents = frozenset({"Global"})


def product_flops(step):
    """Of one eager call's matmuls, convolutions and attention, with the terms that meet padding or a ReLU's zeros."""

    def attention(products, query, key, is_causal):
        return 2 * products * math.prod(query) * key[2] // (1 + is_causal)

    aten = torch.ops.aten
    formulas = {  # PyTorch has none for the CPU's attention
        aten._scaled_dot_product_flash_attention_for_cpu: (
            lambda query, key, value, dropout=0, is_causal=False, **_: attention(2, query, key, is_causal)
        ),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda gradient, query, key, *rest, **_: attention(4, query, key, rest[-1])
        ),
    }
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    counter.mod_tracker = _OneTotal()
    with counter:
        step()
    return counter.get_total_flops()


def _against_peak(seconds, times):
    """`seconds` is what the products would take if the processor did nothing but multiply-adds."""
    if not seconds:
        return "", "", ""
    return f"{seconds / times['eager']:.0%}", f"{seconds / times['jitnb']:.0%}", f"{times['eager'] / seconds:.2f}x"


def speed(names, peers=(PEER,)):
    flops, bandwidth = fma_limit() * 1e9, _copy_bandwidth()
    columns = ["Eager, us", *(f"{name}, speed-up" for name in (*peers, "jitnb")), "Share of the limit", "In kernels"]
    columns += ["Eager's share of the peak", "jitnb's", "Bound on a speed-up"]
    header(f"Speed (limits: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s)", "Workload", *columns)
    groups = defaultdict(list)
    for name in names:
        harness.reset()
        work = harness.build(name)
        steps = {contender: harness.stepper(contender, work) for contender in ("eager", *peers, "jitnb")}
        harness.require_eagers_results(steps["jitnb"](), steps["eager"]())
        facts = harness.facts()
        assert facts["graphs"] and not facts["breaks"] and not facts["fallbacks"], f"{name} is not one graph"
        times = race(steps)
        wall, kernels = kernels_per_call(steps["jitnb"], max(3, int(0.2 / times["jitnb"])))
        floor = sum(runs * max(k["flops"] / flops, k["bytes"] / bandwidth) for k, runs, _ in kernels)
        shares = floor / times["jitnb"], sum(seconds for *_, seconds in kernels) / wall
        speed_ups = [times["eager"] / times[contender] for contender in (*peers, "jitnb")]
        groups[WORKLOADS[name][0]].append(speed_ups)
        cells = [*(f"{x:.2f}x" for x in speed_ups), *(f"{x:.0%}" for x in shares)]
        row(name, f"{times['eager'] * 1e6:.1f}", *cells, *_against_peak(product_flops(steps["eager"]) / flops, times))
    header("Geometric means", "Group", "jitnb against eager", *(f"against {peer}" for peer in peers))
    for group, rows in groups.items():
        *theirs, ours = (statistics.geometric_mean(column) for column in zip(*rows))
        row(group, f"{ours:.2f}x", *(f"{ours / peer:.2f}x" for peer in theirs))


def batched_models():
    """Name -> a function from a batch size to a training workload; all of one name share a model and a function."""
    gpt, net = GPT(), convnet()
    gpt_loss = lambda x, y: F.cross_entropy(gpt(x).flatten(0, 1), y.flatten())
    net_loss = lambda x, y: F.cross_entropy(net(x), y)
    return {
        "gpt_train": lambda n: training(gpt, gpt_loss, torch.randint(512, (n, 128)), torch.randint(512, (n, 128))),
        "convnet_train": lambda n: training(net, net_loss, torch.randn(n * 4, 3, 32, 32), torch.randint(10, (n * 4,))),
    }


def symbolic(_):
    header("Symbolic batch size", "Workload", "Time against static")
    torch.set_grad_enabled(True)
    for name, sized in batched_models().items():
        harness.reset()
        work = sized(4)
        static, general = jitnb.compile(work.fn, dynamic=False), jitnb.compile(work.fn)
        for other in (sized(2), sized(3)):
            general(*other.args)
        step = lambda fn, work=work: lambda: torch.autograd.grad(fn(*work.args), work.trainable)
        times = race({"static": step(static), "symbolic": step(general)})
        row(name, f"{times['symbolic'] / times['static']:.2f}x")


def python_loop(_):
    def count(x):
        total = 0
        for i in range(1_000_000):
            total += i % 7
        return x * total

    header("A Python loop of a million passes", "First call, s", "Time against eager")
    x, compiled = torch.ones(4), jitnb.compile(count)
    first = harness.seconds(lambda: compiled(x))
    times = race({"eager": lambda: count(x), "jitnb": lambda: compiled(x)}, rounds=5)
    row(f"{first:.2f}", f"{times['jitnb'] / times['eager']:.2f}x")


_SET_UP = """
import torch, torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode
from benchmarks.workloads import GPT
model, ids = GPT(), torch.randint(512, (4, 128))
optimizer = torch.optim.AdamW(model.parameters())
"""
_LOOP = """
for step in range(20):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(ids).flatten(0, 1), ids.roll(-1, 1).flatten())
    loss.backward()
    optimizer.step()
"""


def training_cell(_):
    from IPython.core.interactiveshell import InteractiveShell

    header("A top-level training loop (GPT, AdamW)", "Eager, ms a step", "%%compile, ms a step", "Speed-up")
    torch.set_grad_enabled(True)
    harness.reset()
    shell = InteractiveShell.instance()
    run = lambda cell: lambda: shell.run_cell(cell, store_history=True).raise_error()
    run(f"%load_ext jitnb\n{_SET_UP}")()
    times = race({"eager": run(_LOOP), "jitnb": run(f"%%compile -q{_LOOP}")}, rounds=3)
    row(*(f"{times[name] / 20 * 1e3:.1f}" for name in times), f"{times['eager'] / times['jitnb']:.2f}x")
