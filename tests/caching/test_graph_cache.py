"""The disk cache of whole graphs. `python -m tests.caching` is the long form of the first tests here."""

import errno
import json
import random
import zlib
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitnb
from jitnb.api import JOURNAL
from jitnb.autograd import pipeline
from jitnb.backends import host
from jitnb.caching import keys
from jitnb.disk import DiskCache
from jitnb.loops.rules.table import RULES, Rule
from tests.caching.__main__ import in_a_new_process
from tests.caching.variations import CHOICES, PLAIN, PROGRAMS, check, neighbour, random_case

FORWARD, BACKWARD = (f"the {phase} code came from the disk cache" for phase in ("forward", "backward"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JITNB_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JITNB_GRAPH_CACHE", "1")
    return tmp_path / "graphs"


@pytest.fixture
def work(monkeypatch):
    """Calls a function as a new process would, compares it with eager, and lists the slow steps that were taken."""
    steps = []

    def noting(original):
        return lambda *args, **kwargs: steps.append(original.__name__) or original(*args, **kwargs)

    monkeypatch.setattr(pipeline, "trace_joint", noting(pipeline.trace_joint))
    monkeypatch.setattr(host, "lower", noting(host.lower))

    def run(function=lambda x: (x * 2).sin().sum(1), x=None, **options):
        jitnb.reset()
        steps.clear()
        x = torch.linspace(0, 1, 12).view(3, 4).requires_grad_() if x is None else x
        got, want = jitnb.compile(function, fullgraph=True, **options)(x), function(x)
        torch.testing.assert_close(got, want)
        if want.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (got, want)))
        return list(steps)

    return run


EVERYTHING = ["trace_joint", "lower", "lower"]


@pytest.mark.parametrize("program", [name for name in PROGRAMS if name not in ("guards", "operator")])
def test_a_hit_gives_the_bits_and_the_report_of_a_compile(program):
    case = PLAIN | {"program": program}
    assert check(case | {"backward": "never"}) == []
    moved = case | {"lines_above": 0 if program == "masks" else 3}  # the message of a size's check names its line
    assert check(moved) == [FORWARD]  # so the backward is compiled from a graph that was read
    assert check(moved) == [FORWARD, BACKWARD]


@pytest.mark.parametrize(
    "program, name",
    [
        *(("layers", name) for name in ("dim", "layout", "dtype", "trains", "mode", "autocast", "partitioner", "rng")),
        ("literals", "number"),
        ("defaults", "default_dtype"),
        ("text", "dim"),
        ("attention", "attention"),
        ("function", "slope"),
        ("transform", "function"),
    ],
)
def test_one_change_is_a_miss(program, name):
    case = PLAIN | {"program": program}
    check(case)
    assert check(case | {name: next(value for value in CHOICES[name] if value != case[name])}) == []


def test_a_patch_of_a_name_that_torch_itself_calls_is_a_miss(work, monkeypatch):
    function = lambda x: F.relu(x - 0.5) + 1
    assert [work(function), work(function)] == [EVERYTHING, []]
    monkeypatch.setattr(torch, "relu", torch.abs)
    assert work(function) == EVERYTHING


def test_a_switch_that_the_key_does_not_list_cannot_change_a_layout(request):
    """Without oneDNN, NNPACK's convolution gives a contiguous result, and ATen's own gives a channels-last one."""
    request.addfinalizer(partial(torch._C._set_mkldnn_enabled, torch.backends.mkldnn.enabled))
    torch._C._set_mkldnn_enabled(False)
    x, weight = torch.ones(16, 2, 4, 4).contiguous(memory_format=torch.channels_last), torch.ones(2, 2, 2, 2)
    function = lambda x: F.conv2d(x, weight).sin()
    compiled = jitnb.compile(function, fullgraph=True)
    for is_enabled in (True, False):
        with torch.backends.nnpack.flags(is_enabled):
            assert compiled(x).stride() == function(x).stride()


def test_numbers_that_python_finds_equal_are_told_apart(work):
    for number in (1, 1.0, True, 0.0, -0.0):
        assert work(lambda x, by=number: 1 / (x * by), torch.ones(3, dtype=torch.int32)) == EVERYTHING[:2]


def test_a_hit_adds_the_guards_that_tracing_added():
    case = PLAIN | {"program": "sizes", "dynamic": True}
    check(case | {"backward": "never"})
    assert FORWARD in check(case)
    assert any("// 3" in variant.source and "!= 1" in variant.source for variant in JOURNAL.units[0].variants)


def test_other_backward_passes_work_after_a_hit():
    check(PLAIN)
    assert FORWARD in check(PLAIN | {"backward": "second order"})
    check(PLAIN | {"backward": "second order"})
    (graph,) = JOURNAL.units[0].graphs
    assert "fusion" not in graph.phases and any("_pass" in node for each in graph.kernels for node in each.nodes)


@pytest.mark.no_kernels
def test_another_process_finds_the_entries_and_no_stale_ones(folder):
    dice = random.Random(3)
    cases = [random_case(dice) | {"dynamic": None, "backward": "once"} for _ in range(3)]
    for case in cases:
        check(case)
    changed = [(neighbour(case, dice) | {"dynamic": None}, False) for case in cases]
    assert in_a_new_process(changed + [(case, True) for case in cases], str(folder.parent)) == 0


