"""The benchmark's models: frozen graphs from `x` to `Identity`, with seeded random weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2


def _frozen(model: Any, shape: list[int], dtype: str = "float32") -> Any:
    function = tf.function(model).get_concrete_function(tf.TensorSpec(shape, dtype, "x"))
    return convert_variables_to_constants_v2(function).graph.as_graph_def()


def encoder(blocks: int = 12, width: int = 768, words: int = 30_522) -> Any:
    """A transformer of BERT-base's size: 435 MB, on 128 tokens."""
    layers = keras.layers
    tokens = keras.Input((128,), 1, "int32")
    state = layers.Embedding(words, width)(tokens)
    for _ in range(blocks):
        attended = layers.MultiHeadAttention(width // 64, 64)(state, state)
        state = layers.LayerNormalization()(state + attended)
        widened = layers.Dense(4 * width, "gelu")(state)
        state = layers.LayerNormalization()(state + layers.Dense(width)(widened))
    return _frozen(keras.Model(tokens, state), [1, 128], "int32")


def resnet50() -> Any:
    model, rng = (
        keras.applications.ResNet50(weights=None, classifier_activation=None),
        np.random.default_rng(0),
    )
    for norm in (n for n in model.layers if isinstance(n, keras.layers.BatchNormalization)):
        gain, shift, mean, variance = rng.uniform(0.5, 1.0, (4, *norm.gamma.shape))
        norm.set_weights([gain, shift - 0.7, mean - 0.7, variance + 0.3])
    return _frozen(model, [1, 224, 224, 3])


def layers(count: int, width: int = 16) -> Any:
    """`count` dense layers of six nodes each, in columns of 25 whose results are summed."""
    graph, rng = (
        tf.compat.v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION}),
        np.random.default_rng(0),
    )
    single = {"type": tf.float32.as_datatype_enum}

    def node(op: str, *inputs: str, name: str = "", **attrs: Any) -> str:
        attrs["T" if inputs else "dtype"] = single
        return graph.node.add(
            name=name or f"{op}_{len(graph.node)}", op=op, input=inputs, attr=attrs
        ).name

    def weight(*shape: int) -> str:
        return node(
            "Const",
            value={
                "tensor": tf.make_tensor_proto(rng.normal(0, 1.3 / width**0.5, shape), tf.float32)
            },
        )

    node("Placeholder", name="x", shape={"shape": tf.TensorShape([1, width]).as_proto()})
    ends = []
    for index in range(count):
        product = node("MatMul", ends.pop() if index % 25 else "x", weight(width, width))
        ends.append(node("Identity", node("Relu", node("AddV2", product, weight(width)))))
    node("Identity", node("AddN", *ends, N={"i": len(ends)}), name="Identity")
    return graph


MODELS: dict[str, Callable[[], Any]] = {
    "encoder": encoder,
    "resnet50": resnet50,
    "100k_nodes": lambda: layers(16_667),
    "10k_nodes": lambda: layers(1_667),
    "400_mb": lambda: layers(25, 2000),
    "40_mb": lambda: layers(25, 632),
    "tiny": lambda: layers(2),
}


def build(name: str, path: Path) -> None:
    keras.utils.set_random_seed(0)
    staged = path.with_suffix(".partial")
    staged.write_bytes(MODELS[name]().SerializeToString())
    staged.rename(path)
