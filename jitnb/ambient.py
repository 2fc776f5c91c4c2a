"""State that PyTorch keeps for each type of device: autocast and the random generators.

Also the level of forward-mode differentiation that a graph opens.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.autograd import forward_ad

from jitnb.torch_private import is_any_autocast_enabled

_ACCELERATOR = torch.accelerator.current_accelerator()  # the one that this torch was built for; it may be absent
DEVICE_TYPES = tuple(dict.fromkeys(["cpu", "cuda", "xpu", "mps", _ACCELERATOR.type if _ACCELERATOR else "cpu"]))


def is_autocast_on() -> bool:
    """Whether it is on for any type of device. PyTorch's own test leaves out MPS."""
    return is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


_IN_DUAL_LEVEL: set[int] = set()  # the thread whose trace or graph has opened torch's one level


def has_dual_level() -> bool:
    return threading.get_ident() in _IN_DUAL_LEVEL


def enter_dual_level() -> torch.Tensor:
    """A node of a captured graph, as is `exit_dual_level`. Like any other, each gives a tensor."""
    forward_ad.enter_dual_level()
    _IN_DUAL_LEVEL.add(threading.get_ident())
    return torch.empty(0)


def exit_dual_level() -> torch.Tensor:
    close_dual_level()
    return torch.empty(0)


def close_dual_level() -> None:
    """For a trace or graph that may have been cut short inside the level."""
    if has_dual_level():
        _IN_DUAL_LEVEL.clear()
        forward_ad.exit_dual_level()


@dataclass(frozen=True)
class AutocastState:
    settings: tuple[tuple[str, bool, torch.dtype], ...]  # a type of device, whether autocast is on, and its dtype

    @classmethod
    def save(cls) -> AutocastState:
        return cls(tuple((on, torch.is_autocast_enabled(on), torch.get_autocast_dtype(on)) for on in DEVICE_TYPES))

    def restore(self) -> None:
        for device_type, is_enabled, dtype in self.settings:
            torch.set_autocast_enabled(device_type, is_enabled)
            torch.set_autocast_dtype(device_type, dtype)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """As a `torch.autocast` block, for all devices at once. The outermost block drops the cached casts."""
        before = self.save()
        self.restore()
        torch.autocast_increment_nesting()
        try:
            yield
        finally:
            leave_autocast()
            before.restore()


def leave_autocast() -> None:
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()


@dataclass(frozen=True)
class RandomState:
    states: tuple[tuple[torch.device, torch.Tensor], ...]

    @classmethod
    def save(cls, devices: Iterable[torch.device] | None = None) -> RandomState:
        """The default generators of `devices`, or else of every device that is in use."""
        return cls(tuple((on, _random_state(on)) for on in (_devices_in_use() if devices is None else devices)))

    def restore(self) -> None:
        for device, state in self.states:
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Draw from this state, and then put the generators back as they were."""
        before = self.save(device for device, _ in self.states)
        self.restore()
        try:
            yield
        finally:
            before.restore()


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _devices_in_use() -> Iterator[torch.device]:
    yield torch.device("cpu")
    if _ACCELERATOR:
        module = torch.get_device_module(_ACCELERATOR)
        # Asking for a state would start a device that starts lazily. MPS does not, and has no `is_initialized`.
        if getattr(module, "is_initialized", module.is_available)():
            yield from (torch.device(_ACCELERATOR.type, index) for index in range(module.device_count()))
