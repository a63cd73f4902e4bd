"""Two models run on the same probes, and the verdict that the runs support."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from regraft.report import DepthPoint, Divergence, TensorCheck, Verdict
from regraft_service.formats import likely
from regraft_service.ir import ops, traversal
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.journal import Promise
from regraft_service.ir.tensors import Array
from regraft_service.runtime.environment import CannotRun, NotAllowed, TimedOut
from regraft_service.validation import (
    blame,
    coverage,
    effects,
    hidden,
    interfaces,
    noise,
    selecting,
    tracing,
    watches,
)
from regraft_service.validation.findings import Finding, Will, no_will
from regraft_service.validation.hints import DEFAULT_BUDGET, Hints, Sample, replayable
from regraft_service.validation.matching import Match
from regraft_service.validation.probes import Prober, shape_text
from regraft_service.validation.sides import Side
from regraft_service.validation.watches import Role, Watch

_MOST_PROBES = 24
_MOST_POINTS = 400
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


class _Settled(Exception):
    def __init__(self, verdict: Verdict, reason: str) -> None:
        self.finding = Finding(verdict, reason)


class Comparison:
    def __init__(
        self, before: Side, after: Side, terms: Terms, hints: Hints, will: Will = no_will
    ) -> None:
        self.before, self.after, self.terms, self.hints, self.will = (
            before,
            after,
            terms,
            hints,
            will,
        )
        self.samples: dict[int, Sample] = {}
        self.warnings: list[str] = []
        self._gap = ""
        """Why some outputs cannot be compared."""
        self._noisy: set[int] = set()

    def run(self) -> Finding:
        before, after = self.before, self.after
        if self.terms.promise is Promise.CHANGES and (key := interfaces.quantized(before, after)):
            return Finding(Verdict.CHANGED, f"input '{key}' now takes eight bits, as was asked.")
        if problem := interfaces.mismatch(before, after, self.terms.may_narrow):
            return Finding(Verdict.INVALID, f"{problem}.")
        self.will(Verdict.UNVERIFIED, "TensorFlow crashed while running the original.")
        before.may_be_lenient = True
        self.match = Match(before.flat, after.flat, self.terms.renames)
        untouched = (
            not any(self._is_needed(node) for node in self.match.rewritten)
            and not self.match.replaced
        )
        try:
            self._set_aside_what_cannot_run()
            self._prepare()
            self._probe()
            finding = self._conclude()
        except _Settled as settled:
            finding = settled.finding
        finding.untouched, finding.samples = untouched, list(self.samples.values())
        finding.warnings += self.warnings
        return finding

    @property
    def is_comparable(self) -> bool:
        """After `run`: whether both models ran, all the way to their outputs."""
        return bool(self.samples) and not self._gap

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
                self._gap = self._gap or f"the {who} cannot run here: {obstacle}. {advice}."
        if not self._gap:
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
            raise _Settled(Verdict.UNVERIFIED, self._gap)
        self.before = flat_before.narrowed(
            flat_before.inputs, {k: a for k, (a, _) in pairs.items()}
        )
        self.after = flat_after.narrowed(flat_after.inputs, {k: b for k, (_, b) in pairs.items()})
        self.match = Match(self.before.flat, self.after.flat, self.terms.renames)

    def _prepare(self) -> None:
        match = self.match
        self._draws_pair = match.seed_random_ops()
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
            raise _Settled(Verdict.UNVERIFIED, f"no probe can be made: {error}.") from None
        free_shapes = any(map(self.prober.has_free_shape, self.prober.free))
        self.influences = (
            coverage.Influence(match.before, self.prober.free, free_shapes),
            coverage.Influence(match.after, self.prober.free, free_shapes),
        )

    def fetch(self, side: Side, sample: Sample) -> dict[Value, Array]:
        """Always the same tensors of a side, since each new list costs TensorFlow a new plan."""
        wanted = self._fetches[side] or list(side.outputs.values())
        return dict(zip(wanted, side.run(wanted, sample), strict=True))

    def _run_before(self, sample: Sample) -> dict[Value, Array]:
        self.will(
            Verdict.UNVERIFIED,
            "TensorFlow crashed while running the original. Give shapes, ranges or feeds that it "
            "accepts.",
        )
        found = self.fetch(self.before, sample)
        return (
            found
            if self.match.before is self.before
            else found | self.fetch(self.match.before, sample)
        )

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
            found = self.fetch(after, sample)
            return (
                found if self.match.after is after else found | self.fetch(self.match.after, sample)
            )
        except CannotRun as error:
            raise _Settled(*failure_of_result(error, after)) from None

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
            if len(self.samples) - len(self._noisy) >= prober.count and not self._wants_more():
                break
            try:
                found = prober.probe(index, self._run_before)
            except CannotRun as error:
                if self.samples and isinstance(error, NotAllowed):
                    break
                raise _Settled(Verdict.UNVERIFIED, f"the original cannot run: {error}.") from None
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
                if self._failed():
                    break
        for small in dwarfed.values():
            small.settle(self.samples, self._run_before)
        if not prober.generated and len(self.samples) < prober.count and not self._failed():
            self.warnings.append(
                f"the original rejected {prober.count - len(self.samples)} of the samples: "
                f"{prober.rejection}"
            )

    def _wants_more(self) -> bool:
        if self._failed() and self.terms.promise is Promise.CHANGES:
            return False
        return bool(self._unproven() or coverage.missed(self.match, self.influences))

    def _excuse_rounding(self, index: int, wanted: dict[Value, Array]) -> None:
        if self.hints.rounding is not None:
            return
        everything, sample = [*self.outputs, *self.inner], self.samples[index]
        for watch in noise.excused(everything, index, sample, wanted, self._run_before, self.match):
            del watch.differences[index]
            self._noisy.add(index)

    def _decisive(self) -> list[Watch]:
        return [*self.outputs, *(w for w in self.inner if w.role is Role.AHEAD)]

    def _failed(self) -> Watch | None:
        return next((watch for watch in self._decisive() if watch.differs), None)

    def _unproven(self) -> Node | None:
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

    def _conclude(self) -> Finding:
        finding = Finding(*self._verdict())
        finding.checks = [watch.check() for watch in self._decisive()]
        for check, watch in zip(finding.checks, self._decisive(), strict=True):
            self._annotate(check, watch)
        finding.coverage, finding.ran, finding.outside = coverage.summary(
            self.match, self.after, self.influences
        )
        if self._noisy:
            self.warnings.append(
                f"{len(self._noisy)} probe(s) were set aside: rounding the inputs alone moves the "
                "original as much there"
            )
        errors = {w.after.node: w.worst[1].error for w in self.inner}
        errors |= {self.match.after.outputs[w.output].node: w.worst[1].error for w in self.outputs}
        if finding.verdict is Verdict.DIVERGED:
            self.will(Verdict.DIVERGED, finding.reason)
            errors |= self._blame(finding)
        elif finding.verdict is Verdict.EQUIVALENT:
            self._check_effects(finding)
        finding.profile = _profile(errors, self.match.after)
        return finding

    def _annotate(self, check: TensorCheck, watch: Watch) -> None:
        if self.terms.promise is Promise.APPROXIMATE and watch.differs:
            check.tolerance, check.passed = self.terms.budget, watch not in self._over_budget()
        elif self.terms.promise is Promise.CHANGES:
            check.passed = True
        if not watch.differs and not watch.has_values:
            check.note = "empty, NaN or infinite on every probe"
        elif not watch.differs and not watch.varies and len(self.samples) > 1:
            check.note = "the same on every probe"

    def _over_budget(self) -> list[Watch]:
        scored = {watch.output for watch in self.inner if watch.role is Role.AHEAD}
        # Class numbers have no distance, so their scores are judged in their place.
        judged = [
            w
            for w in self._decisive()
            if w.tolerance or w.role is Role.AHEAD or w.output not in scored
        ]
        return [w for w in judged if w.differs and not w.relative_l2 <= self.terms.budget]

    def _verdict(self) -> tuple[Verdict, str]:
        failed, promise = self._failed(), self.terms.promise
        on = f"on {len(self.samples)} probe{'s' * (len(self.samples) != 1)}"
        if failed and not self._draws_pair and promise is not Promise.CHANGES:
            return (
                Verdict.UNVERIFIED,
                f"'{failed.name}' differs, but the random ops of the two models cannot be paired "
                "to draw alike. Fix their seeds, or pin the flag that turns them on.",
            )
        if failed and promise is Promise.EXACT:
            worst = failed.worst[1]
            passing = (
                f" by {worst.error:.2g} of its scale; a tolerance of {worst.error * 1.05:.2g} "
                "would pass"
                if failed.tolerance and worst.error < float("inf")
                else ""
            )
            return (
                Verdict.DIVERGED,
                f"'{failed.name}' differs{f': {worst.mismatch}' if worst.mismatch else passing}.",
            )
        if failed and promise is Promise.APPROXIMATE and (over := self._over_budget()):
            worst, size = over[0].worst[1], over[0].relative_l2
            how = (
                f": {worst.mismatch}"
                if worst.mismatch
                else (
                    f" by {size:.1%}, past the budget of {self.terms.budget:.1%}; a tolerance of "
                    f"{size * 1.05:.2g} would pass"
                )
            )
            return Verdict.DIVERGED, f"'{over[0].name}' differs{how}."
        if self._gap:
            agree = (
                ""
                if failed
                else f" The {len(self.outputs)} tensor(s) that do not depend on it agree {on}."
            )
            return Verdict.UNVERIFIED, self._gap + agree
        if failed and promise is Promise.CHANGES:
            return Verdict.CHANGED, f"'{failed.name}' differs, as was asked."
        if doubt := self._doubt():
            return Verdict.UNVERIFIED, doubt
        if failed:
            size = max(
                w.relative_l2
                for w in self._decisive()
                if w.relative_l2 <= self.terms.budget or not w.differs
            )
            return (
                Verdict.APPROXIMATE,
                f"the outputs differ by {size:.2%} (relative L2), within the budget of "
                f"{self.terms.budget:.1%}, {on}.",
            )
        if concealed := self._concealed():
            if promise is Promise.CHANGES:
                return Verdict.CHANGED, f"the outputs agree {on}, but {concealed}, as was asked."
            if promise is Promise.APPROXIMATE:
                return Verdict.APPROXIMATE, f"the outputs agree {on}, but {concealed}."
            return (
                Verdict.UNVERIFIED,
                f"the outputs agree {on}, but {concealed}. Give feeds or ranges that would show "
                "it.",
            )
        return Verdict.EQUIVALENT, f"the outputs agree within rounding {on}."

    def _doubt(self) -> str | None:
        """Why agreement on these probes would prove too little."""
        if not all(watch.differences for watch in self.outputs) or 2 * len(self._noisy) > len(
            self.samples
        ):
            return (
                "the original is too unstable to compare on these probes: rounding alone moves "
                "it. Give real samples, or a tolerance."
            )
        if missed := coverage.missed(self.match, self.influences):
            return (
                f"no probe ran {len(missed)} rewritten node(s), such as '{missed[0]}'. Give feeds "
                "that take that branch, or fix the input that chooses it."
            )
        if node := self._unproven():
            return (
                "the probes could not have shown a difference at "
                f"'{self.match.after.origin(node)}': all that follows it is constant, empty or "
                "NaN. Give ranges or real samples."
            )
        return None

    def _concealed(self) -> str | None:
        self.will(Verdict.UNVERIFIED, "TensorFlow crashed while inner tensors were being compared.")
        everything = [*self.outputs, *self.inner]
        return hidden.concealed(self.match, everything, self.influences, self.samples)

    def _check_effects(self, finding: Finding) -> None:
        if not self._draws_pair or self.terms.promise is Promise.APPROXIMATE:
            return
        self.will(Verdict.UNVERIFIED, "TensorFlow crashed while variables were being compared.")
        samples = list(self.samples.values())[:2]
        if found := effects.check(self.match, self.outputs, samples, self.hints.rounding):
            finding.verdict, finding.reason = Verdict.CHANGED, found.reason
            if self.terms.promise is Promise.EXACT:
                finding.verdict = found.verdict
                finding.divergence, finding.suspects = found.divergence, found.suspects

    def _blame(self, finding: Finding) -> dict[Node, float]:
        is_lossy = self.terms.promise is Promise.APPROXIMATE
        watch = self._over_budget()[0] if is_lossy else self._failed()
        assert watch is not None
        index, worst = watch.worst
        sample, limit = self.samples[index], self.terms.budget if is_lossy else watch.tolerance
        error = watch.relative_l2 if is_lossy else worst.error
        finding.divergence = Divergence(
            output=watch.name, error=error, tolerance=limit, sample=replayable(sample)
        )
        start = self.match.after.outputs[watch.output] if watch.role is Role.OUTPUT else watch.after
        try:
            culprit, errors = blame.find(
                self.match, start, sample, limit or 1e-4, self.terms.renames
            )
        except CannotRun:
            return {}
        blame.name_culprit(finding, culprit)
        return errors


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


def _profile(errors: dict[Node, float], side: Side) -> list[DepthPoint]:
    depths = tracing.depths(side)
    points = [DepthPoint(side.origin(n), depths[n], e) for n, e in errors.items() if depths.get(n)]
    points.sort(key=lambda point: point.depth)
    step = -(-len(points) // _MOST_POINTS) or 1
    return [max(points[i : i + step], key=lambda p: p.error) for i in range(0, len(points), step)]
