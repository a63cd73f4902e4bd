"""Giving a frozen model what a SavedModel with variables has: a saver and a checkpoint."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.saver_pb2 import SaverDef
from tensorflow.python.eager import context

from regraft.errors import Reason, RegraftError
from regraft.layout import VARIABLES_PREFIX
from regraft_service.formats import meta_graph, writing
from regraft_service.formats.model import Kind, Model
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Array, Shape
from regraft_service.ir.weights import Span


def become_saved_model(edit: Editor, model: Model, shapes: dict[Value, Shape]) -> None:
    """Wrap a model without variables now, as writing it as a SavedModel would."""
    main = model.module.main
    if model.kind is not Kind.GRAPH:
        model.become_graph()
    model.wrapper = writing.wrapped(model, shapes)
    model.kind, model.is_text, model.signature = Kind.SAVED_MODEL, False, "serving_default"
    for proto in model.meta.graph_def.node:
        init = edit.add(proto.op, near=main, name=proto.name)
        for edge in proto.input:
            edit.add_control(init, main.by_name[meta_graph.node_name(edge)])
    model.meta.ClearField("graph_def")
    meta_graph.claim_names(model.meta, model.module)


def add_checkpoint(edit: Editor, model: Model, reads: Mapping[Node, Array]) -> None:
    """Save the value of each read's variable, and have the loaders restore it."""
    root = Path(tempfile.mkdtemp(prefix="thawed-"))
    others = {name: [Span(None, path)] for name, path in model.files.items()}
    writing.store(writing.Bundle(model.kind, "", files=others), root)
    _save(root / VARIABLES_PREFIX, {read.inputs[0].node.name: a for read, a in reads.items()})
    files = (path for path in sorted(root.rglob("*")) if path.is_file())
    model.files = {path.relative_to(root).as_posix(): path for path in files}
    model.root, model.checkpoint = root, VARIABLES_PREFIX
    # Snapshots share the wrapper, and must go on seeing it as it was.
    model.wrapper = copy.deepcopy(model.wrapper)
    _add_saver(edit, model, [read.inputs[0].node for read in reads])
    meta_graph.claim_names(model.meta, model.module)


def add_local_variables(edit: Editor, model: Model, assigns: Sequence[Node]) -> None:
    """Have the loaders run `assigns` after they restore the checkpoint. Call it after that."""
    main, meta = model.module.main, model.meta
    earlier = [main.by_name[meta_graph.node_name(name)] for name in meta_graph.init_ops(meta)]
    if meta_graph.registered_init_ops(meta):
        init = earlier[0]
    else:
        init = edit.add("NoOp", near=main, name="saved_model_init")
        edit.add_controls(init, earlier)
        meta.collection_def[meta_graph.MAIN_OP_COLLECTION].node_list.value.append(init.name)
    edit.add_controls(init, assigns)
    for assign in assigns:
        _list_variable(edit, model, "local_variables", assign)
    meta_graph.claim_names(meta, model.module)


def _list_variable(edit: Editor, model: Model, collection: str, assign: Node) -> Value:
    """Put the variable that `assign` sets in a collection, and return a read of it."""
    handle, value = assign.inputs
    read = edit.add("ReadVariableOp", [handle], near=handle.node, dtype=value.dtype).out
    listed = VariableDef(
        variable_name=handle.name,
        initializer_name=assign.name,
        snapshot_name=read.name,
        is_resource=True,
    )
    model.meta.collection_def[collection].bytes_list.value.append(listed.SerializeToString())
    return read


def _save(prefix: Path, arrays: Mapping[str, Array]) -> None:
    try:
        with context.eager_mode(), tf.device("CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=bytes(prefix),
                tensor_names=list(arrays),
                shape_and_slices=[""] * len(arrays),
                tensors=[tf.constant(array, tf.as_dtype(array.dtype)) for array in arrays.values()],
            )
    except tf.errors.ResourceExhaustedError:
        message = "the server has too little memory or disk space for the checkpoint."
        raise RegraftError(Reason.LIMIT_EXCEEDED, message) from None


def _add_saver(edit: Editor, model: Model, variables: list[Node]) -> None:
    main, dtypes = model.module.main, [variable.attr("dtype") for variable in variables]

    def text(name: str, value: object) -> Value:
        return edit.constant(np.array(value, object), near=main, name=f"save/{name}")

    path = edit.add(
        "PlaceholderWithDefault", [text("model", "model")], near=main, name="save/Const", shape=()
    )
    keys = [
        path.out,
        text("names", [v.name for v in variables]),
        text("slices", [""] * len(dtypes)),
    ]
    restore = edit.add("RestoreV2", keys, near=main, name="save/RestoreV2", dtypes=dtypes)
    restore_all, reads = edit.add("NoOp", near=main, name="save/restore_all"), []
    for variable, saved in zip(variables, restore.outputs, strict=True):
        assign = edit.add("AssignVariableOp", [variable.out, saved], near=variable)
        edit.add_control(restore_all, assign)
        reads.append(_list_variable(edit, model, "variables", assign))
    done = edit.add("Identity", [path.out], near=main, name="save/control_dependency")
    edit.add_control(done, edit.add("SaveV2", [*keys, *reads], near=main, name="save/SaveV2"))
    saver = SaverDef(
        filename_tensor_name=path.out.name,
        save_tensor_name=done.out.name,
        restore_op_name=restore_all.name,
        version=SaverDef.V2,
    )
    model.meta.saver_def.CopyFrom(saver)
