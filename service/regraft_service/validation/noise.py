"""Telling a real difference from what rounding does to an unstable graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from regraft_service.ir import traversal
from regraft_service.ir.graph import Value
from regraft_service.ir.tensors import Array
from regraft_service.runtime.environment import CannotRun
from regraft_service.validation import values
from regraft_service.validation.difference import difference, numbers
from regraft_service.validation.hints import Sample
from regraft_service.validation.matching import Match
from regraft_service.validation.watches import Role, Watch

Run = Callable[[Sample], dict[Value, Array]]
"""Runs the original."""

_NOISE_MARGIN = 4
"""An error is rounding's if rounding the inputs alone moves the original by a quarter of it."""
_GROSSLY = 100
"""An element has no promise of its own, so it must be off by this many tolerances."""
_LEAST_SHARE = 0.02


def _nudged(run: Run, sample: Sample) -> Iterator[dict[Value, Array]]:
    for seed in (1, 2):
        yield run({key: values.jitter(array, seed) for key, array in sample.items()})


def excused(
    watches: Sequence[Watch],
    index: int,
    sample: Sample,
    wanted: Mapping[Value, Array],
    run: Run,
    match: Match,
) -> list[Watch]:
    """Those that differ on a probe where the original is itself unstable, such as a near tie."""
    off = [w for w in watches if w.role is not Role.LANDMARK and w.is_off(index)]
    try:
        runs = list(_nudged(run, sample)) if off else []
    except CannotRun:
        return []
    return [
        w
        for w in off
        if w.differences[index].error
        <= _NOISE_MARGIN * max(w.measure(wanted[w.before], r[w.before]).error for r in runs)
        or _is_near_tie(w, index, watches, match)
    ]


def _is_near_tie(watch: Watch, index: int, watches: Sequence[Watch], match: Match) -> bool:
    """An unchanged argmax picked differently from scores that agree within rounding."""
    if watch.role is not Role.OUTPUT or watch.tolerance or watch.differences[index].mismatch:
        return False
    scores = next((w for w in watches if w.role is Role.AHEAD and w.output == watch.output), None)
    if scores is None or index not in scores.differences:
        return False
    between = traversal.upstream([match.after.outputs[watch.output]], {scores.after})
    is_close = 0 < scores.differences[index].error <= scores.tolerance
    return is_close and not any(node in match.rewritten for node in between)


class Dwarfed:
    """Errors in an output's small values that its large ones, such as a mask, would hide."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._found: dict[int, tuple[Array, Array, Array]] = {}
        """By probe: both sides' values, and which of them are off."""

    def note(self, index: int, want: Array, got: Array) -> None:
        watch = self._watch
        found, limit = watch.differences.get(index), _GROSSLY * watch.tolerance
        if found is None or found.error > watch.tolerance or found.absolute <= limit:
            return
        a, b = numbers(want), numbers(got)
        with np.errstate(invalid="ignore"):
            # Below 1 the bound is absolute, since formulas for a function's tail differ in ratio.
            off = np.abs(a - b) > limit * np.maximum(np.abs(a), 1)
        off &= a != 0  # Where terms cancel exactly, another order of them need not.
        if off.any():
            self._found[index] = want, got, off

    def settle(self, samples: Mapping[int, Sample], run: Run) -> None:
        """Judge the small values by their own scale, unless chance or rounding explains them."""
        watch = self._watch
        # Chance strikes few values, and other ones each time.
        places = {
            i: set(np.nonzero(np.atleast_1d(f[2]))[-1].tolist()) for i, f in self._found.items()
        }
        counts = Counter(place for group in places.values() for place in group)
        recurring = {place for place, count in counts.items() if count >= max(len(samples) - 1, 3)}
        found = {
            index: (want, got, off)
            for index, (want, got, off) in self._found.items()
            if off.mean() >= _LEAST_SHARE or places[index] & recurring
        }
        if 2 * len(found) < len(samples) or sum(off.sum() for *_, off in found.values()) < 2:
            return
        try:
            for index, (want, got, off) in found.items():
                error = difference(want[off], got[off]).absolute
                for moved in (r[watch.before] for r in _nudged(run, samples[index])):
                    if moved.shape != want.shape:
                        return
                    if error <= _NOISE_MARGIN**2 * difference(want[off], moved[off]).absolute:
                        return
        except CannotRun:
            return
        for index, (want, got, off) in found.items():
            sizes = np.abs(numbers(want))
            small = sizes <= sizes[off].max()
            watch.record(index, want[small], got[small])
