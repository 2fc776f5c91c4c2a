"""Foresees which sizes will vary, from the data around a call, so that the first compile already has symbols for them.

A symbol is guarded like any other assumption, so a wrong guess costs only time. None of the user's code is run here.
"""

from __future__ import annotations

import dis
import sys
import traceback
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from jitnb.capture import limits
from jitnb.capture.ownership import is_library_file, is_our_file, is_third_party_file, is_torch_file
from jitnb.recording.policy import Forecast

Position = tuple[object, ...]  # the keys and indices that lead to a value
Outline = dict[Position, tuple[int, ...]]  # the shape of each tensor

_NO_DATA = (nn.Module, torch.Tensor, torch.optim.Optimizer, type, types.ModuleType, types.FunctionType)


class Lookout:
    """Fills in the forecast of one compiled function, whenever a call of it finds no code."""

    def __init__(self) -> None:
        self.forecast = Forecast()
        self._outlines: deque[Outline] = deque(maxlen=limits.SEGMENTS_KEPT)  # of the arguments of those calls

    def meet(self, state: Sequence[object]) -> bool:
        """Compare a call's arguments with earlier ones. True if none of those had tensors in just these positions."""
        outline = _outline(tuple(state))
        alike = [each for each in self._outlines if each.keys() == outline.keys()]
        if alike:
            self._note_differences([alike[-1], outline])
        elif self._outlines:
            self._note_caches(self._outlines[-1], outline)
        self._outlines.append(outline)
        return not alike

    def look_around(self, state: Sequence[object]) -> None:
        """Look at the data that the code is about to be given, and at what the loops around the call have in store."""
        for _, value in _reachable((tuple(state), _globals_of(state[0]) if state else ())):
            if type(value) is dict:
                self._note_padding(value)
        for data in _looped_over():
            if type(data) in (list, tuple):
                most = limits.ITEMS_FORESEEN
                self._note_differences([_outline(each) for each in (*data[:most], *data[-1:])])
            elif type(data) is DataLoader and data.batch_size and not data.drop_last:
                length = _length_of(data.dataset)
                if length is None or (length > data.batch_size and length % data.batch_size):
                    self.forecast.batch_sizes.add(data.batch_size)

    def _note_differences(self, outlines: list[Outline]) -> None:
        for position in outlines[0] if outlines else ():
            shapes = [each.get(position, ()) for each in outlines]
            if len(set(map(len, shapes))) == 1:
                varying = {dim: sizes for dim, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1}
                for shape in shapes if varying else ():
                    self.forecast.expect(shape, varying)

    def _note_caches(self, before: Outline, now: Outline) -> None:
        """A prompt of 20 tokens is followed by one token, and by new tensors that are 20 long. Those will grow."""
        pairs = (pair for position in before.keys() & now.keys() for pair in zip(before[position], now[position]))
        lengths = {old for old, new in pairs if old != new}
        for shape in (shape for position, shape in now.items() if position not in before):
            if dims := [dim for dim, size in enumerate(shape[:-1]) if size in lengths]:
                self.forecast.expect(shape, {dims[-1]: "the length of a cache"})

    def _note_padding(self, batch: dict[Any, Any]) -> None:
        """Rows that are padded to the longest: the next batch has another length, and the last is short."""
        for name, mask in batch.items():
            is_mask = type(name) is str and name.endswith("mask") and _is_plain_tensor(mask) and mask.dim() == 2
            if is_mask and mask.is_cpu and not mask.is_floating_point() and mask.shape not in self.forecast.shapes:
                is_full = mask.all(1)
                if is_full.any() and not is_full.all():
                    self.forecast.expect(mask.shape, {0: "the rows of a batch", 1: "the longest row"})
                    self.forecast.expect(mask.shape[:1], {0: "the rows of a batch"})


def is_called_by_a_library() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return is_third_party_file(next((each for each in files if not (is_our_file(each) or is_torch_file(each))), ""))


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested


def _outline(root: object) -> Outline:
    return {position: tuple(value.shape) for position, value in _reachable(root) if _is_plain_tensor(value)}


def _reachable(root: object) -> list[tuple[Position, Any]]:
    """The nearest values that containers and plain objects hold."""
    found: list[tuple[Position, Any]] = [((), root)]
    for position, value in found:
        if len(found) > limits.VALUES_OUTLINED:
            break
        parts = (pair for pair in _parts(value) if type(pair[1]) not in (int, float, bool, str, type(None)))
        found += [((*position, key), part) for key, part in parts]
    return found


def _parts(value: Any) -> list[tuple[object, object]]:
    kind, most = type(value), limits.UNROLLED_LAYERS
    for base in (list, tuple):
        if issubclass(kind, base):
            return list(zip(range(most), base.__iter__(value)))  # type: ignore[arg-type]
    if issubclass(kind, dict):
        return [pair for _, pair in zip(range(most), dict.items(value)) if type(pair[0]) in (str, int)]
    classes = () if issubclass(kind, _NO_DATA) else kind.__mro__
    slot = next((vars(each)["__dict__"] for each in classes if "__dict__" in vars(each)), None)
    is_built_in = type(slot) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    return [("__dict__", slot.__get__(value))] if is_built_in and slot else []


def _globals_of(function: object) -> list[object]:
    """A cell's statements take no arguments, and find their data among the notebook's variables."""
    if type(function) is not types.FunctionType or is_library_file(function.__code__.co_filename):
        return []
    return [dict.get(function.__globals__, name) for name in function.__code__.co_names]


def _looped_over() -> Iterator[Any]:
    """The global variables that are named in the heads of the user's running `for` statements."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_library_file(frame.f_code.co_filename):
            steps = list(dis.get_instructions(frame.f_code))
            loops = [each for each in steps if each.opname == "FOR_ITER" and each.offset < frame.f_lasti < each.argval]
            lines = {each.positions.lineno for each in loops if each.positions}
            for step in steps:
                if step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and step.positions and step.positions.lineno in lines:
                    yield dict.get(frame.f_globals, step.argval)


def _length_of(dataset: Any) -> int | None:
    return len(dataset) if type(dataset) in (TensorDataset, list, torch.Tensor) else None
