"""`precision` and `non-finite`: the subject runs out of bits or of range."""

from itertools import product
from typing import Any

import numpy as np

from divergence.causes.case import Case
from divergence.causes.cause import A_GRAPH, A_RESULT, TWO_PROGRAMS, Diagnosis, cause
from divergence.causes.clauses import magnified_later
from divergence.causes.messages import Evidence
from divergence.causes.numeric.inner_overflow import inner_overflow
from divergence.causes.quantised.keep_float import keep_in_float32
from divergence.causes.second_runtime import float64_result, is_affordable, reference_result
from divergence.causes.stored.candidates import weight_candidates
from divergence.numerics.compare import agree
from divergence.numerics.dtypes import is_float, largest
from divergence.numerics.tolerances import MOST_OF
from divergence.numerics.values import peak, shaped_like
from divergence.program.op_types import QDQ
from divergence.program.program import boundary
from divergence.report.data import CauseName
from divergence.search.finding import Kind
from divergence.search.narrow_types import in_float32, is_narrow_rounding, narrow_type

_ON_AN_EDGE = 0.1  # of the values; another rounding mode would move half of them


@cause(cheap=True)
def precision(case: Case) -> Diagnosis | None:
    if case.finding.amplifier and not case.same_graph and _float64_resolves(case):
        words = Evidence("{seen} In float64 those values are right.", seen=magnified_later(case))
        advice = "Use a stable form, such as log_softmax or logsigmoid."
        return Diagnosis("precision", words, advice=advice)
    if case.search.reduced_precision:
        return _fewer_bits(case)
    if step := _one_step_apart(case):
        template = (
            "Both sides quantise here, and {count} values land one step of {step:.2g} apart: they "
            "round a bias or a sum in their own ways. Neither side is wrong."
        )
        words = Evidence(template, count=case.local.difference.count, step=step)
        return Diagnosis("precision", words, advice="Judge this model by its task's own metric.")
    if case.local.kind is Kind.ILL_CONDITIONED and case.stage != "optimizer":
        words = Evidence(
            "It is ill-conditioned on these inputs: moving them by one ulp changes its result "
            "about as much, so neither side is wrong."
        )
        advice = "Compute it in a wider type, or centre and scale its inputs first."
        return Diagnosis("precision", words, advice=advice)
    return None


@cause(TWO_PROGRAMS, A_GRAPH, A_RESULT)
def lost_digits(case: Case) -> Diagnosis | None:
    """Blame accumulated rounding, as in a long sum, if the same nodes agree in float64."""
    is_plain = case.local.difference.kind == "values" and not case.search.reduced_precision
    if not (is_plain and is_affordable(case) and case.agrees(float64_result(case))):
        return None
    if case.agrees(reference_result(case)):
        return None  # then it is the other runtime that cures it, and not the wider type
    words = "Its rounding errors add up: in float64, the same nodes give {baseline}'s result."
    advice = "Compute it in float64, or add up a long sum in stages."
    return Diagnosis("precision", Evidence(words), advice=advice)


def _float64_resolves(case: Case) -> bool:
    """Tell whether the element that is furthest off comes right in float64."""
    tensors, index = case.tensors, case.local.difference.index
    if case.graph:
        result = float64_result(case)
    else:
        inputs = tensors.subject_inputs | case.constants
        wide = {name: each.astype(np.float64) for name, each in inputs.items() if is_float(each)}
        result = case.run_subject(given=wide)
    if not is_float(result) or result.size != tensors.expected.size:
        return False
    right = float(tensors.expected[index])
    gap = abs(float(shaped_like(result, tensors.expected)[index]) - right)
    return gap <= MOST_OF * abs(float(tensors.actual[index]) - right)


