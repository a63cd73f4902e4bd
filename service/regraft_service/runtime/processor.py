"""The instructions that fast kernels need, and whether this processor has them."""

from __future__ import annotations

from functools import cache
from pathlib import Path

FLAGS = {
    "int8": ("avx512_vnni", "avx_vnni", "amx_int8"),
    "bfloat16": ("avx512_bf16", "amx_bf16"),
}
"""By type, the flags in /proc/cpuinfo of which one is enough."""


def has(kind: str) -> bool:
    return not _flags().isdisjoint(FLAGS[kind])


def has_onednn_off() -> bool:
    """Whether this is one of the x86 processors on which TensorFlow leaves oneDNN off."""
    return "sse2" in _flags() and not has("int8")


def needs_constant_filters() -> bool:
    """Whether oneDNN takes hundreds of times longer, at batch 1, for a filter that is no Const."""
    return "avx2" in _flags() and "avx512f" not in _flags()


@cache
def _flags() -> frozenset[str]:
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return frozenset()
