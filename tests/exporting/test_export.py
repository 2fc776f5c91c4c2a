import copy
import dataclasses
import math
import random
from collections import UserDict, namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import jitnb
from benchmarks.workloads import GPT, convnet
from jitnb import Dim


@dataclasses.dataclass
class Batch:
    data: torch.Tensor
    gain: float = 2.0


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        self.blocks[1].weight = self.blocks[0].weight
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("scale", torch.full((3,), 2.0), persistent=False)
        self.shift = torch.ones(3)

    def forward(self, batch, mul):
        self.calls += 1
        return {"y": self.blocks[1](self.blocks[0](batch["Img"][1])) * self.scale * mul + self.shift + self.calls}

    def encode(self, x):
        return self.blocks[0](x).relu()


def stateful():
    torch.manual_seed(0)
    return Stateful(), ({"Img": [None, torch.randn(4, 3)]}, torch.randn(3))


def reloaded(program, tmp_path):
    program.save(tmp_path / "model.jitnb")
    return jitnb.load(tmp_path / "model.jitnb")


def test_inputs_are_told_apart_and_named():
    model, args = stateful()
    signature = jitnb.export(model, args).signature
    assert [(spec.kind, spec.name) for spec in signature.inputs] == [
        ("parameter", "p_blocks_0_weight"),
        ("parameter", "p_blocks_0_bias"),
        ("parameter", "p_blocks_1_bias"),
        ("buffer", "b_calls"),
        ("non_persistent_buffer", "b_scale"),
        ("constant", "c_shift"),
        ("user", "batch_img_1"),
        ("user", "mul"),
    ]
    assert [str(spec) for spec in signature.outputs] == ["mutation of b_calls", "user"]


def test_a_program_keeps_its_own_state(tmp_path):
    model, args = stateful()
    program = reloaded(jitnb.export(model, args), tmp_path)
    assert model.calls == 0
    for _ in range(2):
        assert_close(program(args[0], mul=args[1]), model(*args))
    assert_close(program.state_dict(), dict(model.state_dict()))
    assert_close(program.constants(), {"scale": model.scale, "shift": model.shift})


def test_methods_dataclasses_modules_and_named_results(tmp_path):
    model, _ = stateful()
    x, pair = torch.randn(2, 3), namedtuple("Pair", "low high")
    assert_close(jitnb.export(model.encode, (x,))(x), model.encode(x))

    def function(layer, batch):
        y = layer(batch.data) * batch.gain
        return pair(y.min(), y.max()), Batch(y), batch.data, y.shape[0] / 4

    shapes = {"batch": {"data": {0: "n"}}}
    program = reloaded(jitnb.export(function, (nn.Linear(3, 2), Batch(x)), dynamic_shapes=shapes), tmp_path)
    args = nn.Linear(3, 2), Batch(torch.randn(3, 7).t())
    got, want = program(*args), function(*args)
    assert_close((got[0].high, got[1].data, *got[2:]), (want[0].high, want[1].data, *want[2:]))


def test_one_program_serves_other_sizes_and_can_be_compiled(tmp_path):
    torch.manual_seed(0)
    model = GPT(vocab=30, width=16, depth=1, context=12)
    shapes = ({0: Dim("batch"), 1: Dim("length", max=12)},)
    program = reloaded(jitnb.export(model, (torch.randint(30, (3, 5)),), dynamic_shapes=shapes), tmp_path)
    compiled = jitnb.compile(program)
    for shape in ((2, 7), (5, 12), (1, 4), (1, 1)):
        ids = torch.randint(30, shape)
        assert_close(program(ids), model(ids))
    assert_close(compiled(ids := torch.randint(30, (2, 7))), model(ids))
    facts = jitnb.report(compiled).to_dict()
    assert len(facts["graphs"]) == 1 and not facts["breaks"]


