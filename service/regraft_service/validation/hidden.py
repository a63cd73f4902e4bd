"""Differences that the outputs did not show: masked on the way, or beyond the probes' reach."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from regraft_service.ir import ops, traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Array
from regraft_service.runtime.environment import CannotRun
from regraft_service.validation import selecting, settings, stored, thresholds, tracing
from regraft_service.validation.coverage import SHAPE_READERS, Influence
from regraft_service.validation.difference import difference, numbers, rounding
from regraft_service.validation.hints import Sample
from regraft_service.validation.matching import COPIES, Match
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import CLEARLY, SHIFT_BLIND, Role, Watch, touched_nodes

_ARITHMETIC = frozenset(
    "Add AddV2 AddN Sub Mul RealDiv BiasAdd MatMul Conv2D Reshape Transpose".split()
)
_AMPLIFICATION = 16
_LARGEST_REGION, _MOST_REGIONS = 48, 24

_Kind = tuple[tuple[str, ...], tuple[str, ...], tuple[float, ...]]
"""A region's op types before and after, and the values worth trying on it."""


def concealed(
    match: Match,
    watches: Sequence[Watch],
    influences: tuple[Influence, Influence],
    samples: dict[int, Sample],
) -> str | None:
    """What differs though the outputs agree, as a clause for a verdict's reason."""
    origin = match.after.origin
    off = [watch for watch in watches if watch.is_off(watch.worst[0])]
    first = next(iter(samples.values()))
    try:
        for watch in [w for w in off if w.role is Role.WITNESS][:8]:
            sample = samples[watch.worst[0]]
            if label := _masker([watch.after.node], watch.tolerance, match, sample):
                return f"'{watch.name}' differs, and '{label}' hides that"
        for watch in [w for w in off if w.role is Role.OPERAND][:8]:
            if watch.reader and selecting.is_passed_over(
                watch, match, influences[1], samples.values()
            ):
                return f"'{watch.name}' differs where '{origin(watch.reader[0])}' never chose"
        if table := stored.refilled_table(match, influences[1]):
            return f"the table '{origin(table)}' has other entries, which no probe looked up"
        if variables := stored.retrained_variables(match):
            tolerance = max(rounding(node.attr("dtype")) for node in variables)
            if label := _masker(variables, tolerance, match, first):
                return f"the checkpoints have other values, and '{label}' hides that"
        node = _unreached_difference(match, watches, influences, samples)
    except CannotRun as error:
        return f"inner tensors differ, and could not be followed: {error}"
    if node is None:
        return None
    return f"'{origin(node)}' differs on values that the probes did not bring to it"


def _unreached_difference(
    match: Match,
    watches: Sequence[Watch],
    influences: tuple[Influence, Influence],
    samples: dict[int, Sample],
) -> Node | None:
    ends = [
        Watch(
            w.name,
            w.role,
            match.before.outputs[w.output],
            match.after.outputs[w.output],
            w.tolerance,
        )
        for w in watches
        if w.role is Role.OUTPUT
    ]
    agreeing = [w for w in watches if w.role is Role.WITNESS and not w.differs] + ends
    if node := _local_difference(match, agreeing, influences, next(iter(samples.values()))):
        return node
    close = [w for w in watches if w.role is Role.WITNESS and not w.is_off(w.worst[0])] + ends
    nodes = {traversal.through_identities(watch.after).node for watch in close}
    return settings.unshown(match, influences[1], nodes, samples.values())


def _masker(starts: list[Node], tolerance: float, match: Match, sample: Sample) -> str | None:
    """The unchanged node that swallows their difference; None if a rewrite makes up for it."""
    errors, touched = tracing.node_errors(match, sample), touched_nodes(match)
    limit = max(tolerance, 1e-12)
    stack, seen = list(starts), set(starts)
    while stack:
        source = stack.pop()
        for node in source.users:
            if node in seen or node not in match.after.members or node.op in SHAPE_READERS:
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


@dataclass
class _Region:
    """The rewritten nodes behind one tensor."""

    types: list[str] = field(default_factory=list)
    leaves: set[Value] = field(default_factory=set)
    """The unchanged tensors that they read."""
    limits: set[thresholds.Threshold] = field(default_factory=set)


