"""Decides what to blame for a jump in the drift: the op that magnifies, or one before it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from divergence import budgets
from divergence.numerics.compare import compare, errors
from divergence.numerics.dtypes import Array, as_wide, epsilon, is_float
from divergence.numerics.handle import on_host
from divergence.numerics.tolerances import (
    DRIFT_ULPS,
    FAR_OFF,
    MOST_OF,
    NOISE_MARGIN,
    SMALLEST_SCALE,
    tolerance_of,
)
from divergence.program.op_types import FOURIER, MATMUL_LIKE
from divergence.program.program import boundary
from divergence.search.finding import Finding, Kind, LocalError, Region, Tensors
from divergence.search.local_error import measure_region, run_perturbed
from divergence.search.state import Search

_CANCELLING = ("ReduceSum", "ReduceMean", "ReduceLogSum", "ReduceLogSumExp")
_SEEDS = (0, 10, 20)  # one perturbation may happen to cancel at some element


def as_amplifier(region: Region, tensors: Tensors, tolerance: float = 0.0) -> Finding:
    """Make the finding for a region that magnifies the rounding differences in its inputs."""
    local = LocalError(compare(tensors.expected, tensors.actual), tolerance, Kind.AMPLIFIES)
    return Finding(region, local, tensors)


def blame(search: Search, region: Region, tensors: Tensors) -> Finding:
    """Return the amplifier's finding, or that of an upstream op whose own error sets it off."""
    found = as_amplifier(region, tensors, tolerance_of(tensors.expected, tensors.actual))
    for producer in islice(_upstream(search, region), budgets.UPSTREAM_OPS):
        # A sum's error is relative to its terms, so one small result that is far off shows nothing.
        sums = any(op.op_type in MATMUL_LIKE or op.op_type in _CANCELLING for op in producer.nodes)
        judge = _as_fault_in_a_part if sums else _as_culprit
        if culprit := judge(search, producer, found):
            return culprit
    return found


def _upstream(search: Search, start: Region) -> Iterator[Region]:
    """Yield the regions that feed a region, breadth first."""
    queue, seen = [start], set()
    for region in queue:
        for name in boundary(region.nodes):
            made = name in search.subject.producer and name in search.subject.input_dependent
            if made and name in search.pairs and name not in seen:
                seen.add(name)
                queue.append(search.region(name, search.pairs[name].target))
                yield queue[-1]


def _as_culprit(search: Search, producer: Region, amplifier: Finding) -> Finding | None:
    """Return the producer's finding, if its far-off elements alone cause the amplifier's error."""
    tensors = search.run_region(producer)
    seen = compare(tensors.expected, tensors.actual)
    if not is_float(tensors.expected) or seen.kind != "values":
        return None
    is_spectrum = any(node.op_type in FOURIER for node in producer.nodes)
    if is_spectrum and seen.error <= DRIFT_ULPS * epsilon(tensors.expected.dtype):
        return None  # its quiet bins are only off by the rounding of the loud ones
    relative = _relative_errors(search, producer, tensors)
    if not relative.any():
        return None
    mixed = np.where(relative > 0, tensors.actual, tensors.expected)
    if not _sets_off(search, amplifier, producer, mixed):
        return None
    index = tuple(map(int, np.unravel_index(relative.argmax(), relative.shape)))
    seen = replace(seen, count=int(np.count_nonzero(relative)), index=index)
    return Finding(producer, LocalError(seen, tolerance_of(tensors.expected)), tensors, amplifier)


def _as_fault_in_a_part(search: Search, producer: Region, amplifier: Finding) -> Finding | None:
    """Return the producer's finding, if a wrong small part of it sets off the amplifier."""
    tensors = search.run_region(producer)
    finding = measure_region(search, producer, tensors, by_parts=True)
    local = finding.local
    is_hidden = local.by_parts and local.difference.error > FAR_OFF * local.tolerance
    return finding if is_hidden and _sets_off(search, amplifier, producer, tensors.actual) else None


def _sets_off(search: Search, amplifier: Finding, producer: Region, value: Array) -> bool:
    """Tell whether feeding `value` into the baseline reproduces the amplifier's error.

    `value` replaces the producer's result.
    """
    baseline, end = search.baseline, amplifier.region.target
    clean = search.values.get(producer.target)
    between = baseline.descendants([producer.target], set(baseline.ancestors([end])))
    given = {producer.target: value.astype(clean.dtype).reshape(clean.shape)}
    result = baseline.run_ops(between, search.values.get, [end], given)[end]
    error = compare(search.values.get(end), result).error
    return error >= amplifier.local.difference.share(MOST_OF)


def _relative_errors(search: Search, producer: Region, tensors: Tensors) -> Array:
    """Return each element's error relative to its own size, or 0 where rounding explains it."""
    expected = as_wide(tensors.expected)
    with np.errstate(all="ignore"):
        gap = np.abs(as_wide(tensors.actual) - expected)
        far = gap > FAR_OFF * tolerance_of(tensors.expected) * np.abs(expected)
        if len(search.subject.computing(producer.nodes)) == 1:  # several ops round several times
            drift = DRIFT_ULPS * epsilon(tensors.expected.dtype)
            far |= errors(tensors.expected, tensors.actual) > drift
        for seed in _SEEDS:
            if not far.any():
                break
            moved = on_host(run_perturbed(search, producer, tensors, seed))
            if is_float(moved) and moved.shape == expected.shape:
                far &= gap > NOISE_MARGIN * np.abs(as_wide(moved) - expected)
        return np.where(far, gap / np.maximum(np.abs(expected), SMALLEST_SCALE), 0)
