"""Finding the ways in which a pattern fits at a node. Nothing here changes the graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from regraft_service.ir import ops, tensors, traversal
from regraft_service.ir.dtypes import STRING, DType
from regraft_service.ir.editor import refuse
from regraft_service.ir.graph import Node, Value
from regraft_service.rules import values, wellformed
from regraft_service.rules.terms import Kind, Rule, Term, spell
from regraft_service.rules.values import Unfit

# Commutative ops and alternatives multiply the ways to try, so each node gets an allowance.
MAX_STEPS = 20_000

_derived_attrs = cache(wellformed.derived_attrs)


class Match(NamedTuple):
    """A match, or the state of an attempt at one."""

    names: dict[str, Any]
    nodes: tuple[Node, ...] = ()
    """The nodes that the pattern spells out, the root first."""
    leaves: tuple[Value, ...] = ()
    """The tensors that flow into them."""
    flaw: str = ""
    """The first attr or constant that did not fit. The attempt goes on, to see how near it is."""


@dataclass(frozen=True)
class Miss:
    root: Node
    reason: str
    progress: int
    is_close: bool
    """Whether every op was in place, so that only an attr, guard or dtype stood in the way."""


_Goals = tuple[Term, Any, "_Goals"] | None
"""A linked list of patterns, each with what it must fit, so that attempts can share a tail."""


class _Datum(NamedTuple):
    """An attr's or a constant's value, or a part of one."""

    value: Any
    owner: str


class Search:
    """The matches of a rule at one node. If there is none, `miss` says how near it came."""

    def __init__(self, rule: Rule, root: Node) -> None:
        self.rule, self.root = rule, root
        self.miss = Miss(root, "", -1, False)

    def __iter__(self) -> Iterator[Match]:
        pending: list[tuple[_Goals, Match]] = [
            ((self.rule.pattern, self.root.out, None), Match({}))
        ]
        steps = 0
        while pending:
            goals, state = pending.pop()
            # A full match also costs a guard and a result.
            steps += 1 if goals or state.flaw else MAX_STEPS // 256
            if steps > MAX_STEPS:
                raise refuse(
                    f"rule '{self.rule.name}' has too many ways to match at '{self.root.label}'. "
                    "Give it fewer alternatives or commutative ops, or split it."
                )
            if goals:
                try:
                    pending += reversed(self._step(*goals, state))
                except Unfit as unfit:
                    self._note(state, str(unfit), is_close=False)
            elif state.flaw:
                self._note(state, state.flaw, is_close=True)
            else:
                yield state

    def reject(self, match: Match, reason: str) -> None:
        self._note(match, reason, is_close=True)

    def _note(self, state: Match, reason: str, is_close: bool) -> None:
        progress = 2 * (len(state.nodes) + len(state.leaves)) + (not state.flaw)
        if (is_close, progress) > (self.miss.is_close, self.miss.progress):
            self.miss = Miss(self.root, reason, progress, is_close)

    def _step(
        self, term: Term, subject: Any, rest: _Goals, state: Match
    ) -> list[tuple[_Goals, Match]]:
        kind = term.kind
        if kind is Kind.EITHER and not (isinstance(subject, _Datum) and _is_plain(term)):
            return [((part, subject, rest), state) for part in term.parts]
        if isinstance(subject, _Datum):
            return [_datum(term, subject, rest, state)]
        if kind is Kind.OP:
            return self._op(term, subject, 0, rest, state)
        if kind is Kind.INDEX:
            return self._op(term.parts[0], subject, term.parts[1].value, rest, state)
        if kind is Kind.BIND:
            return [((term.parts[0], subject, rest), _bind(term.value, subject, state))]
        if kind is Kind.ANY or (kind is Kind.NAME and not term.value.startswith("$")):
            leaves = subject if isinstance(subject, list) else [subject]
            state = state._replace(leaves=(*state.leaves, *leaves))
            return [(rest, state if kind is Kind.ANY else _bind(term.value, subject, state))]
        return [_constant(term, subject, rest, state)]

    def _op(
        self, term: Term, subject: Value, port: int, rest: _Goals, state: Match
    ) -> list[tuple[_Goals, Match]]:
        node, op = subject.node, term.value
        if node.op != op:
            raise Unfit(f"it has {node.op} where the pattern has {op}")
        if subject.port != port:
            raise Unfit(f"it reads output {subject.port} of the {op}, not output {port}")
        if subject in node.graph.module.fed:
            raise Unfit(f"the {op} is an input of the model, so callers may replace its value")
        state = state._replace(nodes=(*state.nodes, node), flaw=state.flaw or _stray(term, node))
        for key, pattern in term.attrs.items():
            rest = (pattern, _Datum(values.of_attr(node, key), f"the {op}'s {key}"), rest)
        inputs = node.inputs
        orders = [inputs]
        swaps = op in ops.COMMUTATIVE and len(inputs) == 2 and inputs[0] != inputs[1]
        if swaps and node.attr("T") != STRING:
            orders.append(inputs[::-1])
        attempts = []
        for order in orders:
            goals = rest
            for pattern, given in reversed(_pair(term, order)):
                goals = (pattern, given, goals)
            attempts.append((goals, state))
        return attempts


def _pair(term: Term, inputs: list[Value]) -> list[tuple[Term, Any]]:
    parts, given = list(term.parts), list[Any](inputs)
    star = next((i for i, part in enumerate(parts) if part.kind is Kind.STAR), None)
    if star is not None and len(inputs) >= len(parts) - 1:
        end = len(inputs) - (len(parts) - 1 - star)
        parts[star], given[star:end] = parts[star].parts[0], [inputs[star:end]]
    elif len(parts) != len(inputs):
        raise Unfit(f"the {term.value} has {len(inputs)} input(s), not {len(parts)}")
    return list(zip(parts, given, strict=True))


def _stray(term: Term, node: Node) -> str:
    """What is wrong with the attrs that the pattern leaves out."""
    if term.is_open:
        return ""
    signature = node.signature
    for key in sorted(node.proto.attr):
        if key in term.attrs or key.startswith("_"):
            continue
        stored = node.proto.attr[key]
        if signature and key in signature.attrs:
            if key in _derived_attrs(signature) or stored == signature.defaults.get(key):
                continue
        elif stored.type or stored.list.type:
            continue
        shown = spell(values.of_attr(node, key))
        return f"the {node.op} has {key}={shown}, and an attr left out must be at its default"
    return ""


def _bind(name: str, subject: Any, state: Match) -> Match:
    if name not in state.names:
        return state._replace(names={**state.names, name: subject})
    if state.names[name] != subject:
        raise Unfit(f"'{name}' would stand for two different tensors")
    return state


def _is_plain(term: Term) -> bool:
    return all(part.kind is Kind.LITERAL for part in term.parts)


def _same(a: Any, b: Any) -> bool:
    try:
        return values.equal(a, b)
    except Unfit:
        return bool(a == b)


def _datum(term: Term, datum: _Datum, rest: _Goals, state: Match) -> tuple[_Goals, Match]:
    value, fits = datum.value, True
    if term.kind is Kind.NAME and term.value not in state.names:
        state = state._replace(names={**state.names, term.value: value})
    elif term.kind is Kind.NAME:
        fits = _same(state.names[term.value], value)
    elif term.kind is Kind.LIST:
        fits = isinstance(value, list) and len(value) == len(term.parts)
        for part, item in zip(term.parts, value, strict=True) if fits else ():
            rest = (part, _Datum(item, f"an item of {datum.owner}"), rest)
    elif term.kind is not Kind.ANY:
        fits = any(_same(option.value, value) for option in term.parts or [term])
    if not fits and not state.flaw:
        state = state._replace(flaw=f"{datum.owner} is {spell(value)}, not {term.text[:60]}")
    return rest, state


def _constant(term: Term, subject: Value, rest: _Goals, state: Match) -> tuple[_Goals, Match]:
    """Fit a number, list or $name to a constant, seen through Identity and a loop's Enter."""
    fed, path, source = subject.node.graph.module.fed, [], subject
    while source not in fed and source.node.op == "Identity":
        path.append(source.node)
        source = source.node.inputs[0]
    entry = source
    while source not in fed and source.node.op == "Enter" and source.node.attr("is_constant"):
        source = traversal.through_identities(source.node.inputs[0])
    node = source.node
    if node.op != "Const" or source in fed:
        raise Unfit(f"it has {subject.node.op} where the pattern has the constant {term.text[:60]}")
    if entry == source:
        state = state._replace(nodes=(*state.nodes, *path, node))
    else:
        state = state._replace(nodes=(*state.nodes, *path), leaves=(*state.leaves, entry))
    if term.kind is not Kind.LITERAL:
        return (term, _Datum(values.of_constant(node), "the constant"), rest), state
    if shape := tensors.shape_of(node.tensor):
        raise Unfit(f"the constant has the shape {list(shape)}, but {term.text} is a scalar")
    if not _rounds_to(term.value, node) and not state.flaw:
        state = state._replace(flaw=f"a constant is {spell(node.array[()])}, not {term.text}")
    return rest, state


def _rounds_to(literal: Any, constant: Node) -> bool:
    if isinstance(literal, str):
        return DType(constant.tensor.dtype) == STRING and values.of_constant(constant) == literal
    try:
        wanted = values.to_array(literal, DType(constant.tensor.dtype))
    except Unfit:
        return False
    # A number too small for the dtype must not pass for zero.
    return bool(np.array_equal(wanted, constant.array)) and bool(wanted) == bool(literal)
