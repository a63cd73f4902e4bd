"""`tune` through a real server. Only the choices are asserted, never a time."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf

from regraft import Client, RegraftError
from regraft_service import handoff
from regraft_service.runtime.samples import SampleSet
from support import stock
from support.graphs import graph_to_y, weights
from support.int8 import error, needs_vnni, normal
from support.models import run_with_v1_loader
from support.servers import serve

WIDTH = 256
ROWS = normal(48, WIDTH)


def network(is_delicate=False):
    """If delicate, the layer `middle` gives a small difference of two large sums."""

    def build(x):
        for seed, name in enumerate(["first", "middle", "last"]):
            kernel = weights(WIDTH, WIDTH, seed=seed) / 16
            if is_delicate and name == "middle":
                large = 300 * weights(WIDTH, WIDTH, seed=9) / 16
                x, kernel = tf.concat([x, x], 1), np.concatenate([kernel + large, -large])
            x = tf.nn.relu(tf.nn.bias_add(tf.matmul(x, kernel, name=name), weights(WIDTH) / 9))
        return x

    return graph_to_y(build, shape=(None, WIDTH))


class Classifier(tf.Module):
    def __init__(self):
        self.kernels = [tf.Variable(weights(WIDTH, n, seed=n) / 16) for n in (WIDTH, 50)]

    @tf.function(input_signature=[tf.TensorSpec([None, WIDTH], name="rows")])
    def __call__(self, rows):
        return {"logits": tf.nn.relu(rows @ self.kernels[0]) @ self.kernels[1]}


@pytest.fixture(scope="module")
def tuned(client):
    return client.tune(network(is_delicate=True), feeds={"x": ROWS}, goal="size")


def test_a_layer_that_breaks_the_budget_stays_in_float_and_the_others_do_not(tuned):
    report, after = tuned.report, tuned.graph_def()
    assert report.verdict == "approximate" and report.goal == "size"
    assert [node.name for node in after.node if node.op == "MatMul"].count("middle") == 1
    assert 0.6 < report.bytes_after / report.bytes_before < 0.66
    assert error(network(is_delicate=True), after, normal(64, WIDTH, seed=7)) < 0.05
    assert any("past the budget" in found.problem for found in report.candidates)


def test_the_verdict_is_on_the_samples_that_calibration_did_not_see(tuned):
    (found,) = tuned.report.accuracy
    seen = SampleSet.with_shapes([{"x": ROWS}], {"x": (None, WIDTH)}).one_in(2)
    want = error(network(is_delicate=True), tuned.graph_def(), np.delete(ROWS, seen, 0))
    assert found.samples == 24 and found.relative_l2 == pytest.approx(want, rel=1e-3)


def test_the_pipeline_makes_the_same_bytes_again(client, tuned):
    again = client.transform(network(is_delicate=True), tuned.report.pipeline, feeds={"x": ROWS})
    assert again.to_bytes() == tuned.to_bytes()


@needs_vnni
def test_the_report_and_the_model_say_what_it_needs(client, tuned):
    needs = tuned.report.requirements
    assert "avx512_vnni" in needs[0] and "_QuantizedMatMul" in needs[1]
    assert "far slower" in str(tuned.report)
    (stored,) = stock.run(tuned.graph_def(), ["regraft_requirements"], {})
    assert [line.decode() for line in stored] == needs == client.inspect(tuned).summary.requirements


def test_a_saved_model_keeps_its_signature_and_keys_under_both_loaders(cli, tmp_path):
    model, source, out = Classifier(), tmp_path / "model", tmp_path / "small"
    tf.saved_model.save(model, str(source), {"classify": model.__call__})
    np.savez(samples := tmp_path / "rows.npz", rows=ROWS)
    flags = ["--goal", "size", "--portable", "--min-agreement", "0.8", "--samples", samples]
    done = cli("tune", source, "-o", out, *flags, "--report", tmp_path / "report.json")
    assert done.returncode == 0 and "of 24 top-1 answers kept" in done.stdout, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["requirements"] == [] and report["bytes_after"] < 0.35 * report["bytes_before"]
    served = tf.saved_model.load(str(out)).signatures["classify"]
    want, got = model(ROWS)["logits"].numpy(), served(rows=tf.constant(ROWS))["logits"].numpy()
    assert np.linalg.norm(want - got) < 0.02 * np.linalg.norm(want)
    np.testing.assert_allclose(run_with_v1_loader(out, "classify", rows=ROWS), got, atol=1e-4)


def test_candidates_are_timed_with_the_kernels_that_tensorflow_takes_here(tmp_path, monkeypatch):
    """A channels-first convolution runs on a CPU only if oneDNN is on."""
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    script = """if True:
        import tensorflow as tf
        convolve = tf.function(lambda x: tf.nn.conv2d(x, x, 1, "SAME", "NCHW"))
        convolve(tf.ones([2, 2, 2, 2]))"""
    is_on = not subprocess.run([sys.executable, "-c", script], capture_output=True).returncode
    kernel = weights(1, 1, 2, 2)
    graph = graph_to_y(lambda x: tf.nn.conv2d(x, kernel, 1, "SAME", "NCHW"), shape=(None, 2, 3, 3))
    with serve(tmp_path, "--workers=1") as server, Client(server.address) as client:
        report = client.tune(graph, feeds={"x": weights(8, 2, 3, 3)}).report
        saved = client.tune(Classifier()).report
    assert report.verdict == "equivalent" and report.probes
    assert ("the original could not be timed" not in report.choice) == is_on
    assert any("frozen" in found.name for found in saved.candidates) == is_on


def test_without_samples_it_stays_exact_and_says_what_they_would_allow(client):
    report = client.tune(network(), batch=3, threads=2).report
    assert report.verdict == "equivalent" and "real samples" in report.choice
    assert (report.latency.batch, report.latency.threads) == (3, 2)
    assert not report.pipeline or report.latency.after_ms < report.latency.before_ms


def test_a_budget_that_nothing_keeps_gives_an_exact_model_and_the_reason(client):
    report = client.tune(network(), feeds={"x": ROWS}, goal="size", tolerance=1e-4).report
    assert report.verdict == "equivalent" and "past the budget" in report.choice


def test_when_the_time_is_up_the_best_so_far_is_returned(client):
    result = client.tune(network(), feeds={"x": ROWS}, goal="size", time_limit=1e-3)
    assert result.report.verdict == "equivalent" and "time limit" in result.report.choice
    assert [found.name for found in result.report.candidates] == ["the original"]
    assert result.graph_def() == network()


def test_a_candidate_that_crashes_costs_only_itself(client, server):
    events = []

    def crash_the_exact_candidate(event):
        if event.detail.endswith("timing a candidate: exact") and event.detail not in events:
            time.sleep(0.1)
            for worker in server.workers():
                with contextlib.suppress(psutil.Error):
                    if (Path(worker.cwd()).parent / handoff.TRIALS).exists():
                        worker.send_signal(signal.SIGSEGV)
        events.append(event.detail)

    # At a large batch, timing a candidate lasts long enough to be hit.
    report = client.tune(
        network(), feeds={"x": ROWS}, goal="size", batch=2048, progress=crash_the_exact_candidate
    ).report
    crashed = [found.pipeline for found in report.candidates if "crashes" in found.problem]
    assert crashed == ["freeze optimize fuse_layers"] and report.verdict == "approximate"
    assert any(detail.startswith("best so far 0.2") for detail in events)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"goal": "speed"}, "goal must be latency or size"),
        ({"batch": 0}, "batch must be a whole number"),
        ({"threads": 5000}, "threads may be up to"),
        ({"time_limit": -1}, "time_limit must be"),
        ({"feeds": {"z": ROWS}}, "there is no input 'z'"),
        ({"feeds": {"x": ROWS[:, :7]}}, "48,7. does not fit"),
        ({"feeds": {"x": ROWS}, "min_agreement": 0.9}, "give min_cosine"),
    ],
)
def test_a_bad_argument_is_named(client, arguments, words):
    with pytest.raises(RegraftError, match=words):
        client.tune(
            graph_to_y(lambda x: tf.nn.l2_normalize(x, 1), shape=(None, WIDTH)), **arguments
        )
