"""Replace an op that TensorFlow does not know by stock ops, and check it against known outputs."""

import tensorflow as tf

import regraft

with tf.Graph().as_default() as graph:
    tf.compat.v1.placeholder(tf.float32, [2, 2], name="x")
model = graph.as_graph_def()
node = model.node.add(name="y", op="L1Norm", input=["x"])
node.attr["T"].type = tf.float32.as_datatype_enum
node.attr["axis"].list.i.extend([0, 1])

with regraft.local() as client:
    result = client.transform(
        model,
        "apply_rules(expect=1)",
        rules="rule l1: L1Norm(x, axis=$a) => Sum(Abs(x), $a);",
        # The original cannot run, so without these the verdict would be `unverified`.
        feeds=[{"x": [[1, -2], [3, -4]]}, {"x": [[0, 0], [-0.5, 0]]}],
        expected=[{"y": 10}, {"y": 0.5}],
    )

print(result.report)
