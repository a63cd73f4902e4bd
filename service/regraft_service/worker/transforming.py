"""The Transform job: read, run the pipeline, write, and validate what was written."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from regraft import codec
from regraft.errors import Reason, RegraftError
from regraft.paths import inside
from regraft.report import Report, Verdict
from regraft.v1 import regraft_pb2 as pb
from regraft_service import handoff
from regraft_service.formats import interface, reading, writing
from regraft_service.formats.model import Kind, Model
from regraft_service.formats.writing import Bundle, Form
from regraft_service.pipeline import runner
from regraft_service.pipeline.context import Context
from regraft_service.rules import syntax
from regraft_service.runtime.environment import Environment
from regraft_service.runtime.shapes import infer_shapes
from regraft_service.validation import verdicts
from regraft_service.worker import reports, requests
from regraft_service.worker.answers import Outbox


def transform(
    job: pb.TransformJob, files: Path, envs: Sequence[Environment], outbox: Outbox, stamp: Report
) -> handoff.Outcome:
    env, validating = envs[0], not job.validation.skip
    attachments = {written: _attached(files, name) for written, name in job.attachments.items()}
    steps, hints = runner.plan(job.pipeline, attachments), requests.hints_of(job.validation)
    if job.rules.strip():
        syntax.parse(job.rules, env.limits)
    outbox.progress("reading")
    source = requests.source_of(job.model, files)
    model = requests.checked(source, env.limits)
    requests.bind(model, job.scope, hints)
    keyed = hints.keyed(model.module.inputs, model.module.outputs)
    donors = {name: _donor(donor, files, env) for name, donor in job.donors.items()}
    shapes = {k: tuple(n or 1 for n in shape) for k, shape in keyed.shapes.items()}
    context = Context(model, env, job.rules, donors, attachments, shapes)
    base = replace(
        stamp, model=source.name, nodes_before=model.module.node_count, bytes_before=size_of(model)
    )
    stages = runner.run(
        steps,
        context,
        validating,
        lambda i, step: outbox.progress(
            "transforming", f"{step.transform.name} ({i + 1}/{len(steps)})"
        ),
    )

    outbox.progress("writing")
    model, form = context.model, requests.FORMS.get(job.form, Form.AUTO)
    module = model.module
    ends = [*module.inputs.values(), *module.outputs.values()]
    wrapping = form is Form.SAVED_MODEL and model.kind is not Kind.SAVED_MODEL
    bundle = writing.write_model(
        model, outbox.scratch, form, infer_shapes(ends, env) if wrapping else None
    )
    base.inputs = {key: value.name for key, value in module.inputs.items()}
    base.outputs = {key: value.name for key, value in module.outputs.items()}
    base.nodes_after, base.bytes_after = module.node_count, bundle.size
    base.steps = [reports.step_report(stage) for stage in stages]
    notes = _unused_parts(job, steps)
    result_files = outbox.files(bundle)

    def outcome(found: Report) -> handoff.Outcome:
        report = with_evidence(base, found)
        report.warnings += notes
        result = pb.TransformResult(
            report=codec.to_message(report),
            files=[
                pb.File(name=name, size=sum(map(len, spans)))
                for name, spans in bundle.files.items()
            ],
            kind=bundle.kind.value,
            main=bundle.main,
            checkpoint=bundle.checkpoint,
            is_text=bundle.is_text,
        )
        seconds = [(stage.name, stage.seconds) for stage in stages]
        return handoff.Outcome(
            outbox.messages([pb.TransformResponse(result=result)]),
            result_files,
            report.verdict.value,
            seconds,
        )

    if not validating:
        return outcome(Report(Verdict.UNVERIFIED, "validation was skipped on request."))
    outbox.progress("validating")
    try:
        result = _read_back(bundle, model, source, outbox, env)
    except RegraftError as error:
        verdict = Verdict.UNVERIFIED if error.reason is Reason.LIMIT_EXCEEDED else Verdict.INVALID
        return outcome(Report(verdict, error.message))
    # The pipeline edited the model in place, so the original is read again.
    original = reading.read_model(source, env.limits)
    requests.bind(original, job.scope, hints)
    return outcome(
        verdicts.validate(original, result, stages, keyed, envs, outbox.will_maker(outcome, env))
    )


def with_evidence(base: Report, found: Report) -> Report:
    """What validation found, with what the job knows of the models."""
    known = (
        "model inputs outputs nodes_before nodes_after bytes_before bytes_after steps request_id "
        "tensorflow_version compared_with"
    )
    return replace(
        found,
        warnings=[*base.warnings, *found.warnings],
        **{name: getattr(base, name) for name in known.split()},
    )


def size_of(model: Model) -> int:
    return sum(path.stat().st_size for path in (model.path, *model.files.values()) if path)


def _unused_parts(job: pb.TransformJob, steps: Sequence[runner.Step]) -> list[str]:
    sent = {"apply_rules": ("rules", job.rules.strip()), "graft": ("donors", job.donors)}
    return [
        f"{what} were sent, but the pipeline has no {name} step"
        for name, (what, given) in sent.items()
        if given and all(step.transform.name != name for step in steps)
    ]


def _attached(files: Path, name: str) -> Path:
    path = inside(files, name)
    if not path.is_file():
        raise RegraftError(
            Reason.BAD_UPLOAD, f"the attachment '{name}' is not among the job's files."
        )
    return path


def _donor(donor: pb.Model, files: Path, env: Environment) -> Model:
    model = requests.checked(requests.source_of(donor, files), env.limits)
    interface.bind(model)
    return model


def _read_back(
    bundle: Bundle, edited: Model, source: reading.Source, outbox: Outbox, env: Environment
) -> Model:
    """The verdict is about the bytes that are returned, not about the graph in memory."""
    stored = writing.store(bundle, Path(tempfile.mkdtemp(dir=outbox.scratch)) / "result")
    result = requests.checked(
        replace(stored, tags=source.tags if edited.kind is Kind.SAVED_MODEL else None), env.limits
    )
    find = result.module.main.value
    inputs, outputs = (
        {k: find(v.name) for k, v in ends.items()}
        for ends in (edited.module.inputs, edited.module.outputs)
    )
    result.module.set_interface(inputs, outputs)
    signatures = result.signatures
    result.other_scopes = {
        name: signatures[name] for name in edited.other_scopes if name in signatures
    }
    return result
