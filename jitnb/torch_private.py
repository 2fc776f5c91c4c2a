"""Every private torch name that jitnb imports or reads, so that a torch upgrade touches this file alone.

Those that have to do with sympy are in `torch_symbolic.py` and `fixed_sizes.py`.

A torch that lacks one makes this module raise `ImportError`, and then `jitnb.uncompiled` provides the public names.
"""

# ruff: noqa: F401

import builtins
import functools
import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter, methodcaller
from types import FunctionType
from typing import Any

import torch
from torch import _neg_view as negated_view
from torch._C import DisableTorchFunctionSubclass
from torch._C import _are_functorch_transforms_active as are_functorch_transforms_active
from torch._C import _AutoDispatchBelowADInplaceOrView as BelowViewTracking
from torch._C import _AutoDispatchBelowAutograd as BelowAutograd
from torch._C import _current_autograd_node as current_autograd_node
from torch._C import _DisableAutocast as DisableAutocast
from torch._C import _disabled_torch_dispatch_impl as disabled_torch_dispatch
from torch._C import _disabled_torch_function_impl as disabled_torch_function
from torch._C import _dispatch_has_kernel as is_dispatched
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel
from torch._C import _fft as fft_functions
from torch._C import _functions as autograd_nodes
from torch._C import _get_cudnn_enabled as is_cudnn_enabled
from torch._C import _get_mkldnn_enabled as is_onednn_enabled
from torch._C import _get_nnpack_enabled as is_nnpack_enabled
from torch._C import _get_privateuse1_backend_name as custom_backend_name
from torch._C import _get_tracing_state as get_tracing_state
from torch._C import _has_storage as has_storage
from torch._C import _increment_version as increment_versions
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C import _is_autocast_available as is_autocast_available
from torch._C import _is_torch_function_enabled as is_torch_function_enabled
from torch._C import _is_torch_function_mode_enabled as is_function_mode_enabled
from torch._C import _is_tracing as is_jit_tracing
from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
from torch._C import _len_torch_function_stack as count_function_modes
from torch._C import _linalg as linalg_functions
from torch._C import _log_api_usage_once as log_api_usage_once
from torch._C import _nn as nn_functions
from torch._C import _PreserveDispatchKeyGuard as PreserveDispatchKeys
from torch._C import _set_cudnn_enabled as set_cudnn_enabled
from torch._C import _set_grad_enabled as set_grad_enabled
from torch._C import _set_mkldnn_enabled as set_onednn_enabled
from torch._C import _special as special_functions
from torch._C import _TensorBase as TensorBase
from torch._C import _VariableFunctions as torch_functions
from torch._C._autograd import _get_current_graph_task_keep_graph as is_backward_keeping_graph
from torch._C._autograd import _pop_saved_tensors_default_hooks, _push_saved_tensors_default_hooks
from torch._C._autograd import _saved_tensors_hooks_set_tracing as pause_saved_tensor_hooks
from torch._C._autograd import _top_saved_tensors_default_hooks as top_saved_tensor_hooks
from torch._C._dynamo.eval_frame import get_eval_frame_callback as peer_frame_callback
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import eager_transforms
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_current_functorch_interpreter
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as without_functorch
from torch._guards import ShapeGuard, SLoc, TracingContext
from torch._guards import Source as SymbolSource
from torch._library.custom_ops import CustomOpDef
from torch._library.simple_registry import GenericTorchDispatchRuleHolder as DispatchRules
from torch._library.simple_registry import singleton as operator_registry
from torch._logging._internal import trace_log
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    UnsupportedOperatorException,
    in_kernel_invocation_manager,
    unset_fake_temporarily,
)
from torch._subclasses.fake_tensor import log as fake_log
from torch.autograd import _force_original_view_tracking as force_view_replay
from torch.autograd import _get_sequence_nr as next_sequence_number
from torch.autograd import _is_checkpoint_valid as is_pass_to_all_leaves
from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.sym_node import SymNode
from torch.optim.optimizer import _global_optimizer_post_hooks as global_post_step_hooks
from torch.optim.optimizer import _global_optimizer_pre_hooks as global_pre_step_hooks
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import _checkpoint_hook, _recomputation_hook

from jitnb.deferred import Unloaded, unloaded_class
from jitnb.fixed_sizes import SYMBOLIC_SHAPES, SYMPY_FUNCTIONS, statically_known_true

