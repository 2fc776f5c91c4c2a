"""Find, fix, run again: every rendering shows the code as it is now. Cells have ids here, as in JupyterLab."""

import json
import random
import re

import pytest

from jitnb.reporting import load_report
from jitnb.reporting.text import overview


class Notebook:
    def __init__(self, kernel):
        self.kernel, self.outputs = kernel, {}

    def run(self, name, source, may_fail=False, **options):
        self.kernel.client.session.metadata = {"cellId": name}
        try:
            outcome = self.outputs[name] = self.kernel.run(source, **options)
        finally:
            self.kernel.client.session.metadata = {}
        assert may_fail or outcome.status == "ok", outcome.traceback
        return outcome

    def facts(self, report="jitnb.report()"):
        return json.loads(self.kernel.ok(f"print(__import__('json').dumps({report}.to_dict()))").printed)

    def marks(self, name):
        metadata = [display["metadata"].get("jitnb", {}) for display in self.outputs[name].displays]
        return [mark for each in metadata for mark in each.get("marks", [])]


@pytest.fixture
def notebook(kernel):
    kernel.ok("x = torch.ones(4)")
    return Notebook(kernel)


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


LOOP = "%%compile --backend eager\nfor i in range(30):\n    y = x.sin()\n{}    {} = y * 2\n"
BRANCH = "    if y.sum() > 0: y = y + 1\n"


def test_a_deleted_line_and_a_renamed_variable_leave_every_table(notebook):
    assert "1 break" in notebook.run("loop", LOOP.format(BRANCH, "z")).shown
    fixed = notebook.run("loop", LOOP.format("", "z"))
    facts = notebook.facts()
    assert columns(facts["functions"], "graphs", "breaks", "calls") == [(1, 0, 30)]
    assert {row["where"].partition(":")[0] for row in facts["lines"]} == {f"In[{fixed.count}]"}
    assert "y.sum()" not in fixed.displays[0]["data"]["text/html"] and not notebook.marks("loop")
    assert re.search(r"version 2 against 1: .+ a call, was .+; 1 graph, was 2; 0 breaks, was 1\.", fixed.shown)

    assert "version 3 against 2" in notebook.run("loop", LOOP.format("", "w")).shown
    facts = notebook.facts()
    assert columns(facts["functions"], "name", "calls") == [("<y, w>", 30)]
    assert columns(facts["versions"], "version", "is_earlier", "breaks") == [(1, True, 1), (2, True, 0), (3, False, 0)]
    assert columns(notebook.facts("jitnb.report().earlier(2)")["breaks"], "code", "count") == [(BRANCH.strip(), 30)]
    assert "earlier version 2" in notebook.kernel.ok("jitnb.report().earlier()").value
    assert "no version from 3 edits ago" in notebook.kernel.run("jitnb.report().earlier(3)").error[1]

    notebook.run("loop", LOOP.format("", "w").partition("\n")[2])
    assert not notebook.facts()["functions"]


def test_a_region_that_an_edit_leaves_alone_brings_no_old_source_along(notebook):
    notebook.run("act", "act = jitnb.region(lambda t: t.sin())")
    for number in (1, 2):
        outcome = notebook.run("f", f"%%compile --backend eager\ndef f(t):\n    return act(t) + {number}\nf(x);")
    facts = notebook.facts()
    assert columns(facts["graphs"], "reused") == [(True,), (False,)] and facts["regions"]
    assert [row["where"] for row in facts["lines"] if "def f" in row["code"]] == [f"In[{outcome.count}]:2"]


def test_a_fixed_fallback_loses_its_mark_and_a_standing_one_is_told_once(notebook):
    cell = "%%compile --backend eager\ndef f(t):\n    return {}\nparts = [x * n for n in range(100)]\nf(x);"
    for _ in range(2):
        notebook.run("f", cell.format("torch.func.functionalize(torch.sin)(t + 1)"))
        assert columns(notebook.facts()["fallbacks"], "line") == [(3,), (4,)]
    notebook.run("f", cell.format("(t + 1).sin()"))
    assert columns(notebook.facts()["fallbacks"], "line") == [(4,)] == columns(notebook.marks("f"), "line")


def test_running_again_keeps_a_recompile_until_its_cause_is_fixed(notebook):
    cell = "%%compile --backend eager\n{}def f(t, k):\n    return t * k\nfor k in {}:\n    f(x, k)"
    for comment in ("", "", "# moved\n"):
        outcome = notebook.run("f", cell.format(comment, (1, 2, 3)))
        assert re.search("2 graphs . 0 breaks . 1 recompile . 3 calls.*\n.*call 2  k changed 1 -> 2", outcome.shown)
        assert columns(notebook.marks("f"), "cell", "code") == [(outcome.count, "return t * k")]
        assert "version" not in outcome.shown
    assert "1 graph | 0 breaks | 0 recompiles" in notebook.run("f", cell.format("", (1, 1))).shown


