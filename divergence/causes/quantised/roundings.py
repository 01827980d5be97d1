"""Repeats each of a quantised region's roundings alone in the baseline, to see what it costs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from divergence.causes.case import Case
from divergence.causes.quantised.weights import Weight, in_baseline
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, as_wide, is_float
from divergence.numerics.metrics import measure
from divergence.numerics.values import shaped_like
from divergence.program.op_types import QDQ, computes_in_integers, quantises

_WITH_WEIGHTS = ("MatMulInteger", "ConvInteger", "MatMulNBits")
_UNDERSTOOD = (*QDQ, "DynamicQuantizeLinear", *_WITH_WEIGHTS)
_UINT8_STEPS = 255


@dataclass(frozen=True)
class Grid:
    """The values that a quantised tensor can hold."""

    step: float
    low: float
    high: float
    is_dynamic: bool = False  # it is fitted to each batch at run time

    @classmethod
    def stored(cls, scale: Array, zero: Array) -> Grid:
        limits, step, middle = ml_dtypes.iinfo(zero.dtype), float(scale.item()), int(zero.item())
        return cls(step, (limits.min - middle) * step, (limits.max - middle) * step)

    @classmethod
    def fitted(cls, value: Array) -> Grid:
        low, high = float(value.min(initial=0)), float(value.max(initial=0))
        return cls((high - low) / _UINT8_STEPS or 1.0, low, high, is_dynamic=True)

    def round(self, value: Array, *, clip: bool = True) -> Array:
        rounded = np.rint(as_wide(value) / self.step) * self.step
        return np.asarray(rounded.clip(self.low, self.high) if clip else rounded, value.dtype)


@dataclass(frozen=True)
class Rounding:
    """The rounding of one tensor, with the relative rms error that it alone gives the region.

    `by_parts` is the same with each part of the result on its own scale.
    """

    error: float
    by_parts: float
    weight: Weight | None = None
    name: str = ""  # the baseline's value, and its grid, if this is no weight
    grid: Grid | None = None


def error_with(case: Case, name: str, value: Array) -> float:
    """Return the region's error by parts, with one of the baseline's values replaced."""
    return _errors(case, case.run_baseline(given={name: value}))[1]


def error_with_weight(case: Case, weight: Weight, value: Array) -> tuple[float, float]:
    """Return the region's error, whole and by parts, with other values for a weight.

    A weight that the exporter folded is not in the baseline, so its own error is used instead.
    """
    assert weight.origin is not None
    if weight.origin.name:
        return _errors(case, in_baseline(case, weight.origin, value))
    return (error := measure("rms", weight.origin.value, value)), error


def roundings(case: Case, weights: list[Weight]) -> tuple[list[Rounding], bool]:
    """Return the region's roundings, largest first, and whether that list is complete."""
    found, grids = list[Rounding](), list(_grids(case))
    for name, grid in dict(grids).items():
        if name and grid:
            result = case.run_baseline(given={name: grid.round(case.baseline_value(name))})
            found.append(Rounding(*_errors(case, result), name=name, grid=grid))
    found += [Rounding(*error_with_weight(case, w, w.value), w) for w in weights if w.origin]
    kinds = {node.op_type for node in case.nodes if quantises(node.op_type)}
    layers = sum(node.op_type in _WITH_WEIGHTS for node in case.nodes)
    is_whole = (
        all(kind in _UNDERSTOOD or computes_in_integers(kind) for kind in kinds)
        and all(name and grid for name, grid in grids)
        and all(each.origin or each.levels.size == 1 for each in weights)
        and len(weights) >= layers
        and all(math.isfinite(each.error) for each in found)
    )
    return sorted(found, key=lambda each: -each.by_parts), is_whole


def beside_clipping(case: Case, found: list[Rounding]) -> tuple[float, float]:
    """Return the error that the region's ranges do not account for, and what its steps may cost.

    Unlike rounding, clipping can be repeated exactly. So it excuses only the error that it makes,
    and not any other of that size.
    """
    target, clipped = case.region.target, dict[str, Array]()
    grids = [(name, grid) for name, grid in _grids(case) if grid]
    for name, grid in grids:
        if name != target:
            clipped[name] = grid.round(clipped.get(name, case.baseline_value(name)))
    result = case.run_baseline(given=clipped)
    for name, grid in grids:
        if name == target:
            result = grid.round(result)
    expected, actual = case.tensors.expected, case.tensors.actual
    result, steps = shaped_like(result, expected), [each.error for each in found if each.weight]
    if not is_float(expected):  # the same steps must give the very same choices
        return compare(result, actual).relative_rms, math.hypot(*steps)
    left = _errors(case, expected + (actual - result))[0]
    for name, grid in grids:
        rounded = grid.round(case.baseline_value(name), clip=False)
        steps.append(_errors(case, case.run_baseline(given={name: rounded}))[0])
    return left, math.hypot(*steps)


def _errors(case: Case, result: Any) -> tuple[float, float]:
    expected = case.tensors.expected
    result = shaped_like(result, expected)
    by_parts = compare(expected, result, by_parts=True).relative_rms
    # The first must be in the measure that the region's own error was taken in.
    return by_parts if case.local.by_parts else compare(expected, result).relative_rms, by_parts


def _grids(case: Case) -> Iterator[tuple[str, Grid | None]]:
    """Yield each quantised activation: the baseline's name for it, and its grid, where known."""
    graph = case.search.graphs[1]
    for node in (each for each in case.nodes if graph.depends_on_input(each)):
        if node.op_type == "DynamicQuantizeLinear":
            name = _in_baseline(case, node.inputs[0])
            yield name, Grid.fitted(case.baseline_value(name)) if name else None
        elif node.op_type == "QuantizeLinear":
            scale, zero = [*map(case.subject_value, node.inputs[1:]), np.zeros((), np.uint8)][:2]
            is_plain = scale.size == 1 and not is_float(zero)
            yield _in_baseline(case, node.inputs[0]), Grid.stored(scale, zero) if is_plain else None
        elif quantises(node.op_type):
            for name in (*node.inputs, *node.outputs):
                maker = graph.producer.get(name)
                is_new = not (maker in case.nodes and maker and maker.op_type in QDQ)
                if is_new and (scaling := graph.scaling(name)):
                    yield _in_baseline(case, name), Grid.stored(*scaling)


def _in_baseline(case: Case, name: str) -> str:
    """Return the baseline's name for a subject tensor, or "" if it has none.

    It has one if it is an input of the region, or is only reshaped or quantised before the end.
    """
    pairs, later = case.search.pairs, case.subject.descendants([name], set(case.nodes))
    if name in case.tensors.subject_inputs and name in pairs:
        target = pairs[name].target
        known = case.tensors.baseline_inputs
        same = (
            each for each in known if case.baseline.origin(each) == case.baseline.origin(target)
        )
        return target if target in known else next(same, "")
    is_last = all(op.op_type in QDQ or case.subject.is_alias(op) for op in later)
    return case.region.target if is_last else ""
