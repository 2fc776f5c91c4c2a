"""The rows of "What `%%compile` means" that concern reuse and the card, and every flag and command."""

import json
import re

import pytest

from tests.ten_line_model import TEN_LINE_MODEL

SCALE = "def scale(t, k=2):\n    return t.sin() * k\n"
CALLED = SCALE + "y = scale(torch.ones(4))\n"


def test_the_card_waits_then_follows_calls_from_another_cell(kernel):
    defined = kernel.ok(TEN_LINE_MODEL)
    assert defined.shown == "Net.forward   waiting for a call"
    called = kernel.ok("net = Net()\nfor k in (1, 2, 3):\n    net(torch.ones(4, 8), k)")

    headline, *findings = defined.shown.splitlines()
    assert re.match(r"Net.forward   \d graphs \| 2 breaks \| 1 recompile \| 3 calls \| compiled in", headline)
    assert [line.split()[0] for line in findings] == [f"In[{defined.count}]:8", f"In[{defined.count}]:9", "call"]
    assert re.fullmatch(r"Net.forward   k changed 1 -> 2   recompiled\..*", called.shown.splitlines()[-1])
    marks = defined.displays[0]["metadata"]["jitnb"]["marks"]
    assert [(mark["cell"], mark["line"]) for mark in marks[:2]] == [(defined.count, 8), (defined.count, 9)]
    assert not kernel.ok("1 + 1").updates


def test_instances_of_one_structure_share_code(kernel):
    kernel.ok(TEN_LINE_MODEL + "Net()(torch.ones(4, 8), 1)")
    graphs = kernel.facts("graphs", "name")
    kernel.ok("Net()(torch.ones(4, 8), 1)")
    assert kernel.facts("graphs", "name") == graphs != []


def test_the_same_cell_again_compiles_nothing_though_its_lines_move(kernel):
    body = "def f(t):\n    print('ran')\n    return t + 1\ny = f(torch.ones(3))\nmarker = []\nz = y.exp()"
    kernel.ok("%%compile\n" + body)
    graphs = len(kernel.facts("graphs", "name"))
    again = kernel.ok("%%compile\n# a new comment\n" + body)
    assert again.printed == "ran\n"
    assert len(kernel.facts("graphs", "name")) == graphs
    assert f"In[{again.count}]:4" in again.shown


def test_an_edit_recompiles_the_function_and_its_callers_and_undoing_it_is_free(kernel):
    helper = "%%compile\ndef helper(t):\n    return t.{}()"
    calls = "a, b = caller(torch.ones(3)), other(torch.ones(3))\nround(a[0].item(), 3)"
    kernel.ok(helper.format("sin"))
    kernel.ok("%%compile\ndef caller(t):\n    return helper(t) * 2\ndef other(t):\n    return t * 3")
    assert kernel.ok(calls).value == "1.683"
    kernel.ok(helper.format("cos"))
    edited = kernel.ok(calls)
    assert edited.value == "1.081" and "after an edit" in edited.shown
    kernel.ok(helper.format("sin"))
    assert kernel.ok(calls).value == "1.683"
    assert not kernel.facts("recompiles", "cause") and kernel.facts("graphs", "function", "reused")[0] == (
        "caller",
        True,
    )
    assert kernel.value("jitnb.report(caller).earlier().to_dict()['recompiles'][0]['cause']") == "edit"


def test_a_break_that_was_edited_away_leaves_the_card(kernel):
    helper = "def helper(t):\n    {}\n    return t + 1"
    caller = "%%compile\ndef f(t):\n    return helper(t.sin())\n"
    kernel.ok(helper.format("print()"))
    defined = kernel.ok(caller + "f(torch.ones(2));")
    assert "1 break" in defined.shown
    kernel.ok(helper.format("pass") + "\nf(torch.ones(2));")
    assert defined.shown.startswith("f   1 graph | 0 breaks | 1 recompile | 1 call") and "print" not in defined.shown
    assert kernel.ok(caller).shown == "f   waiting for a call"
    assert not kernel.facts("breaks", "line")


def test_statements_of_another_cell_are_no_edit_though_they_assign_the_same_name(kernel):
    kernel.ok("%%compile\na = b = torch.ones(2)\ny = a.sin()")
    assert "0 recompiles" in kernel.ok("%%compile\ny = b.cos()").shown
    assert "after an edit" in kernel.ok("%%compile\n\ny = b.tan()").shown
    assert kernel.facts("functions", "name", "code") == [("<y>", "y = a.sin()"), ("<y>", "y = b.tan()")]


