"""Reports, summaries and connections for a terminal. Users' text is never read as markup."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rich.text import Text

from regraft.capabilities import RuleCheck, TransformInfo
from regraft.inspection import Inspection, Summary, TensorInfo
from regraft.render import phrases
from regraft.report import Report
from regraft.units import format_bytes

VERDICT_STYLES = {
    "equivalent": "bold green",
    "approximate": "bold cyan",
    "changed": "bold blue",
    "unverified": "bold yellow",
    "diverged": "bold red",
    "invalid": "bold red",
    "holds": "green",
    "fails": "bold red",
    "unchecked": "yellow",
    "changes": "blue",
    "failed": "bold red",
}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MOST_ROWS, _WIDEST_LABEL = 12, 44


def safe(text: str, style: str = "") -> Text:
    """A node's name may hold an escape sequence, which a terminal would obey."""
    return Text(_CONTROL.sub(lambda m: repr(m[0])[1:-1], text), style)


def rows(entries: Iterable[Sequence[str]], indent: str = "  ") -> list[Text]:
    """Each entry is a label, its text, and perhaps a style. Lines are not wrapped or cut."""
    entries = list(entries)
    width = min(max((len(entry[0]) for entry in entries), default=0), _WIDEST_LABEL)
    return [
        safe(f"{indent}{label:<{width}}  ") + safe(text, *style) for label, text, *style in entries
    ]


def lines(parts: Iterable[Text]) -> Text:
    return Text("\n").join(parts)


def report_text(report: Report, target: str = "") -> Text:
    head = Text.assemble(
        safe(str(report.verdict), VERDICT_STYLES[report.verdict]),
        safe(f"   {report.model}{f' -> {target}' if target else ''}   {phrases.sizes(report)}"),
    )
    entries: list[tuple[str, ...]] = []
    if report.divergence and (place := phrases.blame(report.divergence)):
        entries.append(("first at", place, "red"))
    for step in report.steps:
        entries.append((step.name, phrases.changes(step)))
        entries += [
            ("", f"left {skip.count:,}: {skip.reason} ({skip.nodes[0]})", "dim")
            for skip in step.skipped[:5]
        ]
        entries += [("", note, "dim") for note in step.notes[:_MOST_ROWS]]
        entries += [("", f"warning: {text}", "yellow") for text in step.warnings]
    several = len(report.signatures) > 1
    checks = sorted(report.checks, key=lambda check: check.passed)
    for check in checks[:_MOST_ROWS]:
        label = f"{check.signature}: {check.name}" if several else check.name
        entries.append((label, phrases.error(check), "" if check.passed else "red"))
    if len(checks) > _MOST_ROWS:
        entries.append(("", f"and {len(checks) - _MOST_ROWS} more outputs", "dim"))
    entries += [(f"gradient for {c.name}", phrases.error(c)) for c in report.gradient_checks[:3]]
    entries += [
        (s.name, f"{s.verdict}: {s.reason}", "yellow")
        for s in report.signatures
        if several and s.verdict == "unverified"
    ]
    if report.coverage and report.coverage.rewritten:
        entries.append(("coverage", phrases.coverage(report.coverage)))
    if report.latency:
        entries.append(("latency", phrases.latency(report.latency)))
    if "gpu" in report.device:
        entries.append(("ran on", report.device))
    entries += [("warning", text, "yellow") for text in report.warnings]
    return lines([head, safe(f"  {phrases.sentence(report.reason)}"), *rows(entries)])


