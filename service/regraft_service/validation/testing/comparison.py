"""Two models run on the same probes, and what each compared tensor did."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from regraft.report import Verdict
from regraft_service.ir import op_traits
from regraft_service.ir.dtypes import STRING
from regraft_service.ir.graph import Value
from regraft_service.ir.journal import Promise
from regraft_service.ir.tensors import Array
from regraft_service.processes import trim_heap
from regraft_service.runtime.environment import CannotRun, NotAllowed
from regraft_service.runtime.references import keys_of
from regraft_service.validation import interfaces
from regraft_service.validation.claim import Claim
from regraft_service.validation.explain.matching import Match
from regraft_service.validation.fallback import Fallback
from regraft_service.validation.findings import Measurement, Settled
from regraft_service.validation.hints import Hints, Sample
from regraft_service.validation.inputs.probes import Prober, shape_text
from regraft_service.validation.testing import noise, tensors
from regraft_service.validation.testing.failures import failure_of_result, runnable_pairs
from regraft_service.validation.testing.model_runner import ModelRunner
from regraft_service.validation.testing.tensors import Role, TensorComparison

_MOST_PROBES = 24
_MOST_UNCUT_BYTES, _MOST_PROFILED_BYTES = 64 << 20, 32 << 20
_FIRST_RUN, EXTRA_PROBES = "the original", "the original on probes beyond the samples"


class Comparison:
    def __init__(
        self,
        before: ModelRunner,
        after: ModelRunner,
        claim: Claim,
        hints: Hints,
        fallback: Fallback,
    ) -> None:
        self.before, self.after, self.claim = before, after, claim
        self.hints, self.fallback = hints, fallback
        self.samples: dict[int, Sample] = {}
        self.values: dict[int, dict[Value, Array]] = {}
        """By probe, the decisive tensors of both models."""
        self.warnings: list[str] = []
        self.gap = ""
        """Why some outputs cannot be compared."""
        self.noisy: set[int] = set()
        """The probes that were set aside."""
        self.outputs: list[TensorComparison] = []
        self.inner: list[TensorComparison] = []
        self.draws_pair = True
        self.is_served = False
        """Set before `run`, to run the result under the default optimizers and in no other way."""
        self.keeps_references = False
        """Set before `run`, where the first model is the caller's own and is costly to run."""
        self.name = ""
        """Set before `run`, to have every sample run and the gates applied. It names the runs."""
        self.measured: Measurement | None = None
        self._has_noisy_samples = False
        self._served: dict[ModelRunner, ModelRunner] = {}

    def check_interfaces(self) -> None:
        """Raises `Settled` if callers of the original cannot call the result."""
        before, after = self.before, self.after
        if self.claim.promise is Promise.CHANGES and (key := interfaces.quantized(before, after)):
            raise Settled(Verdict.CHANGED, f"input '{key}' now takes eight bits, as was asked.")
        if problem := interfaces.mismatch(before, after, self.claim.may_narrow):
            raise Settled(Verdict.INVALID, f"{problem}.")
        fixed = {key for sample in (*self.hints.feeds, self.claim.fixed) for key in sample}
        for key in interfaces.computed_defaults(before, after, fixed):
            for side in (before, after):
                side.outputs[f"{key} (default)"] = side.inputs[key].node.inputs[0]

    def run(self) -> None:
        """Raises `Settled`, as its two parts do, if the verdict is plain before the end."""
        self.prepare()
        self.probe()

    def prepare(self) -> None:
        self.before.may_be_lenient = True
        self.match = Match(self.before.inlined, self.after.inlined, self.claim.renames)
        crash = (
            "TensorFlow crashes when it runs the original. Give shapes, ranges or feeds that it "
            "accepts."
        )
        if {_FIRST_RUN, self.served_at_once * self.is_served}.intersection(self.fallback.crashed):
            raise Settled(Verdict.UNVERIFIED, crash)
        self.fallback.set(Verdict.UNVERIFIED, crash, run=_FIRST_RUN)
        self._set_aside_what_cannot_run()
        self._choose_tensors_and_probes()

    def close(self) -> None:
        matched = (self.match.before, self.match.after) if hasattr(self, "match") else ()
        for side in (self.before, self.after, *matched, *self._served.values()):
            side.close()

    @property
    def served_at_once(self) -> str:
        """The name of the result's run where `is_served`, in case it crashes."""
        return f"{self.name}, the result served at once"

    @property
    def is_unstable(self) -> bool:
        """Whether rounding alone moved the original on most probes, or most of the caller's."""
        counted = [index for index in self.samples if index < self.prober.first_extra]
        return self._has_noisy_samples or 2 * len(self.noisy.intersection(counted)) > len(counted)

    def note_noisy_batches(self, noisy: int, batches: int) -> None:
        self._has_noisy_samples = 2 * noisy > batches
        self.warnings.append(
            f"{noisy:,} of {batches:,} batches of samples were set aside: rounding the inputs "
            "alone moves the original as much there"
        )

    @property
    def is_swept(self) -> bool:
        """Whether the samples are measured in a pass of their own, apart from the probes."""
        prober = getattr(self, "prober", None)
        if not (self.name and prober and prober.samples):
            return False
        return prober.is_all_given or prober.is_partial or bool(self.hints.labels)

    @property
    def is_comparable(self) -> bool:
        """After `run`: whether both models ran, all the way to their outputs."""
        return bool(self.samples) and not self.gap

    def _set_aside_what_cannot_run(self) -> None:
        """Where an output is behind an op that cannot run, take the tensors ahead of that op."""
        before, after = self.before, self.after
        for side, who in ((before, "original"), (after, "result")):
            if obstacle := side.obstacle(side.live_nodes):
                advice = "Choose inputs and outputs that leave it out"
                if not after.obstacle(after.live_nodes):
                    advice = "Give feeds and expected outputs to check the result alone"
                self.gap = self.gap or f"the {who} cannot run here: {obstacle}. {advice}."
        if not self.gap:
            return
        flat_before, flat_after = self.match.before, self.match.after
        pairs = runnable_pairs(self.match)
        if not pairs:
            raise Settled(Verdict.UNVERIFIED, self.gap)
        self.before = flat_before.narrowed(
            flat_before.inputs, {k: a for k, (a, _) in pairs.items()}
        )
        self.after = flat_after.narrowed(flat_after.inputs, {k: b for k, (_, b) in pairs.items()})
        self.match = Match(self.before.inlined, self.after.inlined, self.claim.renames)

    def _choose_tensors_and_probes(self) -> None:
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
            if self.before.inputs[key].node.op in op_traits.FEEDABLE:
                self.warnings.append(f"input '{key}' now takes only the shape {shape_text(shape)}")
        tolerances = tensors.Tolerances(match, self.hints.rounding)
        self.outputs = tensors.output_comparisons(self.before, self.after, tolerances)
        is_lossy = self.claim.promise is Promise.APPROXIMATE
        # The profile of a model with functions takes a second copy of its weights.
        is_heavy = is_lossy and self.hints.feeds and self.before.model.size > _MOST_PROFILED_BYTES
        with_profile = not (self.is_served or (is_heavy and match.before is not self.before))
        self.inner = tensors.inner_comparisons(match, tolerances, is_lossy, with_profile)
        for side in {self.after, match.after} if self.is_served else ():
            self._served[side] = side.served(not self.hints.full_import)
        added = [
            value for key, value in self.after.outputs.items() if key not in self.before.outputs
        ]
        self._fetches: dict[ModelRunner, list[Value]] = {
            self.before: [w.before for w in self.outputs],
            self.after: [*(w.after for w in self.outputs), *added],
        }
        self._fetches.setdefault(match.before, []).extend(w.before for w in self.inner)
        self._fetches.setdefault(match.after, []).extend(w.after for w in self.inner)
        prober = partial(
            Prober, self.before, self.hints, self.claim.fixed, narrower, not self.claim.is_lossy
        )
        try:
            self.prober = prober()
            if not self._may_cut_rows():
                self.prober = prober(by_row=False)
        except CannotRun as error:
            raise Settled(Verdict.UNVERIFIED, f"no probe can be made: {error}.") from None
        if rows := self.prober.samples.left_out:
            self.warnings.append(f"the last {rows:,} row(s) do not fill a batch, and were left out")

    def _may_cut_rows(self) -> bool:
        """A free first axis may be time or height. It is a batch if an output has it too."""
        prober, feeds = self.prober, self.hints.feeds
        if not (prober.is_partial and prober.samples.has_rows):
            return True
        if any(sum(a.nbytes for a in feed.values()) > _MOST_UNCUT_BYTES for feed in feeds):
            return True
        try:
            found = prober.probe(0, partial(self.fetch, self.before))
        except CannotRun:
            return False
        rows = len(next(prober.samples.head().parts()))
        return found is not None and any(
            found[1][c.before].shape[:1] == (rows,) for c in self.outputs
        )

    def runner_for(self, side: ModelRunner) -> ModelRunner:
        return self._served.get(side, side)

    def fetch(self, side: ModelRunner, sample: Sample) -> dict[Value, Array]:
        """Always the same tensors of a side, since each new list costs TensorFlow a new plan."""
        wanted = self._fetches[side] or list(side.outputs.values())
        keys = self._reference_keys(side, wanted, sample)
        references = side.env.references
        if (found := references.find(keys) if keys and self.is_served else None) is None:
            found = self.runner_for(side).run(wanted, sample)
            decisive = {compared.before for compared in self.decisive()} if keys else set()
            for key, value, array in zip(keys, wanted, found, strict=False):
                if value in decisive:
                    references.add(key, array)
        return dict(zip(wanted, found, strict=True))

    def _reference_keys(self, side: ModelRunner, wanted: list[Value], sample: Sample) -> list[str]:
        if not (self.keeps_references and side in (self.before, self.match.before)):
            return []
        inputs = {key: value.name for key, value in side.inputs.items()}
        terms = inputs, side.options.seeds, side.env.device
        return keys_of([value.name for value in wanted], sample, terms)

    def fetch_all(self, side: ModelRunner, sample: Sample) -> dict[Value, Array]:
        """The side's outputs, and the inner tensors of its copy with calls inlined."""
        found = self.fetch(side, sample)
        flat = self.match.before if side is self.before else self.match.after
        return (
            found | self.fetch(flat, sample) if flat is not side and self._fetches[flat] else found
        )

    def run_before(self, sample: Sample, is_extra: bool = False) -> dict[Value, Array]:
        if over := self.over_budget():
            self.fallback.set(Verdict.DIVERGED, f"'{over[0].name}' differs, past the budget.")
        else:
            self.fallback.set(
                Verdict.UNVERIFIED,
                "TensorFlow crashed while running the original. Give shapes, ranges or feeds that "
                "it accepts.",
                run=EXTRA_PROBES if is_extra else _FIRST_RUN,
            )
        return self.fetch_all(self.before, sample)

    def run_after(self, index: int, sample: Sample) -> dict[Value, Array]:
        after = self.after
        after.may_be_lenient = self.before.options.lenient
        after.patience = max(after.patience, 20 * self.before.slowest_run)
        is_timed = self.is_served and not after.env.references.has_earlier
        self.fallback.set(
            Verdict.INVALID,
            "TensorFlow crashed while running the result, and not while running the original.",
            after.optimizer_seconds(len(self.samples)) if is_timed else math.inf,
            self.served_at_once * self.is_served,
        )
        try:
            sample |= self.new_inputs(index, sample)
            return self.fetch_all(after, sample)
        except CannotRun as error:
            raise Settled(*failure_of_result(error, after)) from None

    def new_inputs(self, index: int, sample: Sample) -> Sample:
        """Values for inputs that only the result has, such as those of a graft."""
        if all(key in sample for key in self.after.sampled_inputs):
            return {}
        hints = replace(self.hints, feeds=[], shapes={}, seed=self.hints.seed + index)
        prober = Prober(self.after, hints, sample, {})
        try:
            found = prober.probe(index, self.after.run_outputs)
        except CannotRun as error:
            raise NotAllowed(f"it has new inputs, and accepted no probe: {error}") from None
        return found[0] if found else {}

    def served_plans(self) -> Iterator[Callable[[], None]]:
        """The work that the optimizers would do in the result's first run, for another thread."""
        for side, runner in self._served.items():
            if fetches := self._fetches[side]:
                with contextlib.suppress(CannotRun):  # The probing meets it again, and says why.
                    yield runner.planner(fetches)

    def run_original_first(self) -> None:
        """Keep what the original gives on each probe."""
        with contextlib.suppress(CannotRun):  # The probing meets it again, and says why.
            for index in range(int(min(self.prober.count, self.prober.first_extra))):
                self.before.env.progress(f"running the original on probe {index + 1}")
                self.prober.probe(index, self.run_before)

    def free_original(self) -> None:
        for side in (self.before, self.match.before):
            side.close()
        trim_heap()

    def probe(self) -> None:
        prober = self.prober
        most = max(prober.count, _MOST_PROBES) if prober.generated else prober.count
        for index in range(most):
            is_extra = index >= prober.first_extra
            if is_extra and EXTRA_PROBES in self.fallback.crashed:
                self.warnings.append("the original crashes on probes unlike the samples")
                return
            is_enough = is_extra or len(self.samples) - len(self.noisy) >= prober.count
            if index >= prober.count and is_enough:
                break
            how = " as served" * self.is_served
            self.before.env.progress(
                f"running probe {index + 1} of {max(prober.count, index + 1)}{how}"
            )
            try:
                found = prober.probe(index, partial(self.run_before, is_extra=is_extra))
                if found is not None:
                    self._record(index, *found, is_extra)
            except CannotRun as error:
                if self.samples and isinstance(error, NotAllowed):
                    break
                raise Settled(Verdict.UNVERIFIED, f"the original cannot run: {error}.") from None
            except Settled as settled:
                if settled.finding.verdict.is_failure or not self.over_budget():
                    raise
                return
            if self.claim.promise is Promise.EXACT and self.failed():
                return
        given = min(prober.count, prober.first_extra)
        rejected = sum(index not in self.samples for index in range(int(given)))
        is_counted = prober.is_partial and self.is_swept
        if rejected and (prober.rows or not prober.generated) and not (is_counted or self.failed()):
            self.warnings.append(
                f"the original rejected {rejected} of the samples: {prober.rejection}"
            )

    def try_probe(self, sample: Sample) -> bool:
        """Compare the models on one more sample, unless the original rejects it."""
        try:
            wanted = self.run_before(sample)
        except CannotRun:
            return False
        self._record(max(*self.samples, self.prober.count) + 1, sample, wanted, is_extra=True)
        return True

    def add_sample(self, sample: Sample) -> int:
        """Make a probe of a batch of the caller's samples, and return its number."""
        index = min(0, *self.samples) - 1
        try:
            self._record(index, sample, self.run_before(sample), is_extra=False)
        except CannotRun as error:
            raise Settled(Verdict.UNVERIFIED, f"the original cannot run: {error}.") from None
        return index

    def drop_sample(self, index: int) -> None:
        for compared in (*self.outputs, *self.inner):
            compared.differences.pop(index, None)
        del self.samples[index]
        self.values.pop(index, None)
        self.noisy.discard(index)

    def _record(
        self, index: int, sample: Sample, wanted: dict[Value, Array], is_extra: bool
    ) -> None:
        values = wanted | self.run_after(index, sample)
        pairs = [(w, values[w.before], values[w.after]) for w in (*self.outputs, *self.inner)]
        # A budget is about the caller's samples. At other sizes a lossy result must only run.
        if is_extra and self.claim.is_lossy:
            pairs = [(w, a, b) for w, a, b in pairs if w.measure(a, b).mismatch]
            if not any(w in self.decisive() for w, _, _ in pairs):
                return
        self.samples[index] = sample
        for compared, want, got in pairs:
            compared.record(index, want, got)
        if self.claim.promise is Promise.EXACT:
            self._excuse_rounding(index, wanted)
        if index not in self.noisy:
            self.values[index] = {
                v: values[v] for w in self.decisive() for v in (w.before, w.after)
            }

    def _excuse_rounding(self, index: int, wanted: dict[Value, Array]) -> None:
        if self.hints.rounding is not None:
            return
        everything, sample = [*self.outputs, *self.inner], self.samples[index]
        for compared in noise.excused(
            everything, index, sample, wanted, self.run_before, self.match
        ):
            del compared.differences[index]
            self.noisy.add(index)

    def decisive(self) -> list[TensorComparison]:
        return [*self.outputs, *(w for w in self.inner if w.role is Role.LOGITS)]

    def failed(self) -> TensorComparison | None:
        return next((compared for compared in self.decisive() if compared.differs), None)

    @property
    def is_budgeted(self) -> bool:
        return self.claim.promise is Promise.APPROXIMATE and self.draws_pair

    @property
    def budget(self) -> float:
        """The relative L2 error allowed on the probes. A few samples do not stand for them all."""
        if not self.is_budgeted:
            return self.claim.budget
        return math.inf if self.is_swept else self.claim.gates.budget

    def over_budget(self) -> list[TensorComparison]:
        # A string may be an answer, which the other gates count.
        is_counted = self.claim.gates.has_others
        judged = [c for c in self.decisive() if not (is_counted and c.before.dtype == STRING)]
        return tensors.over_budget(judged, self.budget) if self.is_budgeted else []

    def tolerance_needed(self) -> float:
        """After a failure, which ends the probing: the largest error, on the other probes too."""
        errors = [(compared, compared.worst[1].error) for compared in self.decisive()]
        swept = self.measured.checks if self.measured else []
        errors += zip(self.decisive(), (check.error for check in swept), strict=False)
        for index in range(max(self.samples) + 1, self.prober.count):
            try:
                found = self.prober.probe(index, partial(self.fetch_all, self.before))
                if found is None:
                    continue
                sample, wanted = found
                got = self.fetch_all(self.after, sample | self.new_inputs(index, sample))
            except CannotRun:
                return math.inf
            errors += [
                (w, w.measure(wanted[w.before], got[w.after]).error) for w in self.decisive()
            ]
        # No tolerance applies to integers, booleans or strings.
        return max(
            error if compared.tolerance or not error else math.inf for compared, error in errors
        )