# These are imported on first use, since they import sympy.
DimDynamic = unloaded_class(SYMBOLIC_SHAPES, "DimDynamic")
GuardOnDataDependentSymNode = unloaded_class(SYMBOLIC_SHAPES, "GuardOnDataDependentSymNode")
PythonPrinter = unloaded_class("jitnb.torch_symbolic", "ExpressionPrinter")
sympy_functions: Any = Unloaded(SYMPY_FUNCTIONS)

# The arguments of an operator. Their types follow from its schema, which no type checker can see.
Arguments = Sequence[Any]
Keywords = dict[str, Any]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Methods of a module that keep a weak reference to `self`, or that copy or change `type(self)`.
METHODS_TIED_TO_IDENTITY = ("_register_load_state_dict_pre_hook", "_replicate_for_data_parallel", "recompile")
global_step_hooks = (global_pre_step_hooks, global_post_step_hooks)


def require(owner: object, names: str) -> None:
    """Fail on import. During a trace, a missing attribute would be taken for a mistake in the user's code."""
    for name in names.split():
        if not hasattr(owner, name):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise ImportError(f"{label} has no attribute {name!r}")


def _reader(sample: object, name: str) -> Callable[[object], Any]:
    """A function that reads this attribute from objects like `sample`."""
    require(sample, name)
    return attrgetter(name)


def method_of(cls: type, name: str) -> Callable[..., Any]:
    require(cls, name)
    return getattr(cls, name)


_VALIDATOR = Unloaded("torch.fx.experimental.validator", translation_validation_enabled=lambda: False)
_SOURCES = Unloaded(
    "torch._dynamo.source", RandomValueSource=unloaded_class("torch._dynamo.source", "RandomValueSource")
)
_SETTINGS = Unloaded(
    "torch._dynamo.config",
    fake_tensor_cache_enabled=True,
    fake_tensor_cache_crosscheck_enabled=False,
    _custom_ops_profile=None,
)
_COMPILED_AUTOGRAD = Unloaded("torch._dynamo.compiled_autograd", _disable=nullcontext)
_TORCH = Unloaded("torch", _dynamo=Unloaded("torch._dynamo", config=_SETTINGS, compiled_autograd=_COMPILED_AUTOGRAD))
require(eager_transforms, "_autograd_grad")


def without_dynamo(function: Any, **replaced: object) -> Any:
    """A copy of a function that would import Dynamo, which takes a second, only to read its debugging settings."""

    def import_(name: str, *rest: Any) -> object:
        module = {each.__name__: each for each in (_VALIDATOR, _SETTINGS, _SOURCES)}.get(name) or __import__(
            name, *rest
        )
        return _TORCH if module is torch or (module is _SETTINGS and not rest[2]) else module

    scope = function.__globals__ | {"torch": _TORCH, "__builtins__": vars(builtins) | {"__import__": import_}}
    scope |= replaced
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextmanager
def dynamo_left_unloaded() -> Iterator[None]:
    """Keep torch from three more imports of Dynamo, none of which has a use until Dynamo is loaded.

    It imports Dynamo to hide a function from it, unless `getattr` finds the hidden function cached. And it imports
    Dynamo to describe a new symbol to its tracing log, unless that log has no handlers. `torch.func.grad` imports it
    to pause its compiled autograd.
    """

    def cached(function: object, name: str, *default: object) -> object:
        is_needless = name == "__dynamo_disable" and "torch._dynamo" not in sys.modules
        return function if is_needless else getattr(function, name, *default)

    scope, handlers, differentiate = vars(torch._compile), trace_log.handlers, eager_transforms._autograd_grad
    try:
        trace_log.handlers = []  # it would also read the source of every running frame
        if "torch._dynamo" not in sys.modules:
            scope["getattr"] = cached
            eager_transforms._autograd_grad = without_dynamo(differentiate)
        yield
    finally:
        eager_transforms._autograd_grad = differentiate
        scope.pop("getattr", None)
        trace_log.handlers = trace_log.handlers or handlers


@contextmanager
def dtensor_left_unloaded() -> Iterator[None]:
    """Before torch calls a tensor's `__torch_dispatch__`, it imports DTensor to ask whether the tensor is one.

    That takes half a second. But first it looks for a rule for the tensor's class, so fake tensors are given one.
    """

    def dispatch(cls: Any, *call: object) -> object:
        return cls.__torch_dispatch__(*call)

    def find(rules: DispatchRules, cls: type) -> object:
        return usual(rules, cls) or (dispatch if cls is FakeTensor else None)

    usual = DispatchRules.find
    if "torch.distributed.tensor" in sys.modules or usual.__module__ == __name__:
        yield
        return
    try:
        setattr(DispatchRules, "find", find)  # noqa: B010
        yield
    finally:
        setattr(DispatchRules, "find", usual)  # noqa: B010


