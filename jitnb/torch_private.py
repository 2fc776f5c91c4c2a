"""Every private torch name that jitnb imports, so that a torch upgrade touches this file alone."""

from torch._C import _TensorBase as TensorBase
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    unset_fake_temporarily,
)
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    statically_known_true,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._sympy import functions as sympy_functions
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "DataDependentOutputException",
    "DimDynamic",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "FunctionalTensorMode",
    "GuardOnDataDependentSymNode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "PythonPrinter",
    "ShapeEnv",
    "TensorBase",
    "TorchDispatchMode",
    "TracingContext",
    "UnsupportedOperatorException",
    "enable_python_dispatcher",
    "get_decompositions",
    "is_traceable_wrapper_subclass",
    "make_fx",
    "pytree",
    "statically_known_true",
    "sympy_functions",
    "unset_fake_temporarily",
]
