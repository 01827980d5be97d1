"""ONNX Runtime's int8 products clip at 16 bits on x86 CPUs that lack VNNI."""

from __future__ import annotations

from dataclasses import replace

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
    before, after = case.finding.difference.spread, _error(case, _unclipped(backend))
    # The second test shows that the setting helped, and not the optimisations that it needs.
    if not (after < before / 2 and after < _error(case, _optimised(backend)) / 2):
        return None
    side = " to the reference" if case.outcome.stride.flipped else ""
    remedy = Remedy(
        f"pass optimize=True, session_options={_SETTING}{side}",
        setting=_unclipped,
        leaves=after / before,
    )
    usual = rewrite.explain(case) or kernel.explain(case) or precision.explain(case)
    usual = usual or Diagnosis("precision", "")
    words = (
        "Its int8 kernel clips sums at 16 bits, as ONNX Runtime's does on x86 CPUs without VNNI. "
        f"With the kernel that does not clip, its rms error goes from {before:.1e} to {after:.1e}."
    )
    advice = "Quantise with reduce_range=True."
    return replace(usual, explanation=words, remedies=(remedy, *usual.remedies), advice=advice)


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
