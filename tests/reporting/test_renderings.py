import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from jitnb.journal.origin import Origin
from jitnb.journal.units import Change, GuardRecord, Unit
from jitnb.reporting import Report, load_report, text, views
from tests.reporting.records import ten_line_model, training_step

SAMPLE = Path(__file__).with_name("sample-v1.jitnb.json")
MARKUP = "</script></style><img src=x> $a$ &amp;"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def report_of(*units):
    return Report(lambda: list(units))


def marked_up():
    unit = training_step()
    unit.name = unit.graphs[0].kernels[0].name = unit.fallbacks[0].culprit = MARKUP
    unit.recompiles[0].changes = [Change(MARKUP, MARKUP, MARKUP)]
    unit.variants[0].guards.append(GuardRecord(MARKUP, MARKUP))
    unit.graphs[0].notes.append(MARKUP)
    return unit


def test_the_ten_line_model_is_explained_in_four_lines():
    assert str(report_of(ten_line_model())).splitlines() == [
        "Net.forward   3 graphs | 2 breaks | 1 recompile | 3 calls | compiled in 0.4 s",
        '  In[3]:8  print("shape", h.shape)   break: printing runs in Python. Move it out of forward.',
        "  In[3]:9  if h.sum().item() > 0:    break: the branch needs a tensor's value. Try torch.where.",
        "  call 2   k changed 1 -> 2          recompiled. k is now an input, so other values reuse this.",
    ]


def test_nothing_compiled_and_nothing_called():
    assert str(report_of()) == "Nothing has been compiled."
    assert str(report_of(Unit("f", Origin("gone.py", 3)))) == "f   waiting for a call"


def test_the_card_has_every_view_and_shows_users_text_as_text():
    page = Page(report_of(ten_line_model(), marked_up())._repr_html_())
    assert not {"script", "img", "link"} & set(page.tags)
    assert page.text.count(MARKUP) >= 6
    for words in ("Source", "Breaks", "Recompiles", "Guards", "Kernels", "Autograd", "1.9x faster", "over budget"):
        assert words in page.text


@pytest.mark.parametrize("functions", [1, 300])
def test_a_card_is_under_50_kb_and_says_what_it_leaves_out(functions):
    unit = training_step()
    unit.graphs[0].kernels *= 600 // functions
    unit.breaks = [
        replace(unit.breaks[0], is_boundary=False, reason="é" * 5000 + str(n)) for n in range(600 // functions)
    ]
    data, metadata = report_of(*[unit] * functions)._repr_mimebundle_()
    assert len(json.dumps([data, metadata], ensure_ascii=False).encode()) < 50_000
    assert re.search(r"\d+ more (row|function)s in %jitnb dashboard", Page(data["text/html"]).text)


def test_guards_are_told_once_under_the_variants_that_check_them():
    unit = ten_line_model()
    for variant in unit.variants:
        variant.guards += [GuardRecord("h", "h is float32")] * 2
    rows = views.guards(facts := report_of(unit).to_dict(), facts["functions"][0]).rows
    assert [row[:3] for row in rows] == [
        ["all", "6", "h is float32"],
        ["V1", "3", "x is float32, shape (4, 8)"],
        ["V2", "1", "k is 1"],
        ["V3", "2", "k is an int"],
    ]


@pytest.mark.no_kernels
def test_text_gives_the_twenty_dearest_kernels_with_their_twins_in_one_row():
    unit = training_step()
    first = unit.graphs[0].kernels[0]
    unit.graphs[0].kernels = [replace(first, name=f"mm_{n}", bytes_moved=n % 25) for n in range(500)]
    lines = text.tables(report_of(unit).to_dict(), views.kernels).splitlines()
    assert len(lines) == 23 and re.match(r"  mm x20 .* layers.0-1.attn ", lines[2]) and "100 cheaper" in lines[-1]


def test_a_display_carries_the_editors_marks():
    marks = report_of(ten_line_model())._repr_mimebundle_()[1]["jitnb"]["marks"]
    assert [(mark["kind"], mark["cell"], mark["line"]) for mark in marks] == [
        ("break", 3, 8),
        ("break", 3, 9),
        ("recompile", 3, 10),
    ]


@pytest.mark.parametrize("name", ["run.jitnb.json", "run.html"])
def test_a_saved_report_reads_back_the_same(tmp_path, name):
    report = report_of(ten_line_model(), marked_up())
    loaded = load_report(report.save(tmp_path / name))
    assert loaded.to_dict() == report.to_dict()
    assert (
        loaded.listing("f0.g0.k1", "loops")
        == report.listing("f0.g0.k1", "loops")
        != report.listing("f0.g0.k1", "assembly")
    )
    assert (str(loaded), loaded._repr_html_()) == (str(report), report._repr_html_())


def test_a_saved_page_loads_nothing_and_runs_only_its_own_script(tmp_path):
    page = Page(report_of(marked_up()).save(tmp_path / "run.html").read_text(encoding="utf-8"))
    assert page.tags.count("script") == 2 and "img" not in page.tags


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_stays_readable(tmp_path, encoding):
    (tmp_path / "copy.json").write_text(SAMPLE.read_text(), encoding=encoding)
    assert str(load_report(tmp_path / "copy.json")).startswith("Net.forward   3 graphs | 2 breaks")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "format version 3 .* upgrade jitnb"),
        ('"jitnb-report"', '"notebook"', 'no "format"'),
        ('"hint"', '"clue"', r"breaks\[0\] has no 'hint'"),
        ('"calls": 3', '"calls": "3"', r"functions\[0\].calls cannot be '3'"),
        ('"old": "1"', '"was": "1"', r"changes\[0\] has no 'old'"),
        ("{", "", "line 2"),
    ],
)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, old, new, message):
    (tmp_path / "bad.json").write_text(SAMPLE.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"bad.json.* as a jitnb report: .*{message}"):
        load_report(tmp_path / "bad.json")


def test_saving_needs_a_known_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.json or \.html"):
        report_of().save(tmp_path / "run.txt")


def test_plots_draw_the_reports_numbers():
    report, figure = report_of(marked_up()), Figure()
    kinds = ("kernels", "roofline", "memory", "compile")
    kernels, roofline, memory, phases = map(report.plot, kinds, figure.subplots(4))
    figure.draw_without_rendering()
    assert sorted(bar.get_width() for bar in kernels.patches) == pytest.approx([30, 40, 200, 210])
    assert sum(len(points.get_offsets()) for points in roofline.collections) == 3
    assert [bar.get_width() for bar in memory.patches] == [0.262144]
    assert sum(bar.get_width() for bar in phases.patches) == pytest.approx(0.6)


def test_a_plot_of_nothing_says_so():
    with pytest.raises(ValueError, match="no kernel has run"):
        report_of().plot(ax=Figure().subplots())
    with pytest.raises(ValueError, match="choose from kernels, roofline"):
        report_of().plot("flame")
