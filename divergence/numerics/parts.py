"""Gives each part of a tensor a scale of its own: scores beside pixel boxes, values beside a fill.

A part is a slice along one axis, or a group of values that are all far smaller than the rest.
Values on a large offset, such as pressures or coordinates, are judged on how much they vary.
"""

import math
from collections.abc import Iterator

import numpy as np

from divergence.numerics.blocks import blocks_of, for_each
from divergence.numerics.dtypes import Array, as_wide

_MARGIN = 4  # times a part's rms; so parts that are only somewhat smaller keep the whole's scale
_FEWEST = 4  # values that are not zero, for a slice's rms to mean something
# Kernels such as Sigmoid are right only to an ulp of 1, however small the result. With this scale,
# float32's tolerance is five of those.
_SMALLEST = 0.02
_APART = 16  # the ratio between two groups, with no value between them
_SHARE = 0.01  # of the values; fewer small ones are only the tail of the large ones
_SAMPLES = 4096
_OFFSET_SHARE = 1 / 8  # of an offset; with this scale, its own rounding is within any tolerance
_OFFSET_ELEMENTS = 1 << 20  # larger outputs are images or logits, and not worth the passes
OUTLIER = 100  # times the whole's scale; such a value is a fill, and sets no slice's scale


def part_scales(values: Array, whole: float) -> list[Array]:
    """Return scales that broadcast to the values; each element has the least of them.

    There are none if no part's is below `whole`, the scale of them all.
    """
    if whole <= _SMALLEST:
        return []
    scales = [*_of_slices(values, whole), *_of_groups(values)]
    return [within_bounds(each, whole) for each in scales if each.min() < whole]


def within_bounds(scales: Array, whole: float) -> Array:
    return np.minimum(np.maximum(scales, _SMALLEST), whole)


def sliced_axes(shape: tuple[int, ...]) -> list[int]:
    """Return the axes whose slices are large enough to be parts."""
    return [axis for axis, extent in enumerate(shape) if 1 < extent <= math.prod(shape) / _FEWEST]


def slice_scales(squares: Array, counts: Array, whole: float) -> Array:
    """Return each slice's scale, from the squares of its values over `whole`, and their count."""
    rms = whole * np.sqrt(squares / np.maximum(counts, 1))
    return np.where(counts >= _FEWEST, _MARGIN * rms, whole).astype(squares.dtype)


def _of_slices(values: Array, whole: float) -> Iterator[Array]:
    if not (axes := sliced_axes(values.shape)):
        return
    blocks = blocks_of(values)
    sums = for_each(lambda block: _slice_sums(values[block], whole, axes), blocks)
    for at, axis in enumerate(axes):
        totals = np.zeros((2, values.shape[axis]), sums[0][at].dtype)
        for block, each in zip(blocks, sums, strict=True):
            totals[:, block[axis]] += each[at]
        squares, counts = totals.reshape(2, -1, *[1] * (values.ndim - 1 - axis))
        yield slice_scales(squares, counts, whole)


def _slice_sums(block: Array, whole: float, axes: list[int]) -> list[Array]:
    """Return, for each axis, its slices' sums of squares and how many values are in them."""
    sizes = np.abs(as_wide(block))
    sizes /= whole
    counted = None
    if not (sizes.min() > 0 and sizes.max() < OUTLIER):
        counted = (sizes > 0) & (sizes < OUTLIER)
        sizes = np.where(counted, sizes, 0)
    sizes *= sizes
    found = []
    for axis in axes:
        others = tuple(each for each in range(block.ndim) if each != axis)
        squares = sizes.sum(others)
        if counted is None:
            counts = np.full_like(squares, block.size // block.shape[axis])
        else:
            counts = counted.sum(others, dtype=squares.dtype)
        found.append(np.stack([squares, counts]))
    return found


def group_positions(size: int) -> Array:
    """Return the flat positions of the sample in which groups are looked for."""
    if size <= _SAMPLES:
        return np.arange(size)
    return np.random.default_rng(0).integers(0, size, _SAMPLES)


def groups_in(picked: Array) -> Iterator[tuple[float, float]]:
    """Yield the scale of each group of small values in a sample, and a size just above them."""
    sample = np.abs(as_wide(picked))
    sample = np.sort(sample[(sample > 0) & np.isfinite(sample)]).astype(np.float64)
    for last in np.flatnonzero(sample[1:] >= _APART * np.maximum(sample[:-1], _SMALLEST / _MARGIN)):
        if last + 1 >= _SHARE * sample.size:
            yield _MARGIN * np.sqrt(np.mean(sample[: last + 1] ** 2)), sample[last] * _APART**0.5


def _of_groups(values: Array) -> Iterator[Array]:
    """Yield, for each group of small values, its scale at those values and infinity elsewhere."""
    for scale, edge in groups_in(values.flat[group_positions(values.size)]):
        sizes = np.abs(as_wide(values))
        yield np.where(sizes < edge, scale, np.inf).astype(sizes.dtype)


def offset_axes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the axes to average over in search of an offset: of the whole, and of each slice."""
    if not _FEWEST <= math.prod(shape) <= _OFFSET_ELEMENTS:
        return []
    axes = set(range(len(shape)))
    return [tuple(axes), *(tuple(axes - {axis}) for axis in sliced_axes(shape))]


def offsets_from(mean: Array, deviation: Array, whole: float) -> tuple[Array, Array] | None:
    """Return each slice's offset and its scale around that offset; None if no offset is large."""
    is_offset = _MARGIN**2 * deviation < np.abs(mean)
    if not is_offset.any():
        return None
    least = np.maximum(_OFFSET_SHARE * np.abs(mean), min(_SMALLEST, whole))
    scale = np.maximum(_MARGIN * deviation, least)
    return np.where(is_offset, mean, 0), np.where(is_offset, scale, whole)


def offsets(values: Array, whole: float) -> tuple[Array, Array] | None:
    """Return the offsets and scales along the first axes that have any."""
    for others in offset_axes(values.shape) if values.dtype.kind != "c" else ():
        wide = as_wide(values)
        mean = wide.mean(others, keepdims=True)
        deviation = np.sqrt(np.square(wide - mean).mean(others, keepdims=True))
        if found := offsets_from(mean, deviation, whole):
            return found
    return None
