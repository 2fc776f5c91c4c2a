"""The tangent of a Python number, as in `dual + 1`, for the two dispatch modes that trace a `dual_level` block.

torch asks for a tensor of zeros, marks it as standing for a number, and reads its data to pass it to the next operator.
A fake has no data, so this one tensor must be real. Operators then see only the number 0.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from jitnb.torch_private import OpOverload, outside_modes

aten = torch.ops.aten
_ARITHMETIC = {getattr(aten, name + end) for name in ("add", "sub", "mul", "div") for end in ("", "_")}


class NumberTangents:
    def __init__(self) -> None:
        self._has_number = False  # whether the latest arithmetic had one as an operand

    def real_zero(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> torch.Tensor | None:
        """Give it every operator. If this one makes a number's tangent, that is the result."""
        if op is aten._efficientzerotensor.default and self._has_number and not args[0]:
            self._has_number = False
            with outside_modes():
                return torch.zeros((), dtype=kwargs["dtype"], device="cpu")  # type: ignore[arg-type]
        if op.namespace == "aten" and not (op.is_view or op is aten.clone.default):
            self._has_number = op.overloadpacket in _ARITHMETIC and not isinstance(args[1], torch.Tensor)
        return None
