"""The values at which an op changes its behaviour, which a probe may never come near."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from regraft_service.ir import traversal
from regraft_service.ir.graph import Node

Threshold = tuple[str, float]
"""An op's type, and the value."""

_COMPARERS = frozenset(
    "Minimum Maximum ClipByValue Greater GreaterEqual Less LessEqual Equal NotEqual".split()
)
_MOST_TRIED = 4


def of(node: Node) -> set[Threshold]:
    if node.op == "Relu6":
        return {("Minimum", 6.0)}
    if node.op == "Cast":
        target = node.attr("DstT")
        is_narrow = target.is_integer and np.iinfo(target.numpy).bits < 32
        return {("Cast", float(np.iinfo(target.numpy).max))} if is_narrow else set()
    constants = map(traversal.constant_of, node.inputs) if node.op in _COMPARERS else ()
    return {
        (node.op, float(c.array.reshape(-1)[0]))
        for c in constants
        if c and (c.attr("dtype").is_floating or c.attr("dtype").is_integer) and _is_single(c)
    }


def _is_single(constant: Node) -> bool:
    return all(dim.size == 1 for dim in constant.tensor.tensor_shape.dim)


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
