"""What a caller may tell validation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from regraft.errors import Reason, RegraftError, did_you_mean
from regraft_service.ir.dtypes import STRING, DType
from regraft_service.ir.graph import Value
from regraft_service.ir.tensors import Array

T = TypeVar("T")
Sample = dict[str, Array]
"""A value for each input, by its key."""

DEFAULT_BUDGET = 0.05
_LARGEST_SAMPLE = 32 << 20


@dataclass(frozen=True)
class Hints:
    shapes: dict[str, tuple[int | None, ...]] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    feeds: list[Sample] = field(default_factory=list)
    expected: list[Sample] = field(default_factory=list)
    tolerance: float | None = None
    rounding: float | None = None
    gradients: bool = False
    latency: bool = False
    full_import: bool = False
    seed: int = 0

    @property
    def named_inputs(self) -> list[str]:
        return list(
            dict.fromkeys([*self.shapes, *self.ranges, *(k for s in self.feeds for k in s)])
        )

    def keyed(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> Hints:
        """The same with every name as the key that it means, and every value in its dtype."""
        for name in ("tolerance", "rounding"):
            if not 0 <= (getattr(self, name) or 0) < np.inf:
                raise bad_hint(f"{name} must be a finite number, and not negative.")
        if self.expected and len(self.expected) != max(len(self.feeds), 1):
            counts = f"{len(self.feeds)} sample(s) in feeds and {len(self.expected)} in expected"
            raise bad_hint(f"there are {counts}. Give one of each for every sample.")
        return replace(
            self,
            shapes=_rekey(self.shapes, inputs, "shapes"),
            ranges=_rekey(self.ranges, inputs, "ranges"),
            feeds=[typed(_rekey(s, inputs, "feeds"), inputs) for s in self.feeds],
            expected=[typed(_rekey(s, outputs, "expected"), outputs) for s in self.expected],
        )


def key_of(name: str, values: Mapping[str, Value]) -> str | None:
    """Callers may write a key, a tensor's name (`:0` is optional), or '' for the only one."""
    if name in values:
        return name
    if not name:
        return next(iter(values)) if len(values) == 1 else None
    return next((k for k, v in values.items() if v.name in (name, f"{name}:0")), None)


def _rekey(given: Mapping[str, T], values: Mapping[str, Value], what: str) -> dict[str, T]:
    keyed = {}
    for name, item in given.items():
        key, choices = key_of(name, values), ", ".join(list(values)[:12]) or "(none)"
        if key is None and not name:
            raise bad_hint(
                f"{what}: say which tensor the file is for, as NAME=FILE. There are: {choices}."
            )
        if key is None:
            role = "output" if what == "expected" else "input"
            message = (
                f"{what}: there is no {role} '{name}'.{did_you_mean(name, values)} There are: "
                f"{choices}."
            )
            raise RegraftError(Reason.UNKNOWN_NAME, message)
        keyed[key] = item
    return keyed


def typed(sample: Sample, values: Mapping[str, Value]) -> Sample:
    return {key: _cast(key, array, values[key].dtype) for key, array in sample.items()}


def _cast(key: str, array: Array, dtype: DType | None) -> Array:
    if dtype is None or not dtype.is_data or array.dtype == dtype.numpy:
        return array
    if dtype.base == STRING and array.dtype.kind in "iub":
        # A command line cannot tell the string "12" from the number.
        return np.array([str(n).encode() for n in array.flat], object).reshape(array.shape)
    if (array.dtype == object) == (dtype.base == STRING):
        with np.errstate(all="ignore"):
            cast = array.astype(dtype.numpy)
        if (
            dtype.is_floating
            or dtype.is_complex
            or dtype.is_quantized
            or np.array_equal(cast, array)
        ):
            return cast
    raise bad_hint(f"'{key}' is {dtype.base}, which cannot hold the {DType.of(array.dtype)} given.")


def replayable(sample: Sample) -> Sample:
    return {key: array for key, array in sample.items() if array.nbytes <= _LARGEST_SAMPLE}


def bad_hint(message: str) -> RegraftError:
    return RegraftError(Reason.BAD_ARGUMENT, message)
