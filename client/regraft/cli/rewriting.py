"""`regraft transform` and `regraft compare`."""

from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from regraft import samples as sample_files
from regraft import sources
from regraft.cli import options as o
from regraft.cli import output
from regraft.render import terminal
from regraft.report import Report, Verdict

_GTT = "As the Graph Transform Tool spells them"


def transform(
    model: Annotated[
        Optional[Path],
        typer.Argument(
            metavar="IN", help="A graph, MetaGraph, SavedModel or archive.", show_default=False
        ),
    ] = None,
    out: Annotated[
        o.File,
        typer.Option(
            "-o",
            "--out",
            "--out_graph",
            help="Where to write: .pb, .pbtxt, .meta, .zip or a folder.",
            show_default=False,
        ),
    ] = None,
    pipeline: Annotated[
        str,
        typer.Option(
            "-t",
            "--transforms",
            metavar="PIPELINE",
            help="The transforms, or @FILE. `regraft transforms` lists them.",
        ),
    ] = "optimize",
    form: Annotated[
        o.Text,
        typer.Option(
            "--form",
            metavar="auto|text|saved_model",
            help="How to write the result, if OUT's ending does not say.",
            show_default=False,
        ),
    ] = None,
    in_graph: Annotated[
        o.File,
        typer.Option(
            "--in_graph", help="The same as IN.", rich_help_panel=_GTT, show_default=False
        ),
    ] = None,
    output_as_text: Annotated[
        o.Text,
        typer.Option(
            "--output_as_text",
            metavar="true|false",
            help="The same as --form text.",
            rich_help_panel=_GTT,
            show_default=False,
        ),
    ] = None,
    inputs: o.Inputs = None,
    outputs: o.Outputs = None,
    signature: o.Signature = None,
    tags: o.Tags = None,
    checkpoint: o.Checkpoint = None,
    rules: o.Rules = None,
    donor: o.Donors = None,
    shape: o.Shapes = None,
    range_: o.Ranges = None,
    feed: o.Feeds = None,
    samples: o.Samples = None,
    expected: o.Expected = None,
    tolerance: o.Tolerance = None,
    rounding: o.Rounding = None,
    gradients: o.Gradients = False,
    latency: o.Timing = False,
    full_import: o.FullImport = False,
    device: o.Device = None,
    seed: o.Seed = 0,
    strict: o.Strict = False,
    no_validate: o.NoValidate = False,
    report: o.Reports = None,
    failing_sample: o.FailingSample = None,
    server: o.Server = None,
    timeout: o.Timeout = None,
    token_file: o.TokenFile = None,
    tls: o.Tls = False,
    ca_file: o.CaFile = None,
    cert_file: o.CertFile = None,
    key_file: o.KeyFile = None,
) -> None:
    """Rewrite a model, and check that it still computes the same thing.

    Exits 1, and writes no model, if the result is `diverged` or `invalid`.
    """
    given, model = dict(locals()), model or in_graph
    if model is None or out is None:
        raise o.usage("name a model and where to write it: regraft transform IN -o OUT")
    donors = o.pairs(donor)
    if "" in donors:
        raise o.usage("--donor takes NAME=PATH, with the name that the pipeline's graft uses.")
    arguments = {
        **o.scope_and_hints(given),
        "form": form or _form_for(out, output_as_text),
        "rules": o.read_text(rules) if rules else None,
        "donors": donors,
        "checkpoint": checkpoint,
        "validate": not no_validate,
    }
    pipeline = o.pipeline_text(pipeline)
    sources.on_disk(model)  # A wrong path should not have to wait for a server to start.
    _refuse_overwriting([*(report or ()), *filter(None, [failing_sample])], [model, out])
    with output.progress_bar("starting") as progress, o.connect(given) as client:
        result = client.transform(model, pipeline, check=False, progress=progress, **arguments)
    passed = _passes(result.report, strict)
    _save_evidence(result.report, given)
    if passed:
        result.save(out)
    output.show(terminal.report_text(result.report, str(out) if passed else ""))
    _finish(result.report, strict, f" {out} was not written.")


def compare(
    before: Annotated[Path, typer.Argument(metavar="A", help="The original.", show_default=False)],
    after: Annotated[
        Path, typer.Argument(metavar="B", help="The model to check against it.", show_default=False)
    ],
    inputs: o.Inputs = None,
    outputs: o.Outputs = None,
    signature: o.Signature = None,
    tags: o.Tags = None,
    shape: o.Shapes = None,
    range_: o.Ranges = None,
    feed: o.Feeds = None,
    samples: o.Samples = None,
    expected: o.Expected = None,
    tolerance: o.Tolerance = None,
    rounding: o.Rounding = None,
    gradients: o.Gradients = False,
    latency: o.Timing = False,
    full_import: o.FullImport = False,
    device: o.Device = None,
    seed: o.Seed = 0,
    strict: o.Strict = False,
    report: o.Reports = None,
    failing_sample: o.FailingSample = None,
    server: o.Server = None,
    timeout: o.Timeout = None,
    token_file: o.TokenFile = None,
    tls: o.Tls = False,
    ca_file: o.CaFile = None,
    cert_file: o.CertFile = None,
    key_file: o.KeyFile = None,
) -> None:
    """Run two models on the same probes, and name the first node where they part.

    Exits 1 if they are `diverged`, or the second is `invalid`.
    """
    given = dict(locals())
    arguments = o.scope_and_hints(given)
    for path in (before, after):
        sources.on_disk(path)
    _refuse_overwriting([*(report or ()), *filter(None, [failing_sample])], [before, after])
    with output.progress_bar("starting") as progress, o.connect(given) as client:
        found = client.compare(before, after, progress=progress, **arguments)
    _save_evidence(found, given)
    output.show(terminal.report_text(found, str(after)))
    _finish(found, strict, "")


def _form_for(out: Path, as_text: Optional[str]) -> str:
    if out.suffix == ".pbtxt" or (as_text or "").lower() in ("true", "1"):
        return "text"
    return "auto" if out.suffix else "saved_model"


def _refuse_overwriting(evidence: list[Path], models: list[Path]) -> None:
    for path in evidence:
        if path.resolve() in [model.resolve() for model in models]:
            raise o.usage(
                f"{path} is named both as a model and as a file to write the evidence to."
            )


def _passes(report: Report, strict: bool) -> bool:
    return not (report.verdict.is_failure or (strict and report.verdict is Verdict.UNVERIFIED))


def _save_evidence(report: Report, given: dict[str, Any]) -> None:
    for path in given["report"] or ():
        report.save(path)
    if given["failing_sample"] and report.divergence:
        sample_files.save_sample(report.divergence.sample, given["failing_sample"])


def _finish(report: Report, strict: bool, consequence: str) -> None:
    if not _passes(report, strict):
        if consequence:
            output.complain("error", f"the result is {report.verdict}.{consequence}")
        raise typer.Exit(1)
    if report.verdict is Verdict.UNVERIFIED:
        output.complain("warning", "the result is unverified; with --strict that is a failure.")
