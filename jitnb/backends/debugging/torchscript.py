"""Converts an ATen graph to a TorchScript function."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jitnb.autograd import nodes
from jitnb.errors import Unsupported
from jitnb.graphs.operators import Draw
from jitnb.torch_private import OpOverload, unset_fake_temporarily


def scripted(graph: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
    if not hasattr(torch.jit, "script"):
        raise Unsupported("this release of PyTorch has no TorchScript")
    plain = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        target = node.target
        if isinstance(target, Draw):
            size, stride, dtype, device, *rest = args
            blank = plain.call_function(torch.empty_strided, (size, stride), {"dtype": dtype, "device": str(device)})
            target, args = target.op, (blank, *rest)
        # TorchScript picks overloads itself, and reads a device from its name.
        target = target.overloadpacket if isinstance(target, OpOverload) else target
        kwargs = {name: str(item) if isinstance(item, torch.device) else item for name, item in kwargs.items()}
        kind = (float if nodes.is_float(node) else int) if node.op == "placeholder" and nodes.is_number(node) else None
        copies[node] = plain.create_node(node.op, target, args, kwargs, node.name, kind)
    with unset_fake_temporarily(), warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        try:
            return torch.jit.script(fx.GraphModule(torch.nn.Module(), plain))
        except Exception as error:
            reason = next(filter(None, str(error).splitlines()), type(error).__name__)
            raise Unsupported(f"TorchScript refuses the graph: {reason}") from error
