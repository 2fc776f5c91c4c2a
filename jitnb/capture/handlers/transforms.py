"""`torch.func`: the function that a transform is given is traced, and the call becomes one node of the graph.

`recording/transforms.py` explains the method. What the function closes over is read, and so guarded, like anything
else. A function with a break or a side effect is not traced, and the transform then runs in Python.
"""

from __future__ import annotations

import inspect
import re
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from jitnb.ambient import has_dual_level
from jitnb.capture.breaks import KINDS, Break, Restart
from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.machine import Raised
from jitnb.capture.handlers import operands
from jitnb.capture.handlers.table import HANDLERS, handles
from jitnb.capture.handlers.world import closure_of, code_of, iterate, new_dict, new_list
from jitnb.capture.tracing.values import Lazy, Method, Number, Object, Text, Traced, is_constant, is_tensor
from jitnb.recording import Refusal, transforms
from jitnb.recording.transforms import Apply, Body, FlatCall, Nest, tensors_in
from jitnb.torch_private import FakeTensor, are_functorch_transforms_active, pytree

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


@dataclass
class _Untraceable(Exception):
    why: str  # finishes the sentence "... runs in Python because it"


@dataclass(frozen=True)
class _Opaque:
    """Stands for a leaf that no transform looks into, such as a number or a module."""

    number: int


class _Trees:
    """Converts between traced containers and real ones, which torch's transforms can walk."""

    def __init__(self, t: Tracer) -> None:
        self._t = t
        self._opaque: list[Traced] = []
        self._classes: dict[type, Traced] = {}  # of named tuples
        self._originals: dict[int, tuple[object, Traced]] = {}  # by the id of a real container, which is kept alive

    def real(self, value: Traced) -> Any:
        t = self._t
        if type(value) is Text or (type(value) is Lazy and type(value.real) in (int, float, str)):
            return self._hide(value)  # with no guard on its value
        value = t.resolve(value)
        if is_tensor(value):
            return value
        if isinstance(value, tuple) and type(value) is not torch.Size:
            return type(value)([self.real(each) for each in value])
        if type(value) is not Object:
            return value if value is None else self._hide(value)
        made: object
        if value.kind is list:
            made = [self.real(each) for each in value.items.all()]
        elif value.kind in (dict, OrderedDict) and all(map(is_constant, value.table.all())):
            made = value.kind((key, self.real(each)) for key, each in value.table.all().items())
        elif issubclass(value.kind, tuple) and "_fields" in vars(value.kind):
            self._classes[value.kind] = value.cls
            made = value.kind(*map(self.real, iterate(t, value.content)))
        elif value.kind in pytree.SUPPORTED_NODES or issubclass(value.kind, (tuple, torch.Tensor)):
            raise _Untraceable(f"takes or gives an object of the class {value.kind.__name__}")
        else:
            return self._hide(value)
        self._originals[id(made)] = made, value
        return made

    def _hide(self, value: Traced) -> _Opaque:
        self._opaque.append(value)
        return _Opaque(len(self._opaque) - 1)

    def traced(self, tree: object, convert: Callable[[Any], Traced]) -> Any:
        """`convert` is given each tensor, in order. A container that a transform passes on as it is stays itself."""
        t, walk = self._t, partial(self.traced, convert=convert)
        if isinstance(tree, torch.Tensor):
            return convert(tree)
        if isinstance(tree, _Opaque):
            return self._opaque[tree.number]
        if isinstance(tree, dict):
            made = new_dict(t, {key: walk(each) for key, each in tree.items()}, type(tree))
        elif isinstance(tree, list):
            made = new_list(t, map(walk, tree))
        elif type(tree) in self._classes:
            made = t.invoke(self._classes[type(tree)], *map(walk, tree))  # type: ignore[call-overload]
        else:
            return type(tree)([walk(each) for each in tree]) if isinstance(tree, tuple) else tree
        return self._originals[id(tree)][1] if id(tree) in self._originals else made

    def option(self, value: Traced) -> object:
        """An argument such as `in_dims`, guarded by value."""

        def constant(leaf: _Opaque) -> object:
            if not is_constant(found := self._t.concrete(self._opaque[leaf.number])):
                raise _Untraceable("has an option that is not a constant")
            return found

        tree = pytree.tree_map_only(_Opaque, constant, self.real(value))
        if tensors_in(tree):
            raise _Untraceable("has a tensor as an option")
        return tree


