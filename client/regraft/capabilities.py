"""What a server can do, and what it found of a rule file. regraft.proto documents each field."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from regraft import codec
from regraft.v1 import regraft_pb2


@codec.mirrors(regraft_pb2.ParameterInfo)
@dataclass
class ParameterInfo:
    name: str
    type: str
    about: str
    required: bool
    repeated: bool
    default: str


@codec.mirrors(regraft_pb2.TransformInfo)
@dataclass
class TransformInfo:
    name: str
    about: str
    promise: str
    parameters: list[ParameterInfo]
    group: str = ""


def by_group(transforms: Sequence[TransformInfo]) -> dict[str, list[TransformInfo]]:
    """The transforms under the heading of each job, the commonest jobs first."""
    groups: dict[str, list[TransformInfo]] = {
        t.group: []
        for name in ("optimize", "quantize_int8", "lower_ops", "freeze")
        for t in transforms
        if t.name == name
    }
    for transform in transforms:
        groups.setdefault(transform.group, []).append(transform)
    return groups


@codec.mirrors(regraft_pb2.TargetInfo)
@dataclass
class TargetInfo:
    name: str
    about: str
    suffix: str
    installed: bool
    quantizations: list[str]


@codec.mirrors(regraft_pb2.Capabilities)
@dataclass
class Capabilities:
    version: str
    tensorflow_version: str
    transforms: list[TransformInfo]
    limits: dict[str, int]
    devices: list[str]
    confined: bool
    targets: list[TargetInfo] = field(default_factory=list)


@codec.mirrors(regraft_pb2.RuleCheck)
@dataclass
class RuleCheck:
    name: str
    promise: str
    status: str
    """`holds`, `fails`, `unchecked`, or `changes` for a rule that runs and promises nothing."""
    detail: str
    cases: int
    """The sets of input values on which both sides were run."""
    counterexample: str
