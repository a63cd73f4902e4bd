"""Dropping what nothing needs."""

from __future__ import annotations

from collections.abc import Iterable

from regraft_service.ir import ops, traversal
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Graph, Module, Node

_ASSIGNS = ("Assign", "AssignVariableOp")
_TABLE_INITIALIZERS = ("InitializeTable", "LookupTableImport")


def prune(edit: Editor, keep: Iterable[Node] = ()) -> None:
    """Remove every node and function that the pinned nodes, and `keep`, do not need."""
    module, keep = edit.module, list(keep)
    for graph in module.graphs:
        roots = traversal.roots_of(graph)
        needed = traversal.upstream([*roots, *keep] if graph is module.main else roots)
        edit.remove(*[node for node in graph if node not in needed])
    edit.spare(keep)
    prune_functions(edit)


def prune_functions(edit: Editor) -> None:
    module = edit.module
    if not module.functions:
        return
    needed = _needed_functions(module)
    for function in [f for f in module.functions.values() if f not in needed]:
        edit.remove_function(function)
    gradients = module.envelope.library.gradient
    for index in reversed(range(len(gradients))):
        if gradients[index].function_name not in module.functions:
            del gradients[index]


def _needed_functions(module: Module) -> set[Graph]:
    library = module.envelope.library
    gradient_of = {g.function_name: g.gradient_func for g in library.gradient}
    twins: dict[bytes, list[str]] = {}
    for function in module.functions.values():
        if interface := function_attr(function, "api_implements"):
            twins.setdefault(interface, []).append(function.name)
    names = [*module.held_functions, *(g.gradient_func for g in library.registered_gradients)]
    names += [function.name for function in traversal.called_functions(module.main)]
    names += _named_in_strings(module.main)
    needed: set[Graph] = set()
    while names:
        found = module.functions.get(names.pop())
        if found is None or found in needed:
            continue
        needed.add(found)
        names += [called.name for node in found for called in node.functions]
        names += [function_attr(found, key).decode() for key in ops.GRADIENT_PAIR_ATTRS]
        names += [gradient_of.get(found.name, ""), *_named_in_strings(found)]
        names += twins.get(function_attr(found, "api_implements"), [])
    return needed


def _named_in_strings(graph: Graph) -> list[str]:
    """A custom op may name a function in a string attr, as TensorRT's names its fallback."""
    custom = graph.nodes_where(lambda op: op == "TRTEngineOp" or graph.module.signature(op) is None)
    texts = (attr.s for node in custom for attr in node.proto.attr.values())
    return [text.decode(errors="replace") for text in texts if 0 < len(text) < 512]


def function_attr(function: Graph, key: str) -> bytes:
    """A string attr of a function, or empty."""
    stored = function.function.attr if function.function else {}
    return stored[key].s if key in stored else b""


def initializers(nodes: Iterable[Node]) -> list[Node]:
    """The ops that give the variables and tables among `nodes` their first values."""
    found: dict[Node, None] = {}
    pending, seen = list(nodes), set[Node]()
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.op in ops.VARIABLES:
            writers = [u for u, slot in node.uses if slot == 0 and u.op in _ASSIGNS]
            # The initializer is made with the variable, so it is the writer that is named after it.
            writers.sort(key=lambda u, node=node: not u.name.startswith(f"{node.name}/"))  # type: ignore[misc]
            chosen = next(([w] for w in writers if _needs_nothing_from_outside(w)), [])
        elif "HashTable" in node.op:
            chosen = [u for u in node.users if u.op.startswith(_TABLE_INITIALIZERS)]
            chosen = [u for u in chosen if _needs_nothing_from_outside(u)]
        else:
            continue
        found.update(dict.fromkeys(chosen))
        pending += traversal.upstream(chosen)
    return list(found)


def _needs_nothing_from_outside(writer: Node) -> bool:
    target = writer.inputs[0].node
    sources = traversal.upstream(writer.inputs[1:])
    return target not in sources and not any(
        n.op in ops.PLACEHOLDERS or n.op.startswith(("Restore", "Iterator")) for n in sources
    )
