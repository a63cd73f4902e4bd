"""`regraft transform` and `regraft compare`."""

from pathlib import Path
from typing import Annotated

import typer

from regraft import results, samples, sources
from regraft.cli import options as o
from regraft.cli import output
from regraft.render import terminal
from regraft.report import Report, Verdict

_GTT = "As the Graph Transform Tool spells them"


@o.with_groups
def transform(
    context: typer.Context,
    *,
    model: Annotated[o.File, o.argument("IN", "A graph, MetaGraph, SavedModel or archive.")] = None,
    out: Annotated[
        o.File,
        o.option(
            "-o --out --out_graph", "OUT", "Where to write: .pb, .pbtxt, .meta, .zip or a folder."
        ),
    ] = None,
    pipeline: o.Pipeline = None,
    form: Annotated[
        o.Text,
        o.option(
            "--form",
            "auto|text|saved_model",
            "How to write the result, if OUT's ending does not say.",
        ),
    ] = None,
    comparison: o.Comparison,
    no_validate: o.NoValidate = False,
    checkpoint: Annotated[
        o.File, o.scope("--checkpoint", "PREFIX", "A graph's checkpoint: its prefix or its folder.")
    ] = None,
    rules: o.Rules = None,
    donor: Annotated[
        o.Texts, o.scope("--donor", "NAME=PATH", "A model for graft. May repeat.")
    ] = None,
    server: o.Server,
    in_graph: Annotated[o.File, o.option("--in_graph", "IN", "The same as IN.", panel=_GTT)] = None,
    output_as_text: Annotated[
        o.Text, o.option("--output_as_text", "true|false", "The same as --form text.", panel=_GTT)
    ] = None,
) -> None:
    """Rewrite a model, and check that it still computes the same thing.

    Exits 1, and writes no model, if the result is `diverged` or `invalid`.
    """
    o.refuse_extra(context, "Put -o before the output, and quotes around the pipeline.")
    if model and in_graph:
        raise o.usage(
            f"both '{in_graph}' and '{model}' are named as the input. Give one, and put quotes "
            "around the pipeline."
        )
    model = model or in_graph
    if model is None or out is None:
        raise o.usage("name a model and where to write it: regraft transform IN -o OUT")
    donors = o.pairs(donor)
    if "" in donors:
        raise o.usage("--donor takes NAME=PATH, with the name that the pipeline's graft uses.")
    _check_output(out)
    arguments = {
        **comparison.arguments(),
        "pipeline": o.pipeline_text(pipeline),
        "form": form or _form_for(out, output_as_text),
        "rules": o.rules_text(rules),
        "donors": donors,
        "checkpoint": checkpoint,
        "validate": not no_validate,
        "timeout": server.timeout,
    }
    sources.on_disk(model)  # A wrong path should not have to wait for a server to start.
    _check_evidence(comparison, [model, out])
    with output.progress_bar("starting") as progress, server.connect() as client:
        result = client.transform(model, check=False, progress=progress, **arguments)
    passed = _passes(result.report, comparison.strict)
    _save_evidence(result.report, comparison)
    if passed:
        result.save(out)
    output.show(terminal.report_text(result.report, str(out) if passed else ""))
    _finish(result.report, comparison.strict, f" {out} was not written.")


@o.with_groups
def compare(
    before: Annotated[Path, o.argument("A", "The original.")],
    after: Annotated[Path, o.argument("B", "The model to check against it.")],
    comparison: o.Comparison,
    server: o.Server,
) -> None:
    """Run two models on the same probes, and name the first node where they part.

    Exits 1 if they are `diverged`, or the second is `invalid`.
    """
    arguments = comparison.arguments()
    for path in (before, after):
        sources.on_disk(path)
    _check_evidence(comparison, [before, after])
    with output.progress_bar("starting") as progress, server.connect() as client:
        found = client.compare(
            before, after, timeout=server.timeout, progress=progress, **arguments
        )
    _save_evidence(found, comparison)
    output.show(terminal.report_text(found, str(after)))
    _finish(found, comparison.strict, "")


def _form_for(out: Path, as_text: o.Text) -> str:
    if out.suffix == ".pbtxt" or (as_text or "").lower() in ("true", "1"):
        return "text"
    return "auto" if out.suffix and not out.is_dir() else "saved_model"


def _check_output(out: Path) -> None:
    if str(out) == "-":
        raise o.usage("a model cannot go to standard output. Name a file or a folder after -o.")
    results.check_ending(out)


def _check_evidence(comparison: o.Comparison, models: list[Path]) -> None:
    reports = comparison.reports or []
    for path in filter(None, [*reports, comparison.failing_sample]):
        if path.resolve() in [model.resolve() for model in models]:
            raise o.usage(
                f"{path} is named both as a model and as a file to write the evidence to."
            )
    for path in reports:
        if path.suffix.lower() not in (".json", ".html", ".htm"):
            raise o.usage(f"--report {path}: end the name in .html for a page, or .json for data.")


def _passes(report: Report, strict: bool) -> bool:
    return not (report.verdict.is_failure or (strict and report.verdict is Verdict.UNVERIFIED))


def _save_evidence(report: Report, comparison: o.Comparison) -> None:
    for path in comparison.reports or ():
        report.save(path)
    if comparison.failing_sample and report.divergence:
        samples.save_sample(report.divergence.sample, comparison.failing_sample)


def _finish(report: Report, strict: bool, consequence: str) -> None:
    if not _passes(report, strict):
        if consequence:
            output.complain("error", f"the result is {report.verdict}.{consequence}")
        raise typer.Exit(1)
    if report.verdict is Verdict.UNVERIFIED:
        output.complain("warning", "the result is unverified; with --strict that is a failure.")
