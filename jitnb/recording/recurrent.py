"""A long GRU or plain RNN and its gradients, with far fewer operators in each time step than PyTorch runs.

All that does not depend on the state is done for every step at once: the inputs' products before the forward loop, the
derivatives of the gates before the backward loop, and the weights' gradients after it. Nothing is compiled, so a
sequence of any length costs no more to compile than a short one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = Sequence[Tensor]  # of the input and of the state, and then their biases if there are any


class _Sweep(NamedTuple):
    """One layer's pass in one direction."""

    x: Tensor | None  # in the order of the pass. None for the first layer's, which is the caller's
    states: Tensor  # before the first step, and after each
    gates: Sequence[Tensor]


class Tape(NamedTuple):
    sweeps: list[_Sweep]
    masks: list[Tensor | None]  # of the dropout before each layer


def _gru(inputs: Tensor, states: Tensor, weights: Weights) -> Sequence[Tensor]:
    size, matrix = states.shape[2], weights[1].t().contiguous()
    new, gates = inputs[..., 2 * size :].contiguous(), inputs
    gates[..., 2 * size :] = 0
    if weights[2:]:
        gates += weights[3]
    views = gates, gates[..., : 2 * size], *gates.chunk(3, 2), new, states[:-1], states[1:]
    for gate, both, reset, keep, from_state, candidate, old, out in zip(*map(Tensor.unbind, views)):
        gate.addmm_(old, matrix)
        both.sigmoid_()
        torch.lerp(candidate.addcmul_(reset, from_state).tanh_(), old, keep, out=out)
    return gates, new


