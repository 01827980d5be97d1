"""How far one value is from another.

The measure is `|a - b| / (|ref| + rms(ref))` at the worst element. Unlike a relative error it
stays meaningful near zero, and unlike an absolute one it needs no knowledge of the scale. Outputs
are compared `by_parts`: each part of a tensor then uses its own rms instead of the whole tensor's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from divergence.errors import HangError, LoadError, RunError
from divergence.numerics.dtypes import Array, as_wide, family
from divergence.numerics.gaps import Gaps, index_of
from divergence.numerics.handle import Handle, is_tensor, on_host
from divergence.numerics.host_gaps import NonFiniteError, on_scales, on_whole_scale, scale_for
from divergence.numerics.parts import offsets, part_scales
from divergence.numerics.structure import UnlikeError, tensor_pairs
from divergence.numerics.tolerances import accumulated_rounding, tolerance_of


@dataclass(frozen=True)
class Difference:
    """A comparison of two values.

    `kind` is "values", "non-finite", "shape", "type" or "raised"; with all but the first, `error`
    is infinite. `count` of `size` elements are past the tolerance. `worst` is the largest absolute
    gap, `index` where the measure peaks, and `relative_rms` the gap's rms over the reference's rms.
    """

    kind: str = "values"
    error: float = 0.0
    worst: float = 0.0
    relative_rms: float = 0.0
    count: int = 0
    size: int = 0
    index: tuple[int, ...] = ()
    detail: str = ""
    whole_error: float | None = None  # `error` on the whole tensor's scale, if parts had their own
    failure: Failure | None = None

    def share(self, part: float) -> float:
        """Return `part` of the error, with the error capped at 1 first.

        Another run still shows this difference if its own error is above that threshold.
        """
        return min(self.error, 1) * part

    def describe(self) -> str:
        if self.kind != "values":
            return self.detail
        worst = f" by up to {brief(self.worst)}" if self.worst else ""
        return f"{self.count} of {self.size} values differ{worst}"


@dataclass(frozen=True)
class Failure:
    """Stands in for a value that could not be computed. `origin` is the op that raised."""

    origin: int
    message: str
    error: type[RunError] = RunError

    @classmethod
    def of(cls, origin: int, error: RunError) -> Failure:
        return cls(origin, str(error), type(error))

    @property
    def verb(self) -> str:
        """What the side did, in the past tense."""
        return {HangError: "hung", LoadError: "did not load"}.get(self.error, "raised")


def compare(
    expected: Any,
    actual: Any,
    tolerance: float | None = None,
    *,
    by_parts: bool = False,
    mask: Array | None = None,
) -> Difference:
    """Compare two values of any type that has a comparer. Integers and strings are exact."""
    for value in (actual, expected):
        if isinstance(value, Failure):
            return replace(_unlike("raised", f"it {value.verb}: {value.message}"), failure=value)
    if mask is None and (on_device := _compare_on_device(expected, actual, tolerance, by_parts)):
        return on_device
    try:
        pairs = tensor_pairs(on_host(expected), on_host(actual), mask)
    except UnlikeError as unlike:
        return _unlike(unlike.kind, unlike.detail)
    found = [_compare_tensors(*pair.counted(), tolerance, by_parts) for pair in pairs]
    if not found:
        return Difference()
    if len(found) == 1 and pairs[0].mask is None and not pairs[0].at:
        return found[0]
    pair, worst = max(zip(pairs, found, strict=True), key=lambda each: each[1].error)
    return replace(
        worst,
        worst=max(each.worst for each in found),
        count=sum(each.count for each in found),
        size=sum(each.size for each in found),
        index=pair.position(worst.index),
    )


def all_close(
    expected: Any, actual: Any, rtol: float, atol: float, mask: Array | None = None
) -> bool:
    """Apply `numpy.allclose` to every number in two values that are alike in shape and type."""
    for pair in tensor_pairs(expected, actual, mask):
        left, right = pair.counted()
        if family(left.dtype) == "float":
            is_close = np.allclose(as_wide(right), as_wide(left), rtol, atol, equal_nan=True)
        elif family(left.dtype) == "int":
            allowed = atol + rtol * np.abs(as_wide(left))
            is_close = bool((_integer_gaps(left, right) <= allowed).all())
        else:
            is_close = np.array_equal(left, right)
        if not is_close:
            return False
    return True


def agree(expected: Any, actual: Any) -> bool:
    """Tell whether one op's rounding explains the difference."""
    return compare(expected, actual).error <= tolerance_of(expected, actual)


def is_close(expected: Any, actual: Any) -> bool:
    """Tell whether the rounding of a whole model could add up to the difference."""
    return compare(expected, actual).error <= accumulated_rounding(tolerance_of(expected, actual))


def brief(gap: float) -> str:
    return f"{gap:.2g}" if gap < 10 else f"{gap:.4g}"


def errors(expected: Array, actual: Array) -> Array:
    """Return the measure for each element; infinite where only one side is finite."""
    if family(expected.dtype) != "float":
        return np.asarray(expected != actual, np.float32)
    left, right = as_wide(expected), as_wide(actual)
    with np.errstate(all="ignore"):
        ratio = np.abs(left - right) / (np.abs(left) + scale_for(expected, actual))
        same = (left == right) | (np.isnan(left) & np.isnan(right))
        return np.where(same, 0, np.where(np.isnan(ratio), np.inf, ratio))


