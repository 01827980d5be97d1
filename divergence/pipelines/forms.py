"""Harmless differences in the form of two calls: padding, and outputs for only one position."""

from types import EllipsisType
from typing import NamedTuple

import numpy as np

from divergence.numerics.dtypes import Array, family
from divergence.pipelines.calls import Call
from divergence.pipelines.links import Links, is_auxiliary, is_one_position_of, similarity
from divergence.processing.tokens import is_binary

Index = tuple[slice | int | EllipsisType, ...]
ALL: Index = (...,)


class Shared(NamedTuple):
    """The part of each side's output that the other has too."""

    ours: Index
    theirs: Index


class Padding(NamedTuple):
    """The lengths of both sides' tokens, of which the longer has more padding on the right."""

    ours: int
    theirs: int


def tokens_of(ours: Call, theirs: Call, links: Links) -> str:
    """Return the candidate's name for the input that holds a batch of ids; "" if there is none."""
    for name, source in links.items():
        values = ours.inputs[source], theirs.inputs[name]
        are_ids = all(each.ndim == 2 and family(each.dtype) == "int" for each in values)
        if are_ids and not is_auxiliary(name):
            return name
    return ""


def padding_of(ours: Call, theirs: Call, links: Links) -> Padding | None:
    """Recognise tokens that one side pads further than the other, and has a mask for."""
    name = tokens_of(ours, theirs, links)
    if not name:
        return None
    one, other = ours.inputs[links[name]], theirs.inputs[name]
    if len(one) != len(other) or one.shape == other.shape or not (one.size and other.size):
        return None
    call, tokens = (ours, one) if one.shape > other.shape else (theirs, other)
    mask, shorter = _mask_of(call, tokens.shape), min(one.shape[1], other.shape[1])
    if mask is None:
        return None
    # The mask itself may be the mistake, so a run of one id shows padding too.
    ends_in_a_run = tokens.shape[1] - shorter > 1 and (tokens[:, shorter:] == tokens[0, -1]).all()
    # If the reference is longer, its mask must hide all its extra positions, or the candidate has
    # lost real tokens. If the candidate is longer, only its last position must be hidden.
    is_hidden = not mask[:, shorter if call is ours else -1 :].any()
    is_padded = is_hidden or ends_in_a_run
    return Padding(one.shape[1], other.shape[1]) if is_padded else None


def shared_part(ours: Array, theirs: Array, padding: Padding | None) -> Shared | None:
    """Return the common part of two outputs whose shapes differ harmlessly, or else None."""
    if is_one_position_of(theirs, ours):
        return Shared(_position_of(theirs, ours), ALL)
    if is_one_position_of(ours, theirs):
        return Shared(ALL, _position_of(ours, theirs))
    if ours.ndim != theirs.ndim:
        return None
    axes = [at for at in range(ours.ndim) if ours.shape[at] != theirs.shape[at]]
    if len(axes) != 1 or not axes[0]:
        return None
    sizes, before = (ours.shape[axes[0]], theirs.shape[axes[0]]), (slice(None),) * axes[0]
    if sizes == padding:
        start: Index = (*before, slice(min(sizes)))
        return Shared(start, start)
    if min(sizes) == 1 and axes[0] < ours.ndim - 1:
        last: Index = (*before, slice(-1, None))
        return Shared(last, ALL) if sizes[0] > 1 else Shared(ALL, last)
    return None


def _position_of(part: Array, whole: Array) -> Index:
    """Return the index of the position in `whole` that `part` is more like.

    That is the last, which a decoder reads, or the first, which a classifier reads.
    """
    is_first = similarity(whole[:, 0], part) > similarity(whole[:, -1], part)
    return slice(None), 0 if is_first else -1


def _mask_of(call: Call, shape: tuple[int, ...]) -> Array | None:
    for name in call.inputs:
        if (
            "mask" in name.lower()
            and call.inputs[name].shape == shape
            and is_binary(call.inputs[name])
        ):
            return np.asarray(call.inputs[name])
    return None
