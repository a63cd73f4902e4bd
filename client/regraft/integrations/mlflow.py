"""Transform an MLflow model, log the evidence, and register it if the verdict allows."""

from __future__ import annotations

import contextlib
import math
import tempfile
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
import yaml
from mlflow.exceptions import MlflowException

from regraft import sources
from regraft.client import Client
from regraft.errors import Reason, RegraftError
from regraft.report import Report, Verdict


@dataclass(frozen=True)
class Logged:
    report: Report
    run_id: str
    model_uri: str | None = None
    """Where the new model was logged; None if the verdict did not allow it."""
    version: str | None = None
    """Its version in the registry, if it was registered."""


def transform_model(
    client: Client,
    model_uri: str,
    pipeline: str = "optimize",
    *,
    register_as: str | None = None,
    allow: Collection[str] = ("equivalent",),
    **options: Any,
) -> Logged:
    """Rewrite the SavedModel of a `models:/` or `runs:/` model, in the active run or a new one.

    The report, its figures and the verdict are always logged. The model is logged, and registered
    under `register_as`, only if its verdict is among `allow`. `options` go to `Client.transform`.
    """
    permitted = [verdict.value for verdict in Verdict if not verdict.is_failure]
    if isinstance(allow, str) or not set(allow) <= set(permitted):
        raise RegraftError(
            Reason.BAD_ARGUMENT, f"allow must be a list of some of: {', '.join(permitted)}."
        )
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        root, saved_model = _download(model_uri, scratch)
        result = client.transform(saved_model, pipeline, form="saved_model", check=False, **options)
        report = result.report
        report.model = model_uri
        active = mlflow.active_run()
        with contextlib.nullcontext(active) if active else mlflow.start_run() as run:
            run_id = run.info.run_id
            tags = {
                "regraft.verdict": report.verdict.value,
                "regraft.source": model_uri,
                "regraft.pipeline": pipeline,
            }
            _log_evidence(report, tags)
            if report.verdict.value not in allow:
                return Logged(report, run_id)
            result.save(saved_model)
            _give_new_identity(root / "MLmodel", run_id)
            mlflow.log_artifacts(str(root), "model")
            source = mlflow.get_artifact_uri("model")
    version = _register(register_as, source, run_id, tags) if register_as else None
    return Logged(report, run_id, f"runs:/{run_id}/model", version)


def _download(model_uri: str, scratch: str) -> tuple[Path, Path]:
    """A copy of the MLflow model's folder, and the SavedModel in it."""
    try:
        root = Path(mlflow.artifacts.download_artifacts(model_uri, dst_path=scratch))
        flavor = yaml.safe_load((root / "MLmodel").read_text())["flavors"].get("tensorflow", {})
    except (MlflowException, OSError) as error:
        raise RegraftError(
            Reason.FILE_ERROR, f"cannot fetch the model {model_uri}: {error}"
        ) from None
    saved_model = (root / flavor.get("saved_model_dir", "")).resolve()
    is_a_copy = saved_model.is_relative_to(Path(scratch).resolve())
    if not (is_a_copy and sources.is_saved_model(saved_model)):
        message = (
            f"{model_uri} holds no SavedModel. Log a tf.Module with mlflow.tensorflow.log_model; "
            "Keras's own format would rebuild the old layers."
        )
        raise RegraftError(Reason.BAD_MODEL, message)
    return root, saved_model


def _log_evidence(report: Report, tags: dict[str, str]) -> None:
    figures: dict[str, float] = {
        name: getattr(report, name)
        for name in ("nodes_before", "nodes_after", "bytes_before", "bytes_after", "probes")
    }
    if report.checks:
        figures["largest_error"] = max(check.error for check in report.checks)
    if report.latency:
        figures.update(
            latency_before_ms=report.latency.before_ms, latency_after_ms=report.latency.after_ms
        )
    mlflow.set_tags(tags)
    mlflow.log_metrics(
        {f"regraft.{name}": value for name, value in figures.items() if math.isfinite(value)}
    )
    mlflow.log_text(report.to_json(), "regraft/report.json")
    mlflow.log_text(report.to_html(), "regraft/report.html")


def _give_new_identity(description: Path, run_id: str) -> None:
    fields = yaml.safe_load(description.read_text())
    for stale in ("model_id", "model_size_bytes", "utc_time_created"):
        fields.pop(stale, None)
    fields.update(run_id=run_id, artifact_path="model", model_uuid=uuid.uuid4().hex)
    description.write_text(yaml.safe_dump(fields))
    (description.parent / "registered_model_meta").unlink(missing_ok=True)


def _register(name: str, source: str, run_id: str, tags: dict[str, str]) -> str:
    registry = mlflow.MlflowClient()
    try:
        registry.create_registered_model(name)
    except MlflowException as error:
        if "ALREADY_EXISTS" not in error.error_code:
            raise
    return str(registry.create_model_version(name, source, run_id, tags).version)
