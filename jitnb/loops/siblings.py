"""Joins products of one input with several weights, such as attention's three projections, into one step.

With a few rows each takes microseconds, so starting and awaiting the threads for each would be a large part of it.
"""

from __future__ import annotations

from collections import defaultdict

from jitnb.loops.ir import BufferView, Step
from jitnb.loops.program import Program
from jitnb.loops.routines import JointMatmul, Matmul
from jitnb.loops.target import Target


def join_sibling_products(program: Program, target: Target) -> None:
    """The joint step takes the first one's place. A weight that the program is given is there from the start."""
    given, families = program.given, defaultdict[BufferView, list[Matmul]](list)
    for step in program.steps:
        if isinstance(step, Matmul) and step.right.buffer in given:
            families[step.left].append(step)
    replaced: dict[Step, list[Step]] = {}
    for first, *others in families.values():
        joint = JointMatmul((first, *others))
        if others and target.implements(joint, program.symbols.hints):
            joint.nodes = tuple(dict.fromkeys(node for part in joint.parts for node in part.nodes))
            joint.origins = tuple(dict.fromkeys(origin for part in joint.parts for origin in part.origins))
            replaced |= {first: [joint], **dict.fromkeys(others, [])}
    program.steps = [new for step in program.steps for new in replaced.get(step, [step])]
