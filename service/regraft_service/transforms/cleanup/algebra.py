"""Cancelling ops that undo each other, and ops that do nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from regraft_service.ir import tensors, traversal
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Array, Shape
from regraft_service.ir.waiting import keep_waiting
from regraft_service.ir.weights import TOKEN_SIZE
from regraft_service.transforms.cleanup import ordering
from regraft_service.transforms.cleanup.evaluation import WORKING_ROOM
from regraft_service.transforms.cleanup.pass_through import hand_on
from regraft_service.transforms.cleanup.static_shapes import StaticShapes

# For each op, its neutral number and the inputs that may hold it.
_NEUTRAL = {
    "Add": (0, (1, 0)),
    "AddV2": (0, (1, 0)),
    "Sub": (0, (1,)),
    "BiasAdd": (0, (1,)),
    "Mul": (1, (1, 0)),
    "RealDiv": (1, (1,)),
    "Div": (1, (1,)),
}
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
_EXACT_IN = {
    "bool": "int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64",
    "uint8": "int16 uint16 int32 uint32 int64 float16 bfloat16 float32 float64",
    "int8": "int16 int32 int64 float16 bfloat16 float32 float64",
    "uint16": "int32 uint32 int64 float32 float64",
    "int16": "int32 int64 float32 float64",
    "int32": "int64 float64",
    "float16": "float32 float64",
    "bfloat16": "float32 float64",
    "float32": "float64",
}


class Algebra:
    def __init__(self, edit: Editor, shapes: StaticShapes) -> None:
        self.edit, self.shapes = edit, shapes
        self.questions: list[Value] = []
        """The tensors whose shapes, if they were known, might have let the last run do more."""
        self._rules: dict[str, Callable[[Node], None]] = {
            **dict.fromkeys(_NEUTRAL, self._neutral_operand),
            "Transpose": self._transpose,
            "Reshape": self._reshape,
            "BroadcastTo": self._same_shape,
            "Cast": self._cast,
            "Neg": self._involution,
            "LogicalNot": self._involution,
            "AddN": self._single_operand,
            "ConcatV2": self._single_operand,
            "Pad": self._empty_padding,
            "Select": self._select,
            "SelectV2": self._select,
        }

    def simplify(self) -> None:
        self.questions = []
        for graph in self.edit.module.graphs:
            overwritten = ordering.overwritten_in_place(graph)
            paired = graph.nodes(*(op for op in self._rules if op not in _NEUTRAL))
            for node in (*traversal.execution_order(paired), *graph.nodes(*_NEUTRAL)):
                if node.op in self._rules and node not in overwritten and node.alive:
                    self._rules[node.op](node)

    def _neutral_operand(self, node: Node) -> None:
        number, slots = _NEUTRAL[node.op]
        for slot in slots:
            operand, other = node.inputs[slot], node.inputs[1 - slot]
            if (constant := _filled_with(operand, number)) is None:
                continue
            shape = tensors.shape_of(constant.tensor)
            if node.op == "BiasAdd" or not shape or _absorbs(self._shape(other), shape):
                self._cancel(node, other, "neutral operations removed")
                return

    def _transpose(self, node: Node) -> None:
        if (perm := _permutation(node)) is None:
            return
        if perm == sorted(perm):
            self._cancel(node, node.inputs[0], "transposes cancelled")
        elif (inner := self._inner(node, "Transpose")) and (first := _permutation(inner)):
            if len(first) != len(perm):
                return
            both = [first[axis] for axis in perm]
            if both == sorted(both):
                self._cancel(node, inner.inputs[0], "transposes cancelled", inner)
            elif self._may_change(node, inner.inputs[0]) and self.edit.only_feeds(inner, node):
                dtype, name = node.inputs[1].dtype, f"{node.name}/perm"
                self._absorb(node, inner, node.inputs[1:])
                joint = self.edit.constant(both, dtype, near=node, name=name)
                self.edit.set_inputs(node, [inner.inputs[0], joint])
                self.edit.count("transposes cancelled")

    def _reshape(self, node: Node) -> None:
        inner = self._inner(node, *_RESHAPES)
        if inner and self._may_change(node, inner.inputs[0]):
            self._absorb(node, inner)
            self.edit.set_input(node, 0, inner.inputs[0])
            self.edit.count("reshapes cancelled")
        self._same_shape(node)

    def _same_shape(self, node: Node) -> None:
        before, after = self._shape(node.inputs[0]), self._shape(node.out)
        if before is None or before != after:
            return
        # The number of elements settles one free dimension of a Reshape.
        free = before.count(None)
        if not free or (free == 1 and node.op == "Reshape" and 0 not in before):
            self._cancel(node, node.inputs[0], "reshapes cancelled")

    def _cast(self, node: Node) -> None:
        wide, target = node.attr("SrcT"), node.attr("DstT")
        if wide == target:
            self._cancel(node, node.inputs[0], "casts cancelled")
        elif (inner := self._inner(node, "Cast")) and inner.attr("SrcT") == target:
            if str(wide) in _EXACT_IN.get(str(target), "").split():
                self._cancel(node, inner.inputs[0], "casts cancelled", inner)
            else:
                self.edit.skip(node, "the cast before it may lose precision")

    def _involution(self, node: Node) -> None:
        if inner := self._inner(node, node.op):
            self._cancel(node, inner.inputs[0], "neutral operations removed", inner)

    def _single_operand(self, node: Node) -> None:
        if node.attr("N") == 1:
            self._cancel(node, node.inputs[0], "neutral operations removed")

    def _empty_padding(self, node: Node) -> None:
        if _filled_with(node.inputs[1], 0):
            self._cancel(node, node.inputs[0], "neutral operations removed")

    def _select(self, node: Node) -> None:
        flag = _small_array(node.inputs[0])
        if flag is None or flag.ndim:
            return
        taken, other = node.inputs[1:] if flag else node.inputs[:0:-1]
        if node.op == "Select" or _absorbs(self._shape(taken), self._shape(other)):
            self._cancel(node, taken, "branches resolved")

    def _shape(self, value: Value) -> Shape:
        self.questions.append(value)
        return self.shapes.of(value)

    def _inner(self, node: Node, *op_types: str) -> Node | None:
        inner = node.inputs[0].node
        is_plain = "_gradient_op_type" not in inner.proto.attr and not self.edit.is_fed(inner)
        return inner if inner.op in op_types and is_plain else None

    def _may_change(self, node: Node, source: Value) -> bool:
        if "_gradient_op_type" in node.proto.attr or self.edit.is_fed(node):
            return False
        if ordering.may_be_overwritten(source):
            self.edit.skip(node, "it may be what copies a variable's value")
            return False
        return True

    def _absorb(self, node: Node, inner: Node, dropped: list[Value] | None = None) -> None:
        """Make `node` wait for all that `inner` did, but for the tensor that it goes on reading."""
        self.edit.inherit_controls(node, [inner])
        keep_waiting(self.edit, node, [*inner.inputs[1:], *(dropped or ())])

    def _cancel(self, node: Node, source: Value, what: str, inner: Node | None = None) -> None:
        if self._may_change(node, source):
            others = list(_other_inputs(node, inner.out if inner else source))
            if inner:
                self._absorb(node, inner)
            keep_waiting(self.edit, node, others)
            hand_on(self.edit, node, source)
            self.edit.count(what)


def _other_inputs(node: Node, kept: Value) -> Iterator[Value]:
    return (value for value in node.inputs if value != kept)


def _small_array(value: Value) -> Array | None:
    constant = traversal.constant_of(value)
    return constant.array if constant and tensors.expanded_size(constant.tensor) <= 512 else None


def _permutation(node: Node) -> list[int] | None:
    perm = _small_array(node.inputs[1])
    listed = None if perm is None or perm.ndim != 1 else perm.tolist()
    return listed if listed is not None and sorted(listed) == list(range(len(listed))) else None


def _filled_with(value: Value, number: int) -> Node | None:
    """The Const behind `value`, if each of its elements is `number`."""
    if value.node.op not in ("Const", "Identity") or not (constant := traversal.constant_of(value)):
        return None
    tensor = constant.tensor
    content = tensor.tensor_content
    # Most operands are ordinary weights, and their bytes show it without decoding.
    if not number and len(content) != TOKEN_SIZE and content[:16].strip(b"\0\x80"):
        return None
    dtype = value.dtype
    if dtype is None or not (dtype.is_floating or dtype.is_integer):
        return None
    if not 0 < tensors.expanded_size(tensor) <= WORKING_ROOM:
        return None
    array = constant.array
    return constant if array.flat[0] == number and np.all(array == number) else None


def _absorbs(shape: Shape, other: Shape) -> bool:
    """Whether broadcasting against `other` surely leaves `shape` as it is."""
    if other == ():
        return True
    if shape is None or other is None or len(other) > len(shape):
        return False
    pairs = zip(reversed(shape), reversed(other), strict=False)
    return all(theirs == 1 or (ours not in (None, 1) and ours == theirs) for ours, theirs in pairs)
