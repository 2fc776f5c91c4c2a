"""Makes the steps by which eager autograd records a call's tape and then runs it backwards.

A tensor is known here by its edge, not by its variable or its memory. A variable can be assigned again and memory can
be overwritten, but each of those values has an edge, and so a gradient, of its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from jitnb.backends.debugging.diagram import Box, Diagram
from jitnb.capture.ownership import is_library_file
from jitnb.steppers.labels import memory_of, new_name, value_text
from jitnb.steppers.losses import BACKWARD_INSIDE, Edge, check_loss, edge_of, history, leaf_of, run_backward
from jitnb.steppers.stepper import MOST_BOXES, Step, Stepper, check_size
from jitnb.torch_private import pytree

Gradients = dict[Edge, torch.Tensor]


class Watcher(TorchFunctionMode):
    """Notes each node as it appears, with its values, and looks in the user's frames for the names of tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: dict[Node, None] = {}  # in the order of the tape
        self.values: dict[Edge, str] = {}
        self.variables: dict[Edge, str] = {}
        self._plain: dict[str, torch.Tensor] = {}  # the variables that need no gradient
        self._frames: dict[FrameType, None] = {}
        self._caller = inspect.currentframe().f_back  # type: ignore[union-attr]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.backward, torch.autograd.backward):
            raise ValueError(BACKWARD_INSIDE)
        if function is torch.autograd.grad:
            kwargs = {**kwargs, "retain_graph": True}  # the stepper's own backward pass is still to come
        frame = inspect.currentframe()
        while frame and frame is not self._caller and is_library_file(frame.f_code.co_filename):
            frame = frame.f_back
        if frame and frame is not self._caller:
            self._frames[frame] = None
            self.learn_names(_variables_of(frame))
        self.note((args, kwargs))
        result = function(*args, **(kwargs or {}))
        self.note(result)
        return result

    def note(self, values: object) -> None:
        for tensor in pytree.tree_leaves(values):
            if (edge := edge_of(tensor)) and edge not in self.values:
                found = history(edge[0], self.nodes)
                if len(found) > MOST_BOXES:
                    raise ValueError(
                        f"a tensor brings a tape of {len(found):,} nodes from before this call, and a stepper draws "
                        f"at most {MOST_BOXES}: pass x.detach().requires_grad_() in place of x"
                    )
                self.nodes |= dict.fromkeys(found)
                self.values[edge] = value_text(tensor)

    def learn_names(self, variables: dict[str, object]) -> None:
        for name, value in variables.items():
            if isinstance(value, torch.nn.Module):
                self.learn_names(dict(value.named_parameters(name)))
            elif edge := edge_of(value):
                self.variables.setdefault(edge, name)
            elif isinstance(value, torch.Tensor):
                self._plain.setdefault(name, value)

    def finish(self, result: torch.Tensor) -> None:
        for frame in self._frames:  # a frame that has returned keeps its variables
            self.learn_names(frame.f_locals)
        self.note(result)
        self.learn_names({"result": result})

    def plain_name(self, tensor: torch.Tensor) -> str:
        return next((name for name, each in self._plain.items() if memory_of(each) == memory_of(tensor)), "")


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Its own, then the globals that it mentions."""
    mentioned = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
    return {**frame.f_locals, **{name: value for name, value in mentioned.items() if name not in frame.f_locals}}


def _operation(node: Node) -> str:
    return node.name().rpartition(":")[2]


class Tape:
    """What the watcher saw, with one name for each value. The second value of the variable `x` is called `x_1`."""

    def __init__(self, watcher: Watcher) -> None:
        self.nodes, self.values, self._plain_name = list(watcher.nodes), watcher.values, watcher.plain_name
        edges = {*self.values, *(edge for node in self.nodes for edge in node.next_functions)}
        self.results = {node: sorted(edge for edge in edges if edge[0] is node) for node in self.nodes}
        first = {variable: edge for edge, variable in reversed(watcher.variables.items())}
        self._taken = set(first)
        self.names = {
            edge: variable if first[variable] == edge else new_name(variable, self._taken)
            for edge, variable in watcher.variables.items()
        }
        self.saved = {node: self._saved_by(node) for node in self.nodes}

    def name(self, node: Node) -> str:
        names = [self.names[edge] for edge in self.results[node] if edge in self.names]
        return ", ".join(names) or ("a leaf" if leaf_of(node) is not None else "")

    def address(self, edge: Edge) -> str:
        node, number = edge
        if edge in self.names or leaf_of(node) is not None:
            return self.names.get(edge, "a leaf")
        return f"result {number} of {_operation(node)}" if len(self.results[node]) > 1 else _operation(node)

    def _saved_by(self, node: Node) -> list[str]:
        """PyTorch's own nodes have an attribute for each thing that they save. A custom function has one for all."""
        found = []
        for slot in (name for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"):
            try:
                saved = pytree.tree_leaves(getattr(node, slot))
            except RuntimeError:  # autograd complains only if the backward pass gets here
                found.append("a tensor that is gone")
            else:
                found += [self._saved_name(node, each) for each in saved if isinstance(each, torch.Tensor)]
        return found

    def _saved_name(self, node: Node, tensor: torch.Tensor) -> str:
        if edge := edge_of(tensor):
            return self.names.get(edge) or ("its result" if edge[0] is node else value_text(tensor))
        if (name := self._plain_name(tensor)) and name not in self._taken:
            return name
        return value_text(tensor) if tensor.dim() else f"the number {value_text(tensor)}"

    def box(self, node: Node, gradients: Gradients, is_current: bool) -> Box:
        edges, is_leaf = self.results[node], leaf_of(node) is not None
        lines = ["leaf" if is_leaf else _operation(node)]
        for edge in edges:
            lines.append(" = ".join(filter(None, [self.names.get(edge), self.values.get(edge)])))
        lines.append(f"saves {', '.join(self.saved[node])}" if self.saved[node] else "")
        for edge in (edge for edge in edges if edge in gradients):
            which = f"of {self.names.get(edge) or f'result {edge[1]}'}: " if len(edges) > 1 else ""
            lines.append(f"grad {which}{value_text(gradients[edge])}")
        tone = "green" if any(edge in gradients for edge in edges) else "blue" if is_leaf else "plain"
        return Box(tuple(filter(None, lines)), tuple(each for each, _ in node.next_functions if each), tone, is_current)

    def step(self, phase: str, node: Node, caption: str) -> Step:
        about = {"node": _operation(node), "name": self.name(node), "saved": self.saved[node]}
        return {"caption": f"{phase.title()}: {caption}", "phase": phase, **about}

    def recorded(self, node: Node) -> Step:
        if leaf_of(node) is not None:
            name = self.names.get((node, 0), "this tensor")
            return self.step("forward", node, f"{name} is a leaf, where gradients collect.")
        subject = f" for {self.name(node)}" if self.name(node) else ""
        saved = " and ".join(self.saved[node]) or "no tensor"
        return self.step("forward", node, f"{_operation(node)} is recorded{subject}. It saves {saved}.")

    def ran(self, node: Node, received: Gradients, sent: list[tuple[Edge, torch.Tensor]]) -> Step:
        gets = " and ".join(
            value_text(gradient) + (f" for {self.address(edge)}" if len(self.results[node]) > 1 else "")
            for edge, gradient in received.items()
        )
        sends = " and ".join(f"{value_text(gradient)} to {self.address(edge)}" for edge, gradient in sent)
        return self.step(
            "backward", node, f"{_operation(node)} gets {gets or 'nothing'}, and sends {sends or 'nothing'}."
        )


def step_tape(target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Stepper:
    watcher = Watcher()
    if isinstance(target, torch.nn.Module):
        watcher.learn_names(dict(target.named_parameters()))
    with watcher:
        result = target(*args, **kwargs)
    check_loss(result)
    watcher.finish(result)
    check_size(len(watcher.nodes), "the tape")
    tape = Tape(watcher)

    steps = [tape.recorded(node) for node in tape.nodes]
    moments: list[tuple[Node, Gradients]] = [(node, {}) for node in tape.nodes]
    totals: Gradients = {edge: torch.ones_like(result) for edge in [edge_of(result)] if edge}

    def ran(node: Node, outgoing: Sequence[torch.Tensor | None], incoming: Sequence[torch.Tensor | None]) -> None:
        received = {(node, number): each.clone() for number, each in enumerate(incoming) if each is not None}
        sent = [(edge, each) for edge, each in zip(node.next_functions, outgoing) if edge[0] and each is not None]
        totals.update(received)  # differs from the sum so far only if the user has a hook on the tensor
        for edge, gradient in sent:
            totals[edge] = totals[edge] + gradient if edge in totals else gradient.clone()  # type: ignore[index]
        steps.append(tape.ran(node, received, sent))  # type: ignore[arg-type]
        moments.append((node, dict(totals)))

    hooks = [node.register_hook(partial(ran, node)) for node in tape.nodes if leaf_of(node) is None]
    try:
        collected = run_backward(result)
    finally:
        for hook in hooks:
            hook.remove()
    moments[-1][1].update(collected)  # the same sums, unless the user has a hook on a leaf

    drawings: list[dict[Hashable, Box]] = [
        {node: tape.box(node, gradients, node is current) for node in tape.nodes[: index + 1]}
        for index, (current, gradients) in enumerate(moments)
    ]
    diagram = Diagram({node: _room_for([each[node] for each in drawings if node in each]) for node in tape.nodes})
    return Stepper(steps, lambda index: diagram.svg(steps[index]["caption"], drawings[index]))


def _room_for(boxes: list[Box]) -> Box:
    widest = max((line for box in boxes for line in box.lines), key=len)
    return Box((widest,) * max(len(box.lines) for box in boxes), boxes[0].reads)
