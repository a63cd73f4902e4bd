"""Exact pipelines on random graphs. REGRAFT_TEST_GRAPHS sets how many graphs."""

import os

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from regraft_service.formats import graphdef
from support import stock
from support.engine import run_pipeline
from support.graphs import all_nodes, count
from support.random_graphs import random_graph

STEPS = [
    "fold_constants",
    "merge_duplicate_nodes",
    "remove_nodes(op=Identity, op=CheckNumerics)",
    "remove_nodes(op=IdentityN, op=StopGradient, op=Snapshot, max_inputs=3)",
    "fold_batch_norms",
    "fold_old_batch_norms",
    "inline_partitionedcall",
    "strip_unused_nodes",
    "sort_by_execution_order",
    "add_default_attributes",
    "optimize",
]
FAILED_ASSERT = "an Assert failed"


def results(graph, case, config):
    """For each sample, the outputs under stock TensorFlow."""
    if not (count(graph, "Assert") and graph.library.function):
        return run(graph, case, case.samples, config)
    # Lowering an If or While prunes it, and what it reads, which would decide if an Assert runs.
    whole = tf.GraphDef.FromString(graph.SerializeToString())
    for node in all_nodes(whole):
        node.attr.pop("_lower_using_switch_merge", None)
    return run(graph, case, case.samples[:-1], config) + run(whole, case, case.samples[-1:], config)


def run(graph, case, samples, config):
    found, names = [], {node.name for node in graph.node}
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        tf.import_graph_def(tf.GraphDef.FromString(graph.SerializeToString()), name="")
        for sample in samples:
            feeds = {f"{name}:0": value for name, value in sample.items() if name in names}
            try:
                found.append(session.run([stock.tensor_name(n) for n in case.outputs], feeds))
            except tf.errors.InvalidArgumentError as error:
                if "assertion failed" not in error.message:
                    raise
                found.append(FAILED_ASSERT)
    return found


def assert_same(wanted, found, pipeline):
    for want, got in zip(wanted, found, strict=True):
        assert (want is FAILED_ASSERT) == (got is FAILED_ASSERT), pipeline
        for a, b in zip(want, got, strict=True) if want is not FAILED_ASSERT else ():
            assert a.shape == b.shape, pipeline
            atol = 1e-4 * max(1, np.abs(a).max())
            np.testing.assert_allclose(b, a, rtol=0, atol=atol, equal_nan=False, err_msg=pipeline)


@pytest.mark.parametrize("seed", range(int(os.environ.get("REGRAFT_TEST_GRAPHS", "40"))))
def test_exact_pipelines_keep_the_outputs_and_optimize_is_idempotent(seed):
    case, rng = random_graph(seed), np.random.default_rng([seed, 1])
    ends = {"inputs": case.inputs, "outputs": case.outputs}
    try:
        wanted = results(case.graph, case, stock.session_config())
    except tf.errors.UnimplementedError as error:
        pytest.skip(f"stock TensorFlow cannot run the original: {error.message[:80]}")

    steps = list(rng.choice(STEPS, rng.integers(1, 4)))
    pipeline = " ".join(steps if seed % 2 else [*steps[1:], "optimize"])
    after = graphdef.to_proto(run_pipeline(pipeline, case.graph, **ends)[0].module)
    assert_same(wanted, results(after, case, stock.session_config()), pipeline)

    if pipeline.endswith("optimize"):
        _, (journal,) = run_pipeline("optimize", after, **ends)
        assert not journal.edits, f"after {pipeline}: {set(journal.touched.values())}"
    # Grappler makes some originals with an IdentityN in a TF1 loop run forever, as for seed 3180.
    if seed % 10 == 0 and not (count(case.graph, "IdentityN") and count(case.graph, "Enter")):
        # A graph can run with TensorFlow's optimizers off, and hang with them on.
        optimizing = tf.ConfigProto(operation_timeout_in_ms=60_000)
        assert_same(wanted[:2], results(after, case, optimizing)[:2], pipeline)
