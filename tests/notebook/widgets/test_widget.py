"""The Python end of the dashboard: what it sends, and when. `tests/browser` draws it."""

import json
from types import SimpleNamespace

import ipywidgets
import pytest
from ipykernel.kernelbase import Kernel

import jitnb
from jitnb.notebook.widgets import widget as widget_module
from jitnb.reporting import Report
from tests.reporting.records import ten_line_model, training_step


@pytest.fixture
def subscribers(monkeypatch):
    """Stands in for the shell's ticker."""
    callbacks = []

    def subscribe(callback):
        callbacks.append(callback)
        return lambda: callbacks.remove(callback)

    monkeypatch.setattr(widget_module, "get_ipython", object)
    monkeypatch.setattr(widget_module, "ticker_of", lambda shell: SimpleNamespace(subscribe=subscribe))
    return callbacks


@pytest.fixture
def live(subscribers):
    units, sent = [ten_line_model()], []
    report = Report(lambda: units)
    board = jitnb.dashboard(report)
    board.comm.kernel = Kernel()  # without one, ipywidgets 7 sends nothing
    board.comm.send = lambda data, buffers=None: sent.append(data)
    yield SimpleNamespace(units=units, report=report, board=board, sent=sent, tick=subscribers[0])
    board.close()


def tables(board):
    """The report, put together as the browser does it."""
    state = board.get_state()
    merged = {name: {**columns, **state["_changes"].get(name, {})} for name, columns in state["_base"].items()}
    return {name: [dict(zip(columns, row)) for row in zip(*columns.values())] for name, columns in merged.items()}


def is_current(live):
    facts = live.report.to_dict()
    return all(rows == facts[name] for name, rows in tables(live.board).items())


def test_nothing_is_sent_when_nothing_happened(live):
    live.tick()
    assert live.sent == [] and is_current(live)


def test_calls_send_only_the_counters_that_moved(live):
    live.units[0].calls += 1000
    live.units[0].breaks[0].count += 1000
    live.tick()
    (message,) = live.sent
    calls = {"calls": [1003], "seconds_per_call": [2e-4 / 1003]}
    assert message["state"] == {"_changes": {"functions": calls, "versions": calls, "breaks": {"count": [1003, 3]}}}
    assert is_current(live)


def test_findings_that_come_without_a_compile_arrive(live):
    live.units[0].fallbacks.extend(training_step().fallbacks)
    live.tick()
    assert len(tables(live.board)["fallbacks"]) == 1 and is_current(live)


def test_a_compile_and_a_reset_are_one_message_each(live):
    live.units.append(training_step())
    live.tick()
    assert len(live.sent) == 1 and is_current(live)
    live.units.clear()
    live.tick()
    assert len(live.sent) == 2 and is_current(live)


def test_it_follows_the_journal_only_while_it_is_shown(live, subscribers):
    live.board.set_state({"_view_count": 1})
    live.board.set_state({"_view_count": 0})
    assert subscribers == []
    live.units[0].calls += 1
    live.board.set_state({"_view_count": 1})
    assert len(subscribers) == 1 and is_current(live)
    live.board.close()
    assert subscribers == []


def test_listings_are_made_on_request(live):
    live.board._handle_custom_msg({"kernel": "f0.g0.k1", "language": "assembly"}, [])
    live.board._handle_custom_msg({"kernel": "f9.g0.k0", "language": "assembly"}, [])
    found, missing = (message["content"]["text"] for message in live.sent)
    assert found == "ret"
    assert "no kernel 'f9.g0.k0'" in missing


@pytest.mark.parametrize("view", widget_module.VIEWS)
def test_each_view_is_a_widget_of_its_own(view):
    board = jitnb.dashboard(Report(lambda: [training_step()]), view=view)
    assert ipywidgets.HBox([board]).children == (board,)
    assert json.loads(json.dumps(board.get_state()))["_only"] == view


def test_a_saved_report_is_shown_whole(tmp_path):
    report = Report(lambda: [training_step()])
    board = jitnb.dashboard(jitnb.load_report(report.save(tmp_path / "step.jitnb.json")))
    assert tables(board)["kernels"] == report.to_dict()["kernels"]


def test_without_a_browser_it_reads_as_the_report(live):
    data, _ = live.board._repr_mimebundle_()
    assert data["text/plain"] == repr(live.report)


def test_a_wrong_view_is_named():
    with pytest.raises(ValueError, match="no view 'kernel': choose from source, breaks"):
        jitnb.dashboard(view="kernel")
    with pytest.raises(TypeError, match=r"dashboard\(view='kernels'\)"):
        jitnb.dashboard("kernels")
