"""A folder on disk or in an object store. Only the client ever opens a URL."""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from regraft import paths, sources
from regraft.blobs import Blob
from regraft.errors import Reason, RegraftError


@dataclass(frozen=True)
class Place:
    """A file or folder."""

    fs: Any
    path: str
    options: Mapping[str, Any]

    @staticmethod
    def of(url: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Place:
        text, options = os.fspath(url), options or {}
        if "://" not in text:
            return Place(
                LocalFileSystem(),
                Path(os.path.abspath(os.path.expanduser(text))).as_posix(),
                options,
            )
        try:
            fs, path = fsspec.core.url_to_fs(text, **{"use_listings_cache": False, **options})
        except ImportError as error:
            message = (
                f"{text} needs a package that is not installed: {error}. For S3, install the `s3` "
                "extra."
            )
            raise RegraftError(Reason.NOT_INSTALLED, message) from None
        except (ValueError, TypeError) as error:
            raise RegraftError(Reason.BAD_ARGUMENT, f"cannot open {text}: {error}") from None
        return Place(fs, path.rstrip("/"), options)

    def __truediv__(self, name: str) -> Place:
        if "://" in name:
            return Place.of(name, self.options)
        return Place(self.fs, posixpath.normpath(posixpath.join(self.path, name)), self.options)

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Place:
        return Place(self.fs, posixpath.dirname(self.path), self.options)

    def holds(self, other: Place) -> bool:
        """Whether `other` is this, or inside it."""
        mine, theirs = (os.path.realpath(p.path) if p.is_local else str(p) for p in (self, other))
        return f"{theirs}/".startswith(f"{mine.rstrip('/')}/")

    @contextlib.contextmanager
    def _failing_to(self, action: str) -> Iterator[None]:
        try:
            yield
        except RegraftError:
            raise
        except OSError as error:
            raise paths.file_error(action, self, error) from None
        except Exception as error:  # Each store's library has exceptions of its own.
            raise RegraftError(Reason.FILE_ERROR, f"cannot {action} {self}: {error}") from None

    def is_file(self) -> bool:
        with self._failing_to("read"):
            return bool(self.fs.isfile(self.path))

    def files(self, depth: int | None = None) -> dict[str, dict[str, Any]]:
        """Those under this folder, by relative name."""
        with self._failing_to("list"):
            found = self.fs.find(self.path, maxdepth=depth, detail=True)
        start = f"{self.path.rstrip('/')}/"
        return {
            name[len(start) :]: info
            for name, info in sorted(found.items())
            if name.startswith(start) and not name.endswith("/")
        }

    def size(self) -> int | None:
        """Of a file, or of all that a folder holds; None if there is neither."""
        with self._failing_to("read"):
            if self.fs.isfile(self.path):
                return int(self.fs.size(self.path))
        files = self.files()
        return sum(info["size"] for info in files.values()) if files else None

    def read(self) -> bytes:
        with self._failing_to("read"):
            return bytes(self.fs.cat_file(self.path))

    def write(self, text: str) -> None:
        """Whole or not at all, as an object store's put is."""
        if self.is_local:
            paths.write_text(Path(self.path), text)
            return
        with self._failing_to("write"):
            self.fs.pipe_file(self.path, text.encode("utf-8", "replace"))

    def remove(self) -> None:
        with self._failing_to("remove"), contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def _model_files(self) -> tuple[Place, dict[str, dict[str, Any]]]:
        """A folder, and the files in it that may belong to the model here."""
        if self.name in sources.SAVED_MODEL_FILES:
            return self.parent, self.parent.files()
        if inside := self.files():
            return self.parent, {f"{self.name}/{name}": info for name, info in inside.items()}
        beside = self.parent.files(depth=1)
        stems = {self.name, posixpath.splitext(self.name)[0]}
        return self.parent, {
            n: i
            for n, i in beside.items()
            if n == self.name or sources.checkpoint_prefix(n) in stems
        }

    def digest(self) -> str:
        """Changes when the model, or other file, here does. An object store is not read for it."""
        if not self.is_local:
            return self.listing_digest()
        digest = hashlib.sha256()
        for name, source in sorted(sources.on_disk(Path(self.path)).files.items()):
            blob = Blob(source)
            digest.update(repr((name, blob.size)).encode())
            for block in blob.blocks():
                digest.update(block)
        return digest.hexdigest()

    def listing_digest(self) -> str:
        """The same from names, sizes and versions alone."""
        stamps = ("ETag", "etag", "md5Hash", "LastModified", "mtime", "created")
        listing = [
            (name, info["size"], str(next((info[key] for key in stamps if key in info), "")))
            for name, info in self._model_files()[1].items()
        ]
        return hashlib.sha256(repr(listing).encode()).hexdigest()

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The model here, downloaded if need be."""
        if self.is_local:
            yield Path(self.path)
            return
        folder, files = self._model_files()
        if not files:
            raise RegraftError(Reason.FILE_ERROR, f"there is no file or folder {self}.")
        with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
            for name in files:
                target = paths.inside(Path(scratch), name)
                with self._failing_to("download"):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    self.fs.get_file((folder / name).path, str(target))
            yield Path(scratch, self.name)

    @contextlib.contextmanager
    def to_write(self) -> Iterator[Path]:
        """A path to save a model at, which then appears here."""
        if self.is_local:
            paths.remove_leftovers(Path(self.path))
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
            yield Path(scratch, self.name)
            files = {
                p.relative_to(scratch).as_posix(): p
                for p in Path(scratch).rglob("*")
                if p.is_file()
            }

            def is_graph(name: str) -> bool:
                return name == self.name or posixpath.basename(name) in sources.SAVED_MODEL_FILES

            # A store has no atomic folders. With the graph gone first and back last, no loader
            # finds a model that is half old and half new.
            for name in sorted(self.files(), key=is_graph, reverse=True):
                (self / name).remove()
            if len(files) > 1 and self.is_file():
                self.remove()
            for name in sorted(files, key=is_graph):
                with self._failing_to("upload"):
                    self.fs.put_file(str(files[name]), (self.parent / name).path)
