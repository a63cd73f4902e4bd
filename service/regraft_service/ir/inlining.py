"""Putting a function's body in the place of a call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from regraft_service.ir import attrs, ops, traversal
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Graph, Node, Value
from regraft_service.ir.waiting import keep_waiting


def callee(node: Node) -> Graph | None:
    """The function that a plain call runs, or None for any other node."""
    if node.op in ops.CALLS or node.op in node.graph.module.functions:
        return next(iter(node.functions), None)
    return None


def why_not_inline(call: Node) -> str | None:
    body = callee(call)
    if body is None or body.function is None:
        return "its function is not in the library"
    if any(arg.port_names is not None for arg in body.args) or len(body.args) != len(call.inputs):
        return "its function takes lists of tensors"
    if any(isinstance(n.attr(k), attrs.Deferred) for n in body for k in _deferrable(n, body)):
        return "its function is generic"
    if any(node.port_names is not None and len(node.port_names) > 1 for node in body):
        return "its function has an op whose outputs are in an unknown order"
    return None


def _deferrable(node: Node, body: Graph) -> list[str]:
    generic = body.function is not None and body.function.signature.attr
    return [key for key in node.proto.attr if key != "value"] if generic else []


def expand_body(
    edit: Editor, body: Graph, inputs: Sequence[Value], site: Node, prefix: str
) -> tuple[list[Value], list[Node], dict[Node, Node]]:
    """Copy `body` next to `site`, reading `inputs`.

    Returns its results, the copies that must run whether or not a result is used, and the map
    from each node to its copy.
    """
    graph = site.graph
    bound = {arg.out: value for arg, value in zip(body.args, inputs, strict=True)}
    # Anchors are chosen first, or one of the body's own copies could be taken for one.
    waits = list(site.controls)
    if graph.has(*ops.V1_CONTROL_FLOW):
        # The body must stay in the call's loop, and be dead whenever the call would have been.
        waits += [edit.anchor(value) for value in site.inputs if value not in edit.module.fed]
    anchors = {arg: edit.anchor(bound[arg.out]) for arg in body.args if arg.dependents}
    needed = traversal.upstream(traversal.roots_of(body))
    copies = edit.copy([n for n in body if n in needed], graph, prefix, bound)
    results = [
        bound.get(v) or Value(copies[v.node], v.port) for v in (r.inputs[0] for r in body.returns)
    ]
    for node, copy in copies.items():
        if graph.function is None:
            # A run ignores the shapes recorded in a function, but an import enforces these.
            edit.remove_attr(copy, "_output_shapes")
        if site.device and not copy.device:
            edit.set_device(copy, site.device)
        for control in node.controls:
            if control in anchors:
                edit.add_control(copy, anchors[control])
    if waits:
        gate = edit.add("NoOp", near=graph, name=f"{prefix}start")
        for wait in waits:
            edit.add_control(gate, wait)
        for node, copy in copies.items():
            if not any(before in copies for before in traversal.predecessors(node)):
                edit.add_control(copy, gate)
        for index, value in enumerate(results):
            if value in bound.values():
                results[index] = edit.add("Identity", [value], near=site, name=f"{prefix}out").out
                edit.add_control(results[index].node, gate)
    effects = [copies[n] for n in body if n in copies and n.has_effects]
    effects += [copies[n] for n in body.control_returns.values() if n in copies]
    return results, list(dict.fromkeys(effects)), copies


def inline_call(edit: Editor, call: Node, awaited: Collection[int]) -> list[Node]:
    """Replace a call by its function's body, named `call/...`. Returns the new nodes.

    A call computes every input, so an Assert ahead of one that its body ignores still runs.
    `awaited` are the slots of the inputs for which that matters.
    """
    body = callee(call)
    assert body is not None
    if awaited:
        read = traversal.upstream(body.returns[port] for port in call.used_ports)
        keep_waiting(edit, call, [call.inputs[s] for s in awaited if body.args[s] not in read])
    results, effects, copies = expand_body(edit, body, call.inputs, call, f"{call.name}/")
    if copies or results:
        for control in list(call.controls) if results or effects else ():
            edit.remove_control(call, control)
    for effect in effects:
        edit.add_control(call, effect)
    edit.replace(call, by=results)
    return [copy for copy in copies.values() if copy.alive] + ([call] if call.alive else [])


def inline_calls(
    edit: Editor, graph: Graph, wanted: Callable[[Node], bool] = lambda _: True
) -> int:
    """Inline the calls in `graph` that are `wanted`, and those that they bring in."""
    done = 0
    pending = graph.nodes(*ops.CALLS, *(op for op in graph.by_op if op in edit.module.functions))
    pending.reverse()
    effects = [node for node in graph if node.has_effects] if pending else []
    after_effects = set(traversal.downstream(effects))
    while pending:
        call = pending.pop()
        if not call.alive or not wanted(call):
            continue
        if reason := why_not_inline(call):
            edit.skip(call, reason)
            continue
        awaited = [slot for slot, value in enumerate(call.inputs) if value.node in after_effects]
        follows_effect, added = call in after_effects, inline_call(edit, call, awaited)
        after_effects.update(added if follows_effect else ())
        pending += [node for node in reversed(added) if callee(node)]
        done += 1
    return done
