"""Writes down how an optimizer works out its numbers, so that its Python need not be run again at every step.

The step is probed once with stand-ins for the group's floats and for the counters. They note the arithmetic that is
done on them, and each comparison becomes a guard. For SGD with momentum that gives

    def formula(group, counters):
        lr = group["lr"]; ...
        if not (weight_decay != 0) is False: return None
        return [momentum, -lr], []
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_double, c_float
from typing import Any

import torch

from jitnb.writing import FunctionWriter

C_TYPES: dict[torch.dtype, type[c_float | c_double]] = {torch.float32: c_float, torch.float64: c_double}  # of counters
# From a group and the counters' values to the kernel's numbers and the counters' new values. None if it does not apply.
Formula = Callable[[Mapping[str, object], Sequence[float]], tuple[list[float], list[float]] | None]


class NotedFloat:
    """Stands for a float. It is no subclass of one, so that a use which it cannot note fails."""

    def __init__(self, writer: FormulaWriter, code: str, value: float) -> None:
        self.writer, self.value = writer, value
        self.name = writer.assign("number", code)

    def __neg__(self) -> NotedFloat:
        return NotedFloat(self.writer, f"-{self.name}", -self.value)

    def __bool__(self) -> bool:
        return self != 0


def _operation(
    name: str, sign: str, is_reflected: bool = False
) -> Callable[[NotedFloat, NotedFloat | float], NotedFloat | bool]:
    def apply(number: NotedFloat, other: NotedFloat | float) -> NotedFloat | bool:
        writer, operands = number.writer, (other, number) if is_reflected else (number, other)
        if not all(type(each) in (NotedFloat, int, float) for each in operands):
            return NotImplemented
        code = f" {sign} ".join(map(writer.text, operands))
        result = getattr(operator, name)(*(getattr(each, "value", each) for each in operands))
        if isinstance(result, float):
            return NotedFloat(writer, code, result)
        writer.require(code if result else f"not {code}")
        return bool(result)

    return apply


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**"}.items():
    setattr(NotedFloat, f"__{_name}__", _operation(_name, _sign))
    setattr(NotedFloat, f"__r{_name}__", _operation(_name, _sign, is_reflected=True))
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(NotedFloat, f"__{_name}__", _operation(_name, _sign))


class Counter:
    """Stands for a tensor with one element. torch's optimizers check that it is a tensor."""

    __class__ = torch.Tensor  # type: ignore[assignment]

    def __init__(self, number: NotedFloat, dtype: torch.dtype) -> None:
        self.number, self._type = number, C_TYPES[dtype]

    def item(self) -> NotedFloat:
        return self.number

    def __iadd__(self, other: NotedFloat | float) -> Counter:
        self.number = self._rounded(self.number + self._rounded(other))
        return self

    def __imul__(self, other: NotedFloat | float) -> Counter:
        self.number = self._rounded(self.number * self._rounded(other))
        return self

    def _rounded(self, number: NotedFloat | float) -> Any:
        if not isinstance(number, NotedFloat):
            return self._type(number).value
        writer = self.number.writer
        code = f"{writer.share('rounded', self._type)}({number.name}).value"
        return NotedFloat(writer, code, self._type(number.value).value)


class FormulaWriter(FunctionWriter):
    def __init__(self) -> None:
        super().__init__(["formula", "group", "counters"])

    def require(self, condition: str) -> None:
        self.line(f"if not ({condition}): return None")

    def text(self, value: object) -> str:
        return value.name if type(value) is NotedFloat else self.share("constant", value)

    def settings(self, group: Mapping[str, object]) -> dict[str, object]:
        """The group, with a stand-in for each float."""
        self.require(f"len(group) == {len(group)}")
        return {key: self._setting(f"group[{self.text(key)}]", group[key]) for key in group if "param" not in key}

    def _setting(self, code: str, value: object) -> object:
        if isinstance(value, float):
            number = NotedFloat(self, code, value)
            self.require(f"isinstance({number.name}, float)")
            return number
        if type(value) is tuple or type(value) is list:
            self.require(f"len({code}) == {len(value)}")
            return tuple(self._setting(f"{code}[{place}]", each) for place, each in enumerate(value))
        if value is None or type(value) in (bool, int, str):
            self.require(f"{code} is {self.text(value)}")
            return value
        return object()  # a tensor, say. If the step uses it, the probe fails

    def counter(self, place: int, tensor: torch.Tensor) -> Counter:
        return Counter(NotedFloat(self, f"counters[{place}]", tensor.item()), tensor.dtype)

    def finish(self, numbers: Sequence[object], counters: Sequence[Counter]) -> Formula:
        results = numbers, [each.number for each in counters]
        self.line("return " + ", ".join(f"[{', '.join(map(self.text, each))}]" for each in results))
        return self.define("formula", self.source("formula", ["group", "counters"]), "<jitnb optimizer's numbers>")
