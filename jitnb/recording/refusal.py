"""The exception by which the recorder declines an operation, and the stable names of its reasons."""

from jitnb.torch_private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
    UnsupportedOperatorException,
)

KINDS = {
    "tensor_value": "a tensor's value is needed in Python",
    "data_dependent_shape": "the shape of the result depends on a tensor's values",
    "unsupported_operator": "PyTorch cannot work out the result's shape without running the operator",
    "unsupported_tensor": "the tensor is sparse, nested, quantized or of a class with its own dispatch",
    "tensor_identity": "the tensor's memory or autograd history is inspected or changed",
    "input_metadata": "the shape, strides or flags of a tensor from outside are changed in place",
    "shared_memory": "two tensors from outside share memory, and one of them is written",
    "recurrent": "a recurrent layer cannot be unrolled",
    "generator": "a random generator's state is used",
    "global_state": "a global setting of PyTorch is read or changed",
    "active_mode": "a torch function mode, dispatch mode or torch.func transform is active",
    "raises": "the operation raises an exception",
}


class Refusal(Exception):
    """The operation must run natively. The graph, the fakes and the modes are as they were before it."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{KINDS[kind]}: {detail}")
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
