"""Each cell of the corpus runs in a real kernel, with the magic and with a comment in its place."""

import re
from pathlib import Path

import IPython
import pytest

CORPUS = re.findall(
    r"^=== (.*?) ->(.*?)\n(.*?)(?=^=== |\Z)", Path(__file__).with_name("corpus.txt").read_text(), re.M | re.S
)
SNAPSHOTS = "__import__('tests.notebook.snapshots').notebook.snapshots"


def run(kernel, cell):
    kernel.ok("x = torch.randn(4, 8)\nmodel = nn.Linear(8, 2)")
    outcome = kernel.run(cell)
    kernel.ok(f"{SNAPSHOTS}.take(get_ipython())")
    return outcome


def cell_lines(outcome):
    """Each frame of the cell in the traceback: its line and function, and the text that its arrow points to."""
    heading = rf"Cell In\[{outcome.count}\], (line [^(\n]*)"
    if IPython.version_info < (8,):  # it gives a cell's file name, and has its own name for <module>
        heading = r"(?:ipykernel_\d+/\d+\.py|<ipython-input-\S+) in (?:<|([^(\n]*))"
    return re.findall(heading + r".*\n(?:.*\n)*?(-+> .*)", outcome.traceback)


@pytest.mark.parametrize(("compiles", "body"), [case[1:] for case in CORPUS], ids=[case[0] for case in CORPUS])
def test_deleting_the_magic_changes_nothing(kernel, compiles, body):
    eager = run(kernel, "# %%compile\n" + body)
    kernel.restart_namespace()
    ours = run(kernel, "%%compile\n" + body)

    assert (ours.status, ours.printed, ours.stderr, ours.value) == (
        eager.status,
        eager.printed,
        eager.stderr,
        eager.value,
    ), ours.traceback
    assert str(ours.error).split("(")[:2] == str(eager.error).split("(")[:2]  # a syntax error's words hold a file name
    assert cell_lines(ours) == cell_lines(eager), ours.traceback
    assert len(ours.traceback.splitlines()) <= len(eager.traceback.splitlines()) + 5, ours.traceback
    kernel.ok(f"{SNAPSHOTS}.compare_last_two()")

    assert "; ".join(kernel.facts("functions", "name")) == compiles.strip()
    assert not kernel.facts("fallbacks", "reason")
    if eager.status == "ok" and "RuntimeError" not in body:
        assert any(kernel.facts("kernels", "calls"))


def test_a_chained_exception_shows_no_frame_of_the_magic(kernel):
    cell = "%%compile\nx = torch.ones(2, 3)\ntry:\n    y = x @ x\nexcept RuntimeError:\n    raise ValueError('chained')"
    outcome = kernel.run(cell)
    assert [arrow for _, arrow in cell_lines(outcome)] == [
        "----> 4     y = x @ x",
        "----> 6     raise ValueError('chained')",
    ]
    assert "File " not in outcome.traceback
