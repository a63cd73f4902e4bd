"""Which kernels this TensorFlow was built with. The registry lists them with no device present."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import Any

from tensorflow.python.framework import kernels

from regraft_service.ir.dtypes import DType
from regraft_service.ir.graph import Node

_ANY_DEVICE = "DEFAULT"


@cache
def _registry() -> dict[str, list[Any]]:
    by_op = defaultdict(list)
    for kernel in kernels.get_all_registered_kernels().kernel:
        by_op[kernel.op].append(kernel)
    return dict(by_op)


@cache
def device_types() -> frozenset[str]:
    found = {kernel.device_type for group in _registry().values() for kernel in group}
    return frozenset(found - {_ANY_DEVICE})


def missing_kernel(node: Node, device_type: str) -> str | None:
    """What the device has no kernel for, such as `Relu with T=int8`; None if it has one."""
    if node.op in node.graph.module.functions:
        return None
    label = node.attr("_kernel", "")
    offered = [
        kernel
        for kernel in _registry().get(node.op, ())
        if kernel.device_type in (device_type, _ANY_DEVICE) and kernel.label == label
    ]
    if any(all(_meets(node, rule) for rule in kernel.constraint) for kernel in offered):
        return None
    names = sorted({rule.name for kernel in offered for rule in kernel.constraint})
    values = ", ".join(f"{name}={node.attr(name)}" for name in names)
    return f"{node.op} with {values}" if values else node.op


def _meets(node: Node, constraint: Any) -> bool:
    value = node.attr(constraint.name)
    allowed = constraint.allowed_values.list.type
    # Anything but a dtype is left to a function's callers, so it cannot be judged here.
    return all(
        item in allowed
        for item in (value if isinstance(value, list) else [value])
        if isinstance(item, DType)
    )
