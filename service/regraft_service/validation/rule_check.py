"""Testing each rule alone on generated tensors, for its values and its gradients."""

from __future__ import annotations

import random
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from regraft.errors import RegraftError
from regraft_service.formats import graphdef, op_defs
from regraft_service.ir import checks
from regraft_service.ir.dtypes import FLOAT32, DType
from regraft_service.ir.graph import Graph, Value
from regraft_service.ir.journal import Promise
from regraft_service.ir.tensors import Array
from regraft_service.rules import instances, syntax
from regraft_service.rules.builder import build
from regraft_service.rules.functions import Facts
from regraft_service.rules.rewriter import Rewriter
from regraft_service.rules.terms import Kind, Rule, Term, spell
from regraft_service.rules.values import Unfit, is_number
from regraft_service.runtime.environment import CannotRun, Environment, NotAllowed
from regraft_service.runtime.gradients import GradientSession
from regraft_service.runtime.session import Session
from regraft_service.validation.difference import difference, magnitude, numbers, rounding
from regraft_service.validation.hints import DEFAULT_BUDGET

_GRAPHS = 12
_MOST_GRAPHS = 40
_GRADIENT_GRAPHS = 4
_ATTEMPTS = 400
# Below this, on inputs of about 1, a difference is the rounding of a result that should be zero.
_NOISE = 1e-6
_LARGE = "large"
_LARGE_TOLERANCE = 1e-2


@dataclass(frozen=True)
class RuleCheck:
    name: str
    promise: str
    status: str
    """`holds`, `fails`, `unchecked`, or `changes` for a rule that runs and promises nothing."""
    detail: str
    cases: int = 0
    """The sets of input values on which both sides were run."""
    counterexample: str = ""


def check_rules(text: str, env: Environment) -> list[RuleCheck]:
    """A verdict for each rule. The same text always gets the same cases."""
    return [_Trial(rule, env).run() for rule in syntax.parse(text, env.limits)]


class _Case(NamedTuple):
    left: Graph
    right: Graph
    inputs: dict[str, tuple[int, ...]]
    outputs: list[str]
    alternatives: set[Term]
    form: tuple[str, ...]
    """The ops of the result, which tell the branches of an `if` apart."""


class _Pair(NamedTuple):
    """One tensor as each side computed it."""

    case: _Case
    style: str
    feeds: dict[str, Array]
    what: str
    is_gradient: bool
    want: Array
    got: Array


class _BrokenResult(Exception):
    """The left side ran, but the right side did not."""