def test_a_hit_traces_and_lowers_nothing(work):
    assert [work(), work()] == [EVERYTHING, []]
    assert FORWARD in json.dumps(jitnb.report().to_dict())
    (kernel, *_) = JOURNAL.units[0].graphs[0].kernels
    assert "@step(" in kernel.listings["llvm"]() and "ret" in kernel.listings["assembly"]()


def test_the_switch_turns_it_off(work, folder, monkeypatch):
    monkeypatch.setenv("JITNB_GRAPH_CACHE", "0")
    assert [work(), work()] == [EVERYTHING] * 2 and not folder.exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(keys, "SOURCE_HASH", "edited"),
        lambda patch: patch.setattr(torch, "__version__", "2.99"),
        lambda patch: patch.setattr(keys.llvmlite, "__version__", "0.99"),
        lambda patch: patch.setattr(torch, "get_num_threads", lambda: 77),
        lambda patch: patch.setattr(type(torch.backends.mkldnn), "enabled", False),
        lambda patch: patch.setenv("TORCH_LINEAR_FLATTEN_3D", "1"),
        lambda patch: patch.delitem(RULES, "erf"),
    ],
)
def test_other_circumstances_are_a_miss(work, monkeypatch, change):
    work()
    change(monkeypatch)
    assert work() == EVERYTHING


def test_nothing_is_cached_while_a_rule_is_the_users(work, monkeypatch):
    work()
    monkeypatch.setitem(RULES, "sin", Rule(lambda *args, original=RULES["sin"].lower: original(*args)))
    assert [work(), work()] == [EVERYTHING] * 2


def test_a_custom_operator_may_be_redefined():
    """It runs between graphs, so its neighbours are found."""
    case = PLAIN | {"program": "operator"}
    assert check(case) == [] and FORWARD in check(case | {"slope": 5.0})


def test_a_graph_is_traced_again_if_that_runs_the_users_code(work):
    """What tracing gives is a key in its turn, so the rest is still saved."""
    work()
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("sin", lambda x: x.cos(), "AutogradCPU")
        assert [work(), work()] == [EVERYTHING, ["trace_joint"]]
    finally:
        library._destroy()


@pytest.mark.breaks
def test_layers_that_share_code_and_the_optimizers_step_are_found(work):
    class Block(nn.Linear):
        @jitnb.region
        def forward(self, x):
            return super().forward(x).tanh()

    def train():
        jitnb.reset()
        torch.manual_seed(0)
        model = nn.Sequential(Block(4, 4), Block(4, 4))
        optimizer = torch.optim.Adam(model.parameters())

        @jitnb.compile
        def step(x):
            model(x).square().sum().backward()
            optimizer.step()

        step(torch.ones(2, 4))
        return list(model.parameters()), [graph for unit in JOURNAL.units for graph in unit.graphs]

    (cold, _), (warm, graphs) = train(), train()
    assert all(map(torch.equal, cold, warm))
    assert any(graph.is_update for graph in graphs) and any(graph.region for graph in graphs)
    assert all(graph.notes and "fusion" not in graph.phases for graph in graphs)


def test_entries_hold_no_data_and_no_strings_of_the_program(work, folder):
    secret, weight = "".join(["hunter", "2" * 5]), torch.full((4,), 1234.5)
    numbers = [int(digit) * 1111.25 for digit in "6789"]

    def function(x):
        torch._assert_async(x.sum() > 0, secret)
        return x * weight + torch.tensor(numbers)

    assert [work(function), work(function)] == [EVERYTHING, []]
    stored = [json.loads(zlib.decompress(DiskCache(folder).read(path.name))) for path in folder.iterdir()]
    assert len(stored) == 3
    assert not any(part in json.dumps(stored) for part in (secret, "1234.5", __file__, *map(str, numbers)))


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(path.read_bytes()[:-5]), Path.unlink])
def test_a_damaged_or_lost_file_costs_a_compile(work, folder, damage):
    work()
    for path in [*folder.iterdir(), *(folder.parent / "cpu").iterdir()]:
        damage(path)
        assert work() in (["trace_joint"], ["lower"], [])
    assert work() == []


def test_a_full_disk_costs_a_compile(work, folder, monkeypatch):
    def refuse(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert [work(), work()] == [EVERYTHING] * 2 and not list(folder.iterdir())


def test_code_is_not_used_with_another_writers_partition(work, folder, monkeypatch):
    """Two processes may write the same key at once, and so leave entries of both."""
    function = lambda x: F.gelu(x.exp()).sin()
    work(function)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for path in before:
        path.unlink()
    choose = pipeline.choose_saved
    monkeypatch.setattr(pipeline, "choose_saved", lambda joint, needs, _, budget: choose(joint, needs, "save_all", 1))
    work(function)
    (shared,) = before.keys() & set(folder.iterdir())
    shared.write_bytes(before[shared])
    assert work(function) == ["lower", "lower"]


def test_a_graph_that_is_captured_again_at_other_sizes_uses_the_entries_and_guards_of_the_first():
    def function(x, mode):
        assert mode
        return x[::3].reshape(-1).sin().sum()

    jitnb.reset()
    compiled = jitnb.compile(function, dynamic=True, fullgraph=True)
    for rows, mode in ((9, "first"), (12, "second"), (3, "second")):
        x = torch.randn(rows, 4, requires_grad=True)
        torch.testing.assert_close(*((y := each(x, mode), torch.autograd.grad(y, x)) for each in (compiled, function)))
    assert [FORWARD in graph.notes for graph in JOURNAL.units[0].graphs] == [False, True, False]
