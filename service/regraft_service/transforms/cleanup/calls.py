"""Choosing the calls that are worth inlining."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from regraft_service.ir import inlining, ops, tensors
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Graph, Node
from regraft_service.transforms.cleanup.ordering import Ordering

_MOST_NODES_ADDED = 5_000
_MOST_BYTES_ADDED = 256 << 10
_KEEP_WHOLE = {
    "_noinline": "it is marked _noinline",
    "_XlaMustCompile": "XLA must compile it as a whole",
    "_XlaCompile": "XLA must compile it as a whole",
}
_INTERFACES = ("api_implements", "_implements")


def inline_all(edit: Editor, trainable: bool) -> None:
    """Inline callees before their callers, so that each is judged at its full size."""
    module = edit.module
    if not module.functions:
        return
    sites: dict[Graph, list[Node]] = {}
    for graph in module.graphs:
        for call in graph.nodes_where(lambda op: op in ops.CALLS or op in module.functions):
            if body := inlining.callee(call):
                sites.setdefault(body, []).append(call)
    orderings = {graph: Ordering(graph) for graph in module.graphs}
    awaited = {c: orderings[c.graph].slots_after_effects(c) for cs in sites.values() for c in cs}
    for body in _callees_first(sites):
        calls = [call for call in sites[body] if call.alive]
        for_all = _why_keep_function(body, calls, trainable)
        for call in calls:
            if reason := for_all or _why_keep_call(edit, call, trainable):
                edit.skip(call, reason)
            else:
                inlining.inline_call(edit, call, awaited[call])
                edit.count("calls inlined")


def _callees_first(sites: dict[Graph, list[Node]]) -> list[Graph]:
    depths = dict.fromkeys(sites, 0)
    level = list(sites)
    while level:
        callers = {call.graph: None for body in level for call in sites[body]}
        level = [graph for graph in callers if graph in sites]
        for graph in level:
            depths[graph] += 1
    return sorted(sites, key=depths.__getitem__)


def _why_keep_function(body: Graph, calls: list[Node], trainable: bool) -> str | None:
    module = body.module
    assert body.function is not None
    if body.name in module.held_functions:
        return "the SavedModel keeps its function anyway, so a copy would only add nodes"
    if any(key in body.function.attr for key in _INTERFACES):
        return "a runtime may swap in its own implementation of the function"
    if reason := _marked(body.function.attr):
        return reason
    if trainable and any(g.function_name == body.name for g in module.envelope.library.gradient):
        return "its function has a gradient of its own"
    if module.held_functions and len(calls) > 1:
        return "its function has several callers, so copies would only add nodes"
    # Copies of a constant are merged again, if they land side by side.
    apart = {c if c.controls or c.graph.has(*ops.V1_CONTROL_FLOW) else c.graph for c in calls}
    weight = sum(tensors.stored_size(n.tensor, module.weights) for n in body.nodes("Const"))
    too_heavy = (len(apart) - 1) * weight > _MOST_BYTES_ADDED
    if too_heavy or (len(calls) - 1) * len(body) > _MOST_NODES_ADDED:
        return "its function is large and has several callers"
    return None


def _why_keep_call(edit: Editor, call: Node, trainable: bool) -> str | None:
    if edit.module.held_functions and call.graph.function is None:
        return "it is how a SavedModel's top level reaches its functions"
    if edit.is_fed(call):
        return "its output is fed"
    if trainable and str(call.attr("_gradient_op_type", "")).startswith("CustomGradient"):
        return "its function has a gradient of its own"
    return _marked(call.proto.attr) or inlining.why_not_inline(call)


def _marked(attrs: Mapping[str, Any]) -> str | None:
    return next((why for key, why in _KEEP_WHOLE.items() if key in attrs and attrs[key].b), None)
