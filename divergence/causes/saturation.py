"""ONNX Runtime's int8 products clip at 16 bits on x86 CPUs that lack VNNI."""

from __future__ import annotations

from divergence.causes import kernel, precision, rewrite
from divergence.causes.case import Case, Diagnosis, Remedy
from divergence.graph.program import products
from divergence.numerics.compare import compare
from divergence.numerics.values import shaped_like
from divergence.runtime.backend import Ort
from divergence.runtime.settings import EXACT_INT8

_SETTING = {EXACT_INT8: "1"}


def explain(case: Case) -> Diagnosis | None:
    """The step decides the cause's name. This gives the reason under it, and a cheaper remedy."""
    backend = case.graph.backend if case.graph else None
    if not (case.is_quantised and products(case.nodes) and isinstance(backend, Ort)):
        return None
    remedies: tuple[Remedy, ...] = ()
    if (after := _cured(case, _optimised(backend), _unclipped(backend))) is not None:
        how = f"pass optimize=True, session_options={_SETTING}{case.to_side}"
        remedies = (Remedy(how, setting=_unclipped, leaves=after / case.finding.difference.spread),)
    # The setting passes over some ops, such as QLinearMatMul from opset 21.
    elif (after := _cured(case, backend, backend.changed(unsigned=True))) is None:
        return None
    usual = rewrite.explain(case) or kernel.explain(case) or precision.explain(case)
    words = (
        "Its int8 kernel clips sums at 16 bits, as ONNX Runtime's does on x86 CPUs without VNNI. "
        "With the kernel that does not clip, its rms error goes from "
        f"{case.finding.difference.spread:.1e} to {after:.1e}."
    )
    if usual and not backend.settings.asks_for_exact_int8:
        remedies += usual.remedies
    advice = "Quantise with reduce_range=True."
    return Diagnosis(usual.cause if usual else "precision", words, remedies, advice)


def _cured(case: Case, control: Ort, changed: Ort) -> float | None:
    """Return the error on `changed`, if it is under half of the finding's and the control's."""
    after = _error(case, changed)
    halved = after < case.finding.difference.spread / 2 and after < _error(case, control) / 2
    return after if halved else None


def _optimised(backend: Ort) -> Ort:
    return backend.changed(level="ORT_ENABLE_ALL")


def _unclipped(backend: Ort) -> Ort:
    """The setting acts through an optimiser pass, which turns int8 weights into uint8."""
    return _optimised(backend).with_session_options(_SETTING)


def _error(case: Case, backend: Ort) -> float:
    assert case.graph is not None
    name, expected = case.finding.value, case.evidence.expected
    feeds = {each: case.candidate_value(each) for each in case.graph.needs(case.nodes)}
    result = case.graph.run_part(case.nodes, feeds, [name], backend)[name]
    return compare(expected, shaped_like(result, expected)).spread
