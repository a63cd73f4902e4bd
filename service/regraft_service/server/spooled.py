"""A job in the spool: what the server must know of it, and the arrival of its files."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blake3 import blake3

from regraft import layout
from regraft.v1 import regraft_pb2 as pb
from regraft.version import __version__
from regraft_service import handoff
from regraft_service.server import transfer
from regraft_service.server.admission import Ticket
from regraft_service.server.requests import Request
from regraft_service.server.store import Store
from regraft_service.server.user_paths import UserPaths
from regraft_service.server.workers import Worker

_BASE_MEMORY = 256 << 20


class Description:
    """The little that the server needs of a job's message, which may hold 64 MiB of samples."""

    def __init__(self, method: str, job: Any) -> None:
        self.method, self.user_paths = method, UserPaths(job)
        # Copies, since a part of a message keeps the whole of it alive.
        self.files = [
            pb.File(name=f.name, size=f.size, blake3=f.blake3) for f in getattr(job, "files", ())
        ]
        self.size, self.memory = sum(file.size for file in self.files), expected_memory(job)
        self.is_search = isinstance(job, pb.TuneJob)
        self.is_timed = self.is_search or (hasattr(job, "validation") and job.validation.latency)
        self.accepts_references: bool = getattr(job, "accept_references", False)
        self.references_key = _references_key(job)


@dataclass(eq=False)
class SpooledJob:
    ticket: Ticket
    upload: Path
    """The folder with its message and files, until a worker's folder takes them."""
    store: Store
    description: Description = field(init=False)
    workers: list[Worker] = field(default_factory=list)
    keeping: list[asyncio.Future[None]] = field(default_factory=list)
    is_waiting: bool = True
    has_winner: bool = False
    """Whether its search has got as far as a candidate to validate."""

    @property
    def request(self) -> Request:
        return self.ticket.request

    @property
    def folder(self) -> Path:
        return self.upload / handoff.JOB_FOLDER

    def new_path(self, file: pb.File) -> Path:
        return transfer.new_path(self.folder / handoff.FILES_FOLDER, file.name)

    async def fetch_stored(self) -> list[int]:
        """Take what the store has of the job's files, and return the indices of the others."""
        caller, files = self.request.caller, self.description.files
        lacking = [
            index
            for index, file in enumerate(files)
            if not await self.store.fetch(caller, file, self.new_path(file))
        ]
        self.request.facts["stored_bytes"] = self.description.size - sum(
            files[index].size for index in lacking
        )
        return lacking

    async def fetch_references(self) -> None:
        if key := self.description.references_key:
            target = self.folder / handoff.REFERENCES_FILE
            await self.store.fetch_references(self.request.caller, key, target)

    def keep_references(self, answer: transfer.Answer) -> None:
        if (key := self.description.references_key) and (data := answer.references()):
            with contextlib.suppress(OSError):
                (path := self.upload / handoff.REFERENCES_FILE).write_bytes(data)
                self.keeping.append(self.store.keep(self.request.caller, key, path))

    async def receive(
        self,
        indices: Sequence[int],
        next_chunk: transfer.NextChunk,
        on_bytes: Callable[[int], None],
    ) -> None:
        def count(size: int) -> None:
            self.ticket.moved(size)
            on_bytes(size)

        async with self.ticket.transferring():
            for index in indices:
                path = self.new_path(file := self.description.files[index])
                await transfer.receive_file(index, file, next_chunk, path, count)
                if self.store.takes(file):
                    with contextlib.suppress(OSError):
                        os.link(path, kept := self.upload / str(index))  # `path` is about to move.
                        self.keeping.append(self.store.keep(self.request.caller, file.blake3, kept))


def _references_key(job: Any) -> bytes:
    """What stands in the store for a validated job's original, if each of its files has a hash."""
    if not hasattr(job, "validation") or job.validation.skip:
        return b""
    model = job.before if isinstance(job, pb.CompareJob) else job.model
    files = [(f.name, f.blake3) for f in job.files if f.name.startswith(f"{model.folder}/")]
    if not (files and all(digest for _, digest in files)):
        return b""
    named = [(name.removeprefix(model.folder), digest) for name, digest in files]
    return blake3(repr(("references", __version__, named, [*model.tags.names])).encode()).digest()


def expected_memory(job: Any) -> int:
    """The bytes that a job is likely to need. Weights count once validation feeds them."""
    files: Sequence[pb.File] = getattr(job, "files", ())
    size = sum(file.size for file in files)
    if not hasattr(job, "validation") or job.validation.skip:
        return _BASE_MEMORY + size
    # Variables cannot be fed from a mapped file: each side reads and then copies its own.
    variables = sum(
        f.size
        for f in files
        if f.name.endswith("/checkpoint") or layout.checkpoint_prefix(f.name) != f.name
    )
    return _BASE_MEMORY + 3 * size + 2 * variables
