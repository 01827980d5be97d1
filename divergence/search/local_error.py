"""Decides whether rounding explains a region's own error."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, is_float
from divergence.numerics.handle import Handle, holds_floats, on_host
from divergence.numerics.metrics import gain_and_rest
from divergence.numerics.tolerances import (
    FLOAT32_TOLERANCE,
    GATE_GAIN,
    MOST_OF,
    NOISE_MARGIN,
    ULPS_OF_ONE,
    accumulated_rounding,
    perturb_one_ulp,
    sum_tolerance,
    tolerance_of,
    type_tolerance,
    ulp_of,
)
from divergence.numerics.values import shaped_like
from divergence.program.op_types import FOURIER, GATED, SATURATING, TOTALS
from divergence.search.arithmetic import is_their_rounding
from divergence.search.choices import chooses
from divergence.search.finding import Finding, Kind, LocalError, Region, Tensors
from divergence.search.state import Search
from divergence.search.step_rounding import is_off_from_the_start, is_step_rounding

_EXACT = ("Floor", "Ceil", "Round", "Sign")  # these round nothing, so a narrow type excuses nothing
_INEXACT = ("exp", "pow", "log", "reciprocal", "rsqrt", "linspace")
_GAIN_SAMPLE = 1 << 16  # elements of a value on a device, which tell its gain as well as all do
_SUMS = ("Reduce", "Global", "Normalization", "CumSum", "Softmax")


def measure_region(
    search: Search,
    region: Region,
    tensors: Tensors,
    *,
    adds_up: bool = False,
    by_parts: bool = False,
) -> Finding:
    """Return a region with its error and its tolerance. `is_fault` tells whether to keep it.

    With `adds_up`, the region may be long enough for its ops' rounding to add up. With `by_parts`,
    its small parts are judged even if the outputs gave no sign of a fault in one.
    """
    tolerance = _region_tolerance(search, region, tensors)
    if adds_up and tolerance:
        steps = max(len(search.baseline.computing(region.ops)), 1)
        tolerance = min(tolerance * math.sqrt(steps), accumulated_rounding(tolerance))
    seen = compare(tensors.expected, tensors.actual, tolerance)
    if search.within_rounding and _is_rounding_of_a_gate(search, region, tensors, seen.worst):
        return Finding(region, LocalError(seen, max(tolerance, seen.error)), tensors)
    if 0 < seen.worst <= ULPS_OF_ONE and _saturates(search, region):
        tolerance = max(tolerance, seen.error)
    precision = search.subject.precision if seen.error > tolerance else None
    if precision and is_their_rounding(search.baseline, region, tensors, precision):
        tolerance = seen.error
    if seen.error > tolerance and is_off_from_the_start(region, tensors, tolerance):
        return Finding(region, LocalError(seen, tolerance), tensors)
    if seen.error > tolerance and is_step_rounding(search, region, tensors, seen):
        tolerance = seen.error
    local = LocalError(seen, tolerance)
    if seen.error > tolerance:
        if is_ill_conditioned(search, region, tensors, local):
            local = replace(local, kind=Kind.ILL_CONDITIONED)
    elif (by_parts or search.by_parts) and not _shares_a_scale(region):
        seen = compare(tensors.expected, tensors.actual, tolerance, by_parts=True)
        hidden = LocalError(seen, tolerance)
        if seen.error > tolerance and not is_ill_conditioned(search, region, tensors, hidden):
            local = hidden
    return Finding(region, local, tensors)


def is_fault(search: Search, local: LocalError) -> bool:
    """Tell whether a region's own error counts as a fault.

    That of an ill-conditioned op counts only if the outputs are clearly apart.
    """
    excused = local.kind is Kind.ILL_CONDITIONED and search.within_rounding
    return local.difference.error > local.tolerance and not excused


def _region_tolerance(search: Search, region: Region, tensors: Tensors) -> float:
    """Return the tolerance of the coarsest type, device mode or longest sum in a region."""
    if not (tolerance := tolerance_of(tensors.expected, tensors.actual)):
        return 0.0
    if not search.reduced_precision and all(node.op_type in _EXACT for node in region.nodes):
        return FLOAT32_TOLERANCE
    if search.reduced_precision:
        tolerance = max(tolerance, tolerance_of(*tensors.subject_inputs.values()))
    for program, ops in ((search.baseline, region.ops), (search.subject, region.nodes)):
        for op in ops:
            names = program.input_dependent.intersection(op.outputs)
            types = [found.dtype for name in names if (found := program.fingerprints.get(name))]
            tolerance = max(tolerance, program.rounding(op), *map(type_tolerance, types))
    return max(tolerance, sum_tolerance(_terms(region, tensors)))


def _shares_a_scale(region: Region) -> bool:
    return any(op.op_type in FOURIER for op in region.ops)


def _saturates(search: Search, region: Region) -> bool:
    """Tell whether each side is the same single op, such as Sigmoid, accurate only to ulps of 1."""
    ops = [*search.subject.computing(region.nodes), *search.baseline.computing(region.ops)]
    return len(ops) == 2 and ops[0].op_type.lower() == ops[1].op_type.lower() in SATURATING


def _is_rounding_of_a_gate(search: Search, region: Region, tensors: Tensors, gap: float) -> bool:
    """Tell whether one op such as SiLU is off only by its Sigmoid's ulps of 1, times its input."""
    ops = search.baseline.computing(region.ops)
    if len(ops) != 1 or ops[0].op_type not in GATED or not 0 < gap <= GATE_GAIN * ULPS_OF_ONE:
        return False
    inputs = filter(holds_floats, tensors.baseline_inputs.values())
    return any(gap <= ULPS_OF_ONE * max(each.max(), -each.min()) for each in inputs)


