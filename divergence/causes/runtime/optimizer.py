"""`rewrite`: one of the runtime's graph optimisers changes what some nodes compute."""

import math
from functools import partial

from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, Need, cause
from divergence.causes.messages import Evidence
from divergence.causes.remedies import without_passes
from divergence.causes.runtime.device_patch import Patching, device_patch
from divergence.report.text import listed

_ON_AN_EDGE = 1e-3  # the share of values that float32 rounding can carry over a step


@cause(Need(lambda case: case.stage == "optimizer", "this is not the optimiser stage"))
def optimizer(case: Case) -> Diagnosis | None:
    if _only_rounds(case):
        words = Evidence(
            "The fused kernel rounds in another order, so a few values on the edge between two "
            "quantisation steps land one step apart. Neither side is wrong."
        )
        return Diagnosis("amplified", words)
    ops = listed([node.op_type for node in case.nodes if node.op_type != "Constant"], 10)
    passes, patching = case.result.passes.get(case.region), Patching((), "")
    if case.result.stage.subject.on_device:  # where doing without a fusion may cost much
        patching = device_patch(case)
    remedies = (*patching.remedies, without_passes(case))
    diagnosis = partial(Diagnosis, "rewrite", remedies=remedies, if_unpatched=patching.otherwise)
    if not passes:
        template = "Cut out and run alone, the result of {ops} changes once it is optimised. "
        words = Evidence(template + "No named pass cures it.", ops=ops)
        return diagnosis(words)
    template = "{passes} rewrite{s} {ops} into something that "
    template += "fails." if case.local.raised else "computes another result."
    if len(passes) > 1:
        template += " It takes all of them off to cure it."
    if case.result.stage.subject.on_device:
        template += (
            " The fault is in that pass, or in this provider's kernel for the op that it makes."
        )
    verb_ending = "s" if len(passes) == 1 else ""
    words = Evidence(template, passes=" and ".join(passes), s=verb_ending, ops=ops)
    return diagnosis(words)


def _only_rounds(case: Case) -> bool:
    maker, seen = case.subject.producer.get(case.region.value), case.local.difference
    if not maker or maker.op_type != "QuantizeLinear":
        return False
    return seen.worst == 1 and seen.count <= math.ceil(_ON_AN_EDGE * seen.size)
