"""Says whether compiled code is right and worth its compile time, from a unit's comparisons with eager."""

from __future__ import annotations

import math
import statistics

from jitnb.journal.units import Unit
from jitnb.reporting.schema import Row
from jitnb.reporting.wording import count, duration, sentence

# Within this factor, two timings are taken to be the same.
_NOISE = 1.05
_CALLS_NEEDED = 3  # of each kind, so that their median is not a cold one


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

    trial = unit.trial
    is_timed = min(len(trial.eager), len(trial.compiled)) >= _CALLS_NEEDED
    if is_timed:
        eager, compiled = statistics.median(trial.eager), statistics.median(trial.compiled)
        result.update(eager_seconds=eager, compiled_seconds=compiled, speedup=eager / compiled)
        timings = _side_by_side(compiled, eager)
        if eager > compiled * _NOISE:
            repay = math.ceil(unit.compile_seconds / (eager - compiled))
            result["calls_to_repay"] = repay
            words.append(f"{eager / compiled:.1f}x faster: {timings}. Repays its compile in {count(repay, 'call')}.")
        elif compiled > eager * _NOISE:
            words.append(f"slower: do not compile this ({timings}).")
        else:
            words.append(f"no faster: {timings}.")
    elif trial.takes_turns:
        words.append("not timed yet: it has side effects, so it is not repeated. A few more calls will tell.")
    if trial.takes_turns and trial.eager:
        words.append(f"To time it, {count(len(trial.eager), 'further call')} ran eagerly.")

    # A graph counts as often as it ran in an average call.
    timed = [(row["calls"] / max(unit.calls, 1), found) for row, found in compared if found.compiled_seconds]
    has_backward = any("backward" in graph.listings for graph in unit.graphs)
    is_backward_left_out = has_backward and not any(record.kind == "backward" for record in unit.breaks)
    if timed and (is_backward_left_out or not is_timed):
        eager = sum(weight * (found.eager_seconds or 0.0) for weight, found in timed)
        compiled = sum(weight * (found.compiled_seconds or 0.0) for weight, found in timed)
        words.append(
            f"Its graphs alone{', with their backward,' * has_backward} take {_side_by_side(compiled, eager)}."
        )
    return {"text": " ".join(words), **result}


def _side_by_side(compiled: float, eager: float) -> str:
    return f"{duration(compiled)} a call against eager's {duration(eager)}"
