"""Variables and look-up tables that two models load with other contents."""

from __future__ import annotations

import filecmp
import itertools
from collections.abc import Sequence
from pathlib import Path

from regraft_service.formats import checkpoints
from regraft_service.ir import ops, traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Array
from regraft_service.validation.coverage import Influence
from regraft_service.validation.difference import difference, rounding
from regraft_service.validation.matching import Match
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import CLEARLY


def retrained_variables(match: Match) -> list[Node]:
    """Those after that the outputs need, and that the two checkpoints fill otherwise."""
    if not _checkpoints_differ(match):
        return []
    pairs = _needed(match, match.after.graph.nodes(*sorted(ops.VARIABLES)))
    variables = [node for node in pairs if node.attr("dtype").is_data]
    wanted = _as_loaded(match.before, [pairs[node] for node in variables])
    found = _as_loaded(match.after, variables)
    return [
        node
        for node, want, got in zip(variables, wanted, found, strict=True)
        if difference(want, got).error > CLEARLY * rounding(node.attr("dtype"))
    ]


def refilled_table(match: Match, influence: Influence) -> Node | None:
    """One that the free inputs search, and that is loaded with other entries."""
    pairs = _needed(match, match.after.graph.nodes_where(lambda op: "HashTable" in op))
    tables = [node for node in pairs if not influence.nodes.isdisjoint(node.users)]
    if not tables or not _may_load_otherwise(match):
        return None
    wanted = _entries(match.before, [pairs[node] for node in tables])
    found = _entries(match.after, tables)
    return next((node for node, a, b in zip(tables, wanted, found, strict=True) if a != b), None)


def readable(side: Side, holders: Sequence[Node]) -> tuple[Side, list[Value]]:
    """A copy of the side, and in it each variable's value, or each table's keys and values."""
    copy, edit = side.scratch_copy()
    reads: list[Value] = []
    for node in (copy.graph.by_name[holder.name] for holder in holders):
        if node.op == "VarHandleOp":
            node = edit.add("ReadVariableOp", [node.out], near=node, dtype=node.attr("dtype"))
        elif node.op not in ops.VARIABLES:
            op = "LookupTableExportV2" if node.op.endswith("V2") else "LookupTableExport"
            keys, values = node.attr("key_dtype"), node.attr("value_dtype")
            node = edit.add(op, [node.out], near=node, Tkeys=keys, Tvalues=values)
        reads += node.outputs
    return copy, reads


def _needed(match: Match, nodes: Sequence[Node]) -> dict[Node, Node]:
    """Each with its counterpart before."""
    return {
        node: old
        for node in nodes
        if node in match.after.members and (old := match.old.get(node)) in match.before.members
        if old and (old.op == node.op or {old.op, node.op} <= ops.VARIABLES)
    }


def _as_loaded(side: Side, holders: Sequence[Node]) -> list[Array]:
    if not holders:
        return []
    copy, reads = readable(side, holders)
    with copy.narrowed({}, {value.name: value for value in reads}).open() as session:
        return [array.copy() for array in session.run(reads, {})]


def _entries(side: Side, tables: Sequence[Node]) -> list[dict[str, str]]:
    # As text, so that NaN equals itself.
    texts = [map(repr, array.tolist()) for array in _as_loaded(side, tables)]
    return [dict(zip(k, v, strict=True)) for k, v in zip(texts[::2], texts[1::2], strict=True)]


def _may_load_otherwise(match: Match) -> bool:
    after = match.after
    loading = [node for node in after.session.members if node not in after.members]
    nodes = itertools.chain(loading, *traversal.called_functions(loading))
    return any(node in match.rewritten for node in nodes) or files_differ(match)


def files_differ(match: Match) -> bool:
    """Whether the checkpoints do, or an asset that both models have."""
    old, new = match.before.model.files, match.after.model.files
    assets = [name for name in old if name.startswith("assets/") and name in new]
    return _checkpoints_differ(match) or not all(filecmp.cmp(old[n], new[n], False) for n in assets)


def _checkpoints_differ(match: Match) -> bool:
    indexes = [_checkpoint_index(side) for side in (match.before, match.after)]
    return None not in indexes and indexes[0] != indexes[1]


def _checkpoint_index(side: Side) -> bytes | None:
    """It has a checksum of every tensor."""
    prefix = checkpoints.path_of(side.model)
    index = Path(f"{prefix}.index")
    return index.read_bytes() if prefix and index.is_file() else None
