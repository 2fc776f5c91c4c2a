"""Holds back the kernels of consecutive region calls, so that the Python between them runs in one stretch.

A layer of a language model streams megabytes of weights through the processor's caches. The guards of the next layer
would then wait for memory at every step, and take five times as long. So a graph that can be *postponed* only allocates
its results, and its launch waits in a queue. No segment reads a tensor's values outside its graph, and the queue is
emptied before any other code runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol

from torch import nn

from jitnb.capture import limits
from jitnb.capture.running.seals import Recall
from jitnb.capture.tracing.lifetimes import reachable
from jitnb.capture.tracing.outside import Outside
from jitnb.capture.tracing.values import Traced, is_literal, is_tensor
from jitnb.errors import is_from_signal_handler
from jitnb.journal.graphs import GraphRecord
from jitnb.recording import Recording
from jitnb.recording.sources import Source

Graph = Callable[..., tuple[object, ...]]


class Runtime(Protocol):
    """What segments ask of the CPU back end."""

    def load_recall(self) -> Recall: ...

    def load_launch_all(self) -> Callable[[bytearray], None]: ...

    def with_launches_given_to(self, graph: Graph, take: Callable[..., None]) -> Graph | None: ...


class _Queue(threading.local):
    def __init__(self) -> None:
        self.records = bytearray()  # of the launches, for `launch_all`
        self.launches: list[tuple[object, ...]] = []  # which keep the code and the tensors alive
        self.launch_all: Callable[[bytearray], None]
        self.bytes = 0  # of their results. Their inputs stay alive meanwhile, such as the cache that they replace


_queue = _Queue()


def postponed(graph: Graph, recording: Recording, record: GraphRecord, runtime: Runtime) -> Graph | None:
    """None unless the graph is one launch that can neither fail on its data nor change anything but its results."""
    if recording.written or recording.draws_random:
        return None
    if any(kernel.can_raise or kernel.phase != "inference" for kernel in record.kernels):
        return None
    allocate = runtime.with_launches_given_to(graph, partial(_put_off, runtime.load_launch_all()))
    if allocate is None:
        return None

    def run(*inputs: object) -> tuple[object, ...]:
        results = allocate(*inputs)
        _queue.bytes += sum([getattr(each, "nbytes", 0) for each in results])
        return results

    return run


def publishes(outside: Outside) -> bool:
    """Whether a trace may store a result in a module, a closure or a global, where another thread can always look."""
    modules = {each.source for each in outside.objects if issubclass(each.kind, nn.Module)}

    def is_of_an_argument(source: object) -> bool:
        if type(source) is not Source or source in modules or source.template.endswith(("__globals__", "__closure__")):
            return False
        return is_of_an_argument(source.parents[0]) if source.parents else bool(source.template)

    def may_be_unwritten(value: Traced) -> bool:
        real, source = outside.origin_of(value) or (None, None)
        return is_of_an_argument(source) and not is_literal(real) if source else is_tensor(value)

    shared = (each.operands for each in outside.effects if each.operands and not is_of_an_argument(each.operands[0]))
    return any(map(may_be_unwritten, reachable(value for operands in shared for value in operands[1:])))


def _put_off(launch_all: Callable[[bytearray], None], prepare: Callable[..., bytearray], *arguments: object) -> None:
    record, queue = prepare(*arguments), _queue
    queue.launches.append((prepare, arguments))
    queue.launch_all = launch_all
    queue.records += record


def is_behind() -> bool:
    return bool(_queue.records)


def may_go_on() -> bool:
    return is_behind() and _queue.bytes < limits.BYTES_POSTPONED


def catch_up() -> BaseException | None:
    """Run all the launches that wait. Gives an interrupt that came meanwhile, or a failure to find working memory.

    Their results have been handed out already, so after an interrupt they all start again.
    """
    queue, first, no_records = _queue, None, bytearray()
    records, launches = queue.records, queue.launches
    queue.records, queue.launches, queue.bytes = no_records, [], 0  # a signal's handler may call compiled code
    while records:  # Python handles no signal between the line above and the call below
        try:
            queue.launch_all(records)
            break
        except BaseException as error:
            first = first or error
            if isinstance(error, Exception) and not is_from_signal_handler(error):
                break
    launches.clear()
    return first
