"""Describes all that a compile depends on. The hash of the description is the key of the result.

A description is a table of rows too, but it is only hashed. An entry's rows continue it, and so refer to the strings,
lists, origins and input tensors of the process that reads them, without holding any of those.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import os
import sys
import types
from importlib import import_module
from typing import Any

import llvmlite
import torch
from torch import fx

from jitnb.ambient import AutocastState
from jitnb.backends import triton
from jitnb.backends.cpu.machine import host_machine
from jitnb.backends.cpu.openmp import find_pool
from jitnb.caching.packing import Packer, Unpackable, package_of
from jitnb.graphs.contracts import CapturedGraph
from jitnb.graphs.notes import value_of
from jitnb.journal.origin import Origin
from jitnb.loading import SOURCE_HASH
from jitnb.options import Options
from jitnb.recording.modes import ATTENTION_KERNELS
from jitnb.torch_private import (
    OpOverload,
    OpOverloadPacket,
    ShapeEnv,
    original_expression,
    python_kernels,
    pytree,
    schema_of,
)

_RULES = "jitnb.loops.rules"  # which a hit does not import
_VARIABLES = ("JITNB_", "TORCH_", "ATEN_", "ONEDNN_", "DNNL_")
_IDLE_VARIABLES = ("JITNB_CACHE_DIR", "JITNB_GRAPH_CACHE", "JITNB_DEBUG_DIR")


def circumstances() -> str:
    """The software, the processor and the settings that are in force. Raises if the user has changed the compiler."""
    if _RULES in sys.modules and not import_module(_RULES).are_as_shipped():
        raise Unpackable("a rule of the user's")
    machine, pool = host_machine(), find_pool()
    software = (
        SOURCE_HASH,
        sys.version,
        torch.__version__,
        torch.version.git_version,
        llvmlite.__version__,
    )
    processor = [sorted(each) if isinstance(each, frozenset) else each for each in vars(machine).values()]
    threads = torch.get_num_threads(), pool and pool.interface
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), AutocastState.save()
    defaults = torch.is_autocast_cache_enabled(), torch.get_default_dtype(), torch.get_default_device()
    flushes_denormals = sys.float_info.min / 2 == 0
    names = sorted(name for name in os.environ if name.startswith(_VARIABLES) and name not in _IDLE_VARIABLES)
    variables = [(name, os.environ[name]) for name in names]
    others = _switches(), flushes_denormals, variables, triton.unavailable_reason()
    return repr((software, processor, threads, modes, defaults, others))


def _switches() -> tuple[object, ...]:
    """The settings by which one of torch's operators chooses the others that it calls."""
    backends, attention, paths = torch.backends, torch.backends.cuda, torch.backends.opt_einsum
    return (
        *(setting.read() for setting in ATTENTION_KERNELS),
        attention.fp16_bf16_reduction_math_sdp_allowed(),
        backends.mha.get_fastpath_enabled(),
        backends.cpu.get_cpu_capability(),
        backends.cudnn.enabled,
        backends.mkldnn.enabled,
        backends.mkldnn.matmul.fp32_precision,
        backends.mkldnn.conv.fp32_precision,
        paths.is_available() and (paths.enabled, paths.strategy),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
    )


def _patches() -> tuple[str, ...]:
    """Those of torch's names that stand for someone else's function. Torch's own shape rules may go through them."""
    homes = (vars(torch), vars(torch.nn.functional), vars(torch.Tensor))
    functions = [
        (name, each) for home in homes for name, each in list(home.items()) if type(each) is types.FunctionType
    ]
    return tuple(name for name, each in functions if package_of(each.__globals__.get("__name__")) != "torch")


def hash_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, check_circular=False).encode()).hexdigest()[:40]


def knowledge_of(environment: ShapeEnv | None) -> tuple[object, ...]:
    """What is known of the sizes that vary."""
    if environment is None:
        return ()
    ranges = tuple((symbol, known.lower, known.upper) for symbol, known in environment.var_to_range.items())
    return ranges, tuple(environment.replacements.items())


