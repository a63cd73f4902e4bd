"""Large tensor contents, kept outside the protos that describe them.

A large `tensor_content` is replaced by a short token, and its bytes stay where they were found:
usually in a mapped file. Protos with tokens are cheap to copy, compare and serialize, and the
token is too short for its shape, so TensorFlow rejects one that reaches it by mistake.
"""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass
from pathlib import Path

LARGE = 16 << 10
"""Contents of this many bytes or more are held as tokens."""

TOKEN_PREFIX = os.urandom(16)
TOKEN_SIZE = len(TOKEN_PREFIX) + 8
_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Span:
    """Some bytes, and the place in a file that holds the same ones, if there is one."""

    data: memoryview
    path: Path | None = None
    offset: int = 0

    def __len__(self) -> int:
        return self.data.nbytes


class Weights:
    """The bytes behind each token. Tokens are unique in a process, so stores can be merged."""

    def __init__(self) -> None:
        self._spans: dict[bytes, Span] = {}

    def hold(self, span: Span) -> bytes:
        token = TOKEN_PREFIX + next(_numbers).to_bytes(8, "little")
        self._spans[token] = span
        return token

    def find(self, content: bytes) -> Span | None:
        """The span that `content` stands for, or None if it is not a token."""
        return self._spans.get(content) if len(content) == TOKEN_SIZE else None

    def adopt(self, other: Weights) -> None:
        self._spans.update(other._spans)
