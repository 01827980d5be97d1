"""Finds which part of one picture another shows, to a fraction of a pixel.

Usual crops are tried on thumbnails. The best are refined by Gauss-Newton steps on ever larger
versions. Only the correlation counts, so a scale or an offset of the values does not matter.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

from divergence.numerics.dtypes import Array
from divergence.processing.pictures.filters import with_pillow

_LEVELS = (24, 64, 160)  # pixels along the longer side of the picture that is located
_ZOOMS = (1.0, 0.94, 0.875, 0.8, 0.7, 0.6, 0.5)
_STARTS, _STEPS = 2, 8
_LEAST_OVERLAP = 0.4  # of the located picture, that must lie within the other
SMALLEST = 12  # pixels along each side; a smaller picture fits anywhere


class Box(NamedTuple):
    """A rectangle, in fractions of a picture's width and height. It may reach past the edges."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top


WHOLE = Box(0.0, 0.0, 1.0, 1.0)


class Located(NamedTuple):
    box: Box
    correlation: float


class Level:
    """Two pictures at one resolution."""

    def __init__(self, source: Array, target: Array, pixels: int) -> None:
        self.target = _shrunk(target, pixels)
        self._source = _shrunk(source, 3 * max(self.target.shape))

    def view(self, box: Box) -> tuple[Array, Array]:
        """Return the source resampled in a box, and a mask of the pixels inside the source."""
        rows, has_row = _weights(box.top, box.bottom, len(self.target), len(self._source))
        columns, has_column = _weights(
            box.left, box.right, self.target.shape[1], self._source.shape[1]
        )
        return rows @ self._source @ columns.T, np.outer(has_row, has_column)

    def correlation(self, box: Box) -> float:
        if min(box.width, box.height) < 0.05:
            return 0.0
        view, inside = self.view(box)
        if inside.mean() < _LEAST_OVERLAP:
            return 0.0
        return correlation(view[inside], self.target[inside])

    def refined(self, box: Box) -> Located:
        best = Located(box, self.correlation(box))
        for _ in range(_STEPS if best.correlation else 0):
            step = self._step(best.box)
            tried = [Box(*(np.add(best.box, step * part))) for part in (1.0, 0.4)]
            found = max((Located(each, self.correlation(each)) for each in tried), key=_quality)
            if found.correlation <= best.correlation:
                break
            best = found
            if np.abs(step).max() * max(self.target.shape) < 0.01:
                break
        return best

    def _step(self, box: Box) -> Array:
        view, inside = self.view(box)
        nudge = 0.25 / max(self.target.shape)
        slopes = []
        for move in nudge * np.eye(4):
            ahead, behind = self.view(Box(*(box + move)))[0], self.view(Box(*(box - move)))[0]
            slopes.append((ahead - behind)[inside] / (2 * nudge))
        terms = np.stack([*slopes, view[inside], np.ones_like(slopes[0])]).astype(np.float64)
        solution = np.linalg.lstsq(terms @ terms.T, terms @ self.target[inside], rcond=None)[0]
        return np.asarray(solution[:4] / solution[4] if solution[4] else np.zeros(4))


def locate(source: Array, target: Array, *, roughly: bool = False) -> Located:
    """Return the box of `source` that `target` shows. Both are single channels."""
    source = _shrunk(source, 3 * _LEVELS[-1])
    first = Level(source, target, _LEVELS[0])
    starts = sorted(_usual_boxes(source, target), key=first.correlation)[-_STARTS:]
    best = max(map(first.refined, starts), key=_quality)
    for coarser, pixels in zip(_LEVELS, () if roughly else _LEVELS[1:], strict=False):
        if max(target.shape) > coarser:
            best = Level(source, target, pixels).refined(best.box)
    return best


def content_of(planes: Array) -> tuple[slice, slice]:
    """Return the rows and columns within any bars of one colour at a picture's edges."""
    found = []
    for lines in (planes.transpose(1, 0, 2), planes.transpose(2, 0, 1)):
        is_flat = (lines == lines[:, :, :1]).all((1, 2))
        varied = np.flatnonzero(~is_flat)
        has_content = len(varied) and varied[-1] - varied[0] >= SMALLEST
        found.append(
            slice(int(varied[0]), int(varied[-1]) + 1) if has_content else slice(0, len(lines))
        )
    return found[0], found[1]


def correlation(one: Array, other: Array) -> float:
    a, b = (each.ravel() - each.mean(dtype=np.float64) for each in (one, other))
    norm = np.sqrt(float(np.vdot(a, a)) * float(np.vdot(b, b)))
    return float(np.vdot(a, b) / norm) if norm > 0 else 0.0


def _quality(located: Located) -> float:
    return located.correlation


def _usual_boxes(source: Array, target: Array) -> Iterator[Box]:
    """Yield the whole picture, and crops from its middle, its edges and its corners."""
    aspect = (target.shape[1] / target.shape[0]) / (source.shape[1] / source.shape[0])
    shapes = {(1.0, 1.0), (min(aspect, 1.0), min(1 / aspect, 1.0))}
    if abs(aspect - 1) < 0.01:  # one of the two may have been stretched
        shapes |= {(0.75, 1.0), (1.0, 0.75), (0.6, 1.0), (1.0, 0.6)}
    boxes: dict[Box, None] = {}
    for (width, height), zoom in product(sorted(shapes), _ZOOMS):
        for across, down in product((0.5, 0.0, 1.0), repeat=2) if zoom > 0.8 else [(0.5, 0.5)]:
            left, top = across * (1 - width * zoom), down * (1 - height * zoom)
            boxes[Box(left, top, left + width * zoom, top + height * zoom)] = None
    yield from boxes


def _shrunk(plane: Array, longest: int) -> Array:
    factor = longest / max(plane.shape)
    if factor < 1:
        width, height = (
            max(round(size * factor), min(size, SMALLEST)) for size in plane.shape[::-1]
        )
        plane = plane if plane.dtype == np.uint8 else plane.astype(np.float32)
        plane = with_pillow(Image.Resampling.BILINEAR, plane, (width, height))
    return plane.astype(np.float32)


def _weights(start: float, stop: float, count: int, size: int) -> tuple[Array, Array]:
    """Return the matrix of a triangle filter along one axis, and which results are inside."""
    step = (stop - start) * size / count
    centres = (start * size + (np.arange(count) + 0.5) * step).astype(np.float32)
    distances = np.abs(np.clip(centres, 0.5, size - 0.5)[:, None] - np.arange(0.5, size, dtype="f"))
    weights = np.maximum(1 - distances / np.float32(max(step, 1)), 0)
    return weights / weights.sum(1, keepdims=True), (centres >= 0) & (centres <= size)
