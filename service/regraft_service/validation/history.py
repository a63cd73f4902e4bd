"""The versions of a model that a pipeline made, and what was promised between any two."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from regraft_service.formats.model import Model
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.runner import Stage
from regraft_service.runtime.environment import Environment
from regraft_service.validation.comparison import Terms
from regraft_service.validation.hints import DEFAULT_BUDGET, Hints, key_of
from regraft_service.validation.sides import Side


class History:
    """Version 0 is the original, and version `n` what the `n`th stage that changed anything left.

    The last version is always the one read back from the returned bytes.
    """

    def __init__(
        self, original: Model, result: Model, stages: Sequence[Stage], hints: Hints
    ) -> None:
        self.stages = [stage for stage in stages if stage.journal.edits]
        self.last, self._hints = max(len(self.stages), 1), hints
        self._models = {0: original, self.last: result}
        self._is_pipeline = bool(stages)

    def model(self, version: int) -> Model:
        if version not in self._models:
            snapshot = self.stages[version].before
            assert snapshot is not None
            self._models[version] = snapshot.restore()
        return self._models[version]

    @property
    def segments(self) -> list[tuple[int, int]]:
        """The versions between which all stages promise the same."""
        runs = itertools.groupby(range(len(self.stages)), lambda i: self.stages[i].journal.promise)
        return [(indices[0], indices[-1] + 1) for indices in (list(run) for _, run in runs)]

    def pair(self, start: int, end: int, scope: str, env: Environment) -> tuple[Side, Side, Terms]:
        """`scope` names one of the further signatures, or is empty for the request's own."""
        stages = self.stages[start:end]
        before, after = (self._side(version, scope, env) for version in (start, end))
        promises = {stage.journal.promise for stage in stages}
        promise = next(
            (p for p in (Promise.CHANGES, Promise.APPROXIMATE) if p in promises), Promise.EXACT
        )
        budgets = [
            s.journal.budget or DEFAULT_BUDGET
            for s in stages
            if s.journal.promise is Promise.APPROXIMATE
        ]
        budget = (
            max(budgets, default=DEFAULT_BUDGET)
            if self._hints.tolerance is None
            else self._hints.tolerance
        )
        renames: dict[str, str] = {}
        fixed = {}
        for stage in stages:
            first_name = {new: old for old, new in renames.items()}
            for name, array in stage.journal.fixed.items():
                node, _, port = name.rpartition(":") if ":" in name else (name, "", "0")
                tensor = f"{first_name.get(node, node)}:{port}"
                if first_name.get(node, node) in before.graph.by_name:
                    key = key_of(tensor, before.inputs) or tensor
                    before.inputs.setdefault(key, before.graph.value(tensor))
                    fixed[key] = array
            renames |= {first_name.get(old, old): new for old, new in stage.renames.items()}
        return before, after, Terms(promise, budget, renames, fixed, self._is_pipeline)

    def _side(self, version: int, scope: str, env: Environment) -> Side:
        model = self.model(version)
        if not scope:
            return Side(model, model.module.inputs, model.module.outputs, env)
        ends, graph = model.other_scopes.get(scope), model.module.main
        names = (ends.inputs, ends.outputs) if ends else ({}, {})
        inputs, outputs = (
            {key: graph.value(name) for key, name in group.items()} for group in names
        )
        return Side(model, inputs, outputs, env)

    def first_failing(self, start: int, end: int, fails: Callable[[int], bool]) -> int:
        """The first version after `start` for which `fails` holds, given that it does for `end`."""
        return next((version for version in range(start + 1, end) if fails(version)), end)
