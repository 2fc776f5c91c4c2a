"""The table from ATen operators to lowering rules.

A rule takes the `Builder` and the operator's arguments, with defaults filled in and each tensor as a `Formula`, and
returns a formula for each result. The caller casts and broadcasts those to the recorded type, and drops the dimensions
that a reduction kept. A rule may raise `Decline` at any point. docs/internals/operators.md shows how to add one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx

from jitnb.graphs.notes import value_of
from jitnb.torch_private import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    is_view: bool = False  # the result shares the first argument's memory
    needs_memory: bool = False  # its operands will be stored, as for a matmul
    can_raise: bool = False  # on some data, so it runs even if nothing reads its result
    draws: bool = False  # it makes a library call that draws the random numbers that eager would
    unread: int | None = None  # the position of a tensor argument of which only the shape and type matter
    applies: Callable[[fx.Node], bool] | None = None  # if it is for only some nodes, which can be told beforehand


RULES: dict[str, Rule] = {}
# For operators that take or give a complex tensor, which is a `pairs.Complex` here. `b.dtype` is the type of a part.
COMPLEX_RULES: dict[str, Rule] = {}


def rule(names: str, table: dict[str, Rule] = RULES, **traits: Any) -> Callable[[Function], Function]:
    """Register for each of `names`: "sum.dim_IntList" is one overload, and "sum" is all the others."""

    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names.split(), Rule(function, **traits)))
        return function

    return register


complex_rule = partial(rule, table=COMPLEX_RULES)


def is_complex(node: fx.Node) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and value.dtype.is_complex


def rule_for(node: fx.Node) -> Rule | None:
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return None
    table = COMPLEX_RULES if is_complex(node) or any(map(is_complex, node.all_input_nodes)) else RULES
    found = table.get(target.__name__) or table.get(target.overloadpacket.__name__)
    return found if found and (found.applies is None or found.applies(node)) else None
