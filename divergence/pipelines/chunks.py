"""Recognises two programs that divide one input differently among their calls of a model."""

from itertools import product

import numpy as np

from divergence import budgets
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array
from divergence.pipelines.calls import Call
from divergence.pipelines.links import is_alike, is_auxiliary
from divergence.pipelines.pair import Memo, Pair
from divergence.pipelines.rows import has_rows_of


def are_divided_differently(ours: list[Call], theirs: list[Call]) -> bool:
    """Tell whether the calls have batches or chunks of other sizes, or batches of other items."""
    if len(ours) == len(theirs) == 1:
        return False
    first = Pair(ours[0], theirs[0], 0, None, Memo())
    if len(ours) != len(theirs) and (
        _has_other_batch(first) or _has_other_chunks(first, ours, theirs)
    ):
        return True
    if first.gap.agrees or is_loop(ours):  # a loop's state is no batch; rows may recur
        return False
    others = ours[1 : budgets.UNORDERED_CALLS]
    return has_rows_of(others, ours[0], theirs[0], first.input_links)


def is_loop(calls: list[Call]) -> bool:
    """Tell whether the second call is given an output of the first."""
    if len(calls) < 2:
        return False
    given = [each for each in calls[1].inputs.values() if each.size > 1]
    return any(not compare(a, b).error for a, b in product(calls[0].outputs.values(), given))


def _has_other_batch(pair: Pair) -> bool:
    for name, source in pair.input_links.items():
        ours, theirs = pair.reference.inputs[source], pair.candidate.inputs[name]
        if ours.ndim == theirs.ndim > 1:
            return len(ours) != len(theirs)
    return False


def _has_other_chunks(first: Pair, ours: list[Call], theirs: list[Call]) -> bool:
    """Tell whether one side's first two inputs, joined, are the start of the other's first."""
    are_joined = []
    for name, source in first.input_links.items():
        one = [call.inputs[source] for call in ours[:2] if source in call.inputs]
        other = [call.inputs[name] for call in theirs[:2] if name in call.inputs]
        whole, parts = (one[0], other) if one[0].size > other[0].size else (other[0], one)
        if whole.size != parts[0].size and parts[0].size and not is_auxiliary(name):
            are_joined.append(len(parts) == 2 and _starts_with(whole, *parts))
    return bool(are_joined) and all(are_joined)


def _starts_with(whole: Array, start: Array, rest: Array) -> bool:
    if not whole.ndim == start.ndim == rest.ndim:
        return False
    axis = next(at for at in range(whole.ndim) if whole.shape[at] != start.shape[at])
    if np.delete(start.shape, axis).tolist() != np.delete(rest.shape, axis).tolist():
        return False
    joined = np.concatenate([start, rest], axis)
    positions = range(min(whole.shape[axis], joined.shape[axis]))
    return is_alike(whole.take(positions, axis), joined.take(positions, axis))
