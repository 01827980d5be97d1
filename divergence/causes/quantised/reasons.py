"""Finds why one rounding causes so much error, by trying changes that remove most of it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from divergence.causes.case import Case
from divergence.causes.messages import Evidence
from divergence.causes.quantised.roundings import Grid, Rounding, error_with, error_with_weight
from divergence.causes.quantised.weights import Weight
from divergence.numerics.dtypes import Array, as_wide
from divergence.program.program import boundary

_HELPS = 0.5  # a change counts as the reason if it leaves less than this share of the error
_APART = 8  # the ratio between two groups of values, with none between them
_GROUP = 0.02  # of the values; fewer large ones are outliers
_OUTLIER = 12  # times the median magnitude; a million normal draws reach about 7


class Reason(NamedTuple):
    evidence: Evidence
    advice: str = ""


def reason_for(case: Case, rounding: Rounding) -> Reason:
    if weight := rounding.weight:
        words = Evidence("Most of that is the rounding of its weights.")
        return next(_of_a_weight(case, weight, rounding.by_parts), Reason(words))
    assert rounding.grid is not None
    words = Evidence(
        "Most of that is the rounding of {what} to steps of {step:.2g}.",
        what=_called(case, rounding.name),
        step=rounding.grid.step,
    )
    return next(_of_an_activation(case, rounding, rounding.grid), Reason(words))


def _called(case: Case, name: str) -> str:
    role = "result" if name == case.region.target and case.region.ops else "input"
    return f"its {role} {name!r}" if case.baseline.has_names else f"its {role}"


def _of_a_weight(case: Case, weight: Weight, error: float) -> Iterator[Reason]:
    assert weight.origin is not None
    exact = weight.origin.value
    if weight.is_bias and (needed := float(np.abs(exact / weight.scale).max())) > weight.limits[1]:
        template = (
            "Its bias overflows: in steps of the input's scale times the weights', it reaches "
            "{needed:.2g}, which int32 cannot hold."
        )
        yield Reason(
            Evidence(template, needed=needed), "Prune channels whose weights are near zero."
        )
    if weight.scale.size > 1:
        return
    peak, typical = float(np.abs(exact).max()), float(np.median(np.abs(exact)))
    facts = {"peak": peak, "typical": typical, "step": float(weight.scale.item())}
    template = "Its weights share one scale: the largest, {peak:.3g}, sets a step of {step:.2g}."
    if peak > _OUTLIER * typical:
        template = (
            "An outlier takes its weights' range: a weight of {peak:.3g} sets a step of {step:.2g} "
            "for all, and a typical weight is only {typical:.2g}."
        )
    if (axis := weight.channel_axis) is not None:
        others = tuple(at for at in range(exact.ndim) if at != axis % exact.ndim)
        steps = np.abs(exact).max(others, keepdims=True) * (facts["step"] / peak)
        rounded = np.rint(exact / np.where(steps == 0, 1, steps)) * steps
        if (after := error_with_weight(case, weight, rounded)[1]) < _HELPS * error:
            template += " A scale for each channel takes {gone:.0%} of this layer's error away."
            yield Reason(
                Evidence(template, gone=1 - after / error, **facts),
                "Quantise with per_channel=True.",
            )
    if typical < facts["step"]:
        yield Reason(Evidence(template, **facts))


def _of_an_activation(case: Case, rounding: Rounding, grid: Grid) -> Iterator[Reason]:
    name, value = rounding.name, case.baseline_value(rounding.name)
    facts = {"what": _called(case, name), "step": grid.step, "low": grid.low, "high": grid.high}

    def helps(changed: Array) -> bool:
        return error_with(case, name, changed) < _HELPS * rounding.by_parts

    if not grid.is_dynamic and helps(grid.round(value, clip=False)):
        template = (
            "Calibration clips {what}: it runs from {least:.3g} to {most:.3g} here, and was "
            "calibrated for {low:.3g} to {high:.3g}."
        )
        if case.baseline.origin(name) not in case.baseline.feeds:
            template += (
                " If this sample is like those that were used, the quantiser may have folded a "
                "Relu or Clip into that range which {baseline} does not have."
            )
        words = Evidence(template, least=value.min(), most=value.max(), **facts)
        yield Reason(words, "Calibrate on samples like this one.")
    if grid.is_dynamic and (count := _batch_size(case, name)) > 1:
        batch = value.reshape(count, -1)
        rows = [Grid.fitted(row) for row in batch]
        alone = np.stack([each.round(row) for each, row in zip(rows, batch, strict=True)])
        if helps(alone.reshape(value.shape)):
            template = (
                "The scale of {what} depends on the whole batch: row {row} sets a step of "
                "{step:.2g}, and alone a typical row would get {own:.2g}."
            )
            steps = [each.step for each in rows]
            words = Evidence(template, row=np.argmax(steps), own=np.median(steps), **facts)
            yield Reason(words, "Run such rows in a batch of their own.")
    sizes = np.abs(as_wide(value))
    if (edge := _edge(sizes)) and helps(_apart(value, sizes < edge, grid)):
        yield _shared_scale(value, sizes < edge, facts)


def _batch_size(case: Case, name: str) -> int:
    """Return how many rows of the user's batch a value holds one after another, or 0 if unknown.

    Its own first axis does not tell: a Linear folds the tokens into it, and a model may turn them
    to the front. So the inputs that it is made from must start with that axis too.
    """
    baseline = case.baseline
    sources = {name, *boundary(baseline.ancestors([name]))}.intersection(baseline.feeds)
    shapes = [np.shape(baseline.feeds[each]) for each in sources]
    sizes = {shape[0] for shape in shapes if len(shape) > 1}
    if len(sizes) != 1:
        return 0
    (size,) = sizes
    forms = map(baseline.fingerprints.get, (name, baseline.origin(name)))
    return size if any(each and each.shape[:1] == (size,) for each in forms) else 0


def _edge(sizes: Array) -> float:
    """Return the size at which the large values start, if they stand apart from the rest."""
    ordered = np.sort(sizes[sizes > 0], axis=None)
    upper = ordered[int(_GROUP * ordered.size) :]
    if upper.size < 2:
        return 0.0
    if (gaps := np.flatnonzero(upper[1:] >= _APART * upper[:-1])).size:
        return float(upper[gaps[-1] + 1])
    tail = float(ordered[int((1 - _GROUP) * (ordered.size - 1))])
    return tail if ordered[-1] >= _APART * tail else 0.0


def _apart(value: Array, is_small: Array, grid: Grid) -> Array:
    """Round the small values on a grid of their own."""
    small = np.where(is_small, value, 0)
    return np.where(is_small, Grid.fitted(small).round(small), grid.round(value))


def _shared_scale(value: Array, is_small: Array, facts: dict[str, object]) -> Reason:
    large, small = as_wide(value[~is_small]), as_wide(value[is_small])
    facts = facts | {"large": large[np.abs(large).argmax()], "small": np.abs(small).max()}
    rest = " set a step of {step:.2g} in {what}, which values of up to {small:.2g} must share."
    if large.size <= 2 * _GROUP * value.size:
        advice = "Quantise only this layer's weights, or smooth its input's large channels."
        return Reason(Evidence("A few outliers, of up to {large:.3g}," + rest, **facts), advice)
    if large.max() < 0 and np.ptp(large) < -large.max() / _APART:
        advice = "Use a mask constant that is only just large enough."
        return Reason(Evidence("A mask's constants, near {large:.3g}," + rest, **facts), advice)
    advice = "Keep the two kinds of value in separate tensors, or bring them to one range."
    return Reason(Evidence("Values of up to {large:.3g}" + rest, **facts), advice)
