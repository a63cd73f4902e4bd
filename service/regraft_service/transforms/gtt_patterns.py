"""The transforms of GTT that are one rule each. The rules are in rules/library/gtt.rules."""

from __future__ import annotations

from regraft_service.ir.editor import Editor
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform
from regraft_service.rules import syntax
from regraft_service.rules.rewriter import Rewriter


@transform(promise=Promise.EXACT)
def backport_concatv2(edit: Editor, args: NoArguments, context: Context) -> None:
    """Turn ConcatV2 into Concat, for runtimes older than TensorFlow 1.0."""
    _apply("backport_concatv2", edit, context)


@transform(promise=Promise.EXACT)
def fuse_pad_and_conv(edit: Editor, args: NoArguments, context: Context) -> None:
    """Fuse MirrorPad and Conv2D, so that the padded image is never held in memory.

    The fused op runs only on a CPU and has no gradient. It gives wrong values for a batch of more
    than one, so the graph must fix the batch size at 1. Convolutions with NCHW, dilations, groups,
    explicit padding or a stride far beyond the filter are left alone too.
    """
    _fuse("fuse_pad_and_conv", edit, context)


@transform(promise=Promise.EXACT)
def fuse_resize_and_conv(edit: Editor, args: NoArguments, context: Context) -> None:
    """Fuse ResizeBilinear and Conv2D, so that the resized image is never held in memory.

    The limits of `fuse_pad_and_conv` apply, and the fused op has no `half_pixel_centers`, which
    TensorFlow 2's `tf.image.resize` sets.
    """
    _fuse("fuse_resize_and_conv", edit, context)


@transform(promise=Promise.EXACT)
def fuse_resize_pad_and_conv(edit: Editor, args: NoArguments, context: Context) -> None:
    """Fuse ResizeBilinear, MirrorPad and Conv2D, within the limits of `fuse_resize_and_conv`."""
    _fuse("fuse_resize_pad_and_conv", edit, context)


def _apply(name: str, edit: Editor, context: Context) -> int:
    rewriter = Rewriter(edit, context.env)
    fired = rewriter.sweep([rule for rule in syntax.built_in("gtt") if rule.name == name])
    rewriter.report_skips()
    return fired.total()


def _fuse(name: str, edit: Editor, context: Context) -> None:
    if _apply(name, edit, context):
        edit.note("the fused convolutions run only on a CPU, and cannot be trained")
    if any("shape(x)[0] == 1" in reason for reason in edit.journal.skips):
        edit.note(
            "TensorFlow's fused kernels are wrong for a batch of more than one. To fuse, first fix "
            'the batch size, as in strip_unused_nodes(shape="1,224,224,3")'
        )