@contextmanager
def _or_natively(t: Tracer, name: str) -> Iterator[None]:
    try:
        yield
    except _Untraceable as problem:
        raise Break("transform", name, problem.why) from None
    except Raised:
        raise Break("transform", name, "raises an exception") from None
    except Refusal as refusal:
        has_varying_size = any(each.range for each in t.recorder.symbols.variables.values())
        if refusal.kind == "unsupported_operator" and has_varying_size and not t.outside.tool.export:
            t.outside.history.needs_fixed_sizes = True
            raise Restart from None
        why = "raises an exception" if refusal.kind == "raises" else "cannot be traced on these tensors"
        raise Break("transform", name, why) from None
    except Break as cause:
        if cause.kind == "transform":
            raise Break("transform", name, cause.why, cause.hint) from None
        cause.subject = cause.subject or "a call in it"
        hint = "" if KINDS[cause.kind].is_boundary else cause.hint
        raise Break("transform", name, f"has a break inside: {cause.reason}", hint) from None


def _transform(t: Tracer, trees: _Trees, name: str, apply: Apply, function: Traced, call: tuple[Any, Any]) -> Traced:
    """`call` holds the real containers of the positional and the keyword arguments."""
    recorder = t.recorder
    if not recorder.can_transform:
        raise _Untraceable("is called in a checkpoint or an autograd.Function")
    if has_dual_level():
        raise _Untraceable("is called in a dual_level block")
    if name != "vmap" and operands.record(t, torch.is_inference_mode_enabled, (), {}):
        raise _Untraceable("takes a derivative in inference mode")
    transforms.load_rules(name)
    spied = recorder.rehearse(partial(transforms.spy_on, apply), call, t.origin)
    if spied is None:
        raise _Untraceable("has nothing to map over")

    region, draws = recorder.region(), t.outside.draws
    passed = iter(
        [
            region.add_strided_parameter(*spied.layouts[position]) if position in spied.layouts else tensor
            for position, tensor in enumerate(tensors_in(spied.call))
        ]
    )
    with t.watching_effects() as has_effects, recorder.transformed(spied.is_grad_enabled):
        convert = lambda _: next(passed)
        args = trees.traced(spied.call[0], convert)
        kwargs = {key: trees.traced(each, convert) for key, each in spied.call[1].items()}
        result = trees.real(t.invoke(function, *args, **kwargs))
        if has_effects() or t.outside.draws != draws:
            raise _Untraceable("is given a function with side effects")
    if region.writes_outside:
        raise _Untraceable("is given a function that writes to a tensor from outside it")
    hidden = [trees.traced(leaf, convert) for leaf in pytree.tree_leaves(result) if isinstance(leaf, _Opaque)]
    if not all(is_constant(each) or type(each) in (Lazy, Number) for each in hidden):
        raise _Untraceable("is given a function that returns other objects than tensors and constants")

    draws_random = region.draws_random
    graph, closure = region.cut(tensors_in(result))
    body = Body(graph, tuple(spied.layouts), Nest.of(result))
    function_of = lambda closure, /, *args, **kwargs: apply(partial(body, closure), *args, **kwargs)
    return _record(t, trees, f"{name}_of_{_name_of(t, function)}", function_of, closure, call, draws_random)


