"""The verdict is about the result under TensorFlow's default optimizers."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from regraft_service.runtime import processor
from regraft_service.validation.testing.model_runner import ModelRunner
from support import stock, validating
from support.graphs import graph_to_y, layer_norm, weights

GAMMA, BETA = weights(8, seed=1), weights(8, seed=2)
# With the axis counted from the front, oneDNN fuses the norm and gives it an epsilon of 0.001.
BREAK_THE_NORM = "rule front: Mean(x, [-1], keep_dims=true) => Mean(x, [2], keep_dims=true);"


def encoder(axis, end=tf.identity, beta=BETA):
    def build(x):
        for layer in range(3):
            x = tf.tanh(x @ weights(8, 8, seed=layer) / 3)
        x = layer_norm(tf.tanh(x / 30), GAMMA, beta, axis)
        for layer in range(3):
            x = tf.sin(x @ weights(8, 8, seed=layer) / 3)
        return end(x)

    return graph_to_y(build, shape=(None, 3, 8))


def swish(sigmoid):
    """oneDNN fuses x * sigmoid(x), and aborts on a tensor with this many axes."""
    return graph_to_y(lambda x: x * sigmoid(x), shape=(1,) * 12 + (4,))


def unfused_sigmoid(x):
    return 0.5 + 0.5 * tf.tanh(0.5 * x)


@pytest.mark.parametrize("full_import", [False, True])
def test_a_result_that_only_the_optimizers_get_wrong_is_diverged_at_its_node(client, full_import):
    pipeline = "fold_constants apply_rules sort_by_execution_order"
    result = client.transform(
        encoder(-1), pipeline, rules=BREAK_THE_NORM, full_import=full_import, check=False
    )
    report, found = result.report, result.report.divergence
    assert report.verdict == "diverged" and "default optimizers" in report.reason
    assert (found.node, found.step) == ("norm/add_1", "apply_rules")
    (want,) = stock.run(encoder(-1), feeds=found.sample, optimizers=True)
    (got,) = stock.run(result.graph_def(), feeds=found.sample, optimizers=True)
    assert np.abs(want - got).max() / np.abs(want).max() == pytest.approx(found.error, rel=1e-2)


def test_the_optimizers_error_shows_behind_an_argmax_that_hides_it(client):
    def pick(x):
        return tf.argmax(x + np.float32([5] + [0] * 7), -1)

    assert client.compare(encoder(-1, pick), encoder(2, pick)).verdict == "diverged"


def test_a_step_that_changes_the_model_is_still_checked_as_served(client):
    rules = BREAK_THE_NORM + "rule other changes: Sin(x) => Cos(x);"
    report = client.transform(encoder(-1), "apply_rules", rules=rules, check=False).report
    assert report.verdict == "diverged" and "default optimizers" in report.reason


def test_expected_outputs_are_met_as_served_where_the_original_cannot_run(client):
    original, feeds = encoder(2), {"x": weights(2, 3, 8)}
    expected = {"y": stock.run(original, feeds=feeds)[0]}
    next(node for node in original.node if node.op == "Sin").op = "VendorSin"
    rules = "rule ours: VendorSin(x, ...) => Sin(x);"
    result = client.transform(
        original, "apply_rules", rules=rules, feeds=feeds, expected=expected, check=False
    )
    assert result.report.verdict == "diverged"


def test_an_original_that_the_optimizers_break_alike_gets_a_warning(client):
    report = client.transform(encoder(2), "sort_by_execution_order fold_constants").report
    assert report.verdict == "equivalent"
    assert any("the original too" in warning for warning in report.warnings)


def test_a_fault_of_the_original_does_not_excuse_another_in_the_result(client):
    def two_norms(second):
        def build(x):
            return layer_norm(x, GAMMA, BETA) + layer_norm(tf.tanh(x / 300), BETA, GAMMA, second)

        return graph_to_y(build, shape=(None, 3, 8))

    assert client.compare(two_norms(-1), two_norms(2)).verdict == "diverged"


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_batch_of_one_is_not_served_where_its_convolution_would_take_minutes(
    monkeypatch, tmp_path, is_slow
):
    def build(x):
        return tf.nn.conv2d(x, weights(1, 1, 600, 500) * tf.reduce_max(x), 1, "SAME")

    def recording(self, fetches, sample, trace=False):
        batches.update(len(x) for x in sample.values() if self.options.optimizers)
        return run(self, fetches, sample, trace)

    graph, batches, run = graph_to_y(build, shape=(None, 1, 1, 600)), set(), ModelRunner.run
    monkeypatch.setattr(processor, "needs_constant_filters", lambda: is_slow)
    monkeypatch.setattr(ModelRunner, "run", recording)
    (source := tmp_path / "graph.pb").write_bytes(graph.SerializeToString())
    assert validating.transform("optimize", source, tmp_path / "out")[1].verdict == "equivalent"
    assert batches == ({2, 3} if is_slow else {1, 2, 3})


def test_a_result_that_fails_under_the_optimizers_is_invalid(client):
    wide = BETA.reshape(1, 8)
    report = client.compare(encoder(-1, beta=wide), encoder(2, beta=wide))
    assert report.verdict == "invalid" and "offset must be 1D" in report.reason


def test_a_crash_under_the_optimizers_is_the_results_only_if_the_original_runs(client):
    report = client.compare(swish(unfused_sigmoid), swish(tf.sigmoid))
    assert report.verdict == "invalid" and "and the original runs" in report.reason
    assert report.checks


def test_a_crash_that_the_original_has_too_gets_a_warning(client):
    report = client.transform(swish(tf.sigmoid), "optimize").report
    assert report.verdict == "equivalent"
    assert any("neither model runs" in warning for warning in report.warnings)
