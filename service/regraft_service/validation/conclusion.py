"""The verdict that a comparison's runs support."""

from __future__ import annotations

import math

from regraft.report import DepthPoint, Divergence, TensorCheck, Verdict
from regraft_service.ir.graph import Node
from regraft_service.ir.journal import Promise
from regraft_service.runtime.environment import CannotRun
from regraft_service.validation import blame, coverage, effects, hidden, tracing
from regraft_service.validation.comparison import Comparison, Settled
from regraft_service.validation.findings import Finding
from regraft_service.validation.hints import replayable
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import Role, Watch

_MOST_POINTS = 400


def reach(runs: Comparison) -> Finding:
    """Run the comparison, and say what it shows."""
    try:
        runs.run()
        finding = _conclude(runs)
    except Settled as settled:
        finding = settled.finding
    finding.untouched, finding.samples = runs.untouched, list(runs.samples.values())
    finding.warnings += runs.warnings
    return finding


def _conclude(runs: Comparison) -> Finding:
    finding = Finding(*_verdict(runs))
    finding.checks = [watch.check() for watch in runs.decisive()]
    for check, watch in zip(finding.checks, runs.decisive(), strict=True):
        _annotate(runs, check, watch)
    finding.coverage, finding.ran, finding.outside = coverage.summary(
        runs.match, runs.after, runs.influences
    )
    if runs.noisy:
        runs.warnings.append(
            f"{len(runs.noisy)} probe(s) were set aside: rounding the inputs alone moves the "
            "original as much there"
        )
    errors = {w.after.node: w.worst[1].error for w in runs.inner}
    errors |= {runs.match.after.outputs[w.output].node: w.worst[1].error for w in runs.outputs}
    if finding.verdict is Verdict.DIVERGED:
        runs.will(Verdict.DIVERGED, finding.reason)
        errors |= _blame(runs, finding)
    elif finding.verdict is Verdict.EQUIVALENT:
        _check_effects(runs, finding)
    finding.profile = _profile(errors, runs.match.after)
    return finding


def _annotate(runs: Comparison, check: TensorCheck, watch: Watch) -> None:
    if runs.terms.promise is Promise.APPROXIMATE and watch.differs:
        check.tolerance, check.passed = runs.terms.budget, watch not in _over_budget(runs)
    elif runs.terms.promise is Promise.CHANGES:
        check.passed = True
    if not watch.differs and not watch.has_values:
        check.note = "empty, NaN or infinite on every probe"
    elif not watch.differs and not watch.varies and len(runs.samples) > 1:
        check.note = "the same on every probe"


def _over_budget(runs: Comparison) -> list[Watch]:
    scored = {watch.output for watch in runs.inner if watch.role is Role.AHEAD}
    # Class numbers have no distance, so their scores are judged in their place.
    judged = [
        w for w in runs.decisive() if w.tolerance or w.role is Role.AHEAD or w.output not in scored
    ]
    return [w for w in judged if w.differs and not w.relative_l2 <= runs.terms.budget]


def _verdict(runs: Comparison) -> tuple[Verdict, str]:
    failed, promise = runs.failed(), runs.terms.promise
    on = f"on {len(runs.samples)} probe{'s' * (len(runs.samples) != 1)}"
    if failed and not runs.draws_pair and promise is not Promise.CHANGES:
        return (
            Verdict.UNVERIFIED,
            f"'{failed.name}' differs, but the random ops of the two models cannot be paired "
            "to draw alike. Fix their seeds, or pin the flag that turns them on.",
        )
    if failed and promise is Promise.EXACT:
        reason = f"'{failed.name}' differs{failed.worst[1].wording(bool(failed.tolerance))}"
        runs.will(Verdict.DIVERGED, f"{reason}.")
        return Verdict.DIVERGED, f"{reason}{_offer(runs.tolerance_needed())}."
    if failed and promise is Promise.APPROXIMATE and (over := _over_budget(runs)):
        worst, size = over[0].worst[1], over[0].relative_l2
        how = (
            f": {worst.mismatch}"
            if worst.mismatch
            else f" by {size:.1%}, past the budget of {runs.terms.budget:.1%}"
            + _offer(max(watch.relative_l2 for watch in over))
        )
        return Verdict.DIVERGED, f"'{over[0].name}' differs{how}."
    if runs.gap:
        agree = (
            ""
            if failed
            else f" The {len(runs.outputs)} tensor(s) that do not depend on it agree {on}."
        )
        return Verdict.UNVERIFIED, runs.gap + agree
    if failed and promise is Promise.CHANGES:
        return Verdict.CHANGED, f"'{failed.name}' differs, as was asked."
    if doubt := _doubt(runs):
        return Verdict.UNVERIFIED, doubt
    if failed:
        size = max(
            w.relative_l2
            for w in runs.decisive()
            if w.relative_l2 <= runs.terms.budget or not w.differs
        )
        return (
            Verdict.APPROXIMATE,
            f"the outputs differ by {size:.2%} (relative L2), within the budget of "
            f"{runs.terms.budget:.1%}, {on}.",
        )
    if concealed := _concealed(runs):
        runs.untouched = False
        if promise is Promise.CHANGES:
            return Verdict.CHANGED, f"the outputs agree {on}, but {concealed}, as was asked."
        if promise is Promise.APPROXIMATE:
            return Verdict.APPROXIMATE, f"the outputs agree {on}, but {concealed}."
        return (
            Verdict.UNVERIFIED,
            f"the outputs agree {on}, but {concealed}. Give feeds or ranges that would show it.",
        )
    given = runs.hints.rounding
    within = "rounding" if given is None else f"the given tolerance of {given:g}"
    return Verdict.EQUIVALENT, f"the outputs agree within {within} {on}."