def test_a_helper_is_part_of_its_callers_only_while_they_call_it(notebook):
    cell = "%%compile\ndef helper(t):\n    return t + 1\ndef f(t):\n    return {}(t)\nf(x);"
    for callee, words in [("helper", "compiled as part"), ("helper", "compiled as part"), ("abs", "waiting")]:
        assert notebook.run("f", cell.format(callee)).shown.startswith(f"helper   {words}")


def test_a_card_says_what_has_become_of_its_function(notebook):
    cell = "%%compile --backend eager\ndef f(t):\n    print(end='')\n    return t + 1\nf(x);"
    first = notebook.run("first", cell)
    notebook.run("reset", "%jitnb reset")
    assert first.shown == "f was forgotten by a reset." and not notebook.marks("first")
    notebook.run("call", "f(x);")
    assert first.shown.startswith("f   1 graph | 1 break | 0 recompiles | 1 call")
    second = notebook.run("second", cell)
    assert first.shown == "f has since been replaced." and len(notebook.facts()["functions"]) == 1
    third = notebook.run("third", cell + " ")
    assert second.shown == f"f has since been defined again, in In[{third.count}]."


def test_a_break_in_an_imported_file_is_marked_at_the_calling_line(notebook, tmp_path):
    (tmp_path / "imported.py").write_text("def act(t):\n    print(end='')\n    return t + 1\n")
    notebook.run("import", f"import runpy\nact = runpy.run_path({str(tmp_path / 'imported.py')!r})['act']")
    for comment in ("", "# moved\n"):
        outcome = notebook.run("f", f"%%compile --backend eager\n{comment}def f(t):\n    return act(t * 2)\nf(x);")
        expected = (outcome.count, "return act(t * 2)", "imported.py:2 print(end='')")
        assert columns(notebook.marks("f"), "cell", "code", "inside") == [expected]


STALLING = """\
import time
def stalling(graph, inputs):
    time.sleep(0.7)
    print("stalled", flush=True)
    time.sleep(200)"""


def test_an_interrupted_compile_says_so_under_the_users_frames_alone(notebook):
    notebook.run("setup", STALLING)
    notebook.run("f", "%%compile --backend stalling\ndef f(t):\n    return t + 1")
    stopped = notebook.run("call", "f(x)", may_fail=True, interrupt_on="stalled")
    assert "compiling was interrupted after" in stopped.shown and "compiled in" not in stopped.shown
    assert stopped.error[0] == "KeyboardInterrupt" and len(stopped.traceback.splitlines()) < 15


def test_the_verdict_arrives_after_a_slow_end_and_after_an_interrupt_and_is_measured_anew(notebook):
    notebook.run(
        "setup", "import time\nerror = 0.5\nwrong = lambda graph, _: lambda *a: [t + error for t in graph(*a)]"
    )
    cell = "%%compile --check --backend wrong\ny = x.sin()\n"
    assert "off by 0.5" in notebook.run("y", cell + "time.sleep(1.3)").shown  # the card has been drawn by then
    notebook.run("setup", "error = 0.25")
    stopped = notebook.run("y", cell + "print('waiting', flush=True)\ntime.sleep(200)", True, interrupt_on="waiting")
    assert "off by 0.25" in stopped.shown


def test_bench_compiles_nothing_for_its_eager_calls_and_leaves_them_out_of_the_cells_time(notebook):
    notebook.run("setup", "net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())")
    shown = notebook.run("y", "%%compile --bench --backend eager\ny = net(x).sin()").shown
    assert columns(notebook.facts()["functions"], "name", "calls") == [("<y>", 1)]
    assert "a call against eager's" in shown and int(re.search(r"(\d+)% of this cell", shown)[1]) <= 100


# --- random sessions

