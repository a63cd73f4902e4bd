"""The account of a batch: as JSON, as a page, and for a terminal."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from dataclasses import dataclass

from rich.text import Text

from regraft.batch.entries import BOOKS
from regraft.batch.journal import FORMAT_VERSION, Record
from regraft.batch.storage import Place
from regraft.render import html, terminal


@dataclass
class Summary:
    models: list[Record]
    shard: str = ""
    index: str = ""
    """Where its page was written."""

    @property
    def failed(self) -> int:
        return sum(not record.converted for record in self.models)

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(record.outcome for record in self.models).most_common())

    @property
    def headline(self) -> str:
        return f"{len(self.models) - self.failed:,} of {len(self.models):,} models converted"

    def save(self, out: Place) -> None:
        ending = f"-{self.shard.replace('/', '-of-')}" if self.shard else ""
        head = {
            "format_version": FORMAT_VERSION,
            "shard": self.shard,
            "total": len(self.models),
            "failed": self.failed,
            "counts": self.counts,
        }
        models = [dataclasses.asdict(record) for record in self.models]
        (out / BOOKS / f"summary{ending}.json").write(
            json.dumps({**head, "models": models}, indent=2) + "\n"
        )
        page = out / BOOKS / f"index{ending}.html"
        page.write(html.index_page(self))
        self.index = str(page)

    def text(self) -> Text:
        def row(record: Record) -> tuple[str, str, str]:
            nodes = (
                f"{record.nodes_before:,} -> {record.nodes_after:,} nodes" if record.report else ""
            )
            why = "" if record.converted and record.outcome != "unverified" else record.message
            details = "   ".join(filter(None, (nodes, "(done earlier)" * record.resumed, why)))
            style = (
                "" if record.outcome == "equivalent" else terminal.VERDICT_STYLES[record.outcome]
            )
            return record.name, f"{record.outcome:<12} {details}", style.removeprefix("bold ")

        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in self.counts.items())
        closing = [
            terminal.safe(f"{self.headline}: {counts or 'none are in this shard'}", "bold"),
            terminal.safe(f"Reports: {self.index}"),
        ]
        return terminal.lines([*terminal.rows(map(row, self.models), ""), *closing])
