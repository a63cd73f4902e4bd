"""The journal of each step, as the report tells it."""

from __future__ import annotations

import itertools

from regraft.report import Skip, StepReport
from regraft_service.pipeline.runner import Stage

_MOST_NODES, _MOST_REASONS = 10, 50


def step_report(stage: Stage) -> StepReport:
    journal = stage.journal
    modified = sum(n.alive and n not in journal.added for n in journal.touched)
    skips = sorted(journal.skips.items(), key=lambda item: -len(item[1]))[:_MOST_REASONS]
    return StepReport(
        name=stage.name,
        text=journal.step,
        promise=journal.promise.value,
        seconds=round(stage.seconds, 4),
        nodes_before=stage.nodes_before,
        nodes_after=stage.nodes_after,
        added=len(journal.added),
        removed=len(journal.removed),
        modified=modified,
        counts=dict(journal.counts),
        skipped=[
            Skip(why, len(nodes), list(itertools.islice(nodes, _MOST_NODES)))
            for why, nodes in skips
        ],
        notes=journal.notes,
        warnings=journal.warnings,
        name_map=stage.renames | journal.name_map,
    )
