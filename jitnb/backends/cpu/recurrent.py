"""A long LSTM, GRU or plain RNN and its gradients, in place of PyTorch's kernel (see `recording/whole_calls.py`).

The loop over time is native code (`routines/recurrence.py`), which is compiled once for each kind of cell and serves
every size. The gradients of the weights and of the input are taken after it, for all the steps at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jitnb.backends.cpu.machine import Processor
from jitnb.backends.cpu.routines.tiles import panel_width
from jitnb.backends.cpu.step import STORED_TYPES, StepBuilder
from jitnb.compiling import compile_in_progress
from jitnb.journal.clock import clock_stopped
from jitnb.loops.ir import Buffer, BufferView
from jitnb.loops.routines import Recurrence
from jitnb.loops.target import BuiltRun, Run

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_STEPS_WORTH_PACKING = 8  # the weights
_WIDE_LAYER = 256  # from here, oneDNN's LSTM multiplies a single row faster than our tiles do
_LAUNCHES: dict[object, Callable[..., object]] = {}  # there are only so many, so they stay


class _Sweep(NamedTuple):
    """One layer's pass in one direction."""

    x: Tensor | None  # in the order of the pass. None for the first layer's, which is the caller's
    gates: Tensor
    states: Tensor  # the hidden ones and the extra ones: before the first step, and after each


class _Tape(NamedTuple):
    sweeps: list[_Sweep]
    masks: list[Tensor | None]  # of the dropout before each layer


class RecurrentLayers:
    """Its public methods stand for the operators of their names. A tape on the token takes the place of the history."""

    def __init__(self, machine: Processor, build: Callable[[Sequence[Run], dict[Any, int]], list[BuiltRun]]) -> None:
        self._machine, self._build = machine, build

    def whole_call(self, name: str, tensors: list[Tensor], options: Sequence[int], wanted: list[bool]) -> list[Tensor]:
        if not (_is_usual(name, tensors, options) and (any(wanted) or _gains_without_backward(name, tensors))):
            return torch.ops.jitnb.whole_call(name, tensors, options, wanted)
        token = torch.get_rng_state()
        with torch.no_grad():
            outputs, tape = self._forward(name, tensors, options, any(wanted))
        token.tape = tape
        return [*outputs, token]

    def whole_call_backward(self, *args: Any) -> list[Tensor]:
        name, tensors, _, wanted, token, gradients = args
        if not (tape := getattr(token, "tape", None)):
            return torch.ops.jitnb.whole_call_backward(*args)
        with torch.no_grad():
            found = self._backward(name, tape, tensors, wanted[0], gradients)
        return [each for each, is_wanted in zip(found, wanted) if is_wanted]

    def _forward(
        self, name: str, tensors: Sequence[Tensor], options: Sequence[int], keeps: bool
    ) -> tuple[list[Tensor], _Tape | None]:
        """The arguments are those of `torch.<name>`, with time as the first dimension."""
        (x, firsts, weights), (has_biases, layers, dropout, is_training, is_bidirectional, _) = (
            _split(name, tensors),
            options,
        )
        count, tape = 2 + 2 * has_biases, _Tape([], [])
        lasts = [first.new_empty(first.shape) for first in firsts]
        for layer in range(layers):
            mask = torch.dropout(torch.ones_like(x), dropout, True) if layer and dropout and is_training else None
            tape.masks.append(mask)
            x, outputs = x if mask is None else x * mask, []
            for is_reversed in range(1 + is_bidirectional):
                index, ordered = layer * (1 + is_bidirectional) + is_reversed, _in_order(x, is_reversed)
                own, size = weights[index * count : (index + 1) * count], firsts[0].shape[2]
                gates = x.new_empty(len(x) if keeps else 1, x.shape[1], len(own[0]))
                states = x.new_empty(2, len(x) + 1, x.shape[1], size)
                states[0, 0], states[1, 0] = firsts[0][index], firsts[-1][index]
                packed = [self._in_panels(each.unflatten(0, (-1, size)).transpose(1, 2)) for each in own[:2]]
                biases = [each.contiguous() for each in own[2:]] or [x.new_zeros(len(own[0]))] * 2
                sizes = *x.shape[:2], size, x.shape[2], keeps
                self._run(name, False, sizes, ordered.contiguous(), *packed, *biases, gates, *states)
                for last, state in zip(lasts, states):
                    last[index] = state[-1]
                if keeps:
                    tape.sweeps.append(_Sweep(ordered if layer else None, gates, states))
                outputs.append(_in_order(states[0, 1:], is_reversed))
            x = torch.cat(outputs, 2)
        return [x, *lasts], tape if keeps else None

    def _backward(
        self, name: str, tape: _Tape, tensors: Sequence[Tensor], wants_input: bool, gradients: Sequence[Tensor]
    ) -> list[Tensor]:
        """The gradients of `tensors`, given those of the output and of the last states."""
        (x, _, weights), (arriving, *of_lasts) = _split(name, tensors), gradients
        count, directions = len(weights) // len(tape.sweeps), len(tape.sweeps) // len(tape.masks)
        of_firsts, of_weights = [each.clone(memory_format=torch.contiguous_format) for each in of_lasts], list(weights)
        for layer, mask in reversed(list(enumerate(tape.masks))):
            leaving = []
            for is_reversed, part in enumerate(arriving.chunk(directions, 2)):
                index = layer * directions + is_reversed
                (ordered, gates, states), own = tape.sweeps[index], slice(index * count, (index + 1) * count)
                for_input, for_state = weights[own][:2]
                of_state = gates.new_empty(len(gates) + 1, *gates.shape[1:])
                of_state[-1] = 0
                of_input = torch.empty_like(gates) if name == "gru" else of_state[:-1]
                carried = of_firsts[0][index], of_firsts[1][index] if name == "lstm" else torch.zeros_like(states[0, 0])
                operands = gates, *states, _in_order(part, is_reversed).contiguous(), *carried, of_input, of_state
                self._run(name, True, (*part.shape, 0, True), self._in_panels(for_state), *operands)
                carried[0].addmm_(of_state[0], for_state)
                products = of_input.flatten(0, 1), of_state[:-1].flatten(0, 1)
                factors = _in_order(x, is_reversed) if ordered is None else ordered, states[0, :-1]
                found = [product.t() @ factor.flatten(0, 1) for product, factor in zip(products, factors)]
                if count > 2:
                    found += [total := products[0].sum(0), products[1].sum(0) if name == "gru" else total.clone()]
                of_weights[own] = found
                if layer or wants_input:
                    leaving.append(_in_order((products[0] @ for_input).unflatten(0, x.shape[:2]), is_reversed))
            arriving = sum(leaving[1:], leaving[0]) if leaving else x
            arriving = arriving if mask is None else arriving * mask
        return [arriving, *of_firsts, *of_weights]

    def _in_panels(self, matrices: Tensor) -> Tensor:
        """The first panel's columns of every row, then the second's, and so on. The last panel is filled with zeros."""
        width = panel_width(StepBuilder(self._machine, {}), STORED_TYPES[matrices.dtype])
        if lacking := -matrices.shape[-1] % width:
            matrices = F.pad(matrices, (0, lacking))
        return matrices.unflatten(-1, (-1, width)).movedim(-2, 0).contiguous()

    def _run(self, name: str, is_backward: bool, sizes: Sequence[int], *tensors: Tensor) -> None:
        key = name, is_backward, tensors[0].dtype, self._machine
        tensors = torch.tensor(sizes, dtype=torch.int64, device="cpu"), *tensors
        if key not in _LAUNCHES:
            buffers = tuple(Buffer(f"t{place}", each.dtype, 1, each.device) for place, each in enumerate(tensors))
            first, *others = (BufferView(buffer, (1,), (1,)) for buffer in buffers)
            routine = Recurrence(name, _GATES[name], is_backward, first, tuple(others))
            with clock_stopped(), compile_in_progress():
                _LAUNCHES[key] = self._build([Run((routine,), buffers, (), (), {}, 0)], {})[0].launch
        _LAUNCHES[key](*tensors)


