"""Reading a model's variables from its V1 or V2 checkpoint."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from regraft.errors import Reason, RegraftError
from regraft_service.formats.model import Model
from regraft_service.ir.graph import Node
from regraft_service.ir.tensors import Array


def path_of(model: Model) -> str | None:
    """What a restore op must be given: a V2 prefix, or a V1 file or pattern of shards."""
    if not model.checkpoint or model.root is None:
        return None
    prefix = model.checkpoint
    sharded = f"{prefix}.index" not in model.files and prefix not in model.files
    return f"{model.root / prefix}{'-?????-of-?????' if sharded else ''}"


def values_by_name(model: Model, variables: list[Node]) -> dict[Node, Array]:
    """The stored values of those variables that the checkpoint knows by their names."""
    path = path_of(model)
    if path is None or not variables:
        return {}
    try:
        reader = tf.compat.v1.train.NewCheckpointReader(path)
        keys = {
            node: key
            for node in variables
            for key in (node.attr("shared_name"), node.name)
            if key and reader.has_tensor(key)
        }
        return {node: np.asarray(reader.get_tensor(key)) for node, key in keys.items()}
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        detail = str(getattr(error, "message", error)).replace(f"{model.root}/", "")
        message = f"{model.name}: its checkpoint cannot be read: {detail[:300]}"
        raise RegraftError(Reason.BAD_MODEL, message) from None
