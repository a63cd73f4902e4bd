"""Turning a model with variables into a plain graph."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from regraft.errors import RegraftError
from regraft_service.formats import interface, meta_graph
from regraft_service.formats.model import Model
from regraft_service.ir import ops, traversal
from regraft_service.ir.dtypes import RESOURCE
from regraft_service.ir.editor import Editor, refuse
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.inlining import inline_calls
from regraft_service.ir.journal import Promise
from regraft_service.ir.tensors import Array
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform
from regraft_service.runtime import state
from regraft_service.runtime.export import Options
from regraft_service.runtime.session import Session
from regraft_service.transforms import cutting, optimize
from regraft_service.transforms.cleanup import branches
from regraft_service.transforms.variable_flow import VariableFlow

_TABLE_FILLERS = ("InitializeTable", "LookupTableImport")
_STAY = "Leave out `freeze`: the other transforms work on the model as it is."


@transform(promise=Promise.EXACT)
def freeze(edit: Editor, args: NoArguments, context: Context) -> None:
    """Inline calls and turn variables into constants. The result is a plain graph.

    It holds what the outputs of one signature need, cut at the inputs. A model is refused if
    those outputs need an asset, a table or a change of state, or a variable that has no value.
    """
    model, module = context.model, edit.module
    interface.require_one_signature(model)
    if not module.outputs:
        raise refuse("there is no output tensor to keep. Name one with --outputs.")
    # An op such as `init` has no work left in a graph without variables.
    targets = [n for n in module.targets if not _variables_in(traversal.upstream([n]))]
    if dropped := sorted(node.name for node in module.targets if node not in targets):
        edit.note(f"dropped {', '.join(dropped)}, which worked on variables")
    if model.other_scopes:
        others = ", ".join(model.other_scopes)
        edit.note(f"kept the signature '{model.signature}', and dropped {others}")
    roots: list[Node | Value] = [*module.outputs.values(), *targets]
    with edit.rule("inline"):
        _inline_needed(edit, roots)
    needed = traversal.upstream(roots, cutting.cut_points(module))
    _check_loader_not_needed(model, needed)
    values = _read(edit, context, _variables_in(_with_functions(needed)))
    model.become_graph()
    module.targets = set(targets)
    module.pinned.update(targets)
    module.envelope.library.ClearField("registered_gradients")
    cutting.keep_needed(edit, context, with_initializers=False)
    with edit.rule("variables"):
        flow = _trace(edit, context)
        if stray := next((node for node in flow.variables if node not in values), None):
            raise refuse(f"variable '{stray.label}' is above an input. Run `extract` first.")
        flow.freeze(edit, values)
    edit.count("variables frozen", len(flow.variables))
    _drop_stale_shapes(edit)
    cutting.tidy(edit)


def _inline_needed(edit: Editor, roots: list[Node | Value]) -> None:
    """Inline the calls that `roots` need, in the main graph and in conds and loops."""
    module = edit.module
    if not module.functions:
        return
    fed = cutting.cut_points(module)
    needed = traversal.upstream(roots, fed)
    spared = {node for node in module.main if node not in needed}
    done = inline_calls(edit, module.main, lambda call: call not in spared)
    for function in traversal.called_functions(traversal.upstream(roots, fed)):
        done += inline_calls(edit, function)
    edit.count("calls inlined", done)


def _trace(edit: Editor, context: Context) -> VariableFlow:
    try:
        return VariableFlow(edit.module.main)
    except RegraftError:
        # The write may be in a training branch that `pin_input` has turned off.
        branches.push_flags_into_functions(edit)
        optimize.fold_constants(edit, optimize.FoldConstants(), context)
        edit.note("folded constants, to remove the branches that change variables")
        return VariableFlow(edit.module.main)


def _with_functions(nodes: Collection[Node]) -> list[Node]:
    return [*nodes, *(node for function in traversal.called_functions(nodes) for node in function)]


def _variables_in(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op in ops.VARIABLES]


def _check_loader_not_needed(model: Model, needed: Collection[Node]) -> None:
    """A plain graph has no loader to hand it assets, fill its tables or set up resources."""
    graph, meta = model.module.main, model.meta
    assets = meta_graph.assets(meta) if meta is not None else {}
    for tensor, file in assets.items():
        if graph.by_name.get(meta_graph.node_name(tensor)) in needed:
            raise refuse(f"the outputs read the asset '{file}', which a graph cannot hold. {_STAY}")
    names = [*meta_graph.init_ops(meta), meta.saver_def.restore_op_name] if meta is not None else []
    loaders = [graph.by_name.get(meta_graph.node_name(name)) for name in names]
    loaded = traversal.upstream(node for node in loaders if node is not None)
    running = dict.fromkeys(_with_functions(needed))
    for node in running:
        if "HashTable" in node.op and not node.inputs:
            if not any(u.op.startswith(_TABLE_FILLERS) and u in running for u in node.users):
                raise refuse(
                    f"the outputs need the table '{node.label}', which is filled when the model "
                    f"loads. {_STAY} Or cut after the lookup with --inputs, or name the op that "
                    "fills the table among --outputs."
                )
        elif node in loaded and _makes_resource(node):
            raise refuse(
                f"the outputs need the resource '{node.label}' ({node.op}), which is set up when "
                f"the model loads. {_STAY}"
            )


def _makes_resource(node: Node) -> bool:
    return not node.inputs and node.op not in ops.VARIABLES and node.out.dtype == RESOURCE


def _read(edit: Editor, context: Context, variables: list[Node]) -> dict[Node, Array]:
    """Each variable's value once the model is loaded."""
    if not variables:
        return {}
    model, main = context.model, edit.module.main
    # Handles with one shared name are one variable, and the saver knows it by the first.
    owners = {_identity(node): node for node in reversed(main.nodes(*ops.VARIABLES))}
    for node in variables:
        if not (dtype := node.attr("dtype")).is_data:
            raise refuse(f"variable '{node.label}' is a {dtype}, which no constant holds. {_STAY}")
        if _identity(node) not in owners:
            raise refuse(f"variable '{node.label}' lives in a function, and has no value. {_STAY}")
    sources = dict.fromkeys(owners[_identity(node)] for node in variables)
    _check_values_exist(edit, model, sources, state.plan(model, sources, context.env.policy))
    reads = {
        node: edit.add("ReadVariableOp", [node.out], near=node, dtype=node.attr("dtype"))
        if node.op == "VarHandleOp"
        else node
        for node in sources
    }
    fetches = [read.out for read in reads.values()]
    with Session(model, fetches, (), context.env, Options(lenient=True)) as session:
        values = dict(zip(reads, session.run(fetches, {}), strict=True))
    edit.remove(*(read for node, read in reads.items() if read is not node))
    for node, value in values.items():
        texts = value.flat if value.dtype == object else ()
        if model.root and any(os.fsencode(model.root) in text for text in texts):
            raise refuse(
                f"variable '{node.name}' names an asset, which a graph cannot hold. {_STAY}"
            )
        # Arrays of quantized types come back as plain integers.
        values[node] = value if value.dtype == object else value.view(node.attr("dtype").numpy)
    return {node: values[owners[_identity(node)]] for node in variables}


