"""Our instruction set, and what can be read off a list of instructions: loops, live variables and a listing.

There are few instructions because nearly all of Python is `APPLY` of a plain function: `a + b` applies `operator.add`,
`a.b` applies `getattr`. So only a call can break a graph, and the way to run it natively is to call it.
"""

from __future__ import annotations

import enum
import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any, NamedTuple


class Sentinel:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


EMPTY = Sentinel("EMPTY")  # an unbound variable, or the NULL that CPython keeps beside a callee
MISSING = Sentinel("MISSING")  # "no value" in Python that we interpret, where EMPTY would unbind a variable
DONE = Sentinel("DONE")  # what an exhausted iterator gives a `for` loop

# Every frame has two more slots after its variables.
HANDLING = -2  # the exception that an `except` clause is handling, or None
FUNCTION = -1  # the running function, through which its globals are found


class Op(enum.Enum):
    CONST = enum.auto()  # push the argument
    LOAD = enum.auto()  # push a slot, which must be bound
    PEEK = enum.auto()  # push a slot, bound or not
    STORE = enum.auto()  # pop into a slot
    POP = enum.auto()
    COPY = enum.auto()  # push the n-th value from the top
    SWAP = enum.auto()  # exchange the top with the n-th value from the top
    SPREAD = enum.auto()  # pop a tuple and push its items, the first on top
    APPLY = enum.auto()  # (function, n, constants): pop n operands and push function(*operands, *constants)
    CALL = enum.auto()  # (n, keywords): pop a callee, its NULL and n arguments, and push the result
    JUMP = enum.auto()
    JUMP_IF_TRUE = enum.auto()  # pop a bool
    JUMP_IF_FALSE = enum.auto()
    LOOP = enum.auto()  # the head of a loop; the argument is the position of its last back edge
    YIELD = enum.auto()
    RETURN = enum.auto()
    UNREACHABLE = enum.auto()  # follows a `raise`


JUMPS = (Op.JUMP, Op.JUMP_IF_TRUE, Op.JUMP_IF_FALSE)


class Handler(NamedTuple):
    target: int
    depth: int  # how much of the stack is kept
    pushes_position: bool  # CPython puts the position of the fault under the exception


class Instruction(NamedTuple):
    op: Op
    arg: Any
    line: int
    handler: Handler | None  # where an exception raised here goes


@dataclass(eq=False)
class Decoded:
    code: CodeType
    instructions: list[Instruction]
    names: tuple[str, ...]  # of the slots: arguments, other variables, cells, free variables

    @cached_property
    def key(self) -> bytes:
        return content_key(self.code)

    @cached_property
    def loops(self) -> list[range]:
        """The positions that each loop spans, outermost first."""
        return [range(at, each.arg + 1) for at, each in enumerate(self.instructions) if each.op is Op.LOOP]

    def always_raises(self, position: int) -> bool:
        """Whether every path from `position` goes straight to a `raise`."""
        pending, seen = [position], set()
        while pending:
            if (at := pending.pop()) not in seen:
                seen.add(at)
                op, arg, _, _ = self.instructions[at]
                if op in (Op.RETURN, Op.YIELD) or (op is Op.LOOP and at <= position):
                    return False
                pending += [arg] * (op in JUMPS) + [at + 1] * (op not in (Op.JUMP, Op.UNREACHABLE))
        return True

    def outcome_that_goes_on(self, position: int) -> bool | None:
        """Of a conditional jump that raises one way, as in an `assert`: the condition that leads the other way."""
        op, target, _, _ = self.instructions[position]
        if op not in (Op.JUMP_IF_TRUE, Op.JUMP_IF_FALSE):
            return None
        raises_if_taken, raises_if_not = self.always_raises(target), self.always_raises(position + 1)
        return None if raises_if_taken == raises_if_not else raises_if_not == (op is Op.JUMP_IF_TRUE)

    def is_live(self, slot: int, position: int) -> bool:
        """Whether some path from `position` reads the slot before it writes it."""
        return slot >= len(self.names) or bool(self._live[position] >> slot & 1)

    @cached_property
    def _live(self) -> list[int]:
        live = [0] * (len(self.instructions) + 1)  # a bit for each slot
        changed = True
        while changed:
            changed = False
            for at in reversed(range(len(self.instructions))):
                op, arg, _, handler = self.instructions[at]
                slots = 0 if op in (Op.JUMP, Op.RETURN, Op.UNREACHABLE) else live[at + 1]
                if op in JUMPS:
                    slots |= live[arg]
                elif op is Op.STORE and arg >= 0:
                    slots &= ~(1 << arg)
                elif op in (Op.LOAD, Op.PEEK) and arg >= 0:
                    slots |= 1 << arg
                if handler:  # an interrupt may come at any instruction
                    slots |= live[handler.target]
                if slots != live[at]:
                    live[at], changed = slots, True
        return live

    def __str__(self) -> str:
        names, rows = (*self.names, "<handling>", "<function>"), []
        for at, (op, arg, line, handler) in enumerate(self.instructions):
            if op is Op.APPLY:
                text = f"{arg[0].__name__}({', '.join(['_'] * arg[1] + [repr(each) for each in arg[2]])})"
            elif op in (Op.LOAD, Op.PEEK, Op.STORE):
                text = names[arg]
            else:
                text = "" if arg is None and op is not Op.CONST else repr(arg)
            rows.append(f"{line:4} {at:4}  {op.name:14}{text}{f'  (except: {handler.target})' if handler else ''}")
        return "\n".join(rows)


@lru_cache(maxsize=4096)
def content_key(code: CodeType) -> bytes:
    """A digest of what the code does. A cell that is run again has another file and other lines, and the same key."""
    constants = [content_key(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    names = code.co_name, code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    content = code.co_code, code.co_exceptiontable, constants, names, signature
    return hashlib.blake2b(repr(content).encode(errors="backslashreplace"), digest_size=16).digest()
