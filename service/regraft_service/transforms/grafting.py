"""Copying part of one model into another."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from regraft.errors import Reason, RegraftError, did_you_mean
from regraft_service.formats.model import Kind
from regraft_service.ir import frames, ops, traversal
from regraft_service.ir.editor import Editor, refuse
from regraft_service.ir.graph import Graph, Node, Value
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.registry import transform
from regraft_service.transforms import donors, endpoints, inner_tensors, naming, rewiring
from regraft_service.transforms.donors import Scion
from regraft_service.transforms.inner_tensors import label


@dataclass(frozen=True)
class Graft:
    donor: str
    """The name under which the request sent the model to copy from."""
    outputs: list[str] = field(default_factory=list)
    """The donor's tensors to copy. By default those in `replace`, or else the donor's outputs."""
    prefix: str = ""
    """The scope for the copies; the donor's name by default. If it is taken, `p` becomes `p_1`."""
    connect: list[str] = field(default_factory=list)
    """`"donor_tensor=host_tensor"`: the copies read the second in place of the first."""
    replace: list[str] = field(default_factory=list)
    """`"host_tensor=donor_tensor"`: the consumers of the first read the copy of the second."""
    signature: str = ""
    """The donor's signature, if it has several."""
    check_shapes: bool = True
    """Refuse a `connect` or `replace` whose static shapes disagree."""

    def __post_init__(self) -> None:
        naming.check_name(self.prefix or self.donor)
        _pairs("connect", self.connect)
        _pairs("replace", self.replace)


def _listed(texts: list[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",") if item.strip()]


