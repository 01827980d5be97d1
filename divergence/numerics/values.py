"""Small facts about one value: its tensors, its size and its magnitude."""

import math
from typing import Any

import numpy as np

from divergence.numerics.dtypes import Array, as_wide, is_float
from divergence.numerics.structure import tensor_pairs

CHUNK = 1 << 16  # small enough that the temporaries stay in the processor's cache
FILL = 9e3  # masks and fills run from 1e4 to the type's largest value, with either sign
_HUGE = 1e30  # no data is this large
_APART = 100  # a fill is this many times the rms of the data beside it
_SAME = 1.01  # a fill has one value, but for what was added to it
_FEWEST_DISTINCT = 8  # values; fewer may end in zeros by chance
_MOST_DECIMALS = 6
_MOST_STEPS = 1e6  # of the last decimal; float32 holds no more


def arrays(value: object) -> list[Array]:
    """Return the tensors in a value, which may be a sequence, a map or an empty optional."""
    if isinstance(value, dict):
        return [pair.expected for pair in tensor_pairs(value, value)]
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
    sizes = np.abs(as_wide(value))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def scale_of(values: Array) -> float:
    """Return the rms of the finite values, leaving out a mask's or a fill's huge ones."""
    flat = values.reshape(-1)
    if not flat.size:
        return 0.0
    with np.errstate(all="ignore"):
        squares, largest = 0.0, 0.0
        for start in range(0, flat.size, CHUNK):
            part = _real(flat[start : start + CHUNK])
            more = float(np.einsum("i,i->", part, part))
            squares += more
            if more >= FILL**2:  # else no value in it can be that large
                largest = max(largest, -float(part.min()), float(part.max()))
        if 1 / _HUGE < squares < math.inf and largest < FILL:
            return math.sqrt(squares / flat.size)
        finite = _real(flat)
        return _rms(_without_fills(finite[np.isfinite(finite)]))


def _without_fills(values: Array) -> Array:
    rest = _rms(values[np.abs(values) < FILL])
    for sign in (-1, 1):
        is_large = sign * values >= FILL
        if is_large.any():
            least, most = (float(f(sign * values[is_large])) for f in (np.min, np.max))
            # Trained models have a few huge activations too, which are data. Masks add up.
            is_uniform = sign < 0 or (most <= _SAME * least and is_large.sum() > 1)
            if least > _HUGE or (is_uniform and 0 < _APART * rest < least):
                values = values[~is_large]
    return values


def _real(values: Array) -> Array:
    return np.abs(values) if values.dtype.kind == "c" else as_wide(values)


def _rms(values: Array) -> float:
    top = float(np.abs(values).max()) if values.size else 0.0
    return top * math.sqrt(float(np.mean(np.square(values / top)))) if top else 0.0


def decimals(value: Any) -> int | None:
    """Return how many decimals a float tensor was rounded to, if it plainly was."""
    if not is_float(value) or np.unique(value).size < _FEWEST_DISTINCT:
        return None
    wide = as_wide(value).astype(np.float64)
    for count in range(_MOST_DECIMALS + 1):
        if np.abs(wide).max() * 10**count > _MOST_STEPS:
            return None
        if np.abs(wide - wide.round(count)).max() < 0.05 * 10.0**-count:
            return count or None
    return None
