"""The tensors that are compared: the outputs, the scores ahead of them, and inner witnesses."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from regraft.report import TensorCheck
from regraft_service.formats import likely
from regraft_service.ir import traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Array
from regraft_service.validation.difference import (
    MASK_SIZE,
    Difference,
    difference,
    magnitude,
    numbers,
    rounding,
)
from regraft_service.validation.matching import COPIES, Match
from regraft_service.validation.sides import Side

CLEARLY = 10
"""An inner tensor has no promise of its own, so it must be off by this many tolerances."""

SHIFT_BLIND = frozenset({"Softmax", "LogSoftmax"})
_PICKERS = frozenset({"ArgMax", "ArgMin"})
_SQUASHERS = SHIFT_BLIND | _PICKERS | {"Sigmoid", "Tanh", "Softsign"}
_RESHAPERS = frozenset(
    {"Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "StopGradient", "Cast"}
)
_GATES = _SQUASHERS | frozenset(
    """Select SelectV2 Where Greater GreaterEqual Less LessEqual Equal NotEqual Round Floor Ceil
    Sign Cast TopKV2 Max Min Maximum Minimum ClipByValue GatherV2 StridedSlice""".split()
)
_MOST_WITNESSES, _LANDMARKS = 96, 16
_MASKED_LOGIT = -MASK_SIZE
_KEPT_VALUES = 4096
_GAP = 0.02


class Role(Enum):
    OUTPUT = auto()
    AHEAD = auto()
    """The scores that a softmax, sigmoid or argmax turns into an output."""
    WITNESS = auto()
    """Where a rewritten part hands over to an unchanged one."""
    OPERAND = auto()
    """What a Select or a branch is given, and may pass over."""
    LANDMARK = auto()
    """Only for the plot of error along the depth."""


@dataclass(eq=False)
class Watch:
    """One pair of tensors, and what the probes have shown of it."""

    name: str
    role: Role
    before: Value
    after: Value
    tolerance: float
    output: str = ""
    shift_axis: int | None = None
    """The axis along which adding a constant changes nothing downstream."""
    reader: tuple[Node, int] | None = None
    """For an operand, the node after that reads it, and in which slot."""
    differences: dict[int, Difference] = field(default_factory=dict)
    """By probe."""
    relative: dict[int, float] = field(default_factory=dict)
    cosines: list[float] = field(default_factory=list)
    agreements: list[float] = field(default_factory=list)
    has_values: bool = False
    is_empty: bool = True
    varies: bool = False
    _first: Array | None = None
    _mask: float = 0.0
    """The size of huge values that stand far from the rest, once two probes have had the same."""
    _suspect: tuple[float, int, Array, Array] | None = None
    """The first probe with such values: their size, its number, and both tensors."""

    def measure(self, want: Array, got: Array) -> Difference:
        if (
            self.shift_axis is None
            or want.shape != got.shape
            or not want.size
            or not -want.ndim <= self.shift_axis < want.ndim
        ):
            return self._beside_masks(want, got)
        a, b = self._centred(want), self._centred(got)
        found, scale = (
            difference(a, b),
            max(magnitude(a), magnitude(np.maximum(numbers(want), _MASKED_LOGIT))),
        )
        return (
            found
            if found.mismatch or not scale
            else Difference(found.absolute / scale, found.absolute, scale)
        )

    def _beside_masks(self, want: Array, got: Array) -> Difference:
        """A mask does not set the scale of the scores beside it."""
        whole = difference(want, got)
        if not _is_near(whole.scale, self._mask) or (rest := _unmasked(want, whole.scale)) is None:
            return whole
        found = difference(want[rest], got[rest])
        return replace(found, error=max(found.error, whole.error))

    def _centred(self, logits: Array) -> Array:
        values = numbers(logits)
        with np.errstate(invalid="ignore"):
            return np.maximum(values - values.max(self.shift_axis, keepdims=True), _MASKED_LOGIT)

    def record(self, probe: int, want: Array, got: Array) -> Difference:
        found = self.measure(want, got)
        if self.tolerance and not self._mask and _unmasked(want, found.scale) is not None:
            if self._suspect and _is_near(found.scale, self._suspect[0]):
                self._mask, self._first = found.scale, None
                self._note(*self._suspect[1:], self.measure(*self._suspect[2:]))
                found = self.measure(want, got)
            self._suspect = None if self._mask else (found.scale, probe, want, got)
        self.differences[probe] = found
        self._note(probe, want, got, found)
        return found

    def _note(self, probe: int, want: Array, got: Array, found: Difference) -> None:
        if found.scale < _GAP * self._mask and not found.mismatch:
            masked = np.abs(numbers(want)) >= _GAP * self._mask
            want, got = (np.where(masked, np.zeros_like(x), x) for x in (want, got))
        self._note_life(want, found.scale)
        if self.role in (Role.OUTPUT, Role.AHEAD) and want.dtype != object and want.size:
            self._note_closeness(probe, want, got, found)

    def _note_life(self, array: Array, scale: float) -> None:
        self.is_empty &= not array.size
        if self.varies or not array.size:
            return
        kept = (
            array.reshape(-1)[:: max(array.size // _KEPT_VALUES, 1) | 1]
            if self.role is not Role.OUTPUT
            else array.reshape(-1)
        )
        if array.dtype != object and not np.isfinite(numbers(kept)).any():
            return
        self.has_values = True
        if self._first is None:
            self._first = kept.copy()
            return
        a, b = self._first[: kept.size], kept[: self._first.size]
        if array.dtype == object or not self.tolerance:
            self.varies = kept.size != self._first.size or not np.array_equal(a, b)
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                moved = np.abs(numbers(a) - numbers(b))
            floor = 10 * min(self.tolerance, 0.01) * max(scale, magnitude(a))
            self.varies = bool((moved[np.isfinite(moved)] > floor).any())

    def _note_closeness(self, probe: int, want: Array, got: Array, found: Difference) -> None:
        if found.mismatch or not found.absolute:
            self.relative[probe] = math.inf if found.mismatch else 0.0
            return
        a, b = (
            numbers(x).astype(complex if want.dtype.kind == "c" else float) for x in (want, got)
        )
        if self.shift_axis is not None and -a.ndim <= self.shift_axis < a.ndim:
            a, b = (np.maximum(x, _MASKED_LOGIT) for x in (a, b))
            b = b + (a - b).mean(self.shift_axis, keepdims=True)
        a, b = (np.nan_to_num(x, posinf=0, neginf=0) / (found.scale or 1) for x in (a, b))
        norm, other = np.linalg.norm(a), np.linalg.norm(b)
        self.relative[probe] = float(np.linalg.norm(a - b) / norm) if norm else math.inf
        self.cosines.append(float(np.vdot(a, b).real / (norm * other)) if norm and other else 0.0)
        if want.dtype.kind in "iub":
            self.agreements.append(float((a == b).mean()))
        elif a.ndim >= 2 and a.shape[-1] > 1:
            self.agreements.append(float((a.argmax(-1) == b.argmax(-1)).mean()))

    @property
    def worst(self) -> tuple[int, Difference]:
        return max(
            self.differences.items(), key=lambda item: item[1].error, default=(0, Difference())
        )

    @property
    def differs(self) -> bool:
        return self.worst[1].error > self.tolerance

    def is_off(self, probe: int) -> bool:
        margin = CLEARLY if self.role in (Role.WITNESS, Role.OPERAND) else 1
        return probe in self.differences and self.differences[probe].error > margin * self.tolerance

    @property
    def relative_l2(self) -> float:
        """Pooled, with each probe weighing the same."""
        return (
            math.sqrt(sum(r * r for r in self.relative.values()) / len(self.relative))
            if self.relative
            else self.worst[1].error
        )

    def check(self) -> TensorCheck:
        worst = self.worst[1]
        absolute = max((d.absolute for d in self.differences.values()), default=0.0)
        check = TensorCheck(
            self.name, "", worst.error, absolute, self.tolerance, not self.differs, worst.mismatch
        )
        if self.differs and self.cosines:
            check.relative_l2, check.cosine = self.relative_l2, min(self.cosines)
            check.top1_agreement = float(np.mean(self.agreements)) if self.agreements else None
        return check


def _is_near(size: float, other: float) -> bool:
    return abs(size - other) < _GAP * other


def _unmasked(array: Array, largest: float) -> Array | None:
    """Where it is small, if everywhere else it is as large as a mask."""
    if largest < 0.9 * MASK_SIZE:
        return None
    sizes = np.abs(numbers(array))
    rest = sizes < _GAP * largest
    # Two masks that overlap add up to twice the size of one.
    return rest if sizes[rest].any() and not (~rest & (sizes < 0.25 * largest)).any() else None


class Tolerances:
    """A tensor's rounding is that of the coarsest format between the rewrite and it."""

    def __init__(self, match: Match, override: float | None) -> None:
        self._override = override
        rewritten = [node for node in match.rewritten if node in match.after.members]
        affected = [match.old.get(node) for node in traversal.downstream(rewritten, controls=False)]
        before = [n for n in (*affected, *match.replaced) if n is not None and n.op != "Const"]
        self._rounders: dict[float, list[Node]] = {}
        for node in before:
            for dtype in filter(None, (node.output_types or ())[:1]):
                self._rounders.setdefault(rounding(dtype), []).append(node)
        self._reached: dict[float, set[Node]] = {}

    def of(self, value: Value) -> float:
        """`value` is a tensor of the flat original."""
        if value.dtype is None or not (own := rounding(value.dtype)):
            return 0.0
        if self._override is not None:
            return self._override
        return max([own, *(r for r in self._rounders if r > own and self._reaches(r, value.node))])

    def _reaches(self, level: float, node: Node) -> bool:
        if level not in self._reached:
            sources = self._rounders[level]
            bodies = {source.graph for source in sources if source.graph.function}
            callers = [
                n
                for n in (node.graph if bodies else ())
                if not bodies.isdisjoint(traversal.called_functions([n]))
            ]
            self._reached[level] = set(traversal.downstream([*sources, *callers]))
        return node in self._reached[level]


