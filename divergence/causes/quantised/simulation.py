"""Measures how far rounding to few bits moves a region, without knowing the file's own scales."""

from typing import Any

import numpy as np

from divergence.causes.case import Case
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import as_wide, is_float
from divergence.numerics.values import shaped_like
from divergence.program.program import boundary

_LEVELS, _FOUR_BIT_LEVELS = 255, 15


def simulated_error(case: Case) -> float:
    """Return the baseline's rms error with its inputs, weights and result rounded to grids."""
    baseline, given = case.baseline, {}
    for name in boundary(case.region.ops):
        value = case.baseline_value(name)
        if name in baseline.input_dependent:
            given[name] = _on_grid(value, _LEVELS)
        elif np.ndim(value) > 1 and case.has_four_bits:
            given[name] = _on_grid(value, _FOUR_BIT_LEVELS, axis=-1)
        elif np.ndim(value) > 1:
            given[name] = _on_grid(value, _LEVELS)
    result = _on_grid(case.run_baseline(given=given), _LEVELS)
    seen = compare(case.tensors.expected, shaped_like(result, case.tensors.expected))
    return seen.relative_rms if seen.kind == "values" else 0.0


def _on_grid(value: Any, levels: int, axis: int | None = None) -> Any:
    """Round floats to evenly spaced levels around zero: all on one grid, or each row on its own."""
    if not is_float(value) or not value.size:
        return value
    wide = as_wide(value)
    step = 2 * np.abs(wide).max(axis, keepdims=True) / levels
    step = np.where(np.isfinite(step) & (step > 0), step, 1).astype(wide.dtype)
    return np.asarray(np.rint(wide / step) * step).astype(value.dtype, copy=False)
