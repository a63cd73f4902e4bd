"""A model: a module, and whatever came wrapped around it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef

from regraft_service.formats import graphdef, meta_graph
from regraft_service.formats.meta_graph import Endpoints
from regraft_service.ir.graph import Module


class Kind(StrEnum):
    GRAPH = "graph"
    META_GRAPH = "meta_graph"
    SAVED_MODEL = "saved_model"


@dataclass
class Model:
    name: str
    """What the caller calls it, for messages."""
    kind: Kind
    module: Module
    path: Path | None = None
    """The file that held the proto."""
    is_text: bool = False
    wrapper: Any = None
    """The SavedModel or MetaGraphDef message, without the nodes that `module` took over."""
    meta_index: int = 0
    root: Path | None = None
    files: dict[str, Path] = field(default_factory=dict)
    """The other files under `root`, which travel with the result."""
    checkpoint: str = ""
    """The prefix of the variables' files under `root`, if there are any."""
    signature: str = ""
    """The signature that the module's inputs and outputs come from."""
    other_scopes: dict[str, Endpoints] = field(default_factory=dict)
    """Further signatures that validation is to cover."""
    changed: bool = False

    @property
    def meta(self) -> Any:
        """The MetaGraphDef that the module came from, or None for a plain graph."""
        if self.kind is Kind.SAVED_MODEL:
            return self.wrapper.meta_graphs[self.meta_index]
        return self.wrapper

    @property
    def signatures(self) -> dict[str, Endpoints]:
        return {} if self.meta is None else meta_graph.signatures(self.meta)

    @property
    def assets(self) -> Path | None:
        has_assets = any(name.startswith("assets/") for name in self.files)
        return self.root / "assets" if self.root and has_assets else None

    def become_graph(self) -> None:
        """Shed the wrapper and files, and with them every claim but the inputs' and outputs'."""
        self.kind, self.wrapper, self.changed = Kind.GRAPH, None, True
        self.files, self.checkpoint, self.other_scopes = {}, "", {}
        module = self.module
        module.held, module.held_functions, module.incidental = set(), set(), set()
        module.pinned, module.fed = set(), set()
        module.set_interface(module.inputs, module.outputs)


class Snapshot:
    """A model as it is now. Weights are shared, so it costs only the nodes."""

    def __init__(self, model: Model) -> None:
        module = model.module
        self._model = replace(model, files=dict(model.files))
        self._skeleton = graphdef.serialize(module)
        self._inputs = {key: value.name for key, value in module.inputs.items()}
        self._outputs = {key: value.name for key, value in module.outputs.items()}
        self._fed = [(value.node.name, value.port) for value in module.fed if value.node.alive]
        self._sets = {
            name: [node.name for node in getattr(module, name) if node.alive]
            for name in ("pinned", "held", "incidental", "targets")
        }
        self._held_functions = set(module.held_functions)
        self._inferred_inputs = set(module.inferred_inputs)

    def restore(self) -> Model:
        """A new model each time, free to be edited."""
        old = self._model.module
        proto = GraphDef.FromString(self._skeleton)
        module = graphdef.to_module(proto, old.weights, old.limits, old.find_op)
        main = module.main
        module.inputs = {key: main.value(name) for key, name in self._inputs.items()}
        module.outputs = {key: main.value(name) for key, name in self._outputs.items()}
        module.fed = {main.value(f"{name}:{port}") for name, port in self._fed}
        for name, members in self._sets.items():
            setattr(module, name, {main.by_name[member] for member in members})
        module.held_functions = set(self._held_functions)
        module.inferred_inputs = set(self._inferred_inputs)
        return replace(self._model, module=module, files=dict(self._model.files))