def _offer(needed: float) -> str:
    """The margin keeps the figure above what is needed, whichever way its two digits round."""
    return f"; a tolerance of {needed * 1.06:.2g} would pass" if math.isfinite(needed) else ""


def _doubt(runs: Comparison) -> str | None:
    """Why agreement on these probes would prove too little."""
    if not all(watch.differences for watch in runs.outputs) or 2 * len(runs.noisy) > len(
        runs.samples
    ):
        return (
            "the original is too unstable to compare on these probes: rounding alone moves "
            "it. Give real samples, or a tolerance."
        )
    if missed := coverage.missed(runs.match, runs.influences):
        return (
            f"no probe ran {len(missed)} rewritten node(s), such as '{missed[0]}'. Give feeds "
            "that take that branch, or fix the input that chooses it."
        )
    if node := runs.unproven():
        return (
            "the probes could not have shown a difference at "
            f"'{runs.match.after.origin(node)}': all that follows it is constant, empty or "
            "NaN. Give ranges or real samples."
        )
    return None


def _concealed(runs: Comparison) -> str | None:
    runs.will(Verdict.UNVERIFIED, "TensorFlow crashed while inner tensors were being compared.")
    everything = [*runs.outputs, *runs.inner]
    return hidden.concealed(runs.match, everything, runs.influences, runs.samples)


def _check_effects(runs: Comparison, finding: Finding) -> None:
    if not runs.draws_pair or runs.terms.promise is Promise.APPROXIMATE:
        return
    runs.will(Verdict.UNVERIFIED, "TensorFlow crashed while variables were being compared.")
    samples = runs.samples.values()
    if found := effects.check(runs.match, runs.outputs, samples, runs.hints.rounding):
        finding.verdict, finding.reason = Verdict.CHANGED, found.reason
        if runs.terms.promise is Promise.EXACT:
            finding.verdict = found.verdict
            finding.divergence, finding.suspects = found.divergence, found.suspects


def _blame(runs: Comparison, finding: Finding) -> dict[Node, float]:
    is_lossy = runs.terms.promise is Promise.APPROXIMATE
    watch = _over_budget(runs)[0] if is_lossy else runs.failed()
    assert watch is not None
    index, worst = watch.worst
    sample, limit = runs.samples[index], runs.terms.budget if is_lossy else watch.tolerance
    error = watch.relative_l2 if is_lossy else worst.error
    finding.divergence = Divergence(
        output=watch.name, error=error, tolerance=limit, sample=replayable(sample)
    )
    start = runs.match.after.outputs[watch.output] if watch.role is Role.OUTPUT else watch.after
    try:
        culprit, errors = blame.find(runs.match, start, sample, limit or 1e-4, runs.terms.renames)
    except CannotRun:
        return {}
    blame.name_culprit(finding, culprit)
    return errors


def _profile(errors: dict[Node, float], side: Side) -> list[DepthPoint]:
    depths = tracing.depths(side)
    points = [DepthPoint(side.origin(n), depths[n], e) for n, e in errors.items() if depths.get(n)]
    points.sort(key=lambda point: point.depth)
    step = -(-len(points) // _MOST_POINTS) or 1
    return [max(points[i : i + step], key=lambda p: p.error) for i in range(0, len(points), step)]
