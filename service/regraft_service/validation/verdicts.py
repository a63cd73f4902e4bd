"""From the versions of a model to a report's verdict and evidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from regraft.report import Coverage, Report, SignatureCheck, Verdict
from regraft_service.formats.model import Model
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.runner import Stage
from regraft_service.runtime.environment import CannotRun, Environment
from regraft_service.validation import drawing, expectations, gradient_check, stress
from regraft_service.validation.comparison import Comparison
from regraft_service.validation.difference import difference
from regraft_service.validation.findings import Finding, Will, no_will, worst
from regraft_service.validation.hints import Hints
from regraft_service.validation.history import History
from regraft_service.validation.matching import Match


def validate(
    original: Model,
    result: Model,
    stages: Sequence[Stage],
    hints: Hints,
    envs: Sequence[Environment],
    will: Will = no_will,
) -> Report:
    """`stages` is empty for a comparison of two given models. There is an `env` for each device."""
    if hints.rounding is None and all(s.journal.promise is not Promise.APPROXIMATE for s in stages):
        hints = replace(hints, rounding=hints.tolerance)
    history = History(original, result, stages, hints)
    # A pipeline that freezes keeps one signature; a model that is compared must have them all.
    scopes = ["", *(result.other_scopes if stages else original.other_scopes)]
    findings: dict[str, Finding] = {}
    match = None
    for scope in scopes:
        runs = [
            _Scope(history, scope, _hints_for(scope, original, hints), env, will) for env in envs
        ]
        finding = findings[scope or original.signature] = worst([run.validate() for run in runs])
        if len(runs) > 1:
            finding.warnings += _device_differences(runs, finding)
        if match is None or finding.verdict is Verdict.DIVERGED:
            match = runs[0].match
    report = _report(findings)
    if not report.verdict.is_failure and (
        problem := _stopped_loading(original, result, match, envs[0], will)
    ):
        report.verdict, report.reason = Verdict.INVALID, f"the result does not load: {problem}."
    report.device = " and ".join(env.device for env in envs) if report.probes else ""
    if match is not None:
        report.neighbourhoods = drawing.neighbourhoods(match, report.divergence)
    return report


def _hints_for(scope: str, model: Model, hints: Hints) -> Hints:
    """A hint holds for another signature where that feeds the same tensor."""
    if not scope:
        return hints
    theirs = {
        model.module.main.value(name): key for key, name in model.other_scopes[scope].inputs.items()
    }
    keys = {key: theirs[value] for key, value in model.module.inputs.items() if value in theirs}
    shapes = {keys[key]: shape for key, shape in hints.shapes.items() if key in keys}
    ranges = {keys[key]: bounds for key, bounds in hints.ranges.items() if key in keys}
    feeds = [{keys[key]: array for key, array in s.items() if key in keys} for s in hints.feeds]
    return replace(hints, shapes=shapes, ranges=ranges, feeds=feeds, expected=[], latency=False)


class _Scope:
    """The validation of one signature, or of the request's own inputs and outputs, on one device."""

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
            for start, end in history.segments:
                if history.stages[start].journal.promise is not Promise.CHANGES:
                    part = self._measure(self._comparison(start, end), start, end)
                    overall.gradient_checks += part.gradient_checks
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
        finding = comparison.run()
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

        def quietly(verdict: Verdict, reason: str) -> None:
            self.will(finding.verdict, finding.reason)

        def compare(first: int, last: int) -> Finding:
            comparison = Comparison(
                *self.history.pair(first, last, self.scope, self.env), replay, quietly
            )
            found = comparison.run()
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


def _device_differences(runs: Sequence[_Scope], finding: Finding) -> list[str]:
    sides = [run.history.pair(0, run.history.last, run.scope, run.env)[1] for run in runs]
    try:
        first, second = (
            (side.run_outputs(finding.samples[0]) for side in sides)
            if finding.samples
            else ({}, {})
        )
    except CannotRun:
        return []
    errors = {key: difference(first[key], second[key]).error for key in first}
    return [
        f"between {sides[0].env.device} and {sides[1].env.device}, the result's '{key}' differs "
        f"by {error:.2g} of its scale"
        for key, error in errors.items()
    ]


def _stopped_loading(
    original: Model, result: Model, match: Match | None, env: Environment, will: Will
) -> str | None:
    """The runs imported only what the outputs need, and a user imports everything."""
    whole = (
        match is None
        or len(result.module.main) > len(match.after.members) + len(match.after.inputs)
        or bool(result.module.functions)
        or match.after.options.lenient
    )
    will(Verdict.UNVERIFIED, "TensorFlow crashed while importing the whole model.")
    problem = stress.load_problem(result, env, whole)
    return problem if problem and not stress.load_problem(original, env, True) else None


def _report(findings: dict[str, Finding]) -> Report:
    # A signature that could not be run lowers the verdict only if something in it was rewritten.
    counted = {
        n: f for n, f in findings.items() if not (f.verdict is Verdict.UNVERIFIED and f.untouched)
    } or findings
    decisive = worst(counted.values())
    name = next(name for name, finding in counted.items() if finding is decisive)
    several = len(findings) > 1
    report = Report(
        decisive.verdict,
        f"in signature '{name}', {decisive.reason}"
        if several and decisive.verdict is not Verdict.EQUIVALENT
        else decisive.reason,
    )
    report.divergence, report.depth_profile = decisive.divergence, decisive.profile
    report.probes, report.latency = len(decisive.samples), next(iter(findings.values())).latency
    if report.divergence:
        report.divergence.signature = name
    for signature, finding in findings.items():
        report.checks += [replace(check, signature=signature) for check in finding.checks]
        report.gradient_checks += [
            replace(check, signature=signature) for check in finding.gradient_checks
        ]
        report.warnings += [text for text in finding.warnings if text not in report.warnings]
        if signature:
            report.signatures.append(SignatureCheck(signature, finding.verdict, finding.reason))
    report.coverage = _coverage(list(findings.values()))
    return report


def _coverage(findings: list[Finding]) -> Coverage | None:
    covered = [(finding, finding.coverage) for finding in findings if finding.coverage]
    if len(covered) <= 1:
        return covered[0][1] if covered else None
    ran = set().union(*(finding.ran for finding, _ in covered))
    outside = sorted(set.intersection(*(finding.outside for finding, _ in covered)) - ran)
    missed = sum(coverage.not_reached for _, coverage in covered)
    names = [name for _, coverage in covered for name in coverage.not_reached_nodes]
    return Coverage(
        len(ran) + len(outside) + missed, len(ran), len(outside), outside[:20], missed, names[:20]
    )
