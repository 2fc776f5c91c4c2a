"""The same extension in Jupyter Notebook, on a notebook whose card was saved earlier."""

import nbformat
import pytest

from jitnb.reporting import Report
from tests.reporting.records import SOURCES, ten_line_model

expect = pytest.importorskip("playwright.sync_api", reason="browser tests need Playwright").expect
pytest.importorskip("notebook", reason="Jupyter Notebook is not installed")


def test_a_saved_card_marks_the_editor(served_page, server):
    unit = ten_line_model()
    data, metadata = Report(lambda: [unit])._repr_mimebundle_()
    server.write_notebook("saved.ipynb", [SOURCES["In[3]"]])
    saved = nbformat.read(server.files / "saved.ipynb", 4)
    saved.cells[0].outputs = [nbformat.v4.new_output("display_data", data, metadata=metadata)]
    nbformat.write(saved, server.files / "saved.ipynb")
    served_page.goto(f"{server.url}/notebooks/saved.ipynb?token={server.token}")
    expect(served_page.locator(".jitnb-gutter .jitnb-mark")).to_have_text(["◆", "◆", "↻"])
