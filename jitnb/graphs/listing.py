"""The printer of fx graphs: each node as a line of text in the user's names, and as a record for the report."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from jitnb.graphs.notes import notes, origin_of, value_of
from jitnb.journal.graphs import Listing, NodeRecord
from jitnb.journal.quoting import shown
from jitnb.torch_private import OpOverload


def type_text(fake: object, labels: Mapping[str, str] | None = None) -> str:
    """`labels` gives size symbols the names by which the guards call them."""
    if isinstance(fake, torch.Tensor):
        shape = ", ".join(map(str, fake.shape))
        shape = re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), shape) if labels else shape
        return f"{str(fake.dtype).removeprefix('torch.')}[{shape}]"
    if isinstance(fake, (tuple, list)):
        return f"({', '.join(type_text(part, labels) for part in fake)})"
    return "None" if fake is None else type(fake).__name__.removeprefix("Sym").lower()


def operator_name(node: fx.Node) -> str:
    target = node.target
    if isinstance(target, OpOverload):
        return str(target.overloadpacket)
    return target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)


def _expression(node: fx.Node) -> str:
    if node.target is operator.getitem:
        return f"{node.args[0]}[{node.args[1]!r}]"
    if node.op == "get_attr":
        return str(node.target)
    args = [*map(shown, node.args), *(f"{name}={shown(item)}" for name, item in node.kwargs.items())]
    receiver = f"{args.pop(0)}." if node.op == "call_method" else ""
    return f"{receiver}{operator_name(node)}({', '.join(args)})"


def listing(graph: fx.Graph, title: str, labels: Mapping[str, str] | None = None) -> Listing:
    records, parameters, body = [], [], []
    for node in graph.nodes:
        kind, origin = type_text(value_of(node), labels), origin_of(node)
        if node.op == "placeholder":
            meaning = str(notes(node).role or "")
            records.append(NodeRecord(node.name, "input", (), kind, origin, meaning))
            parameters.append(f"    {node.name}: {kind},  # {meaning}".removesuffix("  # "))
        elif node.op == "output":
            results = node.args[0]
            for index, (result, role) in enumerate(zip(results, notes(node).output_roles or [""] * len(results))):
                if isinstance(result, fx.Node):
                    kind, origin = type_text(value_of(result), labels), origin_of(result)
                    records.append(NodeRecord(f"output {index}", "output", (result.name,), kind, origin, str(role)))
            body.append(f"    return {tuple(results)!r}")
        else:
            forward, recomputed = notes(node).forward_node, notes(node).is_recomputed
            sources = tuple(source.name for source in node.all_input_nodes)
            forward_name = forward.name if forward else ""
            records.append(
                NodeRecord(node.name, operator_name(node), sources, kind, origin, "", forward_name, recomputed)
            )
            remarks = [*([f"line {origin.line}"] if origin else []), *(["recomputed"] if recomputed else [])]
            body.append(f"    {node.name}: {kind} = {_expression(node)}  # {', '.join(remarks)}".removesuffix("  # "))
    return Listing(tuple(records), "\n".join([f"def {title}(", *parameters, "):", *body]) + "\n")


def backward_listing(backwards: Sequence[fx.Graph], labels: Mapping[str, str]) -> Listing:
    """The stages in the order in which they run. A value that several of them read is listed once."""
    titles = ["backward"] if len(backwards) == 1 else [f"backward_{i}" for i in range(len(backwards))]
    parts = [listing(backward, title, labels) for backward, title in zip(reversed(backwards), titles)]
    records: dict[str, NodeRecord] = {}
    outputs: list[NodeRecord] = []
    for record in (record for part in parts for record in part.nodes):
        if record.op == "output":
            outputs.append(dataclasses.replace(record, name=f"output {len(outputs)}"))
        else:
            records.setdefault(record.name, record)
    return Listing((*records.values(), *outputs), "\n".join(part.text for part in parts))
