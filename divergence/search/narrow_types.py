"""Measures what a 16-bit type does to a region, and so tells its rounding from a fault.

Such a type's tolerance is wide, so that values still pair. Weights that are 5% off fit within
bfloat16's. So it is only a first test: each region is then held to its measured rounding.
"""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from divergence.numerics.arithmetic import Precision
from divergence.numerics.compare import Difference, compare
from divergence.numerics.dtypes import epsilon, is_float
from divergence.numerics.tolerances import is_narrow
from divergence.numerics.values import shaped_like
from divergence.program.program import Given, boundary, results_of
from divergence.search.arithmetic import simulate
from divergence.search.finding import Allowance, Finding, Kind, Region, Tensors
from divergence.search.local_error import run_perturbed
from divergence.search.state import Search

# Kernels round in other places than the simulation. The worst element varies more than the rms.
_RMS_MARGIN, _ERROR_MARGIN = 3, 4
_TYPICAL_ROUNDING = 1 / 4  # of an ulp


def narrow_type(search: Search, region: Region) -> np.dtype[Any] | None:
    """Return the coarsest float under 32 bits that a region gives, reads or works in.

    A quantised region has none: its scales decide how it rounds.
    """
    if region.is_quantised:
        return None
    names = [region.value, *boundary(region.nodes), *results_of(region.nodes)]
    found = filter(None, map(search.subject.fingerprints.get, names))
    return max((each.dtype for each in found if is_narrow(each.dtype)), key=epsilon, default=None)


def held_to_its_type(search: Search, finding: Finding) -> Finding:
    """Mark a finding as a fault if its error exceeds its type's rounding, also in float32."""
    local, narrow = finding.local, narrow_type(search, finding.region)
    seen = local.difference
    if narrow is None or seen.kind != "values" or _usual(narrow).covers(seen):
        return finding
    tensors = search.tensors(finding)
    allowed = _allowance(search, finding.region, tensors, narrow, local.by_parts)
    if allowed.covers(seen):
        return finding
    wide = in_float32(search, finding, tensors)
    if wide.failure or allowed.covers(wide):
        return finding
    tolerance = min(local.tolerance, allowed.error)
    seen = compare(tensors.expected, tensors.actual, tolerance, by_parts=local.by_parts)
    local = replace(local, difference=seen, tolerance=tolerance, kind=Kind.WRONG, exceeds=allowed)
    return replace(finding, local=local)


def is_narrow_rounding(search: Search, finding: Finding, narrow: np.dtype[Any]) -> bool:
    """Tell whether rounding to a narrow type explains a finding's error, by measuring it."""
    local = finding.local
    if local.exceeds:
        return False
    if local.kind is Kind.ROUNDS and _usual(narrow).covers(local.difference):
        return True
    tensors = search.tensors(finding)
    if local.kind is not Kind.ROUNDS:
        return in_float32(search, finding, tensors).error <= local.tolerance
    allowed = _allowance(search, finding.region, tensors, narrow, local.by_parts)
    return allowed.covers(local.difference) or allowed.covers(in_float32(search, finding, tensors))


def in_float32(
    search: Search, finding: Finding, tensors: Tensors, constants: Given = None
) -> Difference:
    """Run the subject's own ops in float32, on the baseline's inputs and without its casts."""
    subject, region, given = search.subject, finding.region, {}
    stored = [node.outputs[0] for node in region.nodes if node.op_type == "Constant"]
    for name in [*boundary(region.nodes), *stored]:
        value = subject.result(region.nodes, tensors.subject_inputs, name)
        if is_float(value) and is_narrow(value.dtype):
            given[name] = _unrounded(search, name, value).astype(np.float32)
    given.update(constants or {})
    nodes = list(map(subject.widened, region.nodes))
    result = subject.guarded().result(nodes, tensors.subject_inputs, region.value, given)
    result = finding.local.aligned(result, tensors.expected)
    return compare(tensors.expected, result, by_parts=finding.local.by_parts)


def _unrounded(search: Search, name: str, value: Any) -> Any:
    """Return the baseline's value that one of the subject's was rounded from, if it has a pair."""
    if name not in search.pairs:
        return value
    clean = search.values.get(search.pairs[name].target)
    return clean.reshape(value.shape) if np.size(clean) == value.size else value


def _usual(narrow: np.dtype[Any]) -> Allowance:
    """Return what rounding a well-conditioned op's inputs, weights and result may cost."""
    return Allowance(error=2 * epsilon(narrow), rms=epsilon(narrow))


def _allowance(
    search: Search, region: Region, tensors: Tensors, narrow: np.dtype[Any], by_parts: bool
) -> Allowance:
    """Measure how far the baseline's own ops move when they round as the narrow type does.

    In a result of few elements the roundings can cancel by chance, so its inputs are also moved.
    """
    results = [
        simulate(search.baseline, region, tensors, cast("Precision", narrow.name)),
        run_perturbed(search, region, tensors, at_least=_TYPICAL_ROUNDING * epsilon(narrow)),
    ]
    error, rms = _usual(narrow)
    for result in results:
        moved = compare(tensors.expected, shaped_like(result, tensors.expected), by_parts=by_parts)
        if moved.kind == "values":
            error = max(error, _ERROR_MARGIN * moved.error)
            rms = max(rms, _RMS_MARGIN * moved.relative_rms)
    return Allowance(error, rms)
