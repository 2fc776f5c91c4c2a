"""What `%jitnb on` adds to a cell that has no tensor work."""

import statistics
from functools import partial

from benchmarks.harness import header, row, seconds
from benchmarks.sittings import run_cell

CELLS = {
    "one assignment": "x = 1",
    "a comprehension and the standard library": "squares = {k: k * k for k in range(10)}\ntext = json.dumps(squares)",
    "NumPy, a loop and a print": "a = np.arange(10)\nb = a.mean()\nfor i in range(3):\n    b += i\nprint(f'{b:.2f}')",
    "a function and twenty calls": "def f(a):\n    return a + 1\n" + "".join(f"v{i} = f({i})\n" for i in range(20)),
}


def plain_cells(_names):
    header("A cell with no tensor work, in ms", "Cell", "`%jitnb off`", "`%jitnb on`")
    run_cell("import json\nimport numpy as np\n%load_ext jitnb")
    for name, cell in CELLS.items():
        times = {"off": [], "on": []}
        for _ in range(10):
            for state, taken in times.items():
                run_cell(f"%jitnb {state}")
                taken.append(seconds(partial(run_cell, cell), 10))
        row(name, *(f"{statistics.median(taken) * 1e3:.2f}" for taken in times.values()))
    run_cell("%jitnb off")
