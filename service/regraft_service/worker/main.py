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
from regraft_service.limits import full_disk
from regraft_service.worker import confinement


def run_worker(channel: socket.socket, config: handoff.WorkerConfig) -> None:
    channel.setblocking(True)

    def send(message: dict[str, Any]) -> None:
        channel.sendall(handoff.encode(message))

    try:
        try:
            confined = _set_up(config)
            from regraft_service.worker import jobs  # The forkserver has it, and TensorFlow.

            jobs.warm_up(config)
            confinement.limit_resources(config.limits, config.gpu is not None)
            send({"ready": {"confined": confined}})
            if request := channel.makefile("rb").readline():
                threading.Thread(target=_end_with_server, args=(channel,), daemon=True).start()
                outcome = jobs.run(handoff.JobRequest(**json.loads(request)), config, send)
                send({"done": dataclasses.asdict(outcome)})
        except Exception as error:
            send({"error": _error_message(error, config)})
        channel.recv(1)  # The server ends it, so that the pid that it kills is never a stale one.
    finally:
        os._exit(0)


def _set_up(config: handoff.WorkerConfig) -> bool:
    # Ctrl-C and a supervisor's SIGTERM reach the whole group; the server decides when jobs end.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if failure := getattr(
        sys.modules.get(handoff.PRELOAD_MODULE), "failure", "nothing was preloaded"
    ):
        raise RegraftError(Reason.INTERNAL, failure)
    output = os.open(
        config.folder / handoff.STDERR_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600
    )
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    (config.folder / handoff.OUT_FOLDER).mkdir(exist_ok=True)
    tempfile.tempdir = str(config.folder / handoff.OUT_FOLDER)
    os.chdir(tempfile.tempdir)
    os.environ.update(
        TMPDIR=tempfile.tempdir,
        CUDA_CACHE_PATH=str(config.cuda_cache or tempfile.tempdir),
        CUDA_VISIBLE_DEVICES=config.gpu or "-1",
        TF_FORCE_GPU_ALLOW_GROWTH="true",
    )
    if config.own_threads:  # TensorFlow reads it once, when it makes its first device.
        os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "1"
    if not config.without_onednn:
        _close_forkserver_pipe()
    confinement.raise_oom_score()
    return config.confine and confinement.confine(config)


def _close_forkserver_pipe() -> None:
    """Close the pipe by which a worker would keep the forkserver alive."""
    server: Any = sys.modules["multiprocessing.forkserver"]._forkserver
    with contextlib.suppress(OSError, TypeError):
        os.close(server._forkserver_alive_fd)


def _end_with_server(channel: socket.socket) -> None:
    with contextlib.suppress(OSError):
        channel.recv(1)
    os._exit(1)


def _error_message(error: Exception, config: handoff.WorkerConfig) -> dict[str, Any]:
    if not isinstance(error, RegraftError):  # After a failed preload, this import would fail too.
        from regraft_service.runtime.importing import is_out_of_memory

        if is_out_of_memory(error):
            error = config.limits.exceeded("max_job_memory", "the job needed too much memory")
    if isinstance(error, OSError) and error.errno == errno.EFBIG:
        error = config.limits.exceeded("max_spool", "the job ran out of spool space")
    error = full_disk(error) or error
    if isinstance(error, RegraftError):
        return {"reason": str(error.reason), "message": error.message}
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
