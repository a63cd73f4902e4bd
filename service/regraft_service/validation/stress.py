"""What the result does beyond the probes: on extreme inputs, and as users load and run it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

import numpy as np

from regraft.report import Latency, Verdict
from regraft_service.formats.model import Model
from regraft_service.ir import traversal
from regraft_service.runtime.environment import CannotRun, Environment, NotAllowed, TimedOut
from regraft_service.runtime.export import Export, Options
from regraft_service.runtime.importing import import_graph, translated_errors
from regraft_service.runtime.session import Session
from regraft_service.validation.comparison import Comparison
from regraft_service.validation.difference import numbers
from regraft_service.validation.findings import Finding
from regraft_service.validation.hints import Sample
from regraft_service.validation.sides import Side

_GRAPPLER_SECONDS = 120
_TIMING_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2.0, 9, 200


def overflows(comparison: Comparison) -> Iterator[str]:
    """Warnings of NaN or infinity that only the result gives, on large or tiny inputs."""
    prober, sample = comparison.prober, next(iter(comparison.samples.values()))
    keys = [
        k
        for k in prober.free
        if prober.domains[k].dtype.is_floating and not prober.domains[k].steers
    ]
    for what, low, high in (("large", 2, 4), ("tiny", -30, -8)) if keys else ():
        rng = np.random.default_rng(comparison.hints.seed)
        extreme = sample | {
            key: _rescaled(sample[key], 10 ** rng.uniform(low, high, sample[key].shape))
            for key in keys
        }
        try:
            got = comparison.fetch(comparison.after, extreme)
            broken = {
                w: ~np.isfinite(numbers(got[w.after])) for w in comparison.outputs if w.tolerance
            }
            if not any(mask.any() for mask in broken.values()):
                continue
            wanted = comparison.fetch(comparison.before, extreme)
        except CannotRun:
            continue
        for watch, mask in broken.items():
            want = numbers(wanted[watch.before])
            if want.shape == mask.shape and np.isfinite(want[mask]).any():
                yield (
                    f"on {what} inputs (1e{low} to 1e{high}), '{watch.name}' has NaN or infinity "
                    "in the result only"
                )


def _rescaled(array: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.asarray(np.where(numbers(array) < 0, -sizes, sizes), array.dtype)


def under_optimizers(comparison: Comparison) -> Finding | None:
    """Run the result once with TensorFlow's defaults, to see that it neither hangs nor fails."""
    sample, feed = next(iter(comparison.samples.values())), not comparison.hints.full_import
    # No timeout of TensorFlow's own can stop Grappler.
    after = comparison.after
    patience = _GRAPPLER_SECONDS + len(after.members) / 100 + 50 * after.slowest_run
    crash = "TensorFlow crashes when it runs the result with its default optimizers."
    comparison.will(Verdict.INVALID, crash, patience if feed else math.inf)
    try:
        _warm(comparison.after, sample, feed).close()
    except CannotRun as error:
        comparison.will(
            Verdict.UNVERIFIED,
            f"the result fails under TensorFlow's default optimizers ({error}), and the original "
            "crashes.",
        )
        if isinstance(error, NotAllowed) and not isinstance(error, TimedOut):
            return Finding(
                Verdict.UNVERIFIED,
                f"the result could not be tried under TensorFlow's default optimizers: {error}.",
            )
        try:
            _warm(comparison.before, sample, feed).close()
        except CannotRun:
            comparison.warnings.append(
                f"neither model runs under TensorFlow's default optimizers: {error}"
            )
            return None
        what = "hangs" if isinstance(error, TimedOut) else f"fails ({error})"
        return Finding(
            Verdict.INVALID,
            f"under TensorFlow's default optimizers the result {what}, and the original runs.",
        )
    return None


def _warm(side: Side, sample: Sample, feed_weights: bool) -> Session:
    session = side.open(optimizers=True, feed_weights=feed_weights)
    session.run(list(side.outputs.values()), side.feeds(sample))
    return session


def latency(comparison: Comparison) -> Latency | None:
    """Runs take turns, so that a change in the machine's load falls on both."""
    sample, sides = next(iter(comparison.samples.values())), (comparison.before, comparison.after)
    times: list[list[float]] = [[], []]
    try:
        # Constant weights are part of what TensorFlow optimizes, so they are imported here.
        with _warm(sides[0], sample, False) as before, _warm(sides[1], sample, False) as after:
            end = time.monotonic() + _TIMING_SECONDS
            while len(times[0]) < _FEWEST_RUNS or (
                time.monotonic() < end and len(times[0]) < _MOST_RUNS
            ):
                for side, session, record in zip(sides, (before, after), times, strict=True):
                    start = time.perf_counter()
                    session.run(list(side.outputs.values()), side.feeds(sample))
                    record.append(1000 * (time.perf_counter() - start))
    except CannotRun as error:
        comparison.warnings.append(f"latency was not measured: {error}")
        return None
    low, middle, high = np.percentile(times, [25, 50, 75], axis=1).tolist()
    return Latency(middle[0], middle[1], high[0] - low[0], high[1] - low[1], len(times[0]))


def load_problem(model: Model, env: Environment, whole: bool) -> str | None:
    """Why a stock import of the model would fail. Without `whole`, only colocation is checked."""
    graph = model.module.main
    for node in graph:
        for group in node.attr("_class") or () if "_class" in node.proto.attr else ():
            if group.startswith("loc:@") and group[5:] not in graph.by_name:
                return (
                    f"node '{node.name}' is colocated with '{group[5:]}', which is not in the graph"
                )
    # Shape inference can run kernels, so nodes that the policy forbids are left out.
    if not whole:
        return None
    verdicts = {op: env.policy.obstacle(list(nodes)) for op, nodes in graph.by_op.items()}
    left_out = traversal.downstream(graph.nodes_where(verdicts.get))
    try:
        with translated_errors():
            members = [node for node in graph if node not in left_out]
            import_graph(Export(graph, members, {}, Options(for_shapes=True)).serialize())
    except CannotRun as error:
        return str(error)
    return None
