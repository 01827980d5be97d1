"""Puts the stages together: the verdict, the ranking and the outputs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from divergence.assemble.environment import environment
from divergence.assemble.inputs import with_mismatch
from divergence.assemble.nodes import rows, unchecked_nodes
from divergence.assemble.subjects import input_forms, model_names
from divergence.assemble.suspects import suspects
from divergence.backends.ort.worker.pool import pool
from divergence.bisector.accounts import COARSER_THAN_FLOAT64
from divergence.bisector.tf32 import movement_note
from divergence.bisector.verdict import of_stage
from divergence.comparison.pairing.masks import masked_input_note
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.stages import narrowness
from divergence.dialect import option_with
from divergence.graph.model import Model, axis_name, dynamic_axes
from divergence.inquiry import Conclusion, Searched
from divergence.numerics.dtypes import is_float
from divergence.numerics.metrics import measure, signal_to_noise
from divergence.numerics.tolerances import INT8_RMS, NO_ROUNDING_RMS, RESOLVED
from divergence.program.op_types import quantises
from divergence.progress import tracker
from divergence.report.data import (
    BY_TARGET,
    BY_TOLERANCE,
    Output,
    Step,
    Suspect,
    by_where,
)
from divergence.report.report import Report
from divergence.report.text import counted, listed
from divergence.rewriter.annotate import save_annotated
from divergence.search.finding import Finding, Impact, Kind
from divergence.search.stage_result import Account, StageResult

_Found = list[tuple[Finding, Impact, Suspect]]
_ROUNDING = ("precision", "amplified")
_INFINITE = 1e30  # stands for the score of NaN, so that it can have a share


def assemble(
    conclusion: Conclusion,
    fallback: tuple[str, ...],
    notes: list[str],
    *,
    is_explored: bool = False,
) -> Report:
    """`fallback` are the nodes left to the CPU, and `notes` those from before anything ran."""
    lead, end_to_end = conclusion.lead, conclusion.end_to_end
    run, acceptance = lead.run, lead.run.acceptance
    steps = _shown_stages(lead.results)
    found = _suspects_of(lead)
    ranked = _by_impact(found)
    for searched, new in conclusion.further:
        others = [item for item in _suspects_of(searched) if item[0] in new]
        ranked += [replace(each, sample=searched.run.index) for each in _by_impact(others)]
    labels = _labels(run)
    report = Report(
        verdict=conclusion.verdict,
        reference=labels[0],
        candidate=labels[1],
        first=_first(found, lead.is_narrower),
        suspects=tuple(ranked),
        outputs=dict(_outputs(run)),
        metric=acceptance.metric_name if acceptance.has_metric else None,
        score=end_to_end.score,
        target=acceptance.target,
        steps=tuple(map(_step, steps)),
        unchecked=unchecked_nodes(steps, lead.diagnoses),
        notes=tuple(dict.fromkeys(filter(None, [*notes, *_notes(conclusion, is_explored)]))),
        fallback=fallback,
        environment=environment(run),
        sample=run.index,
        samples=len(end_to_end.agreements),
        samples_diverged=len(conclusion.diverged_at),
        diverged_at=conclusion.diverged_at,
        sessions=tracker().sessions,
        figures=tuple(rows(steps)),
        caveats=_caveats(conclusion),
        models=model_names(run.variants),
        input_shapes=input_forms(run.by_name),
        _inputs=(run.by_name,),
        _model_files=_users_files(run),
        _annotate=partial(save_annotated, _annotated(run, steps)),
    )
    return with_mismatch(report, lead.mismatch) if lead.mismatch else report


def _suspects_of(searched: Searched) -> _Found:
    """Return one sample's findings with their suspects, in the graph's order."""
    shares, found = _shares(searched.results), _Found()
    for result in searched.results:
        if result.search:
            made = suspects(result, searched.diagnoses, searched.fixes, shares)
            found += [(each, result.impacts[each], suspect) for each, suspect in made.items()]
    # Every stage's subject is one graph, or they come in the stages' order, so positions compare.
    return sorted(_distinct(found), key=lambda item: item[0].region.node.index)


def _by_impact(found: _Found) -> list[Suspect]:
    return sorted((suspect for *_, suspect in found), key=lambda each: (-each.impact, -each.error))


def _shown_stages(results: list[StageResult]) -> list[StageResult]:
    """Return the report's steps.

    TF32 is the provider's doing, and so is a race on its device. Such a stage is shown only if it
    has something to say, and then in place of a provider stage that has not.
    """
    providers = [each for each in results if each.stage.adds_tf32 or each.kind != each.stage.kind]
    shown = [each for each in results if each not in providers]
    for each in providers:
        if each.account is Account.FAULT or each.notes:
            idle = [it for it in shown if it.stage.kind == "provider" and not it.impacts]
            at = shown.index(idle[-1]) if idle else len(shown)
            shown[at : at + 1] = [each]
    return shown


def _notes(conclusion: Conclusion, is_explored: bool) -> Iterator[str]:
    run, results = conclusion.lead.run, conclusion.lead.results
    yield from conclusion.end_to_end.notes
    for result in results:
        yield from result.notes
    if conclusion.verdict == "match" and run.exact.agreement.exceeds_float64:
        yield COARSER_THAN_FLOAT64
    is_said = any(each.stage.adds_tf32 and each.impacts for each in results)
    if not is_said and not _may_vary(conclusion.lead):
        yield movement_note(run)
    yield from conclusion.notes
    blank = sum(each.is_blank for each in conclusion.end_to_end.agreements)
    if blank and conclusion.end_to_end.score is not None:
        yield f"{counted(blank, 'sample')} showed nothing, and did not count in the mean."
    if not is_explored:
        yield _untried_sizes(conclusion)
    yield masked_input_note(run)
    yield from closing_notes()


def _may_vary(searched: Searched) -> bool:
    """Tell whether two runs may differ by chance, so that no setting can be credited with that."""
    causes = {diagnosis.cause for diagnosis in searched.diagnoses.values()}
    has_varied = any(each.has_varied for each in searched.results)
    return has_varied or not causes.isdisjoint(("nondeterministic", "unspecified"))


def _untried_sizes(conclusion: Conclusion) -> str:
    """Name the dynamic axes that matching sides were given only one size of.

    An export that froze a size is right at the example's, which is the one that people test.
    """
    runs = conclusion.end_to_end.runs
    are_all_kept = len(runs) == len(conclusion.end_to_end.agreements)
    model = runs[0].candidate.model or runs[0].reference.model
    if conclusion.verdict != "match" or runs[0].has_recording or not (are_all_kept and model):
        return ""
    once = []
    for axes in dynamic_axes(model):
        name, at = axes[0]
        if len({run.shapes.get(name, ())[at : at + 1] for run in runs}) == 1:
            once.append(axis_name(model, axes))
    if not once:
        return ""
    return (
        f"The file takes any size along {listed(once, 3)}, but only one size was tried. "
        f"{option_with('explore', True)} tries others."
    )


def closing_notes() -> Iterator[str]:
    """Yield what the workers have to say, and what the time limit cut short."""
    yield from pool().notes
    if missed := list(dict.fromkeys(tracker().not_reached)):
        yield (
            f"The time limit of {tracker().time_limit:g} s passed, so this is what was found so "
            f"far. Not finished: {'; '.join(missed)}."
        )


def _caveats(conclusion: Conclusion) -> tuple[str, ...]:
    end_to_end = conclusion.end_to_end
    agreements = [conclusion.lead.run.agreement, *end_to_end.agreements]
    found = end_to_end.caveats
    if any(each.needs_users_tolerance for each in agreements):
        found.append(BY_TOLERANCE if agreements[0].acceptance.has_tolerance else BY_TARGET)
    if any(each.acceptance.masks for each in agreements):
        found.append(by_where())
    if conclusion.left_out:
        found.append(conclusion.left_out)
    elif tracker().not_reached:
        found.append("the time limit cut the search short")
    return tuple(found)


def _first(found: _Found, reduced_precision: bool) -> Suspect | None:
    """Return the earliest suspect that changes an output.

    A narrower type's rounding is everywhere, so it comes first only where there is nothing else,
    and then as the layer where it does most harm.
    """

    # A fused integer kernel that clips or rounds is one more cost of quantising, often a small one.
    clips = {each: suspect.impact for each, _, suspect in found if _is_in_int_kernel(each, suspect)}
    is_minor = sum(clips.values()) < 1 / 2

    def rank(item: tuple[Finding, Impact, Suspect]) -> tuple[bool, bool, float]:
        finding, impact, suspect = item
        if not reduced_precision:
            return not impact.matters, finding.local.kind in (Kind.ROUNDS, Kind.NARROWS), 0.0
        if finding in clips and is_minor:
            return not impact.matters, True, 0.0
        is_slight = finding.local.difference.relative_rms < INT8_RMS and not finding.local.exceeds
        is_slight &= suspect.cause == "unknown"
        is_rounding = finding.local.kind is Kind.ROUNDS or is_slight or suspect.cause in _ROUNDING
        return not impact.matters, is_rounding, -suspect.impact * is_rounding

    return min(found, key=rank)[2] if found else None


def _is_in_int_kernel(finding: Finding, suspect: Suspect) -> bool:
    is_quantised = any(quantises(node.op_type) for node in finding.region.nodes)
    is_slight = finding.local.difference.relative_rms < NO_ROUNDING_RMS
    return is_quantised and is_slight and suspect.cause in ("rewrite", "kernel")


def _distinct(found: _Found) -> _Found:
    """Merge the regions that turned out, once explained, to share their fault."""
    merged: dict[object, tuple[Finding, Impact, Suspect]] = {}
    for finding, impact, suspect in found:
        key: object = (suspect.stage, suspect.path, suspect.cause) if suspect.path else finding
        if suspect.path and suspect.cause in ("training-mode", "nondeterministic"):
            key = suspect.path, suspect.node  # a random node differs in every stage
        if key in merged:
            finding, impact, earlier = merged[key]
            suspect = replace(earlier, impact=earlier.impact + suspect.impact)
        merged[key] = finding, impact, suspect
    return list(merged.values())


def _annotated(run: SampleRun, results: list[StageResult]) -> Model | None:
    """Choose the graph that was searched, or else any."""
    variants = [*(o.stage.subject for o in results if o.search), run.candidate, run.reference]
    return next((variant.model for variant in variants if variant.model), None)


def _shares(results: list[StageResult]) -> dict[Finding, float]:
    """Return each finding's part of the error: in the user's metric, if all have a score."""
    effect = {each: impact.effect for result in results for each, impact in result.impacts.items()}
    scores = {each: impact.score for result in results for each, impact in result.impacts.items()}
    if None not in scores.values() and any(scores.values()):
        effect = {each: min(score or 0.0, _INFINITE) for each, score in scores.items()}
        return {each: part / sum(effect.values()) for each, part in effect.items()}
    total = sum(effect.values())
    seen = next((each.run.agreement for each in results if each.impacts), None)
    # Suspects that explain a sliver of the error must not be shown to explain all of it.
    if seen and seen.error < math.inf and total < seen.relative_rms / RESOLVED:
        total = seen.relative_rms
    return {finding: each / total if total else 0.0 for finding, each in effect.items()}


def _labels(run: SampleRun) -> list[str]:
    variants = run.reference, run.candidate
    labels = [variant.label for variant in variants]
    origins = [variant.model and variant.model.origin for variant in variants]
    files = [origin.name if isinstance(origin, Path) else "" for origin in origins]
    if all(files) and files[0] != files[1]:
        named = [f"{file} on {label}" for file, label in zip(files, labels, strict=True)]
        return files if labels[0] == labels[1] else named
    if labels[0] == labels[1]:
        return [f"{labels[0]} reference", f"{labels[1]} candidate"]
    return labels


def _outputs(run: SampleRun) -> Iterator[tuple[str, Output]]:
    agreement, expected, actual = run.agreement, run.reference.outputs, run.candidate.outputs
    has_fewer_bits = narrowness(run.reference) != narrowness(run.candidate)
    for at, (name, seen) in enumerate(zip(run.output_names, agreement.differences, strict=True)):
        output = Output(agreement.accepted[at], seen.error, seen.worst, seen.index, seen.describe())
        a, b, mask = expected[at], actual[at], run.acceptance.masks.get(at)
        if seen.failure:
            side = "candidate" if run.candidate.raised else "reference"
            output = replace(
                output, summary=f"the {side} {seen.failure.verb}: {seen.failure.message}"
            )
        elif has_fewer_bits and seen.kind == "values" and is_float(a):
            cosine = 1 - measure("cosine", a, b, mask)
            output = replace(output, cosine=cosine, snr=signal_to_noise(a, b, mask))
        yield name, output


def _step(result: StageResult) -> Step:
    stage = result.stage
    ends = (stage.subject, stage.baseline) if stage.flipped else (stage.baseline, stage.subject)
    verdict = of_stage(result.account)
    return Step(result.kind, verdict, ends[0].label, ends[1].label, result.agreement.error)


def _users_files(run: SampleRun) -> tuple[Path, ...]:
    """Return the files of both sides' models and recordings, which no report may replace."""
    files: list[Path] = []
    for side in (run.reference, run.candidate):
        if side.is_graph:
            recorded = side.backend.recorded
            files += [*side.model.files, *(recorded.files.values() if recorded else ())]
    return tuple(dict.fromkeys(files))
