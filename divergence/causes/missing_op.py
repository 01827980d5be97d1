"""`missing-op`: the candidate has nothing for an op of the reference."""

from __future__ import annotations

from typing import TYPE_CHECKING

from divergence.causes.case import Case, Diagnosis, recorded
from divergence.causes.wording import call_name, tracing_hint

if TYPE_CHECKING:
    from divergence.eager.ops import EagerOp


def explain(case: Case) -> Diagnosis | None:
    missing = case.finding.missing
    if not missing:
        return None
    names = ", ".join(
        dict.fromkeys(call_name(op) for op in missing if not case.reference.is_alias(op))
    )
    words = (
        f"There is nothing in {case.tested} for {names}: {case.plain} gives the same result once "
        "that is left out."
    )
    advice = (
        "Write that line another way, or try the other exporter." if case.stage == "export" else ""
    )
    if any(op.kind == "write_through_view" for op in case.finding.ops):
        words += " It writes in place through a view, and the write never reaches the base tensor."
        advice = "Assign the result instead of writing through the view."
    elif any(map(_adds_next_to_nothing, recorded(case.reference, missing))):
        advice = (
            "An export optimiser may take so small a constant for zero: use clamp(min=...), or "
            "export with optimize=False."
        )
    return Diagnosis("missing-op", words + tracing_hint(case), advice=advice)


def _adds_next_to_nothing(op: EagerOp) -> bool:
    other = op.argument("other")
    return op.kind == "add" and isinstance(other, float) and 0 < abs(other) <= 1e-7
