"""A failing program -> a smaller one that fails in the same way."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from tests.programs.judge import Failure
from tests.programs.program import Program, Statement
from tests.programs.soundness import is_sound


def shrink(program: Program, failure: Failure, judge: Callable[[Program], Failure | None]) -> tuple[Program, Failure]:
    tried = {program}
    while True:
        for candidate in _smaller(program):
            if candidate not in tried:
                tried.add(candidate)
                if is_sound(candidate) and (found := judge(candidate)) and found.kind == failure.kind:
                    program, failure = candidate, found
                    break
        else:
            return program, failure


def _smaller(program: Program) -> Iterator[Program]:
    inputs, body, outputs = program.inputs, program.body, program.outputs
    if len(outputs) > 1:
        yield from (_pruned(replace(program, outputs=(name,))) for name in outputs)
        yield from (replace(program, outputs=_without(outputs, place)) for place in range(len(outputs)))
    yield _pruned(program)
    for place, statement in reversed(list(enumerate(body))):
        rest = replace(program, body=_without(body, place))
        yield rest
        if statement.result:
            yield from (_pruned(_renamed(rest, statement.result, operand)) for operand in statement.operands)
    yield from (replace(program, inputs=_without(inputs, place)) for place in range(len(inputs)))
    if len(program.sizes) > 1:
        yield from (replace(program, sizes=(n,)) for n in program.sizes)
    yield replace(program, dynamic=None)
    yield from (replace(program, sizes=(n, *program.sizes[1:])) for n in (2, 5) if n < program.sizes[0])
    for place, statement in enumerate(inputs):
        plain = Statement(re.sub(r"\.requires_grad_.*|, special=True", "", statement.text))
        yield replace(program, inputs=(*inputs[:place], plain, *inputs[place + 1 :]))


def _without(items: tuple, place: int) -> tuple:
    return items[:place] + items[place + 1 :]


def _renamed(program: Program, old: str, new: str) -> Program:
    body = tuple(replace(statement, text=re.sub(rf"\b{old}\b", new, statement.text)) for statement in program.body)
    return replace(program, body=body, outputs=tuple(new if name == old else name for name in program.outputs))


def _pruned(program: Program) -> Program:
    """Without the variables that nothing uses."""
    needed, kept = set(program.outputs), []
    for statement in reversed((*program.inputs, *program.body)):
        if not statement.result or statement.result in needed:
            needed.update(statement.operands)
            kept.append(statement)
    inputs, body = (tuple(s for s in statements if s in kept) for statements in (program.inputs, program.body))
    return replace(program, inputs=inputs, body=body)