def _local_difference(
    match: Match,
    witnesses: Sequence[Watch],
    influences: tuple[Influence, Influence],
    sample: Sample,
) -> Node | None:
    """A rewritten node that parts from the original on values that no probe brought to it.

    Relu6 and Relu agree until a value passes 6, and no choice of the graph's inputs may get there.
    So each small rewritten region is cut out of both models and given its own inputs: amplified,
    and then at each threshold that only one of the two has.
    """
    regions: dict[_Kind, tuple[Watch, set[Value], list[float]]] = {}
    for watch in witnesses:
        old = _region(watch.before, match.replaced, match.before, influences[0])
        new = _region(watch.after, match.rewritten, match.after, influences[1])
        if not (old and new and new.leaves):
            continue
        if {_leaf_before(leaf, match) for leaf in new.leaves} == old.leaves:
            telling = thresholds.telling_values(old.limits, new.limits)
            # Layers repeat, and one of each kind says as much as all.
            kind = (tuple(old.types), tuple(new.types), tuple(telling))
            regions.setdefault(kind, (watch, new.leaves, telling))
    chosen = sorted(regions.values(), key=lambda region: not region[2])[:_MOST_REGIONS]
    if not chosen:
        return None
    leaves = dict.fromkeys(leaf for _, group, _ in chosen for leaf in group)
    keys = {leaf: f"<{index}>" for index, leaf in enumerate(leaves)}
    before = match.before.narrowed(
        match.before.inputs | {k: a for b, k in keys.items() if (a := _leaf_before(b, match))},
        {str(i): region[0].before for i, region in enumerate(chosen)},
    )
    after = match.after.narrowed(
        match.after.inputs | {key: leaf for leaf, key in keys.items()},
        {str(i): region[0].after for i, region in enumerate(chosen)},
    )
    try:
        usual = dict(zip(leaves, match.after.run(list(leaves), sample), strict=True))
    except CannotRun:
        return None
    trials = [
        ([r[0] for r in chosen if r[0].tolerance], {v: _amplified(a) for v, a in usual.items()})
    ]
    # Among many mixed values, the greatest is always positive, and so hides a padding of zeros.
    if picking := [r[0] for kind, r in regions.items() if r in chosen and _picks(kind)]:
        trials += [
            (picking, {v: _one_signed(a, sign) for v, a in usual.items()}) for sign in (-1, 1)
        ]
    trials += [
        ([watch], usual | {leaf: _filled(usual[leaf], value) for leaf in group})
        for watch, group, telling in chosen
        for value in telling
    ]
    for watches, given in trials:
        fed = sample | {keys[leaf]: array for leaf, array in given.items()}
        try:
            wanted, found = (
                dict(zip((r[0] for r in chosen), side.run_outputs(fed).values(), strict=True))
                for side in (before, after)
            )
        except CannotRun:
            continue
        for watch in watches:
            if _clearly_differ(wanted[watch], found[watch], watch.tolerance):
                return watch.after.node
    return None


def _picks(kind: _Kind) -> bool:
    return any(op in ("Max", "Min") or op.startswith("MaxPool") for op in kind[0] + kind[1])


def _one_signed(array: Array, sign: int) -> Array:
    return np.asarray(np.abs(array) * sign, array.dtype) if _has_sign(array, sign) else array


def _has_sign(array: Array, value: float) -> bool:
    """If no value has its sign, an op ahead may guarantee the other."""
    return array.dtype.kind in "fiu" and bool((np.sign(array) == np.sign(value)).any())


def _clearly_differ(want: Array, got: Array, tolerance: float) -> bool:
    if want.shape != got.shape or want.dtype == object:
        return False
    finite = np.isfinite(numbers(want)) & np.isfinite(numbers(got))
    return difference(want[finite], got[finite]).error > CLEARLY * tolerance


def _filled(array: Array, value: float) -> Array:
    if not _has_sign(array, value):
        return array
    limits = np.finfo(array.dtype) if array.dtype.kind == "f" else np.iinfo(array.dtype)
    return np.full_like(array, value) if abs(value) < float(limits.max) else array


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
) -> _Region | None:
    """None if it cannot be cut out."""
    fed, region = set(side.inputs.values()), _Region()
    stack, seen = [root], set[Node]()
    while stack:
        value = stack.pop()
        node = value.node
        if not influence.has(value) or node in seen:
            continue
        if value in fed or (node not in inside and node.op not in COPIES):
            region.leaves.add(value)
            continue
        if (
            node.functions
            or node.op in ops.V1_CONTROL_FLOW
            or node.op in ops.RANDOM
            or len(seen) > _LARGEST_REGION
        ):
            return None
        seen.add(node)
        region.types += [] if node.op in COPIES else [node.op]
        region.limits |= thresholds.of(node)
        stack += node.inputs
    return None if any(leaf.node in side.unfetchable for leaf in region.leaves) else region
