"""`export`: capture one call, make its graph pure, and say what each input and output means."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from jitnb.autograd import nodes, views
from jitnb.autograd.listing import operator_name, type_text
from jitnb.exporting.arguments import Arguments, by_name
from jitnb.exporting.capturing import Capture, Placeholder, capture
from jitnb.exporting.dimensions import part_of
from jitnb.exporting.editing import operator_named
from jitnb.exporting.expressions import text_of
from jitnb.exporting.naming import PREFIXES, Names
from jitnb.exporting.program import ExportedProgram
from jitnb.exporting.purifying import Pure, purify
from jitnb.exporting.signature import INPUT_KINDS, Input, Output, Signature
from jitnb.exporting.sizing import Sizing
from jitnb.exporting.structures import Tree, describe_result
from jitnb.torch_private import pytree


def export(
    module: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    loss_index: int | None = None,
    keep: Iterable[Any] = (),
) -> ExportedProgram:
    """One call of a module, a method of one, or a function, as a program that needs none of its source.

    Args:
        dynamic_shapes: mirrors the arguments, by name or position, with `{dimension: Dim}` in place of a tensor.
        loss_index: which of the result's tensors is the loss. The program then returns `(result, gradients)`.
        keep: composite operators, such as "linear", to leave whole in the graph.
    """
    if not callable(module) or isinstance(module, type):
        raise TypeError(f"export takes a module, a method or a function, not {module!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the arguments, not a {type(args).__name__}")
    kept = [operator_named(op) for op in ([keep] if isinstance(keep, str) else keep)]
    if kept and loss_index is not None:
        raise ValueError("keep cannot be combined with loss_index: a composite operator has no derivative of its own")
    request = _Request(module, tuple(args), dict(kwargs or {}), dynamic_shapes, loss_index, kept)
    with torch.inference_mode(False), torch.set_grad_enabled(loss_index is not None):
        program, arguments, _ = request.build()
        _allow_size_one(request, program, arguments)
    return program


@dataclasses.dataclass
class _Request:
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    loss_index: int | None
    kept: list[Any]

    def build(self, shrunk: Mapping[str, int] | None = None) -> tuple[ExportedProgram, Arguments, dict[str, Any]]:
        positional, given = by_name(self.target, self.args, self.kwargs)
        arguments, trees = Arguments(Names(), shrunk), []
        for name, value in given.items():
            tree, given[name] = arguments.take(value, part_of(self.dynamic_shapes, name, list(given), "the call"), name)
            trees.append(tree)
        args = tuple(given[name] for name in positional[: len(self.args)])
        captured = capture(self.target, args, {name: given[name] for name in self.kwargs})
        sizing = Sizing(captured, arguments.inputs)
        leaves: list[Any] = []
        result = describe_result(captured.result, lambda value: _leaf(value, leaves, sizing))
        pure = purify(captured, self._loss(captured, leaves), self.kept)

        owner = getattr(self.target, "__self__", self.target)
        inputs = _Inputs(owner if isinstance(owner, nn.Module) else nn.Module(), arguments, pure, leaves, sizing)
        graph, outputs = _assemble(pure, inputs, leaves, self.loss_index, sizing)
        signature = Signature(
            tuple(spec for spec, _ in inputs.ordered()),
            tuple(outputs),
            {name: (max(dim.min or 1, arguments.least(name, 2)), dim.max) for name, dim in arguments.dims.items()},
            sizing.conditions(),
            positional,
            Tree("dict", "dict", tuple(given), tuple(trees)),
            _shifted(result, len(pure.written)),
        )
        state = {
            spec.name: real.detach().clone() for spec, real in inputs.ordered() if spec.kind not in ("user", "size")
        }
        return ExportedProgram(graph, signature, state), arguments, given

    def _loss(self, captured: Capture, leaves: list[Any]) -> int | None:
        if self.loss_index is None:
            return None
        if type(self.loss_index) is not int or not 0 <= self.loss_index < len(leaves):
            raise ValueError(f"loss_index is {self.loss_index!r}, but the result has {len(leaves)} tensors")
        leaf = leaves[self.loss_index]
        position = leaf.position if type(leaf) is Placeholder else None
        fake = None if position is None else nodes.value(nodes.outputs(captured.graph.graph)[position])
        if fake is None or not fake.requires_grad:
            raise ValueError(f"the loss (result {self.loss_index}) is not computed from anything that requires grad")
        if any(not isinstance(size, int) or size != 1 for size in fake.shape):
            raise ValueError(f"the loss (result {self.loss_index}) must have one element, but it is {type_text(fake)}")
        return position


def _leaf(value: Any, leaves: list[Any], sizing: Sizing) -> Tree | None:
    if isinstance(value, Placeholder) and value.position is None:
        return Tree("number", sizing.number(value.number))
    if isinstance(value, Placeholder | torch.Tensor):  # a real tensor is an input that is returned as it is
        leaves.append(value)
        return Tree("tensor", len(leaves) - 1)
    return None


def _shifted(tree: Tree, by: int) -> Tree:
    value = tree.value + by if tree.kind == "tensor" else tree.value
    return dataclasses.replace(tree, value=value, children=tuple(_shifted(child, by) for child in tree.children))


class _Inputs:
    """Every input of the exported graph. State that the call does not use is left out."""

    def __init__(self, module: nn.Module, arguments: Arguments, pure: Pure, leaves: list[Any], sizing: Sizing) -> None:
        self.names = arguments.names
        self._users = arguments.inputs
        self._found: dict[int, tuple[Input, Any]] = {id(real): (spec, real) for spec, real in reversed(self._users)}
        self._others: list[tuple[Input, Any]] = []
        known: dict[int, tuple[str, list[str]]] = {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            known.setdefault(id(parameter), ("parameter", []))[1].append(name)
        for name, buffer in module.named_buffers(remove_duplicate=False):
            path, _, last = name.rpartition(".")
            is_persistent = last not in module.get_submodule(path)._non_persistent_buffers_set
            known.setdefault(id(buffer), ("buffer" if is_persistent else "non_persistent_buffer", []))[1].append(name)
        used = [(real, node.meta["role"].name) for real, node in zip(pure.inputs, nodes.placeholders(pure.graph))]
        used += [(leaf, "constant") for leaf in leaves if isinstance(leaf, torch.Tensor)]
        order = {key: position for position, key in enumerate(known)}
        for real, name in sorted(used, key=lambda pair: order.get(id(pair[0]), len(order))):
            if id(real) not in self._found:
                self._found[id(real)] = self._described(real, name, known, sizing), real
                self._others.append(self._found[id(real)])

    def _described(self, real: Any, name: str, known: dict[int, tuple[str, list[str]]], sizing: Sizing) -> Input:
        if not isinstance(real, torch.Tensor):
            number = sizing.number(real)
            return Input("size", self.names.new(text_of(number), PREFIXES["size"]), (), expression=number)
        default = "parameter" if isinstance(real, nn.Parameter) else "constant"
        kind, targets = known.get(id(real), (default, [name.removeprefix("self.")]))
        graph_name = self.names.new(targets[0], PREFIXES[kind])
        return Input(kind, graph_name, tuple(targets), real.dtype, real.device, tuple(real.shape))

    def of(self, real: Any) -> Input:
        return self._found[id(real)][0]

    def ordered(self) -> list[tuple[Input, Any]]:
        return sorted(self._others + self._users, key=lambda pair: INPUT_KINDS.index(pair[0].kind))


def _assemble(
    pure: Pure, inputs: _Inputs, leaves: list[Any], loss_index: int | None, sizing: Sizing
) -> tuple[fx.Graph, list[Output]]:
    graph, labels = fx.Graph(), sizing.labels()
    placeholders = {spec.name: graph.placeholder(spec.name) for spec, _ in inputs.ordered()}
    copies = {old: placeholders[inputs.of(real).name] for old, real in zip(nodes.placeholders(pure.graph), pure.inputs)}
    for old in pure.graph.nodes:
        if old.op == "call_function":
            name = inputs.names.new(old.meta.get("variable") or operator_name(old).rpartition(".")[2])
            args, kwargs = fx.map_arg((old.args, old.kwargs), copies.__getitem__)
            copies[old] = graph.create_node("call_function", old.target, args, kwargs, name)
            copies[old].meta["type"] = type_text(nodes.value(old), labels)
    computed = [copies[node] for node in nodes.outputs(pure.graph)]
    written, differentiated = (
        [inputs.of(pure.inputs[i]) for i in each] for each in (pure.written, pure.differentiated)
    )
    for spec in written:
        if spec.kind == "constant":
            raise ValueError(f"{spec.targets[0]} is changed in place, but it is no buffer. Use register_buffer for it")
    _require_separable(pure, inputs)
    new_values = dict(zip((spec.name for spec in written), computed))
    results = []
    for leaf in leaves:
        if isinstance(leaf, Placeholder):
            results.append(computed[len(written) + (leaf.position or 0)])
        else:
            name = inputs.of(leaf).name
            results.append(
                graph.call_function(torch.ops.aten.clone.default, (new_values.get(name, placeholders[name]),))
            )
    graph.output((*new_values.values(), *results, *computed[len(computed) - len(differentiated) :]))
    return graph, [
        *(Output("mutation", spec.name) for spec in written),
        *(Output("loss" if position == loss_index else "user") for position in range(len(leaves))),
        *(Output("gradient", spec.name) for spec in differentiated),
    ]


def _require_separable(pure: Pure, inputs: _Inputs) -> None:
    """The program keeps a dense copy of each tensor, so no write may depend on how the model's lie in memory."""
    names = {node: inputs.of(real).targets for node, real in zip(nodes.placeholders(pure.graph), pure.inputs)}
    for node in pure.graph.find_nodes(op="call_function", target=views.write_overlap):
        (seen, *_), (written, *_) = names[node.args[0]], names[node.args[2]]
        raise ValueError(f"{written} is changed in place, and shares memory with {seen}. Give each memory of its own")
    if pure.graph.find_nodes(op="call_function", target=views.write_strided):
        for real in (pure.inputs[position] for position in pure.written):
            if not real.permute(real.dim_order()).is_contiguous():
                name = inputs.of(real).targets[0]
                raise ValueError(f"{name} is changed in place, and has gaps in its memory. Make it contiguous")


