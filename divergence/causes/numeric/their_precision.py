"""`precision` and `non-finite`: the other runtime computes in fewer bits than its tensors have."""

from divergence.causes.case import Case
from divergence.causes.cause import A_RESULT, ONE_GRAPH, Diagnosis, Need, cause
from divergence.causes.messages import Evidence
from divergence.dialect import either
from divergence.numerics.arithmetic import PRECISIONS, Precision, rounded_to
from divergence.numerics.compare import compare
from divergence.numerics.tolerances import MOST_OF
from divergence.program.program import products
from divergence.search.arithmetic import is_as_far, simulate
from divergence.search.finding import Kind

_MAY_NARROW = Need(
    lambda case: case.graph_backend.may_narrow or case.subject.precision,
    "this runtime's arithmetic is known",
)


@cause(ONE_GRAPH, A_RESULT, _MAY_NARROW, cheap=True)
def their_precision(case: Case) -> Diagnosis | None:
    if case.local.kind is Kind.AMPLIFIES:
        return None
    if case.local.difference.kind == "non-finite":
        return _overflow(case)
    if case.local.difference.kind != "values":
        return None
    if case.subject.precision:
        return None
    found = next((each for each in _likeliest(case) if _looks_like(case, each)), None)
    if found is None:
        return None
    template = (
        "Its error is that of {precision} arithmetic: computed so, {baseline} moves about as far. "
        "{Subject} seems to work in {precision}."
    )
    how = either(f"CustomRuntime and Recording take precision={found!r}", f"--precision {found}")
    advice = f"Turn that off there, or have each node judged by it: {how}."
    return Diagnosis("precision", Evidence(template, precision=found), advice=advice)


def _likeliest(case: Case) -> list[Precision]:
    """Order the precisions, with those first that hold the subject's result exactly.

    TF32 and float16 keep as many bits, but only float16 rounds the result too.
    """
    actual = case.tensors.actual
    return sorted(
        PRECISIONS, key=lambda p: p == "tf32" or bool(compare(actual, rounded_to(p, actual)).error)
    )


def _looks_like(case: Case, precision: Precision) -> bool:
    """Tell whether simulating a precision reproduces the subject's error.

    A small fault of one kernel is as large as some rounding, so an error of the same size counts
    only if most of the model's products are off.
    """
    tensors, seen = case.tensors, case.local.difference
    result = simulate(case.baseline, case.region, tensors, precision)
    left = compare(result, tensors.actual, by_parts=case.local.by_parts)
    if left.relative_rms <= MOST_OF * seen.relative_rms:
        return True
    simulated = compare(tensors.expected, result)
    faulty = products(case.search.faulty_nodes)
    is_everywhere = faulty > max(1, products(case.subject.live) / 2)
    return is_everywhere and is_as_far(seen, simulated) and is_as_far(simulated, seen)


def _overflow(case: Case) -> Diagnosis | None:
    if case.subject.precision not in ("float16", None):
        return None
    result = simulate(case.baseline, case.region, case.tensors, "float16")
    if compare(result, case.tensors.actual).kind != "values":
        return None
    words = Evidence(
        "Its values pass the range of float16: computed in that, {baseline} overflows alike."
    )
    return Diagnosis("non-finite", words, advice="Keep this op in float32 there.")
