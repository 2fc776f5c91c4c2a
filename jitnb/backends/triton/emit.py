"""Writes a kernel as a module of Triton source. Triton itself is not needed for this.

This file gives each function its outline: which program takes which block, and the loops. `body.py` fills it in.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from jitnb.backends.triton import primitives
from jitnb.backends.triton.body import TritonBody
from jitnb.backends.triton.source import BLOCK_FIELDS, Function, KernelSource
from jitnb.backends.triton.tiling import GridLayout
from jitnb.loops.ir import Buffer, Kernel, Load, Reduce, all_values, values_in
from jitnb.loops.passes import Pass, passes_of, reachable
from jitnb.loops.sizes import points_of
from jitnb.loops.values import identity


def emit(kernel: Kernel, layout: GridLayout) -> KernelSource:
    return _Module(kernel, layout).source()


class _Module:
    def __init__(self, kernel: Kernel, layout: GridLayout) -> None:
        self.kernel, self.layout = kernel, layout
        values = values_in(kernel)
        loaded = dict.fromkeys(value.buffer for value in values if isinstance(value, Load))
        stored = dict.fromkeys(store.buffer for store in kernel.stores)
        self.read = set(loaded)
        self.partials: dict[Reduce, Buffer] = {}
        if layout.style == "split":
            rows = points_of(layout.x)
            self.partials = {
                v: Buffer("partial", v.dtype, rows, torch.device("meta")) for v in values if isinstance(v, Reduce)
            }
        self.buffer_names = {
            **{buffer: f"in{n}" for n, buffer in enumerate(b for b in loaded if b not in stored)},
            **{buffer: f"out{n}" for n, buffer in enumerate(stored)},
            **{buffer: f"partial{n}" for n, buffer in enumerate(self.partials.values())},
        }
        words = re.findall(r"[A-Za-z][A-Za-z0-9]*", kernel.name)
        self.name = "_".join(["fused", *(word for word in words if word != "fused")])
        self.functions: list[Function] = []
        self.definitions: list[str] = []

    def source(self) -> KernelSource:
        if self.layout.style in ("pointwise", "persistent"):
            self._single_block()
        elif self.layout.style == "looped":
            self._looped()
        else:
            self._split()
        code = "\n".join(self.definitions)
        helpers = [text for name, text in primitives.HELPERS.items() if re.search(rf"(?<![.\w]){name}\b", code)]
        imports = "import triton\nimport triton.language as tl"
        imports += "\nfrom triton.language.extra import libdevice" if "libdevice." in code else ""
        text = "\n\n\n@triton.jit\n".join([imports, *helpers, *self.definitions]) + "\n"
        return KernelSource(text, tuple(self.functions), tuple(self.partials.values()), bool(self.kernel.checks))

    # The three outlines

    def _single_block(self) -> None:
        with self._function(self.name) as body:
            if "r" in body.groups:
                body.define_group("r", body.lanes("r"))
            body.perform(Pass([], list(self.kernel.stores), list(self.kernel.checks)), self.read)

    def _looped(self) -> None:
        passes, ending = passes_of(self.kernel)
        with self._function(self.name) as body:
            for work in passes:
                for reduction, accumulator in self._walk(body, work, "0", "R_BLOCK").items():
                    body.names[reduction] = body.assign("v", body.reduce_lanes(reduction, accumulator))
            body.perform(ending, self.read)

    def _split(self) -> None:
        passes, ending = passes_of(self.kernel)
        for number, work in enumerate(passes):
            with self._function(f"{self.name}_pass{number + 1}", is_split=True) as body:
                self._gather_partials(body, work)
                for reduction, accumulator in self._walk(body, work, "split * R_BLOCK", "SPLITS * R_BLOCK").items():
                    part = body.assign("v", body.reduce_lanes(reduction, accumulator))
                    address, mask = self._partial(body, reduction, "split")
                    body.line(f"tl.store({address}, {part}{mask})")
        if ending.stores or ending.checks:
            with self._function(f"{self.name}_finish") as body:
                self._gather_partials(body, ending)
                body.perform(ending, self.read)

    # Their parts

    def _walk(self, body: TritonBody, work: Pass, first: str, step: str) -> dict[Reduce, str]:
        """One loop along the row. Each lane has an accumulator of its own, which also keeps long sums accurate."""
        along = frozenset(self.kernel.reduction_axes)
        body.compute([value for value in all_values(work.roots, body.names) if value.axes.isdisjoint(along)])
        accumulators = {}
        for reduction in work.reduces:
            start = primitives.number(identity(reduction.op, reduction.dtype), reduction.dtype)
            shape = body.shape(body.dimensions_of(reduction.axes | along))
            accumulators[reduction] = body.assign(
                "acc", f"tl.full({shape}, {start}, {primitives.type_of(reduction.dtype)})"
            )
        with body.loop(f"for start in range({first}, {body.loop_bound('r')}, {step}):"):
            body.define_group("r", f"start + {body.lanes('r')}")
            body.perform(work, self.read)
            for reduction, name in accumulators.items():
                update = primitives.combined(reduction.op, reduction.dtype, name, body.names[reduction.value])
                body.line(f"{name} = tl.where(r_mask, {update}, {name})")
        return accumulators

    def _partial(self, body: TritonBody, reduction: Reduce, split: str) -> tuple[str, str]:
        """The address and the mask argument of a split's partial result."""
        pointer = body.pointer(self.partials[reduction])
        if body.dimensions_of(reduction.axes):
            return f"{pointer} + (x * SPLITS + {split})", ", x_mask"
        return f"{pointer} + {split}", ""

    def _gather_partials(self, body: TritonBody, work: Pass) -> None:
        """Finish the earlier passes' reductions that `work` needs. Every program does, which saves a launch."""
        needed = reachable(work.roots, lambda value: isinstance(value, Reduce))
        for reduction in (value for value in needed if isinstance(value, Reduce)):
            address, mask = self._partial(body, reduction, body.lanes("r", "SPLITS"))
            body.names[reduction] = body.assign(
                "v", body.reduce_lanes(reduction, body.assign("v", f"tl.load({address}{mask})"))
            )

    @contextmanager
    def _function(self, name: str, is_split: bool = False) -> Iterator[TritonBody]:
        body = TritonBody(self.kernel, self.layout, self.buffer_names)
        # The grid has one dimension, since CUDA limits the others to 65535 programs.
        program = "tl.program_id(0)" + (".to(tl.int64)" if self.layout.wide else "")
        if is_split:
            body.line(f"split = {program} % SPLITS")
            program += " // SPLITS"
        if "y" in body.groups:
            body.line(f"across = ({body.extent('x')} + X_BLOCK - 1) // X_BLOCK")
            body.define_group("y", f"{program} // across * Y_BLOCK + {body.lanes('y')}")
            program += " % across"
        if "x" in body.groups:
            body.define_group("x", f"{program} * X_BLOCK + {body.lanes('x')}")
        if "s" in body.groups:
            with body.loop(f"for step in range({body.loop_bound('s')}):"):
                body.define_group("s", f"tl.cast(step, {body.index_type})")
                yield body
        else:
            yield body

        body.define_axes()
        code = "\n".join(body.lines)
        pointers = {buffer: text for buffer, text in self.buffer_names.items() if buffer in body.pointers}
        constants = tuple(constant for constant in BLOCK_FIELDS if constant in code)
        parameters = [*pointers.values(), *body.integers.values()]
        parameters += [f"{text}: tl.float64" for text in body.floats.values()]
        parameters += [f"{constant}: tl.constexpr" for constant in constants]
        self.definitions.append(body.source(name, parameters).rstrip())
        self.functions.append(Function(name, pointers, body.integers, body.floats, constants, is_split))
