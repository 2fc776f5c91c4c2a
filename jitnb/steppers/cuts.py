"""Makes one step for each memory budget: what is kept for backward, what is recomputed, and the time."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from jitnb.backends.debugging.diagram import Box, Diagram
from jitnb.journal.book import Journal
from jitnb.journal.graphs import GraphRecord, NodeRecord
from jitnb.options import Options
from jitnb.reporting.wording import count, duration, size
from jitnb.steppers.losses import check_loss, run_backward
from jitnb.steppers.stepper import MOST_BOXES, Step, Stepper, panels
from jitnb.steppers.whole_call import compile_whole, why_not_compiled

_SETTINGS = (("save_all", 1.0), *(("min_cut", budget) for budget in (1.0, 0.75, 0.5, 0.25, 0.0)))
_ROUNDS = 7


def step_cuts(target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Stepper:
    journal = Journal()
    functions = [
        compile_whole(target, Options(partitioner=name, memory_budget=budget), journal) for name, budget in _SETTINGS
    ]

    def time(function: Any) -> float:
        start = perf_counter()
        result = function(*args, **kwargs)
        check_loss(result)
        run_backward(result)
        return perf_counter() - start

    # They take turns, so that a busy moment of the machine costs all alike. The first round compiles.
    rounds = [[time(function) for function in functions] for _ in range(_ROUNDS)]
    if not all(unit.graphs and "backward" in unit.graphs[-1].listings for unit in journal.units):
        raise ValueError(f"this call has no compiled backward pass: {why_not_compiled(journal)}")
    records = [unit.graphs[-1] for unit in journal.units]
    steps = [_step(*setting, record, min(times)) for setting, record, times in zip(_SETTINGS, records, zip(*rounds))]
    return Stepper(steps, lambda index: _draw(steps[index], records[index]))


def _step(partitioner: str, budget: float, record: GraphRecord, seconds: float) -> Step:
    saved = {each.node: each.bytes for each in record.saved if not each.is_input}
    recomputed = list(dict.fromkeys(node.forward_node for node in record.listings["backward"].nodes if node.recomputed))
    setting = f"memory_budget={budget:g}" if partitioner == "min_cut" else f"partitioner={partitioner!r}"
    return {
        "caption": f"{setting} keeps {size(sum(saved.values()))} in {count(len(saved), 'tensor')} for backward. "
        f"Both passes together take {duration(seconds)}.",
        "partitioner": partitioner,
        "memory_budget": budget,
        "saved": list(saved),
        "saved_bytes": sum(saved.values()),
        "recomputed": recomputed,
        "seconds": seconds,
    }


def _draw(step: Step, record: GraphRecord) -> str:
    forward = [node for node in record.listings["forward"].nodes if node.op != "output"]
    sizes = {each.node: size(each.bytes) for each in record.saved}
    if len(forward) > MOST_BOXES:
        saved = [f"{sizes[name]:>9}  {name}" for name in step["saved"]]
        return panels(step["caption"], {"Kept": saved, "Recomputed": step["recomputed"]}, {})

    def box(node: NodeRecord) -> Box:
        if node.op == "input":
            return Box((node.name, node.type), tone="blue")
        fate, tone = "dropped", "faint"
        if node.name in step["saved"]:
            fate, tone = f"kept: {sizes[node.name]}", "green"
        elif node.name in step["recomputed"]:
            fate, tone = "recomputed", "amber"
        # Every fate gets the same room, so that nothing moves from step to step.
        return Box((f"{node.name} = {node.op.removeprefix('aten.')}", fate.center(16)), node.inputs, tone)

    boxes: dict[Any, Box] = {node.name: box(node) for node in forward}
    return Diagram(boxes).svg(step["caption"], boxes)
