"""What an edit costs must not depend on how many came before it."""

import torch

from jitnb.capture.running import program
from tests.capture.harness import run_cell


def test_only_the_version_that_runs_follows_its_code_to_a_new_cell(capture, monkeypatch):
    moves, relocate = [], program.relocate
    monkeypatch.setattr(program, "relocate", lambda *args: (moves.append(args), relocate(*args)))
    namespace, x = {}, torch.ones(2)
    for cell, factor in enumerate([0, 1, 2, 3, 4, 2]):
        run_cell(f"def f(x): return x * {factor}\ndef g(x): return f(x) + 1", namespace, f"<cell {cell}>")
        assert capture(namespace["g"])(x).tolist() == [factor + 1] * 2
    assert len(capture.graphs) == 5 and len(moves) == 1
    assert capture.variants[2].guards[-1].origin.file == "<cell 5>"
