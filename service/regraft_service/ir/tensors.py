"""TensorProtos to arrays and back, without copying large contents."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.framework.tensor_pb2 import TensorProto

from regraft_service.ir.dtypes import STRING, DType
from regraft_service.ir.weights import LARGE, Span, Weights

Array = NDArray[Any]
Shape = tuple[int | None, ...] | None
"""None for an unknown rank; a None inside for an unknown dimension."""

_ALIGNMENT = 64


def shape_of(tensor: TensorProto) -> tuple[int, ...]:
    return tuple([dim.size for dim in tensor.tensor_shape.dim])


def expanded_size(tensor: TensorProto) -> int:
    """The bytes that the tensor takes once decoded, which a few listed values can stand for."""
    dtype = DType(tensor.dtype)
    return math.prod(shape_of(tensor)) * (dtype.numpy.itemsize if dtype.is_data else 8)


def stored_size(tensor: TensorProto, weights: Weights) -> int:
    """About the bytes that the tensor takes in a file."""
    span = weights.find(tensor.tensor_content)
    return len(span) if span else tensor.ByteSize()


def decode(tensor: TensorProto, weights: Weights) -> Array:
    """The tensor's value. It is read-only, and may be a view of the model's file."""
    dtype, content = DType(tensor.dtype), tensor.tensor_content
    if content and dtype != STRING:
        span = weights.find(content)
        array = np.frombuffer(span.data if span else content, dtype.numpy)
        array = array.reshape(shape_of(tensor))
    elif content or dtype == STRING:
        # Only TensorFlow's own parser knows packed strings, and how listed ones are padded.
        whole = TensorProto()
        whole.CopyFrom(tensor)
        if span := weights.find(content):
            whole.tensor_content = bytes(span.data)
        parsed = tf.io.parse_tensor(whole.SerializeToString(), tf.string).numpy()
        array = np.array(parsed, object)
    else:
        array = _decode_listed(tensor, dtype)
    array.flags.writeable = False
    return array


def _decode_listed(tensor: TensorProto, dtype: DType) -> Array:
    """Listed values may be fewer than the shape holds: the last repeats, and none means zeros."""
    shape = shape_of(tensor)
    listed = next((v for f, v in tensor.ListFields() if f.name.endswith("_val")), ())
    count = min(len(listed) // (2 if dtype.is_complex else 1), math.prod(shape))
    if not count:
        return np.broadcast_to(np.zeros((), dtype.numpy), shape)
    flat = TensorProto()
    flat.CopyFrom(tensor)
    flat.tensor_shape.Clear()
    flat.tensor_shape.dim.add(size=len(listed) // (2 if dtype.is_complex else 1))
    values = tf.make_ndarray(flat)[:count]
    if count == 1:
        return np.broadcast_to(values.reshape(()), shape)
    rest = np.broadcast_to(values[-1:], (math.prod(shape) - count,))
    return np.concatenate([values, rest]).reshape(shape)


def encode(array: Array, weights: Weights, into: TensorProto) -> None:
    """Store `array`, which must not change afterwards."""
    into.Clear()
    into.dtype = dtype = DType.of(array.dtype)
    into.tensor_shape.SetInParent()
    for size in array.shape:
        into.tensor_shape.dim.add(size=size)
    if dtype == STRING:
        into.string_val.extend(s.encode() if isinstance(s, str) else bytes(s) for s in array.flat)
    elif array.size == 1 and not dtype.is_quantized:
        # Other readers of GraphDefs expect a scalar as a listed value, as TensorFlow writes it.
        into.CopyFrom(_single(array.tobytes(), dtype, array.shape))
    elif array.nbytes >= LARGE:
        into.tensor_content = weights.hold(Span(raw_bytes(array)))
    else:
        into.tensor_content = array.tobytes()


@lru_cache(maxsize=1024)
def _single(content: bytes, dtype: DType, shape: tuple[int, ...]) -> TensorProto:
    """TensorFlow is slow to make one, and a transform makes the same few again and again."""
    return tf.make_tensor_proto(np.frombuffer(content, dtype.numpy).reshape(shape))


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def aligned(array: Array) -> Array:
    """The same values where TensorFlow can use them without a copy of its own."""
    if array.dtype == object or (array.flags.c_contiguous and not array.ctypes.data % _ALIGNMENT):
        return array
    room = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def same_bits(a: Array, b: Array) -> bool:
    """Whether two arrays are the same in dtype, shape and every bit. A sample is tried first."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.dtype == object:
        return bool(np.array_equal(a, b))
    if a.nbytes <= LARGE:
        return a.tobytes() == b.tobytes()
    left, right = (np.frombuffer(raw_bytes(x), np.uint8) for x in (a, b))
    if left.ctypes.data == right.ctypes.data:
        return True
    whole = left.size // 8 * 8
    if left[whole:].tobytes() != right[whole:].tobytes():
        return False
    left, right = left[:whole].view(np.uint64), right[:whole].view(np.uint64)
    edges = [0, 32, *range(1 << 17, left.size, 1 << 17), left.size]
    return all((left[i:j] == right[i:j]).all() for i, j in itertools.pairwise(edges))


def fits(a: Shape, b: Shape) -> bool:
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(
        x is None or y is None or x == y for x, y in zip(a, b, strict=True)
    )


def merge(a: Shape, b: Shape) -> Shape:
    if a is None or b is None:
        return b if a is None else a
    return tuple(y if x is None else x for x, y in zip(a, b, strict=True))
