"""Finding samples that a graph accepts, from the graph alone or with a caller's hints."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from regraft_service.ir.dtypes import BOOL
from regraft_service.ir.tensors import Array, Shape, fits, merge
from regraft_service.runtime.environment import CannotRun, NotAllowed
from regraft_service.validation import domains, values
from regraft_service.validation.hints import Hints, Sample, bad_hint
from regraft_service.validation.sides import Side

T = TypeVar("T")

USUAL_COUNT = 4
_IMAGE_SIDES = (32, 64, 224, 28, 128, 96, 160, 192, 227, 256, 299, 300, 416, 512, 48, 24, 8)
_LENGTHS = (5, 16, 1, 2, 3, 4, 8, 10, 32, 64, 100, 128, 256)
_ANY_RANK = [
    (None, None),
    (None,),
    (),
    (None, None, None),
    (None, None, None, 3),
    (None, None, None, 1),
]
_MOST_TRIES = 120
_LARGEST_GUESS, _LARGEST_EXTRA = 1 << 24, 1 << 20


@dataclass(frozen=True)
class _Layout:
    """One way to fill in all that the shapes leave free."""

    choice: int = 0
    """Which of each input's guessed shapes to take."""
    batch: int = 2
    size: int = 5
    stretched: int | None = None
    """Which of an input's free axes, the batch aside, is longer than the others."""
    tame: bool = False
    extra_axis: bool = False
    """For inputs whose rank nothing settles, where axis 1 and axis -1 might otherwise be one."""
    doubled: bool = False
    """Whether the longer axis is twice the others, for a graph that takes only round sizes."""
    staggered: bool = False
    """Whether each input has a size of its own."""
    flipped: bool = False
    """Whether booleans start as true, for a graph that cannot run with them all false."""


