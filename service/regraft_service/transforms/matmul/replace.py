"""Choosing an algorithm for each product, and putting it in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from regraft_service.analysis import weight_uses
from regraft_service.analysis.shapes import likely
from regraft_service.ir import op_traits
from regraft_service.ir.constants import find_constant, trace_copies
from regraft_service.ir.dtypes import FLOAT32, FLOAT64
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Node, Value
from regraft_service.ir.journal import Promise
from regraft_service.ir.tensors import Shape
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.registry import transform
from regraft_service.pipeline.selection import Selection, selecting
from regraft_service.rewriting.weights import remove_unread
from regraft_service.transforms.matmul import low_rank, racing, sparse
from regraft_service.transforms.matmul.product import (
    Algorithm,
    Builder,
    MatrixArg,
    Weight,
    operands,
    through_rows,
)
from regraft_service.transforms.matmul.strassen import Strassen

_CLEARLY_FASTER = 1.2
_LOW_RANK_TOLERANCE = 0.01
_STRASSEN_FROM = 1024
"""`auto` does not spend time on Strassen where any of the three sizes is less."""
_SMALLEST_TIMED_WEIGHT = 4096
_FREE_SIZES = (1, 256)
"""A dimension that nothing fixes is timed at each of these."""


@dataclass(frozen=True)
class ReplaceMatMul(Selection):
    algorithm: Literal["strassen", "sparse", "low_rank", "auto"] = "auto"
    """`auto` times the others, and changes a node only where one is at least 1.2 times as fast."""
    levels: Literal[1, 2] = 1
    """How many times Strassen's algorithm is applied: 7 products, or 49."""
    kernel: Literal["coo", "csr", "auto"] = "auto"
    """The sparse kernel. `auto` times both."""
    tolerance: float | None = None
    """The relative error (Frobenius norm) that a lower rank may put into each weight. The default
    is 0.01 for `low_rank`, and no more than rounding for `auto`."""

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < 1:
            raise ValueError("tolerance must be at least 0 and less than 1, such as 0.01 for 1%.")

    def inapplicable(self) -> dict[str, str]:
        owners = {"levels": "strassen", "kernel": "sparse", "tolerance": "low_rank"}
        return {
            name: f"with algorithm={self.algorithm}; it is for {owner} and auto"
            for name, owner in owners.items()
            if self.algorithm not in (owner, "auto")
        }

    def alternatives(self) -> list[dict[str, object]]:
        tolerance = self.tolerance or _LOW_RANK_TOLERANCE
        return [{"tolerance": float(f"{tolerance / divisor:.2g}")} for divisor in (2, 10)]


@transform(promise=Promise.APPROXIMATE)
def replace_matmul(edit: Editor, args: ReplaceMatMul, context: Context) -> None:
    """Compute MatMul by Strassen's algorithm, with a sparse weight, or with one of lower rank.

    Only a rank that drops more than rounding is approximate; all else is held to exactness.
    Strassen's algorithm gains little, if anything: see docs/lossy.md.
    """
    with selecting(edit, args, "MatMul node") as selector:
        products = list(filter(selector.allows, edit.nodes(*op_traits.TRANSPOSE_ATTRS)))
    if not any(edit.nodes(*op_traits.TRANSPOSE_ATTRS)):
        edit.warn("the graph has no MatMul node; nothing was replaced")
    edit.promise(Promise.EXACT)
    chooser = _Chooser(edit, args, context, products)
    chosen = [(node, found) for node in products if (found := chooser.choose(node))]
    stored: dict[tuple[Node, int], Value] = {}
    for node, algorithm in sorted(chosen, key=lambda pair: not pair[1].is_exact):
        if not algorithm.is_exact:
            edit.promise(Promise.APPROXIMATE)
        kind = algorithm.name.partition(" ")[0]
        with edit.rule(kind):
            _apply(edit, node, algorithm, stored)
        edit.count(f"replaced by {kind}")
        if isinstance(algorithm, sparse.Sparse):
            edit.warn("TensorFlow Lite has no built-in op for a sparse product")
        elif args.algorithm == "strassen":
            edit.warn("Strassen's algorithm is usually slower than MatMul; algorithm=auto times it")