class Description(Packer):
    def __init__(self, captured: CapturedGraph, options: Options, environment: ShapeEnv | None) -> None:
        super().__init__()
        # Whether it says all that tracing depends on. It does not if tracing would run code of the user's.
        self.is_complete = not _is_any_traced(frozenset(python_kernels()))
        self.is_complete &= captured.names is not None
        self._is_captured = True
        self._origins: dict[Origin, int] = {}
        self._open: list[object] = []  # the closures that are being described
        self.subject = circumstances(), _patches(), options, captured
        self.pack(self.subject)
        for fake in captured.inputs:
            if isinstance(fake, torch.Tensor):
                self.is_complete &= getattr(fake, "constant", None) is None
                self.pack((fake, fake.is_leaf, fake.is_inference()))
        if environment and environment.var_to_range:
            guards, examples = tuple(guard.expr for guard in environment.guards), environment.backed_var_to_val
            self.pack((import_module("sympy").__version__, knowledge_of(environment), guards, tuple(examples.items())))
        self._is_captured = False

    def with_traced(self, module: fx.GraphModule, environment: ShapeEnv | None) -> Description:
        """Whatever code tracing has run, the ATen graph that it gave determines the rest."""
        longer = self.continued(copy.copy(self))
        longer.pack((module, knowledge_of(environment)))
        return longer

    def key(self) -> str:
        return hash_of(self.rows)

    def _unknown(self, thing: Any) -> int:
        if not self._is_captured and type(thing) is not torch.Tensor:
            return super()._unknown(thing)
        if (parts := _parts_of(thing)) is None:
            self.is_complete = False
            return self._object(thing, "unknown", ())
        for depth, each in enumerate(self._open):
            if each is thing:
                return self._value(thing, "circle", [depth])
        self._open.append(thing)
        position = self._object(thing, "closure", parts)
        self._open.pop()
        return position

    def _tensor(self, tensor: torch.Tensor) -> int:
        return self._unknown(tensor)

    def _operator(self, op: OpOverload | OpOverloadPacket) -> int:
        if str(op).startswith(("aten.", "prim.")):
            return super()._operator(op)
        self.is_complete = False  # its shape rule and its derivative are Python code
        facts = (str(schema_of(op)), str(op.tags)) if isinstance(op, OpOverload) else ()
        return self._object(op, "operator", (str(op), *facts))

    def _dataclass(self, thing: Any) -> int:
        """Of an origin, only the variable's name matters, and which other origins are equal to it."""
        if type(thing) is Origin:
            return self._object(thing, "origin", (thing.variable, self._origins.setdefault(thing, len(self._origins))))
        return super()._dataclass(thing)

    def _value_of(self, node: fx.Node) -> int:
        """The values of a captured graph follow from its inputs, but their layouts may follow from any setting too."""
        if self._is_captured and node.op != "placeholder":
            return self.pack(repr(_layouts(value_of(node))))
        return super()._value_of(node)


class Outline(Description):
    """Equal for graphs from the same lines that differ at most in what is known of the sizes that vary."""

    def __init__(self, whole: Description) -> None:
        *surroundings, options, captured = whole.subject
        super().__init__(captured, options, None)
        self.pack(tuple(surroundings))

    def _symbolic(self, number: torch.SymInt | torch.SymFloat | torch.SymBool) -> int:
        return self._value(number, "symbolic", (type(number), original_expression(number.node)))

    def _dataclass(self, thing: Any) -> int:
        return Packer._dataclass(self, thing)

    def _value_of(self, node: fx.Node) -> int:
        return Packer._value_of(self, node)


def _layouts(value: object) -> object:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        return value.dtype, [each if type(each) is int else each.node.hint for each in (*value.shape, *value.stride())]
    return list(map(_layouts, value)) if isinstance(value, tuple | list) else None


@functools.lru_cache(maxsize=1)
def _is_any_traced(kernels: frozenset[str]) -> bool:
    """Whether tracing would run one of the kernels that were registered from Python, such as "aten/sin/Autograd"."""
    untraced = "/Meta", "/CUDA", "/MPS", "/XPU"  # PyTorch registers some of these itself
    return any(name.startswith("aten/") and not name.endswith(untraced) for name in kernels)


def _parts_of(thing: Any) -> tuple[object, ...] | None:
    """What determines one of the functions that recording makes for a transform or a custom autograd function."""
    if type(thing) is types.FunctionType and package_of(thing.__globals__.get("__name__")) in ("jitnb", "torch"):
        code, cells = thing.__code__, thing.__closure__ or ()
        names = thing.__globals__["__name__"], code.co_qualname, code.co_firstlineno, thing.__name__
        return *names, thing.__defaults__, thing.__kwdefaults__, *(cell.cell_contents for cell in cells)
    if isinstance(thing, type) and thing.__bases__ == (torch.autograd.Function,):
        methods = [(name, each.__func__) for name, each in vars(thing).items() if isinstance(each, staticmethod)]
        is_ours = dict(methods).keys() == {"forward", "backward"}
        return (thing.__name__, *methods) if is_ours else None
    if isinstance(thing, pytree.TreeSpec):
        return thing.type, thing.context, *thing.children()
    if type(thing).__module__.startswith("jitnb.recording.") and hasattr(thing, "__dict__"):
        return type(thing), vars(thing)
    return None
