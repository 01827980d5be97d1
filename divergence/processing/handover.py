"""Names what a loop failed to hand over from one call to the next."""

from dataclasses import dataclass

import numpy as np

from divergence.numerics.compare import agree
from divergence.numerics.dtypes import Array, family
from divergence.processing.tokens import is_binary
from divergence.processing.words import Named, numbers

STATE, MASK, POSITIONS, HISTORY = "state", "mask", "positions", "history"


@dataclass(frozen=True)
class Handover:
    """One input of a later call. `theirs` is None if the candidate does not pass it at all."""

    name: str
    ours: Array
    theirs: Array | None
    at_first: Array | None  # what the candidate passed to its first call
    before: Array | None  # and to the one before this
    ours_before: Array | None  # what the reference passed there
    is_carried: bool  # the reference's value is an output of an earlier call
    is_cache: bool


def explain_handover(value: Handover) -> Named | None:
    if value.is_carried and family(value.ours.dtype) == "float":
        return _state(value)
    if value.theirs is None or not value.theirs.size or not value.ours.size:
        return None
    return _mask(value, value.theirs) or _positions(value, value.theirs) or _fed_again(value)


def _is_constant(value: Handover) -> bool:
    """Tell whether the reference does not update this input either, as with an encoder's mask."""
    return value.ours_before is not None and agree(value.ours_before, value.ours)


def _state(value: Handover) -> Named | None:
    theirs = value.theirs
    if theirs is None or not theirs.size:
        what = "passes none" if theirs is None else "passes an empty one"
    elif not theirs.any():
        what = "passes zeros"
    elif _is_constant(value):
        return None
    elif value.at_first is not None and agree(value.at_first, theirs):
        what = "passes the same as to its first call"
    elif value.before is not None and agree(value.before, theirs):
        what = "passes the same as to the call before"
    else:
        return None
    noun = "cache" if value.is_cache else "state"
    return Named(
        STATE,
        f"The {noun} is not carried from one call to the next: the candidate {what}, where it "
        "should pass on what the last call returned.",
    )


def _mask(value: Handover, theirs: Array) -> Named | None:
    ours, before = value.ours, value.before
    is_mask = "mask" in value.name.lower() or (is_binary(ours) and ours.size > 2)
    if not is_mask or not ours.ndim or theirs.ndim != ours.ndim or before is None:
        return None
    if _is_constant(value):
        return None
    if ours.shape[-1] > theirs.shape[-1] <= before.shape[-1]:
        covered = f"its length is {theirs.shape[-1]}, where the reference's is {ours.shape[-1]}"
    elif np.array_equal(before, theirs) and is_binary(theirs) and theirs.sum() < ours.sum():
        covered = f"it keeps {int(theirs.sum())} positions, and the reference's {int(ours.sum())}"
    else:
        return None
    return Named(
        MASK, f"The mask does not grow: {covered}. It must cover the cache and the new tokens."
    )


def _positions(value: Handover, theirs: Array) -> Named | None:
    ours, first = value.ours, value.at_first
    before = value.ours_before
    if family(ours.dtype) != "int" or ours.shape != theirs.shape:
        return None
    counts_on = before is not None and before.size and ours.flat[0] == before.flat[-1] + 1
    if not (counts_on or "pos" in value.name.lower()):
        return None
    shown = f"the candidate passes {numbers(theirs.flat)} for {numbers(ours.flat)}"
    starts_as_first = first is not None and first.size and theirs.flat[0] == first.flat[0]
    if starts_as_first and ours.flat[0] > theirs.flat[0]:
        words = f"The positions start again: {shown}. They must go on from the cache's length."
        return Named(POSITIONS, words)
    gaps = np.unique(theirs.astype(np.int64) - ours)
    return (
        Named("offset", f"The positions are off by {gaps[0]}: {shown}.") if len(gaps) == 1 else None
    )


def _fed_again(value: Handover) -> Named | None:
    """Recognise a whole sequence fed where only new tokens are expected, and the reverse."""
    ours, theirs = value.ours, value.theirs
    if theirs is None or family(ours.dtype) != "int" or ours.ndim != 2 or theirs.ndim != 2:
        return None
    count = min(ours.shape[1], theirs.shape[1])
    if ours.shape == theirs.shape or not np.array_equal(ours[:, -count:], theirs[:, -count:]):
        return None
    if count == ours.shape[1]:
        words = (
            f"The candidate feeds {theirs.shape[1]} tokens, where only the last {count} are new."
        )
    else:
        words = (
            f"The candidate feeds only the last {count} of {ours.shape[1]} tokens, and carries no "
            "cache of the others."
        )
    return Named(HISTORY, words)
