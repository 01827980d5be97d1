"""`missing-op`: the candidate has nothing for an op of the reference."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from divergence.causes.case import Case, Diagnosis, recorded
from divergence.causes.tracing import tracing_hint
from divergence.causes.wording import call_name
from divergence.graph.program import boundary

if TYPE_CHECKING:
    from divergence.eager.ops import EagerOp


def explain(case: Case) -> Diagnosis | None:
    missing = case.finding.missing
    if not missing:
        return _lost_bias(case)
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


def _lost_bias(case: Case) -> Diagnosis | None:
    """A bias is part of one torch op, so leaving it out takes no op away."""
    program = case.reference
    for name in boundary(case.torch_ops):
        label = program.weight_name(name)
        if label.endswith("bias"):
            zeros = np.zeros_like(program.stored(name))
            if case.reproduces(case.run_reference(given={name: zeros})):
                words = (
                    f"Nothing in {case.tested} adds {label}: {case.plain} gives the same result "
                    "once that is left out."
                )
                return Diagnosis("missing-op", words)
    return None
