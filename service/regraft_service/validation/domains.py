"""What values and shapes an input accepts, judged from the ops that read it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from regraft_service.ir import ops, tensors, traversal
from regraft_service.ir.dtypes import STRING, DType
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Array, Shape
from regraft_service.runtime.environment import CannotRun
from regraft_service.runtime.session import evaluate
from regraft_service.runtime.shapes import infer_shapes
from regraft_service.validation import payloads, thresholds
from regraft_service.validation.coverage import SHAPE_READERS
from regraft_service.validation.difference import MASK_SIZE
from regraft_service.validation.sides import Side

_CARRIERS = frozenset(
    (
        "Identity Enter Switch Cast StopGradient Snapshot CheckNumerics EnsureShape "
        "PlaceholderWithDefault"
    ).split()
)
_MOVERS = _CARRIERS | frozenset(
    """Reshape ExpandDims Squeeze Transpose StridedSlice Slice Tile Split SplitV Unpack Pack
    ConcatV2 Merge Unique ReverseV2 Pad""".split()
)
_ELEMENTWISE = frozenset(
    (
        "Add AddV2 Sub Mul RealDiv Div Maximum Minimum BiasAdd Relu Relu6 Tanh Sigmoid Neg "
        "Square Dequantize QuantizeV2 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars"
    ).split()
)
_SPATIAL = frozenset(
    (
        "ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea MaxPool AvgPool Pad "
        "MirrorPad SpaceToBatchND FusedBatchNorm FusedBatchNormV3"
    ).split()
)
_CONVOLUTIONS = frozenset(
    "Conv2D Conv3D DepthwiseConv2dNative QuantizedConv2D _FusedConv2D".split()
)
_NEVER_NEGATIVE = {(op, 0) for op in "Log Sqrt Rsqrt Lgamma Log1p".split()}
_NEVER_NEGATIVE |= {(f"FusedBatchNorm{version}", 4) for version in ("", "V2", "V3")}
_POSITIVE = _NEVER_NEGATIVE | {(op, 0) for op in "Pow Reciprocal Inv".split()}
_POSITIVE |= {(op, 1) for op in "RealDiv Div FloorDiv FloorMod Mod".split()}
_SIZES = {
    ("Reshape", 1),
    ("Fill", 0),
    ("Tile", 1),
    ("Range", 1),
    ("TopKV2", 1),
    ("ResizeBilinear", 1),
    ("ResizeNearestNeighbor", 1),
    ("ReverseSequence", 1),
    ("Max", 0),
}
_MOST_STEPS = 400


@dataclass
class Domain:
    dtype: DType
    shape: Shape
    """As declared."""
    bounds: tuple[float, float] | None = None
    """What its readers need, or the caller gave; both ends are included."""
    default: Array | None = None
    steers: bool = False
    """Whether it sets a size or a loop's length, so that a wild value could cost without bound."""
    payload: payloads.Payload | None = None
    ragged_payload: payloads.Payload | None = None
    """The same with lists of several values, which not every graph that parses them takes."""
    guesses: list[tuple[int | None, ...]] = field(default_factory=list)
    """Shapes that its readers suggest, the likeliest first."""
    is_image: bool = False
    is_mask: bool = False
    """Whether it is scaled into an additive mask, which only 0 and 1 make sense of."""
    may_be_negative: bool = False
    """Whether its bounds are positive for the sake of only some of its readers."""


def domain_of(key: str, side: Side) -> Domain:
    value, flat = side.inputs[key], side.flat
    if value.dtype is None or not value.dtype.is_data:
        raise CannotRun(f"input '{key}' is of a type that cannot be fed")
    domain, inner = Domain(value.dtype.base, declared_shape(key, side)), flat.inputs[key]
    domain.default = default_of(value, side)
    readers = list(_readers(inner, flat, _MOVERS))
    if domain.dtype == STRING:
        domain.payload = payloads.for_input(inner, flat)
        domain.ragged_payload = payloads.for_input(inner, flat, longest=3)
    elif domain.dtype.is_integer:
        _integer_bounds(domain, readers, flat)
    elif domain.dtype.is_floating:
        _float_bounds(domain, inner, readers, flat)
    domain.is_mask = domain.bounds is None and _becomes_a_mask(inner, flat)
    if domain.shape is None or None in domain.shape:
        _guess_shapes(domain, inner, flat)
    return domain


