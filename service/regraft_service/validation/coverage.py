"""Which rewritten nodes the probes really ran, and whether the others were within their reach."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from enum import Enum, auto

from regraft.report import Coverage
from regraft_service.ir import frames, ops, traversal
from regraft_service.ir.graph import Graph, Node, Value
from regraft_service.validation.matching import Match
from regraft_service.validation.sides import Side

SHAPE_READERS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
# Their outputs' shapes depend on their inputs' values.
_SHAPE_MAKERS = (
    "Where",
    "Unique",
    "NonMax",
    "Decode",
    "Parse",
    "StringSplit",
    "DynamicPartition",
    "Range",
    "Sparse",
    "Ragged",
    "ListDiff",
    "Merge",
    "While",
    "StatelessWhile",
    "If",
    "StatelessIf",
)
_PLUMBING = frozenset({"Assert", "Const", "Identity", "NoOp", "Switch"})
MOST_LISTED = 20


class Reach(Enum):
    RAN = auto()
    MISSED = auto()
    """The free inputs could have led there."""
    OUTSIDE = auto()


class Influence:
    """The nodes whose values a free input, or a random draw, can change."""

    def __init__(self, side: Side, free: Iterable[str], free_shapes: bool) -> None:
        self._free_shapes = free_shapes or any(op.startswith(_SHAPE_MAKERS) for op in side.op_types)
        self.sources = {side.inputs[key] for key in free if key in side.inputs}
        self.nodes: set[Node] = set()
        self._fixed = set(side.inputs.values())
        self._spread([user for value in self.sources for user in value.users])

    def has(self, value: Value) -> bool:
        return value in self.sources or (value not in self._fixed and value.node in self.nodes)

    def _spread(self, stack: list[Node]) -> None:
        while stack:
            node = stack.pop()
            if node.op in SHAPE_READERS and not self._free_shapes:
                continue
            for function in node.functions:
                # A branch's arguments line up with the last inputs. A loop mixes them all.
                offset = len(node.inputs) - len(function.args)
                for index, arg in enumerate(function.args):
                    lined_up = offset >= 0 and node.op not in ops.WHILES
                    if (
                        not lined_up or self.has(node.inputs[offset + index])
                    ) and arg not in self.nodes:
                        stack.append(arg)
            if node not in self.nodes:
                self.nodes.add(node)
                stack += [u for u, slot in node.uses if u.inputs[slot] not in self._fixed]
                stack += (
                    [d for d in node.dependents if d.op == "Const"] if node.op == "Identity" else []
                )


class Reaches:
    """For one side, after it has been run."""

    def __init__(self, side: Side, influence: Influence) -> None:
        self._side, self._influence = side, influence
        self._ran = side.session.ran if side.branches else set()
        self._guards = frames.guards(side.graph) if side.branches else {}
        self._met = {
            self._guards[n] for n in self._ran if isinstance(n, Node) and n in self._guards
        }
        self._met_singly = {guard for guards in self._met for guard in guards}
        self._functions: dict[Graph, Reach] = {}
        self._branches: dict[frozenset[frames.Guard], list[Node]] = {}
        for node, guards in self._guards.items():
            self._branches.setdefault(guards, []).append(node)
        self._callers: dict[Graph, list[Node]] = {}
        for node in itertools.chain(side.members, *side.functions) if side.functions else ():
            for function in node.functions:
                self._callers.setdefault(function, []).append(node)

    def of(self, node: Node) -> Reach:
        if node.graph.function is not None:
            return self._of_function(node.graph)
        if node not in self._side.members:
            return Reach.OUTSIDE
        guards = self._guards.get(node)
        # Kernels get fused, so a branch counts as run if any node under the same conditions did.
        if not guards or guards in self._met or any(guards <= met for met in self._met):
            return Reach.RAN
        for predicate, port in guards - self._met_singly:
            if not self._can_vary(predicate) and (
                predicate.node not in self._guards
                or self._guards[predicate.node] in self._met
                or (predicate, 1 - port) in self._met_singly
            ):
                return Reach.OUTSIDE
        return Reach.OUTSIDE if _only_fails(self._branches[guards]) else Reach.MISSED

    def _can_vary(self, predicate: Value) -> bool:
        if self._influence.has(predicate):
            return True
        sources = traversal.upstream([predicate], set(self._side.inputs.values()), controls=False)
        return any(node.op in ops.RANDOM for node in sources)

    def _of_function(self, function: Graph) -> Reach:
        if function not in self._functions:
            if function not in self._callers:
                reach = Reach.OUTSIDE
            elif function in self._ran or not self._side.branches or self._was_tested(function):
                reach = Reach.RAN
            else:
                within = any(map(self._could_enter, self._callers[function]))
                reach = (
                    Reach.MISSED if within and not _only_fails(function.nodes()) else Reach.OUTSIDE
                )
            self._functions[function] = reach
        return self._functions[function]

    def _was_tested(self, function: Graph) -> bool:
        """A loop's condition leaves no mark in a trace, and runs whenever the loop is reached."""
        return any(
            caller.op in ops.WHILES
            and caller.proto.attr["cond"].func.name == function.name
            and self.of(caller) is Reach.RAN
            for caller in self._callers[function]
        )

    def _could_enter(self, caller: Node) -> bool:
        reach = self.of(caller)
        if reach is not Reach.RAN:
            return reach is Reach.MISSED
        deciders = caller.inputs[:1] if caller.op in ops.IFS | ops.CASES else caller.inputs
        return any(map(self._can_vary, deciders))


def _only_fails(branch: Collection[Node]) -> bool:
    """The branch in which an assertion fails: no accepted input goes there."""
    types = {node.op for node in branch}
    return "Assert" in types and types <= _PLUMBING


def missed(match: Match, influences: tuple[Influence, Influence]) -> list[str]:
    """The rewritten or removed nodes that the free inputs could reach, and that no probe has."""
    found: dict[str, None] = {}
    for side, nodes, influence in (
        (match.after, match.rewritten, influences[1]),
        (match.before, match.replaced, influences[0]),
    ):
        if side.branches:
            reaches = Reaches(side, influence)
            found |= {side.origin(n): None for n in nodes if reaches.of(n) is Reach.MISSED}
    return list(found)


def summary(
    match: Match, real: Side, influences: tuple[Influence, Influence]
) -> tuple[Coverage, set[str], set[str]]:
    """The figures, and the labels of the rewritten nodes that ran and that are out of scope.

    `real` is the side after, not inlined.
    """
    after, reaches = match.after, Reaches(match.after, influences[1])
    loading = [node for node in real.session.members if node not in real.members]
    loaded = {node.name for node in loading}
    loader_functions = {function.name for function in traversal.called_functions(loading)}
    inlined = {function.name for function in real.functions} - {f.name for f in after.functions}
    ran: set[str] = set()
    outside: dict[str, None] = {}
    for node in match.rewritten:
        name = node.graph.name
        if (
            reaches.of(node) is Reach.RAN
            or name in loader_functions
            or (not name and node.name in loaded)
        ):
            ran.add(after.origin(node))
        elif name not in inlined:
            outside[after.origin(node)] = None
    not_reached = missed(match, influences)
    accounted = ran.union(not_reached)
    left = [label for label in outside if label not in accounted]
    total = len(ran) + len(left) + len(not_reached)
    return (
        Coverage(
            total,
            len(ran),
            len(left),
            left[:MOST_LISTED],
            len(not_reached),
            not_reached[:MOST_LISTED],
        ),
        ran,
        set(left),
    )