class ShapeEnv:
    """Holds the symbolic sizes of one trace. It turns into torch's class once it is asked for more than is here.

    What is here is all that a trace of fixed sizes asks for, so that such a trace need not import sympy.
    """

    def __init__(self, **options: bool) -> None:
        self.settings: Any = tuple(options.items())  # torch's fake tensors use it as a key
        self.guards: list[Any] = []
        self.pending_fresh_unbacked_symbols: list[Any] = []
        self.var_to_range: dict[Any, Any] = {}
        self.backed_var_to_val: dict[Any, Any] = {}
        self.replacements: dict[Any, Any] = {}
        vars(self).update(options)

    def suppress_guards(self) -> nullcontext[None]:
        return nullcontext()

    ignore_fresh_unbacked_symbols = suppress_guards

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        full, options = import_module("jitnb.torch_symbolic").FullShapeEnv, dict(self.settings)
        vars(self).clear()
        self.__class__ = full
        full.__init__(self, **options)
        return getattr(self, name)


class _Converter(fake_tensor.FakeTensorConverter):
    """For a literal, as in `torch.tensor([1, 2])`, torch would ask Dynamo for a name."""

    _convert = without_dynamo(fake_tensor.FakeTensorConverter.from_real_tensor)

    def from_real_tensor(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.setdefault("source", NamedSource("literal"))
        return self._convert(*args, **kwargs)


class FakeTensorMode(fake_tensor.FakeTensorMode):
    """torch's, less all that would import its compilers."""

    # It would keep the stack that made it, with each line's text, for an error message.
    _start = without_dynamo(fake_tensor.FakeTensorMode.__init__, traceback=Unloaded("traceback", extract_stack=list))
    _dispatch_impl = without_dynamo(method_of(fake_tensor.FakeTensorMode, "_dispatch_impl"))
    if hasattr(fake_tensor.FakeTensorMode, "_dispatch_impl_after_validation"):  # its second half, from 2.16 on
        _dispatch_impl_after_validation = without_dynamo(fake_tensor.FakeTensorMode._dispatch_impl_after_validation)

    def __init__(self, **options: Any) -> None:
        self._start(**options)
        self.fake_tensor_converter.__class__ = _Converter

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        return object.__new__(cls)  # from 2.16 on, torch's asks Dynamo which class to make

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        return self.dispatch(func, types, args, kwargs or {})


class _SampleFunction(torch.autograd.Function):
    pass


# Tensors
base_of = _reader(torch.Tensor, "_base")
hooks_of = _reader(torch.Tensor, "_backward_hooks")
accumulation_hooks_of = _reader(torch.Tensor, "_post_accumulate_grad_hooks")
use_count = method_of(torch.Tensor, "_use_count")  # Python's references count as one
version_of = _reader(torch.Tensor, "_version")
address_of_tensor = _reader(torch.Tensor, "_cdata")  # of its C++ object
has_symbolic_sizes = _reader(torch.Tensor, "_has_symbolic_sizes_strides")
is_view_tensor = method_of(torch.Tensor, "_is_view")
is_zero_tensor = method_of(torch.Tensor, "_is_zerotensor")
_address_of = _reader(torch.UntypedStorage, "_cdata")

# Operators, graphs and symbols
schema_of = _reader(torch.ops.aten.add.Tensor, "_schema")
is_defined_in_python = _reader(torch.ops.aten.add.Tensor, "_defined_in_python")
qualified_name_of = _reader(torch.ops.aten.add, "_qualified_op_name")
rename_node = method_of(torch.fx.Node, "_rename")
original_expression = attrgetter("_expr")  # of a `SymNode`, before any equality is applied to it
require(SymNode, "expr guard_float hint")
require(torch.library, "_impls")

# Autograd
backward_class_of = _reader(_SampleFunction, "_backward_cls")
expected_gradients = _reader(torch.autograd.function.BackwardCFunction, "_input_metadata")  # of a node
forward_ad_level = _reader(torch.autograd.forward_ad, "_current_level")
require(torch.autograd.function.BackwardCFunction, "_sequence_nr")
sequence_number_of = methodcaller("_sequence_nr")

# Modules. Guards look these tables up by name in a module's `__dict__`.
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MODULE = torch.nn.Module()
require(_MODULE, " ".join(HOOK_TABLES))
own_parameters, own_buffers, own_modules = (_reader(_MODULE, name) for name in MEMBER_TABLES)
forward_pre_hooks, forward_hooks = (_reader(_MODULE, name) for name in HOOK_TABLES[:2])
non_persistent_buffers = _reader(_MODULE, "_non_persistent_buffers_set")
call_module = method_of(torch.nn.Module, "_call_impl")
running_replica = method_of(torch.nn.parallel.DistributedDataParallel, "_get_active_ddp_module")
# The wrapper of each hook that `fully_shard` sets on a module, in later releases and in 2.11.
SHARDING_HOOKS = (
    "torch.distributed.fsdp._fully_shard._fsdp_common._dynamo_disable.<locals>.wrapper",
    "torch.distributed.fsdp._fully_shard._fsdp_state.disable_if_config_true.<locals>.fsdp_hook_wrapper",
)

# These are not checked, since a sample would import torch's compiler or register an operator.
step_pre_hooks = attrgetter("_optimizer_step_pre_hooks")
step_post_hooks = attrgetter("_optimizer_step_post_hooks")
overload_of = attrgetter("_opoverload")


@dataclass(frozen=True)
class NamedSource(SymbolSource):
    """A `ShapeEnv` wants to be told where each symbol comes from."""

    text: str

    @property
    def name(self) -> str:
        return self.text


def add_guard(environment: ShapeEnv, condition: Any) -> None:
    """Assume a condition on symbols, and conclude nothing from it."""
    environment.guards.append(ShapeGuard(condition, SLoc(None, None), False))


def storage_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share their storage, and for no others that are alive."""
    return _address_of(tensor.untyped_storage())


def python_kernels() -> set[str]:
    """Those that were registered through `torch.library`, as "aten/sin/CPU", but for `vmap`'s own."""
    homes = map(sys.modules.get, ("torch._functorch.predispatch", "torch._functorch.vmap"))
    libraries = filter(None, (getattr(home, "VMAP_DECOMPOSITIONS_LIB", None) for home in homes))
    return torch.library._impls.difference(*(library._op_impls for library in libraries))


def register_fake(name: str, rule: Callable[..., object], library: torch.library.Library) -> None:
    """As `torch.library.register_fake`, which searches every loaded module for its caller's."""
    operator_registry.find(f"{library.ns}::{name}").fake_impl.register(rule, "jitnb", lib=library, allow_override=True)


def mark_step_called(optimizer: torch.optim.Optimizer) -> None:
    """All that a scheduler's wrapper of `step` does."""
    vars(optimizer)["_opt_called"] = True


def call_module_plainly(module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
    """Run its hooks and its `forward`, past a `Diversion`."""
    __tracebackhide__ = True
    return module._call_impl(*args, **kwargs)


class Diversion:
    """From `begin` to `end`, every module's call goes to `call_module`, and every step first to `before_step`."""

    def __init__(self, call_module: Callable[..., object], before_step: Callable[..., object]) -> None:
        self._call_module = call_module
        # Another thread may be walking torch's own table, which must therefore keep its size. New hooks still go to it.
        self._step_hooks = ChainMap(global_pre_step_hooks, {-1: before_step})
        self._optimizers = vars(sys.modules[torch.optim.Optimizer.__module__])

    def begin(self) -> None:
        torch.nn.Module._compiled_call_impl = self._call_module
        self._optimizers["_global_optimizer_pre_hooks"] = self._step_hooks

    def end(self) -> None:
        torch.nn.Module._compiled_call_impl = None
        self._optimizers["_global_optimizer_pre_hooks"] = global_pre_step_hooks


def checkpoint_of(pack_hook: Callable[..., object]) -> tuple[object, bool] | None:
    """The checkpoint whose saved-tensor hook this is, if any, and whether it is recomputing."""
    maker = getattr(pack_hook, "__qualname__", "").partition(".")[0]
    if maker not in (_checkpoint_hook.__name__, _recomputation_hook.__name__):
        return None
    hook = inspect.unwrap(pack_hook)
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__))
    if maker == _checkpoint_hook.__name__:
        return cells["frame"].cell_contents, False
    return cells["target_frame_ref"].cell_contents(), True


