"""Run tour.ipynb in a real kernel, print its report, and leave HTML copies of the notebook and of the report."""

import argparse
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbconvert import HTMLExporter

TOUR = Path(__file__).resolve().with_name("tour.ipynb")
WIDGET = "application/vnd.jupyter.widget-view+json"


def run_tour(folder: Path) -> str:
    """Returns the report's text."""
    folder.mkdir(parents=True, exist_ok=True)
    notebook = nbformat.read(TOUR, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("jitnb.report().save('report.html')\nprint(jitnb.report())"))
    NotebookClient(notebook, timeout=600, store_widget_state=False).execute(cwd=str(folder))
    report = "".join(output.get("text", "") for output in notebook.cells.pop().outputs)

    # A widget needs a kernel, so the copy links to the saved report in its place.
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if WIDGET in output.get("data", {}):
                output.data = {"text/html": '<a href="report.html">Open the saved dashboard</a>'}
    page, _ = HTMLExporter(mathjax_url="", require_js_url="").from_notebook_node(notebook)
    (folder / "tour.html").write_text(page, encoding="utf-8")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=TOUR.parents[1] / "build", help="default: build/")
    folder = parser.parse_args().folder
    try:
        print(run_tour(folder))
    except CellExecutionError as error:
        sys.exit(str(error))
    print(f"The notebook: {folder / 'tour.html'}\nIts dashboard: {folder / 'report.html'}")


if __name__ == "__main__":
    main()
