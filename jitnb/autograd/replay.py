"""Runs a graph's forward again from its inputs, for a checkpoint whose recomputation has taken another graph."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from jitnb.ambient import RandomState
from jitnb.autograd import nodes
from jitnb.autograd.checkpoints import CheckpointedCall
from jitnb.autograd.plan import Joint
from jitnb.autograd.retrace import Settings
from jitnb.autograd.views import copy_with_strides
from jitnb.graphs.notes import role_of
from jitnb.torch_private import DisableAutocast, version_of


@dataclass
class Past:
    """What a replay needs of the forward call. The inputs' versions are checked only if a replay happens."""

    inputs: list[Any]
    versions: list[int]
    random_state: RandomState | None


class Replay:
    def __init__(self, joint: Joint, settings: Settings) -> None:
        self._graph, self._constants, self._settings = joint.graph, joint.constants, settings
        inputs = [n for i, n in enumerate(nodes.placeholders(joint.graph)) if i not in joint.constants]
        self._inputs = inputs = [node for node in inputs if not nodes.is_backward(node)]
        tensors = [index for index, node in enumerate(inputs) if nodes.is_tensor(node)]
        written = {write.index for write in joint.writes} | (joint.overlapping if joint.writes else set())
        self._has_overlaps = bool(joint.overlapping)

        # Only the inputs on which some gradient depends must be as they were.
        read = nodes.ancestors(nodes.outputs(joint.graph)[joint.result_count :])
        read -= {node for node in inputs if node.users and all(_only_updates(user, node) for user in node.users)}
        self._copied = [i for i in written if inputs[i] in read or self._has_overlaps]
        self._watched = [i for i in tensors if inputs[i] in read and i not in written]
        # Any tensor but a parameter may come to have this call in its history, and must not be kept alive by it.
        self._detached = [i for i in tensors if role_of(inputs[i]).kind != "parameter"]
        self._draws = [node for node in joint.graph.nodes if nodes.has_effect(node) and not nodes.is_backward(node)]

    @functools.cached_property
    def _devices(self) -> list[torch.device]:
        """Found late, since a graph from the disk cache has to make a fake tensor for each."""
        return sorted({nodes.device_of(node) for node in self._draws} - {None, torch.device("meta")}, key=str)

    def remember(self, *inputs: Any) -> Past | None:
        if not CheckpointedCall.in_progress():
            return None
        kept = list(inputs)
        for index in self._detached:
            kept[index] = kept[index].detach()
        tensors = [kept[index].detach() for index in self._copied]
        # Deep copies share their memory as the originals do.
        copies = copy.deepcopy(tensors) if self._has_overlaps else map(copy_with_strides, tensors)
        for index, tensor in zip(self._copied, copies):
            kept[index] = tensor
        versions = [0 if (tensor := kept[index]).is_inference() else version_of(tensor) for index in self._watched]
        return Past(kept, versions, RandomState.save(self._devices) if self._devices else None)

    def values(self, wanted: Sequence[fx.Node], past: Past) -> list[torch.Tensor]:
        """These values of the joint graph's forward part, computed again operator by operator."""
        for index, version in zip(self._watched, past.versions):
            if not past.inputs[index].is_inference() and version_of(past.inputs[index]) != version:
                raise RuntimeError(
                    f"{role_of(self._inputs[index]).name} has been modified by an inplace operation since the forward "
                    "pass, and compiled code needs it to recompute a checkpoint. Modify a clone of it instead."
                )
        placeholders = nodes.placeholders(self._graph)
        values = dict(zip(self._inputs, past.inputs)) | {placeholders[i]: each for i, each in self._constants.items()}
        needed = nodes.ancestors([*wanted, *self._draws])
        drawing = past.random_state.in_force() if past.random_state else contextlib.nullcontext()
        with self._settings.in_force(), drawing, torch.no_grad(), DisableAutocast():
            for node in self._graph.nodes:
                if node in needed and node not in values:
                    values[node] = nodes.run_node(node, values)
        return [values[node] for node in wanted]


def _only_updates(user: fx.Node, source: fx.Node) -> bool:
    return user.target is nodes.aten._native_batch_norm_legit_functional.default and source in user.args[3:5]
