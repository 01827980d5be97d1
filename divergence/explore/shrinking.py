"""Shrinks a failing input to the fewest changes and the smallest sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from divergence import budgets
from divergence.explore.dimensions import Dimension
from divergence.explore.recipe import Recipe
from divergence.explore.trials import Outcome, Trial, Trials


@dataclass(frozen=True)
class Failing:
    """A failing `recipe`. Without the changes that it `needs`, it is `control`, which passes."""

    recipe: Recipe
    needs: Recipe
    control: Recipe = field(default_factory=Recipe)


class Shrinker:
    def __init__(self, trials: Trials, found: Trial) -> None:
        self._trials, self._found = trials, found

    def shrunk(self, dimensions: Sequence[Dimension]) -> Iterator[Failing]:
        """Yield the smallest input that fails, and then larger ones.

        The larger ones are for when the smallest cannot be diagnosed: an axis of size one
        broadcasts, and axes of equal size cannot be told apart.
        """
        plain, seen = self._plainest(), set()
        for least in (1, 2, None):
            failing = self._smallest(plain, dimensions, least) if least else self._beside(plain)
            if failing.recipe not in seen:
                seen.add(failing.recipe)
                yield failing

    def _beside(self, plain: Recipe) -> Failing:
        """Return an input that fails with sizes just above the example's, if there is one."""
        for dimension in plain.resized:
            if self._fails(larger := plain.with_size(dimension, dimension.size + 1)):
                plain = larger
        return Failing(plain, plain)

    def _plainest(self) -> Recipe:
        """Drop each change to the example that the failure does not need."""
        recipe = self._found.recipe
        while simpler := next(filter(self._fails, recipe.simpler()), None):
            recipe = simpler
        return recipe

    def _smallest(self, plain: Recipe, dimensions: Sequence[Dimension], least: int) -> Failing:
        """Shrink the dimensions that the failure does not need, and then those that it does.

        One of the former shrinks only while the input still fails and its control still passes.
        """
        recipe, needs, control = plain, plain, Recipe()
        for dimension in (it for it in dimensions if it not in plain.resized and self._is_open(it)):
            sizes = 1, 2, dimension.size // 4, dimension.size // 2
            for size in (each for each in sizes if least <= each < dimension.size):
                smaller, its_control = (
                    each.with_size(dimension, size) for each in (recipe, control)
                )
                if self._fails(smaller) and self._trials.run(its_control).outcome is Outcome.AGREES:
                    recipe, control = smaller, its_control
                    break
        for dimension in plain.resized:
            size = self._least_size(recipe, dimension, least)
            recipe, needs = recipe.with_size(dimension, size), needs.with_size(dimension, size)
        for dimension in needs.resized:  # tells a threshold from a single size
            self._fails(recipe.with_size(dimension, recipe.size_of(dimension) + 1))
            if least == 1:
                self._find_end(recipe, dimension)
        return Failing(recipe, needs, control)

    def _find_end(self, recipe: Recipe, dimension: Dimension) -> None:
        """Bisect for the size at which a fault of small inputs stops.

        The trials are used in the report. Nothing is tried if sizes above the example's fail too.
        """
        low, high = recipe.size_of(dimension), dimension.size
        sizes = {
            each.recipe.size_of(dimension)
            for each in self._trials.counted
            if each.differs and each.recipe.resized == [dimension]
        }
        while high - low > 1 and max(sizes, default=0) <= dimension.size:
            middle = (low + high) // 2
            is_wrong = self._trials.run(recipe.with_size(dimension, middle)).differs
            low, high = (middle, high) if is_wrong else (low, middle)

    def _is_open(self, dimension: Dimension) -> bool:
        """Tell whether the model has accepted a size other than one and the example's.

        Size one proves nothing: even a fixed width may accept it by broadcasting.
        """
        taken = {each.recipe.size_of(dimension) for each in self._trials.counted}
        return bool(taken - {1, dimension.size})

    def _fails(self, recipe: Recipe) -> bool:
        """Tell whether a recipe still fails.

        A clear failure must stay clear, or shrinking might trade it for rounding.
        """
        return self._trials.run(recipe).outcome in (self._found.outcome, Outcome.CLEAR)

    def _least_size(self, recipe: Recipe, dimension: Dimension, least: int) -> int:
        """Return the smallest failing size along a dimension, from `least` up.

        A fault is often slight at the size where it starts, so with `least` 1 any difference
        counts.
        """

        def fails_at(size: int) -> bool:
            other = recipe.with_size(dimension, size)
            return self._trials.run(other).differs if least == 1 else self._fails(other)

        high = recipe.size_of(dimension)
        low = max(high - 1, least) if high <= budgets.SCANNED_SIZES else 3
        if size := next(filter(fails_at, range(least, low + 1)), None):
            return size
        if low < dimension.size < high and not fails_at(dimension.size):
            low = dimension.size
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if fails_at(middle) else (middle, high)
        return high
