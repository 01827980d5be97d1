"""`precision` and `non-finite`: the subject runs out of bits or of range."""

from itertools import product
from typing import Any

import numpy as np
from onnx import TensorProto

from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, cause
from divergence.causes.clauses import magnified_later
from divergence.causes.messages import Evidence
from divergence.causes.quantised.keep_float import keep_in_float32
from divergence.causes.second_runtime import float64_result
from divergence.causes.stored.candidates import weight_candidates
from divergence.numerics.compare import Difference, agree, compare
from divergence.numerics.dtypes import epsilon, is_float, largest
from divergence.numerics.tolerances import MOST_OF, is_narrow
from divergence.numerics.values import peak, shaped_like
from divergence.program.op_types import HALF_TYPES, QDQ
from divergence.program.program import Given, Op, boundary
from divergence.report.data import CauseName
from divergence.rewriter.patch import edited, with_attributes
from divergence.search.finding import Kind
from divergence.search.local_error import run_perturbed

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
    """Return the size of a region's last quantisation step, if few values are off, and by that."""
    seen, last = case.local.difference, case.subject.producer.get(case.region.value)
    if case.same_graph or last is None or last.op_type not in QDQ or seen.kind != "values":
        return None
    step = float(np.max(case.subject_value(last.inputs[1])))
    return step if seen.worst < 1.5 * step and seen.count <= _ON_AN_EDGE * seen.size else None


def _fewer_bits(case: Case) -> Diagnosis | None:
    narrow = None if case.is_quantised else _narrow_type(case)
    if narrow is None:
        return None
    if not _is_rounding(case, narrow):
        return _constant_out_of_range(case, narrow)
    if case.local.difference.kind == "non-finite":
        return _keep_wide(case, "non-finite", _overflow(case, narrow), largest(narrow))
    words = Evidence("Rounding to {dtype} moves its result that far.", dtype=narrow)
    return _keep_wide(case, "precision", words, largest(narrow))


def _is_rounding(case: Case, narrow: np.dtype[Any]) -> bool:
    """Tell whether the narrow type gives this error: stale weights can be within its tolerance."""
    seen, step = case.local.difference, epsilon(narrow)
    if case.local.kind is not Kind.ROUNDS:
        is_too_large = seen.kind == "non-finite" and peak(case.tensors.expected) > largest(narrow)
        return is_too_large or _in_float32(case).error <= case.local.tolerance
    if seen.relative_rms <= step:  # what storing its result alone may cost
        return True
    moved = run_perturbed(case.search, case.region, case.tensors, at_least=step)
    if seen.relative_rms <= step + 2 * compare(case.tensors.expected, moved).relative_rms:
        return True
    return _in_float32(case).relative_rms <= seen.relative_rms / 2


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
        if is_clamped and _in_float32(case, {name: right}).error <= case.local.tolerance:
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
    return Evidence(words + " The overflow starts here.", reach=reach, dtype=narrow, end=end)


def _narrow_type(case: Case) -> np.dtype[Any] | None:
    """Return a type with fewer bits than float32 that the region gives, reads or works in."""
    nodes = case.region.nodes
    names = [case.region.value, *boundary(nodes), *(node.outputs[0] for node in nodes)]
    for found in map(case.subject.fingerprints.get, names):
        if found and is_narrow(found.dtype):
            return found.dtype
    return None


def _in_float32(case: Case, constants: Given = None) -> Difference:
    """Run the subject's own nodes in float32, on the baseline's inputs and without its casts."""
    finding, pairs, tensors = case.finding, case.search.pairs, case.tensors
    given = {}
    for name in [*boundary(finding.region.nodes), *case.constants]:
        if is_float(value := case.subject_value(name)):
            clean = (
                tensors.baseline_inputs.get(pairs[name].target, value) if name in pairs else value
            )
            given[name] = clean.reshape(value.shape).astype(np.float32)
    given.update(constants or {})
    casts: dict[Op, Op] = {
        node: edited(node, with_attributes({"to": TensorProto.FLOAT}))
        for node in case.nodes
        if node.op_type == "Cast" and any(a.i in HALF_TYPES for a in node.proto.attribute)
    }
    return compare(tensors.expected, case.run_subject(casts, given), by_parts=case.local.by_parts)


def _keep_wide(case: Case, tag: CauseName, words: Evidence, limit: float) -> Diagnosis:
    remedy = keep_in_float32(case, limit) if case.is_leading else None
    return Diagnosis(
        tag, words, (remedy,) if remedy else (), "" if remedy else "Keep this op in float32."
    )
