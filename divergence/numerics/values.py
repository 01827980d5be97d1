"""Small facts about one value: its tensors, its size and its magnitude."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from divergence.numerics.dtypes import Array, is_float, widen

CHUNK = 1 << 16  # small enough that the temporaries stay in the processor's cache
_MASK = -9e3  # attention masks run from -1e4 to the type's lowest value


def arrays(value: object) -> list[Array]:
    """Return the tensors in a value, which may be a sequence or an empty optional."""
    if isinstance(value, list | tuple):
        return [array for item in value for array in arrays(item)]
    return [value] if isinstance(value, np.ndarray) else []


def size_of(value: object) -> int:
    return sum(array.nbytes for array in arrays(value))


def shaped_like(value: Any, model: Any) -> Any:
    """Reshape a tensor as `model`, an array or a fingerprint, if both have as many elements."""
    fits = isinstance(value, np.ndarray) and value.size == getattr(model, "size", None)
    return value.reshape(model.shape) if fits else value


def peak(value: Any) -> float:
    """Return a tensor's largest finite magnitude."""
    if not is_float(value):
        return 0.0
    sizes = np.abs(widen(value))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def scale_of(values: Array) -> float:
    """Return the rms of the finite values, leaving out a mask's huge negative ones."""
    flat = values.reshape(-1)
    if not flat.size:
        return 0.0
    with np.errstate(all="ignore"):
        squares, lowest = 0.0, 0.0
        for start in range(0, flat.size, CHUNK):
            part = _real(flat[start : start + CHUNK])
            squares += float(np.einsum("i,i->", part, part))
            lowest = min(lowest, float(part.min()))
        if 1e-30 < squares < math.inf and lowest > _MASK:
            return math.sqrt(squares / flat.size)
        finite = _real(flat)
        finite = finite[np.isfinite(finite)]
        rest = _rms(finite[finite > _MASK])
        masked = finite[finite <= _MASK]
        is_mask = masked.size and (masked.max() < -1e30 or 0 < 100 * rest < -masked.max())
        return rest if is_mask else _rms(finite)


def _real(values: Array) -> Array:
    return np.abs(values) if values.dtype.kind == "c" else widen(values)


def _rms(values: Array) -> float:
    top = float(np.abs(values).max()) if values.size else 0.0
    return top * math.sqrt(float(np.mean(np.square(values / top)))) if top else 0.0
