"""A pytest plugin that holds each test to what it says that the compiler does.

Eager execution passes any comparison with eager. So a test fails if, in its process, a graph breaks, code falls back
to eager, or graphs go to a code generator and yet no generated kernel runs, unless the test has the mark that says so:

    @pytest.mark.breaks("item", "branch")    exactly these kinds of break occur
    @pytest.mark.falls_back("limit")         exactly these kinds of fallback occur
    @pytest.mark.no_kernels                  no generated kernel need run

Without arguments, `breaks` and `falls_back` leave it to the test's own assertions which kinds occur.
"""

from dataclasses import dataclass, field

import pytest

from jitnb.journal.graphs import GraphRecord
from jitnb.journal.units import Unit

GENERATORS = ("cpu", "triton", "auto")


@dataclass
class Seen:
    """Unlike the journal, this outlasts `jitnb.reset()`, and covers compilers that have journals of their own."""

    graphs: list = field(default_factory=list)
    break_records: list = field(default_factory=list)
    fallback_records: list = field(default_factory=list)

    @property
    def breaks(self):
        return {each.kind: each.reason for each in self.break_records if not each.is_boundary}

    @property
    def fallbacks(self):
        of_graphs = [("unsupported", reason) for graph in self.graphs for reason in graph.fallbacks]
        return dict(of_graphs) | {each.kind: each.reason for each in self.fallback_records}

    def has_run(self, kind):
        return any(kernel.kind == kind and kernel.clock()[0] for graph in self.graphs for kernel in graph.kernels)


def pytest_configure(config):
    for mark in ("breaks(*kinds)", "falls_back(*kinds)", "no_kernels"):
        config.addinivalue_line("markers", f"{mark}: see tests/witness.py")


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    seen = Seen()

    def watch(owner, name, records, position):
        original = getattr(owner, name)

        def watching(*args, **kwargs):
            records.append(args[position])
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, watching)

    watch(GraphRecord, "__init__", seen.graphs, 0)
    watch(Unit, "add_break", seen.break_records, 1)
    watch(Unit, "add_fallback", seen.fallback_records, 1)
    return seen


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    seen = item.funcargs["seen"]
    for name, found in (("breaks", seen.breaks), ("falls_back", seen.fallbacks)):
        mark = item.get_closest_marker(name)
        if mark is None or mark.args:
            expected = set(mark.args if mark else ())
            assert set(found) == expected, f"the `{name}` mark names {sorted(expected)}, but these occur: {found}"
    if not item.get_closest_marker("no_kernels") and any(graph.backend in GENERATORS for graph in seen.graphs):
        assert seen.has_run("generated"), "no generated kernel ran, and the test has no `no_kernels` mark"
    return result