@functools.cache
def raw_apply(function: type[torch.autograd.Function], name: str) -> Callable[..., Any]:
    """`function.apply`, less its Python checks, for a node of this name: a tensor then prints as it does in eager."""
    named: Any = type("Compiled", (function,), {})
    backward_class_of(named).__name__ = name
    return super(torch.autograd.Function, named).apply


def will_run(node: torch.autograd.graph.Node | None) -> bool:
    """Whether the running backward pass wants the gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it refuses, slowly, to answer for a leaf whose gradient `autograd.grad` is to return
        return True


def saves_tensors(node: torch.autograd.graph.Node) -> bool:
    """Whether a backward pass frees something of this node's, after which it cannot run again."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return bool(node._raw_saved_tensors)
    return _has_saved_fields(node.__class__)  # type: ignore[arg-type]


@functools.cache
def _has_saved_fields(cls: type) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(cls))


def saved_values(node: Any) -> list[object]:
    """Raises if one is a tensor that has been overwritten or freed."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return list(node.saved_tensors)
    return pytree.tree_leaves([getattr(node, name) for name in dir(node) if name.startswith("_saved_")])


def read_under_create_graph(node: Any) -> Sequence[object]:
    """The saved values of a node whose formula may read more of them under `create_graph=True` than otherwise."""
    if getattr(node, "has_second_backward", False):  # a traced custom function
        return (*node.saved_tensors, *node.attribute_values)
    # `solve` otherwise reads only its factors, and `svdvals` only its vectors.
    return saved_values(node) if type(node).__name__.startswith("Linalg") else ()


@contextmanager
def outside_modes() -> Iterator[None]:
    """Suspend the dispatch modes and both kinds of `vmap`, any of which may be active around a backward pass."""
    old_vmap = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))
    with _disable_current_modes(), without_functorch(), torch._C._ExcludeDispatchKeyGuard(old_vmap):
        yield


@contextmanager
def unbatched(tensors: Sequence[torch.Tensor | None]) -> Iterator[tuple[Any, Any]]:
    """Step out of the innermost `vmap`, if any. Gives the tensors with their batch first, and the way back."""
    functorch = torch._C._functorch
    each = lambda remove, *how: [None if tensor is None else remove(tensor, *how, 0) for tensor in tensors]
    if old := [tensor for tensor in tensors if tensor is not None and functorch.is_legacy_batchedtensor(tensor)]:
        sizes = {level: len(torch._remove_batch_dim(old[0], level, 0, 0)) for level in range(1, 64)}
        level = max(level for level, size in sizes.items() if size)
        yield each(torch._remove_batch_dim, level, sizes[level]), lambda x: torch._add_batch_dim(x, 0, level)
    elif (
        are_functorch_transforms_active() and type(vmap := retrieve_current_functorch_interpreter()) is VmapInterpreter
    ):
        stacks = each(functorch._remove_batch_dim, vmap.level(), vmap.batch_size())
        with vmap.lower():
            yield stacks, lambda x: functorch._add_batch_dim(x, 0, vmap.level())
    else:
        yield None, None


def last_node(value: object) -> torch.autograd.graph.Node | None:
    """A tensor's `grad_fn`. Some views lose theirs when their base is written to, and torch raises if asked for it."""
    try:
        return getattr(value, "grad_fn", None)
    except RuntimeError:
        return None


