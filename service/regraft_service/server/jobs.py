"""The way of one job: admitted, spooled, run by a worker, answered, and cleaned away."""

from __future__ import annotations

import asyncio
import contextlib
import re
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from regraft.errors import Reason, RegraftError
from regraft.report import Verdict
from regraft.v1 import regraft_pb2 as pb
from regraft_service import handoff
from regraft_service.limits import Limits
from regraft_service.server import transfer
from regraft_service.server.metrics import Metrics
from regraft_service.server.pool import Pool
from regraft_service.server.requests import Request
from regraft_service.server.spool import Spool
from regraft_service.server.workers import Worker

NextChunk = Callable[[], Awaitable[pb.Chunk | None]]
OnProgress = Callable[[str, str], Awaitable[None]]

_BASE_MEMORY = 256 << 20
_CHECKPOINT = re.compile(r"(/checkpoint|-of-\d+)$")


class Jobs:
    def __init__(self, limits: Limits, pool: Pool, spool: Spool, metrics: Metrics) -> None:
        self._limits, self._pool, self._spool, self._metrics = limits, pool, spool, metrics
        self.is_open = False
        self.transform_names: Collection[str] = ()
        self._cleanups: set[asyncio.Future[None]] = set()

    @contextlib.asynccontextmanager
    async def run(
        self,
        method: str,
        job: Any,
        request: Request,
        next_chunk: NextChunk,
        on_progress: OnProgress,
    ) -> AsyncIterator[transfer.Answer]:
        if not self.is_open:
            raise RegraftError(Reason.UNAVAILABLE, "the server is starting or stopping.")
        files: Sequence[pb.File] = getattr(job, "files", ())
        transfer.check_files(files, self._limits)
        size = request.facts["bytes"] = sum(file.size for file in files)
        with contextlib.ExitStack() as held:
            with self._pool.admit(request.id):
                folders: list[Path] = []
                workers: list[Worker] = []
                space = contextlib.ExitStack()
                space.enter_context(self._spool.reserve(2 * size))
                held.callback(self._clean_up, folders, workers, space)
                folders.append(upload := self._spool.new_folder("upload"))
                await self._spool_job(job, files, next_chunk, upload)
                if not self._pool.has_room:
                    await on_progress("queued", "")
                queued = time.monotonic()
                async with self._pool.worker(expected_memory(job)) as worker:
                    workers.append(worker)
                    self._metrics.queue_wait.observe(waited := time.monotonic() - queued)
                    request.facts["queued_seconds"] = round(waited, 3)
                    upload.rename(worker.terms.folder / handoff.JOB_FOLDER)
                    seconds = min(request.deadline - time.monotonic(), self._limits.max_job_time)
                    with self._metrics.work.labels(method).time():
                        outcome = await worker.run(
                            handoff.Order(method, request.id, seconds), on_progress
                        )
            self._record(outcome, request)
            yield transfer.Answer(outcome, worker.terms.folder)

    async def _spool_job(
        self, job: Any, files: Sequence[pb.File], next_chunk: NextChunk, folder: Path
    ) -> None:
        (folder / handoff.JOB_FILE).write_bytes(job.SerializeToString())
        counter = self._metrics.bytes.labels("received")
        await transfer.receive_files(files, next_chunk, folder / handoff.FILES_FOLDER, counter.inc)

    def _record(self, outcome: handoff.Outcome, request: Request) -> None:
        if outcome.verdict:
            verdict = request.facts["verdict"] = Verdict(outcome.verdict).value
            self._metrics.validations.labels(verdict).inc()
        for name, seconds in outcome.step_seconds:
            if name in self.transform_names:
                self._metrics.transform.labels(name).observe(seconds)
        self._metrics.gpu_fallbacks.inc(outcome.fell_back_to_cpu)

    def _clean_up(
        self, folders: list[Path], workers: list[Worker], space: contextlib.ExitStack
    ) -> None:
        """Off the loop, and without the caller waiting: a large file takes a while to delete."""

        def remove() -> None:
            for worker in workers:
                worker.wait()
            for folder in (*folders, *(worker.terms.folder for worker in workers)):
                shutil.rmtree(folder, ignore_errors=True)

        cleanup = asyncio.get_running_loop().run_in_executor(None, remove)
        self._cleanups.add(cleanup)
        cleanup.add_done_callback(self._cleanups.discard)
        cleanup.add_done_callback(lambda _: space.close())

    async def close(self) -> None:
        await asyncio.gather(*self._cleanups)


def expected_memory(job: Any) -> int:
    """Weights stay in the spool file unless they are folded, or fed to TensorFlow to validate."""
    files: Sequence[pb.File] = getattr(job, "files", ())
    size = sum(file.size for file in files)
    if not hasattr(job, "validation") or job.validation.skip:
        return _BASE_MEMORY + size
    # Variables cannot be fed from a mapped file: each side reads and then copies its own.
    variables = sum(file.size for file in files if _CHECKPOINT.search(file.name))
    return _BASE_MEMORY + 3 * size + 2 * variables
