"""The ambient state that changes what an operator does: grad mode, autocast, the default dtype, and other modes.

A trace changes no real mode. It keeps its own copy, puts it in force around each fake operation, and reports what
it read, what the graph must switch, and what the segment leaves changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from jitnb import torch_private as private
from jitnb.ambient import DEVICE_TYPES, is_autocast_on, leave_autocast
from jitnb.recording.refusal import Refusal
from jitnb.torch_private import Arguments, forward_ad_level


@dataclass(frozen=True)
class Setting:
    """`getter(*arguments)` reads it, and `setter(*arguments, value)` changes it."""

    name: str
    getter: Callable[..., Any]
    setter: Any = None
    arguments: tuple[str, ...] = ()

    def read(self) -> Any:
        return self.getter(*self.arguments)

    def write(self, value: object) -> None:
        self.setter(*self.arguments, value)


def autocast_enabled(device: str = "cuda") -> Setting:
    return Setting(f"autocast on {device}", torch.is_autocast_enabled, torch.set_autocast_enabled, (device,))


def autocast_dtype(device: str) -> Setting:
    return Setting(f"the autocast dtype on {device}", torch.get_autocast_dtype, torch.set_autocast_dtype, (device,))


def foreign_mode() -> str:
    """What is active that would have to see each operator, and so rules out a graph; empty if nothing is."""
    if private.are_functorch_transforms_active():
        return "a torch.func transform"
    if private.count_dispatch_modes():
        return "a torch dispatch mode"
    if any(type(mode) is not private.DeviceContext for mode in private.function_modes()):
        return "a torch function mode"
    if forward_ad_level(forward_ad) >= 0:
        return "forward-mode differentiation"
    if torch.is_anomaly_enabled():  # it must name the user's operator, and the line that called it
        return "anomaly detection"
    if private.is_fx_symbolic_tracing():
        return "torch.fx tracing"
    return "torch.jit.trace" if private.is_jit_tracing() else ""


# All false, with no forward-mode level open, means no foreign mode.
FOREIGN_TESTS = (
    private.are_functorch_transforms_active,
    private.count_dispatch_modes,
    private.count_function_modes,
    private.is_jit_tracing,
    private.is_fx_symbolic_tracing,
    torch.is_anomaly_enabled,
)


def default_device() -> str:
    devices = [mode.device for mode in private.function_modes() if type(mode) is private.DeviceContext]
    return str(devices[-1]) if devices else "cpu"


GRAD = Setting("grad mode", torch.is_grad_enabled, private.set_grad_enabled)
INFERENCE = Setting("inference mode", torch.is_inference_mode_enabled)
DEFAULT_DTYPE = Setting("the default dtype", torch.get_default_dtype)
ANY_AUTOCAST = Setting("autocast", is_autocast_on)
AUTOCAST_CACHE = Setting("the autocast cache", torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled)
DEFAULT_DEVICE = Setting("the default device", default_device)
ATTENTION_KERNELS = [
    Setting(f"the {name} attention kernel", getattr(torch.backends.cuda, f"{name}_sdp_enabled"))
    for name in ("flash", "math", "mem_efficient", "cudnn")
]
# Each library lays out the result of a convolution in its own way.
CONVOLUTION_KERNELS = [
    Setting("oneDNN", private.is_onednn_enabled),
    Setting("NNPACK", private.is_nnpack_enabled),
    Setting("cuDNN", private.is_cudnn_enabled),
]

# A function that reads or changes a mode -> the setting, given the arguments that select it.
GETTERS: dict[Any, Callable[..., Setting]] = {
    torch.is_grad_enabled: lambda: GRAD,
    torch.is_inference_mode_enabled: lambda: INFERENCE,
    torch.get_default_dtype: lambda: DEFAULT_DTYPE,
    torch.is_autocast_cache_enabled: lambda: AUTOCAST_CACHE,
    torch.is_autocast_enabled: autocast_enabled,
    torch.get_autocast_dtype: autocast_dtype,
    torch.is_autocast_cpu_enabled: lambda: autocast_enabled("cpu"),
    torch.get_autocast_cpu_dtype: lambda: autocast_dtype("cpu"),
    torch.get_autocast_gpu_dtype: lambda: autocast_dtype("cuda"),
    **{
        getter: lambda getter=getter: Setting(f"{getter.__name__}()", getter)
        for getter in (
            torch.get_default_device,
            torch.are_deterministic_algorithms_enabled,
            torch.is_anomaly_enabled,
            torch.get_float32_matmul_precision,
            torch.get_num_threads,
            private.is_cudnn_enabled,
            private.is_onednn_enabled,
            private.is_function_mode_enabled,
            private.is_torch_function_enabled,
            private.count_dispatch_modes,
            private.count_function_modes,
        )
    },
}
SETTERS: dict[Any, Callable[..., Setting]] = {
    private.set_grad_enabled: lambda: GRAD,
    torch.set_autocast_cache_enabled: lambda: AUTOCAST_CACHE,
    torch.set_autocast_enabled: autocast_enabled,
    torch.set_autocast_dtype: autocast_dtype,
}
NESTING = {torch.autocast_increment_nesting: 1, torch.autocast_decrement_nesting: -1}
FUNCTIONS = {*GETTERS, *SETTERS, *NESTING, torch.clear_autocast_cache, private.is_any_autocast_enabled}


def _setting(select: Callable[..., Setting], arguments: Arguments) -> Setting:
    try:
        setting = select(*arguments)
        setting.read()
    except (TypeError, RuntimeError) as error:  # the user's arguments select none
        raise Refusal("raises", f"{type(error).__name__}: {error}") from None
    return setting


class Modes:
    def __init__(self) -> None:
        self.foreign = foreign_mode()
        self.is_consulted = False  # whether anything has depended on the modes
        self.assumed: dict[Setting, Any] = {}  # values at the segment's start, to be guarded
        self.changed: dict[Setting, Any] = {}  # values that the traced code has set
        self.grad_mode_uses = 0  # how often the traced code has read or set it
        self.has_had_grad = GRAD.read()  # whether grad mode has been on at any time
        self.nesting = 0  # autocast blocks entered, less those left
        self._in_graph: dict[Setting, Any] = {}  # values that the graph has set
        self._starts_in_autocast = ANY_AUTOCAST.read()

    def get(self, setting: Setting) -> Any:
        if setting in self.changed:
            return self.changed[setting]
        return self.assumed.setdefault(setting, setting.read())

    def autocast_devices(self) -> list[str]:
        self.consult()
        devices = DEVICE_TYPES if self._starts_in_autocast else ()
        enabled = [device for device in devices if self.get(autocast_enabled(device))]
        return enabled + [device for device in DEVICE_TYPES if self.changed.get(autocast_enabled(device))]

    def call(self, function: object, args: Arguments) -> Any:
        """The effect of one of `FUNCTIONS`."""
        self.grad_mode_uses += function in (GRAD.getter, GRAD.setter)
        if function in GETTERS:
            return self.get(_setting(GETTERS[function], args))
        if function is private.is_any_autocast_enabled:
            return any(device != "mps" for device in self.autocast_devices())  # as PyTorch answers
        if function in SETTERS:
            setting = _setting(SETTERS[function], args[:-1])
            if not args or type(args[-1]) is not type(setting.read()):
                raise Refusal("raises", f"{setting.name} is given a value of another type")
            self.changed[setting] = args[-1]
            self.has_had_grad |= setting is GRAD and args[-1]
        elif function in NESTING:
            self.nesting += NESTING[function]
            return 1  # only ever compared with 0, to clear the cache, which `leave_autocast` sees to
        return None

    def consult(self) -> None:
        """Assume every setting that an operator may depend on."""
        if self.is_consulted:
            return
        self.is_consulted = True
        settings = [GRAD, INFERENCE, DEFAULT_DTYPE]
        if self._starts_in_autocast:
            settings += map(autocast_enabled, DEVICE_TYPES)
            settings += [autocast_dtype(device) for device in DEVICE_TYPES if torch.is_autocast_enabled(device)]
        else:
            settings.append(ANY_AUTOCAST)
        if private.count_function_modes():
            settings.append(DEFAULT_DEVICE)
        self.assumed.update({setting: setting.read() for setting in settings})

    @contextmanager
    def in_force(self) -> Iterator[None]:
        wanted = self.changed
        if wanted or self._starts_in_autocast:
            wanted = {**wanted, AUTOCAST_CACHE: False}  # it is global, and must not be left holding fakes
        before = {setting: setting.read() for setting in wanted}
        try:
            for setting, value in wanted.items():
                setting.write(value)
            yield
        finally:
            for setting, value in before.items():
                setting.write(value)

    def switches(self, wanted: dict[Setting, object]) -> list[tuple[Any, tuple[Any, ...]]]:
        """The calls that bring the graph's modes to `wanted`; what that leaves out returns to how it started."""
        calls: list[tuple[Any, tuple[Any, ...]]] = []
        for setting in {**self._in_graph, **wanted}:
            if setting is AUTOCAST_CACHE:
                continue
            initial = self.assumed.setdefault(setting, setting.read())
            value = wanted.get(setting, initial)
            if value != self._in_graph.get(setting, initial):
                self._in_graph[setting] = value
                calls.append((setting.setter, (*setting.arguments, value)))
                if setting.setter is torch.set_autocast_enabled and not value:
                    calls.append((torch.clear_autocast_cache, ()))
        return calls

    @contextmanager
    def nested(self, settings: Mapping[Setting, object]) -> Iterator[dict[Setting, Any]]:
        """Trace a subgraph, which will be called in the present modes but for `settings`. Yields those modes."""
        outer = self.changed, self._in_graph
        start = {**self.changed, **settings}
        self.changed, self._in_graph = dict(start), dict(start)
        try:
            yield start
        finally:
            self.changed, self._in_graph = outer

    def left_changed(self) -> list[tuple[Any, tuple[Any, ...]]]:
        """The calls that bring the real modes from the segment's start to its end."""
        nest = torch.autocast_increment_nesting if self.nesting > 0 else leave_autocast
        return [(nest, ())] * abs(self.nesting) + [
            (setting.setter, (*setting.arguments, value))
            for setting, value in self.changed.items()
            if self.assumed.get(setting) != value
        ]