def _allow_size_one(request: _Request, program: ExportedProgram, arguments: Arguments) -> None:
    """Tracing takes every varying size to be at least 2, and code may well do something else at 1.

    So a size of 1 is allowed only if the graph, there, gives what a graph traced at size 1 gives.
    """
    allowed: dict[str, int] = {}
    for name, dim in arguments.dims.items():
        value = arguments.least(name, 2) - 1  # `n - 1` is 1 where n is 2
        if value < (dim.min or 1):
            continue
        counts = sorted({0, 1, 2, len(allowed)})  # of the other sizes to shrink with it; each trial costs a trace
        trials = [
            dict([*others, (name, value)]) for n in counts for others in itertools.combinations(allowed.items(), n)
        ]
        if value >= arguments.least(name, 1) and all(_agrees(request, program, shrunk) for shrunk in trials):
            allowed[name] = value
        if dim.min and allowed.get(name) != dim.min:
            least = allowed.get(name, value + 1)
            raise ValueError(f"the code does something else where {name} is {least - 1}. Give that Dim min={least}")
    program.signature.ranges.update({name: (value, arguments.dims[name].max) for name, value in allowed.items()})


def _agrees(request: _Request, program: ExportedProgram, shrunk: dict[str, int]) -> bool:
    try:
        exact, arguments, given = request.build(shrunk)
        _assert_same_outputs(program, exact, given)
        # An example of zeros or ones would hide most differences. These tensors are our own copies.
        generator = torch.Generator().manual_seed(0)
        for tensor in arguments.copies:
            if tensor.is_floating_point():
                tensor.detach().copy_(torch.rand(tensor.shape, generator=generator, device="cpu"))
        if _takes(exact, given):
            _assert_same_outputs(program, exact, given)
    except Exception:
        return False
    return True


def _outputs(program: ExportedProgram, given: dict[str, Any]) -> list[Any]:
    with torch.random.fork_rng():
        return pytree.tree_leaves(program._trial(given))


def _takes(program: ExportedProgram, given: dict[str, Any]) -> bool:
    try:
        _outputs(program, given)
    except RuntimeError:  # the values break something that it assumes of them
        return False
    return True


def _assert_same_outputs(first: ExportedProgram, second: ExportedProgram, given: dict[str, Any]) -> None:
    torch.testing.assert_close(_outputs(first, given), _outputs(second, given), equal_nan=True, rtol=1e-3, atol=1e-4)
