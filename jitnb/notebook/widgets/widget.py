"""The widget that draws a report and keeps up with it. `extension/src/widget.tsx` is the browser's half."""

from __future__ import annotations

import threading
from collections.abc import Callable
from importlib import resources
from typing import Any

import traitlets
from anywidget import AnyWidget
from IPython import get_ipython

import jitnb
from jitnb.notebook.ticker import ticker_of
from jitnb.notebook.widgets.feed import Feed
from jitnb.reporting import Report
from jitnb.reporting.report import units_of

VIEWS = ("source", "breaks", "recompiles", "guards", "modules", "kernels", "autograd", "verdict")
_BRIEF_VIEWS = ("breaks", "recompiles", "verdict")


def dashboard(target: Any = None, *, view: str | None = None) -> Dashboard:
    """A live ipywidgets widget that shows what the compiler did.

    `target` is a compiled function or module, a report, or None for all compiled code. `view` gives one view alone:
    "source", "breaks", "recompiles", "guards", "modules", "kernels", "autograd" or "verdict".
    """
    if view is not None and view not in VIEWS:
        raise ValueError(f"there is no view {view!r}: choose from {', '.join(VIEWS)}")
    if isinstance(target, str) and target in VIEWS:
        raise TypeError(f"a view is given by keyword: dashboard(view={target!r})")
    return Dashboard(target if isinstance(target, Report) else jitnb.report(target), view)


class Dashboard(AnyWidget):
    """Link the `selection` of several with `ipywidgets.jslink`, and a choice in one shows in all."""

    _esm = (resources.files(__package__) / "static/widget.js").read_text(encoding="utf-8")

    selection = traitlets.Dict().tag(sync=True)
    _only = traitlets.Enum(VIEWS, None, allow_none=True).tag(sync=True)
    _base = traitlets.Dict().tag(sync=True)
    _changes = traitlets.Dict().tag(sync=True)
    _is_live = traitlets.Bool().tag(sync=True)  # whether there are kernels to ask for listings

    def __init__(self, report: Report, view: str | None) -> None:
        self._unsubscribe: Callable[[], None] | None = None
        self._report = report
        self._feed = Feed(report, brief=view in _BRIEF_VIEWS)
        self._refreshing = threading.Lock()  # the ticker has a thread of its own
        # A `_view_count` that is not None asks the browser to keep it.
        super().__init__(_only=view, _base=self._feed.base, _is_live=bool(units_of(report)), _view_count=0)
        self.on_msg(self._send_listing)
        self.observe(self._follow_while_shown, "_view_count")
        self._follow()

    def close(self) -> None:
        self._stop_following()
        super().close()

    _ipython_display_ = None  # ipywidgets 7 has one, which IPython would call in place of the next method

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        self._follow()
        bundle: Any = super()._repr_mimebundle_(**kwargs)
        data, metadata = bundle or ({}, {})
        return {**data, "text/plain": repr(self._report)}, metadata  # what a terminal or an export shows

    def _refresh(self) -> None:
        with self._refreshing, self.hold_sync():  # one message, and none if nothing changed
            self._feed.refresh()
            self._base, self._changes = self._feed.base, self._feed.changes
            self._is_live = bool(units_of(self._report))

    def _follow(self) -> None:
        shell = get_ipython()
        if shell is not None and self.comm is not None and self._unsubscribe is None:
            self._unsubscribe = ticker_of(shell).subscribe(self._refresh)
        self._refresh()

    def _stop_following(self) -> None:
        if self._unsubscribe is not None:
            self._unsubscribe()
            self._unsubscribe = None

    def _follow_while_shown(self, change: Any) -> None:
        """ipywidgets keeps every widget for good, so a cell that is run again and again leaves many behind."""
        if change.new:
            self._follow()
        else:
            self._stop_following()

    def _send_listing(self, _widget: object, request: dict[str, str], _buffers: object) -> None:
        kernel, language = request["kernel"], request["language"]
        try:
            text = self._report.listing(kernel, language)
        except Exception as error:  # nobody would see it here, and the browser would wait for ever
            text = f"# This listing could not be made: {error}"
        self.send({"kernel": kernel, "language": language, "text": text})
