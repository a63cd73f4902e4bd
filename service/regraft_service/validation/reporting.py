"""One report from the findings of every signature."""

from __future__ import annotations

from dataclasses import replace

from regraft.report import Coverage, Report, SignatureCheck, Verdict
from regraft_service.validation.coverage import MOST_LISTED
from regraft_service.validation.findings import Finding, worst


def report_of(findings: dict[str, Finding]) -> Report:
    # A signature that could not be run lowers the verdict only if something in it was rewritten.
    counted = {
        n: f for n, f in findings.items() if not (f.verdict is Verdict.UNVERIFIED and f.untouched)
    } or findings
    decisive = worst(counted.values())
    name = next(name for name, finding in counted.items() if finding is decisive)
    several = len(findings) > 1
    report = Report(
        decisive.verdict,
        f"in signature '{name}', {decisive.reason}"
        if several and decisive.verdict is not Verdict.EQUIVALENT
        else decisive.reason,
    )
    report.divergence, report.depth_profile = decisive.divergence, decisive.profile
    report.probes, report.latency = len(decisive.samples), next(iter(findings.values())).latency
    if report.divergence:
        report.divergence.signature = name
    for signature, finding in findings.items():
        report.checks += [replace(check, signature=signature) for check in finding.checks]
        report.gradient_checks += [
            replace(check, signature=signature) for check in finding.gradient_checks
        ]
        report.warnings += [text for text in finding.warnings if text not in report.warnings]
        if signature:
            report.signatures.append(SignatureCheck(signature, finding.verdict, finding.reason))
    report.coverage = _coverage(list(findings.values()))
    return report


def _coverage(findings: list[Finding]) -> Coverage | None:
    covered = [(finding, finding.coverage) for finding in findings if finding.coverage]
    if len(covered) <= 1:
        return covered[0][1] if covered else None
    ran = set().union(*(finding.ran for finding, _ in covered))
    outside = sorted(set.intersection(*(finding.outside for finding, _ in covered)) - ran)
    missed = sum(coverage.not_reached for _, coverage in covered)
    names = [name for _, coverage in covered for name in coverage.not_reached_nodes]
    return Coverage(
        len(ran) + len(outside) + missed,
        len(ran),
        len(outside),
        outside[:MOST_LISTED],
        missed,
        names[:MOST_LISTED],
    )
