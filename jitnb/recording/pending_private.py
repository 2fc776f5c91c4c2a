"""Private torch names that recording needs."""

from torch._C import DisableTorchFunctionSubclass
from torch._C import _are_functorch_transforms_active as are_functorch_transforms_active
from torch._C import _disabled_torch_dispatch_impl as disabled_torch_dispatch
from torch._C import _disabled_torch_function_impl as disabled_torch_function
from torch._C import _fft as fft_functions
from torch._C import _functions as autograd_nodes
from torch._C import _get_cudnn_enabled as is_cudnn_enabled
from torch._C import _get_mkldnn_enabled as is_onednn_enabled
from torch._C import _get_privateuse1_backend_name as custom_backend_name
from torch._C import _has_storage as has_storage
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C import _is_autocast_available as is_autocast_available
from torch._C import _is_torch_function_enabled as is_torch_function_enabled
from torch._C import _is_torch_function_mode_enabled as is_function_mode_enabled
from torch._C import _is_tracing as is_jit_tracing
from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
from torch._C import _len_torch_function_stack as count_function_modes
from torch._C import _linalg as linalg_functions
from torch._C import _nn as nn_functions
from torch._C import _set_grad_enabled as set_grad_enabled
from torch._C import _set_mkldnn_enabled as set_onednn_enabled
from torch._C import _special as special_functions
from torch._C import _VariableFunctions as torch_functions
from torch._C._autograd import _saved_tensors_hooks_set_tracing as pause_saved_tensor_hooks
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._guards import Source as SymbolSource
from torch._library.custom_ops import CustomOpDef
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils._device import DeviceContext
from torch.utils._mode_utils import no_dispatch
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "is_cudnn_enabled",
    "is_function_mode_enabled",
    "has_storage",
    "is_autocast_available",
    "custom_backend_name",
    "is_functorch_wrapped_tensor",
    "is_onednn_enabled",
    "set_onednn_enabled",
    "pause_saved_tensor_hooks",
    "DisableTorchFunctionSubclass",
    "is_torch_function_enabled",
    "CustomOpDef",
    "autograd_nodes",
    "DeviceContext",
    "PythonPrinter",
    "SymbolSource",
    "are_functorch_transforms_active",
    "count_dispatch_modes",
    "count_function_modes",
    "disabled_torch_dispatch",
    "disabled_torch_function",
    "fft_functions",
    "function_modes",
    "is_any_autocast_enabled",
    "is_jit_tracing",
    "linalg_functions",
    "nn_functions",
    "no_dispatch",
    "set_grad_enabled",
    "special_functions",
    "torch_functions",
]
