"""Tries each cause on each finding, the leading findings first."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from divergence.bisector.finding import Finding
from divergence.bisector.outcome import Outcome
from divergence.bisector.rank import effects
from divergence.bisector.search import Search
from divergence.causes import (
    amplified,
    argument,
    attribute,
    extra_op,
    fast_path,
    frozen_flow,
    frozen_number,
    frozen_shape,
    frozen_size,
    ignored_argument,
    kernel,
    missing_op,
    nondeterministic,
    precision,
    rewrite,
    saturation,
    tie,
    training,
    translation,
    weights,
    wiring,
)
from divergence.causes.case import Case, Diagnosis
from divergence.errors import first_line
from divergence.progress import tracker

Cause = Callable[[Case], Diagnosis | None]

# The first whose experiment succeeds wins, so the more specific come first.
CAUSES: tuple[Cause, ...] = (
    training.explain,
    fast_path.explain,
    nondeterministic.explain,
    tie.explain,
    amplified.explain,
    saturation.explain,
    rewrite.explain,
    kernel.explain,
    precision.explain,
    frozen_flow.explain,
    frozen_number.explain,
    frozen_size.explain,
    weights.explain,
    frozen_shape.explain,
    attribute.explain,
    argument.explain,
    ignored_argument.explain,
    missing_op.explain,
    extra_op.explain,
    wiring.explain,
    translation.explain,
)
_PROBED = 10
_FOLLOWERS = 200
# These cost a run or two of the region, and tend to come in crowds.
_CHEAP = (
    training.explain,
    tie.explain,
    amplified.explain,
    saturation.explain,
    precision.explain,
    weights.explain,
)


def explain_all(
    outcome: Outcome, search: Search, known: Mapping[Finding, Diagnosis]
) -> dict[Finding, Diagnosis]:
    """Probe the leading findings in full. The others get only the cheap causes that those had."""
    effect = effects(search)
    ranked = sorted(search.findings, key=lambda finding: -effect[finding])
    leading = {*ranked[:_PROBED], *[finding for finding in search.findings if finding.matters][:1]}
    diagnoses: dict[Finding, Diagnosis] = {}
    seen: set[Cause] = set()
    tracker().begin("Looking for causes", len(ranked))
    for finding in (each for each in search.findings if each in leading):
        diagnoses[finding] = known.get(finding) or _explain(
            Case(outcome, search, finding), CAUSES, seen
        )
        tracker().reach(len(diagnoses))
    if saturation.explain in seen:
        seen.add(precision.explain)  # quantised layers that do not clip still round
    likely = tuple(cause for cause in _CHEAP if cause in seen)
    followers = set(ranked[:_FOLLOWERS])
    for finding in (each for each in search.findings if each not in leading):
        diagnoses[finding] = _follow(
            outcome, search, finding, likely if finding in followers else ()
        )
        tracker().reach(len(diagnoses))
    return diagnoses


def _follow(
    outcome: Outcome, search: Search, finding: Finding, causes: tuple[Cause, ...]
) -> Diagnosis:
    if finding.rounding:
        return Diagnosis("precision", "Its error is within the narrower type's rounding.")
    diagnosis = _explain(Case(outcome, search, finding), causes, set())
    skipped = Diagnosis("unknown", f"Only the {_PROBED} leading suspects are probed in full.")
    return skipped if diagnosis.cause == "unknown" else diagnosis


def _explain(case: Case, causes: tuple[Cause, ...], seen: set[Cause]) -> Diagnosis:
    broken: list[str] = []
    for cause in causes:
        if broken and cause is translation.explain:
            break  # it argues from the others having been ruled out
        try:
            diagnosis = cause(case)
        except Exception as error:  # a probe must never cost the user the located suspect
            name = cause.__module__.rpartition(".")[2]
            broken.append(f" The {name} probe failed: {first_line(error, 120)}.")
            continue
        if diagnosis:
            seen.add(cause)
            return diagnosis
    return Diagnosis("unknown", "No experiment explained the difference." + "".join(broken))
