"""The order in which nodes are listed, and the control edges that order them when they run."""

from __future__ import annotations

from collections.abc import Mapping

from regraft_service.ir import frames, ops, traversal
from regraft_service.ir.editor import Editor
from regraft_service.ir.frames import Guard
from regraft_service.ir.graph import Graph, Node
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform

_CHECKS = ("Assert", "CheckNumerics", "Print")
# Stateful, but they only read, or are put in order by their data edges.
_NEEDS_NO_ORDER = ("TensorArray", "LookupTableFind", "LookupTableSize", "HashTable", "Iterator")


@transform(promise=Promise.EXACT)
def sort_by_execution_order(edit: Editor, args: NoArguments) -> None:
    """List each node after those that it needs, for runtimes that run a file from the top.

    The back edge of a TF1 loop is the one edge that still points to a later node.
    """
    for graph in edit.module.graphs:
        order = traversal.execution_order(graph)
        edit.count("nodes moved", sum(a is not b for a, b in zip(graph, order, strict=True)))
        edit.reorder(graph, order)


@transform(promise=Promise.EXACT)
def remove_control_dependencies(edit: Editor, args: NoArguments) -> None:
    """Remove control edges, and the nodes that only they kept, such as Assert and NoOp.

    Two kinds stay, because values depend on them: those that tie a node to its TF1 branch or
    loop, and those that order a change to a variable or other state. `freeze` first to be rid of
    the second kind.
    """
    for graph in edit.module.graphs:
        waiting = [node for node in graph if node.controls]
        if not waiting:
            continue
        guards = frames.guards(graph)
        writers = [node for node in graph if _changes_state(node)]
        before_write, after_write = traversal.upstream(writers), traversal.downstream(writers)
        ties = {node: _ties(edit, node, guards) for node in waiting}
        for node in waiting:
            for control in list(node.controls):
                if control in ties[node]:
                    edit.skip(node, "a control edge ties it to its TF1 branch or loop")
                elif node in before_write or control in after_write:
                    edit.skip(node, "a control edge orders it with a change of state")
                else:
                    edit.remove_control(node, control)
                    edit.count("control edges removed")
    edit.sweep()
    if lost := sum(node.op.startswith(_CHECKS) for node in edit.journal.removed):
        edit.warn(f"{lost} Assert, CheckNumerics or Print node(s) no longer run")


def _changes_state(node: Node) -> bool:
    if node.functions:
        bodies = traversal.called_functions([node])
        return any(_changes_state(n) for body in bodies for n in body if not n.functions)
    if node.signature is None:
        return not node.uses  # An unknown op whose result nobody reads is there for its effect.
    return node.has_effects and not node.op.startswith(_CHECKS + _NEEDS_NO_ORDER)


def _ties(edit: Editor, node: Node, guards: Mapping[Node, frozenset[Guard]]) -> set[Node]:
    """The controls without which the node would run in the other branch, or outside its loop."""
    if node.op in ops.MERGES or not _has_v1_control_flow(node.graph):
        return set()
    implied: set[Guard] = set()
    for source, port in node.inputs:
        implied |= guards.get(source, frozenset())
        if source.op in ops.SWITCHES:
            implied.add((traversal.through_identities(source.inputs[1]), port))
    follows_loop = any(
        source.op not in ops.ENTERS or not source.attr("is_constant") for source, _ in node.inputs
    )
    ties = set()
    for control in node.controls:
        conditions = guards.get(control, frozenset())
        if not conditions <= implied or (not follows_loop and edit.frames.of(control)):
            ties.add(control)
            implied |= conditions
            follows_loop = True
    return ties


def _has_v1_control_flow(graph: Graph) -> bool:
    return graph.has(*ops.SWITCHES, *ops.ENTERS)
