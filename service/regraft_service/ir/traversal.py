"""Walks over a graph. None recurses, so depth is no concern."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from regraft_service.ir import ops
from regraft_service.ir.graph import ARG, RETURN, Graph, Node, Value


def predecessors(node: Node) -> list[Node]:
    return [*(value.node for value in node.inputs), *node.controls]


def successors(node: Node) -> list[Node]:
    return [*(user for user, _ in node.uses), *node.dependents]


def upstream(
    roots: Iterable[Node | Value], fed: Collection[Value] = (), controls: bool = True
) -> dict[Node, None]:
    """The nodes that must run to compute `roots` when `fed` tensors are supplied."""
    stack = [r if isinstance(r, Node) else r.node for r in roots if r not in fed]
    seen = dict.fromkeys(stack)
    while stack:
        node = stack.pop()
        for value in node.inputs:
            if value[0] not in seen and value not in fed:
                seen[value[0]] = None
                stack.append(value[0])
        if controls:
            for control in node.controls:
                if control not in seen:
                    seen[control] = None
                    stack.append(control)
    return seen


def downstream(roots: Iterable[Node], controls: bool = True) -> dict[Node, None]:
    """`roots` and every node that they can influence."""
    seen = dict.fromkeys(roots)
    stack = list(seen)
    while stack:
        node = stack.pop()
        for user in successors(node) if controls else [user for user, _ in node.uses]:
            if user not in seen:
                seen[user] = None
                stack.append(user)
    return seen


def execution_order(nodes: Iterable[Node]) -> list[Node]:
    """`nodes`, each after those of them that it needs, and otherwise as given.

    A loop's back edge is ignored. Nodes on any other cycle come out in no useful order.
    """
    pending = dict.fromkeys(nodes)
    order: list[Node] = []
    for root in list(pending):
        if root not in pending:
            continue
        del pending[root]
        stack = [(root, iter(forward_predecessors(root)))]
        while stack:
            for before in stack[-1][1]:
                if before in pending:
                    del pending[before]
                    stack.append((before, iter(forward_predecessors(before))))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def forward_predecessors(node: Node) -> list[Node]:
    """Predecessors, leaving out a loop's back edge."""
    before = [value[0] for value in node.inputs]
    if node.op in ops.MERGES:
        before = [n for n in before if n.op not in ops.NEXT_ITERATIONS]
    return before + list(node.controls) if node.controls else before


def called_functions(nodes: Iterable[Node]) -> dict[Graph, None]:
    """Every function that `nodes` can run, at any depth."""
    seen: dict[Graph, None] = {}
    stack = [nodes]
    while stack:
        for node in stack.pop():
            if not node.graph.module.functions:
                return seen
            for function in node.functions:
                if function not in seen:
                    seen[function] = None
                    stack.append(function)
    return seen


def roots_of(graph: Graph) -> list[Node]:
    """The nodes that a graph exists to run."""
    if graph.function is None:
        return [node for node in graph if node in graph.module.pinned]
    # TensorFlow runs a function's stateful nodes whether or not anything depends on them.
    return [*graph.returns, *graph.control_returns.values(), *(n for n in graph if n.has_effects)]


def is_real(node: Node) -> bool:
    """False for a function's arguments and results."""
    return node.op != ARG and node.op != RETURN


def through_identities(value: Value) -> Value:
    """The tensor that `value` is a copy of. A fed tensor is a copy of nothing."""
    fed = value.node.graph.module.fed
    while value not in fed and value.node.op in ("Identity", "IdentityN"):
        value = value.node.inputs[value.port]
    return value


def constant_of(value: Value) -> Node | None:
    """The Const that `value` is, or is a copy of; None if a caller can feed it."""
    source = through_identities(value)
    fed = source in source.node.graph.module.fed
    return source.node if source.node.op == "Const" and not fed else None