def test_the_joint_graph_gives_gradients_and_batch_norm_statistics(tmp_path):
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.unused = convnet(), nn.Parameter(torch.ones(1))

        def forward(self, x, y):
            logits = F.dropout(self.net(x), 0.2)
            return logits, F.cross_entropy(logits, y)

    torch.manual_seed(0)
    model, args = Step().double(), (torch.randn(3, 3, 8, 8).double(), torch.tensor([1, 2, 3]))
    program = reloaded(jitnb.export(model, args, loss_index=1), tmp_path)
    torch.manual_seed(1)
    result, gradients = program(*args)
    torch.manual_seed(1)
    want = model(*args)
    want[1].backward()
    assert_close(result, want)
    assert_close(gradients, {name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    assert_close(program.state_dict(), {k: v for k, v in model.state_dict().items() if k != "unused"})


def test_a_branch_on_data_becomes_an_assertion(tmp_path):
    def function(x):
        return x * 2 if x.sum() > 0 else x - 1

    program = reloaded(jitnb.export(function, (torch.ones(3),)), tmp_path)
    assert_close(program(torch.arange(3.0)), function(torch.arange(3.0)))
    with pytest.raises(RuntimeError, match=r"exported with the test at .*test_export.py, line \d+ being True"):
        program(-torch.ones(3))


def test_size_one_is_refused_where_the_code_treats_it_differently():
    function = lambda x: x + (x.shape[0] > 1)
    program = jitnb.export(function, (torch.ones(4, 3),), dynamic_shapes={"x": {0: "n"}})
    with pytest.raises(ValueError, match=r"x.shape\[0\]: expected n >= 2, got n = 1"):
        program(torch.ones(1, 3))
    with pytest.raises(ValueError, match="something else where n is 1"):
        jitnb.export(function, (torch.ones(4, 3),), dynamic_shapes={"x": {0: Dim("n", min=1)}})


@pytest.fixture(scope="module")
def checked():
    def function(x, rest, k):
        x.add_(1)
        return (x.sum(0) if x.shape[0] % 2 else x[0]) * k + rest["y"].sum()

    n = Dim("n", max=9)
    args = torch.ones(3, 2), {"y": torch.ones(7)}, 1.0
    return jitnb.export(function, args, dynamic_shapes=((n, None), {"y": [2 * n + 1]}, None))


SHARED = torch.ones(7)
BAD_CALLS = [
    ((torch.ones(3, 2), {"y": torch.ones(7)}), r"expected the arguments \['x', 'rest', 'k'\], got \['x', 'rest'\]"),
    ((1, {"y": torch.ones(7)}, 1.0), "x: expected a tensor, got an int"),
    ((torch.ones(3, 2), [torch.ones(7)], 1.0), "rest: expected a dict, got a list"),
    ((torch.ones(3, 2), {"z": torch.ones(7)}, 1.0), r"rest: expected the keys \['y'\], got \['z'\]"),
    ((torch.ones(3, 2), {"y": torch.ones(7)}, 1), "k: expected 1.0, which is part of the program, got 1"),
    ((torch.ones(3, 2).double(), {"y": torch.ones(7)}, 1.0), "x.dtype: expected torch.float32, got torch.float64"),
    ((torch.ones(3, 2, device="meta"), {"y": torch.ones(7)}, 1.0), "x.device: expected cpu, got meta"),
    ((torch.ones(3), {"y": torch.ones(7)}, 1.0), r"x.dim\(\): expected 2, got 1"),
    ((torch.ones(3, 4), {"y": torch.ones(7)}, 1.0), r"x.shape\[1\]: expected 2, got 4. .*dynamic_shapes"),
    ((torch.ones(3, 2), {"y": torch.ones(8)}, 1.0), r"rest\['y'\].shape\[0\]: expected 2\*n\+1 = 7, got 8"),
    ((torch.ones(11, 2), {"y": torch.ones(23)}, 1.0), "expected 1 <= n <= 9, got n = 11"),
    ((torch.ones(4, 2), {"y": torch.ones(9)}, 1.0), r"sizes: expected \(n % 2\) != 0.*got n = 4"),
    ((SHARED[:6].view(3, 2), {"y": SHARED}, 1.0), r"x: expected memory of its own.*rest\['y'\]"),
]


@pytest.mark.parametrize(("args", "message"), BAD_CALLS)
def test_a_refusal_names_the_path_what_was_expected_and_what_came(checked, args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        checked(*args)


def test_a_written_argument_is_written(checked):
    x = torch.zeros(2, 5).t()
    assert_close(checked(x, {"y": torch.ones(11)}, 1.0), torch.full((2,), 16.0))
    assert_close(x, torch.ones(5, 2))


TOTAL, LEAF = torch.zeros(2), torch.ones(2, requires_grad=True)
BAD_EXPORTS = [
    (lambda x: (print(x), x + 1), {}, r"one graph, at .*test_export.py, line \d+"),
    (lambda x: x, {}, "does no tensor operation"),
    (lambda x: (x + 1, len), {}, r"the result\[1\] is a builtin_function_or_method"),
    (lambda x: TOTAL.add_(x), {}, "TOTAL is changed in place, but it is no buffer"),
    (lambda x: x + TOTAL, {"dynamic_shapes": [{0: "n"}]}, "works only where n = 2"),
    (lambda x: (x + 1, f"{len(x)} rows"), {"dynamic_shapes": [{0: "n"}]}, "works only where n = 2"),
    (lambda x: x + 1, {"dynamic_shapes": {"y": {0: "n"}}}, r"names 'y', but the call has only \['x'\]"),
    (lambda x: x + 1, {"dynamic_shapes": [{1: "n"}]}, "dimension 1 of x, which has 1"),
    (lambda x: x + 1, {"dynamic_shapes": [{0: 2 * Dim("n") + 1}]}, r"is 2 in the example, which is not 2\*n\+1"),
    (lambda x: x + 1, {"dynamic_shapes": [{0: Dim("n", min=3)}]}, "outside its range"),
    (lambda x: (x * LEAF).sum(), {"loss_index": 1}, "the result has 1 tensors"),
    (lambda x: x.sum(), {"loss_index": 0}, "not computed from anything that requires grad"),
    (lambda x: x * LEAF, {"loss_index": 0}, r"must have one element, but it is float32\[2\]"),
    (lambda x: x.mul_(LEAF).sum(), {"loss_index": 0}, "writes to x"),
    (lambda x: x.sum(), {"loss_index": 0, "keep": ["linear"]}, "keep cannot be combined with loss_index"),
    (lambda x: x + 1, {"keep": ["no_such"]}, "'no_such' is not an ATen operator"),
]


@pytest.mark.parametrize(("function", "options", "message"), BAD_EXPORTS)
def test_what_cannot_be_exported_says_why(function, options, message):
    with pytest.raises((TypeError, ValueError, jitnb.GraphBreakError), match=message):
        jitnb.export(function, (torch.ones(2),), **options)


def test_storing_a_tensor_warns_and_is_not_done():
    class Keeper(nn.Module):
        def forward(self, x):
            self.last = x + 1
            return self.last * 2

    model = Keeper()
    with pytest.warns(UserWarning, match="register a buffer"):
        jitnb.export(model, (torch.ones(2),))
    assert not hasattr(model, "last")


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0
        for name in ("mean", "last", "before"):
            self.register_buffer(name, torch.zeros(3))

    def forward(self, x):
        old = self.mean
        self.mean = self.mean * 0.5
        self.mean = self.mean + x.mean(0)
        self.before, self.last = self.last.mul_(2), x[0] + 1
        return old, self.mean, x + self.before, x.shape

    def grow(self, x):
        self.mean = torch.cat([self.mean, x])
        return self.mean

    def share(self, x):
        self.before = self.last.add_(x)

    def count(self, x):
        self.steps += 1
        return x * self.steps


@pytest.mark.filterwarnings("error")
def test_assigning_to_a_buffer_is_a_mutation():
    torch.manual_seed(0)
    model = Remembering()
    program = jitnb.export(model, (torch.randn(2, 3),), dynamic_shapes=({0: "n"},))
    for rows in (2, 4, 1):
        x = torch.randn(rows, 3)
        assert_close(program(x), model(x))
        assert_close(program.state_dict(), dict(model.state_dict()))


def test_an_assignment_may_not_tie_two_buffers_that_change():
    with pytest.raises(ValueError, match="last is changed in place, and assigned to before"):
        jitnb.export(Remembering().share, (torch.ones(3),))


@pytest.mark.parametrize("method", ["grow", "count"])
def test_state_that_a_program_cannot_keep_is_refused(method):
    with pytest.raises(ValueError, match="reads self.* and then changes it"):
        jitnb.export(getattr(Remembering(), method), (torch.ones(3),))


def test_a_module_that_a_function_closes_over_keeps_its_names_and_buffers():
    torch.manual_seed(0)
    model, x = nn.ModuleDict({"rnn": nn.GRU(3, 2), "norm": nn.BatchNorm1d(2)}), torch.randn(4, 3)
    loss = lambda x: model.norm(model.rnn(x)[0]).sin().sum()
    program = jitnb.export(loss, (x,), loss_index=0)
    _, gradients = program(x)
    loss(x).backward()
    assert_close(gradients, {f"model.{name}": each.grad for name, each in model.named_parameters()})
    assert_close(program.state_dict(), model.state_dict(prefix="model."))


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_a_dicts_order_is_checked_only_if_the_code_walks_it(kind):
    example, swapped = kind(a=torch.ones(1), b=torch.zeros(1)), kind(b=torch.zeros(1), a=torch.ones(1))
    assert jitnb.export(lambda d: d["a"] - d["b"], (example,))(swapped) == 1
    walking = jitnb.export(lambda d: torch.cat([d[key] for key in d]), (example,))
    assert walking(example).tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"d: expected the keys in the order \['a', 'b'\]"):
        walking(swapped)


def test_a_module_arguments_layers_and_settings_are_checked():
    model, x = lambda act: nn.Sequential(nn.Linear(2, 2), act), torch.ones(2)
    program, other = jitnb.export(lambda m, x: m(x), (model(nn.LeakyReLU(0.1)), x)), model(nn.LeakyReLU(0.1))
    assert_close(program(other, x), other(x))
    with pytest.raises(ValueError, match=r"m.1.negative_slope: expected 0.1, .* got 0.2"):
        program(model(nn.LeakyReLU(0.2)), x)
    with pytest.raises(ValueError, match=r"m.1: expected LeakyReLU .* got Tanh"):
        program(model(nn.Tanh()), x)


def test_an_arguments_other_attributes_are_inputs_too():
    class Doubled(Batch):
        def __init__(self, data):
            super().__init__(data)
            self.twice = data * 2

    function, x = lambda m, batch: batch.twice + m.shift, torch.ones(3)
    program, other = jitnb.export(function, (Stateful(), Doubled(x))), Stateful()
    other.shift = x * 5
    assert_close(program(other, Doubled(x * 3)), function(other, Doubled(x * 3)))
    with pytest.raises(ValueError, match="batch: expected a Doubled, got a Batch"):
        program(other, Batch(x))


def test_a_records_keys_leave_out_what_is_none():
    record = jitnb.export(lambda x: Batch(x + 1, None), (torch.ones(2),))(torch.ones(2))
    assert (list(record), len(record), "gain" in record, record.gain) == (["data"], 1, False, None)


def test_an_argument_at_its_default_may_be_given_or_left_out():
    function, x = lambda x, k=2, mask=None: x * k, torch.ones(2)
    assert_close(jitnb.export(function, (x, 2, None))(x), x * 2)
    assert_close(jitnb.export(function, (x,))(x, 2, mask=None), x * 2)
    with pytest.raises(ValueError, match="k: expected 3, which is part of the program, got 2"):
        jitnb.export(function, (x, 3))(x)
    with pytest.raises(TypeError, match="expected the arguments"):
        jitnb.export(function, (x,))(x, 2.0)


def test_torchs_encoder_is_exported_with_a_padding_mask():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    x, mask = torch.randn(2, 3, 4), {"src_key_padding_mask": torch.arange(3).expand(2, 3) > 1}
    assert_close(jitnb.export(model, (x,), mask)(x, **mask), model(x, **mask))


def test_replacing_nothing_is_an_error():
    with pytest.raises(ValueError, match="no node matches 'linear'"):
        jitnb.export(nn.Linear(2, 2), (torch.ones(2),)).replace("linear", F.gelu)


def test_graph_tools(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2), nn.ReLU()), torch.randn(5, 3)
    program = jitnb.export(model, (x,), keep=["linear"])
    assert len(program.find("linear")) == 2 and not program.find(torch.ops.aten.addmm)

    parts = program.split("linear")
    assert [name for name, _ in parts.graph.named_children()] == ["part_0", "part_1"]
    assert_close(parts(x), model(x))
    assert str(program.split(program.find("linear"))) == str(parts) and len(parts.find("relu")) == 2
    assert str(parts.inline()) == str(program)

    changed, wanted = parts.replace("relu", lambda y: y * torch.sigmoid(y)), copy.deepcopy(model)
    wanted[1] = wanted[3] = nn.SiLU()
    assert_close(changed(x), wanted(x))
    assert_close(program(x), model(x))
    with pytest.raises(ValueError, match="Export the edited program again"):
        changed.save(tmp_path / "changed")
    assert_close(reloaded(jitnb.export(changed, (x,)), tmp_path)(x), wanted(x))


def test_it_shows_itself_with_the_users_text_escaped():
    program = jitnb.export(lambda d: d["<b>"] + 1, ({"<b>": torch.ones(2)},))
    assert "d['<b>']: float32[2]" in str(program) and "aten.add" in str(program)
    assert "d[&#x27;&lt;b&gt;&#x27;]" in program._repr_html_()


def test_a_derived_size_is_one_only_where_that_is_seen_to_be_right():
    def example(size):
        return torch.ones(size), torch.ones(size - 1)

    def exported(function, **limits):
        n = Dim("n", **limits)
        return jitnb.export(function, example(5), dynamic_shapes=({0: n}, {0: n - 1}))

    assert exported(lambda x, y: x.sum() + y)(*example(2)).tolist() == [3.0]
    branching = lambda x, y: x.sum() + (y if len(y) > 1 else -y)
    with pytest.raises(ValueError, match="expected n >= 3, got n = 2"):
        exported(branching)(*example(2))
    with pytest.raises(ValueError, match="where n is 2. Give that Dim min=3"):
        exported(branching, min=2)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda self: self.whole.add_(1), "whole is changed in place, and shares memory with part"),
        (lambda self: self.part.unfold(0, 2, 2).add_(1), "part is changed in place, and has gaps"),
    ],
)
def test_a_write_that_a_copy_of_the_state_would_get_wrong_is_refused(write, message):
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(6, 6))
            self.register_buffer("part", self.whole[1:, ::2])

        def forward(self, x):
            write(self)
            return self.part + x

    with pytest.raises(ValueError, match=message):
        jitnb.export(Shared(), (torch.ones(3),))


