"""How much error rounding explains."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from divergence.numerics.dtypes import epsilon, is_float, widen
from divergence.numerics.values import arrays

# Healthy float32 ops stay under 1e-5 on identical inputs; a weight off by 0.1% gives 5e-4.
FLOAT32_BUDGET = 3e-5
# TF32 keeps 10 bits of each factor; the worst element of a large product is then off by 2e-3.
TF32_BUDGET = 4e-3
# An error within this many times the response to a one-ulp nudge is the op's conditioning.
NOISE_MARGIN = 16


def budget(*values: object) -> float:
    """Return the error that rounding explains in one op, at the coarsest type among `values`."""
    return max((type_budget(array.dtype) for array in arrays(values)), default=0.0)


@cache
def type_budget(dtype: np.dtype[Any]) -> float:
    """float64 gets float32's budget, because exporters store its scalars as float32."""
    eps = epsilon(dtype)
    if not eps:
        return 0.0
    # Types of 8 bits or fewer only store values: one step is all that rounding can cost.
    return max(FLOAT32_BUDGET, 8 * eps if eps < 0.1 else eps)


def grey_limit(allowed: float) -> float:
    """Return how far rounding may add up along a model whose ops each have this budget."""
    return min(max(100 * FLOAT32_BUDGET, 10 * allowed), 0.25)


def sum_budget(terms: int) -> float:
    """Return the drift of a float32 sum of `terms` values that is taken in a plain loop."""
    return 2 * epsilon(np.dtype(np.float32)) * float(np.sqrt(terms))


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Tell whether a type is a float with fewer bits than float32."""
    return type_budget(dtype) > FLOAT32_BUDGET


def nudge(value: Any, seed: int = 0) -> Any:
    """Move each float by about one ulp, up or down. Zeros and non-finite values stay."""
    if not is_float(value) or not value.size:
        return value
    wide = widen(value)
    # A prime period keeps the signs from lining up with any axis.
    signs = np.random.default_rng(seed).integers(0, 2, min(value.size, 4099)) * 2 - 1
    factors = np.resize((1 + signs * epsilon(value.dtype)).astype(wide.dtype), value.shape)
    with np.errstate(all="ignore"):
        moved = np.asarray(wide * factors).astype(value.dtype, copy=False)
        return np.where(np.isfinite(moved), moved, value)
