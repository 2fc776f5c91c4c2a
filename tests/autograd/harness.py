"""Drives the autograd stage alone: a recorder of torch calls stands in for capture, and graphs are interpreted."""

import operator

import torch
from torch import fx
from torch.utils import _pytree as pytree

from jitnb.autograd import Compilers, compile_with_autograd
from jitnb.journal.graphs import GraphRecord
from jitnb.journal.origin import InputInfo
from jitnb.options import Options
from jitnb.torch_private import FakeTensorMode, ShapeEnv


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, graph, known):
        super().__init__()
        self.graph, self.known, self.grad_enabled = graph, known, torch.is_grad_enabled()

    def nodes(self, tree):
        return fx.node.map_aggregate(tree, lambda x: self.known[id(x)][0] if torch.is_tensor(x) else x)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.__name__
        if any(map(torch.is_tensor, pytree.tree_leaves(result))) or name in ("__setitem__", "_set_grad_enabled"):
            call = lambda *args, **kwargs: function(*args, **kwargs)
            call.__name__ = name.strip("_")
            node = self.graph.call_function(call, self.nodes(args), self.nodes(kwargs or {}))
            if torch.is_tensor(result):
                self.known[id(result)] = (node, result)
            for index, part in enumerate(result if isinstance(result, (tuple, list)) else ()):
                self.known[id(part)] = (self.graph.call_function(operator.getitem, (node, index)), part)
        return result


def fakes_of(args):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    return mode, [mode.from_tensor(arg, static_shapes=True) for arg in args]


def interpret(graph, inputs):
    return graph


class Compiled:
    """Compiles `fn` for its first arguments. With `whole`, the graph is a single call of `fn`."""

    def __init__(self, fn, whole=False, keep_input_writes=False, **options):
        self.fn, self.whole, self.options = fn, whole, Options(**options)
        self.compilers = Compilers(interpret, interpret, interpret, keep_input_writes)
        self.record, self.run = GraphRecord("test"), None

    def __call__(self, *args):
        if self.run is None:
            graph = self._capture(args)
            self.run = compile_with_autograd(graph, fakes_of(args)[1], self.compilers, self.options, self.record)
        return pytree.tree_unflatten(list(self.run(*args)), self.structure)

    def _capture(self, args):
        graph, (mode, fakes) = fx.Graph(), fakes_of(args)
        recorder = _Recorder(graph, {id(x): (graph.placeholder(f"x{i}"), x) for i, x in enumerate(fakes)})
        for node, arg in zip(graph.nodes, args):
            node.meta["input"] = InputInfo(node.name, "parameter" if isinstance(arg, torch.nn.Parameter) else "user")
        if self.whole:
            with mode:
                leaves, self.structure = pytree.tree_flatten(self.fn(*fakes))
            call = graph.call_function(lambda *xs: pytree.tree_leaves(self.fn(*xs)), recorder.nodes(tuple(fakes)))
            graph.output(tuple(graph.call_function(operator.getitem, (call, i)) for i in range(len(leaves))))
        else:
            with mode, recorder:
                leaves, self.structure = pytree.tree_flatten(self.fn(*fakes))
            graph.output(recorder.nodes(tuple(leaves)))
        return fx.GraphModule(torch.nn.Module(), graph)

    @property
    def saved_bytes(self):
        return sum(tensor.bytes for tensor in self.record.saved if not tensor.is_input)
