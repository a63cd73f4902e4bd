"""The order in which candidates are tried, and which of them wins."""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

from regraft.report import Candidate, Latency
from regraft_service.formats.model import Model
from regraft_service.runtime import devices
from regraft_service.runtime.samples import SampleSet
from regraft_service.tuning import allocation, precisions
from regraft_service.tuning.allocation import Option
from regraft_service.tuning.evaluation import Evaluator, LayerCost, summarize
from regraft_service.tuning.precisions import INT8, INT8_PER_ROW, Choice, Precision
from regraft_service.tuning.recipes import LARGEST_FROZEN, Recipe
from regraft_service.tuning.trials import Failed, OutOfTime, Trials
from regraft_service.validation.accuracy import Gates

FEWEST_SAMPLES = 4
_MOST_HELD_OUT = 256
_EXACT = ("freeze optimize fuse_layers", "freeze optimize", "optimize")
_SPARE = 0.9
"""The share of the budget that the search uses, since other samples will give other errors."""
_LEAST_GAIN = 0.97
"""A lossy candidate must cost less than this share of the exact one."""
_SMALL, _GOOD_LATENCY = 32 << 20, 0.6
"""For a model that is not small, a passing candidate this fast spares it the wider precisions."""
_MOST_REJECTED, _RETREAT = 6, 0.7
_SEARCH_SECONDS, _FINAL_SECONDS, _SENSITIVITY_SECONDS = 0.6, 2.0, 0.4


@dataclass(frozen=True)
class Goal:
    is_size: bool
    is_portable: bool
    device: str
    batch: int
    seconds: float
    """The time for the whole job."""


@dataclass(frozen=True)
class Winner:
    recipe: Recipe
    latency: Latency | None
    choice: str
    """A sentence on why it won."""
    target: str = ""
    """With its quantization, if the search chose one."""


_ORIGINAL = Recipe("the original")


