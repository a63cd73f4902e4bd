"""Swap one op type for another, and see that the difference is the one that was asked for."""

import tensorflow as tf

import regraft

relu = tf.function(tf.nn.relu).get_concrete_function(tf.TensorSpec([3], name="x"))

with regraft.local() as client:
    result = client.transform(relu, "replace_op(old=Relu, new=Elu)")

print(result.report)
print(result.function()([-1.0, 0.0, 2.0]).numpy().round(3))