def _identity(variable: Node) -> tuple[bool, str, str]:
    name = variable.attr("shared_name") or variable.label
    return variable.op == "VarHandleOp", variable.attr("container"), name


def _check_values_exist(
    edit: Editor, model: Model, variables: Collection[Node], setup: state.Setup
) -> None:
    """A variable that no checkpoint holds must get the same value every time."""
    steps = traversal.upstream((node for stage in setup.stages for node in stage), setup.feeds)
    wanted = [node for node in setup.unsaved if node in variables]
    # An initializer may read other variables.
    behind = traversal.upstream([*wanted, *(u for n in wanted for u in n.users if u in steps)])
    unsaved = [node for node in setup.unsaved if node in behind]
    if not unsaved:
        return
    first = f"variable '{unsaved[0].name}'"
    has_saver = model.meta is not None and bool(model.meta.saver_def.restore_op_name)
    if model.checkpoint and not has_saver:
        raise refuse(f"{first} is not in the checkpoint. Send the one that belongs to this graph.")
    advice = "Send the checkpoint with the model."
    lack = "is not in the checkpoint" if model.checkpoint else "has no checkpoint"
    for variable in unsaved:
        if variable in setup.assigned:
            raise refuse(f"variable '{variable.name}' {lack} and no initializer. {advice}")
        sources = traversal.upstream(user for user in variable.users if user in steps)
        for node in _with_functions(sources):
            if node.op in ops.RANDOM and not (node.attr("seed") or node.attr("seed2")):
                raise refuse(
                    f"variable '{variable.name}' {lack}, and its initializer is random "
                    f"('{node.label}'). {advice}"
                )
    edit.warn(
        f"{len(unsaved)} variable(s) are in no checkpoint, and were frozen at their initial "
        f"values; the first is '{unsaved[0].name}'"
    )


def _drop_stale_shapes(edit: Editor) -> None:
    """One stale recorded shape stops an import, so only those that inference cannot redo stay."""
    module = edit.module
    for node in module.main.nodes():
        if "_output_shapes" not in node.proto.attr or node.signature is None or node.functions:
            continue
        if node.op not in ops.FEEDABLE or module.declared_shape(node) is not None:
            edit.remove_attr(node, "_output_shapes")
