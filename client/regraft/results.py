"""A rewritten model on the caller's side."""

from __future__ import annotations

import gzip
import os
import shutil
import tarfile
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable

from regraft import codec, paths, sources, tf_objects
from regraft.blobs import Blob, crc32
from regraft.errors import Reason, RegraftError
from regraft.report import Report
from regraft.v1 import regraft_pb2 as pb

ARCHIVE_SUFFIXES = (".zip", ".tar.gz", ".tgz")
_OTHER_FORMATS = (".onnx", ".tflite", ".h5", ".hdf5", ".keras", ".json", ".html")


def check_ending(path: Path) -> None:
    if path.suffix.lower() in _OTHER_FORMATS:
        message = (
            f"{path}: regraft does not write a model as {path.suffix}. Name a .pb, .pbtxt, .meta "
            "or .zip file, or a folder for a SavedModel."
        )
        raise RegraftError(Reason.BAD_ARGUMENT, message)


@dataclass
class _Pieces:
    """One file of a result: ranges of what was downloaded, and of what was uploaded."""

    size: int
    ranges: list[tuple[Blob, int, int]] = field(default_factory=list)
    checksum: int | None = None

    def blocks(self) -> Iterator[bytes]:
        checksum = 0
        for blob, offset, size in self.ranges:
            for block in blob.blocks(offset, size):
                checksum = crc32(block, checksum)
                yield block
        if checksum != self.checksum:
            raise max((blob for blob, _, _ in self.ranges), key=lambda b: b.size).changed()


class Download:
    """Collects the responses of one Transform call."""

    def __init__(self, upload: sources.Upload) -> None:
        self._upload = upload
        self._spool: Any = tempfile.SpooledTemporaryFile(8 << 20)  # noqa: SIM115 - the Blob closes it.
        self._blob = Blob(self._spool)
        self._header: pb.TransformResult | None = None
        self._files: list[_Pieces] = []

    def receive(self, response: pb.TransformResponse) -> None:
        if response.HasField("result"):
            self._header = response.result
            self._files = [_Pieces(file.size) for file in response.result.files]
        elif response.HasField("chunk"):
            chunk = response.chunk
            pieces = self._files[chunk.file]
            if chunk.HasField("reference"):
                blob = self._upload.blobs[chunk.reference.file]
                blob.hold()
                pieces.ranges.append((blob, chunk.reference.offset, chunk.reference.size))
            else:
                data = chunk.data
                pieces.ranges.append((self._blob, self._blob.size, len(data)))
                try:
                    self._spool.write(data)
                except OSError as error:
                    raise paths.file_error("write to", tempfile.gettempdir(), error) from None
                self._blob.size += len(data)
            if chunk.HasField("crc32"):
                pieces.checksum = chunk.crc32

    def finish(self) -> Result:
        short = (p.checksum is None or p.size != sum(r[2] for r in p.ranges) for p in self._files)
        if self._header is None or any(short):
            raise RegraftError(Reason.UNAVAILABLE, "the server's answer was cut short. Try again.")
        return Result(self._header, self._files, self._upload)


