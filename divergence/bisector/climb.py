"""Searches the steps of the ladder whose ends disagree, and gives each its verdict."""

from __future__ import annotations

import math

from divergence.bisector.agreement import Agreement
from divergence.bisector.amplify import makes_choice
from divergence.bisector.finding import Finding
from divergence.bisector.ladder import Stride, ladder
from divergence.bisector.one_graph import search_one_graph
from divergence.bisector.outcome import Outcome
from divergence.bisector.rungs import GraphRung
from divergence.bisector.search import Search
from divergence.bisector.trial import Trial
from divergence.bisector.two_programs import IsCured, search_two_programs
from divergence.progress import tracker


def climb(trial: Trial, is_cured: IsCured, *, thorough: bool) -> list[Outcome]:
    if mix_up := trial.find_mix_up():
        trial.notes.append(f"No op is at fault: {mix_up}")
        strides = ladder(trial, probe=False)
        return [Outcome(each, trial.agreement, trial.tolerance, "inconclusive") for each in strides]
    search = thorough or not trial.agreement.agrees
    return [
        _examine(stride, trial, is_cured, thorough)
        if search or (_narrows(stride) and not trial.tolerance.given)
        else Outcome(stride, trial.agreement, trial.tolerance)
        for stride in ladder(trial, probe=search)
    ]


def _narrows(stride: Stride) -> bool:
    """Tell whether the tested model has narrower floats, so that the user wants them ranked."""
    return stride.stage == "model" and stride.tested.has_halves > stride.plain.has_halves


def _examine(stride: Stride, trial: Trial, is_cured: IsCured, thorough: bool) -> Outcome:
    tracker().begin(f"Running {stride.tested.label}")
    if stride.stage == "provider" and stride.plain.raised and not stride.tested.raised:
        stride = Stride(stride.stage, stride.tested, stride.plain, not stride.flipped)
    agreement = stride.agreement(stride.plain.outputs, stride.tested.outputs, trial.tolerance)
    outcome = Outcome(stride, agreement, trial.tolerance)
    if agreement.agrees and not thorough and not _narrows(stride):
        return outcome
    if stride.plain.raised:
        if not stride.tested.raised:
            outcome.notes.append(f"{stride.plain.label} raised, so this step has no baseline.")
        outcome.verdict = "inconclusive"
        return outcome
    if stride.stage in ("export", "model"):
        search = search_two_programs(outcome, trial.links, is_cured, thorough=thorough)
    else:
        search = search_one_graph(outcome, thorough=thorough)
    search.findings = [f for f in search.findings if not _is_harmless(outcome, search, f, thorough)]
    outcome.search, outcome.verdict = search, _verdict(outcome, search)
    overflows = any(finding.difference.kind == "non-finite" for finding in search.findings)
    if search.lossy and overflows and agreement.error < math.inf:
        outcome.notes.append(
            "The CPU runs chains of 16-bit ops in float32, which can hide an overflow. "
            "A provider that really uses 16 bits will not."
        )
    if outcome.verdict == "inconclusive":
        outcome.notes.append(_what_was_tried(outcome))
    return outcome


def _is_harmless(outcome: Outcome, search: Search, finding: Finding, thorough: bool) -> bool:
    """Rounding, and what magnifies it, is worth a mention only where it shows in the outputs."""
    evidence = finding.evidence
    if finding.amplifies and evidence and not makes_choice(search, finding, evidence.actual):
        return outcome.is_grey or not finding.matters
    if finding.amplifier or finding.sensitive:
        return outcome.agreement.agrees or not finding.matters
    return not finding.matters and (search.lossy or (finding.amplifies and not thorough))


def _verdict(outcome: Outcome, search: Search) -> str:
    faults = [each for each in search.findings if not (each.rounding and outcome.is_grey)]
    if outcome.agreement.agrees:
        return "match"
    if any(finding.matters for finding in faults):
        return "diverged"
    if outcome.is_grey:
        return "match"
    # Faults that do nothing alone may still act together.
    return "diverged" if sum(not each.amplifies for each in faults) > 1 else "inconclusive"


def _what_was_tried(outcome: Outcome) -> str:
    tested = outcome.stride.tested
    if isinstance(tested, GraphRung) and not tested.raised:
        again = Agreement(tested.outputs, tested.control(), outcome.tolerance)
        if not again.is_grey():
            return f"{tested.label} is nondeterministic: two sessions differ by {again.error:.1e}."
    if outcome.tolerance.given and outcome.agreement.error <= 100 * outcome.allowed:
        return "Every node is within rounding: rtol and atol ask for more than the types hold."
    return (
        f"In the {outcome.stride.stage} step, the nodes were compared on identical inputs, and no "
        "op explains the difference. Rounding may be growing a little at many of them."
    )
