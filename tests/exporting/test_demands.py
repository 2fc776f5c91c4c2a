"""Whatever the code sees of a call besides its values, a program gives the function's result or refuses the call."""

import dataclasses
import functools

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import jitnb
from tests.exporting.test_export import reloaded

A, B, C = torch.zeros(2), torch.ones(2), torch.full((2,), 3.0)


def doubling_positional_arguments(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*(each * 2 for each in args), **kwargs)

    return wrapper


@pytest.mark.parametrize(
    "function",
    [
        lambda **named: torch.cat(list(named.values())),
        lambda **named: list(named.values())[1] + 1,
        lambda **named: {name: each + 1 for name, each in named.items()},
    ],
)
def test_keywords_that_the_code_walks_must_come_in_the_examples_order(function, tmp_path):
    program = reloaded(jitnb.export(function, (), {"a": A, "b": B, "c": C}), tmp_path)
    assert_close(program(a=C, b=A, c=B), function(a=C, b=A, c=B))
    with pytest.raises(ValueError, match=r"expected 0 by position and then \['a', 'b', 'c'\]"):
        program(b=B, a=A, c=C)


def test_keywords_that_are_only_passed_on_may_come_in_any_order():
    inner = lambda a, b: a - b
    assert_close(jitnb.export(lambda **named: inner(**named), (), {"a": A, "b": B})(b=C, a=B), B - C)


def test_a_decorator_may_tell_position_from_keyword():
    function = doubling_positional_arguments(lambda x: x + 1)
    program = jitnb.export(function, (B,))
    assert_close(program(C), function(C))
    with pytest.raises(ValueError, match="expected 1 by position"):
        program(x=C)
    assert_close(jitnb.export(torch.no_grad()(lambda x: x + 1), (B,))(x=C), C + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k: q + 1 if q is k else q - k,
        lambda q, k: q + 1 if q.float() is not k else q - k,
        lambda q, k: q + 1 if id(q) == id(k) else q - k,
        lambda q, k: (q + k) * len({q: 0, k: 0}),
    ],
)
def test_code_that_asks_whether_two_arguments_are_one_gets_the_examples_answer(function, tmp_path):
    same, different = (reloaded(jitnb.export(function, example), tmp_path) for example in ((A, A), (A, B)))
    assert_close([same(C, C), different(C, B)], [function(C, C), function(C, B)])
    with pytest.raises(ValueError, match="k: expected the very tensor that q is"):
        same(C, B)
    with pytest.raises(ValueError, match="k: expected another tensor than q"):
        different(C, C)


def test_attention_takes_one_tensor_or_three():
    layer, (x, y) = nn.MultiheadAttention(2, 1), torch.rand(2, 3, 2)
    program = jitnb.export(layer, (x, x, x))
    assert_close([program(x, x, x), program(x, y, y)], [layer(x, x, x), layer(x, y, y)])


def write_to_copy(x):
    x.contiguous().add_(1)
    return x * 1


def write_to_original(x):
    doubled = x * 2
    flat = doubled.flatten()
    doubled[0] = 7
    return flat


@pytest.mark.parametrize(
    "function",
    [
        write_to_copy,
        write_to_original,
        lambda x: x + x.stride(0),
        lambda x: x + 1 if x.is_contiguous() else x - 1,
        lambda x: x + (x.contiguous() is x),
        lambda x: (x + 1).as_strided((2,), (1,)),
    ],
)
def test_code_that_depends_on_strides_takes_contiguous_tensors(function, tmp_path):
    make = lambda: torch.arange(6.0).view(2, 3)
    program = reloaded(jitnb.export(function, (make(),)), tmp_path)
    assert_close(program(make()), function(make()))
    with pytest.raises(ValueError, match=r"x: expected a contiguous tensor.* got the strides \(1, 2\)"):
        program(torch.zeros(3, 2).t())
    with pytest.raises(ValueError, match="x must be contiguous"):
        jitnb.export(function, (torch.zeros(3, 2).t(),))


def test_other_code_takes_any_strides():
    function, x = lambda x: (x.reshape(-1) * 2).relu_(), torch.randn(3, 2).t()
    assert_close(jitnb.export(function, (x,))(x), function(x))


def test_memory_that_is_written_is_shared_with_no_argument():
    values = numpy.zeros(3, "float32")
    with pytest.raises(ValueError, match="x: expected memory of its own"):
        jitnb.export(lambda x, y: x.add_(1) + y, (A, B))(torch.from_numpy(values[:2]), torch.from_numpy(values[1:]))

    model = nn.Module()
    model.register_buffer("total", torch.zeros(2))
    program = jitnb.export(lambda x: model.total.add_(1) + x, (A,))
    with pytest.raises(ValueError, match="model.total: expected memory of its own"):
        program(program.state_dict()["model.total"])