def _gru_backward(sweep: _Sweep, totals: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    (gates, new), aten = sweep.gates, torch.ops.aten
    reset, keep, from_state = gates.chunk(3, 2)
    slopes = torch.empty_like(gates)  # of the new state with respect to each gate's sum
    of_reset, of_keep, of_state = slopes.chunk(3, 2)
    of_new = aten.tanh_backward(1 - keep, new)
    aten.sigmoid_backward(of_new * from_state, reset, grad_input=of_reset)
    aten.sigmoid_backward(sweep.states[:-1] - new, keep, grad_input=of_keep)
    torch.mul(of_new, reset, out=of_state)
    views = slopes, slopes.unflatten(2, (3, -1)), totals[1:].unsqueeze(2), keep, totals[1:], totals[:-1]
    for slope, by_gate, spread, kept, total, earlier in reversed([*zip(*map(Tensor.unbind, views))]):
        by_gate.mul_(spread)
        earlier.addcmul_(total, kept).addmm_(slope, matrix)
    return torch.cat([of_reset, of_keep, of_new.mul_(totals[1:])], 2), slopes


def _rnn(activate: Callable[[Tensor], Tensor], inputs: Tensor, states: Tensor, weights: Weights) -> Sequence[Tensor]:
    states[1:] = inputs.add_(weights[3]) if weights[2:] else inputs
    matrix, steps = weights[1].t().contiguous(), states.unbind()
    for old, out in zip(steps, steps[1:]):
        activate(out.addmm_(old, matrix))
    return ()


def _rnn_backward(
    derivative: Callable[..., Tensor], sweep: _Sweep, totals: Tensor, matrix: Tensor
) -> tuple[Tensor, Tensor]:
    steps, states = totals.unbind(), sweep.states.unbind()
    for earlier, total, state in zip(steps[-2::-1], steps[::-1], states[::-1]):
        earlier.addmm_(derivative(total, state, grad_input=total), matrix)
    return totals[1:], totals[1:]


# The forward loop fills in the states. The backward one adds to each state's total gradient what comes from the next,
# and gives the gradients of the input's and of the state's products.
CELLS: dict[str, tuple[Callable[..., Sequence[Tensor]], Callable[..., tuple[Tensor, Tensor]]]] = {
    "gru": (_gru, _gru_backward),
    "rnn_tanh": (partial(_rnn, Tensor.tanh_), partial(_rnn_backward, torch.ops.aten.tanh_backward.grad_input)),
    "rnn_relu": (
        partial(_rnn, Tensor.relu_),
        partial(_rnn_backward, partial(torch.ops.aten.threshold_backward.grad_input, threshold=0)),
    ),
}


def can_run(name: str, tensors: Sequence[Tensor]) -> bool:
    """For anything unusual, PyTorch's kernel works or says what is wrong."""
    x, state = tensors[:2]
    is_usual = name in CELLS and x.dtype in (torch.float32, torch.float64) and x.numel() > 0
    return is_usual and state.shape[1] == x.shape[1] and all(each.dtype is x.dtype for each in tensors)


def _in_order(tensor: Tensor, is_reversed: int) -> Tensor:
    return tensor.flip(0) if is_reversed else tensor


def forward(name: str, tensors: Sequence[Tensor], options: Sequence[int]) -> tuple[list[Tensor], Tape]:
    """The arguments are those of `torch.<name>`, with time as the first dimension."""
    (x, first, *weights), (has_biases, layers, dropout, is_training, is_bidirectional, _) = tensors, options
    count, tape = 2 + 2 * has_biases, Tape([], [])
    for layer in range(layers):
        mask = torch.dropout(torch.ones_like(x), dropout, True) if layer and dropout and is_training else None
        tape.masks.append(mask)
        x, outputs = x if mask is None else x * mask, []
        for is_reversed in range(1 + is_bidirectional):
            index, ordered = len(tape.sweeps), _in_order(x, is_reversed)
            with torch.inference_mode():  # in which a view or a small operator costs a third less
                own, states = weights[index * count : (index + 1) * count], x.new_empty(len(x) + 1, *first.shape[1:])
                states[0] = first[index]
                gates = CELLS[name][0](F.linear(ordered.contiguous(), own[0], *own[2:3]), states, own)
            tape.sweeps.append(_Sweep(ordered if layer else None, states, gates))
            outputs.append(_in_order(states[1:], is_reversed))
        x = torch.cat(outputs, 2)
    return [x, torch.stack([sweep.states[-1] for sweep in tape.sweeps])], tape


def backward(
    name: str, tape: Tape, tensors: Sequence[Tensor], wanted: Sequence[bool], gradients: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of the wanted ones among `tensors`, given those of the output and of the last states."""
    (x, first, *weights), (arriving, of_last) = tensors, gradients
    count, directions = len(weights) // len(tape.sweeps), len(tape.sweeps) // len(tape.masks)
    of_first, of_weights = first.new_empty(first.shape), list(weights)
    for layer, mask in reversed(list(enumerate(tape.masks))):
        leaving = []
        for is_reversed, part in enumerate(arriving.chunk(directions, 2)):
            index = layer * directions + is_reversed
            sweep, own = tape.sweeps[index], slice(index * count, (index + 1) * count)
            with torch.inference_mode():
                totals = torch.cat([torch.zeros_like(part[:1]), _in_order(part, is_reversed)]).contiguous()
                totals[-1] += of_last[index]
                products = [each.flatten(0, 1) for each in CELLS[name][1](sweep, totals, weights[own][1])]
            operands = _in_order(x, is_reversed) if sweep.x is None else sweep.x, sweep.states[:-1]
            found = [product.t() @ operand.flatten(0, 1) for product, operand in zip(products, operands)]
            of_first[index], of_weights[own] = totals[0], found + [each.sum(0) for each in products[: count - 2]]
            if layer or wanted[0]:
                leaving.append(_in_order((products[0] @ weights[own][0]).unflatten(0, x.shape[:2]), is_reversed))
        arriving = sum(leaving[1:], leaving[0]) if leaving else x
        arriving = arriving if mask is None else arriving * mask
    return [each for each, is_wanted in zip([arriving, of_first, *of_weights], wanted) if is_wanted]
