"""Makes one step for each instruction that capture interprets, with the graph and the guards so far."""

from __future__ import annotations

import linecache
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from jitnb.capture import Compiler
from jitnb.capture.bytecode.instructions import EMPTY, Op, Sentinel
from jitnb.capture.tracing.frames import TracedFrame
from jitnb.capture.tracing.sources import describe
from jitnb.capture.tracing.tools import Tool
from jitnb.capture.tracing.tracer import Stop, Tracer
from jitnb.capture.tracing.values import Method, Object, Value, is_tensor
from jitnb.graphs.contracts import CapturedGraph
from jitnb.graphs.listing import type_text
from jitnb.graphs.notes import value_of
from jitnb.journal.book import Journal
from jitnb.journal.units import Unit
from jitnb.options import Options
from jitnb.recording.guards import Guard
from jitnb.reporting.wording import count, sentence, shorten
from jitnb.steppers.stepper import Step, Stepper, panels

_NEAR = 6  # lines shown on each side of the current one


@dataclass
class Moment:
    """One instruction of the user's code."""

    frame: TracedFrame
    position: int
    ops_before: int
    guards_before: int
    stack: list[Any] = field(default_factory=list)  # once it has run


@dataclass
class TraceLog:
    """What one trace has done."""

    tracer: Tracer
    moments: list[Moment] = field(default_factory=list)
    running: dict[TracedFrame, Moment] = field(default_factory=dict)
    stop: Stop | None = None

    def note_instruction(self, frame: TracedFrame) -> None:
        if frame.is_users or frame.is_forward:
            if frame in self.running:
                self.running[frame].stack = list(frame.stack)
            self.running[frame] = Moment(frame, frame.position, self.tracer.recorder.ops, len(self.guards()))
            self.moments.append(self.running[frame])

    def note_stop(self, stop: Stop) -> None:
        self.stop = stop
        for frame, moment in self.running.items():
            moment.stack = list(frame.stack)

    def guards(self) -> list[str]:
        """Those on Python values. The recorder writes the tensors' guards when the trace has ended."""
        steps = self.tracer.outside.checklist.steps
        return [f"{each.name} {each.text}" for each in steps if isinstance(each, Guard) and not each.is_routine]


