"""Finds the sizes that may vary, and the axes that must vary with each."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from divergence.backends.draw import OF_ENCODER
from divergence.explore.example import Example
from divergence.explore.roles import CausalMask, PaddingMask, Positions, Role, kinship
from divergence.graph.model import Axis

_GENERATED = re.compile(r"[su]\d+|unk__\d+|.*_dynamic_axes_\d+|.*[-+*/(].*")
_TERM = re.compile(r"([-+]?)(?:(\d+)\*)?(\w+)")


@dataclass(frozen=True)
class Dimension:
    """Axes that share one size, which is `size` in the example and changes by `step`."""

    axes: tuple[Axis, ...]
    size: int
    name: str = ""
    step: int = 1

    def __str__(self) -> str:
        name, at = self.axes[0]
        return repr(self.name) if self.name else f"axis {at} of {name!r}"

    def nearest(self, size: int) -> int:
        """Return the next size from this one up that the file allows."""
        return size + (self.size - size) % self.step


@dataclass(frozen=True)
class Sum:
    """Axes whose size is a weighted sum of other axes' sizes, such as `past + new`."""

    axes: tuple[Axis, ...]
    terms: tuple[tuple[Axis, int], ...]


class Dimensions:
    """Groups the example's dynamic axes into dimensions.

    `free` are those that may vary. `spans` maps a decoder's mask to the two axes that it covers:
    the cache's and the new tokens'.
    """

    def __init__(self, example: Example, roles: Mapping[str, Role], *, are_pinned: bool) -> None:
        self._example, self._roles = example, roles
        self._names = {} if are_pinned else self._open_axes()
        self._groups = [[axis] for axis in self._names]
        self._sums: list[Sum] = []
        self.spans: dict[str, tuple[Axis, Axis]] = {}
        self._join_where(self._have_one_name)
        self._read_formulas()
        self._span_caches()
        self._join_companions()
        self._join_where(self._would_broadcast)

    @property
    def free(self) -> list[Dimension]:
        return [self._dimension(group) for group in self._groups]

    def free_axes(self, name: str) -> set[int]:
        return {at for group in self._groups for other, at in group if other == name}

    def size(self, axis: Axis) -> int:
        return int(self._example.arrays[axis[0]].shape[axis[1]])

    def resolve(self, sizes: Iterable[tuple[Dimension, int]]) -> dict[Axis, int]:
        """Return the size of every axis that these sizes change."""
        found = {axis: size for dimension, size in sizes for axis in dimension.axes}
        for each in self._sums:
            moves = [
                (found.get(axis, self.size(axis)) - self.size(axis)) * factor
                for axis, factor in each.terms
            ]
            found |= {axis: self.size(axis) + sum(moves) for axis in each.axes}
        return found

    def join(self, dimensions: Iterable[Dimension]) -> None:
        """Merge dimensions that the model accepts only when they change together."""
        self._join([each.axes[0] for each in dimensions])

    def _open_axes(self) -> dict[Axis, list[str]]:
        """Return the axes that no graph fixes, with their names. Between modules, that is all."""
        found = {}
        for name, value in self._example.arrays.items():
            for at in range(value.ndim):
                sizes = [axes[at] for axes in self._example.declared[name]]
                if all(isinstance(size, str) for size in sizes):
                    found[name, at] = [str(size) for size in sizes if size != "?"]
        return found

    def _is_data(self, name: str) -> bool:
        is_only_the_modules = self._example.has_graph and not self._example.declared[name]
        return name not in self._roles and not is_only_the_modules

    def _have_one_name(self, one: Axis, other: Axis) -> bool:
        if self._example.has_graph:
            return not set(self._names[one]).isdisjoint(self._names[other])
        return one[1] == other[1] and self._is_data(one[0]) and self._is_data(other[0])

    def _would_broadcast(self, one: Axis, other: Axis) -> bool:
        """Tell whether both are batch axes of size one.

        They must change together: if only one did, the model would accept it by broadcasting.
        """
        are_rows = not (self._counts_positions(one) or self._counts_positions(other))
        return one[1] == other[1] == 0 and self.size(one) == 1 and are_rows

    def _join_where(self, belong_together: Callable[[Axis, Axis], bool]) -> None:
        earlier: list[Axis] = []
        for axis in [axis for group in self._groups for axis in group]:
            equal = (other for other in earlier if self.size(other) == self.size(axis))
            self._join([axis, *(other for other in equal if belong_together(other, axis))])
            earlier.append(axis)

    def _join(self, axes: Iterable[Axis]) -> None:
        wanted = set(axes)
        first, *others = (group for group in self._groups if not wanted.isdisjoint(group))
        for group in others:
            first += group
            self._groups.remove(group)

    def _group_of(self, axis: Axis) -> list[Axis]:
        return next((group for group in self._groups if axis in group), [])

    def _pin(self, axis: Axis) -> None:
        self._groups = [group for group in self._groups if axis not in group]

    def _read_formulas(self) -> None:
        """Derive each axis with a name such as `past + new`, if the example's sizes obey it."""
        by_name = {name: axis for axis, names in self._names.items() for name in names}
        for group in list(self._groups):
            for name in self._names[group[0]]:
                factors, offset = _formula(name)
                if name in factors or not factors or not factors.keys() <= by_name.keys():
                    continue
                terms = tuple((by_name[each], factor) for each, factor in factors.items())
                stated = offset + sum(self.size(axis) * factor for axis, factor in terms)
                if stated == self.size(group[0]):
                    self._sums.append(Sum(tuple(group), terms))
                    self._pin(group[0])
                    break

    def _span_caches(self) -> None:
        """Make a decoder's mask as long as its cache and its new tokens together."""
        for name, role in self._roles.items():
            if not isinstance(role, PaddingMask | CausalMask) or OF_ENCODER.search(name):
                continue
            last = self._example.arrays[name].ndim - 1
            keys = name, role.along if isinstance(role, PaddingMask) else last
            if not (span := self._cache_and_tokens(keys)):
                continue
            self.spans[name], group = span, self._group_of(keys)
            stated = next((each for each in self._sums if keys in each.axes), None)
            if span[1] in group:  # the file takes only an empty cache
                self._pin(span[0])
            elif group:
                self._sums.append(Sum(tuple(group), tuple((axis, 1) for axis in span)))
                self._pin(keys)
            else:  # the file fixes the mask's length, or says what it follows from
                followed = {axis for axis, _ in stated.terms} if stated else set()
                for axis in span:
                    if followed.isdisjoint(self._group_of(axis)):
                        self._pin(axis)

    def _cache_and_tokens(self, keys: Axis) -> tuple[Axis, Axis] | None:
        arrays = self._example.arrays
        data = [name for name in arrays if self._is_data(name) and arrays[name].ndim > 1]
        tokens = min(data, key=lambda name: arrays[name].ndim, default=None)
        if tokens is None:
            return None
        own = [name for name in data if name != tokens and not OF_ENCODER.search(name)]
        inner = [axis for axis in reversed(self._names) if axis[1] and axis[0] in own]
        cached = self.size(keys) - self.size((tokens, 1))
        if cached and any(self.size(axis) == self.size(keys) for axis in inner):
            return None  # it is that input's mask
        return next(((axis, (tokens, 1)) for axis in inner if self.size(axis) == cached), None)

    def _join_companions(self) -> None:
        """Tie the axes of masks and the like to the data's, whatever the file calls them."""
        for group in list(self._groups):
            if any(self._is_data(name) for name, _ in group):
                continue
            if partner := self._described_by(group[0]):
                self._join([group[0], partner])
            elif not any(self._example.declared[name] for name, _ in group):
                self._pin(group[0])

    def _described_by(self, axis: Axis) -> Axis | None:
        """Return the data axis that best matches an axis of a mask, lengths or positions."""
        name, at = axis
        place = 1 if self._counts_positions(axis) else at  # where data usually has that axis
        ranks = {}
        for other in (each for group in self._groups for each in group):
            is_alike = self.size(other) == self.size(axis) and self._is_data(other[0])
            if is_alike and (self.size(axis) > 1 or other[1] == place):
                rank = self._example.arrays[other[0]].ndim
                ranks[other] = other[1] == place, kinship(name, other[0]), -rank
        return max(ranks, key=ranks.__getitem__, default=None)

    def _counts_positions(self, axis: Axis) -> bool:
        role, last = self._roles.get(axis[0]), self._example.arrays[axis[0]].ndim - 1
        if isinstance(role, PaddingMask):
            return axis[1] == role.along
        return isinstance(role, Positions) and axis[1] == last

    def _dimension(self, group: list[Axis]) -> Dimension:
        axes = sorted(group, key=lambda axis: not self._is_data(axis[0]))
        names = [name for axis in axes for name in self._names[axis]]
        factors = [factor for name in names for factor in _formula(name)[0].values()]
        shown = next((name for name in names if not _GENERATED.fullmatch(name)), "")
        return Dimension(tuple(axes), self.size(axes[0]), shown, max([1, *factors]))


def _formula(name: str) -> tuple[dict[str, int], int]:
    """Read an axis's name as other names with their factors, and a number that is added."""
    factors, offset = {}, 0
    for sign, times, term in _TERM.findall(name.replace(" ", "")):
        factor = int(f"{sign}{times or 1}")
        if term.isdecimal():
            offset += factor * int(term)
        else:
            factors[term] = factor
    return factors, offset
