"""Keeping convolutions off oneDNN's reference kernel, which is hundreds of times slower.

On AVX2, TensorFlow takes that kernel for a batch of one, unless the filter is a Const.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from regraft_service.ir import tensors
from regraft_service.ir.constants import find_constant
from regraft_service.ir.dtypes import INT32
from regraft_service.ir.graph import Graph, Node
from regraft_service.ir.weights import Weights
from regraft_service.runtime import processor

SCOPE = "regraft_internal"
"""Of the nodes that are added to a graph in order to run it."""
_BATCH = f"{SCOPE}/batch_"
_SMALL_MODEL = 1 << 20


def is_slow_for_one_row(nodes: Iterable[Node], model_size: int) -> bool:
    """Whether a run as served, which nothing here may edit, would take seconds or more."""
    if model_size < _SMALL_MODEL or not processor.needs_constant_filters():
        return False
    return any(node.op == "Conv2D" and not find_constant(node.inputs[1]) for node in nodes)


def constant_filters(graph: Graph, kept: Collection[Node], cut: set[Node]) -> dict[Node, Node]:
    """For each convolution that can read its filter from a Const directly, that Const."""
    found = {n: find_constant(n.inputs[1]) for n in graph.nodes("Conv2D") if n in kept}
    return {
        node: constant.node
        for node, constant in found.items()
        if constant and not constant.control_deps
        if all(step in kept and step not in cut for step in constant.path)
    }


def pad_batch(proto: Any, siblings: Any, in_function: bool) -> None:
    """Give a Conv2D one more row, and let a slice that drops that row take its name.

    The new constants belong to no frame, so the graph must have no TF1 control flow.
    """
    name, ending = proto.name, ":output:0" * in_function

    def constant(role: str, values: list[Any]) -> str:
        node = siblings.add(name=f"{_BATCH}{role}/{name}", op="Const")
        node.attr["dtype"].type = INT32
        tensors.encode(np.array(values, np.int32), Weights(), node.attr["value"].tensor)
        return node.name + ending

    def add(op: str, name: str, inputs: list[str], index_attr: str) -> str:
        node = siblings.add(name=name, op=op, input=inputs)
        node.attr["T"].type, node.attr[index_attr].type = proto.attr["T"].type, INT32
        return name + ending

    paddings = constant("paddings", [[0, 1], [0, 0], [0, 0], [0, 0]])
    zero = siblings.add(name=f"{_BATCH}zero/{name}", op="Const")
    zero.attr["dtype"].type = zero.attr["value"].tensor.dtype = proto.attr["T"].type
    # Not Pad: oneDNN fuses that into the convolution, and forgets the batch's padding.
    inputs = [proto.input[0], paddings, zero.name + ending]
    proto.input[0] = add("PadV2", f"{_BATCH}pad/{name}", inputs, "Tpaddings")
    proto.name = f"{_BATCH}conv/{name}"
    proto.attr.pop("_output_shapes", None)
    bounds = [constant("begin", [0]), constant("end", [-1]), constant("strides", [1])]
    add("StridedSlice", name, [proto.name + ending, *bounds], "Index")


def with_own_names(text: str) -> str:
    """A message or a node's name from TensorFlow, with each padded convolution as it was called."""
    return re.sub(f"{_BATCH}(conv|pad)/", "", text)
