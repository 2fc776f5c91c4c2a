"""What the recorder does with each of PyTorch's callables and tensor attributes.

A public function is recorded whole, as one node, however many operators it runs: that keeps the captured graph close
to the user's code, and spares the interpreter PyTorch's argument checking. Python functions not found here are inlined.
"""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from jitnb import torch_private as private
from jitnb.recording import modes, rewrites
from jitnb.recording.policy import mark_dynamic, mark_static
from jitnb.torch_private import OpOverload, OpOverloadPacket, overload_of, qualified_name_of


def _named(owner: object, names: str) -> list[Any]:
    """Names that this release of PyTorch lacks are left out."""
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


Tensor = torch.Tensor

# Their results are no tensors, and depend only on their arguments' guarded metadata.
QUERIES = {
    *_named(Tensor, """size stride dim ndimension numel nelement element_size is_contiguous is_floating_point is_complex
        is_signed is_conj is_neg is_same_size get_device dim_order has_names dense_dim sparse_dim __len__"""),
    *_named(torch, """numel is_floating_point is_complex is_signed is_conj is_neg is_same_size get_device result_type
        promote_types can_cast broadcast_shapes finfo iinfo device Size"""),
    private.is_autocast_available,
    private.custom_backend_name,
    *_named(torch.cuda, "is_available is_bf16_supported device_count"),
    *_named(torch.backends.mps, "is_available"),
    *_named(torch.xpu, "is_available"),
    *_named(private.nn_functions, "_parse_to"),
    len,
}  # fmt: skip

# They read a tensor's values, and so succeed only on a small tensor made from constants, as in `torch.tensor(2) > 1`.
VALUE_READS = {
    *_named(Tensor, "item tolist is_nonzero __bool__ __int__ __float__ __complex__ __index__ __contains__"),
    *_named(operator, "truth not_ index contains"),
    bool, int, float, complex,
}  # fmt: skip

# Functions of no interest to a graph -> what they return.
CONSTANTS: dict[Any, Any] = {
    private.is_jit_tracing: False,
    torch.overrides.has_torch_function: False,
    torch.overrides.has_torch_function_unary: False,
    torch.overrides.has_torch_function_variadic: False,
    **dict.fromkeys([mark_dynamic, mark_static], None),
}  # fmt: skip

REFUSED: dict[Any, Any] = {
    function: kind
    for kind, functions in {
        "tensor_value": [
            *_named(Tensor, """numpy __array__ __repr__ __format__ __dlpack__ apply_ map_ map2_ equal allclose
                __reduce_ex__ __deepcopy__"""),
            *_named(torch, "equal allclose save"),
        ],
        "tensor_identity": [
            *_named(Tensor, """data_ptr const_data_ptr storage untyped_storage _typed_storage storage_offset
                is_set_to set_ share_memory_ is_shared is_pinned pin_memory record_stream register_hook retain_grad
                register_post_accumulate_grad_hook backward detach_ as_subclass _is_view _make_subclass __hash__
                resize_ resize_as_ as_strided_ rename rename_ refine_names module_load storage_type __setstate__"""),
            *_named(torch, "detach_ resize_as_ as_strided_ from_numpy frombuffer from_file from_dlpack load"),
            *_named(torch.autograd, "backward"),
        ],
        "unsupported_tensor": [
            *_named(Tensor, """to_sparse to_sparse_coo to_sparse_csr to_sparse_csc to_sparse_bsr to_sparse_bsc
                to_mkldnn"""),
            *_named(torch, """sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_bsr_tensor sparse_bsc_tensor
                sparse_compressed_tensor quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic
                _nested_tensor_from_mask _nested_tensor_from_tensor_list"""),
            *_named(torch.nested, "nested_tensor as_nested_tensor"),
        ],
        "generator": [
            *_named(torch, "manual_seed seed initial_seed get_rng_state set_rng_state Generator"),
            *_named(torch.cuda, "manual_seed manual_seed_all get_rng_state set_rng_state"),
        ],
        "global_state": [
            *_named(torch, """set_default_dtype set_default_device set_default_tensor_type set_printoptions
                use_deterministic_algorithms set_float32_matmul_precision set_num_threads"""),
            *_named(torch.cuda, "synchronize stream current_stream set_stream Stream Event empty_cache set_device"),
        ],
    }.items()
    for function in functions
}  # fmt: skip

# A transformed function is traced on plain fakes, which know nothing of its real tensors' layouts and histories.
HIDDEN_BY_TRANSFORMS = {
    *_named(Tensor, "stride is_contiguous dim_order requires_grad_"),
    torch.autograd.grad,
}

# They address the whole storage, of which only the tensor's own part is guarded.
STORAGE_READS = {
    *_named(Tensor, "as_strided as_strided_scatter"),
    *_named(torch, "as_strided as_strided_copy as_strided_scatter"),
}

# With symbolic sizes most composite operators need their Python versions, but those of these differ from eager's.
NATIVE_COMPOSITES = {
    *_named(F, "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"),
    torch.dropout,
    rewrites.interpolate,
}

REFLECTED: dict[object, Callable[..., object]] = {
    getattr(operator, name): getattr(operator, other)
    for name, other in {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}.items()
}
CONVOLUTIONS = {
    *_named(torch, "convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"),
}
# Which kernel they use, and whether they raise, is up to `torch.nn.attention.sdpa_kernel`.
ATTENTION = {F.scaled_dot_product_attention, F.multi_head_attention_forward}

ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")

