"""Autocast and random state on every type of device. PyTorch's autocast flags can be set without the device."""

import types
from contextlib import contextmanager

import pytest
import torch

from jitnb import ambient
from tests.recording.compiling import compile, facts


@contextmanager
def autocast_flag(device_type):
    torch.set_autocast_enabled(device_type, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, False)


@pytest.mark.parametrize("device_type", ambient.DEVICE_TYPES)
@pytest.mark.parametrize("starts_inside", [False, True])
def test_a_graph_is_not_reused_across_autocast(device_type, starts_inside):
    compiled = compile(lambda x: x + 1)
    for is_inside in (starts_inside, not starts_inside) * 2:
        with autocast_flag(device_type):
            torch.set_autocast_enabled(device_type, is_inside)
            compiled(torch.ones(2))
    assert len(facts(compiled)["recompiles"]) == 1


@pytest.mark.parametrize("device_type", ambient.DEVICE_TYPES)
def test_a_graph_that_raises_leaves_autocast_as_it_was(device_type):
    def pick(x, index):
        with autocast_flag(device_type):
            return x[index] * 2

    compiled = compile(pick)
    compiled(torch.ones(2), torch.tensor([0]))
    before = ambient.AutocastState.save()
    with pytest.raises(IndexError):
        compiled(torch.ones(2), torch.tensor([5]))
    assert ambient.AutocastState.save() == before and facts(compiled)["graphs"]


def test_autocast_state_is_put_in_force_and_back():
    with autocast_flag("mps"):
        state = ambient.AutocastState.save()
    with state.in_force():
        assert ambient.is_autocast_on()
    assert not ambient.is_autocast_on()


def test_a_redo_restores_the_accelerators_generator(monkeypatch):
    restored = []
    module = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_rng_state=lambda device: "before",
        set_rng_state=lambda state, device: restored.append((state, str(device))),
    )
    compiled = compile(lambda x, index: (x + torch.rand(2))[index])
    compiled(torch.ones(2), torch.tensor([0]))
    monkeypatch.setattr(ambient, "_ACCELERATOR", torch.device("mps"))
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    with pytest.raises(IndexError):
        compiled(torch.ones(2), torch.tensor([5]))
    assert restored == [("before", "mps:0")]
