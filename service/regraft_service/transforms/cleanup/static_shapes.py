"""Shapes that hold for every input, and the shape queries that they answer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from regraft_service.ir import ops, tensors, traversal
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Graph, Node, Value
from regraft_service.ir.tensors import Array, Shape
from regraft_service.ir.waiting import keep_waiting
from regraft_service.runtime.environment import Environment
from regraft_service.runtime.shapes import infer_shapes
from regraft_service.transforms.cleanup import kernels

_FREE = -1


class StaticShapes:
    """Inferred on demand. Exact passes never change a tensor's shape, so a full one is kept."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._known: dict[Value, Shape] = {}

    def learn(self, values: Iterable[Value]) -> None:
        wanted = [
            value
            for value in dict.fromkeys(values)
            # A function is called with whatever shapes its callers have.
            if value.node.graph.function is None and not is_full(self.of(value))
        ]
        if wanted:
            doubtful = traversal.downstream(_hearsay(wanted[0].node.graph), controls=False)
            self._known |= infer_shapes([v for v in wanted if v.node not in doubtful], self._env)

    def of(self, value: Value) -> Shape:
        if constant := traversal.constant_of(value):
            return tensors.shape_of(constant.tensor)
        return self._known.get(value)


def is_full(shape: Shape) -> bool:
    return shape is not None and None not in shape


def _hearsay(graph: Graph) -> list[Node]:
    """The nodes whose inferred shapes are only claims, which nothing checks at run time."""
    loose = [n for n in graph.nodes("Assign") if not n.attr("validate_shape")]
    return [
        *graph.nodes(*ops.IFS, *ops.CASES, *ops.WHILES),
        *(node.inputs[0].node for node in loose),
    ]


def queries(edit: Editor, excludes: Callable[[Node], bool]) -> list[Node]:
    found = edit.nodes("Shape", "ShapeN", "Size", "Rank")
    return [node for node in found if not excludes(node) and not edit.is_fed(node)]


def answer(
    edit: Editor, nodes: Iterable[Node], shapes: StaticShapes, excludes: Callable[[Node], bool]
) -> None:
    """Fold each of `queries` whose answer is known, and slices that pick only known dimensions."""
    for node in nodes:
        for port, source in enumerate(list(node.inputs)):
            shape, asked = shapes.of(source), Value(node, port)
            if shape is None or (dtype := asked.dtype) is None:
                continue
            dims = [_FREE if size is None else size for size in shape]
            if math.prod(max(size, 1) for size in dims) > np.iinfo(dtype.numpy).max:
                continue
            if node.op == "Rank" or is_full(shape):
                known = {"Rank": len(dims), "Size": math.prod(dims)}.get(node.op, dims)
                _settle(edit, asked, np.array(known, dtype.numpy), list(node.inputs))
            elif node.op != "Size":
                for user in asked.users:
                    picked = _pick(user, asked, np.array(dims, dtype.numpy))
                    if picked is not None and not excludes(user) and not edit.is_fed(user):
                        edit.inherit_controls(user, [node])
                        _settle(edit, user.out, picked, [*node.inputs, *user.inputs[1:]])


def _pick(user: Node, asked: Value, dims: Array) -> Array | None:
    if user.op not in ("StridedSlice", "Slice", "GatherV2") or user.inputs[0] != asked:
        return None
    constants = [traversal.constant_of(value) for value in user.inputs[1:]]
    arrays = [c.array for c in constants if c and tensors.expanded_size(c.tensor) <= 512]
    picked = kernels.compute(user, [dims, *arrays]) if len(arrays) == len(constants) else None
    return None if picked is None or (picked == _FREE).any() else picked


def _settle(edit: Editor, value: Value, array: Array, dropped: list[Value]) -> None:
    node = value.node
    if node.op != "ShapeN":
        keep_waiting(edit, node, dropped)
        edit.make_constant(node, array)
    elif value.uses:
        made = edit.constant(array, near=node.graph, name=f"{node.name}/{value.port}")
        edit.inherit_controls(made.node, [node])
        keep_waiting(edit, made.node, dropped)
        edit.reroute(value, made)
    else:
        return
    edit.count("static shapes folded")
