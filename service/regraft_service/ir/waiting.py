"""Still waiting for a tensor whose value is no longer read."""

from __future__ import annotations

from collections.abc import Iterable

from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Node, Value


def finishes_early(node: Node) -> bool:
    """Once TensorFlow has inlined it, waiting for the node no longer means waiting for a result."""
    return bool(node.functions) and not node.is_pure


def keep_waiting(edit: Editor, node: Node, dropped: Iterable[Value]) -> None:
    """Give `node` control edges in place of inputs whose values it no longer needs."""
    for value in dropped:
        if value in edit.module.fed:
            continue
        if value.node.op == "Const":
            edit.inherit_controls(node, [value.node])
        elif finishes_early(value.node):
            edit.add_control(node, edit.add("Identity", [value], near=value.node))
        else:
            edit.add_control(node, edit.anchor(value))
