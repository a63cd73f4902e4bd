"""Text files as editors and shells really save them."""

from __future__ import annotations

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1b-\x1f]")


def _encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    start = head[:16]
    if len(start) >= 4 and not any(start[1::2]) and all(start[::2]):
        return "utf-16-le"
    if len(start) >= 4 and not any(start[::2]) and all(start[1::2]):
        return "utf-16-be"
    return None


def looks_like_text(head: bytes) -> bool:
    return _encoding(head) is not None or not _CONTROL.search(head)


def decode_text(data: bytes) -> str:
    """Decode by the byte-order mark, else as UTF-8, else as Windows-1252. Lines end in `\\n`."""
    try:
        text = data.decode(_encoding(data) or "utf-8")
    except UnicodeDecodeError:
        text = data.decode(_encoding(data) or "cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")
