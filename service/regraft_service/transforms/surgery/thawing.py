"""Moving a frozen model's weights out of its graph, into a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from regraft_service.analysis.shapes import likely
from regraft_service.formats import meta_graph, thawed
from regraft_service.formats.model import Kind
from regraft_service.ir import op_traits, tensors, traversal
from regraft_service.ir.dtypes import DType
from regraft_service.ir.editor import Editor, refuse
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.journal import Promise
from regraft_service.ir.tensors import Shape
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform

_DECODERS = ("Dequantize", "Cast")


@dataclass(frozen=True)
class Thaw:
    minimum_size: int = 1024
    """Leave constants with fewer elements than this in the graph."""
    decode_at_load: bool = False
    """Decode compressed weights once, when the model loads, and not in every call. The files stay
    small, and the model is as fast as in float, and needs that much more memory."""


@transform(promise=Promise.EXACT)
def thaw(edit: Editor, args: Thaw, context: Context) -> None:
    """Turn large constants into checkpoint variables. The result is a SavedModel.

    It is the way back from `freeze`, and belongs at the end of a pipeline. Folded and quantized
    weights stay as they are, the model loads faster and in less memory, and it may exceed 2 GiB.
    Float layers on a CPU run slower than frozen ones: oneDNN caches only constant weights.
    """
    _wrap(edit, context, "thaw")
    weights = [node for node in edit.nodes("Const") if _can_thaw(edit, node, args.minimum_size)]
    if not weights:
        edit.warn(f"no constant of {args.minimum_size} elements or more became a variable")
        return
    decoders = dict.fromkeys(u for node in weights for u in node.users if u.op in _DECODERS)
    decoded = _decoded_weights(edit, context, decoders) if args.decode_at_load else {}
    if decoders and not args.decode_at_load:
        edit.note(
            "compressed weights are now decoded in every call, which saves memory and costs time; "
            "decode_at_load=true does it once"
        )
    arrays = {node: node.array for node in weights}
    variables = {_make_variable(edit, node): array for node, array in arrays.items()}
    thawed.add_checkpoint(edit, context.model, variables)
    edit.count("variables made", len(variables))
    if decoded:
        assigns = [_assign_to_variable(edit, node, shape) for node, shape in decoded.items()]
        thawed.add_local_variables(edit, context.model, assigns)
        edit.count("weights decoded at load", len(assigns))


@transform(promise=Promise.EXACT)
def wrap_saved_model(edit: Editor, args: NoArguments, context: Context) -> None:
    """Make a frozen graph a SavedModel with the signature `serving_default`, weights inside.

    It is what writing the result to a folder does, as a step, so that later steps can edit the
    signature.
    """
    edit.count("graphs wrapped", context.model.kind is not Kind.SAVED_MODEL)
    _wrap(edit, context, "wrap_saved_model")


def _wrap(edit: Editor, context: Context, step: str) -> None:
    model, module = context.model, edit.module
    if model.checkpoint or any(edit.nodes(*op_traits.VARIABLES)):
        raise refuse(
            f"the model has a checkpoint or variables already. Put `freeze` before `{step}`."
        )
    if not module.outputs:
        raise refuse("there is no output tensor to serve. Name one with --outputs.")
    if model.kind is not Kind.SAVED_MODEL:
        ends = [*module.inputs.values(), *module.outputs.values()]
        thawed.become_saved_model(edit, model, likely(ends, context.env))


def _can_thaw(edit: Editor, node: Node, minimum_size: int) -> bool:
    tensor = node.tensor
    size = int(np.prod(tensors.shape_of(tensor), dtype=object))
    # A splat takes no room in the graph, and all of its size in a checkpoint.
    is_splat = 2 * tensors.stored_size(tensor, edit.module.weights) < size
    if size < minimum_size or is_splat or edit.is_fed(node) or not node.attr("dtype").is_data:
        return False
    if node.graph.function is not None or edit.frames.of(node):
        edit.skip(node, "it is inside a function or a TF1 loop")
        return False
    return True


def _decoded_weights(edit: Editor, context: Context, decoders: Iterable[Node]) -> dict[Node, Shape]:
    """The last node of each weight's decoding: a Dequantize, or a Cast and its scale."""
    main = edit.module.main
    at_load = meta_graph.init_ops(context.model.meta)
    taken = traversal.upstream(main.by_name[meta_graph.node_name(name)] for name in at_load)

    def shape_of(node: Node, source: Value) -> Shape:
        """The weight's, if the node needs only `source` and constants that do not enlarge it."""
        others = [value.node for value in node.inputs if value != source]
        if edit.is_boundary(node) or node in taken or any(n.controls for n in (node, *others)):
            return None
        if any(other.op != "Const" or edit.is_fed(other) for other in others):
            return None
        shape = found.get(source.node) or tensors.shape_of(source.node.tensor)
        is_kept = all(tensors.absorbs(shape, tensors.shape_of(n.tensor)) for n in others)
        return shape if is_kept or node.op == "Dequantize" else None

    found: dict[Node, Shape] = {}
    for node in decoders:
        levels = node.inputs[0]
        if levels.node.op != "Const" or levels.node.controls or edit.is_fed(levels.node):
            continue
        if shape := shape_of(node, levels):
            found[node] = shape
            scale = next((user for user in node.users if user.op == "Mul"), None)
            if scale and edit.only_feeds(node, scale) and shape_of(scale, node.out):
                found[scale] = found.pop(node)
    return found


def _make_variable(edit: Editor, node: Node) -> Node:
    """Make the constant the read of a new variable, and return the read."""
    dtype = node.attr("dtype")
    handle = _add_handle(edit, node, dtype, tensors.shape_of(node.tensor))
    edit.rewrite(node, "ReadVariableOp", [handle], dtype=dtype)
    return node


def _assign_to_variable(edit: Editor, node: Node, shape: Shape) -> Node:
    """Have the node's users read a new variable, and return the op that gives it the value."""
    handle = _add_handle(edit, node, node.out.dtype, shape)
    read = edit.add("ReadVariableOp", [handle], near=node, dtype=node.out.dtype)
    edit.reroute(node.out, read.out)
    return edit.add("AssignVariableOp", [handle, node.out], near=handle.node)


def _add_handle(edit: Editor, node: Node, dtype: DType | None, shape: Shape) -> Value:
    handle = edit.add(
        "VarHandleOp", near=node, name=f"{node.name}/variable", dtype=dtype, shape=shape
    )
    edit.set_attr(handle, "shared_name", handle.name)
    return handle.out
