"""Puts the steps together: the verdict, the ranking and the outputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from divergence.assemble.environment import settings, versions
from divergence.assemble.nodes import rows, unchecked
from divergence.assemble.suspects import suspects
from divergence.bisector.control import Control
from divergence.bisector.finding import Finding
from divergence.bisector.outcome import Outcome
from divergence.bisector.rank import effects
from divergence.bisector.rungs import GraphRung
from divergence.bisector.search import Search
from divergence.bisector.trial import Trial
from divergence.causes.examiner import Examiner
from divergence.graph.annotate import save_annotated
from divergence.graph.model import Model
from divergence.progress import tracker
from divergence.report.data import Output, Report, Step, Suspect


def assemble(trial: Trial, control: Control, outcomes: list[Outcome], examiner: Examiner) -> Report:
    verdict = _verdict(trial, outcomes)
    searches = [outcome.search for outcome in outcomes if outcome.search]
    found = _found(examiner, outcomes, _shares(trial, searches))
    first = _first(found, lossy=any(search.lossy for search in searches))
    labels = _labels(trial)
    return Report(
        verdict=verdict,
        reference=labels[0],
        candidate=labels[1],
        first=first,
        suspects=tuple(sorted((s for _, s in found), key=lambda s: (-s.impact, -s.error))),
        outputs=dict(_outputs(trial)),
        steps=tuple(map(_step, outcomes)),
        unchecked=tuple(dict.fromkeys(each for search in searches for each in unchecked(search))),
        notes=tuple(dict.fromkeys([*trial.notes, *(note for o in outcomes for note in o.notes)])),
        fallback=control.fallback,
        environment=versions() | settings(trial),
        sample=trial.index,
        samples=len(control.agreements),
        samples_diverged=_diverged(trial, control) if verdict != "match" else 0,
        sessions=tracker().sessions,
        figures=tuple(rows(outcomes)),
        _annotate=partial(save_annotated, _annotated(trial, outcomes)),
    )


def _found(
    examiner: Examiner, outcomes: list[Outcome], shares: dict[Finding, float]
) -> list[tuple[Finding, Suspect]]:
    found = []
    for outcome in outcomes:
        if outcome.search:
            alone = all(other.verdict == "match" for other in outcomes if other is not outcome)
            found += suspects(outcome, examiner, shares, alone)
    # Every step's candidate is one graph, or they come in ladder order, so positions compare.
    return sorted(_distinct(found), key=lambda item: item[0].node.index)


def _first(found: list[tuple[Finding, Suspect]], *, lossy: bool) -> Suspect | None:
    """Expected rounding is everywhere, so it comes first only where there is nothing else."""

    def rank(item: tuple[Finding, Suspect]) -> tuple[bool, bool, bool]:
        finding, suspect = item
        expected = lossy and suspect.cause in ("precision", "unknown")
        return not finding.matters, finding.rounding, expected

    return min(found, key=rank)[1] if found else None


def _distinct(found: list[tuple[Finding, Suspect]]) -> list[tuple[Finding, Suspect]]:
    """Two regions can turn out, once explained, to share their fault."""
    merged: dict[object, tuple[Finding, Suspect]] = {}
    for finding, suspect in found:
        key: object = (suspect.stage, suspect.path, suspect.cause) if suspect.path else finding
        if suspect.path and suspect.cause in ("training-mode", "nondeterministic"):
            key = suspect.path, suspect.node  # a random node differs in every step
        if key in merged:
            finding, earlier = merged[key]
            suspect = replace(earlier, impact=earlier.impact + suspect.impact)
        merged[key] = finding, suspect
    return list(merged.values())


def _annotated(trial: Trial, outcomes: list[Outcome]) -> Model | None:
    """Choose the graph that was searched, or else any."""
    rungs = [*(o.stride.tested for o in outcomes if o.search), trial.candidate, trial.reference]
    return next((rung.model for rung in rungs if isinstance(rung, GraphRung)), None)


def _verdict(trial: Trial, outcomes: list[Outcome]) -> str:
    verdicts = {outcome.verdict for outcome in outcomes}
    if trial.agreement.agrees:
        return "match"
    if "diverged" in verdicts:
        return "diverged"
    return "match" if verdicts == {"match"} and not trial.tolerance.given else "inconclusive"


def _diverged(trial: Trial, control: Control) -> int:
    """Beside a sample that clearly diverged, one in the grey zone is taken for rounding."""
    return sum(
        not each.agrees and (trial.agreement.is_grey() or not each.is_grey())
        for each in control.agreements
    )


def _shares(trial: Trial, searches: list[Search]) -> dict[Finding, float]:
    effect = {f: e for search in searches for f, e in effects(search).items()}
    total, seen = sum(effect.values()), trial.agreement.spread
    # Suspects that explain a sliver of the error must not be shown to explain all of it.
    total = seen if total < seen / 30 and trial.agreement.error < float("inf") else total
    return {finding: each / total if total else 0.0 for finding, each in effect.items()}


def _labels(trial: Trial) -> list[str]:
    rungs = trial.reference, trial.candidate
    labels = [rung.label for rung in rungs]
    files = [
        r.model.origin.name if isinstance(r, GraphRung) and isinstance(r.model.origin, Path) else ""
        for r in rungs
    ]
    if not all(files) or files[0] == files[1]:
        return labels
    if labels[0] == labels[1]:
        return files
    return [f"{file} on {label}" for file, label in zip(files, labels, strict=True)]


def _outputs(trial: Trial) -> Iterator[tuple[str, Output]]:
    results = zip(trial.pairs, trial.agreement.differences, trial.agreement.accepted, strict=True)
    for (ours, theirs), seen, accepted in results:
        name = ours if ours and not ours[0].isdigit() else theirs or ours or "0"
        yield name, Output(accepted, seen.error, seen.worst, seen.index, seen.describe())


def _step(outcome: Outcome) -> Step:
    stride = outcome.stride
    ends = (stride.tested, stride.plain) if stride.flipped else (stride.plain, stride.tested)
    return Step(
        stride.stage, outcome.verdict, ends[0].label, ends[1].label, outcome.agreement.error
    )
