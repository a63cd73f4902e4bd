"""The GraphDef that TensorFlow is given: only what a run needs, with large weights left out.

One unknown op stops an import even when nothing needs it, and importing a large constant costs
several copies of it, where feeding it costs none.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef

from regraft_service.formats import graphdef, nodes, wire
from regraft_service.ir import attrs, op_traits, tensors, traversal
from regraft_service.ir.dtypes import STRING, DType
from regraft_service.ir.graph import Graph, Node, Value
from regraft_service.ir.tensors import Shape
from regraft_service.runtime import convolutions, processor
from regraft_service.runtime.convolutions import SCOPE
from regraft_service.runtime.policy import ASSET_READERS, CHECKPOINT_READERS

_FEED_FROM = 64 << 10


@dataclass(frozen=True)
class Options:
    lenient: bool = False
    """Drop recorded shapes and devices, which may be stale in a graph that is otherwise sound."""
    optimizers: bool = False
    """Run under TensorFlow's default optimizers, as a user will."""
    feed_weights: bool = True
    threads: int = 0
    """The threads of a run, if not all. Only a worker with `own_threads` can limit an op's."""
    for_shapes: bool = False
    """The graph will not run, so that any large constant can go."""
    seeds: Mapping[str, int] = field(default_factory=dict)
    """By node label, for random ops that have no seed of their own."""
    checkpoint: str | None = None
    assets: str | None = None