def test_autoreload_reaches_compiled_callers(kernel, tmp_path):
    (tmp_path / "reloaded.py").write_text("def act(t):\n    return t + 1\n")
    kernel.ok(
        f"import sys, os\nsys.path.insert(0, {str(tmp_path)!r})\n%load_ext autoreload\n%autoreload 1\n%aimport reloaded"
    )
    assert kernel.ok("%%compile\ndef f(t):\n    return reloaded.act(t) * 2\nf(torch.ones(1)).item()").value == "4.0"
    (tmp_path / "reloaded.py").write_text("def act(t):\n    return t + 100\n")
    kernel.ok("os.utime(reloaded.__file__, (2e9, 2e9))")
    assert kernel.ok("%autoreload 0\nf(torch.ones(1)).item()").value == "202.0"


def test_a_spent_budget_leaves_a_badge_that_names_the_culprit(kernel):
    defined = kernel.ok(
        "%%compile --backend eager\ndef f(t, mode):\n    return t * {n: 2 for n in 'abcdefghijkl'}[mode]"
    )
    assert kernel.ok("sum(f(torch.ones(1), mode).item() for mode in 'abcdefghijkl')").value == "24.0"
    assert "over budget: mode" in defined.displays[0]["data"]["text/html"]


def test_a_slow_compile_shows_progress_and_can_be_interrupted(kernel):
    kernel.ok(
        "import time\nslow = True\ndef stalling(graph, inputs):\n"
        "    if slow:\n        time.sleep(1.5)\n        print('stalled', flush=True)\n        time.sleep(200)\n"
        "    return graph"
    )
    cell = "%%compile --backend stalling\nx = torch.ones(3)\nfor i in range(3):\n    y = x + i"
    stopped = kernel.run(cell, interrupt_on="stalled")
    assert stopped.error[0] == "KeyboardInterrupt"
    assert stopped.updates and "compiling" not in stopped.shown  # the card was there before the cell ended
    assert kernel.value("(i, 'y' in globals(), type(torch.ones(1) + 1) is torch.Tensor)") == (0, False, True)
    kernel.ok("slow = False")
    assert kernel.ok(cell + "\ny.tolist()").value == "[3.0, 3.0, 3.0]"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--fulgraph", "unknown flag '--fulgraph'. Did you mean --fullgraph?"),
        ("--backend cpuu", "unknown back end 'cpuu'. Did you mean cpu?"),
        ("--backend", "argument --backend: expected one argument"),
        ("--dynamic --static", "argument --static: not allowed with argument --dynamic"),
        ("-o 2nd", "argument -o/--output: '2nd' is not a variable name"),
        ("-o 'open", "no closing quotation"),
    ],
)
def test_a_mistyped_flag_is_one_line_and_the_cell_does_not_run(kernel, line, message):
    outcome = kernel.run(f"%%compile {line}\nprint('ran')")
    assert (outcome.status, outcome.printed, outcome.stderr) == ("error", "", f"UsageError: %%compile: {message}\n")


def test_quiet_output_and_a_trailing_comment(kernel):
    assert not kernel.ok("%%compile -q -o found  # isn't a --flag\n" + CALLED).displays
    assert kernel.ok("found").value.startswith("scale   1 graph | 0 breaks")
    assert kernel.value("jitnb.report(scale).would_recompile(torch.ones(4))") == []
    assert kernel.value("jitnb.report(scale).would_recompile(torch.ones(4).double())[0]['name']").startswith("t")


def test_fullgraph_refuses_a_break(kernel):
    outcome = kernel.run("%%compile --fullgraph\ndef f(t):\n    print(t + 1)\n    return t * 2\nf(torch.ones(1))")
    assert outcome.error[0] == "GraphBreakError"
    outcome = kernel.run("%%compile --fullgraph\ny = torch.ones(1).exp().item()")
    assert f"Cell In[{outcome.count}], line 2" in outcome.traceback and "File " not in outcome.traceback


