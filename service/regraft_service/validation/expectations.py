"""The result against outputs that the caller supplied, which needs no original that runs."""

from __future__ import annotations

from regraft.report import Divergence, Verdict
from regraft_service.ir.journal import Promise
from regraft_service.runtime.environment import CannotRun
from regraft_service.validation import coverage
from regraft_service.validation.comparison import Terms, failure_of_result
from regraft_service.validation.difference import rounding
from regraft_service.validation.findings import Finding, Will
from regraft_service.validation.hints import Hints, bad_hint, replayable, typed
from regraft_service.validation.matching import Match
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import Role, Watch


def check(before: Side, after: Side, terms: Terms, hints: Hints, will: Will) -> Finding:
    samples, watches = hints.feeds or [{}], dict[str, Watch]()
    will(Verdict.INVALID, "TensorFlow crashed while running the result on the given feeds.")
    after.may_be_lenient = True
    needed = [
        key
        for key, value in after.inputs.items()
        if value in after.outputs.values() or any(user in after.members for user in value.users)
    ]
    side = after.narrowed({key: after.inputs[key] for key in needed}, after.outputs)
    for index, (sample, expected) in enumerate(zip(samples, hints.expected, strict=True)):
        if missing := [key for key in needed if key not in sample]:
            raise bad_hint(
                "expected outputs need a value for every input, and feeds has none for "
                f"'{missing[0]}'."
            )
        try:
            got = side.run_outputs(sample)
        except CannotRun as error:
            return Finding(*failure_of_result(error, side))
        # An op that nothing defines has no dtype, so only the result can say what was meant.
        for key, want in typed(expected, side.outputs).items():
            value = side.outputs[key]
            usual = rounding(value.dtype) if value.dtype else 0.0
            tolerance = hints.rounding if usual and hints.rounding is not None else usual
            watch = watches.setdefault(
                key, Watch(f"{key} (expected)", Role.OUTPUT, value, value, tolerance)
            )
            watch.record(index, want, got[key])
    finding = _verdict(list(watches.values()), terms, samples)
    finding.checks, finding.samples = [watch.check() for watch in watches.values()], samples
    if finding.verdict is not Verdict.DIVERGED and (
        doubt := _doubt(before, side, watches, terms, samples)
    ):
        finding.verdict, finding.reason = Verdict.UNVERIFIED, doubt
    return finding


def _verdict(watches: list[Watch], terms: Terms, samples: list[dict]) -> Finding:
    differing = [watch for watch in watches if watch.differs]
    is_lossy = terms.promise is Promise.APPROXIMATE
    for watch in (w for w in differing if not is_lossy or not w.relative_l2 <= terms.budget):
        index, worst = watch.worst
        divergence = Divergence(
            output=watch.name,
            error=worst.error,
            tolerance=watch.tolerance,
            sample=replayable(samples[index]),
        )
        return Finding(
            Verdict.DIVERGED,
            f"'{watch.name}' differs from what was expected{worst.wording()}.",
            divergence=divergence,
        )
    verdict = Verdict.APPROXIMATE if differing else Verdict.EQUIVALENT
    return Finding(verdict, f"the result gives the expected outputs on {len(samples)} sample(s).")


def _doubt(
    before: Side, after: Side, watches: dict[str, Watch], terms: Terms, samples: list[dict]
) -> str | None:
    if unchecked := [
        key for key in before.outputs if key not in watches or not watches[key].has_values
    ]:
        return f"there is no finite expected value for the output '{unchecked[0]}'."
    if not after.branches:
        return None
    flat = after.flat
    for sample in samples:
        flat.run_outputs(sample)
    varying = [key for key in flat.inputs if len({sample[key].tobytes() for sample in samples}) > 1]
    reaches = coverage.Reaches(flat, coverage.Influence(flat, varying, True))
    for node in Match(before.flat, flat, terms.renames).rewritten:
        if reaches.of(node) is coverage.Reach.MISSED:
            return (
                f"no sample ran the rewritten node '{flat.origin(node)}'. Add one that takes that "
                "branch."
            )
    return None
