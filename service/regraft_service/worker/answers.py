"""Putting a job's responses and files where the server will find them."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from regraft.blobs import crc32
from regraft.report import Report
from regraft_service import handoff
from regraft_service.formats.writing import Bundle
from regraft_service.ir.weights import Span
from regraft_service.runtime.environment import Environment
from regraft_service.validation.fallback import Fallback

Send = Callable[[dict[str, Any]], None]

_PROGRESS_PAUSE = 0.25
_SPARE_TIME = 0.85
"""The share of the time left after which the server gives up on validation and answers."""


class Outbox:
    def __init__(self, folder: Path, send: Send, crashed: Sequence[str] = ()) -> None:
        self._crashed, self._doing, self._told = crashed, "", 0.0
        self.folder, self.scratch, self._send = folder, folder / handoff.OUT_FOLDER, send
        self._path = self.scratch / "bytes"
        self._file = self._path.open("wb")

    def progress(self, phase: str, detail: str = "") -> None:
        self._send({"progress": {"phase": phase, "detail": detail[:200]}})

    def validating(self, doing: str) -> None:
        """Progress that may come many times a second. A new count alone can wait."""
        now, words = time.monotonic(), re.sub(r"[\d,]+", "", doing)
        if words != self._doing or now > self._told + _PROGRESS_PAUSE:
            self._doing, self._told = words, now
            self.progress("validating", doing)

    def pieces(self, data: bytes) -> list[tuple[str, int, int]]:
        return [self._piece(Span(memoryview(data)))] if data else []

    def messages(self, messages: Iterable[Any]) -> list[tuple[str, int, int]]:
        return [self._piece(Span(memoryview(m.SerializeToString()))) for m in messages]

    def files(self, bundle: Bundle) -> list[handoff.ResultFile]:
        files = []
        for spans in bundle.files.values():
            checksum, pieces = 0, list[tuple[str, int, int]]()
            for span in filter(len, spans):
                checksum, (name, offset, size) = crc32(span.data, checksum), self._piece(span)
                if pieces and pieces[-1][0] == name and sum(pieces[-1][1:]) == offset:
                    offset, size = pieces[-1][1], size + pieces.pop()[2]
                pieces.append((name, offset, size))
            files.append(handoff.ResultFile(checksum, pieces))
        return files

    def _piece(self, span: Span) -> tuple[str, int, int]:
        """Bytes that are in a file already stay there."""
        path, offset = span.path, span.offset
        if path is None:
            path, offset = self._path, self._file.tell()
            self._file.write(span.data)
            self._file.flush()
        return path.relative_to(self.folder).as_posix(), offset, len(span)

    def fallback(
        self,
        outcome: Callable[[Report], handoff.Outcome],
        env: Environment,
        hang_is_crash: bool = False,
    ) -> Fallback:
        """A fallback that keeps the server told. `outcome` wraps a report as the job's answer."""
        written: dict[str, dict[str, Any]] = {}

        def plain(report: Report) -> dict[str, Any]:
            if (key := repr(report)) not in written:
                answer = outcome(report)
                written[key] = vars(answer) | {"files": [vars(file) for file in answer.files]}
            return written[key]

        def send(if_crashed: Report, if_late: Report, timeout: float, run: str) -> None:
            crashed = plain(if_crashed) | {"crashed_run": run}
            message = {
                "if_crashed": crashed,
                "if_late": crashed if hang_is_crash or if_late is if_crashed else plain(if_late),
                "seconds": min(timeout, _SPARE_TIME * env.seconds_left),
            }
            self._send({"fallback": message})

        return Fallback(send, self._crashed)
