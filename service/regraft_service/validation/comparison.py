"""Two models run on the same probes, and what each watched tensor did."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from regraft.report import Verdict
from regraft_service.formats import likely
from regraft_service.ir import ops, traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.journal import Promise
from regraft_service.ir.tensors import Array
from regraft_service.runtime.environment import CannotRun, NotAllowed, TimedOut
from regraft_service.validation import (
    corners,
    coverage,
    interfaces,
    noise,
    selecting,
    stored,
    watches,
)
from regraft_service.validation.findings import Finding, Will, no_will
from regraft_service.validation.hints import DEFAULT_BUDGET, Hints, Sample
from regraft_service.validation.matching import Match
from regraft_service.validation.probes import Prober, shape_text
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import Role, Watch

_MOST_PROBES = 24
_CPU_ONLY_LIMITS = ("NHWC", "NDHWC", "on the CPU", "on CPU", "device type CPU")


@dataclass(frozen=True)
class Terms:
    """What is claimed of the difference between two models."""

    promise: Promise = Promise.EXACT
    budget: float = DEFAULT_BUDGET
    renames: Mapping[str, str] = field(default_factory=dict)
    fixed: Sample = field(default_factory=dict)
    """Inputs of the first model that are constants in the second."""
    may_narrow: bool = False
    """Whether the second model may ask more of its inputs, as a pipeline can tell it to."""


class Settled(Exception):
    def __init__(self, verdict: Verdict, reason: str) -> None:
        self.finding = Finding(verdict, reason)


class Comparison:
    def __init__(
        self, before: Side, after: Side, terms: Terms, hints: Hints, will: Will = no_will
    ) -> None:
        self.before, self.after, self.terms = before, after, terms
        self.hints, self.will = hints, will
        self.samples: dict[int, Sample] = {}
        self.warnings: list[str] = []
        self.gap = ""
        """Why some outputs cannot be compared."""
        self.noisy: set[int] = set()
        """The probes that were set aside."""
        self.untouched = False

    def run(self) -> None:
        """Raises `Settled` if the verdict is plain before the probes are done."""
        before, after = self.before, self.after
        if self.terms.promise is Promise.CHANGES and (key := interfaces.quantized(before, after)):
            raise Settled(Verdict.CHANGED, f"input '{key}' now takes eight bits, as was asked.")
        if problem := interfaces.mismatch(before, after, self.terms.may_narrow):
            raise Settled(Verdict.INVALID, f"{problem}.")
        self.will(Verdict.UNVERIFIED, "TensorFlow crashed while running the original.")
        before.may_be_lenient = True
        fixed = {key for sample in (*self.hints.feeds, self.terms.fixed) for key in sample}
        for key in interfaces.computed_defaults(before, after, fixed):
            for side in (before, after):
                side.outputs[f"{key} (default)"] = side.inputs[key].node.inputs[0]
        self.match = Match(before.flat, after.flat, self.terms.renames)
        is_rewritten = self.match.replaced or any(map(self._is_needed, self.match.rewritten))
        self.untouched = not is_rewritten and not stored.files_differ(self.match)
        self._set_aside_what_cannot_run()
        self._prepare()
        self._probe()

    @property
    def is_comparable(self) -> bool:
        """After `run`: whether both models ran, all the way to their outputs."""
        return bool(self.samples) and not self.gap

    def _is_needed(self, node: Node) -> bool:
        return node in self.match.after.members or node.graph in self.match.after.functions

    def _set_aside_what_cannot_run(self) -> None:
        """Where an output is behind an op that cannot run, take the tensors ahead of that op."""
        before, after = self.before, self.after
        for side, who in ((before, "original"), (after, "result")):
            if obstacle := side.obstacle(side.members):
                advice = "Choose inputs and outputs that leave it out"
                if not after.obstacle(after.members):
                    advice = "Give feeds and expected outputs to check the result alone"
                self.gap = self.gap or f"the {who} cannot run here: {obstacle}. {advice}."
        if not self.gap:
            return
        flat_before, flat_after = self.match.before, self.match.after
        blocked = [
            traversal.downstream([n for n in s.members if s.obstacle([n])])
            for s in (flat_before, flat_after)
        ]
        pairs = {
            key: (old, flat_after.outputs[key])
            for key, old in flat_before.outputs.items()
            if old.node not in blocked[0] and flat_after.outputs[key].node not in blocked[1]
        }
        fed = set(flat_after.inputs.values())
        for new in (v for node in blocked[1] if node in flat_after.members for v in node.inputs):
            old = self.match.counterpart(new)
            is_plain = (
                new.node not in flat_after.unfetchable and new not in fed and new.node.op != "Const"
            )
            if old and is_plain and new.node not in blocked[1] and old.node not in blocked[0]:
                pairs[flat_after.origin(new.node)] = old, new
        if not pairs:
            raise Settled(Verdict.UNVERIFIED, self.gap)
        self.before = flat_before.narrowed(
            flat_before.inputs, {k: a for k, (a, _) in pairs.items()}
        )
        self.after = flat_after.narrowed(flat_after.inputs, {k: b for k, (_, b) in pairs.items()})
        self.match = Match(self.before.flat, self.after.flat, self.terms.renames)

    def _prepare(self) -> None:
        match = self.match
        self.draws_pair = match.seed_random_ops()
        if match.before.is_random or match.after.is_random:
            # One op in a function draws for all its callers; inlined, the two sides have the same
            # ops.
            self.before, self.after = match.before, match.after
        elif self.before is not match.before or self.after is not match.after:
            self.before.use_seeds(match.before.options.seeds)
            self.after.use_seeds(match.after.options.seeds)
        narrower = interfaces.narrower_shapes(self.before, self.after)
        for key, shape in narrower.items():
            if self.before.inputs[key].node.op in ops.FEEDABLE:
                self.warnings.append(f"input '{key}' now takes only the shape {shape_text(shape)}")
        tolerances = watches.Tolerances(match, self.hints.rounding)
        self.outputs = watches.output_watches(self.before, self.after, tolerances)
        self.inner = watches.inner_watches(
            match, tolerances, self.terms.promise is Promise.APPROXIMATE
        )
        self.inner += selecting.operand_watches(match, tolerances)
        added = [
            value for key, value in self.after.outputs.items() if key not in self.before.outputs
        ]
        self._fetches: dict[Side, list[Value]] = {
            self.before: [w.before for w in self.outputs],
            self.after: [*(w.after for w in self.outputs), *added],
        }
        self._fetches.setdefault(match.before, []).extend(w.before for w in self.inner)
        self._fetches.setdefault(match.after, []).extend(w.after for w in self.inner)
        try:
            self.prober = Prober(self.before, self.hints, self.terms.fixed, narrower)
        except CannotRun as error:
            raise Settled(Verdict.UNVERIFIED, f"no probe can be made: {error}.") from None
        free_shapes = any(map(self.prober.has_free_shape, self.prober.free))
        self.influences = (
            coverage.Influence(match.before, self.prober.free, free_shapes),
            coverage.Influence(match.after, self.prober.free, free_shapes),
        )

    def fetch(self, side: Side, sample: Sample) -> dict[Value, Array]:
        """Always the same tensors of a side, since each new list costs TensorFlow a new plan."""
        wanted = self._fetches[side] or list(side.outputs.values())
        return dict(zip(wanted, side.run(wanted, sample), strict=True))

    def _fetch_all(self, side: Side, sample: Sample) -> dict[Value, Array]:
        """The side's outputs, and the inner tensors of its copy with calls inlined."""
        found = self.fetch(side, sample)
        flat = self.match.before if side is self.before else self.match.after
        return found if flat is side else found | self.fetch(flat, sample)

    def _run_before(self, sample: Sample) -> dict[Value, Array]:
        self.will(
            Verdict.UNVERIFIED,
            "TensorFlow crashed while running the original. Give shapes, ranges or feeds that it "
            "accepts.",
        )
        return self._fetch_all(self.before, sample)

    def _run_after(self, index: int, sample: Sample) -> dict[Value, Array]:
        after = self.after
        after.may_be_lenient = self.before.options.lenient
        after.patience = max(after.patience, 20 * self.before.slowest_run)
        self.will(
            Verdict.INVALID,
            "TensorFlow crashed while running the result, and not while running the original.",
        )
        try:
            sample |= self._new_inputs(index, sample)
            return self._fetch_all(after, sample)
        except CannotRun as error:
            raise Settled(*failure_of_result(error, after)) from None

    def _new_inputs(self, index: int, sample: Sample) -> Sample:
        """Values for inputs that only the result has, such as those of a graft."""
        if all(key in sample for key in self.after.inputs):
            return {}
        prober = Prober(
            self.after,
            replace(self.hints, feeds=[], shapes={}, seed=self.hints.seed + index),
            sample,
            {},
        )
        try:
            found = prober.probe(index, self.after.run_outputs)
        except CannotRun as error:
            raise NotAllowed(f"it has new inputs, and accepted no probe: {error}") from None
        return found[0] if found else {}

    def _probe(self) -> None:
        prober = self.prober
        most = max(prober.count, _MOST_PROBES) if prober.generated else prober.count
        # A caller's tolerance is a share of the whole tensor's scale, and is taken at its word.
        dwarfed = {
            w: noise.Dwarfed(w) for w in self.outputs if w.tolerance and self.hints.rounding is None
        }
        for index in range(most):
            if len(self.samples) - len(self.noisy) >= prober.count and not self._wants_more():
                break
            try:
                found = prober.probe(index, self._run_before)
            except CannotRun as error:
                if self.samples and isinstance(error, NotAllowed):
                    break
                raise Settled(Verdict.UNVERIFIED, f"the original cannot run: {error}.") from None
            if found is None:
                continue
            sample, wanted = found
            got = self._run_after(index, sample)
            self.samples[index] = sample
            for watch in (*self.outputs, *self.inner):
                watch.record(index, wanted[watch.before], got[watch.after])
            for watch, small in dwarfed.items():
                small.note(index, wanted[watch.before], got[watch.after])
            if self.terms.promise is Promise.EXACT:
                self._excuse_rounding(index, wanted)
                if self.failed():
                    break
        for small in dwarfed.values():
            small.settle(self.samples, self._run_before)
        if prober.generated and not self.failed() and not self._lacks_proof():
            self._try_corners()
        if not prober.generated and len(self.samples) < prober.count and not self.failed():
            self.warnings.append(
                f"the original rejected {prober.count - len(self.samples)} of the samples: "
                f"{prober.rejection}"
            )

    def _wants_more(self) -> bool:
        if self.failed() and self.terms.promise is Promise.CHANGES:
            return False
        # A detector that found nothing has shown little, though its inner tensors moved.
        is_silent = not self.untouched and any(
            w.is_empty and self.influences[1].has(self.match.after.outputs[w.output])
            for w in self.outputs
        )
        return is_silent or self._lacks_proof()

    def _lacks_proof(self) -> bool:
        return bool(self.unproven() or coverage.missed(self.match, self.influences))

    def _try_corners(self) -> None:
        """One counts as a probe only if it shows a difference."""
        index, usual = max(self.samples) + 1, next(iter(self.samples.values()))
        for sample in corners.samples(self.prober, self.match, self.influences, usual):
            try:
                wanted = self._run_before(sample)
            except NotAllowed:
                return
            except CannotRun:
                continue
            got = self._run_after(index, sample)
            shown = {
                w: corners.differing(w, wanted[w.before], got[w.after]) for w in self.decisive()
            }
            if all(array is None for array in shown.values()):
                continue
            for watch, array in shown.items():
                if array is None:
                    # Only for `noise`, which excuses a near tie by the scores ahead of it.
                    watch.differences[index] = watch.measure(wanted[watch.before], got[watch.after])
                else:
                    watch.record(index, wanted[watch.before], array)
            excused = noise.excused(
                self.decisive(), index, sample, wanted, self._run_before, self.match
            )
            for watch, array in shown.items():
                if array is None or watch in excused:
                    del watch.differences[index]
            if self.failed():
                self.samples[index] = sample
                return

    def _excuse_rounding(self, index: int, wanted: dict[Value, Array]) -> None:
        if self.hints.rounding is not None:
            return
        everything, sample = [*self.outputs, *self.inner], self.samples[index]
        for watch in noise.excused(everything, index, sample, wanted, self._run_before, self.match):
            del watch.differences[index]
            self.noisy.add(index)

    def decisive(self) -> list[Watch]:
        return [*self.outputs, *(w for w in self.inner if w.role is Role.AHEAD)]

    def failed(self) -> Watch | None:
        return next((watch for watch in self.decisive() if watch.differs), None)

    def tolerance_needed(self) -> float:
        """After a failure, which ends the probing: the largest error, on the other probes too."""
        errors = [(watch, watch.worst[1].error) for watch in self.decisive()]

        for index in range(max(self.samples) + 1, self.prober.count):
            try:
                found = self.prober.probe(index, partial(self._fetch_all, self.before))
                if found is None:
                    continue
                sample, wanted = found
                got = self._fetch_all(self.after, sample | self._new_inputs(index, sample))
            except CannotRun:
                return math.inf
            errors += [
                (w, w.measure(wanted[w.before], got[w.after]).error) for w in self.decisive()
            ]
        # No tolerance applies to integers, booleans or strings.
        return max(error if watch.tolerance or not error else math.inf for watch, error in errors)

    def unproven(self) -> Node | None:
        """A rewritten node with no tensor after it that could have shown a difference."""
        match, influence = self.match, self.influences[1]
        telling = []
        for watch in (*self.outputs, *self.inner):
            value = match.after.outputs[watch.output] if watch.role is Role.OUTPUT else watch.after
            # One run proves what no free input reaches; even that it is empty, if no input does.
            is_fact = watch.has_values or (watch.is_empty and not likely.likely_inputs([value]))
            if watch.differences and (watch.varies or (is_fact and not influence.has(value))):
                telling.append(value)
        if len(telling) == len(self.outputs) + len(self.inner):
            return None
        fed = set(match.after.inputs.values())
        proven = traversal.upstream(telling, fed)
        needed = traversal.upstream([match.after.outputs[w.output] for w in self.outputs], fed)
        touched = watches.touched_nodes(match)
        return next(
            (
                n
                for n in reversed(match.after.order)
                if n in touched and n in needed and n not in proven
            ),
            None,
        )


def failure_of_result(error: CannotRun, side: Side) -> tuple[Verdict, str]:
    """The verdict for a result that cannot run where the original can."""
    if isinstance(error, TimedOut) and side.branches and side.env.seconds_left > side.patience:
        return Verdict.INVALID, "the result hangs, and the original does not."
    if isinstance(error, NotAllowed):
        return Verdict.UNVERIFIED, f"the result cannot run here: {error}."
    if side.env.device == "cpu" and any(words in str(error) for words in _CPU_ONLY_LIMITS):
        return (
            Verdict.UNVERIFIED,
            f"the result cannot run on a CPU: {error}. Use a server with a GPU.",
        )
    return Verdict.INVALID, f"the result does not run: {error}."
