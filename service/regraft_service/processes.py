"""The memory and the cores of a process and of its container."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from pathlib import Path

_M_ARENA_MAX = -8


def anonymous_memory(pid: int | str = "self") -> int:
    """The resident bytes that belong to no file; 0 if the process is gone."""
    try:
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return int(found[1]) * 1024 if found else 0


def trim_heap() -> None:
    """Give the memory that is free back to the system."""
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def share_one_heap() -> None:
    """Call it before threads start. `trim_heap` cannot shrink the heaps that they would get."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def available_cores() -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):  # "max" means no quota.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def available_memory() -> int:
    """The container's limit, or else the machine's memory."""
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limit = min(limit, int(Path("/sys/fs/cgroup", name).read_text()))
    return limit
