"""Differences that the outputs did not show: masked on the way, or beyond the probes' reach."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from regraft_service.ir import ops
from regraft_service.ir.graph import Node, Value
from regraft_service.runtime.environment import CannotRun
from regraft_service.validation import tracing
from regraft_service.validation.coverage import Influence
from regraft_service.validation.difference import difference, numbers
from regraft_service.validation.hints import Sample
from regraft_service.validation.matching import COPIES, Match
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import SHIFT_BLIND, Role, Watch, touched_nodes

CLEARLY = 10
"""An inner tensor has no promise of its own, so it must be off by this many tolerances."""

_BLIND = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_ARITHMETIC = frozenset(
    "Add AddV2 AddN Sub Mul RealDiv BiasAdd MatMul Conv2D Reshape Transpose".split()
)
_AMPLIFICATION = 16
_LARGEST_REGION, _MOST_REGIONS = 48, 24


def masker(witness: Watch, match: Match, sample: Sample) -> str | None:
    """The unchanged node that swallows the witness's difference; None if a rewrite makes up for it."""
    errors, touched = tracing.node_errors(match, sample), touched_nodes(match)
    limit = max(witness.tolerance, 1e-12)
    stack, seen = [witness.after.node], {witness.after.node}
    while stack:
        source = stack.pop()
        for node in source.users:
            if node in seen or node not in match.after.members or node.op in _BLIND:
                continue
            seen.add(node)
            if errors.get(node, np.inf) > limit:
                stack.append(node)
            elif node not in touched and not _makes_up(node, errors, limit, match, sample):
                return match.after.origin(node)
    return None


def _makes_up(
    node: Node, errors: dict[Node, float], limit: float, match: Match, sample: Sample
) -> bool:
    if node.op in SHIFT_BLIND and (counterpart := match.counterpart(node.inputs[0])):
        logits = Watch("", Role.AHEAD, counterpart, node.inputs[0], limit, shift_axis=-1)
        (want,), (got,) = (
            match.before.run([counterpart], sample),
            match.after.run(node.inputs[:1], sample),
        )
        return logits.measure(want, got).error <= CLEARLY * limit
    differing = {value for value in node.inputs if errors.get(value.node, np.inf) > limit}
    return node.op in _ARITHMETIC and len(differing) > 1


def local_difference(
    match: Match,
    witnesses: Sequence[Watch],
    influences: tuple[Influence, Influence],
    sample: Sample,
) -> str | None:
    """A rewritten node that parts from the original once its inputs are larger than any probe made them.

    Relu6 and Relu agree until a value passes 6, and no choice of the graph's inputs may get there.
    So each small rewritten region is cut out of both models and given its own inputs, amplified.
    """
    regions: dict[tuple[object, ...], tuple[Value, Value, dict[Value, Value]]] = {}
    for watch in witnesses:
        old = _region(watch.before, match.replaced, match.before, influences[0])
        new = _region(watch.after, match.rewritten, match.after, influences[1])
        if old and new and new[1]:
            leaves = {leaf: _leaf_before(leaf, match) for leaf in new[1]}
            if set(leaves.values()) == old[1]:
                # Layers repeat, and one of each kind says as much as all.
                regions.setdefault((old[0], new[0]), (watch.before, watch.after, leaves))  # type: ignore[arg-type]
    chosen = list(regions.values())[:_MOST_REGIONS]
    leaves = {new: old for _, _, pairs in chosen for new, old in pairs.items()}
    if not chosen:
        return None
    keys = {leaf: f"<{index}>" for index, leaf in enumerate(leaves)}
    before = match.before.narrowed(
        match.before.inputs | {keys[b]: a for b, a in leaves.items() if a},
        {str(i): r[0] for i, r in enumerate(chosen)},
    )
    after = match.after.narrowed(
        match.after.inputs | {keys[b]: b for b in leaves},
        {str(i): r[1] for i, r in enumerate(chosen)},
    )
    try:
        usual = match.after.run(list(leaves), sample)
        loud = sample | {
            key: _amplified(array) for key, array in zip(keys.values(), usual, strict=True)
        }
        wanted, found = before.run_outputs(loud), after.run_outputs(loud)
    except CannotRun:
        return None
    tolerances = {watch.after: watch.tolerance for watch in witnesses}
    for (_, value, _), want, got in zip(chosen, wanted.values(), found.values(), strict=True):
        if want.shape == got.shape and tolerances[value]:
            finite = np.isfinite(numbers(want)) & np.isfinite(numbers(got))
            if difference(want[finite], got[finite]).error > CLEARLY * tolerances[value]:
                return match.after.origin(value.node)
    return None


def _amplified(array: np.ndarray) -> np.ndarray:
    """Signs are kept, since an op ahead may guarantee them."""
    if array.dtype.kind != "f" or not array.size:
        return array
    largest = float(np.abs(array[np.isfinite(array)]).max(initial=0))
    return (
        np.asarray(array * (_AMPLIFICATION / largest), array.dtype)
        if 0 < largest < _AMPLIFICATION
        else array
    )


def _leaf_before(leaf: Value, match: Match) -> Value | None:
    key = next((k for k, value in match.after.inputs.items() if value == leaf), None)
    return match.before.inputs.get(key) if key is not None else match.counterpart(leaf)


def _region(
    root: Value, inside: dict[Node, None], side: Side, influence: Influence
) -> tuple[tuple[str, ...], set[Value]] | None:
    """The op types of the rewritten nodes behind `root`, and the unchanged tensors that they read."""
    fed, types, leaves = set(side.inputs.values()), [], set()
    stack, seen = [root], set()
    while stack:
        value = stack.pop()
        node = value.node
        if not influence.has(value) or node in seen:
            continue
        if value in fed or (node not in inside and node.op not in COPIES):
            leaves.add(value)
            continue
        if (
            node.functions
            or node.op in ops.V1_CONTROL_FLOW
            or node.op in ops.RANDOM
            or len(seen) > _LARGEST_REGION
        ):
            return None
        seen.add(node)
        types += [] if node.op in COPIES else [node.op]
        stack += node.inputs
    return None if any(leaf.node in side.unfetchable for leaf in leaves) else (tuple(types), leaves)
