"""One worker process, as the server sees it: started ahead of its one job, then thrown away."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import math
import multiprocessing
import os
import re
import shutil
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from regraft.errors import Reason, RegraftError
from regraft_service import handoff, processes
from regraft_service.server import launch, logs
from regraft_service.server.metrics import Metrics
from regraft_service.server.settings import Settings

OnProgress = Callable[[str, str], Awaitable[None]]

_PROCESSES = multiprocessing.get_context("forkserver")
_FRESH_PROCESSES = multiprocessing.get_context("spawn")
_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGBUS, signal.SIGILL}
_LONGEST_LINE = 256 << 20
_LONGEST_START = 120
_OUT_OF_MEMORY = (
    "bad_alloc|ut of memory|Cannot allocate|Memory allocation|pthread_create|new thread"
)


def prepare_forkserver(settings: Settings) -> None:
    """The forkserver imports TensorFlow once, and never runs an op or lists a device."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    extensions = {"libraries": settings.load_op_library, "modules": settings.import_module}
    os.environ[handoff.EXTENSIONS_VARIABLE] = json.dumps(extensions)
    _PROCESSES.set_forkserver_preload([handoff.PRELOAD_MODULE])


class StartFailed(Exception):
    """A worker ended, or reported an error, before it was ready."""


class WorkerKilled(RegraftError):
    """Something outside killed the worker, so the job may not be at fault."""


class Worker:
    def __init__(self, config: handoff.WorkerConfig, metrics: Metrics) -> None:
        self.config, self._metrics = config, metrics
        self.confined = False
        self._process: Any = None
        self._writer: asyncio.StreamWriter | None = None
        self._next: asyncio.Future[dict[str, Any] | None] | None = None
        self._ended = False
        self._stopped_by: RegraftError | None = None
        self._memory_at_start = 0

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_unix_connection(
            sock=ours, limit=_LONGEST_LINE
        )
        kind = _FRESH_PROCESSES if self.config.without_onednn else _PROCESSES
        process = kind.Process(target=launch.enter_worker, args=(theirs, self.config))

        def fork() -> None:
            with theirs:
                process.start()  # It blocks while a new forkserver imports TensorFlow.

        try:
            await asyncio.to_thread(fork)
        except (OSError, EOFError) as error:
            raise StartFailed(f"the forkserver ended: {error}") from None
        self._process = process
        try:
            hello = await asyncio.wait_for(self.next_message(), _LONGEST_START)
        except TimeoutError:
            raise StartFailed(f"it was not ready within {_LONGEST_START} s") from None
        self._next = None
        if hello is None or "ready" not in hello:
            raise StartFailed(
                hello["error"]["message"] if hello else self._stderr_summary() or "it ended at once"
            )
        self.confined = hello["ready"]["confined"]
        self._memory_at_start = processes.anonymous_memory(self._process.pid)

    def next_message(self) -> asyncio.Future[dict[str, Any] | None]:
        """The worker's next message, or None once it has ended. An idle worker sends none."""
        if self._next is None:
            self._next = asyncio.ensure_future(self._read())
        return self._next

    async def _read(self) -> dict[str, Any] | None:
        try:
            return json.loads(await self._reader.readuntil())
        except (asyncio.IncompleteReadError, ConnectionError):
            self._ended = True
            return None

    async def run(self, request: handoff.JobRequest, on_progress: OnProgress) -> handoff.Outcome:
        assert self._writer is not None
        self._writer.write(handoff.encode(dataclasses.asdict(request)))
        limits, start = self.config.limits, time.monotonic()
        fallback: dict[str, Any] | None = None
        deadline = math.inf
        while True:
            until = min(deadline, start + limits.max_job_time)
            await asyncio.wait([self.next_message()], timeout=until - time.monotonic())
            if self._stopped_by is not None:
                raise self._stopped_by
            if not self.next_message().done():
                error = self._count_death(
                    "time", limits.exceeded("max_job_time", "the job took too long")
                )
                if fallback is None:
                    raise error
                return handoff.Outcome.from_plain(fallback["if_late"])
            message, self._next = self.next_message().result(), None
            if message is None:
                return await self._after_death(fallback)
            if "progress" in message:
                await on_progress(message["progress"]["phase"], message["progress"]["detail"])
            elif "fallback" in message:
                fallback = message["fallback"]
                deadline = time.monotonic() + fallback["seconds"] if fallback else math.inf
            elif "done" in message:
                return handoff.Outcome.from_plain(message["done"])
            else:
                failure = message["error"]
                if "frames" in failure:
                    logs.error(
                        "a job failed", request_id=request.request_id, frames=failure["frames"]
                    )
                raise RegraftError(failure["reason"], failure["message"])

    async def _after_death(self, fallback: dict[str, Any] | None) -> handoff.Outcome:
        await asyncio.to_thread(self._process.join, 5)
        number, words = -(self._process.exitcode or 0), self._stderr_summary()
        if re.search(_OUT_OF_MEMORY, words):
            raise self._count_death("memory", self.out_of_memory())
        if number not in _CRASHES:
            message = (
                "the worker was killed, perhaps because its machine ran out of memory. Try again."
            )
            raise self._count_death("killed", WorkerKilled(Reason.WORKER_DIED, message))
        message = (
            f"TensorFlow crashed on this model ({signal.Signals(number).name}). {words[-300:]}"
        )
        error = self._count_death("crash", RegraftError(Reason.WORKER_DIED, message.strip()))
        if fallback is None:
            raise error
        return handoff.Outcome.from_plain(fallback["if_crashed"])

    def _count_death(self, cause: str, error: RegraftError) -> RegraftError:
        self._metrics.worker_deaths.labels(cause).inc()
        return error

    def out_of_memory(self) -> RegraftError:
        return self.config.limits.exceeded("max_job_memory", "the job needed too much memory")

    def memory(self) -> int:
        """The private memory that its job has taken. The rest it shares with the forkserver."""
        return processes.anonymous_memory(self._process.pid) - self._memory_at_start

    def stop(self, cause: str, error: RegraftError) -> None:
        """Kill it, and have `run` raise `error`."""
        self._stopped_by = self._count_death(cause, error)
        self.kill()

    def _stderr_summary(self) -> str:
        try:
            with open(
                os.open(self.config.folder / handoff.STDERR_FILE, os.O_NOFOLLOW | os.O_NONBLOCK),
                "rb",
            ) as file:
                file.seek(max(os.fstat(file.fileno()).st_size - 4096, 0))
                lines = file.read().decode(errors="replace").strip().splitlines()
        except OSError:
            return ""
        errors = [
            line for line in lines if re.search(r"Check failed|what\(\)|^F\d|Error|alloc", line)
        ]
        return (errors or lines or [""])[-1].strip()

    def kill(self) -> None:
        if self._process is not None and not self._ended:
            # Not Process.kill(), which does nothing once the forkserver is gone.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)
        self._ended = True
        if self._writer is not None:
            self._writer.close()
        if self._next is not None:
            self._next.cancel()

    def remove(self) -> None:
        """Block until a killed worker is gone, so that it writes no more, and delete its folder."""
        if self._process is not None:
            self._process.join(10)
        shutil.rmtree(self.config.folder, ignore_errors=True)