SETUP = """\
x, interrupt_at = torch.ones(4), None
def backend(graph, inputs):
    if interrupt_at == "compile":
        raise KeyboardInterrupt
    return graph
def passes():
    for i in range(3):
        if interrupt_at == i:
            raise KeyboardInterrupt
        yield i
"""
LINES = ["", "", "# a comment", "print(end='')", "if t.sum() > 0: t = t + 1", "t = torch.func.functionalize(abs)(t)"]
CELLS = {
    "helper": "def helper(t):\n    {line}\n    return t * {number}",
    "f": "%%compile --backend backend{flag}\ndef f(t):\n    t = t.exp()\n    {line}\n    return helper(t) + {number}",
    "calls": "for i in passes():\n    f(x.to({dtype}) if i else x)",
    "loop": "%%compile --backend backend\nfor i in passes():\n    t = x * {number}\n    {line}\n    {name} = t.cos()",
}
CHOICES = {"line": LINES, "number": [2, 3], "flag": ["", "", " --static"], "name": ["a", "b"]}
CHOICES["dtype"] = ["torch.float32", "torch.float64"]
DASHBOARD = """\
_state = board.get_state()
_tables = {name: columns | _state["_changes"].get(name, {}) for name, columns in _state["_base"].items()}
_rows = {name: [dict(zip(columns, row)) for row in zip(*columns.values())] for name, columns in _tables.items()}
print(__import__("json").dumps(_rows))"""


def assert_renderings_agree(notebook, folder):
    facts, kernel = notebook.facts(), notebook.kernel
    drawn = json.loads(kernel.ok(DASHBOARD).printed)
    assert drawn == {table: facts[table] for table in drawn}
    for name in ("report.json", "report.html"):
        kernel.ok(f"%jitnb save {folder / name}")
        assert load_report(folder / name).to_dict() == facts
    text = kernel.ok("print(jitnb.report())").printed.rstrip()
    assert text == overview(facts)

    cards = [each for output in notebook.outputs.values() for each in output.displays if "jitnb" in each["metadata"]]
    blocks = lambda text: set(re.findall(r"^\S.*   .*(?:\n  .*)*", text, re.MULTILINE))
    assert set().union(*(blocks(card["data"]["text/plain"]) for card in cards)) <= blocks(text)
    shown = {unit["name"] for card in cards for unit in card["metadata"]["jitnb"]["units"]}
    marks = [mark for name in notebook.outputs for mark in notebook.marks(name)]
    findings = [
        (table[:-1], row["where"])
        for table in ("breaks", "fallbacks", "recompiles")
        for row in facts[table]
        if row["function"] in shown and row.get("cause") != "edit"
    ]
    assert sorted((mark["kind"], f"In[{mark['cell']}]:{mark['line']}") for mark in marks) == sorted(findings)
    return facts, shown


def story(notebook, facts):
    """What does not depend on the way to the final cells. A line of no present cell has no name, and so fails."""
    cells = {f"In[{outcome.count}]": name for name, outcome in notebook.outputs.items()}

    def rows(table, *names):
        kept = [row for row in facts[table] if row.get("cause") != "edit"]
        return sorted((cells[row["where"].partition(":")[0]], row["line"], *map(row.get, names)) for row in kept)

    return {
        "functions": rows("functions", "name", "calls", "graphs", "breaks", "fallbacks"),
        "graphs": rows("graphs", "ops", "calls"),
        "breaks": rows("breaks", "code", "reason", "count"),
        "fallbacks": rows("fallbacks", "code", "reason"),
        "recompiles": rows("recompiles", "function", "cause"),
        "lines": rows("lines", "code", "breaks", "fallbacks"),
    }


@pytest.mark.parametrize("seed", [0, 13, 15, 26])
def test_renderings_agree_with_each_other_and_with_a_fresh_start(kernel, tmp_path, seed):
    choose = random.Random(seed).choice
    write = lambda name: CELLS[name].format(**{key: choose(options) for key, options in CHOICES.items()})

    def start():
        kernel.ok(SETUP + "board = jitnb.dashboard()")
        return Notebook(kernel)

    def run_all(notebook):
        for name, source in sources.items():
            notebook.run(name, source)
        facts, shown = assert_renderings_agree(notebook, tmp_path)
        assert shown == {row["name"] for row in facts["functions"]} and facts["graphs"]
        return story(notebook, facts)

    notebook, sources = start(), {name: write(name) for name in CELLS}
    run_all(notebook)
    for _ in range(12):
        name, action = choose(list(CELLS)), choose(["edit"] * 4 + ["run", "run", "interrupt", "interrupt", "reset"])
        if action != "run":
            sources[name] = write(name)
        kernel.ok(f"interrupt_at = {choose(['compile', 1]) if action == 'interrupt' else None!r}")
        if action == "reset":
            kernel.ok("%jitnb reset")
        for each in [name, *choose([[], ["calls"]])]:
            outcome = notebook.run(each, sources[each], may_fail=action == "interrupt")
            assert outcome.status == "ok" or outcome.error[0] == "KeyboardInterrupt"
        assert_renderings_agree(notebook, tmp_path)
    kernel.ok("interrupt_at = None")
    final = run_all(notebook)
    kernel.ok("board.close()")
    kernel.restart_namespace()
    assert run_all(start()) == final
    kernel.ok("board.close()")
