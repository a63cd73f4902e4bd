"""An op that was given another constant or attr, and computed the same on every probe."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from regraft_service.ir import ops, traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.validation import selecting, thresholds
from regraft_service.validation.coverage import Influence, Reach, Reaches
from regraft_service.validation.difference import difference, rounding
from regraft_service.validation.hints import Sample
from regraft_service.validation.matching import COPIES, Match
from regraft_service.validation.watches import CLEARLY

_TABLE_READERS = re.compile(r"Gather|SparseSegment")
# Each of their constants and attrs matters only to some inputs.
_CONFIGURED = re.compile(
    r"(Static)?Regex|String(?!Join)|Substr|Unicode|Decode|Parse|LookupTableFind|Bucketize"
    r"|(Combined)?NonMaxSuppression"
)


def unshown(
    match: Match, influence: Influence, agreeing: Collection[Node], samples: Iterable[Sample]
) -> Node | None:
    """Such as a row that no probe gathered, a limit that none reached, or another epsilon.

    `agreeing` are the nodes after whose outputs are known to be those of the original.
    """
    reaches: Reaches | None = None
    suspects: dict[Node, list[tuple[Value, Value]]] = {}
    readers = _readers(match)
    for node in readers:
        old = match.old.get(node)
        if old is None or node not in influence.nodes or len(old.inputs) != len(node.inputs):
            continue
        is_partial = _reads_in_part(node)
        is_hidden = bool(node.graph.function) or (
            node in match.after.unfetchable or old in match.before.unfetchable
        )
        if is_hidden:
            # Nothing can be fetched here, but a lone edit has no other to make up for it.
            is_suspect = is_partial or node.op in selecting.SELECTS or len(readers) == 1
        else:
            is_suspect = (is_partial or node in agreeing) and node.op not in selecting.CHOOSER_SLOT
        if not is_suspect:
            continue
        pairs = zip(old.inputs, node.inputs, strict=True)
        varying = [(a, b) for a, b in pairs if influence.has(b) and not _constant(b)]
        is_wired_alike = all(match.same_source(a, b) for a, b in varying)
        if not varying or not (is_wired_alike or (is_partial and not is_hidden)):
            continue
        if not _is_set_otherwise(old, node, match, is_hidden):
            continue
        if is_hidden:
            reaches = reaches or Reaches(match.after, influence)
            if reaches.of(node) is Reach.RAN:
                return node
        elif old in match.before.members and node in match.after.members:
            ends = [*varying, *zip(old.outputs, node.outputs, strict=True)]
            suspects[node] = [(a, b) for a, b in ends if b.dtype and b.dtype.is_data]
    return next(_that_agree(suspects, match, samples), None)


def _readers(match: Match) -> dict[Node, None]:
    """The rewritten nodes that compute, and those in a TF1 loop that an edited constant enters."""
    groups = (node.users if node.op in ops.ENTERS else [node] for node in match.rewritten)
    return {n: None for group in groups for n in group if n.op != "Const" and n.op not in COPIES}


def _reads_in_part(node: Node) -> bool:
    op = node.op
    is_clip = op in thresholds.COMPARERS or op in ("Relu", "Relu6")
    return is_clip or bool(_TABLE_READERS.match(op) or _CONFIGURED.match(op))


def _constant(value: Value) -> Node | None:
    source = traversal.through_identities(value)
    while source.node.op in ops.ENTERS:
        source = traversal.through_identities(source.node.inputs[0])
    return traversal.constant_of(source)


def _is_set_otherwise(old: Node, new: Node, match: Match, is_hidden: bool) -> bool:
    if old.op != new.op or len(old.outputs) != len(new.outputs):
        # In the open, these two are cut out and tried on values past 6.
        return is_hidden and {old.op, new.op} == {"Relu", "Relu6"}
    if _CONFIGURED.match(new.op):
        keys = {key for node in (old, new) for key in node.proto.attr if key[0] not in "_T"}
        if any(old.raw_attr(key) != new.raw_attr(key) for key in keys):
            return True
    slots = 1 if _TABLE_READERS.match(new.op) else len(new.inputs)
    for a, b in zip(map(_constant, old.inputs[:slots]), map(_constant, new.inputs), strict=False):
        if a is None or b is None or (match.old.get(b) is a and b not in match.rewritten):
            continue
        dtype = b.attr("dtype")
        # To most ops an integer is an axis or a shape, which has several spellings.
        if a.attr("dtype") != dtype or not (dtype.is_floating or _reads_in_part(new)):
            continue
        was, now = a.array, b.array
        if 1 in (was.size, now.size):
            was, now = np.broadcast_arrays(was, now)
        limit = 0 if is_hidden and new.op in thresholds.COMPARERS else rounding(dtype)
        if was.shape == now.shape and difference(was, now).error > limit:
            return True
    return False


def _that_agree(
    suspects: dict[Node, list[tuple[Value, Value]]], match: Match, samples: Iterable[Sample]
) -> Iterator[Node]:
    """Where what a node reads or gives has changed too, a rewrite is making up for its setting."""
    pairs = [(node, a, b) for node, ends in suspects.items() for a, b in ends]
    left = dict.fromkeys(suspects)
    for sample in samples:
        if not left:
            break
        wanted = match.before.run([a for _, a, _ in pairs], sample)
        found = match.after.run([b for *_, b in pairs], sample)
        for (node, _, value), want, got in zip(pairs, wanted, found, strict=True):
            if value.dtype and difference(want, got).error > CLEARLY * rounding(value.dtype):
                left.pop(node, None)
    yield from left
