"""The transform itself: which layers change, and how."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from regraft_service.analysis.shapes import guaranteed
from regraft_service.ir.editor import Editor
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.registry import transform
from regraft_service.pipeline.selection import Selection, selecting
from regraft_service.rewriting.skipping import Skip
from regraft_service.rewriting.weights import warn_of_variables
from regraft_service.transforms.quantize.int8 import convolutions, layers, products, storage
from regraft_service.transforms.quantize.int8.calibration import calibrate, fingerprint
from regraft_service.transforms.quantize.int8.layers import Convolution, Layer, Product, Table

_SUPPLY = "give real inputs with --samples FILE.npz, or feeds= in Python"


@dataclass(frozen=True)
class QuantizeInt8(Selection):
    per_row: list[str] = field(default_factory=list)
    """Globs of the products whose range is found for each row at run time. That is slower, but
    holds for any input. A product that neither this nor `static` names gets what suits its
    calibration."""
    static: list[str] = field(default_factory=list)
    """Globs of the products that get a calibrated range, unless `per_row` names them."""
    every: int = 1
    """Calibrate on one sample in every N, always the same ones."""
    portable: bool = False
    """Only store the weights in int8, with public ops. The file is as small and runs on any
    processor, but no faster. It needs no samples."""
    minimum_size: int = 1024
    """Leave products and embeddings with fewer weights than this in float."""

    def __post_init__(self) -> None:
        if self.every < 1:
            raise ValueError("every must be at least 1.")

    def inapplicable(self) -> dict[str, str]:
        idle = ("per_row", "static", "every") if self.portable else ()
        return dict.fromkeys(idle, "with portable=true, which leaves the activations in float")

    def alternatives(self) -> list[dict[str, object]]:
        return [] if self.portable else [{"per_row": ["*"]}, {"portable": True}]


@transform(promise=Promise.APPROXIMATE)
def quantize_int8(edit: Editor, args: QuantizeInt8, context: Context) -> None:
    """Run matrix products and convolutions in int8, and store embedding tables in int8.

    The file is about a quarter the size, and runs faster on a processor with VNNI or AMX
    instructions. Ranges are calibrated on the request's samples. With none, products find a range
    for each row at run time, and convolutions stay in float. Biases, activations and residual sums
    are fused in. Run `freeze optimize` first. A layer's name is that of its MatMul, Einsum,
    convolution or Gather.
    """
    warn_of_variables(edit)
    graph_key = fingerprint(edit.module)
    found, chosen, ranges = _find_layers(edit, args, context, graph_key)
    stored = [layer for layer in chosen if args.portable or isinstance(layer, Table)]
    stored = storage.shrinking(edit, stored, {layer.node for layer in chosen})
    if not args.portable and any(not isinstance(layer, Table) for layer in chosen):
        _use_kernels(edit, args, context, found, chosen, ranges, graph_key)
    storage.store_in_int8(edit, stored)
    if not found:
        edit.warn("the graph has no float32 product, convolution or embedding with large weights")
    elif edit.journal.counts["weights stored in int8"]:
        edit.warn("the file is smaller, but runs slower unless thaw(decode_at_load=true) follows")


def _find_layers(
    edit: Editor, args: QuantizeInt8, context: Context, graph_key: bytes
) -> tuple[list[Layer], list[Layer], dict[Product, products.Ranges]]:
    """All the layers that could change, those that the arguments choose, and their ranges."""
    plain = layers.weighted_ops(edit, args.minimum_size)
    wanted = [value for layer in plain for value in layers.tensors_around(edit, layer)]
    known = context.cache.setdefault(("int8 layers", graph_key), {})
    if missing := [value for value in wanted if (value.node.label, value.port) not in known]:
        known |= {(v.node.label, v.port): s for v, s in guaranteed(missing, context.env).items()}
    shapes = {value: known[value.node.label, value.port] for value in wanted}
    found: list[Layer] = []
    for layer in plain:
        try:
            if (label := layer.weight.node.label) not in known:
                known[label] = _is_finite(layer)
            if not known[label]:
                raise Skip("its weight holds NaN or infinity")
            found.append(layers.describe(edit, layer, shapes))
        except Skip as reason:
            edit.skip(layer.node, str(reason))
    ranges: dict[Product, products.Ranges] = {}
    with selecting(edit, args, "layer that could run in int8", ("per_row", "static")) as selector:
        chosen = [layer for layer in found if selector.allows(layer.node)]
        for product in (layer for layer in found if isinstance(layer, Product)):
            per_row, static = (selector.names(key, product.node) for key in ("per_row", "static"))
            ranges[product] = "per row" if per_row else "static" if static else "either"
    return found, chosen, {layer: ranges[layer] for layer in chosen if isinstance(layer, Product)}


def _is_finite(layer: Layer) -> bool:
    array = layer.weight.array
    return bool(np.isfinite(array.min()) and np.isfinite(array.max()))


def _use_kernels(
    edit: Editor,
    args: QuantizeInt8,
    context: Context,
    found: Sequence[Layer],
    chosen: Sequence[Layer],
    ranges: dict[Product, products.Ranges],
    graph_key: bytes,
) -> None:
    samples = context.samples.select(context.samples.one_in(args.every))
    # Every layer is calibrated, so that runs which choose other layers find theirs in the cache.
    all_products = [layer for layer in found if isinstance(layer, Product)]
    needs = {c: convolutions.needed_ranges(c) for c in found if isinstance(c, Convolution)}
    wanted = [*(p.source for p in all_products), *(r for own in needs.values() for r in own)]
    calibration = calibrate(context, samples, wanted, graph_key)
    ready = []
    for conv in (layer for layer in chosen if isinstance(layer, Convolution)):
        if all(rows in calibration for rows in needs[conv][:2]):
            ready.append(conv)
        elif len(samples):
            edit.skip(
                conv.node, "it is in a function, branch or loop, or the samples give no range"
            )
        else:
            edit.skip(conv.node, "there are no samples to calibrate it on")
            edit.warn(f"convolutions stay in float, since they need calibrated ranges: {_SUPPLY}")
    if any(r == "static" and p.source not in calibration for p, r in ranges.items()):
        remedy = "" if len(samples) else f": {_SUPPLY}"
        edit.warn(f"products that could not be calibrated have ranges per row, not static{remedy}")
    elif ranges and not len(samples):
        edit.note(f"products have ranges per row; for faster and calibrated ones, {_SUPPLY}")
    convolutions.quantize_convolutions(edit, ready, calibration)
    products.quantize_products(edit, all_products, ranges, calibration)
    if calibration:
        edit.note(f"calibrated on {len(samples):,} sample(s)")
    if ready or ranges:
        edit.warn(
            "the result uses TensorFlow's private int8 ops, which need an x86 processor, and "
            "without VNNI or AMX instructions can be far slower and less accurate; portable=true "
            "does without them. Converters such as TensorFlow Lite's want the float32 model"
        )
