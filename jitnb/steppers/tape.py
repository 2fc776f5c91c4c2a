"""A call in; out, the steps by which eager autograd records its tape and then runs it backwards."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from jitnb.capture.ownership import is_library_file
from jitnb.steppers.diagram import Box, Diagram, check_size, value_text
from jitnb.steppers.losses import check_loss, run_backward
from jitnb.steppers.stepper import Step, Stepper
from jitnb.torch_private import pytree


@dataclass(eq=False)
class Entry:
    """One node of the tape."""

    node: Any
    sources: list[Entry | None]  # where each of its gradients goes
    value: str = ""
    name: str = ""
    saved: list[str] = field(default_factory=list)

    @property
    def leaf(self) -> torch.Tensor | None:
        return self.node.variable if self.operation == "AccumulateGrad" else None

    @property
    def operation(self) -> str:
        return self.node.name().rpartition(":")[2]


class Watcher(TorchFunctionMode):
    """Notes each node as it appears, with its value, and looks in the user's frames for the names of tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[Any, Entry] = {}
        self.names: dict[tuple[Any, ...], str] = {}  # by `_memory_of`
        self._labels: dict[Any, str] = {}  # by node
        self._seen: dict[int, torch.Tensor] = {}  # kept alive, so that no address is used twice
        self._frames: dict[FrameType, None] = {}
        self._caller = inspect.currentframe().f_back  # type: ignore[union-attr]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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

    def note(self, values: Any) -> None:
        for tensor in pytree.tree_leaves(values):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                entry = self._enter(_node_of(tensor))
                entry.value = entry.value or value_text(tensor)

    def learn_names(self, variables: dict[str, Any]) -> None:
        for name, value in variables.items():
            if isinstance(value, torch.nn.Module):
                self.learn_names(dict(value.named_parameters(name)))
            elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
                self._seen[id(value)] = value
                self.names.setdefault(_memory_of(value), name)
                if value.requires_grad:
                    self._labels.setdefault(_node_of(value), name)

    def finish(self, result: torch.Tensor) -> None:
        for frame in self._frames:  # a frame that has returned keeps its variables
            self.learn_names(frame.f_locals)
        self.note(result)
        self.learn_names({"result": result})
        for entry in self.entries.values():
            entry.name = self._labels.get(entry.node, "a leaf" if entry.leaf is not None else "")
            entry.saved = [self._saved_name(*each) for each in _saved_by(entry.node)]

    def _saved_name(self, slot: str, tensor: torch.Tensor) -> str:
        name = self.names.get(_memory_of(tensor)) if tensor.layout == torch.strided else None
        return name or ("its result" if slot == "result" else value_text(tensor))

    def _enter(self, node: Any) -> Entry:
        if node not in self.entries:
            sources = [source and self._enter(source) for source, _ in node.next_functions]
            self.entries[node] = Entry(node, sources)
        return self.entries[node]


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Its own, then the globals that it mentions."""
    mentioned = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
    return {**frame.f_locals, **{name: value for name, value in mentioned.items() if name not in frame.f_locals}}


def _node_of(tensor: torch.Tensor) -> Any:
    return tensor.grad_fn or get_gradient_edge(tensor).node


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _saved_by(node: Any) -> list[tuple[str, torch.Tensor]]:
    """PyTorch's own nodes have an attribute for each thing that they save. A custom function has one for all."""
    slots = [name for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"]
    found = [(slot.removeprefix("_saved_"), each) for slot in slots for each in pytree.tree_leaves(getattr(node, slot))]
    return [(slot, each) for slot, each in found if isinstance(each, torch.Tensor)]


def step_tape(target: Any, args: Any, kwargs: dict[str, Any]) -> Stepper:
    watcher = Watcher()
    if isinstance(target, torch.nn.Module):
        watcher.learn_names(dict(target.named_parameters()))
    with watcher:
        result = target(*args, **kwargs)
    check_loss(result)
    watcher.finish(result)
    entries = list(watcher.entries.values())
    check_size(len(entries), "the tape")

    steps = [_recorded(entry) for entry in entries]
    moments: list[tuple[Entry, dict[Entry, str]]] = [(entry, {}) for entry in entries]
    totals: dict[Entry, dict[int, torch.Tensor]] = {entry: {} for entry in entries}  # by the number of the result

    def gradients() -> dict[Entry, str]:
        return {entry: ", ".join(map(value_text, parts.values())) for entry, parts in totals.items() if parts}

    def ran(entry: Entry, sent: Any, _received: Any) -> None:
        deliveries = []
        for source, (_, number), gradient in zip(entry.sources, entry.node.next_functions, sent):
            if source and gradient is not None:
                totals[source][number] = totals[source].get(number, 0) + gradient
                deliveries.append(f"{value_text(gradient)} to {source.name or source.operation}")
        caption = f"{entry.operation} gets {gradients().get(entry)}, and sends {' and '.join(deliveries) or 'nothing'}."
        steps.append(_step("backward", entry, f"Backward: {caption}"))
        moments.append((entry, gradients()))

    totals[watcher.entries[_node_of(result)]][result.output_nr] = torch.ones_like(result)
    hooks = [entry.node.register_hook(partial(ran, entry)) for entry in entries if entry.leaf is None]
    try:
        run_backward(result)
    finally:
        for hook in hooks:
            hook.remove()

    drawings: list[dict[Any, Box]] = [
        {
            order: _box(entry, entries, known.get(entry, ""), entry is current)
            for order, entry in enumerate(entries[: index + 1])
        }
        for index, (current, known) in enumerate(moments)
    ]
    longest = {entry: max((known.get(entry, "") for _, known in moments), key=len) for entry in entries}
    diagram = Diagram({order: _box(entry, entries, longest[entry], False) for order, entry in enumerate(entries)})
    return Stepper(steps, lambda index: diagram.svg(steps[index]["caption"], drawings[index]))


def _step(phase: str, entry: Entry, caption: str) -> Step:
    return {"caption": caption, "phase": phase, "node": entry.operation, "name": entry.name, "saved": entry.saved}


def _recorded(entry: Entry) -> Step:
    if entry.leaf is not None:
        return _step("forward", entry, f"Forward: {entry.name} is a leaf, where gradients collect.")
    saved = " and ".join(entry.saved) or "no tensor"
    subject = f" for {entry.name}" if entry.name else ""
    return _step("forward", entry, f"Forward: {entry.operation} is recorded{subject}. It saves {saved}.")


def _box(entry: Entry, entries: list[Entry], gradient: str, is_current: bool) -> Box:
    lines = [
        entry.operation if entry.leaf is None else "leaf",
        " = ".join(filter(None, [entry.name, entry.value])),
        f"saves {', '.join(entry.saved)}" if entry.saved else "",
        f"grad {gradient}" if gradient else "",
    ]
    tone = "green" if gradient else "plain" if entry.leaf is None else "blue"
    reads = tuple(entries.index(source) for source in entry.sources if source)
    return Box(tuple(filter(None, lines)), reads, tone, is_current)
