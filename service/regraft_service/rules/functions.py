"""The functions that guards and results can call. There are no others."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

from regraft_service.ir import tensors, traversal
from regraft_service.ir.dtypes import DType
from regraft_service.ir.editor import Editor
from regraft_service.ir.graph import Graph, Value
from regraft_service.rules import einsum, values
from regraft_service.rules.terms import spell
from regraft_service.rules.values import Unfit
from regraft_service.runtime.environment import Environment
from regraft_service.runtime.shapes import infer_shapes


class Facts:
    """What rules may ask about the graph during one sweep."""

    def __init__(self, edit: Editor, env: Environment, ops: Collection[str]) -> None:
        """`ops` are those whose inputs and outputs may be asked about."""
        self.edit, self._env, self._ops = edit, env, ops
        self._shapes: dict[Graph, dict[Value, tensors.Shape]] = {}

    def shape(self, value: Value) -> tensors.Shape:
        if constant := traversal.constant_of(value):
            return tensors.shape_of(constant.tensor)
        graph = value.node.graph
        if graph not in self._shapes:
            nodes = graph.nodes_where(self._ops.__contains__)
            wanted = {v: None for node in nodes for v in (*node.inputs, *node.outputs)}
            self._shapes[graph] = infer_shapes(wanted, self._env)
        return self._shapes[graph].get(value)


def _matched(value: Any) -> Value:
    if not isinstance(value, Value):
        raise Unfit(f"{spell(value)} is not a tensor of the pattern")
    return value


def _numbers(*given: Any) -> list[Any]:
    items = values.flatten(list(given))
    if None in items:
        raise Unfit("a size that it needs is not known")
    if not all(map(values.is_number, items)):
        raise TypeError
    return items


def _shape(facts: Facts, tensor: Any) -> list[int | None]:
    shape = facts.shape(_matched(tensor))
    if shape is None:
        raise Unfit("a shape that it needs is not known")
    return list(shape)


def _dtype(facts: Facts, tensor: Any) -> DType:
    dtype = tensor if isinstance(tensor, DType) else _matched(tensor).dtype
    if dtype is None:
        raise Unfit("a dtype that it needs is not known")
    return dtype.base


def _single_use(facts: Facts, tensor: Any) -> bool:
    node = _matched(tensor).node
    return len(node.uses) == 1 and not node.dependents and not facts.edit.is_boundary(node)


def _length(facts: Facts, items: Any) -> int:
    if not isinstance(items, list | str):
        raise TypeError
    return len(items)


def _range(facts: Facts, first: Any, last: Any = None) -> list[int]:
    whole = range(first) if last is None else range(first, last)
    return list(whole[: values.MAX_ITEMS + 1])


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "shape": _shape,
    "rank": lambda facts, tensor: len(_shape(facts, tensor)),
    "dtype": _dtype,
    "is_float": lambda facts, tensor: _dtype(facts, tensor).is_floating,
    "is_integer": lambda facts, tensor: _dtype(facts, tensor).is_integer,
    "is_complex": lambda facts, tensor: _dtype(facts, tensor).is_complex,
    "is_constant": lambda facts, tensor: traversal.constant_of(_matched(tensor)) is not None,
    "single_use": _single_use,
    "known": lambda facts, value: None not in values.flatten(value),
    "len": _length,
    "range": _range,
    "product": lambda facts, items: math.prod(_numbers(items)),
    "min": lambda facts, first, *rest: min(_numbers(first, *rest)),
    "max": lambda facts, first, *rest: max(_numbers(first, *rest)),
    "abs": lambda facts, number: abs(*_numbers(number)),
    "sqrt": lambda facts, number: math.sqrt(*_numbers(number)),
    "contraction": lambda facts, equation, left, right: einsum.contraction(equation, left, right),
    "reduction": lambda facts, equation, rank: einsum.reduction(equation, rank),
}
