"""Putting a job's responses and files where the server will find them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from regraft.blobs import crc32
from regraft.report import Report, Verdict
from regraft_service import handoff
from regraft_service.formats.writing import Bundle
from regraft_service.ir.weights import Span
from regraft_service.runtime.environment import Environment
from regraft_service.validation.findings import Will

Send = Callable[[dict[str, Any]], None]

_SPARE_TIME = 0.85
"""The share of the time left after which the server gives up on validation and answers."""


class Outbox:
    def __init__(self, folder: Path, send: Send) -> None:
        self.folder, self.scratch, self._send = folder, folder / handoff.OUT_FOLDER, send
        self._path = self.scratch / "bytes"
        self._file = self._path.open("wb")

    def progress(self, phase: str, detail: str = "") -> None:
        self._send({"progress": {"phase": phase, "detail": detail[:200]}})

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

    def will_maker(self, outcome: Callable[[Report], handoff.Outcome], env: Environment) -> Will:
        """What validation calls before each run that may take the process down."""
        written: dict[tuple[Verdict, str], dict[str, Any]] = {}
        latest: list[tuple[Verdict, str]] = []

        def plain(verdict: Verdict, reason: str) -> dict[str, Any]:
            if (verdict, reason) not in written:
                written[verdict, reason] = dataclasses.asdict(outcome(Report(verdict, reason)))
            return written[verdict, reason]

        def will(verdict: Verdict, reason: str, seconds: float = math.inf) -> None:
            if latest == [(verdict, reason)]:
                return
            latest[:] = [(verdict, reason)]
            late = (
                Verdict.UNVERIFIED,
                "validation did not finish in the time allowed. Allow more, or give smaller "
                "shapes.",
            )
            if_late = plain(*((verdict, reason) if verdict is Verdict.DIVERGED else late))
            seconds = min(seconds, _SPARE_TIME * env.seconds_left)
            self._send(
                {
                    "will": {
                        "if_crashed": plain(verdict, reason),
                        "if_late": if_late,
                        "seconds": seconds,
                    }
                }
            )

        return will
