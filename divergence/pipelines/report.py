"""Builds the report on two programs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from divergence.assemble.environment import versions
from divergence.assemble.report import closing_notes
from divergence.assemble.subjects import input_forms
from divergence.bisector.accounts import why_too_strict
from divergence.comparison.agreement import Agreement
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import is_float
from divergence.pipelines.calls import Run, describe_calls
from divergence.pipelines.diagnosis import Diagnosis
from divergence.pipelines.listing import call_pairs
from divergence.pipelines.models import MOVABLE_CAUSES, ModelSearch
from divergence.pipelines.pairing import Pairing
from divergence.pipelines.results import Outcome
from divergence.pipelines.trial import Trial
from divergence.processing.words import describe_gap
from divergence.progress import tracker
from divergence.report.data import (
    BY_TARGET,
    BY_TOLERANCE,
    Output,
    StageName,
    Step,
    Suspect,
    Verdict,
    by_where,
)
from divergence.report.report import Report
from divergence.report.text import listed
from divergence.search.stage_result import Account

_ABOUT_FEEDING = ("A call", "The argument", "The module has no", "Only the", "The time limit")
_PLACES: dict[StageName, int] = {"inputs": 0, "between-calls": 0, "outputs": 2}  # a model is at 1


@dataclass(frozen=True)
class Summary:
    """Totals over all samples. The `unexplained` ones differ, and were not diagnosed."""

    verdict: Verdict
    agreements: list[Agreement]
    score: float | None
    differing: list[int]
    unexplained: list[int]
    caveats: list[str]


def assemble_programs(found: Diagnosis, summary: Summary) -> Report:
    trial = found.trial
    acceptance, labels = trial.judge.acceptance, [each.label for each in trial.programs]
    calls = tuple(call_pairs(found))
    suspects = [
        each if (each.call or 0) < len(calls) else replace(each, call=None)
        for each in _suspects(found)
    ]
    before, after = _own_steps(found, labels)
    report = Report(
        verdict=summary.verdict,
        reference=labels[0],
        candidate=labels[1],
        first=min(suspects, key=_place, default=None),
        suspects=tuple(sorted(suspects, key=lambda each: -each.impact)),
        outputs=dict(_outputs(trial.outcome)),
        steps=(*before, *after),
        notes=tuple(dict.fromkeys(filter(None, _notes(found, summary)))),
        environment=versions(),
        sample=trial.index,
        samples=len(summary.agreements),
        samples_diverged=len(summary.differing),
        diverged_at=tuple(summary.differing),
        sessions=tracker().sessions,
        caveats=tuple(_caveats(summary)),
        metric=acceptance.metric_name if acceptance.has_metric else None,
        score=summary.score,
        target=acceptance.target,
        calls=calls,
        models=tuple(map(_models_of, trial.runs)),
        input_shapes=input_forms(trial.sample),
    )
    return _with_nodes(report, found.searches, len(before))


def _models_of(run: Run) -> str:
    labels = list(dict.fromkeys(call.model.label for call in run.model_calls))
    return listed(labels, 4) or "no model that was seen"


def _with_nodes(report: Report, searches: list[ModelSearch], position: int) -> Report:
    """Merge one model search into the report, preferring the first that found a fault.

    Its steps are inserted at `position`, and its figures are added.
    """
    in_order = sorted(searches, key=lambda each: not each.has_fault)
    reports = [each.report for each in in_order if each.report is not None]
    if not reports:
        return report
    lead = reports[0]
    return replace(
        report,
        steps=(*report.steps[:position], *lead.steps, *report.steps[position:]),
        figures=tuple(replace(row, step=row.step + position) for row in lead.figures),
        unchecked=lead.unchecked,
        fallback=lead.fallback,
        environment=lead.environment,
        _annotate=lambda _, path: lead.save(path),
        _model_files=tuple(file for each in reports for file in each._model_files),
    )


def hidden_difference(trial: Trial) -> str:
    """Return a caveat if the results agree although some call's outputs do not."""
    if any(trial.pairing.strays(trial.runs[1])) or trial.pairing.uneven(trial.runs[1]):
        return ""  # the programs divide their work differently, so calls need not agree
    if not trial.outcome.has_floats and not all(
        pair.gap.may_be_rounding for pair in trial.pairing.pairs
    ):
        return "a model call's outputs differ, which another sample may show"
    return ""


def _suspects(found: Diagnosis) -> list[Suspect]:
    """Return all suspects. Where several share the blame, each one's share is an estimate."""
    weighed: list[tuple[float, list[Suspect]]] = []
    for fault in found.faults:
        weighed.append((compare(fault.ours, fault.theirs).relative_rms, [fault.suspect()]))
    for search in found.searches:
        if search.suspects and (search.has_fault or found.account is Account.AGREES):
            placed = [_in_call(each, search) for each in search.suspects]
            weighed.append((search.step.pair.gap.error, placed))
    weights = [min(weight, 1.0) or 1e-9 for weight, _ in weighed]
    suspects = []
    for weight, (_, group) in zip(weights, weighed, strict=True):
        share = 0.0 if found.account is Account.AGREES else weight / sum(weights)
        for each in group:
            is_estimate = each.estimated or len(weighed) > 1
            suspects.append(replace(each, impact=each.impact * share, estimated=is_estimate))
    return suspects


