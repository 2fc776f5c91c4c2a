"""Guesses which top-level statements are tensor work, from the values in the namespace.

A survey looks at the values that names hold now, but calls none of the user's code. It can only guess, and a wrong
guess costs speed and never correctness: a statement means the same whether it is compiled or not. It only decides
which statements are fused together. The modules that a library calls are found as they run (`capture/watching.py`).
"""

from __future__ import annotations

import ast
import builtins
import enum
import functools
import inspect
import itertools
import types
from collections import UserDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution
from torch.optim.swa_utils import AveragedModel

from jitnb.capture import limits
from jitnb.capture.ownership import is_built_on_torch
from jitnb.capture.twins import is_twin
from jitnb.notebook import callees
from jitnb.notebook.callees import is_a
from jitnb.notebook.mentions import names_attribute


class StatementRole(enum.IntEnum):
    """In rising order: a group of statements has the highest role among them."""

    PASSIVE = 0  # can be compiled, but gains nothing alone: `b, t = x.shape`, or a call of compiled code
    CLEARING = 1  # an optimizer's `zero_grad()`, which gains if it is compiled along with the work next to it
    WORK = 2
    NATIVE = 3  # runs as usual: an import, a plot, the construction of a model


class _Guess(enum.Enum):
    """Stands for a value that does not exist yet."""

    TENSOR = enum.auto()  # or something that holds tensors
    MEMBERS = enum.auto()  # the layers or the parameters of a model
    PER_MEMBER = enum.auto()  # a tensor for each of those, such as its gradient
    MEMBER = enum.auto()
    FUNCTION = enum.auto()  # a lambda
    TRANSFORMED = enum.auto()  # what `vmap` or `grad` makes of a function
    OTHER = enum.auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Tensor methods and torch functions that compute nothing, by what they give.
_READ_OUT = _names("item tolist numpy equal allclose")
_METADATA = _names(
    "shape ndim dtype device requires_grad is_leaf size dim numel stride is_contiguous is_floating_point"
)
_HANDLING = _names("detach cpu cuda to pin_memory backward requires_grad_ retain_grad register_hook")
_MEMBER_LISTS = _names("parameters named_parameters buffers children named_children values items")

_PURE_BUILTINS = (
    abs,
    divmod,
    enumerate,
    isinstance,
    list,
    max,
    min,
    pow,
    range,
    reversed,
    round,
    slice,
    sum,
    tuple,
    zip,
)
_SCOPE_READERS = _names("dir eval exec get_ipython globals locals vars")
_MODE_SWITCHES = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode, torch.autocast)
_LAYER_LISTS = (nn.ModuleList, nn.Sequential, nn.ParameterList)
_UNROLLED_PASSES = 16  # the longest comprehension over data that is worth tracing
_UNROLLED_STEPS = 32  # the same for a loop that is differentiated through
_PASSES_IF_UNKNOWN = 100


@dataclass
class Signs:
    """What was seen in one statement or expression."""

    works: bool = False
    clears: bool = False
    reads_out: bool = False  # turns a tensor into Python values
    calls_out: bool = False  # calls something unknown, but gives it no tensor
    is_native: bool = False
    is_foreign: bool = False  # calls a class, or a library that is not built on torch
    hands_over: bool = False  # calls tensor code that is not traced
    functions: list[ast.expr] = field(default_factory=list)  # the user's, that are to be called on tensors

    @property
    def role(self) -> StatementRole:
        if self.is_native or (not self.works and (self.reads_out or self.calls_out)):
            return StatementRole.NATIVE
        return StatementRole.WORK if self.works else StatementRole.CLEARING if self.clears else StatementRole.PASSIVE


