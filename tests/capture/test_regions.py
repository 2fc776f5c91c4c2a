"""A repeated block is compiled once, and blocks that differ in any way still give eager's results."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitnb
from jitnb.autograd import Compilers
from jitnb.capture import limits
from jitnb.graphs.contracts import CompiledGraph
from tests.capture.harness import run_cell
from tests.comparing import assert_same

X = torch.tensor([[1.0, -2.0, 3.0]], requires_grad=True)  # like the input of every layer after the first


class Block(nn.Module):
    def __init__(self, act="tanh"):
        super().__init__()
        self.layer, self.act = nn.Linear(3, 3), act

    def forward(self, x):
        return x + getattr(self.layer(x), self.act)()


def _marked(**settings):
    return type("Block", (Block,), {"forward": jitnb.region(Block.forward, **settings)})


def _reuse(capture):
    return [each.reused for each in capture.journal.units[0].regions]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_layers_share_one_graph_and_each_gets_its_own_gradient(capture, fullgraph):
    block = _marked()
    model = nn.Sequential(*[block() for _ in range(12)])
    eager, compiled = copy.deepcopy(model), capture(model, fullgraph=fullgraph)
    for _ in range(2):
        for each in (compiled, eager):
            each(X).sum().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
    assert len(capture.graphs) == 1 and _reuse(capture) == [False] + [True] * 11
    assert not (capture.breaks or capture.recompiles or capture.fallbacks)


def test_a_layer_that_differs_gets_its_own_version_and_the_report_says_why(capture):
    block = _marked()
    model = nn.Sequential(block(), block("sin"), block(), block("sin"))
    assert_same(capture(model)(X), model(X))
    assert _reuse(capture) == [False, False, True, True] and not capture.recompiles
    assert capture.journal.units[0].regions[1].reason == "self.act is 'sin', not 'tanh'"


def test_duplicates_closures_constant_types_and_containers_are_told_apart(capture):
    subtract, scale = jitnb.region(lambda a, b: [a - b]), jitnb.region(lambda x, k: x * k)
    by = [*map(lambda k: jitnb.region(lambda x: x * k), (2, 3))]

    def f(x, y, n):
        return subtract(x, x), subtract(x, y), by[0](x), by[1](x), scale(n, 1), scale(n, 1.0)

    args = X, X * 5, torch.arange(3)
    assert_same(capture(f)(*args), f(*args))


@pytest.mark.breaks("tensor_value")
def test_a_body_may_break_write_to_its_inputs_and_raise(capture):
    log = []

    @jitnb.region
    def body(x, rows):
        log.append(x.add_(1).sum().item())
        return x[0, rows]

    def f(x):
        try:
            return [body(x, torch.tensor([row])) for row in (0, 1, 9)]
        except IndexError:
            return x

    assert_same(capture(f)(X.detach().clone()), f(X.detach().clone()))
    assert log == [5.0, 8.0, 11.0] * 2 and capture.kinds == ["tensor_value"]


def test_past_max_reuse_entries_calls_are_inlined(capture):
    block = _marked(max_reuse_entries=1)
    model = nn.Sequential(block(), block("sin"), block())
    compiled = capture(model)
    for _ in range(3):
        assert_same(compiled(X), model(X))
    assert "inlined" in capture.journal.units[0].regions[1].reason
    assert len(capture.graphs) == 2 and _reuse(capture)[:3] == [False, False, True] and not capture.fallbacks


def test_a_reuse_hash_that_is_too_coarse_is_reported_and_harmless(capture):
    block = _marked(reuse_hash_fn=lambda self, x: 0)
    model = nn.Sequential(block(), block("sin"))
    assert_same(capture(model)(X), model(X))
    assert "reuse_hash_fn" in capture.journal.units[0].regions[1].reason
    with pytest.raises(TypeError, match="must return an int"):
        capture(nn.Sequential(_marked(reuse_hash_fn=lambda self, x: "key")()))(X)


def test_a_reuse_hash_may_read_data_and_its_body_have_side_effects(capture):
    log = []
    body = jitnb.region(lambda x: log.append(len(log)) or x + 1, reuse_hash_fn=lambda x: int(x.sum()) % 2)
    assert_same(capture(lambda x: body(body(body(x))))(X), X + 3)
    assert log == [0, 1, 2] and _reuse(capture) == [False, False, True]


def test_other_shapes_and_modes_do_not_use_up_the_entries(capture):
    block = _marked(max_reuse_entries=2)
    model = nn.Sequential(block(), block(), block())
    compiled = capture(model)
    for x in (X, torch.ones(2, 3), torch.ones(2, 2, 3)):
        assert_same(compiled(x), model(x))
    with torch.no_grad():
        assert_same(compiled(X), model(X))
    assert not any("inlined" in region.reason for region in capture.journal.units[0].regions)


def test_a_higher_limit_takes_back_what_was_inlined(capture):
    for limit in (1, 8):
        block = _marked(max_reuse_entries=limit)
        model = nn.Sequential(block(), block("sin"))
        for _ in range(2):
            assert_same(capture(model)(X), model(X))
    assert "inlined" not in capture.journal.units[-1].regions[-1].reason


def test_a_reuse_hash_can_be_verified(capture):
    block = _marked(reuse_hash_fn=lambda self, x: len(self.act), verify_reuse_hash=True)
    model = nn.Sequential(block("sin"), block("tanh"), block("sin"))
    compiled = capture(model)
    for x in (X, torch.ones(2, 3)):
        assert_same(compiled(x), model(x))
    model[2].act = "cos"
    with pytest.raises(ValueError, match="gave the key of an earlier call, but self.act is 'cos', not 'sin'"):
        compiled(X)


def test_a_body_may_alias_close_over_an_intermediate_and_read_what_its_caller_wrote(capture):
    state = {"gain": 1}
    aliasing, reading = jitnb.region(lambda x: (x, x[0], {"y": x * 2})), jitnb.region(lambda x: x * state["gain"])

    def f(x):
        y = x + 1
        same, row, nested = aliasing(y)
        row.add_(1)
        state["gain"] = 2
        first = reading(y)
        state["gain"] = 3
        return same is y, nested, first, reading(y), jitnb.region(lambda z: z * y)(x)

    assert_same(capture(f)(X), f(X))
    assert _reuse(capture) == [False] * 3 and not capture.fallbacks


def test_calls_in_another_order_tell_duplicates_apart_too(capture):
    subtract = jitnb.region(lambda a, b: a - b)
    f = lambda x, y: (subtract(x, y), subtract(x, x), subtract(y, x))
    assert_same(capture(f)(X, X * 5), f(X, X * 5))
    assert capture.graphs


def test_new_settings_take_effect_when_a_cell_is_run_again():
    seen, names = [], {"jitnb": jitnb}
    for label in "ab":
        names["backend"] = lambda graph, inputs, label=label: seen.append(label) or graph.forward
        run_cell("body = jitnb.region(lambda x: x.sin(), backend=backend)\ndef f(x): return body(x)", names)
        assert_same(jitnb.compile(names["f"], backend="eager")(X), X.sin())
    assert seen == ["a", "b"]


def test_a_region_has_options_of_its_own():
    seen = []
    body = jitnb.region(lambda x: x.sin(), backend=lambda graph, inputs: seen.append(graph) or graph.forward)
    assert_same(jitnb.compile(lambda x: body(body(x + 1)) * 2, backend="eager")(X), (X + 1).sin().sin() * 2)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"function": 3}, "takes a function"),
        ({"max_reuse_entries": 0}, "positive"),
        ({"reuse_hash_fn": 1}, "must be a function"),
        ({"verify_reuse_hash": True}, "needs a reuse_hash_fn"),
        ({"speed": 1}, "no option 'speed'"),
        ({"partitioner": "best"}, "partitioner must be"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jitnb.region(**settings)


@pytest.mark.parametrize(
    ("threshold", "options", "calls"),
    [(1, {}, 8), (10**6, {}, 0), (1, {"fullgraph": True}, 8), (1, {"fullgraph": True, "backend": print}, 0)],
)
def test_large_repeated_blocks_are_regions_by_themselves(capture, monkeypatch, threshold, options, calls):
    monkeypatch.setattr(limits, "MULTIPLICATIONS_WORTH_A_REGION", threshold)
    model = nn.Sequential(*[Block() for _ in range(8)])
    assert_same(capture(model, **options)(X), model(X))
    assert len(capture.graphs) == 1 and len(_reuse(capture)) == calls and not capture.breaks


def test_a_region_is_inlined_while_a_generator_is_half_run(capture):
    body = jitnb.region(lambda x: x.sin())

    def f(x):
        for k in (each for each in (1, 2)):
            x = body(x * k)
        return x

    assert_same(capture(f, fullgraph=True)(X), f(X))
    assert len(capture.graphs) == 1
    assert [each.reason for each in capture.journal.units[0].regions] == ["inlined, since a generator is half run"] * 2


def test_a_region_is_inlined_in_a_checkpoint(capture):
    body = jitnb.region(lambda x: x.sin())
    f = lambda x: checkpoint(lambda y: body(y) * 2, x, use_reentrant=False) + 1
    assert_same(capture(f, fullgraph=True)(X), f(X))
    (record,) = capture.journal.units[0].regions
    assert not record.reused and "checkpoint" in record.reason and len(capture.graphs) == 1


def test_checkpointed_layers_share_their_code_and_its_recomputation():
    block = _marked(reuse_hash_fn=lambda self, x: 0)
    layers = nn.ModuleList([block(), block(), block()])

    def f(x):
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x.sum()

    compiled = jitnb.compile(f, fullgraph=True, backend="aot_eager")
    assert_same(*(torch.autograd.grad(each(X), list(layers.parameters())) for each in (compiled, f)))
    assert [call["reused"] for call in jitnb.report(compiled).to_dict()["regions"]] == [False, True, True]


def test_a_new_batch_size_is_not_blamed_on_the_first_layers_other_version():
    block = _marked()
    model = jitnb.compile(nn.Sequential(block(), block(), block()), backend="aot_eager")
    for rows in (2, 5):
        model(torch.ones(rows, 3))
    recompiles = jitnb.report(model).to_dict()["recompiles"]
    assert [[change["name"] for change in each["changes"]] for each in recompiles] == [["x.shape"]] * 2


def test_a_regions_recompile_names_the_line_that_called_the_model():
    body = jitnb.region(lambda x: x.sin())
    compiled = jitnb.compile(lambda x: body(x), backend="aot_eager")
    compiled(torch.ones(2))
    line, _ = sys._getframe().f_lineno, compiled(torch.ones(2, dtype=torch.float64))
    assert [each["caller"] for each in jitnb.report(compiled).to_dict()["recompiles"]] == [f"test_regions.py:{line}"]


def test_the_summary_tells_of_a_region_that_was_given_up():
    block = _marked(max_reuse_entries=1)
    model = jitnb.compile(nn.Sequential(block(), block("sin")), backend="aot_eager")
    model(X)
    assert "max_reuse_entries=1 is reached" in (text := " ".join(str(jitnb.report(model)).split()))
    assert "This one call ran eagerly" in text and "compiled for its first call" not in text


def test_an_edited_region_is_called_by_its_name(capture):
    names = run_cell("import jitnb\n@jitnb.region\ndef body(x): return x.sin()\ndef f(x): return body(x) + 1", {})
    compiled = capture(names["f"])
    compiled(X)
    run_cell("@jitnb.region\ndef body(x): return x.cos()", names)
    assert_same(compiled(X), X.cos() + 1)
    assert [each.changes[0].name for each in capture.journal.units[0].recompiles] == ["body"]


@pytest.mark.parametrize("layers, is_watched", [(2, True), (limits.DEEP_MODEL, False)])
def test_a_regions_peak_memory_counts_unless_it_is_one_of_many(layers, is_watched):
    peaks = []

    def forward_compiler(graph):
        peaks.append(graph.contract.eager_peak)
        return CompiledGraph(graph.module)

    block = _marked()
    model = nn.Sequential(*[block() for _ in range(layers)])
    jitnb.compile(model, backend=Compilers(*[forward_compiler] * 3))(X)
    assert [peak is not None for peak in peaks] == [is_watched]


def test_the_layers_of_an_unmodified_transformer_share_their_code(capture, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(limits, "MULTIPLICATIONS_WORTH_A_REGION", 1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=8, **sizes))
    ids = torch.randint(9, (2, 3))
    got, want = capture(model, fullgraph=True)(ids), model(ids)
    assert_same(got.last_hidden_state, want.last_hidden_state)
    assert_same(*([layer.keys for layer in each.past_key_values.layers] for each in (got, want)))
    assert _reuse(capture) == [False] + [True] * 7


LIBRARY = """
import contextlib

