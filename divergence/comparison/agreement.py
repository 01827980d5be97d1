"""How well the outputs of two sides agree."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from divergence.comparison.users_metric import call_metric, equal_outside, takes_sample
from divergence.dialect import either, option, option_with
from divergence.errors import DivergenceError
from divergence.numerics.compare import Difference, Failure, all_close, compare
from divergence.numerics.dtypes import Array, is_float
from divergence.numerics.metrics import MEASURES, Metric, measure
from divergence.numerics.structure import masked
from divergence.numerics.tolerances import (
    FLOAT64_ACCUMULATED,
    MOST_OF,
    RESOLVED,
    ULPS_OF_ONE,
    UNRELATED_RMS,
    accumulated_rounding,
    tolerance_of,
)
from divergence.numerics.values import arrays
from divergence.safety import attempt

ALL_NAN = "is all NaN"


@dataclass(frozen=True)
class Acceptance:
    """What the user accepts. With nothing given, outputs must agree to one op's rounding."""

    rtol: float | None = None
    atol: float | None = None
    metric: Metric = "rms"
    target: float | None = None  # for the metric's mean over the samples
    masks: Mapping[int, Array] = field(default_factory=dict)  # what counts, by an output's position
    names: tuple[Sequence[str], Sequence[str]] = ((), ())  # of each side's outputs
    holds_float64: bool = False  # float64 outputs must agree to that type's own rounding
    sample: Any = None  # as the user gave it, if their metric takes it

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol), ("target", self.target)):
            is_number = isinstance(value, int | float | np.number)
            if value is not None and not (is_number and value >= 0):
                raise DivergenceError(
                    f"{option_with(name, value)} is not usable. Give a number >= 0."
                )
        if not callable(self.metric) and self.metric not in list(MEASURES):
            own = either(", or pass a function of both sides' outputs", "")
            raise DivergenceError(
                f"{option_with('metric', self.metric)} is not known. Choose from "
                f"{list(MEASURES)}{own}."
            )
        if self.target is not None:  # a NumPy number would make NumPy booleans of our verdicts
            object.__setattr__(self, "target", float(self.target))
        if self.target is not None and self.has_tolerance:
            raise DivergenceError(
                f"Both {option('target')} and {either('rtol or atol', '--rtol or --atol')} were "
                "given. Pass one of them."
            )

    @property
    def has_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def given(self) -> bool:
        return self.has_tolerance or self.target is not None

    @property
    def has_metric(self) -> bool:
        return self.target is not None or self.metric != "rms"

    @property
    def metric_name(self) -> str:
        return self.metric if isinstance(self.metric, str) else "your metric"

    @property
    def default(self) -> Acceptance:
        """This acceptance without the user's tolerance or target. The masks stay."""
        return replace(self, rtol=None, atol=None, target=None)

    @property
    def smooth(self) -> Acceptance:
        """This acceptance with KL in place of top-1, which small errors seldom change."""
        return replace(self, metric="kl") if self.metric == "top1" else self

    def score(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        """Return the metric for one sample. A built-in metric scores the worst output."""
        if any(isinstance(value, Failure) for value in (*expected, *actual)):
            return math.inf
        if isinstance(self.metric, str):
            outputs = enumerate(zip(expected, actual, strict=True))
            return max(measure(self.metric, a, b, self.masks.get(at)) for at, (a, b) in outputs)
        return call_metric(self.metric, *self._metric_arguments(expected, actual))

    def _metric_arguments(self, expected: Sequence[Any], actual: Sequence[Any]) -> list[Any]:
        """Return what a user's function is given. The outputs are copies, which it may change."""
        masks = map(self.masks.get, range(len(expected)))
        actual = list(map(equal_outside, masks, expected, actual))
        ours, theirs = self.names
        arguments: list[Any] = [
            deepcopy(dict(zip(shown_names(ours, theirs), expected, strict=True))),
            deepcopy(dict(zip(shown_names(theirs, ours), actual, strict=True))),
        ]
        if takes_sample(self.metric):
            arguments.append(self.sample)
        return arguments

    def with_sample(self, sample: Any) -> Acceptance:
        """Keep a sample for a metric that takes it. It is copied: a loader may refill a buffer."""
        if not takes_sample(self.metric):
            return self
        copied = attempt(lambda: deepcopy(sample))
        return replace(self, sample=sample if copied is None else copied)

    @property
    def without_sample(self) -> Acceptance:
        """This acceptance for an input that the user did not give.

        A metric that takes the sample cannot score one, so rms replaces it, without a target.
        """
        if not takes_sample(self.metric):
            return self
        return replace(self, metric="rms", target=None, sample=None)

    def counted(self, at: int, value: Any) -> Any:
        """Return the elements of an output that count. One of another shape stays whole."""
        return value if isinstance(value, Failure) else masked(value, self.masks.get(at))

    def compare(self, at: int, expected: Any, actual: Any) -> Difference:
        """Compare two values of one output: the elements that count, each part on its own scale."""
        return compare(expected, actual, by_parts=True, mask=self.masks.get(at))

    def accepts(self, at: int, expected: Any, actual: Any, difference: Difference) -> bool:
        """Tell whether one output is within the user's tolerance, or else one op's rounding."""
        if not difference.error:
            return True
        if difference.kind != "values":
            return False
        if self.has_tolerance:
            return all_close(expected, actual, self.rtol or 0, self.atol or 0, self.masks.get(at))
        if self.holds_float64 and _is_float64([expected, actual]):
            return difference.error <= FLOAT64_ACCUMULATED
        return difference.error <= tolerance_of(expected, actual)

    def shows_nothing(self, at: int, value: Any) -> str:
        """Say why any model would agree on an output; return "" if it has something to compare."""
        if isinstance(value, Failure):
            return ""
        tensors = [each for each in arrays(self.counted(at, value)) if each.size]
        if not tensors:
            return "has no elements"
        return ALL_NAN if all(map(_is_all_nan, tensors)) else ""


def _is_all_nan(value: Array) -> bool:
    starts_with_nan = is_float(value) and value.flat[0] != value.flat[0]
    return bool(starts_with_nan and np.isnan(value).all())


def shown_names(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return one side's name for each output, or the other's where PyTorch gives it none."""
    pairs = zip(names, others, strict=True)
    return [a if a and not a[0].isdigit() else b or a or "0" for a, b in pairs]


def _is_float64(values: list[Any]) -> bool:
    tensors = arrays(values)
    return bool(tensors) and all(each.dtype in (np.float64, np.complex128) for each in tensors)


class Agreement:
    """Two lists of outputs, compared.

    They are `blank` if they agree and hold nothing to compare. Blank outputs have no `score`.
    """

    def __init__(
        self, expected: Sequence[Any], actual: Sequence[Any], acceptance: Acceptance
    ) -> None:
        self.acceptance = acceptance
        self.differences, self.accepted = list[Difference](), list[bool]()
        # Whether a float64 output is off by more than float64's rounding but within float32's, as
        # when scalars are stored as float32.
        self.exceeds_float64 = False
        for at, (left, right) in enumerate(zip(expected, actual, strict=True)):
            seen = acceptance.compare(at, left, right)
            self.differences.append(seen)
            self.accepted.append(acceptance.accepts(at, left, right, seen))
            if FLOAT64_ACCUMULATED < seen.error <= accumulated_rounding(0.0):
                self.exceeds_float64 |= _is_float64([left, right])
        self.error = max(each.error for each in self.differences)
        # The error on each output's overall scale, not on each part's own.
        self.whole_error = max(each.whole_error or each.error for each in self.differences)
        self.relative_rms = min(max(each.relative_rms for each in self.differences), UNRELATED_RMS)
        self.is_blank = not self.error and all(
            acceptance.shows_nothing(at, value) for at, value in enumerate(expected)
        )
        self.score = None
        if acceptance.has_metric and not self.is_blank:
            self.score = acceptance.score(expected, actual)
        if self.score is not None and acceptance.target is not None:
            self._apply_target(self.score <= acceptance.target)
        self.agrees = all(self.accepted)
        self._tolerance = tolerance_of(list(expected), list(actual))

    def _apply_target(self, is_met: bool) -> None:
        """Let the target decide. If it is missed, the outputs past rounding take the blame."""
        if is_met or all(self.accepted):
            self.accepted = [is_met] * len(self.accepted)

    @property
    def needs_users_tolerance(self) -> bool:
        """Whether these outputs agree only by the user's own tolerance or target."""
        return self.acceptance.given and self.agrees and self.error > self._tolerance

    def as_accepted(self) -> Agreement:
        """Return this as agreeing, for a sample that misses a target which the mean meets."""
        other = copy(self)
        other.accepted, other.agrees = [True] * len(self.accepted), True
        return other

    def resolves(self, before: Agreement, tolerance: float = 0.0) -> bool:
        """Tell whether a change removed the error in `before`, leaving only rounding.

        `tolerance` is that of the ops, if both sides have 16 bits. A fault may then be only a few
        times the rounding that stays.
        """
        if self.agrees or not self.is_within_rounding(tolerance):
            return self.agrees
        has_fallen = self.relative_rms <= MOST_OF * before.relative_rms
        return self.error < before.error / RESOLVED or (has_fallen and self.error <= 2 * tolerance)

    def is_within_rounding(self, tolerance: float = 0.0, *, as_a_whole: bool = False) -> bool:
        """Tell whether rounding could add up to this, in a model whose ops have that tolerance."""
        if self.agrees or self.acceptance.given:
            return self.agrees
        limit = accumulated_rounding(max(tolerance, self._tolerance))
        if not as_a_whole:
            return self.error <= limit
        largest_gap = max(each.worst for each in self.differences)
        is_tiny = self.error < 1 and largest_gap <= ULPS_OF_ONE
        return self.whole_error <= limit or is_tiny
