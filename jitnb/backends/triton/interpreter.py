"""Runs generated Triton functions on CPU memory, through Triton's own interpreter.

`TRITON_INTERPRET=1` would change every Triton kernel of the process for good, the user's included. So the interpreter
is entered here for one launch at a time, with what it lacks made up (docs/internals/triton.md has the list).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter as engine
from triton.runtime.jit import JITFunction

from jitnb import forks
from jitnb.backends.triton.compiling import CompileRequest, execute
from jitnb.backends.triton.primitives import LIBDEVICE
from jitnb.errors import KernelError

# The interpreter works by patching `triton.language`, so only one kernel of the process can be in it.
_IN_USE = forks.Lock()
_NUMPY_TYPES = {"i32": numpy.int32, "i64": numpy.int64, "fp64": numpy.float64}


def load(request: CompileRequest) -> Callable[[int, Sequence[int | float]], None]:
    """`launch(programs, arguments)`, where a pointer is an address."""
    namespace = execute(request.text)
    function = namespace[request.function].fn
    namespace["libdevice"] = _LIBDEVICE
    types = [(tl.str_to_ty(name, None), _NUMPY_TYPES.get(name, numpy.uint64)) for _, name in request.types]
    constants = dict(request.constants)

    def launch(programs: int, arguments: Sequence[int | float]) -> None:
        with _interpreting(request.asserts):
            scalars = [_block(numpy.array([value], kind), type) for value, (type, kind) in zip(arguments, types)]
            engine.interpreter_builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                engine.interpreter_builder.set_grid_idx(program, 0, 0)
                function(*scalars, **constants)

    return launch


@contextmanager
def _interpreting(asserts: bool) -> Iterator[None]:
    builder = engine.interpreter_builder
    with _IN_USE.held(), numpy.errstate(all="ignore"), ExitStack() as undo:
        # It patches the modules that it finds in a function's globals. `tl.sum` and the like are written in `core`.
        undo.callback(engine._patch_lang(FunctionType(load.__code__, {"tl": tl, "core": tl.core})).restore)
        undo.enter_context(patch.object(JITFunction, "__call__", _call_as_python))
        undo.enter_context(patch.object(engine.InterpretedFunction, "__call__", _call_as_python))
        options = replace(builder.options, debug=asserts, sanitize_overflow=False)
        undo.enter_context(patch.object(builder, "options", options))
        undo.enter_context(patch.object(builder, "create_assert", _assert))
        undo.enter_context(patch.object(builder, "cast_impl", _cast))
        undo.enter_context(patch.object(builder, "create_splat", _splat))
        undo.enter_context(patch.object(engine.ReduceOps, "generic_reduce", _reduce_by_halves))
        undo.enter_context(patch.object(tl.tensor, "__index__", _as_int))
        yield


def _call_as_python(function: JITFunction, *args: object, **kwargs: object) -> Any:
    return function.fn(*args, **kwargs)


def _assert(condition: engine.TensorHandle, message: str) -> None:
    if not condition.data.all():
        raise KernelError(message)


def _as_int(scalar: tl.tensor) -> int:
    """For `range`. Triton 3.6 converts in a way that newer NumPy refuses."""
    return int(scalar.handle.data.item())


def _block(data: numpy.ndarray, dtype: tl.dtype, shape: Sequence[int] = ()) -> Any:
    return tl.tensor(engine.TensorHandle(data, dtype), tl.block_type(dtype, list(shape)) if shape else dtype)


def _cast(source: engine.TensorHandle, target: tl.dtype) -> Any:
    """The interpreter's own casts cut a float32 down to bfloat16, where a GPU rounds to the nearest."""
    if source.dtype.scalar == tl.bfloat16 and target.scalar == tl.float32:
        return engine.TensorHandle((source.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)
    if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
        bits = source.data.view(numpy.uint32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return engine.TensorHandle(
            numpy.where(numpy.isnan(source.data), 0x7FFF, nearest_even).astype(numpy.uint16), tl.bfloat16
        )
    return engine.InterpreterBuilder.cast_impl(engine.interpreter_builder, source, target)


def _splat(block_type: tl.block_type, scalar: engine.TensorHandle) -> Any:
    """The interpreter labels a comparison with its operands' type, and would broadcast it as that."""
    dtype = tl.int1 if scalar.data.dtype == bool else scalar.dtype.scalar
    return engine.TensorHandle(numpy.full(block_type.shape, scalar.data.flat[0], scalar.data.dtype), dtype)


def _reduce_by_halves(reduction: engine.ReduceOps, operands: Sequence[tl.tensor]) -> list[Any]:
    """`tl.reduce` as a tree, as on a GPU. The interpreter's own calls the combining function once for each element."""
    (operand,) = operands
    data = operand.handle.data.ravel() if reduction.axis is None else operand.handle.data
    axis = reduction.axis or 0
    while data.shape[axis] > 1:
        halves = [_block(half, operand.dtype, half.shape) for half in numpy.split(data, 2, axis)]
        data = reduction.combine_fn.fn(*halves).handle.data
    return [_block(data, operand.dtype, data.shape if reduction.keep_dims else ())]


def _elementwise(function: Callable[..., numpy.ndarray]) -> Callable[..., Any]:
    def apply(*operands: tl.tensor) -> Any:
        data = function(*(operand.handle.data for operand in operands))
        return _block(data, operands[0].dtype, data.shape if any(operand.shape for operand in operands) else ())

    return apply


def _erf(data: numpy.ndarray) -> numpy.ndarray:
    return torch.from_numpy(data.copy()).erf().numpy()


# NVIDIA's library is bitcode for a GPU, which the interpreter cannot call.
_SPELLINGS = {"erf": _erf, "pow": numpy.power, "atan2": numpy.arctan2}
_LIBDEVICE = SimpleNamespace(
    **{op: _elementwise(_SPELLINGS.get(op) or getattr(numpy, op)) for op in (*LIBDEVICE, "rint")}
)
