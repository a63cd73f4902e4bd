"""What one comparison found, and which of several findings stands."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from regraft.report import Coverage, DepthPoint, Divergence, Latency, TensorCheck, Verdict
from regraft_service.validation.hints import Sample

_SEVERITY = [
    Verdict.EQUIVALENT,
    Verdict.APPROXIMATE,
    Verdict.CHANGED,
    Verdict.UNVERIFIED,
    Verdict.DIVERGED,
    Verdict.INVALID,
]


@dataclass
class Finding:
    verdict: Verdict
    reason: str
    checks: list[TensorCheck] = field(default_factory=list)
    gradient_checks: list[TensorCheck] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    """The probes that both models ran."""
    coverage: Coverage | None = None
    ran: set[str] = field(default_factory=set)
    """The labels of the rewritten nodes that ran, and of those that are out of scope."""
    outside: set[str] = field(default_factory=set)
    divergence: Divergence | None = None
    suspects: tuple[str, ...] = ()
    """The labels of the blamed node and of the rewritten ones just ahead of it."""
    warnings: list[str] = field(default_factory=list)
    profile: list[DepthPoint] = field(default_factory=list)
    latency: Latency | None = None
    untouched: bool = False
    """Whether nothing that the outputs need was rewritten."""


def worst(findings: Iterable[Finding]) -> Finding:
    """The first of the most severe."""
    return max(findings, key=lambda finding: _SEVERITY.index(finding.verdict))


class Will(Protocol):
    """Says what the verdict is if TensorFlow crashes the process from now on.

    If `seconds` pass before the next will, the job ends as `unverified`.
    """

    def __call__(self, verdict: Verdict, reason: str, seconds: float = math.inf) -> None: ...


def no_will(verdict: Verdict, reason: str, seconds: float = math.inf) -> None:
    """For a caller that is not a worker, and has nobody to tell."""