def declared_shape(key: str, side: Side) -> Shape:
    value, model = side.inputs[key], side.model
    if value.node.op in ops.FEEDABLE:
        shape = model.module.declared_shape(value.node)
    else:
        shape = infer_shapes([value], side.env)[value]
    for ends in model.signatures.values() if shape is None else ():
        # Old signatures write [] for a shape that they do not know.
        if ends.inputs.get(key) in (value.name, value.node.name) and ends.shapes.get(key):
            return ends.shapes[key]
    return shape


def default_of(value: Value, side: Side) -> Array | None:
    if value.node.op != "PlaceholderWithDefault":
        return None
    source = value.node.inputs[0]
    if not all(node.is_pure for node in traversal.upstream([source])):
        return None
    try:
        return evaluate([source], side.env)[source]
    except CannotRun:
        return None


def _readers(value: Value, side: Side, through: frozenset[str]) -> Iterator[tuple[Node, int]]:
    """The ops that read the input, or a rearrangement of it, with the slot that they read it in."""
    queue, seen = [value], {value.node}
    for current in queue:
        for node, slot in current.uses:
            if node not in side.members:
                continue
            yield node, slot
            is_data = (
                slot == 0
                or node.op in _ELEMENTWISE
                or node.op in ("Pack", "ConcatV2", "Merge", "Split")
            )
            if node.op in through and is_data and node not in seen and len(seen) < _MOST_STEPS:
                seen.add(node)
                queue += (
                    node.outputs
                    if node.op in ("Switch", "Split", "SplitV", "Unpack")
                    else [node.out]
                )


def _weight_shape(value: Value) -> Shape:
    node = value.node
    for _ in range(16):
        if node.op == "Const":
            return tensors.shape_of(node.tensor)
        if node.op in ops.VARIABLES:
            return node.attr("shape")
        if (
            node.op not in (*_CARRIERS, "ReadVariableOp", "Dequantize", "QuantizeV2")
            or not node.inputs
        ):
            break
        node = node.inputs[0].node
    return None


def _scalar(value: Value) -> int | None:
    constant = traversal.constant_of(value)
    return int(constant.array.reshape(-1)[0]) if constant and constant.array.size == 1 else None


def _integer_bounds(domain: Domain, readers: list[tuple[Node, int]], side: Side) -> None:
    counts: list[int | None] = []
    for node, slot in readers:
        if node.op in ("Gather", "GatherV2", "ResourceGather") and slot == 1:
            axis = (_scalar(node.inputs[2]) if node.op == "GatherV2" else 0) or 0
            table = (
                _weight_shape(node.inputs[0])
                or infer_shapes(node.inputs[:1], side.env)[node.inputs[0]]
            )
            counts.append(table[axis] if table and -len(table) <= axis < len(table) else None)
        elif node.op == "OneHot" and slot == 0:
            counts.append(_scalar(node.inputs[1]))
        elif node.op == "SparseSoftmaxCrossEntropyWithLogits" and slot == 1:
            counts.append((infer_shapes(node.inputs[:1], side.env)[node.inputs[0]] or (None,))[-1])
        elif node.op == "Mfcc" and slot == 1:
            domain.bounds, domain.steers = (16000, 16000), True
        elif (node.op, slot) in _SIZES or (node.op, slot) in _POSITIVE:
            domain.bounds, domain.steers = (1, 4), True
    if counts and not domain.steers:
        domain.bounds = (0, max(min((count for count in counts if count), default=2) - 1, 0))
    domain.steers |= domain.shape == () and _feeds_a_loop(readers, side)


def _float_bounds(
    domain: Domain, value: Value, readers: list[tuple[Node, int]], side: Side
) -> None:
    name = value.node.name.lower()
    nearby = list(_readers(value, side, _CARRIERS | {"Sub", "Add", "AddV2"}))
    is_small = domain.shape in (None, (), (1,)) or (
        len(domain.shape or ()) == 1 and "thresh" in name
    )
    if is_small and (re.search("keep|dropout|rate|prob$", name) or any(map(_reads_a_draw, nearby))):
        domain.bounds, domain.steers = (0.3, 0.9), True
        domain.guesses.append(())
    elif is_small and "thresh" in name:
        domain.bounds, domain.steers = (0.0, 0.2), True
    elif domain.shape == () and _feeds_a_loop(readers, side):
        domain.bounds, domain.steers = (12, 24) if "size" in name else (0.5, 0.8), True
    elif domain.shape is None and re.search("size|factor|scale", name) and _ends_a_loop(value):
        domain.bounds, domain.steers = (12, 24) if "size" in name else (0.5, 0.8), True
        domain.guesses.append(())
    elif any((node.op, slot) in _POSITIVE for node, slot in readers):
        domain.bounds = (0.25, 4.0)
        domain.may_be_negative = any(
            node.op not in _MOVERS and (node.op, slot) not in _NEVER_NEGATIVE
            for node, slot in readers
        )


