"""Ops that read only part of what they are given, so that the rest can differ unseen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from regraft_service.formats import checkpoints
from regraft_service.ir import ops, traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.validation import effects
from regraft_service.validation.coverage import Influence
from regraft_service.validation.difference import difference, rounding
from regraft_service.validation.hints import Sample
from regraft_service.validation.matching import Match
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import CLEARLY, Role, Tolerances, Watch

_GATHERS = frozenset({"Gather", "GatherV2"})
_SELECTS = frozenset({"Select", "SelectV2"})
_CHOOSER_SLOT = dict.fromkeys(_GATHERS | {"Switch"}, 1) | dict.fromkeys(
    _SELECTS | ops.IFS | ops.CASES, 0
)
_TABLE_FILLERS = frozenset(
    {"InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2"}
)
_MOST_OPERANDS = 48


def operand_watches(match: Match, tolerances: Tolerances) -> list[Watch]:
    """What a selecting op reads in the same place in both models, where that is another tensor."""
    watches = [
        Watch(match.after.origin(b.node), Role.OPERAND, a, b, tolerances.of(a), reader=(node, slot))
        for node in match.rewritten
        if node.op in _CHOOSER_SLOT and node in match.after.members
        for slot, a, b in _changed_operands(node, match)
    ]
    return watches[:_MOST_OPERANDS]


def _changed_operands(node: Node, match: Match) -> Iterator[tuple[int, Value, Value]]:
    old, chooser = match.old.get(node), _CHOOSER_SLOT[node.op]
    if old not in match.before.members or old is None or old.op != node.op:
        return
    if len(old.inputs) != len(node.inputs) or node.inputs[chooser].node in match.after.unfetchable:
        return
    for slot, (a, b) in enumerate(zip(old.inputs, node.inputs, strict=True)):
        constants = traversal.constant_of(a), traversal.constant_of(b)
        # A table is large, so it is fetched only where it is known to have been edited.
        if slot == chooser or (node.op in _GATHERS and (slot or not all(constants))):
            continue
        if match.same_source(a, b) and constants[1] not in match.rewritten:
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
    chooser = node.inputs[_CHOOSER_SLOT[node.op]]
    if not influence.has(chooser) or operand.worst[1].mismatch.startswith("shape"):
        return False
    if node.op in _GATHERS:
        old = match.old[node]
        if node in match.after.unfetchable or old in match.before.unfetchable:
            return False
        return all(
            difference(want, got).error <= operand.tolerance
            for sample in samples
            for want, got in zip(
                match.before.run([old.inputs[1], old.out], sample),
                match.after.run([chooser, node.out], sample),
                strict=True,
            )
        )
    choices = np.concatenate([match.after.run([chooser], s)[0].reshape(-1) for s in samples])
    if node.op in ops.CASES:
        last = len(node.functions) - 1
        taken = set(np.where((choices < 0) | (choices > last), last, choices).tolist())
    else:
        taken = set(choices.astype(bool).astype(int).tolist())
    return bool(_choices_reading(node, slot, match.after) - taken)


def _choices_reading(node: Node, slot: int, side: Side) -> set[int]:
    if node.op in _SELECTS:
        return {int(slot == 1)}
    if node.op == "Switch":
        return {v.port for v in node.outputs if any(user in side.members for user in v.users)}
    branches = node.functions
    if node.op in ops.IFS:
        library = node.graph.module.functions
        branches = [library[node.proto.attr[k].func.name] for k in ("else_branch", "then_branch")]
    return {choice for choice, body in enumerate(branches) if body.args[slot - 1].uses}


def refilled_table(match: Match, influence: Influence) -> Node | None:
    """A look-up table that the free inputs search, and that is filled with other entries."""
    for node in match.rewritten:
        old = match.old.get(node)
        if node.op not in _TABLE_FILLERS or old is None or old.op not in _TABLE_FILLERS:
            continue
        table = node.inputs[0].node
        if any(user in match.after.members and user in influence.nodes for user in table.users):
            a, b = _entries(old), _entries(node)
            if a is not None and b is not None and a != b:
                return table
    return None


def retrained_table(match: Match, influence: Influence) -> Node | None:
    """A variable that the free inputs gather from, and that the two checkpoints fill otherwise."""
    indexes = [_checkpoint_index(side) for side in (match.before, match.after)]
    if None in indexes or indexes[0] == indexes[1]:
        return None
    tables: dict[Node, Node] = {}
    for node in match.after.graph.nodes("ResourceGather", *sorted(_GATHERS)):
        if node in match.after.members and influence.has(node.inputs[1]):
            table = traversal.through_identities(node.inputs[0]).node
            if table.op == "ReadVariableOp":
                table = traversal.through_identities(table.inputs[0]).node
            old = match.old.get(table)
            if table.op in ops.VARIABLES and old is not None and old.op in ops.VARIABLES:
                tables[table] = old
    # A rewrite may make up for other values, as when a scale is folded into them.
    reached = traversal.downstream(tables, controls=False).keys() & match.after.members.keys()
    if not tables or not reached.isdisjoint(match.rewritten):
        return None
    wanted = effects.as_loaded(match.before, list(tables.values()))
    found = effects.as_loaded(match.after, list(tables))
    for table, want, got in zip(tables, wanted, found, strict=True):
        if difference(want, got).error > CLEARLY * rounding(table.attr("dtype")):
            return table
    return None


def _checkpoint_index(side: Side) -> bytes | None:
    """It has a checksum of every tensor."""
    prefix = checkpoints.path_of(side.model)
    index = Path(f"{prefix}.index")
    return index.read_bytes() if prefix and index.is_file() else None


def _entries(filler: Node) -> dict[object, str] | None:
    keys, values = map(traversal.constant_of, filler.inputs[1:])
    if keys is None or values is None or keys.array.ndim != 1 or not values.array.ndim:
        return None
    # As text, so that NaN equals itself.
    return dict(zip(keys.array.tolist(), map(repr, values.array.tolist()), strict=False))
