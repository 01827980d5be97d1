"""Keeps copies of a run's values within a budget.

A value that repeats or extends the last one of its name shares that one's memory. So a decoder's
cache is kept once, however many steps there are.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from divergence.numerics.dtypes import Array


class NoRoomError(Exception):
    """The budget is spent."""


@dataclass(eq=False)
class _Block:
    array: Array  # which may grow; what it held stays at its start


class Kept(Mapping[str, Array]):
    """Arrays by name. They are views, which must not be written to."""

    def __init__(
        self, parts: dict[str, tuple[_Block, tuple[int, ...]]], rows: tuple[int, ...] = ()
    ) -> None:
        self._parts, self._rows = parts, rows

    def __getitem__(self, name: str) -> Array:
        block, shape = self._parts[name]
        value = _start_of(block.array, shape)
        return value[list(self._rows)] if self._rows and shape[:1] == (len(self._rows),) else value

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def identity(self, name: str) -> Hashable:
        """Return a key that two kept values share only if they are equal."""
        return self._parts[name], self._rows

    def with_rows(self, rows: tuple[int, ...]) -> "Kept":
        """Return the values with their rows in that order, wherever they have as many."""
        return Kept(self._parts, rows)


class Store:
    def __init__(self, max_bytes: float) -> None:
        self._room = max_bytes
        self._last: dict[Hashable, _Block] = {}

    def keep(self, series: Hashable, values: Mapping[str, Array]) -> Kept:
        """Copy the next values of a series, such as one model's inputs, or raise NoRoomError."""
        parts = {}
        for name, value in values.items():
            block = self._last.get((series, name))
            if block is None or not _starts_with(value, block.array):
                self.spend(value.nbytes)
                block = self._last[series, name] = _Block(np.array(value, order="C"))
            elif value.shape != block.array.shape:
                self.spend(value.nbytes - block.array.nbytes)
                block.array = np.array(value, order="C")
            parts[name] = block, value.shape
        return Kept(parts)

    def spend(self, size: int) -> None:
        if size > self._room:
            raise NoRoomError
        self._room -= size


def _start_of(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else array[tuple(map(slice, shape))]


def _starts_with(value: Array, start: Array) -> bool:
    if value.dtype != start.dtype or value.ndim != start.ndim or not start.size:
        return False
    if any(a < b for a, b in zip(value.shape, start.shape, strict=True)):
        return False
    first = (0,) * value.ndim
    return bool(value[first] == start[first] and (_start_of(value, start.shape) == start).all())