def _pairs(key: str, texts: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in _listed(texts):
        left, _, right = (side.strip() for side in item.partition("="))
        if not left or not right:
            form = "donor_tensor=host_tensor" if key == "connect" else "host_tensor=donor_tensor"
            raise ValueError(f"'{item}' is not a pair. Write {key}=\"{form}\".")
        if pairs.setdefault(left, right) != right:
            raise ValueError(f"'{left}' is on the left of '{key}' twice.")
    return pairs


@transform(promise=Promise.CHANGES)
def graft(edit: Editor, args: Graft, context: Context) -> None:
    """Copy tensors from a donor model, with all that they need, and join them to this one.

    Functions, control edges and whole loops come along; a donor's saved variables come as
    constants. A copy that nothing reads becomes an output, and a placeholder that is not
    connected becomes an input. Without `replace` the step is exact.
    """
    connect, replace = _pairs("connect", args.connect), _pairs("replace", args.replace)
    if not replace:
        edit.promise(Promise.EXACT)
    host = {n: inner_tensors.locate(edit.module, n) for n in (*connect.values(), *replace)}
    graph = _common_graph(edit, list(host.values()))
    scion = _take(args, [*_listed(args.outputs), *replace.values()], list(connect), context)
    bound = _distinct([(scion.tensors[a], host[b]) for a, b in connect.items()], "connect")
    _check_connections(edit, context, scion, bound, args.check_shapes)
    _check_room(edit, context, scion, graph, bound)
    prefix = _free_prefix(graph, (args.prefix or args.donor).rstrip("/"))
    copies = _copy(edit, scion, graph, prefix, bound)

    def copy_of(value: Value) -> Value:
        return bound.get(value) or Value(copies[value.node], value.port)

    swaps = _distinct([(host[a], copy_of(scion.tensors[b])) for a, b in replace.items()], "replace")
    if not rewiring.hand_over(edit, context, swaps, set(copies.values()), args.check_shapes):
        for old in swaps:
            edit.warn(f"nothing else reads '{label(old)}', so `replace` changed nothing")
    ends = [copy_of(value) for value in scion.outputs]
    free = [v for v in ends if not v.uses or v not in swaps.values()]
    _publish(edit, context, scion, copies, [v for v in free if v.node in copies.values()])
    edit.journal.name_map |= {name: label(copy_of(v)) for name, v in scion.tensors.items()}
    edit.journal.name_map |= {node.name: copy.label for node, copy in copies.items()}
    edit.count("nodes copied", len(copies))
    edit.note(f"copied from '{args.donor}' under '{prefix}'")


def _take(args: Graft, outputs: list[str], inputs: list[str], context: Context) -> Scion:
    if args.donor not in context.donors:
        hint = did_you_mean(args.donor, context.donors) or " Send it with --donor NAME=PATH."
        raise RegraftError(Reason.UNKNOWN_NAME, f"there is no donor '{args.donor}'.{hint}")
    try:
        return donors.take(context.donors[args.donor], args.signature, outputs, inputs, context)
    except RegraftError as error:
        raise error.within(f"donor '{args.donor}'") from None


def _distinct(pairs: list[tuple[Value, Value]], key: str) -> dict[Value, Value]:
    found: dict[Value, Value] = {}
    for left, right in pairs:
        if found.setdefault(left, right) != right:
            raise refuse(f"'{label(left)}' is on the left of '{key}' twice.")
    return found


def _common_graph(edit: Editor, values: list[Value]) -> Graph:
    for value in values:
        if value.node.graph is not values[0].node.graph:
            raise refuse(
                f"'{label(values[0])}' and '{label(value)}' are in different functions. Run "
                "`inline_functions` or `freeze` first."
            )
    return values[0].node.graph if values else edit.module.main


def _check_connections(
    edit: Editor, context: Context, scion: Scion, bound: dict[Value, Value], check_shapes: bool
) -> None:
    shapes = endpoints.shapes_of([*bound, *bound.values()], context.env) if check_shapes else {}
    members, sources = set(scion.nodes), list(bound.values())
    for wanted, given in bound.items():
        names = (f"the host's '{label(given)}'", f"the donor's '{wanted.name}'")
        endpoints.check_fit(given, wanted, names, shapes)
        if wanted not in scion.outputs and not members.intersection(wanted.users):
            edit.warn(f"the copied nodes do not read {names[1]}, so connecting it does nothing")
        loops = [edit.frames.of(value.node) for value in (sources[0], given)]
        if loops[0] != loops[1]:
            raise refuse(
                f"it would split the loop '{max(loops, key=len)[-1]}': '{label(sources[0])}' and "
                f"'{label(given)}' are not both inside it."
            )
    for warning in scion.warnings:
        edit.warn(f"in the donor, {warning}")


def _check_room(
    edit: Editor, context: Context, scion: Scion, graph: Graph, bound: dict[Value, Value]
) -> None:
    """Refuse what this host cannot hold."""
    is_plain = context.model.kind is Kind.GRAPH and graph.function is None
    place = f"the function '{graph.name}'" if graph.function else "a model with a saver"
    for node in scion.nodes if not is_plain else ():
        if node.op in ops.PLACEHOLDERS:
            raise refuse(
                f"the donor's '{node.name}' would be a new input, which {place} cannot gain. "
                "Connect it, or run `freeze` first."
            )
        is_state = node.op in ops.VARIABLES or "HashTable" in node.op
        if is_state or (graph.function and node.op in ops.V1_CONTROL_FLOW):
            raise refuse(
                f"the donor's '{node.name}' is a {node.op}, which {place} cannot gain. Run "
                "`freeze` first."
            )
    if scion.initializers and any(edit.frames.of(value.node) for value in bound.values()):
        raise refuse("the donor's variables or tables cannot go inside a loop. Freeze it first.")
    inner = (node for function in traversal.called_functions(scion.nodes) for node in function)
    for node in (*scion.nodes, *inner):
        removal = node.signature.proto.deprecation if node.signature else None
        if removal and 0 < removal.version <= edit.module.producer:
            raise refuse(
                f"the donor's '{node.label}' is a {node.op}, which graphs as new as the host "
                f"cannot hold: {removal.explanation}. Use `replace_op` on the donor first."
            )


def _free_prefix(graph: Graph, wanted: str) -> str:
    depth = wanted.count("/") + 1
    taken = {"/".join(n.split("/")[:depth]) for n in graph.by_name if n.startswith(wanted)}
    prefix, suffix = wanted, 0
    while prefix in taken:
        suffix += 1
        prefix = f"{wanted}_{suffix}"
    return f"{prefix}/"


def _copy(
    edit: Editor, scion: Scion, graph: Graph, prefix: str, bound: dict[Value, Value]
) -> dict[Node, Node]:
    host, donor = edit.module, scion.module
    names = donors.copy_functions(edit, donor, scion.nodes)
    # A connected placeholder is among the nodes only if a control edge leads from it.
    stand_ins = {v.node: new for v, new in bound.items() if v.node.op in ops.FEEDABLE}
    copies = edit.copy([n for n in scion.nodes if n not in stand_ins], graph, prefix, bound)
    looping = next((value for value in bound.values() if edit.frames.of(value.node)), None)
    for node, copy in copies.items():
        _adapt(edit, node, copy, prefix, names)
        for control in node.controls:
            if control in stand_ins:
                edit.add_control(copy, edit.anchor(stand_ins[control]))
        if looping and not copy.inputs and not copy.controls:
            edit.add_control(copy, edit.anchor(looping))
    if bound:
        edit.forget_shapes(u for value in bound.values() for u in value.users if u.fresh)
    versions = host.envelope.versions
    if donor.envelope.versions.min_consumer > versions.min_consumer:
        versions.min_consumer = donor.envelope.versions.min_consumer
    return copies


def _adapt(edit: Editor, node: Node, copy: Node, prefix: str, functions: dict[str, str]) -> None:
    """Make the copy mean in the host what the node meant in the donor."""
    if functions.get(node.op, node.op) != node.op:
        edit.set_op(copy, functions[node.op])
    for key in list(node.proto.attr) if node.functions else ():
        attr = AttrValue()
        attr.CopyFrom(node.proto.attr[key])
        if donors.rename_functions_in(attr, functions):
            edit.set_attr(copy, key, attr)
    if node.op == "Placeholder" and node.graph.module.declared_shape(node) != node.attr("shape"):
        edit.set_attr(copy, "shape", None)
    if "shared_name" in node.proto.attr and node.attr("shared_name"):
        edit.set_attr(copy, "shared_name", prefix + node.attr("shared_name"))


def _publish(
    edit: Editor, context: Context, scion: Scion, copies: dict[Node, Node], outputs: list[Value]
) -> None:
    """Add the copies that callers will feed, fetch or run to the host's interface."""
    module = edit.module
    if not copies:
        return
    graph = next(iter(copies.values())).graph
    hidden = frames.unfetchable(graph) if outputs or scion.targets else set()
    for node in [value.node for value in outputs] + [copies[node] for node in scion.targets]:
        if not node.uses and (graph.function or node in hidden):
            raise refuse(
                f"nothing would read '{node.label}', and a run cannot fetch it inside a function, "
                "cond or loop. Give it consumers with `replace`."
            )
    if graph.function:
        return
    for value in scion.module.inputs.values():
        port = Value(copies[value.node], value.port) if value.node in copies else None
        if port and port.uses:
            endpoints.add_input(module, port)
            edit.note(f"'{port.name}' is not connected, and is a new input")
    rewiring.add_outputs(edit, context, {v.name: v for v in outputs if v.node not in hidden})
    module.targets.update(copies[node] for node in scion.targets)
    module.incidental.update(copies[node] for node in scion.initializers)
    module.pinned |= module.targets | module.incidental
    if scion.initializers:
        first = copies[scion.initializers[0]].name
        edit.warn(
            f"the donor has no checkpoint, so its variables and tables were copied with their "
            f"{len(scion.initializers)} initializer(s), such as '{first}'. Run those before use"
        )