class Survey:
    """Follows consecutive statements, remembering what each would assign."""

    def __init__(self, namespace: dict[str, object], is_compiled: Callable[[object], object], unrolls: bool) -> None:
        self._namespace = namespace
        self._unrolls = unrolls  # the short loops that a later `backward()` goes through
        self._is_compiled = is_compiled
        self._assigned: dict[str, Any] = {}
        self._signs = Signs()

    def signs(self, expression: ast.expr) -> Signs:
        self._signs = Signs()
        self._value(expression)
        return self._signs

    def may_leave_out_work(self, statement: ast.stmt) -> bool:
        """Whether it computes a result from tensors, and does not merely feed a plot, a log or a file."""
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign) or not statement.value:
            return False
        signs = self.signs(statement.value)
        return signs.hands_over or (signs.works and not signs.is_foreign)

    def passes(self, loop: ast.For | ast.AsyncFor | ast.While) -> int:
        items: Any = None if isinstance(loop, ast.While) else self._value(loop.iter)
        if type(items) is range:
            return len(items[:1_000_000])  # `len` has a limit
        is_sized = type(items) in (list, tuple) or (type(items) is torch.Tensor and items.ndim and not items.is_nested)
        return len(items) if is_sized else _PASSES_IF_UNKNOWN

    def role(self, statement: ast.stmt) -> StatementRole:
        signs = self._signs = Signs()
        match statement:
            case ast.Expr(value):
                self._value(value)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AugAssign(target, _, value):
                self._assign(target, self._arithmetic([target, value]))
            case ast.If(test, body, orelse):
                # A branch on a counter stays in Python, so that neither side is compiled into the other's graph.
                on_tensor = _holds_tensors(self._value(test)) or signs.reads_out
                least = StatementRole.WORK if on_tensor and signs.functions else StatementRole.PASSIVE
                return max(least, self._whole(body + orelse, on_tensor and not signs.is_native))
            case ast.With(items, body):
                switches = [item.context_expr for item in items]
                return self._whole(body, all(map(self._is_mode_switch, switches)))
            case ast.For(target, iterable, body, []):
                items = self._value(iterable)
                over_members = _is_member_list(items)
                self._assign(target, _Guess.MEMBER if over_members else _derived_from([items]))
                is_unrolled = over_members or self._is_differentiated_through(statement, items)
                return self._whole(body, is_unrolled and not signs.is_native)
            case _:
                return StatementRole.NATIVE
        return signs.role

    def _is_differentiated_through(self, loop: ast.For, items: object) -> bool:
        """The steps of a recurrent layer or a solver, or the inner loop of meta-learning."""
        if not _is_short(items, _UNROLLED_STEPS) or names_attribute([loop], "backward", "detach", "item"):
            return False
        return self._unrolls or any(getattr(part, "arg", "") == "create_graph" for part in ast.walk(loop))

    def _whole(self, body: list[ast.stmt], may_compile: bool) -> StatementRole:
        """A compound statement is compiled whole, or else runs in Python with its parts surveyed later."""
        return max(map(self.role, body)) if may_compile else StatementRole.NATIVE

    def _is_mode_switch(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and _is_among(self._value(node.func), *_MODE_SWITCHES)

    def _assign(self, target: ast.expr, value: object) -> None:
        if isinstance(target, ast.Name):
            self._assigned[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self._assign(part, value if value is _Guess.MEMBER else _derived_from([value]))
        elif isinstance(target, ast.Starred):
            self._assign(target.value, value)
        else:
            self._value(target)

    def _value(self, node: ast.expr) -> Any:
        """The expression's value if it can be looked up, and otherwise a guess."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                self._signs.is_native |= name in _SCOPE_READERS
                scopes = (self._assigned, self._namespace, vars(builtins))
                return next((scope[name] for scope in scopes if name in scope), _Guess.OTHER)
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.Subscript(owner, index):
                container = self._value(owner)
                position = self._value(index)
                is_weight = is_a(container, torch.Tensor) and container.requires_grad
                self._signs.works |= is_weight and _is_tensor(position)  # an embedding, written by hand
                return _item(container, position)
            case ast.BinOp() | ast.UnaryOp() | ast.Compare():
                return self._arithmetic(_operands(node))
            case ast.Call():
                return self._call(node)
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                if all([self._comprehension(generator) for generator in node.generators]):
                    parts = [self._value(operand) for operand in _operands(node)]
                    return _Guess.PER_MEMBER if any(map(_is_tensor, parts)) else _derived_from(parts)
            case ast.FormattedValue(value):
                self._signs.reads_out |= _holds_tensors(self._value(value))
                return _Guess.OTHER
            case ast.Lambda():
                return _Guess.FUNCTION
            case ast.Await() | ast.Yield() | ast.YieldFrom() | ast.NamedExpr():
                self._signs.is_native = True
        return _derived_from([self._value(operand) for operand in _operands(node)])

    def _arithmetic(self, operands: list[ast.expr]) -> _Guess:
        values = [self._value(operand) for operand in operands]
        self._signs.works |= any(map(_is_tensor, values))
        return _derived_from(values)

    def _comprehension(self, generator: ast.comprehension) -> bool:
        """Returns whether it runs over members."""
        iterable = self._value(generator.iter)
        if _is_member_list(iterable):
            self._assign(generator.target, _Guess.MEMBER)
            return True
        self._signs.is_native |= not _is_short(iterable, _UNROLLED_PASSES) and not isinstance(
            generator.iter, ast.Tuple | ast.List
        )
        self._assign(generator.target, _derived_from([iterable]))
        return False

    def _call(self, node: ast.Call) -> Any:
        signs = self._signs
        operands = [*node.args, *(word.value for word in node.keywords)]
        arguments = list(map(self._value, operands))
        has_tensors = any(map(_holds_tensors, arguments))
        owner = None
        if isinstance(node.func, ast.Attribute):
            owner, name = self._value(node.func.value), node.func.attr
            if _is_tensor(owner):
                return self._operator(name, has_tensors=True)
            if (result := self._method(owner, name)) is not None:
                return result
            callee = _attribute(owner, name)
        else:
            callee = self._value(node.func)
        while type(callee) is functools.partial:
            callee = callee.func

        if _is_among(callee, torch.autograd.grad, torch.autograd.backward):
            signs.works |= any(word.arg == "create_graph" for word in node.keywords)  # or else it is a boundary
            return _Guess.PER_MEMBER if any(map(_is_member_list, arguments[1:])) else _Guess.TENSOR
        if _is_among(callee, nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_, AveragedModel.update_parameters):
            signs.works = True  # each has kernels
            return _Guess.TENSOR
        if callees.is_operator(callee):
            return self._operator(callee.__name__, has_tensors)
        if callees.is_transform(callee) and not has_tensors:
            return _Guess.TRANSFORMED
        is_users = callees.is_users(callee)
        # `train_epoch()` and `simulation.step()` find their tensors for themselves.
        reached = [owner, *arguments, *callees.values_named_by(callee, owner)] if is_users else []
        meets_tensors = has_tensors or any(_holds_tensors(value) or is_a(value, nn.Module) for value in reached)
        is_given_work = has_tensors or any(is_a(argument, nn.Module) for argument in arguments)
        called_back = [operand for operand, value in zip(operands, arguments) if _is_called_back(value)]
        if called_back and is_built_on_torch(callee):  # a solver or a trainer, which is watched and not traced
            signs.functions += called_back if is_given_work else []
            signs.is_native = True
        elif (
            is_a(callee, nn.Module)
            or _is_among(callee, _Guess.MEMBER, _Guess.TRANSFORMED)
            or (meets_tensors and callees.is_worth_tracing(callee, is_given_work))
        ):
            entry = _attribute(callee, "forward") if is_a(callee, nn.Module) else callee
            if not (self._is_compiled(callee) or self._is_compiled(entry)):
                signs.works = True
                signs.functions += [node.func] if is_users else []
            return _Guess.TENSOR
        if (result := self._builtin(callee, arguments)) is not None:
            return result
        hands_over = meets_tensors and (is_users or is_built_on_torch(callee))
        signs.hands_over |= hands_over
        signs.is_foreign |= not hands_over
        signs.is_native |= has_tensors or signs.reads_out or (is_a(callee, type) and issubclass(callee, nn.Module))
        signs.calls_out = True
        return _Guess.OTHER

    def _builtin(self, callee: object, arguments: list[Any]) -> Any:
        """The result of a builtin that capture can trace; None for any other callee."""
        has_tensors = any(map(_holds_tensors, arguments))
        if _is_among(callee, float, int, bool):
            self._signs.reads_out |= has_tensors
            return _Guess.OTHER
        if callee is range and 1 <= len(arguments) <= 2 and all(type(bound) is int for bound in arguments):
            return range(*arguments)
        if _is_among(callee, dict, enumerate, list, reversed, tuple, zip) and any(map(_is_member_list, arguments)):
            return _Guess.PER_MEMBER if has_tensors else _Guess.MEMBERS
        if callee is len or (is_a(callee, types.BuiltinFunctionType) and callee.__module__ == "math"):
            return _Guess.OTHER
        if _is_among(callee, *_PURE_BUILTINS):
            self._signs.works |= has_tensors and _is_among(callee, sum, abs)
            return _derived_from(arguments)
        return None

    def _operator(self, name: str, has_tensors: bool) -> _Guess:
        self._signs.reads_out |= name in _READ_OUT
        if name in _READ_OUT or name in _METADATA:
            return _Guess.OTHER
        self._signs.works |= has_tensors and name not in _HANDLING
        return _Guess.TENSOR

    def _method(self, owner: object, name: str) -> _Guess | None:
        """The result of a method that training loops are known to call; None for any other."""
        if is_a(owner, (torch.optim.Optimizer, nn.Module)) and name == "zero_grad":
            self._signs.clears |= is_a(owner, torch.optim.Optimizer)
            return _Guess.OTHER
        if is_a(owner, torch.optim.Optimizer) and name == "step":
            self._signs.works = True  # known optimizers' updates become kernels
            return _Guess.OTHER
        if (is_a(owner, nn.Module) or _is_member_list(owner)) and name in _MEMBER_LISTS:
            return _Guess.PER_MEMBER if _holds_tensors(owner) else _Guess.MEMBERS
        is_custom_function = is_a(owner, type) and issubclass(owner, torch.autograd.Function)
        if (is_custom_function and name == "apply") or is_a(owner, Distribution):
            self._signs.works = True
            return _Guess.TENSOR
        return _Guess.OTHER if type(owner) is list and name == "append" else None


def _is_among(value: object, *others: object) -> bool:
    """`in`, without calling an `__eq__`."""
    return any(value is other for other in others)


def _is_called_back(value: object) -> bool:
    is_function = is_a(value, (types.FunctionType, types.MethodType)) or is_twin(value)
    return value is _Guess.FUNCTION or is_a(value, nn.Module) or (is_function and callees.is_users(value))


def _is_short(items: Any, most: int) -> bool:
    return type(items) in (list, tuple, range) and len(items[: most + 1]) <= most


def _operands(node: ast.expr) -> list[ast.expr]:
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


def _is_tensor(value: object) -> bool:
    return value is _Guess.TENSOR or value is _Guess.MEMBER or is_a(value, torch.Tensor)


def _first_items(value: Any) -> Iterable[Any]:
    if is_a(value, UserDict):
        value = vars(value).get("data")
    for kind in (dict, list, tuple):  # their own methods, since a subclass's may do anything
        if issubclass(type(value), kind):
            return itertools.islice(vars(kind)["values" if kind is dict else "__iter__"](value), 4)
    return ()


def _holds_tensors(value: object, depth: int = 2) -> bool:
    if _is_tensor(value) or value is _Guess.PER_MEMBER:
        return True
    return depth > 0 and any(_holds_tensors(item, depth - 1) for item in _first_items(value))


def _derived_from(values: list[object]) -> _Guess:
    return _Guess.TENSOR if any(map(_holds_tensors, values)) else _Guess.OTHER


def _is_member_list(value: Any) -> bool:
    if _is_among(value, _Guess.MEMBERS, _Guess.PER_MEMBER) or is_a(value, _LAYER_LISTS):
        return True
    if type(value) not in (list, tuple, dict) or not value:
        return False
    first = next(iter(_first_items(value)))
    if type(first) is torch.Tensor:  # weights that an inner loop has updated, or gradients by name, but not a log
        is_by_name = type(value) is dict and type(next(iter(value))) is str
        is_few = len(value) <= limits.UNROLLED_LAYERS and first.ndim > 0
        return (first.requires_grad and first.is_leaf) or (is_few and (first.requires_grad or is_by_name))
    return is_a(first, (nn.Module, nn.Parameter))


def _attribute(owner: object, name: str) -> Any:
    """An attribute as it is stored: no property runs, and a method stays unbound."""
    if _is_tensor(owner):
        return _Guess.OTHER if name in _METADATA else _Guess.TENSOR
    if is_a(owner, _Guess):
        return _Guess.OTHER
    if is_a(owner, nn.Module):
        for table in ("_modules", "_parameters", "_buffers"):
            if name in vars(owner).get(table, ()):
                return vars(owner)[table][name]
    found = inspect.getattr_static(owner, name, _Guess.OTHER)
    if type(found) is staticmethod or type(found) is classmethod:
        return found.__func__
    # A field of a named tuple, or of a model's output.
    return _derived_from([owner]) if inspect.isdatadescriptor(found) or found is _Guess.OTHER else found


def _item(container: Any, index: object) -> Any:
    if is_a(container, (*_LAYER_LISTS, nn.ModuleDict)):
        return _Guess.MEMBER
    if type(container) is dict and type(index) in (str, int):
        return container.get(index, _Guess.OTHER)
    if type(container) in (list, tuple) and type(index) is int and -len(container) <= index < len(container):
        return container[index]
    return _Guess.MEMBER if _is_member_list(container) else _derived_from([container])
