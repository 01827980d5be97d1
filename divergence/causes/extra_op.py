"""`extra-op`: the candidate had the right value, and then computed something more."""

from __future__ import annotations

from divergence.causes.case import Case, Diagnosis, Remedy
from divergence.causes.luck import holds_elsewhere
from divergence.causes.tracing import could_be_frozen, tracing_hint
from divergence.causes.wording import call_name, show
from divergence.graph.patch import Patch, passing_on
from divergence.graph.program import boundary


def explain(case: Case) -> Diagnosis | None:
    extra = [op for op in case.finding.extra if case.candidate.is_dynamic(op)]
    before = [name for name in boundary(case.finding.extra) if name in case.candidate.dynamic]
    right = [name for name in before if case.agrees(case.candidate_value(name))]
    always = next((name for name in right if holds_elsewhere(case, name)), None)
    # One arm of a Where is the whole answer for an input that never takes the other.
    if not extra or (right and not always):
        return None
    names = ", ".join(list(dict.fromkeys(map(call_name, extra)))[:6])
    words = f"Nothing in {case.plain} corresponds to {names}: the value before it is already right."
    remedies: tuple[Remedy, ...] = ()
    if always and case.graph and not could_be_frozen(case):
        patch = Patch({extra[-1].path: passing_on(always)})
        remedies = (Remedy(f"take {show([op.label for op in extra])} out", patch),)
    return Diagnosis("extra-op", words + tracing_hint(case), remedies)
