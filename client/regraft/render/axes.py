"""The frame and the tick marks that every plot has."""

from __future__ import annotations

from dataclasses import dataclass

LEFT, TOP, WIDTH, HEIGHT = 84, 26, 780, 250


@dataclass(frozen=True)
class Axes:
    columns: list[tuple[str, float]]
    rows: list[tuple[str, float]]
    """Each tick's label and place."""

    left, top, right, bottom = LEFT, TOP, LEFT + WIDTH, TOP + HEIGHT
