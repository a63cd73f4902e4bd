"""The Compare job."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from regraft import codec
from regraft.errors import Reason, RegraftError
from regraft.report import Report, Verdict
from regraft.v1 import regraft_pb2 as pb
from regraft_service import handoff
from regraft_service.formats import likely, writing
from regraft_service.formats.model import Model
from regraft_service.ir.graph import Value
from regraft_service.runtime.environment import Environment
from regraft_service.validation import verdicts
from regraft_service.worker import requests
from regraft_service.worker.answers import Outbox
from regraft_service.worker.transforming import size_of, with_evidence


def compare(
    job: pb.CompareJob, files: Path, envs: Sequence[Environment], outbox: Outbox, stamp: Report
) -> handoff.Outcome:
    limits, hints = envs[0].limits, requests.hints_of(job.validation)
    outbox.progress("reading")
    before = requests.checked(requests.source_of(job.before, files), limits)
    requests.bind(before, job.scope, hints)
    hints = hints.keyed(before.module.inputs, before.module.outputs)
    base = replace(
        stamp,
        model=before.name,
        compared_with=job.after.name[:300],
        nodes_before=before.module.node_count,
        bytes_before=size_of(before),
    )

    def outcome(found: Report) -> handoff.Outcome:
        response = pb.CompareResponse(report=codec.to_message(with_evidence(base, found)))
        return handoff.Outcome(outbox.messages([response]), verdict=found.verdict.value)

    try:
        after = requests.checked(requests.source_of(job.after, files), limits)
    except RegraftError as error:
        # A broken graph is a finding about the tool that made it. An unreadable file is not.
        if error.reason is not Reason.BAD_GRAPH:
            raise
        return outcome(Report(Verdict.INVALID, error.message))
    base.nodes_after, base.bytes_after = after.module.node_count, size_of(after)
    problem = _bind_like(after, before)
    base.inputs = {key: value.name for key, value in after.module.inputs.items()}
    base.outputs = {key: value.name for key, value in after.module.outputs.items()}
    if problem or job.validation.skip:
        return outcome(
            Report(Verdict.INVALID, problem)
            if problem
            else Report(Verdict.UNVERIFIED, "validation was skipped on request.")
        )
    outbox.progress("validating")
    return outcome(
        verdicts.validate(before, after, (), hints, envs, outbox.will_maker(outcome, envs[0]))
    )


def _bind_like(after: Model, before: Model) -> str | None:
    """Find each of the first model's inputs and outputs in the second, by key or by name."""
    signatures, graph = after.signatures, after.module.main
    ends = signatures.get(before.signature or "serving_default")

    def find(values: dict[str, Value], keys: dict[str, str]) -> dict[str, Value]:
        found = {}
        for key, value in values.items():
            for name in (keys.get(key), keys.get(writing.signature_key(key)), value.name):
                with contextlib.suppress(RegraftError):
                    found[key] = graph.value(name or "")
                    break
        return found

    inputs, outputs = (
        find(before.module.inputs, ends.inputs if ends else {}),
        find(before.module.outputs, ends.outputs if ends else {}),
    )
    after.module.set_interface(inputs, outputs)
    if signatures:
        after.other_scopes = {
            name: signatures[name] for name in before.other_scopes if name in signatures
        }
    else:
        before.other_scopes = {}  # A frozen graph can only stand for one signature.
    if missing := [key for key in before.module.outputs if key not in outputs]:
        return (
            f"{after.name} has no output '{missing[0]}'. If the models end differently, name the "
            "outputs that they share."
        )
    if lost := _lost_key(before, after):
        return f"{after.name} has no {lost}, which callers of {before.name} use."
    if unfed := likely.likely_inputs(outputs.values(), set(inputs.values()), defaults=False):
        return f"{after.name} needs the input '{unfed[0].name}', which {before.name} does not."
    return None


def _lost_key(before: Model, after: Model) -> str | None:
    """A tensor of the same name is no use to a caller who asks for it by a signature's key."""
    old, signatures = before.signatures.get(before.signature), after.signatures
    if old is None or not signatures:
        return None
    if (new := signatures.get(before.signature)) is None:
        return f"signature '{before.signature}'"
    lost = (key for key in before.module.outputs if key in old.outputs and key not in new.outputs)
    if key := next(lost, None):
        return f"output key '{key}'"
    renamed = (k for k in old.inputs if k not in new.inputs and k in after.module.inputs)
    return next((f"input key '{key}'" for key in renamed if new.inputs.keys() - old.inputs), None)
