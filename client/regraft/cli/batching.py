"""`regraft batch`."""

import os
import re
from typing import Annotated, Optional

import typer

from regraft.cli import options as o
from regraft.cli import output


def batch(
    source: Annotated[
        str,
        typer.Argument(
            metavar="IN",
            help="A folder, a quoted glob, or a manifest (CSV, JSON Lines, YAML); a path or a URL.",
            show_default=False,
        ),
    ],
    out: Annotated[
        str,
        typer.Option(
            "-o",
            "--out",
            metavar="OUT",
            help="The folder or URL that will mirror IN.",
            show_default=False,
        ),
    ],
    pipeline: Annotated[
        str,
        typer.Option(
            "-t",
            "--transforms",
            metavar="PIPELINE",
            help="The transforms, or @FILE, where a manifest gives none.",
        ),
    ] = "optimize",
    shard: Annotated[
        o.Text,
        typer.Option(
            "--shard",
            metavar="I/N",
            help="Do part I of N, counted from 0. With N alone, I is JOB_COMPLETION_INDEX.",
            show_default=False,
        ),
    ] = None,
    jobs: Annotated[
        Optional[int],
        typer.Option("--jobs", "-j", min=1, help="Models in progress at once.", show_default=False),
    ] = None,
    storage_option: Annotated[
        o.Texts,
        typer.Option(
            "--storage-option",
            metavar="KEY=VALUE",
            help="For fsspec, such as endpoint_url. May repeat.",
            show_default=False,
        ),
    ] = None,
    rules: o.Rules = None,
    tolerance: o.Tolerance = None,
    rounding: o.Rounding = None,
    gradients: o.Gradients = False,
    device: o.Device = None,
    strict: o.Strict = False,
    no_validate: o.NoValidate = False,
    server: o.Server = None,
    timeout: o.Timeout = None,
    token_file: o.TokenFile = None,
    tls: o.Tls = False,
    ca_file: o.CaFile = None,
    cert_file: o.CertFile = None,
    key_file: o.KeyFile = None,
) -> None:
    """Convert many models. A second run does only what is missing or has changed.

    Exits 1 if any model was not converted.
    """
    given = dict(locals())
    from regraft import batch as batches  # fsspec is slow to import for `--help`.
    from regraft import samples

    part, pipeline, rule_text = (
        _shard(shard),
        o.pipeline_text(pipeline),
        rules and o.read_text(rules),
    )
    storage = {
        key: samples.parse_value(text) if text.lower() in ("true", "false") else text
        for key, text in o.pairs(storage_option).items()
    }
    entries = batches.find_entries(source, out, storage)
    with output.progress_bar("starting") as progress, o.connect(given, jobs) as client:
        client.capabilities(timeout=timeout)  # A server that is down is one error, not one a model.
        summary = batches.run_batch(
            client,
            entries,
            out,
            pipeline,
            shard=part,
            jobs=jobs or max(min(os.cpu_count() or 1, 16), 4),
            strict=strict,
            storage_options=storage,
            progress=progress,
            rules=rule_text,
            tolerance=tolerance,
            rounding=rounding,
            gradients=gradients,
            device=device,
            validate=not no_validate,
            timeout=timeout,
        )
    output.show(summary.text())
    if summary.failed:
        raise typer.Exit(1)


def _shard(text: Optional[str]) -> Optional[tuple[int, int]]:
    if text is None:
        return None
    if "/" not in text and "JOB_COMPLETION_INDEX" in os.environ:
        text = f"{os.environ['JOB_COMPLETION_INDEX']}/{text}"
    found = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", text)
    if not found or int(found[1]) >= int(found[2]):
        raise o.usage(
            "--shard takes I/N with I from 0 to N-1, or N alone where JOB_COMPLETION_INDEX is "
            f"set; not '{text}'."
        )
    return int(found[1]), int(found[2])