def summary_text(summary: Summary) -> Text:
    def tensors(label: str, infos: Sequence[TensorInfo]) -> list[tuple[str, str]]:
        texts = [
            f"{t.key}  {t.type_text}  ({t.name})" if t.key else f"{t.name}  {t.type_text}"
            for t in infos
        ]
        return _listed(label, texts or ["(none)"])

    inside = (
        f" and {summary.function_nodes:,} in {phrases.counted(len(summary.functions), 'functions')}"
        if summary.functions
        else ""
    )
    head = safe(
        f"{summary.model}   {summary.kind}   {summary.nodes:,} nodes{inside}   "
        f"{summary.parameters:,} parameters",
        "bold",
    )
    entries: list[tuple[str, ...]] = [("problem", text, "red") for text in summary.problems]
    if not summary.signatures:
        entries += [
            *tensors("likely inputs", summary.inputs),
            *tensors("likely outputs", summary.outputs),
        ]
    for signature in summary.signatures:
        entries += [
            ("signature", signature.name, "bold"),
            *tensors("  inputs", signature.inputs),
            *tensors("  outputs", signature.outputs),
        ]
    if summary.tag_sets:
        entries.append(("tags", "; ".join(tags or "(none)" for tags in summary.tag_sets)))
    counts = [
        f"{op} {n:,}" for op, n in sorted(summary.op_counts.items(), key=lambda item: -item[1])
    ]
    entries += _listed("ops", [", ".join(counts[i : i + 5]) for i in range(0, len(counts), 5)], 40)
    if summary.unknown_ops:
        entries.append(("unknown ops", ", ".join(summary.unknown_ops), "yellow"))
    entries += _listed(
        "largest weights",
        [
            f"{w.tensor.name}  {w.tensor.type_text}  {format_bytes(w.size)}"
            for w in summary.largest_weights[:5]
        ],
    )
    functions = sorted(summary.functions.items(), key=lambda item: -item[1])
    entries += _listed("functions", [f"{name}  {size:,} nodes" for name, size in functions], 5)
    entries += _listed("devices", summary.devices)
    writer = f", TensorFlow {summary.tensorflow_version}" if summary.tensorflow_version else ""
    return lines([head, *rows([*entries, ("producer", f"{summary.producer}{writer}")])])


def _listed(label: str, texts: Sequence[str], most: int = 20) -> list[tuple[str, str]]:
    shown = [*texts[:most], *([f"and {len(texts) - most:,} more"] if len(texts) > most else [])]
    return [(label if index == 0 else "", text) for index, text in enumerate(shown)]


def connections_text(inspection: Inspection) -> Text:
    parts = []
    for name, node in inspection.connections.items():
        entries = [
            *_listed("in", [f"{t}  {inspection.tensor(t).type_text}" for t in node["inputs"]]),
            *_listed("after", node["control_inputs"]),
            *_listed("out", [f"{t}  {inspection.tensor(t).type_text}" for t in node["outputs"]]),
            *_listed("read by", node["consumers"]),
            *_listed("before", node["control_consumers"]),
            *_listed("calls", node["calls"]),
        ]
        parts += [
            Text.assemble(safe(name, "bold"), safe(f"  {node['op']}", "cyan")),
            *rows((f"{a:<7}", b) for a, b in entries),
        ]
    return lines(parts)


def transforms_text(transforms: Sequence[TransformInfo]) -> Text:
    return lines(
        rows(((t.name, t.about.partition("\n\n")[0].replace("\n", " ")) for t in transforms), "")
    )


def transform_text(transform: TransformInfo) -> Text:
    entries = [(p.name, f"{p.about} ({phrases.parameter(p)})") for p in transform.parameters]
    head = Text.assemble(safe(transform.name, "bold"), f"   promise: {transform.promise}")
    return lines(
        [head, Text(), safe(transform.about), *([Text(), *rows(entries)] if entries else [])]
    )


def rule_checks_text(checks: Sequence[RuleCheck]) -> Text:
    parts = []
    for check in checks:
        parts.append(
            Text.assemble(
                safe(f"{check.status:<10}", VERDICT_STYLES.get(check.status, "")),
                safe(f"{check.name}: {check.detail}"),
            )
        )
        parts += [safe(f"    {line}") for line in check.counterexample.splitlines()]
    return lines(parts)
