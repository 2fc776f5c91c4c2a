"""What a trace assumed of its tensors, numbers and modes, as guards and as sentences for the report.

The conditions are flat expressions over the segment's locals, since they run on every call. Each symbol is bound to
a local on the way. For an `x` whose first size varies, they end with

    x.ndim == 2,  (symbol_0 := x.size(0)) >= 2,  x.shape == (symbol_0, 4),  x.stride() == (4, 1)
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from jitnb.deferred import sympy
from jitnb.journal.origin import Origin
from jitnb.journal.quoting import is_public
from jitnb.journal.units import GuardRecord
from jitnb.recording import guard_kinds as kinds
from jitnb.recording import modes
from jitnb.recording.guards import Guard
from jitnb.recording.inputs import Inputs, TensorInput, address_span
from jitnb.recording.operator_warnings import OperatorWarning, is_an_error
from jitnb.recording.patches import Name
from jitnb.recording.policy import INT64_MAX
from jitnb.recording.sources import Link, Path, Source
from jitnb.recording.symbols import SymbolTable, Variable, example, expression, spell_call, to_python
from jitnb.torch_private import SYMBOLIC

Spell = Callable[[Hashable], str]  # an input's key -> the local variable that holds it in the generated segment
Bind = Callable[[object, str], str]  # (an object, a name to suggest) -> the global that holds it in the segment

_SETTINGS, _ALL_TENSORS = Path.of("the settings"), Path.of("all the tensors")  # subjects that are no single input

# What is guarded of each tensor besides its class, device, shape and strides. Each entry gives the value that it must
# keep, or None if this tensor needs no such guard. The second argument says whether the graph may save it for backward.
PROPERTIES: dict[str, Callable[[TensorInput, bool], object]] = {
    "dtype": lambda x, _: x.dtype,
    "requires_grad": lambda x, _: x.requires_grad,
    # A sparse parameter fails on its strides, and no one negates one lazily.
    "layout": lambda x, _: None if x.kind == "parameter" else torch.strided,
    "is_neg()": lambda x, _: None if x.kind == "parameter" else False,
    "is_conj()": lambda x, _: False if x.dtype.is_complex else None,
    "is_inference()": lambda x, saves: (
        x.is_inference if x.memory.is_written or (saves and not x.requires_grad) else None
    ),
    "is_leaf": lambda x, _: x.is_leaf if x.requires_grad and (x.is_leaf_read or x.memory.is_written) else None,
}
_METADATA = {"device", "dtype", "layout", "is_neg()", "is_conj()", "is_inference()"}


@dataclass(frozen=True)
class NumberInput:
    """An int or float from outside."""

    key: Hashable
    name: str
    origin: Origin | None
    value: Any  # a constant or a symbol


@dataclass
class Guards:
    checks: list[Guard] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)  # the Python of each check
    # The conditions that a tensor's class and its C++ object alone decide, each with that tensor's local variable.
    of_metadata: dict[str, str] = field(default_factory=dict)
    records: list[GuardRecord] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # an expression for each input of the graph
    epilogue: list[str] = field(default_factory=list)  # statements to run after the graph: modes, warnings


def path_of(variable: Variable) -> Path:
    """Where a symbol is read from."""
    whole = Path.of(variable.key)
    return whole.part(Link.SIZE, variable.accessor) if variable.accessor else whole


def _show(value: object) -> str:
    if isinstance(value, torch.Size):
        return str(tuple(value))
    if isinstance(value, torch.Tensor):
        return "a tensor"
    return value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")


def _function_name(function: object) -> str:
    return getattr(function, "__name__", None) or f"a {type(function).__name__}"


def _tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def share_nothing(written: tuple[torch.Tensor, ...], others: tuple[torch.Tensor, ...]) -> bool:
    """Whether each written tensor has its memory to itself."""
    storages = set(map(torch.Tensor.untyped_storage, written))
    rest = set(map(torch.Tensor.untyped_storage, others))
    if len(storages) != len(written) or not storages.isdisjoint(rest):
        return False
    everything = storages | rest
    if all(map(torch.UntypedStorage.resizable, everything)):
        return True
    # Memory that is lent by or to NumPy may be covered by another storage too.
    spans = {storage: address_span(storage) for storage in everything}
    end = written_end = 0
    for storage, span in sorted(spans.items(), key=lambda item: item[1].start):
        if span and span.start < (end if storage in storages else written_end):
            return False
        end, written_end = max(end, span.stop), max(written_end, span.stop * (storage in storages))
    return True


class Speller:
    """Writes symbolic numbers and calls as Python source."""

    def __init__(self, symbols: SymbolTable, bind: Bind) -> None:
        self._bind = bind
        self.locals = {symbol: f"symbol_{index}" for index, symbol in enumerate(symbols.variables)}

    def number(self, number: object) -> str:
        if isinstance(number, (*SYMBOLIC, sympy.Basic)):
            module_name = lambda name: self._bind(importlib.import_module(name), name)
            return to_python(expression(number), self.locals.__getitem__, module_name)
        return self.constant(number)

    def constant(self, value: object) -> str:
        is_literal = type(value) in (int, bool, type(None)) or (type(value) is float and math.isfinite(value))
        is_literal |= type(value) is str and is_public(value)
        return repr(value) if is_literal else self._bind(value, _hint(value))

    def call(self, function: Callable[..., object], args: Sequence[object]) -> str:
        return spell_call(function, [self.number(arg) for arg in args], self.constant)


def _hint(value: object) -> str:
    text = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    return text.lstrip("_") if text.isidentifier() else "constant"


class GuardWriter:
    def __init__(self, symbols: SymbolTable, spell: Spell, bind: Bind) -> None:
        self.guards = Guards()
        self._symbols, self.local, self._bind = symbols, spell, bind
        self.speller = Speller(symbols, bind)
        self._constant = self.speller.constant

    def _check(
        self, kind: kinds.GuardKind, condition: str, subject: Path, name: str, old: object, new: str, local: str = ""
    ) -> None:
        """`new` is Python for the subject's present value, and `local` the variable that a failure hides."""
        sources = (Source(local),) if local else ()
        escaped = condition.replace("{", "{{").replace("}", "}}"), new.replace("{", "{{").replace("}", "}}")
        self.guards.conditions.append(condition)
        self.guards.checks.append(Guard(kind, escaped[0], sources, subject, name, _show(old), _show, escaped[1]))

    def _check_value(
        self, kind: kinds.GuardKind, code: str, value: object, subject: Path, name: str, local: str = ""
    ) -> None:
        if type(value) is bool:
            condition = code if value else f"not {code}"
        else:
            sign = "is" if isinstance(value, torch.dtype | torch.layout) else "=="
            condition = f"{code} {sign} {self._constant(value)}"
        self._check(kind, condition, subject, name, value, code, local)

    def _check_mode(self, condition: str, name: str, old: object, new: str) -> None:
        self._check(kinds.MODE, condition, _SETTINGS.part(Link.ITEM, name), name, old, new)

    def _record(self, name: str, text: str, origin: Origin | None = None, is_routine: bool = False) -> None:
        self.guards.records.append(GuardRecord(name, text, origin, is_routine))

    def add_modes(self, state: modes.Modes) -> None:
        for setting, value in state.assumed.items():
            code = self.speller.call(setting.getter, setting.arguments)
            self._check_value(kinds.MODE, code, value, _SETTINGS.part(Link.ITEM, setting.name), setting.name)
            shown = ("on" if value else "off") if type(value) is bool else _show(value)
            self._record(setting.name, f"{setting.name} is {shown}", is_routine=True)
        if not state.is_consulted:
            return
        active = f"{self._constant(modes.foreign_mode)}()"
        if state.foreign or modes.DEFAULT_DEVICE in state.assumed:
            condition = f"{active} == {state.foreign!r}"
        else:  # the same without the Python call
            tests = [self.speller.call(test, ()) for test in modes.FOREIGN_TESTS]
            condition = f"not ({' or '.join(tests)} or {self._constant(torch.autograd.forward_ad)}._current_level >= 0)"
        self._check_mode(condition, "the active mode", state.foreign or "none", f"{active} or 'a default device'")

    def add_names(self, names: dict[Name, object]) -> None:
        for (owner, attribute), value in names.items():
            name, show = f"{_function_name(owner)}.{attribute}", self._constant(_function_name)
            code = f"{self._constant(owner)}.{attribute}"
            self._check_mode(f"{code} is {self._constant(value)}", name, _function_name(value), f"{show}({code})")

    def add_warnings(self, given: list[OperatorWarning]) -> None:
        for warning in dict.fromkeys(given):
            condition = f"not {self._constant(is_an_error)}({self._bind(warning, 'warning')})"
            self._check_mode(condition, f"a {warning.category.__name__}", "a warning", "'an error'")

    def add_tensors(self, inputs: Inputs, may_differentiate: bool) -> None:
        by_key: dict[Hashable, list[Variable]] = {}
        for variable in self._symbols.variables.values():
            if variable.range:
                by_key.setdefault(variable.key, []).append(variable)
        may_save = any(tensor.requires_grad for tensor in inputs.tensors)
        for tensor in inputs.tensors:
            self._add_tensor(tensor, by_key.get(tensor.key, []), may_save)
            if tensor.requires_grad and may_differentiate:
                self._add_grad_dtype(tensor)
        self._add_identities(inputs.tensors)
        self._add_overlap(inputs)

    def _add_tensor(self, tensor: TensorInput, variables: list[Variable], may_save: bool) -> None:
        path, name, code = Path.of(tensor.key), tensor.name, self.local(tensor.key)
        first = len(self.guards.checks)
        is_same_class = f"type({code}) is {self._constant(tensor.cls)}"
        self._check(kinds.TENSOR, is_same_class, path, f"type({name})", tensor.cls, f"type({code})", code)
        properties = {text: wanted(tensor, may_save) for text, wanted in PROPERTIES.items()}
        if tensor.device.type == "cpu":  # faster than comparing devices
            subject = path.part(Link.ATTRIBUTE, "device")
            self._check(kinds.PROPERTY, f"{code}.is_cpu", subject, f"{name}.device", "cpu", f"{code}.device")
        else:
            properties["device"] = tensor.device
        for text, value in properties.items():
            if value is not None:
                kind, local = (kinds.TENSOR, code) if isinstance(value, torch.layout) else (kinds.PROPERTY, "")
                self._check_value(
                    kind, f"{code}.{text}", value, path.part(Link.ATTRIBUTE, text), f"{name}.{text}", local
                )
        if tensor.must_have_no_hooks:
            subject = path.part(Link.ATTRIBUTE, "hooks")
            self._check(
                kinds.PROPERTY, f"not {code}._backward_hooks", subject, f"the hooks of {name}", "none", "'some'"
            )

        shape, subject = _tuple([self._symbols.describe(size) for size in tensor.sizes]), path.part(Link.SIZE)
        if variables:
            is_same_rank = f"{code}.ndim == {len(tensor.sizes)}"
            self._check(kinds.RANK, is_same_rank, subject, f"{name}.shape", shape, f"{code}.shape", code)
        bounds = [self._add_size(variable, code) for variable in variables]
        for kind, text, numbers in ((kinds.SHAPE, ".shape", tensor.sizes), (kinds.STRIDE, ".stride()", tensor.strides)):
            condition = f"{code}{text} == {_tuple([self.speller.number(number) for number in numbers])}"
            old = _tuple([self._symbols.describe(number) for number in numbers])
            self._check(kind, condition, subject, name + text, old, code + text)
        if all(type(number) is int for number in (*tensor.sizes, *tensor.strides)):
            made = zip(self.guards.conditions[first:], self.guards.checks[first:])
            self.guards.of_metadata |= {text: code for text, check in made if _is_of_metadata(check, path)}

        facts = [f"{name} is {_show(tensor.dtype)}", f"shape {shape}", *bounds]
        if _is_contiguous(tensor):
            facts += ["contiguous"] * bool(tensor.sizes)
        else:
            facts.append(f"strides {_tuple([self._symbols.describe(stride) for stride in tensor.strides])}")
        facts += [f"on {tensor.device}"] * (tensor.device.type != "cpu") + ["requires grad"] * tensor.requires_grad
        self._record(name, ", ".join(facts), tensor.origin, is_routine=tensor.kind in ("parameter", "buffer"))

    def _add_grad_dtype(self, tensor: TensorInput) -> None:
        """A graph gives each input a gradient of the input's own dtype. Only a leaf can ask for another."""
        code, subject = self.local(tensor.key), Path.of(tensor.key).part(Link.ATTRIBUTE, "grad_dtype")
        condition = f"{code}.grad_dtype is {self._constant(tensor.dtype)}"
        if not (tensor.kind == "parameter" and tensor.is_leaf):
            condition = f"not {code}.is_leaf or {condition}"
        now = f"{code}.grad_dtype if {code}.is_leaf else {code}.dtype"
        self._check(kinds.PROPERTY, condition, subject, f"{tensor.name}.grad_dtype", tensor.dtype, now)

    def _add_size(self, variable: Variable, code: str) -> str:
        assert variable.range
        lower, upper = variable.range.lower, variable.range.upper
        bounded = lambda text: f"{text} >= {lower}" if upper is None else f"{lower} <= {text} <= {upper}"
        local = self.speller.number(variable.value)
        sentence = bounded(variable.label)
        condition = bounded(f"({local} := {code}{variable.accessor})")
        self._check(kinds.SIZE, condition, path_of(variable), variable.name, sentence, local)
        return sentence

    def _add_identities(self, tensors: list[TensorInput]) -> None:
        """Code may ask whether two tensors are one, and the answer was read off the fakes."""
        for tensor in tensors:
            for key, name in tensor.duplicates:
                same = f"{self.local(key)} is {self.local(tensor.key)}"
                self._check(
                    kinds.SHARING, same, Path.of(key), name, f"the same tensor as {tensor.name}", "'another tensor'"
                )
                self._record(name, f"{name} is the same tensor as {tensor.name}", tensor.origin)
        codes = [self.local(tensor.key) for tensor in tensors]
        if len(codes) > 1:
            ids = ", ".join(f"id({code})" for code in codes)
            condition = f"{codes[0]} is not {codes[1]}" if len(codes) == 2 else f"len({{{ids}}}) == {len(codes)}"
            repeats = f"{self._constant(_first_repeat)}({_tuple(codes)}, {[tensor.name for tensor in tensors]!r})"
            self._check(kinds.SHARING, condition, _ALL_TENSORS, "the tensors", "all different", repeats)

    def _add_overlap(self, inputs: Inputs) -> None:
        written = [memory for memory in inputs.memories.values() if memory.is_written]
        if not written:
            return
        for first, *rest in (memory.tensors for memory in written):
            for other in rest:
                a, b = self.local(first.key), self.local(other.key)
                distance = f"{b}.storage_offset() - {a}.storage_offset()"
                if other.dtype.itemsize != first.dtype.itemsize:
                    code, name = f"{a}.storage_offset()", f"{first.name}.storage_offset()"
                    self._check_value(kinds.SHARING, code, first.offset, Path.of(first.key), name)
                shared = f"{a}.untyped_storage() is {b}.untyped_storage()"
                name, old = f"the offset of {other.name} in {first.name}", other.offset - first.offset
                condition, new = f"{shared} and {distance} == {old}", f"{distance} if {shared} else None"
                self._check(kinds.SHARING, condition, Path.of(other.key), name, old, new)
                self._record(other.name, f"{other.name} shares memory with {first.name}, at offset {old}", other.origin)
        others = [self.local(tensor.key) for tensor in inputs.tensors if not tensor.memory.is_written]
        owners = [memory.tensors[0] for memory in written]
        if len(owners) + len(others) > 1:
            groups = f"{_tuple([self.local(owner.key) for owner in owners])}, {_tuple(others)}"
            name = owners[0].name if len(owners) == 1 else "a written tensor"
            condition = f"{self._constant(share_nothing)}({groups})"
            self._check(
                kinds.SHARING,
                condition,
                _ALL_TENSORS,
                f"the memory of {name}",
                "its own",
                "'shared with another input'",
            )
            for owner in owners:
                text = f"{owner.name} is written, and no other input shares its memory"
                self._record(owner.name, text, owner.origin, is_routine=owner.kind != "user")

    def add_numbers(self, numbers: list[NumberInput]) -> None:
        for number in numbers:
            code, value = self.local(number.key), example(number.value)
            if isinstance(number.value, SYMBOLIC):
                condition = self._symbol_condition(number.value, code)
                text = f"{number.name} is any {type(value).__name__}"
            else:
                condition = f"type({code}) is {type(value).__name__} and {self._equals(code, value)}"
                text = f"{number.name} is {value!r}"
            self._check(kinds.NUMBER, condition, Path.of(number.key), number.name, repr(value), code)
            self._record(number.name, text, number.origin)
        for variable in self._symbols.variables.values():
            if variable.function:
                code = self.speller.call(variable.function, variable.operands)
                condition = self._symbol_condition(variable.value, f"int({code})" if variable.is_truth else code)
                self._check_derived(condition, expression(variable.value))

    def _equals(self, code: str, value: float) -> str:
        # `==` would confuse 0.0 with -0.0, and never match NaN.
        by_text = type(value) is float and (value == 0 or value != value)
        return f"repr({code}) == '{value!r}'" if by_text else f"{code} == {self._constant(value)}"

    def _symbol_condition(self, symbol: object, code: str) -> str:
        local = self.speller.number(symbol)
        if isinstance(symbol, torch.SymInt):
            return f"type({local} := {code}) is int and -{INT64_MAX} <= {local} <= {INT64_MAX}"
        return f"type({local} := {code}) is float and {local} - {local} == 0.0"  # false of NaN and the infinities

    def add_relations(self) -> None:
        """What the traced code and the operators found out about the symbols."""
        for relation in self._symbols.conditions():
            if not relation.free_symbols:
                continue
            symbol, *others = (self._symbols.variables[symbol].value for symbol in relation.free_symbols)
            if isinstance(relation, sympy.Eq) and isinstance(symbol, torch.SymFloat) and not others:
                condition = self._equals(self.speller.number(symbol), example(symbol))
            else:
                condition = f"({self.speller.number(relation)})"
            first = self._check_derived(condition, relation)
            owner = first.name.rpartition(".")[0] if first.accessor else first.name
            self._record(owner, self._symbols.describe(relation), first.origin)

    def _check_derived(self, condition: str, expr: sympy.Basic) -> Variable:
        """Blame a failure on the inputs that `expr` comes from, and return the first of them."""
        roots = self._symbols.roots(expr)
        join = _tuple if len(roots) > 1 else "".join
        old, new = [repr(example(root.value)) for root in roots], [self.speller.number(root.value) for root in roots]
        name = ", ".join(root.name for root in roots)
        self._check(kinds.NUMBER, condition, path_of(roots[0]), name, join(old), join(new))
        return roots[0]


def _is_of_metadata(check: Guard, tensor: Path) -> bool:
    return check.subject in (tensor, tensor.part(Link.SIZE)) or check.subject.detail in _METADATA


def _is_contiguous(tensor: TensorInput) -> bool:
    extent = 1
    for size, stride in zip(map(example, reversed(tensor.sizes)), map(example, reversed(tensor.strides))):
        if size > 1 and stride != extent:
            return False
        extent *= size
    return True


def _first_repeat(tensors: tuple[torch.Tensor, ...], names: list[str]) -> str:
    seen: dict[int, str] = {}
    repeats = [(name, seen.setdefault(id(tensor), name)) for tensor, name in zip(tensors, names)]
    return next(f"{name} is {first}" for name, first in repeats if name != first)
