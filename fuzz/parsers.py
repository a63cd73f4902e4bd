"""Fuzzes a parser: python fuzz/parsers.py wire|pipeline|rules [libFuzzer flags].

Any exception but a RegraftError is a finding, and so is a graph that a round trip changes.
Needs `pip install atheris`.
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import atheris
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

with atheris.instrument_imports(include=["regraft_service", "lark"]):
    from regraft.errors import RegraftError
    from regraft_service.formats import graphdef, sniff, wire
    from regraft_service.ir import checks
    from regraft_service.ir.weights import Weights
    from regraft_service.limits import Limits
    from regraft_service.pipeline import registry, runner
    from regraft_service.rules import syntax

LIMITS = Limits(max_constant=1 << 20)
wire.LARGE = 32  # So that small inputs take the path of large weights.


def fuzz_wire(data: bytes) -> None:
    weights = Weights()
    message, is_text = sniff.parse(memoryview(data), weights, LIMITS)
    spliced = wire.join(wire.splice(message.SerializeToString(), message.DESCRIPTOR, weights))
    if not is_text:
        again, whole = (type(message).FromString(d) for d in (spliced, data))
        assert again.SerializeToString(deterministic=True) == whole.SerializeToString(
            deterministic=True
        )
    if isinstance(message, GraphDef):
        module = graphdef.to_module(message, weights, LIMITS)
        checks.check(module)
        for graph in module.graphs:
            graph.edited = True
        graphdef.to_proto(module)


def wire_seeds() -> list[bytes]:
    inner = tf.function(lambda x: tf.split(tf.nn.relu(x @ np.eye(4, dtype="f")), 2))
    outer = tf.function(lambda x: tf.cond(x[0, 0] > 0, lambda: inner(x)[1], lambda: x[:1]))
    graphs = [
        f.get_concrete_function(tf.TensorSpec([2, 4])).graph.as_graph_def() for f in (inner, outer)
    ]
    meta = tf.compat.v1.MetaGraphDef(graph_def=graphs[0])
    return [*(message.SerializeToString() for message in (*graphs, meta)), str(graphs[0]).encode()]


def pipeline_seeds() -> list[bytes]:
    def call(transform: registry.Transform) -> str:
        arguments = (f'{p.name}="{p.default_text or 1}"' for p in transform.parameters)
        return f"{transform.name}({', '.join(arguments)}) optimize # why\n"

    return [call(transform).encode() for transform in registry.transforms().values()]


def rule_seeds() -> list[bytes]:
    library = Path(syntax.__file__).parents[1].rglob("*.rules")
    return [f"{rule};".encode() for path in library for rule in path.read_text().split(";")]


TARGETS: dict[str, tuple[Callable[[bytes], object], Callable[[], list[bytes]]]] = {
    "wire": (fuzz_wire, wire_seeds),
    "pipeline": (lambda data: runner.plan(data.decode(errors="replace")), pipeline_seeds),
    "rules": (lambda data: syntax.parse(data.decode(errors="replace"), LIMITS), rule_seeds),
}


def main() -> None:
    target, seeds = TARGETS[sys.argv[1]]

    def once(data: bytes) -> None:
        with contextlib.suppress(RegraftError):
            target(data)

    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(seeds()):
            Path(corpus, str(index)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, "-timeout=20", *sys.argv[2:]], once)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
