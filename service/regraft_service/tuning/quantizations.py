"""The search among a converter's own quantizations, each timed in the target's runtime."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from functools import cached_property, partial

from regraft.report import Candidate, Latency
from regraft_service.runtime.samples import SampleSet
from regraft_service.targets.lowering import Lowering
from regraft_service.targets.target import Target
from regraft_service.tuning.evaluation import Evaluator, Measurement, summarize
from regraft_service.tuning.recipes import Recipe
from regraft_service.tuning.search import FEWEST_SAMPLES, Goal, Winner, split, tightened
from regraft_service.tuning.trials import OutOfTime, Trials
from regraft_service.validation.accuracy import Gates

EXACT = "freeze optimize"
_SECONDS = 2.0


class QuantizationSearch:
    def __init__(
        self,
        evaluator: Evaluator,
        trials: Trials,
        target: Target,
        lowered: Callable[[], Lowering],
        samples: SampleSet,
        gates: Gates,
        goal: Goal,
        progress: Callable[[str], None],
    ) -> None:
        """`lowered` gives the model after `EXACT`, ready for the target's converter."""
        self._evaluator, self._trials, self._target, self._lower = (
            evaluator,
            trials,
            target,
            lowered,
        )
        self._gates, self._goal, self._progress = tightened(gates), goal, progress
        self._searched, self.held_out = split(samples)
        self.tried: dict[str, Candidate] = {}

    @cached_property
    def _lowering(self) -> Lowering:
        return self._lower()

    def winners(self) -> Iterator[Winner]:
        """The passing candidates, the best first, and last the plain conversion in any case."""
        self._trials.deadline = self._trials.start + self._goal.seconds
        kind, latencies, limits = type(self._target), dict[str, Latency | None](), []
        if not self._searched:
            limits.append(f"with {FEWEST_SAMPLES} or more real samples, it could try quantization")
        for quantization in ("", *(kind.quantizations if self._searched else ())):
            target = kind(self._target.version, quantization)
            self._progress(f"timing a candidate: {target}")
            try:
                self.tried[str(target)], latencies[str(target)] = self._try(target)
            except OutOfTime as stop:
                limits.append(str(stop))
                break
        plain = next(iter(self.tried))
        passing = [name for name, found in self.tried.items() if not found.problem]
        for name in (*sorted(passing, key=self._cost), plain):
            said = [f"the best of {len(self.tried)} candidate(s) is {name}", *limits]
            if (self.tried[name].latency or 0) > 1:
                said.append("it is slower there than the original is in TensorFlow")
            yield Winner(Recipe(name, EXACT), latencies[name], "; ".join(said) + ".", name)
            self.tried[name].problem = "it failed validation"
            if name == plain:
                return

    def _cost(self, name: str) -> float:
        found = self.tried[name]
        return found.size if self._goal.is_size else found.latency or 1.0

    def _try(self, target: Target) -> tuple[Candidate, Latency | None]:
        named = Candidate(str(target), EXACT, target=str(target))
        measure = partial(self._measure, target, named)
        return self._trials.try_candidate(named.name, named, measure, bool(target.quantization))

    def _measure(self, target: Target, named: Candidate) -> tuple[Candidate, Latency]:
        samples = self._searched if target.quantization else SampleSet()
        lowering = self._lowering
        converted = (not target.quantization and lowering.converted) or lowering.convert(target)
        converted.close()
        converted.threads = self._evaluator.threads
        lowering.bind(converted)
        converted.close()
        latency, accuracy = self._evaluator.measure_elsewhere(converted.run, samples, _SECONDS)
        found = Measurement(latency, converted.path.stat().st_size, accuracy)
        converted.close()
        shutil.rmtree(converted.path.parent)
        return summarize(named, found, self._gates, samples), latency
