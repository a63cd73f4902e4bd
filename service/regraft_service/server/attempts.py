"""Running a spooled job in a worker, and again if that would give a better answer."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

from regraft.errors import Reason, RegraftError
from regraft_service import handoff
from regraft_service.server.admission import Admission
from regraft_service.server.metrics import Metrics
from regraft_service.server.pool import NO_WORKERS, Pool
from regraft_service.server.settings import Settings
from regraft_service.server.spooled import SpooledJob
from regraft_service.server.watchdog import Crowded, Watchdog
from regraft_service.server.workers import OnProgress, StartFailed, Worker

_MOST_ATTEMPTS = 8


class Attempts:
    def __init__(
        self, settings: Settings, pool: Pool, admission: Admission, metrics: Metrics
    ) -> None:
        self._limits, self._pool, self._admission = settings.limits, pool, admission
        self._metrics, self._watchdog = metrics, Watchdog(settings)

    async def run(self, job: SpooledJob, on_progress: OnProgress) -> handoff.Outcome:
        everything, wanted = self._pool.scheduler.memory, job.description
        # A timed job has the cores to itself. Where each worker has a GPU, that is its own already.
        is_alone = wanted.is_timed and not self._pool.gpus
        try:
            return await self._run(job, max(wanted.memory, everything * is_alone), on_progress)
        except Crowded:
            await on_progress("queued", "to run alone, since memory was short")
            return await self._run(job, max(wanted.memory, everything), on_progress)

    async def _run(self, job: SpooledJob, memory: int, on_progress: OnProgress) -> handoff.Outcome:
        """Run the job, and again if a crash leaves open which model is at fault."""
        request, queued, crashed = job.request, time.monotonic(), list[str]()
        deadline = request.deadline
        async with contextlib.aclosing(self._workers(job, memory)) as workers:
            async for worker in workers:
                start = time.monotonic()
                if job.is_waiting:
                    self._metrics.queue_wait.observe(start - queued)
                    request.facts["queued_seconds"] = round(start - queued, 3)
                job.is_waiting = False
                deadline = min(deadline, start + self._limits.max_job_time)
                order = handoff.JobRequest(
                    job.description.method, request.id, deadline - start, crashed
                )
                outcome = await self._run_once(job, worker, order, on_progress)
                now = time.monotonic()
                job.has_winner |= outcome.wants_new_worker
                # A search goes on where it was; any other job starts again.
                has_time = deadline - now > (0 if job.description.is_search else 2 * (now - start))
                if not (has_time and (outcome.crashed_run or outcome.wants_new_worker)):
                    break
                crashed += filter(None, [outcome.crashed_run])
        return outcome

    async def _run_once(
        self, job: SpooledJob, worker: Worker, order: handoff.JobRequest, on_progress: OnProgress
    ) -> handoff.Outcome:
        def on_written(size: int) -> None:
            if (needed := job.description.size + size) > job.ticket.space:
                self._admission.reserve(job.ticket, needed)

        try:
            with (
                self._metrics.work.labels(order.method).time(),
                self._watchdog.watching(worker, on_written),
            ):
                return await worker.run(order, on_progress)
        except RegraftError as error:
            error.message = job.description.user_paths.in_text(error.message, worker.config.folder)
            raise

    async def _workers(self, job: SpooledJob, memory: int) -> AsyncGenerator[Worker, None]:
        """A worker for each attempt, with the job in its folder."""
        if not job.description.is_search:
            for _ in range(_MOST_ATTEMPTS - 1):
                async with self._turn(job, memory) as worker:
                    await _move_in(job, worker)
                    yield worker
            return
        async with self._turn(job, memory) as held:
            await _move_in(job, held)
            for _ in range(_MOST_ATTEMPTS):
                with self._pool.with_own_threads(held, not job.has_winner) as worker:
                    await _move_in(job, worker)
                    try:
                        await worker.start()
                    except StartFailed as error:
                        message = f"a worker did not start: {error}"
                        raise RegraftError(Reason.UNAVAILABLE, message) from None
                    yield worker

    def _turn(self, job: SpooledJob, memory: int) -> contextlib.AbstractAsyncContextManager[Worker]:
        if not self._pool.is_healthy:
            raise RegraftError(Reason.UNAVAILABLE, NO_WORKERS)
        return self._pool.scheduler.worker(job.request.caller.key, memory)


async def _move_in(job: SpooledJob, worker: Worker) -> None:
    """Move the job to the worker's folder, from the upload's or from that of the attempt before."""
    earlier = job.workers[-1] if job.workers else None
    job.workers.append(worker)
    source, folder = earlier.config.folder if earlier else job.upload, worker.config.folder
    (source / handoff.JOB_FOLDER).rename(folder / handoff.JOB_FOLDER)
    if earlier:
        (folder / handoff.OUT_FOLDER).mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            (source / handoff.TRIALS).rename(folder / handoff.TRIALS)
        await asyncio.to_thread(earlier.remove)
