"""Cuts a specimen's inputs down to the smallest that still show its fault."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from divergence import budgets
from divergence.graph.model import Axis
from divergence.numerics.values import size_of
from divergence.search.specimen import Specimen

_LONGEST_SHAPE = 8  # a vector of integers up to this length may be a shape, and is left whole


class Shrunk(NamedTuple):
    """The smallest specimen, and the groups of axes whose bisection finished within the budget."""

    specimen: Specimen
    settled: list[Sequence[Axis]]


def shrink(specimen: Specimen) -> Shrunk:
    """Shorten one axis after another, from its end and then from its start."""
    size = size_of(list(specimen.feeds.values()))
    trials = budgets.affordable(budgets.SHRUNK_BYTES, size, budgets.FEWEST_SHRINKS, budgets.SHRINKS)
    shrinker, done, settled = _Shrinker(specimen, trials), set[Axis](), []
    for axis in _axes(specimen):
        group = None if axis in done else shrinker.group_of(axis)
        if group:
            done.update(group)
            shrinker.shorten(group)
            settled += [group] if shrinker.trials else []
    return Shrunk(shrinker.smallest, settled)


def length_of(specimen: Specimen, axis: Axis) -> int:
    return int(specimen.feeds[axis[0]].shape[axis[1]])


def keeping(specimen: Specimen, group: Sequence[Axis], positions: Any) -> Specimen:
    """Return a specimen with only some positions along each of these axes."""
    changed: dict[str, Any] = {}
    for name, at in group:
        changed[name] = np.take(changed.get(name, specimen.feeds[name]), positions, at)
    return specimen.fed(changed)


def _axes(specimen: Specimen) -> list[Axis]:
    """Return the axes that may be cut, those of the largest input first."""
    arrays = {name: v for name, v in specimen.feeds.items() if isinstance(v, np.ndarray)}
    found = []
    for name, value in sorted(arrays.items(), key=lambda item: -item[1].size):
        may_be_shape = value.dtype == np.int64 and value.ndim == 1 and value.size <= _LONGEST_SHAPE
        if not may_be_shape:
            found += [(name, at) for at, length in enumerate(value.shape) if length > 1]
    return found


class _Shrinker:
    def __init__(self, specimen: Specimen, trials: int) -> None:
        self.smallest, self.trials = specimen, trials

    def group_of(self, axis: Axis) -> Sequence[Axis] | None:
        """Return the axes that must be cut with this one, for the baseline to take the inputs."""
        shorter = range(length_of(self.smallest, axis) - 1)
        for group in dict.fromkeys(self._groups(axis)) if self.trials else ():
            if keeping(self.smallest, group, shorter).is_valid:
                return group
        return None

    def _groups(self, axis: Axis) -> Iterator[tuple[Axis, ...]]:
        """Yield the sets of equally long axes that may have to be cut together with this one.

        In order: those aligned from the end, as in broadcasting; those at the same position, as a
        batch is; the axis alone; and all of them.
        """
        feeds, length = self.smallest.feeds, length_of(self.smallest, axis)
        alike = [each for each in _axes(self.smallest) if length_of(self.smallest, each) == length]
        from_end = axis[1] - feeds[axis[0]].ndim
        yield tuple((name, at) for name, at in alike if at - feeds[name].ndim == from_end)
        yield tuple((name, at) for name, at in alike if at == axis[1])
        yield (axis,)
        yield tuple(alike)

    def shorten(self, group: Sequence[Axis]) -> None:
        self._bisect(group, from_start=False)
        length = length_of(self.smallest, group[0])
        if length > 1 and self._keeps(group, range(1, length)):
            self._bisect(group, from_start=True)

    def _bisect(self, group: Sequence[Axis], *, from_start: bool) -> None:
        """Find the fewest positions at one end that show the fault. Mostly, one is enough."""
        too_few, count = 0, 1
        while count < (length := length_of(self.smallest, group[0])):
            start = length - count if from_start else 0
            if not self._keeps(group, range(start, start + count)):
                too_few = count
            count = (too_few + length_of(self.smallest, group[0]) + 1) // 2

    def _keeps(self, group: Sequence[Axis], positions: range) -> bool:
        """Cut the specimen down to these positions, if they show the fault."""
        if not self.trials:
            return False
        self.trials -= 1
        smaller = keeping(self.smallest, group, positions)
        if smaller.shows_fault:
            self.smallest = smaller
        return self.smallest is smaller
