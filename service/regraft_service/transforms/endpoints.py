"""The tensors at which a graph is cut or joined: their shapes, and their place in the interface."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from regraft.errors import RegraftError
from regraft_service.ir import ops, traversal
from regraft_service.ir.editor import refuse
from regraft_service.ir.frames import Guard
from regraft_service.ir.graph import Module, Node, Value
from regraft_service.ir.tensors import Shape
from regraft_service.runtime.environment import Environment
from regraft_service.runtime.shapes import infer_shapes


def find(module: Module, name: str) -> Value:
    """The main graph's tensor that a user named, by its signature key or its own name."""
    if found := module.inputs.get(name) or module.outputs.get(name):
        return found
    try:
        return module.main.value(name)
    except RegraftError as error:
        keys = [k for k, v in (module.inputs | module.outputs).items() if not v.name.startswith(k)]
        listed = f" The signature has: {', '.join(keys[:20])}." if keys else ""
        raise RegraftError(error.reason, error.message + listed) from None


def shapes_of(values: Collection[Value], env: Environment) -> dict[Value, Shape]:
    """Inferred shapes; where nothing can be inferred, as behind a call, the recorded ones."""
    shapes = infer_shapes(values, env)
    for value in values:
        recorded = value.node.attr("_output_shapes", [])[value.port : value.port + 1]
        # Old files record `[]` for an unknown shape.
        if shapes[value] is None and recorded and recorded[0]:
            shapes[value] = recorded[0]
    return shapes


def shapes_agree(a: Shape, b: Shape) -> bool:
    """Whether some tensor could have both shapes."""
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(None in (x, y) or x == y for x, y in zip(a, b, strict=True))


def shape_text(shape: Shape) -> str:
    if shape is None:
        return "unknown"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def conditions_of(value: Value, guards: Mapping[Node, frozenset[Guard]]) -> frozenset[Guard]:
    """The TF1 branches that must be taken for the tensor to be live."""
    node, own = value.node, guards.get(value.node, frozenset())
    if node.op in ops.SWITCHES:
        return own | {(traversal.through_identities(node.inputs[1]), value.port)}
    return own


def drop_input(module: Module, value: Value) -> None:
    """Callers no longer feed the tensor."""
    module.inputs = {key: other for key, other in module.inputs.items() if other != value}
    module.inferred_inputs &= set(module.inputs)
    module.fed.discard(value)
    node = value.node
    claimed = (*module.fed, *module.outputs.values())
    if node not in module.held and all(other.node is not node for other in claimed):
        module.pinned.discard(node)


def add_input(module: Module, value: Value) -> None:
    """Callers must now feed the tensor, though none of them named it."""
    module.inferred_inputs.add(value.name)
    module.incidental.discard(value.node)
    module.set_interface(module.inputs | {value.name: value}, module.outputs)


def check_fit(
    given: Value, wanted: Value, names: tuple[str, str], shapes: Mapping[Value, Shape]
) -> None:
    """Refuse unless `given` can stand for `wanted`. `names` say what to call the two."""
    if given.dtype and wanted.dtype and given.dtype.base != wanted.dtype.base:
        raise refuse(f"{names[0]} is {given.dtype.base}, but {names[1]} is {wanted.dtype.base}.")
    if not shapes_agree(shapes.get(given), shapes.get(wanted)):
        raise refuse(
            f"{names[0]} has the shape {shape_text(shapes[given])}, but {names[1]} has "
            f"{shape_text(shapes[wanted])}. If the consumers take both, add check_shapes=false."
        )
