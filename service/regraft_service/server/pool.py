"""Keeping a fixed number of workers started, and noticing when none can start."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from regraft.errors import Reason, RegraftError
from regraft_service import handoff, processes
from regraft_service.runtime import processor
from regraft_service.server import logs
from regraft_service.server.gpus import Gpu
from regraft_service.server.metrics import Metrics
from regraft_service.server.scheduler import Scheduler
from regraft_service.server.settings import Settings
from regraft_service.server.spool import Spool
from regraft_service.server.workers import StartFailed, Worker

_FAILURES_IN_A_ROW = 3
"""A killed forkserver costs a start or two; more than that will not mend by itself."""
NO_WORKERS = "this server's workers cannot start; its log says why."


class Pool:
    def __init__(self, settings: Settings, spool: Spool, metrics: Metrics) -> None:
        self.size = 0
        self.gpus: Sequence[Gpu] = ()
        self.scheduler = Scheduler(settings.memory or processes.available_memory() * 4 // 5)
        self.health_changed = asyncio.Event()
        self._settings, self._spool, self._metrics = settings, spool, metrics
        self._failing: set[int] = set()
        self._supervisors: list[asyncio.Task[None]] = []
        metrics.in_flight.set_function(lambda: self.scheduler.running)
        metrics.workers.set_function(lambda: self.size - len(self._failing))

    @property
    def is_healthy(self) -> bool:
        return len(self._failing) < self.size

    def new_worker(self, gpu: Gpu | None) -> Worker:
        settings, folder = self._settings, self._spool.new_folder("worker")
        config = handoff.WorkerConfig(
            folder, settings.limits, settings.allow_op, settings.confinement != "off"
        )
        if gpu:
            config = replace(config, gpu=gpu.uuid, cuda_cache=self._spool.folder("cuda-cache"))
        return Worker(config, self._metrics)

    def start(self, gpus: Sequence[Gpu]) -> None:
        """Keep workers waiting from now on, spread over the GPUs that proved to work."""
        self.gpus = gpus
        self.size = self._settings.workers or len(gpus) or processes.available_cores()
        self._supervisors = [asyncio.create_task(self._supervise(i)) for i in range(self.size)]

    async def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    @contextlib.contextmanager
    def with_own_threads(self, worker: Worker, is_timing: bool) -> Iterator[Worker]:
        """A new worker, to be started, in the place of one that has shared thread pools.

        Timing takes the kernels that TensorFlow takes here by default. Validation always has
        oneDNN on, since the result may be served where it is.
        """
        worker.kill()
        folder = self._spool.new_folder("worker")
        is_off = processor.has_onednn_off() and handoff.ONEDNN_VARIABLE not in os.environ
        config = replace(worker.config, folder=folder, own_threads=True)
        fresh = Worker(replace(config, without_onednn=is_timing and is_off), self._metrics)
        try:
            yield fresh
        finally:
            fresh.kill()

    async def _supervise(self, place: int) -> None:
        gpu, failures = self.gpus[place % len(self.gpus)] if self.gpus else None, 0
        while True:
            worker, used = None, False
            try:
                worker = self.new_worker(gpu)
                await worker.start()
                failures = 0
                self._set_failing(place, False)
                used = await self._offer(worker)
            except (StartFailed, OSError) as error:
                failures += 1
                self._metrics.start_failures.inc()
                logs.error("a worker did not start", cause=str(error))
                self._set_failing(place, failures >= _FAILURES_IN_A_ROW)
                await asyncio.sleep(0.1 * 2 ** min(failures, 6))
            finally:
                if worker is not None:
                    worker.kill()
                    if not used:
                        shutil.rmtree(worker.config.folder, ignore_errors=True)

    def _set_failing(self, place: int, is_failing: bool) -> None:
        was_healthy = self.is_healthy
        (self._failing.add if is_failing else self._failing.discard)(place)
        if self.is_healthy != was_healthy:
            self.health_changed.set()
        if not self.is_healthy:
            self.scheduler.fail_waiting(RegraftError(Reason.UNAVAILABLE, NO_WORKERS))

    async def _offer(self, worker: Worker) -> bool:
        """Wait until the worker has done a job (true), or died with none (false)."""
        done: asyncio.Future[Any] = asyncio.ensure_future(self.scheduler.offer(worker).wait())
        try:
            await asyncio.wait([done, worker.next_message()], return_when=asyncio.FIRST_COMPLETED)
            if self.scheduler.withdraw(worker):
                self._metrics.worker_deaths.labels("killed").inc()
                logs.warning("an idle worker died, and is being replaced")
                return False
            await done
            return True
        finally:
            done.cancel()
