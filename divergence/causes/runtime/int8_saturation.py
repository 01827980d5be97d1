"""ONNX Runtime's int8 products clip at 16 bits on x86 CPUs that lack VNNI."""

from divergence.backends.backend import Backend
from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, Need, Remedy, cause
from divergence.causes.messages import Evidence
from divergence.causes.quantised.keep_float import keep_unquantised
from divergence.causes.remedies import keep_on_cpu, switching, without_passes
from divergence.numerics.compare import compare
from divergence.numerics.values import shaped_like
from divergence.program.program import products
from divergence.report.data import CauseName

_TAGS: dict[str, CauseName] = {"optimizer": "rewrite", "provider": "kernel"}
_INT8_PRODUCT = Need(
    lambda case: case.is_quantised and products(case.nodes), "it is no int8 product"
)


@cause(_INT8_PRODUCT, cheap=True)
def int8_saturation(case: Case) -> Diagnosis | None:
    """Blame 16-bit clipping if a kernel that does not clip halves the error.

    The stage still decides the cause's name. This adds the underlying reason, and a cheaper remedy.
    """
    backend, before = case.graph_backend, case.local.difference.relative_rms
    remedies: tuple[Remedy, ...] = ()
    after = _error_if_halved(
        case, backend.switched("full optimizer"), backend.switched("exact int8")
    )
    if after is not None:
        remedies = (switching(case, "exact int8", leaves=after / before),)
    # The setting has no effect on some ops, such as QLinearMatMul from opset 21.
    elif (after := _error_if_halved(case, backend, backend.switched("uint8 weights"))) is None:
        return None
    remedies += _other_remedies(case, backend)
    template = (
        "Its int8 kernel clips sums at 16 bits, as ONNX Runtime's does on x86 CPUs without VNNI. "
        "The kernel that does not clip takes {gone:.0%} of its error away."
    )
    words = Evidence(template, gone=1 - after / before)
    advice = "Quantise with reduce_range=True."
    return Diagnosis(_TAGS.get(case.stage, "precision"), words, remedies, advice)


def _other_remedies(case: Case, backend: Backend) -> tuple[Remedy, ...]:
    """Return the stage's usual remedy, which does without the kernel that clips."""
    if not case.same_graph:
        kept = keep_unquantised(case, (), with_own=True)
        return (kept,) if kept else ()
    if _asks_for_exact_int8(backend):
        return ()
    return (without_passes(case),) if case.stage == "optimizer" else keep_on_cpu(case)


def _asks_for_exact_int8(backend: Backend) -> bool:
    """Tell whether exact int8 is already enabled: the unoptimised form then has uint8 weights."""
    plain = backend.switched("unoptimised")
    return plain is not None and plain == plain.switched("uint8 weights")


def _error_if_halved(case: Case, control: Backend | None, changed: Backend | None) -> float | None:
    """Return the error on `changed`, if it is under half of the finding's and of `control`'s."""
    if control is None or changed is None:
        return None
    after = _error(case, changed)
    halved = after < case.local.difference.relative_rms / 2 and after < _error(case, control) / 2
    return after if halved else None


def _error(case: Case, backend: Backend) -> float:
    expected = case.tensors.expected
    return compare(expected, shaped_like(case.run_on(backend), expected)).relative_rms