def _one_step_apart(case: Case) -> float | None:
    """Return the region's last quantisation step, if a few values are off by just one step."""
    seen, last = case.local.difference, case.subject.producer.get(case.region.value)
    if case.same_graph or last is None or last.op_type not in QDQ or seen.kind != "values":
        return None
    step = float(np.max(case.subject_value(last.inputs[1])))
    return step if seen.worst < 1.5 * step and seen.count <= _ON_AN_EDGE * seen.size else None


def _fewer_bits(case: Case) -> Diagnosis | None:
    narrow = narrow_type(case.search, case.region)
    if narrow is None:
        return _on_integers(case)
    is_non_finite = case.local.difference.kind == "non-finite"
    is_too_large = is_non_finite and peak(case.tensors.expected) > largest(narrow)
    if not (is_too_large or is_narrow_rounding(case.search, case.finding, narrow)):
        return _constant_out_of_range(case, narrow)
    if is_non_finite:
        return _keep_wide(case, "non-finite", _overflow(case, narrow), largest(narrow))
    if overflow := inner_overflow(case, narrow):
        return overflow
    words = Evidence("Rounding to {dtype} moves its result that far.", dtype=narrow)
    return _keep_wide(case, "precision", words, largest(narrow))


def _on_integers(case: Case) -> Diagnosis | None:
    """Blame rounding if an op on quantised integers is at most one step off.

    An op that a quantiser left on integers, such as Resize, may truncate its result.
    """
    scaling = case.graph.scaling(case.region.value) if case.graph else None
    seen = case.local.difference
    if case.is_quantised or scaling is None or seen.worst > 1.5 * float(scaling[0]):
        return None
    template = "It computes on integers, and its result is at most one step of {step:.2g} off."
    return Diagnosis(
        "precision", Evidence(template, step=float(scaling[0])), advice="Keep it in float."
    )


def _constant_out_of_range(case: Case, narrow: np.dtype[Any]) -> Diagnosis | None:
    """Find a constant, such as a mask's fill, that the narrow type cannot hold and was clamped."""
    too_large = [
        each.value for each in weight_candidates(case) if peak(each.value) > largest(narrow)
    ]
    for (name, stored), right in product(case.constants.items(), too_large):
        if stored.dtype != narrow or stored.shape != right.shape:
            continue
        fits = np.abs(right) < peak(stored)
        keeps_signs = (np.sign(right) == np.sign(stored))[~fits].all()
        is_clamped = keeps_signs and agree(right[fits], stored[fits])
        if not is_clamped:
            continue
        wide = in_float32(case.search, case.finding, case.tensors, {name: right})
        if wide.error <= case.local.tolerance:
            template = (
                "{name!r} reaches {right:.3g} in {baseline}, which {dtype} cannot hold, and is "
                "clamped to {stored:.5g}. With the whole value, in float32, it agrees."
            )
            figures = {"right": peak(right), "stored": peak(stored), "dtype": narrow}
            words = Evidence(template, name=case.subject.weight_name(name) or name, **figures)
            return _keep_wide(case, "precision", words, largest(narrow))
    return None


def _overflow(case: Case, narrow: np.dtype[Any]) -> Evidence:
    ops = case.region.ops
    names = [case.region.target, *boundary(ops), *(op.outputs[0] for op in ops[-8:])]
    reach, end = max(peak(case.baseline_value(name)) for name in names), largest(narrow)
    words = "Its values reach {reach:.3g}, past {dtype}, which ends at {end:.5g}."
    words = words if reach > end else "A step inside it leaves the range of {dtype}."
    words += " The overflow starts here."
    if case.result.impacts[case.finding].is_hidden:
        words += " These outputs do not show it, so it has no share of their error."
    return Evidence(words, reach=reach, dtype=narrow, end=end)


def _keep_wide(case: Case, tag: CauseName, words: Evidence, limit: float) -> Diagnosis:
    remedy = keep_in_float32(case, limit) if case.is_leading else None
    return Diagnosis(
        tag, words, (remedy,) if remedy else (), "" if remedy else "Keep this op in float32."
    )
