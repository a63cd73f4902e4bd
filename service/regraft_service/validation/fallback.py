"""The verdict that stands if TensorFlow crashes the worker, or keeps it for too long."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator

from regraft.report import Report, Verdict
from regraft_service.validation.findings import Finding, worst

Sender = Callable[[Report, Report, float, str], None]
"""Takes the report for a crash, the report for a time-out, the timeout, and the run's name."""

THE_PROOF = "the proof"
"""Its name among the runs that may crash."""

_LATE = Report(
    Verdict.UNVERIFIED,
    "validation did not finish in the time allowed. Allow more, or give smaller shapes.",
)


class Fallback:
    """Validation sets the fallback before each run that may take the process down."""

    def __init__(self, send: Sender | None = None, crashed: Collection[str] = ()) -> None:
        self._send = send
        self.crashed = crashed
        """The names of the runs that crashed earlier attempts at this job."""
        self.failure: Finding | None = None
        self._latest: tuple[object, ...] = ()
        self._is_overlapping = False

    def set(self, verdict: Verdict, reason: str, timeout: float = math.inf, run: str = "") -> None:
        """If a named `run` crashes, the job starts again with that name in `crashed`."""
        if not self._is_overlapping:
            self._tell(Report(verdict, reason), verdict is Verdict.DIVERGED, timeout, run)

    @contextlib.contextmanager
    def overlapping(self, run: str) -> Iterator[None]:
        """While `run` goes on beside other work, any crash is put down to it, and to no model."""
        self.set(Verdict.UNVERIFIED, "TensorFlow crashed during validation.", run=run)
        self._is_overlapping = True
        try:
            yield
        finally:
            self._is_overlapping = False

    def give_up_on(self, run: str, timeout: float) -> None:
        """Treat `run` as crashed if it takes longer than `timeout`."""
        reason = "TensorFlow crashed or hung during validation."
        self._tell(Report(Verdict.UNVERIFIED, reason), True, timeout, run)

    def _tell(self, report: Report, holds_if_late: bool, timeout: float, run: str) -> None:
        told = report.verdict, report.reason, run
        if self._send is not None and not self.failure and told != self._latest:
            self._latest = told
            self._send(report, report if holds_if_late else _LATE, timeout, run)

    def keep(self, finding: Finding) -> None:
        """Make a failure the fallback for the rest of the job. Call again after adding to it."""
        if not finding.verdict.is_failure:
            return
        kept = self.failure = worst([finding, self.failure or finding])
        report = Report(kept.verdict, kept.reason, checks=kept.checks, divergence=kept.divergence)
        if self._send is not None:
            self._send(report, report, math.inf, "")
