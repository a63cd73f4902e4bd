"""A Kubeflow Pipelines component that calls a regraft server."""

# Kubeflow reads the annotations of the component's function, so they must not be postponed.

from typing import Any

from kfp import dsl
from kfp.dsl import HTML, Input, Metrics, Model, Output


def transform_component(image: str) -> Any:
    """The component, to run in `image`, which must have regraft-client[kubeflow] installed.

    The task fails unless the verdict is among `allow`, so nothing downstream gets an unchecked
    model. It reads a bearer token from REGRAFT_TOKEN, and a CA's path from REGRAFT_CA_FILE.
    """
    return dsl.component(regraft_transform, base_image=image, install_kfp_package=False)


def regraft_transform(
    model: Input[Model],
    server: str,
    transformed: Output[Model],
    report: Output[HTML],
    metrics: Output[Metrics],
    pipeline: str = "optimize",
    allow: str = "equivalent",
    options: str = "{}",
) -> str:
    """Rewrite a TensorFlow model, and check that it still computes the same thing.

    Args:
        server: The regraft server, as HOST:PORT.
        pipeline: The transforms to apply.
        allow: The verdicts that let the task succeed, joined by commas.
        options: Further arguments of Client.transform, as a JSON object.

    Returns:
        The verdict.
    """
    # Kubeflow runs this function's source alone, so it imports what it needs.
    import json
    import os
    from pathlib import Path

    import regraft

    token, ca_file = os.environ.get("REGRAFT_TOKEN"), os.environ.get("REGRAFT_CA_FILE")
    with regraft.Client(server, token=token, ca_file=ca_file) as client:
        result = client.transform(model.path, pipeline, check=False, **json.loads(options))
    found = result.report
    print(found)
    Path(report.path).write_text(found.to_html(), encoding="utf-8")
    for name in ("nodes_before", "nodes_after", "bytes_before", "bytes_after", "probes"):
        metrics.log_metric(name, getattr(found, name))
    if found.verdict.is_failure or found.verdict not in [word.strip() for word in allow.split(",")]:
        raise regraft.ValidationError(result)
    result.save(transformed.path)
    transformed.metadata.update(verdict=found.verdict.value, pipeline=pipeline, kind=result.kind)
    return found.verdict.value
