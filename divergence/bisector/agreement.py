"""How well the outputs of two sides agree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from divergence.errors import DivergenceError
from divergence.numerics.compare import Difference, compare
from divergence.numerics.dtypes import is_float, widen
from divergence.numerics.rounding import budget, grey_limit
from divergence.numerics.values import arrays


@dataclass(frozen=True)
class Tolerance:
    """What the user accepts. With neither given, outputs must agree to one op's rounding."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_number = isinstance(value, int | float | np.floating)
            if value is not None and not (is_number and value >= 0):
                raise DivergenceError(
                    f"{name}={value!r} is not usable. Give a number >= 0, or omit it."
                )

    @property
    def given(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def accepts(self, expected: Any, actual: Any, difference: Difference) -> bool:
        if not self.given or difference.kind != "values":
            return difference.error <= budget(expected, actual)
        rtol, atol = self.rtol or 0, self.atol or 0
        return not difference.error or all(
            np.allclose(widen(b), widen(a), rtol, atol, equal_nan=True)
            if is_float(a)
            else np.array_equal(a, b)
            for a, b in zip(arrays(expected), arrays(actual), strict=True)
        )


class Agreement:
    """Two lists of outputs, compared."""

    def __init__(
        self, expected: Sequence[Any], actual: Sequence[Any], tolerance: Tolerance
    ) -> None:
        pairs = list(zip(expected, actual, strict=True))
        self.differences = [compare(*pair) for pair in pairs]
        self.accepted = [
            tolerance.accepts(*p, d) for p, d in zip(pairs, self.differences, strict=True)
        ]
        self.agrees = all(self.accepted)
        self.error = max(difference.error for difference in self.differences)
        self.spread = min(max(difference.spread for difference in self.differences), 2.0)
        self._budget = budget(list(expected), list(actual))
        self._strict = tolerance.given

    def cures(self, before: Agreement) -> bool:
        """Tell whether the error that there was before a change is gone, but for rounding."""
        return self.agrees or (self.is_grey() and self.error < before.error / 30)

    def is_grey(self, allowed: float = 0.0) -> bool:
        """Tell whether rounding could add up to this, in a model whose ops have that budget."""
        limit = grey_limit(max(allowed, self._budget))
        return self.agrees or (not self._strict and self.error <= limit)
