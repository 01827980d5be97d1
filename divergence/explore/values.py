"""Changes one array's size or values. Everything that is drawn is seeded."""

from collections.abc import Collection, Iterable
from functools import reduce
from typing import Any

import numpy as np

from divergence.explore.recipe import Edit
from divergence.numerics.dtypes import Array, as_wide, family, is_whole

_COORDINATES = 7  # along a last axis, at most


def is_real_float(value: Array) -> bool:
    return family(value.dtype) == "float" and value.dtype.kind != "c"


def is_constant(value: Array) -> bool:
    return bool((value == value.flat[0]).all()) if value.size else True


def nearest(old: int, new: int) -> Array:
    """Return the old position of each new one. The order stays, as that of sorted rows must."""
    return np.arange(new) * old // new


def stretched(value: Array, shape: tuple[int, ...]) -> Array:
    for at, size in enumerate(shape):
        value = value.take(nearest(value.shape[at], size), at)
    return value


def resized(value: Array, shape: tuple[int, ...], dynamic: Collection[int]) -> Array:
    """Cut or repeat an input's own values, so that ids stay valid.

    Each repeat is also rolled along another `dynamic` axis: equal rows would hide an op that mixes
    them up, and would provoke ties.
    """
    if shape == value.shape:
        return value
    if not value.size:
        drawn = np.random.default_rng(0).standard_normal(shape)
        return (drawn if is_real_float(value) else np.zeros(shape)).astype(value.dtype)
    value = value[tuple(slice(size) for size in shape)].copy()
    for at, size in enumerate(shape):
        if size > value.shape[at]:
            value = _grown(value, at, size, max(set(dynamic) - {at}, default=None))
    return value


def _grown(value: Array, at: int, size: int, other_axis: int | None) -> Array:
    are_measures = is_real_float(value) and not is_whole(value).all()  # whole numbers may be ids
    middle = np.median(as_wide(value)) if are_measures else None
    copies = [value]
    for turn in range(1, -(-size // value.shape[at])):
        moved = value if other_axis is None else np.roll(value, turn, other_axis)
        copies.append(moved if middle is None else _jittered(moved, middle, turn))
    return np.concatenate(copies, at).take(range(size), at)


def _jittered(value: Array, middle: Any, seed: int) -> Array:
    """Move each float a little towards the median. A box's corners keep their order."""
    wide, are_coordinates = as_wide(value), value.ndim > 1 and value.shape[-1] <= _COORDINATES
    shape = (*value.shape[:-1], 1) if are_coordinates else value.shape
    shares = np.asarray(np.random.default_rng(seed).uniform(0, 0.4, shape), wide.dtype)
    moved = wide + shares * (middle - wide)
    return np.asarray(np.where(np.isfinite(moved), moved, wide)).astype(value.dtype)


def refilled(value: Array, kept: Array) -> Array:
    """Return an input with other values of its own at the positions that a mask drops."""
    if value.shape[:2] != kept.shape:
        return value
    return np.where(kept.reshape(kept.shape + (1,) * (value.ndim - 2)), value, _drawn(value, 1))


def unpadded(value: Array, kept: Array) -> Array:
    """Fill each row of an input with its own real positions, over and over."""
    rows = [row[real] for row, real in zip(value, kept, strict=True)]
    return np.stack([row.take(range(kept.shape[1]), 0, mode="wrap") for row in rows])


def edited(value: Array, edits: Iterable[Edit]) -> Array:
    return reduce(_with_edit, edits, value)


def _with_edit(value: Array, edit: Edit) -> Array:
    made = value.copy()
    if edit.kind == "scale":
        made = as_wide(value) * edit.amount
    elif edit.kind == "shift":
        made = as_wide(value) + edit.amount
    elif edit.kind == "draw":
        made = _drawn(value, int(edit.amount))
    elif edit.kind == "put":
        made.flat[-1] = edit.amount
    elif edit.kind == "fill":
        made[...] = edit.amount
    elif edit.kind == "remove":
        others = value[value != edit.amount]
        made[value == edit.amount] = others[0] if others.size else edit.amount + 1
    else:
        made = ~value
    return np.asarray(made).astype(value.dtype)


def _drawn(value: Array, seed: int) -> Array:
    """Draw values within an input's own range. A constant has none, and gets 0 to 1."""
    generator = np.random.default_rng(seed)
    if family(value.dtype) == "int":
        drawn = generator.integers(value.min(), value.max(), value.shape, endpoint=True)
    elif is_real_float(value) and is_constant(value):
        drawn = generator.random(value.shape)
    else:
        drawn = generator.choice(value.ravel(), value.shape)
    return np.asarray(drawn).astype(value.dtype)
