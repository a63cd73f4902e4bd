"""One model of a comparison, ready to be run on samples."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from regraft_service.formats.model import Model, Snapshot
from regraft_service.ir import frames, inlining, ops, traversal
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Graph, Module, Node, Value
from regraft_service.ir.tensors import Array
from regraft_service.runtime import state
from regraft_service.runtime.environment import CannotRun, Environment, NotAllowed
from regraft_service.runtime.export import Options
from regraft_service.runtime.session import Session
from regraft_service.validation.hints import Sample

_BRANCHING = ops.V1_CONTROL_FLOW | ops.IFS | ops.CASES | ops.WHILES | {"For", "MapDefun"}
_STATE_WRITERS = (
    "Assign",
    "ResourceScatter",
    "ScatterA",
    "ScatterU",
    "CountUpTo",
    "LookupTableInsert",
    "Stateful",
    "Rng",
)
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
        heir = by.node if isinstance(by, Value) else by[0].node if by else node
        super().replace(node, by, absorbing)
        if not heir.alive and heir.name in self.origins:
            self.origins[node.name] = self.origins[heir.name]


class Side:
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
        self.options = Options()
        self.may_be_lenient = False
        self.slowest_run = 0.0
        self.patience = _LOOP_PATIENCE
        self._session: Session | None = None
        self._used = False

    @cached_property
    def members(self) -> dict[Node, None]:
        """The nodes that the outputs need."""
        return traversal.upstream(self.outputs.values(), set(self.inputs.values()))

    @cached_property
    def functions(self) -> dict[Graph, None]:
        return traversal.called_functions(self.members)

    @cached_property
    def op_types(self) -> set[str]:
        return {node.op for node in itertools.chain(self.members, *self.functions)}

    @cached_property
    def order(self) -> list[Node]:
        return traversal.execution_order(node for node in self.graph if node in self.members)

    @cached_property
    def unfetchable(self) -> set[Node]:
        return frames.unfetchable(self.graph)

    @property
    def branches(self) -> bool:
        """Whether some of its nodes may not run."""
        return not self.op_types.isdisjoint(_BRANCHING)

    @property
    def is_random(self) -> bool:
        return not self.op_types.isdisjoint(ops.RANDOM)

    @cached_property
    def keeps_state(self) -> bool:
        return any(op.startswith(_STATE_WRITERS) and op not in ops.CALLS for op in self.op_types)

    @cached_property
    def flat(self) -> Side:
        """The same with calls inlined, so that every tensor shows. Never the verdict's basis."""
        if not any(inlining.callee(node) for node in self.members) if self.functions else True:
            return self
        side, edit = self.scratch_copy()
        wanted = {node.name for node in self.members}
        inlining.inline_calls(
            edit, side.graph, lambda n: (n.fresh or n.name in wanted) and not edit.is_fed(n)
        )
        edit.finish()
        return side

    def scratch_copy(self) -> tuple[Side, Scratch]:
        """Edit it before asking anything of it."""
        model = Snapshot(self.model).restore()
        find = model.module.main.value
        inputs = {key: find(value.name) for key, value in self.inputs.items()}
        outputs = {key: find(value.name) for key, value in self.outputs.items()}
        model.module.set_interface(inputs, outputs)
        edit = Scratch(model.module, self.origins)
        side = Side(model, inputs, outputs, self.env)
        side.origins, side.options, side.may_be_lenient = edit.origins, self.options, True
        return side, edit

    def narrowed(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> Side:
        """The same model between other tensors."""
        side = Side(self.model, inputs, outputs, self.env, self.origins)
        side.options, side.may_be_lenient = self.options, self.may_be_lenient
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

    def open(self, optimizers: bool = False, feed_weights: bool = True) -> Session:
        """A session of its own."""
        while True:
            options = replace(
                self.options,
                mark_functions=self.branches and not optimizers,
                feed_weights=feed_weights,
            )
            try:
                session = Session(
                    self.model,
                    self.outputs.values(),
                    self.inputs.values(),
                    self.env,
                    options,
                    optimizers,
                )
                break
            except CannotRun as error:
                if isinstance(error, NotAllowed) or self.options.lenient or not self.may_be_lenient:
                    raise
                self.options = replace(self.options, lenient=True)
        if self.branches:
            weights = sum(node.array.nbytes for node in session.export.weights)
            session.patience = self.patience + len(self.members) / 1000 + weights / 2e6
        else:
            session.patience = math.inf
        return session

    def feeds(self, sample: Sample) -> dict[Value, Array]:
        return {value: sample[key] for key, value in self.inputs.items()}

    def run(self, fetches: Sequence[Value], sample: Sample) -> list[Array]:
        """The same sample always gives the same result: draws and state start afresh each time."""
        session, feeds, start = self.session, self.feeds(sample), time.perf_counter()
        if self._used and (self.is_random or self.keeps_state):
            session.reset()
        self._used = True
        if self.keeps_state:
            # What a run does to the state shows only in the next one.
            session.run(list(self.outputs.values()), feeds, self.branches)
        results = session.run(fetches, feeds, self.branches)
        self.slowest_run = max(self.slowest_run, time.perf_counter() - start)
        return results

    def run_outputs(self, sample: Sample) -> dict[str, Array]:
        return dict(zip(self.outputs, self.run(list(self.outputs.values()), sample), strict=True))

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session = None