class Prober:
    def __init__(self, side: Side, hints: Hints, fixed: Sample, narrower: dict[str, Shape]) -> None:
        """`narrower` holds shapes that another model declares for the same inputs."""
        self._side, self.seed = side, hints.seed
        self.domains = {key: domains.domain_of(key, side) for key in side.inputs}
        self._given = [self._own(s) | self._own(fixed) for s in self._split(hints.feeds) or [{}]]
        for key, domain in self.domains.items():
            if key in hints.ranges:
                domain.bounds, domain.may_be_negative = hints.ranges[key], False
                domain.is_mask = False
            if fits(narrower.get(key), domain.shape):
                domain.shape = merge(domain.shape, narrower.get(key))
            shapes = [hints.shapes.get(key), *(s[key].shape for s in self._given if key in s)]
            if odd := next((s for s in shapes if not fits(s, domain.shape)), None):
                # The shape of an inner tensor follows from inputs that are no longer fed.
                if side.inputs[key].node.op.startswith("Placeholder"):
                    raise bad_hint(
                        f"input '{key}' has the shape {shape_text(domain.shape)}, so "
                        f"{shape_text(odd)} does not fit."
                    )
                domain.shape = None
            domain.shape = merge(domain.shape, hints.shapes.get(key))
        self.generated = [key for key in self.domains if any(key not in s for s in self._given)]
        self.free = [key for key in self.domains if key in self.generated or self._varies(key)]
        """The inputs whose values the caller did not fix."""
        self.count = max(len(self._given), USUAL_COUNT * bool(self.generated))
        self._flags = [key for key in self.generated if self.domains[key].dtype == BOOL]
        self.count = max(self.count, 2 ** min(len(self._flags) + 2, 5) * bool(self._flags))
        self._layout: _Layout | None = None
        self.rejection = ""
        """Why the original last turned a probe down."""

    def _own(self, sample: Sample) -> Sample:
        return {key: array for key, array in sample.items() if key in self.domains}

    def _varies(self, key: str) -> bool:
        return any(not np.array_equal(s[key], self._given[0][key]) for s in self._given[1:])

    def _split(self, samples: list[Sample]) -> list[Sample]:
        """A file's array may be a stack of samples, or more rows than a fixed batch takes."""
        parts: list[Sample] = []
        for sample in samples:
            columns = {key: self._rows(key, array) for key, array in self._own(sample).items()}
            for index in range(min(max(map(len, columns.values()), default=1), 32)):
                parts.append({key: rows[index % len(rows)] for key, rows in columns.items()})
        return parts

    def _rows(self, key: str, array: Array) -> list[Array]:
        shape = self.domains[key].shape
        if shape is None or fits(array.shape, shape) or not array.ndim or not len(array):
            return [array]
        if fits(array.shape[1:], shape):
            return [array[i, ...] for i in range(len(array))]
        if shape and shape[0] and fits(array.shape[1:], shape[1:]) and len(array) > shape[0]:
            return [array[i : i + shape[0]] for i in range(0, len(array) - shape[0] + 1, shape[0])]
        return [array]

    @property
    def is_tame(self) -> bool:
        """Whether the graph turned down ordinary values, so that all floats are kept positive."""
        return bool(self._layout and self._layout.tame)

    def has_free_shape(self, key: str) -> bool:
        shape = self.domains[key].shape
        if key not in self.generated:
            return len({sample[key].shape for sample in self._given}) > 1
        return shape is None or None in shape

    def probe(self, index: int, run: Callable[[Sample], T]) -> tuple[Sample, T] | None:
        """Sample number `index` and what `run` made of it; None if the graph accepts none.

        The first call searches for shapes, and raises `CannotRun` if it finds none.
        """
        if self._layout is None:
            return self._search(index, run)
        base = self._layout
        even = replace(base, batch=(base.batch, 1, 3, base.batch)[index % 4])
        layouts = [
            *(
                [],
                [replace(even, stretched=-2)],
                [replace(even, stretched=-1), replace(even, stretched=-1, doubled=True)],
                [replace(base, extra_axis=True)],
            )[index % 4],
            even,
            base,
            replace(base, tame=True),
        ]
        tried: list[object] = []
        for layout in layouts:
            if (attempt := (self._shapes(index, layout), layout.tame)) not in tried:
                tried.append(attempt)
                try:
                    sample = self._sample(index, layout)
                    return sample, run(sample)
                except NotAllowed:
                    raise
                except CannotRun as error:
                    self.rejection = str(error)
        return None

    def resized(
        self, batch: int | None = None, size: int | None = None, staggered: bool = False
    ) -> Iterator[Sample]:
        """A sample in other sizes than the first probe's, if they are free and not too large."""
        base = self._layout
        assert base is not None
        layout = replace(
            base, batch=batch or base.batch, size=size or base.size, staggered=staggered
        )
        shapes = self._shapes(0, layout)
        if (
            shapes != self._shapes(0, base)
            and sum(map(math.prod, shapes.values())) < _LARGEST_EXTRA
        ):
            yield self._sample(0, layout)

    def _search(self, index: int, run: Callable[[Sample], T]) -> tuple[Sample, T]:
        self._side.session  # noqa: B018 - a graph that does not import needs no search.
        sizes = list(
            _IMAGE_SIDES
            if any(d.is_image or d.payload for d in self.domains.values())
            else _LENGTHS
        )
        first: CannotRun | None = None
        tried: set[object] = set()
        for layout in self._layouts(sizes):
            shapes = self._shapes(index, layout)
            has_payload = any(self.domains[key].payload for key in shapes)
            flipped = layout.flipped and bool(self._flags)
            attempt = (tuple(shapes.values()), layout.tame, flipped, layout.size * has_payload)
            if attempt in tried or (
                tried and any(math.prod(s) > _LARGEST_GUESS for s in shapes.values())
            ):
                continue
            tried.add(attempt)
            try:
                sample = self._sample(index, layout)
                found = sample, run(sample)
                self._layout = layout
                return found
            except NotAllowed:
                raise
            except CannotRun as error:
                first = first or error
                # An error about sizes usually names the one that it wanted.
                named = (
                    [int(n) for n in re.findall(r"(?<![\w/.])\d{1,5}\b", str(error))]
                    if len(tried) < 4
                    else []
                )
                sizes[1:1] = [n for n in dict.fromkeys(named) if n > 1 and n not in sizes][:3]
            if len(tried) >= _MOST_TRIES:
                break
        if self.generated:
            wanted = ", ".join(f"'{key}'" for key in self.generated[:4])
            raise CannotRun(f"{first}. Give shapes, ranges or feeds for {wanted}")
        raise CannotRun(f"{first}. Check the feeds")

    def _layouts(self, sizes: list[int]) -> Iterator[_Layout]:
        """The likeliest first. `sizes` may grow meanwhile."""
        choices = max((len(self._options(d)) for d in self.domains.values()), default=1)
        for total in itertools.count():
            if total >= len(sizes) + choices:
                return
            for choice in range(min(total + 1, choices)):
                if total - choice < len(sizes):
                    size = sizes[total - choice]
                    yield from (_Layout(choice, batch, size) for batch in (2, 1))
                    if total < 3:
                        yield _Layout(choice, size, size)
                        yield _Layout(choice, 1, size, tame=True)
                        yield _Layout(choice, 2, size, flipped=True)

    def _options(self, domain: domains.Domain) -> list[tuple[int | None, ...]]:
        defaults = [] if domain.default is None else [domain.default.shape]
        scalar_first = [()] if domain.dtype == BOOL else []
        listed = [*defaults, *domain.guesses, *scalar_first, domain.shape, *_ANY_RANK]
        merged = [merge(domain.shape, s) for s in listed if s is not None and fits(s, domain.shape)]
        return list(dict.fromkeys(shape for shape in merged if shape is not None))

    def _shapes(self, index: int, layout: _Layout) -> dict[str, tuple[int, ...]]:
        given, shapes = self._given[index % len(self._given)], {}
        rows = next(
            (
                len(a)
                for k, a in given.items()
                if a.ndim and (self.domains[k].shape or (0,))[0] is None
            ),
            None,
        )
        for number, key in enumerate(key for key in self.generated if key not in given):
            options = self._options(self.domains[key])
            # An input that its readers say much about keeps its shape while the others vary.
            shape = options[
                0 if self.domains[key].guesses[:1] == [()] else layout.choice % len(options)
            ]
            domain = self.domains[key]
            if layout.extra_axis and shape and domain.shape is None and not domain.guesses:
                shape = (shape[0], 3, *shape[1:])
            has_batch = len(shape) != 3 or not self.domains[key].is_image or shape[-1] not in (1, 3)
            free = [axis for axis, size in enumerate(shape) if size is None]
            sizes = dict.fromkeys(free, layout.size + number * layout.staggered)
            if 0 in sizes and has_batch:
                sizes[free.pop(0)] = rows or layout.batch
            if layout.stretched and len(free) >= -layout.stretched:
                extra = layout.size if layout.doubled else layout.size // 2 + 1
                sizes[free[layout.stretched]] += extra
            shapes[key] = tuple(
                sizes[axis] if size is None else size for axis, size in enumerate(shape)
            )
        return shapes

    def _sample(self, index: int, layout: _Layout) -> Sample:
        sample, limits = dict(self._given[index % len(self._given)]), self._side.env.limits
        flags = self._flags
        for number, (key, shape) in enumerate(self._shapes(index, layout).items()):
            if (size := math.prod(shape) * 8) > limits.max_constant:
                raise NotAllowed(
                    limits.exceeded(
                        "max_constant", f"a probe for '{key}' takes {size:,} bytes"
                    ).message.rstrip(".")
                )
            rng, position = (
                np.random.default_rng([self.seed, index, number]),
                flags.index(key) if key in flags else 0,
            )
            sample[key] = values.generate(
                self.domains[key], shape, index, position, rng, layout.size, layout.tame
            )
            if layout.flipped and key in flags:
                sample[key] = np.asarray(~sample[key])
        return sample


def shape_text(shape: Shape) -> str:
    return (
        "[...]" if shape is None else f"[{','.join('?' if n is None else str(n) for n in shape)}]"
    )
