import json
from pathlib import Path

import pandas
import pytest

from jitnb.journal.versions import current, note_edit
from jitnb.reporting import load_report
from jitnb.reporting.facts import collect, kernel_listing
from jitnb.reporting.schema import SCHEMA, TABLES, validate
from tests.reporting.records import ten_line_model, training_step


@pytest.fixture
def facts():
    return collect([ten_line_model(), training_step()])


def test_tables_are_json_with_exactly_the_declared_columns(facts):
    assert json.loads(json.dumps(facts, allow_nan=False)) == facts
    validate(facts)
    for table, columns in TABLES.items():
        frame = pandas.DataFrame(facts[table])
        assert len(frame) and set(frame.columns) == set(columns), table


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_sample_opens_whole(version):
    path = Path(__file__).with_name(f"sample-v{version}.jitnb.json")
    stored, opened = json.loads(path.read_text()), load_report(path).to_dict()
    assert (stored["version"], opened["version"]) == (version, 2)
    for table, columns in TABLES.items():
        for old, new in zip(stored.get(table, []), opened[table], strict=True):
            assert set(new) == set(columns) and old.items() <= new.items()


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


def test_an_edit_that_is_met_halfway_through_a_call_leaves_that_call_to_the_new_version():
    unit = ten_line_model()
    first, _, last = unit.variants
    unit.calls, first.hits, first.last_call = 4, 4, 4
    unit.breaks[0].count = unit.breaks[0].last_call = 4
    assert note_edit(unit, [last]) and not note_edit(unit, [last])
    facts = collect([current(unit)])
    assert [(row["line"], row["count"]) for row in facts["breaks"]] == [(8, 1)] and not facts["recompiles"]
    assert [row["calls"] for row in facts["graphs"] + facts["kernels"]] == [1, 1, 1]
    assert [(row["version"], row["calls"], row["graphs"]) for row in facts["versions"]] == [(1, 3, 3), (2, 1, 1)]


def test_the_viewer_checks_files_by_the_same_schema():
    copy = Path(__file__).parents[2] / "extension/src/schema.json"
    assert json.loads(copy.read_text()) == SCHEMA, "write it anew, as docs/internals/notebook.md says"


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
    unit.trial.eager = [eager] * 3
    assert words in collect([unit])["verdicts"][0]["text"]
