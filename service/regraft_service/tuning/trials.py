"""Measurements that outlast a crash, so a candidate that kills its worker costs only itself."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft import codec
from regraft.errors import RegraftError
from regraft.report import Candidate, Latency, Verdict
from regraft_service.runtime.environment import CannotRun
from regraft_service.validation.fallback import Fallback

_MOST_CRASHES = 4
"""The server starts a job only so often, and the winner's validation may need some of that."""
_LEAST_TIMEOUT, _TIMEOUT_FACTOR = 180.0, 20
_UNFINISHED = "TensorFlow crashed or hung during the search, so the model is returned unchanged."


class Failed(Exception):
    """A trial gave no measurement. The message says why."""


class OutOfTime(Exception):
    """The search must end. The message says why."""


class Trials:
    """Runs each named measurement once in a job, however often the job starts again."""

    def __init__(self, log: Path, fallback: Fallback) -> None:
        self._log, self._fallback = log, fallback
        lines = log.read_text().splitlines() if log.exists() else []
        self._known: dict[str, Any] = dict(map(json.loads, lines))
        self._slowest = 0.0
        self.start: float = self.remembered("start", time.monotonic)
        self.deadline = float("inf")

    def reserve(self, seconds: float) -> None:
        """End the search that much earlier. A later attempt keeps the first one's figure."""
        self.deadline -= self.remembered("reserve", lambda: seconds)

    def is_first_time(self, name: str) -> bool:
        is_new = name not in self._known
        self.remembered(name, bool)
        return is_new

    def run(self, name: str, measure: Callable[[], Any], is_optional: bool = True) -> Any:
        """What `measure` gives, which must be plain data. Raises `Failed` or `OutOfTime`."""
        if name in self._fallback.crashed:
            raise Failed("TensorFlow crashes or hangs on it")
        if is_optional and name not in self._known:
            if time.monotonic() > self.deadline:
                raise OutOfTime("the time limit ended the search")
            if len(self._fallback.crashed) >= _MOST_CRASHES:
                raise OutOfTime(f"the search ended after {_MOST_CRASHES} crashes of TensorFlow")
        found = self.remembered(name, lambda: self._guarded(name, measure))
        if "problem" in found:
            raise Failed(found["problem"])
        return found["value"]

    def try_candidate(
        self,
        name: str,
        unmeasured: Candidate,
        measure: Callable[[], tuple[Candidate, Latency]],
        is_optional: bool,
    ) -> tuple[Candidate, Latency | None]:
        """What `measure` gives, or the candidate with the reason why it failed."""
        try:
            found = self.run(name, lambda: list(map(codec.to_plain, measure())), is_optional)
        except Failed as failure:
            return replace(unmeasured, problem=str(failure)), None
        return codec.from_plain(Candidate, found[0]), codec.from_plain(Latency, found[1])

    def _guarded(self, name: str, measure: Callable[[], Any]) -> dict[str, Any]:
        start, timeout = time.monotonic(), max(_LEAST_TIMEOUT, _TIMEOUT_FACTOR * self._slowest)
        self._fallback.set(
            Verdict.UNVERIFIED, _UNFINISHED, timeout if self._slowest else float("inf"), name
        )
        try:
            return {"value": measure()}
        except (CannotRun, RegraftError) as error:
            return {"problem": getattr(error, "message", str(error)).rstrip(".")}
        finally:
            self._slowest = max(self._slowest, time.monotonic() - start)
            self._fallback.set(Verdict.UNVERIFIED, _UNFINISHED)

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        """What the job's first attempt computed under that name."""
        if name not in self._known:
            self._known[name] = compute()
            with self._log.open("a") as file:
                file.write(json.dumps([name, self._known[name]]) + "\n")
        return self._known[name]
