"""Following variables through control flow and functions, and making their handles plain values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from regraft_service.ir import attrs, ops, traversal
from regraft_service.ir.dtypes import INT32, DType
from regraft_service.ir.editor import Editor, refuse
from regraft_service.ir.graph import ARG, RETURN, Graph, Node, Value
from regraft_service.ir.inlining import callee
from regraft_service.ir.tensors import Shape

_CARRIERS = frozenset(
    prefix + op
    for op in ("Identity", "Enter", "Exit", "NextIteration", "Merge", "Switch")
    for prefix in ("", "Ref")
) | {"Snapshot", "StopGradient", "_SwitchN"}
_INITIALIZED = ("IsVariableInitialized", "VarIsInitializedOp")
_READERS = {
    "ReadVariableOp": "Identity",
    "_ReadVariablesOp": "IdentityN",
    "ResourceGather": "GatherV2",
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
    "DisableCopyOnRead": "NoOp",
} | dict.fromkeys(_INITIALIZED, "Const")
_HANDLE_ATTRS = ("_output_shapes", "_handle_dtypes", "_handle_shapes", "_read_only_resource_inputs")


class VariableFlow:
    """Every tensor among `nodes`, and in their functions, that is a handle on a variable.

    It refuses when it is built if anything does more than read one.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._nodes = dict.fromkeys(nodes)
        for function in traversal.called_functions(list(self._nodes)):
            self._nodes |= dict.fromkeys([*function, *function.returns])
        self._callers: dict[Graph, list[Node]] = {}
        for node in self._nodes:
            for function in node.functions:
                self._callers.setdefault(function, []).append(node)
        self.variables = [node for node in self._nodes if node.op in ops.VARIABLES]
        self._handles: dict[Value, tuple[DType, Shape]] = {}
        self._readers: dict[Node, None] = {}
        self._trace()

    def _trace(self) -> None:
        pending = [(n.out, n, _declared_shape(n)) for n in self.variables]
        while pending:
            value, variable, shape = pending.pop()
            dtype = variable.attr("dtype")
            known_dtype, known_shape = self._handles.get(value, (dtype, shape))
            if known_dtype != dtype:
                raise refuse(
                    f"'{value.node.label}' carries both {known_dtype} and {dtype} variables, so "
                    "no one tensor can take its place."
                )
            if value in self._handles and known_shape in (None, shape):
                continue
            shape = shape if known_shape == shape else None
            self._handles[value] = (dtype, shape)
            for user, slot in value.uses:
                if user in self._nodes:
                    pending += [(v, variable, shape) for v in self._onward(user, slot, variable)]

    def _onward(self, user: Node, slot: int, variable: Node) -> list[Value]:
        """Where a handle goes from this consumer."""
        if variable.op != "VarHandleOp":
            expected = (user.input_types or [])[slot : slot + 1]
            if not (expected and expected[0] and expected[0].is_ref):
                return []
        if user.op in _READERS:
            self._readers[user] = None
            return []
        if user.op in _CARRIERS:
            return user.outputs if user.op in ops.SWITCHES else [user.out]
        if user.op == "IdentityN":
            return [Value(user, slot)]
        if user.op == RETURN:
            return list(self._from_result(user))
        if user.op in ops.WHILES:
            return [Value(user, slot), *(f.args[slot].out for f in user.functions)]
        if user.op in ops.IFS | ops.CASES:
            return [function.args[slot - 1].out for function in user.functions]
        if (body := callee(user)) and len(body.args) == len(user.inputs):
            return [body.args[slot].out]
        raise refuse(_cannot_freeze(variable, user))

    def _from_result(self, result: Node) -> Iterator[Value]:
        port = result.graph.returns.index(result)
        for caller in self._callers[result.graph]:
            yield Value(caller, port)
            if caller.op in ops.WHILES:
                yield from (function.args[port].out for function in caller.functions)

    def freeze(self, edit: Editor, values: Mapping[Node, Any]) -> None:
        """Make each variable a Const with its value, and all that read it read a plain tensor."""
        for variable in self.variables:
            edit.remove_attr(variable, "_class")
            edit.make_constant(variable, values[variable])
        takers = (user for value in self._handles for user in value.users if user in self._nodes)
        for node in dict.fromkeys([*(value.node for value in self._handles), *takers]):
            if node.op in _CARRIERS and node.out in self._handles:
                edit.set_op(node, node.op.removeprefix("Ref"))
                edit.set_attr(node, "T", self._handles[node.out][0])
            elif node.op == ARG or node.op == RETURN:
                self._retype_function(edit, node)
            elif node.op == "IdentityN" or node.functions:
                self._retype_lists(edit, node)
            elif node.op != "Const":
                continue
            node.proto.ClearField("experimental_type")
            node.forget_types()
            for key in _HANDLE_ATTRS:
                edit.remove_attr(node, key)
        for reader in self._readers:
            _read_plainly(edit, reader)

    def _retype_lists(self, edit: Editor, node: Node) -> None:
        def retyped(key: str, values: Iterable[Value], part: int) -> None:
            if key in node.proto.attr and (listed := node.attr(key)):
                known = [self._handles.get(value) for value in values]
                pairs = zip(known, listed, strict=True)
                edit.set_attr(node, key, [new[part] if new else old for new, old in pairs])

        retyped("Tin", node.inputs[node.op in ops.IFS | ops.CASES :], 0)
        retyped("Tout", node.outputs, 0)
        retyped("T", node.outputs if node.op not in edit.module.functions else (), 0)
        retyped("output_shapes", node.outputs, 1)

    def _retype_function(self, edit: Editor, end: Node) -> None:
        """Change one argument or result, in the body and in the signature."""
        graph, function = end.graph, end.graph.function
        assert function is not None
        dtype, shape = self._handles[end.out if end.op == ARG else end.inputs[0]]
        edit.set_attr(end, "T", dtype)
        if end.op == ARG:
            index = graph.args.index(end)
            declared = function.signature.input_arg[index]
            function.resource_arg_unique_id.pop(index, None)
            for key in _HANDLE_ATTRS if index in function.arg_attr else ():
                function.arg_attr[index].attr.pop(key, None)
            listed = function.attr.get("_input_shapes")
            for recorded in listed.list.shape[index : index + 1] if listed else ():
                recorded.Clear()
                attrs.encode_shape(shape, recorded)
        else:
            declared = function.signature.output_arg[graph.returns.index(end)]
        declared.type = dtype
        declared.ClearField("handle_data")
        declared.ClearField("experimental_full_type")
        # A function paired with this one would go on expecting handles.
        for key in ops.PAIRING_ATTRS:
            function.attr.pop(key, None)
        edit.module.forget_signature(graph.name)


