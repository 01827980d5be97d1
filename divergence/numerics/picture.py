"""Small summaries of where and how much two tensors differ, for a report to draw."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from divergence.numerics.compare import errors
from divergence.numerics.dtypes import Array, as_wide, family

DECADES = range(-8, 1)
_CELLS = 32
_MOST = 1 << 20
_CHANNELS = (1, 3, 4)
_SMALLEST_IMAGE = 16  # pixels


@dataclass(frozen=True)
class Picture:
    """Where and how much a suspect's result differs, as the HTML report draws it.

    Attributes:
        shape: The result's shape.
        histogram: How many errors lie below each power of ten from 1e-8 to 1, and then the rest.
        heat: The worst error in each cell of a grid over the last two axes.
        sampled: Whether both come from evenly spaced slices, as they do past a million elements.
        images: Both sides' values as small PNG files in base64, if they are images.
    """

    shape: tuple[int, ...]
    histogram: tuple[int, ...]
    heat: tuple[tuple[float, ...], ...]
    sampled: bool
    images: tuple[str, ...] = ()


def picture(expected: Any, actual: Any) -> Picture | None:
    comparable = isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)
    if not comparable or expected.shape != actual.shape or not expected.size:
        return None
    plane = ([1, 1] + [extent for extent in expected.shape if extent > 1])[-2:]
    left, right = expected.reshape(-1, *plane), actual.reshape(-1, *plane)
    step = -(-expected.size // _MOST)
    measure = errors(left[::step], right[::step])
    below = [int(np.count_nonzero(measure < 10.0**decade)) for decade in DECADES]
    counts = np.diff([0, *below, measure.size])
    heat = _pool(_pool(measure.max(axis=0), 0), 1)
    rows = tuple(tuple(float(f"{cell:.2g}") for cell in row) for row in heat)
    return Picture(expected.shape, tuple(map(int, counts)), rows, step > 1 and len(left) > 1)


def is_image(value: Array) -> bool:
    """Tell whether a value may be pixels. Three axes with no colour are likelier a sequence."""
    holds_pixels = family(value.dtype) == "float" or value.dtype.name == "uint8"
    if not holds_pixels or value.dtype.kind == "c" or value.ndim not in (3, 4) or not value.size:
        return False
    channels = _CHANNELS if value.ndim == 4 else (3,)
    return value.shape[-3] in channels or value.shape[-1] in channels


def is_colour_image(value: Array) -> bool:
    """Tell whether a value inside a model may be an image, where few channels alone say little."""
    if not is_image(value) or value.ndim != 4:
        return False
    _, channels, height, width = as_planes(value).shape
    return bool(channels == 3 and min(height, width) >= _SMALLEST_IMAGE)


def as_planes(images: Array) -> Array:
    """Return images as a batch, with their channels first."""
    batch = images if images.ndim == 4 else images[None]
    is_last = batch.shape[-1] in _CHANNELS and batch.shape[1] not in _CHANNELS
    return np.moveaxis(batch, -1, 1) if is_last else batch


def most_unlike(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Return the two images, one of each batch, that differ most. They are float32."""
    ours, theirs = (as_wide(as_planes(each)).astype(np.float32) for each in (expected, actual))
    at = 0
    if ours.shape == theirs.shape:
        at = int(np.abs(ours - theirs).mean((1, 2, 3)).argmax())
    return ours[at], theirs[at]


def _pool(grid: Array, axis: int) -> Array:
    extent = grid.shape[axis]
    starts = np.linspace(0, extent, min(extent, _CELLS), endpoint=False).astype(int)
    return np.maximum.reduceat(grid, starts, axis=axis)
