"""The words for a report's figures, shared by the terminal and the page."""

from __future__ import annotations

import math
import re

from regraft.capabilities import ParameterInfo
from regraft.report import Coverage, Divergence, Latency, Report, StepReport, TensorCheck
from regraft.units import format_bytes


def sentence(text: str) -> str:
    first = text.partition(" ")[0].rstrip(",")
    return text[:1].upper() + text[1:] if first.isalpha() else text


def sizes(report: Report) -> str:
    nodes = f"{report.nodes_before:,} -> {report.nodes_after:,} nodes"
    return f"{nodes}   {format_bytes(report.bytes_before)} -> {format_bytes(report.bytes_after)}"


def changes(step: StepReport) -> str:
    edits = {"added": step.added, "removed": step.removed, "modified": step.modified}
    figures = sorted((step.counts or edits).items(), key=lambda item: -item[1])
    by_rule = step.counts and step.name in ("apply_rules", "lower_ops")
    texts = (f"{n:,} by rule {what}" if by_rule else counted(n, what) for what, n in figures if n)
    return ", ".join(texts) or "no change"


def counted(count: int, what: str) -> str:
    """`what` is in the plural, such as "batch norms folded"."""
    if count == 1:
        ending = r"(?:ies|(?<=ch)es|(?<![aisu])s)\b"
        what = re.sub(ending, lambda found: "y" * (found[0] == "ies"), what, count=1)
    return f"{count:,} {what}"


def error(check: TensorCheck) -> str:
    if not math.isfinite(check.error):
        return check.note or "differs, where the original is zero"
    parts = [f"largest error {check.error:.2g} of its scale" if check.error else "identical"]
    if check.relative_l2 is not None:
        parts.append(f"absolute {check.absolute_error:.2g}, relative L2 {check.relative_l2:.2%}")
    if check.cosine is not None:
        parts.append(f"cosine {check.cosine:.5f}")
    if check.top1_agreement is not None:
        parts.append(f"top-1 agreement {check.top1_agreement:.0%}")
    return ", ".join([*parts, *filter(None, [check.note])])


def blame(divergence: Divergence) -> str:
    parts = {
        f"node '{divergence.node}'" + f" ({divergence.op})" * bool(divergence.op): divergence.node,
        f"in function {divergence.function}": divergence.function,
        f"after step {divergence.step}": divergence.step,
        f"by rule {divergence.rule}": divergence.rule,
    }
    return ", ".join(text for text, is_known in parts.items() if is_known)


def coverage(found: Coverage) -> str:
    text = f"the probes ran {found.ran:,} of {found.rewritten:,} rewritten nodes"
    if found.not_covered:
        text += f"; {found.not_covered:,} are outside the chosen outputs or behind a fixed value"
    return text + (f"; {found.not_reached:,} were not reached" if found.not_reached else "")


def latency(found: Latency) -> str:
    before = f"{found.before_ms:.3g} ms (spread {found.before_spread_ms:.2g})"
    after = f"{found.after_ms:.3g} ms (spread {found.after_spread_ms:.2g})"
    return f"{before} -> {after}, medians of {found.runs} runs"


def parameter(info: ParameterInfo) -> str:
    facts = [info.type, "required" * info.required, "may repeat" * info.repeated]
    return "; ".join(filter(None, [*facts, info.default and f"default {info.default}"]))
