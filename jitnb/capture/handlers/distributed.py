"""Training in several processes. What talks to the others is left to torch, and runs between graphs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from jitnb.capture import limits
from jitnb.capture.breaks import Break
from jitnb.capture.handlers import attributes, regions
from jitnb.capture.handlers.table import handles
from jitnb.capture.markers import RegionSettings
from jitnb.capture.tracing.values import Lazy, Object, Traced
from jitnb.torch_private import SHARDING_HOOKS, forward_hooks, running_replica

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

_DDP = "torch.nn.parallel.distributed.DistributedDataParallel"
_COLLECTIVE = "torch.distributed.c10d_logger._exception_logger.<locals>.wrapper"  # of `all_reduce` and its like


@handles(f"{_DDP}._pre_forward", f"{_DDP}._post_forward", _COLLECTIVE)
def _communicate(t: Tracer, /, *args: Traced, **kwargs: Traced) -> None:
    raise Break("distributed")


@handles(f"{_DDP}._run_ddp_forward")
def _run_replica(t: Tracer, wrapper: Traced, /, *args: Traced, **kwargs: Traced) -> Any:
    return t.call(attributes.get_attribute(t, wrapper, "module"), *args, **kwargs)


@handles(*SHARDING_HOOKS)
def _gather_or_release_parameters(t: Tracer, /, *args: Traced, **kwargs: Traced) -> None:
    t.frames[-1].is_forward = True  # the module's `__call__` goes on to its `forward`, which is to be traced
    raise Break("distributed", "fully_shard")


def share_sharded_block(t: Tracer, module: Object, path: str) -> None:
    """A block under `fully_shard` has a graph of its own in any case, so the layers may as well share it."""
    hooks = forward_hooks(module.real).values() if module.real is not None else ()
    if any(getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.") for hook in hooks):
        regions.leave_for_region(t, module.kind.__qualname__, RegionSettings(), path)


def divide_replica(t: Tracer, module: Object, path: str) -> None:
    """Under DDP, make regions of a large model's parts, so that one's gradients are sent while the next is computed.

    A graph hands over all its gradients at once. This only chooses between two ways of getting the same result, so
    what it looks at needs no guard.
    """
    owners = (each.slots[0].real for each in reversed(t.frames) if type(each.slots[0]) in (Lazy, Object))
    callers = [each for each in owners if issubclass(type(each), nn.Module) and each is not module.real]
    replica = next((each for each in callers if isinstance(each, DistributedDataParallel)), running_replica())
    if replica is None or module.real is None or not callers or not torch.is_grad_enabled():
        return
    whole, first_bucket = _gradient_bytes(replica), min(replica.bucket_bytes_cap, limits.FIRST_BUCKET_BYTES)
    largest = min(whole // 2, replica.bucket_bytes_cap * limits.BUCKETS_IN_A_PART)
    if whole > first_bucket and _gradient_bytes(callers[0]) > largest:
        own, is_divisible = _gradient_bytes(module.real), any(map(_gradient_bytes, nn.Module.children(module.real)))
        if own * limits.PARTS_IN_A_BUCKET >= first_bucket and (own <= largest or not is_divisible):
            regions.leave_for_region(t, module.kind.__qualname__, RegionSettings(), path)


def _gradient_bytes(module: nn.Module) -> int:
    parameters = regions.parameters_of(module)
    return sum(each.nbytes for each in parameters if each.requires_grad and type(each) is nn.Parameter)
