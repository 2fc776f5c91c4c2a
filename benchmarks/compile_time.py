"""How long the first result takes."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.harness import PEER, header, row

SAMPLE = ("bias_gelu", "mlp_train", "gpt_train")  # the peer needs a minute or two for each


def _first_result(contender, name, cache, *flags):
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "JITNB_CACHE_DIR": cache, "TMPDIR": cache}
    command = [sys.executable, "-m", "benchmarks.first_call", contender, name, *flags]
    return float(subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout.split()[-1])


def first_result(names):
    cases = ("cold", "warm disk cache", "compiler loaded")
    header("Seconds to the first result", "Workload", *(f"{case}: {PEER}, jitnb" for case in cases))
    ratios = []
    for name in [name for name in names if name in SAMPLE] or names:
        times = []
        for contender in (PEER, "jitnb"):
            with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as other:
                runs = [(cache,), (cache,), (other, "--loaded")]
                times.append([_first_result(contender, name, *run) for run in runs])
        ratios.append([theirs / ours for theirs, ours in zip(*times)])
        row(name, *(f"{theirs:.2f}, {ours:.2f}" for theirs, ours in zip(*times)))
    row("jitnb sooner by", *(f"{statistics.geometric_mean(column):.1f}x" for column in zip(*ratios)))
