"""The validation of one signature on one device, step by step where a pipeline made the result."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

from regraft.report import Evidence, Verdict
from regraft_service.ir.journal import Promise
from regraft_service.runtime.environment import Environment
from regraft_service.runtime.memory import release_memory
from regraft_service.validation import conclusion, large_models, proving
from regraft_service.validation.explain.matching import Match
from regraft_service.validation.fallback import Fallback
from regraft_service.validation.findings import Finding, Settled, worst
from regraft_service.validation.hints import Hints, bad_hint
from regraft_service.validation.history import History
from regraft_service.validation.proof.outcome import Open, Proof
from regraft_service.validation.testing import expectations, gradient_check, load_checks
from regraft_service.validation.testing.comparison import Comparison
from regraft_service.validation.testing.serving import ServedCheck

_HEAVY = 32 << 20
_CONTRADICTION = (
    "the graphs are proved equal in real arithmetic, so either the model magnifies rounding or "
    "the proof is at fault"
)


class Scope:
    """One signature, or the request's own inputs and outputs, on one device."""

    def __init__(
        self, history: History, scope: str, hints: Hints, env: Environment, fallback: Fallback
    ) -> None:
        self.history, self.scope, self.hints, self.env = history, scope, hints, env
        self.fallback = fallback
        self.match: Match | None = None
        self._proofs: dict[tuple[int, int], Proof] = {}

    def _comparison(self, start: int, end: int, hints: Hints | None = None) -> Comparison:
        pair = self.history.pair(start, end, self.scope, self.env, self.hints.gates)
        runs = Comparison(*pair, hints or self.hints, self.fallback)
        model = runs.before.model
        runs.keeps_references = large_models.is_large(model) and not model.changed
        return runs

    def _name(self, start: int, end: int) -> str:
        return f"{self.scope} on {self.env.device}, from version {start} to {end}"

    def validate(self) -> Finding:
        history = self.history
        whole = self._comparison(0, history.last)
        if not whole.before.outputs:
            return Finding(
                Verdict.UNVERIFIED, "the model has no output to compare. Name one with --outputs."
            )
        if large_models.applies(whole):
            whole.name = self._name(0, history.last)
            if found := large_models.validate(whole, partial(self._prove, 0, history.last)):
                self.match = whole.match
                return found
            whole = self._comparison(0, history.last)
        overall = self._measure(whole, 0, history.last, every_sample=True)
        if (measured := overall.measured) and measured.unmeasured and not whole.gap:
            if not self.scope:
                raise bad_hint(f"{measured.unmeasured}.")
            # The gates were meant for the request's own signature, so this one gets the default.
            self.hints = replace(self.hints, min_cosine=None, min_agreement=None)
            whole.close()
            whole = self._comparison(0, history.last)
            overall = self._measure(whole, 0, history.last, every_sample=True)
        self.match = getattr(whole, "match", None)
        parts, rests_on_expected = [overall], False
        if self.hints.expected and not overall.verdict.is_failure:
            expected = expectations.check(self._comparison(0, history.last))
            self.fallback.keep(expected)
            overall.checks += expected.checks
            overall.samples = overall.samples or expected.samples
            rests_on_expected = overall.verdict is Verdict.UNVERIFIED and not whole.failed()
            is_proved = overall.proof is not None and overall.proof.open is None
            if not (is_proved and expected.verdict is Verdict.EQUIVALENT):
                parts = [expected] if rests_on_expected else [overall, expected]
        segments = self._check_segments(whole, overall)
        parts[:0] = [
            part
            for part in segments
            if part.verdict.is_failure
            or (part.verdict is Verdict.UNVERIFIED and not rests_on_expected)
            if part.verdict.is_failure or whole.is_comparable or overall.verdict is not part.verdict
        ]
        if not worst(parts).verdict.is_failure:
            parts += self._as_served(whole, overall, worst(parts))
        is_gated = overall.measured or rests_on_expected or not self.hints.gates.has_others
        if not is_gated and worst(parts).verdict in (Verdict.APPROXIMATE, Verdict.CHANGED):
            reason = f"the gates could not be measured: {worst(parts).reason}"
            parts.append(Finding(Verdict.UNVERIFIED, reason))
        decisive = worst(parts)
        reason = decisive.reason
        if decisive.verdict is Verdict.CHANGED and segments:
            reason += " The other steps were checked apart, and kept their promises." * all(
                part.verdict is not Verdict.UNVERIFIED for part in segments
            )
        return replace(
            overall,
            verdict=decisive.verdict,
            reason=reason,
            checks=decisive.checks if decisive.is_served and decisive.checks else overall.checks,
            divergence=decisive.divergence,
            budget_needed=decisive.budget_needed and max(part.budget_needed for part in parts),
            warnings=list(dict.fromkeys([*overall.warnings, *whole.warnings])),
            profile=decisive.profile or overall.profile,
            evidence=decisive.evidence,
            measured=overall.measured or decisive.measured,
            budget=whole.claim.gates.as_reported()
            if whole.claim.promise is Promise.APPROXIMATE or self.hints.gates.has_others
            else None,
        )

    def _prove(self, start: int, end: int) -> Proof:
        """If the whole does not close, each step is proved by itself, which also names the step."""
        if (start, end) not in self._proofs:
            runs, stages = self._comparison(start, end), self.history.stages
            try:
                runs.check_interfaces()
                proof = proving.prove_equal(runs)
            except Settled as settled:
                proof = Proof(open=Open(settled.finding.reason.rstrip(".")))
            if proof.open and end - start > 1 and runs.claim.promise is Promise.EXACT:
                proof = proving.chained(self._prove(v, v + 1) for v in range(start, end))
            elif proof.open and stages and end - start == 1:
                proof.open.reason = f"after {stages[start].journal.step}, {proof.open.reason}"
            self._proofs[start, end] = proof
        return self._proofs[start, end]

    def _check_segments(self, whole: Comparison, overall: Finding) -> list[Finding]:
        """A fault in an exact step must not hide behind a step that was meant to change things."""
        history, found = self.history, []
        if len(history.segments) > 1 and overall.verdict is not Verdict.INVALID:
            is_measured = bool(overall.measured) and whole.is_swept and whole.is_budgeted
            if is_measured:
                whole.close()
            for start, end in history.segments:
                if is_measured:
                    release_memory()  # A proof holds the weights of both its models.
                runs = self._comparison(start, end)
                if runs.claim.promise is not Promise.CHANGES and not (
                    is_measured and self._is_settled_by(whole, runs, start, end)
                ):
                    found.append(self._measure_segment(runs, start, end))
        overall.gradient_checks[:0] = [check for part in found for check in part.gradient_checks]
        return found

    def _is_settled_by(self, whole: Comparison, runs: Comparison, start: int, end: int) -> bool:
        """Whether a segment needs no runs of its own, once the whole has run on every sample."""
        if runs.claim.promise is Promise.APPROXIMATE:
            return runs.claim.gates == whole.claim.gates
        return not self.hints.gradients and self._prove(start, end).open is None

    def _measure_segment(self, runs: Comparison, start: int, end: int) -> Finding:
        """An exact segment is run on every sample only if the samples are all its evidence."""
        with closing(runs):
            finding = self._measure(runs, start, end, runs.claim.is_lossy)
        if finding.evidence == Evidence.SAMPLES and runs.prober.is_partial and not runs.name:
            with closing(self._comparison(start, end)) as again:
                return self._measure(again, start, end, every_sample=True)
        return finding

    def _measure(self, comparison: Comparison, start: int, end: int, every_sample: bool) -> Finding:
        comparison.name = self._name(start, end) * every_sample
        if comparison.claim.promise is Promise.EXACT and comparison.before.model.size > _HEAVY:
            self._prove(start, end)  # Now, while no session holds the weights as well.
            release_memory()
        finding = conclusion.conclude(comparison, partial(self._prove, start, end))
        if finding.verdict is Verdict.DIVERGED and comparison.claim.promise is Promise.EXACT:
            finding.proof = self._prove(start, end)
            finding.contradicts_proof = finding.proof.open is None
            finding.warnings += [_CONTRADICTION] * finding.contradicts_proof
        if self.hints.gradients and finding.verdict is Verdict.EQUIVALENT:
            gradients = gradient_check.check(comparison)
            finding.gradient_checks = gradients.gradient_checks
            if gradients.verdict is not Verdict.EQUIVALENT:
                finding.verdict, finding.reason = gradients.verdict, gradients.reason
                finding.evidence = ""
            if finding.verdict is Verdict.DIVERGED and comparison.claim.promise is Promise.CHANGES:
                finding.verdict = Verdict.CHANGED
            elif finding.verdict is Verdict.DIVERGED:
                finding.divergence, finding.suspects = gradients.divergence, gradients.suspects
        if finding.verdict.is_failure:
            self._name_the_step(finding, start, end, self._recheck)
        return finding

    def _recheck(self, comparison: Comparison) -> Finding:
        found = conclusion.conclude(comparison, _not_asked)
        if self.hints.gradients and found.verdict is Verdict.EQUIVALENT:
            return gradient_check.check(comparison)
        return found

    def _recheck_served(self, comparison: Comparison) -> Finding:
        found = conclusion.conclude(comparison, _not_asked)
        is_run = comparison.is_comparable and not found.verdict.is_failure
        return (ServedCheck(comparison, "").find_failure() if is_run else None) or found

    def _name_the_step(
        self, finding: Finding, start: int, end: int, check: Callable[[Comparison], Finding]
    ) -> None:
        divergence, stages = finding.divergence, self.history.stages
        self.fallback.keep(finding)
        if not stages:
            return
        self.env.progress("looking for the step at fault")
        replay = self.hints
        if divergence and divergence.sample:
            replay = replace(replay, feeds=[divergence.sample], feeds_only=True)

        def compare(first: int, last: int) -> Finding:
            pair = self.history.pair(first, last, self.scope, self.env)
            return check(Comparison(*pair, replay, Fallback()))

        suspects = list(range(start + 1, end + 1))
        if finding.measured and finding.measured.failure and not finding.is_served:
            # A gate is on all the samples, so one batch may not show the step that missed it.
            lossy = [v for v in suspects if stages[v - 1].journal.promise is not Promise.EXACT]
            suspects = lossy or suspects
        failing = (v for v in suspects[:-1] if compare(start, v).verdict is finding.verdict)
        version = next(failing, suspects[-1])
        stage = stages[version - 1]
        if divergence is None:
            finding.reason = f"after {stage.journal.step}, {finding.reason}"
        else:
            # With only this step between the two models, the node is among its changes.
            is_alone = end - start == 1 or finding.is_served
            own = finding if is_alone else compare(version - 1, version)
            if (found := own.divergence) is not None and found.node:
                divergence.node, divergence.function = found.node, found.function
                divergence.op = found.op
            divergence.step = stage.journal.step
            rules = (stage.rules.get(label) for label in own.suspects or finding.suspects)
            divergence.rule = next(filter(None, rules), "")
        self.fallback.keep(finding)

    def _as_served(self, whole: Comparison, overall: Finding, so_far: Finding) -> list[Finding]:
        runs, last = whole, self.history.last
        if not whole.is_comparable:
            is_idle = so_far.verdict is Verdict.EQUIVALENT and not self.hints.expected
            if so_far.verdict is Verdict.UNVERIFIED or is_idle:
                return []
            # No sample fits both models, so the result is compared with itself.
            hints = replace(self.hints, feeds_only=True) if self.hints.expected else Hints()
            runs = self._comparison(last, last, hints)
            runs.claim = replace(runs.claim, is_lossy=whole.claim.is_lossy)
            alone = conclusion.conclude(runs, Proof)
            if alone.verdict.is_failure or not runs.is_comparable:
                return [alone] if alone.verdict.is_failure else []
        elif whole.match.rewritten:
            whole.fallback.set(
                Verdict.UNVERIFIED, "TensorFlow crashed on very large or very small inputs."
            )
            whole.warnings += load_checks.overflows(whole)
        runs.close()
        name = f"{self.scope} on {self.env.device}"
        is_served = runs.measured is not None and runs.measured.is_served
        if not is_served and (failure := ServedCheck(runs, name, runs is whole).find_failure()):
            failure.is_served = True
            if failure.divergence and runs is whole:
                self._name_the_step(failure, 0, last, self._recheck_served)
            self.fallback.keep(failure)
            return [failure]
        if self.hints.latency and runs is whole:
            self.fallback.set(
                Verdict.UNVERIFIED, "TensorFlow crashed while the models were being timed."
            )
            self.env.progress("timing both models")
            overall.latency = load_checks.latency(whole)
        return []


def _not_asked() -> Proof:
    """For a replay, which looks only for the difference that one sample has shown."""
    return Proof(open=Open("the graphs may differ"))
