"""The measure of `numerics.compare`, worked out by torch on the device that has the tensors.

It handles tensors that clearly agree, which are nearly all, and differing ones without huge fill
values. Unclear cases are left to the host.
"""

import math
from functools import reduce

import numpy as np
import torch

from divergence.numerics import parts
from divergence.numerics.gaps import Gaps, index_of
from divergence.numerics.values import FILL
from divergence.pytorch.tensors import to_numpy

_USUAL_SCALES = 1e-12, 1e12  # beyond these, a sum of squares may leave float32's range


def measure(
    expected: torch.Tensor, actual: torch.Tensor, tolerance: float, *, by_parts: bool
) -> list[Gaps] | None:
    """Return the gaps on the whole tensor's scale, then on its parts' scales; None if unsure."""
    if not expected.is_floating_point():
        is_equal = expected.dtype == actual.dtype and torch.equal(expected, actual)
        return [Gaps()] if is_equal else None
    wide = torch.float64 if torch.float64 in (expected.dtype, actual.dtype) else torch.float32
    left, right = expected.to(wide), actual.to(wide)
    sizes, gap = left.abs(), (left - right).abs_()
    worst, largest = torch.stack([gap.max(), sizes.max()]).tolist()
    if not worst:
        return [Gaps(at=(0,) * left.ndim)]
    is_plain = largest < FILL and math.isfinite(worst)
    if is_plain:
        scale = _rms(sizes, sizes.numel())
    else:
        gap.masked_fill_((left == right) | (left.isnan() & right.isnan()), 0)
        sizes.nan_to_num_(nan=math.inf, posinf=math.inf)
        if not (worst := gap.max().item()):
            return [Gaps(at=(0,) * left.ndim)]
        unlike = (gap != 0) & ~(left.isfinite() & right.isfinite())
        if count := int(unlike.sum()):
            return [Gaps(math.inf, math.inf, math.inf, count, _peak(unlike.to(torch.uint8)))]
        # As if every large value were a fill. If one is data, the host's scale is only larger.
        is_data = sizes < FILL
        scale = _rms(sizes.where(is_data, 0), int(is_data.sum()))
    if not (math.isfinite(worst) and _USUAL_SCALES[0] < scale < _USUAL_SCALES[1]):
        return None
    found = [_on_scale(sizes, gap, worst, tolerance, scale)]
    if by_parts and (scales := _part_scales(sizes, scale)):
        found.append(_on_scale(sizes, gap, worst, tolerance, reduce(torch.minimum, scales)))
    if by_parts and (shifted := _offsets(left, scale)):
        offset, spread = shifted
        found.append(_on_scale((left - offset).abs_(), gap, worst, tolerance, spread))
    error = max(each.error for each in found)
    return found if error <= tolerance or (is_plain and error < math.inf) else None


def _rms(sizes: torch.Tensor, count: int) -> float:
    return math.sqrt(sizes.square().sum().item() / max(count, 1))


def _on_scale(
    sizes: torch.Tensor,
    gap: torch.Tensor,
    worst: float,
    tolerance: float,
    scale: float | torch.Tensor,
) -> Gaps:
    ratio = gap / (sizes + scale)
    error, squares = torch.stack([ratio.max(), (gap / scale).square_().sum()]).tolist()
    differing = int((ratio > tolerance).sum()) if error > tolerance else 0
    return Gaps(error, worst, squares, differing, _peak(ratio))


def _peak(values: torch.Tensor) -> tuple[int, ...]:
    return index_of(int(values.reshape(-1).argmax()), tuple(values.shape))


def _part_scales(sizes: torch.Tensor, whole: float) -> list[torch.Tensor]:
    """Return what `parts.part_scales` does. Only the slices' sums and a sample go to the host."""
    scales = []
    counted = (sizes > 0) & (sizes < parts.OUTLIER * whole)
    squares = (sizes / whole).where(counted, 0).square_()
    for axis in parts.sliced_axes(tuple(sizes.shape)):
        others = [each for each in range(sizes.ndim) if each != axis]
        sums, counts = (to_numpy(each.sum(others, keepdim=True)) for each in (squares, counted))
        of_slices = parts.within_bounds(parts.slice_scales(sums, counts, whole), whole)
        if of_slices.min() < np.float32(whole):
            scales.append(torch.from_numpy(of_slices).to(sizes))
    picked = torch.from_numpy(parts.group_positions(sizes.numel())).to(sizes.device)
    for scale, edge in parts.groups_in(to_numpy(sizes.reshape(-1)[picked])):
        bounded = float(parts.within_bounds(np.array(scale), whole))
        scales.append(torch.full_like(sizes, whole).masked_fill_(sizes < edge, bounded))
    return scales


def _offsets(values: torch.Tensor, whole: float) -> list[torch.Tensor]:
    """Return what `parts.offsets` does."""
    for others in parts.offset_axes(tuple(values.shape)):
        deviation, mean = map(to_numpy, torch.std_mean(values, others, correction=0, keepdim=True))
        if found := parts.offsets_from(mean, deviation, whole):
            return [torch.from_numpy(each).to(values) for each in found]
    return []
