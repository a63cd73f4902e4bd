import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf

from support import stock
from support.engine import apply, run_pipeline, save
from support.graphs import count, graph_of, weights
from support.gtt import gtt
from support.variable_models import X, exported, serve


@tf2.function
def halves(x):
    return tf2.tanh(x[:2]), tf2.exp(x[2:])


@tf2.function
def product(x):
    return tf2.multiply(*halves(x))


def calls(graph):
    return count(graph, "PartitionedCall") + count(graph, "StatefulPartitionedCall")


def test_inline_partitionedcall_agrees_with_gtt():
    before = graph_of(lambda x: tf.subtract(*halves(x), name="y"))
    ours, theirs = apply("inline_partitionedcall", before), gtt("inline_partitionedcall", before)
    assert {node.name for node in ours.node} == {node.name for node in theirs.node}
    stock.assert_same_outputs(theirs, ours)


def test_nested_calls_and_calls_in_a_loop_are_inlined():
    def build(x):
        looped = tf.while_loop(lambda i, t: i < 2, lambda i, t: (i + 1, t + product(x)), [0, x[:2]])
        tf.add(looped[1], product(-x), name="y")

    before = graph_of(build)
    after = apply("inline_functions", before)
    assert calls(after) == 0 and len(after.library.function) == 2
    stock.assert_same_outputs(before, after)


def test_a_glob_picks_the_functions():
    before = graph_of(lambda x: tf.identity(product(x), "y"))
    after = apply('inline_functions(functions="*halves*")', before)
    assert calls(after) == 1 and len(after.library.function) == 1
    stock.assert_same_outputs(before, after)


def test_an_inlined_saved_model_loads_both_ways_and_has_gradients(tmp_path):
    source, module = exported(tmp_path / "in", lambda m, x: product(m.w @ x), w=weights(4, 2))
    want = module.serve(X)["scores"]
    result = save(run_pipeline("inline_functions", source)[0], tmp_path / "out")
    stock.assert_close(want, serve(result, x=X)["scores"])
    loaded = tf2.saved_model.load(str(result))
    gradients = []
    for model in (module, loaded):
        with tf2.GradientTape() as tape:
            scores = model.serve(tf2.constant(X))["scores"]
        gradients.append(np.asarray(tape.gradient(scores, model.w)))
    stock.assert_close(*gradients)


@pytest.mark.parametrize("step", ["inline_functions", "expose(tensor=Neg@{})", "optimize"])
def test_an_assert_ahead_of_an_argument_that_the_body_ignores_still_fires(step):
    def build(x):
        with tf.control_dependencies([tf.Assert(x[0] > 0, [x])]):
            checked = tf.identity(x)
        tf.identity(tf2.function(lambda a, ignored: -a)(x, checked), name="y")

    before = graph_of(build)
    (called,) = (node.attr["f"].func.name for node in before.node if "f" in node.attr)
    after = apply(step.format(called), before, outputs=["y"])
    assert calls(after) == 0
    assert stock.run(after, feeds={"x": [1, 2, 3, 4]})[0].tolist() == [-1, -2, -3, -4]
    with pytest.raises(tf.errors.InvalidArgumentError, match="assertion failed"):
        stock.run(after, feeds={"x": [-1, 2, 3, 4]})


def test_control_results_come_in_the_same_order_in_every_process():
    before = graph_of(lambda x: tf.identity(tf2.function(lambda a: -a)(x), "y"))
    (function,) = before.library.function
    names = [f"check{index}" for index in range(9)]
    for name in names:
        function.node_def.add(name=name, op="NoOp")
        function.signature.control_output.append(name)
        function.control_ret[name] = name
    waits = [e for node in apply("inline_functions", before).node for e in node.input if "^" in e]
    assert [edge.rpartition("/")[2] for edge in waits] == names
