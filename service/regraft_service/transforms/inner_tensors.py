"""Tensors inside functions: finding them by name, and bringing them out into the main graph."""

from __future__ import annotations

from collections.abc import Sequence

from regraft.errors import Reason, RegraftError, did_you_mean
from regraft_service.ir import traversal
from regraft_service.ir.editor import Editor, refuse
from regraft_service.ir.graph import ARG, Graph, Module, Node, Value
from regraft_service.ir.inlining import callee, inline_call, why_not_inline
from regraft_service.transforms import endpoints
from regraft_service.transforms.cleanup.ordering import Ordering


def locate(module: Module, name: str) -> Value:
    """A signature key, a tensor's name, or `tensor@function`.

    The function may be left out if just one of those that the outputs need has such a tensor.
    """
    tensor, at, function = name.rpartition("@")
    if at and name not in module.inputs | module.outputs:
        return function_named(module, function).value(tensor)
    try:
        return endpoints.find(module, name)
    except RegraftError as error:
        node, called = name.partition(":")[0], _callers(module)
        found = [graph for graph in called if node in graph.by_name]
        if len(found) == 1:
            return found[0].value(name)
        if found:
            options = ", ".join(f"'{name}@{graph.name}'" for graph in found[:6])
            message = f"several functions have a node '{node}'. Name one of: {options}."
            raise RegraftError(Reason.AMBIGUOUS, message) from None
        is_absent = called and node not in module.main.by_name
        if is_absent and (
            hint := did_you_mean(node, [n.name for g in (module.main, *called) for n in g])
        ):
            message = f"there is no tensor '{name}' in the graph or its functions.{hint}"
            raise RegraftError(error.reason, message) from None
        raise


def function_named(module: Module, name: str) -> Graph:
    if name not in module.functions:
        hint = did_you_mean(name, module.functions) or " `regraft inspect` lists them."
        raise RegraftError(Reason.UNKNOWN_NAME, f"there is no function '{name}'.{hint}")
    return module.functions[name]


def label(value: Value) -> str:
    function = value.node.graph.name
    return f"{value.name}@{function}" if function else value.name


def surface(edit: Editor, values: Sequence[Value]) -> list[Value]:
    """The same tensors in the main graph, pinned, after inlining the calls that lead to them."""
    module, found = edit.module, list(values)
    callers = _callers(module) if any(v.node.graph is not module.main for v in values) else {}
    paths = [_path_to(value, callers) for value in values]
    while True:
        module.pinned.update(v.node for v, path in zip(found, paths, strict=True) if not path)
        call = next((path[0] for path in paths if path), None)
        if call is None:
            return found
        body, inputs, prefix = callee(call), list(call.inputs), f"{call.name}/"
        assert body is not None
        if clash := next((n for n in body if prefix + n.name in module.main.by_name), None):
            raise refuse(f"'{prefix}{clash.name}' exists already. Run `inline_functions` first.")
        waiting = [index for index, path in enumerate(paths) if path and path[0] is call]
        inline_call(edit, call, Ordering(module.main).slots_after_effects(call))
        for index in waiting:
            path = paths[index] = paths[index][1:]
            inner = path[0] if path else found[index].node
            # A copy that is the whole result has taken the place of the call.
            outer = module.main.by_name.get(prefix + inner.name, call)
            if path:
                path[0] = outer
            elif inner.op == ARG:
                found[index] = inputs[body.args.index(inner)]
            else:
                found[index] = Value(outer, found[index].port)


def _callers(module: Module) -> dict[Graph, list[Node]]:
    """Who runs each function that the outputs need."""
    needed = traversal.upstream(module.outputs.values())
    callers: dict[Graph, list[Node]] = {f: [] for f in traversal.called_functions(needed)}
    for node in (*needed, *(node for function in callers for node in function)):
        for function in node.functions:
            callers[function].append(node)
    return callers


def _path_to(value: Value, callers: dict[Graph, list[Node]]) -> list[Node]:
    """The calls that lead to the tensor, outermost first."""
    path: list[Node] = []
    node = value.node
    while (graph := node.graph).function is not None:
        sites = callers.get(graph, [])
        if not sites or (
            node.op != ARG and node not in traversal.upstream(traversal.roots_of(graph))
        ):
            raise refuse(f"computing the outputs never runs '{label(value)}'.")
        if len(sites) > 1:
            raise refuse(
                f"'{label(value)}' has a value for each of the {len(sites)} calls of "
                f"'{graph.name}'. Run `inline_functions`, and name one of the copies."
            )
        node = sites[0]
        if callee(node) is None:
            raise refuse(
                f"'{label(value)}' is inside '{node.label}' ({node.op}), so it has no one value "
                "for a run. Name an input or output of that node."
            )
        if reason := why_not_inline(node):
            raise refuse(f"'{label(value)}' is inside the call '{node.label}', and {reason}.")
        path.insert(0, node)
    return path
