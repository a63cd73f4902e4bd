"""What each step changed, skipped and had to say. Reports and blame both read it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from regraft_service.ir.graph import Node
from regraft_service.ir.tensors import Array


class Promise(StrEnum):
    """What a step says about the outputs. It decides whether a difference is a failure."""

    EXACT = "exact"
    APPROXIMATE = "approximate"
    CHANGES = "changes"


@dataclass
class Journal:
    """The record of one step, or of one stage of a step whose stages promise different things."""

    step: str = ""
    promise: Promise = Promise.EXACT
    budget: float | None = None
    """For an approximate step, the relative L2 error that it allows itself, if not the default."""
    added: dict[Node, None] = field(default_factory=dict)
    removed: dict[Node, None] = field(default_factory=dict)
    touched: dict[Node, str] = field(default_factory=dict)
    """Each node that was added, changed or removed, with the last rule that did it."""
    renamed: dict[Node, str] = field(default_factory=dict)
    """Each renamed node with the name that it had when the step began."""
    counts: Counter[str] = field(default_factory=Counter)
    skips: dict[str, dict[str, None]] = field(default_factory=dict)
    """For each reason, the labels of the candidates left alone."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    name_map: dict[str, str] = field(default_factory=dict)
    """Old names to new, for the report: copies from a donor, for instance."""
    fixed: dict[str, Array] = field(default_factory=dict)
    """Tensors that the step turned into constants. The original is validated with these fed."""
    edits: int = 0
    """Grows with every change, so that a loop can tell when it has reached a fixed point."""
