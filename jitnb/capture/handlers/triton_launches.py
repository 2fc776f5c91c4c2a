"""Records `kernel[grid](...)`, a launch of the user's own Triton kernel, as a node of the graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jitnb.capture.breaks import Break, native
from jitnb.capture.bytecode.instructions import Op
from jitnb.capture.handlers.table import DECLINE, Callee, handles
from jitnb.capture.handlers.world import iterate, new_dict
from jitnb.capture.tracing.values import Method, Object, Traced, Value
from jitnb.recording import Refusal
from jitnb.recording.triton_kernels import grids_of, record_launch

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer


def triton_launch(kernel_and_grid: tuple[Mapping[object, Callee], object], /, *args: object, **kwargs: object) -> Any:
    """What runs at a break."""
    kernel, grid = kernel_and_grid
    return kernel[grid](*args, **kwargs)


@handles("triton.runtime.jit.KernelInterface.__getitem__")
def _with_grid(t: Tracer, kernel: Traced, grid: Traced) -> Method:
    return Method(triton_launch, (kernel, grid))


@handles("triton.runtime.jit.ConstexprFunction.__call__")
def _constexpr_function(t: Tracer, function: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    """`triton.cdiv` and its like are plain Python outside a kernel."""
    return DECLINE if "_semantic" in kwargs else t.call(t.invoke(getattr, function, "fn"), *args, **kwargs)


@handles(triton_launch)
def _launch(t: Tracer, kernel_and_grid: Traced, /, *args: Traced, **kwargs: Traced) -> None:
    kernel, grid = t.resolve(kernel_and_grid)
    real, frame = _operand(t, kernel), t.frames[-1]
    if frame.decoded.instructions[frame.position + 1].op is not Op.POP:
        raise native("has its result used", subject="a Triton launch")
    arguments = dict(zip(real.arg_names, args)) | kwargs
    if len(arguments) != len(args) + len(kwargs):
        raise Break("raises")
    grids = t.invoke(grids_of, kernel, grid, new_dict(t, arguments))
    sizes = [[_operand(t, size) for size in iterate(t, each)] for each in iterate(t, grids)]
    operands = {name: _operand(t, value) for name, value in arguments.items()}
    try:
        record_launch(t.recorder, real, sizes, operands, t.origin)
    except Refusal as refusal:
        why = f"cannot join the graph: {refusal.detail}" if refusal.kind == "unsupported_operator" else ""
        raise Break(refusal.kind, why=why) from None


def _operand(t: Tracer, value: Traced) -> Any:
    """A tensor, a number, or a constant. Triton's types and functions are constants, guarded by identity."""
    value = t.outside.operand(value)
    if type(value) is Object and value.source and _is_tritons(value.real):
        t.outside.guard_identity(value.source, value.real)
        return value.real
    if isinstance(value, Value | tuple):
        raise native("has an argument that is not a tensor, a number or a constant", subject="a Triton launch")
    return value


def _is_tritons(real: object) -> bool:
    bases = {base.__name__ for base in type(real).__mro__ if base.__module__.startswith("triton.")}
    return not bases.isdisjoint({"KernelInterface", "dtype", "constexpr"})
