"""Run the course's notebooks, each in a kernel of its own, and try every exercise's solution against its check.

Those of the gallery are run a second time without `%%compile`, and must print the same. With `--always`, every
notebook is instead run twice with jitnb's magics removed, once under `%jitnb on`, and must print the same both times.
"""

import argparse
import math
import os
import re
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

EXAMPLES = Path(__file__).resolve().parent
NOTEBOOKS = [path for folder in ("course", "how-to", "gallery") for path in sorted(EXAMPLES.glob(f"{folder}/*.ipynb"))]
WIDGET = "application/vnd.jupyter.widget-view+json"
CHECK = "with check():"
MAGIC = re.compile(r"^%(%compile|jitnb|load_ext jitnb).*", re.MULTILINE)
TIME = re.compile(r"[\d.,]+ ?(us|ms|s)\b")
NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]\d+)?)")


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


def execute(notebook: nbformat.NotebookNode, folder: Path, allow_errors: bool = False) -> None:
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    client.allow_errors = allow_errors
    client.execute(cwd=str(folder))
    notebook.metadata.pop("widgets", None)


def agree(one: str, other: str) -> bool:
    """Whether two texts have the same words, and numbers within what rounding does to a short training run."""
    ones, others = NUMBER.split(one), NUMBER.split(other)
    numbers = zip(map(float, ones[1::2]), map(float, others[1::2]))
    return ones[::2] == others[::2] and all(math.isclose(a, b, rel_tol=0.02) for a, b in numbers)


def compare_with_eager(compiled: nbformat.NotebookNode, folder: Path) -> None:
    cells = [cell for cell in compiled.cells if cell.cell_type == "code"]
    eager = [nbformat.v4.new_code_cell(re.sub(r"^%%compile.*", "", cell.source)) for cell in cells]
    execute(nbformat.v4.new_notebook(cells=eager, metadata=compiled.metadata), folder)
    for ours, theirs in zip(cells, eager):
        if not agree(printed(ours), printed(theirs)):
            raise CourseError(f"with %%compile a cell prints:\n{printed(ours)}\nand without it:\n{printed(theirs)}")


def compare_always_with_eager(path: Path) -> None:
    """A cell that asks for the report of what is no longer compiled raises without the magic, and is passed over."""
    notebook = nbformat.read(path, as_version=4)
    sources = [MAGIC.sub("", cell.source) for cell in notebook.cells if cell.cell_type == "code"]
    runs = []
    for first in ("", "%load_ext jitnb\n%jitnb on"):
        runs.append([nbformat.v4.new_code_cell(source) for source in (first, *sources)])
        execute(nbformat.v4.new_notebook(cells=runs[-1], metadata=notebook.metadata), path.parent, allow_errors=True)
    errors = lambda cell: [output.evalue for output in cell.outputs if output.output_type == "error"]
    for eager, ours in zip(*runs):
        if not errors(eager) and (errors(ours) or not agree(*(TIME.sub("", printed(cell)) for cell in (ours, eager)))):
            raise CourseError(
                f"under %jitnb on a cell gives:\n{errors(ours) or printed(ours)}\nand not:\n{printed(eager)}"
            )


def run(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    exercises, length = exercises_of(notebook), len(notebook.cells)
    repeatable = [cell for cell in notebook.cells if "repeatable" in cell.metadata.get("tags", ())]
    repeats = [nbformat.v4.new_code_cell(cell.source) for cell in repeatable]
    notebook.cells += [solved for _, solved in exercises] + repeats
    execute(notebook, path.parent)
    del notebook.cells[length:]
    if verdict := re.search(r"DIFFERS from eager.*", nbformat.writes(notebook)):
        raise CourseError(f"--check failed: {verdict[0][:200]}")
    if path.parent.name == "course" and WIDGET in nbformat.writes(notebook):
        raise CourseError("a cell displays a widget, which will be an error message once the lesson is reopened")
    for first, again in zip(repeatable, repeats):
        if printed(first) != printed(again):
            raise CourseError(f"a cell prints:\n{printed(first)}\nand after the exercises:\n{printed(again)}")
    if path.parent.name == "gallery":
        compare_with_eager(notebook, path.parent)
    for unsolved, solved in exercises:
        if not printed(solved).endswith("Correct."):
            raise CourseError(f"this solution fails its check:\n{solved.source}\n{printed(solved)}")
        if printed(unsolved).endswith("Correct."):
            raise CourseError(f"this exercise passes unsolved:\n{unsolved.source}")
    return notebook


def is_worth_keeping(output: nbformat.NotebookNode) -> bool:
    """Warnings are not, nor a widget that has nothing to show but its Python."""
    data = output.get("data", {})
    return output.get("name") != "stderr" and not (WIDGET in data and "(children=" in data["text/plain"])


def write(notebook: nbformat.NotebookNode, path: Path) -> None:
    """Keep what reads well without a kernel: each widget's text, and nothing of the machine that ran it."""
    notebook.metadata.language_info = {"name": "python"}
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        if cell.cell_type == "code":
            is_spoiler = "spoiler" in cell.metadata.get("tags", ())  # a stored card would mark the lines to be found
            cell.outputs = [output for output in cell.outputs if is_worth_keeping(output) and not is_spoiler]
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
    parser.add_argument("--always", action="store_true", help="compare `%%jitnb on` with eager, and do nothing else")
    parser.add_argument("names", nargs="*", metavar="NAME", help="part of a notebook's name, such as 3 or tape")
    arguments = parser.parse_args()
    for name in arguments.names:
        if not any(name in path.name for path in NOTEBOOKS):
            parser.error(f"no notebook is called {name!r}: choose from {', '.join(path.stem for path in NOTEBOOKS)}")
    os.environ["JITNB_STRICT"] = "1"  # the kernels inherit it, so a fault of the compiler fails the run
    os.environ["JITNB_GRAPH_CACHE"] = "0"  # the cards must be those of a first run
    if not arguments.write:
        os.environ["JITNB_RACE"] = "0"  # which kernels run, and so how they round, must not depend on timing

    failures = []
    for path in [*NOTEBOOKS, EXAMPLES / "tour.ipynb"] if arguments.always else NOTEBOOKS:
        if any(name in path.name for name in arguments.names or [""]):
            start = time.perf_counter()
            try:
                if arguments.always:
                    compare_always_with_eager(path)
                elif arguments.write:
                    write(run(path), path)
                else:
                    run(path)
                print(f"{path.stem}: passed in {time.perf_counter() - start:.0f} s", flush=True)
            except (CellExecutionError, CourseError) as error:
                failures.append(path.stem)
                print(f"{path.stem}: FAILED\n{error}", flush=True)
    if failures:
        sys.exit(f"Failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
