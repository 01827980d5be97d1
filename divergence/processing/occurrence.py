"""Tells whether a result's numbers were picked from an array, or only match it by chance."""

import numpy as np

from divergence.numerics.dtypes import Array
from divergence.numerics.tolerances import tolerance_of

_NEIGHBOURS = 4  # on either side of a number, whose spacing tells how crowded it is there
_SATURATED = 1e-4  # from 1, where every function that squashes scores ends up
_MOST_CHANCE = 1e-4
_MOST_CHANCE_OF_THE_BEST = 3e-2  # the highest score is the one that a program is expected to pick


def is_picked_from(value: Array, source: Array) -> bool:
    """Tell whether every number of a value is in the source, more closely than chance explains.

    Among a language model's million scores, any number from 0 to 1 is close to some sigmoid.
    """
    if (abs(value.astype(np.float64) - 1) < _SATURATED).all():
        return False
    tolerance, wide = max(tolerance_of(value) / 8, 4e-6), value.astype(np.float64).ravel()
    if wide.size == source.size and (abs(source.ravel() - wide) <= _reach(wide, tolerance)).all():
        return True
    wanted, known = np.unique(wide), np.sort(source, None)
    reach = _reach(wanted, tolerance)
    start = np.searchsorted(known, wanted - reach)
    end = np.searchsorted(known, wanted + reach, "right")
    if not (end > start).all():
        return False
    # The nearer neighbours count, since scores crowd towards the ends of their range.
    below, above = start - _NEIGHBOURS, end - 1 + _NEIGHBOURS
    room = np.minimum(
        np.where(below >= 0, wanted - known.take(below, mode="clip"), np.inf),
        np.where(above < known.size, known.take(above, mode="clip") - wanted, np.inf),
    )
    chances = np.where(end - start > _NEIGHBOURS, 1, 2 * reach * _NEIGHBOURS / room)
    _, distinct = np.unique(start, return_index=True)  # numbers that meet the same one count once
    has_the_best = end[-1] == known.size
    allowed = _MOST_CHANCE_OF_THE_BEST if has_the_best else _MOST_CHANCE
    return bool(np.prod(np.minimum(chances[distinct], 1)) <= allowed)


def _reach(numbers: Array, tolerance: float) -> Array:
    return np.asarray(tolerance * (np.abs(numbers) + np.abs(numbers).mean() / 10))