def test_a_program_keeps_the_default_dtype_that_it_was_exported_under(tmp_path):
    function = lambda x: (x / 3, x.sin(), (x > 0) * 0.1, torch.full((2,), 0.1), torch.where(x > 1, 0.1, 0.2))
    x = torch.arange(3)
    torch.set_default_dtype(torch.float64)
    try:
        expected, program = function(x), jitnb.export(function, (x,))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(reloaded(program, tmp_path)(x), expected, rtol=0, atol=0)


def test_an_example_of_zeros_does_not_hide_what_differs_at_size_one():
    example = torch.zeros(3)
    program = jitnb.export(lambda x: x * (2 if len(x) == 1 else 3), (example,), dynamic_shapes=({0: "n"},))
    with pytest.raises(ValueError, match="expected n >= 2"):
        program(torch.ones(1))
    assert not example.any()
    assuming = jitnb.export(lambda x: x + 1 if x.sum() == 0 else x, (example,), dynamic_shapes=({0: "n"},))
    assert assuming(torch.zeros(1)).tolist() == [1.0]


def test_sizes_that_matter_only_together_are_not_both_allowed_to_be_one():
    function = lambda x: x * (2 if x.shape[0] == 1 and x.shape[2] == 1 and x.shape[1] > 1 else 3)
    program = jitnb.export(function, (torch.ones(2, 3, 4),), dynamic_shapes=(("a", "b", "c"),))
    assert program(torch.ones(1, 1, 2)).tolist() == [[[3.0, 3.0]]]
    with pytest.raises(ValueError, match="expected c >= 2"):
        program(torch.ones(1, 3, 1))


