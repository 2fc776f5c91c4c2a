"""The policy: whether to compile, to split the graph, or to run eagerly, and why.

Every function here takes counts and returns a `Decision`. None reads a clock or changes anything, so a seeded program
takes the same path, and gives the same bits, on every run. The numbers are in `limits.py`.

    >>> after_miss(MissFacts("len(xs)", misses=3, values=3, can_split=True, is_pinned=True))
    Decision(action=<Action.SPLIT: 'split'>, reason='len(xs) keeps changing')
"""

from __future__ import annotations

import enum
from dataclasses import astuple, dataclass

from jitnb.capture import limits


class Action(enum.Enum):
    COMPILE = "compile"
    SPLIT = "split"  # end the graph here; in a loop, make each pass a graph
    EAGER_CALL = "eager call"  # this case runs eagerly, and those that have code keep it
    EAGER_FUNCTION = "eager function"  # the function runs in Python from now on


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str = ""


COMPILE = Decision(Action.COMPILE)


@dataclass(frozen=True)
class MissFacts:
    """A call for which no variant's guards hold. The *culprit* is the value that is blamed."""

    culprit: str
    misses: int = 1  # that it has been blamed for, this one included
    values: int = 1  # how many different new values it had in those
    variants: int = 1  # compiled at this resume point
    limit: int = 8  # of variants
    can_split: bool = False  # an operation needs the culprit, and could become a graph break
    is_pinned: bool = False  # it needs the exact value, such as a list's length, so no compile can cover them all
    splits_here: int = 0
    splits: int = 0  # in the whole function
    has_parameters: bool = False  # the function uses a model's
    function: str = "the function"


def after_miss(miss: MissFacts) -> Decision:
    has_room = miss.variants < miss.limit
    change = f"{miss.culprit or 'something'} {'keeps changing' if miss.values > 1 else 'has changed'}"
    # Once one value has needed a split, the function's other pinned values are likely to need one too.
    is_endless = miss.is_pinned and (miss.misses >= limits.LENGTHS_COMPILED or miss.splits > 0)
    if miss.can_split and miss.splits_here < limits.SPLITS_PER_POINT and (is_endless or not has_room):
        if miss.splits >= limits.SPLITS_WITHOUT_A_MODEL and not miss.has_parameters:
            return Decision(Action.EAGER_FUNCTION, f"{change}, like other values, so {miss.function} runs in Python")
        return Decision(Action.SPLIT, change)
    if has_room:
        return COMPILE
    return Decision(Action.EAGER_CALL, f"{change}: after {miss.limit} variants, new cases run eagerly")


def for_prompt(function: str, weights: int, tokens: int) -> Decision:
    """Whether to compile a model for the call that starts a text. It is followed by many calls of another kind."""
    if weights < limits.WEIGHTS_OF_A_LARGE_MODEL or weights * tokens >= limits.MULTIPLICATIONS_WORTH_A_COMPILE:
        return COMPILE
    return Decision(Action.EAGER_CALL, f"a short prompt runs in Python, since it would not repay compiling {function}")


def for_loop(function: str, passes: int, operators_per_pass: float, can_split: bool, fullgraph: bool) -> Decision:
    """Whether to go on unrolling a loop."""
    most = limits.OPERATORS_PER_GRAPH if fullgraph else limits.UNROLLED_OPERATORS
    if passes * operators_per_pass <= most and passes <= max(most, limits.UNROLLED_PASSES):
        return COMPILE
    if can_split and operators_per_pass >= limits.OPERATORS_WORTH_A_SEGMENT:
        return Decision(Action.SPLIT)
    return Decision(Action.EAGER_FUNCTION, f"{function} has a loop that is too long to unroll, so it runs in Python")


def for_trace(function: str, calls: int, operators: int) -> Decision:
    """Whether to go on with a trace that has interpreted so many calls."""
    if calls <= limits.CALLS_PER_TRACE + operators * limits.CALLS_PER_OPERATOR:
        return COMPILE
    return Decision(Action.EAGER_FUNCTION, f"{function} is mostly Python, so it runs in Python")


def for_operator(operators: int, outside_operands: int = 0) -> Decision:
    """Whether a graph that has so many operators takes one more, which is given so many tensors from outside."""
    if operators >= limits.OPERATORS_PER_GRAPH:
        return Decision(Action.SPLIT, f"the graph reached {operators:,} operators")
    if outside_operands > limits.OPERANDS:
        return Decision(Action.SPLIT, f"an operator on over {limits.OPERANDS} tensors is faster in Python")
    return COMPILE


@dataclass(frozen=True)
class Work:
    """What compiled code has done, counted over one segment's run or summed over many."""

    segments: int = 0
    guards: int = 0  # with the reads that lead to them
    native_calls: int = 0
    graphs: int = 0
    backward_graphs: int = 0  # the nodes that the graphs put on autograd's tape: about one for each result
    python_steps: int = 0  # the calls, attribute reads and the like that eager code would make in place of the segments
    operators: int = 0
    backward_operators: int = 0  # those of the operators that eager code would put on the tape
    elements: float = 0  # in the graphs' tensors. Infinite if they are not known, or not on the CPU

    def plus(self, other: Work, times: int) -> Work:
        return Work(*(a + b * times for a, b in zip(astuple(self), astuple(other)))) if times else self


def for_work(function: str, work: Work, is_early: bool = False) -> Decision:
    """Whether code that has done this work is faster than eager code would have been."""
    cost = sum(getattr(work, name) * each for name, each in limits.COSTS.items())
    saving = sum(getattr(work, name) * each for name, each in limits.SAVINGS.items())
    if cost <= saving + is_early * limits.EARLY_LOSS:
        return COMPILE
    reason = f"{function} does too little tensor work to repay its guards and calls, so it now runs eagerly"
    return Decision(Action.EAGER_FUNCTION, reason)
