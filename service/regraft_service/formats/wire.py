"""The protobuf wire format, read just deeply enough to leave large tensors where they are.

`lift` turns a file into a small message in which tokens stand for large contents, for protobuf
to parse in bulk. `splice` is the way back.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import Descriptor

from regraft_service.ir.weights import LARGE, TOKEN_PREFIX, Span, Weights

_CONTENT = "tensorflow.TensorProto.tensor_content"
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_DEPTH = 100  # Protobuf's own.


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class Truncated(WireError):
    """A field runs past the end of the bytes."""


def fields(data: Any, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """For each field: its tag, and where it starts, where its payload starts and where it ends."""
    position = start
    while position < end:
        first = position
        tag = data[position]
        if tag < 0x80:
            position += 1
        else:
            tag, position = _varint(data, position, end)
        kind = tag & 7
        if tag < 8:
            raise WireError(f"there is no field at byte {first:,}")
        if kind == _LENGTH_DELIMITED:
            if position < end and (size := data[position]) < 0x80:
                position += 1
            else:
                size, position = _varint(data, position, end)
        elif kind == 0:
            size = _varint(data, position, end)[1] - position
        elif kind in _FIXED_SIZES:
            size = _FIXED_SIZES[kind]
        else:
            raise WireError(f"there is no field at byte {first:,}")
        if position + size > end:
            raise Truncated(f"a field at byte {first:,} lacks {position + size - end:,} bytes")
        yield tag, first, position, position + size
        position += size


def _varint(data: Any, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
        if shift > 63:
            raise WireError(f"a number at byte {position:,} is too long")
    raise Truncated(f"it ends inside a number at byte {position:,}")


def header(tag: int, size: int) -> bytes:
    """The bytes ahead of a length-delimited payload."""
    if tag < 0x80 and size < 0x80:
        return bytes((tag, size))
    out = bytearray()
    for number in (tag, size):
        while number > 0x7F:
            out.append(number & 0x7F | 0x80)
            number >>= 7
        out.append(number)
    return bytes(out)


def lift(data: memoryview, schema: Descriptor, weights: Weights, path: Path | None = None) -> bytes:
    """The message in `data`, with each large tensor content replaced by a token."""

    def walk(start: int, end: int, schema: Descriptor, depth: int) -> bytes:
        if depth > _MAX_DEPTH:
            raise WireError("its messages are nested too deeply")
        parts: list[Any] = []
        copied = start
        for tag, first, payload, last in fields(data, start, end):
            if last - payload < LARGE or tag & 7 != _LENGTH_DELIMITED:
                continue
            field = schema.fields_by_number.get(tag >> 3)
            if field is not None and field.full_name == _CONTENT:
                inner = weights.hold(Span(data[payload:last], path, payload))
            elif field is not None and field.message_type is not None:
                inner = walk(payload, last, field.message_type, depth + 1)
            else:
                continue
            parts += [data[copied:first], header(tag, len(inner)), inner]
            copied = last
        return b"".join([*parts, data[copied:end]])

    return walk(0, len(data), schema, 0)


def splice(skeleton: bytes, schema: Descriptor, weights: Weights) -> list[Span]:
    """The spans that, end to end, are `skeleton` with each token replaced by its content."""
    view = memoryview(skeleton)

    def walk(start: int, end: int, schema: Descriptor) -> list[Span]:
        spans: list[Span] = []
        copied, token = start, skeleton.find(TOKEN_PREFIX, start, end)
        for tag, first, payload, last in fields(skeleton, start, end) if token >= 0 else ():
            if last <= token:
                continue
            field = schema.fields_by_number.get(tag >> 3)
            inner = None
            if field is not None and field.full_name == _CONTENT:
                content = weights.find(skeleton[payload:last])
                if content is None:
                    raise LookupError("a tensor was copied from another model without its weights")
                inner = [content]
            elif field is not None and field.message_type is not None:
                inner = walk(payload, last, field.message_type)
            if inner is not None:
                lead = header(tag, sum(map(len, inner)))
                spans += [Span(view[copied:first]), Span(memoryview(lead)), *inner]
                copied = last
            token = skeleton.find(TOKEN_PREFIX, last, end)
            if token < 0:
                break
        return [*spans, Span(view[copied:end])]

    return [span for span in walk(0, len(skeleton), schema) if len(span)]


def join(spans: list[Span]) -> bytes:
    return b"".join([span.data for span in spans])
