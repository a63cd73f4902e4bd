"""List the connections of a SavedModel, inside its functions too."""

import tempfile

import tensorflow as tf

import regraft


class Layer(tf.Module):
    def __init__(self) -> None:
        self.kernel = tf.Variable(tf.ones([4, 2]))

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x")])
    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(x @ self.kernel)


with tempfile.TemporaryDirectory() as folder, regraft.local() as client:
    tf.saved_model.save(Layer(), folder)
    inspection = client.inspect(folder)

(product,) = inspection.select(op="MatMul").nodes
for name, node in inspection.downstream(product).connections.items():
    print(f"{node['op']} {name}\n  reads {node['inputs']}\n  feeds {node['consumers']}")