def _record(
    t: Tracer,
    trees: _Trees,
    name: str,
    function: Callable[..., object],
    closure: list[object],
    call: tuple[Any, Any],
    draws_random: bool = False,
) -> Traced:
    flat = FlatCall(name, function, Nest.of(call))
    results = t.recorder.call_transform(flat.call, (tuple(closure), *tensors_in(call)), draws_random, t.origin)

    def convert(tensor: FakeTensor) -> Traced:
        if not transforms.is_token(tensor):
            return tensor
        cause = Break("transform", "vjp", "returns a function that outlives the graph")
        operands.undo_if(t, lambda outputs: any(each is tensor for each in outputs), cause)
        t.memo[vjp_fn, id(tensor)] = trees
        return Method(vjp_fn, tensor)

    return trees.traced(flat.result.around(results), convert)


def _name_of(t: Tracer, function: Traced) -> str:
    """For listings alone."""
    function = t.resolve(function)
    if type(function) is Object and function.kind is types.FunctionType:
        code = code_of(t, function)
        return _FACTORIES[code].__name__ if code in _FACTORIES else re.sub(r"\W", "", code.co_name)
    name = function.kind.__name__ if type(function) is Object else getattr(function, "__name__", "function")
    return re.sub(r"\W", "", name)


# --- the transforms

# The code of the closure that each of these returns. Its cells hold the arguments. `hessian` is made of two of them.
_FACTORIES = {
    factory(abs).__code__: factory
    for factory in (torch.func.vmap, torch.func.grad, torch.func.grad_and_value, torch.func.jacrev, torch.func.jacfwd)
}


def _call_transformed(t: Tracer, transformed: Object, /, *args: Traced, **kwargs: Traced) -> Traced:
    code = code_of(t, transformed)
    factory, trees = _FACTORIES[code], _Trees(t)
    cells = dict(zip(code.co_freevars, closure_of(t, transformed, code)))
    load = lambda name: t.invoke(primitives.load_cell, cells[name], name, True)
    with _or_natively(t, factory.__name__):
        first, *others = inspect.signature(factory).parameters
        options = {name: trees.option(load(name)) for name in others}
        if options.get("chunk_size") is not None and options.get("randomness") == "same":
            raise _Untraceable("resets the random generator for each chunk")
        apply = lambda function, /, *args, **kwargs: factory(function, **options)(*args, **kwargs)
        call = trees.real(args), {name: trees.real(each) for name, each in kwargs.items()}
        return _transform(t, trees, factory.__name__, apply, load(first), call)


HANDLERS.update(dict.fromkeys(_FACTORIES, _call_transformed))


def _call_directly(transform: Apply, t: Tracer, /, *args: Traced, **kwargs: Traced) -> Traced:
    trees = _Trees(t)
    try:
        given = inspect.signature(transform).bind(*args, **kwargs)
    except TypeError:
        raise Break("raises") from None
    with _or_natively(t, transform.__name__):
        apply = partial(transform, **{name: trees.option(each) for name, each in given.kwargs.items()})
        return _transform(t, trees, transform.__name__, apply, given.args[0], (trees.real(given.args[1:]), {}))


HANDLERS.update({each: partial(_call_directly, each) for each in (torch.func.jvp, torch.func.vjp)})


def vjp_fn(token: torch.Tensor, cotangents: object, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
    """Stands for the function that `vjp` returns."""
    return transforms.pull_back([token], cotangents, retain_graph, create_graph)


@handles(vjp_fn)
def _pull_back(
    t: Tracer, token: FakeTensor, cotangents: Traced, retain_graph: Traced = True, create_graph: Traced = None
) -> Traced:
    trees = t.memo[vjp_fn, id(token)]
    with _or_natively(t, "vjp"):
        if not t.recorder.can_transform or trees.option(retain_graph) is not True:
            raise _Untraceable("has its history freed, or used in a checkpoint or an autograd.Function")
        call: tuple[Any, Any] = (trees.real(cotangents), True, trees.option(create_graph)), {}
        return _record(t, trees, "vjp_fn", transforms.pull_back, [token], call)


@handles(are_functorch_transforms_active)
def _is_transformed(t: Tracer) -> bool:
    return t.recorder.is_transformed
