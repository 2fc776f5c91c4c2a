"""The index simplifier against plain integer arithmetic."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from jitnb.loops import indexing
from jitnb.loops.ir import Axis, Quotient

AXES = [Axis("a", 4), Axis("b", 6), Axis("c", 3)]
POINTS = [dict(zip(AXES, point)) for point in itertools.product(*(range(axis.extent) for axis in AXES))]


def evaluate(index, point):
    def atom_value(atom):
        if isinstance(atom, Axis):
            return point[atom]
        inner = evaluate(atom.index, point)
        assert inner >= 0, "a target may truncate, so a division must never see a negative index"
        return inner // atom.divisor if isinstance(atom, Quotient) else inner % atom.divisor

    return index.offset + sum(atom_value(atom) * coefficient for atom, coefficient in index.terms)


coefficients = st.lists(st.sampled_from([0, 1, 2, 3, 6, 12, 18, -1, -6]), min_size=3, max_size=3)
divisions = st.lists(st.tuples(st.booleans(), st.sampled_from([1, 2, 3, 4, 6, 12, 18])), min_size=1, max_size=3)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(coefficients, st.integers(-4, 60), divisions)
def test_divisions_keep_their_value_and_their_bounds(factors, offset, steps):
    index = plain = indexing.combine(zip(AXES, factors), offset)
    for is_quotient, divisor in steps:
        index = (indexing.quotient if is_quotient else indexing.remainder)(index, divisor)
    low, high = indexing.lower_bound(index), indexing.upper_bound(index)
    for point in POINTS:
        if (want := evaluate(plain, point)) >= 0:
            for is_quotient, divisor in steps:
                want = want // divisor if is_quotient else want % divisor
            assert evaluate(index, point) == want
            assert (low is None or low <= want) and (high is None or want <= high)


def test_a_reshape_and_its_inverse_leave_a_strided_index():
    flat = indexing.flatten(AXES, [4, 6, 3])
    for shape in ([72], [8, 9], [2, 2, 18], [3, 4, 2, 3], [9, 8]):
        assert indexing.flatten(indexing.unflatten(flat, shape), shape) is flat
