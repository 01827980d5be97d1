"""`weights`: a stored tensor differs from the baseline's, and with that one the region agrees."""

import numpy as np

from divergence.causes.case import Case
from divergence.causes.cause import NOTHING_MISSING, TWO_PROGRAMS, Diagnosis, Remedy, cause
from divergence.causes.messages import Evidence, Wording
from divergence.causes.stored.candidates import WeightCandidate, fitting, weight_candidates
from divergence.causes.stored.differences import how_it_differs, origin_of, was_never_loaded
from divergence.causes.stored.patch import first_reader, weight_patch
from divergence.causes.stored.substitution import are_intact, substitution
from divergence.numerics.compare import agree
from divergence.numerics.dtypes import Array, as_wide, is_float
from divergence.program.program import Place
from divergence.report.data import CauseName


@cause(TWO_PROGRAMS, NOTHING_MISSING, cheap=True, topic="weights")
def weights(case: Case) -> Diagnosis | None:
    given = substitution(case)
    return _diagnosis(case, given) if given and not are_intact(case, given) else None


@cause(TWO_PROGRAMS, NOTHING_MISSING, cheap=True)
def misplaced_weights(case: Case) -> Diagnosis | None:
    """Test whether the subject has the baseline's own values, but transposed or swapped."""
    given = substitution(case)
    return _diagnosis(case, given) if given else None


def _diagnosis(case: Case, given: dict[str, WeightCandidate]) -> Diagnosis:
    name, option = next(iter(given.items()))
    template = "{name!r} differs from {baseline}'s {weight}: {how}{origin}."
    if len(given) > 1:
        template += " {count} of this node's weights differ."
    stored = case.constants[name]
    words = Evidence(
        template,
        name=case.subject.weight_name(name) or name,
        weight=option.label or "value there",
        how=how_it_differs(stored, option.value),
        origin=_origin(case, name, option),
        count=len(given),
    )
    values, node = {n: each.value for n, each in given.items()}, first_reader(case, name)
    if option.label and was_never_loaded(option.value, stored):
        advice = f"Load the checkpoint into {Wording(case.result.stage).baseline}."
        return Diagnosis("weights", words, advice=advice, node=node, blames_baseline=True)
    if patch := weight_patch(case, values, private=any(each.folded for each in given.values())):
        gist = f"use {Wording(case.result.stage).baseline}'s values"
        remedy = Remedy(f"{gist} for {', '.join(map(repr, given))}", patch, gist=gist)
        # Newer opsets take as an input what older ones had as the attribute `axes`.
        is_axes = node and node.op_type.startswith("Reduce") and not is_float(stored)
        place = _place_of(case, option) if node is not case.region.node else None
        tag: CauseName = "attribute" if is_axes else "weights"
        return Diagnosis(tag, words, (remedy,), place=place, node=node)
    return Diagnosis("weights", words, advice="Load the same weights into both.", node=node)


def _place_of(case: Case, option: WeightCandidate) -> Place | None:
    """Return where the module uses a weight, if the subject is a graph."""
    readers = (op for op in case.torch_ops if option.name in op.inputs)
    return next((op.place for op in readers), None) if case.graph else None


def _has_a_norm_folded_in(case: Case, stored: Array) -> bool:
    folded = [each for each in weight_candidates(case) if "BatchNorm folded" in each.label]
    return any(agree(each.value, stored) for each in fitting(case, stored, folded))


def _origin(case: Case, name: str, option: WeightCandidate) -> Evidence | None:
    variant, stored = case.result.stage.baseline, case.constants[name]
    if variant.is_graph:
        is_used = variant.model.is_stored(name) and bool(case.baseline.consumers.get(name))
        is_known = is_used and np.array_equal(variant.model.array(name), stored)
    else:
        is_known = variant.module.has_weight(stored)
    is_elsewhere = (
        is_known and not np.array_equal(stored.T, option.value) and np.ptp(as_wide(stored))
    )
    if is_elsewhere:
        return Evidence(". {Baseline} has those values too, and uses them elsewhere")
    if not option.folded and _has_a_norm_folded_in(case, stored):
        nearby = [*case.region.nodes, *case.subject.consumers[case.region.value]]
        is_kept = any(op.op_type == "BatchNormalization" for op in nearby)
        kept = ", which {subject} also keeps, and so applies twice" if is_kept else ""
        return Evidence(f". It has the BatchNorm after it folded in{kept}")
    return origin_of(stored, option.value) if option.label else None
