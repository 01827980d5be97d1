"""Says how a stored tensor differs from the right one, and what that suggests."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from divergence.causes.messages import Evidence, show
from divergence.numerics.compare import Difference, compare
from divergence.numerics.dtypes import Array, as_wide, is_float
from divergence.numerics.fingerprint import RELATED, Fingerprint
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, RESOLVED, SMALLEST_SCALE, tolerance_of

_ENOUGH = 64  # values, for their spread to show how they were drawn
_SHOWN = 6  # values, as in a shape, that are printed in full
_FULL = 0.9  # the largest of that many uniform values reaches this share of their bound


def weights_agree(right: Array, stored: Array, tolerance: float) -> bool:
    """Tell whether two weights agree as a whole, and also with each channel on its own scale."""
    error = compare(right, stored).error
    return not error or (error <= tolerance and _by_channel(right, stored).error <= tolerance)


def _by_channel(right: Array, stored: Array, tolerance: float | None = None) -> Difference:
    """Compare with each channel on its own scale. In a narrow type, the small ones underflow."""
    is_wide = is_float(right) and tolerance_of(right, stored) <= FLOAT32_TOLERANCE
    if not (is_wide and right.ndim > 1):
        return compare(right, stored, tolerance)
    sizes = np.abs(right)
    peaks = sizes.max(tuple(range(1, right.ndim)), keepdims=True)
    if right.ndim == 2:  # a MatMul has its channels last
        peaks = np.minimum(peaks, sizes.max(0))
    scales = np.where(np.isfinite(peaks) & (peaks > SMALLEST_SCALE), peaks, 1)
    return compare(right / scales, stored / scales, tolerance)


def how_it_differs(stored: Array, right: Array) -> str:
    if stored.shape != right.shape:
        return f"its shape is {list(stored.shape)}, not {list(right.shape)}"
    if (
        stored.ndim == 2
        and stored.size > 1
        and compare(right.T, stored).error <= tolerance_of(stored)
    ):
        return "it is transposed"
    ours, theirs = as_wide(stored).ravel(), as_wide(right).ravel()
    if stored.size == 1:
        return f"it is {show(ours[0])}, not {show(theirs[0])}" + _by_a_converter(stored, theirs)
    if stored.size <= _SHOWN:
        return f"it is {show(stored.ravel())}, not {show(right.ravel())}"
    dot = partial(np.einsum, "i,i->", dtype=np.float64)
    factor = dot(ours, theirs) / dot(theirs, theirs)
    scaled = as_wide(right) * ours.dtype.type(factor)
    if weights_agree(scaled, stored if is_float(stored) else as_wide(stored), tolerance_of(stored)):
        return f"it is scaled by {factor:.5g}"
    if _scaled_by_channel(stored, right):
        return "each channel is scaled by a factor of its own"
    seen = compare(right, stored, tolerance_of(stored) / RESOLVED)
    if not seen.count:
        seen = replace(seen, count=_by_channel(right, stored, tolerance_of(stored)).count)
    return seen.describe() + _by_a_converter(stored, theirs)


def _scaled_by_channel(stored: Array, right: Array) -> bool:
    """Tell whether each channel is off by a factor of its own, as after a wrongly folded norm."""
    if stored.ndim < 2 or not is_float(stored) or stored[0].size < 2:
        return False
    ours, theirs = (as_wide(each).reshape(len(each), -1) for each in (stored, right))
    factors = (ours * theirs).sum(1, keepdims=True) / (theirs * theirs).sum(1, keepdims=True)
    return weights_agree(theirs * factors, stored.reshape(ours.shape), tolerance_of(stored))


def _by_a_converter(stored: Array, right: Array) -> str:
    """Return a clause that says so if a conversion to float16 explains the difference.

    Converters clamp what is very large or small, and the type rounds tiny values to zero.
    """
    if stored.dtype != np.float16:
        return ""
    sizes, before = np.abs(as_wide(stored).ravel()), np.abs(right)
    wrong = ~np.isclose(sizes, before, rtol=tolerance_of(stored), atol=0)
    if not wrong.any() or np.ptp(sizes[wrong]):
        return ""
    if not (limit := sizes[wrong][0]):
        return ", rounded to zero in float16" if before[wrong].max() < 1e-7 else ""
    is_limit = limit == sizes.max() >= 1e4 or limit < 2e-7
    return f", clamped to {limit:.5g} in the conversion to float16" if is_limit else ""


def origin_of(stored: Array, right: Array) -> Evidence | None:
    """Tell a weight that was never loaded from one of another checkpoint."""
    ours, theirs = Fingerprint.of(stored), Fingerprint.of(right)
    if (
        not (ours and theirs and is_float(stored))
        or stored.shape != right.shape
        or stored.size < _ENOUGH
    ):
        return None
    if np.isclose(ours.sample, theirs.sample).mean() > 0.5 or _scaled_by_channel(stored, right):
        return None
    if ours.likeness(theirs) > RELATED:
        return (
            Evidence(", as in an earlier or later checkpoint")
            if ours.likeness(theirs) < 1 - 1e-6
            else None
        )
    if np.array_equal(np.sort(stored, None), np.sort(right, None)):
        return Evidence(", which are the same values in another order")
    if not (was_never_loaded(stored, right) or was_never_loaded(right, stored)):
        return Evidence(". They are unrelated: one was never loaded, or is of another model")
    side = "{subject}" if _is_fresh(stored) else "{baseline}"
    return Evidence(
        f". In {side} they are as in a new layer, so its checkpoint was probably never loaded "
        "there (look at what load_state_dict returns)"
    )


def was_never_loaded(weight: Array, other: Array) -> bool:
    """Tell whether `weight` looks freshly initialised, while `other` does not and is unrelated."""
    ours, theirs = Fingerprint.of(weight), Fingerprint.of(other)
    is_related = ours and theirs and ours.likeness(theirs) > RELATED
    return _is_fresh(weight) and not (_is_fresh(other) or is_related)


def _is_fresh(weight: Array) -> bool:
    """Tell whether a weight looks like torch's default initialisation.

    torch fills a norm with ones or zeros, and draws a layer uniformly within 1/sqrt(fan-in).
    """
    if weight.size < _ENOUGH or not is_float(weight):
        return False
    largest = float(np.abs(as_wide(weight)).max())
    if weight.ndim < 2:
        return largest in (0, 1) and not np.ptp(as_wide(weight))
    fans = (weight.size // weight.shape[0], weight.shape[0])  # a MatMul's weight is transposed
    return any(_FULL < largest * math.sqrt(fan) <= 1 + 1e-3 for fan in fans)
