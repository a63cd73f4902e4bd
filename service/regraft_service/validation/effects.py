"""What a run leaves in the variables, which other signatures and later runs would read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from regraft.report import Divergence, Verdict
from regraft_service.ir import ops, traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Array
from regraft_service.runtime.environment import CannotRun
from regraft_service.validation import stored
from regraft_service.validation.blame import Culprit, name_culprit
from regraft_service.validation.difference import difference, rounding
from regraft_service.validation.findings import Finding
from regraft_service.validation.hints import Sample, replayable
from regraft_service.validation.matching import Match
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import CLEARLY, Watch

_Run = tuple[list[Array], list[Array], list[Array]]
"""The variables as loaded, the outputs of the first run, and the variables after the last."""


def check(
    match: Match, outputs: Sequence[Watch], samples: Iterable[Sample], tolerance: float | None
) -> Finding | None:
    """A divergence in a variable that both models have. One that is gone has no reader left."""
    before, after = match.before, match.after
    if not (before.keeps_state or after.keeps_state) or not (match.rewritten or match.replaced):
        return None
    pairs = [
        (old, new)
        for new in after.graph.nodes(*sorted(ops.VARIABLES))
        if (old := match.old.get(new)) and old.op in ops.VARIABLES
        if (old in before.members or new in after.members) and new.attr("dtype").is_data
    ]
    if not pairs:
        return None
    series, keys = _series(list(samples)), [watch.output for watch in outputs]
    try:
        wanted = _first_runs(before, [old for old, _ in pairs], keys, series)
        found = _first_runs(after, [new for _, new in pairs], keys, series)
    except CannotRun:
        return None
    for (sample, *_), want, got in zip(series, wanted, found, strict=True):
        for index, (old, new) in enumerate(pairs):
            usual = rounding(new.attr("dtype"))
            limit = tolerance if usual and tolerance is not None else CLEARLY * usual
            if difference(want[0][index], got[0][index]).error <= limit:
                if (error := difference(want[2][index], got[2][index]).error) > limit:
                    reason = f"the outputs agree, but a run leaves other values in '{old.name}'."
                    divergence = Divergence(output=old.name, error=error, tolerance=limit)
                    return _diverged(reason, divergence, sample, _writer(new, match), after)
                continue
            # The probes compared second runs, by when a first value may have been overwritten.
            for watch, a, b in zip(outputs, want[1], got[1], strict=True):
                if (error := difference(a, b).error) > watch.tolerance:
                    reason = f"'{watch.name}' differs on the first run, as '{old.name}' does."
                    divergence = Divergence(
                        output=watch.name, error=error, tolerance=watch.tolerance
                    )
                    return _diverged(reason, divergence, sample, new, after)
    return None


def _series(samples: list[Sample]) -> list[list[Sample]]:
    """Calls on a fresh model. Only unlike calls tell a running maximum from a last value."""
    first = samples[0]
    fitting = [s for s in samples[1:] if all(s[key].shape == first[key].shape for key in first)]
    return [*([s] for s in samples[:2]), *([first, other, first] for other in fitting[-1:])]


def _first_runs(
    side: Side, variables: Sequence[Node], keys: Sequence[str], series: Sequence[Sequence[Sample]]
) -> list[_Run]:
    copy, reads = stored.readable(side, variables)
    ends = [copy.outputs[key] for key in keys]
    copy = copy.narrowed(copy.inputs, {value.name: value for value in (*ends, *reads)})
    runs: list[_Run] = []
    with copy.open() as session:

        def run(fetches: Sequence[Value], sample: Sample) -> list[Array]:
            return [array.copy() for array in session.run(fetches, copy.feeds(sample))]

        for samples in series:
            if runs:
                session.reset()
            first = run(reads, samples[0])
            results = [run(ends, sample) for sample in samples]
            runs.append((first, results[0], run(reads, samples[-1])))
    return runs


def _writer(variable: Node, match: Match) -> Node:
    """The rewritten node nearest ahead of the variable's users, or else the variable."""
    users = [node for node in variable.users if node in match.after.members]
    ahead = traversal.upstream(users, set(match.after.inputs.values()))
    suspects = [n for n in match.after.order if n in ahead and n in match.rewritten]
    return suspects[-1] if suspects else variable


def _diverged(
    reason: str, divergence: Divergence, sample: Sample, culprit: Node, side: Side
) -> Finding:
    divergence.sample = replayable(sample)
    finding = Finding(Verdict.DIVERGED, reason, divergence=divergence)
    name_culprit(finding, Culprit(side.origin(culprit), culprit.op))
    return finding
