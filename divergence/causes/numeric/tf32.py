"""TF32 as the cause: it changes an op's answer, or rounds a product further than is allowed."""

import numpy as np

from divergence.causes.case import Case
from divergence.causes.cause import ONE_GRAPH, Diagnosis, Need, Remedy, cause
from divergence.causes.clauses import example, moved_inputs, passed_on
from divergence.causes.messages import Evidence
from divergence.numerics.compare import compare
from divergence.numerics.tolerances import TF32_TOLERANCE, accumulated_rounding, to_tf32
from divergence.program.program import products
from divergence.report.text import percent
from divergence.search.finding import Kind

# Rounding the factors must take away all but this share of the error. It leaves a few thousandths.
_LEFT = 0.1


_HAS_TF32 = Need(lambda case: case.result.stage.subject.tf32_switch, "the subject has no TF32")
_ADDS_TF32 = Need(
    lambda case: case.result.stage.adds_tf32 and not case.result.is_race,
    "this stage does not add TF32, or has a race",
)


@cause(_ADDS_TF32, cheap=True)
def tf32_rounding(case: Case) -> Diagnosis | None:
    remedies = (Remedy(case.result.run.tf32_switch),)
    if case.local.kind is not Kind.AMPLIFIES:
        template = "TF32 rounds this product's factors to 10 bits, which is much of what takes"
        if case.result.impacts[case.finding].estimated:
            template = (
                "It is the first product whose factors TF32 rounds to 10 bits. With the later "
                "ones, that takes"
            )
        words = Evidence(template + " the outputs past {limit}.", limit=_limit(case))
        return Diagnosis("precision", words, remedies)
    moved = moved_inputs(case)
    template = "TF32 moves its inputs{moved}" if moved else "TF32 changes its result"
    template += ". Without TF32 it gives the reference's answer.{after}"
    return Diagnosis("amplified", Evidence(template, moved=moved, after=passed_on(case)), remedies)


def _limit(case: Case) -> str:
    acceptance = case.result.run.acceptance
    if not acceptance.given:
        return f"the {percent(accumulated_rounding(TF32_TOLERANCE))} that counts as its rounding"
    return "your rtol and atol" if acceptance.has_tolerance else "your target"


@cause(ONE_GRAPH, _HAS_TF32, cheap=True)
def tf32_stays_on(case: Case) -> Diagnosis | None:
    """Detect a product that runs in TF32 although TF32 is turned off.

    A Conv for which cuDNN has no float32 plan silently turns TF32 back on.
    """
    seen = case.local.difference
    if products(case.nodes) != 1 or seen.relative_rms > TF32_TOLERANCE:
        return None
    (product,) = (node for node in case.nodes if products([node]))
    factors = {name: case.baseline_value(name) for name in product.proto.input[:2]}
    if any(np.asarray(value).dtype != np.float32 for value in factors.values()):
        return None
    rounded = case.run_baseline(given={name: to_tf32(value) for name, value in factors.items()})
    if compare(case.tensors.actual, rounded).relative_rms > _LEFT * seen.relative_rms:
        return None
    template = (
        "It computes in TF32 although that is turned off: with its factors rounded to 10 bits, "
        "{baseline} gives the same result.{example}"
    )
    advice = "Set NVIDIA_TF32_OVERRIDE=0 before Python starts, which binds cuDNN too."
    return Diagnosis("precision", Evidence(template, example=example(case)), advice=advice)
