"""From a tf.function, or a tf.Graph, to an optimized GraphDef, and running what comes back."""

import tensorflow as tf

import regraft

scale = tf.Variable(4.0)


@tf.function(input_signature=[tf.TensorSpec([None], name="x")])
def model(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sqrt(scale) + 1


with tf.Graph().as_default() as graph:
    tf.add(tf.compat.v1.placeholder(tf.float32, [None], name="x") * tf.sqrt(4.0), 1, name="y")

with regraft.local() as client:
    for source in (model, graph):
        result = client.transform(source, "freeze optimize")
        print([node.op for node in result.graph_def().node], result.function()([1.0, 2.0]).numpy())
