"""Keeping a MetaGraph's signatures in step with a change to the model's interface."""

from __future__ import annotations

import copy

from regraft_service.formats.model import Model
from regraft_service.ir import attrs
from regraft_service.ir.graph import Value
from regraft_service.ir.tensors import Shape


def has_objects(model: Model) -> bool:
    """Whether `tf.saved_model.load` builds the model from its functions, not its main graph."""
    return model.meta is not None and model.meta.HasField("object_graph_def")


def remove_input(model: Model, value: Value) -> list[str]:
    """Take the tensor out of every signature's inputs, and return those signatures' names."""
    _own_wrapper(model)
    changed = []
    for name, signature in sorted(model.meta.signature_def.items()):
        inputs = signature.inputs
        for key in [k for k in inputs if value.name in (inputs[k].name, f"{inputs[k].name}:0")]:
            del inputs[key]
            changed.append(name)
    now = model.signatures
    model.other_scopes = {name: now[name] for name in model.other_scopes}
    return changed


def add_output(model: Model, key: str, value: Value, shape: Shape) -> None:
    """Make the tensor an output of the chosen signature."""
    _own_wrapper(model)
    info = model.meta.signature_def[model.signature].outputs[key]
    info.name, info.dtype = value.name, value.dtype.base if value.dtype else 0
    attrs.encode_shape(shape, info.tensor_shape)
    model.module.held.add(value.node)


def _own_wrapper(model: Model) -> None:
    # Snapshots share the wrapper, and must go on seeing it as it was.
    model.wrapper = copy.deepcopy(model.wrapper)
