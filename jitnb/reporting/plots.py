"""Draws a report's tables on matplotlib axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitnb.reporting.schema import Facts, Row
from jitnb.reporting.views import saved_totals
from jitnb.reporting.wording import shorten, size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BARS = 15
_KERNEL_STYLES = {"generated": ("tab:blue", "o", ""), "library": ("tab:orange", "s", "//")}  # colour, marker, hatch


def _label(name: str, where: str) -> str:
    return f"{shorten(name, 36)}  {where}".replace("$", r"\$")  # a pair of dollars would be read as mathematics


def _rank(axes: Axes, labels: list[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)


def _needed(rows: list[Row], absence: str) -> list[Row]:
    if not rows:
        raise ValueError(f"nothing to plot: {absence}")
    return rows


def kernels(facts: Facts, axes: Axes) -> None:
    rows = _needed([row for row in facts["kernels"] if row["calls"]], "no kernel has run yet")
    rows = sorted(rows, key=lambda row: -row["seconds"])[:_BARS]
    for kind, (colour, _, hatch) in _KERNEL_STYLES.items():
        if bars := {rank: row["seconds"] * 1e3 for rank, row in enumerate(rows) if row["kind"] == kind}:
            axes.barh(list(bars), list(bars.values()), color=colour, hatch=hatch, edgecolor="white", label=kind)
    _rank(
        axes,
        [
            _label(row["name"], (row["module"] or row["where"]) + " (backward)" * (row["phase"] == "backward"))
            for row in rows
        ],
    )
    axes.set(title="Time in kernels", xlabel="milliseconds, all calls")
    axes.legend(frameon=False)


def roofline(facts: Facts, axes: Axes) -> None:
    """The roof is drawn through the best bandwidth and the best arithmetic rate that these kernels reached."""
    timed = [row for row in facts["kernels"] if row["bytes"] and row["gflop_per_second"]]
    rows = _needed(timed, "no kernel that does arithmetic has run yet")
    intensities = [row["flops"] / row["bytes"] for row in rows]
    bandwidth = max(row["gb_per_second"] for row in facts["kernels"])
    peak = max(row["gflop_per_second"] for row in rows)
    corners = sorted([min(intensities) / 2, peak / bandwidth, max(intensities) * 2])
    roof = f"best seen: {bandwidth:.3g} GB/s, {peak:.3g} GFLOP/s"
    axes.plot(corners, [min(peak, bandwidth * corner) for corner in corners], color="gray", label=roof)
    for kind, (colour, marker, _) in _KERNEL_STYLES.items():
        if points := [(x, row["gflop_per_second"]) for x, row in zip(intensities, rows) if row["kind"] == kind]:
            axes.scatter(*zip(*points), color=colour, marker=marker, label=kind)
    axes.set(title="Roofline", xscale="log", yscale="log", xlabel="operations per byte", ylabel="GFLOP/s")
    axes.legend(frameon=False)


def memory(facts: Facts, axes: Axes) -> None:
    largest = {row["id"] for row in facts["graphs"] if row["copies"]}
    saved = [row for row in facts["saved"] if row["graph"] in largest and not row["is_input"]]
    _needed(saved, "nothing is saved for backward but inputs")
    rows = sorted(saved, key=lambda row: -row["bytes"])[:_BARS]
    axes.barh(range(len(rows)), [row["bytes"] / 1e6 for row in rows])
    _rank(axes, [_label(row["name"], row["where"]) for row in rows])
    ours, eager = saved_totals(facts["graphs"])
    axes.set(title=f"Kept for backward: {size(ours)} (eager: {size(eager)})", xlabel="MB")


def compile_phases(facts: Facts, axes: Axes) -> None:
    rows = _needed(facts["graphs"], "nothing has been compiled")
    rows = sorted(rows, key=lambda row: -row["compile_seconds"])[:_BARS]
    ends = [0.0] * len(rows)
    for phase in dict.fromkeys(phase for row in rows for phase in row["phases"]):
        seconds = [row["phases"].get(phase, 0.0) for row in rows]
        axes.barh(range(len(rows)), seconds, left=ends, label=phase, edgecolor="white")
        ends = [end + width for end, width in zip(ends, seconds)]
    _rank(axes, [_label(row["function"], row["where"]) for row in rows])
    axes.set(title="Compile time", xlabel="seconds")
    axes.legend(frameon=False)


PLOTS: dict[str, Callable[[Facts, Any], None]] = {
    "kernels": kernels,
    "roofline": roofline,
    "memory": memory,
    "compile": compile_phases,
}


def plot(facts: Facts, kind: str, axes: Axes | None = None) -> Any:
    if kind not in PLOTS:
        raise ValueError(f"there is no plot {kind!r}: choose from {', '.join(PLOTS)}")
    if axes is not None:
        PLOTS[kind](facts, axes)
        return axes
    from matplotlib import pyplot  # slow to import, and it picks a back end

    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    axes.spines[["top", "right"]].set_visible(False)
    try:
        PLOTS[kind](facts, axes)
    except ValueError:
        pyplot.close(figure)
        raise
    return axes
