"""Element types: their families and their precision."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]


@cache
def family(dtype: np.dtype[Any]) -> str:
    """Return "float", "int", "bool" or "text". Complex numbers count as floats."""
    if dtype.kind == "c" or "float" in dtype.name:
        return "float"
    if "int" in dtype.name:
        return "int"
    return "bool" if dtype.kind == "b" else "text"


def is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and family(value.dtype) == "float"


@cache
def epsilon(dtype: np.dtype[Any]) -> float:
    """Return the gap between 1 and the next value, or 0 for an exact type."""
    return float(ml_dtypes.finfo(dtype).eps) if family(dtype) == "float" else 0.0


def as_wide(array: Array) -> Array:
    """Return the values in a type that numpy does fast arithmetic on."""
    if array.dtype in (np.float32, np.float64, np.complex64, np.complex128):
        return array
    return array.astype(np.float32 if family(array.dtype) == "float" else np.float64)


def is_whole(array: Array) -> Array:
    """Tell which elements are whole numbers. `% 1` would take longer than most ops do."""
    real = as_wide(array).real
    return np.asarray(np.isfinite(real) & (real == np.rint(real)))


def as_real_pairs(array: Array) -> Array:
    """Return complex values as exporters write them: with a last axis of real and imaginary."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def as_text(array: Array) -> Array:
    """Return strings as Python's own, whether they are held as bytes or in a fixed width."""
    texts = [each.decode() if isinstance(each, bytes) else str(each) for each in array.flat]
    return np.array(texts, object).reshape(array.shape)


def largest(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)
