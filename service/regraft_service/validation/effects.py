"""What a run leaves in the variables, which other signatures and later runs would read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from regraft.report import Divergence, Verdict
from regraft_service.ir import ops, traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Array
from regraft_service.runtime.environment import CannotRun
from regraft_service.validation.blame import Culprit, name_culprit
from regraft_service.validation.difference import difference, rounding
from regraft_service.validation.findings import Finding
from regraft_service.validation.hints import Sample, replayable
from regraft_service.validation.matching import Match
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import CLEARLY, Watch

_Run = tuple[list[Array], list[Array], list[Array]]
"""The variables as loaded, the outputs of the first run, and the variables after it."""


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
    samples, keys = list(samples), [watch.output for watch in outputs]
    try:
        wanted = _first_runs(before, [old for old, _ in pairs], keys, samples)
        found = _first_runs(after, [new for _, new in pairs], keys, samples)
    except CannotRun:
        return None
    for sample, want, got in zip(samples, wanted, found, strict=True):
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


def as_loaded(side: Side, variables: Sequence[Node]) -> list[Array]:
    copy, reads = _readable(side, variables)
    with copy.narrowed({}, {value.name: value for value in reads}).open() as session:
        return [array.copy() for array in session.run(reads, {})]


def _readable(side: Side, variables: Sequence[Node]) -> tuple[Side, list[Value]]:
    """A copy of the side, and in it a tensor with each variable's value."""
    copy, edit = side.scratch_copy()
    return copy, [
        edit.add("ReadVariableOp", [node.out], near=node, dtype=node.attr("dtype")).out
        if node.op == "VarHandleOp"
        else node.out
        for node in (copy.graph.by_name[variable.name] for variable in variables)
    ]


def _first_runs(
    side: Side, variables: Sequence[Node], keys: Sequence[str], samples: Sequence[Sample]
) -> list[_Run]:
    copy, reads = _readable(side, variables)
    ends = [copy.outputs[key] for key in keys]
    copy = copy.narrowed(copy.inputs, {value.name: value for value in (*ends, *reads)})
    runs: list[_Run] = []
    with copy.open() as session:
        for sample in samples:
            if runs:
                session.reset()
            first, results, last = (
                [array.copy() for array in session.run(fetches, copy.feeds(sample))]
                for fetches in (reads, ends, reads)
            )
            runs.append((first, results, last))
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