def _in_call(suspect: Suspect, search: ModelSearch) -> Suspect:
    pair = search.step.pair
    call = pair.candidate
    made = f", made at {call.source}" if call.source and suspect.source else ""
    place = f"call {pair.position} ({call.model.label}{made})"
    context = f"{suspect.context}, {place}" if suspect.context else place
    fix = suspect.fix
    if fix:  # it was checked on the model, and the programs may have other faults
        words = fix.description.replace("the outputs", "the model's outputs")
        fix = replace(fix, description=words)
    source = suspect.source or call.source
    placed = replace(suspect, call=pair.position, context=context, source=source, fix=fix)
    if search.made_up_for:
        rest = sum(each.impact for each in search.suspects) or 1.0
        return replace(placed, impact=suspect.impact / rest, estimated=True)
    if suspect.cause in MOVABLE_CAUSES and len(search.suspects) > 1:
        hedge = "If one program does this outside its model, it is no fault."
        return replace(placed, explanation=f"{suspect.explanation} {hedge}", estimated=True)
    return placed


def _place(suspect: Suspect) -> tuple[float, int]:
    return math.inf if suspect.call is None else suspect.call, _PLACES.get(suspect.stage, 1)


def _own_steps(found: Diagnosis, labels: list[str]) -> tuple[list[Step], list[Step]]:
    """Return steps for the faults in the programs' own code: before the model, and after it."""
    steps: dict[str, Step] = {}
    for fault in found.faults:
        error = compare(fault.ours, fault.theirs).error
        steps.setdefault(fault.stage, Step(fault.stage, "diverged", labels[0], labels[1], error))
    later = [steps[stage] for stage in ("between-calls", "outputs") if stage in steps]
    return [steps["inputs"]] if "inputs" in steps else [], later


def _outputs(outcome: Outcome) -> Iterator[tuple[str, Output]]:
    agreement = outcome.agreement
    for at, seen in enumerate(agreement.differences):
        ours, theirs, summary = outcome.ours[at], outcome.theirs[at], seen.describe()
        if seen.failure:
            summary = f"the candidate raised {seen.failure.message}"
        elif isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray) and not is_float(ours):
            summary = describe_gap(ours, theirs) if seen.error else summary
        output = Output(agreement.accepted[at], seen.error, seen.worst, seen.index, summary)
        yield outcome.names[at], output


def _notes(found: Diagnosis, summary: Summary) -> Iterator[str]:
    trial = found.trial
    yield from found.notes
    candidate = found.guided.run if found.guided else trial.runs[1]
    if found.guided:
        yield from _stray_notes(found.guided.pairing, candidate)
    elif not found.notes and (obstacle := trial.why_not_paired()):
        yield obstacle
    elif not found.notes and any(trial.pairing.strays(candidate)):
        yield trial.both_lists("Not all calls could be paired.")
    for run in (trial.runs[0], candidate):
        if run.left_out:
            yield f"{run.left_out} To reach the rest, use a shorter sample."
    for search in found.searches:
        yield from _search_notes(search)
    if found.account is Account.ROUNDING and trial.judge.acceptance.given:
        yield why_too_strict(trial.outcome.agreement)
    if summary.unexplained:
        indices = listed(list(map(str, summary.unexplained)), 8)
        yield f"These samples differ too, and were not searched: {indices}. Pass one alone."
    yield from closing_notes()


def _stray_notes(pairing: Pairing, candidate: Run) -> Iterator[str]:
    for role, strays in zip(("reference", "candidate"), pairing.strays(candidate), strict=True):
        if strays:
            start = f"These calls of the {role} have no partner, and count as its own code"
            yield f"{start}: {describe_calls(strays)}."


def _search_notes(search: ModelSearch) -> Iterator[str]:
    """Yield a search's notes, except those on how it fed the models.

    The user of a program did not choose that.
    """
    if search.report is None or not search.has_fault:
        return
    may_be_frozen = any(each.cause in ("frozen-value", "unknown") for each in search.suspects)
    idle = _ABOUT_FEEDING if may_be_frozen else (*_ABOUT_FEEDING, "The graph has no input")
    for note in search.report.notes:
        if not note.startswith(idle) and "contiguous copy" not in note:
            yield f"In call {search.step.pair.position}: {note}"


def _caveats(summary: Summary) -> Iterator[str]:
    yield from summary.caveats
    agreements = summary.agreements
    if any(each.needs_users_tolerance for each in agreements):
        yield BY_TOLERANCE if agreements[0].acceptance.has_tolerance else BY_TARGET
    if any(each.acceptance.masks for each in agreements):
        yield by_where()
