"""A model at a glance."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from regraft.inspection import SignatureInfo, Summary, TensorInfo, WeightInfo
from regraft_service.formats import op_defs
from regraft_service.formats.model import Kind, Model
from regraft_service.ir import attrs, checks, ops, tensors
from regraft_service.ir.dtypes import DType
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Shape

_LARGEST, _MOST_PROBLEMS = 10, 20


def problems_of(model: Model) -> list[str]:
    return list(itertools.islice(checks.problems(model.module), _MOST_PROBLEMS))


def summarize(model: Model, shapes: Mapping[Value, Shape], problems: list[str]) -> Summary:
    module, meta = model.module, model.meta
    counts: Counter[str] = Counter()
    for graph in module.graphs:
        counts.update({op: len(nodes) for op, nodes in graph.by_op.items()})
    weights = [
        w for g in module.graphs for n in g.nodes("Const", *ops.VARIABLES) if (w := _weight(n))
    ]
    signatures = [_signature(name, model) for name in model.signatures]
    chosen = next((s for s in signatures if s.name == model.signature), None)

    def describe(values: Mapping[str, Value]) -> list[TensorInfo]:
        return [tensor_info(value, shapes.get(value)) for value in values.values()]

    metas = model.wrapper.meta_graphs if model.kind is Kind.SAVED_MODEL else []
    tag_sets = [",".join(sorted(m.meta_info_def.tags)) for m in metas]
    return Summary(
        model=model.name,
        kind=model.kind.value,
        inputs=chosen.inputs if chosen else describe(module.inputs),
        outputs=chosen.outputs if chosen else describe(module.outputs),
        signatures=signatures,
        tag_sets=[*tag_sets[model.meta_index :], *tag_sets[: model.meta_index]],
        nodes=len(module.main),
        function_nodes=module.node_count - len(module.main),
        op_counts=dict(counts),
        parameters=min(sum(count for _, count, _, _ in weights), 2**63),
        largest_weights=[
            WeightInfo(TensorInfo(node.label, node.attr("dtype").name, shape), min(size, 2**63))
            for size, _, node, shape in heapq.nlargest(_LARGEST, weights, key=lambda w: w[0])
        ],
        functions={name: len(body) for name, body in module.functions.items()},
        devices=sorted({node.device for graph in module.graphs for node in graph} - {""}),
        unknown_ops=sorted(
            op for op in counts if op not in module.functions and not op_defs.registered(op)
        ),
        producer=module.producer,
        tensorflow_version=meta.meta_info_def.tensorflow_version if meta is not None else "",
        problems=problems,
    )


def tensor_info(value: Value, shape: Shape) -> TensorInfo:
    function, dtype = value.node.graph.name, value.dtype
    return TensorInfo(
        f"{value.name}@{function}" if function else value.name, dtype.name if dtype else "", shape
    )


def _weight(node: Node) -> tuple[int, int, Node, Shape] | None:
    """Its bytes, its elements, itself and its shape. Shapes and indices are not weights."""
    dtype = node.attr("dtype")
    if not isinstance(dtype, DType) or not dtype.is_data:
        return None
    if node.op == "Const":
        if "value" not in node.proto.attr or not (
            dtype.is_floating or dtype.is_quantized or dtype.numpy.itemsize == 1
        ):
            return None
        shape = tensors.shape_of(node.tensor)
    else:
        shape = node.attr("shape")
    count = math.prod(size or 0 for size in shape) if shape is not None else 0
    return (count * dtype.numpy.itemsize, count, node, shape) if count > 0 else None


def _signature(name: str, model: Model) -> SignatureInfo:
    ends, stored = model.signatures[name], model.meta.signature_def[name]

    def describe(names: Mapping[str, str], infos: Mapping[str, Any]) -> list[TensorInfo]:
        described = []
        for key, tensor in names.items():
            info = infos.get(key)
            dtype = DType(info.dtype).base.name if info is not None and info.dtype else ""
            shape = (
                attrs.decode_shape(info.tensor_shape)
                if info is not None and info.HasField("tensor_shape")
                else None
            )
            described.append(TensorInfo(tensor, dtype, shape, key))
        return described

    return SignatureInfo(
        name, describe(ends.inputs, stored.inputs), describe(ends.outputs, stored.outputs)
    )