class _Chooser:
    def __init__(
        self, edit: Editor, args: ReplaceMatMul, context: Context, products: list[Node]
    ) -> None:
        self.edit, self.args, self.context, self.products = edit, args, context, products
        self._forms: dict[Weight, list[Algorithm]] = {}
        self._races: dict[tuple[object, ...], tuple[float, list[racing.RaceResult]]] = {}

    def choose(self, node: Node) -> Algorithm | None:
        """The algorithm to use. If there is none, the reason has been reported."""
        weight = Weight.find(node)
        found = self._obstacle(node, weight) or self._pick(node, weight)
        if isinstance(found, str):
            self.edit.skip(node, found)
            return None
        return found

    def _obstacle(self, node: Node, weight: Weight | None) -> str | None:
        dtypes = {value.dtype and value.dtype.base for value in (*node.inputs, node.out)}
        if dtypes not in ({FLOAT32}, {FLOAT64}):
            return "it is not a product of float32 or float64"
        if self.edit.is_fed(node):
            return "its output is fed"
        if all(map(find_constant, node.inputs)) and self.args.algorithm != "strassen":
            return "both operands are constants; fold_constants computes it"
        if weight and not weight.matrix.size:
            return "its weight is empty"
        is_layer = weight and weight.slot == 1 and not weight_uses.is_transposed(node, 0)
        if node.op != "MatMul" and not is_layer:
            return "it is a batched product, other than of a batch by one constant matrix"
        return None

    def _pick(self, node: Node, weight: Weight | None) -> Algorithm | str:
        args = self.args
        if args.algorithm == "strassen":
            return Strassen(args.levels)
        if args.algorithm == "auto":
            return self._pick_fastest(node, weight)
        if weight is None:
            return "neither operand is a constant; `freeze fold_constants` may make it one"
        forms = self._forms_of(weight)
        if not forms and args.algorithm == "sparse":
            return f"less than {sparse.LEAST_SPARSITY:.0%} of its weight is zero"
        if not forms:
            return "no rank within the tolerance makes its weight smaller"
        if len(forms) == 1:
            self.edit.note(f"{node.label}: {forms[0].name}")
            return forms[0]
        best, speed_up = self._race(node, forms, self._problems(node, weight))
        if speed_up < 1:
            self.edit.warn(f"{node.label}: {best.name} was not faster than MatMul")
        return best

    def _pick_fastest(self, node: Node, weight: Weight | None) -> Algorithm | str:
        if weight and weight.matrix.size < _SMALLEST_TIMED_WEIGHT:
            return "it is too small for another algorithm to pay"
        problems = self._problems(node, weight)
        candidates = list(self._forms_of(weight)) if weight else []
        if problems and all(min(p.rows, p.depth, p.columns) >= _STRASSEN_FROM for p in problems):
            candidates.append(Strassen(self.args.levels))
        if not candidates:
            return "it has no sparse or low-rank weight, and is not known to be large"
        best, speed_up = self._race(node, candidates, problems)
        return best if speed_up >= _CLEARLY_FASTER else "no other algorithm was clearly faster"

    def _forms_of(self, weight: Weight) -> list[Algorithm]:
        if weight not in self._forms:
            args, forms = self.args, list[Algorithm]()
            if args.algorithm != "low_rank":
                forms += [f for f in sparse.forms(weight) if args.kernel in ("auto", f.kernel)]
            if args.algorithm != "sparse" and np.isfinite(weight.matrix).all():
                default = _LOW_RANK_TOLERANCE if args.algorithm == "low_rank" else 0.0
                tolerance = default if args.tolerance is None else args.tolerance
                forms += filter(None, [low_rank.factor(weight, tolerance)])
            self._forms[weight] = forms
        return self._forms[weight]

    def _race(
        self, node: Node, candidates: Sequence[Algorithm], problems: list[racing.Problem]
    ) -> tuple[Algorithm, float]:
        """The candidate whose worst speed-up over the problems is the best, with that speed-up."""
        env, worst = self.context.env, [math.inf] * len(candidates)
        for problem in problems:
            key = (problem, *(candidate.name for candidate in candidates))
            if key not in self._races:
                self._races[key] = racing.race(problem, candidates, env)
            seconds, timings = self._races[key]
            worst = [min(w, t.speed_up) for w, t in zip(worst, timings, strict=True)]
            figures = ", ".join(
                f"{c.name} {t.seconds * 1e3:.3g} ms ({t.speed_up:.2f}x)"
                for c, t in zip(candidates, timings, strict=True)
            )
            self.edit.note(
                f"{node.label}, {problem} on {env.device}: MatMul {seconds * 1e3:.3g} ms, {figures}"
            )
        if len(problems) > 1:
            sizes = " and ".join(map(str, _FREE_SIZES))
            self.edit.note(f"free dimensions were timed at {sizes}; input shapes would fix them")
        return candidates[worst.index(max(worst))], max(worst)

    def _problems(self, node: Node, weight: Weight | None) -> list[racing.Problem]:
        a, b = operands(node)
        (rows, depth), (other_depth, columns) = self._sizes(a), self._sizes(b)
        depth, dtype = depth or other_depth, node.out.dtype
        if depth is None or dtype is None:
            return []
        flags = (a.transposed, b.transposed)
        return list(
            dict.fromkeys(
                racing.Problem(rows or free, depth, columns or free, dtype, flags, weight)
                for free in _FREE_SIZES
            )
        )

    def _sizes(self, operand: MatrixArg) -> tuple[int | None, int | None]:
        """Rows, counting those of a whole batch, and columns, as the product uses them."""
        shape = self._shapes[operand.value]
        if shape is None or len(shape) < 2:
            return None, None
        rows = math.prod(size or 0 for size in shape[:-1]) or None
        return (shape[-1], rows) if operand.transposed else (rows, shape[-1])

    @cached_property
    def _shapes(self) -> dict[Value, Shape]:
        inputs = self.edit.module.inputs
        by_name = {value.name: value for value in inputs.values()}
        by_name |= {value.name.removesuffix(":0"): value for value in inputs.values()} | inputs
        given = {by_name[k]: tuple(s) for k, s in self.context.shapes.items() if k in by_name}
        wanted = [value for node in self.products for value in node.inputs]
        return likely(wanted, self.context.env, given)


def _apply(
    edit: Editor, node: Node, algorithm: Algorithm, stored: dict[tuple[Node, int], Value]
) -> None:
    weight, pair = Weight.find(node), operands(node)
    builder = Builder(edit, node, weight.node if weight else node, stored)
    dropped = weight.slot if weight and not isinstance(algorithm, Strassen) else None
    path = [] if dropped is None else [step.node for step in trace_copies(node.inputs[dropped])]
    edit.inherit_controls(node, path)
    for slot, (value, transposed) in enumerate(pair):
        # A variable is read by its first consumer, which must wait for what the product did.
        if slot != dropped and value.dtype and value.dtype.is_ref:
            pair[slot] = MatrixArg(builder.op("Identity", value), transposed)
            edit.inherit_controls(pair[slot].value.node, [node])
    a, b = pair
    if node.op == "MatMul":
        result = algorithm.build(builder, a, b)
    else:
        assert weight is not None
        result = through_rows(builder, a.value, weight, lambda x: algorithm.build(builder, x, b))
    edit.replace(node, result)
    remove_unread(edit, path)
