"""The validation of one signature on one device, step by step where a pipeline made the result."""

from __future__ import annotations

from dataclasses import replace

from regraft.report import Verdict
from regraft_service.ir.journal import Promise
from regraft_service.runtime.environment import Environment
from regraft_service.validation import conclusion, expectations, gradient_check, stress
from regraft_service.validation.comparison import Comparison
from regraft_service.validation.findings import Finding, Will, worst
from regraft_service.validation.hints import Hints
from regraft_service.validation.history import History
from regraft_service.validation.matching import Match


class Scope:
    """One signature, or the request's own inputs and outputs, on one device."""

    def __init__(
        self, history: History, scope: str, hints: Hints, env: Environment, will: Will
    ) -> None:
        self.history, self.scope, self.hints, self.env, self.will = history, scope, hints, env, will
        self.match: Match | None = None

    def _comparison(self, start: int, end: int, hints: Hints | None = None) -> Comparison:
        return Comparison(
            *self.history.pair(start, end, self.scope, self.env), hints or self.hints, self.will
        )

    def validate(self) -> Finding:
        history = self.history
        whole = self._comparison(0, history.last)
        if not whole.before.outputs:
            return Finding(
                Verdict.UNVERIFIED, "the model has no output to compare. Name one with --outputs."
            )
        overall = self._measure(whole, 0, history.last)
        self.match = getattr(whole, "match", None)
        parts = [overall]
        if self.hints.expected and not overall.verdict.is_failure:
            before, after, terms = history.pair(0, history.last, self.scope, self.env)
            expected = expectations.check(before, after, terms, self.hints, self.will)
            overall.checks += expected.checks
            overall.samples = overall.samples or expected.samples
            parts = (
                [expected]
                if overall.verdict is Verdict.UNVERIFIED and not whole.is_comparable
                else [overall, expected]
            )
        if len(history.segments) > 1 and overall.verdict is not Verdict.INVALID:
            # A fault in an exact step must not hide behind a step that was meant to change things.
            # Backwards, so that of two steps that fail, the earlier is named.
            for start, end in reversed(history.segments):
                if history.stages[start].journal.promise is not Promise.CHANGES:
                    part = self._measure(self._comparison(start, end), start, end)
                    overall.gradient_checks[:0] = part.gradient_checks
                    if part.verdict.is_failure or (
                        part.verdict is Verdict.UNVERIFIED
                        and whole.is_comparable
                        and not part.untouched
                    ):
                        parts.insert(0, part)
        if whole.is_comparable and not worst(parts).verdict.is_failure:
            parts += self._as_users_run_it(whole, overall)
        decisive = worst(parts)
        warnings = list(dict.fromkeys([*overall.warnings, *whole.warnings]))
        reason = decisive.reason
        if decisive.verdict is Verdict.CHANGED and len(history.segments) > 1:
            reason += " The other steps were checked apart, and kept their promises."
        return replace(
            overall,
            verdict=decisive.verdict,
            reason=reason,
            divergence=decisive.divergence,
            warnings=warnings,
            profile=decisive.profile or overall.profile,
        )

    def _measure(self, comparison: Comparison, start: int, end: int) -> Finding:
        finding = conclusion.reach(comparison)
        if self.hints.gradients and finding.verdict is Verdict.EQUIVALENT:
            gradients = gradient_check.check(comparison)
            finding.gradient_checks = gradients.gradient_checks
            if (
                gradients.verdict is Verdict.DIVERGED
                and comparison.terms.promise is Promise.CHANGES
            ):
                finding.verdict, finding.reason = Verdict.CHANGED, gradients.reason
            elif gradients.verdict is not Verdict.EQUIVALENT:
                finding.verdict, finding.reason = gradients.verdict, gradients.reason
                finding.divergence, finding.suspects = gradients.divergence, gradients.suspects
        if finding.verdict.is_failure and self.history.stages:
            self._name_the_step(finding, start, end)
        return finding

    def _name_the_step(self, finding: Finding, start: int, end: int) -> None:
        divergence, stages = finding.divergence, self.history.stages
        replay = (
            replace(self.hints, feeds=[divergence.sample])
            if divergence and divergence.sample
            else self.hints
        )

        def quietly(verdict: Verdict, reason: str, seconds: float = 0) -> None:
            self.will(finding.verdict, finding.reason)

        def compare(first: int, last: int) -> Finding:
            comparison = Comparison(
                *self.history.pair(first, last, self.scope, self.env), replay, quietly
            )
            found = conclusion.reach(comparison)
            if self.hints.gradients and found.verdict is Verdict.EQUIVALENT:
                return gradient_check.check(comparison)
            return found

        version = self.history.first_failing(
            start, end, lambda v: compare(start, v).verdict is finding.verdict
        )
        stage = stages[version - 1]
        if divergence is None:
            finding.reason = f"after {stage.journal.step}, {finding.reason}"
            return
        # With only this step between the two models, the node is found among its changes alone.
        own = compare(version - 1, version) if end - start > 1 else finding
        if own.divergence is not None and own.divergence.node:
            divergence.node, divergence.function, divergence.op = (
                own.divergence.node,
                own.divergence.function,
                own.divergence.op,
            )
        divergence.step = stage.journal.step
        rules = (stage.rules.get(label) for label in own.suspects or finding.suspects)
        divergence.rule = next(filter(None, rules), "")

    def _as_users_run_it(self, whole: Comparison, overall: Finding) -> list[Finding]:
        if not overall.untouched:
            whole.will(Verdict.UNVERIFIED, "TensorFlow crashed on very large or very small inputs.")
            whole.warnings += stress.overflows(whole)
        for side in (whole.before, whole.after, whole.match.before, whole.match.after):
            side.close()
        failure = stress.under_optimizers(whole)
        if failure is None and self.hints.latency:
            whole.will(Verdict.UNVERIFIED, "TensorFlow crashed while the models were being timed.")
            overall.latency = stress.latency(whole)
        return [failure] if failure else []
