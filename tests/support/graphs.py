"""Building and looking at GraphDefs."""

from collections import Counter

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import control_flow_util


def graph_of(build, shape=(4,), dtype=tf.float32, v1_control_flow=False):
    """The graph that `build(x)` makes from the placeholder `x`."""
    was_v2 = control_flow_util.ENABLE_CONTROL_FLOW_V2
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = not v1_control_flow
    try:
        with tf.Graph().as_default() as graph:
            build(tf.placeholder(dtype, shape, name="x"))
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = was_v2
    return graph.as_graph_def()


def relu_graph():
    return graph_of(lambda x: tf.nn.relu(x, name="y"))


def weights(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def all_nodes(graph):
    """The nodes of the main graph and of every function."""
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def op_counts(graph):
    return Counter(node.op for node in all_nodes(graph))


def count(graph, op):
    return op_counts(graph)[op]


def node_named(graph, name):
    return next(node for node in all_nodes(graph) if node.name == name)