@contextlib.contextmanager
def scaled(settings):
    settings["scale"] = 2
    try:
        yield
    finally:
        settings["scale"] = 1
"""


@pytest.mark.parametrize(("fullgraph", "reused"), [(False, 7), (True, 0)])
def test_a_librarys_with_block_does_not_keep_layers_from_sharing_code(capture, monkeypatch, fullgraph, reused):
    monkeypatch.setattr(limits, "MULTIPLICATIONS_WORTH_A_REGION", 1)
    library, settings, model = {}, {}, nn.Sequential(*[Block() for _ in range(8)])
    exec(compile(LIBRARY, "/site-packages/library.py", "exec"), library)

    def f(x, fails):
        with library["scaled"](settings):
            y = model(x) * settings["scale"]
            if fails:
                raise KeyError("inside")
        return y + settings["scale"]

    compiled = capture(f, fullgraph=fullgraph)
    assert_same(compiled(X, False), f(X, False))
    assert sum(each.reused for each in capture.journal.units[0].regions) == reused and not capture.breaks
    if not fullgraph:
        with pytest.raises(KeyError, match="inside"):
            compiled(X, True)
    assert settings == {"scale": 1}


@pytest.mark.parametrize("name", ["parameters", "named_parameters"])
def test_a_block_may_give_torchs_method_names_another_meaning(capture, monkeypatch, name):
    monkeypatch.setattr(limits, "TENSORS_OF_A_BLOCK", 2)
    model = nn.Sequential(*[Block() for _ in range(limits.DEEP_MODEL)])
    for module in (model, *model):
        setattr(module, name, {"rate": 0.1})
    assert_same(capture(model)(X), model(X))
    assert sum(_reuse(capture)) == limits.DEEP_MODEL - 1 and not capture.fallbacks
