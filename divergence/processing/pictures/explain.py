"""Explains two image inputs that differ: from the sample's picture, or else from each other."""

from itertools import islice
from typing import Any

import numpy as np

from divergence import budgets
from divergence.numerics.dtypes import Array
from divergence.numerics.picture import most_unlike
from divergence.processing.pictures import differences, relative
from divergence.processing.pictures.recipe import (
    REPRODUCED,
    Recipe,
    error_with,
    likeness,
    work_out,
)
from divergence.processing.pictures.sources import pictures_in
from divergence.processing.words import Named, Sides, sentence

_CLOSE = 2.5  # grey levels that another JPEG decoder may leave; a worse recipe is rejected


def from_sample(ours: Array, theirs: Array, sample: Any, sides: Sides) -> Named | None:
    """Explain two image inputs by working out how each was made from a picture in the sample."""
    one, other = most_unlike(ours, theirs)
    sources = list(islice(pictures_in(sample), budgets.SOURCE_PICTURES))
    if not sources:
        return None
    source = max(sources, key=lambda each: likeness(each, one)) if sources[1:] else sources[0]
    first = work_out(source, one)
    if first is None or first.error > _CLOSE:
        return None
    second = work_out(source, other)
    if second is None or second.error > _CLOSE:
        return None
    has_other_filter = _rules_out(second, first, source, other) and _rules_out(
        first, second, source, one
    )
    found = differences.differences(first, second, has_other_filter, sides)
    error = max(first.error, second.error)
    if error > REPRODUCED and not found:
        return None
    if not found:
        words = "both take the same steps, and differ by a grey level here and there, from rounding"
        found = [Named("rounding", words)]
    both = differences.steps(first), differences.steps(second)
    if both[0] == both[1]:
        done = sentence(f"each side {both[0]}")
    else:
        done = f"{sentence(f'{sides.ours} {both[0]}')} {sentence(f'{sides.theirs} {both[1]}')}"
    if error > REPRODUCED:
        done += f" Those steps leave {error:.1f} grey levels unexplained: check the decoding too."
    return Named(_kind(found), f"{_listed(found)} {done}")


def between_pictures(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    found = relative.differences(*most_unlike(ours, theirs), sides)
    return Named(_kind(found), _listed(found)) if found else None


def _rules_out(recipe: Recipe, rival: Recipe, source: Array, target: Array) -> bool:
    """Tell whether the other side's filter is clearly not this side's."""
    if recipe.filter == rival.filter:
        return False
    error = error_with(recipe, rival.filter, source, target)
    return bool(error > np.hypot(1.2 * recipe.errors[recipe.filter], 0.1))


def _kind(found: list[Named]) -> str:
    return "framing" if any(each.kind == "framing" for each in found) else found[0].kind


def _listed(found: list[Named]) -> str:
    return " ".join(sentence(each.words) for each in found)
