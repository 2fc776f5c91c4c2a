import json
from pathlib import Path

import pandas
import pytest

from jitnb.journal.units import RecompileRecord
from jitnb.reporting.facts import collect, collect_current, kernel_listing
from jitnb.reporting.schema import TABLES, validate
from tests.reporting.records import ten_line_model, training_step

SAMPLE = Path(__file__).with_name("sample-v1.jitnb.json")


@pytest.fixture
def facts():
    return collect([ten_line_model(), training_step()])


def test_tables_are_json_with_exactly_the_declared_columns(facts):
    assert json.loads(json.dumps(facts, allow_nan=False)) == facts
    validate(facts)
    for table, columns in TABLES.items():
        frame = pandas.DataFrame(facts[table])
        assert len(frame) and set(frame.columns) == set(columns), table


def test_the_stored_sample_is_still_valid():
    validate(json.loads(SAMPLE.read_text()))


def test_boundaries_are_not_breaks(facts):
    assert [row["where"] for row in facts["breaks"]] == ["In[3]:8", "In[3]:9"]
    assert [row["code"] for row in facts["boundaries"]] == ["loss.backward()"]


def test_kernels_and_overheads_add_up_to_the_time_in_calls(facts):
    for function in facts["functions"]:
        parts = [row for row in facts["kernels"] + facts["overheads"] if row["function_id"] == function["id"]]
        assert sum(row["seconds"] for row in parts) == pytest.approx(function["seconds"])
        assert sum(row["share"] for row in parts) == pytest.approx(1)


def test_a_line_leads_to_its_kernels_and_a_node_to_its_kernel(facts):
    lines = {row["line"]: row for row in facts["lines"] if row["file"] == "In[3]"}
    assert list(lines) == [6, 7, 8, 9, 10, 11]
    assert lines[7]["kernels"] == ["f0.g0.k0", "f0.g0.k1"]
    assert (lines[8]["breaks"], lines[10]["recompiles"]) == (1, 1)
    assert next(row for row in facts["nodes"] if row["name"] == "grad_w")["kernel"] == "f1.g0.k3"


def test_only_what_has_run_since_an_edit_is_current():
    unit = ten_line_model()
    unit.calls += 1
    unit.add_recompile(RecompileRecord("edit", 4, []))
    unit.breaks[1].count += 1
    unit.variants[2].hits += 1
    facts = collect_current([unit])
    assert [row["line"] for row in facts["breaks"]] == [9]
    assert [row["cause"] for row in facts["recompiles"]] == ["edit"]
    assert (len(facts["graphs"]), len(collect([unit])["graphs"])) == (1, 3)


def test_calls_that_are_counted_from_an_edit_are_numbered_from_it():
    unit = ten_line_model()
    unit.calls += 1
    unit.add_recompile(RecompileRecord("edit", unit.calls, []))
    unit.calls += 1
    unit.add_recompile(RecompileRecord("input", unit.calls, []))
    facts = collect_current([unit])
    assert ([row["call"] for row in facts["recompiles"]], facts["functions"][0]["calls"]) == ([1, 2], 2)


def test_a_brief_report_makes_no_listing():
    unit = training_step()
    unit.graphs[0].kernels[1].listings["loops"] = lambda: pytest.fail("a listing was made")
    validate(collect([unit], brief=True))
    assert kernel_listing([unit], "f0.g0.k1", "assembly") == "ret"
    with pytest.raises(LookupError, match="no ptx listing"):
        kernel_listing([unit], "f0.g0.k1", "ptx")


@pytest.mark.parametrize(
    ("eager", "words"),
    [
        (1.9e-3, "1.9x faster: 1.0 ms a call against eager's 1.9 ms. Repays its compile in 667 calls."),
        (5e-4, "slower: do not compile this"),
        (1e-3, "no faster"),
    ],
)
def test_the_verdict_is_frank(eager, words):
    unit = training_step()
    unit.graphs[0].comparison.eager_seconds = eager
    assert words in collect([unit])["verdicts"][0]["text"]
