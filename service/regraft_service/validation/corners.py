"""Further samples, for the rare inputs on which a particular kind of rewrite goes wrong.

Each is made only where the inputs or the rewritten ops call for it, so most models get none.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from regraft_service.ir import traversal
from regraft_service.ir.dtypes import BOOL
from regraft_service.ir.graph import Node
from regraft_service.ir.tensors import Array
from regraft_service.validation import thresholds
from regraft_service.validation.coverage import Influence
from regraft_service.validation.difference import magnitude, numbers
from regraft_service.validation.hints import Sample
from regraft_service.validation.matching import Match
from regraft_service.validation.probes import Prober
from regraft_service.validation.watches import CLEARLY, Watch

# The operand at whose zero each is undefined, or guards against being so.
_POLES = dict.fromkeys("Rsqrt Sqrt Log Reciprocal Inv".split(), 0) | dict.fromkeys(
    "RealDiv Div DivNoNan Xdivy Xlogy".split(), 1
)
_KINKED = frozenset("Relu Relu6 LeakyRelu Elu Selu Abs Maximum Minimum".split())
_FEW_VALUES = 8
_ROUND_VALUES = (0, 1, -1, 0.5, -1.5, 2.5, -3, 7, -10)
_DRAWS, _MOST_ALONE = 12, 8
_LONGEST, _MOST_LENGTHS = 4096, 2


def samples(
    prober: Prober, match: Match, influences: tuple[Influence, Influence], usual: Sample
) -> Iterator[Sample]:
    """`usual` is a sample that both models accepted."""
    old = [node for node in match.replaced if node in influences[0].nodes]
    new = [node for node in match.rewritten if node in influences[1].nodes]
    if not old and not new:
        return
    types = {node.op for node in (*old, *new)}
    domains = {key: prober.domains[key] for key in prober.generated}
    open_ended = [
        key
        for key, domain in domains.items()
        if (domain.dtype.is_floating or domain.dtype.is_integer)
        and domain.bounds is None
        and domain.default is None
        and not (domain.steers or domain.is_mask)
    ]
    floats = [key for key in open_ended if domains[key].dtype.is_floating]
    masks = [key for key, domain in domains.items() if domain.dtype == BOOL or domain.is_mask]
    rng = np.random.default_rng(prober.seed)

    def altered(keys: Iterable[str], change: Callable[..., Any], *how: object) -> Iterator[Sample]:
        if changed := {k: np.asarray(change(usual[k], *how), usual[k].dtype) for k in keys}:
            yield usual | changed

    # Four probes cannot give a lone number both signs, a zero and a tie.
    is_tiny = sum(usual[key].size for key in domains) < _FEW_VALUES
    if few := [key for key in open_ended if is_tiny or usual[key].size == 1]:
        signed = [key for key in few if usual[key].dtype.kind != "u"]
        for value in _ROUND_VALUES[: None if is_tiny else 3]:
            yield from altered(signed, np.full_like, value)
        for _ in range(_DRAWS if is_tiny else 1):
            yield from altered(signed, lambda a: rng.normal(0, 4, a.shape))
    signless = [key for key, domain in domains.items() if domain.may_be_negative]
    # One input that the graph is picky about says nothing of the others.
    groups = [signless, *([key] for key in floats[:_MOST_ALONE] if prober.is_tame)]
    for group, signs in itertools.product(groups, ([-1, 1, 1, -1, -1], [1, -1, -1, 1, 1])):
        yield from altered(group, _signed, signs)
    if _KINKED & ({node.op for node in old} ^ {node.op for node in new}):
        # Of many values, the greatest is always positive, and the mean near zero.
        yield from altered(floats, lambda a: -np.abs(a))
    if _poles(old, influences[0]) != _poles(new, influences[1]):
        yield from altered(floats, np.zeros_like)
        yield from altered(floats, lambda a: a / 200)
        yield from altered(masks, np.zeros_like)
    if types & {"All", "Any"}:
        yield from altered(masks, np.zeros_like)
        yield from altered(masks, np.ones_like)
    for op, value in (("IsNan", np.nan), ("IsInf", np.inf)):
        if types & {op, "IsFinite"}:
            yield from altered(floats, _with_first, value)
    if any(map(prober.has_free_shape, domains)):
        yield from _resized(prober, old, new)


def _signed(array: Array, signs: list[int]) -> Array:
    return array * np.resize(signs, array.shape)


def _with_first(array: Array, value: float) -> Array:
    copy = array.copy()
    copy.reshape(-1)[:1] = value
    return copy


def _poles(nodes: Iterable[Node], influence: Influence) -> set[tuple[object, ...]]:
    """Each kind of division by a free value, with what keeps that value off zero."""
    found: set[tuple[object, ...]] = set()
    for node in (near for edited in nodes for near in (edited, *edited.users)):
        if node.op in _POLES and influence.has(operand := node.inputs[_POLES[node.op]]):
            guard = traversal.through_identities(operand).node
            found.add((node.op, guard.op, *thresholds.extremes(guard)))
    return found


def _resized(prober: Prober, old: list[Node], new: list[Node]) -> Iterator[Sample]:
    moved = _lengths(old) ^ _lengths(new)
    for length in sorted(moved)[-_MOST_LENGTHS:]:
        yield from prober.resized(batch=length + 1)
        yield from prober.resized(size=length + 1)
    if any(node.op == "Squeeze" and not node.attr("squeeze_dims") for node in (*old, *new)):
        yield from prober.resized(size=1)
    if any(node.op in ("Shape", "ShapeN", "Size") for node in new):
        yield from prober.resized(staggered=True)


def _lengths(nodes: Iterable[Node]) -> set[int]:
    """Where slices begin and end, if that is past the probes' usual batch."""
    bounds = (node.inputs[1:3] for node in nodes if node.op in ("Slice", "StridedSlice"))
    constants = filter(None, map(traversal.constant_of, itertools.chain.from_iterable(bounds)))
    sizes = {abs(size) for constant in constants for size in constant.array.reshape(-1).tolist()}
    return {size for size in sizes if 3 <= size <= _LONGEST}


def differing(watch: Watch, want: Array, got: Array) -> Array | None:
    """What to hold against `want` if the two clearly differ, and otherwise None.

    A corner may lie outside the model's domain, where the original's NaN promises nothing. And its
    outputs may be all rounding, so they are judged by the scale of an ordinary probe's too.
    """
    if watch.tolerance and want.shape == got.shape and want.dtype == got.dtype:
        got = np.where(np.isfinite(numbers(want)), got, want)
    found = watch.measure(want, got)
    scales = sorted(d.scale for d in watch.differences.values()) or [0.0]
    scale = max(found.scale or magnitude(want), scales[(len(scales) - 1) // 2])
    return got if found.mismatch or found.absolute > CLEARLY * watch.tolerance * scale else None
