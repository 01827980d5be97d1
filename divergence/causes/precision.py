"""`precision` and `non-finite`: the candidate runs out of bits or of range."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from divergence.causes import attribute
from divergence.causes.case import Case, Diagnosis, Remedy
from divergence.causes.graft import graft
from divergence.causes.wording import show, underneath
from divergence.graph.patch import edited, with_attributes
from divergence.graph.program import Op, boundary, products
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import is_float, largest
from divergence.numerics.rounding import is_narrow
from divergence.numerics.values import arrays, peak

_COARSE = 0.05  # eight bits seldom move an op without weights this far
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def explain(case: Case) -> Diagnosis | None:
    finding = case.finding
    if finding.amplifier and not case.same_graph:
        advice = "Use a stable form, such as log_softmax or logsigmoid."
        return Diagnosis("precision", underneath(case), advice=advice)
    if finding.overflows:
        return Diagnosis(
            "non-finite",
            f"In float32 its values reach {peak(case.evidence.expected):.3g}, which "
            f"{case.evidence.actual.dtype} cannot hold. The overflow starts here; the CPU hides it "
            "by computing in float32.",
            advice="Keep this op in float32, with those after it until the values are small again.",
        )
    if case.search.lossy:
        return _fewer_bits(case)
    if finding.sensitive and case.stage != "optimizer":
        return Diagnosis(
            "precision",
            "It is ill-conditioned on these inputs: moving them by one ulp changes its result "
            "about as much, so neither side is wrong.",
            advice="Compute it in a wider type, or centre and scale its inputs first.",
        )
    return None


def _fewer_bits(case: Case) -> Diagnosis | None:
    seen = case.finding.difference
    moves = f"moves its result by {seen.spread:.1e} of its typical size."
    if case.is_quantised:
        suspicious = seen.spread > _COARSE and not products(case.finding.nodes)
        if suspicious and (fault := attribute.explain(case)):
            return fault
        plausible = seen.spread < 0.5
        words = f"Quantisation {moves}"
        return _keep_wide(case, "precision", words, "unquantised") if plausible else None
    narrow = _narrow_type(case)
    if narrow is None or not (case.finding.rounding or _wider_cures(case, narrow)):
        return None
    if seen.kind == "non-finite":
        words = f"{_range(case, narrow)}. The overflow starts here."
        return _keep_wide(case, "non-finite", words, "in float32", largest(narrow))
    return _keep_wide(case, "precision", f"Rounding to {narrow} {moves}", "in float32")


def _range(case: Case, narrow: np.dtype[Any]) -> str:
    ops = case.finding.ops
    names = [case.finding.target, *boundary(ops), *(op.outputs[0] for op in ops[-8:])]
    reach = max(peak(case.reference_value(name)) for name in names)
    if reach > largest(narrow):
        return f"Its values reach {reach:.3g}, past {narrow}, which ends at {largest(narrow):.5g}"
    return f"A step inside it leaves the range of {narrow}"


def _narrow_type(case: Case) -> np.dtype[Any] | None:
    values = arrays([case.evidence.actual, *case.evidence.candidate_inputs.values()])
    prints = filter(None, (case.candidate.prints.get(n.outputs[0]) for n in case.finding.nodes))
    types = [value.dtype for value in values] + [found.dtype for found in prints]
    return next(filter(is_narrow, types), None)


def _wider_cures(case: Case, narrow: np.dtype[Any]) -> bool:
    """Run the candidate's own nodes in float32, on the reference's inputs and without its casts."""
    finding, pairs, evidence = case.finding, case.search.pairs, case.evidence
    if finding.difference.kind == "non-finite" and peak(evidence.expected) > largest(narrow):
        return True  # no kernel could have stored it
    given = {}
    for name in [*boundary(finding.nodes), *case.constants]:
        if is_float(value := case.candidate_value(name)):
            clean = (
                evidence.reference_inputs.get(pairs[name].target, value) if name in pairs else value
            )
            given[name] = clean.reshape(value.shape).astype(np.float32)
    casts: dict[Op, Op] = {
        node: edited(node, with_attributes({"to": TensorProto.FLOAT}))
        for node in case.nodes
        if node.kind == "Cast" and any(a.i in _HALVES for a in node.proto.attribute)
    }
    return compare(evidence.expected, case.run_candidate(casts, given)).error <= finding.allowed


def _keep_wide(case: Case, cause: str, words: str, how: str, limit: float = np.inf) -> Diagnosis:
    grafted = graft(case, limit)
    if grafted is None:
        return Diagnosis(cause, words, advice=f"Keep this op {how}.")
    patch, names = grafted
    return Diagnosis(cause, words, (Remedy(f"keep {show(names)} {how}", patch),))
