"""A job's messages, as the engine's types."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from regraft import codec
from regraft.errors import Reason, RegraftError
from regraft.paths import inside
from regraft.v1 import regraft_pb2 as pb
from regraft_service.formats import interface, reading
from regraft_service.formats.model import Model
from regraft_service.formats.writing import Form
from regraft_service.ir import checks
from regraft_service.limits import Limits
from regraft_service.runtime.environment import Environment
from regraft_service.validation.hints import Hints, Sample

FORMS = {pb.FORM_TEXT: Form.TEXT, pb.FORM_SAVED_MODEL: Form.SAVED_MODEL}


def source_of(model: pb.Model, files: Path) -> reading.Source:
    name, root = model.name[:300] or "the model", inside(files, model.folder or "model")
    if not root.is_dir():
        raise RegraftError(
            Reason.BAD_UPLOAD, f"{name}: no file of the job is under '{root.name}/'."
        )
    tags = list(model.tags.names) if model.HasField("tags") else None
    return reading.Source(name, root, model.main, model.checkpoint, tags)


def checked(source: reading.Source, limits: Limits) -> Model:
    model = reading.read_model(source, limits)
    try:
        checks.check(model.module)
    except RegraftError as error:
        raise error.within(source.name) from None
    return model


def bind(model: Model, scope: pb.Scope, hints: Hints) -> None:
    valued = {name for sample in hints.feeds for name in sample}
    interface.bind(model, scope.inputs, scope.outputs, scope.signature, valued, hints.named_inputs)


def hints_of(validation: pb.Validation) -> Hints:
    def samples(messages: Iterable[pb.Sample]) -> list[Sample]:
        return [{k: codec.from_message(t) for k, t in m.values.items()} for m in messages]

    for name, bounds in validation.ranges.items():
        if not (bounds.low <= bounds.high and math.isfinite(bounds.high - bounds.low)):
            raise RegraftError(
                Reason.BAD_ARGUMENT,
                f"the range of '{name}' must be finite, with its low end first.",
            )
    return Hints(
        shapes={name: codec.from_message(shape) for name, shape in validation.shapes.items()},
        ranges={name: (bounds.low, bounds.high) for name, bounds in validation.ranges.items()},
        feeds=samples(validation.feeds),
        expected=samples(validation.expected),
        tolerance=validation.tolerance if validation.HasField("tolerance") else None,
        rounding=validation.rounding if validation.HasField("rounding") else None,
        gradients=validation.gradients,
        latency=validation.latency,
        full_import=validation.full_import,
        seed=validation.seed,
    )


def environments(device: int, env: Environment) -> list[Environment]:
    """One for each device that the request wants. `env` has the worker's best."""
    if device in (pb.DEVICE_GPU, pb.DEVICE_BOTH) and env.device != "gpu":
        raise RegraftError(
            Reason.NO_DEVICE, "this server has no GPU. Leave the device out, or use a GPU server."
        )
    on_cpu = replace(env, device="cpu")
    return {pb.DEVICE_CPU: [on_cpu], pb.DEVICE_BOTH: [env, on_cpu]}.get(device, [env])  # type: ignore[call-overload]
