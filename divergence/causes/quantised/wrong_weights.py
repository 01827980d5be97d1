"""`weights`: a layer's integers were not made from the baseline's floats."""

import numpy as np

from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, Remedy
from divergence.causes.messages import Evidence, Wording
from divergence.causes.quantised.weights import Weight, in_baseline
from divergence.causes.stored.patch import first_reader, weight_patch
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array
from divergence.numerics.values import shaped_like

_SOME_STEPS = 0.2  # in rms; values on the edge between two levels account for less
_LEAST_FACTOR = 0.02  # quantisers that search for better levels shrink the weights by less


def other_weights(case: Case, off: list[Weight]) -> Diagnosis | None:
    """Blame the weights if quantising the baseline's with the file's scales halves the error."""
    leaves = _left_by_requantising(case, off)
    if not leaves < 1 / 2:
        return None
    template = (
        "it is {steps:.2g} steps from that in rms, where rounding allows half of one. Those values "
        "on the same scales take {gone:.0%} of its error away."
    )
    return _diagnosis(
        case, off, Evidence(template, steps=off[0].steps_off, gone=1 - leaves), leaves
    )


def scaled_weights(case: Case, weights: list[Weight]) -> Diagnosis | None:
    """Find a weight that was quantised from a multiple of the baseline's.

    In four bits, weights that are a fifth too large are less than one step off. The baseline must
    come nearer to the subject with that factor, which it would not if the subject made up for it.
    """
    for weight in weights:
        origin = weight.origin
        if origin is None or weight.is_bias or weight.steps_off < _SOME_STEPS:
            continue
        factor = _factor(origin.value, weight.value)
        scaled = origin.value * np.float32(factor)
        if abs(factor - 1) < _LEAST_FACTOR or weight.steps_from(scaled) > weight.steps_off / 2:
            continue
        leaves, actual = _left_by_requantising(case, [weight]), case.tensors.actual
        is_nearer = leaves < 1
        if origin.name and not is_nearer:  # scales that are too small for those weights clip them
            moved = shaped_like(in_baseline(case, origin, scaled), actual)
            before = compare(actual, case.tensors.expected).relative_rms
            is_nearer = compare(actual, moved).relative_rms < before
        if is_nearer:
            template = "its integers are the nearest to those values times {factor:.3g}."
            return _diagnosis(case, [weight], Evidence(template, factor=factor), leaves)
    return None


def _factor(exact: Array, rounded: Array) -> float:
    """Return the multiple of one tensor that is nearest to another."""
    size = float(np.vdot(exact, exact))
    return float(np.vdot(exact, rounded)) / size if size else 1.0


def _requantised(weights: list[Weight]) -> dict[str, Array]:
    return {e.name: e.pack(e.levels_of(e.origin.value)) for e in weights if e.origin}


def _left_by_requantising(case: Case, weights: list[Weight]) -> float:
    """Return the part of the region's rms error that stays with the baseline's weights."""
    expected, result = case.tensors.expected, case.run_subject(given=_requantised(weights))
    after = compare(expected, shaped_like(result, expected)).relative_rms
    return after / case.local.difference.relative_rms


def _diagnosis(case: Case, weights: list[Weight], how: Evidence, leaves: float) -> Diagnosis:
    first, baseline = weights[0], Wording(case.result.stage).baseline
    assert first.origin is not None
    template = "{name!r} was not quantised from {baseline}'s {weight}: {how}"
    words = Evidence(template, name=first.name, weight=first.origin.label or "constant", how=how)
    gist = f"quantise again from {baseline}'s weights"
    patch = weight_patch(case, _requantised(weights), private=False) if leaves < 1 else None
    remedies = (Remedy(gist, patch, leaves=leaves),) if patch else ()
    advice, node = f"Quantise again from {baseline}'s weights.", first_reader(case, first.name)
    return Diagnosis("weights", words, remedies, advice, node=node)
