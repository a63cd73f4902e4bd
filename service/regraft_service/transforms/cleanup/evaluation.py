"""The values and sizes of nodes that depend on constants alone."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import replace

from tensorflow.core.framework.graph_pb2 import GraphDef

from regraft_service.ir import tensors, traversal
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Module, Node, Value
from regraft_service.ir.tensors import Array
from regraft_service.runtime import session, shapes
from regraft_service.runtime.environment import CannotRun, Environment, NotAllowed
from regraft_service.transforms.cleanup import kernels

WORKING_ROOM = 16 << 20
"""The bytes that a tensor may take on the way to a result, beyond what the file itself holds."""


class Evaluation:
    """NumPy computes what it can at once. The rest is sized first, and run only if wanted."""

    def __init__(self, region: Iterable[Node], env: Environment) -> None:
        """`region` is in execution order, and reads only itself and constants."""
        # A GPU would round differently, and the result must not depend on the server's hardware.
        self._env = replace(env, device="cpu")
        self.values: dict[Value, Array] = {}
        self.failures: dict[Node, str] = {}
        self._shapes: dict[Value, tensors.Shape] = {}
        self._copies: dict[Node, Node] = {}
        remaining: dict[Node, None] = {}
        for node in region:
            if any(value.node in remaining for value in node.inputs):
                result = None
            else:
                result = kernels.compute(node, [self.value(value) for value in node.inputs])
            if result is None:
                remaining[node] = None
            else:
                self.values[node.out] = result
        if remaining:
            self._copy_aside(remaining)

    def value(self, value: Value) -> Array:
        if value not in self.values:
            self.values[value] = value.node.array
        return self.values[value]

    def shape(self, value: Value) -> tensors.Shape:
        if value.node.op == "Const":
            return tensors.shape_of(value.node.tensor)
        return self.values[value].shape if value in self.values else self._shapes.get(value)

    def size(self, value: Value) -> int | None:
        """The bytes that the tensor takes; None if only running it would tell."""
        if value in self.values:
            array = self.values[value]
            if array.dtype == object and array.nbytes <= WORKING_ROOM:
                return sum(len(item) + 2 for item in array.flat)
            return array.nbytes
        shape, dtype = self.shape(value), value.dtype
        if shape is None or None in shape or dtype is None:
            return None
        return math.prod(size or 0 for size in shape) * dtype.numpy.itemsize

    def run(self, wanted: Iterable[Value]) -> None:
        """Add `wanted` to `values`, in one run unless something fails."""
        batches = [[value for value in dict.fromkeys(wanted) if value not in self.values]]
        while batches:
            batch = [value for value in batches.pop() if value.node not in self.failures]
            try:
                results = session.evaluate([self._aside(value) for value in batch], self._env)
            except CannotRun as error:
                if isinstance(error, NotAllowed) and self._env.seconds_left < 1:
                    raise
                if len(batch) > 1:
                    batches += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
                else:
                    self.failures[batch[0].node] = str(error)
            else:
                self.values |= {v: _typed(results[self._aside(v)], v) for v in batch}

    def _aside(self, value: Value) -> Value:
        return Value(self._copies[value.node], value.port)

    def _copy_aside(self, nodes: Collection[Node]) -> None:
        """Copy the nodes to a graph of their own, free of control edges, branches and loops."""
        module = next(iter(nodes)).graph.module
        envelope = GraphDef(versions=module.envelope.versions)
        aside = Editor(Module(envelope, module.weights, module.find_op, module.limits))
        needed = list(traversal.upstream(nodes, controls=False))
        self._copies = aside.copy(needed, aside.module.main, "", {})
        for copy in self._copies.values():
            for control in list(copy.controls):
                aside.remove_control(copy, control)
        outputs = [value for node in nodes for value in node.outputs]
        inferred = shapes.infer_shapes(map(self._aside, outputs), self._env)
        self._shapes = {value: inferred[self._aside(value)] for value in outputs}


def _typed(array: Array, value: Value) -> Array:
    """A session returns a quantized tensor as plain integers."""
    dtype = value.dtype
    return array.view(dtype.numpy) if dtype is not None and dtype.is_quantized else array
