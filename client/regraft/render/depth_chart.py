"""The plot of each tensor's largest error against its depth in the graph."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from regraft.render.axes import HEIGHT, LEFT, TOP, WIDTH, Axes
from regraft.report import DepthPoint, Report, Verdict

_MOST_DECADES, _MOST_ROWS, _HIGHEST = 10, 5, 2


@dataclass(frozen=True)
class DepthChart(Axes):
    tolerance: float | None
    dots: list[tuple[DepthPoint, float, float, str]]
    """Each with its place and its class: `blamed`, `over` or none."""


def of(report: Report) -> DepthChart | None:
    """The axis is logarithmic. Errors beyond it, and zero, are drawn on its first or last row."""
    points, tolerance = report.depth_profile, _tolerance(report)
    if not any(point.error for point in points):
        return None
    errors = [e for e in (*(point.error for point in points), tolerance) if e > 0]
    powers = [math.log10(min(error, 10.0**_HIGHEST)) for error in errors]
    high = math.ceil(max(powers))
    low = min(max(math.floor(min(powers)), high - _MOST_DECADES), high - 2)
    low = min(low, math.floor(math.log10(tolerance))) if tolerance else low
    low -= any(not point.error for point in points) or low == min(powers)
    step = -(-(high - low) // _MOST_ROWS)
    low = high + (low - high) // step * step
    deepest = max(point.depth for point in points) or 1

    def x_of(depth: float) -> float:
        return round(LEFT + 10 + (WIDTH - 40) * depth / deepest, 1)

    def y_of(error: float) -> float:
        power = min(max(math.log10(error), low), high) if error > 0 else low
        return round(TOP + HEIGHT * (high - power) / (high - low), 1)

    def label(power: int) -> str:
        below = power == low and any(point.error < 10.0**low for point in points)
        above = power == high and any(point.error > 10.0**high for point in points)
        return (
            "\u2264" * below
            + "\u2265" * above
            + (f"1e{power}" if power < -2 else f"{10.0**power:g}")
        )

    found = report.divergence
    blamed = "@".join(filter(None, (found.node, found.function))) if found else None

    def style(point: DepthPoint) -> str:
        return "blamed" if point.node == blamed else "over" * (0 < tolerance < point.error)

    return DepthChart(
        [(f"{depth:,}", x_of(depth)) for depth in range(0, deepest + 1, -(-deepest // 6))],
        [(label(power), y_of(10.0**power)) for power in range(high, low - 1, -step)],
        y_of(tolerance) if tolerance else None,
        [(point, x_of(point.depth), y_of(point.error), style(point)) for point in points],
    )


def _tolerance(report: Report) -> float:
    """The limit on these very errors, or 0. A lossy step's budget is on another measure."""
    is_exact = all(step.promise == "exact" for step in report.steps) and not report.budget
    if not is_exact or report.verdict in (Verdict.APPROXIMATE, Verdict.CHANGED):
        return 0.0
    limits: list[Any] = [report.divergence] if report.divergence else report.checks
    return max((c.tolerance for c in limits if math.isfinite(c.tolerance)), default=0.0)