def _declared_shape(variable: Node) -> Shape:
    shape = variable.attr("shape")
    # The first Variable op could not tell a scalar from an unknown shape.
    return None if shape == () and variable.op == "Variable" else shape


def _cannot_freeze(variable: Node, user: Node) -> str:
    if user.signature is None or user.functions:
        return (
            f"node '{user.label}' ({user.op}) takes a handle on the variable '{variable.label}', "
            "and cannot take a constant in its place. Name outputs that do not need it, or keep "
            "the variables."
        )
    return (
        f"computing the outputs changes the variable '{variable.label}', at node '{user.label}' "
        f"({user.op}), so it cannot be a constant. If that happens only in training, put "
        "`pin_input(name=..., value=false)` first; otherwise keep the variables."
    )


def _read_plainly(edit: Editor, reader: Node) -> None:
    op, inputs = _READERS[reader.op], list(reader.inputs)
    given: dict[str, Any] = {}
    if op in ("Const", "NoOp"):
        edit.add_control(reader, edit.anchor(inputs.pop()))
        given = {"value": np.array(True), "dtype": DType.of("bool")} if op == "Const" else {}
    elif op == "Shape":
        given = {"out_type": reader.attr("out_type")}
    elif op == "GatherV2":
        if (batch_dims := reader.attr("batch_dims")) < 0:
            raise refuse(f"node '{reader.label}' has a negative batch_dims. Export it again.")
        inputs.append(edit.constant(batch_dims, INT32, near=reader, name=f"{reader.name}/axis"))
        given = {"batch_dims": batch_dims} if batch_dims else {}
    edit.rewrite(reader, op, inputs, **given)
