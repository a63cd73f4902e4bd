"""What passes between the server and a worker.

They talk in lines of JSON over a socket, never in pickles: a worker runs other people's graphs,
so the server trusts nothing that it says. The bulk goes through the worker's folder:

    job/job.pb      the job, as a message of regraft.proto
    job/files/      the uploaded files
    out/            whatever the worker writes
    stderr          what TensorFlow printed, which never reaches the server's log

The server sends one `Order`. The worker sends {"ready": ...} before it, and after it any number
of {"progress": ...} and {"will": ...}, then {"done": Outcome} or {"error": ...}. A will is the
outcome that stands if TensorFlow crashes the worker, or keeps it for longer than the will says.
"""

from __future__ import annotations

import importlib
import json
import socket
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from regraft_service.limits import Limits

JOB_FOLDER, JOB_FILE, FILES_FOLDER, OUT_FOLDER, STDERR_FILE = (
    "job",
    "job.pb",
    "files",
    "out",
    "stderr",
)
PRELOAD_MODULE = "regraft_service.worker.preload"
EXTENSIONS_VARIABLE = "_REGRAFT_EXTENSIONS"
"""How the forkserver learns of the operator's op libraries and modules."""


@dataclass(frozen=True)
class Terms:
    """What a worker is started with."""

    folder: Path
    limits: Limits
    allowed_ops: tuple[str, ...]
    confine: bool
    gpu: str | None
    """The UUID of its GPU."""


@dataclass(frozen=True)
class Order:
    method: str
    request_id: str
    seconds: float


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

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> Outcome:
        return replace(Outcome(**plain), files=[ResultFile(**file) for file in plain["files"]])


def encode(message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def enter_worker(line: socket.socket, terms: Terms) -> None:
    """A worker's entry point. It is here so that the server can name it without TensorFlow."""
    importlib.import_module("regraft_service.worker.life").live(line, terms)