class _Trial:
    def __init__(self, rule: Rule, env: Environment) -> None:
        self.rule, self.env = rule, env
        self.rng, self.generator = random.Random(0), np.random.default_rng(0)
        self.pairs: list[_Pair] = []
        self.cases = 0
        self.obstacles: Counter[str] = Counter()
        self.no_gradients = ""
        self.untried = {side for term in rule.pattern.walk(Kind.EITHER) for side in term.parts}

    def run(self) -> RuleCheck:
        try:
            self._collect()
        except _BrokenResult as broken:
            return self._verdict("fails", *broken.args)
        except (NotAllowed, RegraftError) as error:
            return self._verdict("unchecked", f"it cannot be run: {error}")
        if not any(_is_telling(pair.want) for pair in self.pairs if not pair.is_gradient):
            reasons = [reason for reason, _ in self.obstacles.most_common(1)]
            why = "its left side gave no finite value" if self.pairs else reasons[0]
            return self._verdict("unchecked", why)
        if self.rule.promise is Promise.CHANGES:
            return self._verdict("changes", "both sides run; it does not promise the same values")
        typical = {kind: self._typical_scale(kind) for kind in (False, True)}
        faults = [(p, self._fault(p, typical[p.is_gradient])) for p in self.pairs]
        if faults := [(pair, fault) for pair, fault in faults if fault]:
            pair, fault = min(faults, key=lambda found: _complexity(found[0]))
            results = [f"left:  {_show(pair.want)}", f"right: {_show(pair.got)}"]
            example = "\n".join([*_describe(pair.case, pair.feeds), f"{pair.what}:", *results])
            return self._verdict("fails", f"{pair.what} {fault}, on {pair.style} inputs", example)
        if self.untried:
            side = min(self.untried, key=lambda term: term.place)
            message = f"no case could be made for the alternative `{side.text[:80]}`"
            return self._verdict("unchecked", message)
        if self.rule.promise is Promise.APPROXIMATE:
            return self._verdict("holds", "values are within its tolerance")
        if any(pair.is_gradient for pair in self.pairs):
            return self._verdict("holds", "values and gradients agree")
        why = self.no_gradients or "it has no float input and output"
        return self._verdict("holds", f"values agree; gradients were not compared: {why}")

    def _verdict(self, status: str, detail: str, example: str = "") -> RuleCheck:
        rule = self.rule
        return RuleCheck(rule.name, str(rule.promise), status, detail, self.cases, example)

    def _collect(self) -> None:
        missing = [op for op in self.rule.result.ops if op_defs.registered(op) is None]
        if missing:
            raise NotAllowed(f"this TensorFlow has no op '{missing[0]}'")
        forms, graphs = set[tuple[str, ...]](), 0
        branches = len(list(self.rule.result.walk(Kind.IF)))
        for attempt in range(_ATTEMPTS):
            is_enough = graphs >= _GRAPHS
            if is_enough and not self.untried and attempt >= min(25 * branches, _ATTEMPTS // 2):
                break
            try:
                case = self._draw()
                is_new = case.form not in forms or bool(case.alternatives & self.untried)
                if graphs >= _MOST_GRAPHS or (is_enough and not is_new):
                    continue
                self._compare(case, with_gradients=is_new or graphs < _GRADIENT_GRAPHS)
            except Unfit as unfit:
                self.obstacles[str(unfit)] += 1
            else:
                graphs += 1
                forms.add(case.form)
                self.untried -= case.alternatives

    def _draw(self) -> _Case:
        instance = instances.draw(self.rule, self.rng, self.env)
        edit, root = instance.edit, instance.root
        module = edit.module
        for problem in checks.node_problems(module.main):
            raise Unfit(f"its left side is not a valid graph: {problem}")
        rewriter = Rewriter(edit, self.env)
        found = rewriter.find(self.rule, root, Facts(edit, self.env, self.rule.pattern.ops))
        if found is None:
            raise Unfit(f"it matched no generated case: {rewriter.nearest(self.rule)[0].reason}")
        match, plan = found
        ports = range(len(plan.outputs))
        outputs = [edit.add("Identity", [Value(root, port)], near=root) for port in ports]
        if not outputs or not all(y.out.dtype and y.out.dtype.is_data for y in outputs):
            raise Unfit("it has no output that can be compared")
        module.pinned.update(outputs, map(module.main.node, instance.inputs))
        left = graphdef.from_proto(graphdef.to_proto(module), module.limits).main
        build(edit, match, plan)
        names, form = [y.name for y in outputs], tuple(draft.op for draft in plan.drafts)
        return _Case(left, module.main, instance.inputs, names, instance.alternatives, form)

    def _compare(self, case: _Case, with_gradients: bool) -> None:
        samples = dict(self._samples(case))
        wanted = self._values(case, case.left, samples)
        if errors := [r for r in wanted.values() if isinstance(r, CannotRun)]:
            samples = {k: v for k, v in samples.items() if not isinstance(wanted[k], CannotRun)}
            if not samples:
                raise Unfit(f"its left side cannot run: {errors[0]}")
        for style, got in self._values(case, case.right, samples).items():
            feeds = samples[style]
            if isinstance(got, CannotRun):
                results = [f"left:  {_show(wanted[style][0])}", f"right: {got}"]
                example = "\n".join([*_describe(case, feeds), *results])
                raise _BrokenResult(f"its right side cannot run: {got}", example)
            self.cases += 1
            for port, both in enumerate(zip(wanted[style], got, strict=True)):
                what = f"output {port}" if len(got) > 1 else "the output"
                self.pairs.append(_Pair(case, style, feeds, what, False, *both))
        if with_gradients and self.rule.promise is Promise.EXACT:
            try:
                self._compare_gradients(case, samples)
            except CannotRun as error:
                self.no_gradients = str(error)

    def _values(self, case: _Case, graph: Graph, samples: dict[str, Any]) -> dict[str, Any]:
        """For each sample, the outputs, or the error that took their place."""
        outputs = [graph.value(name) for name in case.outputs]
        results: dict[str, Any] = {}
        try:
            with Session(graph, outputs, map(graph.value, case.inputs), self.env) as session:
                for style, feeds in samples.items():
                    try:
                        results[style] = session.run(outputs, _bind(graph, feeds))
                    except NotAllowed:
                        raise
                    except CannotRun as error:
                        results[style] = error
        except NotAllowed:
            raise
        except CannotRun as error:
            return dict.fromkeys(samples, error)
        return results

    def _compare_gradients(self, case: _Case, samples: dict[str, dict[str, Array]]) -> None:
        sources = [name for name in case.inputs if _dtype(case, name).is_floating]
        if not sources or not any(_dtype(case, name).is_floating for name in case.outputs):
            return
        sides = []
        for graph in (case.left, case.right):
            outputs = {name: graph.value(name) for name in case.outputs}
            fed, by = [[graph.value(name) for name in names] for names in (case.inputs, sources)]
            with GradientSession(graph, outputs, fed, by, self.env) as session:
                found = {k: session.gradients(_bind(graph, feeds)) for k, feeds in samples.items()}
            sides.append({(k, v.node.name): g for k in found for v, g in found[k].items()})
        for style, name in sides[0]:
            feeds = samples[style]
            none = np.zeros_like(feeds[name])
            want, got = (none if (g := side[style, name]) is None else g for side in sides)
            self.pairs.append(
                _Pair(case, style, feeds, f"the gradient for {name}", True, want, got)
            )

    def _samples(self, case: _Case) -> Iterator[tuple[str, dict[str, Array]]]:
        draw = self.generator
        named = [x for x in instances.literals(self.rule) if is_number(x)]
        named += [t.value for t in self.rule.result.walk(Kind.LITERAL) if is_number(t.value)]
        # Relu6 turns at 6. Numbers in the rule are where its other kinks are apt to be.
        ties = [-2, -1, 0, 0, 1, 2, 6, *(x for x in named if 1 <= abs(x) <= 100 and x == int(x))]
        styles: dict[str, Callable[[Any], Any]] = {
            "ordinary": lambda shape: draw.normal(size=shape),
            "positive": lambda shape: draw.uniform(0.1, 2, shape),
            "zero": np.zeros,
            "tied": lambda shape: draw.choice(ties, shape),
            "spread-out": lambda shape: 8 * draw.normal(size=shape),
            _LARGE: lambda shape: draw.choice([-1e4, -150, -1, 1, 150, 1e4], shape),
        }
        for style, make in styles.items():
            shapes = case.inputs.items()
            yield style, {n: instances.as_dtype(make(s), _dtype(case, n)) for n, s in shapes}

    def _typical_scale(self, is_gradient: bool) -> float:
        """A floor for the scale of an error, since a lone small value has few correct digits."""
        ordinary = [p for p in self.pairs if p.style in ("ordinary", "positive")]
        scales = [magnitude(p.want) for p in ordinary if p.is_gradient == is_gradient]
        return statistics.median_low([scale for scale in scales if scale] or [0.0])

    def _fault(self, pair: _Pair, typical: float) -> str:
        want, got = pair.want, pair.got
        dtype = DType.of(want.dtype)
        alike = (want.shape, want.dtype) == (got.shape, got.dtype)
        if alike and dtype.is_floating and (pair.is_gradient or pair.style == _LARGE):
            # Nothing is owed where the original has itself overflowed, or has no gradient.
            finite = np.isfinite(numbers(want))
            want, got = want[finite], got[finite]
        found = difference(want, got)
        if found.mismatch or not found.absolute:
            return found.mismatch and f"differs: {found.mismatch}"
        scale = max(found.scale, typical)
        if self.rule.promise is Promise.APPROXIMATE:
            a, b = (
                np.nan_to_num(numbers(x), posinf=0, neginf=0) * np.float64(1) for x in (want, got)
            )
            size = max(float(np.linalg.norm(a)), typical, _NOISE)
            error, budget = np.linalg.norm(a - b) / size, self.rule.tolerance or DEFAULT_BUDGET
            return f"has a relative L2 error of {error:.2g}, over {budget:g}" * bool(error > budget)
        # Constants in rules are seldom written to float64's precision.
        tolerance = rounding(dtype) and max(rounding(dtype), rounding(FLOAT32))
        if tolerance and pair.style == _LARGE:
            tolerance = np.inf if pair.is_gradient else max(tolerance, _LARGE_TOLERANCE)
        if tolerance and (
            found.absolute <= tolerance * scale or max(scale, found.absolute) < _NOISE
        ):
            return ""
        return f"differs by {found.absolute:.3g}"


def _dtype(case: _Case, name: str) -> DType:
    return case.left.value(name).dtype or FLOAT32


def _bind(graph: Graph, feeds: dict[str, Array]) -> dict[Value, Array]:
    return {graph.value(name): array for name, array in feeds.items()}


def _is_telling(array: Array) -> bool:
    return bool(array.size) and (array.dtype == object or bool(np.isfinite(numbers(array)).any()))


def _complexity(pair: _Pair) -> tuple[bool, bool, int]:
    return pair.is_gradient, pair.style == _LARGE, sum(a.size for a in pair.feeds.values())


def _describe(case: _Case, feeds: dict[str, Array]) -> Iterator[str]:
    for node in case.left:
        if node.name in feeds:
            yield f"{node.name} = {_show(feeds[node.name])}"
        elif node.op == "Const":
            yield f"{node.name} = {_show(node.array)}"
        elif node.name not in case.outputs:
            inputs = [value.name.removesuffix(":0") for value in node.inputs]
            attrs = [f"{key}={spell(node.attr(key))}" for key in sorted(node.proto.attr)]
            yield f"{node.name} = {node.op}({', '.join(inputs + attrs)})"


def _show(array: Array) -> str:
    text = np.array2string(
        array,
        separator=", ",
        precision=7,
        threshold=40,
        edgeitems=1 + (array.ndim < 3),
        max_line_width=10_000,
    )
    return f"{DType.of(array.dtype)}{list(array.shape)} {' '.join(text.split())}"
