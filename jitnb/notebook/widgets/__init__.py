"""The live dashboard, as an ipywidgets widget. Its front end is built from `extension/` into `static/`."""

from jitnb.notebook.widgets.widget import dashboard

__all__ = ["dashboard"]
