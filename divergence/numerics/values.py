"""Small facts about one value: its tensors, its size and its magnitude."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from divergence.numerics.blocks import blocks_of, flat_block, for_each
from divergence.numerics.dtypes import Array, as_wide, is_float
from divergence.numerics.handle import Handle, is_tensor, on_host
from divergence.numerics.structure import tensor_pairs

FILL = 9e3  # masks and fills run from 1e4 to the type's largest value, with either sign
_HUGE = 1e30  # no data is this large
_APART = 100  # a fill is this many times the rms of the data beside it
_SAME = 1.01  # a fill has one value, but for what was added to it
_FEWEST_DISTINCT = 8  # values; fewer may end in zeros by chance
_MOST_DECIMALS = 6
_MOST_STEPS = 1e6  # of the last decimal; float32 holds no more


def handles(value: object) -> list[Array | Handle]:
    """Return the tensors in a value, which may be a sequence, a map or an empty optional."""
    if isinstance(value, dict):
        return [pair.expected for pair in tensor_pairs(value, value)]
    if isinstance(value, list | tuple):
        return [each for item in value for each in handles(item)]
    return [value] if isinstance(value, np.ndarray | Handle) else []


def arrays(value: object) -> list[Array]:
    """Return the tensors in a value, on the host."""
    return list(map(on_host, handles(value)))


def size_of(value: object) -> int:
    return sum(each.nbytes for each in handles(value))


def shaped_like(value: Any, model: Any) -> Any:
    """Reshape a tensor as `model`, an array or a fingerprint, if both have as many elements."""
    fits = is_tensor(value) and value.size == getattr(model, "size", None)
    return value.reshape(model.shape) if fits else value


def peak(value: Any) -> float:
    """Return a tensor's largest finite magnitude."""
    if not is_float(value):
        return 0.0
    sizes = np.abs(as_wide(value))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def scale_of(values: Array) -> float:
    """Return the rms of the finite values, leaving out a mask's or a fill's huge ones."""
    squares = for_each(lambda block: plain_squares(flat_block(values, block)), blocks_of(values))
    return scale_from(squares, values)


def plain_squares(vector: Array) -> float | None:
    """Return the sum of squares, or None if a value may be a fill or is not finite."""
    real = _real(vector)
    squares = float(np.einsum("i,i->", real, real))
    is_plain = squares < FILL**2 or max(-float(real.min()), float(real.max())) < FILL
    return squares if is_plain and squares < math.inf else None


def scale_from(squares: Sequence[float | None], values: Array) -> float:
    """Return `scale_of(values)`, given the `plain_squares` of each of its blocks."""
    total = sum(math.inf if each is None else each for each in squares)
    if 1 / _HUGE < total < math.inf:
        return math.sqrt(total / values.size)
    with np.errstate(all="ignore"):
        real = _real(values.reshape(-1))
        return _rms(_without_fills(real[np.isfinite(real)])) if real.any() else 0.0


def _without_fills(values: Array) -> Array:
    """Drop the huge constants of masks and fills, but keep huge values that are real data."""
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
