"""Every node with its edges, and the dtype and shape of each tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from regraft.inspection import NodeInfo
from regraft_service.inspection.summary import tensor_info
from regraft_service.ir import attrs, ops, tensors
from regraft_service.ir.graph import ARG, RETURN, Module, Node, Value
from regraft_service.ir.tensors import Shape
from regraft_service.runtime.environment import Environment
from regraft_service.runtime.shapes import infer_shapes

_BOUNDARY_OPS = {ARG: "_Arg", RETURN: "_Retval"}


def all_values(module: Module) -> list[Value]:
    return [v for graph in module.graphs for node in (*graph.args, *graph) for v in node.outputs]


def shapes_of(values: Iterable[Value], env: Environment | None) -> dict[Value, Shape]:
    """Inferred, or else as the file recorded them. With no `env`, TensorFlow is not asked."""
    values = list(values)
    inferred = infer_shapes(values, env) if env else {}
    return {value: _best(inferred.get(value), value) for value in values}


def _best(inferred: Shape, value: Value) -> Shape:
    """Inside a function only the record knows the shapes of variables."""
    if inferred is not None and None not in inferred:
        return inferred
    recorded = _recorded(value)
    return tensors.merge(inferred, recorded) if tensors.fits(inferred, recorded) else inferred


def _recorded(value: Value) -> Shape:
    node = value.node
    if node.op in ops.FEEDABLE:
        return node.graph.module.declared_shape(node)
    listed = (
        node.proto.attr["_output_shapes"].list.shape if "_output_shapes" in node.proto.attr else ()
    )
    return attrs.decode_shape(listed[value.port]) if value.port < len(listed) else None


def describe_nodes(module: Module, shapes: Mapping[Value, Shape]) -> Iterator[NodeInfo]:
    for graph in module.graphs:
        suffix = f"@{graph.name}" if graph.name else ""
        for node in (*graph.args, *graph, *graph.returns):
            yield NodeInfo(
                name=_name(node),
                op=_BOUNDARY_OPS.get(node.op, node.op),
                function=graph.name,
                device=node.device,
                inputs=[value.name + suffix for value in node.inputs],
                outputs=[]
                if node.op == RETURN
                else [tensor_info(v, shapes.get(v)) for v in node.outputs],
                control_inputs=[control.label for control in node.controls],
                calls=[function.name for function in node.functions],
            )


def _name(node: Node) -> str:
    """A function's result may have the name of one of its nodes."""
    return f"return {node.label}" if node.op == RETURN else node.label
