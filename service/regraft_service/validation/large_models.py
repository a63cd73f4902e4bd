"""The short way for a large model and an exact pipeline: a proof, and the result run as served.

TensorFlow's optimizers take longer than all the rest, so they work on another core meanwhile.
Whatever does not end in `equivalent` here is validated again the usual way, which says why.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from regraft.report import Verdict
from regraft_service.formats.model import Model
from regraft_service.ir.journal import Promise
from regraft_service.validation import conclusion
from regraft_service.validation.findings import Finding, Settled
from regraft_service.validation.proof.outcome import Proof
from regraft_service.validation.testing.comparison import Comparison

_MANY_NODES, _MANY_BYTES = 5000, 128 << 20


def is_large(model: Model) -> bool:
    return model.module.node_count > _MANY_NODES or model.size > _MANY_BYTES


def applies(runs: Comparison) -> bool:
    hints = runs.hints
    asks_more = hints.expected or hints.gradients or hints.latency or hints.gates.has_others
    return is_large(runs.before.model) and runs.claim.promise is Promise.EXACT and not asks_more


def validate(runs: Comparison, prove: Callable[[], Proof]) -> Finding | None:
    """The finding, if it is `equivalent`. `prove` must remember its answer."""
    references = runs.before.env.references
    runs.is_served = True
    try:
        runs.check_interfaces()
        runs.prepare()
        is_right = not runs.gap and _prove_while_optimizing(runs, prove)
        if is_right:
            runs.probe()
            # Against stale references, any difference could pass for the original's own noise.
            is_doubtful = runs.noisy and references.has_earlier
            is_right = runs.is_comparable and not runs.failed() and not is_doubtful
    except Settled:
        is_right = False
    if not is_right:
        references.clear()
    finding = conclusion.conclude(runs, prove) if is_right else None
    runs.close()
    return finding if finding and finding.verdict is Verdict.EQUIVALENT else None


def _prove_while_optimizing(runs: Comparison, prove: Callable[[], Proof]) -> bool:
    runs.run_original_first()
    if runs.before.model.size > _MANY_BYTES:  # Each session may hold a copy of the weights.
        runs.free_original()
    with runs.fallback.overlapping(runs.served_at_once), ThreadPoolExecutor(1) as thread:
        optimizing = [thread.submit(plan) for plan in runs.served_plans()]
        runs.free_original()
        is_proved = prove().open is None
        runs.before.env.progress("waiting for TensorFlow's optimizers")
        runs.fallback.give_up_on(runs.served_at_once, runs.after.optimizer_seconds(0))
        for future in optimizing:
            future.result()
    return is_proved
