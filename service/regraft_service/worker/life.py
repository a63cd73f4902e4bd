"""A worker from its fork to its end: confine, warm up, wait, do one job."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from typing import Any

from regraft.errors import Reason, RegraftError
from regraft_service import handoff
from regraft_service.worker import confinement


def live(line: socket.socket, terms: handoff.Terms) -> None:
    line.setblocking(True)

    def send(message: dict[str, Any]) -> None:
        line.sendall(handoff.encode(message))

    try:
        try:
            confined = _settle(terms)
            from regraft_service.worker import jobs  # The forkserver has it, and TensorFlow.

            jobs.warm_up(terms)
            confinement.limit_resources(terms.limits, terms.gpu is not None)
            send({"ready": {"confined": confined}})
            if order := line.makefile("rb").readline():
                threading.Thread(target=_end_with_server, args=(line,), daemon=True).start()
                outcome = jobs.run(handoff.Order(**json.loads(order)), terms, send)
                send({"done": dataclasses.asdict(outcome)})
        except Exception as error:
            send({"error": _describe(error, terms)})
        line.recv(1)  # The server ends it, so that the pid that it kills is never a stale one.
    finally:
        os._exit(0)


def _settle(terms: handoff.Terms) -> bool:
    # Ctrl-C and a supervisor's SIGTERM reach the whole group; the server decides when jobs end.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if failure := getattr(
        sys.modules.get(handoff.PRELOAD_MODULE), "failure", "nothing was preloaded"
    ):
        raise RegraftError(Reason.INTERNAL, failure)
    output = os.open(
        terms.folder / handoff.STDERR_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600
    )
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    (terms.folder / handoff.OUT_FOLDER).mkdir()
    os.chdir(terms.folder)
    tempfile.tempdir = str(terms.folder / handoff.OUT_FOLDER)
    os.environ.update(
        TMPDIR=tempfile.tempdir,
        CUDA_CACHE_PATH=tempfile.tempdir,
        CUDA_VISIBLE_DEVICES=terms.gpu or "-1",
        TF_FORCE_GPU_ALLOW_GROWTH="true",
    )
    _close_forkserver_pipe()
    confinement.die_first()
    return terms.confine and confinement.confine(terms.folder, terms.gpu is not None)


def _close_forkserver_pipe() -> None:
    """A worker starts no others, and holding this would keep the forkserver alive."""
    server: Any = sys.modules["multiprocessing.forkserver"]._forkserver
    with contextlib.suppress(OSError, TypeError):
        os.close(server._forkserver_alive_fd)


def _end_with_server(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.recv(1)
    os._exit(1)


def _describe(error: Exception, terms: handoff.Terms) -> dict[str, Any]:
    if isinstance(error, MemoryError) or "Arena alloc failed" in str(error):
        error = terms.limits.exceeded("max_job_memory", "the job needed too much memory")
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
        error = terms.limits.exceeded("max_spool", "the job ran out of spool space")
    if isinstance(error, RegraftError):
        return {
            "reason": str(error.reason),
            "message": error.message.replace(f"{terms.folder}/", ""),
        }
    # The log gets the places and the caller gets the words, which may quote the graph.
    frames = [
        f"{f.filename}:{f.lineno} {f.name}" for f in traceback.extract_tb(error.__traceback__)
    ]
    message = (
        f"regraft failed with {type(error).__name__}: {str(error)[:300]}. This is a fault in "
        "regraft; please report it."
    )
    return {
        "reason": str(Reason.INTERNAL),
        "message": message,
        "frames": [*frames[-12:], type(error).__name__],
    }
