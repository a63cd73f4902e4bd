"""What became of each model. One file a model, so that shards never write the same one."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass

from regraft.batch.entries import BOOKS, Entry
from regraft.batch.storage import Place
from regraft.errors import Reason, RegraftError

FORMAT_VERSION = 1


@dataclass
class Record:
    name: str
    outcome: str
    """A verdict, or `failed` if there is none."""
    message: str = ""
    converted: bool = False
    reason: str = ""
    """For `failed`, the error's reason."""
    output: str = ""
    """The result's path under the output folder."""
    output_bytes: int = 0
    report: str = ""
    """The report's path under the batch's own folder, less `.json` or `.html`."""
    nodes_before: int = 0
    nodes_after: int = 0
    seconds: float = 0.0
    digest: str = ""
    """Of the model, the pipeline, the rules and every other setting."""
    resumed: bool = False
    """Whether an earlier run did the work."""


class Journal:
    def __init__(self, out: Place) -> None:
        self._out = out

    def _place(self, entry: Entry) -> Place:
        return self._out / BOOKS / "journal" / f"{entry.key}.json"

    def finished(self, entry: Entry, digest: str) -> Record | None:
        """The record of the same work, if its result is still there."""
        record = self.read(entry)
        if record is None or not record.converted or record.digest != digest:
            return None
        is_whole = (self._out / record.output).size() == record.output_bytes
        return dataclasses.replace(record, resumed=True) if is_whole else None

    def read(self, entry: Entry) -> Record | None:
        place = self._place(entry)
        try:
            plain = json.loads(place.read()) if place.is_file() else {}
            if plain.pop("format_version", 0) > FORMAT_VERSION:
                message = (
                    f"{place} was written by a newer regraft. Upgrade, or use a new output folder."
                )
                raise RegraftError(Reason.FILE_ERROR, message)
            known = {field.name for field in dataclasses.fields(Record)}
            return Record(**{key: value for key, value in plain.items() if key in known})
        except (ValueError, TypeError, AttributeError):
            return None  # Missing or damaged: the work is simply done again.

    def forget(self, entry: Entry) -> None:
        self._place(entry).remove()

    def write(self, entry: Entry, record: Record) -> None:
        plain = {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}
        self._place(entry).write(json.dumps(plain, indent=2) + "\n")
