"""Pruning that keeps the initializers of the variables and tables in use."""

from __future__ import annotations

from typing import Self

from regraft_service.ir import ops, pruning, traversal
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Node


class Pruner:
    """Nothing depends on an initializer, so each is pinned for as long as the passes run."""

    def __init__(self, edit: Editor) -> None:
        self._edit = edit
        self._pinned: set[Node] = set()

    def __enter__(self) -> Self:
        self._pin_initializers()
        return self

    def __exit__(self, *_: object) -> None:
        self._edit.sweep()
        self._edit.module.pinned -= self._pinned

    def prune(self) -> None:
        edit = self._edit
        self._pin_initializers()
        before = edit.module.node_count
        pruning.prune(edit)
        edit.count("unused nodes removed", before - edit.module.node_count)

    def _pin_initializers(self) -> None:
        module = self._edit.module
        module.pinned -= self._pinned
        self._pinned = set()
        if not module.main.nodes_where(lambda op: op in ops.VARIABLES or "HashTable" in op):
            return
        needed = traversal.upstream(traversal.roots_of(module.main))
        wanted = set(pruning.initializers(needed))
        groups = {n: None for i in wanted for n in i.dependents if n not in needed and _is_init(n)}
        for group in groups:
            for control in [c for c in group.controls if c not in wanted]:
                self._edit.remove_control(group, control)
        self._pinned = (wanted | set(groups)) - module.pinned
        module.pinned |= self._pinned


def _is_init(node: Node) -> bool:
    """Whether it is a group of initializers, which the owner runs by name."""
    prefixes = ("Assign", "InitializeTable", "LookupTableImport")
    return node.op == "NoOp" and all(c.op.startswith(prefixes) for c in node.controls)
