"""Hand-built kernels, and running them on the Triton target: on the GPU if there is one, else in the interpreter."""

from dataclasses import replace

import sympy
import torch

from jitnb.backends.triton import TritonTarget
from jitnb.loops.ir import Apply, Axis, Buffer, Constant, Index, Kernel, Load, Lookup, Reduce, Store
from jitnb.loops.target import Run
from jitnb.options import Options

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
N = sympy.Symbol("n", integer=True)


def buffer_for(tensor, name="b"):
    return Buffer(name, tensor.dtype, tensor.numel(), DEVICE)


def at(*terms, offset=0):
    return Index(tuple(terms), offset)


def apply(op, *args, dtype=None):
    return Apply(op, args, dtype or (torch.bool if op in ("eq", "ne", "lt", "le") else args[-1].dtype))


def build(kernels, buffers, sizes=None, floats=(), **options):
    sizes = sizes or {}
    run = Run(tuple(kernels), tuple(buffers), tuple(sizes), tuple(floats), {}, 0)
    built = TritonTarget(Options(**options)).build([run], sizes)[0]

    def launch(*arguments):
        """Tests hold CPU tensors."""
        moved = [tensor.to(DEVICE) for tensor in arguments[: len(buffers)]]
        built.launch(*moved, *arguments[len(buffers) :])
        for tensor, result in zip(arguments, moved):
            tensor.copy_(result)

    return built if DEVICE.type == "cpu" else replace(built, launch=launch)


def run(kernel, tensors):
    build([kernel], tensors).launch(*tensors.values())


def softmax(rows, columns, transposed=False):
    """A kernel with three passes and a store for each row: `x -> (softmax(x), max(x))`."""
    i, j = Axis("i", rows), Axis("j", columns)
    x, y = (Buffer(name, torch.float32, rows * columns, DEVICE) for name in "xy")
    peaks = Buffer("peaks", torch.float32, rows, DEVICE)
    place = at((i, 1), (j, rows)) if transposed else at((i, columns), (j, 1))
    peak = Reduce("max", Load(x, place, None), (j,))
    weight = apply("exp", apply("sub", Load(x, place, None), peak))
    stores = Store(y, place, apply("div", weight, Reduce("sum", weight, (j,)))), Store(peaks, at((i, 1)), peak)
    return Kernel((i,), (j,), stores, name="softmax"), (x, y, peaks)


def index_add(dtype, count=50, slots=7, width=5, accumulate=True):
    """`out[places[i], j] += rows[i, j]`, with a check of `places`."""
    i, j = Axis("i", count), Axis("j", width)
    places = Buffer("places", torch.int64, count, DEVICE)
    rows, out = Buffer("rows", dtype, count * width, DEVICE), Buffer("out", dtype, slots * width, DEVICE)
    place = Load(places, at((i, 1)), None)
    inside = apply(
        "and", apply("le", Constant(0, torch.int64), place), apply("lt", place, Constant(slots, torch.int64))
    )
    value = Load(rows, at((i, width), (j, 1)), None)
    store = Store(out, at((Lookup(place), width), (j, 1)), value, inside, accumulate, frozenset([i]))
    return Kernel((i, j), (), (store,), (inside,), name="index_add"), (places, rows, out)
