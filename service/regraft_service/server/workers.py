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
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from regraft.errors import Reason, RegraftError
from regraft_service import handoff
from regraft_service.server import logs
from regraft_service.server.metrics import Metrics
from regraft_service.server.settings import Settings

_PROCESSES = multiprocessing.get_context("forkserver")
_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGBUS, signal.SIGILL}
_LONGEST_LINE = 256 << 20
_MEMORY_POLL = 0.25
_OUT_OF_MEMORY = (
    "bad_alloc|ut of memory|Cannot allocate|Memory allocation|pthread_create|new thread"
)


def prepare_forkserver(settings: Settings) -> None:
    """The forkserver imports TensorFlow once, and never runs an op or lists a device."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Older CPUs have it off by default, and cannot run channels-first convolutions without it.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    extensions = {"libraries": settings.load_op_library, "modules": settings.import_module}
    os.environ[handoff.EXTENSIONS_VARIABLE] = json.dumps(extensions)
    _PROCESSES.set_forkserver_preload([handoff.PRELOAD_MODULE])


class StartFailed(Exception):
    pass


class Worker:
    def __init__(self, terms: handoff.Terms, metrics: Metrics) -> None:
        self.terms, self._metrics = terms, metrics
        self.confined = False
        self._process: Any = None
        self._writer: asyncio.StreamWriter | None = None
        self._next: asyncio.Future[dict[str, Any] | None] | None = None
        self._ended = False

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_unix_connection(
            sock=ours, limit=_LONGEST_LINE
        )
        process = _PROCESSES.Process(target=handoff.enter_worker, args=(theirs, self.terms))

        def fork() -> None:
            with theirs:
                process.start()  # It blocks while a new forkserver imports TensorFlow.

        try:
            await asyncio.to_thread(fork)
        except (OSError, EOFError) as error:
            raise StartFailed(f"the forkserver ended: {error}") from None
        self._process = process
        hello = await self.next_message()
        self._next = None
        if hello is None or "ready" not in hello:
            raise StartFailed(
                hello["error"]["message"] if hello else self._last_words() or "it ended at once"
            )
        self.confined = hello["ready"]["confined"]

    def next_message(self) -> asyncio.Future[dict[str, Any] | None]:
        """None once the process has ended, which is all that an idle worker can say."""
        if self._next is None:
            self._next = asyncio.ensure_future(self._read())
        return self._next

    async def _read(self) -> dict[str, Any] | None:
        try:
            return json.loads(await self._reader.readuntil())
        except (asyncio.IncompleteReadError, ConnectionError):
            self._ended = True
            return None

    async def run(
        self, order: handoff.Order, on_progress: Callable[[str, str], Awaitable[None]]
    ) -> handoff.Outcome:
        assert self._writer is not None
        self._writer.write(handoff.encode(dataclasses.asdict(order)))
        limits, start = self.terms.limits, time.monotonic()
        will: dict[str, Any] | None = None
        patience = math.inf
        while True:
            until = min(patience, start + limits.max_job_time)
            await asyncio.wait(
                [self.next_message()], timeout=min(until - time.monotonic(), _MEMORY_POLL)
            )
            if not self.next_message().done():
                if self._private_memory() > limits.max_job_memory:
                    raise self._died_of("memory", self._out_of_memory())
                if time.monotonic() < until:
                    continue
                error = self._died_of(
                    "time", limits.exceeded("max_job_time", "the job took too long")
                )
                if will is None:
                    raise error
                return handoff.Outcome.from_plain(will["if_late"])
            message, self._next = self.next_message().result(), None
            if message is None:
                return await self._after_death(will)
            if "progress" in message:
                await on_progress(message["progress"]["phase"], message["progress"]["detail"])
            elif "will" in message:
                will = message["will"]
                patience = time.monotonic() + will["seconds"] if will else math.inf
            elif "done" in message:
                return handoff.Outcome.from_plain(message["done"])
            else:
                failure = message["error"]
                if "frames" in failure:
                    logs.error(
                        "a job failed", request_id=order.request_id, frames=failure["frames"]
                    )
                raise RegraftError(failure["reason"], failure["message"])

    async def _after_death(self, will: dict[str, Any] | None) -> handoff.Outcome:
        await asyncio.to_thread(self._process.join, 5)
        number, words = -(self._process.exitcode or 0), self._last_words()
        if re.search(
            _OUT_OF_MEMORY,
            words,
        ):
            raise self._died_of("memory", self._out_of_memory())
        if number not in _CRASHES:
            message = (
                "the worker was killed, perhaps because its machine ran out of memory. Try again."
            )
            raise self._died_of("killed", RegraftError(Reason.WORKER_DIED, message))
        message = (
            f"TensorFlow crashed on this model ({signal.Signals(number).name}). {words[-300:]}"
        )
        error = self._died_of("crash", RegraftError(Reason.WORKER_DIED, message.strip()))
        if will is None:
            raise error
        return handoff.Outcome.from_plain(will["if_crashed"])

    def _died_of(self, cause: str, error: RegraftError) -> RegraftError:
        self._metrics.worker_deaths.labels(cause).inc()
        return error

    def _out_of_memory(self) -> RegraftError:
        return self.terms.limits.exceeded("max_job_memory", "the job needed too much memory")

    def _private_memory(self) -> int:
        """On a GPU, where CUDA maps far more than it uses, this stands in for a kernel limit."""
        try:
            status = Path(f"/proc/{self._process.pid}/status").read_text() if self.terms.gpu else ""
        except OSError:
            return 0
        found = re.search(r"RssAnon:\s*(\d+)", status)
        return int(found[1]) * 1024 if found else 0

    def _last_words(self) -> str:
        try:
            with open(
                os.open(self.terms.folder / handoff.STDERR_FILE, os.O_NOFOLLOW | os.O_NONBLOCK),
                "rb",
            ) as file:
                file.seek(max(os.fstat(file.fileno()).st_size - 4096, 0))
                lines = file.read().decode(errors="replace").strip().splitlines()
        except OSError:
            return ""
        telling = [
            line for line in lines if re.search(r"Check failed|what\(\)|^F\d|Error|alloc", line)
        ]
        return (telling or lines or [""])[-1].strip()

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

    def wait(self) -> None:
        """Block until a killed worker is gone, so that it writes no more."""
        if self._process is not None:
            self._process.join(10)
