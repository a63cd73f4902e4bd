"""TensorFlow's own graph optimizer, run on part of a main graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf import config_pb2, meta_graph_pb2
from tensorflow.python.grappler import tf_optimizer

from regraft_service.formats import graphdef, nodes, wire
from regraft_service.ir import attrs, traversal
from regraft_service.ir.graph import Module, Node, Value
from regraft_service.runtime.environment import CannotRun, Environment, NotAllowed
from regraft_service.runtime.export import SCOPE
from regraft_service.runtime.importing import import_graph, translated_errors

_LARGEST_PROTO = (1 << 31) - 1


class Optimized(NamedTuple):
    module: Module
    stand_ins: dict[str, Value]
    """The placeholders in `module` that stand for tensors of the original, by name."""


def optimize(
    module: Module,
    members: Collection[Node],
    cuts: Collection[Value],
    keep: Collection[Node],
    optimizers: Sequence[str],
    env: Environment,
) -> Optimized:
    """What Grappler makes of `members`. It sees `cuts` as inputs, and preserves `keep`."""
    # Its constant folding and its shape inference both execute kernels.
    if obstacle := env.policy.obstacle(members):
        raise NotAllowed(obstacle)
    names = {value: f"{SCOPE}/cut_{index}" for index, value in enumerate(cuts)}
    data = _serialize(module, members, names)
    import_graph(data)  # Grappler aborts the process on faults that the importer reports.
    meta = meta_graph_pb2.MetaGraphDef()
    meta.graph_def.ParseFromString(data)
    meta.collection_def["train_op"].node_list.value.extend(node.name for node in keep)
    with translated_errors():
        result = tf_optimizer.OptimizeGraph(_config(optimizers, env), meta)
    if result is None:
        raise CannotRun("Grappler gave no graph")
    stand_ins = {name: value for value, name in names.items()}
    return Optimized(graphdef.from_proto(result, module.limits), stand_ins)


def _serialize(module: Module, members: Collection[Node], cuts: dict[Value, str]) -> bytes:
    proto = GraphDef(versions=module.envelope.versions)
    for value, name in cuts.items():
        if value.dtype is None:
            raise CannotRun(f"the dtype of '{value.name}' is unknown")
        stand_in = proto.node.add(name=name, op="Placeholder")
        stand_in.attr["dtype"].type = value.dtype.base
        declared = value.node.attr("shape") if value.node.op == "PlaceholderWithDefault" else None
        attrs.encode_shape(declared, stand_in.attr["shape"].shape)
    for node in (node for node in module.main if node in members):
        copy = proto.node.add()
        copy.CopyFrom(node.proto)
        nodes.refresh(node, lambda v: cuts.get(v) or nodes.main_graph_spelling(v), into=copy)
        # Grappler would trust a stale shape, and the node that `_class` names may be left out.
        copy.attr.pop("_output_shapes", None)
        copy.attr.pop("_class", None)
        for key, default in node.signature.defaults.items() if node.signature else ():
            if key not in copy.attr:
                copy.attr[key].CopyFrom(default)
    called = traversal.called_functions(members)
    proto.library.MergeFromString(graphdef.serialize_library(module, called))
    spans = wire.splice(proto.SerializeToString(), GraphDef.DESCRIPTOR, module.weights)
    if sum(map(len, spans)) > _LARGEST_PROTO:
        raise CannotRun("Grappler takes no graph of more than 2 GiB")
    return wire.join(spans)


def _config(optimizers: Sequence[str], env: Environment) -> config_pb2.ConfigProto:
    config = config_pb2.ConfigProto()
    # For this executor alone, If and While are not lowered to Switch and Merge.
    config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
    options = config.graph_options.rewrite_options
    options.optimizers.extend(optimizers)
    options.min_graph_nodes = -1
    options.fail_on_optimizer_errors = True
    options.experimental_disable_compressed_tensor_optimization = True
    options.meta_optimizer_timeout_ms = max(int(env.seconds_left * 1000), 1)
    return config
