"""How much faster `replace_matmul` makes one square layer, under stock TensorFlow."""

import time

import numpy as np
import tensorflow.compat.v1 as tf

from regraft_service.formats import graphdef, interface
from regraft_service.formats.model import Kind, Model
from regraft_service.pipeline import runner
from regraft_service.pipeline.context import Context

ALGORITHMS = {
    "dense": ["strassen", "strassen, levels=2", "auto"],
    "99% sparse": ["sparse, kernel=coo", "sparse, kernel=csr", "auto"],
    "low rank": ["low_rank", "auto"],
}


def make_weights(size: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((size, size), np.float32)
    return {
        "dense": dense,
        "99% sparse": dense * (rng.random((size, size)) < 0.01),
        "low rank": dense[:, : size // 8] @ dense[: size // 8],
    }


def make_layer(weights: np.ndarray, rows: int) -> tf.GraphDef:
    with tf.Graph().as_default() as graph:
        tf.matmul(tf.placeholder(tf.float32, [rows, len(weights)], name="x"), weights, name="y")
    return graph.as_graph_def()


def rewrite(graph: tf.GraphDef, algorithm: str) -> tuple[tf.GraphDef, list[str]]:
    """The rewritten graph, and what the step did."""
    model = Model("layer", Kind.GRAPH, graphdef.from_proto(graph))
    interface.bind(model, ["x"], ["y"])
    stages = runner.run(runner.plan(f"replace_matmul(algorithm={algorithm})"), Context(model))
    return graphdef.to_proto(model.module), [c for stage in stages for c in stage.journal.counts]


def compare(graphs: list[tf.GraphDef], x: np.ndarray, rounds: int) -> tuple[np.ndarray, float]:
    """The seconds of each round for two graphs that take turns, and the second's error."""
    sessions = [tf.Session(graph=tf.Graph()) for _ in graphs]
    for session, graph in zip(sessions, graphs, strict=True):
        with session.graph.as_default():
            tf.import_graph_def(graph, name="")
    want, got = (session.run("y:0", {"x:0": x}) for session in sessions)
    seconds = np.empty((rounds, len(sessions)))
    for turn, side in np.ndindex(seconds.shape):
        start = time.perf_counter()
        sessions[side].run("y:0", {"x:0": x})
        seconds[turn, side] = time.perf_counter() - start
    for session in sessions:
        session.close()
    return seconds, float(np.abs(got - want).max() / np.abs(want).max())


def run(size: int = 2048, rounds: int = 9) -> None:
    print(f"replace_matmul, on a product of two {size}x{size} matrices")
    x = np.random.default_rng(1).standard_normal((size, size), np.float32)
    for kind, weights in make_weights(size).items():
        before = make_layer(weights, size)
        for algorithm in ALGORITHMS[kind]:
            after, done = rewrite(before, algorithm)
            seconds, error = compare([before, after], x, rounds)
            old, new = np.median(seconds, axis=0)
            print(
                f"  {kind:11} {algorithm:19} {old * 1e3:7.1f} -> {new * 1e3:7.1f} ms  "
                f"{old / new:5.2f}x  error {error:.0e}  {', '.join(done) or 'left alone'}",
                flush=True,
            )
