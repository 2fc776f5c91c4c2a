"""Random kernels of every shape that the scheduler tells apart, checked against whole-tensor arithmetic.

Each buffer lies against a page that cannot be read, so that a vector which strays past its end is a crash.
For a longer sweep than the tests make: `python -m tests.backends.cpu.random_kernels FIRST_SEED END_SEED`.
"""

import functools
import math
import random
import sys

import sympy
import torch

from jitnb.loops import ir
from jitnb.loops.ir import Apply, Axis, Constant, Load, Lookup, Position, Quotient, Reduce, Remainder, Store
from tests.backends.cpu.by_hand import HOST, NARROWER, buffer_for, build, index
from tests.backends.cpu.fences import fenced

EXTENTS = [2, 2, 3, 3, 4, 5, 8, 13, 16, 17, 32, 37, 64, 100, 257, 1000, 4099, 40_000]
MOST_POINTS = 150_000
EAGER = {
    **{name: getattr(torch, name) for name in ["add", "sub", "mul", "maximum", "tanh", "sin", "lt", "le", "where"]},
    **{"and": torch.logical_and, "sum": torch.sum, "max": torch.amax, "min": torch.amin},
}


class RandomKernel:
    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        pick = self.random.choice
        self.dtype, self.tensors, self.sizes = pick([torch.float32, torch.float32, torch.float64]), {}, {}
        parallel, reduced = pick([(1, 0), (2, 0), (2, 0), (3, 0), (0, 1), (1, 1), (1, 1), (1, 1), (2, 1), (1, 2)])
        while math.prod(extents := [pick(EXTENTS) for _ in range(parallel + reduced)]) > MOST_POINTS:
            pass
        is_symbolic = self.chance(0.3)
        self.all_axes = [self.axis(number, extent, is_symbolic) for number, extent in enumerate(extents)]
        self.axes, self.reduced = tuple(self.all_axes[:parallel]), tuple(self.all_axes[parallel:])
        self.layout = self.shuffled(self.all_axes) if self.chance(0.5) else self.all_axes
        self.values = [self.load(self.all_axes), *(self.load(self.some_axes()) for _ in range(pick([0, 1, 2])))]
        stores = []
        for _ in range(pick([1, 1, 2, 3]) if reduced else 0):
            op = pick(["sum", "sum", "max", "min"])
            result = Reduce(op, self.expression(), self.reduced)
            if op == "sum":
                share = Constant(2.0 ** -math.prod(extents[parallel:]).bit_length(), self.dtype)
                result = self.apply("mul", result, share)
            stores.append(self.store(result, self.axes))
            self.values.append(self.apply("sub", pick(self.values), result))
        stores += [self.store(self.expression(), self.all_axes) for _ in range(pick([0, 1] if reduced else [1, 2]))]
        self.kernel = ir.Kernel(self.axes, self.reduced, tuple(stores))

    def chance(self, probability):
        return self.random.random() < probability

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def some_axes(self):
        return [axis for axis in self.all_axes if self.chance(0.7)]

    def axis(self, number, extent, is_symbolic):
        if is_symbolic and self.chance(0.7):
            self.sizes[symbol := sympy.Symbol(f"s{number}", integer=True)] = extent
            return Axis(f"i{number}", symbol)
        return Axis(f"i{number}", extent)

    def number(self, size):
        return int(sympy.sympify(size).subs(self.sizes))

    def buffer(self, tensor):
        self.tensors[buffer := buffer_for(tensor)] = fenced(len(tensor), tensor.dtype, self.chance(0.7)).copy_(tensor)
        return buffer

    def floats(self, length):
        return self.buffer(torch.randn(self.number(length), dtype=self.dtype, generator=self.generator))

    def apply(self, op, *operands):
        return Apply(op, operands, torch.bool if op in ("lt", "le", "and") else self.dtype)

    def lookup(self, axes, limit):
        place, length = self.dense(axes)
        return Lookup(
            Load(self.buffer(torch.randint(limit, [self.number(length)], generator=self.generator)), place, None)
        )

    def dense(self, axes):
        return self.strided([(index((axis, 1)), axis.extent) for axis in self.ordered(axes)])

    def ordered(self, axes):
        return self.shuffled(axes) if self.chance(0.25) else [axis for axis in self.layout if axis in axes]

    def strided(self, coordinates):
        terms, offset, stride = [], 0, 1
        for coordinate, length in reversed(coordinates):
            terms += [(atom, _tidy(factor * stride)) for atom, factor in coordinate.terms]
            offset, stride = offset + coordinate.offset * stride, stride * length
        return index(*terms, offset=_tidy(offset)), stride

    def coordinate(self, axis, conditions):
        """Where a view along `axis` reads, and the length of what it views."""
        n, plain, small = axis.extent, index((axis, 1)), self.random.choice([2, 3, 4, 7, 24])
        match self.random.randrange(22):
            case 0 | 1:
                return index((Remainder(index((axis, 1), offset=small), n), 1)), n
            case 2:
                return index((Remainder(index((axis, -1), offset=n + small), n), 1)), n
            case 3:
                return index((axis, -1), offset=n - 1), n
            case 4:
                return index((axis, step := min(small, 5))), (n - 1) * step + 1
            case 5:
                return index((Quotient(plain, small), 1)), (self.number(n) - 1) // small + 1
            case 6:
                rows = (self.number(n) - 1) // small + 1
                return index((Quotient(plain, small), 1), (Remainder(plain, small), rows)), rows * small
            case 7:
                return index((self.lookup([axis], 9), 1)), 9
            case 8 | 9 if self.number(n) > small:
                conditions.append(self.apply("le", Constant(small, torch.int64), Position(plain)))
                shifted = index((axis, 1), offset=-small)
                return (shifted, n - small) if self.chance(0.6) else (index((Remainder(shifted, 8), 1)), 8)
            case 10 if self.number(n) > 1:
                conditions.append(self.apply("lt", Position(plain), Position(index(offset=n - 1))))
                return plain, n - 1
        return plain, n

    def load(self, axes):
        conditions = []
        place, length = self.strided([self.coordinate(axis, conditions) for axis in self.ordered(axes)])
        mask = functools.reduce(functools.partial(self.apply, "and"), conditions) if conditions else None
        value = Load(self.floats(length), place, mask)
        if mask and self.chance(0.5):
            return self.apply("where", mask, self.apply("sin", value), self.apply("tanh", self.load(self.some_axes())))
        return value

    def expression(self):
        value = self.values[-1] if self.chance(0.6) else self.values[0]
        for _ in range(self.random.randrange(4)):
            op = self.random.choice(["add", "sub", "mul", "maximum", "tanh"])
            value = self.apply(op, value, *([] if op == "tanh" else [self.random.choice(self.values)]))
        self.values.append(value)
        return value

    def store(self, value, axes):
        kind = self.random.randrange(10) if axes and not self.reduced else -1
        if kind == 0:  # as `index_add` does
            axis = self.random.choice(axes)
            parts = [(index((self.lookup([x], 6), 1)), 6) if x is axis else (index((x, 1)), x.extent) for x in axes]
            place, length = self.strided(parts)
            return Store(self.floats(length), place, value, accumulate=True, collides=frozenset([axis]))
        place, length = self.dense(axes)
        buffer = self.floats(length)
        if kind == 1:
            return Store(buffer, place, value, mask=self.apply("lt", self.values[0], Constant(0.25, self.dtype)))
        return Store(buffer, place, self.apply("add", value, Load(buffer, place, None)) if self.chance(0.2) else value)

    # The oracle

    def at(self, place):
        total = torch.full([1] * len(self.all_axes), self.number(place.offset))
        for atom, factor in place.terms:
            if isinstance(atom, Axis):
                part = torch.arange(self.number(atom.extent)).view([-1 if x is atom else 1 for x in self.all_axes])
            elif isinstance(atom, Lookup):
                part = self.results[atom.value]
            else:
                divide = torch.floor_divide if isinstance(atom, Quotient) else torch.remainder
                part = divide(self.at(atom.index), self.number(atom.divisor))
            total = total + part * self.number(factor)
        return total

    def evaluate(self, value):
        operands = [self.results[operand] for operand in value.operands]
        match value:
            case Constant():
                return torch.tensor(value.value)
            case Position():
                return self.at(value.index)
            case Load():
                data, mask = self.tensors[value.buffer], self.results.get(value.mask, torch.tensor(True))
                return (data.double() if data.is_floating_point() else data)[self.at(value.index) * mask] * mask
            case Reduce():
                whole = operands[0].expand([self.number(axis.extent) for axis in self.all_axes])
                return EAGER[value.op](whole, list(range(len(self.axes), len(self.all_axes))), keepdim=True)
        return EAGER[value.op](*operands)

    def expected(self):
        self.results, wanted = {}, {buffer: tensor.double().clone() for buffer, tensor in self.tensors.items()}
        for value in ir.all_values(ir.roots_of(self.kernel)):
            self.results[value] = self.evaluate(value)
        for store in self.kernel.stores:
            mask = self.results.get(store.mask, torch.tensor(True))
            place, value, mask = torch.broadcast_tensors(self.at(store.index), self.results[store.value], mask)
            wanted[store.buffer].index_put_([place[mask]], value[mask], store.accumulate)
        return wanted


def _tidy(size):
    return size if isinstance(size, int) else sympy.expand(size)


def check(seed, machine):
    case = RandomKernel(seed)
    wanted = case.expected()
    hints = case.sizes if case.chance(0.6) else {symbol: case.random.choice(EXTENTS) for symbol in case.sizes}
    run = build([case.kernel], case.tensors, machine, integers=case.sizes, hints=hints)
    run.launch(*case.tensors.values(), *case.sizes.values())
    for buffer, tensor in case.tensors.items():
        tolerance = 100 * torch.finfo(case.dtype).eps * max(wanted[buffer].abs().max().item(), 1)
        torch.testing.assert_close(tensor.double(), wanted[buffer], rtol=0, atol=tolerance)


if __name__ == "__main__":
    machines = [HOST, HOST, *NARROWER.values()]
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print(f"\rseed {seed}", end=" ", flush=True)
        check(seed, machines[seed % len(machines)])
