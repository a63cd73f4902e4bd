"""TensorArray ops for runtimes older than TensorFlow 1.0."""

from __future__ import annotations

from regraft_service.formats import op_defs
from regraft_service.ir.dtypes import FLOAT32, STRING
from regraft_service.ir.editor import Editor, refuse
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform

_MAKERS = ("TensorArrayV3", "TensorArrayGradV3")
_USERS = tuple(
    f"TensorArray{verb}V3"
    for verb in ("Write", "Read", "Gather", "Scatter", "Concat", "Split", "Size", "Close")
)
_CARRIERS = frozenset({"Identity", "Enter", "Switch", "Merge", "NextIteration", "Exit"})


@transform(promise=Promise.EXACT)
def backport_tensor_array_v3(edit: Editor, args: NoArguments) -> None:
    """Turn the V3 TensorArray ops into their V2 forms, for runtimes older than TensorFlow 1.0.

    TensorFlow rejects the V2 ops in a graph whose producer version is 26 or more, so the version
    is lowered to 25.
    """
    makers, users = list(edit.nodes(*_MAKERS)), list(edit.nodes(*_USERS))
    if not makers and not users:
        return
    carriers, handles = _follow_handles(edit, makers)
    for node in [*users, *edit.nodes("TensorArrayGradV3"), *carriers]:
        for value in node.inputs if node.op == "Merge" else node.inputs[:1]:
            if value not in handles:
                raise refuse(
                    f"node '{node.label}' gets its array from a {value.node.op}, which cannot "
                    "carry a V2 handle. Run inline_partitionedcall first if that is a call."
                )
    for node in makers:
        _replace_flow(edit, node)
    for node in [*makers, *users]:
        _downgrade(edit, node)
    for node in carriers:
        edit.set_attr(node, "T", STRING)
    _lower_producer(edit)
    edit.count("backported", len(makers) + len(users))


def _follow_handles(edit: Editor, makers: list[Node]) -> tuple[list[Node], set[Value]]:
    """The nodes that pass a handle along, which turns from a resource into strings, and each."""
    carriers: dict[Node, None] = {}
    pending = [node.out for node in makers]
    handles = set(pending)
    while pending:
        for user in pending.pop().users:
            if user.op in _CARRIERS and user not in carriers:
                carriers[user] = None
                passed = user.outputs if user.op == "Switch" else [user.out]
                handles.update(passed)
                pending += passed
            elif user.op not in (*_CARRIERS, *_MAKERS, *_USERS):
                raise refuse(
                    f"node '{user.label}' ({user.op}) takes a TensorArray's handle, and has no "
                    "form that takes a V2 handle."
                )
    for value in (*edit.module.outputs.values(), *edit.module.fed):
        if value in handles or (value.node.out in handles and value.node.op in _MAKERS):
            raise refuse(f"'{value.name}' is an input or output, and the V2 op has no such tensor.")
    return list(carriers), handles


def _replace_flow(edit: Editor, node: Node) -> None:
    """The flow output only orders ops, so any scalar that waits for the array will do."""
    old = Value(node, 1)
    if old.uses:
        flow = edit.constant(0.0, FLOAT32, near=node.graph, name=f"{node.name}/flow")
        edit.add_control(flow.node, node)
        edit.reroute(old, flow)


def _downgrade(edit: Editor, node: Node) -> None:
    older = op_defs.registered(node.op.removesuffix("3") + "2")
    assert older is not None
    for name in [key for key in node.proto.attr if key not in older.attrs and key[0] != "_"]:
        edit.remove_attr(node, name)
    edit.set_op(node, older.name)


def _lower_producer(edit: Editor) -> None:
    array = op_defs.registered("TensorArrayV2")
    assert array is not None
    last = array.proto.deprecation.version - 1
    if edit.module.producer > last:
        edit.note(f"lowered the producer version from {edit.module.producer} to {last}")
        edit.module.envelope.versions.producer = last
