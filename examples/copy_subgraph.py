"""Copy square(add([1, 2], [3, 4])) from one graph into another, under a prefix."""

import tensorflow as tf

import regraft

with tf.Graph().as_default() as donor:
    tf.square(tf.add([1.0, 2.0], [3.0, 4.0], name="add"), name="square")
with tf.Graph().as_default() as host:
    tf.nn.relu(tf.compat.v1.placeholder(tf.float32, [2], name="x"), name="y")

with regraft.local() as client:
    step = "graft(donor=source, outputs=square, prefix=copied_subgraph)"
    result = client.transform(host, step, donors={"source": donor})

print(result.report.steps[0].name_map)
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    tf.import_graph_def(result.graph_def(), name="")
    print(session.run("copied_subgraph/square:0"))
