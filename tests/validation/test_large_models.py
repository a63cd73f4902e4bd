"""A model past 5,000 nodes is proved while TensorFlow optimizes it, and gets the same verdicts."""

import pytest
import tensorflow.compat.v1 as tf

from regraft_service.runtime.environment import Environment
from regraft_service.runtime.export import Options
from regraft_service.runtime.session import Session, _config
from support.engine import model_of
from support.graphs import graph_to_y, layer_norm, weights


def large(build, shape=(None, 3, 8)):
    """With enough nodes beside it, which the output does not need."""
    graph = graph_to_y(build, shape=shape)
    for index in range(5000):
        graph.node.add(name=f"idle_{index}", op="NoOp")
    return graph


def compare(client, before, after):
    return client.compare(before, after, inputs=["x"], outputs=["y"])


def test_a_proved_result_is_run_only_as_served(client):
    before, after, doing = large(lambda x: tf.tanh(tf.identity(x))), large(tf.tanh), []
    report = client.compare(before, after, outputs=["y"], progress=lambda e: doing.append(e.detail))
    assert (report.verdict, report.evidence, report.probes) == ("equivalent", "proved", 4)
    assert "waiting for TensorFlow's optimizers" in doing
    assert all("as served" in text for text in doing if text.startswith("running probe"))


def test_a_fault_that_no_probe_shows_is_not_passed(client):
    report = compare(client, large(tf.nn.relu), large(lambda x: tf.clip_by_value(x, 0.0, 9e4)))
    assert report.verdict == "diverged"


def test_a_result_that_only_the_optimizers_get_wrong_is_diverged(client):
    def norm(axis):
        gamma, beta = weights(8, seed=1), weights(8, seed=2)
        return large(lambda x: tf.sin(layer_norm(tf.tanh(x / 300), gamma, beta, axis)))

    report = compare(client, norm(-1), norm(2))
    assert report.verdict == "diverged" and "default optimizers" in report.reason


def test_a_crash_under_the_optimizers_is_still_traced_to_the_result(client):
    shape = (1,) * 12 + (4,)
    before = large(lambda x: x * (0.5 + 0.5 * tf.tanh(0.5 * x)), shape)
    report = compare(client, before, large(lambda x: x * tf.sigmoid(x), shape))
    assert report.verdict == "invalid" and "and the original runs" in report.reason


def test_a_run_uses_the_plan_that_was_made_ahead():
    kernel, x = weights(200, 200), weights(1, 200)
    model = model_of(graph_to_y(lambda x: x @ kernel, shape=(1, 200)))
    fed, fetched = (model.module.main.value(name) for name in ("x", "y"))
    with Session(model, [fetched], [fed], Environment(), Options(optimizers=True)) as session:
        session.plan([fetched, fed], [fed])
        planned = dict(session._callables)
        found, _ = session.run([fetched, fed], {fed: x})
        assert len(planned) == 1 and session._callables == planned
    assert abs(found - x @ kernel).max() < 1e-3


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_the_pass_that_a_served_run_leaves_out_changes_nothing_on_a_cpu(layout):
    def build(x):
        x = tf.nn.conv2d(x, weights(3, 3, 4, 4), 1, "SAME", data_format=layout)
        return tf.nn.max_pool(
            tf.nn.relu(tf.nn.bias_add(x, weights(4), layout)), 2, 1, "SAME", layout
        )

    def executed(config):
        with tf.Graph().as_default(), tf.Session(config=config) as session:
            tf.import_graph_def(graph_to_y(build, shape=(None, 4, 4, 4)), name="")
            options, found = tf.RunOptions(output_partition_graphs=True), tf.RunMetadata()
            session.run("y:0", {"x:0": weights(2, 4, 4, 4)}, options, found)
        return {node.name: node for node in found.partition_graphs[0].node}

    ours = _config(Environment(), Options(optimizers=True))
    assert ours.graph_options.rewrite_options.layout_optimizer
    served, default = executed(ours), executed(tf.ConfigProto(device_count={"GPU": 0}))
    assert served == default and len(served) > 3
