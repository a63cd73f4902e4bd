"""How a constant is used as a weight, and letting go of one that has been replaced."""

from __future__ import annotations

from collections.abc import Iterator

from regraft_service.ir import ops, traversal
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Node, Value

_PASSES_ON = ("Identity", "Enter", "Switch", "StopGradient")
_TRANSPOSE_FLAGS = {
    "MatMul": ("transpose_a", "transpose_b"),
    "BatchMatMul": ("adj_x", "adj_y"),
    "BatchMatMulV2": ("adj_x", "adj_y"),
    "BatchMatMulV3": ("adj_x", "adj_y"),
}
MATMULS = tuple(_TRANSPOSE_FLAGS)
_FILTER_AXES = {
    ("Conv2D", 1): -1,
    ("Conv3D", 1): -1,
    ("Conv2DBackpropInput", 1): -2,
    ("Conv3DBackpropInputV2", 1): -2,
    ("DepthwiseConv2dNative", 1): -2,
    ("FusedPadConv2D", 2): -1,
    ("FusedResizeAndPadConv2D", 3): -1,
    ("Einsum", 1): -1,
    ("Gather", 0): 0,
    ("GatherV2", 0): 0,
}


def is_transposed(product: Node, slot: int) -> bool:
    return bool(product.attr(_TRANSPOSE_FLAGS[product.op][slot]))


def readers(weight: Node) -> Iterator[tuple[Node, int]]:
    """Each op that computes with the weight, past any that only pass it on, and at which input."""
    pending = [weight]
    while pending:
        for user, slot in pending.pop().uses:
            if user.op in _PASSES_ON and slot == 0:
                pending.append(user)
            else:
                yield user, slot


def channel_axis(weight: Node) -> int | None:
    """The axis whose slices each give one output channel; None if it is not a layer's weight."""
    for user, slot in readers(weight):
        if user.op in MATMULS:
            return -1 if (slot == 1) != is_transposed(user, slot) else -2
        if (user.op, slot) in _FILTER_AXES:
            return _FILTER_AXES[user.op, slot]
    return None


def is_variance(weight: Node) -> bool:
    """Whether a batch norm divides by its root, which magnifies any error in its small values."""
    for user, slot in readers(weight):
        if user.op.startswith("FusedBatchNorm") and slot == 4:
            return True
        if user.op == "BatchNormWithGlobalNormalization" and slot == 2:
            return True
        if user.op in ("Add", "AddV2") and any(n.op in ("Rsqrt", "Sqrt") for n in user.users):
            return True
    return False


def path_to_source(value: Value) -> list[Node]:
    """The producer of `value`, each that it is a copy of, and last the source of them all."""
    source, path = traversal.through_identities(value), [value.node]
    while value != source:
        value = value.node.inputs[value.port]
        path.append(value.node)
    return path


def release(edit: Editor, path: list[Node]) -> None:
    """Remove the part of a `path_to_source` that nothing reads any more.

    A frozen Keras graph has a NoOp that waits for every weight, which would keep it in the file.
    """
    for node in path:
        if not node.alive:
            continue
        if node.uses or edit.is_boundary(node):
            return
        for dependent in node.dependents:
            for before in [*node.controls, *map(edit.anchor, node.inputs)]:
                edit.add_control(dependent, before)
        edit.remove(node)


def warn_of_variables(edit: Editor) -> None:
    if count := sum(1 for _ in edit.nodes(*ops.VARIABLES)):
        edit.warn(f"{count} variable(s) were left as they are; run `freeze` first to include them")
