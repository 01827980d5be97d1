"""`amplified`: an op is right on identical inputs, and turns their rounding into another answer."""

from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, Need, cause
from divergence.causes.clauses import moved_inputs, passed_on
from divergence.causes.messages import Evidence
from divergence.search.finding import Kind


@cause(Need(lambda case: case.local.kind is Kind.AMPLIFIES, "its error is its own"), cheap=True)
def amplified(case: Case) -> Diagnosis | None:
    if case.local.gain and case.result.noise:
        template = (
            "No op is wrong. With each op's result moved by a few ulps, the outputs of {baseline} "
            "itself move by {noise:.1e}, and the sides differ by {seen:.1e}. That grows most here."
        )
        words = Evidence(template, noise=case.result.noise.error, seen=case.result.agreement.error)
        advice = "Judge this model by its task's own metric, or compute this part in float64."
        return Diagnosis("amplified", words, advice=advice)
    moved = moved_inputs(case)
    template = "It is right on identical inputs."
    if moved:
        template += " Its inputs differ{moved}."
    words = Evidence(template + "{after}", moved=moved, after=passed_on(case))
    advice = "Compute its inputs with more precision, or keep them away from such values."
    return Diagnosis("amplified", words, advice=advice)
