"""Ops that choose among their operands, so that the others can differ unseen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from regraft_service.ir import ops, traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.validation.coverage import Influence
from regraft_service.validation.hints import Sample
from regraft_service.validation.matching import Match
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import Role, Tolerances, Watch

SELECTS = frozenset({"Select", "SelectV2"})
CHOOSER_SLOT = {"Switch": 1} | dict.fromkeys(SELECTS | ops.IFS | ops.CASES, 0)
_MOST_OPERANDS = 48


def operand_watches(match: Match, tolerances: Tolerances) -> list[Watch]:
    """What a selecting op reads in the same place in both models, where that is another tensor."""
    watches = [
        Watch(match.after.origin(b.node), Role.OPERAND, a, b, tolerances.of(a), reader=(node, slot))
        for node in match.rewritten
        if node.op in CHOOSER_SLOT and node in match.after.members
        for slot, a, b in _changed_operands(node, match)
    ]
    return watches[:_MOST_OPERANDS]


def _changed_operands(node: Node, match: Match) -> Iterator[tuple[int, Value, Value]]:
    old, chooser = match.old.get(node), CHOOSER_SLOT[node.op]
    if old not in match.before.members or old is None or old.op != node.op:
        return
    if len(old.inputs) != len(node.inputs) or node.inputs[chooser].node in match.after.unfetchable:
        return
    for slot, (a, b) in enumerate(zip(old.inputs, node.inputs, strict=True)):
        is_same = match.same_source(a, b) and traversal.constant_of(b) not in match.rewritten
        if slot == chooser or is_same:
            continue
        is_hidden = a.node in match.before.unfetchable or b.node in match.after.unfetchable
        if not is_hidden and a.dtype and a.dtype == b.dtype and a.dtype.is_data:
            yield slot, a, b


def is_passed_over(
    operand: Watch, match: Match, influence: Influence, samples: Iterable[Sample]
) -> bool:
    """Whether other inputs could have selected the part that differs, and no probe did."""
    assert operand.reader is not None
    node, slot = operand.reader
    chooser = node.inputs[CHOOSER_SLOT[node.op]]
    if not influence.has(chooser) or operand.worst[1].mismatch.startswith("shape"):
        return False
    choices = np.concatenate([match.after.run([chooser], s)[0].reshape(-1) for s in samples])
    if node.op in ops.CASES:
        last = len(node.functions) - 1
        taken = set(np.where((choices < 0) | (choices > last), last, choices).tolist())
    else:
        taken = set(choices.astype(bool).astype(int).tolist())
    return bool(_choices_reading(node, slot, match.after) - taken)


def _choices_reading(node: Node, slot: int, side: Side) -> set[int]:
    if node.op in SELECTS:
        return {int(slot == 1)}
    if node.op == "Switch":
        return {v.port for v in node.outputs if any(user in side.members for user in v.users)}
    branches = node.functions
    if node.op in ops.IFS:
        library = node.graph.module.functions
        branches = [library[node.proto.attr[k].func.name] for k in ("else_branch", "then_branch")]
    return {choice for choice, body in enumerate(branches) if body.args[slot - 1].uses}
