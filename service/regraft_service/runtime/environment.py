"""The terms on which one job may run graphs."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from regraft_service.ir import tensors
from regraft_service.ir.tensors import Array
from regraft_service.limits import Limits
from regraft_service.runtime.policy import Policy
from regraft_service.runtime.references import References

_COPYING = threading.Lock()


class CannotRun(Exception):
    """TensorFlow could not, or may not, run a graph. The message completes "it cannot run: "."""


class NotAllowed(CannotRun):
    """The graph needs something that this server will not do, or ran out of time or memory."""


class TimedOut(NotAllowed):
    pass


class Crashed(CannotRun):
    """The same run crashed an earlier attempt at the job."""


class FailedAtNode(CannotRun):
    def __init__(self, message: str, node: str) -> None:
        super().__init__(message)
        self.node = node
        """The node's name, after the names of the calls that lead to it."""


class UnsupportedOnCpu(FailedAtNode):
    """The CPU has no kernel for a node, or none for its data format."""


class NoGradient(FailedAtNode):
    """An op on the way from the outputs has no gradient function."""


class OutOfDeviceMemory(Exception):
    """Not a `CannotRun`: it is no finding about a graph, and the job starts again on the CPU."""


@dataclass
class Environment:
    limits: Limits = field(default_factory=Limits)
    policy: Policy = field(default_factory=Policy)
    device: str = "cpu"
    """`cpu` or `gpu`."""
    deadline: float = math.inf
    """On the monotonic clock."""
    references: References = field(default_factory=References)
    progress: Callable[[str], None] = lambda doing: None
    """Tells the caller what validation is doing."""
    _feeds: dict[tuple[object, ...], list[Array]] = field(default_factory=dict)
    _places: dict[tuple[object, ...], tuple[Array, Array]] = field(default_factory=dict)

    @property
    def seconds_left(self) -> float:
        return min(self.deadline - time.monotonic(), self.limits.max_job_time)

    def apart(self) -> Environment:
        """The same terms, for a model whose copied weights are to be freed with it."""
        return replace(self, _feeds={}, _places={})

    def feedable(self, weight: Array) -> Array:
        """An aligned copy of a weight, shared by every session that needs the same bits."""
        place = (weight.ctypes.data, weight.dtype, weight.shape, weight.strides)
        with _COPYING:
            if place not in self._places:
                # Holding the weight keeps its address from being used again.
                self._places[place] = weight, self._aligned(weight)
        return self._places[place][1]

    def _aligned(self, weight: Array) -> Array:
        ends = weight.reshape(-1)[:: max(weight.size // 16, 1)].tobytes()
        similar = self._feeds.setdefault((weight.dtype, weight.shape, ends), [])
        for held in similar:
            if tensors.same_bits(held, weight):
                return held
        similar.append(tensors.aligned(weight))
        return similar[-1]
