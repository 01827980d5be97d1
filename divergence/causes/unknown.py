"""`unknown`: no experiment succeeded, so the user gets both sides' ops to compare by eye."""

from collections.abc import Sequence

from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis
from divergence.causes.clauses import fusion_advice, ops_with_arguments
from divergence.causes.gaps import after_region, before_region
from divergence.causes.messages import Evidence
from divergence.graph.products import is_foreign
from divergence.program.op_types import RECURRENT
from divergence.program.program import products


def unknown(case: Case, tried: Sequence[str], unrun: Sequence[str], broken: str) -> Diagnosis:
    """Say which topics were `tried`, which could not be, and which experiments are `broken`."""
    template = "No experiment explained the difference."
    if not case.same_graph:
        template += " {Baseline} runs {theirs}, and {subject} runs {ours}."
    if tried:
        template += " Tried, though that does not rule them out: {tried:join}."
    if unrun:
        template += " Could not be tried: {unrun:join}."
    words = Evidence(
        template + "{broken}",
        theirs=ops_with_arguments(case.baseline, case.region.ops),
        ours=ops_with_arguments(case.subject, case.region.nodes),
        tried=tried,
        unrun=unrun,
        broken=broken,
    )
    is_fused = any(is_foreign(node) or node.op_type in RECURRENT for node in case.region.nodes)
    lacks_layers = products(case.region.ops) > products(case.region.nodes) and not is_fused
    beside = (*before_region(case), *after_region(case)) if lacks_layers else ()
    return Diagnosis("unknown", words, advice=fusion_advice(case), beside=beside)
