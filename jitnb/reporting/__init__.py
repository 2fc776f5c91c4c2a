"""Turns the journal into tables, text, HTML, plots and saved files. It needs neither IPython nor the compiler."""

from jitnb.reporting.report import Report, load_report

__all__ = ["Report", "load_report"]
