"""Converting a batch's models, several at once, each failing alone."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Callable

from regraft import sources
from regraft.batch.entries import BOOKS, Entry
from regraft.batch.journal import Journal, Record
from regraft.batch.storage import Place
from regraft.batch.summary import Summary
from regraft.client import Client, Progress
from regraft.errors import Reason, RegraftError
from regraft.report import Verdict
from regraft.results import ARCHIVE_SUFFIXES, Result
from regraft.text import decode_text

_NO_BEARING = ("timeout",)
_DEFAULTS: dict[str, tuple[Any, ...]] = {"validate": (True,), "gradients": (False,), "seed": (0,)}


def run_batch(
    client: Client,
    entries: Sequence[Entry],
    out: str | os.PathLike[str],
    pipeline: str = "optimize",
    *,
    shard: tuple[int, int] | None = None,
    jobs: int = 4,
    strict: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Summary:
    """Convert what `find_entries` found, skipping what an earlier run finished.

    `options` go to `Client.transform`; a manifest's own settings win over them.
    """
    target = Place.of(out, storage_options)
    mine = [entry for entry in entries if shard is None or entry.is_in_shard(*shard)]
    converter = _Converter(client, target, {"pipeline": pipeline, **options}, strict)
    records: dict[str, Record] = {}
    pool = ThreadPoolExecutor(jobs)
    try:
        for future in as_completed([pool.submit(converter.convert, entry) for entry in mine]):
            record = future.result()
            records[record.name] = record
            if progress:
                progress(
                    Progress(
                        "converting",
                        f"{len(records)}/{len(mine)} {record.name}",
                        len(records),
                        len(mine),
                    )
                )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    summary = Summary(
        [records[entry.name] for entry in mine], "{}/{}".format(*shard) if shard else ""
    )
    summary.save(target)
    return summary


class _Converter:
    def __init__(self, client: Client, out: Place, defaults: dict[str, Any], strict: bool) -> None:
        self._client, self._out, self._defaults, self._strict = client, out, defaults, strict
        self._journal = Journal(out)

    def convert(self, entry: Entry) -> Record:
        start = time.monotonic()
        try:
            settings = {**self._defaults, **entry.settings}
            if isinstance(settings.get("rules"), Place):
                settings["rules"] = decode_text(settings["rules"].read())
            digest = self._digest(entry, settings)
            if earlier := self._journal.finished(entry, digest):
                return earlier
            record = self._transform(entry, settings)
            record.digest, record.seconds = digest, round(time.monotonic() - start, 3)
            self._journal.write(entry, record)
        except RegraftError as error:
            shared = {Reason.BAD_PIPELINE: "pipeline", Reason.BAD_RULES: "rules"}.get(error.reason)  # type: ignore[arg-type]
            if (shared and shared not in entry.settings) or error.reason is Reason.UNAUTHENTICATED:
                raise  # It is no fault of this model's, and every other would fail the same way.
            record = Record(entry.name, "failed", str(error), reason=str(error.reason))
        except Exception as error:  # Whatever one model does, the others are still converted.
            message = f"{type(error).__name__}: {error}"
            record = Record(entry.name, "failed", message, reason=str(Reason.INTERNAL))
        if not record.converted:
            with contextlib.suppress(RegraftError, ValueError):
                if (self._out / entry.name).size() is not None:
                    record.message += " An earlier run's result is still there."
        return record

    def _files(self, entry: Entry, settings: dict[str, Any]) -> dict[str, Place]:
        base = entry.base if entry.base and "pipeline" in entry.settings else Place.of(".")
        return {name: base / name for name in sources.named_files(settings["pipeline"])}

    def _digest(self, entry: Entry, settings: dict[str, Any]) -> str:
        # Settings at their defaults are left out, so that a new one does not undo old journals.
        told = {
            k: v
            for k, v in settings.items()
            if k not in _NO_BEARING and v not in _DEFAULTS.get(k, (None,))
        }
        files = {name: place.digest() for name, place in self._files(entry, settings).items()}
        facts = [entry.model.digest(), told, files, self._strict]
        return hashlib.sha256(
            json.dumps(facts, sort_keys=True, default=_content).encode()
        ).hexdigest()

    def _transform(self, entry: Entry, settings: dict[str, Any]) -> Record:
        with contextlib.ExitStack() as held:
            model = held.enter_context(entry.model.on_disk())
            if "checkpoint" in entry.settings:
                settings["checkpoint"] = held.enter_context(settings["checkpoint"].on_disk())
            files = {
                n: held.enter_context(p.on_disk()) for n, p in self._files(entry, settings).items()
            }
            form = "text" if entry.name.endswith(".pbtxt") else "auto"
            result = self._client.transform(model, files=files, form=form, check=False, **settings)
            report, verdict = result.report, result.report.verdict
            report.model = entry.name
            record = Record(
                entry.name,
                verdict.value,
                report.reason,
                report=f"reports/{entry.name}",
                nodes_before=report.nodes_before,
                nodes_after=report.nodes_after,
            )
            # From here on the old record would vouch for files that are being replaced.
            self._journal.forget(entry)
            (self._out / BOOKS / f"{record.report}.json").write(report.to_json())
            (self._out / BOOKS / f"{record.report}.html").write(report.to_html())
            if not (verdict.is_failure or (self._strict and verdict is Verdict.UNVERIFIED)):
                record.output = _output_name(entry.name, result)
                target = self._out / record.output
                with target.to_write() as path:
                    result.save(path)
                record.converted, record.output_bytes = True, target.size() or 0
        return record


def _output_name(name: str, result: Result) -> str:
    """A model that was frozen is a graph now, and gets a graph's ending on top of its name."""
    if name.lower().endswith((".pb", ".pbtxt", ".graphdef", *ARCHIVE_SUFFIXES)) or name.endswith(
        result.suffix
    ):
        return name
    return name + result.suffix


def _content(value: Any) -> str:
    if isinstance(value, Place):
        return value.listing_digest()  # A checkpoint's folder may hold many large ones.
    if isinstance(value, os.PathLike):
        return Place.of(value).digest()
    return repr(value.tolist() if hasattr(value, "tolist") else value)
