"""`extra-op`: the candidate had the right value, and then computed something more."""

from __future__ import annotations

from divergence.causes.case import Case, Diagnosis
from divergence.causes.wording import call_name, tracing_hint


def explain(case: Case) -> Diagnosis | None:
    extra = [op for op in case.finding.extra if case.candidate.is_dynamic(op)]
    if not extra:
        return None
    names = ", ".join(list(dict.fromkeys(map(call_name, extra)))[:6])
    words = f"Nothing in {case.plain} corresponds to {names}: the value before it is already right."
    return Diagnosis("extra-op", words + tracing_hint(case))
