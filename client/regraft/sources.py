"""Turning what a caller has into the files of a request."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from regraft import paths, tf_objects
from regraft.blobs import Blob, crc32
from regraft.errors import Reason, RegraftError, did_you_mean
from regraft.text import decode_text
from regraft.v1 import regraft_pb2 as pb

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
CHECKPOINT_MAGIC = bytes.fromhex("57fb808b247547db")
_SHARD = r"(\.index|\.data-\d+-of-\d+|-\d{5}-of-\d{5}|)"
_FILE_ARGUMENT = re.compile(r"""\b\w+_file\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s,()]+))""")


@dataclass
class ModelFiles:
    """A model's files on this side, by the names that they get in the request."""

    name: str
    files: dict[str, Path | bytes]
    main: str = ""
    checkpoint: str = ""
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


@dataclass(eq=False)
class Upload:
    """The files of one request."""

    names: list[str] = field(default_factory=list)
    blobs: list[Blob] = field(default_factory=list)

    def add_model(
        self, folder: str, model: ModelFiles, tags: Sequence[str] | None = None
    ) -> pb.Model:
        for name, source in model.files.items():
            self.names.append(f"{folder}/{name}")
            self.blobs.append(Blob(source))
        name = model.name.encode("utf-8", "replace").decode()
        chosen = None if tags is None else pb.Tags(names=tags)
        return pb.Model(
            name=name, folder=folder, main=model.main, checkpoint=model.checkpoint, tags=chosen
        )

    def add_attachments(self, pipeline: str, known: Mapping[str, Any]) -> dict[str, str]:
        """Send each file that an argument such as `min_max_log_file=ranges.txt` names."""
        attachments: dict[str, str] = {}
        for written in named_files(pipeline):
            attachments[written] = f"attachments/{len(attachments)}"
            self.names.append(attachments[written])
            self.blobs.append(Blob(Path(known.get(written, written)).expanduser()))
        return attachments

    def scratch(self) -> Path:
        """A folder that lasts as long as this upload."""
        folder = tempfile.mkdtemp(prefix="regraft-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    @property
    def files(self) -> list[pb.File]:
        return [pb.File(name=name, size=blob.size) for name, blob in zip(self.names, self.blobs)]

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.blobs)

    def chunks(self) -> Iterator[dict[str, Any]]:
        """The fields of each Chunk."""
        for index, blob in enumerate(self.blobs):
            checksum = sent = 0
            for block in blob.blocks() if blob.size else [b""]:
                checksum, sent = crc32(block, checksum), sent + len(block)
                yield {
                    "file": index,
                    "data": block,
                    "crc32": checksum if sent == blob.size else None,
                }


def named_files(pipeline: str) -> list[str]:
    uncommented = re.sub(r"(?m)^\s*#.*", "", pipeline)
    return list(dict.fromkeys("".join(groups) for groups in _FILE_ARGUMENT.findall(uncommented)))


def gather(
    model: Any, upload: Upload, checkpoint: str | os.PathLike[str] | None = None
) -> ModelFiles:
    """From a path, bytes, a result, or one of TensorFlow's objects."""
    if isinstance(model, (str, os.PathLike)):
        found = on_disk(Path(model).expanduser())
    elif isinstance(model, (bytes, bytearray, memoryview)):
        found = ModelFiles("the graph", {"graph": bytes(model)}, "graph")
    elif hasattr(model, "SerializeToString"):
        found = ModelFiles("the graph", {"graph": tf_objects.serialize(model)}, "graph")
    elif hasattr(model, "report") and hasattr(model, "save"):
        target = upload.scratch() / f"result{model.suffix}"
        model.save(target)
        found = on_disk(target)
        found.name = "the result"
    elif graph := tf_objects.as_graph(model):
        data, inputs, outputs = graph
        found = ModelFiles("the graph", {"graph": data}, "graph", inputs=inputs, outputs=outputs)
    else:
        tf_objects.export(model, folder := upload.scratch() / "exported")
        found = on_disk(folder)
        found.name = f"the {type(model).__name__}"
    if checkpoint is not None:
        if not found.main:
            raise RegraftError(Reason.BAD_ARGUMENT, "a SavedModel has its own checkpoint.")
        found.files = {found.main: found.files[found.main]}
        if not _add_checkpoint(found, _prefix(Path(checkpoint).expanduser())):
            message = f"there is no checkpoint at {checkpoint}. Give its prefix or its folder."
            raise RegraftError(Reason.FILE_ERROR, message)
    return found


