"""Making a graph acceptable to a runtime that lacks some ops or attrs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from regraft.errors import Reason, RegraftError, did_you_mean
from regraft_service.formats import op_defs
from regraft_service.ir import ops
from regraft_service.ir.editor import Editor, refuse
from regraft_service.ir.graph import Node
from regraft_service.ir.journal import Promise
from regraft_service.pipeline.context import Context
from regraft_service.pipeline.parameters import NoArguments
from regraft_service.pipeline.registry import transform
from regraft_service.rules import syntax
from regraft_service.rules.matcher import Match
from regraft_service.rules.planner import Plan
from regraft_service.rules.rewriter import Rewriter
from regraft_service.rules.terms import Rule
from regraft_service.rules.values import Unfit
from regraft_service.runtime.environment import Environment

_STRUCTURAL = ops.PLACEHOLDERS | {"Const", "Identity", "NoOp"}
# What a pattern such as GELU's holds besides the op that it is there to remove.
_GLUE = frozenset({"Mul", "Neg", "Cast"})
_NOT_OPS = {"gelu": "Erfc", "silu": "Sigmoid", "swish": "Sigmoid"}
_MAX_SWEEPS = 64
_EFFORT = 500


@dataclass(frozen=True)
class LowerOps:
    avoid: list[str] = field(default_factory=list)
    """Ops that the target lacks. Repeat it, or list several: `avoid="AddV2,Einsum"`."""
    only: list[str] = field(default_factory=list)
    """All the ops that the target has, besides Const, Placeholder, Identity and NoOp."""
    strict: bool = False
    """Fail if an unwanted op is left."""

    def __post_init__(self) -> None:
        if not _names(self.avoid) and not _names(self.only):
            raise ValueError("name the ops that the target lacks (avoid=) or those it has (only=).")


@transform(promise=Promise.EXACT)
def lower_ops(edit: Editor, args: LowerOps, context: Context) -> None:
    """Rewrite unwanted ops in terms of others, and list those that cannot be.

    The library covers AddV2, AddN, BatchMatMulV2, Einsum, Elu, FusedBatchNormV3, LeakyRelu, Relu6,
    Rsqrt, SelectV2, Selu, Softplus, SquaredDifference, GELU (`avoid=Erfc`), SiLU (`avoid=Sigmoid`)
    and more: see docs/rules.md. It falls back on an approximation, validated as such, only for
    Erfc, Expm1 and Log1p.
    """
    avoid, only = _names(args.avoid), _names(args.only)
    _check_names(edit, avoid, only)

    def is_unwanted(op: str) -> bool:
        is_free = op in only or op in _STRUCTURAL or op in edit.module.functions
        return op in avoid or (bool(only) and not is_free)

    library = [r for r in syntax.built_in("lowering") if any(map(is_unwanted, _targets(r)))]
    lowering = _Lowering(edit, context.env, is_unwanted)
    exact = [rule for rule in library if rule.promise is Promise.EXACT]
    for rules in (exact, library):
        lowering.lower(rules)
    left = [n for graph in edit.module.graphs for n in graph.nodes_where(is_unwanted)]
    for node in left:
        edit.skip(node, lowering.why_left(node))
    if left:
        counts = Counter(node.op for node in left).most_common()
        message = "could not lower " + ", ".join(f"{count} {op}" for op, count in counts)
        if args.strict:
            raise refuse(f"{message}. At '{left[0].label}', {lowering.why_left(left[0])}.")
        edit.warn(message)


def _names(arguments: Sequence[str]) -> set[str]:
    return {name for text in arguments for name in text.strip("[]").replace(",", " ").split()}


def _check_names(edit: Editor, avoid: set[str], only: set[str]) -> None:
    present = {op for graph in edit.module.graphs for op in graph.by_op}
    for op in sorted((avoid | only) - present):
        if edit.module.signature(op) is None:
            hint = did_you_mean(op, op_defs.registered_names(), 1)
            if op.lower() in _NOT_OPS:
                hint = f" TensorFlow builds it around {_NOT_OPS[op.lower()]}, so name that."
            message = f"neither TensorFlow nor this graph has an op '{op}'.{hint}"
            if op in avoid:
                raise RegraftError(Reason.UNKNOWN_NAME, message)
            edit.warn(message)  # The target may have ops of its own.


def _targets(rule: Rule) -> list[str]:
    return [op for op in rule.pattern.ops if op not in _GLUE]


class _Lowering(Rewriter):
    """Takes a rewrite only if every op that it makes is wanted, or can be lowered in its turn."""

    def __init__(self, edit: Editor, env: Environment, is_unwanted: Callable[[str], bool]) -> None:
        super().__init__(edit, env)
        self._is_unwanted = is_unwanted
        self._lowerable: set[str] = set()

    def lower(self, rules: list[Rule]) -> None:
        self._lowerable = set()
        for _ in rules:
            self._lowerable |= {
                op
                for rule in rules
                for op in rule.root_ops
                if op not in _GLUE and not self._obstacles(set(rule.result.ops) - {op})
            }
        self.fixpoint(rules, _MAX_SWEEPS, _EFFORT)

    def _obstacles(self, made: set[str]) -> list[str]:
        return sorted(op for op in made if self._is_unwanted(op) and op not in self._lowerable)

    def accept(self, rule: Rule, match: Match, plan: Plan) -> None:
        if not any(self._is_unwanted(n.op) and n.op in _targets(rule) for n in match.nodes):
            raise Unfit("it is wanted")
        if obstacles := self._obstacles({draft.op for draft in plan.drafts}):
            raise Unfit(f"that needs {', '.join(obstacles)}, which the target lacks too")

    def why_left(self, node: Node) -> str:
        misses = self.close_misses.get(node, {})
        reasons = [
            f"rule '{r.name}': {m.reason}" for r, m in misses.items() if node.op in _targets(r)
        ]
        if reasons:
            return f"{node.op} was not lowered ({'; '.join(reasons)})"
        if self.edit.is_fed(node):
            return f"this {node.op} is an input of the model; `extract` cuts it off"
        hint = "; `optimize` removes most" if node.op in ops.CALLS | {"IdentityN"} else ""
        return f"the library has no rule for this {node.op}{hint}"


@transform(promise=Promise.EXACT)
def strip_default_attributes(edit: Editor, args: NoArguments) -> None:
    """Drop each attr that is at its default, since an older runtime rejects those it does not know.

    An attr that an op has gained always defaults to the op's earlier behaviour.
    """
    for node in edit.nodes():
        if node.signature is None:
            edit.skip(node, "its op has no known definition")
            continue
        stored, defaults = node.proto.attr, node.signature.defaults
        for name in [name for name in stored if stored[name] == defaults.get(name)]:
            edit.remove_attr(node, name)
            edit.count("attrs removed")
