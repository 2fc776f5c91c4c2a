"""Many small programs at odd sizes, to find where compiled code is weakest: `python -m benchmarks.sweep [PATTERN]`."""

import argparse
import os
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import jitnb
from benchmarks import harness
from benchmarks.harness import PEER, header, row
from benchmarks.routines import seconds_per_call


class Program(NamedTuple):
    fn: Callable
    arguments: list  # a shape stands for random floats, and a function for what it makes
    trains: bool = False  # the gradients of all the float arguments are taken too
    symbolic: bool = False
    is_one_graph: bool = True


def whole(limit, *shape, dtype=torch.int64):
    return partial(torch.randint, limit, shape, dtype=dtype)


def typed(dtype, *shape):
    return lambda: torch.randn(shape).to(dtype)


def many(count, *shape):
    return lambda: [torch.randn(shape) for _ in range(count)]


def complexes(*shape):
    return partial(torch.randn, shape, dtype=torch.complex64)


def channels_last(*shape):
    return lambda: torch.randn(shape).contiguous(memory_format=torch.channels_last)


def chances(*shape):
    return lambda: (3 * torch.randn(shape)).softmax(-1)


def flags(*shape):
    return whole(2, *shape, dtype=torch.bool)


def nucleus(logits):
    ranked, order = logits.sort(descending=True)
    is_dropped = ranked.softmax(-1).cumsum(-1) > 0.9
    return logits.masked_fill(is_dropped.scatter(1, order, is_dropped), -100).logsumexp(-1)


def standardise(x):
    return (x - x.mean(0)) / x.std(0)


def nbody(p, m):
    d = p[None] - p[:, None]
    return (d * (((d * d).sum(-1) + 1e-2) ** -1.5 * m)[..., None]).sum(1)