def output_watches(before: Side, after: Side, tolerances: Tolerances) -> list[Watch]:
    flat = before.flat.outputs
    return [
        Watch(key, Role.OUTPUT, value, after.outputs[key], tolerances.of(flat[key]), key)
        for key, value in before.outputs.items()
    ]


def inner_watches(match: Match, tolerances: Tolerances, is_lossy: bool) -> list[Watch]:
    """`match` is of flat sides."""
    watches = [w for key in match.before.outputs if (w := _ahead(key, match, tolerances, is_lossy))]
    after = match.after
    touched = touched_nodes(match)

    def watch(node: Node, role: Role) -> list[Watch]:
        pairs = [(match.counterpart(v), v) for v in likely.data_outputs(node) if v.uses]
        return [
            Watch(after.origin(node), role, a, b, tolerances.of(a))
            for a, b in pairs
            if a is not None and a.node not in match.before.unfetchable
        ]

    def hands_over(node: Node) -> list[Node]:
        return [u for u in node.users if u in after.members and u not in touched]

    seen = [
        n for n in after.order if n in touched and n.op != "Const" and n not in after.unfetchable
    ]
    frontier = [
        node for node in seen if hands_over(node) or any(u.op in _GATES for u in node.users)
    ]
    gated = [node for node in frontier if any(user.op in _GATES for user in node.users)]
    chosen = dict.fromkeys(
        [*_spread(gated, _MOST_WITNESSES // 2), *_spread(frontier, _MOST_WITNESSES // 2)]
    )
    watches += [w for node in chosen for w in watch(node, Role.WITNESS)]
    affected = traversal.downstream(seen, controls=False)
    rest = [
        n for n in after.order if n in affected and n not in touched and n not in after.unfetchable
    ]
    return watches + [w for node in _spread(rest, _LANDMARKS) for w in watch(node, Role.LANDMARK)]


def touched_nodes(match: Match) -> set[Node]:
    """The main graph's rewritten nodes, and where a rewrite in a loop or branch comes out."""
    after = match.after
    bodies = {node.graph for node in match.rewritten}
    touched = {node for node in match.rewritten if node in after.members}
    if after.functions:
        touched |= {
            n for n in after.members if not bodies.isdisjoint(traversal.called_functions([n]))
        }
    stack = [node for node in touched if node in after.unfetchable or node.op in COPIES]
    while stack:
        node = stack.pop()
        for user in node.users if node in after.unfetchable or node not in match.old else ():
            if user not in touched and user in after.members:
                touched.add(user)
                stack.append(user)
    return touched


def _spread(nodes: list[Node], most: int) -> list[Node]:
    """At most `most`, evenly spaced, the last among them."""
    return nodes[::-1][:: max(math.ceil(len(nodes) / most), 1)]


def _ahead(key: str, match: Match, tolerances: Tolerances, is_lossy: bool) -> Watch | None:
    a, squashers, axis = _peel(match.before.outputs[key], match.before, is_lossy)
    b, theirs, _ = _peel(match.after.outputs[key], match.after, is_lossy)
    if not squashers or a.dtype is None or not a.dtype.is_floating:
        return None
    # An argmax picks the same whether or not a softmax comes first.
    if squashers != theirs and not (theirs and squashers[0] == theirs[0] in _PICKERS):
        return None
    if b.dtype is None or a.dtype.base != b.dtype.base:
        return None
    name = f"{match.before.origin(a.node)} (ahead of {key})"
    return Watch(name, Role.AHEAD, a, b, tolerances.of(a), key, axis)


def _peel(value: Value, side: Side, is_lossy: bool) -> tuple[Value, list[str], int | None]:
    """The tensor ahead of the last squashing ops, those ops, and the axis that they normalise."""
    fed = set(side.inputs.values())
    found: tuple[Value, list[str], int | None] = value, [], None
    while value not in fed:
        node = value.node
        # Class numbers have no distance to hold against a budget.
        is_ranking = is_lossy and node.op == "TopKV2" and value.port == 1
        if not is_ranking and node.op not in _SQUASHERS | _RESHAPERS:
            break
        value = node.inputs[value.port if node.op == "IdentityN" else 0]
        if node.op not in _RESHAPERS:
            axis = -1 if node.op in SHIFT_BLIND else None
            if node.op in _PICKERS and (constant := traversal.constant_of(node.inputs[1])):
                axis = int(constant.array.reshape(-1)[0])
            found = value, [*found[1], node.op], axis
    return found
