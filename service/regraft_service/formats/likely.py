"""A graph's likely inputs and outputs, from the graph alone."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from regraft_service.ir import frames, ops, traversal
from regraft_service.ir.graph import Graph, Node, Value

DATA_SOURCES = re.compile(r"IteratorGetNext(Sync)?$|QueueDequeue|Unstage$|_Arg$")
"""Ops that hand a graph its data in training, and that a caller feeds past."""

_WRITERS = re.compile(
    r"(Resource)?(Sparse)?Apply|Assign|(Resource)?Scatter(?!Nd$)|Save|Restore|MergeV2Checkpoints"
    r"|InitializeTable|LookupTable(Import|Export)|MakeIterator|Iterator(V2|ToStringHandle)?$"
    r"|Queue(Enqueue|Close|Size)|Assert$|PrintV2$|IsVariableInitialized|VarIsInitializedOp"
)
_OBSERVERS = re.compile(r".*Summary(V2)?$")
_TRAINING_SCOPES = re.compile(r"(.*/)?(gradients|gradient_tape)(_\d+)?/")
_HOUSEKEEPING_SCOPES = re.compile(r"(save|report_uninitialized_\w+?)(_\d+)?/")
_LOSS_OPS = frozenset("Mean Sum Neg Add AddV2 AddN Mul RealDiv DivNoNan Select".split())
# Their other ports are scratch space for the gradient.
FIRST_PORT_ONLY = re.compile(r"_?FusedBatchNorm|(Ref)?Merge$|.*SoftmaxCrossEntropyWithLogits$")


def is_source(op: str) -> bool:
    return op in ops.FEEDABLE or bool(DATA_SOURCES.match(op))


def likely_inputs(
    outputs: Iterable[Value | Node], given: Collection[Value] = (), defaults: bool = True
) -> list[Value]:
    """What must be fed, beyond `given`, to compute `outputs`; with `defaults`, also what can be."""
    found: dict[Value, None] = {}
    stack = [o if isinstance(o, Value) else o.out for o in outputs]
    seen: set[Node] = set()
    verdicts: dict[str, bool] = {}
    while stack:
        value = stack.pop()
        node = value[0]
        if value in given:
            continue
        if node.op not in verdicts:
            verdicts[node.op] = is_source(node.op) and (
                defaults or node.op != "PlaceholderWithDefault"
            )
        if verdicts[node.op]:
            found[value] = None
        elif node not in seen:
            seen.add(node)
            stack += node.inputs
            if node.controls:
                stack += [control.out for control in node.controls]
    return sorted(found, key=lambda v: (v.node.name, v.port))


def runnable_sinks(graph: Graph) -> list[Node]:
    """The nodes that nothing depends on, and that someone could ask a session to run."""
    sinks = [node for node in graph if not node.uses and not node.dependents]
    hidden = frames.unfetchable(graph)
    return [node for node in sinks if node not in hidden]


def likely_outputs(graph: Graph) -> list[Value]:
    """The ends of the computation, leaving out savers, initializers, summaries and training."""
    if results := graph.nodes("_Retval"):
        return [node.inputs[0] for node in results]
    writers = graph.nodes_where(_WRITERS.match)
    observers = graph.nodes_where(_OBSERVERS.match)
    if writers:
        observers += [n for n in graph if _TRAINING_SCOPES.match(n.name)]
        writers += [n for n in graph if _HOUSEKEEPING_SCOPES.match(n.name)]
    watching = traversal.downstream(observers, controls=False)
    aside = traversal.downstream(writers, controls=False) | watching
    hidden = frames.unfetchable(graph)
    # A loss is read by its gradient and its summary, and is an end all the same.
    ends = [
        node
        for node in graph
        if node not in aside
        and node not in hidden
        and all(user in watching for user, _ in node.uses)
        and (node.op in _LOSS_OPS if node.uses else not node.dependents)
        and node.op not in ("Shape", "Size", "Rank")
        and not is_source(node.op)
    ]
    driven = traversal.downstream(graph.nodes_where(is_source))
    for choice in (
        [n for n in ends if n in driven and n.op not in ops.EXITS],
        [n for n in ends if n.op != "Const" and n.op not in ops.VARIABLES and not n.uses],
        runnable_sinks(graph),
    ):
        if values := [value for node in choice for value in data_outputs(node)]:
            return values
    return []


def data_outputs(node: Node) -> list[Value]:
    """The ports whose values mean something and can be fetched."""
    values = node.outputs[:1] if FIRST_PORT_ONLY.match(node.op) else node.outputs
    return [v for v in values if v.dtype is None or v.dtype.is_data]
