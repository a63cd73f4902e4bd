"""GraphDef messages to modules and back. What no step touched comes back as it came."""

from __future__ import annotations

from collections.abc import Callable, Collection

from tensorflow.core.framework.graph_pb2 import GraphDef

from regraft_service.formats import functions, nodes, op_defs, wire
from regraft_service.ir.graph import Graph, Module
from regraft_service.ir.ops import Signature
from regraft_service.ir.weights import Weights
from regraft_service.limits import Limits

_NODE_TAG, _LIBRARY_TAG, _FUNCTION_TAG = 0x0A, 0x12, 0x0A


def to_module(
    proto: GraphDef,
    weights: Weights | None = None,
    limits: Limits | None = None,
    find_op: Callable[[str], Signature | None] = op_defs.registered,
) -> Module:
    """Build a module that takes over `proto`, which is left without its nodes and functions."""
    limits = limits or Limits()
    bodies = list(proto.library.function)
    count = len(proto.node) + sum(len(body.node_def) for body in bodies)
    limits.check("max_nodes", count, "the model has")
    node_defs = list(proto.node)
    proto.ClearField("node")
    if bodies:
        proto.library.ClearField("function")
    module = Module(proto, weights or Weights(), find_op, limits)
    for body in bodies:
        # Some exporters write a function twice; TensorFlow accepts that, and uses the first.
        graph = Graph(module, body)
        if module.functions.setdefault(graph.name, graph) is not graph:
            module.repeated_functions.append(body)
    nodes.add_nodes(module.main, node_defs)
    nodes.link(module.main, nodes.main_graph_edge)
    for function in module.functions.values():
        functions.read_body(function)
    return module


def serialize(module: Module) -> bytes:
    """The module as a GraphDef in which tokens still stand for large contents."""
    parts: list[bytes] = []
    header = wire.header
    for node in nodes.file_order(module.main):
        if node.stale:
            nodes.refresh(node, nodes.main_graph_spelling)
        data = node.proto.SerializeToString(deterministic=True)
        parts += (header(_NODE_TAG, len(data)), data)
    if library := serialize_library(module, module.functions.values()):
        parts += (header(_LIBRARY_TAG, len(library)), library)
    parts.append(module.envelope.SerializeToString(deterministic=True))
    return b"".join(parts)


def serialize_library(module: Module, bodies: Collection[Graph]) -> bytes:
    protos = [functions.to_function_def(body) for body in bodies]
    untouched = {body.name for body in bodies if not body.edited}
    protos += [f for f in module.repeated_functions if f.signature.name in untouched]
    encoded = [proto.SerializeToString(deterministic=True) for proto in protos]
    return b"".join(wire.header(_FUNCTION_TAG, len(data)) + data for data in encoded)


def to_proto(module: Module) -> GraphDef:
    """A complete GraphDef, with a copy of every weight."""
    spans = wire.splice(serialize(module), GraphDef.DESCRIPTOR, module.weights)
    return GraphDef.FromString(wire.join(spans))


def from_proto(proto: GraphDef, limits: Limits | None = None) -> Module:
    """A module with the contents of a complete GraphDef, which is left as it is."""
    weights = Weights()
    skeleton = wire.lift(memoryview(proto.SerializeToString()), GraphDef.DESCRIPTOR, weights)
    return to_module(GraphDef.FromString(skeleton), weights, limits)
