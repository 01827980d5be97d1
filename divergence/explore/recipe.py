"""How a made-up input differs from the user's example."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from divergence.explore.dimensions import Dimension

Padding = Literal["own", "none", "right", "left", "every row"]
EditKind = Literal["scale", "shift", "draw", "put", "fill", "remove", "invert"]
_EDITS = {
    "scale": "{name!r} multiplied by {amount:.4g}",
    "shift": "{amount:.4g} added to {name!r}",
    "draw": "random values in {name!r}",
    "put": "{amount:.9g} as the last value of {name!r}",
    "fill": "only {amount:.9g} in {name!r}",
    "remove": "no {amount:.9g} in {name!r}",
    "invert": "{name!r} inverted",
}


@dataclass(frozen=True)
class Edit:
    """A change to one input's values. For a draw, `amount` is the seed."""

    name: str
    kind: EditKind
    amount: float = 0

    def __str__(self) -> str:
        return _EDITS[self.kind].format(name=self.name, amount=self.amount)


@dataclass(frozen=True)
class Recipe:
    """Changes to the example's sizes, padding and values. An empty recipe is the example."""

    sizes: frozenset[tuple[Dimension, int]] = frozenset()
    padding: Padding = "own"
    edits: tuple[Edit, ...] = ()

    @property
    def resized(self) -> list[Dimension]:
        return sorted((dimension for dimension, _ in self.sizes), key=lambda each: each.axes)

    @property
    def growth(self) -> float:
        """How many times the example's size it is."""
        return math.prod(size / max(dimension.size, 1) for dimension, size in self.sizes)

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(each.amount) for each in self.edits)

    def size_of(self, dimension: Dimension) -> int:
        return dict(self.sizes).get(dimension, dimension.size)

    def with_size(self, dimension: Dimension, size: int) -> Recipe:
        sizes = {**dict(self.sizes), dimension: dimension.nearest(size)}
        return replace(self, sizes=frozenset(it for it in sizes.items() if it[1] != it[0].size))

    def edits_of(self, name: str) -> list[Edit]:
        return [each for each in self.edits if each.name == name]

    def with_edit(self, edit: Edit) -> Recipe:
        return replace(self, edits=(*self.edits, edit))

    def simpler(self) -> Iterator[Recipe]:
        """Yield this recipe with one of its changes undone, for each change in turn."""
        for edit in self.edits:
            yield replace(self, edits=tuple(each for each in self.edits if each is not edit))
        if self.padding != "own":
            yield replace(self, padding="own")
        for dimension in self.resized:
            yield self.with_size(dimension, dimension.size)
