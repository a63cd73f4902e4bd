"""File names that came from the other side, and files that appear whole or not at all."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from regraft.errors import Reason, RegraftError


def inside(folder: Path, name: str) -> Path:
    """`folder/name`, for a relative POSIX name that cannot lead out of the folder."""
    parts = PurePosixPath(name).parts
    unsafe = not parts or parts[0].startswith("/") or ".." in parts or "\\" in name or "\0" in name
    if unsafe or parts[0][1:] == ":" or any(len(os.fsencode(part)) > 255 for part in parts):
        message = f"the file name {name!r} is not a plain path inside the model's folder."
        raise RegraftError(Reason.BAD_UPLOAD, message)
    return folder.joinpath(*parts)


def file_error(action: str, path: object, error: OSError) -> RegraftError:
    return RegraftError(Reason.FILE_ERROR, f"cannot {action} {path}: {error.strerror or error}.")


def staging_name(target: Path) -> Path:
    return target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.regraft-partial")


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """A path at which to build a file or folder that then takes the place of `target`."""
    if target.is_symlink() or not target.name or target.name == "..":
        target = target.resolve()
    staged, retired = staging_name(target), staging_name(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield staged
        if staged.is_dir() and target.is_dir():
            # A folder cannot replace a folder in one step, but neither is ever half there.
            target.rename(retired)
            try:
                staged.rename(target)
            except BaseException:
                retired.rename(target)
                raise
        else:
            staged.replace(target)
    except OSError as error:
        raise file_error("write", target, error) from None
    finally:
        remove(staged)
        if os.path.lexists(target):
            remove(retired)


def remove_leftovers(target: Path) -> None:
    """What a process that was killed while writing `target`, or its checkpoint, left beside it."""
    names = os.listdir(target.parent) if target.parent.is_dir() else ()
    shard = r"\.index|\.data-\d+-of-\d+|-\d+-of-\d+"
    written = rf"{re.escape(target.name[:100])}|{re.escape(target.stem)}({shard})"
    own = rf"\.({written})\.\w+\.regraft-partial"
    for name in (name for name in names if re.fullmatch(own, name)):
        remove(target.parent / name)


def write_text(target: Path, text: str) -> None:
    with atomic(target) as staged:
        staged.write_text(text, encoding="utf-8", errors="replace")


def remove(path: Path) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()