def _becomes_a_mask(value: Value, side: Side) -> bool:
    readers = _readers(value, side, _MOVERS | {"Sub"})
    factors = (c for node, _ in readers if node.op == "Mul" for c in thresholds.extremes(node))
    return any(factor <= -MASK_SIZE for factor in factors)


def _reads_a_draw(reader: tuple[Node, int]) -> bool:
    node, slot = reader
    if node.op not in ("Add", "AddV2", "GreaterEqual", "Less") or len(node.inputs) != 2:
        return False
    near = [node.inputs[1 - slot].node]
    for _ in range(3):
        near += [value.node for n in near for value in n.inputs[:2]]
    return any(n.op == "RandomUniform" for n in near) and not any(
        n.op in ("MatMul", "Conv2D") for n in near[:3]
    )


def _feeds_a_loop(readers: list[tuple[Node, int]], side: Side) -> bool:
    if side.op_types.isdisjoint(ops.WHILES | {"LoopCond", "Range"}):
        return False
    reached = traversal.downstream([node for node, _ in readers], controls=False)
    return any(node.op in ops.WHILES or node.op in ("LoopCond", "Range") for node in reached)


def _ends_a_loop(value: Value) -> bool:
    """Whether its values, and not just its shape, reach a TF1 loop's condition."""
    stack, seen = list(value.users), set[Node]()
    while stack:
        node = stack.pop()
        if node.op == "LoopCond":
            return True
        if node not in seen and node.op not in SHAPE_READERS:
            seen.add(node)
            stack += node.users
    return False


def _guess_shapes(domain: Domain, value: Value, side: Side) -> None:
    strong: list[tuple[int | None, ...]] = []
    weak: list[tuple[int | None, ...]] = []
    for node, slot in _readers(value, side, _CARRIERS | _ELEMENTWISE | _SPATIAL | {"ExpandDims"}):
        other = _weight_shape(node.inputs[1 - slot]) if len(node.inputs) > 1 and slot < 2 else None
        if node.op in _CONVOLUTIONS and slot == 0:
            rank, channels = (
                5 if node.op == "Conv3D" else 4,
                other[-2] if other and len(other) > 2 else None,
            )
            first = str(node.attr("data_format", "")).startswith("NC")
            shape = (
                (None, channels, *[None] * (rank - 2))
                if first
                else (*[None] * (rank - 1), channels)
            )
            strong += [shape, shape[1:], (None, *shape[2:])]  # An ExpandDims may come between.
            domain.is_image = True
        elif "MatMul" in node.op and slot == 0 and other and len(other) >= 2:
            inner = other[-1] if node.attr("transpose_b") or node.attr("adj_y") else other[-2]
            strong += [(None, inner), (None, None, inner), (inner,)]
        elif (
            node.op == "Reshape" and slot == 0 and (target := traversal.constant_of(node.inputs[1]))
        ):
            sizes = tuple(None if size < 0 else int(size) for size in target.array.reshape(-1))
            flat = 1
            for size in sizes[1:]:
                flat *= size or 1
            (weak if len(sizes) < 2 else strong).extend([sizes, (*sizes[:1], flat)])
        elif node.op in _SPATIAL and slot == 0 and "Pad" not in node.op:
            weak += [(None, None, None, 3), (None, None, 3)]
            domain.is_image = True
        elif (
            node.op.startswith(("Decode", "ParseSingle"))
            or (node.op in ops.SWITCHES and slot == 1)
            or (node.op in ops.IFS and slot == 0)
        ):
            strong.append(())
        elif node.op.startswith("ParseExample"):
            strong.append((None,))
        elif node.op in _ELEMENTWISE and other:
            weak += [(None, *other), other]
    domain.guesses += dict.fromkeys([*strong, *weak])
    domain.is_image |= len(domain.shape or ()) >= 3 and not side.op_types.isdisjoint(_CONVOLUTIONS)
