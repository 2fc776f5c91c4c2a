"""The loop over time of a recurrent layer, forwards and backwards. `../recurrent.py` does the rest of the layer.

In each time step, a task takes some rows of the batch and one panel of the hidden units. It multiplies the input and
the state by its part of the weights, and applies the cell's formulas to those products while they are in the L1 cache.
A thread gets the same tasks in every step, so its part of the weights stays in its own L2 cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jitnb.backends.cpu.builder import I64, Integer, Register
from jitnb.backends.cpu.maths import exp, tanh
from jitnb.backends.cpu.routines.operands import Matrix, each_task, element_of, even_block, unravel
from jitnb.backends.cpu.routines.tiles import TALL, multiply, panel_width
from jitnb.backends.cpu.step import StepBuilder
from jitnb.loops.routines import Recurrence
from jitnb.loops.sizes import ceil_div

_MOST_ROWS = 4 * TALL  # of a task
_WORK_OF_A_UNIT = 400  # a cell's formulas take as long as so many multiply-adds
_WORK_WORTH_THREADS = 150_000  # in a time step: some microseconds

Gates = Sequence[Register]


class State(NamedTuple):
    hidden: Register
    extra: Register  # an LSTM's cell state; for a GRU, the state's product for the new gate, which its backward needs


def _sigmoid(x: Register) -> Register:
    return 1.0 / (1.0 + exp(-x))


def _lstm(from_input: Gates, from_state: Gates, old: State) -> tuple[Gates, State]:
    sums = [x + h for x, h in zip(from_input, from_state)]
    admit, keep, new, emit = _sigmoid(sums[0]), _sigmoid(sums[1]), tanh(sums[2]), _sigmoid(sums[3])
    cell = keep * old.extra + admit * new
    return (admit, keep, new, emit), State(emit * tanh(cell), cell)


def _lstm_backward(gates: Gates, old: State, now: State, total: State) -> tuple[Gates, Gates, State]:
    (admit, keep, new, emit), squashed = gates, tanh(now.extra)
    of_cell = total.extra + total.hidden * emit * (1.0 - squashed * squashed)
    of_sums = (
        of_cell * new * (1.0 - admit) * admit,
        of_cell * old.extra * (1.0 - keep) * keep,
        of_cell * admit * (1.0 - new * new),
        total.hidden * squashed * (1.0 - emit) * emit,
    )
    return of_sums, of_sums, State(_zero(of_cell), of_cell * keep)


def _gru(from_input: Gates, from_state: Gates, old: State) -> tuple[Gates, State]:
    reset, keep = (_sigmoid(x + h) for x, h in zip(from_input[:2], from_state))
    new = tanh(from_input[2] + reset * from_state[2])
    return (reset, keep, new), State((old.hidden - new) * keep + new, from_state[2])


def _gru_backward(gates: Gates, old: State, now: State, total: State) -> tuple[Gates, Gates, State]:
    reset, keep, new = gates
    of_new = total.hidden * (1.0 - keep) * (1.0 - new * new)
    shared = of_new * now.extra * (1.0 - reset) * reset, total.hidden * (old.hidden - new) * (1.0 - keep) * keep
    return (*shared, of_new), (*shared, of_new * reset), State(total.hidden * keep, _zero(of_new))


def _zero(like: Register) -> Register:
    return like.builder.constant(0, like.type)


class Cell(NamedTuple):
    # From the input's and the state's products to the gates and the next state.
    forward: Callable[[Gates, Gates, State], tuple[Gates, State]]
    # From the next state's gradient to those of both products, and the part of the old state's that bypasses them.
    backward: Callable[[Gates, State, State, State], tuple[Gates, Gates, State]]


def _plain(activate: Callable[[Register], Register], derivative: Callable[[Register, Register], Register]) -> Cell:
    def forward(from_input: Gates, from_state: Gates, old: State) -> tuple[Gates, State]:
        return (), State(activate(from_input[0] + from_state[0]), old.extra)

    def backward(gates: Gates, old: State, now: State, total: State) -> tuple[Gates, Gates, State]:
        of_sum = derivative(total.hidden, now.hidden)
        return (of_sum,), (of_sum,), State(_zero(of_sum), _zero(of_sum))

    return Cell(forward, backward)


_CELLS = {
    "lstm": Cell(_lstm, _lstm_backward),
    "gru": Cell(_gru, _gru_backward),
    "rnn_tanh": _plain(tanh, lambda total, y: total * (1.0 - y * y)),
    "rnn_relu": _plain(
        lambda x: x.builder.select(x < 0.0, 0.0, x), lambda total, y: y.builder.select(y <= 0.0, 0.0, total)
    ),
}


class _Loops:
    """Every tensor is dense, and but for the weight is a stack of rows, each of one or more gates of `size` units."""

    def __init__(self, b: StepBuilder, routine: Recurrence) -> None:
        self.b, self.gates, self.element = b, routine.gates, element_of(routine.tensors[0])
        sizes = (b.load(I64, b.pointer(routine.sizes), place) for place in range(5))
        self.steps, self.batch, self.size, self.features, self.keeps_gates = sizes
        self.width, self.vector = panel_width(b, self.element), self.element.vector(b.lanes(self.element))

    @contextmanager
    def tasks(self) -> Iterator[None]:
        b, height = self.b, even_block(self.batch, _MOST_ROWS, 2)
        strips, work = (
            ceil_div(self.batch, height),
            self.batch * self.size * (self.gates * (self.size + self.features) + _WORK_OF_A_UNIT),
        )
        with each_task(b, ceil_div(self.size, self.width) * strips, work >= _WORK_WORTH_THREADS) as (task, _):
            self.panel, strip = unravel(task, strips)
            self.top, self.rows = strip * height, b.minimum(self.batch - strip * height, height)
            yield

    def product(self, left: Register, time: Integer, weight: Register, depth: Integer, panels: int) -> Matrix:
        """Of this task's rows at that time, and its `panels` of the packed weight."""
        b, element, width = self.b, self.element, self.width
        out = Matrix(b.stack(element, _MOST_ROWS * panels * width), element, panels * width)
        rows = Matrix(left, element, depth).at(time * self.batch + self.top)
        right = Matrix(weight, element, width).at(self.panel * panels * depth)
        multiply(b, out, rows, right, (self.rows, panels * width, depth), panel_stride=depth * width)
        return out

    def fetch(self, tensor: Register, time: Integer, gates: int) -> None:
        """This task's part, which lies in short pieces that the processor would not foresee."""
        with self.b.loop(0, self.rows) as row:
            for gate in range(gates):
                start = ((time * self.batch + self.top + row) * gates + gate) * self.size + self.panel * self.width
                for column in range(0, self.width, 512 // self.element.bits):
                    self.b.prefetch(self.b.offset(tensor, self.element, start + column))

    @contextmanager
    def points(self) -> Iterator[None]:
        b, first = self.b, self.panel * self.width
        columns, lanes = b.minimum(self.size - first, self.width), self.vector.lanes
        with b.loop(0, self.rows) as self.row, b.loop(0, columns, lanes) as self.column:
            self.unit, self.mask = first + self.column, b.first_lanes(columns - self.column, lanes)
            yield

    def address(self, tensor: Register, time: Integer, gate: int = 0, gates: int = 1) -> Register:
        row = time * self.batch + self.top + self.row
        return self.b.offset(tensor, self.element, (row * gates + gate) * self.size + self.unit)

    def load(self, *place: Integer) -> Register:
        return self.b.load(self.vector, self.address(*place), mask=self.mask)  # type: ignore[arg-type]

    def store(self, stores: Sequence[tuple[Register, Register]]) -> None:
        """Each value at its address. Without AVX-512 a masked store is slow, so whole vectors go without."""
        for is_whole in self.b.branches(self.unit + self.vector.lanes <= self.size):
            for value, address in stores:
                self.b.store(value, address, mask=None if is_whole else self.mask)

    def load_gates(self, tensor: Register, time: Integer) -> Gates:
        return [self.load(tensor, time, gate, self.gates) for gate in range(self.gates)]

    def placed(self, values: Gates, tensor: Register, time: Integer) -> list[tuple[Register, Register]]:
        return [(value, self.address(tensor, time, gate, self.gates)) for gate, value in enumerate(values)]


def emit_recurrence(b: StepBuilder, routine: Recurrence) -> None:
    emit = _backward if routine.is_backward else _forward
    emit(b, _Loops(b, routine), _CELLS[routine.cell], *map(b.pointer, routine.tensors))


def _forward(b: StepBuilder, loops: _Loops, cell: Cell, *tensors: Register) -> None:
    inputs, for_input, for_state, input_bias, state_bias, kept, hiddens, extras = tensors

    def biased(product: Matrix, bias: Register) -> Gates:
        return [
            b.load(loops.vector, product.at(loops.row, gate * loops.width + loops.column).pointer)
            + b.load(loops.vector, bias, gate * loops.size + loops.unit, loops.mask)
            for gate in range(loops.gates)
        ]

    with b.loop(0, loops.steps) as time, loops.tasks():
        for tensor, at, count in (
            (kept, time * loops.keeps_gates, loops.gates),
            (hiddens, time + 1, 1),
            (extras, time + 1, 1),
        ):
            loops.fetch(tensor, at, count)
        from_input = loops.product(inputs, time, for_input, loops.features, loops.gates)
        from_state = loops.product(hiddens, time, for_state, loops.size, loops.gates)
        with loops.points():
            old = State(loops.load(hiddens, time), loops.load(extras, time))
            gates, new = cell.forward(biased(from_input, input_bias), biased(from_state, state_bias), old)
            states = zip(new, (loops.address(each, time + 1) for each in (hiddens, extras)))
            loops.store([*loops.placed(gates, kept, time * loops.keeps_gates), *states])


def _backward(b: StepBuilder, loops: _Loops, cell: Cell, *tensors: Register) -> None:
    """`of_hidden` and `of_extra` come with the last state's gradient, and are left with what bypasses to the first.

    `of_state` has one more step than the sequence, of zeros.
    """
    weight, gates, hiddens, extras, arriving, of_hidden, of_extra, of_input, of_state = tensors
    with b.loop(0, loops.steps) as done, loops.tasks():
        time = loops.steps - 1 - done
        for tensor, count in ((gates, loops.gates), (of_state, loops.gates), (extras, 1), (arriving, 1)):
            loops.fetch(tensor, time, count)
        product = loops.product(of_state, time + 1, weight, loops.gates * loops.size, 1)
        with loops.points():
            from_next = b.load(loops.vector, product.at(loops.row, loops.column).pointer)
            total = State(loops.load(arriving, time) + loops.load(of_hidden, 0) + from_next, loops.load(of_extra, 0))
            old, now = (State(loops.load(hiddens, at), loops.load(extras, at)) for at in (time, time + 1))
            to_input, to_state, bypass = cell.backward(loops.load_gates(gates, time), old, now, total)
            stores = [*zip(bypass, (loops.address(each, 0) for each in (of_hidden, of_extra)))]
            stores += loops.placed(to_state, of_state, time)
            loops.store(stores + ([] if to_input == to_state else loops.placed(to_input, of_input, time)))
