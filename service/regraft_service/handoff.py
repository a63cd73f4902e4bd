"""What passes between the server and a worker.

They talk in lines of JSON over a socket, never in pickles: a worker runs other people's graphs,
so the server trusts nothing that it says. The bulk goes through the worker's folder:

    job/job.pb      the job, as a message of regraft.proto
    job/files/      the uploaded files, which may be links into the store
    job/references  what an earlier job's original gave on its probes, if the store has that
    out/            the only place that the worker may write to
    out/trials      what a search has measured, for the next attempt if this one crashes
    stderr          what TensorFlow printed, which never reaches the server's log

The server sends one `JobRequest`. The worker sends {"ready": ...} before it, and after it any
number of {"progress": ...} and {"fallback": ...}, then {"done": Outcome} or {"error": ...}. A
fallback is the outcome that stands if TensorFlow crashes the worker, or keeps it for too long.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from regraft_service.limits import Limits

JOB_FOLDER, JOB_FILE, FILES_FOLDER = "job", "job.pb", "files"
REFERENCES_FILE, MOST_REFERENCE_BYTES = "references", 32 << 20
UPLOADS = f"{JOB_FOLDER}/{FILES_FOLDER}"
OUT_FOLDER, STDERR_FILE = "out", "stderr"
TRIALS = f"{OUT_FOLDER}/trials"
EXPANDED_SUFFIX = ".expanded"
"""An archive in the folder `x` is expanded into `out/x` with this ending."""
PRELOAD_MODULE = "regraft_service.worker.preload"
EXTENSIONS_VARIABLE = "_REGRAFT_EXTENSIONS"
"""How the forkserver learns of the operator's op libraries and modules."""
ONEDNN_VARIABLE = "TF_ENABLE_ONEDNN_OPTS"


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker is started with."""

    folder: Path
    limits: Limits
    allowed_ops: tuple[str, ...]
    confine: bool
    gpu: str | None = None
    """The UUID of its GPU."""
    cuda_cache: Path | None = None
    """Where GPU workers keep the kernels that the driver has compiled."""
    own_threads: bool = False
    """Whether each session has its own threads, so that it can be timed with a given number."""
    without_onednn: bool = False
    """TensorFlow settles that when it is imported, so such a worker is no fork."""


@dataclass(frozen=True)
class JobRequest:
    method: str
    request_id: str
    seconds: float
    crashed: Sequence[str] = ()
    """The names of the runs that crashed earlier attempts at the job."""


@dataclass
class ResultFile:
    checksum: int
    pieces: list[tuple[str, int, int]]
    """Each a path within the worker's folder, an offset and a size."""


@dataclass
class Outcome:
    messages: list[tuple[str, int, int]]
    """Serialized responses, as pieces."""
    files: list[ResultFile] = field(default_factory=list)
    verdict: str = ""
    step_seconds: list[tuple[str, float]] = field(default_factory=list)
    fell_back_to_cpu: bool = False
    contradicts_proof: bool = False
    crashed_run: str = ""
    """In a fallback, the run's name if another attempt, told that it crashes, would do better."""
    wants_new_worker: bool = False
    """Whether a search asks to go on from its trials in a new worker."""
    references: list[tuple[str, int, int]] = field(default_factory=list)
    """The pieces of a new `job/references`, for the next job about the same model."""

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> Outcome:
        return replace(Outcome(**plain), files=[ResultFile(**file) for file in plain["files"]])


def encode(message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"
