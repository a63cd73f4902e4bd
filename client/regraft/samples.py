"""A caller's hints and real samples, as the Validation message."""

from __future__ import annotations

import gzip
import itertools
import json
import math
import os
import pickle
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from regraft import codec, paths
from regraft.errors import Reason, RegraftError
from regraft.v1 import regraft_pb2 as pb

_MOST_RECORDS, _RECORDS_A_BATCH = 64, 8


def validation_message(
    shapes: Mapping[str, Sequence[int | None]] | None,
    ranges: Mapping[str, Sequence[float]] | None,
    feeds: Any,
    expected: Any,
    device: str | None,
    **fields: Any,
) -> pb.Validation:
    choices = {
        None: pb.DEVICE_UNSPECIFIED,
        "auto": pb.DEVICE_UNSPECIFIED,
        "cpu": pb.DEVICE_CPU,
        "gpu": pb.DEVICE_GPU,
        "both": pb.DEVICE_BOTH,
    }
    if (device := device and device.lower()) not in choices:
        raise _bad(f"device must be auto, cpu, gpu or both, not {device!r}.")
    try:
        message = pb.Validation(device=choices[device], **fields)
    except (TypeError, ValueError) as error:
        raise _bad(
            f"tolerance, rounding and seed must be numbers, none negative: {error}"
        ) from None
    for name, shape in by_name(shapes, "shapes", "[1, 224, 224, 3]").items():
        try:
            codec.fill(message.shapes[name], shape)
        except (TypeError, ValueError):
            raise _bad(f"the shape of '{name}' must be a list of sizes, not {shape!r}.") from None
    for name, bounds in by_name(ranges, "ranges", "(0, 255)").items():
        try:
            low, high = map(float, bounds)
        except (TypeError, ValueError):
            low = high = math.nan
        if not (low <= high and math.isfinite(high - low)):
            raise _bad(f"the range of '{name}' must be (low, high), not {bounds!r}.")
        message.ranges[name].low, message.ranges[name].high = low, high
    for target, given in ((message.feeds, feeds), (message.expected, expected)):
        for sample in _samples(given):
            values = target.add().values
            for name, value in sample.items():
                try:
                    codec.fill(values[name], value)
                except (TypeError, ValueError) as error:
                    raise _bad(f"the value of '{name}' cannot be sent: {error}") from None
    return message


def by_name(given: Any, argument: str, example: str) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise _bad(f'{argument} must be a dict by name, such as {{"x": {example}}}.')
    return given or {}


def parse_shape(text: str) -> list[int | None]:
    """From `1,224,224,3`, `1x224x224x3` or `[?, 8]`."""
    words = re.split(r"[\s,x\u00d7]+", re.sub(r"\.0\b", "", text).strip("[]() ,"))
    try:
        return [None if w.lower() in ("?", "none", "-1") else int(w) for w in words if w]
    except ValueError:
        raise _bad(f"'{text}' is not a shape. Write it like 1,224,224,3.") from None


def parse_range(text: str) -> tuple[float, float]:
    """From `0,255`, `0:255` or `-1..1`."""
    try:
        low, high = map(float, re.split(r"\s*(?:,|:|\.\.|\s)\s*", text.strip("[]() ")))
    except ValueError:
        raise _bad(f"'{text}' is not a range. Write it like 0,255.") from None
    return low, high


def parse_value(text: str) -> Any:
    """JSON if it is, such as `false`, `0.5` or `[1, 2]`; otherwise the text itself."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


def _samples(given: Any) -> Iterator[dict[str, Any]]:
    """From a dict, a file, or a list of either. In a dict, a `Path` stands for a file's values."""
    if isinstance(given, (str, os.PathLike)):
        yield from read_file(Path(given))
    elif isinstance(given, Mapping):
        columns = {
            k: [s.get(k, next(iter(s.values()))) for s in read_file(Path(v))]
            for k, v in given.items()
            if isinstance(v, os.PathLike)
        }
        for index in range(max(map(len, columns.values()), default=1 if given else 0)):
            yield {**given, **{k: column[index % len(column)] for k, column in columns.items()}}
    elif isinstance(given, (list, tuple)):
        for item in given:
            yield from _samples(item)
    elif given is not None:
        raise _bad("feeds and expected must be a dict by name, a file's path, or a list of those.")


def read_file(path: Path) -> list[dict[str, Any]]:
    """The samples in a .npy, .npz or TFRecord file. The key "" is the model's only input."""
    import numpy as np

    try:
        with path.open("rb") as file:
            head = file.read(6)
        if head == b"\x93NUMPY":
            return [{"": np.load(path)}]
        if head.startswith(b"PK"):
            with np.load(path) as arrays:
                return [{name: _unpacked(arrays[name]) for name in arrays}]
        opener: Any = gzip.open if head.startswith(b"\x1f\x8b\x08") else open
        with opener(path, "rb") as file:
            records = list(itertools.islice(_records(file), _MOST_RECORDS))
        if not records:
            raise ValueError("it is empty")
    except OSError as error:
        raise paths.file_error("read", path, error) from None
    except (
        ValueError,
        EOFError,
        struct.error,
        zipfile.BadZipFile,
        pickle.UnpicklingError,
    ) as error:
        raise _bad(
            f"{path} is not a .npy, .npz or TFRecord file that can be read: {error}"
        ) from None
    starts = range(0, len(records), _RECORDS_A_BATCH)
    return [{"": np.array(records[i : i + _RECORDS_A_BATCH], object)} for i in starts]


def save_sample(sample: Mapping[str, Any], path: Path) -> None:
    """Write a .npz that `read_file` reads back, with no pickle in it."""
    import numpy as np

    with paths.atomic(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, array in sample.items():
            if array.dtype == object:
                # Fixed-width strings lose trailing zero bytes, unless their lengths go along.
                kind = [("size", "<u8"), ("text", f"S{max(map(len, array.flat), default=0) or 1}")]
                array = np.array([(len(s), s) for s in array.flat], kind).reshape(array.shape)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def _unpacked(array: Any) -> Any:
    import numpy as np

    if array.dtype.names != ("size", "text"):
        return array
    strings = [bytes(text).ljust(int(size), b"\0") for size, text in array.reshape(-1).tolist()]
    return np.array(strings, object).reshape(array.shape)


def _records(file: IO[bytes]) -> Iterator[bytes]:
    while header := file.read(12):
        size = struct.unpack("<QI", header)[0]
        record = file.read(size) if size < 1 << 31 else b""
        if len(record) != size or len(file.read(4)) != 4:
            raise ValueError("a record runs past its end")
        yield record


def _bad(message: str) -> RegraftError:
    return RegraftError(Reason.BAD_ARGUMENT, message)