def test_an_edit_that_cannot_work_says_why():
    program = jitnb.export(nn.ReLU(), (torch.ones(3),))
    with pytest.raises(ValueError, match="no tensor of its own"):
        program.replace("relu", lambda x: x * torch.ones(3))
    assert program.replace("relu", lambda x: x + x.new_ones(3))(torch.ones(3)).tolist() == [2.0] * 3
    with pytest.raises(TypeError, match="not 3"):
        program.find(3)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs) * 2


ONES, LAYER = torch.ones(2, 2), nn.Linear(2, 2)
BAD_EXAMPLES = [
    (nn.Linear, (ONES,), {}, "takes a module, a method or a function"),
    (torch.sin, ONES, {}, "args must be a tuple of the arguments, not a Tensor"),
    (torch.sin, (ONES,), {"kwargs": [1]}, "kwargs must be a dict"),
    (lambda x: x + 1, (ONES,), {"kwargs": {"x": ONES}}, "x is given both by position and by name"),
    (lambda x: x + 1, ({"a": [object()]},), {}, r"x\['a'\]\[0\] is a object. An exported program takes tensors"),
    (lambda x: x + 1, ({1.5: ONES},), {}, "dicts with string or int keys"),
    (lambda x: x + 1, (ONES.as_subclass(Doubling),), {}, "x is sparse, nested, quantized or of a subclass"),
    (lambda x: x.t_() + 1, (ONES,), {}, "changes the shape or flags of a tensor from outside"),
    (lambda x: x.set_(x + 1), (ONES,), {}, "set_.* concerns a tensor's memory"),
    (lambda x: x + x.new_ones(3), (ONES,), {}, r"add\(\) cannot be traced .* RuntimeError: .*broadcast"),
    (lambda x: x * random.random(), (ONES,), {}, "random"),
    (lambda a, b: a(b.weight), (LAYER, LAYER), {}, "b.weight and a.weight are one tensor in the example"),
    (lambda x: x + 1, (ONES[:1],), {"dynamic_shapes": [["n", None]]}, r"x.shape\[0\] is 1 in the example"),
    (lambda x: x + 1, (ONES,), {"dynamic_shapes": [["n"]]}, "for x must be a dict, or a tuple of 2 entries"),
    (lambda x: x + 1, (ONES,), {"dynamic_shapes": [{0: 2}]}, "must be a Dim, a name or None, not 2"),
    (lambda x: x + 1, (ONES,), {"dynamic_shapes": [["n", Dim("n", max=5)]]}, "two Dims named n"),
    (lambda x: x + 1, (ONES,), {"dynamic_shapes": [{0: Dim("n", min=0)}]}, "its min must be at least 1, not 0"),
    (lambda x, k: x * k, (ONES, 0.5), {"dynamic_shapes": {"k": "k"}}, "k, which is no tensor or int"),
    (lambda m: m.bias + 1, (LAYER,), {"dynamic_shapes": [{"bias": ["n"]}]}, "sizes of a module's tensors are fixed"),
]


