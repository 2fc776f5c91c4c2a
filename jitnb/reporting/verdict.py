"""A unit's comparisons with eager in; whether compiling it is right, and worth it, out."""

from __future__ import annotations

import math

from jitnb.journal.units import Unit
from jitnb.reporting.schema import Row
from jitnb.reporting.wording import count, duration, sentence

# Within this factor, two timings are taken to be the same.
_NOISE = 1.05


def verdict(unit: Unit, graph_rows: list[Row]) -> Row:
    """The columns of the unit's row in `verdicts`. Its text is empty if nothing was compared."""
    compared = [(row, graph.comparison) for row, graph in zip(graph_rows, unit.graphs) if graph.comparison]
    checked = [found for _, found in compared if found.matches is not None]
    errors = [found.max_error for found in checked if found.max_error is not None and math.isfinite(found.max_error)]
    result: Row = {
        "matches": all(found.matches for found in checked) if checked else None,
        "max_error": max(errors, default=None),
        **dict.fromkeys(("eager_seconds", "compiled_seconds", "speedup", "calls_to_repay")),
    }
    words = [sentence(found.problem) for _, found in compared if found.problem]
    if result["matches"]:
        words.insert(0, f"matches eager (largest difference {result['max_error'] or 0:.2g}).")
    elif checked:
        words.insert(0, "DIFFERS from eager:")

    # A graph counts as often as it ran in an average call.
    eager = compiled = 0.0
    for row, found in compared:
        if found.eager_seconds and found.compiled_seconds:
            weight = max(row["calls"], 1) / max(unit.calls, 1)
            eager += weight * found.eager_seconds
            compiled += weight * found.compiled_seconds
    if compiled:
        result.update(eager_seconds=eager, compiled_seconds=compiled, speedup=eager / compiled)
        timings = f"{duration(compiled)} a call against eager's {duration(eager)}"
        if eager > compiled * _NOISE:
            cost = sum(graph.compile_seconds for graph in unit.graphs if not graph.is_update)
            repay = math.ceil(cost / (eager - compiled))
            result["calls_to_repay"] = repay
            words.append(f"{eager / compiled:.1f}x faster: {timings}. Repays its compile in {count(repay, 'call')}.")
        elif compiled > eager * _NOISE:
            words.append(f"slower: do not compile this ({timings}).")
        else:
            words.append(f"no faster: {timings}.")
        if any(graph.is_update for graph in unit.graphs):
            words.append("This leaves out the optimizer's compiled update: %timeit a whole step to see its gain.")
    return {"text": " ".join(words), **result}
