"""Whether two models that agree in value also agree in their gradients."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from regraft.report import Divergence, Verdict
from regraft_service.ir import ops, tensors, traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.tensors import Array
from regraft_service.runtime.environment import CannotRun
from regraft_service.runtime.gradients import GradientSession, NoGradient
from regraft_service.validation import values
from regraft_service.validation.blame import Culprit, name_culprit
from regraft_service.validation.comparison import Comparison
from regraft_service.validation.findings import Finding
from regraft_service.validation.hints import replayable
from regraft_service.validation.matching import Match
from regraft_service.validation.watches import Role, Watch

_MARGIN = 10
"""A gradient is a longer sum than the value it comes from, and rounds more."""
_MOST_LISTED = 20


def check(comparison: Comparison) -> Finding:
    match = comparison.match
    tolerance = _MARGIN * max(watch.tolerance for watch in comparison.outputs)
    watches = [Watch(name, Role.WITNESS, a, b, tolerance) for name, a, b in _sources(match)]
    if not watches or not tolerance:
        return Finding(
            Verdict.UNVERIFIED,
            "gradients were asked for, but there is no float input or weight with a float output.",
        )
    comparison.will(Verdict.UNVERIFIED, "TensorFlow crashed while computing gradients.")
    generated = bool(comparison.prober.generated)
    samples = {i: s for i, s in comparison.samples.items() if not generated or i % 4 != values.TIES}
    results: list[dict[int, dict[Value, Array | None]]] = []
    for side, sources in (
        (match.before, [w.before for w in watches]),
        (match.after, [w.after for w in watches]),
    ):
        outputs = {key: side.outputs[key] for key in match.before.outputs}
        try:
            with GradientSession(
                side.model, outputs, list(side.inputs.values()), sources, side.env, side.options
            ) as session:
                results.append({i: session.gradients(side.feeds(s)) for i, s in samples.items()})
        except CannotRun as error:
            if side is match.before or not isinstance(error, NoGradient):
                who = "original" if side is match.before else "result"
                return Finding(
                    Verdict.UNVERIFIED,
                    f"the values agree, but the {who}'s gradients cannot be computed: {error}.",
                )
            finding = Finding(
                Verdict.DIVERGED,
                f"the result lost its gradient: {error}.",
                divergence=Divergence(error=math.inf),
            )
            node = side.graph.by_name.get(error.node)
            name_culprit(
                finding, Culprit(side.origin(node), node.op) if node else Culprit(error.node, "")
            )
            return finding
    for index in samples:
        pairs = {
            w: _filled(results[0][index][w.before], results[1][index][w.after]) for w in watches
        }
        # A gradient that should be zero is only rounding, of the size of the others'.
        floor = 1e-3 * max(
            float(np.abs(np.nan_to_num(want)).max(initial=0)) for want, _ in pairs.values()
        )
        for watch, (want, got) in pairs.items():
            found = watch.measure(want, got)
            scale = max(found.scale, floor)
            watch.differences[index] = (
                found
                if found.mismatch or not scale
                else replace(found, error=found.absolute / scale)
            )
            watch.has_values |= bool(found.scale)
    return _verdict(watches, comparison)


def _verdict(watches: list[Watch], comparison: Comparison) -> Finding:
    ranked = sorted(watches, key=lambda watch: -watch.worst[1].error)
    checks = [watch.check() for watch in ranked[:_MOST_LISTED]]
    failed = ranked[0]
    if not failed.differs:
        if not any(watch.has_values for watch in watches):
            return Finding(
                Verdict.UNVERIFIED,
                "every gradient is zero on the probes, which proves nothing. Give ranges or real "
                "samples.",
                gradient_checks=checks,
            )
        return Finding(Verdict.EQUIVALENT, "", gradient_checks=checks)
    index, worst = failed.worst
    how = worst.mismatch or f"by {worst.error:.2g} of its scale"
    finding = Finding(
        Verdict.DIVERGED,
        f"the values agree, but the gradient for '{failed.name}' differs: {how}.",
        gradient_checks=checks,
    )
    sample = replayable(comparison.samples[index])
    finding.divergence = Divergence(
        output=f"gradient for {failed.name}",
        error=worst.error,
        tolerance=failed.tolerance,
        sample=sample,
    )
    if node := _suspect([watch for watch in watches if watch.differs], comparison.match):
        name_culprit(finding, Culprit(comparison.match.after.origin(node), node.op))
    return finding


def _sources(match: Match) -> list[tuple[str, Value, Value]]:
    """The float inputs, and the weights that are the same in both models."""
    before, after = match.before, match.after
    found = [
        (key, before.inputs[key], v)
        for key, v in after.inputs.items()
        if key in before.inputs and v.dtype and v.dtype.is_floating
    ]
    for node in after.order:
        is_weight = node.op in ops.VARIABLES or (
            node.op == "Const" and tensors.shape_of(node.tensor)
        )
        old = match.old.get(node)
        if (
            is_weight
            and old in before.members
            and node.attr("dtype").is_floating
            and node not in match.rewritten
        ):
            assert old is not None
            # Merging duplicates gives one weight the gradients of several.
            if len(_readers(old)) == len(_readers(node)):
                found.append((after.origin(node), old.out, node.out))
    return found


def _readers(weight: Node) -> list[Node]:
    readers, stack = list[Node](), [weight]
    while stack:
        for user in stack.pop().users:
            (stack if user.op in ("Identity", "ReadVariableOp") else readers).append(user)
    return [node for node in readers if not node.op.startswith(("Assign", "Save", "VarIs"))]


def _filled(want: Array | None, got: Array | None) -> tuple[Array, Array]:
    """No gradient is a gradient of zero."""
    zeros = (
        np.zeros_like(got if want is None else want)
        if want is not None or got is not None
        else np.zeros(())
    )
    return zeros if want is None else want, zeros if got is None else got


def _suspect(failed: list[Watch], match: Match) -> Node | None:
    """The first rewritten node that lies after every source whose gradient is wrong."""
    shared = set(match.rewritten)
    for watch in failed[:8]:
        shared = (
            shared.intersection(traversal.downstream(watch.after.users, controls=False)) or shared
        )
    suspects = [node for node in match.after.order if node in shared]
    blockers = [node for node in suspects if node.op in ("StopGradient", "PreventGradient")]
    return next(iter(blockers or suspects), None)