@pytest.mark.parametrize(("function", "args", "options", "message"), BAD_EXAMPLES)
def test_a_bad_example_says_why(function, args, options, message):
    with pytest.raises((TypeError, ValueError, jitnb.GraphBreakError), match=message):
        jitnb.export(function, args, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dim("a b"), "must be an identifier"),
        (lambda: Dim("n", max=2.0), "max must be an int"),
        (lambda: Dim("n", min=3, max=2), "min=3 is above max=2"),
        (lambda: Dim("n") * Dim("m"), "a positive int times it, plus an int"),
    ],
)
def test_a_bad_dim_says_why(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_arguments_choose_their_names_first_and_a_clash_is_numbered():
    program = jitnb.export(lambda mul, d: mul * d["a-b"] * d["A b"], (ONES, {"a-b": ONES, "A b": ONES}))
    names = [node.name for node in program.graph.graph.nodes]
    assert names == ["mul", "d_a_b", "d_a_b_1", "mul_1", "mul_2", "output"]


def test_constants_fields_and_modules_are_checked():
    function = lambda layer, batch, fill: layer(batch.data).nan_to_num(fill)
    program = jitnb.export(function, (LAYER, Batch(ONES, None), math.nan))
    assert_close(program(LAYER.state_dict(), Batch(ONES, None), float("nan")), LAYER(ONES))
    for layer, batch, message in [
        (LAYER, Batch(ONES, ONES), "batch.gain: expected None, which is part of the program, got a tensor"),
        (nn.Linear(2, 2, bias=False), Batch(ONES, None), r"layer: expected the keys \['weight', 'bias'\]"),
        (nn.Linear(2, 2).eval(), Batch(ONES, None), "expected a Linear in training mode, got a Linear in eval mode"),
        (nn.LayerNorm((2, 2)), Batch(ONES, None), "got a LayerNorm"),
        (LAYER, Batch(ONES.to_sparse(), None), "batch.data.layout: expected torch.strided"),
    ]:
        with pytest.raises(ValueError, match=message):
            program(layer, batch, math.nan)


def test_a_condition_on_several_sizes_is_checked():
    function = lambda x, y, z: torch.cat([x, y]) + z
    shapes = [[Dim(name, min=2)] for name in "abc"]
    program = jitnb.export(function, [torch.ones(n) for n in (2, 3, 5)], dynamic_shapes=shapes)
    assert program(*(torch.ones(n) for n in (4, 2, 6))).tolist() == [2.0] * 6
    with pytest.raises(ValueError, match="got a = 4, b = 2, c = 5"):
        program(*(torch.ones(n) for n in (4, 2, 5)))


def test_a_joint_graph_takes_any_result_and_gives_an_arguments_gradient():
    function = lambda x, y: {"same": x, "view": (z := x * y).t(), "loss": z.sum()[None]}
    x = torch.rand(2, 2, requires_grad=True)
    result, gradients = jitnb.export(function, (x, x), loss_index=2)(x, x * 3)
    assert_close((result, gradients), (function(x, x * 3), {"x": x * 3, "y": x}))


def test_exporting_is_announced_to_the_code_and_leaves_no_trace():
    class Meddling(nn.Linear):
        def forward(self, x):
            scale = F.dropout(x, 0.5).sum().item() * 0 + torch.compiler.is_exporting()
            torch.set_grad_enabled(False)
            torch.set_autocast_enabled("cpu", True)
            return self.bias * scale

    model = Meddling(2, 2)
    model.register_state_dict_pre_hook(lambda *_: pytest.fail("the state dict was asked for"))
    random_state = torch.get_rng_state()
    program = jitnb.export(model, (ONES,))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_exporting()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(program(ONES), model.bias.data)


def test_exporting_a_program_again_keeps_the_kinds_of_its_state():
    model, args = stateful()
    program = jitnb.export(model, args)
    again = jitnb.export(program, args)
    assert again.signature.inputs[:6] == program.signature.inputs[:6]
    assert_close(again(*args), program(*args))
    assert_close(again.state_dict(), program.state_dict())


def test_a_composite_that_may_alias_is_not_kept_whole():
    program = jitnb.export(lambda x: x.t().reshape(-1).add_(1) @ x.flatten(), (ONES,), keep=["reshape", "matmul"])
    assert program.find("matmul") and not program.find("reshape") and program(ONES) == 8


def test_a_field_may_have_the_name_of_a_mappings_method():
    cache = dataclasses.make_dataclass("Cache", ["keys", "values"])
    result = jitnb.export(lambda x: cache(x + 1, x + 2), (ONES,))(ONES)
    assert_close((result.keys, result["values"]), (ONES + 1, ONES + 2))


def test_a_list_does_not_pass_for_a_tuple():
    x = torch.arange(9.0).view(3, 3)
    program = jitnb.export(lambda x, index: x[index], (x, (0, 1)))
    assert program(x, (0, 1)) == x[0, 1]
    with pytest.raises(ValueError, match="index: expected a tuple, got a list"):
        program(x, [0, 1])
