"""Guards, and the policy that makes sizes and numbers symbolic."""

import io
import math
import operator
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from jitnb.recording import Refusal, mark_dynamic, mark_static
from tests.recording.driver import ORIGIN, Traced
from tests.recording.test_recorder import ramp


def compiles(function, calls, **options):
    """The number of variants after each call, whose result must be eager's."""
    traced, counts = Traced(function, **options), []
    for args in calls:
        torch.testing.assert_close(traced(*args), function(*args), equal_nan=True)
        counts.append(len(traced.variants))
    return counts


@pytest.mark.parametrize(
    ("other", "change"),
    [
        (ramp(2, 3).double(), ("x.dtype", "float32", "float64")),
        (ramp(4, 3), ("x.shape", "(2, 3)", "(4, 3)")),
        (ramp(3, 2).t(), ("x.stride()", "(3, 1)", "(1, 2)")),
        (ramp(2, 3).requires_grad_(), ("x.requires_grad", "False", "True")),
        (ramp(2, 3).to("meta"), ("x.device", "cpu", "meta")),
        (ramp(2, 3).to_sparse(), ("x.layout", "strided", "sparse_coo")),
        (ramp(2, 3)._neg_view(), ("x.is_neg()", "False", "True")),
        (3, ("type(x)", "Tensor", "int")),
    ],
)
def test_a_miss_is_explained(other, change):
    traced = Traced(torch.sin)
    traced(ramp(2, 3))
    assert traced.variants[0].changes(ramp(2, 3)) == []
    assert traced.variants[0].changes(other) == [change]


def test_explaining_a_miss_runs_no_code_of_the_new_value():
    class Watched:
        def __getattr__(self, name):
            reads.append(name)

    reads, traced = [], Traced(torch.sin)
    traced(ramp(2))
    assert traced.variants[0].changes(Watched()) == [("type(x)", "Tensor", "Watched")] and not reads


def test_ambient_modes_are_guarded():
    traced = Traced(lambda x: x @ x)
    traced(ramp(2, 2))
    for context, name in [
        (torch.no_grad, "grad mode"),
        (lambda: torch.autocast("cpu"), "autocast"),
        (torch.autograd.forward_ad.dual_level, "the active mode"),
    ]:
        with context():
            assert [change[0] for change in traced.variants[0].changes(ramp(2, 2))] == [name]
    with pytest.raises(Refusal, match="torch.func"):
        torch.vmap(traced)(ramp(3, 2, 2))


def test_sizes_are_static_then_symbolic_and_zero_and_one_stay_apart():
    assert compiles(lambda x: x.sum(0), [(ramp(n, 3),) for n in (4, 5, 6, 1, 0, 9)]) == [1, 2, 2, 3, 4, 4]


@pytest.mark.parametrize(("dynamic", "counts"), [(True, [1, 1, 1]), (False, [1, 2, 3])])
def test_dynamic_option(dynamic, counts):
    assert compiles(lambda x, k: x * k, [(ramp(n), n / 2) for n in (4, 5, 6)], dynamic=dynamic) == counts


def test_sentence_names_the_symbol():
    traced = Traced(torch.sin)
    traced(ramp(2, 4)), traced(ramp(3, 4))
    assert traced.variants[1].guards.records[-1].text == "x is float32, shape (n, 4), n >= 2, contiguous"


def test_a_slice_keeps_its_variant_as_its_offset_and_row_length_move():
    calls = [(ramp(9, n)[start : start + 2, :-1],) for start, n in enumerate((4, 5, 6, 7))]
    assert compiles(torch.cos, calls) == [1, 2, 2, 2]


def test_convolution_adds_no_guard_on_its_choice_of_kernel():
    calls = [(ramp(n, 2, 9, 9), ramp(4, 2, 1, 1)) for n in (2, 3, 15, 16, 200)]
    assert compiles(F.conv2d, calls)[-1] == 2


def test_many_short_rows_keep_their_length_until_it_changes():
    calls = [(ramp(*shape),) for shape in ((300, 3), (400, 3), (400, 2), (500, 9))]
    assert compiles(torch.sin, calls, dynamic=True) == [1, 1, 2, 2]


def test_marks():
    first = ramp(4, 3)
    mark_dynamic(first, 0, min=3, max=8)
    assert compiles(torch.sin, [(first,), (ramp(8, 3),), (ramp(9, 3),), (ramp(2, 3),)]) == [1, 1, 2, 2]
    tensors = [ramp(n) for n in (2, 3, 4)]
    for tensor in tensors:
        mark_static(tensor)
    assert compiles(torch.sin, [(tensor,) for tensor in tensors], dynamic=True) == [1, 2, 3]


