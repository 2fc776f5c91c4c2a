"""Random programs of views, writes and arithmetic, and all that a caller can observe of them.

For a long run: `python -m tests.autograd.random_programs FIRST_SEED COUNT [BACKEND]`.
"""

import os
import random
import sys
import traceback
import warnings

import torch

import jitnb

VIEWS = """
    {a}.t() | {a}[1:] | {a}[..., ::2] | {a}[0] | {a}[..., -1] | {a}.view(-1) | {a}.reshape(-1) | {a}.unsqueeze(0)
    {a}.squeeze() | {a}.diagonal() | {a}.transpose(0, -1) | {a}.detach() | {a}.split(2)[1] | {a}.unbind(-1)[0]
    {a}.chunk(2, -1)[0] | {a}.expand(2, *{a}.shape) | {a}.unfold(0, 2, 2) | {a}.movedim(0, -1) | {a}.view_as({a})
    {a}[:0] | {a}.contiguous()
"""
MATHS = """
    {a} + {b} | {a} * {b} | {a}.sin() | {a}.tanh() | {a} * 2 | {a}.sum(0) | {a}.mean() | {a}.clone() | {a} @ {b}
    {a}.softmax(-1) | torch.cat([{a}, {b}]) | {a}.amax(-1) | {a}.relu() | torch.where({a} > 0, {a}, {b}) | {a}.flip(0)
    torch.zeros_like({a}) | {a}.float().double() | {a}.cumsum(0) | torch.dropout({a}, 0.5, True) | {a}.sort()[0]
    torch.var_mean({a}, correction=0)[1] | {a} * torch.rand({a}.shape) | {a} + ({b} > 0)
"""
WRITES = """
    {a}.add_({b}.clone()) | {a}.mul_(2) | {a}.mul_({b}.clone()) | {a}.zero_() | {a}.copy_({b}.clone()) | {a}.tanh_()
    {a}.fill_(3) | {a}.relu_() | {a}.masked_fill_({b} > 0, 0.5) | {a}.uniform_() | {a}.clamp_(-0.5, 0.5)
"""
SHAPES = [(4, 4), (4, 4), (4,), (3, 4), (2, 4, 4), (4, 1), ()]


def _templates(table):
    return [entry.strip() for line in table.strip().splitlines() for entry in line.split(" | ")]


def make_inputs(seed):
    """The arguments, and the leaves behind them."""
    pick, numbers = random.Random(seed), torch.Generator().manual_seed(seed)
    arguments, leaves = [], []
    for _ in range(3):
        shape = pick.choice(SHAPES)
        x = torch.randn((2, *shape), generator=numbers, dtype=torch.float64)
        kind = pick.choice(["plain", "leaf", "computed", "computed"])
        if kind == "computed":
            leaves.append(x.requires_grad_())
            x = x * 1
        x = x[1] if pick.random() < 0.3 else x[1].clone()
        x = x.t() if x.dim() == 2 and pick.random() < 0.3 else x
        if kind == "leaf":
            x = x.detach().requires_grad_()
            leaves.append(x)
        arguments.append(x)
    return arguments, leaves


def _define(lines, returned):
    source = "\n    ".join(["def program(v0, v1, v2):", *lines, f"return [{', '.join(returned)}]"])
    namespace = {"torch": torch}
    exec(source, namespace)
    return namespace["program"], source


def make_program(seed):
    """A program that eager can run and differentiate, grown one line at a time."""
    pick, lines, names = random.Random(seed), [], ["v0", "v1", "v2"]
    for _ in range(pick.randint(4, 16)):
        template = pick.choice(_templates(pick.choice([VIEWS, VIEWS, MATHS, MATHS, MATHS, WRITES, WRITES])))
        line = f"v{len(names)} = " + template.format(a=pick.choice(names[-4:]), b=pick.choice(names))
        line = f"with torch.no_grad(): {line}" if pick.random() < 0.08 else line
        try:
            results = _define([*lines, line], [*names, f"v{len(names)}"])[0](*make_inputs(seed)[0])
            total = sum(result.sum() for result in results)
            if total.requires_grad:
                total.backward()
        except (RuntimeError, IndexError, ValueError):
            continue
        lines.append(line)
        names.append(f"v{len(names)}")
    return _define(
        lines, [*pick.sample(names, pick.randint(0, 3)), names[-1], f"{names[-1]}.cos()"][pick.randint(0, 1) :]
    )


def observe(program, seed):
    pick = random.Random(seed)
    arguments, leaves = make_inputs(seed)
    versions = [x._version for x in arguments]
    torch.manual_seed(seed)
    results = program(*arguments)
    everything = [*results, *arguments]
    seen = {
        "values": [x.detach().clone() for x in everything],
        "strides": [[s for n, s in zip(x.shape, x.stride()) if n > 1 and x.numel()] for x in everything],
        "requires_grad": [x.requires_grad for x in everything],
        "identity": [[x is y for y in everything] for x in everything],
        "written": [x._version > version for x, version in zip(arguments, versions)],
        "next_draw": torch.rand(2),
    }
    # Whether a gradient passes through a view that was passed in and written to depends on which alias is read.
    watched = [x for x in everything if x.grad_fn is not None and not (x._is_view() and any(x is y for y in arguments))]
    for x in watched:
        x.retain_grad()
    losses = [(x * x).sum() for x in results if x.requires_grad and pick.random() < 0.7]
    is_second_order = losses and pick.random() < 0.3
    if not any(seen["written"]):
        for x in everything:
            if 0 not in x.stride():
                x.data.mul_(1.5)
    if is_second_order:
        slopes = torch.autograd.grad(sum(losses), leaves, create_graph=True, allow_unused=True)
        losses = [(slope * slope).sum() for slope in slopes if slope is not None and slope.requires_grad]
        watched = []
    if losses:
        sum(losses).backward()
    seen["gradients"] = [x.grad for x in (*leaves, *watched)]
    for x in results:
        if 0 not in x.stride():
            x.data.add_(1)
    seen["sharing"] = [x.detach() for x in everything]
    return seen


def check(compile, seed):
    program, source = make_program(seed)
    want = observe(program, seed)
    try:
        torch.testing.assert_close(observe(compile(program), seed), want, equal_nan=True, rtol=1e-6, atol=1e-6)
    except Exception as error:
        error.add_note(f"seed {seed}:\n{source}")
        raise


if __name__ == "__main__":
    os.environ["JITNB_STRICT"] = "1"
    warnings.simplefilter("ignore")
    first, count, backend = int(sys.argv[1]), int(sys.argv[2]), (*sys.argv[3:], "auto")[0]
    failures = 0
    for seed in range(first, first + count):
        jitnb.reset()
        try:
            check(jitnb.compile(backend=backend), seed)
        except Exception as error:
            failures += 1
            print(*traceback.format_exception(error, limit=-1), sep="", flush=True)
    print(f"{count - failures}/{count} programs equal to eager")
    sys.exit(failures > 0)