class Export:
    def __init__(
        self,
        graph: Graph,
        members: Collection[Node],
        cuts: Mapping[Value, Shape],
        options: Options,
    ) -> None:
        """`members` are the nodes to keep; each of `cuts` gets a placeholder in its stead."""
        self.module, self.options = graph.module, options
        self.proto = GraphDef()
        self.proto.versions.CopyFrom(graph.module.envelope.versions)
        self.weights: list[Node] = []
        """The constants that became placeholders, and must be fed."""
        self._stand_ins: dict[Value, str] = {}
        self._has_slow_convolutions = processor.needs_constant_filters() and not options.for_shapes
        kept = dict.fromkeys(members)
        for value, shape in cuts.items():
            if value.node.op in op_traits.PLACEHOLDERS and shape is None:
                kept[value.node] = None
            elif value.dtype is not None:
                self._stand_ins[value] = self.add_placeholder(value.dtype, shape)
        self._add_nodes(graph, kept)
        self._add_library(traversal.called_functions(kept))

    def name(self, value: Value) -> str:
        """What to call the tensor when feeding or fetching it."""
        return f"{self._stand_ins[value]}:0" if value in self._stand_ins else value.name

    def add_placeholder(self, dtype: DType, shape: Shape) -> str:
        proto = self.proto.node.add(name=f"{SCOPE}/feed_{len(self.proto.node)}")
        _make_placeholder(proto, dtype, shape)
        return proto.name

    def add_assignment(self, variable: Node) -> tuple[str, str]:
        """The names of a new op that sets a variable, and of the tensor that it takes."""
        dtype = variable.attr("dtype")
        source = self.add_placeholder(dtype, None)
        proto = self.proto.node.add(name=f"{source}/assign", input=[variable.name, source])
        if variable.op == "VarHandleOp":
            proto.op, proto.attr["dtype"].type = "AssignVariableOp", dtype
        else:
            proto.op, proto.attr["T"].type, proto.attr["validate_shape"].b = "Assign", dtype, False
        return proto.name, f"{source}:0"

    def serialize(self) -> bytes:
        skeleton = self.proto.SerializeToString()
        return wire.join(wire.splice(skeleton, GraphDef.DESCRIPTOR, self.module.weights))

    def _add_nodes(self, graph: Graph, kept: dict[Node, None]) -> None:
        first = len(self.proto.node)
        # TensorFlow's importer needs no order, but the file's own is what a user would import.
        members = [node for node in graph if node in kept]
        self.proto.node.extend([node.proto for node in members])
        rewired = {user for value in self._stand_ins for user in value.users}

        def spell(value: Value) -> str:
            return self._stand_ins.get(value) or nodes.main_graph_spelling(value)

        in_function, lenient = graph.function is not None, self.options.lenient
        filters, cut = dict[Node, Node](), {value.node for value in self._stand_ins}
        if self._has_slow_convolutions:
            filters = convolutions.constant_filters(graph, kept, cut)
        imported, slow = set(filters.values()), self._slow_convolutions(graph)
        for node, proto in zip(members, self.proto.node[first:], strict=True):
            if node.stale or in_function or node in rewired or node.controls:
                nodes.refresh(node, spell, into=proto)
                if lost := [f"^{c.name}" for c in node.controls if c not in kept]:
                    proto.input[:] = [edge for edge in proto.input if edge not in lost]
            if lenient or "_class" in proto.attr:
                self._loosen(proto)
            if node in filters and not self.options.optimizers:
                proto.input[1] = spell(filters[node].out)
            elif node in slow:
                convolutions.pad_batch(proto, self.proto.node, in_function=False)
            if node.op == "Const":
                self._hold_back(node, proto, node in imported)
            elif node.op in _PATCHED:
                self._patch(node, proto, self.proto.node)

    def _slow_convolutions(self, graph: Graph) -> set[Node]:
        """Those to pad, unless their filters are constants. A run as served is left as it is."""
        if self.options.optimizers or not self._has_slow_convolutions:
            return set()
        return set() if graph.has(*op_traits.V1_CONTROL_FLOW) else set(graph.nodes("Conv2D"))

    def _loosen(self, proto: Any) -> None:
        # The node that it names may be pruned, and placement does not change a value.
        proto.attr.pop("_class", None)
        if self.options.lenient:
            proto.attr.pop("_output_shapes", None)
            proto.device = ""

    def _hold_back(self, node: Node, proto: Any, is_imported: bool) -> None:
        tensor = proto.attr["value"].tensor
        if 0 < (stored := len(tensor.tensor_content)) != 24 and stored < _FEED_FROM:
            return
        size, dtype = tensors.expanded_size(tensor), DType(tensor.dtype)
        if size < _FEED_FROM:
            return
        if not self.options.for_shapes:
            self.module.limits.check("max_constant", size, f"constant '{node.label}' expands to")
            # A constant fed inside a TF1 cond would wake the dead branch.
            feedable = dtype.is_floating or dtype.is_integer
            # The optimizers fuse an op with its bias or scale only if that is a constant.
            is_vector = self.options.optimizers and len(tensor.tensor_shape.dim) < 2
            is_imported |= is_vector or not self.options.feed_weights
            if node.controls or not feedable or is_imported:
                return
        self.weights.append(node)
        _make_placeholder(proto, dtype, tensors.shape_of(tensor))

    def _patch(self, node: Node, proto: Any, siblings: Any) -> None:
        options, in_function = self.options, siblings is not self.proto.node
        if node.op in op_traits.RANDOM:
            if not (node.attr("seed") or node.attr("seed2")):
                proto.attr["seed"].i, proto.attr["seed2"].i = 1, options.seeds.get(node.label, 1)
        elif node.op in op_traits.WHILES and not (options.optimizers or options.for_shapes):
            # The While kernel overflows the stack in a long loop, unless it is lowered as in TF2.
            proto.attr["_lower_using_switch_merge"].b = True
        elif node.op in CHECKPOINT_READERS and options.checkpoint:
            path = siblings.add(name=f"{SCOPE}/path_{len(siblings)}", op="Const")
            path.attr["dtype"].type = path.attr["value"].tensor.dtype = STRING
            path.attr["value"].tensor.string_val.append(options.checkpoint.encode())
            proto.input[0] = path.name + (":output:0" if in_function else "")
        elif node.op in ASSET_READERS and options.assets:
            # Whatever path the graph computes, only its last part is used, inside assets/.
            slot = ASSET_READERS[node.op]
            path = siblings.add(name=f"{SCOPE}/path_{len(siblings)}", op="StaticRegexReplace")
            path.input.append(proto.input[slot])
            path.attr["pattern"].s, path.attr["replace_global"].b = rb"^(\C*/)?", False
            path.attr["rewrite"].s = f"{options.assets}/".replace("\\", "\\\\").encode()
            proto.input[slot] = path.name + (":output:0" if in_function else "")

    def _add_library(self, called: Collection[Graph]) -> None:
        if not called:
            return
        library = self.proto.library
        library.ParseFromString(graphdef.serialize_library(self.module, called))
        names = {function.name for function in called}
        library.gradient.extend(
            g
            for g in self.module.envelope.library.gradient
            if g.function_name in names and g.gradient_func in names
        )
        del library.function[len(called) :]
        for body, proto in zip(called, library.function, strict=True):
            slow = self._slow_convolutions(body)
            for node_def in list(proto.node_def):
                node = body.by_name[node_def.name]
                self._loosen(node_def)
                if node.op in _PATCHED:
                    self._patch(node, node_def, proto.node_def)
                elif node in slow and node.inputs[1].node.op != "Const":
                    convolutions.pad_batch(node_def, proto.node_def, in_function=True)
                elif node.op == "Const" and not self.options.for_shapes:
                    size, subject = tensors.expanded_size(node.tensor), f"constant '{node.label}'"
                    self.module.limits.check("max_constant", size, f"{subject} expands to")


_PATCHED = op_traits.RANDOM | op_traits.WHILES | CHECKPOINT_READERS | set(ASSET_READERS)


def _make_placeholder(proto: Any, dtype: DType, shape: Shape) -> None:
    proto.op = "Placeholder"
    proto.ClearField("attr")
    proto.attr["dtype"].type = dtype.base
    attrs.encode_shape(shape, proto.attr["shape"].shape)
