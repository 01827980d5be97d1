"""Makes the input that a recipe describes, from the example's own values."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from divergence.backends.draw import CACHE
from divergence.explore.dimensions import Dimensions
from divergence.explore.example import Example
from divergence.explore.padding import kept_positions
from divergence.explore.recipe import Padding, Recipe
from divergence.explore.roles import CausalMask, Lengths, PaddingMask, Positions, Role, causal
from divergence.explore.values import edited, is_constant, refilled, resized, stretched, unpadded
from divergence.graph.model import Axis
from divergence.numerics.dtypes import Array


@dataclass(frozen=True)
class MadeUp:
    """A made-up input.

    `changed` has the inputs that differ from the example's. `kept` has a mask of the real positions
    for each padded sequence.
    """

    changed: dict[str, Array]
    kept: list[Array]


class Maker:
    def __init__(self, example: Example, roles: Mapping[str, Role], dimensions: Dimensions) -> None:
        self._arrays, self._roles, self._dimensions = example.arrays, roles, dimensions
        self._own_kept: dict[str, Array] = {}
        for name, role in roles.items():
            if isinstance(role, PaddingMask):
                self._own_kept[name] = role.kept(self._arrays[name])
            elif isinstance(role, Lengths):
                positions = np.arange(dimensions.size(role.along))
                self._own_kept[name] = positions < self._arrays[name].reshape(-1, 1)

    @property
    def paddings(self) -> list[Padding]:
        """The ways in which some input can be padded."""
        kinds = set(map(type, self._roles.values()))
        return ["right", "left"] if PaddingMask in kinds else ["right"] if Lengths in kinds else []

    def make(self, recipe: Recipe) -> MadeUp:
        sizes = self._dimensions.resolve(recipe.sizes)
        kept, made = {}, {}
        for name, role in self._roles.items():
            if isinstance(role, PaddingMask | Lengths):
                kept[name] = self._kept(name, role, sizes, recipe)
        for name, value in self._arrays.items():
            if name not in self._roles:
                made[name] = self._data(name, sizes, kept, recipe)
            elif recipe.sizes or name in kept:
                made[name] = self._companion(name, sizes, kept).astype(value.dtype)
        changed = {name: value for name, value in made.items() if value is not self._arrays[name]}
        return MadeUp(changed, self._padded(kept, sizes))

    def with_other_padding(self, made: MadeUp) -> MadeUp:
        """Return the same input with other values at the positions that are only padding."""
        changed = dict(made.changed)
        for name in self._arrays.keys() - self._roles.keys():
            for kept in made.kept:
                value = changed.get(name, self._arrays[name])
                changed[name] = refilled(value, kept)
        return MadeUp(changed, made.kept)

    def _size(self, axis: Axis, sizes: Mapping[Axis, int]) -> int:
        return sizes.get(axis, self._dimensions.size(axis))

    def _shape(self, name: str, sizes: Mapping[Axis, int]) -> tuple[int, ...]:
        return tuple(self._size((name, at), sizes) for at in range(self._arrays[name].ndim))

    def _kept(
        self, name: str, role: PaddingMask | Lengths, sizes: Mapping[Axis, int], recipe: Recipe
    ) -> Array:
        shape, own, padding = self._shape(name, sizes), self._own_kept[name], recipe.padding
        if isinstance(role, PaddingMask):
            length = shape[role.along]
            return kept_positions(own, int(np.prod(shape)) // length, length, padding)
        rows = int(np.prod(shape))
        # Lengths can only express right padding, and many models take the longest as the size.
        if padding == "left" or (padding == "right" and rows == 1):
            padding = "none"
        length = self._size(role.along, sizes)
        lengths = edited(
            kept_positions(own, rows, length, padding).sum(axis=1), recipe.edits_of(name)
        )
        return np.asarray(np.arange(length) < lengths.clip(1)[:, None])

    def _data(
        self, name: str, sizes: Mapping[Axis, int], kept: Mapping[str, Array], recipe: Recipe
    ) -> Array:
        """Resize and edit an input. If the example pads it with one value, so does the result."""
        value, shape, edits = self._arrays[name], self._shape(name, sizes), recipe.edits_of(name)
        moves = self._dimensions.free_axes(name)
        for mask, new in kept.items():
            own = self._own_kept[mask]
            is_under_it = (own.shape, new.shape) == (value.shape[:2], shape[:2])
            if not is_under_it or own.all() or (np.array_equal(own, new) and not edits):
                continue
            filler = value[~own]
            if filler.size and is_constant(filler):
                made = edited(resized(unpadded(value, own), shape, moves), edits)
                made[~new] = filler.flat[0]
                return made
        return edited(resized(value, shape, moves), edits)

    def _companion(self, name: str, sizes: Mapping[Axis, int], kept: Mapping[str, Array]) -> Array:
        """Build a mask, lengths or positions for the new sizes."""
        role, shape = self._roles[name], self._shape(name, sizes)
        if isinstance(role, PaddingMask):
            return np.where(kept[name], role.keep, role.drop).reshape(shape)
        if isinstance(role, Lengths):
            return np.asarray(kept[name].sum(axis=1)).reshape(shape)
        if isinstance(role, CausalMask):
            return np.broadcast_to(np.where(causal(*shape[-2:]), role.keep, role.drop), shape)
        if isinstance(role, Positions):
            counted = self._first_position(role, sizes) + np.arange(shape[-1] if shape else 1)
            return np.broadcast_to(counted if shape else counted[0], shape)
        return stretched(self._arrays[name], shape)

    def _first_position(self, role: Positions, sizes: Mapping[Axis, int]) -> int:
        """Return where positions start. A decoder's new tokens come after those in its cache."""
        caches = [cache for cache, _ in self._dimensions.spans.values()]
        caches += [axis for axis in sizes if axis[1] and CACHE.search(axis[0])]
        following = [axis for axis in caches if self._dimensions.size(axis) == role.start]
        return self._size(following[0], sizes) if following else role.start

    def _padded(self, kept: Mapping[str, Array], sizes: Mapping[Axis, int]) -> list[Array]:
        """Return the masks that have padding.

        For a mask that spans a cache, the part over the new tokens is included separately too.
        """
        found = list(kept.values())
        for name, (_, tokens) in self._dimensions.spans.items():
            if name in kept:
                found.append(kept[name][:, -self._size(tokens, sizes) :])
        return [each for each in found if not each.all()]