def _terms(region: Region, tensors: Tensors) -> int:
    """Estimate how many values the longest sum in a region adds up."""
    sums = [op.op_type for op in region.nodes if any(word in op.op_type for word in _SUMS)]
    floats = [value for value in tensors.subject_inputs.values() if is_float(value)]
    if not sums or not floats or not isinstance(tensors.expected, np.ndarray):
        return 1
    largest = max(floats, key=np.size)
    shrinks = largest.size // max(tensors.expected.size, 1)
    spatial = any(each not in ("LayerNormalization", "Softmax") for each in sums)
    along = math.prod(largest.shape[2:]) if spatial and shrinks <= 1 else 1
    return int(max(shrinks, along, *largest.shape[-1:]))


def is_ill_conditioned(search: Search, region: Region, tensors: Tensors, local: LocalError) -> bool:
    """Tell whether moving the inputs by one ulp moves the baseline about as far and as widely.

    Random moves mostly cancel in a long sum, whose own roundings need not. So where a region has
    one, its inputs are also all moved upward. In 16 bits that would excuse a sum that stalls.
    """
    seen, expected = local.difference, tensors.expected
    if seen.kind != "values" or not holds_floats(expected):
        return False
    if any(chooses(search.baseline, op) for op in region.ops):
        return False  # no error in a choice is a small one
    # A small part of a sum is off by the rounding of its large terms, in the subject's type.
    step = ulp_of(local.tolerance) if local.by_parts else 0.0
    has_a_sum = any(op.op_type in TOTALS for op in region.ops)
    is_wide = tolerance_of(expected, tensors.actual) <= FLOAT32_TOLERANCE
    for upward in (False, True) if has_a_sum and is_wide else (False,):
        moved = run_perturbed(search, region, tensors, at_least=step, upward=upward)
        noise = compare(expected, moved, local.tolerance / NOISE_MARGIN, by_parts=local.by_parts)
        is_as_far = noise.kind == "values" and seen.error <= NOISE_MARGIN * noise.error
        if is_as_far and seen.count <= 2 * noise.count and not _is_a_gain(tensors, moved):
            return True
    return False


def _is_a_gain(tensors: Tensors, moved: Array | Handle) -> bool:
    """Tell whether a result is off by a constant factor that noise cannot account for.

    A variance over n - 1 in place of n is no further off than noise, but always in one direction.
    """
    results = [tensors.expected, tensors.actual, moved]
    if isinstance(moved, Handle) and moved.size > _GAIN_SAMPLE:
        positions = np.random.default_rng(0).integers(moved.size, size=_GAIN_SAMPLE)
        results = [each.take(positions) for each in results]
    expected, actual, moved = map(on_host, results)
    gain, rest = gain_and_rest(expected, actual)
    own_gain, own_rest = gain_and_rest(expected, moved)
    by_chance = max(abs(own_gain), own_rest / math.sqrt(moved.size))
    return rest < MOST_OF * abs(gain) and abs(gain) > NOISE_MARGIN * by_chance


def run_perturbed(
    search: Search,
    region: Region,
    tensors: Tensors,
    seed: int = 0,
    at_least: float = 0.0,
    *,
    upward: bool = False,
) -> Any:
    """Run the baseline's region with its inputs moved by one ulp, and return a handle.

    The constants that it computes are moved too, since an exporter works those out in its own way.
    """
    program, inputs = search.baseline, tensors.baseline_inputs
    given = {
        name: perturb_one_ulp(inputs[name], seed + at, at_least, upward=upward)
        for at, name in enumerate(inputs)
    }
    for op in region.ops:
        if op.op_type in _INEXACT and not program.depends_on_input(op):
            value = program.result(region.ops, inputs, op.outputs[0], given)
            given[op.outputs[0]] = perturb_one_ulp(value, seed + op.index)
    result = program.result_as_handle(region.ops, inputs, region.target, given)
    return shaped_like(result, tensors.expected)