def on_disk(path: Path) -> ModelFiles:
    try:
        if path.is_dir():
            return _folder(path, str(path))
        if not path.exists():
            return _missing(path)
        if path.name in SAVED_MODEL_FILES:
            return _folder(path.parent, str(path))
        if re.search(r"\.data-\d+-of-\d+$", path.name):  # Nothing in its content says so.
            message = f"{path} is part of a checkpoint. Give the .meta file or the graph beside it."
            raise RegraftError(Reason.BAD_MODEL, message)
        main = "graph" + re.sub(r"[^\w.]", "", path.suffix, flags=re.ASCII)
        found = ModelFiles(str(path), {main: path if path.is_file() else path.read_bytes()}, main)
        # An Estimator's folder has graph.pbtxt, and a list that names the latest checkpoint.
        if not _add_checkpoint(found, path.with_suffix(""), path) and path.name == "graph.pbtxt":
            _add_checkpoint(found, _prefix(path.parent))
        return found
    except OSError as error:
        raise paths.file_error("read", error.filename or path, error) from None


def _missing(path: Path) -> ModelFiles:
    if (meta := path.with_name(f"{path.name}.meta")).is_file():
        return on_disk(meta)
    hint = did_you_mean(path.name, os.listdir(path.parent), 1) if path.parent.is_dir() else ""
    raise RegraftError(Reason.FILE_ERROR, f"there is no file or folder {path}.{hint}")


def _folder(folder: Path, name: str) -> ModelFiles:
    if not is_saved_model(folder):
        if (meta := Path(f"{_prefix(folder)}.meta")).is_file():
            return on_disk(meta)
        inner = [
            p
            for p in sorted(folder.iterdir())
            if is_saved_model(p) or p.suffix in (".pb", ".pbtxt", ".meta")
        ]
        hint = f" Did you mean {inner[-1]}?" if inner else ""
        raise RegraftError(
            Reason.BAD_MODEL, f"{folder} has no saved_model.pb or saved_model.pbtxt.{hint}"
        )
    files: dict[str, Path | bytes] = {}
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(
            f for f in folders if f != ".git" and os.path.realpath(Path(parent, f)) not in seen
        )
        files.update(
            {Path(parent, n).relative_to(folder).as_posix(): Path(parent, n) for n in sorted(names)}
        )
    return ModelFiles(name, files)


def _raise(error: OSError) -> None:
    raise error


def is_saved_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in SAVED_MODEL_FILES)


def _prefix(checkpoint: Path) -> Path:
    """From a prefix, one of a checkpoint's files, or a folder with a `checkpoint` list."""
    listing = checkpoint / "checkpoint"
    if listing.is_file():
        latest = re.search(r'model_checkpoint_path:\s*"([^"]*)"', decode_text(listing.read_bytes()))
        # The list often has a path from the machine that trained the model.
        return checkpoint / re.split(r"[\\/]", latest[1])[-1] if latest else checkpoint
    return Path(checkpoint_prefix(str(checkpoint).removesuffix(".meta")))


def checkpoint_prefix(name: str) -> str:
    return re.sub(f"{_SHARD}$", "", name, count=1)


def _add_checkpoint(model: ModelFiles, prefix: Path, graph: Path | None = None) -> bool:
    pattern = re.compile(re.escape(prefix.name) + _SHARD)
    names = sorted(os.listdir(prefix.parent)) if prefix.parent.is_dir() else []
    shards = {m[1]: prefix.with_name(m[0]) for m in map(pattern.fullmatch, names) if m}
    # A V1 checkpoint may be one file with the bare prefix as its name; so may anything else.
    shards = {s: p for s, p in shards.items() if p != graph and p.is_file() and (s or _is_table(p))}
    model.files.update({f"checkpoint{suffix}": path for suffix, path in shards.items()})
    model.checkpoint = "checkpoint" if shards else ""
    return bool(shards)


def _is_table(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 8, 0))
        return file.read() == CHECKPOINT_MAGIC
