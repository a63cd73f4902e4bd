"""One model of a comparison, ready to be run on samples."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

from regraft.errors import Reason, RegraftError
from regraft_service.analysis.dependencies import overwritten_in_place
from regraft_service.formats.model import Model, Snapshot
from regraft_service.ir import frames, op_traits, traversal
from regraft_service.ir.calls import callee
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Graph, Module, Node, Value
from regraft_service.ir.journal import CarriedState
from regraft_service.ir.tensors import Array
from regraft_service.rewriting import inlining
from regraft_service.runtime import state
from regraft_service.runtime.environment import CannotRun, Environment, NotAllowed, UnsupportedOnCpu
from regraft_service.runtime.export import Options
from regraft_service.runtime.session import Session
from regraft_service.validation.hints import Sample

_BRANCHING = op_traits.V1_CONTROL_FLOW | op_traits.V2_CONTROL_FLOW | {"For", "MapDefun"}
_GRAPPLER_SECONDS = 120
_LOOP_PATIENCE = 30.0
"""The seconds after which a small graph with a loop is taken to be stuck in it."""


class Scratch(Editor):
    """Edits a copy that exists only to be looked into, and remembers where nodes came from."""

    def __init__(self, module: Module, origins: Mapping[str, str]) -> None:
        super().__init__(module)
        self.origins = dict(origins)
        """For the name of each node that was copied out of a function, its label there."""

    def copy(
        self, nodes: Iterable[Node], into: Graph, prefix: str, bound: Mapping[Value, Value]
    ) -> dict[Node, Node]:
        copies = super().copy(nodes, into, prefix, bound)
        self.origins.update({copy.name: node.label for node, copy in copies.items()})
        return copies

    def replace(
        self, node: Node, by: Value | Sequence[Value], absorbing: Iterable[Node] = ()
    ) -> None:
        replacement = by.node if isinstance(by, Value) else by[0].node if by else node
        super().replace(node, by, absorbing)
        if not replacement.alive and replacement.name in self.origins:
            self.origins[node.name] = self.origins[replacement.name]


class ModelRunner:
    def __init__(
        self,
        model: Model,
        inputs: Mapping[str, Value],
        outputs: Mapping[str, Value],
        env: Environment,
        origins: Mapping[str, str] | None = None,
    ) -> None:
        self.model, self.env, self.graph = model, env, model.module.main
        self.inputs, self.outputs = dict(inputs), dict(outputs)
        self.origins = origins or {}
        self.carried: dict[CarriedState, tuple[Value, Value]] = {}
        """The inputs that no sample sets, since each takes an output of the call before."""
        self.options = Options()
        self.may_be_lenient = False
        self.slowest_run = 0.0
        self.patience = _LOOP_PATIENCE
        self._session: Session | None = None
        self._used = False

    def carry(self, states: Iterable[CarriedState]) -> None:
        """Feed back those of `states` that the model still has, starting from their defaults."""
        for kept in states:
            fed, fetched = self.inputs.get(kept.input), self.outputs.get(kept.output)
            if fed and fetched and fed.node.op == "PlaceholderWithDefault":
                self.carried[kept] = fed, fetched

    @property
    def sampled_inputs(self) -> dict[str, Value]:
        carried = {kept.input for kept in self.carried}
        return {key: value for key, value in self.inputs.items() if key not in carried}

    @cached_property
    def live_nodes(self) -> dict[Node, None]:
        """The nodes that the outputs need."""
        return traversal.upstream(self.outputs.values(), set(self.inputs.values()))

    @cached_property
    def functions(self) -> dict[Graph, None]:
        return traversal.called_functions(self.live_nodes)

    @cached_property
    def op_types(self) -> set[str]:
        return {node.op for node in itertools.chain(self.live_nodes, *self.functions)}

    @cached_property
    def order(self) -> list[Node]:
        return traversal.execution_order(node for node in self.graph if node in self.live_nodes)

    @cached_property
    def unfetchable(self) -> set[Node]:
        return frames.unfetchable(self.graph) | overwritten_in_place(self.graph)

    @property
    def branches(self) -> bool:
        """Whether some of its nodes may not run."""
        return not self.op_types.isdisjoint(_BRANCHING)

    @property
    def is_random(self) -> bool:
        return not self.op_types.isdisjoint(op_traits.RANDOM)

    @cached_property
    def keeps_state(self) -> bool:
        return bool(self.carried) or not self.op_types.isdisjoint(op_traits.STATE_WRITERS)

    @cached_property
    def inlined(self) -> ModelRunner:
        """The same with calls inlined, so that every tensor shows. Never the verdict's basis."""
        if not (self.functions and any(map(callee, self.live_nodes))):
            return self
        side, edit = self.scratch_copy()
        wanted = {node.name for node in self.live_nodes}
        spared = {node for node in side.graph if node.name not in wanted or edit.is_fed(node)}
        try:
            inlining.inline_calls(edit, side.graph, lambda call: call not in spared)
        except RegraftError as error:
            if error.reason is not Reason.LIMIT_EXCEEDED:
                raise
            return self  # The policy does not run such a graph.
        edit.finish()
        return side

    def scratch_copy(self) -> tuple[ModelRunner, Scratch]:
        """Edit it before asking anything of it."""
        model = Snapshot(self.model).restore()
        find = model.module.main.value
        inputs = {key: find(value.name) for key, value in self.inputs.items()}
        outputs = {key: find(value.name) for key, value in self.outputs.items()}
        edit = Scratch(model.module, self.origins)
        for key, value in inputs.items():
            edit.add_input(value, key)
        for key, value in outputs.items():
            edit.add_output(value, key)
        side = ModelRunner(model, inputs, outputs, self.env)
        side.carried = {k: (find(a.name), find(b.name)) for k, (a, b) in self.carried.items()}
        side.origins, side.options, side.may_be_lenient = edit.origins, self.options, True
        return side, edit

    def narrowed(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> ModelRunner:
        """The same model between other tensors."""
        side = ModelRunner(self.model, inputs, outputs, self.env, self.origins)
        side.options, side.may_be_lenient = self.options, self.may_be_lenient
        side.carried = self.carried
        return side

    def origin(self, node: Node) -> str:
        """The node's label in the model as the caller knows it."""
        return node.label if node.graph.function else self.origins.get(node.name, node.name)

    def obstacle(self, nodes: Iterable[Node]) -> str | None:
        return self.env.policy.obstacle(nodes, state.own_file_readers(self.model))

    def use_seeds(self, seeds: Mapping[str, int]) -> None:
        if seeds != self.options.seeds:
            self.options = replace(self.options, seeds=seeds)
            self.close()

    @property
    def session(self) -> Session:
        if self._session is None:
            self._session, self._used = self.open(), False
        return self._session

    def served(self, feed_weights: bool) -> ModelRunner:
        """The same model under TensorFlow's default optimizers."""
        runner = self.narrowed(self.inputs, self.outputs)
        runner.options = replace(self.options, optimizers=True, feed_weights=feed_weights)
        runner.patience = self.patience
        return runner

    def optimizer_seconds(self, runs: int) -> float:
        """When to give up on the optimizers, which no timeout of TensorFlow's own can stop."""
        return _GRAPPLER_SECONDS + len(self.live_nodes) / 100 + 50 * self.slowest_run * runs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> Session:
        """A session of its own."""
        state_ends = (v for fed, last in self.carried.values() for v in (*fed.node.inputs, last))
        fetches = [*self.outputs.values(), *state_ends]
        feeds = [*self.sampled_inputs.values(), *(fed for fed, _ in self.carried.values())]
        try:
            session = Session(self.model, fetches, feeds, self.env, self.options)
        except CannotRun as error:
            if isinstance(error, NotAllowed) or self.options.lenient or not self.may_be_lenient:
                raise
            self.options = replace(self.options, lenient=True)
            return self.open()
        if self.branches:
            weights = sum(node.array.nbytes for node in session.export.weights)
            session.patience = self.patience + len(self.live_nodes) / 1000 + weights / 2e6
        return session

    def feeds(self, sample: Sample) -> dict[Value, Array]:
        """What a first call is fed."""
        return {v: sample[key] for key, v in self.sampled_inputs.items()} | self._first_state

    @cached_property
    def _first_state(self) -> dict[Value, Array]:
        fed = [value for value, _ in self.carried.values()]
        defaults = self.session.run([value.node.inputs[0] for value in fed], {}) if fed else []
        return dict(zip(fed, defaults, strict=True))

    def run(self, fetches: Sequence[Value], sample: Sample, trace: bool = False) -> list[Array]:
        """The same sample always gives the same result: draws and state start afresh each time."""
        # What a run does to the state shows only in the next one.
        earlier = [(list(self.outputs.values()), sample)] * self.keeps_state
        return self.run_series([*earlier, (fetches, sample)], trace)[-1]

    def planner(self, fetches: Sequence[Value]) -> Callable[[], None]:
        """Import the model now, and return the rest of the preparation for `run(fetches)`."""
        nexts = dict(self.carried.values())
        feeds = [*self.sampled_inputs.values(), *nexts]
        return partial(self.session.plan, [*fetches, *nexts.values()], feeds)

    def run_series(
        self, calls: Sequence[tuple[Sequence[Value], Sample]], trace: bool = False
    ) -> list[list[Array]]:
        """What each of several calls in a row fetches from a freshly loaded model."""
        if vetting := self._on_cpu:
            with contextlib.suppress(UnsupportedOnCpu):
                vetting.run_series([([*self.outputs.values()], sample) for _, sample in calls])
        session, start = self.session, time.perf_counter()
        if self._used and (self.is_random or self.keeps_state):
            session.reset()
        self._used = True
        nexts, held, results = dict(self.carried.values()), dict[Value, Array](), []
        for fetches, sample in calls:
            found = session.run([*fetches, *nexts.values()], self.feeds(sample) | held, trace)
            results.append(found[: len(fetches)])
            held = dict(zip(nexts, found[len(fetches) :], strict=True))
        self.slowest_run = max(self.slowest_run, time.perf_counter() - start)
        return results

    @cached_property
    def _on_cpu(self) -> ModelRunner | None:
        """The same on the CPU, which refuses an index out of range where a GPU gives zeros."""
        is_integer = (value.dtype and value.dtype.is_integer for value in self.inputs.values())
        if self.env.device != "gpu" or self.options.optimizers or not any(is_integer):
            return None
        runner = self.narrowed(self.inputs, self.outputs)
        runner.env = replace(self.env, device="cpu")
        return runner

    def run_outputs(self, sample: Sample) -> dict[str, Array]:
        return dict(zip(self.outputs, self.run(list(self.outputs.values()), sample), strict=True))

    def close(self) -> None:
        if vetting := vars(self).pop("_on_cpu", None):
            vetting.close()
        if self._session is not None:
            self._session.close()
            self._session = None
