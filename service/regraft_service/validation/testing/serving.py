"""The result as it is served: under TensorFlow's default optimizers, which can be wrong."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from regraft.report import Verdict
from regraft_service.ir.graph import Value
from regraft_service.ir.journal import Promise
from regraft_service.ir.tensors import Array
from regraft_service.runtime import convolutions
from regraft_service.runtime.environment import CannotRun, Crashed, NotAllowed, TimedOut
from regraft_service.validation.explain import bisection
from regraft_service.validation.explain.blame import Culprit, name_culprit
from regraft_service.validation.fallback import THE_PROOF
from regraft_service.validation.findings import Finding
from regraft_service.validation.hints import Sample
from regraft_service.validation.testing import noise
from regraft_service.validation.testing.comparison import Comparison
from regraft_service.validation.testing.model_runner import ModelRunner
from regraft_service.validation.testing.tensors import Role, TensorComparison, over_budget

Values = dict[int, dict[Value, Array]]
"""By probe, the compared tensors of one model."""

_SAME_SIZE = 2
"""Two errors are of one size if neither is more than this many times the other."""
_UNDER = "under TensorFlow's default optimizers"


@dataclass
class ServedCheck:
    """Checks the result of a comparison whose runs, with the optimizers off, found no failure."""

    runs: Comparison
    name: str
    """Tells these runs from the job's others, in case one crashes."""
    has_original: bool = True
    """False if `runs` compared the result with itself, because the original cannot run."""

    def find_failure(self) -> Finding | None:
        runs = self.runs
        crash = f"TensorFlow crashes when it runs the result {_UNDER}."
        try:
            served = self._serve(runs.after, "result", Verdict.INVALID, crash)
        except CannotRun as error:
            return self._judge_error(error)
        if runs.claim.is_lossy and not self._failures(self._against(served, itself=True)):
            return None
        is_changed = runs.claim.promise is Promise.CHANGES or (
            runs.failed() and not runs.is_budgeted
        )
        compared = self._against(served, itself=bool(is_changed))
        if failures := self._failures(compared, runs.claim.is_lossy):
            return self._judge_difference(failures, served)
        if runs.claim.promise is Promise.APPROXIMATE:
            size = max(c.relative_l2 for c in compared if c.tolerance or c is compared[0])
            runs.warnings.append(f"{_UNDER} the outputs differ by {size:.2%} (relative L2)")
        return None

    def _serve(self, side: ModelRunner, who: str, verdict: Verdict, crash: str) -> Values:
        runs, name = self.runs, f"{self.name}, {who} as served"
        crashed = runs.fallback.crashed
        # Damaged memory does not crash every time, so an earlier crash stands.
        has_crashed = runs.served_at_once in crashed and THE_PROOF not in crashed
        if name in crashed or (has_crashed and side is runs.after):
            raise Crashed("TensorFlow crashes")
        side.env.progress(f"running the {who} as served")
        feed_weights = not runs.hints.full_import
        timeout = side.optimizer_seconds(len(runs.samples))
        runs.fallback.set(verdict, crash, timeout if feed_weights else math.inf, name)
        values: Values = {index: {} for index in self._probes()}
        # Outputs are fetched alone, since a fetched tensor cannot be fused away.
        for source, role in ((side, Role.OUTPUT), (side.inlined, Role.LOGITS)):
            of_role = [c for c in runs.decisive() if c.role is role]
            if fetches := [c.after if side is runs.after else c.before for c in of_role]:
                with source.served(feed_weights) as runner:
                    for index, found in values.items():
                        arrays = runner.run(fetches, runs.samples[index])
                        found.update(zip(fetches, arrays, strict=True))
        return values

    def _probes(self) -> list[int]:
        """All of them, but for batches of one where a convolution would take minutes for that."""
        runs, sides = self.runs, (self.runs.before, self.runs.after)
        is_slow = any(
            convolutions.is_slow_for_one_row(side.inlined.live_nodes, side.model.size)
            for side in sides
        )
        larger = [
            index
            for index in runs.values
            if is_slow and any(a.shape[:1] > (1,) for a in runs.samples[index].values())
        ]
        return larger or list(runs.values)

    def _serve_original(self, problem: str) -> Values:
        crash = f"{_UNDER} the result {problem}, and the original crashes."
        return self._serve(self.runs.before, "original", Verdict.UNVERIFIED, crash)

    def _judge_error(self, error: CannotRun) -> Finding | None:
        if isinstance(error, NotAllowed) and not isinstance(error, TimedOut):
            return Finding(Verdict.UNVERIFIED, f"the result could not be tried {_UNDER}: {error}.")
        kinds = {TimedOut: "hangs", Crashed: "crashes TensorFlow"}
        problem = kinds.get(type(error), f"fails ({error})")
        if not self.has_original:
            return Finding(Verdict.INVALID, f"{_UNDER} the result {problem}.")
        try:
            self._serve_original(problem)
        except CannotRun as own:
            if isinstance(own, NotAllowed) and type(own) is not type(error):
                reason = f"{_UNDER} the result {problem}, and the original was not tried: {own}."
                return Finding(Verdict.UNVERIFIED, reason)
            self.runs.warnings.append(f"neither model runs {_UNDER}: {error}")
            return None
        return Finding(Verdict.INVALID, f"{_UNDER} the result {problem}, and the original runs.")

    def _against(self, served: Values, itself: bool) -> list[TensorComparison]:
        """The served result against the plain runs: its own, or else the original's."""
        pairs = [c.between(c.after if itself else c.before, c.after) for c in self.runs.decisive()]
        return _recorded(pairs, self.runs.values, served)

    def _failures(
        self, compared: list[TensorComparison], has_budget: bool = False
    ) -> list[TensorComparison]:
        runs = self.runs
        if has_budget:
            return over_budget(compared, runs.budget)
        side = runs.after if compared[0].before == compared[0].after else runs.before
        for index, plain in runs.values.items() if runs.hints.rounding is None else ():
            sample, rerun = runs.samples[index], lambda s: runs.fetch_all(side, s)
            for excused in noise.excused(compared, index, sample, plain, rerun, runs.match):
                del excused.differences[index]
        return [c for c in compared if c.differs]

    def _judge_difference(self, failures: list[TensorComparison], served: Values) -> Finding | None:
        runs, first = self.runs, failures[0]
        differs = f"'{first.name}' differs{first.worst[1].wording(bool(first.tolerance))}"
        try:
            original = self._serve_original("is wrong") if self.has_original else {}
        except CannotRun:
            original = {}
        named = {c.name: c for c in runs.decisive()}
        is_unlike = False
        for failure in failures:
            old, new = named[failure.name].before, failure.after
            alike = _recorded([failure.between(old, new)], original, served)[0]
            if original and not alike.differs:
                continue
            own = _recorded([failure.between(old, old)], runs.values, original)[0]
            if not own.differs or failure.worst[1].error > _SAME_SIZE * own.worst[1].error:
                return self._diverged(failure)
            is_unlike = True
        both = f"TensorFlow's default optimizers change the result, and the original too: {differs}"
        if is_unlike and runs.claim.promise is Promise.EXACT:
            advice = f"Give a {runs.hints.rounding_name} that you accept"
            reason = f"{both}. They change the two in different ways. {advice}."
            return Finding(Verdict.UNVERIFIED, reason)
        runs.warnings.append(both)
        return None

    def _diverged(self, failure: TensorComparison) -> Finding:
        runs, (index, worst) = self.runs, failure.worst
        sample, limit = runs.samples[index], failure.tolerance
        how = worst.wording(bool(limit))
        if runs.claim.is_lossy and not worst.mismatch:
            limit = runs.claim.budget
            how = f" by {failure.relative_l2:.1%}, past the budget of {limit:.1%},"
        finding = Finding(
            Verdict.DIVERGED,
            f"'{failure.name}' differs{how} {_UNDER}, and only under them: the graph is right, "
            "but TensorFlow will serve it wrongly.",
            checks=[failure.check()],
            divergence=replace(failure.divergence(runs.samples), tolerance=limit),
        )
        blame_optimizers(runs, finding, failure, sample)
        return finding


def blame_optimizers(
    runs: Comparison, finding: Finding, failure: TensorComparison, sample: Sample
) -> None:
    """Name in `finding` the first node that the default optimizers compute wrongly."""
    runs.fallback.keep(finding)
    plain = runs.match.after
    start = plain.outputs[failure.output] if failure.role is Role.OUTPUT else failure.after
    try:
        with plain.served(not runs.hints.full_import) as served:
            node = bisection.first_wrong_node(plain, served, start, sample)
    except CannotRun:
        node = start.node
    name_culprit(finding, Culprit.at(node, plain))
    runs.fallback.keep(finding)


def _recorded(pairs: list[TensorComparison], want: Values, got: Values) -> list[TensorComparison]:
    for index in sorted(want.keys() & got.keys()):
        for pair in pairs:
            pair.record(index, want[index][pair.before], got[index][pair.after])
    return pairs
