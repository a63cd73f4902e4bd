"""The ops that this TensorFlow knows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from tensorflow.core.framework.op_def_pb2 import OpDef, OpList
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.framework import op_def_registry

from regraft_service.ir.ops import Signature


@cache
def registered(op: str) -> Signature | None:
    op_def = op_def_registry.get(op)
    return None if op_def is None else Signature(op_def)


def registered_names() -> list[str]:
    buffer = pywrap_tf_session.TF_GetAllOpList()
    try:
        return [op.name for op in OpList.FromString(pywrap_tf_session.TF_GetBuffer(buffer)).op]
    finally:
        pywrap_tf_session.TF_DeleteBuffer(buffer)


def finder(declared: Iterable[OpDef] = ()) -> Callable[[str], Signature | None]:
    """A look-up that falls back on the definitions that a model carries for its own ops."""
    own = {op.name: op for op in declared}
    return lambda op: registered(op) or (Signature(own[op]) if op in own else None)
