"""`torch.func.functional_call`. torch swaps a module's tensors and swaps them back; a trace only reads them as swapped.

So the call has no side effect, and can be part of a function that is transformed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from jitnb.capture.breaks import Break, native
from jitnb.capture.bytecode import primitives
from jitnb.capture.bytecode.instructions import EMPTY
from jitnb.capture.handlers.modules import members_of
from jitnb.capture.handlers.table import DECLINE, handles
from jitnb.capture.handlers.world import attributes_of, new_dict
from jitnb.capture.tracing.storage import Table
from jitnb.capture.tracing.values import Object, Traced, is_tensor
from jitnb.torch_private import MEMBER_TABLES

if TYPE_CHECKING:
    from jitnb.capture.tracing.tracer import Tracer

Slot = tuple[Table, str]  # where a module keeps a parameter or buffer


def _slots(t: Tracer, module: Object, prefix: str = "") -> Iterator[tuple[str, Slot]]:
    own = attributes_of(t, module)
    *tables, children = (members_of(t, own, name) for name in MEMBER_TABLES)
    for table in tables:
        yield from ((prefix + key, (table, key)) for key, each in table.all().items() if t.resolve(each) is not None)
    for key, each in children.all().items():
        if (child := t.resolve(each)) is not None:
            yield from _slots(t, child, f"{prefix}{key}.")


def _with_tied_names(t: Tracer, given: dict[str, Traced], slots: dict[str, Slot]) -> dict[str, Traced]:
    """A tensor that the module holds under several names is replaced under all of them."""
    held = {name: id(t.resolve(table.get(key))) for name, (table, key) in slots.items()}
    new: dict[int, Traced] = {}
    for name, tensor in given.items():
        if new.setdefault(held[name], tensor) is not tensor:
            raise Break("raises")
    return {name: new[held[name]] for name in slots if held[name] in new}


@handles("torch.nn.utils.stateless._functional_call")
def _functional_call(
    t: Tracer,
    module: Traced,
    parameters_and_buffers: Traced,
    args: Traced = None,
    kwargs: Traced = None,
    *,
    tie_weights: Traced = True,
    strict: Traced = False,
) -> Any:
    module, tensors, args, kwargs = map(t.resolve, (module, parameters_and_buffers, args, kwargs))
    is_plain = type(module) is Object and not issubclass(module.kind, (torch.jit.ScriptModule, nn.DataParallel))
    if not (is_plain and issubclass(module.kind, nn.Module) and isinstance(getattr(tensors, "content", None), Table)):
        return DECLINE
    slots = dict(_slots(t, module))
    given = {name: t.resolve(each) for name, each in tensors.table.all().items()}
    if not all(name in slots and is_tensor(each) for name, each in given.items()):
        return DECLINE
    if t.concrete(tie_weights):
        given = _with_tied_names(t, given, slots)
    new = {slots[name]: tensor for name, tensor in given.items()}
    if len(new) < len(given) or (t.concrete(strict) and len(given) < len(slots)):
        return DECLINE
    if not (isinstance(args, tuple) or (type(args) is Object and issubclass(args.kind, tuple))):
        args = () if args is None else (args,)
    old = {(table, key): (table.entries[key], len(table.writes)) for table, key in new}
    for (table, key), tensor in new.items():
        table.entries[key] = tensor
    try:
        result = t.invoke(primitives.call_spread, EMPTY, module, args, new_dict(t, {}) if kwargs is None else kwargs)
        if any(table.get(key) is not new[table, key] or len(table.writes) != n for (table, key), (_, n) in old.items()):
            raise native("calls a module that assigns to its own parameters or buffers")
        return result
    finally:
        for (table, key), (tensor, _) in old.items():
            table.entries[key] = tensor
