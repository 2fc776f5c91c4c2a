"""Layers that stay in the graph as one call of PyTorch's own kernel, with one more call for their backward.

No fake tensor can follow these kernels: they loop over a length, or hand their backward a workspace whose size depends
on data. So the forward call records PyTorch's own autograd history, and hangs it on a token that the backward call is
passed. The token's data is the random state, from which the forward is run again if the history has been lost.
The CPU back end has a quicker way for recurrent layers, in `backends/cpu/recurrent.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks

from jitnb.ambient import RandomState
from jitnb.torch_private import FakeTensor, register_fake

_TOKEN_BYTES = torch.get_rng_state().numel()


def _run(name: str, tensors: Sequence[Tensor], options: Sequence[int]) -> Sequence[Tensor]:
    if name == "ctc_loss":
        return [torch.ctc_loss(*tensors, *options)]
    if name == "lstm":
        return torch.lstm(tensors[0], tensors[1:3], tensors[3:], *options)
    return getattr(torch, name)(tensors[0], tensors[1], tensors[2:], *options)


def _result_shapes(name: str, tensors: Sequence[Tensor], options: Sequence[int]) -> list[Sequence[Any]]:
    if name == "ctc_loss":
        _, reduction, _ = options
        return [() if reduction else tensors[0].shape[1:-1]]
    x, states = tensors[0], tensors[1 : 3 if name == "lstm" else 2]
    *_, is_bidirectional, _ = options
    return [(*x.shape[:2], states[0].shape[2] * (1 + is_bidirectional)), *(state.shape for state in states)]


def _with_history(name: str, tensors: list[Tensor], options: Sequence[int], wanted: list[bool]) -> tuple[Any, Any]:
    """On copies, since compiled code reuses the memory of a tensor that it has no further use for."""
    copies = [tensor.detach().clone().requires_grad_(is_wanted) for tensor, is_wanted in zip(tensors, wanted)]
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):  # not the user's hooks
        return _run(name, copies, options), copies


def _forward(name: str, tensors: list[Tensor], options: Sequence[int], wanted: list[bool]) -> list[Tensor]:
    token = torch.get_rng_state()
    if not any(wanted):
        return [*(result.contiguous() for result in _run(name, tensors, options)), token]
    results, _ = token.history = _with_history(name, tensors, options, wanted)
    return [*_contiguous_copies(results), token]


def _differentiate(
    create_graph: bool,
    name: str,
    tensors: list[Tensor],
    options: Sequence[int],
    wanted: list[bool],
    token: Tensor,
    gradients: list[Tensor],
) -> tuple[Sequence[Tensor], list[Tensor]]:
    if (history := getattr(token, "history", None)) is None:  # as when the user's hooks have copied the token
        with RandomState(((token.device, token.clone()),)).in_force():
            history = _with_history(name, tensors, options, wanted)
    results, copies = history
    for copy, tensor in zip(copies, tensors):
        copy.data.copy_(tensor)  # eager's backward sees a write through `.data` since the forward
    targets = [copy for copy in copies if copy.requires_grad]
    return torch.autograd.grad(results, targets, gradients, True, create_graph, materialize_grads=True), copies


def _contiguous_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _backward(*args: Any) -> list[Tensor]:
    return _contiguous_copies(_differentiate(False, *args)[0])  # two biases may get the same tensor


def _derivative(*args: Any) -> list[Tensor]:
    """The backward as a whole call of its own, whose operands are the forward's and the gradients."""
    gradients, token = [gradient.requires_grad_() for gradient in _contiguous_copies(args[-1])], args[-2].clone()
    operands: list[Any] = [*args[:-1], gradients]
    with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        found, copies = _differentiate(True, *operands)
    token.history = found, [*copies, *gradients]
    return [*_contiguous_copies(found), token]


def _fake_forward(name: str, tensors: list[Tensor], options: Sequence[int], wanted: list[bool]) -> list[Tensor]:
    results = map(tensors[0].new_empty, _result_shapes(name, tensors, options))
    return [*results, torch.empty(_TOKEN_BYTES, dtype=torch.uint8, device="cpu")]


def _fake_backward(
    name: str, tensors: list[Tensor], options: Sequence[int], wanted: list[bool], *_: object
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in zip(tensors, wanted) if is_wanted]


def _fake_derivative(*args: Any) -> list[Tensor]:
    return [*_fake_backward(*args), torch.empty_like(args[-2])]


_LIBRARY = torch.library.Library("jitnb", "FRAGMENT")
for _name, _more, _tags, _real, _fake in [
    ("whole_call", "", (torch.Tag.nondeterministic_seeded,), _forward, _fake_forward),
    ("whole_call_backward", ", Tensor token, Tensor[] gradients", (), _backward, _fake_backward),
    ("whole_call_derivative", ", Tensor token, Tensor[] gradients", (), _derivative, _fake_derivative),
]:
    _schema = f"{_name}(str name, Tensor[] tensors, Scalar[] options, bool[] wanted{_more}) -> Tensor[]"
    _LIBRARY.define(_schema, tags=_tags)
    _LIBRARY.impl(_name, _real, "CPU")
    register_fake(_name, _fake, _LIBRARY)
    _LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")  # which leaves autograd on inside


class _WholeCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        name: str,
        options: Sequence[int],
        wanted: list[bool],
        earlier: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        """With an `earlier` call's token, this is that call's backward. Its gradients are the last of `tensors`."""
        if earlier is None:
            *results, token = torch.ops.jitnb.whole_call(name, tensors, options, wanted)
        else:
            operands, gradients = tensors[: len(wanted)], tensors[len(wanted) :]
            *results, token = torch.ops.jitnb.whole_call_derivative(name, operands, options, wanted, earlier, gradients)
            wanted = wanted + [True] * len(gradients)
        ctx.save_for_backward(token, *tensors)
        ctx.call = name, options, wanted
        return tuple(results)

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (token, *tensors), (name, options, wanted) = ctx.saved_tensors, ctx.call
        if torch.is_grad_enabled():
            found = iter(_WholeCall.apply(name, options, wanted, token, *tensors, *gradients))
        else:
            found = iter(torch.ops.jitnb.whole_call_backward(name, tensors, options, wanted, token, gradients))
        return None, None, None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


def call_whole(name: str, tensors: Sequence[Tensor], options: Sequence[int]) -> Sequence[Tensor]:
    """`torch.<name>` on CPU tensors. Real ones go to PyTorch directly."""
    if not isinstance(tensors[0], FakeTensor):
        return _run(name, tensors, options)
    wanted = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
    return _WholeCall.apply(name, list(options), wanted, None, *tensors)
