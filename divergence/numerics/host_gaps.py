"""Measures the gaps between two float tensors of one shape, in one pass where they agree.

The measure needs the whole tensor's scale, which is known only after the pass. So each block is
measured on its own scale, which gives bounds for its error on the whole tensor's scale. Only the
blocks that could then hold the worst element, or one past the tolerance, are read again.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from divergence.numerics.blocks import Block, blocks_of, flat_block, for_each, index_in_whole
from divergence.numerics.dtypes import Array, as_wide
from divergence.numerics.gaps import Gaps
from divergence.numerics.tolerances import SMALLEST_SCALE
from divergence.numerics.values import plain_squares, scale_from, scale_of

_SLACK = 1 + 1e-5  # for the rounding of a bound


class NonFiniteError(Exception):
    """The tensors differ in NaN or infinity, so no gap can be given."""


class _Seen(NamedTuple):
    """One block, on its own scale."""

    gaps: Gaps
    scale: float
    own_squares: float | None


def scale_for(expected: Array, actual: Array) -> float:
    """Return the reference's scale, or the other's where the reference is all zero."""
    return max(scale_of(expected) or scale_of(actual), SMALLEST_SCALE)


def on_whole_scale(expected: Array, actual: Array, tolerance: float) -> tuple[Gaps, float]:
    """Return the gaps, and the scale that they were measured on."""

    def on_own_scale(block: Block) -> _Seen:
        left, right = _wide(expected, block), _wide(actual, block)
        squares = plain_squares(left)
        scale = max(scale_from([squares], left) or scale_of(right), SMALLEST_SCALE)
        return _Seen(_measure(block, left, right, tolerance, scale), scale, squares)

    blocks = blocks_of(expected, actual)
    seen = for_each(on_own_scale, blocks)
    if len(seen) == 1:
        return seen[0].gaps, seen[0].scale
    scale = scale_from([each.own_squares for each in seen], expected) or scale_of(actual)
    scale = max(scale, SMALLEST_SCALE)
    least = max(each.gaps.error * min(each.scale / scale, 1) for each in seen)
    doubtful, settled = [], []
    for block, each in zip(blocks, seen, strict=True):
        most = min(each.gaps.error * max(each.scale / scale, 1), each.gaps.worst / scale)
        squares = each.gaps.squares * (each.scale / scale) ** 2
        may_count = _SLACK * most >= min(least, tolerance) or not math.isfinite(squares)
        if each.gaps.worst and may_count:
            doubtful.append(block)
        else:
            settled.append(Gaps(worst=each.gaps.worst, squares=squares, at=(0,) * len(block)))
    exact = _measure_blocks(expected, actual, tolerance, doubtful, lambda _: scale)
    return _joined([*exact, *settled]), scale


def on_scales(expected: Array, actual: Array, tolerance: float, scales: Sequence[Array]) -> Gaps:
    """Return the gaps where each element has the least of some scales, which are broadcast."""
    spread = [np.broadcast_to(each, expected.shape) for each in scales]

    def scales_of(block: Block) -> Array:
        return np.ravel(reduce(np.minimum, [each[block] for each in spread]))

    blocks = blocks_of(expected, actual)
    return _joined(_measure_blocks(expected, actual, tolerance, blocks, scales_of))


def _measure_blocks(
    expected: Array,
    actual: Array,
    tolerance: float,
    blocks: list[Block],
    scale_of_block: Callable[[Block], float | Array],
) -> list[Gaps]:
    def measure(block: Block) -> Gaps:
        left, right = _wide(expected, block), _wide(actual, block)
        return _measure(block, left, right, tolerance, scale_of_block(block))

    return for_each(measure, blocks)


def _wide(array: Array, block: Block) -> Array:
    return as_wide(flat_block(array, block))


def _measure(
    block: Block, left: Array, right: Array, tolerance: float, scale: float | Array
) -> Gaps:
    gap = left - right
    gap = np.abs(gap, out=None if gap.dtype.kind == "c" else gap)
    worst = float(gap.max())
    if not math.isfinite(worst):
        finite = np.isfinite(left) & np.isfinite(right)
        if not (finite | (left == right) | (np.isnan(left) & np.isnan(right))).all():
            raise NonFiniteError
        left, gap = np.where(finite, left, 0), np.where(finite, gap, 0)
        worst = float(gap.max())
    if not worst:
        return Gaps(at=tuple(each.start for each in block))
    ratio = np.abs(left)
    ratio += scale
    np.divide(gap, ratio, out=ratio)
    gap /= scale
    position = int(ratio.argmax())
    error, squares = float(ratio[position]), float(np.einsum("i,i->", gap, gap))
    differing = int(np.count_nonzero(ratio > tolerance)) if error > tolerance else 0
    return Gaps(error, worst, squares, differing, index_in_whole(block, position))


def _joined(parts: list[Gaps]) -> Gaps:
    """Combine the gaps of several blocks. Of elements that are equally far off, name the first."""
    peak = min(parts, key=lambda each: (-each.error, each.at))
    return peak._replace(
        worst=max(each.worst for each in parts),
        squares=sum(each.squares for each in parts),
        differing=sum(each.differing for each in parts),
    )
