"""`extra-op`: the candidate had the right value, and then computed something more."""

from __future__ import annotations

from divergence.causes.case import Case, Diagnosis
from divergence.causes.luck import holds_elsewhere
from divergence.causes.wording import call_name, tracing_hint
from divergence.graph.program import boundary


def explain(case: Case) -> Diagnosis | None:
    extra = [op for op in case.finding.extra if case.candidate.is_dynamic(op)]
    if not extra or _right_by_luck(case):
        return None
    names = ", ".join(list(dict.fromkeys(map(call_name, extra)))[:6])
    words = f"Nothing in {case.plain} corresponds to {names}: the value before it is already right."
    return Diagnosis("extra-op", words + tracing_hint(case))


def _right_by_luck(case: Case) -> bool:
    """One arm of a Where is the whole answer for an input that never takes the other."""
    before = case.candidate.dynamic.intersection(boundary(case.finding.extra))
    right = [name for name in before if case.agrees(case.candidate_value(name))]
    return bool(right) and not any(holds_elsewhere(case, name) for name in right)
