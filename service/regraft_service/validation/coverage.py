"""Which rewritten nodes a verdict covers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from regraft.report import Coverage
from regraft_service.formats import meta_graph
from regraft_service.formats.model import Loader
from regraft_service.ir import op_traits, traversal
from regraft_service.ir.graph import Node
from regraft_service.validation.explain.matching import Match
from regraft_service.validation.proof.outcome import Proof
from regraft_service.validation.testing.model_runner import ModelRunner

_MOST_LISTED = 20


@dataclass(frozen=True)
class Covered:
    """The labels of the rewritten nodes, by what became of them."""

    inside: set[str]
    outside: set[str]
    unproved: set[str]


def covered(match: Match, proof: Proof | None) -> Covered:
    """Without a proof, a verdict rests on runs, which cover what the outputs need."""
    after = match.after
    rewritten = {after.origin(node) for node in match.rewritten}
    live = set(map(after.origin, itertools.chain(after.live_nodes, *after.functions)))
    if proof is not None and proof.live:
        live = proof.live
    elif after.model.loader is not Loader.NONE:
        live.update(map(after.origin, _loading_nodes(after)))
    unproved = {proof.open.node} if proof and proof.open and proof.open.node else set()
    return Covered(rewritten & live - unproved, rewritten - live - unproved, unproved)


def _loading_nodes(side: ModelRunner) -> Iterable[Node]:
    """What gives a SavedModel's variables the values that its outputs read."""
    meta, read = side.model.meta, side.live_nodes
    names = [meta.saver_def.restore_op_name, *meta_graph.registered_init_ops(meta)]
    roots = filter(None, (side.graph.by_name.get(meta_graph.node_name(name)) for name in names))
    assigns = [node for node in traversal.upstream(roots) if node.op in op_traits.ASSIGNS]
    for _ in range(2):  # A weight may be decoded from other variables.
        read = read | traversal.upstream(node for node in assigns if node.inputs[0].node in read)
    return read


def summary(signatures: Iterable[Covered]) -> Coverage | None:
    if not (each := list(signatures)):
        return None
    unproved = set().union(*(found.unproved for found in each))
    inside = set().union(*(found.inside for found in each)) - unproved
    outside = set.intersection(*(found.outside for found in each)) - inside - unproved
    return Coverage(
        len(inside) + len(outside) + len(unproved),
        len(inside),
        len(outside),
        sorted(outside)[:_MOST_LISTED],
        len(unproved),
        sorted(unproved)[:_MOST_LISTED],
    )
