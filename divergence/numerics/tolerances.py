"""How much error rounding explains."""

from functools import cache
from typing import Any

import numpy as np

from divergence.numerics.blocks import BLOCK, Block, blocks_of, for_each
from divergence.numerics.dtypes import Array, as_wide, epsilon, is_float
from divergence.numerics.values import handles

# Healthy float32 ops stay under 1e-5 on identical inputs; a weight off by 0.1% gives 5e-4.
FLOAT32_TOLERANCE = 3e-5
# TF32 keeps 10 bits of each factor; the worst element of a large product is then off by about
# 2e-3. No node is judged by this, since searches run without TF32.
TF32_TOLERANCE = 4e-3
_TF32_DROPS = 13  # of float32's 23 stored bits
# An error within this many times the response to a one-ulp perturbation is the op's conditioning.
NOISE_MARGIN = 16
# Smooth ops rarely multiply an error by more than a few, so this many times is a jump.
JUMP = 100
CLEAR_DRIFT = 10  # tolerances; a drift under this is only added-up rounding
FAR_OFF = 30  # tolerances of an element's own size; cancellation alone can cost a few
DRIFT_ULPS = 64  # no single rounding, nor a few, takes a value of typical size this far
# A change resolves an error if it leaves a thirtieth: what stays is then the rounding around it.
RESOLVED = 30
# Fractions for `Difference.share`: a reduced run shows the same fault if it keeps this fraction of
# the original error. The less of the fault's context a run keeps, the smaller the fraction used.
MOST_OF, MUCH_OF, SOME_OF, TRACE_OF = 1 / 4, 1 / 8, 1 / 16, 1 / 64
# Sigmoid and similar ops are computed as a difference from 1, so even a tiny result is off by this.
ULPS_OF_ONE = 4 * 2.0**-23
GATE_GAIN = 8  # the most that SiLU multiplies that by; in ONNX Runtime it is 4.7, at -17.7
INT8_RMS = 0.05  # eight bits seldom move an op without weights this far
_INT4_RMS = 0.15  # four bits move a product by about a tenth
NO_ROUNDING_RMS = 0.5  # no quantisation moves a result this far, relative to its rms
UNRELATED_RMS = 2.0  # the relative rms error of opposite values; more says nothing further
SMALLEST_SCALE = 1e-37  # just inside float32's normal range, so that dividing by it is safe
_ACCUMULATED = 100 * FLOAT32_TOLERANCE  # deep healthy models, such as detectors, come near this
FLOAT64_ACCUMULATED = _ACCUMULATED * 2.0**-29  # the same, with float64's 29 more bits
_ULPS = 8  # in the tolerance of a 16-bit type
_PERIOD = 4099  # of a perturbation's signs; a prime keeps them from lining up with any axis
_STORAGE_EPSILON = 0.1  # of types with 8 bits or fewer


def tolerance_of(*values: object) -> float:
    """Return the error that rounding explains in one op, at the coarsest type among `values`."""
    return max((type_tolerance(each.dtype) for each in handles(values)), default=0.0)


@cache
def type_tolerance(dtype: np.dtype[Any]) -> float:
    """Return the error that one op's rounding explains in this type, or 0 for an exact type.

    float64 gets float32's tolerance, because exporters store its scalars as float32.
    """
    eps = epsilon(dtype)
    if not eps:
        return 0.0
    # An op rounds a few times. Storage types do no arithmetic, so one step is all that they cost.
    return max(FLOAT32_TOLERANCE, _ULPS * eps if eps < _STORAGE_EPSILON else eps)


def ulp_of(tolerance: float) -> float:
    """Return the relative size of one ulp in the arithmetic that has this tolerance."""
    return tolerance / _ULPS if tolerance > TF32_TOLERANCE else epsilon(np.dtype(np.float32))


def accumulated_rounding(tolerance: float) -> float:
    """Return how far rounding may add up along a model whose ops each have this tolerance."""
    # Narrow types get ten ops' worth, but never so much that an unrelated output would pass.
    return min(max(_ACCUMULATED, 10 * tolerance), 0.25)


def quantised_remainder(rms: float, *, has_four_bits: bool = False) -> float:
    """Return how much of a quantised region's rms error may stay once its fault is undone."""
    return min(rms / 2, _INT4_RMS) if has_four_bits else min(rms / 5, INT8_RMS)


def sum_tolerance(terms: int) -> float:
    """Return the drift of a float32 sum of `terms` values that is taken in a plain loop."""
    return 2 * epsilon(np.dtype(np.float32)) * float(np.sqrt(terms))


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Tell whether a type is a float with fewer bits than float32."""
    return type_tolerance(dtype) > FLOAT32_TOLERANCE


def to_tf32(value: Array) -> Array:
    """Round float32 values to TF32's ten stored bits."""
    bits = np.asarray(value, order="C").view(np.int32)
    return np.asarray((bits + (1 << _TF32_DROPS - 1)) & -(1 << _TF32_DROPS)).view(np.float32)


def random_signs(size: int, seed: int) -> Array:
    """Return the signs that, repeated, say which way each of so many elements is moved."""
    return np.random.default_rng(seed).integers(0, 2, min(size, _PERIOD)) * 2 - 1


def perturb_one_ulp(
    value: Any, seed: int = 0, at_least: float = 0.0, *, upward: bool = False
) -> Any:
    """Move each float up or down by one ulp, or by a larger share of itself. Zeros stay."""
    if not is_float(value) or not value.size:
        return value
    flat, step = value.reshape(-1), max(epsilon(value.dtype), at_least)
    factors = np.resize(1 + random_signs(value.size, seed) * step, min(value.size, BLOCK) + _PERIOD)
    result = np.empty_like(flat)

    def move(block: Block) -> None:
        wide, start = as_wide(flat[block]), block[0].start % _PERIOD
        by = np.where(wide.real < 0, 1 - step, 1 + step) if upward else factors[start:][: wide.size]
        moved = (wide * by.astype(wide.dtype)).astype(value.dtype, copy=False)
        result[block] = np.where(np.isfinite(moved), moved, flat[block])

    for_each(move, blocks_of(result))
    return result.reshape(value.shape)
