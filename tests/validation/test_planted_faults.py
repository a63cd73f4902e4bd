"""Random graphs after `optimize`, as they are and with one fault planted.

REGRAFT_TEST_GRAPHS sets how many graphs; `make faults` runs 5,000.
"""

import itertools
import os
from collections import Counter

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from regraft.errors import RegraftError
from support import faults, stock, validating
from support.graphs import graph_to_y, node_named
from support.random_graphs import WIDTH, random_graph

COUNT, CHUNK = int(os.environ.get("REGRAFT_TEST_GRAPHS", "40")), 2500
SCALES = (1, 1, 1e-6, 1e-3, 0.1, 10, 1e3, 1e5)


def wide_search(case, rng):
    """Each setting of the flags, at every scale, and at several sizes if the size is free."""
    batch = next(n for n in case.graph.node if n.name == "x").attr["shape"].shape.dim[0].size
    tensors = [name for name in case.inputs if name not in ("p", "q", "ok")]
    for (p, q, ok), scale in itertools.product(itertools.product([True, False], repeat=3), SCALES):
        shape = batch if batch > 0 else rng.choice([1, 2, 3, 4, 17]), WIDTH
        yield {name: rng.normal(0, scale, shape) for name in tensors} | {"p": p, "q": q, "ok": ok}


def outputs(graph, case, samples):
    """For each sample, what stock TensorFlow gives; None where it fails."""
    names, fetches = {node.name for node in graph.node}, list(map(stock.tensor_name, case.outputs))
    with tf.Graph().as_default(), tf.Session(config=stock.session_config()) as session:
        tf.import_graph_def(tf.GraphDef.FromString(graph.SerializeToString()), name="")
        for sample in samples:
            try:
                yield session.run(fetches, {f"{k}:0": v for k, v in sample.items() if k in names})
            except tf.errors.OpError:
                yield None


def stock_agrees(case, clean, faulty, rng):
    """Wherever the original is finite, the faulty graph is as near to it as rounding allows."""
    samples = list(wide_search(case, rng))
    runs = [list(outputs(graph, case, samples)) for graph in (case.graph, clean, faulty)]
    nudged = [
        {k: v if k in ("p", "q", "ok") else v * (1 + 2e-7) for k, v in s.items()} for s in samples
    ]
    for want, near, got, moved in zip(*runs, outputs(case.graph, case, nudged), strict=True):
        if want is None or not all(np.isfinite(array).all() for array in want):
            continue
        if got is None:
            return False
        for a, b, c, d in zip(want, near or want, got, moved or want, strict=True):
            noise = max(np.abs(a - other).max(initial=0) for other in (b, d))
            allowed = 4 * noise + 1e-5 * np.abs(a).max(initial=0)
            if a.shape != c.shape or not np.abs(a - c).max(initial=0) <= allowed:
                return False
    return True


def fate_of_fault(client, case, clean, seed):
    ends, rng = (case.inputs, case.outputs), np.random.default_rng([seed, 2])
    faulty, kind, node = faults.plant(clean, rng)
    try:
        # With no samples or tolerance given, only a closed proof leads to `equivalent`.
        is_passed = validating.prove(case.graph, faulty, *ends).open is None
        if is_passed:
            report = client.compare(case.graph, faulty, inputs=ends[0], outputs=ends[1])
            is_passed = report.verdict == "equivalent"
    except RegraftError:
        is_passed = False
    if is_passed:
        assert stock_agrees(case, clean, faulty, rng), f"seed {seed}: {kind} at '{node}' passed"
    return kind, "harmless" if is_passed else "caught"


@pytest.mark.parametrize("first", range(0, COUNT, CHUNK))
def test_clean_results_are_equivalent_and_faulty_ones_are_not(client, first):
    seeds, fates, missed = range(first, min(first + CHUNK, COUNT)), Counter(), {}
    for seed in seeds:
        case = random_graph(seed)
        clean = validating.optimized(case.graph, case.inputs, case.outputs)
        # Through a server, which outlives a graph that hangs under TensorFlow's optimizers.
        report = client.compare(case.graph, clean, inputs=case.inputs, outputs=case.outputs)
        if report.verdict != "equivalent":
            missed[seed] = f"{report.verdict}: {report.reason}"
        fates[fate_of_fault(client, case, clean, seed)] += 1
    print(f"{len(seeds) - len(missed)} of {len(seeds)} clean results are equivalent", missed, fates)
    assert len(missed) <= len(seeds) / 100, missed
    assert {kind for kind, fate in fates if fate == "caught"} == {
        edit.__name__.strip("_") for _, edit in faults.KINDS
    }


def test_the_search_sees_a_planted_fault():
    case, rng = random_graph(0), np.random.default_rng(0)
    clean = validating.optimized(case.graph, case.inputs, case.outputs)
    faulty = tf.GraphDef.FromString(clean.SerializeToString())
    next(node for node in faulty.node if node.name == "y").op = "Sub"
    assert stock_agrees(case, clean, clean, rng)
    assert not stock_agrees(case, clean, faulty, rng)


def test_a_constant_that_is_left_outside_its_loop_is_not_proved():
    def count(x):
        return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, -y), [0, x])[1]

    before, after = (graph_to_y(count, v1_control_flow=True) for _ in range(2))
    del node_named(after, "while/add/y").input[:]
    assert "inside and outside a loop" in validating.prove(before, after).open.reason
    waiting = graph_to_y(count, v1_control_flow=True)
    node_named(waiting, "while/Neg").input.append("^x")
    assert "inside and outside a loop" in validating.prove(before, waiting).open.reason
