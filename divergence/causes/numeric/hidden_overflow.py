"""`non-finite`: a 16-bit result overflows on a device, and the CPU hides that."""

from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import Diagnosis, Need, cause
from divergence.causes.messages import Evidence, everywhere
from divergence.causes.runtime.device_patch import Patching, as_remedy, no_patch
from divergence.numerics.values import peak
from divergence.report.text import listed
from divergence.rewriter.equivalents.widening import run_in_float32
from divergence.safety import attempt
from divergence.search.finding import Kind
from divergence.search.overflow import overflows


@cause(Need(lambda case: case.local.kind is Kind.OVERFLOWS, "nothing overflows"), cheap=True)
def hidden_overflow(case: Case) -> Diagnosis:
    template = (
        "In float32 its values reach {peak:.3g}, past the range of {dtype}. The overflow starts "
        "here; the CPU hides it by computing in float32."
    )
    words = Evidence(template, peak=peak(case.tensors.expected), dtype=case.tensors.actual.dtype)
    advice = "Keep this op in float32, with those after it until the values are small again."
    if case.graph_backend.recorded:
        return Diagnosis("non-finite", words, advice=advice)
    patching = attempt(lambda: _in_float32(case)) or no_patch("the search failed")
    return Diagnosis(
        "non-finite", words, patching.remedies, advice, if_unpatched=patching.otherwise
    )


@once_per_search
def _in_float32(case: Case) -> Patching:
    """Return the one patch that widens every run of nodes with an overflow."""
    graph, found = case.search.graphs[1], overflows(case.baseline)
    if any(each.never_fits for each in found):
        return no_patch("no short run of ops brings the values back into range")
    replacements = []
    for each in found:
        nodes = [graph.ops[op.index] for op in each.run]
        narrow = each.tensors.actual.dtype
        replacements += run_in_float32(nodes, each.types, narrow, graph.model.opset())
    ops = listed([op.op_type for op in found[0].run], 6)
    words = f"compute {ops} in float32, between Casts"
    if len(found) > 1:
        words = f"compute the ops that overflow in float32, between Casts{everywhere(len(found))}"
    failed = " A patch that computes it in float32 could not be confirmed in the whole model."
    return Patching((as_remedy(case.search, words, replacements),), failed)
