"""From the versions of a model to a report's verdict and evidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from regraft.report import Report, Verdict
from regraft_service.formats.model import Model
from regraft_service.ir import ops
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.runner import Stage
from regraft_service.runtime import state
from regraft_service.runtime.environment import CannotRun, Environment
from regraft_service.validation import drawing, stress
from regraft_service.validation.difference import difference
from regraft_service.validation.findings import Finding, Will, no_will, worst
from regraft_service.validation.hints import Hints
from regraft_service.validation.history import History
from regraft_service.validation.matching import Match
from regraft_service.validation.reporting import report_of
from regraft_service.validation.scopes import Scope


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
            Scope(history, scope, _hints_for(scope, original, hints), env, will) for env in envs
        ]
        finding = findings[scope or original.signature] = worst([run.validate() for run in runs])
        if len(runs) > 1:
            finding.warnings += _device_differences(runs, finding)
        if match is None or finding.verdict is Verdict.DIVERGED:
            match = runs[0].match
    report = report_of(findings)
    if report.verdict is Verdict.DIVERGED and not stages and match and (gap := _unsaved(match)):
        report.verdict, report.reason = Verdict.UNVERIFIED, f"{report.reason} But {gap}."
        report.divergence = None
    if not report.verdict.is_failure and (
        problem := _stopped_loading(original, result, match, envs[0], will)
    ):
        report.verdict, report.reason = Verdict.INVALID, f"the result does not load: {problem}."
    report.device = " and ".join(env.device for env in envs) if report.probes else ""
    if match is not None:
        report.neighbourhoods = drawing.neighbourhoods(match, report.divergence)
    return report


def _unsaved(match: Match) -> str | None:
    """Values that were made up for one model's variables say nothing about the other's weights."""
    for side, other in ((match.before, match.after), (match.after, match.before)):
        has_weights = other.model.checkpoint or not other.graph.has(*ops.VARIABLES)
        if side.model.checkpoint or not has_weights:
            continue
        if unsaved := state.plan(side.model, side.members, side.env.policy).unsaved:
            return (
                f"{side.model.name} has no saved value for its variable '{unsaved[0].name}'. "
                "Put its checkpoint beside it, under the same stem"
            )
    return None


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


def _device_differences(runs: Sequence[Scope], finding: Finding) -> list[str]:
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