def test_a_marked_tensor_can_be_saved_and_loaded():
    tensor, file = ramp(4), io.BytesIO()
    mark_dynamic(tensor, -1, max=9)
    torch.save(tensor, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), tensor)


@pytest.mark.parametrize(
    ("error", "message", "args", "kwargs"),
    [
        (TypeError, "takes a tensor", ([1], 0), {}),
        (IndexError, "out of range", (ramp(3), 1), {}),
        (TypeError, "must be an int", (ramp(3), 0.0), {}),
        (ValueError, "above max=2", (ramp(3), 0), {"max": 2}),
        (ValueError, "below min=4", (ramp(3), 0), {"min": 4}),
    ],
)
def test_bad_marks(error, message, args, kwargs):
    with pytest.raises(error, match=message):
        mark_dynamic(*args, **kwargs)


def test_numbers_become_inputs_once_they_change():
    assert compiles(operator.mul, [(ramp(3), k) for k in (2, 3, 1, 0, -1)]) == [1, 2, 2, 2, 2]
    assert compiles(operator.mul, [(ramp(3), k) for k in (0.5, 0.25, 0.0, math.nan, math.nan)]) == [1, 2, 2, 3, 3]
    assert compiles(lambda k: torch.tensor([k, 1]), [(k,) for k in (0.5, 0.25, 3.0)]) == [1, 2, 2]


def test_equal_numbers_of_other_type_or_sign_are_told_apart():
    assert compiles(operator.truediv, [(ramp(2), k) for k in (0.0, -0.0, 1, 1.0)], dynamic=False) == [1, 2, 3, 4]


def test_a_float_that_an_operator_needs_the_value_of_is_guarded():
    assert compiles(lambda x, eps: x.logit(eps), [(ramp(3), eps) for eps in (0.1, 0.2, 0.3, 0.2)]) == [1, 2, 3, 3]


BINARY = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv, min, max]


@pytest.mark.parametrize("seed", range(10))
def test_arithmetic_on_symbols_is_pythons(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(BINARY), rng.randrange(i), rng.randrange(i)) for i in range(6, 14)]

    def program(apply, size, a, b):
        values = [size, a, b, 3, -4, 0.1]
        for function, left, right in steps:
            is_zero = function in BINARY[3:6] and apply(operator.eq, values[right], 0)
            values.append(values[left] if is_zero else apply(function, values[left], values[right]))
        return values

    def body(recorder, x, a, b):
        return program(recorder.compute, recorder.call(len, (x,), {}, ORIGIN), a, b)

    traced = Traced(body, dynamic=True, direct=True)
    for _ in range(6):
        size, a, b = rng.randint(2, 9), rng.randint(-9, 9), rng.randint(-9, 9)
        want = program(lambda function, *args: function(*args), size, a, b)
        assert repr(traced(ramp(size), a, b)) == repr(want)


def test_a_branch_on_a_float_is_blamed_on_the_float():
    traced = Traced(lambda recorder, k: recorder.specialize(recorder.compute(operator.gt, k, 1)), True, direct=True)
    assert [traced(k) for k in (2.0, 3.0, 0.5)] == [True, True, False]
    assert traced.variants[0].changes(0.5) == [("x", "2.0", "0.5")]
    assert [variant.guards.records[-1].text for variant in traced.variants] == ["x > 1", "not x > 1"]


def test_one_tensor_twice_is_another_variant():
    traced, x = Traced(lambda a, b: a is b), ramp(2)
    assert [traced(x, ramp(2)), traced(x, x), traced(ramp(2), x)] == [False, True, False]
    assert traced.variants[0].changes(x, x) == [("the tensors", "all different", "y is x")]


def test_overlap_is_guarded_when_an_input_is_written():
    traced = Traced(lambda a, b: a.add_(1) + b)
    traced(ramp(3), ramp(3))
    for start, count in [(3, 2), (1, 3), (3, 3)]:
        pool = ramp(6)
        traced(pool[:3], pool[start : start + 3])
        assert len(traced.variants) == count
    a, b = traced.variants[1].recording.example_inputs
    assert a.untyped_storage() is b.untyped_storage() and b.storage_offset() == 3


def test_two_storages_over_one_array_are_seen_to_overlap():
    traced, array = Traced(lambda a, b: a.add_(1) + b), np.zeros(4, np.float32)
    traced(ramp(3), ramp(3))
    with pytest.raises(Refusal, match="^shared_memory: "):
        traced(torch.from_numpy(array[:3]), torch.from_numpy(array[1:]))


def test_batch_norms_hidden_write_is_seen():
    traced = Traced(lambda x, mean, var: F.batch_norm(x, mean, var, training=True))
    traced(ramp(4, 2), ramp(2), ramp(2))
    assert any("y is written" in record.text for record in traced.variants[0].guards.records)
