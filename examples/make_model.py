"""Builds and freezes a small network, with samples beside it: make_model.py [OUT.pb]"""

import os
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # Or TensorFlow says that it is on.

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

SPANS = (1, 3), (0, 0.3), (0, 0.2), (0.5, 1.5)
"""Of a batch norm's scale, offset, mean and variance."""

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
model = keras.Sequential([keras.Input((96, 96, 3))], name="net")
convolutions = [keras.layers.Conv2D(32, 3, 2, "same")]
for width, stride in [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2)]:  # As in MobileNet.
    convolutions += [keras.layers.DepthwiseConv2D(3, stride, "same"), keras.layers.Conv2D(width, 1)]
for block, convolution in enumerate(convolutions, 1):
    norm = keras.layers.BatchNormalization(name=f"norm{block}")
    for layer in (convolution, norm, keras.layers.ReLU(name=f"act{block}")):
        model.add(layer)
    norm.set_weights([rng.uniform(*span, norm.gamma.shape) for span in SPANS])
model.add(keras.layers.GlobalAveragePooling2D(name="pool"))
model.add(keras.layers.Dense(10, "softmax", name="classes"))

function = tf.function(model).get_concrete_function(tf.TensorSpec([None, 96, 96, 3], name="image"))
out = Path(sys.argv[1] if len(sys.argv) > 1 else "out/model.pb")
out.parent.mkdir(parents=True, exist_ok=True)
out.write_bytes(
    convert_variables_to_constants_v2(function).graph.as_graph_def().SerializeToString()
)
samples = out.with_name("samples.npz")
np.savez(samples, image=rng.random((64, 96, 96, 3), np.float32))
print(f"Wrote {out} and {samples}")
