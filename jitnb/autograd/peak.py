"""A joint graph in; out, about how many bytes eager would hold at most in running it."""

from __future__ import annotations

import itertools
import operator

from torch import fx

from jitnb.autograd import nodes
from jitnb.autograd.plan import Joint


def eager_peak(joint: Joint) -> int:
    """Each tensor lives from its operator to its last reader. Inputs are not counted."""
    first: dict[fx.Node, int] = {}
    last: dict[fx.Node, int] = {}
    owners: dict[fx.Node, fx.Node] = {}
    for position, node in enumerate(joint.graph.nodes):
        first[node] = first[node.args[0]] if node.target is operator.getitem else position
        owners[node] = owners[node.args[0]] if nodes.is_view(node) else node
        last.update((owners[used], position) for used in (node, *node.all_input_nodes))
    changes = [0] * (len(first) + 1)
    for node in last:
        if node.op == "call_function" and nodes.is_tensor(node):
            size = nodes.byte_count(nodes.value(node))
            changes[first[node]] += size
            changes[last[node] + 1] -= size
    return max(itertools.accumulate(changes))
