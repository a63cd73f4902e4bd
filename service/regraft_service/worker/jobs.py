"""The jobs that a worker can be given."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from regraft import codec
from regraft.capabilities import Capabilities, ParameterInfo, TransformInfo
from regraft.report import Report, Verdict
from regraft.v1 import regraft_pb2 as pb
from regraft.version import __version__
from regraft_service import handoff
from regraft_service.formats import interface, reading
from regraft_service.inspection import connections, summary
from regraft_service.pipeline import registry
from regraft_service.runtime import devices
from regraft_service.runtime.environment import Environment, OutOfDeviceMemory
from regraft_service.runtime.policy import Policy
from regraft_service.validation import rule_check
from regraft_service.worker import comparing, requests, transforming
from regraft_service.worker.answers import Outbox, Send

_NODES_A_MESSAGE = 2000


def warm_up(terms: handoff.Terms) -> None:
    """Start TensorFlow's threads and devices while nobody is waiting."""
    devices.prove(_environment(terms, terms.limits.max_job_time))


def run(order: handoff.Order, terms: handoff.Terms, send: Send) -> handoff.Outcome:
    env, outbox = _environment(terms, order.seconds), Outbox(terms.folder, send)
    if order.method == "Probe":
        return handoff.Outcome(outbox.messages([codec.to_message(capabilities(env))]))
    folder = terms.folder / handoff.JOB_FOLDER
    data, files = (folder / handoff.JOB_FILE).read_bytes(), folder / handoff.FILES_FOLDER
    if order.method == "Inspect":
        return handoff.Outcome(
            outbox.messages(_inspect(pb.InspectJob.FromString(data), files, env, outbox))
        )
    if order.method == "CheckRules":
        checks = rule_check.check_rules(pb.CheckRulesRequest.FromString(data).rules, env)
        response = pb.CheckRulesResponse(checks=[dataclasses.asdict(check) for check in checks])
        return handoff.Outcome(outbox.messages([response]))
    work: Callable[..., handoff.Outcome] = (
        transforming.transform if order.method == "Transform" else comparing.compare
    )
    job = getattr(pb, f"{order.method}Job").FromString(data)
    stamp = Report(
        Verdict.UNVERIFIED, request_id=order.request_id, tensorflow_version=tf.__version__
    )
    try:
        return work(job, files, requests.environments(job.validation.device, env), outbox, stamp)
    except OutOfDeviceMemory:
        stamp.warnings.append("the GPU ran out of memory, so the job ran on the CPU")
        outcome = work(job, files, [dataclasses.replace(env, device="cpu")], outbox, stamp)
        return dataclasses.replace(outcome, fell_back_to_cpu=True)


def _environment(terms: handoff.Terms, seconds: float) -> Environment:
    device = "gpu" if terms.gpu else "cpu"
    return Environment(terms.limits, Policy(terms.allowed_ops), device, time.monotonic() + seconds)


def _inspect(job: pb.InspectJob, files: Path, env: Environment, outbox: Outbox) -> Iterator[Any]:
    outbox.progress("reading")
    model = reading.read_model(requests.source_of(job.model, files), env.limits, any_tags=True)
    module, problems = model.module, summary.problems_of(model)
    interface.bind(model, signature=job.signature)
    ends = [] if model.signature else [*module.inputs.values(), *module.outputs.values()]
    wanted = ends if job.summary_only else connections.all_values(module)
    # What is fed makes no difference to a description, and a broken graph must not reach
    # TensorFlow.
    module.fed.clear()
    shapes = connections.shapes_of(wanted, None if problems else env)
    yield pb.InspectResponse(summary=codec.to_message(summary.summarize(model, shapes, problems)))
    nodes = iter(() if job.summary_only else connections.describe_nodes(module, shapes))
    while batch := list(itertools.islice(nodes, _NODES_A_MESSAGE)):
        yield pb.InspectResponse(nodes=pb.Nodes(nodes=map(codec.to_message, batch)))


def capabilities(env: Environment) -> Capabilities:
    """The server fills in the devices and the confinement."""
    transforms = [
        TransformInfo(
            name,
            transform.about,
            transform.promise.value,
            [
                ParameterInfo(p.name, p.type_name, p.about, p.required, p.repeated, p.default_text)
                for p in transform.parameters
            ],
        )
        for name, transform in registry.transforms().items()
    ]
    return Capabilities(
        __version__, tf.__version__, transforms, dataclasses.asdict(env.limits), [], False
    )
