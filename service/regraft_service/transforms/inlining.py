"""Putting functions' bodies in the place of their calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from regraft_service.formats.model import Kind
from regraft_service.ir import ops, pruning
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Node
from regraft_service.ir.inlining import callee, inline_calls
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform


@dataclass(frozen=True)
class InlineFunctions:
    functions: str = "*"
    """Only calls of the functions whose names match this glob."""


@transform(promise=Promise.EXACT)
def inline_functions(edit: Editor, args: InlineFunctions, context: Context) -> None:
    """Replace each call by the body of its function, whose nodes are named `call/node`.

    Calls inside the functions of If, Case and While are inlined too; those ops themselves stay.
    Functions that nothing calls any more are dropped.
    """

    def wanted(call: Node) -> bool:
        body = callee(call)
        return body is None or fnmatchcase(body.name, args.functions)

    if not _inline(edit, context, wanted) and args.functions != "*":
        edit.warn(f"no call of a function that matches '{args.functions}' was inlined")


@transform(promise=Promise.EXACT)
def inline_partitionedcall(edit: Editor, args: NoArguments, context: Context) -> None:
    """Inline every PartitionedCall and StatefulPartitionedCall.

    `inline_functions` also inlines functions that are used as op types.
    """
    _inline(edit, context, lambda call: call.op in ops.CALLS)


def _inline(edit: Editor, context: Context, wanted: Callable[[Node], bool]) -> int:
    module, model = edit.module, context.model
    savers: set[str] = set()
    if model.kind is not Kind.GRAPH:
        # Loaders look for the saver's ops by name, and nothing is gained by opening them.
        saver = model.meta.saver_def
        savers = {
            name.partition(":")[0] for name in (saver.save_tensor_name, saver.restore_op_name)
        }
    done = inline_calls(edit, module.main, lambda call: call.name not in savers and wanted(call))
    held = [module.functions[name] for name in module.held_functions if name in module.functions]
    pending = [*(f for node in module.main for f in node.functions), *sorted(held, key=repr)]
    seen = set(pending)
    while pending:
        function = pending.pop()
        done += inline_calls(edit, function, wanted)
        fresh = {f: None for node in function for f in node.functions if f not in seen}
        seen.update(fresh)
        pending += fresh
    if done:
        pruning.prune_functions(edit)
    edit.count("calls inlined", done)
    return done
