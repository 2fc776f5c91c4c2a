"""`export`: capture one call, make its graph pure, and say what each input and output means."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from jitnb.autograd import nodes
from jitnb.capture import GraphBreakError
from jitnb.exporting.arguments import ExampleCall, VaryingInt, by_name, defaults_of, takes_any_arguments
from jitnb.exporting.assembling import Tensors, assemble
from jitnb.exporting.capturing import Capture, Placeholder, capture
from jitnb.exporting.dimensions import part_of
from jitnb.exporting.editing import operator_named
from jitnb.exporting.program import ExportedProgram
from jitnb.exporting.purifying import purify
from jitnb.exporting.signature import Demands, Interface
from jitnb.exporting.size_one import Built, allowing_size_one
from jitnb.exporting.sizing import Sizing
from jitnb.exporting.structures import Tree, describe_result, with_order
from jitnb.graphs.listing import type_text

_Spelling = tuple[tuple[str, ...], tuple[str, ...]]  # the names of the arguments passed by position, and by keyword


def export(
    module: object,
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: object = None,
    loss_index: int | None = None,
    keep: Iterable[object] = (),
) -> ExportedProgram:
    """One call of a module, a method of one, or a function, as a program that needs none of its source.

    Args:
        dynamic_shapes: mirrors the arguments, by name or position, with `{dimension: Dim}` in place of a tensor, and
            a `Dim` in place of an int.
        loss_index: which of the result's tensors is the loss. The program then returns `(result, gradients)`.
        keep: composite operators, such as "linear", to leave whole in the graph.
    """
    if not callable(module) or isinstance(module, type):
        raise TypeError(f"export takes a module, a method or a function, not {module!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the arguments, not a {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of the arguments by name, not a {type(kwargs).__name__}")
    kept = [operator_named(op) for op in ([keep] if isinstance(keep, str) else keep)]
    if kept and loss_index is not None:
        raise ValueError("keep cannot be combined with loss_index: a composite operator has no derivative of its own")
    request = _Request(module, tuple(args), dict(kwargs or {}), dynamic_shapes, loss_index, kept)
    with torch.inference_mode(False), torch.set_grad_enabled(loss_index is not None):
        built = request.build()
        interface = allowing_size_one(built, request.build)
        if request.sees_how_arguments_are_passed(built):
            demands = dataclasses.replace(interface.demands, by_position=len(args))
            interface = dataclasses.replace(interface, demands=demands)
    state = {name: tensor.detach().clone() for name, tensor in built.state.items()}
    return ExportedProgram(built.graph, interface, state)


@dataclasses.dataclass
class _Request:
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    loss_index: int | None
    kept: list[Any]
    shared: set[int] = dataclasses.field(default_factory=set)  # see `ExampleCall`

    def sees_how_arguments_are_passed(self, built: Built) -> bool:
        """Code that takes `*args` or `**kwargs` may. It does if the same call, spelt otherwise, has another program."""
        names, count = built.interface.arguments.keys, len(self.args)
        first, rest = names[:count], names[count:]
        spellings = {(first, rest[::-1]), (first, (*rest[1:], *rest[:1]))}
        if takes_any_arguments(self.target):
            positional = built.interface.positional
            leading = tuple(itertools.takewhile(names.__contains__, positional))
            spellings.add((leading, tuple(name for name in names if name not in leading)))
            if all(name.isidentifier() for name in first):
                spellings.add(((), names))
        text_of = lambda each: (str(each.graph), repr(each.interface))
        try:
            return any(text_of(self.build(None, each)) != text_of(built) for each in spellings - {(first, rest)})
        except (TypeError, ValueError, GraphBreakError):
            return True

    def build(self, shrunk: Mapping[str, int] | None = None, spelling: _Spelling | None = None) -> Built:
        positional, given = by_name(self.target, self.args, self.kwargs)
        arguments, trees = ExampleCall(shrunk, self.shared), []
        for name, value in given.items():
            tree, given[name] = arguments.take(value, part_of(self.dynamic_shapes, name, list(given), "the call"), name)
            trees.append(tree)
        first, rest = spelling or (positional[: len(self.args)], tuple(self.kwargs))
        with contextlib.ExitStack() as scope:
            captured = capture(self.target, tuple(given[n] for n in first), {n: given[n] for n in rest}, scope)
            compared = tuple(spec.name for spec, real in arguments.inputs if id(real) in captured.compared)
            uses = Counter(id(arguments.originals[name]) for name in compared)
            if twice := {original for original, count in uses.items() if count > 1}:
                self.shared |= twice  # the code asks whether they are one tensor, and was told no
                scope.close()
                return self.build(shrunk, spelling)
            leaves = _Leaves()
            result = describe_result(captured.result, leaves.add)
            pure = purify(captured, self._loss(captured, leaves.tensors), self.kept)

        sizing = Sizing(captured, arguments)
        tensors = Tensors(getattr(self.target, "__self__", self.target), arguments, captured, pure, leaves.tensors)
        results = [*leaves.tensors, *leaves.expressions(sizing)]
        graph, signature = assemble(pure, tensors, results, self.loss_index, sizing, arguments.names)
        trees = [with_order(tree, value, captured.walked) for tree, value in zip(trees, given.values())]
        written = sum(output.kind == "mutation" for output in signature.outputs)
        interface = Interface(
            _name_of(self.target),
            signature,
            arguments.traced_ranges(),
            tuple(sizing.conditions()[0]),
            positional,
            defaults_of(self.target),
            Tree("dict", "dict", tuple(given), tuple(trees)),
            _shifted(result, {"tensor": written, "number": written + len(leaves.tensors)}),
            Demands(None, compared if len(compared) > 1 else (), captured.depends_on_strides),
        )
        for spec, _ in arguments.inputs if interface.demands.contiguous else ():
            if not arguments.originals[spec.name].is_contiguous():
                raise ValueError(f"the code depends on strides, so {spec.targets[0]} must be contiguous")
        state = {spec.name: real for spec, real in tensors.ordered() if spec.kind != "user"}
        return Built(graph, interface, state, arguments, given)

    def _loss(self, captured: Capture, tensors: list[object]) -> int | None:
        if self.loss_index is None:
            return None
        if type(self.loss_index) is not int or not 0 <= self.loss_index < len(tensors):
            raise ValueError(f"loss_index is {self.loss_index!r}, but the result has {len(tensors)} tensors")
        loss = tensors[self.loss_index]
        position = loss.position if type(loss) is Placeholder else None
        fake = None if position is None else nodes.value(nodes.outputs(captured.graph.graph)[position])
        if fake is None or not fake.requires_grad:
            raise ValueError(f"the loss (result {self.loss_index}) is not computed from anything that requires grad")
        if any(not isinstance(size, int) or size != 1 for size in fake.shape):
            raise ValueError(f"the loss (result {self.loss_index}) must have one element, but it is {type_text(fake)}")
        return position


@dataclasses.dataclass
class _Leaves:
    """What the graph is to return of the result. A real tensor or an int is an argument that is returned as it is."""

    tensors: list[Any] = dataclasses.field(default_factory=list)
    numbers: list[Any] = dataclasses.field(default_factory=list)

    def add(self, value: object) -> Tree | None:
        if not isinstance(value, Placeholder | torch.Tensor | VaryingInt):
            return None
        is_number = isinstance(value, VaryingInt) or (isinstance(value, Placeholder) and value.position is None)
        found = self.numbers if is_number else self.tensors
        found.append(value)
        return Tree("number" if is_number else "tensor", len(found) - 1)

    def expressions(self, sizing: Sizing) -> list[Any]:
        return [
            sizing.expression(sizing.term(each.size)) if isinstance(each, VaryingInt) else sizing.number(each.number)
            for each in self.numbers
        ]


def _name_of(target: object) -> str:
    name = getattr(target, "__qualname__", type(target).__name__)
    return name.rpartition("<locals>.")[2].removeprefix("exported ")


def _shifted(tree: Tree, starts: dict[str, int]) -> Tree:
    """From positions among the leaves of each kind to positions among the graph's outputs."""
    value = tree.value + starts[tree.kind] if tree.kind in starts else tree.value
    return dataclasses.replace(tree, value=value, children=tuple(_shifted(child, starts) for child in tree.children))
