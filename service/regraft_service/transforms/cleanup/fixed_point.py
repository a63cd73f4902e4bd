"""Running passes until none of them finds anything to do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

from regraft_service.ir.editor import Editor

Passes = Mapping[str, Callable[[], object]]
_MOST_ROUNDS = 200


def settle(edit: Editor, passes: Passes, costly: Passes) -> None:
    """Cycle through `passes` until each has had a turn without a change; then likewise `costly`."""
    for _ in range(_MOST_ROUNDS):
        if not _cycle(edit, passes):
            break
        if not any([_changes(edit, name, run) for name, run in costly.items()]):  # noqa: C419
            _drop_stale_skips(edit)
            return
    edit.warn(f"stopped after {_MOST_ROUNDS} rounds; running it again may simplify more")


def _cycle(edit: Editor, passes: Passes) -> bool:
    idle = 0
    for name in itertools.islice(itertools.cycle(passes), _MOST_ROUNDS * len(passes)):
        idle = 0 if _changes(edit, name, passes[name]) else idle + 1
        if idle == len(passes):
            return True
    return False


def _changes(edit: Editor, name: str, run: Callable[[], object]) -> bool:
    before = edit.journal.edits
    with edit.rule(name):
        run()
        edit.sweep()
    return edit.journal.edits != before


def _drop_stale_skips(edit: Editor) -> None:
    """A candidate that one round left alone may be gone, or be a constant, after a later one."""
    journal = edit.journal
    if not journal.skips:
        return
    settled = {n.label for n in journal.touched if not n.alive or n.op == "Const"}
    settled |= {node.label for node in journal.removed}
    for reason, labels in list(journal.skips.items()):
        for label in settled.intersection(labels):
            del labels[label]
        if not labels:
            del journal.skips[reason]
