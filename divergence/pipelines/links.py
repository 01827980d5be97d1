"""Finds which inputs or outputs of two calls stand for each other."""

import re
from collections.abc import Mapping
from itertools import product

import numpy as np

from divergence.comparison.pairing import hugging_face
from divergence.comparison.pairing.binding import plain_name
from divergence.numerics.compare import agree
from divergence.numerics.dtypes import Array, family, is_float
from divergence.numerics.fingerprint import Fingerprint

Links = dict[str, str]  # the reference's name for each of the candidate's
Values = Mapping[str, Array]
SIMILAR = 0.9
# Inputs whose names say what they are, so that none stands for another.
_CONVENTIONAL = re.compile(
    r"(input_ids|inputs_embeds|attention_mask|position_ids|cache_position|token_type_ids|"
    r"use_cache_branch)$"
)


def link_inputs(ours: Values, theirs: Values, *, by_value: bool = True) -> Links:
    """Link by name or convention, then by value, then by order."""
    links = hugging_face.decoder_inputs(ours, theirs)
    links = links or {b: a for a, b in hugging_face.decoder_inputs(theirs, ours).items()}
    links |= _by_name(*_rest(ours, theirs, links))
    left, right = _rest(ours, theirs, links)
    options = []
    for a, b in product(left, right):
        are_both_known = _has_known_meaning(a) and _has_known_meaning(b)
        is_flag = not ours[a].ndim and family(ours[a].dtype) == "bool"
        if not (are_both_known or is_flag) and _is_same_kind(ours[a], theirs[b]):
            options.append((a, b))
    links |= _best(options, ours, theirs, by_value=by_value, by_order=True)
    left, right = (
        [name for name in names if values[name].ndim and not _has_known_meaning(name)]
        for names, values in zip(_rest(ours, theirs, links), (ours, theirs), strict=True)
    )
    if not links and len(left) == len(right) == 1:  # such as bytes against floats
        links[right[0]] = left[0]
    return links


def link_outputs(ours: Values, theirs: Values) -> Links:
    """Link by name, then by value, then by order.

    Once some outputs are linked, order is used only if both sides have equally many left.
    """
    links = _by_name(list(ours), list(theirs))
    links = {b: a for b, a in links.items() if _are_like_outputs(ours[a], theirs[b])}
    left, right = _rest(ours, theirs, links)
    options = []
    for a, b in product(left, right):
        are_caches = hugging_face.slot_of(a) and hugging_face.slot_of(b)
        if not are_caches and _are_like_outputs(ours[a], theirs[b]):
            options.append((a, b))
    links |= _best(options, ours, theirs, by_value=True, by_order=False)
    left, right = (
        [name for name in names if not hugging_face.slot_of(name)]
        for names in _rest(ours, theirs, links)
    )
    if links and len(left) != len(right):
        return links
    options = [(a, b) for a, b in options if a in left and b in right]
    fitting = [(a, b) for a, b in options if ours[a].shape[-1:] == theirs[b].shape[-1:]]
    return links | _best(fitting if links else options, ours, theirs, by_value=True, by_order=True)


def is_one_position_of(part: Array, whole: Array) -> bool:
    """Tell whether a value has the shape of one position in a batch of sequences."""
    return whole.ndim == 3 and whole.shape[1] > 1 and part.shape == (len(whole), whole.shape[2])


def is_alike(ours: Array, theirs: Array) -> bool:
    """Tell whether two values hold the same numbers, whatever their types."""
    if ours.shape != theirs.shape:
        return is_reshaped(ours, theirs) and is_alike(ours.reshape(theirs.shape), theirs)
    if family(ours.dtype) == family(theirs.dtype) == "float":
        return agree(ours, theirs)
    return np.array_equal(ours, theirs)


def is_auxiliary(name: str) -> bool:
    """Tell whether an input accompanies the tokens: a mask, positions or token types."""
    return any(word in name.lower() for word in ("mask", "pos", "type"))


def is_reshaped(ours: Array, theirs: Array) -> bool:
    """Tell whether two shapes differ only in axes of length one."""
    return [n for n in ours.shape if n != 1] == [n for n in theirs.shape if n != 1]


def similarity(ours: Array, theirs: Array) -> float:
    """Score from 0 to 1 how much one value looks like the other, or like the end of it."""
    for part, whole in ((ours, theirs), (theirs, ours)):
        if is_one_position_of(part, whole):
            return max(similarity(whole[:, at], part) for at in (0, -1))
    if ours.size != theirs.size and ours.ndim == theirs.ndim and ours.size and theirs.size:
        ends = tuple(
            slice(-min(sizes), None) for sizes in zip(ours.shape, theirs.shape, strict=True)
        )
        ours, theirs = ours[ends], theirs[ends]
    one, other = Fingerprint.of(ours), Fingerprint.of(theirs)
    return one.likeness(other) if one and other else 0.0


def _rest(ours: Values, theirs: Values, links: Links) -> tuple[list[str], list[str]]:
    taken = set(links.values())
    left = [each for each in ours if each not in taken]
    return left, [each for each in theirs if each not in links]


def _by_name(ours: list[str], theirs: list[str]) -> Links:
    """Link by cache slot, then by name, then by a path's last key, as in `features.input_ids`."""
    links = hugging_face.same_slots(theirs, ours)
    for spelled in (plain_name, lambda name: plain_name(name.rpartition(".")[2])):
        free = {spelled(name): name for name in ours if name not in links.values()}
        for name in theirs:
            key = spelled(name)
            is_name = key and not key.isdigit() and not hugging_face.slot_of(name)
            if name not in links and is_name and key in free:
                links[name] = free.pop(key)
    return links


def _has_known_meaning(name: str) -> bool:
    return bool(_CONVENTIONAL.search(name) or hugging_face.slot_of(name))


def _is_same_kind(ours: Array, theirs: Array) -> bool:
    kinds = [family(each.dtype).replace("bool", "int") for each in (ours, theirs)]
    return kinds[0] == kinds[1] and (ours.ndim == theirs.ndim or is_reshaped(ours, theirs))


def _are_like_outputs(ours: Array, theirs: Array) -> bool:
    is_a_position = is_one_position_of(ours, theirs) or is_one_position_of(theirs, ours)
    return _is_same_kind(ours, theirs) or (is_a_position and is_float(ours) and is_float(theirs))


def _best(
    options: list[tuple[str, str]], ours: Values, theirs: Values, *, by_value: bool, by_order: bool
) -> Links:
    """Take the most similar pairs first; then those of one shape, in order; then any."""
    ranked = []
    for at, (a, b) in enumerate(options):
        score = similarity(ours[a], theirs[b]) if by_value else 0.0
        if score > SIMILAR or by_order:
            rank = -round(score, 6) * (score > SIMILAR), ours[a].shape != theirs[b].shape, at
            ranked.append((rank, a, b))
    links: Links = {}
    for _, a, b in sorted(ranked):
        if b not in links and a not in links.values():
            links[b] = a
    return links