def step_capture(target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Stepper:
    steps: list[Step] = []
    places: list[Moment | None] = []
    watches: list[TraceLog] = []  # a trace that starts again leaves one that is of no interest
    graphs: list[CapturedGraph] = []

    def watch_of(tracer: Tracer) -> TraceLog:
        if not watches or watches[-1].tracer is not tracer:
            watches.append(TraceLog(tracer))
        return watches[-1]

    def keep_graph(graph: CapturedGraph, *_: object) -> Any:
        graphs.append(graph)
        return graph.module.forward

    def add_segment(event: str, unit: Unit) -> None:
        if event == "fallback":
            raise ValueError(f"capture gave up on this call: {unit.fallbacks[-1].reason}")
        if event == "compiled" and watches[-1].stop and unit.variants:
            guards = [guard.text for guard in unit.variants[-1].guards if not guard.is_routine]
            steps.extend(_segment_steps(watches[-1], graphs.pop() if graphs else None, guards))
            places.extend([*watches[-1].moments, None])

    tool = Tool(
        on_instruction=lambda tracer, frame: watch_of(tracer).note_instruction(frame),
        on_stop=lambda tracer, stop: watch_of(tracer).note_stop(stop),
    )
    journal = Journal(listeners=[add_segment])
    Compiler(keep_graph, journal, tool=tool).compile(target, Options())(*args, **kwargs)
    pictures = [_surroundings(place) for place in places]
    return Stepper(steps, lambda index: _draw(steps, index, pictures[index]), _table)


def _segment_steps(watch: TraceLog, graph: CapturedGraph | None, all_guards: list[str]) -> list[Step]:
    tracer = watch.tracer
    body = [node for node in graph.module.graph.nodes if node.op not in ("placeholder", "output")] if graph else []
    text = str(graph).partition("\n):\n")[2].splitlines() if graph else []
    lines = [line.strip().partition("  # ")[0] for line in text[: len(body)]]
    lengths, operators = _lengths(body), tracer.recorder.ops
    names = {id(value_of(node)): node.name for node in reversed(body)}
    guards, steps = watch.guards(), []

    progress = [(moment.ops_before, moment.guards_before) for moment in watch.moments]
    for moment, (ops, guarded) in zip(watch.moments, [*progress[1:], (operators, len(guards))]):
        line, instruction = moment.frame.decoded.instructions[moment.position].line, _spell(moment, moment.position)
        code = moment.frame.decoded.code
        steps.append(
            {
                "caption": f"{code.co_name}, line {line}: {instruction}",
                "instruction": instruction,
                "code": linecache.getline(code.co_filename, line).strip(),
                "stack": [_name(value, tracer, names) for value in moment.stack if value is not EMPTY],
                "graph": lines[: lengths[min(ops, len(lengths) - 1)]],
                "guards": guards[:guarded],
            }
        )
    cause = watch.stop and watch.stop.cause
    ending = f"Graph break: {sentence(cause.reason)}" if cause else "The loop goes round." if tracer.frames else "Done."
    caption = f"{ending} The graph has {count(operators, 'operator')}."
    return [*steps, dict(caption=caption, instruction="", code="", stack=[], graph=lines, guards=all_guards)]


def _lengths(body: list[fx.Node]) -> list[int]:
    """How many nodes the graph had when the recorder had counted 0, 1, 2, ... operators."""
    lengths = [0]
    for length, node in enumerate(body, 1):
        if node.target is operator.getitem and not is_tensor(value_of(node.all_input_nodes[0])):
            lengths[-1] = length  # one of several results comes with its operator
        elif value_of(node) is not None or node.all_input_nodes:  # a switch of mode comes with the next
            lengths.append(length)
    return lengths


def _spell(moment: Moment, position: int) -> str:
    decoded = moment.frame.decoded
    op, arg, _, _ = decoded.instructions[position]
    if op is Op.APPLY:
        detail = " ".join([arg[0].__name__, *map(_constant, arg[2])])
    elif op is Op.CALL:
        detail = f"with {count(arg[0], 'argument')}"
    elif op in (Op.LOAD, Op.PEEK, Op.STORE):
        detail = (*decoded.names, "<exception>", "<function>")[arg]
    else:
        detail = "" if arg is None and op is not Op.CONST else _constant(arg)
    return f"{op.name} {detail}".strip()


def _name(value: Any, tracer: Tracer, nodes: dict[int, str]) -> str:
    if is_tensor(value):
        outside = tracer.outside.inputs.get(tracer.recorder.key_of(value))  # type: ignore[call-overload]
        return outside.source.name if outside else nodes.get(id(value)) or type_text(value)
    if type(value) is Method:
        return f"{_name(value.owner, tracer, nodes)}.{_name(value.function, tracer, nodes).rpartition('.')[2]}"
    if issubclass(type(value), tuple):
        return f"({', '.join(_name(each, tracer, nodes) for each in value)})"
    if isinstance(value, Value):
        source = getattr(value, "source", None)
        return source.name if source else f"<{(value.kind if type(value) is Object else type(value)).__name__}>"
    return _constant(value)


def _constant(value: Any) -> str:
    if type(value) is Sentinel:
        return "NULL" if value is EMPTY else value.name
    return value.__name__ if callable(value) and hasattr(value, "__name__") else describe(value)


def _surroundings(moment: Moment | None) -> dict[str, tuple[list[str], int]]:
    """The source and the instructions round a moment, each with the index of the current one."""
    if moment is None:
        return {}
    decoded = moment.frame.decoded
    line, lines = decoded.instructions[moment.position].line, [each.line for each in decoded.instructions]
    first, last = max(decoded.code.co_firstlineno, line - _NEAR), min(max(lines), line + _NEAR)
    source = [linecache.getline(decoded.code.co_filename, number).rstrip() for number in range(first, last + 1)]
    near = range(max(0, moment.position - _NEAR), min(len(lines), moment.position + _NEAR + 1))
    instructions = [f"{position:3} {_spell(moment, position)}" for position in near]
    return {"Source": (source, line - first), "Instructions": (instructions, near.index(moment.position))}


def _before(steps: list[Step], index: int, key: str) -> list[str]:
    """The graph or the guards as the step found them. A segment starts with neither."""
    return steps[index - 1][key] if index and steps[index - 1]["instruction"] else []


def _draw(steps: list[Step], index: int, surroundings: dict[str, tuple[list[str], int]]) -> str:
    step = steps[index]
    columns = {title: lines for title, (lines, _) in surroundings.items()}
    marked = {title: range(at, at + 1) for title, (_, at) in surroundings.items()}
    columns |= {"Stack, top first": step["stack"][::-1], "Graph": step["graph"], "Guards": step["guards"]}
    if step["instruction"]:
        marked |= {key.title(): range(len(_before(steps, index, key)), len(step[key])) for key in ("graph", "guards")}
    return panels(step["caption"], columns, marked)


def _table(steps: list[Step]) -> str:
    rows = [f"step  {'instruction':34}{'stack afterwards':30}what is added"]
    for index, step in enumerate(steps):
        added = [f"guard: {text}" for text in step["guards"] if text not in _before(steps, index, "guards")]
        added += [f"graph: {line}" for line in step["graph"][len(_before(steps, index, "graph")) :]]
        if step["code"] and (not index or step["code"] != steps[index - 1]["code"]):
            rows.append(f"      # {step['code']}")
        if step["instruction"]:
            stack = shorten(", ".join(step["stack"]), 28)
            rows.append(f"{index:4}  {shorten(step['instruction'], 32):34}{stack:30}{added.pop(0) if added else ''}")
        else:
            rows.append(f"{index:4}  {step['caption']}")
        rows += [f"{'':70}{each}" for each in added]
    return "\n".join(row.rstrip() for row in rows)
