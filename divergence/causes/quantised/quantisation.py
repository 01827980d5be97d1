"""`precision` if a quantised region's rounding explains its error; `weights` if they are wrong."""

import math
from dataclasses import replace

import numpy as np

from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, Need, cause
from divergence.causes.messages import Evidence
from divergence.causes.quantised.keep_float import keep_unquantised, unchecked_advice
from divergence.causes.quantised.reasons import reason_for
from divergence.causes.quantised.roundings import Rounding, beside_clipping, roundings
from divergence.causes.quantised.simulation import simulated_error
from divergence.causes.quantised.weights import Weight, quantised_weights
from divergence.causes.quantised.wrong_weights import other_weights, scaled_weights
from divergence.causes.stored.patch import first_reader
from divergence.dialect import planning
from divergence.numerics.dtypes import as_wide, is_float
from divergence.numerics.metrics import measure
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, INT8_RMS, NO_ROUNDING_RMS
from divergence.numerics.values import arrays
from divergence.program.program import products

_MARGIN = 3  # times what the roundings cost one by one, since they may also line up
_OFF_BY = 0.5  # steps, in rms, between the stored integers and the nearest ones
_MOST = 0.8  # the share of the squared error that a remedy should remove
_MOVES = "Quantisation moves its result that far."
_SIMULATED = (
    "Rounding its inputs, weights and result to as few bits moves {baseline} about as far. Its "
    "weights were not checked."
)

_QUANTISED = Need(
    lambda case: case.is_quantised and case.search.reduced_precision, "it is not quantised"
)


def _is_coarse(case: Case) -> bool:
    """Tell whether an op without weights is further off than eight bits usually leave it."""
    seen = case.local.difference
    return (
        seen.kind == "values" and seen.relative_rms > INT8_RMS and not products(case.region.nodes)
    )


@cause(_QUANTISED, Need(lambda case: not _is_coarse(case), "its error is unusual"), cheap=True)
def quantisation(case: Case) -> Diagnosis | None:
    return _explain(case)


@cause(_QUANTISED, Need(_is_coarse, "its error is usual"), cheap=True)
def coarse_quantisation(case: Case) -> Diagnosis | None:
    return _explain(case)


def _explain(case: Case) -> Diagnosis | None:
    """Repeat the region's roundings, and see whether they add up to its error."""
    rms = case.local.difference.relative_rms
    if case.local.difference.kind != "values":
        return _infinite_scale(case)
    weights = [_unless_unrelated(each, rms) for each in quantised_weights(case)]
    if fault := scaled_weights(case, weights):
        return fault
    if off := [each for each in weights if each.steps_off > _OFF_BY]:
        if fault := other_weights(case, off):
            return fault
        if any(each.steps_off > 2 * _OFF_BY and not each.is_bias for each in off):
            return None  # methods such as GPTQ move weights too, but not this far
    found, is_whole = roundings(case, weights)
    if _is_within(rms, math.hypot(*(each.error for each in found))):
        may_clip = is_whole and rms > INT8_RMS and any(each.grid for each in found)
        if may_clip and not _is_within(*beside_clipping(case, found)):
            return None
        return _rounding(case, found)
    # Some roundings happen inside a kernel, and cannot be repeated one by one.
    return _rounding(case, []) if not is_whole and _is_as_simulated(case) else None


def _is_within(rms: float, rounding: float) -> bool:
    return rms <= _MARGIN * rounding + FLOAT32_TOLERANCE


def _is_as_simulated(case: Case) -> bool:
    rms = case.local.difference.relative_rms
    return rms < NO_ROUNDING_RMS and rms <= _MARGIN * simulated_error(case)


def _infinite_scale(case: Case) -> Diagnosis | None:
    """Blame a non-finite scale, if the result is finite without it.

    Calibration on an infinity leaves such a scale, and zero times that is NaN.
    """
    steps = (node for node in case.nodes if node.op_type == "DequantizeLinear")
    scales = {node.inputs[1]: case.subject_value(node.inputs[1]) for node in steps}
    broken = [name for name, value in scales.items() if _count_non_finite(value)]
    if not broken or not _count_non_finite(case.tensors.actual):
        return None
    after = case.run_subject(given={name: np.ones_like(scales[name]) for name in broken})
    if not isinstance(after, np.ndarray) or _count_non_finite(after):
        return None
    template = (
        "The scale {name!r} is not finite, which is what calibration gives for a tensor that holds "
        "an infinity, such as a mask's. With a finite scale, its result is finite."
    )
    other = f"Use a finite mask constant, or let {planning()} find all the nodes to keep."
    words, remedy = Evidence(template, name=broken[0]), keep_unquantised(case, [], with_own=True)
    if remedy is None:
        return Diagnosis("non-finite", words, advice=other)
    return Diagnosis("non-finite", words, (remedy,), also_try=other)


def _count_non_finite(value: object) -> int:
    return sum(int((~np.isfinite(as_wide(each))).sum()) for each in arrays(value) if is_float(each))


def _rounding(case: Case, found: list[Rounding]) -> Diagnosis:
    total, leading = sum(each.by_parts**2 for each in found), list[Rounding]()
    while sum(each.by_parts**2 for each in leading) < _MOST * total:
        leading.append(found[len(leading)])
    stands_out = leading and leading[0].by_parts ** 2 > total / 2
    if not case.is_leading:
        return Diagnosis("precision", Evidence(_MOVES if found else _SIMULATED))
    reason = reason_for(case, leading[0]) if stands_out else None
    template = _MOVES if found else _SIMULATED
    if reason:
        template += " {why}"
    words = Evidence(template, why=reason and reason.evidence)
    static = [each.name for each in leading if each.grid and not each.grid.is_dynamic]
    remedy = keep_unquantised(case, static, with_own=len(static) < len(leading))
    other, weight = reason.advice if reason else "", leading[0].weight if stands_out else None
    reader = first_reader(case, weight.name) if weight else None
    node = reader if reader and reader.op_type == "Gather" else None  # and not what it feeds
    if remedy is None:
        advice = f"{other} {unchecked_advice(case)}".strip()
        return Diagnosis("precision", words, advice=advice, node=node)
    leaves = math.sqrt(1 - _MOST) if len(leading) < len(found) else 0.0
    remedies = (replace(remedy, leaves=leaves),)
    return Diagnosis("precision", words, remedies, node=node, also_try=other)


def _unless_unrelated(weight: Weight, rms: float) -> Weight:
    """Drop a weight's float origin if the two differ far more than the region's results do.

    Such a weight has had something folded into it.
    """
    gap = measure("rms", weight.origin.value, weight.value) if weight.origin else 0.0
    is_unrelated = weight.steps_off > _OFF_BY and gap > 2 * _MARGIN * rms and not weight.is_bias
    return replace(weight, origin=None) if is_unrelated else weight
