"""`Recorder` gives a fake for each real tensor, runs the traced code's calls on the fakes, and builds a graph."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from jitnb.graphs.contracts import CapturedGraph
from jitnb.graphs.notes import annotate, value_of
from jitnb.graphs.operators import backward_follows
from jitnb.graphs.readings import READ, Reading, checked_size
from jitnb.journal.origin import Origin
from jitnb.recording import modes, operator_warnings, rewrites, rules
from jitnb.recording.data import DataMode
from jitnb.recording.effects import Effects, stops_saving_before
from jitnb.recording.findings import DataSite, Findings, float_arithmetic
from jitnb.recording.gradients import check_gradient_call, shows_freed_history, spent_by_backward
from jitnb.recording.graph import GraphBuilder, plain_arguments
from jitnb.recording.inputs import Inputs, TensorInput
from jitnb.recording.patches import Patches
from jitnb.recording.policy import InputHistory, Policy
from jitnb.recording.refusal import NEEDS_VALUES, Refusal, is_from_torch, refusal_for
from jitnb.recording.regions import Region
from jitnb.recording.symbols import Scalar, SymbolTable, evaluate, example, expression, specialize
from jitnb.recording.tensor_guards import Bind, Guards, GuardWriter, NumberInput, Spell, Speller
from jitnb.recording.value_reads import CONVERSIONS, ValueReads
from jitnb.torch_private import (
    SYMBOLIC,
    Arguments,
    FakeTensor,
    Keywords,
    enable_python_dispatcher,
    has_symbolic_sizes,
    next_sequence_number,
    pytree,
    storage_id,
)

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_KERNEL_SWITCHES = (rules.ATTENTION, modes.ATTENTION_KERNELS), (rules.CONVOLUTIONS, modes.CONVOLUTION_KERNELS)
_TAKE_A_TENSOR = (torch.Tensor.requires_grad_, torch.Tensor.type)


@dataclass
class Recording:
    graph: fx.GraphModule | None  # None if no operator was recorded
    example_inputs: list[Any]
    ops: int
    draws_random: bool  # the generator's state must be saved before the graph runs
    can_raise: bool  # on some values, such as a bad index
    has_parameters: bool
    written: list[int]  # the positions of the inputs whose memory is written
    labels: dict[str, str]  # for each size symbol
    findings: Findings
    ends_in_effect: bool = False  # a side effect follows the last operator that saves a tensor for backward
    names: Mapping[tuple[object, str], object] | None = None  # see `CapturedGraph`

    def captured(self, is_repeated: bool = False) -> CapturedGraph:
        assert self.graph is not None
        return CapturedGraph(self.graph, self.example_inputs, self.labels, is_repeated, self.names)


@dataclass(frozen=True)
class Export:
    """Asks the recorder for an exported graph, which cannot leave anything to Python.

    It keeps calls of custom operators, and follows the example call wherever the code looks at a tensor's values.
    """

    scope: ExitStack  # is given the settings under which the graph's fakes must be used
    on_call: Callable[[object, Arguments, Keywords, object], None]  # a function, its arguments and its result
    on_write: Callable[[int], None]  # the id of a storage


class Recorder:
    """Records one segment. It changes no global state, so it can be dropped at any time."""

    def __init__(self, history: InputHistory, dynamic: bool | None = None, export: Export | None = None) -> None:
        self._policy = Policy(history, dynamic)
        self._export = export
        self.symbols = SymbolTable()
        self._mode = DataMode(self.symbols, export.scope if export else None)
        self.readings = self._mode.readings
        self.findings = self._mode.findings
        self.last_error = ""  # of the latest call that PyTorch rejected
        self._modes = modes.Modes()
        self.patches = Patches()
        self._inputs = Inputs(self._mode, self.symbols, self._policy)
        self._graph = GraphBuilder(self.symbols)
        self._numbers: dict[Hashable, NumberInput] = {}
        self.arguments: list[Any] = []
        self._warnings: list[operator_warnings.OperatorWarning] = []
        self._effects: list[Effects] = []  # of each recorded call
        self.before_finish: list[Callable[[Sequence[Any]], None]] = []  # each is given the graph's results
        self.last_effect: int | None = None  # the number that autograd would have given its next node at that time
        self.is_transformed = False  # whether the code that is being recorded will run under a `torch.func` transform
        self._is_in_subgraph = False  # of a transform or a custom function
        self._has_checkpoint = False
        self._transform: tuple[object, bool] = None, False  # the latest, and whether it draws random numbers

    @property
    def ops(self) -> int:
        return self._graph.ops

    @property
    def grad_mode_uses(self) -> int:
        return self._modes.grad_mode_uses

    @property
    def written_inputs(self) -> list[Hashable]:
        """The keys of the inputs that the graph so far writes to, one for each storage."""
        return [memory.tensors[0].key for memory in self._inputs.memories.values() if memory.is_written]

    @property
    def has_switched_autocast(self) -> bool:
        return any(setting is not modes.GRAD for setting in self._modes.changed)

    # Inputs

    def add_tensor(self, tensor: torch.Tensor, key: Hashable, name: str, kind: str, origin: Origin | None) -> Any:
        """The guarded fake of an outside tensor, or `Refusal`. One tensor under two keys gives the same fake.

        The recorder does not hold the tensor. If it is a view, the caller must, until the last input is added.
        """
        if self._modes.foreign:
            self._consult_modes()
        source = self._inputs.add(tensor, key, name, kind, origin)
        if not self._graph.holds(source.fake):
            self._graph.add_input(source)
        if self._mode.example:
            self._mode.example.inputs[id(source.fake)] = tensor
        return source.fake

    def add_number(self, value: float, key: Hashable, name: str, origin: Origin | None, varies: bool = False) -> Any:
        """A SymInt or SymFloat if the policy or `varies` says so, else `value`. It is guarded either way."""
        if key not in self._numbers:
            if self._policy.number_varies(key, value, varies):
                value = self.symbols.new_number(value, name, origin, key=key)
            self._numbers[key] = NumberInput(key, name, origin, value)
        return self._numbers[key].value

    def add_free_int(self, value: int, key: Hashable, name: str) -> object:
        """A symbol for an argument of an export that may be any int. It gets no guard."""
        return self._mode.new_free_symbol(value, name, key=key)

    def key_of(self, fake: object) -> Hashable | None:
        """The key of the input that this very fake stands for, if any."""
        source = self._inputs.by_fake.get(id(fake))
        return source.key if source else None

    def type_of(self, fake: FakeTensor) -> type:
        """The class that the real tensor has."""
        source = self._inputs.by_fake.get(id(fake))
        return source.cls if source else torch.Tensor

    # Calls

    def call(self, function: object, args: Arguments, kwargs: Keywords, origin: Origin) -> Any:
        """Apply an operator, query or mode switch to pytrees of fakes, symbols and constants, or raise `Refusal`."""
        self._mode.origin = origin
        record = lambda function, args, kwargs: self._call(function, tuple(args), kwargs, origin)
        try:
            if not self._export:
                return record(function, args, kwargs)
            result = ValueReads(self._mode, record, self.compute).call(function, args, kwargs)
        except Refusal as refusal:
            self.last_error = refusal.detail if refusal.kind == "raises" else ""
            if refusal.kind in ("raises", "unsupported_operator"):  # perhaps only for the made-up hints
                self.findings.note_need(pytree.tree_leaves((args, kwargs)))
            raise
        except RuntimeError as error:
            if isinstance(error, NEEDS_VALUES):  # any test of a size may raise these, once data has decided the size
                raise Refusal("tensor_value", rules.display_name(function)) from None
            raise
        self._export.on_call(function, args, kwargs, result)
        return result

    def call_on_data(
        self, function: object, args: Arguments, kwargs: Keywords, origin: Origin, site: DataSite
    ) -> object:
        """Try again a call that was refused because it looks at data, with symbols for what it finds there."""
        if function not in CONVERSIONS:
            self._mode.site = site
            try:
                return self.call(function, args, kwargs, origin)
            finally:
                self._mode.site = None
        tensor = args[0]
        is_float = tensor.is_floating_point()
        is_plain = tensor.is_cpu and (is_float or tensor.dtype in _INTEGERS) and tensor.numel() == 1
        if not is_plain or (function is not torch.Tensor.item and tensor.requires_grad):  # which warns
            raise Refusal("tensor_value", rules.display_name(function))
        number = self.findings.new_number(site, is_float, origin)
        self._mode.read_from[expression(number)] = tensor.dtype
        self._add_finding(torch.Tensor.item, (tensor,), number, Reading(READ, number, None, origin))
        return self.compute(convert, number) if (convert := CONVERSIONS[function]) else number

    def _add_finding(
        self, function: Callable[..., object], args: Arguments, symbol: Scalar, *readings: Reading
    ) -> None:
        assert self._mode.origin
        annotate(self._graph.add_operator(function, args, {}, symbol, self._mode.origin), readings=readings)
        self._effects.append(Effects(self._inputs, [], can_raise=True))

    def _check_sizes(self, readings: list[Reading], tensors: list[FakeTensor]) -> None:
        """Python may have relied on a size being at least 2, so the captured graph checks that too."""
        for reading in readings:
            size = reading.symbol.node.expr
            places = [
                (x, dim)
                for x in tensors
                for dim, n in enumerate(x.shape)
                if isinstance(n, torch.SymInt) and n.node.expr == size
            ]
            if places:
                self._add_finding(checked_size, (*places[0], reading.failure), reading.symbol)
            elif self.findings.sites_of(tensors) & self.findings.sites_of([reading.symbol]):
                self.findings.note_need([reading.symbol])

    def _comparison(self, function: Any, left: FakeTensor, right: FakeTensor) -> tuple[Any, Arguments]:
        """Python turns a comparison round if its right operand is of a subclass, and that decides the result's strides.

        Inside a transform a fake would be one, beside the plain tensors that torch wraps.
        """
        if self.type_of(right) is not self.type_of(left) and issubclass(self.type_of(right), self.type_of(left)):
            function, left, right = rules.REFLECTED[function], right, left
        return getattr(torch.ops.aten, function.__name__).Tensor if self.is_transformed else function, (left, right)

    def _call(self, function: Callable[..., object], args: Arguments, kwargs: Keywords, origin: Origin) -> Any:
        if function in rules.REFUSED:
            raise Refusal(rules.REFUSED[function], rules.display_name(function))
        if rules.is_custom_operator(function) and not self._export:  # its body and its backward can do anything
            raise Refusal("custom_operator", rules.display_name(function))
        if function in modes.FUNCTIONS:
            return self._modes.call(function, tuple(map(specialize, (*args, *kwargs.values()))))
        self._consult_modes()
        if function in rules.CONSTANTS:
            return rules.CONSTANTS[function]
        if self.is_transformed and function in rules.HIDDEN_BY_TRANSFORMS:
            raise Refusal("tensor_identity", rules.display_name(function))
        self.patches.check_call(function, [self.type_of(x) if type(x) is FakeTensor else type(x) for x in args[:2]])
        for functions, settings in _KERNEL_SWITCHES:
            for setting in settings if function in functions else ():
                self._modes.get(setting)
        if function in _TAKE_A_TENSOR and not (args and isinstance(args[0], FakeTensor)):
            raise Refusal("raises", f"{rules.display_name(function)} is given no tensor")
        if function is torch.Tensor.requires_grad_:
            self.set_attribute(args[0], "requires_grad", (*args[1:], *kwargs.values(), True)[0], origin)
            return args[0]
        if function in (len, torch.Tensor.__len__):  # `len` itself would turn a symbol into an int
            function, args = torch.Tensor.size, (*args, 0)
        if function in rules.REFLECTED and all(type(each) is FakeTensor for each in args):
            function, args = self._comparison(function, *args)
        if function is torch.Tensor.type and not kwargs:
            if len(args) == 1:
                return torch.empty(0, dtype=args[0].dtype, device=args[0].device).type()
            if type(args[1]) is type(torch.FloatTensor) and not (args[1].is_cuda or args[1].is_sparse):
                function, args = torch.Tensor.to, (args[0], "cpu", args[1].dtype)
        operands: list[Any] = []
        args, kwargs = plain_arguments((args, kwargs), operands)
        if function in rules.QUERIES:
            result = _call_torch(function, args, kwargs)
            self._graph.add_query(function, args, kwargs, result, origin)
            return result
        return self._record(self._rewritten(function, args, kwargs, operands), args, kwargs, operands, origin)

    def _rewritten(
        self, function: Callable[..., object], args: Arguments, kwargs: Keywords, operands: list[object]
    ) -> Any:
        try:
            replacement = rewrites.rewritten(function, args, kwargs)
        except (TypeError, AttributeError, IndexError):
            # The rewrites expect valid arguments. If PyTorch does not refuse these, the mistake is ours.
            self._run(function, args, kwargs, Effects(self._inputs, operands))
            raise
        if self.is_transformed:
            return rewrites.under_transform(function, replacement, args)
        if replacement is not function:
            self.patches.check_call(replacement, ())
        return replacement

    def _consult_modes(self) -> None:
        self._modes.consult()
        if self._modes.foreign:
            raise Refusal("active_mode", self._modes.foreign)

    def _record(
        self, function: Callable[..., object], args: Arguments, kwargs: Keywords, operands: list[object], origin: Origin
    ) -> Any:
        self.findings.note_conditions()
        self._check_call(function, args, kwargs, operands)
        effects, earlier, start = Effects(self._inputs, operands), len(self.readings), next_sequence_number()
        with operator_warnings.collected() as caught:
            result = self._run(function, args, kwargs, effects)
        self.findings.note_conditions(of_an_operator=True)
        self.findings.note_use(operands)
        leaves = pytree.tree_leaves(result) if isinstance(result, tuple | list) else [result]
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self._check_result(function, leaves, tensors, effects)
        given = operator_warnings.placed(caught, origin)
        if any(map(operator_warnings.is_an_error, given)):
            raise Refusal("raises", "a warning is made an error")
        self._warnings += given
        if function in rules.VALUE_READS or not (effects.operators or not all(map(self._graph.holds, tensors))):
            return result  # as of `x.contiguous()` on a contiguous x
        for memory, with_history in effects.writes:
            memory.is_written, self.last_effect = True, start
            memory.is_written_with_history |= with_history
        for fake, sizes, strides in effects.reshaped:
            with self._mode:
                self._graph.keep_old_value(fake, fake.new_empty_strided(sizes, strides))
        for storage in effects.written_storages:
            if self._export:
                self._export.on_write(storage)
        self._effects.append(effects)
        self._switch_modes(self._modes.changed, origin)
        node = self._graph.add_operator(rules.graph_target(function), args, kwargs, result, origin)
        in_python = self._needs_python_dispatcher(function, operands)
        annotate(node, python_dispatcher=in_python, readings=tuple(self.readings[earlier:]))
        if self._mode.site:
            effects.can_raise = True
            self._check_sizes(self.readings[earlier:], tensors)
        return result

    def _needs_python_dispatcher(self, function: Callable[..., object], operands: list[object]) -> bool:
        """Many composite operators can take symbolic sizes only in their Python versions."""
        if function is self._transform[0] and self._transform[1]:
            return False  # the Python versions draw other numbers
        is_symbolic = bool(self.symbols.variables) and (
            function is torch.autograd.grad or any(map(_is_symbolic, operands))
        )
        return is_symbolic and function not in rules.NATIVE_COMPOSITES

    def _run(self, function: Callable[..., object], args: Arguments, kwargs: Keywords, effects: Effects) -> Any:
        in_python = self._needs_python_dispatcher(function, effects.operands)
        dispatcher = enable_python_dispatcher() if in_python else nullcontext()
        uses_engine = function is torch.autograd.grad or function is self._transform[0]
        on_this_thread = torch.autograd.set_multithreading_enabled(False) if uses_engine else nullcontext()
        with self._modes.in_force(), self._mode.observed_by(effects.observe), dispatcher, on_this_thread:
            return _call_torch(function, args, kwargs)

    def _check_call(
        self, function: Callable[..., object], args: Arguments, kwargs: Keywords, operands: list[object]
    ) -> None:
        name = rules.display_name(function)
        if function is torch.autograd.grad:
            # A checkpoint saves memory only if its backward pass is a graph of its own.
            check_gradient_call(self._inputs, args, kwargs, self._is_in_subgraph or self._has_checkpoint)
        if kwargs.get("requires_grad"):
            raise Refusal("new_leaf", name)
        if kwargs.get("pin_memory"):
            raise Refusal("tensor_identity", f"{name} pins memory")
        if (
            function in rules.STORAGE_READS
            and operands
            and (memory := self._inputs.memories.get(storage_id(operands[0])))
        ):
            is_relative = name == "as_strided" and len(args) + len(kwargs) == 3  # no offset is given
            if not (is_relative and len(memory.tensors) == 1 and memory.tensors[0].fake.is_contiguous()):
                raise Refusal("tensor_identity", name)
        if kwargs.get("out") is not None:
            others = {key: value for key, value in kwargs.items() if key != "out"}
            with warnings.catch_warnings(action="ignore"):
                results = self._run(function, args, others, Effects(self._inputs, operands))
            pairs = zip(pytree.tree_leaves(results), pytree.tree_leaves(kwargs["out"]))
            if any(result.shape != getattr(out, "shape", None) for result, out in pairs):
                raise Refusal("input_metadata", f"{name} resizes its out= argument")

    def _check_result(
        self, function: Callable[..., object], leaves: list[object], tensors: list[FakeTensor], effects: Effects
    ) -> None:
        name = rules.display_name(function)
        if not all(type(tensor) is FakeTensor and tensor.layout is torch.strided for tensor in tensors):
            raise Refusal("unsupported_tensor", f"the result of {name}")
        if function in rules.VALUE_READS or (not effects.operators and rules.is_python_operator(function)):
            return
        has_other_results = any(leaf is not None and not isinstance(leaf, torch.Tensor) for leaf in leaves)
        if has_other_results:
            raise Refusal("tensor_value" if effects.operands else "global_state", name)
        if not tensors and not effects.operators:
            raise Refusal("tensor_identity" if effects.operands else "global_state", name)

    def _switch_modes(self, wanted: dict[modes.Setting, object], origin: Origin | None) -> None:
        for function, args in self._modes.switches(wanted):
            self._graph.add_node(function, args, {}, None, origin)

    def get_attribute(self, fake: FakeTensor, name: str, origin: Origin) -> Any:
        """A data attribute of `torch.Tensor`, such as `shape` or `T`."""
        if name == "shape":
            return self.call(torch.Tensor.size, (fake,), {}, origin)
        if name in rules.VIEW_ATTRIBUTES:
            return self.call(getattr, (fake, name), {}, origin)
        source = self._inputs.by_fake.get(id(fake))
        if self.is_transformed and not source and name in ("requires_grad", "is_leaf", "grad_fn", "grad"):
            raise Refusal("tensor_identity", f".{name}")
        if name in rules.CONSTANT_ATTRIBUTES:
            return getattr(fake, name)
        if source and name in ("is_leaf", "grad_fn"):
            source.is_leaf_read = True
        if name == "is_leaf":
            return fake.is_leaf
        if fake.is_leaf and (name == "grad_fn" or (name == "grad" and not source)):
            return None
        raise Refusal("tensor_identity", f".{name}")

    def set_attribute(self, fake: FakeTensor, name: str, value: object, origin: Origin) -> None:
        """Only assignments that change nothing are accepted, such as the one that ends `p.data -= step`."""
        if self.is_transformed:
            raise Refusal("tensor_identity", f".{name} is set")
        if name == "data" and isinstance(value, FakeTensor) and self._inputs.is_same_view(fake, value):
            return
        if name != "requires_grad" or value is not fake.requires_grad:
            raise Refusal("new_leaf" if value is True else "tensor_identity", f".{name} is set")

    def make_leaf(self, fake: FakeTensor, origin: Origin) -> None:
        """Record `fake.requires_grad_()`. The caller must see to it that the leaf is no result of the graph."""
        is_apart = self._is_in_subgraph or self._graph.checkpoint is not None
        if is_apart or self.key_of(fake) is not None or self._modes.get(modes.INFERENCE) or fake.is_inference():
            raise Refusal("new_leaf", "requires_grad_")
        _call_torch(torch.Tensor.requires_grad_, (fake,), {})
        self._graph.add_operator(torch.Tensor.requires_grad_, (fake,), {}, fake, origin)

    def expect_backward(self, loss: FakeTensor, origin: Origin) -> None:
        """The graph is to end here, and `loss.backward()` follows. It says so if nothing could tell the difference."""

        def promise(results: Sequence[FakeTensor]) -> None:
            if (spent := spent_by_backward(loss, results, self._inputs)) is not None:
                self._graph.add_node(backward_follows, (loss, *spent), {}, None, origin)

        self.before_finish.append(promise)

    @property
    def has_history(self) -> bool:
        """Whether a forward pass is under way in the graph."""
        return bool(self.ops) and any(each.requires_grad and each.kind == "parameter" for each in self._inputs.tensors)

    def shows_freed_history(self, results: Sequence[FakeTensor]) -> bool:
        return shows_freed_history(results, self._inputs)

    def is_uninitialised(self, fake: FakeTensor) -> bool:
        """Whether it was allocated empty, and only its sizes have been used since."""
        return self._graph.is_uninitialised(fake)

    def name_result(self, fake: FakeTensor, variable: str) -> None:
        """Note the variable that a result was first assigned to."""
        self._graph.name_result(fake, variable)

    # Regions

    def region(self) -> Region:
        """The calls that are recorded from here on."""
        return Region(self._graph, self._effects, self._mode)

    @contextmanager
    def recomputed(self) -> Iterator[None]:
        """Ask that the block's results be computed again in the backward pass, and not saved."""
        outer, self._has_checkpoint = self._graph.checkpoint, True
        self._graph.checkpoint = len(self._effects) if outer is None else outer
        try:
            yield
        finally:
            self._graph.checkpoint = outer

    @contextmanager
    def function_body(self, *, is_backward: bool, with_grad: bool = False) -> Iterator[None]:
        """Trace in the modes in which the autograd engine calls a custom function's forward or backward."""
        self._consult_modes()
        settings = {modes.GRAD: with_grad}
        if is_backward:
            settings.update({modes.autocast_enabled(device): False for device in self._modes.autocast_devices()})
        was_in_subgraph, self._is_in_subgraph = self._is_in_subgraph, True
        try:
            with self._modes.nested(settings) as start:
                yield
                self._switch_modes(start, None)
        finally:
            self._is_in_subgraph = was_in_subgraph

    # Transforms: see `transforms.py`

    @property
    def can_transform(self) -> bool:
        return self.is_transformed or not (self._is_in_subgraph or self._graph.checkpoint is not None)

    def rehearse(self, function: Callable[..., Any], args: Arguments, origin: Origin) -> Any:
        """Call `function` on fakes, and record nothing."""
        self._consult_modes()
        self._mode.origin = origin
        operands = [each for each in pytree.tree_leaves(args) if isinstance(each, FakeTensor)]
        with warnings.catch_warnings(action="ignore"):
            return self._run(function, args, {}, Effects(self._inputs, operands))

    @contextmanager
    def transformed(self, is_grad_enabled: bool) -> Iterator[None]:
        """Trace the function that a transform is given. Its warnings come again when the transform is recorded."""
        was_transformed, self.is_transformed = self.is_transformed, True
        given, readings = len(self._warnings), len(self.readings)
        try:
            with self.function_body(is_backward=False, with_grad=is_grad_enabled):
                yield
        finally:
            self.is_transformed = was_transformed
        del self._warnings[given:]
        if len(self.readings) > readings:
            raise Refusal("tensor_value", "a transform")

    def call_transform(self, function: Callable[..., Any], args: Arguments, draws_random: bool, origin: Origin) -> Any:
        self._transform = function, draws_random
        return self.call(function, args, {}, origin)

    # Symbolic numbers

    def compute(self, function: Callable[..., object], *operands: Scalar) -> Any:
        """Python's arithmetic (`operator`, `math`, `int`, `min`, ...) on numbers of which some are symbolic."""
        if (result := self.compute_on_findings(function, operands)) is not None:
            return result
        self.findings.note_need(operands)
        result = evaluate(function, operands)
        if not any(isinstance(operand, SYMBOLIC) for operand in operands):
            return result
        if function in (int, float, operator.index, operator.pos) and type(result) is type(example(operands[0])):
            return operands[0]
        if function in (bool, operator.truth, operator.not_) and not isinstance(operands[0], torch.SymFloat):
            truth = operands[0] if isinstance(operands[0], torch.SymBool) else operands[0] != 0
            return torch.sym_not(truth) if function is operator.not_ else truth
        if function is divmod:
            return self.compute(operator.floordiv, *operands), self.compute(operator.mod, *operands)
        exact = self.symbols.exact_form(function, operands)
        if exact is None:
            return self.symbols.derive(function, operands, result)
        result = exact(*operands)
        self._graph.add_query(exact, operands, {}, result, None)
        return result

    def compute_on_findings(self, function: object, operands: tuple[Scalar, ...]) -> object:
        """The result, if an operand depends on data and the graph can do the arithmetic. Otherwise None."""
        if not self.findings.sites_of(operands):
            return None
        kind = type(example(operands[0]))
        if len(operands) == 1 and function in (kind, operator.pos, operator.index if kind is int else float):
            return operands[0]
        if (
            function in (operator.eq, operator.ne)
            and kind is int
            and expression(operands[0]) == expression(operands[1])
        ):
            return function is operator.eq
        if exact := self.symbols.exact_form(function, operands):
            if not isinstance(result := exact(*operands), torch.SymInt):
                return None
            self._graph.add_query(exact, operands, {}, result, None)
            return result
        if arithmetic := float_arithmetic(function, operands):
            with suppress(Refusal):
                if type(hint := evaluate(arithmetic, operands)) is float and math.isfinite(hint):
                    result = self.findings.new_result(hint, operands, self._mode.origin)
                    self._add_finding(arithmetic, operands, result, Reading(arithmetic, result, None, None))
                    return result
        return None

    def specialize(self, number: object) -> Any:
        """The present value of a SymInt, SymFloat or SymBool, guarded. Anything else is returned as it is."""
        self.findings.note_need([number])
        return specialize(number)

    def example(self, number: object) -> Any:
        """The present value of a symbolic number, unguarded."""
        self.findings.note_need([number])
        return example(number)

    def source(self, number: Scalar, spell: Spell, bind: Bind) -> str:
        """A Python expression for a symbolic number. It reads locals that the guards' conditions assign."""
        return f"({Speller(self.symbols, bind).number(number)})"

    # Results

    def finish(self, outputs: Sequence[FakeTensor]) -> Recording:
        """Close the graph, with these fakes as its results."""
        for check in self.before_finish:
            check(outputs)
        if not self.ops:
            return Recording(None, [], 0, False, False, False, [], {}, self.findings)
        self._switch_modes({}, None)
        graph, self.arguments = self._graph.finish(outputs, self._pristine)
        example_inputs = [value_of(node) for node in graph.graph.find_nodes(op="placeholder")]
        fakes = [value_of(node) for node in graph.graph.nodes]
        self._pass_on_symbols(outputs)
        draws_random = any(effects.draws_random for effects in self._effects)
        can_raise = any(effects.can_raise for effects in self._effects)
        written = [i for i, each in enumerate(self.arguments) if type(each) is TensorInput and each.memory.is_written]
        labels = {str(symbol): variable.label for symbol, variable in self.symbols.variables.items()}
        has_parameters = any(each.kind == "parameter" for each in self._inputs.tensors)
        with self._mode:
            late = self.last_effect is not None and stops_saving_before(self.last_effect, fakes)
        return Recording(
            graph,
            example_inputs,
            self.ops,
            draws_random,
            can_raise,
            has_parameters,
            written,
            labels,
            self.findings,
            late,
            dict(self.patches.assumed),
        )

    def _pass_on_symbols(self, outputs: Sequence[FakeTensor]) -> None:
        """What varies in this graph will vary in the graphs after it."""
        for fake in outputs:
            sizes = {dim: n.node.expr for dim, n in enumerate(fake.shape) if isinstance(n, torch.SymInt)}
            if dims := {dim: str(size) for dim, size in sizes.items() if size.free_symbols}:
                self._policy.history.forecast.expect([example(n) for n in fake.shape], dims)

    def note_effect(self) -> None:
        """The traced code has changed something outside."""
        self.last_effect = next_sequence_number()

    def _pristine(self, source: TensorInput) -> Any:
        return self._inputs.make_fake(source) if source.memory.is_written else source.fake

    def guards(self, spell: Spell, bind: Bind) -> Guards:
        """Call it after the graph is compiled, since that may add conditions on sizes."""
        writer = GuardWriter(self.symbols, spell, bind)
        writer.add_modes(self._modes)
        writer.add_names(self.patches.assumed)
        writer.add_warnings(self._warnings)
        writer.add_tensors(self._inputs, self._modes.has_had_grad)
        writer.add_numbers(list(self._numbers.values()))
        writer.add_relations()
        guards, speller = writer.guards, writer.speller
        guards.arguments = [
            writer.local(source.key) if isinstance(source, TensorInput) else speller.number(source)
            for source in self.arguments
        ]
        guards.epilogue = [speller.call(function, args) for function, args in self._modes.left_changed()]
        # A registry of its own makes each warning appear once under the default filter, as eager's does.
        guards.epilogue += [speller.call(warnings.warn_explicit, (*warning, {})) for warning in self._warnings]
        return guards


def _call_torch(function: Callable[..., object], args: Arguments, kwargs: Keywords) -> Any:
    """If PyTorch raises on the fakes, the call runs natively: it then raises eager's exception, or it works."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if isinstance(error, Refusal) or not is_from_torch(error):
            raise
        name = rules.display_name(function)
        raise Refusal("tensor_value", name) if function in rules.VALUE_READS else refusal_for(error, name) from None


def _is_symbolic(operand: object) -> bool:
    return has_symbolic_sizes(operand) if isinstance(operand, torch.Tensor) else True
