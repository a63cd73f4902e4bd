"""Running part of a graph under stock TensorFlow, with its optimizers off unless asked for."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from regraft_service.formats import checkpoints
from regraft_service.formats.model import Model
from regraft_service.ir import traversal
from regraft_service.ir.graph import Graph, Node, Value
from regraft_service.ir.tensors import Array
from regraft_service.runtime import state
from regraft_service.runtime.convolutions import with_own_names
from regraft_service.runtime.environment import CannotRun, Environment, NotAllowed
from regraft_service.runtime.export import Export, Options
from regraft_service.runtime.importing import import_graph, translated_errors

# The share of the job's remaining time that one run may take, so that a graph that never ends
# still leaves time to say so.
_TIME_SHARE = 0.6


class Session:
    """A graph imported once, for many runs. Raises `CannotRun`, never TensorFlow's errors.

    Given a model, it first restores the variables and runs the initializers, as a loader would.
    Given a graph, which may be a function's body, it does neither.
    """

    def __init__(
        self,
        subject: Model | Graph,
        fetches: Iterable[Value],
        feeds: Iterable[Value],
        env: Environment,
        options: Options | None = None,
    ) -> None:
        options = options or Options()
        self._env, self._feeds = env, list(dict.fromkeys(feeds))
        self._callables: dict[tuple[Any, ...], Any] = {}
        self.ran: dict[Node, float] = {}
        """The main graph's nodes that the last traced run executed, and the seconds of each."""
        self.patience = math.inf
        """The seconds that a run may take, if less than the job allows. Set it before the first."""
        self.graph = subject if isinstance(subject, Graph) else subject.module.main
        with translated_errors(self._env.device):
            self._prepare(subject, list(fetches), options)
            assigned = self.setup.assigned.items()
            self._assignments = {self.export.add_assignment(n): value for n, value in assigned}
            self._weights = {n.out.name: n.array for n in self.export.weights}
            self._imported, self._config = self._import(), _config(env, options)
        self._session: Any = None
        self.reset()

    def reset(self) -> None:
        """Start again: variables as they were loaded, and random ops at their first draw."""
        self.close()
        with translated_errors(self._env.device):
            self._session = tf.compat.v1.Session(graph=self._imported, config=self._config)
            if self._assignments:
                values = {source: value for (_, source), value in self._assignments.items()}
                self._call((), values, tuple(op for op, _ in self._assignments))
            for stage in self.setup.stages:
                self._call((), {}, tuple(node.name for node in stage))

    def _prepare(self, subject: Model | Graph, fetches: list[Value], options: Options) -> None:
        fed, readers = set(self._feeds), set[str]()
        self.setup = state.Setup()
        if isinstance(subject, Model):
            self.setup = state.plan(subject, traversal.upstream(fetches, fed), self._env.policy)
            self.setup.assigned |= {node: state.made_up(node) for node in self.setup.unset}
            readers = state.own_file_readers(subject)
            assets = str(subject.assets) if subject.assets else None
            options = replace(options, checkpoint=checkpoints.path_of(subject), assets=assets)
        fed.update(self.setup.feeds)
        targets = [*self.setup.assigned, *(node for stage in self.setup.stages for node in stage)]
        self.members = traversal.upstream([*fetches, *targets], fed)
        """Every node that was imported."""
        if obstacle := self._env.policy.obstacle(self.members, readers):
            raise NotAllowed(obstacle)
        cuts = [*self._feeds, *self.setup.feeds]
        if untyped := next((value for value in cuts if value.dtype is None), None):
            raise CannotRun(f"the dtype of '{untyped.name}' is unknown")
        self.export = Export(self.graph, self.members, dict.fromkeys(cuts), options)

    def _import(self) -> Any:
        return import_graph(self.export.serialize())

    @cached_property
    def _constants(self) -> dict[str, Array]:
        """What every run is fed."""
        constants = {self.export.name(v): array for v, array in self.setup.feeds.items()}
        return constants | {name: self._env.feedable(w) for name, w in self._weights.items()}

    def plan(self, fetches: Sequence[Value], feeds: Iterable[Value]) -> None:
        """Do ahead what a first run would: copy the weights, and optimize and place the graph.

        It hardly holds the interpreter's lock. An error is left for the run to meet.
        """
        del self.export.proto  # It has been imported, and the optimizers need the memory.
        fed = dict.fromkeys([*self._constants, *map(self.export.name, feeds)])
        wanted = _not_fed(map(self.export.name, fetches), fed)
        with contextlib.suppress(CannotRun), translated_errors(self._env.device):
            if wanted:
                self._callable(wanted, tuple(fed), (), trace=False)

    def run(
        self, fetches: Sequence[Value], feeds: Mapping[Value, Array], trace: bool = False
    ) -> list[Array]:
        name = self.export.name
        return self.run_named([name(v) for v in fetches], feeds, trace)

    def run_named(
        self, fetches: Sequence[str], feeds: Mapping[Value, Array], trace: bool = False
    ) -> list[Array]:
        named = {self.export.name(value): array for value, array in feeds.items()}
        given = self._constants | named
        wanted = _not_fed(fetches, given)
        with translated_errors(self._env.device):
            results = self._call(wanted, named, (), trace) if wanted else []
        found = given | dict(zip(wanted, map(_as_array, results), strict=True))
        return [found[name] for name in fetches]

    def _call(
        self,
        fetches: tuple[str, ...],
        feeds: dict[str, Array],
        targets: tuple[str, ...],
        trace: bool = False,
    ) -> list[Any]:
        feeds = self._constants | feeds
        metadata = config_pb2.RunMetadata() if trace else None
        run = self._callable(fetches, tuple(feeds), targets, trace)
        results = run(*feeds.values(), run_metadata=metadata)
        if metadata is not None:
            stats = (n for device in metadata.step_stats.dev_stats for n in device.node_stats)
            by_name = {n.node_name: n.all_end_rel_nanos / 1e9 for n in stats}
            self.ran = {}
            for name, spent in by_name.items():
                if node := self.graph.by_name.get(with_own_names(name)):
                    self.ran[node] = self.ran.get(node, 0.0) + spent
        return results

    def _callable(
        self, fetches: tuple[str, ...], fed: tuple[str, ...], targets: tuple[str, ...], trace: bool
    ) -> Any:
        key = (fetches, fed, targets, trace)
        if key not in self._callables:
            spec = config_pb2.CallableOptions(feed=fed, fetch=fetches, target=targets)
            seconds = min(self.patience, self._env.seconds_left * _TIME_SHARE)
            spec.run_options.timeout_in_ms = max(int(seconds * 1000), 1)
            if trace:
                spec.run_options.trace_level = config_pb2.RunOptions.SOFTWARE_TRACE
            self._callables[key] = self._session._make_callable_from_options(spec)
        return self._callables[key]

    def close(self) -> None:
        self._callables.clear()
        if self._session is not None:
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _not_fed(fetches: Iterable[str], fed: Container[str]) -> tuple[str, ...]:
    """A session refuses to both feed and fetch a tensor."""
    return tuple(dict.fromkeys(name for name in fetches if name not in fed))


def _as_array(result: Any) -> Array:
    return np.array(result, object) if isinstance(result, bytes) else np.asarray(result)


def _config(env: Environment, options: Options) -> Any:
    config = config_pb2.ConfigProto(allow_soft_placement=True)
    config.gpu_options.allow_growth = True
    if env.device == "cpu":
        config.device_count["GPU"] = 0
    if options.threads:
        config.use_per_session_threads = True
        config.intra_op_parallelism_threads = config.inter_op_parallelism_threads = options.threads
    if not options.optimizers:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = config_pb2.OptimizerOptions.L0
    elif env.device == "cpu" and options.feed_weights:
        # Without a GPU this pass infers every shape, and then returns the graph as it was.
        rewrites = config.graph_options.rewrite_options
        rewrites.layout_optimizer = rewrites.OFF
    return config
