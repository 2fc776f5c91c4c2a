"""A look ahead over the ATen graph: how each tensor will be used, through all of its views."""

from __future__ import annotations

import operator
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import fx

from jitnb.graphs.notes import notes, value_of
from jitnb.graphs.operators import is_random
from jitnb.loops.rules.table import is_complex, rule_for
from jitnb.loops.values import HALVES

aten = torch.ops.aten
INPUT_WRITE = torch.ops.aten.copy_.default
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
IGNORED = {torch.ops.aten._assert_tensor_metadata.default}  # guards have checked this already


@dataclass
class Demand:
    readers: int = 0
    memory: bool = False  # something needs it in memory, in any layout
    eager_layout: bool = False  # something needs it in memory, laid out as eager would have it
    is_overwritten: bool = False


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    rule = rule_for(node)
    return rule is not None and rule.is_view


def is_scalar(node: fx.Node) -> bool:
    return isinstance(value_of(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def is_effect(node: fx.Node) -> bool:
    # Attention's rule declines any dropout.
    return notes(node).is_effect or (is_random(node.target) and ((rule := rule_for(node)) is None or rule.draws))


def _sums_outer_products(node: fx.Node, operand: fx.Node, owner: fx.Node) -> bool:
    """Whether a row is multiplied by a batch of outer products, as when per-sample gradients are weighted and summed.

    Each element of those is read once, and costs less to compute again than to store.
    """
    if node.target not in _PRODUCTS or owner.target not in _PRODUCTS or operand is not node.args[1]:
        return False
    rows, terms = value_of(node).shape[-2], value_of(owner.args[0]).shape[-1]
    return all(isinstance(size, int) and size == 1 for size in (rows, terms))


def _is_read_through(node: fx.Node, operand: fx.Node, owners: dict[fx.Node, fx.Node]) -> bool:
    """Whether a routine can read what `operand` is a copy of: a weight that autocast casts, or repeated heads."""
    owner = owners.get(operand, operand)
    if owner.target is aten._to_copy.default and node.target in (*_PRODUCTS, aten.addmm.default):
        source = owners.get(owner.args[0], owner.args[0])
        is_weight = source.op == "placeholder" and operand is node.args[-1]
        return is_weight and value_of(source).dtype == torch.float32 and value_of(owner).dtype in HALVES
    is_repeated = owner.target is aten.clone.default and owner.args[0].target is aten.expand.default
    return is_repeated and node.target is aten._scaled_dot_product_flash_attention_for_cpu.default


def find_demands(graph: fx.Graph, free_outputs: set[int]) -> dict[fx.Node, Demand]:
    demands: dict[fx.Node, Demand] = defaultdict(Demand)
    owners: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node.op == "output":
            for position, result in enumerate(node.args[0]):
                if isinstance(result, fx.Node):
                    demand = demands[owners.get(result, result)]
                    demand.memory = True
                    demand.eager_layout |= position not in free_outputs or result in owners or is_complex(result)
        elif is_view(node):
            owners[node] = owners.get(node.args[0], node.args[0])
        elif node.target is INPUT_WRITE:
            written, source = (owners.get(arg, arg) for arg in node.args[:2])
            demands[written].is_overwritten = demands[source].memory = True
        elif node.op == "call_function" and not is_scalar(node) and node.target not in (operator.getitem, *IGNORED):
            rule = rule_for(node)
            unread = None if rule is None or rule.unread is None else node.args[rule.unread]
            for operand in (operand for operand in node.all_input_nodes if operand is not unread):
                owner = owners.get(operand, operand)
                demand = demands[owner]
                demand.readers += 1
                is_spared = _sums_outer_products(node, operand, owner) or _is_read_through(node, operand, owners)
                demand.memory |= rule is None or (rule.needs_memory and not is_spared)
                demand.eager_layout |= rule is None
    return demands
