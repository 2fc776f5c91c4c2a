"""A program and a compiler -> the first way in which the compiled program differs from eager, if there is one."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass

import torch

import jitnb
from tests.programs.program import Program, functions
from tests.programs.soundness import as_real, error_of, replay, storage_of

NOT_COMPILED = "not compiled"  # right results, but with a break or a fallback


@dataclass(frozen=True)
class Failure:
    kind: str  # shrinking keeps this the same
    detail: str


@dataclass
class Observation:
    tensors: dict[str, torch.Tensor]  # the inputs after the call, then the outputs
    facts: dict[str, dict[str, object]]  # kind of fact -> tensor -> what was seen
    gradients: list[torch.Tensor | None] | None  # None if backward raised


def observe(function: Callable, inputs: list[torch.Tensor], forgive_backward: bool) -> Observation:
    leaves = [leaf for tensor in inputs for leaf in _leaves(tensor)]
    versions = [tensor._version for tensor in inputs]
    outputs = function(*inputs)
    tensors = {f"input {n}": t for n, t in enumerate(inputs)} | {f"output {n}": t for n, t in enumerate(outputs)}

    def first(tensor, related):
        return next(name for name, other in tensors.items() if related(tensor, other))

    filled = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    owners = {name: first(t, lambda a, b: storage_of(a) is storage_of(b) and b.numel()) for name, t in filled.items()}
    facts = {
        "type": {
            name: (t.dtype, tuple(t.shape), t.requires_grad, t.is_conj(), t.is_neg()) for name, t in tensors.items()
        },
        "strides": {name: [s for s, size in zip(t.stride(), t.shape) if size > 1] for name, t in filled.items()},
        "identity": {name: first(t, lambda a, b: a is b) for name, t in tensors.items()},
        "aliasing": {
            name: (owner, filled[name].storage_offset() - filled[owner].storage_offset())
            for name, owner in owners.items()
        },
        "version": {f"input {n}": t._version > version for n, (t, version) in enumerate(zip(inputs, versions))},
    }
    try:
        gradients = _gradients(list(tensors.values()), leaves)
    except RuntimeError:
        if not forgive_backward:
            raise
        gradients = None
    return Observation(tensors, facts, gradients)


def _gradients(tensors: list[torch.Tensor], leaves: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """The loss reads the inputs too: one that was written to has a new history."""
    weights = lambda t: torch.arange(t.numel(), device=t.device).view(t.shape) % 5 - 1.5
    terms = [(t * weights(t)).sum() for t in (as_real(t) for t in tensors if t.requires_grad)]
    return list(torch.autograd.grad(terms, leaves, allow_unused=True)) if terms and leaves else []


def _leaves(tensor: torch.Tensor) -> list[torch.Tensor]:
    """An input is a leaf, or a chain of copies and views of one."""
    node = tensor.grad_fn
    while node is not None and not hasattr(node, "variable"):
        node = node.next_functions[0][0]
    return [node.variable] if node else [tensor] if tensor.requires_grad else []


def difference(program: Program, compiled: Callable, n: int) -> Failure | None:
    inputs, eager = functions(program)
    tolerance = replay(program, n).tolerance
    try:
        want = observe(eager, inputs(n), forgive_backward=True)
    except NotImplementedError:  # programs are drawn on a CPU, and a GPU lacks some operators for some types
        return None
    try:
        got = observe(compiled, inputs(n), forgive_backward=want.gradients is None)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Failure(f"{type(error).__name__} in {place.name}", "".join(traceback.format_exception(error, limit=-6)))

    for kind, facts in want.facts.items():
        for name, fact in facts.items():
            if got.facts[kind].get(name) != fact:
                return Failure(kind, f"n={n}, {name}: {got.facts[kind].get(name)}, where eager has {fact}")
    for name, tensor in want.tensors.items():
        if (error := error_of(got.tensors[name], tensor)) > tolerance:
            return Failure("values", f"n={n}, {name}: off by {error:.2g}")

    if not want.gradients:
        return None
    precise_inputs, precise = functions(program, precise=True)
    exact = observe(precise, precise_inputs(n), forgive_backward=True).gradients
    for number, (ours, theirs, truth) in enumerate(zip(got.gradients or [], want.gradients, exact or [])):
        if (ours is None) != (theirs is None):
            return Failure("gradient presence", f"n={n}, leaf {number}: {ours}, where eager has {theirs}")
        is_stable = theirs is not None and theirs.isfinite().all() and error_of(theirs, truth) < tolerance / 8
        if is_stable and (error := error_of(ours, theirs)) > tolerance:
            return Failure("gradient", f"n={n}, leaf {number}: off by {error:.2g}")
    return None


def judge(program: Program, compile: Callable[[Callable], Callable]) -> Failure | None:
    compiled = compile(functions(program)[1])
    return next(filter(None, (difference(program, compiled, n) for n in program.sizes)), None)


def judge_backend(program: Program, backend: str) -> Failure | None:
    """As `judge`; and since running eagerly would pass that, the program must be captured whole."""
    jitnb.reset()
    failure = judge(program, lambda function: jitnb.compile(function, backend=backend, dynamic=program.dynamic))
    facts = jitnb.report().to_dict()
    uncompiled = [entry["reason"] for entry in facts["breaks"] + facts["fallbacks"]]
    # A backward that raises in eager too is rightly left to eager.
    uncompiled = [reason for reason in uncompiled if "modified by an inplace operation" not in reason]
    return failure or (Failure(NOT_COMPILED, uncompiled[0]) if uncompiled else None)