class Search:
    def __init__(
        self,
        evaluator: Evaluator,
        trials: Trials,
        model: Model,
        samples: SampleSet,
        gates: Gates,
        goal: Goal,
        progress: Callable[[str], None],
    ) -> None:
        self._evaluator, self._trials, self._gates, self._goal = evaluator, trials, gates, goal
        self._progress, self._model = progress, model
        self._every = samples.calibration_step
        self._searched, self.held_out = split(samples)
        step = -(-len(self.held_out) // _MOST_HELD_OUT) or 1
        self._screened = samples.select(self.held_out[::step])
        self.tried: dict[Recipe, Candidate] = {}
        self._uses_onednn = trials.remembered("oneDNN", devices.uses_onednn)
        self._exact = ""
        self._layers: dict[Precision, list[str]] = {}
        self._speeds: dict[Precision, float] = {}
        """The latency with every layer in a precision, as a share of the exact model's."""
        self._frontier: list[Choice] | None = None
        self._ceiling = math.inf
        """The error on the search's samples from which the held-out ones have turned one down."""
        self._rejected, self._limits = 0, dict[str, None]()

    def winners(self) -> Iterator[Winner]:
        """The best candidate; then the next best, if validation fails the last."""
        self._trials.deadline = self._trials.start + self._goal.seconds
        with suppress(OutOfTime):
            self._try(_ORIGINAL, is_optional=False)
        self._limited(self._try_exact)
        while True:
            if self._searched:
                self._limited(self._try_precisions)
            if self._speeds and self._rejected < _MOST_REJECTED:
                self._limited(self._try_mixtures)
            self._limited(self._try_other_storage)
            recipe = self._best()
            latency = self._confirm(recipe)
            if recipe is _ORIGINAL or not self.tried[recipe].problem:
                yield Winner(recipe, latency, self._explain(recipe))
                if recipe is _ORIGINAL:
                    return
                self._reject(recipe, "it failed validation")

    def _limited(self, stage: Callable[[], None]) -> None:
        try:
            stage()
        except OutOfTime as stop:
            self._limits[str(stop)] = None

    def _try_exact(self) -> None:
        start = time.monotonic()
        for exact in _EXACT:
            recipe = Recipe("exact", exact)
            if exact.startswith("freeze"):
                recipe = recipe.packaged_like(self._model)
            if self._try(recipe).latency is not None:
                self._exact = exact
                break
        # The winner is made again from the upload and validated, within the same time limit.
        self._trials.reserve(4 * (time.monotonic() - start))
        if self._goal.device == "gpu" and self._exact:
            self._try(self._best_exact().with_xla())

    def _try_precisions(self) -> None:
        """Every layer in one precision, for each that this machine has."""
        offered, lack = precisions.available(self._goal.device, self._goal.is_portable)
        self._limits |= dict.fromkeys(filter(None, [lack]))
        if not self._exact.startswith("freeze"):
            self._limits["the model cannot be frozen, so its weights must stay as they are"] = None
            return
        exact = next(c for r, c in self.tried.items() if r.exact == self._exact).latency or 1.0
        for precision in offered:
            best = self._best()
            is_good = self._goal.is_size or (self.tried[best].latency or 1) < _GOOD_LATENCY
            if best.is_lossy and is_good and self._model.size > _SMALL:
                return
            if precision is precisions.INT8_WEIGHTS and not self._goal.is_size:
                continue
            everything = precisions.steps({"*": precision}, {precision: ["*"]}, self._every)
            with suppress(Failed):
                self._layers[precision] = self._trials.run(
                    f"the layers of {everything}",
                    partial(self._evaluator.layers, self._exact, everything, precision.ops),
                )
            if names := self._layers.get(precision):
                rest = self._layers.get(INT8, ()) if precision is INT8_PER_ROW else ()
                choice = dict.fromkeys(rest, INT8) | dict.fromkeys(names, precision)
                found = self._try(self._recipe(choice))
                if found.latency and (self._goal.is_size or found.latency < exact):
                    self._speeds[precision] = found.latency / exact
        if self._layers and not any(self._layers.values()):
            self._limits["it has no layer with weights that could be narrower"] = None

    def _try_mixtures(self) -> None:
        """Bisect for the cheapest choice of precisions that keeps the budget."""
        lossy = [recipe for recipe in self.tried if recipe.is_lossy and self._is_measured(recipe)]
        if self._frontier is None and not self._passes(self.tried[min(lossy, key=self._cost)]):
            self._frontier = allocation.frontier(self._options())
        choices = self._frontier or []
        bisect.bisect(choices, False, key=lambda c: self._passes(self._try(self._recipe(c))))
        if self._goal.device == "gpu" and (best := self._best()).is_lossy:
            self._try(best.with_xla())

    def _try_other_storage(self) -> None:
        """Weights in variables load faster and in less memory, but float layers run slower."""
        best = self._best()
        if best is _ORIGINAL:
            best = next((r for r in self.tried if r.exact == self._exact), best)
        # Only oneDNN gains from constant weights, and no candidate takes more memory to load.
        may_gain = best.has_floats and not self._goal.is_size and self._uses_onednn
        if best.is_frozen:
            self._try(best.stored(frozen=False))
        elif may_gain and self.tried[best].size < LARGEST_FROZEN:
            self._try(best.stored(frozen=True))

    def _options(self) -> dict[str, list[Option]]:
        """Each layer's sensitivity to the fastest precision; to the others, where that is high."""
        try:
            listed = self._trials.run("the profile", self._profile)
        except Failed:
            return {}
        costs = {name: LayerCost(**cost) for name, cost in listed.items()}
        options = {
            name: [Option(None, 0.0, self._layer_cost(c, None))] for name, c in costs.items()
        }
        ranked = self._ranked()
        errors: dict[str, float] = {}
        for precision in ranked:
            typical = math.sqrt(sum(min(e, 1) ** 2 for e in errors.values()) / max(len(errors), 1))
            names = [n for n in self._layers[precision] if errors.get(n, math.inf) > typical / 4]
            if precision is not ranked[0]:
                names = [name for name in names if name in errors]
            for done, name in enumerate(names):
                self._report(f"{precision.name} in layer {done + 1} of {len(names)}")
                if (error := self._sensitivity(name, precision)) is not None:
                    errors.setdefault(name, error)
                    cost = self._layer_cost(costs[name], precision)
                    options[name].append(Option(precision, min(error, 1e3), cost))
        return options

    def _ranked(self) -> list[Precision]:
        """The precisions that pay, the best first. A pipeline has one step for 16 bits."""

        def rank(precision: Precision) -> tuple[float, float, bool]:
            is_per_row = precision is INT8_PER_ROW
            speed = self._speeds.get(INT8 if is_per_row else precision, math.inf)
            return precision.size * self._goal.is_size, speed, is_per_row

        ranked = sorted(self._speeds, key=rank)
        spare = [p for p in ranked if p.transform == "convert_precision"][1:]
        return [precision for precision in ranked if precision not in spare]

    def _profile(self) -> dict[str, dict[str, float]]:
        return {name: asdict(cost) for name, cost in self._evaluator.costs(self._exact).items()}

    def _sensitivity(self, name: str, precision: Precision) -> float | None:
        steps = precisions.steps({name: precision}, self._layers, self._every)
        seconds = (self.tried[_ORIGINAL].latency_ms or 0) / 1000 / self._goal.batch
        count = max(int(_SENSITIVITY_SECONDS / (seconds or 1)), 2)
        few = self._searched.select(self._searched.one_in(-(-len(self._searched) // count)))
        try:
            return self._trials.run(steps, lambda: self._evaluator.error(self._exact, steps, few))
        except Failed:
            return None

    def _layer_cost(self, cost: LayerCost, precision: Precision | None) -> float:
        seconds = cost.seconds * (self._speeds[precision] if precision else 1)
        # Time also decides between two precisions of one size.
        return cost.size * (precision.size if precision else 1) * self._goal.is_size + seconds

    def _recipe(self, choice: Choice) -> Recipe:
        total = len({name for names in self._layers.values() for name in names})
        steps = precisions.steps(choice, self._layers, self._every)
        recipe = Recipe(
            precisions.describe(choice, total),
            self._exact,
            steps,
            has_floats=len(choice) < total or any(p.size > INT8.size for p in choice.values()),
            decodes_at_load=precisions.INT8_WEIGHTS in choice.values(),
        ).packaged_like(self._model)
        # 16-bit layers have little of their gain unless their weights are constants.
        has_16_bits = any(p.transform == "convert_precision" for p in choice.values())
        return recipe.stored(frozen=has_16_bits and self._model.size < LARGEST_FROZEN)

    def _try(self, recipe: Recipe, is_optional: bool = True) -> Candidate:
        if recipe not in self.tried:
            self._report(f"timing a candidate: {recipe.label}")
            samples = self._searched if recipe.is_lossy else SampleSet()
            self.tried[recipe] = self._measure(recipe, samples, False, is_optional)[0]
        return self.tried[recipe]

    def _measure(
        self, recipe: Recipe, samples: SampleSet, is_final: bool, is_optional: bool
    ) -> tuple[Candidate, Latency | None]:
        named = Candidate(recipe.label, recipe.pipeline)

        def measure() -> tuple[Candidate, Latency]:
            seconds = _FINAL_SECONDS if is_final else _SEARCH_SECONDS
            found = self._evaluator.measure(recipe.exact, recipe.rest, samples, seconds)
            gates = self._gates if is_final else tightened(self._gates)
            candidate = summarize(named, found, gates, samples)
            candidate.latency = 1.0 if recipe is _ORIGINAL else candidate.latency
            return candidate, found.latency

        name = f"{'the winner' if is_final else 'the candidate'} {recipe.pipeline}"
        return self._trials.try_candidate(name, named, measure, is_optional)

    def _confirm(self, recipe: Recipe) -> Latency | None:
        """Time it for longer, and try it on held-out samples, which costs less than validation."""
        self._report(f"checking the best candidate: {recipe.name}")
        samples = self._screened if recipe.is_lossy else SampleSet()
        found, latency = self._measure(recipe, samples, True, False)
        if recipe is _ORIGINAL:
            return latency
        if found.problem:
            self._reject(recipe, f"on the held-out samples, {found.problem}")
        elif not self._goal.is_size and (found.latency or 1) >= 1:
            self.tried[recipe].problem = "timed again, it was no faster than the original"
        return latency

    def _reject(self, recipe: Recipe, problem: str) -> None:
        candidate = self.tried[recipe]
        candidate.problem = problem
        if recipe.is_lossy:
            self._rejected += 1
            self._ceiling = min(self._ceiling, _RETREAT * (candidate.relative_l2 or 0))

    def _is_measured(self, recipe: Recipe) -> bool:
        return self.tried[recipe].latency is not None

    def _passes(self, candidate: Candidate) -> bool:
        return not candidate.problem and (candidate.relative_l2 or 0) <= self._ceiling

    def _cost(self, recipe: Recipe) -> float:
        candidate = self.tried[recipe]
        latency = 1.0 if recipe is _ORIGINAL else candidate.latency or math.inf
        # Between two of nearly one size, the faster wins.
        cost = candidate.size * (1 + min(latency, 2) / 50) if self._goal.is_size else latency
        return cost / _LEAST_GAIN if recipe.is_frozen and not self._goal.is_size else cost

    def _best_exact(self) -> Recipe:
        exact = (r for r, found in self.tried.items() if not r.is_lossy and not found.problem)
        return min(exact, key=self._cost, default=_ORIGINAL)

    def _best(self) -> Recipe:
        exact = self._best_exact()
        lossy = [r for r, found in self.tried.items() if r.is_lossy and self._passes(found)]
        best = min(lossy, key=self._cost, default=exact)
        return best if self._cost(best) < _LEAST_GAIN * self._cost(exact) else exact

    def _gain(self, recipe: Recipe) -> str:
        found, original = self.tried[recipe], self.tried[_ORIGINAL]
        if self._goal.is_size:
            return f"{found.size / max(original.size, 1):.2f} of the size"
        return f"{found.latency or 1:.2f} of the latency"

    def _report(self, doing: str) -> None:
        best = self._best() if self.tried else _ORIGINAL
        if best is not _ORIGINAL:
            error = self.tried[best].relative_l2 or 0
            doing = f"best so far {self._gain(best)}, {error:.1%} off; {doing}"
        self._progress(doing)

    def _explain(self, recipe: Recipe) -> str:
        better = "smaller" if self._goal.is_size else "faster"
        lossy = [found for tried, found in self.tried.items() if tried.is_lossy]
        if recipe.is_lossy:
            said = [f"the best of {len(self.tried)} candidates has {recipe.name}"]
        elif recipe is _ORIGINAL:
            said = [f"the model is returned unchanged, since no candidate that passed is {better}"]
        else:
            said = ["the exact rewrite is the best"]
        if problem := self.tried[_ORIGINAL].problem:
            said.append(f"the original could not be timed: {problem}")
        elif not self._searched:
            said.append(
                f"with {FEWEST_SAMPLES} or more real samples, and better a few hundred, the search "
                "could also try int8 and 16-bit layers"
            )
        elif lossy and not recipe.is_lossy:
            failed = [found.problem for found in lossy if found.problem]
            if kept := len(lossy) - len(failed):
                said.append(f"{kept} lossy candidate(s) kept the budget, and were no {better}")
            if failed:
                said.append(f"{len(failed)} lossy candidate(s) failed; for the last, {failed[-1]}")
        if self._rejected:
            said.append(f"the held-out samples turned down {self._rejected} {better} candidate(s)")
        return "; ".join([*said, *self._limits]) + "."


def split(samples: SampleSet) -> tuple[SampleSet, list[int]]:
    """The samples for calibration and the search, and the places of those that neither sees."""
    places = samples.one_in(samples.calibration_step).tolist() * (len(samples) >= FEWEST_SAMPLES)
    return samples.select(places), sorted(set(range(len(samples))).difference(places))


def tightened(gates: Gates) -> Gates:
    cosine = gates.min_cosine
    return replace(
        gates,
        tolerance=None if math.isinf(gates.budget) else _SPARE * gates.budget,
        min_cosine=None if cosine is None else round(1 - _SPARE**2 * (1 - cosine), 9),
    )
