"""Records a launch of the user's own Triton kernel as a node of the graph. Triton is not imported here.

The node is a pure operator: it runs the kernel on copies of the tensors that it writes, and returns those, which
`copy_` nodes then put in place. So later stages treat it as any other library call.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from jitnb.journal.origin import Origin
from jitnb.recording.refusal import Refusal
from jitnb.recording.triton_writes import written_parameters
from jitnb.torch_private import SYMBOLIC, Arguments, Keywords, storage_id

if TYPE_CHECKING:
    from jitnb.recording.recorder import Recorder

Grid = Sequence[int]  # one to three sizes
TritonKernel = Any  # a `JITFunction`, or an autotuner or heuristics around one


def grids_of(kernel: TritonKernel, grid: Grid | Callable[[Keywords], Grid], arguments: Keywords) -> list[Grid]:
    """The grid for each configuration, since an autotuner chooses among them only when it runs.

    Capture interprets this function, so the user's grid function is traced and guarded like any other code.
    """
    if not callable(grid):
        return [grid]
    if hasattr(kernel, "configs"):
        return [one for config in kernel.configs for one in grids_of(kernel.fn, grid, {**arguments, **config.kwargs})]
    if hasattr(kernel, "values"):  # `triton.heuristics`
        for name, rule in kernel.values.items():
            arguments = {**arguments, name: rule(arguments)}
        return grids_of(kernel.fn, grid, arguments)
    defaults = dict(zip(kernel.arg_names[::-1], (kernel.fn.__defaults__ or ())[::-1]))
    return [grid({**defaults, **arguments})]


def _launch(kernel: TritonKernel, grids: Sequence[Grid], arguments: Keywords) -> None:
    def chosen(meta: Keywords) -> Grid:
        choices = zip(_configurations(kernel), grids)
        return next(grid for settings, grid in choices if all(meta[name] == settings[name] for name in settings))

    # An autotuner's pruning functions find only the positional arguments by name.
    positional = list(itertools.takewhile(arguments.__contains__, kernel.arg_names))
    keywords = {name: value for name, value in arguments.items() if name not in positional}
    kernel[grids[0] if len(grids) == 1 else chosen](*map(arguments.get, positional), **keywords)


def _configurations(kernel: TritonKernel) -> list[dict[str, Any]]:
    if inspect.isfunction(kernel):
        return [{}]
    own = [config.kwargs for config in kernel.configs] if hasattr(kernel, "configs") else [{}]
    return [outer | inner for outer in own for inner in _configurations(kernel.fn)]


@dataclass(frozen=True)
class _Site:
    """All that is constant about a launch. The operator's numbers are those named here, then the grids' sizes."""

    kernel: TritonKernel
    tensors: tuple[tuple[str, int], ...]  # parameter -> its place among the operator's tensors
    numbers: tuple[str, ...]
    constants: tuple[tuple[str, type, Any], ...]
    grid_ranks: tuple[int, ...]
    written: tuple[int, ...]
    uninitialised: tuple[int, ...]  # those of `written` whose contents need no copying

    def __hash__(self) -> int:
        return id(self.kernel)  # Triton would hash the kernel's source, and that of all it calls


def record_launch(
    recorder: Recorder, kernel: TritonKernel, grids: Sequence[Grid], arguments: Keywords, origin: Origin
) -> None:
    function = _python_function(kernel)
    parameters = inspect.signature(function).parameters
    tensors: dict[int, torch.Tensor] = {}
    places, numbers, constants = {}, {}, {}
    for name, value in arguments.items():
        is_constexpr = name not in parameters or "constexpr" in str(parameters[name].annotation)
        if isinstance(value, torch.Tensor):
            tensors[id(value)] = value
            places[name] = list(tensors).index(id(value))
        elif isinstance(value, SYMBOLIC) and not is_constexpr and not isinstance(value, torch.SymBool):
            numbers[name] = value
        else:
            constants[name] = recorder.specialize(value)

    fakes = list(tensors.values())
    written = sorted({places[name] for name in written_parameters(function) if name in places})
    _check_memory(function.__name__, fakes, written)
    site = _Site(
        kernel,
        tuple(places.items()),
        tuple(numbers),
        tuple((name, type(value), value) for name, value in constants.items()),
        tuple(len(grid) for grid in grids),
        tuple(written),
        tuple(place for place in written if recorder.is_uninitialised(fakes[place])),
    )
    # Autograd sees nothing of what a Triton kernel does.
    plain = [recorder.call(torch.Tensor.detach, (fake,), {}, origin) if fake.requires_grad else fake for fake in fakes]
    for place in written[1:]:  # if a write is refused, that must be known before any other is in the graph
        recorder.call(torch.Tensor.copy_, (plain[place], plain[place]), {}, origin)
    sizes = [size for grid in grids for size in grid]
    results = recorder.call(_operator(site), (plain, [*numbers.values(), *sizes]), {}, origin)
    for place, result in zip(written, results):
        recorder.call(torch.Tensor.copy_, (plain[place], result), {}, origin)


def _python_function(kernel: TritonKernel) -> Any:
    while not inspect.isfunction(kernel):
        configs = getattr(kernel, "configs", ())
        hooks = [getattr(kernel, name, None) for name in ("pre_run_hooks", "user_defined_pre_hook", "reset_to_zero")]
        if any(hooks) or any(config.pre_hook for config in configs):
            raise Refusal("unsupported_operator", "a Triton kernel has hooks, which may write to any argument")
        kernel = kernel.fn
    return kernel


def _check_memory(name: str, fakes: list[torch.Tensor], written: list[int]) -> None:
    """A pointer reaches all of its storage, while a graph only knows the elements of the view."""
    if not written:
        raise Refusal("unsupported_operator", f"the Triton kernel {name} writes to no tensor")
    for place, fake in enumerate(fakes):
        if fake.storage_offset() != 0 or fake.untyped_storage().nbytes() != fake.numel() * fake.element_size():
            raise Refusal("tensor_identity", f"the Triton kernel {name} is given a part of a larger tensor")
        if place in written and sum(storage_id(other) == storage_id(fake) for other in fakes) > 1:
            raise Refusal("shared_memory", f"the Triton kernel {name} is given two views of what it writes")


@functools.cache  # PyTorch never forgets an operator, so neither does this
def _operator(site: _Site) -> Any:
    def run(tensors: Sequence[torch.Tensor], numbers: Arguments) -> list[torch.Tensor]:
        tensors, values = list(tensors), iter(numbers)
        for place in site.written:
            copy = torch.empty_like if place in site.uninitialised else torch.clone
            tensors[place] = copy(tensors[place])
        arguments = {name: tensors[place] for name, place in site.tensors} | dict(zip(site.numbers, values))
        grids = [tuple(itertools.islice(values, rank)) for rank in site.grid_ranks]
        _launch(site.kernel, grids, arguments | {name: value for name, _, value in site.constants})
        return [tensors[place] for place in site.written]

    stem = re.sub(r"\W|^_+", "", _python_function(site.kernel).__name__, flags=re.ASCII) or "kernel"
    name = f"{stem}_triton{_operator.cache_info().currsize}"
    schema = "(Tensor[] tensors, Scalar[] numbers) -> Tensor[]"
    torch.library.define(f"jitnb::{name}", schema)
    torch.library.impl(f"jitnb::{name}", "default", run)
    torch.library.register_fake(
        f"jitnb::{name}", lambda tensors, _: [torch.empty_like(tensors[n]) for n in site.written]
    )
    return getattr(torch.ops.jitnb, name).default
