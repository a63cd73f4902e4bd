"""Dropping the control edges, and the NoOps, that order nothing."""

from __future__ import annotations

from regraft_service.ir import ops, traversal
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import ARG, Graph, Node
from regraft_service.ir.waiting import finishes_early
from regraft_service.transforms.cleanup.ordering import (
    Ordering,
    acts,
    surely_before,
)

_MOST_EDGES_MOVED = 64


def simplify(edit: Editor) -> None:
    """Keep the edges that lead from an effect, a check, a read of state, a branch or a loop."""
    for graph in edit.module.graphs:
        if waiting := [node for node in graph if node.controls]:
            _simplify_graph(edit, graph, waiting)


def _simplify_graph(edit: Editor, graph: Graph, waiting: list[Node]) -> None:
    ordering = Ordering(graph)
    for node in waiting:
        _drop(edit, node, [c for c in node.controls if not ordering.matters(c, node)])
    for relay in traversal.execution_order(c for node in waiting for c in node.controls):
        if _only_relays(edit, relay):
            _skip_over(edit, relay)
    for node in waiting:
        if node.controls and node.op not in ops.MERGES and node.op != "ControlTrigger":
            _drop(edit, node, _implied(node))


def _drop(edit: Editor, node: Node, controls: list[Node]) -> None:
    for control in controls:
        edit.remove_control(node, control)
    edit.count("control edges removed", len(controls))


def _implied(node: Node) -> list[Node]:
    """The controls that the node's data inputs wait for anyway."""
    if not node.inputs or node.functions:
        return []
    before = surely_before(node.inputs)
    return [control for control in node.controls if control in before]


def _only_relays(edit: Editor, node: Node) -> bool:
    """Whether waiting for it means just waiting for its predecessors, in no more edges."""
    if node.op == ARG or node.op in ops.V1_CONTROL_FLOW or edit.is_boundary(node):
        return False
    edges_in, edges_out = len(node.inputs) + len(node.controls), len(node.dependents)
    if node.uses and not (node.op == "Const" and edges_in <= 1):
        return False
    if edges_in > _MOST_EDGES_MOVED or edges_in * edges_out > edges_in + edges_out:
        return False
    # An edge from a Switch fires on both branches; one from a fed tensor's op would run that op.
    if any(v.node.op in ops.SWITCHES or v in edit.module.fed for v in node.inputs):
        return False
    if any(finishes_early(value.node) for value in node.inputs):
        return False
    # The executor takes these two for a loop's own edges when they lead to a Merge.
    borders = ops.ENTERS | ops.NEXT_ITERATIONS
    if any(n.op in borders for n in traversal.predecessors(node)) and any(
        n.op in ops.MERGES for n in node.dependents
    ):
        return False
    return node.is_pure and not acts(node)


def _skip_over(edit: Editor, relay: Node) -> None:
    for dependent in list(relay.dependents):
        for before in traversal.predecessors(relay):
            edit.add_control(dependent, before)
        edit.remove_control(dependent, relay)
