"""Which ops a worker executes. An op that is not listed is never run, in folding or validation.

`is_stateful` is no guide here: ReadFile and PyFuncStateless are stateless, and Assert is not.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from regraft_service.formats import op_defs
from regraft_service.ir import traversal
from regraft_service.ir.expansion import Expansion
from regraft_service.ir.graph import Graph, Node
from regraft_service.ir.op_traits import ALLOWED
from regraft_service.limits import flag

CHECKPOINT_READERS = frozenset({"Restore", "RestoreSlice", "RestoreV2"})
ASSET_READERS = {
    "InitializeTableFromTextFile": 1,
    "InitializeTableFromTextFileV2": 1,
    "ReadFile": 0,
}
"""Each with the input that holds a path. `export` ties those paths to the model's own files."""
_PRINT = "PrintV2"
"""The only op whose attrs decide whether it may run."""


@dataclass(frozen=True)
class Policy:
    extra: tuple[str, ...] = ()
    """Patterns of further ops that the operator allows."""

    def allows(self, op: str) -> bool:
        return op in ALLOWED or any(fnmatchcase(op, pattern) for pattern in self.extra)

    def obstacle(self, nodes: Iterable[Node], also: Iterable[str] = ()) -> str | None:
        """Why `nodes`, with the functions that they call, may not run; or None."""
        nodes, cleared = list(nodes), set(also)
        called = traversal.called_functions(nodes)
        if called and (reason := _too_large(nodes, called)):
            return reason
        groups: list[Iterable[Node]] = [nodes, *called]
        for group in groups:
            for node in group:
                if node.op in cleared:
                    continue
                if forbidden := self.forbidden(node):
                    return f"node '{node.label}' is {forbidden}"
                if node.op != _PRINT:
                    cleared.add(node.op)
        return None

    def forbidden(self, node: Node) -> str | None:
        """What the node is, if that keeps it from running. Its functions are not looked at."""
        op = node.op
        if not traversal.is_real(node) or op in node.graph.module.functions:
            return None
        if op == _PRINT and not str(node.attr("output_stream")).startswith("file"):
            return None
        if op_defs.registered(op) is None:
            return f"a {op}, an op that this TensorFlow lacks"
        return None if self.allows(op) else f"a {op}, an op that this server does not run"


def _too_large(nodes: list[Node], called: Iterable[Graph]) -> str | None:
    """An import follows every path through the calls, and no timeout of TensorFlow's stops it."""
    expansion = Expansion()
    size = max(expansion.added_by(nodes), *map(expansion.size_of, called))
    if size > nodes[0].graph.module.limits.max_nodes:
        return f"its calls expand to {size:,} nodes, past the server's {flag('max_nodes')}"
    return None
