"""Let the server time other ways to compute a MatMul, and keep one only if it is faster."""

import numpy as np
import tensorflow as tf

import regraft

rng = np.random.default_rng(0)
weights = np.float32(rng.normal(size=(1024, 32)) @ rng.normal(size=(32, 1024)))  # Of rank 32.
with tf.Graph().as_default() as graph:
    tf.matmul(tf.compat.v1.placeholder(tf.float32, [256, 1024], name="x"), weights, name="y")

with regraft.local() as client:
    result = client.transform(graph, "replace_matmul(algorithm=auto)", latency=True)

print(result.report)
