"""Fits a scale and an offset between two arrays: one for all, or one for each channel."""

from dataclasses import dataclass

import numpy as np

from divergence.numerics.dtypes import Array, family
from divergence.numerics.tolerances import tolerance_of
from divergence.processing.words import one_or_each

_FEWEST_DISTINCT = 3  # values; a line goes through any two
_MOST_CHANNELS = 256
_WIDE_RANGE = 20  # of integers; within less, a line fits many by chance


@dataclass(frozen=True)
class Scaling:
    """`theirs = scale * ours + offset` for each row, with an rms error of `residual`."""

    scale: Array
    offset: Array
    residual: Array

    @property
    def has_scale(self) -> bool:
        return not np.allclose(self.scale, 1, rtol=0, atol=1e-5)

    @property
    def has_offset(self) -> bool:
        return bool(self.offset.any())

    def __str__(self) -> str:
        parts = [f"a scale of {one_or_each(self.scale)}"] if self.has_scale else []
        if self.has_offset:
            parts.append(f"an offset of {one_or_each(self.offset)}")
        return " and ".join(parts) or "a scale of 1"


def fit(ours: Array, theirs: Array) -> Scaling:
    """Fit each row of two matrices by least squares. An offset within the noise is 0."""
    x, y = ours.astype(np.float64), theirs.astype(np.float64)
    x_mean, y_mean = x.mean(1), y.mean(1)
    x -= x_mean[:, None]
    y -= y_mean[:, None]
    spread = np.einsum("ij,ij->i", x, x)
    scale = np.divide(np.einsum("ij,ij->i", x, y), spread, np.ones(len(x)), where=spread > 0)
    residual = np.sqrt(np.mean(np.square(y - scale[:, None] * x), 1))
    offset = y_mean - scale * x_mean
    noise = residual + 1e-6 * (np.abs(y_mean) + y.std(1))
    return Scaling(scale, np.where(np.abs(offset) <= noise, 0.0, offset), residual)


def exact_scaling(
    ours: Array, theirs: Array, tolerance: float = 0.0
) -> tuple[Scaling, int | None] | None:
    """Return a scaling that gives `theirs` to rounding, and the axis along which it varies."""
    are_numbers = {family(ours.dtype), family(theirs.dtype)} <= {"float", "int"}
    if ours.shape != theirs.shape or not are_numbers or "c" in ours.dtype.kind + theirs.dtype.kind:
        return None
    axes = [at for at, size in enumerate(ours.shape) if 1 < size <= _MOST_CHANNELS]
    for axis in (None, *sorted(axes, key=ours.shape.__getitem__)):
        x, y = _rows(ours, axis), _rows(theirs, axis)
        if not _can_tell(x, needs=_FEWEST_DISTINCT + (axis is not None)):
            continue
        if (_is_constant(y) & ~_is_constant(x)).any():  # a scale of zero fits any values
            continue
        found = fit(x, y)
        gap = np.sqrt(np.mean(np.square(y.astype(np.float64) - x)))
        relative = max(tolerance, tolerance_of(ours, theirs)) / 4
        rounding = relative * np.abs(y).max(1).astype(np.float64) + 1e-9
        if family(theirs.dtype) == "int" and (found.residual > rounding).any():
            found = _through_whole_numbers(x, y)
            rounding = np.where(
                np.ptp(y, axis=1) >= _WIDE_RANGE, 0.5 * (1 + np.abs(found.scale)), 0
            )
        is_exact = (found.residual <= np.minimum(rounding, gap / 30)).all()
        if is_exact and found.scale.all() and (found.has_scale or found.has_offset):
            return found, axis
    return None


def _through_whole_numbers(ours: Array, theirs: Array) -> Scaling:
    """Fit a scale alone to values that were cut to integers, as the corners of boxes are."""
    x, y = ours.astype(np.float64), theirs.astype(np.float64)
    scale = (x * y).sum(1) / np.maximum((x * x).sum(1), 1e-30)
    residual = np.sqrt(np.mean(np.square(y - scale[:, None] * x), 1))
    return Scaling(np.array([float(f"{each:.2g}") for each in scale]), 0 * scale, residual)


def _rows(value: Array, axis: int | None) -> Array:
    if axis is None:
        return value.reshape(1, -1)
    return np.moveaxis(value, axis, 0).reshape(value.shape[axis], -1)


def _is_constant(rows: Array) -> Array:
    return np.asarray((rows == rows[:, :1]).all(1))


def _can_tell(rows: Array, *, needs: int) -> bool:
    """Tell whether a fit would show anything: most rows have enough distinct, finite values."""
    if not rows.size or not np.isfinite(rows.astype(np.float64)).all():
        return False
    step = max(1, rows.shape[1] // 4096)
    varied = sum(np.unique(row[::step]).size >= needs for row in rows)
    return bool(2 * varied > len(rows))