CONSTANT_ATTRIBUTES = frozenset([
    "ndim", "dtype", "device", "layout", "requires_grad", "itemsize", "nbytes", "names", "is_cpu", "is_cuda", "is_meta",
    "is_mps", "is_xpu", "is_xla", "is_ipu", "is_mtia", "is_maia", "is_vulkan", "is_mkldnn", "is_sparse",
    "is_sparse_csr", "is_quantized", "is_nested",
])  # fmt: skip
VIEW_ATTRIBUTES = frozenset(["T", "mT", "H", "mH", "real", "imag", "data"])

_FUNCTIONAL_MODULES = (F, torch.functional, torch.linalg, torch.fft, torch.special)
OPERATOR_MODULES = frozenset(module.__name__ for module in (torch, *_FUNCTIONAL_MODULES))
_LEGACY_CONSTRUCTORS = "Tensor FloatTensor DoubleTensor HalfTensor LongTensor IntTensor ByteTensor BoolTensor"
_NOT_OPERATORS = frozenset([
    "__class__", "__init__", "__new__", "__init_subclass__", "__subclasshook__", "__dir__", "__getattribute__",
    "__setattr__", "__delattr__", "__getstate__", "__reduce__", "__sizeof__", "__str__", "__iter__",
    "__torch_function__", "__torch_dispatch__",
])  # fmt: skip


def _operators() -> Iterator[Any]:
    for owner in (private.torch_functions, private.nn_functions, private.linalg_functions, private.fft_functions,
                  private.special_functions, Tensor):  # fmt: skip
        for name in dir(owner):
            is_object_protocol = name.startswith("__") and (owner is not Tensor or name in _NOT_OPERATORS)
            if not is_object_protocol and callable(getattr(owner, name)):
                yield getattr(owner, name)
    for module in _FUNCTIONAL_MODULES:
        for name, function in vars(module).items():
            homes = (module.__name__, "torch._jit_internal")  # the second is where the pooling functions are wrapped
            if not name.startswith("_") and isinstance(function, types.FunctionType) and function.__module__ in homes:
                yield function
    yield from _named(torch, _LEGACY_CONSTRUCTORS)


def is_torchs_own(function: object) -> bool:
    """A function that the user has patched in must be traced, or what it reads would have no guards."""
    if isinstance(function, types.FunctionType):
        return function.__globals__.get("__name__", "").partition(".")[0] == "torch"
    if isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType):
        return True
    return (function if isinstance(function, type) else type(function)).__module__.partition(".")[0] == "torch"


@functools.cache
def _handled() -> dict[int, Any]:
    """By identity, since a user's callable may not be hashable."""
    operators = filter(is_torchs_own, _operators())
    tables = (operators, QUERIES - {len}, CONSTANTS, REFUSED, modes.FUNCTIONS)
    return {id(function): function for table in tables for function in table}


def is_handled(function: object) -> bool:
    """Whether calls of `function` go to `Recorder.call`. Other Python functions of torch are to be inlined."""
    return id(function) in _handled() or issubclass(type(function), OpOverload | OpOverloadPacket | private.CustomOpDef)


def is_custom_operator(function: object) -> bool:
    """Whether it was defined with `torch.library` or in an extension, by anyone but PyTorch's core and jitnb."""
    if isinstance(function, OpOverloadPacket):
        return qualified_name_of(function).partition("::")[0] not in _KNOWN_NAMESPACES
    if isinstance(function, OpOverload):
        return function.namespace not in _KNOWN_NAMESPACES
    return isinstance(function, private.CustomOpDef)


_KNOWN_NAMESPACES = ("aten", "prim", "prims", "jitnb")

# Made on import, while patches are least likely. The methods are kept, so that their ids stay theirs.
_METHODS = {id(method): (name, method) for name in dir(Tensor) if callable(method := getattr(Tensor, name))}


def method_name(function: object) -> str | None:
    """The name under which it is a method of `torch.Tensor`."""
    return _METHODS[id(function)][0] if id(function) in _METHODS else None


def is_patched_over(function: object) -> bool:
    """A graph calls a method or a Python function by its name, which would now lead to another function."""
    if name := method_name(function):
        return getattr(Tensor, name, None) is not function
    if not isinstance(function, types.FunctionType) or function.__module__ not in OPERATOR_MODULES:
        return False
    return not is_torchs_own(getattr(sys.modules[function.__module__], function.__name__, function))


def display_name(function: object) -> str:
    return method_name(function) or getattr(function, "__name__", None) or str(function)


def is_python_operator(function: object) -> bool:
    """Such as `x == None`, which may give a bool or `NotImplemented` without looking at the tensor."""
    return getattr(function, "__module__", "") == "_operator" or (method_name(function) or "").startswith("__")


def graph_target(function: Callable[..., object]) -> Any:
    """fx prints a call by name, so the name must lead back to the same function."""
    if isinstance(function, private.CustomOpDef):
        return overload_of(function)
    name = getattr(function, "__name__", "")
    if getattr(private.torch_functions, name, None) is function and getattr(torch, name, None) is not function:
        return getattr(torch.ops.aten, name)
    return _POWERS.get(function, function)


# fx would print `(-2) ** x` without the parentheses.
_POWERS: dict[Any, Any] = {operator.pow: pow}