def layer(power=2, act=lambda x: x + 1, gain=1.0, table=(1.0, 2.0), shift=0, hook=None):
    class Layer(nn.Linear):
        SHIFT = shift
        forward = (lambda self, x: self.rest(x**2)) if power == 2 else (lambda self, x: self.rest(x**3))

        def rest(self, x):
            return self.act(super().forward(x)) * self._options["gain"] * self.tables[0] + self.SHIFT

    made = Layer(2, 2)
    made.act, made._options, made.tables = act, {"gain": gain}, [torch.tensor(table)]
    if hook:
        made.register_forward_hook(hook)
    return nn.Sequential(made)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"power": 3}, "'s code"),
        ({"shift": 1}, "'s code"),
        ({"act": lambda x: x + 2}, ".act"),
        ({"gain": 2.0}, "._options"),
        ({"table": (1.0, 3.0)}, ".tables"),
        ({"hook": lambda module, args, y: -y}, "'s hooks"),
    ],
)
def test_all_of_a_module_argument_that_is_part_of_the_program_is_checked(change, part, tmp_path):
    program, other = reloaded(jitnb.export(lambda m, x: m(x), (layer(), C)), tmp_path), layer()
    assert_close([program(other, C), program(jitnb.compile(other), C)], [other(C)] * 2)
    with pytest.raises(ValueError, match=f"m.0{part}: expected the example's"):
        program(layer(**change), C)


@pytest.mark.breaks("disabled")
def test_a_module_arguments_code_is_checked_when_the_program_is_compiled_or_exported():
    program, other = jitnb.export(lambda m, x: m(x), (layer(), C)), layer()
    for run in (jitnb.compile(program), jitnb.export(program, (layer(), C))):
        assert_close(run(other, C), other(C))
        with pytest.raises(ValueError, match="m.0's code"):
            run(layer(power=3), C)
    with pytest.raises(ValueError, match="m.0's code"):
        jitnb.export(program, (layer(power=3), C))


def test_a_dataclass_arguments_code_is_checked():
    def batch(method):
        return dataclasses.make_dataclass("Batch", ["x"], namespace={"scaled": method})(C)

    program = jitnb.export(lambda b: b.scaled(), (batch(lambda self: self.x * 2),))
    assert_close(program(batch(lambda self: self.x * 2)), C * 2)
    with pytest.raises(ValueError, match="b's code"):
        program(batch(lambda self: self.x * 3))


def test_cond_takes_the_examples_branch_or_refuses():
    program = jitnb.export(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (B,))
    for run in (program, jitnb.compile(program)):
        assert_close(run(C), C.sin())
        with pytest.raises(RuntimeError, match="being True"):
            run(-C)


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.cache, self.history, self.is_first, self.calls = torch.zeros(2), None, [], True, 0

    def recurrent(self, x):
        self.hidden = self.hidden + x
        return self.hidden

    def caching(self, x):
        if self.cache is None:
            self.cache = x * 2
        return self.cache + x

    def lazy(self, x):
        if not hasattr(self, "first"):
            self.first = x * 2
        return self.first + x

    def listing(self, x):
        self.history.append(x + 1)
        return torch.stack(self.history)

    def flagging(self, x):
        gain, self.is_first = 2 if self.is_first else 1, False
        return x * gain

    def counting(self, x):
        self.calls += 1
        return x + 1, self.calls

    def harmless(self, x):
        self.calls += 1
        self.history.append(x + 1)
        was_first, self.is_first = self.is_first, False
        self.is_first = was_first
        return x + was_first


@pytest.mark.parametrize("method", ["recurrent", "caching", "lazy", "listing", "flagging", "counting"])
def test_python_state_that_the_next_call_would_read_is_refused(method):
    with pytest.raises(ValueError, match="reads self.* and then changes it"):
        jitnb.export(getattr(Keeping(), method), (B,))


def test_a_filled_cache_and_state_that_no_result_depends_on_are_exported():
    model = Keeping()
    model.caching(B)
    assert_close(jitnb.export(model.caching, (B,))(C), model.caching(C))
    with pytest.warns(UserWarning, match="stores a result"):
        assert_close(jitnb.export(model.harmless, (B,))(C), model.harmless(C))
