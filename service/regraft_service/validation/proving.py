"""Putting a comparison to the prover, under as few assumptions as will do."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from regraft.report import Verdict
from regraft_service.ir.tensors import fits, merge
from regraft_service.runtime.samples import Feed
from regraft_service.validation import interfaces
from regraft_service.validation.fallback import THE_PROOF
from regraft_service.validation.hints import Sample
from regraft_service.validation.inputs import domains
from regraft_service.validation.proof.outcome import Open, Proof
from regraft_service.validation.proof.prover import Assumptions, Program, prove
from regraft_service.validation.testing.comparison import Comparison

_LONGEST_VALUE = 40


def prove_equal(runs: Comparison) -> Proof:
    """The values that the caller fixed are assumed only if the proof fails without them."""
    if THE_PROOF in runs.fallback.crashed:
        return Proof(open=Open("TensorFlow crashed on a part of the graph"))
    runs.fallback.set(Verdict.UNVERIFIED, "TensorFlow crashed during the proof.", run=THE_PROOF)
    before, after = runs.before, runs.after
    shapes = {key: domains.declared_shape(key, before) for key in before.inputs}
    fixed = _fixed_values(runs.hints.feeds, shapes)
    for key, shape in interfaces.narrower_shapes(before, after).items():
        shapes[key] = merge(shapes[key], shape)
    # A hint may overrule the shape that an inner tensor had, and then that shape is no fact.
    for key, shape in runs.hints.given_shapes():
        if key in shapes and not fits(shape, shapes[key]) and not domains.is_declared(key, before):
            shapes[key] = None
    programs = [Program(side.model, side.inputs, side.outputs) for side in (before, after)]
    for kept, (fed, _) in after.carried.items():
        shapes[kept.input] = after.model.module.declared_shape(fed.node)
    assumed = Assumptions(runs.claim.fixed, shapes, runs.hints.ranges, list(after.carried))
    proof = prove(programs[0], programs[1], assumed, before.env, runs.claim.renames)
    if proof.open and 0 < len(fixed) < len(before.inputs.keys() - runs.claim.fixed.keys()):
        assumed = replace(assumed, values=fixed | runs.claim.fixed)
        proof = prove(programs[0], programs[1], assumed, before.env, runs.claim.renames)
    proof.assumptions = [
        *(f"'{key}' is {_value_text(value)}" for key, value in assumed.values.items()),
        *(
            f"'{key}' is within {a:g} to {b:g}"
            for key, (a, b) in assumed.ranges.items()
            if proof.used_ranges
        ),
    ]
    return proof


def chained(proofs: Iterable[Proof]) -> Proof:
    """The proof of a pipeline from those of its steps. It ends at the first that is open."""
    total = Proof()
    for proof in proofs:
        total.open, total.live = proof.open, proof.live
        total.proved += proof.proved
        total.tested += proof.tested
        total.lost_checks += proof.lost_checks
        total.assumptions = list(dict.fromkeys([*total.assumptions, *proof.assumptions]))
        if proof.open:
            break
    return total


def _fixed_values(
    feeds: Sequence[Feed], shapes: dict[str, tuple[int | None, ...] | None]
) -> Sample:
    """The fed values that are the same in every sample, of inputs that have no free size."""
    return {
        key: np.asarray(value)
        for key, value in (feeds[0] if feeds else {}).items()
        if key in shapes and (value.shape == shapes[key] or (not value.ndim and not shapes[key]))
        if all(key in sample and np.array_equal(sample[key], value) for sample in feeds)
    }


def _value_text(value: np.ndarray) -> str:
    text = str(value.tolist()) if value.size < _LONGEST_VALUE else ""
    return text if 0 < len(text) <= _LONGEST_VALUE else "the value that was fed"
