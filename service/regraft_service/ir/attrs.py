"""AttrValues to plain Python values and back.

| Attr type | Python value |
|---|---|
| string, int, float, bool | `str`, `int`, `float`, `bool` |
| type | `DType` |
| shape | `Shape` |
| tensor | an array |
| func | the function's name |
| list(...) | a list of those |
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto

from regraft_service.ir import tensors
from regraft_service.ir.dtypes import DType
from regraft_service.ir.tensors import Shape
from regraft_service.ir.weights import Weights

_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}


@dataclass(frozen=True)
class Deferred:
    """In a generic function, an attr whose value each caller supplies."""

    name: str


def decode(attr: AttrValue, weights: Weights) -> Any:
    field = attr.WhichOneof("value")
    if field == "list":
        return [
            _decode_one(f.name, item, weights)
            for f, items in attr.list.ListFields()
            for item in items
        ]
    return _decode_one(field, getattr(attr, field), weights) if field else []


def _decode_one(field: str, raw: Any, weights: Weights) -> Any:
    if field == "type":
        return DType(raw)
    if field == "s":
        return raw.decode("utf-8", "surrogateescape")
    if field == "shape":
        return decode_shape(raw)
    if field == "tensor":
        return tensors.decode(raw, weights)
    if field == "func":
        return raw.name
    return Deferred(raw) if field == "placeholder" else raw


def decode_shape(shape: TensorShapeProto) -> Shape:
    return None if shape.unknown_rank else tuple(d.size if d.size >= 0 else None for d in shape.dim)


def encode_shape(shape: Shape, into: TensorShapeProto) -> None:
    into.SetInParent()
    into.unknown_rank = shape is None
    for size in shape or ():
        into.dim.add(size=-1 if size is None else size)


def encode(value: Any, kind: str | None, weights: Weights, into: AttrValue) -> None:
    """Store `value` as an attr of type `kind`, which is guessed from the value if None."""
    if isinstance(value, AttrValue):
        into.CopyFrom(value)
        return
    into.Clear()
    if isinstance(value, Deferred):
        into.placeholder = value.name
        return
    kind = kind or _guess_kind(value)
    if kind.startswith("list("):
        into.list.SetInParent()
        kind = kind[5:-1]
        items = getattr(into.list, _FIELDS.get(kind, kind))
        for item in value:
            if kind in ("shape", "tensor", "func"):
                _fill(kind, item, weights, items.add())
            else:
                items.append(_scalar(kind, item))
    elif kind in ("shape", "tensor", "func"):
        _fill(kind, value, weights, getattr(into, kind))
    else:
        setattr(into, _FIELDS.get(kind, kind), _scalar(kind, value))


def _fill(kind: str, value: Any, weights: Weights, into: Any) -> None:
    if kind == "shape":
        encode_shape(value, into)
    elif kind == "tensor":
        tensors.encode(np.asarray(value), weights, into)
    else:
        into.name = value


def _scalar(kind: str, value: Any) -> Any:
    if kind == "string":
        return value if isinstance(value, bytes) else str.encode(value, "utf-8", "surrogateescape")
    if kind == "type":
        return int(DType.of(value))
    return {"int": int, "float": float, "bool": bool}[kind](value)


def _guess_kind(value: Any) -> str:
    if isinstance(value, list):
        return f"list({_guess_kind(value[0]) if value else 'int'})"
    kinds: list[tuple[Any, str]] = [
        (DType, "type"),
        ((bool, np.bool_), "bool"),
        ((int, np.integer), "int"),
        ((float, np.floating), "float"),
        ((str, bytes), "string"),
        (np.ndarray, "tensor"),
        ((tuple, type(None)), "shape"),
    ]
    return next(kind for types, kind in kinds if isinstance(value, types))
