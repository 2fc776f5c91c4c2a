"""What the lessons claim and check. `make course` runs them in full."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest
import torch

import jitnb

COURSE = Path(__file__).parents[2] / "examples/course"
LESSONS = sorted(COURSE.glob("*.ipynb"))
CELLS = [cell for path in LESSONS for cell in nbformat.read(path, 4).cells]


def run_cell(marker, answer=None):
    """The one code cell with `marker` in it, with `answer` in place of the student's part."""
    (source,) = [cell.source for cell in CELLS if cell.cell_type == "code" and marker in cell.source]
    if answer:
        source = f"{answer}\n{source[source.index('with check():') :]}"
    x, w = torch.tensor(0.5, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    names = runpy.run_path(COURSE / "exercises.py") | dict(torch=torch, jitnb=jitnb, x=x, w=w, f=torch.mul)
    exec(source, names)
    return names


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, v, s: (m * v + s).sin().sum(),
        lambda m, v, s: (m.sum(1, keepdim=True) * v * s.double()).mean(),
        lambda m, v, s: (m.unbind()[1] * v.split(1)[2]).max(0).values * s,
        lambda m, v, s: (m @ v / s).unbind()[1],
    ],
)
def test_the_small_engine_gives_autograds_gradients(loss):
    my_backward = run_cell("def my_backward")["my_backward"]
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(2, 3), (3,), ()]]
    mine = my_backward(loss(*leaves))
    torch.testing.assert_close([mine[leaf] for leaf in leaves], torch.autograd.grad(loss(*leaves), leaves))


@pytest.mark.parametrize(
    ("marker", "answer", "verdict"),
    [
        ("def norm", "norm = lambda x: (2 * x).exp().sum()", "Correct."),
        ("def norm", "norm = lambda x: (x + x).exp().sum()", "Correct."),
        ("def norm", "norm = lambda x: x.exp().square().sum()", "Correct."),
        ("def norm", "norm = lambda x: (x.exp() * x.exp()).sum()", "keeps 2 different vectors"),
        ("def norm", "norm = lambda x: (2 * x.detach()).exp().sum()", "the gradient has changed"),
        ("def best_k", "best_k = lambda n: n**0.5", "Correct."),
        ("def best_k", "best_k = lambda n: -1", "from 1 to 16, not -1"),
        ("def best_k", "best_k = lambda n: 4", "for 100 layers your peak is 29"),
    ],
)
def test_an_exercise_takes_right_answers_and_says_what_is_wrong_with_others(marker, answer, verdict, capsys):
    run_cell(marker, answer)
    assert verdict in capsys.readouterr().out


def test_an_exercise_starts_afresh_and_leaves_other_graphs_alone():
    def graphs(function):
        return len(jitnb.report(function).to_dict()["graphs"])

    def double(x):
        return x * 2

    compile_anew = runpy.run_path(COURSE / "exercises.py")["compile_anew"]
    first = compile_anew(double, backend="eager")
    first(torch.ones(2))
    second = compile_anew(double, backend="eager")
    assert (graphs(first), graphs(second)) == (1, 0)
    assert not any("reset()" in cell.source for cell in CELLS)


@pytest.mark.parametrize("word", ["eager", "fused", "kernel", "leaf", "ctx", "torch.fx", "partitioner", "LLVM"])
def test_a_word_is_defined_where_it_first_appears(word):
    first = next(cell.source for cell in CELLS if word.lower() in cell.source.lower())
    assert re.search(rf"\*\*`?{word}`?\*\*", first)


def test_each_instruction_that_lesson_2_shows_is_explained():
    cells = nbformat.read(LESSONS[1], 4).cells
    prose = "".join(cell.source for cell in cells if cell.cell_type == "markdown")
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text") or output.data["text/plain"] for output in outputs)
    shown = set(re.findall(r"^[ \d]+ ([A-Z_]{3,})\b", text, re.M))
    assert len(shown) > 10 and {name for name in shown if f"`{name}" not in prose} == set()


def test_no_stored_card_marks_the_lines_that_the_student_is_to_find():
    (cell,) = [below for cell, below in zip(CELLS, CELLS[1:]) if "Find them before you run it" in cell.source]
    assert cell.outputs == []


def test_each_line_of_the_assembly_has_a_comment():
    (cell,) = [cell for cell in CELLS if '"assembly"' in cell.source]
    lines = cell.outputs[0].text.splitlines()
    assert len(lines) > 5 and all("# " in line for line in lines)


@pytest.mark.parametrize("path", sorted(COURSE.parent.glob("[!.]*/*.ipynb")), ids=lambda path: path.stem)
def test_links_lead_to_files(path):
    prose = "".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    links = re.findall(r"\[[^\]]+\]\((?!https:)([^)#]*\.[^)#]*)", prose)
    assert [link for link in links if not (path.parent / link).is_file()] == []