def test_the_users_own_code_is_traced_though_it_is_given_no_tensor(kernel):
    kernel.ok(
        "x = torch.ones(2)\ndef total():\n    return x.sum() * 2\ndef build():\n    return nn.Linear(2, 2)\n"
        "class Sim:\n    def step(self):\n        self.v = self.v * 2\nsim = Sim()\nsim.v = x"
    )
    outcome = kernel.ok(
        "%%compile\na = total()\nnet = build()\nfor i in range(3):\n    sim.step()\nprint(sim.v.tolist())"
    )
    assert outcome.printed == "[8.0, 8.0]\n"
    assert kernel.facts("functions", "name", "graphs", "calls") == [("<a>", 1, 1), ("<sim.step()>", 1, 3)]


@pytest.mark.parametrize(("flag", "graphs"), [("", 2), ("--dynamic", 1), ("--static", 3)])
def test_shape_flags(kernel, flag, graphs):
    kernel.ok(f"%%compile {flag}\n{SCALE}for n in (3, 4, 5):\n    scale(torch.ones(n))")
    assert len(kernel.facts("graphs", "name")) == graphs


def test_check_and_bench_repeat_no_effect(kernel):
    body = (
        "torch.manual_seed(1)\nnet = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())\n"
        "x = torch.randn(4, 8)\nloss = net(x).square().mean()\nloss.backward()\nprint('once')"
    )
    state = "[round(t.sum().item(), 4) for t in (torch.rand(1), net[0].weight.grad.abs(), *net.buffers())]"
    kernel.ok(body)
    expected = kernel.value(state)
    outcome = kernel.ok("%%compile --check --bench\n" + body)
    assert outcome.printed == "once\n" and kernel.value(state) == pytest.approx(expected, abs=1e-3)
    assert re.search(r"verdict  matches eager .*a call against eager's", outcome.shown)
    assert set(kernel.facts("kernels", "calls")) == {1}


def test_check_catches_a_wrong_back_end(kernel):
    kernel.ok("def wrong(graph, inputs):\n    return lambda *args: [t + 0.5 for t in graph(*args)]")
    assert re.search(
        r"DIFFERS from eager: output 0 .* off by 0.5", kernel.ok("%%compile --check --backend wrong\n" + CALLED).shown
    )


@pytest.mark.parametrize(
    "header", ["%%time\n%%compile\n", "%%compile\n%%time\n", "# a note\n%%compile\n", "\n%%compile\n"]
)
def test_lines_are_the_editors_whatever_is_above(kernel, header):
    outcome = kernel.ok(header + "def f(t):\n    print('hi')\n    return t + 1\nf(torch.ones(1)).item()")
    assert outcome.value == "2.0" and f"In[{outcome.count}]:4" in outcome.shown
    assert ("Wall time" in outcome.printed) == ("time" in header)


@pytest.mark.parametrize(("setting", "value"), [("last_expr_or_assign", "tensor([2.])"), ("none", None), ("all", "7")])
def test_ipythons_display_setting_is_followed(kernel, setting, value):
    kernel.ok(f"get_ipython().ast_node_interactivity = {setting!r}")
    outcome = kernel.run("%%compile\n7\ny = torch.ones(1) + 1")
    kernel.ok("get_ipython().ast_node_interactivity = 'last_expr'")
    assert outcome.value == value


def test_help_and_completion(kernel):
    asked = kernel.ok("%%compile --help\nprint('ran')").printed
    assert "--fullgraph" in asked and "ran\n" not in asked
    assert "--bench" in kernel.value("get_ipython().object_inspect_text('%%compile')")
    assert kernel.completions("%%compile --fu") == ["--fullgraph"]
    assert "cpu" in kernel.completions("%%compile --backend c")
    assert {"graph", "guards"} <= set(kernel.completions("%jitnb g"))


def test_commands(kernel, tmp_path):
    kernel.ok("%%compile\n" + SCALE + "y = scale(torch.ones(4), 2)\nscale(y, 3);")
    expected = {
        "why": "k changed 2 -> 3",
        "guards scale": "float32",
        "graph  # all of them": "sin",
        "kernels": "generated",
        f"save '{tmp_path}/my run.json'": "Saved",
        "doctor": "trial compile  correct",
        "reset": "forgotten",
    }
    assert kernel.ok("%jitnb").shown.startswith("scale   2 graphs")
    for command, words in expected.items():
        assert words in kernel.ok(f"%jitnb {command}").printed
    assert len(json.loads((tmp_path / "my run.json").read_text())["graphs"]) == 2
    assert not kernel.facts("graphs", "name")
    for command in ("wy", "why missing", "why y", "save", f"save {tmp_path}/no/folder.json", "reset now"):
        assert re.fullmatch(r"UsageError: %jitnb.*\n", kernel.run(f"%jitnb {command}").stderr)


