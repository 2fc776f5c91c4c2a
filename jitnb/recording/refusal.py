"""The exception by which the recorder declines an operation, and the kinds of break that it may lead to."""

from typing import Literal

from jitnb.torch_private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
    UnsupportedOperatorException,
)

Kind = Literal[
    "tensor_value", "data_dependent_shape", "unsupported_operator", "unsupported_tensor", "tensor_identity", "new_leaf",
    "input_metadata", "shared_memory", "recurrent", "generator", "global_state", "active_mode", "raises",
]  # fmt: skip


class Refusal(Exception):
    """The operation must run natively. The graph, the fakes and the modes are as they were before it."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind
        self.detail = detail


def refusal_for(error: Exception, name: str) -> Refusal:
    """What it means that the call `name` raised `error` on fake tensors."""
    if isinstance(error, DataDependentOutputException | GuardOnDataDependentSymNode):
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
