"""A matrix product as the algorithms see it, and the means to build another in its place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from regraft_service.ir import tensors, traversal
from regraft_service.ir.dtypes import INT32
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Array
from regraft_service.transforms import weight_uses


class Operand(NamedTuple):
    """A matrix, and whether the product uses its transpose."""

    value: Value
    transposed: bool = False


class Weight(NamedTuple):
    """A product's constant operand. Products that use it alike share whatever replaces it."""

    node: Node
    slot: int
    transposed: bool

    @property
    def matrix(self) -> Array:
        """As the product uses it."""
        return self.node.array.T if self.transposed else self.node.array

    @staticmethod
    def of(product: Node) -> Weight | None:
        for slot in (1, 0):
            node = traversal.constant_of(product.inputs[slot])
            if node is not None and len(tensors.shape_of(node.tensor)) == 2:
                return Weight(node, slot, weight_uses.is_transposed(product, slot))
        return None


@dataclass
class Builder:
    """Adds nodes beside `near`, and weights beside `source`, which `stored` shares out."""

    edit: Editor
    near: Node
    source: Node
    stored: dict[tuple[Node, int], Value]

    def op(self, op: str, *inputs: Value, **attrs: Any) -> Value:
        return self.edit.add(op, inputs, near=self.near, **attrs).out

    def index(self, value: Any) -> Value:
        return self.edit.constant(value, INT32, near=self.near)

    def weight(self, name: str, array: Array) -> Value:
        key = (self.source, id(array))
        if key not in self.stored:
            full_name = f"{self.source.name}/{name}"
            self.stored[key] = self.edit.constant(array, near=self.source, name=full_name)
        return self.stored[key]

    def matmul(self, a: Operand, b: Operand) -> Value:
        flags = {"transpose_a": a.transposed, "transpose_b": b.transposed}
        return self.op("MatMul", a.value, b.value, **flags)

    def slice_of_shape(self, value: Value, begin: int, end: int | None) -> Value:
        bounds = (self.index([begin]), self.index([end or 0]), self.index([1]))
        return self.op("StridedSlice", self.op("Shape", value), *bounds, end_mask=int(end is None))

    def concat(self, parts: list[Value], axis: int) -> Value:
        return self.op("ConcatV2", *parts, self.index(axis))


class Algorithm(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def is_exact(self) -> bool: ...

    def build(self, builder: Builder, a: Operand, b: Operand) -> Value:
        """The product of two matrices. One made for a weight does not read that operand."""


def operands(product: Node) -> list[Operand]:
    return [Operand(v, weight_uses.is_transposed(product, i)) for i, v in enumerate(product.inputs)]


def through_rows(
    builder: Builder, batch: Value, weight: Weight, product: Callable[[Operand], Value]
) -> Value:
    """Apply `product` to a batch of matrices by stacking all their rows into one."""
    depth, width = weight.matrix.shape
    flat = product(Operand(builder.op("Reshape", batch, builder.index([-1, depth]))))
    shape = builder.concat([builder.slice_of_shape(batch, 0, -1), builder.index([width])], 0)
    return builder.op("Reshape", flat, shape)