class Result:
    """A rewritten model and its report.

    Weights that did not change are not sent back: they are read from the input when the result
    is saved, and checked. So do not overwrite the input in place before that.
    """

    def __init__(
        self, header: pb.TransformResult, files: list[_Pieces], upload: sources.Upload
    ) -> None:
        self.report: Report = codec.from_message(header.report)
        self.kind: str = header.kind
        """`graph`, `meta_graph` or `saved_model`."""
        self._header, self._upload = header, upload
        self._files = {file.name: pieces for file, pieces in zip(header.files, files)}

    @property
    def suffix(self) -> str:
        """The usual ending of a name for it: `.pb`, `.pbtxt`, `.meta`, or none for a folder."""
        return "" if self.kind == "saved_model" else Path(self._header.main).suffix

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it whole or not at all.

        A SavedModel becomes a folder, or an archive if the name ends in .zip or .tar.gz. The
        checkpoint of `x.meta` or `x.pb` goes at the prefix `x`.
        """
        target = Path(path).expanduser()
        if self.kind != "saved_model":  # A folder may have any name, such as model.keras.
            check_ending(target)
        if target.name.lower().endswith(ARCHIVE_SUFFIXES):
            self._save_archive(target)
        elif self.kind == "saved_model":
            self._save_folder(target)
        else:
            self._save_files(target)

    def to_bytes(self) -> bytes:
        """The file with the graph: a GraphDef, MetaGraphDef or SavedModel proto."""
        return b"".join(self._files[self._header.main].blocks())

    def graph_def(self) -> Any:
        """The result as a GraphDef. Needs TensorFlow."""
        if self.kind != "graph":
            message = f"the result is a {self.kind}. End the pipeline with `freeze` to get a graph."
            raise RegraftError(Reason.BAD_ARGUMENT, message)
        return tf_objects.parse_graph(self.to_bytes(), self._header.is_text)

    def function(self, signature: str = "") -> Callable[..., Any]:
        """A callable that runs the result. Needs TensorFlow.

        It takes the inputs by name, or in the order of their sorted names, and returns the one
        output, or a dict of several.
        """
        if self.kind != "saved_model":
            return tf_objects.graph_function(
                self.graph_def(), self.report.inputs, self.report.outputs
            )
        folder = Path(tempfile.mkdtemp(prefix="regraft-"))
        self.save(folder / "model")
        function = tf_objects.saved_model_function(folder / "model", signature)
        weakref.finalize(function, shutil.rmtree, folder, ignore_errors=True)
        return function

    def _write(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(self._files[name].blocks())

    def _save_files(self, target: Path) -> None:
        if target.is_dir():
            raise RegraftError(
                Reason.FILE_ERROR, f"{target} is a folder, and the result is a file."
            )
        if target.suffix == ".pbtxt" and not self._header.is_text:
            message = f"{target} names a text file, but the result is binary. Ask for form='text'."
            raise RegraftError(Reason.BAD_ARGUMENT, message)
        prefix = self._header.checkpoint
        # The graph is entered first so that it lands last, when its checkpoint is in place.
        names = {self._header.main: target}
        for name in (name for name in self._files if name != self._header.main):
            names[name] = paths.inside(target.parent, target.stem + name.removeprefix(prefix))
        if len(set(names.values())) < len(names):
            raise RegraftError(
                Reason.BAD_ARGUMENT,
                f"name it {target}{self.suffix}, so that its checkpoint fits beside it.",
            )
        with ExitStack() as stack:
            for name, path in names.items():
                self._write(name, stack.enter_context(paths.atomic(path)))

    def _save_folder(self, target: Path) -> None:
        if target.name in sources.SAVED_MODEL_FILES:
            target = target.parent
        if target.suffix in (".pb", ".pbtxt"):
            message = (
                f"the result is a SavedModel, which is a folder, but {target} names a graph file. "
                "Drop the ending, or add `freeze` to the pipeline."
            )
            raise RegraftError(Reason.BAD_ARGUMENT, message)
        if (
            target.exists()
            and not sources.is_saved_model(target)
            and (target.is_file() or any(target.iterdir()))
        ):
            message = (
                f"{target} exists and is not a SavedModel, so it is not replaced. Choose a new "
                "folder."
            )
            raise RegraftError(Reason.FILE_ERROR, message)
        with paths.atomic(target) as staged:
            # TensorFlow Serving and some loaders expect the folder even when it is empty.
            (staged / "variables").mkdir(parents=True)
            for name in self._files:
                self._write(name, paths.inside(staged, name))

    def _save_archive(self, target: Path) -> None:
        with paths.atomic(target) as staged, tempfile.TemporaryDirectory() as scratch:
            self.save(Path(scratch, "model", f"model{self.suffix}" if self.suffix else ""))
            root = Path(scratch, "model")
            members = {
                p.relative_to(root).as_posix(): p for p in sorted(root.rglob("*")) if p.is_file()
            }
            # No time stamps, so that the same model gives the same archive.
            if target.suffix.lower() == ".zip":
                with zipfile.ZipFile(staged, "w") as zipped:
                    for name, path in members.items():
                        entry = zipfile.ZipInfo(name)
                        entry.compress_type, entry.external_attr = (
                            zipfile.ZIP_DEFLATED,
                            0o100644 << 16,
                        )
                        with (
                            path.open("rb") as file,
                            zipped.open(entry, "w", force_zip64=True) as sink,
                        ):
                            shutil.copyfileobj(file, sink)
                return
            with (
                staged.open("wb") as raw,
                gzip.GzipFile("", "wb", 1, raw, 0) as packed,
                tarfile.open(fileobj=packed, mode="w") as tarred,
            ):
                for name, path in members.items():
                    info = tarfile.TarInfo(name)
                    info.size = path.stat().st_size
                    with path.open("rb") as file:
                        tarred.addfile(info, file)

    def __repr__(self) -> str:
        return (
            f"<regraft.Result: {self.kind}, {self.report.verdict}, {self.report.nodes_after} nodes>"
        )

    def _repr_html_(self) -> str:
        return self.report._repr_html_()
