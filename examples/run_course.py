"""Run the course's notebooks, each in a kernel of its own, and try every exercise's solution against its check."""

import argparse
import os
import re
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

EXAMPLES = Path(__file__).resolve().parent
NOTEBOOKS = [*sorted(EXAMPLES.glob("course/*.ipynb")), *sorted(EXAMPLES.glob("how-to/*.ipynb"))]
WIDGET = "application/vnd.jupyter.widget-view+json"
CHECK = "with check():"


class CourseError(Exception):
    pass


def printed(cell: nbformat.NotebookNode) -> str:
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout").strip()


def exercises_of(notebook: nbformat.NotebookNode) -> list[tuple[nbformat.NotebookNode, nbformat.NotebookNode]]:
    """Each exercise's cell, and a new one with the solution from the cell below in place of the student's part."""
    pairs = []
    for cell, below in zip(notebook.cells, [*notebook.cells[1:], {"source": ""}]):
        if cell.cell_type == "code" and CHECK in cell.source:
            solution = re.search(r"<summary>Solution.*?```python\n(.*?)```", below["source"], re.DOTALL)
            if not solution:
                raise CourseError(f"no solution follows this exercise:\n{cell.source}")
            pairs.append((cell, nbformat.v4.new_code_cell(solution[1] + cell.source[cell.source.index(CHECK) :])))
    return pairs


def run(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    exercises, length = exercises_of(notebook), len(notebook.cells)
    notebook.cells += [solved for _, solved in exercises]
    client = NotebookClient(notebook, timeout=600, store_widget_state=False, record_timing=False, coalesce_streams=True)
    client.execute(cwd=str(path.parent))
    del notebook.cells[length:]
    for unsolved, solved in exercises:
        if not printed(solved).endswith("Correct."):
            raise CourseError(f"this solution fails its check:\n{solved.source}\n{printed(solved)}")
        if printed(unsolved).endswith("Correct."):
            raise CourseError(f"this exercise passes unsolved:\n{unsolved.source}")
    return notebook


def write(notebook: nbformat.NotebookNode, path: Path) -> None:
    """Keep what reads well without a kernel: each widget's still picture, and nothing of the machine that ran it."""
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for output in cell.outputs:
                output.get("data", {}).pop(WIDGET, None)
    text = nbformat.writes(notebook)
    for folder in (EXAMPLES.parent, Path(sys.prefix), Path.home()):
        if f"{folder}/" in text:
            raise CourseError(f"an output names the folder {folder}")
    path.write_text(text + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="store the new outputs in the notebooks")
    parser.add_argument("names", nargs="*", metavar="NAME", help="part of a notebook's name, such as 3 or tape")
    arguments = parser.parse_args()
    for name in arguments.names:
        if not any(name in path.name for path in NOTEBOOKS):
            parser.error(f"no notebook is called {name!r}: choose from {', '.join(path.stem for path in NOTEBOOKS)}")
    os.environ["JITNB_STRICT"] = "1"  # the kernels inherit it, so a fault of the compiler fails the run

    failures = []
    for path in NOTEBOOKS:
        if any(name in path.name for name in arguments.names or [""]):
            start = time.perf_counter()
            try:
                notebook = run(path)
                if arguments.write:
                    write(notebook, path)
                print(f"{path.stem}: passed in {time.perf_counter() - start:.0f} s", flush=True)
            except (CellExecutionError, CourseError) as error:
                failures.append(path.stem)
                print(f"{path.stem}: FAILED\n{error}", flush=True)
    if failures:
        sys.exit(f"Failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
