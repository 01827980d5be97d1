"""Which positions of a made-up input are real, and which elements of an output those give."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import permutations
from typing import Any

import numpy as np

from divergence.explore.recipe import Padding
from divergence.numerics.dtypes import Array


def kept_positions(own: Array, rows: int, length: int, padding: Padding) -> Array:
    """Return a mask of that many rows and positions. `own` is the example's."""
    is_left = np.full(rows, padding == "left")
    if padding == "own":
        own = own[np.sort(np.arange(rows) % len(own))]  # sorted lengths stay sorted
        lengths, is_left = np.ceil(own.sum(axis=1) * length / own.shape[1]), ~own[:, 0]
    elif padding == "none":
        lengths = np.full(rows, length)
    else:  # a batch is padded to its longest row, or else to a fixed length
        longest = 2 / 3 if rows == 1 or padding == "every row" else 1
        lengths = np.floor(np.linspace(longest, longest / 2, rows) * length).clip(1)
    kept = np.arange(length) < lengths[:, None]
    return np.asarray(np.where(is_left[:, None], kept[:, ::-1], kept))


def real_elements(output: Any, kept: Sequence[Array]) -> Array | None:
    """Return a mask over an output's leading axes without the padded positions, if it has any.

    Only its size tells which axis holds the positions, so every axis that might is masked.
    """
    shape = getattr(output, "shape", ())
    masks = [mask for each in kept for mask in _laid_over(each, shape)]
    if not masks:
        masks = [mask for each in kept for mask in _laid_over(each[:, : _longest(each)], shape)]
    return all_of(masks, shape) if masks else None


def padded_like(expected: Any, actual: Any, kept: Sequence[Array]) -> Any:
    """Return `actual` in the shape of `expected`, if one of them just ends at the longest row.

    The result of a packed sequence does so in PyTorch, and has the input's length in ONNX.
    """
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        return actual
    if expected.shape == actual.shape or expected.ndim != actual.ndim:
        return actual
    sizes = list(zip(expected.shape, actual.shape, strict=True))
    ends = [{_longest(each), each.shape[1]} for each in kept]
    if any(ours != theirs and {ours, theirs} not in ends for ours, theirs in sizes):
        return actual
    shared, fitted = tuple(slice(min(pair)) for pair in sizes), expected.astype(actual.dtype)
    fitted[shared] = actual[shared]
    return fitted


def _longest(kept: Array) -> int:
    """Return the length up to the last position that any row keeps."""
    return int(np.nonzero(kept)[1].max(initial=0)) + 1


def all_of(masks: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Return what all masks keep. Each lies over some leading axes of that shape."""
    rank = max(mask.ndim for mask in masks)
    aligned = [mask.reshape(mask.shape + (1,) * (rank - mask.ndim)) for mask in masks]
    return np.broadcast_to(reduce(np.logical_and, aligned), shape[:rank])


def _laid_over(kept: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """Yield a mask reshaped for each way in which it could cover an output's axes."""
    rows, length = kept.shape
    for at, size in enumerate(shape):
        if size == kept.size:  # one row, or all of them flattened
            yield kept.reshape((1,) * at + (size,))
    for row_axis, length_axis in permutations(range(len(shape)), 2):
        if rows > 1 and row_axis < 2 and (shape[row_axis], shape[length_axis]) == (rows, length):
            laid = [1] * (max(row_axis, length_axis) + 1)
            laid[row_axis], laid[length_axis] = rows, length
            yield (kept if row_axis < length_axis else kept.T).reshape(laid)
