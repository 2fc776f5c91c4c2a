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

_MASK_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64)
_NO_DATA = (nn.Module, torch.Tensor, torch.optim.Optimizer, type, types.ModuleType, types.FunctionType)


class Lookout:
    """Fills in the forecast of one compiled function, whenever a call of it finds no code."""

    def __init__(self) -> None:
        self.forecast = Forecast()
        self._outlines: deque[Outline] = deque(maxlen=limits.SEGMENTS_KEPT)  # of the arguments of those calls
        self._counts: dict[tuple[Position, str], int] = {}  # the int attributes among the arguments of the last

    def meet(self, state: Sequence[object]) -> None:
        """Compare a call's arguments with earlier ones."""
        outline, counts = _outline(tuple(state)), _counts(tuple(state))
        alike = [each for each in self._outlines if each.keys() == outline.keys()]
        self._note_differences([*alike[-1:], outline])
        if not alike and self._outlines and self._note_caches(self._outlines[-1], outline):
            self.forecast.counters = {
                (name, n) for (at, name), n in counts.items() if self._counts.get((at, name), n) != n
            }
        self._outlines.append(outline)
        self._counts = counts

    def look_around(self, state: Sequence[object]) -> None:
        """Look at the data that the code is about to be given, and at what the loops around the call have in store."""
        if _is_a_librarys_inference():
            self._note_texts(state)
        for _, value in _reachable((tuple(state), _globals_of(state[0]) if state else ())):
            if type(value) is dict:
                self._note_padding(value)
        for head in _heads_of_loops():
            self._note_slices(head)
            for data in head:
                if type(data) in (list, tuple):
                    ahead = (*data[: limits.ITEMS_FORESEEN], *data[-1:])
                    self._note_differences([_outline(each) for each in ahead])
                elif type(data) is DataLoader and data.batch_size and not data.drop_last:
                    self._note_batches(_length_of(data.dataset), data.batch_size)

    def _note_texts(self, state: Sequence[object]) -> None:
        """Rows of integers that a library passes for inference are tokens, and the next text has another length."""
        tensors = [each for _, each in _reachable(tuple(state)) if _is_plain_tensor(each)]
        lengths = {each.shape[1] for each in tensors if each.dim() == 2 and each.dtype in _MASK_DTYPES} - {1}
        for each in tensors:
            sizes = each.shape if each.dtype in _MASK_DTYPES else each.shape[:-1]  # the last is the number of features
            if dims := [dim for dim, size in enumerate(sizes) if size in lengths and (dim or each.dim() == 1)]:
                self.forecast.expect(each.shape, {dims[-1]: ("the length of a text", sizes[dims[-1]])})

    def _note_slices(self, head: list[Any]) -> None:
        """A loop over `range(0, len(data), 32)` or `data.split(32)`."""
        numbers = [each if type(each) is int else _length_of(each) for each in head]
        if any(each is torch.Tensor.split for each in head) or (
            numbers.count(0) and any(each is range for each in head)
        ):
            length, size = [0, 0, *filter(None, numbers)][-2:]
            self._note_batches(length, size)

    def _note_batches(self, length: int | None, size: int) -> None:
        if size > 1 and (length is None or (length > size and length % size)):
            self.forecast.batch_sizes.add(size)

    def _note_differences(self, outlines: list[Outline]) -> None:
        for position in outlines[0] if outlines else ():
            shapes = [each.get(position, ()) for each in outlines]
            if len(set(map(len, shapes))) == 1:
                varying = {dim: sizes for dim, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1}
                for shape in shapes if varying else ():
                    self.forecast.expect(shape, varying)

    def _note_caches(self, before: Outline, now: Outline) -> bool:
        """A prompt of 20 tokens is followed by one token, and by new tensors that are 20 long. Those will grow."""
        pairs = (pair for position in before.keys() & now.keys() for pair in zip(before[position], now[position]))
        lengths = {old for old, new in pairs if old > 1 and new == 1}
        shapes = {shape for position, shape in now.items() if position not in before}
        caches = {shape: [dim for dim, size in enumerate(shape[:-1]) if size in lengths] for shape in shapes}
        for shape, dims in caches.items():
            if dims:
                self.forecast.expect(shape, {dims[-1]: "the length of a cache"})
        for position in before.keys() & now.keys() if any(caches.values()) else ():  # a mask that covers them
            if before[position] < now[position]:
                self._note_differences([{position: before[position]}, {position: now[position]}])
        return any(caches.values())

    def _note_padding(self, batch: dict[Any, Any]) -> None:
        """Rows that are padded to the longest: the next batch has another length, and the last is short."""
        for name, mask in batch.items():
            is_mask = type(name) is str and name.endswith("mask") and _is_plain_tensor(mask) and mask.dim() == 2
            if is_mask and mask.is_cpu and mask.dtype in _MASK_DTYPES and mask.shape not in self.forecast.shapes:
                is_full = mask.all(1)
                if is_full.any() and not is_full.all():
                    self.forecast.expect(mask.shape, {0: "the rows of a batch", 1: "the longest row"})
                    self.forecast.expect(mask.shape[:1], {0: "the rows of a batch"})


def tokens_of_prompt(state: Sequence[Any]) -> int:
    """A *prompt* is a library's call for inference with rows of tokens and an empty cache. Other calls give 0."""
    values = [*state[1], *state[2].values()]
    holders = (each for each in values if "__dict__" in dict(_parts(each)))
    is_empty = lambda holder: not any(len(shape) > 1 and all(shape) for shape in _outline(holder).values())
    rows = [each.shape[0] * each.shape[1] for each in values if _is_plain_tensor(each) and each.dim() in (2, 3)]
    return max(rows) if rows and any(map(is_empty, holders)) and _is_a_librarys_inference() else 0


def _is_a_librarys_inference() -> bool:
    if torch.is_grad_enabled():
        return False
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return is_third_party_file(next((each for each in files if not (is_our_file(each) or is_torch_file(each))), ""))


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested


def _outline(root: object) -> Outline:
    return {position: tuple(value.shape) for position, value in _reachable(root) if _is_plain_tensor(value)}


def _counts(root: object) -> dict[tuple[Position, str], int]:
    tables = [(position, value) for position, value in _reachable(root) if position[-1:] == ("__dict__",)]
    return {(at, name): n for at, table in tables for name, n in _parts(table) if type(n) is int and type(name) is str}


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


def _heads_of_loops() -> Iterator[list[Any]]:
    """For each of the user's running `for` statements, the global variables and constants that its line names."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        steps = [] if is_library_file(frame.f_code.co_filename) else list(dis.get_instructions(frame.f_code))
        for loop in (each for each in steps if each.opname == "FOR_ITER"):
            if loop.positions and loop.offset < frame.f_lasti < loop.argval:
                before = (each for each in steps if each.offset < loop.offset and each.positions)
                head = (each for each in before if each.positions.lineno == loop.positions.lineno)  # type: ignore[union-attr]
                yield [_named_by(each, frame.f_globals) for each in head]


def _named_by(step: dis.Instruction, variables: dict[str, object]) -> object:
    if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return step.argval
    if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
        return dict.get(variables, step.argval, range if step.argval == "range" else None)
    return torch.Tensor.split if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "split" else None


def _length_of(data: Any) -> int | None:
    is_plain = type(data) in (TensorDataset, list) or (_is_plain_tensor(data) and data.dim())
    return len(data) if is_plain else None