def _split(name: str, tensors: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
    """The input, the first states and the weights."""
    states = 1 + (name == "lstm")
    return tensors[0], tensors[1 : 1 + states], tensors[1 + states :]


def _is_usual(name: str, tensors: Sequence[Tensor], options: Sequence[int]) -> bool:
    """For anything else, such as an LSTM with a projection, PyTorch's kernel works or says what is wrong."""
    if name not in _GATES or {each.dtype for each in tensors} not in ({torch.float32}, {torch.float64}):
        return False
    (x, firsts, weights), (has_biases, layers, _, _, is_bidirectional, _) = _split(name, tensors), options
    if x.dim() != 3 or not all(each.numel() for each in tensors):
        return False
    size, directions = firsts[0].shape[-1], 1 + is_bidirectional
    rows, shapes = _GATES[name] * size, [(layers * directions, x.shape[1], size)] * len(firsts)
    for width in [x.shape[2]] + [directions * size] * (layers - 1):
        shapes += [(rows, width), (rows, size), *[(rows,)] * (2 * has_biases)] * directions
    return [each.shape for each in (*firsts, *weights)] == shapes


def _gains_without_backward(name: str, tensors: Sequence[Tensor]) -> bool:
    (steps, batch, _), size = tensors[0].shape, tensors[1].shape[2]
    return steps >= _STEPS_WORTH_PACKING and (name != "lstm" or batch > 1 or size < _WIDE_LAYER)


def _in_order(tensor: Tensor, is_reversed: int) -> Tensor:
    return tensor.flip(0) if is_reversed else tensor