def life(board):
    near = sum(board.roll((i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - board
    return ((near == 3) | (near == 2) & (board == 1)).to(board.dtype)


PROGRAMS = {
    # Pointwise work and copies
    "add": Program(lambda x, y: x + y, [(701, 1013), (701, 1013)]),
    "add, short rows": Program(lambda x, y: x + y, [(200003, 3), (3,)]),
    "add, rows of 11": Program(lambda x, y: x * y + 1, [(60001, 11), (60001, 1)]),
    "add, transposed": Program(lambda x, y: x + y.T, [(701, 1013), (1013, 701)]),
    "tanh": Program(torch.tanh, [(500009,)]),
    "log": Program(lambda x: x.abs().log(), [(500009,)]),
    "exp, float64": Program(torch.exp, [typed(torch.float64, 300007)]),
    "sine": Program(torch.sin, [(500009,)]),
    "power": Program(lambda x, y: x.abs() ** y, [(200003,), (200003,)]),
    "gelu": Program(F.gelu, [(500009,)]),
    "silu, bfloat16": Program(F.silu, [typed(torch.bfloat16, 700001)]),
    "remainder": Program(lambda x, y: x % (y + 1), [whole(10**6, 300007), whole(99, 300007)]),
    "bytes to floats": Program(lambda x: x.permute(2, 0, 1) / 255, [whole(256, 501, 703, 3, dtype=torch.uint8)]),
    "game of life": Program(life, [whole(2, 501, 703, dtype=torch.uint8)]),
    "to channels last": Program(lambda x: x.permute(0, 2, 3, 1).contiguous(), [(7, 19, 57, 61)]),
    "flip": Program(lambda x: x.flip(1), [(701, 1013)]),
    "every third": Program(lambda x: x[:, ::3] * 2, [(701, 2027)]),
    "triangle": Program(torch.tril, [(811, 811)]),
    "repeat": Program(lambda x: x.repeat(3, 5), [(211, 203)]),
    "repeat each": Program(lambda x: x.repeat_interleave(3, 1), [(409, 503)]),
    "pixel shuffle": Program(lambda x: F.pixel_shuffle(x, 3), [(3, 27, 83, 85)]),
    "reflection": Program(lambda x: F.pad(x, (3, 3, 3, 3), "reflect"), [(5, 13, 91, 93)]),
    "one hot": Program(lambda y: F.one_hot(y, 37).float(), [whole(37, 15013)]),
    "transpose": Program(lambda x: x.T.contiguous(), [(701, 1013)], trains=True),
    "transpose, bytes": Program(lambda x: x.T.contiguous(), [whole(256, 1401, 1013, dtype=torch.uint8)]),
    "transpose, bfloat16": Program(lambda x: x.T.contiguous(), [typed(torch.bfloat16, 701, 1013)]),
    "split heads": Program(lambda x: x.transpose(1, 2).contiguous(), [(7, 197, 6, 52)]),
    "copy": Program(torch.clone, [(500009,)]),
    "ones": Program(torch.ones_like, [(500009,)]),
    "roll": Program(lambda x: x.roll((3, -5), (1, 2)), [(7, 57, 59, 23)], trains=True),
    "zero padding": Program(lambda x: F.pad(x, (1, 2, 1, 2)), [(5, 43, 45, 47)], trains=True),
    "edge padding": Program(lambda x: F.pad(x, (2, 2, 2, 2), "replicate"), [(5, 43, 27, 29)], trains=True),
    "circular padding": Program(lambda x: F.pad(x, (1, 1, 1, 1), "circular"), [(5, 13, 91, 93)], trains=True),
    "reflection, trained": Program(lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), [(5, 33, 61, 63)], trains=True),
    "padding, bytes": Program(lambda x: F.pad(x, (4, 4, 4, 4)), [whole(256, 129, 3, 32, 32, dtype=torch.uint8)]),
    "padding, bfloat16": Program(lambda x: F.pad(x, (1, 1, 1, 1)), [typed(torch.bfloat16, 5, 43, 45, 47)]),
    "diagonal matrices": Program(torch.diag_embed, [(301, 43)]),
    "differences": Program(torch.diff, [(701, 1013)], trains=True),
    "masked fill": Program(lambda x, m: x.masked_fill(m, 0), [(701, 1013), flags(701, 1013)], trains=True),
    "outer product": Program(torch.outer, [(701,), (1013,)], trains=True),
    "gated unit": Program(F.glu, [(2003, 302)], trains=True),
    "PReLU": Program(F.prelu, [(7, 35, 43, 47), (35,)], trains=True),
    # Integers, bools, half types and complex numbers
    "logic": Program(lambda x, y: x & ~y, [flags(2000003), flags(2000003)]),
    "compare": Program(torch.gt, [(701, 1013), (701, 1013)]),
    "hash": Program(lambda x: (x * 2654435761 >> 7) ^ x, [whole(10**6, 300007)]),
    "integer product": Program(torch.mul, [whole(999, 300007), whole(999, 300007)]),
    "floor division": Program(lambda x: x // 7, [whole(10**6, 300007)]),
    "floats to integers": Program(lambda x: x.long(), [(500009,)]),
    "integers to floats": Program(lambda x: x.float(), [whole(10**6, 500009)]),
    "floats to bytes": Program(lambda x: (x * 255).clamp(0, 255).byte(), [(500009,)]),
    "sum of integers": Program(lambda x: x.sum(1), [whole(99, 701, 1013)]),
    "largest integer": Program(torch.max, [whole(10**6, 500009)]),
    "count of flags": Program(torch.sum, [flags(2000003)]),
    "all, columns": Program(lambda x: ~x.all(0), [flags(1409, 2027)]),
    "to bfloat16": Program(lambda x: x.bfloat16(), [(700001,)]),
    "add, float16": Program(torch.add, [typed(torch.float16, 700001), typed(torch.float16, 700001)]),
    "add, bfloat16": Program(torch.add, [typed(torch.bfloat16, 700001), typed(torch.bfloat16, 700001)]),
    "relu, bfloat16": Program(F.relu, [typed(torch.bfloat16, 700001)], trains=True),
    "sum, bfloat16": Program(lambda x: x.sum(1), [typed(torch.bfloat16, 701, 1013)]),
    "softmax, bfloat16": Program(lambda x: x.softmax(1), [typed(torch.bfloat16, 701, 1013)], trains=True),
    "layer norm, float16": Program(lambda x: F.layer_norm(x, (771,)), [typed(torch.float16, 701, 771)], trains=True),
    "complex product": Program(torch.mul, [complexes(301, 1013), complexes(301, 1013)]),
    "complex add": Program(torch.add, [complexes(301, 1013), complexes(301, 1013)]),
    "complex sum": Program(torch.sum, [complexes(500009)]),
    "complex sum of rows": Program(lambda x: x.sum(1), [complexes(501, 1013)]),
    "complex magnitude": Program(torch.abs, [complexes(300007)]),
    # Joining
    "cat of 2": Program(lambda x, y: torch.cat([x, y], 1), [(2003, 151), (2003, 77)]),
    "cat of 30": Program(lambda xs: torch.cat(xs, 1), [many(30, 503, 19)]),
    "cat of 200": Program(torch.cat, [many(200, 7, 33)], is_one_graph=False),
    "cat of 1,000": Program(lambda xs: torch.cat(xs), [many(1000, 7, 33)], is_one_graph=False),
    "stack of 1,000": Program(lambda xs: torch.stack(xs).mean(0), [many(1000, 75)], is_one_graph=False),
    "stack of 3, innermost": Program(lambda xs: torch.stack(xs, -1), [many(3, 401, 403)]),
    "stack of 13, innermost": Program(lambda xs: torch.stack(xs, -1), [many(13, 40009)]),
    "stack of 13": Program(torch.stack, [many(13, 211, 203)]),
    "stack of 40 small": Program(torch.stack, [many(40, 7, 33)]),
    # Reductions
    "sum": Program(torch.sum, [(1500007,)]),
    "sum of short rows": Program(lambda x: x.sum(1), [(100003, 9)]),
    "sum of few columns": Program(lambda x: x.sum(0), [(200003, 5)]),
    "sum of 33 columns": Program(lambda x: x.sum(0), [(19001, 33)]),
    "sum of many columns": Program(lambda x: x.sum(0), [(37, 30011)]),
    "sum of the middle": Program(lambda x: x.sum(1), [(53, 301, 67)]),
    "sum of a square's columns": Program(lambda x: x.sum(0), [(1021, 1031)]),
    "count": Program(lambda x: (x > 0).sum(1), [(701, 1013)]),
    "any": Program(lambda x: x.any(1), [whole(2, 1409, 2027, dtype=torch.bool)]),
    "largest in rows": Program(lambda x: x.amax(1), [(701, 1013)]),
    "largest in columns": Program(lambda x: x.amax(0), [(20011, 43)]),
    "argmax": Program(lambda x: x.argmax(1), [(20011, 37)]),
    "argmax of one row": Program(lambda x: x.argmax(-1), [(1, 50257)]),
    "argmax of channels": Program(lambda x: x.argmax(1), [(3, 21, 97, 101)]),
    "largest and its place": Program(lambda x: x.max(1).values, [(701, 1013)], trains=True),
    "product of rows": Program(lambda x: x.prod(1), [(50021, 13)]),
    "mean of images": Program(lambda x: x.mean((2, 3)), [(17, 509, 7, 7)], trains=True),
    "mean of channels": Program(lambda x: x.mean((0, 2, 3)), [(17, 67, 23, 25)]),
    "log of sum of exponentials": Program(lambda x: x.logsumexp(1), [(20011, 13)], trains=True),
    "cosine similarity": Program(F.cosine_similarity, [(3001, 131), (3001, 131)], trains=True),
    "distances": Program(lambda x, y: torch.cdist(x, y, 1), [(301, 19), (403, 19)]),
    "mean squared error": Program(F.mse_loss, [(701, 1013), (701, 1013)], trains=True),
    "norm": Program(lambda x: x.norm(dim=1), [(5003, 131)]),
    "variance": Program(torch.var, [(900001,)]),
    "dot": Program(torch.dot, [(700001,), (700001,)]),
    "mean of columns, from memory": Program(lambda x: x.mean(0), [(150001, 101)]),
    "standardise 75 columns": Program(standardise, [(20000, 75)]),
    "standardise 5 columns": Program(standardise, [(200003, 5)]),
    "softmax": Program(lambda x: x.softmax(1), [(701, 1013)]),
    "softmax of columns": Program(lambda x: x.softmax(0), [(701, 1013)]),
    "softmax of channels": Program(lambda x: x.log_softmax(1), [(3, 21, 97, 101)], trains=True),
    "softmax of one row": Program(lambda x: x.softmax(0), [(50257,)]),
    "layer norm": Program(lambda x, w: F.layer_norm(x, (77,), w, w), [(7001, 77), (77,)], trains=True),
    "group norm": Program(lambda x, w: F.group_norm(x, 5, w, w), [(7, 35, 43, 47), (35,)], trains=True),
    "group norm, forward": Program(lambda x, w: F.group_norm(x, 5, w, w), [(7, 35, 43, 47), (35,)]),
    "group norm, small images": Program(lambda x, w: F.group_norm(x, 32, w, w), [(17, 256, 7, 7), (256,)], trains=True),
    "instance norm": Program(F.instance_norm, [(7, 35, 43, 47)], trains=True),
    "layer norm, forward": Program(lambda x, w: F.layer_norm(x, (771,), w, w), [(701, 771), (771,)]),
    "batch norm": Program(lambda x, w: F.batch_norm(x, None, None, w, w, True), [(3001, 203), (203,)], trains=True),
    "running sum": Program(lambda x: x.cumsum(0), [(701, 1013)]),
    "running sum of rows": Program(lambda x: x.cumsum(1), [(701, 1013)], trains=True),
    "running sum of one row": Program(lambda x: x.cumsum(1), [(1, 50257)]),
    "running sum of short rows": Program(lambda x: x.cumsum(1), [(50011, 7)]),
    "running count": Program(lambda x: x.cumsum(1), [flags(701, 513)]),
    "running maximum": Program(lambda x: x.cummax(1).values, [(301, 1013)]),
    "nbody": Program(nbody, [(769, 3), (769,)]),
    "nbody, symbolic": Program(nbody, [(769, 3), (769,)], symbolic=True),
    "softmax, symbolic": Program(lambda x: x.softmax(1), [(70001, 7)], symbolic=True),
    "scale, symbolic": Program(lambda x, y: x * y, [(120011, 5), (5,)], symbolic=True),
    # Indices
    "rows by index": Program(lambda x, i: x[i], [(5003, 67), whole(5003, 9001)], trains=True),
    "columns by index": Program(lambda x, i: x.index_select(1, i), [(503, 1013), whole(1013, 907)]),
    "gather": Program(lambda x, i: x.gather(1, i), [(503, 1013), whole(1013, 503, 307)], trains=True),
    "add at rows": Program(lambda x, i: x.new_zeros(997, 45).index_add(0, i, x), [(15013, 45), whole(997, 15013)]),
    "histogram": Program(lambda x, i: x.new_zeros(251).scatter_add(0, i, x), [(200003,), whole(251, 200003)]),
    "cross entropy": Program(F.cross_entropy, [(20011, 23), whole(23, 20011)], trains=True),
    "gather, forward": Program(lambda x, i: x.gather(1, i), [(503, 1013), whole(1013, 503, 307)]),
    "gather from columns": Program(lambda x, i: x.gather(0, i), [(503, 1013), whole(503, 207, 1013)], trains=True),
    "one of each row": Program(lambda x, i: x[torch.arange(len(i)), i], [(20011, 23), whole(23, 20011)], trains=True),
    "table lookup": Program(lambda x, i: x[i], [(251,), whole(251, 300007)], trains=True),
    "embedding": Program(F.embedding, [whole(5003, 31, 129), (5003, 100)], trains=True),
    "wide rows by index": Program(lambda x, i: x.index_select(0, i), [(2003, 771), whole(2003, 701)]),
    "scatter": Program(lambda x, i, y: x.scatter(1, i, y), [(503, 1013), whole(1013, 503, 307), (503, 307)]),
    "add at columns": Program(lambda x, i: x.new_zeros(301, 97).index_add(1, i, x), [(301, 1013), whole(97, 1013)]),
    "add at places": Program(
        lambda x, i, j: x.new_zeros(61, 67).index_put((i, j), x, True),
        [(100003,), whole(61, 100003), whole(67, 100003)],
    ),
    "largest in segments": Program(
        lambda x, i: x.new_zeros(997, 45).scatter_reduce(0, i[:, None].expand_as(x), x, "amax"),
        [(5003, 45), whole(997, 5003)],
    ),
    "buckets": Program(lambda x: torch.bucketize(x, torch.linspace(-3, 3, 101)), [(200003,)]),
    # Sorting and sampling
    "top 50 of a vocabulary": Program(lambda x: x.topk(50).indices, [(1, 50257)]),
    "top 5 of rows": Program(lambda x: x.topk(5).values, [(257, 1000)], trains=True),
    "top 2 of short rows": Program(lambda x: x.topk(2).indices, [(5003, 8)]),
    "top 50, bfloat16": Program(lambda x: x.topk(50).indices, [typed(torch.bfloat16, 3, 50257)]),
    "sort of a vocabulary": Program(lambda x: x.sort(descending=True).indices, [(1, 50257)]),
    "sort of short rows": Program(lambda x: x.sort().values, [(2003, 37)]),
    "sort of integers": Program(torch.argsort, [whole(5003, 100003)]),
    "nucleus": Program(nucleus, [(1, 50257)]),
    "draw from a vocabulary": Program(lambda p: torch.multinomial(p, 1), [chances(1, 50257)]),
    "draw from short rows": Program(lambda p: torch.multinomial(p, 1), [chances(33, 65)]),
    # Images
    "max pool": Program(lambda x: F.max_pool2d(x, 3, 2, 1), [(5, 23, 75, 77)], trains=True),
    "average pool": Program(lambda x: F.avg_pool2d(x, 2), [(5, 23, 75, 77)], trains=True),
    "adaptive pool": Program(lambda x: F.adaptive_avg_pool2d(x, 7), [(5, 67, 45, 47)], trains=True),
    "nearest": Program(lambda x: F.interpolate(x, scale_factor=2), [(5, 23, 37, 39)], trains=True),
    "bilinear": Program(lambda x: F.interpolate(x, (211, 307), mode="bilinear"), [(3, 3, 97, 101)], trains=True),
    "patches": Program(lambda x: F.unfold(x, 3, padding=1), [(3, 13, 41, 43)]),
    "max pool, channels last": Program(lambda x: F.max_pool2d(x, 2), [channels_last(5, 23, 75, 77)], trains=True),
    "overlapping pool, channels last": Program(
        lambda x: F.max_pool2d(x, 3, 2, 1), [channels_last(5, 64, 45, 47)], trains=True
    ),
    "max pool, 1-d": Program(lambda x: F.max_pool1d(x, 3), [(17, 23, 1013)]),
    "wide average pool": Program(lambda x: F.avg_pool2d(x, 5, 1, 2), [(5, 13, 45, 47)], trains=True),
    "bilinear, shrinking": Program(lambda x: F.interpolate(x, (97, 101), mode="bilinear"), [(3, 3, 411, 407)]),
    "bilinear, channels last": Program(
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [channels_last(3, 35, 37, 39)], trains=True
    ),
    "nearest, shrinking": Program(lambda x: F.interpolate(x, (97, 101)), [(3, 7, 211, 307)]),
    "linear, 1-d": Program(lambda x: F.interpolate(x, 3001, mode="linear"), [(7, 13, 1013)]),
    # Products
    "thin product": Program(torch.mm, [(50021, 7), (7, 5)], trains=True),
    "matrix by vector": Program(torch.mv, [(1201, 1013), (1013,)]),
    "Gram matrix": Program(lambda x: x.T @ x, [(20011, 29)]),
    "small matrices": Program(torch.bmm, [(3001, 9, 9), (3001, 9, 9)]),
    "convolution": Program(partial(F.conv2d, padding=1), [(3, 45, 29, 31), (53, 45, 3, 3)]),
    "convolution, trained": Program(partial(F.conv2d, padding=1), [(3, 45, 29, 31), (53, 45, 3, 3)], trains=True),
    "convolution, 64 channels": Program(partial(F.conv2d, padding=1), [(2, 64, 56, 56), (64, 64, 3, 3)]),
    "1x1 convolution": Program(F.conv2d, [(3, 45, 57, 59), (29, 45, 1, 1)]),
    "first convolution": Program(partial(F.conv2d, padding=2), [(37, 1, 28, 28), (20, 1, 5, 5)], trains=True),
    "last convolution": Program(partial(F.conv2d, padding=1), [(3, 20, 67, 69), (3, 20, 3, 3)]),
    "last convolution, trained": Program(F.conv2d, [(3, 32, 67, 69), (1, 32, 3, 3)], trains=True),
    "depthwise": Program(partial(F.conv2d, padding=1, groups=96), [(3, 96, 55, 57), (96, 1, 3, 3)]),
    "depthwise, small": Program(partial(F.conv2d, padding=2, groups=240), [(9, 240, 11, 11), (240, 1, 5, 5)]),
    "groups of 4": Program(partial(F.conv2d, padding=1, groups=32), [(3, 128, 27, 29), (128, 4, 3, 3)], trains=True),
    "groups of 8": Program(partial(F.conv2d, padding=1, groups=16), [(3, 128, 27, 29), (128, 8, 3, 3)]),
    "transposed": Program(partial(F.conv_transpose2d, stride=2), [(3, 40, 21, 23), (40, 24, 4, 4)], trains=True),
    "1-d, dilated": Program(partial(F.conv1d, padding=16, dilation=8), [(3, 48, 3001), (48, 48, 5)]),
    "1-d, long filter": Program(F.conv1d, [(3, 1, 20011), (1, 1, 101)]),
    "1-d, filter bank": Program(partial(F.conv1d, stride=160), [(3, 1, 48001), (81, 1, 400)]),
    "3-d": Program(partial(F.conv3d, padding=1), [(1, 16, 13, 21, 23), (24, 16, 3, 3, 3)], trains=True),
    "patch embedding": Program(partial(F.conv2d, stride=14), [(2, 3, 224, 224), (190, 3, 14, 14)]),
}


def stepper(fn, program, arguments):
    """One call, which gives a list of tensors."""
    if not program.trains:
        return lambda: [fn(*arguments)]
    floats = [argument.requires_grad_() for argument in arguments if argument.is_floating_point()]
    upstream = torch.ones_like(result := program.fn(*arguments)) + result.detach().sin()
    return lambda: [(result := fn(*arguments)).detach(), *torch.autograd.grad(result, floats, upstream)]


def seeded(step):
    """The step's results, from one seed and in a type that has a norm."""
    torch.manual_seed(1)
    return [tensor.to(torch.promote_types(tensor.dtype, torch.float64)) for tensor in step()]


def measure(program, peers):
    """The seconds of jitnb's first call, and of each contender's later ones."""
    harness.reset()
    torch.manual_seed(0)
    arguments = [make() if callable(make) else torch.randn(make) for make in program.arguments]
    call = lambda *arguments: program.fn(*arguments)
    contenders = {name: harness.compiler(name)(call, dynamic=program.symbolic) for name in (*peers, "jitnb")}
    steps = {name: stepper(fn, program, arguments) for name, fn in {"eager": call, **contenders}.items()}
    start = time.perf_counter()
    results = seeded(steps["jitnb"])
    first = time.perf_counter() - start
    harness.require_eagers_results(results, seeded(steps["eager"]))
    facts = jitnb.report().to_dict()
    assert program.is_one_graph == bool(facts["graphs"] and not facts["breaks"] and not facts["fallbacks"])
    rounds = [[seconds_per_call(step) for step in steps.values()] for _ in range(3)]
    return first, dict(zip(steps, map(min, zip(*rounds))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects rows")
    parser.add_argument("--peer", action="store_true", help=f"also time {PEER}, which takes seconds for each row")
    options = parser.parse_args()
    os.environ["JITNB_STRICT"] = "1"
    peers, speed_ups = (PEER,) * options.peer, {}
    header("Small programs", "Program", "Eager, us", *(f"{x}, speed-up" for x in (*peers, "jitnb")), "First call, s")
    for name, program in PROGRAMS.items():
        if re.search(options.pattern, name):
            first, times = measure(program, peers)
            eager = times.pop("eager")
            speed_ups[name] = eager / times["jitnb"]
            row(name, f"{eager * 1e6:.0f}", *(f"{eager / each:.2f}x" for each in times.values()), f"{first:.2f}")
    slower = [name for name, speed_up in speed_ups.items() if speed_up < 1]
    print(f"\nGeometric mean {statistics.geometric_mean(speed_ups.values()):.2f}x. Slower than eager: {slower}")


if __name__ == "__main__":
    main()
