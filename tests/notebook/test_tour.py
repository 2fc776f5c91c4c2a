import os
import subprocess
import sys

from tests.notebook.kernel import ROOT


def test_the_tour_runs_and_leaves_its_pages(tmp_path):
    command = [sys.executable, ROOT / "examples/run_tour.py", tmp_path]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for words in ("bias_gelu   1 graph", "matches eager", "2 breaks | 1 recompile | 3 calls", "320 calls"):
        assert words in done.stdout
    assert "fallback" not in done.stdout
    assert "k changed 1 -&gt; 2" in (tmp_path / "tour.html").read_text(encoding="utf-8")
    assert (tmp_path / "report.html").exists()
