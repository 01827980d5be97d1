"""Finds inputs that flip each decision that a module's Python code made.

Only the module runs here. A decision's `level` changes with an input's size or value, so two runs
give a slope, from which the point where the outcome flips is extrapolated.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from divergence import budgets
from divergence.explore.dimensions import Dimension
from divergence.explore.plan import Room
from divergence.explore.recipe import Edit, EditKind, Padding, Recipe
from divergence.explore.roles import Lengths, Role
from divergence.explore.values import is_real_float
from divergence.numerics.dtypes import Array, family
from divergence.numerics.values import scale_of
from divergence.program.decisions import Decision, Site, Watched

_OVERSHOOT = 1.2
_FURTHER_DRAWS = range(2, 8)
_LARGEST_FACTOR, _PLAUSIBLE_FACTOR, _LARGEST_COUNT = 1e6, 8, 4096
_SCALES, _SHIFTS = (4, 1 / 4, -1, 0, 32, 1 / 64, 1024), (1, -1, 8, -8)


class Branches:
    """Searches for recipes that flip a module's decisions.

    `watch` runs the module on a recipe, and returns None if the module refuses that input. `arrays`
    are the inputs whose values may be changed.
    """

    def __init__(
        self,
        watch: Callable[[Recipe], Watched | None],
        arrays: Mapping[str, Array],
        roles: Mapping[str, Role],
        dimensions: Sequence[Dimension],
        paddings: Sequence[Padding],
        room: Room,
    ) -> None:
        self._watch, self._arrays, self._roles = watch, arrays, roles
        self._dimensions, self._paddings, self._room = dimensions, paddings, room
        self._watched: dict[Recipe, Watched | None] = {}
        self._first: dict[Site, tuple[Recipe, Decision]] = {}
        self.other_side: dict[Site, Recipe] = {}
        self.too_large: dict[Site, Recipe] = {}  # recipes that would flip a decision
        bounds = budgets.FEWEST_WATCHED_RUNS, budgets.WATCHED_RUNS
        self._budget = budgets.affordable(budgets.WATCHED_BYTES, room.largest, *bounds)

    @property
    def decisions(self) -> dict[Site, Decision]:
        return {site: decision for site, (_, decision) in self._first.items()}

    def recipes(self, start: Recipe) -> list[Recipe]:
        """Return a recipe for each other outcome that was found."""
        self._look(start)
        self._look(Recipe())
        done = set[Site]()
        # Flipping a branch may reveal further branches, which join the queue.
        while waiting := [site for site in self._first if site not in done]:
            site = min(waiting, key=lambda each: not self._first[each][1].is_branch)
            done.add(site)
            for recipe in self._attempts(site) if site not in self.other_side else ():
                self._look(recipe)
                if site in self.other_side:
                    break
        found = list(self.other_side.values())
        for site, recipe in self.other_side.items():
            found += filter(self._room.allows, _further(*self._first[site], recipe))
        return list(dict.fromkeys(found))

    def _look(self, recipe: Recipe) -> Watched | None:
        """Watch a run, and note the decisions that are new or that went the other way."""
        if recipe in self._watched:
            return self._watched[recipe]
        if len(self._watched) >= self._budget or not self._room.allows(recipe):
            return None
        seen = self._watched[recipe] = self._watch(recipe)
        for site, decision in seen.decisions.items() if seen else ():
            _, first = self._first.setdefault(site, (recipe, decision))
            # NaN flips any comparison. It is only meant for checks that look for NaN.
            if decision.outcome != first.outcome and (recipe.is_finite or first.level is None):
                self.other_side.setdefault(site, recipe)
        return seen

    def _level(self, site: Site, recipe: Recipe) -> float | None:
        seen = self._look(recipe)
        level = seen.decisions[site].level if seen and site in seen.decisions else None
        return level if level is not None and math.isfinite(level) else None

    def _attempts(self, site: Site) -> Iterator[Recipe]:
        """Yield recipes that may flip a decision. Each is computed from the earlier results."""
        home, decision = self._first[site]
        if not decision.inputs.isdisjoint(self._roles) and self._paddings:
            yield from (replace(home, padding=each) for each in (*self._paddings, "none"))
        names = [name for name in _editable(self._arrays, self._roles) if name in decision.inputs]
        names.sort(key=lambda name: self._arrays[name].size)
        for name in names:
            value = self._arrays[name]
            if is_real_float(value):
                yield from self._solve_value(site, name, "scale")
            if is_real_float(value) or (decision.token is None and family(value.dtype) == "int"):
                yield from self._solve_value(site, name, "shift")
        for dimension in self._dimensions if decision.is_count or not decision.inputs else ():
            yield from self._solve_size(site, dimension)
        for name in names if decision.is_branch or decision.is_count else ():
            yield from map(home.with_edit, _guesses(name, self._arrays[name], decision))

    def _solve_size(self, site: Site, dimension: Dimension) -> Iterator[Recipe]:
        """Yield sizes that move a decision's level to its goal, by the secant method."""
        home, decision = self._first[site]
        size, level = home.size_of(dimension), decision.level
        # A stride may hide a change of one, and a smaller input is cheaper.
        for other in [size // 2] * (size >= 8) + [2 * size or 2, size + 1]:
            yield (probe := home.with_size(dimension, other))
            if (moved := self._level(site, probe)) is not None:
                break
        if level is None or moved is None or moved == level:
            return
        slope = (moved - level) / (probe.size_of(dimension) - size)
        for _ in range(budgets.SOLVING_STEPS):
            way = (decision.goal - level) / slope
            is_up = way > 0 if way else (decision.goal > (decision.level or 0)) == (slope > 0)
            steps = max(math.ceil(abs(way) - 1e-9), 1)
            other = size + (steps if is_up else -steps)
            yield (recipe := home.with_size(dimension, other))
            if other > size and not self._room.allows(recipe):
                self.too_large.setdefault(site, Recipe().with_size(dimension, other))
            if (moved := self._level(site, recipe)) is None or other == size:
                return
            slope = (moved - level) / (other - size) or slope
            size, level = other, moved

    def _solve_value(self, site: Site, name: str, kind: EditKind) -> Iterator[Recipe]:
        """Yield scales or shifts that move a decision's level to its goal, by the secant method."""
        home, decision = self._first[site]
        if (level := decision.level) is None or not math.isfinite(level):
            return
        is_whole = family(self._arrays[name].dtype) == "int"
        unit = 1.0 if kind == "scale" or is_whole else scale_of(self._arrays[name]) or 1.0
        amount, other = (1.0, 2.0) if kind == "scale" else (0.0, -unit)
        limit = _LARGEST_COUNT if is_whole else _largest_factor(decision) * unit
        for _ in range(1 + budgets.SOLVING_STEPS):
            yield (recipe := home.with_edit(Edit(name, kind, other)))
            if (moved := self._level(site, recipe)) is None or moved == level:
                return
            root = other + (decision.goal - moved) * (other - amount) / (moved - level)
            amount, level, other = other, moved, _just_past(root, kind, is_whole)
            if other == amount or abs(other) > limit:
                return


def for_read_values(
    seen: Watched, arrays: Mapping[str, Array], roles: Mapping[str, Role]
) -> Iterator[Edit]:
    """Yield changes to each input from which Python took a number, which a tracer would freeze."""
    for name in filter(seen.converted.__contains__, _editable(arrays, roles)):
        yield from _other_values(name, arrays[name])


def turned_branch(one: Watched | None, other: Watched | None) -> Decision | None:
    """Return the first branch that two runs take differently."""
    theirs = other.decisions if other else {}
    for site, decision in one.decisions.items() if one else ():
        if decision.is_branch and site in theirs and theirs[site].outcome != decision.outcome:
            return decision
    return None


def _editable(arrays: Mapping[str, Array], roles: Mapping[str, Role]) -> list[str]:
    """Return the inputs whose values may be edited. A mask is varied by padding instead."""
    return [name for name in arrays if name not in roles or isinstance(roles[name], Lengths)]


def _further(home: Recipe, decision: Decision, turned: Recipe) -> Iterator[Recipe]:
    """Yield sizes well past a branch's threshold.

    Just past it, a stride may drop the one position that has crossed it.
    """
    for dimension in turned.resized if decision.is_branch else ():
        size = turned.size_of(dimension)
        if size > home.size_of(dimension) + 1:
            yield turned.with_size(dimension, size + size // 4 + 1)


def _largest_factor(decision: Decision) -> float:
    """Return how far an input may be scaled to flip a decision.

    For a count, the code names no threshold for the values, so they stay near the example's.
    """
    return _PLAUSIBLE_FACTOR if decision.is_count else _LARGEST_FACTOR


def _just_past(root: float, kind: EditKind, is_whole: bool) -> float:
    """Return a round number beyond a threshold, so that rounding cannot decide the outcome."""
    if is_whole:
        return math.copysign(math.floor(abs(root)) + 1, root)
    is_shrinking = kind == "scale" and 0 < root < 1
    return float(f"{root / _OVERSHOOT if is_shrinking else root * _OVERSHOOT:.2g}")


def _guesses(name: str, value: Array, decision: Decision) -> Iterator[Edit]:
    """Yield changes for a decision that could not be solved for, the mildest first."""
    if family(value.dtype) == "bool":
        yield from (Edit(name, "invert"), Edit(name, "fill", 0), Edit(name, "fill", 1))
    elif family(value.dtype) == "int":
        if (token := decision.token) is not None:
            yield from (
                Edit(name, "put", token),
                Edit(name, "remove", token),
                Edit(name, "fill", token),
            )
        yield from _other_values(name, value)
    elif is_real_float(value):
        yield Edit(name, "draw", 1)
        yield from (
            Edit(name, "shift", float(f"{each * (scale_of(value) or 1):.2g}")) for each in _SHIFTS
        )
        yield from (
            Edit(name, "scale", each) for each in _SCALES if each <= _largest_factor(decision)
        )
        yield from (Edit(name, "draw", seed) for seed in _FURTHER_DRAWS if decision.is_count)
        if decision.level is None:
            yield from (Edit(name, "put", math.nan), Edit(name, "put", math.inf))


def _other_values(name: str, value: Array) -> list[Edit]:
    """Return edits that are likely to change a number that Python reads from an input."""
    if not value.size or family(value.dtype) == "text" or value.dtype.kind == "c":
        return []
    if family(value.dtype) == "bool":
        return [Edit(name, "invert")]
    if family(value.dtype) == "float":
        return [Edit(name, "draw", 1), Edit(name, "scale", 1 / 2), Edit(name, "scale", 2)]
    if value.ndim > 1:  # ids, which stay in their own range; the others count something
        return [Edit(name, "draw", 1)]
    return [Edit(name, "shift", -1 if value.min() > 0 else 1), Edit(name, "draw", 1)]
