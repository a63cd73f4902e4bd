"""Structural faults, found and named before TensorFlow sees the graph.

Missing inputs and duplicate names never get this far: no graph can be built from them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cache

from regraft.errors import Reason, RegraftError
from regraft_service.ir import ops, tensors, traversal
from regraft_service.ir.dtypes import STRING, DType
from regraft_service.ir.graph import Graph, Module, Node


def check(module: Module) -> None:
    for problem in problems(module):
        raise RegraftError(Reason.BAD_GRAPH, problem)


def problems(module: Module) -> Iterator[str]:
    if recursion := _function_problem(module):
        yield recursion
    for graph in module.graphs:
        yield from node_problems([*graph, *graph.returns])
        if cycle := find_cycle(graph):
            shown = " -> ".join(f"'{n.label}'" for n in [*cycle[:8], cycle[0]])
            yield f"the graph has a cycle that is not a loop: {shown}. Remove one of its edges."


def node_problems(nodes: Iterable[Node]) -> Iterator[str]:
    for node in nodes:
        if problem := _tensor_problem(node) if node.op == "Const" else _edge_problem(node):
            yield problem


def _edge_problem(node: Node) -> str | None:
    expected, inputs = node.input_types, node.inputs
    if expected is not None and len(expected) != len(inputs):
        return (
            f"node '{node.label}' has {len(inputs)} input(s), but {node.op} takes {len(expected)}."
        )
    for slot, (producer, port) in enumerate(inputs):
        given = producer.output_types
        if given is None:
            continue
        if port >= len(given):
            return (
                f"node '{node.label}' reads '{inputs[slot].name}', but that {producer.op} has "
                f"{len(given)} output(s)."
            )
        want, got = expected[slot] if expected else None, given[port]
        if want != got and want is not None and got is not None and want != got.base:
            return (
                f"node '{node.label}' ({node.op}) takes {want} as input {slot}, but "
                f"'{inputs[slot].name}' is {got}."
            )
    return None


def _tensor_problem(node: Node) -> str | None:
    stored = node.proto.attr
    if node.inputs:
        return _edge_problem(node)
    if "value" not in stored:
        return f"constant '{node.label}' has no value."
    tensor = stored["value"].tensor
    dtype, shape, content = tensor.dtype, tensors.shape_of(tensor), tensor.tensor_content
    declared = (node.output_types or [None])[0]
    if declared is not None and dtype and declared != dtype:
        return f"constant '{node.label}' is declared {declared}, but holds {DType(dtype)}."
    if shape and min(shape) < 0:
        return f"constant '{node.label}' has the shape {list(shape)}, with a negative size."
    if content and dtype != STRING and (item := _item_size(dtype)):
        span = node.graph.module.weights.find(content)
        have, need = len(span or content), math.prod(shape) * item
        if have != need:
            return (
                f"constant '{node.label}' holds {have:,} bytes, but {DType(dtype)}{list(shape)} "
                f"takes {need:,}. The file may be damaged."
            )
    return None


@cache
def _item_size(number: int) -> int:
    dtype = DType(number)
    return dtype.numpy.itemsize if dtype.is_data else 0


def find_cycle(graph: Graph) -> list[Node]:
    """The nodes of one cycle, in the direction of its edges; empty if there is none."""
    done: set[Node] = set(graph.args)
    for root in graph:
        if root in done:
            continue
        before = traversal.forward_predecessors(root)
        if done.issuperset(before):
            done.add(root)
            continue
        path = {root: iter(before)}
        while path:
            node = next(reversed(path))
            for earlier in path[node]:
                if earlier in path:
                    nodes = list(path)
                    return nodes[nodes.index(earlier) :][::-1]
                if earlier not in done:
                    path[earlier] = iter(traversal.forward_predecessors(earlier))
                    break
            else:
                done.add(node)
                del path[node]
    return []


def _function_problem(module: Module) -> str | None:
    for graph in module.graphs:
        for node in graph.nodes(*ops.CALLS, *ops.IFS, *ops.WHILES):
            for key in node.signature.function_attrs if node.signature else ():
                name = node.attr(key)
                if isinstance(name, str) and name not in module.functions:
                    return (
                        f"node '{node.label}' calls the function '{name}', which is not in the "
                        "library. The file may be truncated."
                    )
    calls = {g: {f: None for n in g for f in n.functions} for g in module.functions.values()}
    level, depth = set(calls), 0
    while level:
        deeper = {callee for caller in level for callee in calls[caller]}
        if deeper == level:
            # All that is left is reachable from a cycle; walking callers leads onto it.
            seen, current = set[Graph](), min(level, key=lambda g: g.name)
            while current not in seen:
                seen.add(current)
                current = min((g for g in level if current in calls[g]), key=lambda g: g.name)
            return (
                f"function '{current.name}' calls itself. TensorFlow crashes on recursion; "
                "write it as a loop."
            )
        level, depth = deeper, depth + 1
    module.limits.check("max_nesting", depth, "functions call each other to a depth of")
    return None
