"""Which programs have one right answer. Only those can tell a fault of the compiler from a rounding error.

A `Trial` runs statements eagerly twice, as written and in float64, and refuses any that eager refuses, whose two
results drift apart, that jumps on a rounded value, or that writes to memory in an order that eager leaves open.
"""

from __future__ import annotations

import torch

from tests.programs.program import Program, Statement, namespace

LARGEST = 1000  # larger floats would cancel, and leave more error than their difference shows
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def error_of(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest difference, relative to the largest element. NaNs and infinities must be in the same places."""
    got, want = as_real(got.detach()), as_real(want.detach())
    if not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else torch.inf
    got, want = got.double(), want.double()
    finite = want.isfinite()
    if not (got.isfinite() == finite).all() or not torch.equal(got[~finite].nan_to_num(), want[~finite].nan_to_num()):
        return torch.inf
    return float((got - want)[finite].abs().max() / (1 + want[finite].abs().max())) if finite.any() else 0.0


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()  # one Python object for each storage


class Trial:
    def __init__(self, n: int) -> None:
        self.names, self._precise = namespace() | {"n": n}, namespace(precise=True) | {"n": n}
        self.tolerance = TOLERANCES[torch.float64]  # that of the least precise type so far
        self._rounded: list[torch.UntypedStorage] = []

    def accept(self, statement: Statement) -> bool:
        """Run the statement. If it is refused, and defines no variable, it may have spoilt this trial."""
        if not all(name in self.names for name in statement.operands):
            return False
        operands = [self.names[name] for name in statement.operands]
        inherits = any(storage_of(operand) is storage for operand in operands for storage in self._rounded)
        if (statement.kind == "sharp" and inherits) or (not statement.result and _overlaps_itself(operands[0])):
            return False
        try:
            exec(statement.text, self.names)
            exec(statement.text, self._precise)
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError, OverflowError):
            return False
        name = statement.result or statement.operands[0]
        value, precise = self.names[name], self._precise[name]
        if value.numel() > 200_000 or value.dim() > 5:
            return False
        if value.is_complex() and (value.dtype == torch.complex32 or not value.detach().isfinite().all()):
            return False  # eager's own kernels disagree on which part of a product with an infinity is NaN
        storage, value, precise = storage_of(value), as_real(value.detach()), as_real(precise.detach())
        if value.is_floating_point():
            tolerance, error = max(self.tolerance, TOLERANCES[value.dtype]), error_of(value, precise)
            if error > tolerance / 8 or (value.detach().nan_to_num(0, 0, 0).abs() > LARGEST).any():
                return False
            self.tolerance = tolerance
            if inherits or error or statement.kind == "smooth" or (precise.detach() * 2**10).frac().nan_to_num().any():
                self._rounded.append(storage)
            return True
        return torch.equal(value, precise) and not _cast_is_undefined(statement, operands)


def _overlaps_itself(target: torch.Tensor) -> bool:
    places = torch.arange(storage_of(target).nbytes()).as_strided(
        target.shape, target.stride(), target.storage_offset()
    )
    return len(places.unique()) < target.numel()


def _cast_is_undefined(statement: Statement, operands: list[torch.Tensor]) -> bool:
    casts = ".to(" in statement.text or not statement.result
    floats = [each for operand in operands if casts and (each := as_real(operand.detach())).is_floating_point()]
    return any(not (operand.abs() < 128).all() for operand in floats)


def replay(program: Program, n: int) -> Trial | None:
    trial = Trial(n)
    accepted = all(trial.accept(statement) for statement in (*program.inputs, *program.body))
    return trial if accepted and all(name in trial.names for name in program.outputs) else None


def is_sound(program: Program) -> bool:
    return all(replay(program, n) for n in program.sizes)
