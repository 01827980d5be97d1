"""The sizes and paddings that are tried on any model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from divergence import budgets
from divergence.explore.dimensions import Dimension, Dimensions
from divergence.explore.recipe import Padding, Recipe

_ODD = (3, 5, 7)
_MANY_ROWS, _LARGEST_BATCH, _LONG = 8, 512, 1024


@dataclass(frozen=True)
class Room:
    """How large an input may be. `largest` is the bytes of the example's largest value."""

    largest: int

    def allows(self, recipe: Recipe) -> bool:
        if any(size < 1 for _, size in recipe.sizes):
            return False
        growth = recipe.growth
        for dimension, size in recipe.sizes:
            # Attention grows with the square of a length, which a short example does not show.
            if size > max(4 * dimension.size, budgets.LONGEST_AXIS) and dimension.size < _LONG:
                growth *= size / max(dimension.size, 1)
        fits = self.largest * growth <= budgets.GROWN_VALUE_BYTES
        return growth <= 1.25 or (fits and recipe.growth <= budgets.LONGEST_AXIS)

    def is_cheap(self, recipe: Recipe) -> bool:
        return self.largest * recipe.growth <= budgets.CHEAP_VALUE_BYTES


def join_what_goes_together(dimensions: Dimensions, takes: Callable[[Recipe], bool]) -> None:
    """Merge equal-sized dimensions of several inputs, if the model takes them only together.

    The TorchScript exporter names each axis by itself, unless it is given names.
    """
    for dimension in dimensions.free:
        kin = [each for each in dimensions.free if _may_be_one(dimension, each)]
        if not kin or dimension not in dimensions.free:
            continue
        in_place = [each for each in kin if each.axes[0][1] == dimension.axes[0][1]]
        pairs = [[each] for each in kin[: budgets.PAIRED_DIMENSIONS]]
        for others in [[], *pairs, in_place, kin]:
            if takes(_at(Recipe(), [dimension, *others], lambda each: each.size + 1)):
                dimensions.join([dimension, *others])
                break


def _may_be_one(one: Dimension, other: Dimension) -> bool:
    inputs = {name for name, _ in one.axes}
    return one.size == other.size and inputs.isdisjoint(name for name, _ in other.axes)


def starting_point(
    dimensions: Sequence[Dimension], room: Room, takes: Callable[[Recipe], bool]
) -> Recipe:
    """Return what the other recipes start from: the example, or two rows of a large batch."""
    batch = next(filter(is_batch, dimensions), None)
    if batch and batch.size > 2 and not room.is_cheap(Recipe()):
        two_rows = Recipe().with_size(batch, 2)
        if takes(two_rows):  # another input may refer to the rest, as boxes do to their images
            return two_rows
    return Recipe()


def is_batch(dimension: Dimension) -> bool:
    """Tell whether a dimension is the batch.

    A first axis is, unless its name or its size says otherwise, as for a point cloud.
    """
    name, is_first = dimension.name.lower(), all(at == 0 for _, at in dimension.axes)
    return "batch" in name or (is_first and len(name) < 2 and dimension.size <= _LARGEST_BATCH)


def recipes(
    start: Recipe, dimensions: Sequence[Dimension], paddings: Sequence[Padding], room: Room
) -> list[Recipe]:
    found = [start]
    for dimension in dimensions:
        found += _alone(start, dimension, dimensions, room)
    mixed = _mixed(start, dimensions)
    if len(dimensions) > 1:
        found += [mixed, *_together(start, dimensions)]
        if len(dimensions) <= budgets.PAIRED_DIMENSIONS:
            found += [mixed.with_size(each, 1) for each in dimensions]
    for padding in paddings:
        found += [replace(each, padding=padding) for each in (start, mixed)]
    if paddings:
        found += [replace(start, padding="none"), replace(start, padding="every row")]
    return [each for each in dict.fromkeys(found) if room.allows(each)]


def _alone(
    start: Recipe, dimension: Dimension, dimensions: Sequence[Dimension], room: Room
) -> Iterator[Recipe]:
    """Yield recipes that vary one dimension: smallest sizes, nearby ones, and larger ones."""
    size, is_cheap = dimension.size, room.is_cheap(start)
    if is_batch(dimension):
        sizes = [1, 2, 3, size + 1, *([2 * size] if room.is_cheap(Recipe()) else [])]
    else:
        sizes = [1, 2, size // 2, size + 1, *([size - 1] if is_cheap else [])]
    for each in sizes:
        yield start.with_size(dimension, max(each, 1))
    if not is_batch(dimension):
        # In a large model, halve the other axes to offset the cost of doubling this one.
        others = [] if is_cheap else [each for each in dimensions if not is_batch(each)]
        halved = _at(start, others, lambda each: each.size // 2 or each.size)
        yield halved.with_size(dimension, 2 * size)
    for factor in (4, 16):
        larger = start.with_size(dimension, factor * size + 1)
        is_modest = size < _MANY_ROWS or not is_batch(dimension)
        if is_modest and factor * size <= budgets.LONGEST_CHEAP_AXIS and room.is_cheap(larger):
            yield larger


def _together(start: Recipe, dimensions: Sequence[Dimension]) -> Iterator[Recipe]:
    yield _at(start, dimensions, lambda _: 1)
    yield _at(start, dimensions, lambda _: 2)
    inner = [each for each in dimensions if not is_batch(each)]
    # For a model that takes only squares, or only multiples of its stride.
    yield _at(start, inner, lambda each: each.size // 2 or 2)
    yield _at(start, inner, lambda each: each.size + 1)
    for one, other in combinations(inner[: budgets.PAIRED_DIMENSIONS], 2):
        if one.axes[0][0] == other.axes[0][0]:  # portrait for landscape
            yield start.with_size(one, other.size).with_size(other, one.size)


def _mixed(start: Recipe, dimensions: Sequence[Dimension]) -> Recipe:
    """Give each dimension an odd size, other than the example's and than its neighbours'."""
    for turn, dimension in enumerate(dimensions):
        half = 0 if is_batch(dimension) else dimension.size // 4 * 2
        size = half + _ODD[turn % len(_ODD)]
        start = start.with_size(dimension, size + 2 * (size == dimension.size))
    return start


def _at(start: Recipe, dimensions: Sequence[Dimension], size: Callable[[Dimension], int]) -> Recipe:
    for dimension in dimensions:
        start = start.with_size(dimension, size(dimension))
    return start
