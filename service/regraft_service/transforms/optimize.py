"""The recipes that repeat exact passes until nothing changes."""

from __future__ import annotations

from dataclasses import dataclass, field

from regraft_service.formats.model import Kind
from regraft_service.ir.editor import Editor
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform
from regraft_service.transforms import batch_norms, control_edges, cutting
from regraft_service.transforms.cleanup import (
    branches,
    calls,
    duplicates,
    pass_through,
    static_shapes,
    training,
)
from regraft_service.transforms.cleanup.algebra import Algebra
from regraft_service.transforms.cleanup.fixed_point import settle
from regraft_service.transforms.cleanup.folding import Folder
from regraft_service.transforms.cleanup.static_shapes import StaticShapes
from regraft_service.transforms.cleanup.unused import Pruner


@transform(promise=Promise.EXACT)
def optimize(edit: Editor, args: NoArguments, context: Context) -> None:
    """The exact deployment recipe, repeated until nothing changes.

    It drops what the outputs do not need, inlines calls, removes needless Identity nodes, NoOps
    and control edges, folds constants, static shapes and batch norms, removes dead branches,
    merges duplicates, and cancels Transpose, Reshape and Cast pairs and neutral arithmetic. It
    adds only standard ops, and keeps Asserts, quantization and free dimensions. A model that has
    variables keeps what its gradients need; `freeze` it first to fold its weights as well.
    """
    if context.model.kind is Kind.GRAPH:
        with edit.rule("cut at the inputs"):
            cutting.cut_at_inputs(edit, context)
    shapes = StaticShapes(context.env)
    algebra = Algebra(edit, shapes)
    folder = Folder(edit, context.env, training.is_trainable(context.model))

    def prune() -> None:
        pruner.prune()
        # The last variable may just have gone.
        folder.trainable = training.is_trainable(context.model)

    def use_shapes() -> None:
        queries = static_shapes.queries(edit, folder.excludes)
        shapes.learn([*(value for node in queries for value in node.inputs), *algebra.questions])
        static_shapes.answer(edit, queries, shapes, folder.excludes)
        if algebra.questions:
            algebra.simplify()

    with Pruner(edit) as pruner:
        passes = {
            "prune": prune,
            "inline calls": lambda: calls.inline_all(edit, folder.trainable),
            "control edges": lambda: control_edges.simplify(edit),
            "identities": lambda: pass_through.drop_copies(edit, folder.trainable),
            "dead branches": lambda: branches.remove_dead_branches(edit),
            "flags": lambda: branches.push_flags_into_functions(edit),
            "constants": folder.fold,
            "batch norms": lambda: batch_norms.fold_all(edit, context),
            "algebra": algebra.simplify,
            "duplicates": lambda: duplicates.merge_all(edit, folder.trainable),
        }
        settle(edit, passes, {"static shapes": use_shapes})


@dataclass(frozen=True)
class FoldConstants:
    clear_output_shapes: bool = True
    """Drop a plain graph's recorded `_output_shapes`, which stop an import if they are stale."""
    exclude_op: list[str] = field(default_factory=list)
    """Op types to leave unfolded."""
    exclude_node: list[str] = field(default_factory=list)
    """Names of nodes to leave unfolded."""
    max_constant_size_in_bytes: int = 10 << 20
    """Make no constant larger than this."""


@transform(promise=Promise.EXACT)
def fold_constants(edit: Editor, args: FoldConstants, context: Context) -> None:
    """Compute ahead of time whatever depends only on constants and static shapes.

    Branches that a constant condition never takes are removed, and so are unused nodes. A value
    is left to be computed at run time if storing it would grow the file or undo quantization.
    """
    main = edit.module.main
    if args.clear_output_shapes and context.model.kind is Kind.GRAPH:
        for node in [node for node in main if "_output_shapes" in node.proto.attr]:
            edit.remove_attr(node, "_output_shapes")
    for name in args.exclude_node:
        if not any(name in graph.by_name for graph in edit.module.graphs):
            edit.warn(f"exclude_node names '{name}', which is not in the graph")
    shapes = StaticShapes(context.env)
    folder = Folder(
        edit,
        context.env,
        training.is_trainable(context.model),
        frozenset(args.exclude_op),
        frozenset(args.exclude_node),
        args.max_constant_size_in_bytes,
    )

    def use_shapes() -> None:
        queries = static_shapes.queries(edit, folder.excludes)
        shapes.learn(value for node in queries for value in node.inputs)
        static_shapes.answer(edit, queries, shapes, folder.excludes)

    with Pruner(edit) as pruner:
        passes = {
            "prune": pruner.prune,
            "control edges": lambda: control_edges.simplify(edit),
            "dead branches": lambda: branches.remove_dead_branches(edit, folder.excludes),
            "constants": folder.fold,
        }
        settle(edit, passes, {"static shapes": use_shapes})
