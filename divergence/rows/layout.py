"""Where one row's part lies in a value that was computed for a whole batch."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from divergence.numerics.compare import agree, compare
from divergence.numerics.dtypes import Array

_INTERLEAVINGS = 16


@dataclass(frozen=True)
class Layout:
    """The rows are interleaved along each of `axes`, `run` elements at a time.

    Without axes, the value has no part for each row, and all rows share it.
    """

    rows: int
    axes: tuple[int, ...] = ()
    run: int | None = None  # None if each row's elements are all together

    def part(self, value: Array, row: int) -> Array:
        for axis in self.axes:
            value = value.compress(self._owners(value.shape[axis]) == row, axis)
        return value

    def all_like(self, value: Array, row: int) -> Array:
        """Return the value as it would be if every row of the batch were that one."""
        for axis in self.axes:
            positions = np.arange(value.shape[axis])
            run = self._run(len(positions))
            value = value.take(positions + (row - self._owners(len(positions))) * run, axis)
        return value

    def owners_of(self, value: Array) -> list[Array]:
        """Return, for each of the axes, the row that each position belongs to."""
        return [self._owners(value.shape[axis]) for axis in self.axes]

    def _run(self, size: int) -> int:
        return self.run or size // self.rows

    def _owners(self, size: int) -> Array:
        return np.arange(size) // self._run(size) % self.rows


def find_layout(
    whole: Any, alone: Any, row: int, rows: int, inherited: Collection[Layout] = ()
) -> Layout | None:
    """Return the layout in which the row's part of `whole` equals `alone`.

    If the rows were mixed, no layout does, so an `inherited` one is taken, or else the nearest.
    Return None if the shapes fit no layout.
    """
    ranks = {}
    for layout in _layouts(whole, alone, rows):
        part = layout.part(whole, row).reshape(alone.shape)
        if agree(alone, part):
            return layout
        ranks[layout] = layout not in inherited, compare(alone, part).relative_rms
    return min(ranks, key=ranks.__getitem__, default=None)


def _layouts(whole: Any, alone: Any, rows: int) -> Iterator[Layout]:
    if not (isinstance(whole, np.ndarray) and isinstance(alone, np.ndarray)):
        return
    if whole.shape == (rows, *alone.shape):  # `squeeze()` has taken a batch of one away
        yield Layout(rows, (0,))
    if whole.ndim != alone.ndim:
        return
    axes = tuple(at for at in range(whole.ndim) if whole.shape[at] != alone.shape[at])
    if any(whole.shape[at] != rows * alone.shape[at] for at in axes):
        return
    yield Layout(rows, axes)
    if len(axes) == 1:  # the batch may have been flattened with an axis before it
        size = alone.shape[axes[0]]
        runs = [run for run in range(1, size // 2 + 1) if not size % run]
        yield from (Layout(rows, axes, run) for run in runs[:_INTERLEAVINGS])
