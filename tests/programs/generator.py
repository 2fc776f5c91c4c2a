"""A seed -> a random program. Statements are drawn blindly, and those that a `Trial` accepts are kept."""

from __future__ import annotations

import random
from dataclasses import replace

from tests.programs.operations import GROUPS, TRANSFORMS
from tests.programs.program import DTYPES, Program, Statement
from tests.programs.soundness import replay

FLOATS = ["f32"] * 6 + ["f64"] * 2 + ["f16", "bf16"]
COMPLEX = ["c64"] * 20 + ["c128"] * 8
OTHERS = ["i64", "i64", "i32", "i16", "i8", "u8", "b8", "b8"]


def generate(seed: int) -> Program:
    rng = random.Random(seed)
    first, second = rng.choice([0, 1, 2, 3, 4, 5, 7, 8, 17, 33, 70, 300, 2500]), rng.choice([1, 2, 6, 19, 64])
    program = Program((), (), (), (first,), rng.choice([None, None, None, True]))
    themes = {theme for theme in ("complex", "mask") if rng.random() < 0.25}
    program = _with_inputs(program, rng, FLOATS + COMPLEX * ("complex" in themes))
    trial, names = replay(program, first), [statement.result for statement in program.inputs[1:]]
    transformer = random.Random(f"transforms {seed}")
    share = transformer.choice([0, 0, 0, 0.4])  # of the statements that are put under a transform
    length = rng.randint(2, 14)
    groups = rng.choices(list(GROUPS), [5 if name in themes else GROUPS[name][0] for name in GROUPS], k=length)
    for group in groups:
        templates = [(kind, text) for kind, texts in GROUPS[group][1].items() for text in texts]
        for _ in range(8):
            kind, template = rng.choice(templates)
            fields = _fields(rng, names, trial.names)
            text = template.format_map(fields)
            if group != "mutation" and transformer.random() < share:
                body = template.format_map(fields | {"a": "v"})
                text = transformer.choice(TRANSFORMS).format_map(fields | {"body": body})
            statement = Statement(text if group == "mutation" else f"t{len(program.body)} = {text}", kind)
            if trial.accept(statement):
                program = replace(program, body=(*program.body, statement))
                names += [statement.result] if statement.result else []
                break
            if not statement.result:
                trial = replay(program, first)
    unused = [name for name in names if name[0] == "t" and all(name not in s.operands for s in program.body)]
    program = replace(program, outputs=(*unused, *rng.sample(names, rng.randint(not unused, min(2, len(names))))))
    # The same size twice tries the warm path; a new size makes it symbolic.
    return replace(program, sizes=(first, second if rng.random() < 0.4 and replay(program, second) else first))


def _with_inputs(program: Program, rng: random.Random, inexact: list[str]) -> Program:
    dimensions = rng.sample(
        ["n", *(str(rng.choice([1, 2, 3, 3, 4, 5, 8, 9, 16])) for _ in range(3))], rng.choice([1, 2, 2, 3, 3, 4])
    )
    trains, usual = rng.random() < 0.5, rng.choice(inexact)
    statements = [Statement(f"ids = data(({rng.choice([1, 4, 7, 'n'])},), i64, 0)")]
    for number in range(rng.randint(1, 4)):
        dtype = rng.choice([usual] * 6 + [rng.choice(inexact), rng.choice(OTHERS), rng.choice(OTHERS)])
        shape = [
            rng.choice([size] * 5 + ["1"]) for size in dimensions[rng.choice([0, 0, 0, 1, 1, 2, 4]) if number else 0 :]
        ]
        special = ", special=True" if not trains and dtype in ("f32", "f64") and rng.random() < 0.1 else ""
        stored, view = _layout(shape, rng)
        text = f"data(({''.join(f'{size}, ' for size in stored)}), {dtype}, {number + 1}{special}){view}".replace(
            ", )", ",)"
        )
        if trains and dtype in inexact and rng.random() < 0.7:
            text += ".detach()"  # eager loses the gradient of a leaf that is a view, once its memory is written to
            text += rng.choice([".requires_grad_()", ".requires_grad_()", ".requires_grad_().clone()"])
        if number and rng.random() < 0.15:
            text = f"x{rng.randrange(number)}{rng.choice(['', '[1:]', '.transpose(0, -1)', '[..., 0]', '.detach()'])}"
        candidate = replace(program, inputs=(*statements, Statement(f"x{number} = {text}")))
        plain = Statement(f"x{number} = data((3,), {dtype}, {number + 1})")
        statements.append(candidate.inputs[-1] if replay(candidate, program.sizes[0]) else plain)
    return replace(program, inputs=tuple(statements))


def _layout(shape: list[str], rng: random.Random) -> tuple[list[str], str]:
    """The shape of a contiguous tensor, and the view of it that has `shape`."""
    if not shape or rng.random() < 0.55:
        return shape, ""
    order = rng.sample(range(len(shape)), len(shape))
    return rng.choice(
        [
            ([shape[d] for d in order], f".permute({[order.index(d) for d in range(len(shape))]})"),
            (shape[::-1], f".permute({list(range(len(shape)))[::-1]})"),
            ([*shape[:-1], f"2 * {shape[-1]}"], "[..., ::2]"),
            ([*shape[:-1], f"{shape[-1]} + 1"], "[..., 1:]"),
            (["2", *shape], "[1]"),
            (shape[1:], f".expand({', '.join(shape)})"),
        ]
    )


def _fields(rng: random.Random, names: list[str], values: dict) -> dict[str, object]:
    a = names[-1] if rng.random() < 0.5 else rng.choice(names)  # long chains fuse
    rank = values[a].dim()
    dimensions = rng.sample(range(rank), rank)
    slices = [":", ":", "1:", ":-1", "::2", "1::3", "0", "-1", "None", "2:2", "-2:"]
    k = rng.choice([2, -1, 3, 0.5, -1.5, 0.25, 0])
    return {
        "a": a,
        "b": rng.choice(names),
        "c": rng.choice(names),
        "other": rng.choice([rng.choice(names), rng.choice(names), k]),
        "d": dimensions[0] - rng.choice([0, rank]) if rank else 0,
        "e": dimensions[-1] if rank else 0,
        "ds": dimensions[: rng.randint(1, 3)] or [0],
        "order": dimensions,
        "k": k,
        "j": rng.choice([-1, 0, 1, 2]),
        "keep": rng.random() < 0.5,
        "dtype": rng.choice(list(DTYPES)),
        "slices": rng.choice(["", "..., "]) + ", ".join(rng.choices(slices, k=rng.randint(1, max(rank, 1)))),
    }
