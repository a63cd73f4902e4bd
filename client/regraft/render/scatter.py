"""The plot of each candidate's latency against its error."""

from __future__ import annotations

import math
from dataclasses import dataclass

from regraft.render.axes import HEIGHT, LEFT, TOP, WIDTH, Axes
from regraft.report import Candidate, Report

_MOST_LATENCY = 2.0
"""Candidates that are further off are drawn at the edge, so that the others stay apart."""
_BUDGETS, _MOST_ERROR = 4, 0.5


@dataclass(frozen=True)
class Scatter(Axes):
    budget: float | None
    dots: list[tuple[Candidate, float, float, str]]
    """Each with its place and its class: `winner`, `missed` or none."""


def of(report: Report) -> Scatter | None:
    measured = [
        (found, found.relative_l2, found.latency)
        for found in report.candidates
        if found.latency is not None and found.relative_l2 is not None
    ]
    if not measured:
        return None
    budget = (report.budget and report.budget.tolerance) or 0.0
    largest = min(max(error for _, error, _ in measured), _BUDGETS * budget or _MOST_ERROR)
    errors = _ticks(max(largest, 1.1 * budget) or 0.01)
    latencies = _ticks(min(max(latency for _, _, latency in measured), _MOST_LATENCY))

    def x_of(error: float) -> float:
        return round(LEFT + 10 + (WIDTH - 30) * min(error / errors[-1], 1), 1)

    def y_of(latency: float) -> float:
        return round(TOP + HEIGHT * (1 - min(latency / latencies[-1], 1)), 1)

    def style(found: Candidate) -> str:
        return "winner" if found.is_winner(report) else "missed" * bool(found.problem)

    dots = [(found, x_of(error), y_of(latency), style(found)) for found, error, latency in measured]
    return Scatter(
        [(f"{100 * error:.3g}%", x_of(error)) for error in errors],
        [(f"{latency:.3g}", y_of(latency)) for latency in latencies],
        x_of(budget) if budget else None,
        sorted(dots, key=lambda dot: dot[3] == "winner"),
    )


def _ticks(high: float) -> list[float]:
    """About five round numbers, from 0 to at least `high`."""
    unit = 10.0 ** math.floor(math.log10(high / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if high <= 6 * unit * factor)
    return [step * index for index in range(math.ceil(high / step - 1e-9) + 1)]
