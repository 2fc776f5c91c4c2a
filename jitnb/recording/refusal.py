"""`Refusal`, which the recorder raises when a call cannot join the graph. Capture turns it into a graph break."""

import os
import traceback
from typing import Literal

import torch

from jitnb.torch_private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
    UnsupportedOperatorException,
)

Kind = Literal[
    "tensor_value", "data_dependent_shape", "unsupported_operator", "unsupported_tensor", "tensor_identity", "new_leaf",
    "input_metadata", "shared_memory", "recurrent", "generator", "global_state", "active_mode", "raises",
    "custom_operator", "native_call",
]  # fmt: skip

NEEDS_VALUES = (DataDependentOutputException, GuardOnDataDependentSymNode)
_RAISED_BY_ATEN = (RuntimeError, TypeError, ValueError, IndexError, OverflowError)
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Refusal(Exception):
    """The operation must run natively. The graph, the fakes and the modes are as they were before it."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind
        self.detail = detail


def is_torch_file(file: str) -> bool:
    return file.startswith(os.path.dirname(torch.__file__) + os.sep)


def is_from_torch(error: Exception) -> bool:
    """Whether PyTorch raised it, and not one of the rewrites or shape rules that stand in for PyTorch's own.

    ATen's errors appear to come from the line that called it, so there only the type can tell.
    """
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost = next(file for file in reversed(files) if is_torch_file(file) or file.startswith(_OURS))
    return is_torch_file(innermost) or isinstance(error, _RAISED_BY_ATEN)


def refusal_for(error: Exception, name: str) -> Refusal:
    """What it means that the call `name` raised `error` on fake tensors."""
    if isinstance(error, NEEDS_VALUES):
        return Refusal("tensor_value", name)
    if isinstance(error, DynamicOutputShapeException):
        return Refusal("data_dependent_shape", name)
    message = str(error).strip().partition("\n")[0]
    is_limit = any(
        words in message for words in ("symbolic", "SymInt", "fake", "Fake", "meta", "data is not allocated")
    )
    if is_limit or isinstance(error, UnsupportedOperatorException):
        return Refusal("unsupported_operator", name)
    return Refusal("raises", f"{type(error).__name__}: {message}")