def _unlike(kind: str, detail: str) -> Difference:
    return Difference(kind, math.inf, math.inf, math.inf, detail=detail)


def _compare_on_device(
    expected: Any, actual: Any, tolerance: float | None, by_parts: bool
) -> Difference | None:
    """Have the device that holds either tensor compare them, if there is one and it can."""
    holder = expected if isinstance(expected, Handle) else actual
    if not (isinstance(holder, Handle) and is_tensor(expected) and is_tensor(actual)):
        return None
    is_alike = expected.shape == actual.shape and family(expected.dtype) == family(actual.dtype)
    if not (is_alike and expected.size):
        return None
    if tolerance is None:
        tolerance = tolerance_of(expected, actual)
    if (found := holder.measure(expected, actual, tolerance, by_parts=by_parts)) is None:
        return None
    if found[0].error == math.inf:
        return _not_finite_at(expected, actual, found[0].at, found[0].differing)
    return _worst_of(found, expected.size)


def _compare_tensors(
    expected: Array, actual: Array, tolerance: float | None, by_parts: bool
) -> Difference:
    if not expected.size or expected is actual:
        return Difference(size=expected.size)
    if family(expected.dtype) != "float":
        return _compare_exactly(expected, actual)
    if tolerance is None:
        tolerance = tolerance_of(expected, actual)
    try:
        gaps, scale = on_whole_scale(expected, actual, tolerance)
    except NonFiniteError:
        return _non_finite(expected, actual)
    found = [gaps]
    if by_parts and 0 < gaps.error < math.inf:
        found += _on_part_scales(expected, actual, tolerance, scale)
    return _worst_of(found, expected.size)


def _on_part_scales(expected: Array, actual: Array, tolerance: float, whole: float) -> list[Gaps]:
    found = []
    with np.errstate(all="ignore"):
        if scales := part_scales(expected, whole):
            found.append(on_scales(expected, actual, tolerance, scales))
        if shifted := offsets(expected, whole):
            offset, spread = shifted
            left, right = as_wide(expected) - offset, as_wide(actual) - offset
            found.append(on_scales(left, right, tolerance, [spread]))
    return found


def _worst_of(found: list[Gaps], size: int) -> Difference:
    """Return the Difference for the gaps with the largest error.

    `found[0]` must be the gaps on the whole tensor's scale.
    """
    whole, worst = found[0], max(found, key=lambda each: each.error)
    seen = _of_gaps(worst, size)
    return seen if worst is whole else replace(seen, worst=whole.worst, whole_error=whole.error)


def _of_gaps(gaps: Gaps, size: int) -> Difference:
    # A mask's last bit is huge beside the scale, and the cap keeps it from counting as an error.
    relative_rms = min(math.sqrt(gaps.squares / size), 2 * gaps.error)
    return Difference("values", gaps.error, gaps.worst, relative_rms, gaps.differing, size, gaps.at)


def _compare_exactly(expected: Array, actual: Array) -> Difference:
    wrong = np.asarray(expected != actual)
    count = int(np.count_nonzero(wrong))
    if not count:
        return Difference(size=expected.size)
    at, worst = np.argmax(wrong), 0.0
    if family(expected.dtype) == "int":
        gaps = _integer_gaps(expected, actual)
        at, worst = np.argmax(gaps), float(gaps.max())
    relative_rms = math.sqrt(count / wrong.size)
    return Difference(
        "values", 1.0, worst, relative_rms, count, wrong.size, index_of(at, wrong.shape)
    )


def _integer_gaps(left: Array, right: Array) -> Array:
    """Return the absolute differences, exactly: past 2**53, float64 would round the integers."""
    if left.dtype == right.dtype and left.dtype.itemsize == 8:
        larger, smaller = np.maximum(left, right), np.minimum(left, right)
        return np.asarray(np.subtract(larger, smaller, dtype=np.uint64, casting="unsafe"))
    return np.asarray(np.maximum(np.abs(as_wide(left) - as_wide(right)), left != right))


def _non_finite(expected: Array, actual: Array) -> Difference:
    left, right = as_wide(expected), as_wide(actual)
    wrong = ~(np.isfinite(left) & np.isfinite(right))
    wrong &= (left != right) & ~(np.isnan(left) & np.isnan(right))
    index, count = index_of(np.argmax(wrong), left.shape), int(np.count_nonzero(wrong))
    return _not_finite_at(left, right, index, count)


def _not_finite_at(
    expected: Array | Handle, actual: Array | Handle, index: tuple[int, ...], count: int
) -> Difference:
    position = np.array([np.ravel_multi_index(index, expected.shape) if index else 0])
    wanted, got = (as_wide(each.take(position))[0] for each in (expected, actual))
    detail = (
        f"{count} of {expected.size} values differ in NaN or infinity "
        f"({got:.4g} where {wanted:.4g} was expected)"
    )
    return replace(_unlike("non-finite", detail), count=count, size=expected.size, index=index)
