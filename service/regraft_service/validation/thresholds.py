"""The values at which an op changes its behaviour, which a probe may never come near."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from regraft_service.ir import ops, traversal
from regraft_service.ir.dtypes import FLOAT32, INT64
from regraft_service.ir.graph import Node

Threshold = tuple[str, float]
"""An op's type, and the value."""

COMPARERS = frozenset(
    "Minimum Maximum ClipByValue Greater GreaterEqual Less LessEqual Equal NotEqual".split()
)
_WRAPPERS = frozenset({"FloorMod", "Mod", "TruncateMod", "BitwiseAnd"})
_MOST_TRIED = 4
_LARGEST_CONSTANT = 16


def of(node: Node) -> set[Threshold]:
    if node.op == "Relu6":
        return {("Minimum", 6.0)}
    if node.op == "Cast":
        return {("Cast", limit) for limit in _largest_kept(node)}
    applies = node.op in COMPARERS or node.op in _WRAPPERS
    return {(node.op, value) for value in extremes(node)} if applies else set()


def extremes(node: Node) -> list[float]:
    """The least and the greatest number in each of its small constant inputs."""
    constants = filter(None, map(traversal.constant_of, node.inputs))
    arrays = (c.array for c in constants if _is_a_few_numbers(c))
    return [value for a in arrays for value in sorted({float(a.min()), float(a.max())})]


def _largest_kept(cast: Node) -> list[float]:
    source, target = cast.attr("SrcT"), cast.attr("DstT")
    # A size or an index is far below 2**24, but an id that the caller sends need not be.
    is_id = source == INT64 and traversal.through_identities(cast.inputs[0]).node.op in ops.FEEDABLE
    if target.is_integer and np.iinfo(target.numpy).bits < (64 if is_id else 32):
        return [float(np.iinfo(target.numpy).max)]
    return [2.0**24] if is_id and target == FLOAT32 else []


def _is_a_few_numbers(constant: Node) -> bool:
    dtype, size = (
        constant.attr("dtype"),
        math.prod(d.size for d in constant.tensor.tensor_shape.dim),
    )
    return (dtype.is_floating or dtype.is_integer) and 0 < size <= _LARGEST_CONSTANT


def telling_values(old: Collection[Threshold], new: Collection[Threshold]) -> list[float]:
    """Values on both sides of each threshold that only one of two regions has."""
    shared = {value for _, value in old} & {value for _, value in new}
    found: list[float] = []
    # The probes have zeros already.
    moved = sorted(t for t in {*old} ^ {*new} if t[1] and np.isfinite(t[1]))
    for op, value in moved[:_MOST_TRIED]:
        found += [value * 0.99, value * 1.01, value * 4]
        # A threshold that was rescaled is rounded too, so the value itself would prove nothing.
        if value in shared or (op.endswith("Equal") and value == round(value)):
            found.append(value)
    return list(dict.fromkeys(found))
