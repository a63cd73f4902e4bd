"""What waiting for a node can mean, and so when an edge that carries no value may go.

Waiting matters in four ways: it makes an effect happen, it orders a read of state before a write,
it passes on the deadness of a TF1 branch, and it places a node in a TF1 loop.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from itertools import islice

from regraft_service.ir import ops, traversal
from regraft_service.ir.graph import Graph, Node, Value
from regraft_service.runtime.policy import ALLOWED

IN_PLACE = ("InplaceAdd", "InplaceSub", "InplaceUpdate")
"""Stateless by their definitions, yet they overwrite their first input."""
_CHECKS = frozenset({"CheckNumerics", "CheckNumericsV2", "EnsureShape"})
_ALIASING = ops.V1_CONTROL_FLOW | frozenset(
    """Identity RefIdentity StopGradient PreventGradient Reshape Squeeze ExpandDims Bitcast
    EnsureShape CheckNumerics Transpose Cast Slice StridedSlice""".split()
)
_SEARCH_LIMIT = 48


def acts(node: Node) -> bool:
    """Whether running it may do more than give its outputs, as any op off the allow-list may."""
    inner = (n for function in traversal.called_functions([node]) for n in function)
    return _op_acts(node) or any(map(_op_acts, inner))


def _op_acts(node: Node) -> bool:
    if node.functions:
        return node.op not in ALLOWED and node.op not in node.graph.module.functions
    return node.op not in ALLOWED or node.op in _CHECKS or node.op in IN_PLACE or node.has_effects


def may_be_overwritten(value: Value) -> bool:
    """Whether the tensor may share its buffer with a TF1 variable, so that a copy has a purpose."""
    if not value.node.graph.has("Variable", "VariableV2", "TemporaryVariable"):
        return False
    for _ in range(_SEARCH_LIMIT):
        if (dtype := value.dtype) is not None and dtype.is_ref:
            return True
        if value.node.op not in _ALIASING or not value.node.inputs:
            return False
        value = value.node.inputs[0]
    return True


def overwritten_in_place(graph: Graph) -> set[Node]:
    """The nodes whose output buffers an in-place op writes to. Each must stay its own."""
    found: set[Node] = set()
    for writer in graph.nodes(*IN_PLACE):
        node = writer.inputs[0].node
        while node not in found:
            found.add(node)
            if node.op in _ALIASING and node.inputs:
                node = node.inputs[0].node
    return found


class Ordering:
    """Which nodes of a graph are worth waiting for. Exact edits keep it true of those nodes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def matters(self, before: Node, after: Node) -> bool:
        """Whether anything could change if `after` did not wait for `before`."""
        if before in self._after_effect or before in self._conditional:
            return True
        # A function's caller may write what the function reads.
        return before in self._after_read and (
            self.graph.function is not None or after in self._before_effect
        )

    def follows_effect(self, node: Node) -> bool:
        """Whether needing the node is what makes an effect or a check run."""
        return node in self._after_effect

    def slots_after_effects(self, node: Node) -> list[int]:
        return [slot for slot, v in enumerate(node.inputs) if self.follows_effect(v.node)]

    @cached_property
    def _effects(self) -> list[Node]:
        return [node for group in self._groups() if acts(group[0]) for node in group]

    @cached_property
    def _after_effect(self) -> dict[Node, None]:
        return traversal.downstream(self._effects)

    @cached_property
    def _before_effect(self) -> dict[Node, None]:
        return traversal.upstream(self._effects)

    @cached_property
    def _conditional(self) -> dict[Node, None]:
        return traversal.downstream(self.graph.nodes(*ops.V1_CONTROL_FLOW))

    @cached_property
    def _after_read(self) -> dict[Node, None]:
        stateless = ops.FEEDABLE | ops.RANDOM
        groups = [g for g in self._groups() if g[0].op not in stateless and not g[0].is_pure]
        return traversal.downstream(node for group in groups for node in group)

    def _groups(self) -> Iterable[list[Node]]:
        """Nodes that share a verdict: all of one op type, unless they run functions."""
        for nodes in self.graph.by_op.values():
            if group := list(nodes):
                signature = group[0].signature
                if signature and signature.function_attrs:
                    yield from ([node] for node in group)
                else:
                    yield group


def surely_before(values: Iterable[Value], controls: Iterable[Node] = ()) -> set[Node | Value]:
    """Some nearby nodes that have run, and tensors that are live, once all of these are."""
    found: set[Node | Value] = set()
    pending: list[Node | Value] = [*values, *controls]
    for item in pending:
        if item in found:
            continue
        found.add(item)
        if isinstance(item, Value):
            if item not in item.node.graph.module.fed:
                pending.append(item.node)
        elif len(found) < 2 * _SEARCH_LIMIT and _needs_all_inputs(item):
            pending += (*item.inputs[:_SEARCH_LIMIT], *islice(item.controls, _SEARCH_LIMIT))
    return found


def _needs_all_inputs(node: Node) -> bool:
    # A call may be inlined, and a loop's border changes how often a node runs.
    return (node.op not in ops.V1_CONTROL_FLOW or node.op in ops.SWITCHES) and not node.functions
