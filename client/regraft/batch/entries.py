"""Which models a batch is about, and what each result is called."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from regraft import paths, sources
from regraft.batch import manifest
from regraft.batch.storage import Place
from regraft.errors import Reason, RegraftError
from regraft.results import ARCHIVE_SUFFIXES

BOOKS = "_regraft"
"""The folder, inside a batch's output, with its journal, reports and summary."""

_MODEL_SUFFIXES = (".pb", ".pbtxt", ".graphdef", ".meta", *ARCHIVE_SUFFIXES)
_GLOB = re.compile(r"[*?[]")
# Protos that often lie beside a model, and are not graphs.
_NOT_GRAPHS = re.compile(r"config\.pbtxt|projector_config\.pbtxt|.*label_?map.*|schema\.pbtxt")


@dataclass(frozen=True)
class Entry:
    name: str
    """Its result's path under the output folder."""
    model: Place
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What a manifest says of it. `rules` and `checkpoint` are places."""
    base: Place | None = None
    """The manifest's folder, from which the files that its pipeline names are found."""

    def is_in_shard(self, index: int, count: int) -> bool:
        """By its name alone, so that shards agree even if their listings differ a little."""
        return int(self.key, 16) % count == index

    @property
    def key(self) -> str:
        return hashlib.sha256(os.fsencode(self.name)).hexdigest()[:24]


def find_entries(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
) -> list[Entry]:
    """From a folder, a glob or a manifest. Nothing under `out` is taken for an input."""
    place, target = Place.of(source, storage_options), Place.of(out, storage_options)
    if place.name.lower().endswith(manifest.SUFFIXES) and place.is_file():
        entries = list(_listed(place))
    else:
        entries = [
            e for e in _found(place) if not (target.holds(e.model) and not target.holds(place))
        ]
    if target.is_file():
        raise RegraftError(Reason.FILE_ERROR, f"{out} is a file. Name a folder for the results.")
    if not entries:
        is_typo = place.is_local and not (os.path.exists(place.path) or _GLOB.search(place.path))
        what = "file or folder" if is_typo else "model in"
        message = f"there is no {what} {source}. Give a folder, a quoted glob, or a manifest."
        raise RegraftError(Reason.FILE_ERROR, message)
    seen: set[str] = set()
    for entry in entries:
        if entry.name in seen:
            message = (
                f"two models would be written to '{entry.name}'. Give each its own 'out' in the "
                "manifest."
            )
            raise RegraftError(Reason.BAD_ARGUMENT, message)
        if (target / entry.name).holds(entry.model) or entry.model.holds(target / entry.name):
            message = (
                f"the result for {entry.model} would overwrite it. Choose another output folder."
            )
            raise RegraftError(Reason.BAD_ARGUMENT, message)
        seen.add(entry.name)
    return entries


def _found(place: Place) -> Iterator[Entry]:
    root, pattern = place, ""
    while not os.path.exists(root.path) and _GLOB.search(root.path):
        root, pattern = root.parent, posixpath.join(root.name, pattern).rstrip("/")
    names = {} if root.is_file() else root.files()
    if not pattern and (root.is_file() or any(name in names for name in sources.SAVED_MODEL_FILES)):
        yield Entry(root.name, root)
        return
    wanted = re.compile(glob_translate(pattern or "**"))
    for name in _models_among(names):
        # A glob may name a model, a folder above it, or a SavedModel's own file.
        spellings = [
            name,
            *map(str, list(PurePosixPath(name).parents)[:-1]),
            *(f"{name}/{file}" for file in sources.SAVED_MODEL_FILES if f"{name}/{file}" in names),
        ]
        if any(map(wanted.match, spellings)):
            yield Entry(name, root / name)


def _models_among(names: Collection[str]) -> list[str]:
    files = [PurePosixPath(name) for name in names]
    files = [f for f in files if not any(part.startswith(".") or part == BOOKS for part in f.parts)]
    saved = {file.parent for file in files if file.name in sources.SAVED_MODEL_FILES}
    single = [
        f
        for f in files
        if f.name.lower().endswith(_MODEL_SUFFIXES) and not _NOT_GRAPHS.fullmatch(f.name)
    ]
    return sorted(str(path) for path in (*saved, *single) if saved.isdisjoint(path.parents))


def _listed(place: Place) -> Iterator[Entry]:
    base = place.parent
    for where, row in manifest.read(place.name, place.read()):
        model = base / row.pop("model")
        model = model.parent if model.name in sources.SAVED_MODEL_FILES else model
        inside = model.fs is base.fs and model.path.startswith(f"{base.path}/")
        name = row.pop("out", None) or (model.path[len(base.path) + 1 :] if inside else model.name)
        try:
            name = paths.inside(Path(), name).as_posix()
        except RegraftError:
            message = f"{where}: 'out' must be a path inside the output folder, not '{name}'."
            raise RegraftError(Reason.BAD_ARGUMENT, message) from None
        places: dict[str, Place] = {
            key: base / row[key] for key in ("rules", "checkpoint") if key in row
        }
        yield Entry(name, model, {**row, **places}, base)
