"""Undoes how another program stored a value: flat, without its batch axis, or in another type."""

import math
from typing import Any

import numpy as np

from divergence.numerics.arithmetic import PRECISIONS, Precision, read_precision
from divergence.numerics.dtypes import Array, as_text, family


def in_shape(value: Array, shape: tuple[int, ...]) -> Array:
    """Reshape a value to `shape` if it has as many elements, and is flat or of another rank."""
    is_flat = sum(size > 1 for size in value.shape) <= 1
    has_other_axes = value.ndim != len(shape) or is_flat
    return value.reshape(shape) if has_other_axes and value.size == math.prod(shape) else value


def with_open_rows(value: Array, shape: tuple[int, ...]) -> Array | None:
    """Restore the missing axes of a value whose number of rows depends on the data.

    The rows lie along the first axis that gives a whole number of them, skipping a batch axis of
    size 1. Return None if no axis fits.
    """
    if value.ndim + 1 == len(shape) > 2 and shape[0] == 1:
        return value[None]
    for axis in range(int(len(shape) > 2 and shape[0] == 1), len(shape)):
        rest = math.prod(shape[axis + 1 :])
        if rest and not value.size % rest and math.prod(shape[:axis]) == 1:
            return value.reshape(*shape[:axis], value.size // rest, *shape[axis + 1 :])
    return None


def in_type(value: Array, dtype: np.dtype[Any]) -> Array:
    """Return a value in the model's type, if that is of its family or holds it exactly."""
    families = {family(value.dtype), family(dtype)}
    if "text" in families:
        return as_text(value) if len(families) == 1 else value
    with np.errstate(all="ignore"):
        converted = value.astype(dtype, copy=False)
        is_exact = len(families) == 1 or np.array_equal(converted.astype(value.dtype), value)
    return converted if is_exact else value


def narrowed_to(stored: np.dtype[Any], declared: np.dtype[Any] | None) -> Precision | None:
    """Return the 16-bit type that a wider float was stored in, if it was."""
    is_wide = declared is not None and family(declared) == "float" and declared.itemsize > 2
    return read_precision(stored.name) if is_wide and stored.name in PRECISIONS else None
