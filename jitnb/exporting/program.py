"""An exported program: a graph, its signature, and its own copy of the model's state."""

from __future__ import annotations

import html
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from jitnb.exporting import editing, files
from jitnb.exporting.checking import Checker
from jitnb.exporting.signature import Interface, Signature
from jitnb.exporting.structures import build_result, named_tuple_classes
from jitnb.graphs.notes import notes
from jitnb.torch_private import Arguments, Keywords


class ExportedProgram:
    """Call it as the original was called. Its results have no autograd history.

    A joint program returns `(result, gradients by name)`.
    """

    def __init__(self, graph: fx.Graph | fx.GraphModule, interface: Interface, state: dict[str, torch.Tensor]) -> None:
        self._graph = graph if isinstance(graph, fx.GraphModule) else fx.GraphModule(nn.Module(), graph)
        self._interface, self._state = interface, state
        self.__qualname__ = f"exported {interface.name}"  # by which `jitnb.compile` tells programs apart
        self._checker = Checker(interface)
        self._classes = named_tuple_classes(interface.result)
        devices = [spec.device.type for spec in self.signature.inputs if spec.device and spec.device.type != "cpu"]
        self._device_type = next(filter(torch.amp.is_autocast_available, devices), "cpu")

    @property
    def graph(self) -> fx.GraphModule:
        return self._graph

    @property
    def signature(self) -> Signature:
        """What each of the graph's inputs and outputs means."""
        return self._interface.signature

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        tensors, outputs = self._run(args, kwargs)
        gradients, specs = {}, self._interface.signature.outputs
        with torch.no_grad():
            for spec, value in zip(specs, outputs):
                if spec.kind == "mutation":
                    tensors[spec.target].copy_(value)
                elif spec.kind == "gradient":
                    gradients[self._checker.inputs[spec.target].targets[0]] = value
        result = build_result(self._interface.result, outputs, self._classes)
        return (result, gradients) if any(spec.kind == "loss" for spec in specs) else result

    def _run(self, args: Arguments, kwargs: Keywords) -> tuple[dict[str, torch.Tensor], Any]:
        """The graph's tensor inputs by name, and its outputs. Nothing is written."""
        tensors, sizes = self._checker.accept(args, kwargs)
        tensors.update(self._state)
        if not torch.compiler.is_exporting():  # then the new program checks it
            self._checker.require_own_memory(tensors)
        # The casts that the model made are in the graph.
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast(self._device_type, enabled=False):
            inputs: list[Any] = []
            for spec in self._interface.signature.inputs:
                if spec.kind == "size":
                    inputs.append(sizes[spec.targets[0]])
                else:
                    inputs.append(tensors[spec.name].contiguous() if spec.kind == "user" else tensors[spec.name])
            return tensors, self._graph.forward(*inputs)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The program's own parameters and persistent buffers, by the model's names. Change them in place."""
        return self._tensors("parameter", "buffer")

    def constants(self) -> dict[str, torch.Tensor]:
        """The rest of its state: the constants, and the buffers that are not persistent."""
        return self._tensors("non_persistent_buffer", "constant")

    def _tensors(self, *kinds: str) -> dict[str, torch.Tensor]:
        specs = [spec for spec in self.signature.inputs if spec.kind in kinds]
        return {target: self._state[spec.name] for spec in specs for target in spec.targets}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically, that `jitnb.load` reads."""
        files.save(path, editing.inlined(self.graph).graph, self._interface, self._state)

    def find(self, what: object) -> list[fx.Node]:
        """The nodes that call an operator, given as `"relu"` or `torch.ops.aten.relu`, or that pass a test."""
        matches = editing.node_test(what)
        return [node for node in editing.inlined(self.graph).graph.nodes if matches(node)]

    def replace(self, what: object, function: Callable[..., object]) -> ExportedProgram:
        """A program in which `function`, traced on their arguments, stands for the nodes that `find` gives."""
        if not self.find(what):
            raise ValueError(
                f"no node matches {what!r}. A composite operator has one only if export was told to keep it"
            )
        return self._with_graph(editing.replaced(editing.inlined(self.graph), editing.node_test(what), function))

    def split(self, boundary: object) -> ExportedProgram:
        """A program whose graph calls submodules in turn. Each node that `find(boundary)` gives starts one."""
        return self._with_graph(editing.split(editing.inlined(self.graph), editing.node_test(boundary)))

    def inline(self) -> ExportedProgram:
        """The reverse of `split`."""
        return self._with_graph(editing.inlined(self.graph))

    def _with_graph(self, graph: fx.GraphModule) -> ExportedProgram:
        return ExportedProgram(graph, self._interface, self._state)

    def _headline(self) -> str:
        count = sum(node.op == "call_function" for node in editing.inlined(self.graph).graph.nodes)
        size = sum(tensor.nbytes for tensor in self._state.values())
        call = f"{self._interface.name}({', '.join(self._interface.arguments.keys)})"
        return f"ExportedProgram of {call}: {count} operators, {size:,} bytes of state"

    def _listing(self) -> str:
        parts = [("graph", self.graph), *self.graph.named_children()]
        return "\n".join(f"{name}:" + "".join(map(_line, module.graph.nodes)) for name, module in parts)

    def __repr__(self) -> str:
        return self._headline()

    def __str__(self) -> str:
        return f"{self._headline()}\n{self._interface}\n{self._listing()}"

    def _repr_html_(self) -> str:
        sections = {"Signature": str(self._interface), "Graph": self._listing()}
        folds = (f"<details><summary>{t}</summary><pre>{html.escape(x)}</pre></details>" for t, x in sections.items())
        return f"<div><b>{html.escape(self._headline())}</b>{''.join(folds)}</div>"


def _line(node: fx.Node) -> str:
    if node.op in ("placeholder", "output"):
        return f"\n  return {node.args[0]}" if node.args else ""
    arguments = ", ".join([*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())])
    name = node.target if hasattr(node.target, "overloadpacket") else getattr(node.target, "__name__", node.target)
    return f"\n  {node.name}{': ' + notes(node).type_text if notes(node).type_text else ''} = {name}({arguments})"


def load(path: str | os.PathLike[str]) -> ExportedProgram:
    """Read what `ExportedProgram.save` wrote. No code in the file is run."""
    with files.refusing(os.fspath(path)):
        return ExportedProgram(*files.load(path))