@pytest.mark.parametrize("cell", ["%%compile --dashboard\n" + CALLED, "%jitnb dashboard"])
def test_the_dashboard_is_a_widget(kernel, cell):
    assert "application/vnd.jupyter.widget-view+json" in kernel.ok(cell).displays[-1]["data"]


def test_a_cell_with_nothing_to_compile_says_so(kernel):
    kernel.ok("%reload_ext jitnb")
    assert re.fullmatch("This cell has no .* ran as usual.", kernel.ok("%%compile\nimport os").shown)


def test_tensor_work_that_is_left_out_is_a_fallback(kernel):
    kernel.ok(
        "import numpy as np\nmodel, x = nn.Linear(3, 3), torch.ones(3)\n"
        "def evaluate(): return np.mean(x.sin().tolist())\ndef inspect(): print(np.mean(model(x).tolist()))"
    )
    lines = ["parts = [x * n for n in range(100)]", "score = evaluate()"]
    by_design = ["inspect()", "w = nn.Parameter(x * 2)", "top = np.argmax(x * 2)", "print((x * 2).sum().item())"]
    for _ in range(2):  # a second run replaces the first's
        outcome = kernel.ok("\n".join(["%%compile", *lines, *by_design]))
        assert outcome.shown.startswith("Linear   1 graph") and "top-level code   2 fallbacks" in outcome.shown
        assert kernel.facts("fallbacks", "line", "code", "kind") == [(*row, "limit") for row in enumerate(lines, 2)]
    assert not kernel.facts("breaks", "line")


def test_the_inner_loop_of_meta_learning_is_one_graph(kernel):
    kernel.ok(
        "from torch.func import functional_call\nnet, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(2)"
    )
    cell = """
net.zero_grad()
weights = dict(net.named_parameters())
for k in range(2):
    grads = torch.autograd.grad(functional_call(net, weights, x).sum(), list(weights.values()), create_graph=True)
    weights = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), grads)}
functional_call(net, weights, x).sum().backward()
"""
    kernel.ok(cell + "wanted = net[0].weight.grad")
    assert kernel.ok("%%compile" + cell).shown.count(" graph") == len(kernel.facts("graphs", "name")) == 1
    assert kernel.value("torch.allclose(net[0].weight.grad, wanted)")
    assert not kernel.facts("fallbacks", "line")


@pytest.mark.parametrize(("steps", "calls"), [(3, 3 * 4), (500, 500)])
def test_the_steps_of_a_recurrence_are_one_graph_if_it_is_trained_for_long(kernel, steps, calls):
    cell = f"""
w = torch.eye(2).requires_grad_()
for step in range({steps}):
    h = w[torch.tensor([1, 0])]
    for t in range(4):
        h = (h @ w).tanh()
    h.sum().backward()
"""
    kernel.ok(cell + "wanted = w.grad")
    assert f"| {calls} calls |" in kernel.ok("%%compile" + cell).shown
    assert kernel.value("torch.allclose(w.grad, wanted)")
    assert steps < 500 or len(kernel.facts("graphs", "name")) == 1


def test_a_helper_that_uses_other_libraries_is_traced_if_it_returns_a_result_and_else_watched(kernel):
    kernel.ok(
        "import numpy as np\nmodel, x = nn.Linear(3, 3), torch.ones(3)\n"
        "def train():\n    (model(x).sum() * np.pi).backward()\n"
        "def turn(t):\n    return t * np.pi\ndef show(t):\n    print(np.round(t.tolist()))"
    )
    kernel.ok("%%compile\ntrain()\nshow(x)\nturn(x)")
    assert kernel.facts("functions", "name", "graphs") == [("Linear", 1), ("<turn(x)>", 1)]
    assert not kernel.facts("breaks", "line") and not kernel.facts("fallbacks", "line")


def test_a_function_that_another_cell_inlines_stops_waiting(kernel):
    defined = kernel.ok("%%compile\n" + SCALE)
    kernel.ok("%%compile\ny = scale(torch.ones(2)) + 1")
    assert defined.shown == "scale   compiled as part of its callers"


def test_a_cell_that_only_calls_compiled_code_tells_of_a_recompile_once(kernel):
    kernel.ok("%%compile\n" + CALLED + "wide = torch.ones(4, dtype=torch.float64)")
    assert kernel.ok("%%compile\ny = scale(wide)").shown.count("float32 -> float64") == 1