def autograd_history(roots: Iterable[torch.autograd.graph.Node | None]) -> set[Any]:
    """These nodes of an autograd graph, and all that lie behind them."""
    found = {root for root in roots if root is not None}
    pending = list(found)
    while pending:
        fresh = {node for node, _ in pending.pop().next_functions if node is not None} - found
        found |= fresh
        pending += fresh
    return found


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Take them off torch's stack, which pausing them does not."""
    with ExitStack() as stack:
        while hooks := top_saved_tensor_hooks(True):
            _pop_saved_tensors_default_hooks()
            stack.callback(_push_saved_tensors_default_hooks, *hooks)
        yield


def has_saved(node: torch.autograd.graph.Node) -> bool:
    """Whether one of torch's own nodes has saved a tensor, and so will be freed by a backward pass."""
    names = [name.removeprefix("_raw") for name in dir(type(node)) if name.startswith("_raw_saved_")]
    try:
        with no_dispatch():
            saved = [getattr(node, name) for name in names if name != "_saved_tensors"]
    except RuntimeError:  # one has been overwritten
        return False
    return any(each is not None for each in pytree.tree_leaves(saved))


def is_freed(node: torch.autograd.graph.Node) -> bool:
    """Whether a backward pass has released what this node saved, so that another pass through it raises."""
    for name in dir(type(node)):
        if name.startswith("_raw_saved_"):
            try:
                with no_dispatch():
                    getattr(node, name.removeprefix("_raw"))
            except RuntimeError as error:
                if "second time" in str(error):
                    return True
    return False
