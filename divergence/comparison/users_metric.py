"""Calls a function that the user gave as `metric`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from divergence.errors import DivergenceError
from divergence.numerics.dtypes import Array
from divergence.numerics.structure import fits_mask
from divergence.safety import users_code

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def takes_sample(metric: object) -> bool:
    """Tell whether a metric has a third parameter for the sample.

    One with a default, such as `eps=1e-6`, is the metric's own setting, unless it is `sample`.
    """
    if not callable(metric):
        return False
    try:
        signature = inspect.signature(getattr(metric, "forward", metric))  # of a torch module
    except (TypeError, ValueError):  # some builtins have none
        return False
    positional = [each for each in signature.parameters.values() if each.kind in _POSITIONAL]
    if len(positional) < 3:
        return False
    third = positional[2]
    return third.default is inspect.Parameter.empty or third.name == "sample"


def call_metric(metric: Callable[..., float], *arguments: Any) -> float:
    """Return what a metric gives, as a number. NaN counts as the worst score."""
    with users_code():
        found = metric(*arguments)
    try:
        score = float(found)
    except (TypeError, ValueError, RuntimeError):
        score = None
    if score is None or isinstance(found, bool | np.bool_):
        raise DivergenceError(
            f"The metric returned {type(found).__name__}. Return one number, lower for better."
        )
    return math.inf if math.isnan(score) else score


def equal_outside(mask: Array | None, expected: Any, actual: Any) -> Any:
    """Return `actual` in its own shape, with `expected`'s values where a mask leaves them out."""
    if mask is None or not (fits_mask(expected, mask) and fits_mask(actual, mask)):
        return actual
    if not mask.ndim:
        return actual if mask else expected
    if isinstance(expected, list) and isinstance(actual, list):
        return list(map(equal_outside, map(np.asarray, mask), expected, actual))
    if isinstance(expected, dict) and isinstance(actual, dict):
        left_out = [key for key, counts in zip(sorted(expected), mask, strict=True) if not counts]
        return actual | {key: expected[key] for key in left_out}
    if not isinstance(actual, np.ndarray) or np.shape(expected) != actual.shape:
        return actual
    equal = actual.copy()
    equal[~mask] = expected[~mask]
    return equal
