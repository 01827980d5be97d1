"""The export and model stages, whose two programs are built differently."""

from collections.abc import Container
from dataclasses import replace

from divergence.comparison.stages import Stage, crossed_outputs_note
from divergence.mapper.align import align
from divergence.numerics.compare import compare, is_close
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, UNRELATED_RMS
from divergence.program.program import Program, is_quantised
from divergence.progress import tracker, within_time
from divergence.search.drift import Drift
from divergence.search.finding import Impact, Region
from divergence.search.float32_nodes import add_float32_nodes
from divergence.search.impact import impacts_of, measure_impacts
from divergence.search.stage_result import StageResult
from divergence.search.state import Search
from divergence.search.subgraphs import look_inside, nodes_with_bodies


def search_cross_model(result: StageResult, *, thorough: bool) -> StageResult:
    """Align the two programs. The findings' impacts are only estimates so far."""
    tracker().begin("Recording both sides")
    notes: list[str] = []
    trusted = result.stage.baseline
    baseline = trusted.program(notes) if trusted.is_graph else trusted.program(notes, keeps=True)
    subject = result.stage.subject.program(notes)
    result = result.noting(*notes, tolerance=max(baseline.coarsest(), subject.coarsest()))
    is_narrower = subject.narrowest() > baseline.narrowest()
    reduced_precision = is_narrower or is_quantised(subject) > is_quantised(baseline)
    search = _aligned(result, baseline, subject, reduced_precision, thorough)
    if order := _crossed_outputs(result, search):
        return result.noting(crossed_outputs_note(order, all_agree=False))
    return replace(result, search=search, impacts=impacts_of(search))


def _crossed_outputs(result: StageResult, search: Search) -> dict[str, str]:
    """Return the outputs' pairing, if some have traded places once the faults were corrected."""
    moved = {ours: theirs for ours, theirs in search.crossed.items() if ours != theirs}
    if not moved or moved.keys() != set(moved.values()):
        return {}
    if not result.stage.flipped:
        moved = {theirs: ours for ours, theirs in moved.items()}
    first, second = (each.names for each in result.run.variants)
    return {name: second[moved.get(at, at)] for at, name in enumerate(first)}


def has_lone_finding(result: StageResult) -> bool:
    """Tell whether a stage has one finding, not yet measured, which may be its whole error."""
    search = result.search
    if search is None or result.stage.is_one_graph or len(search.findings) != 1:
        return False
    return not (search.reduced_precision or result.agreement.agrees or nodes_with_bodies(search))


def measure_cross_model(
    result: StageResult, search: Search, fixed: Container[Region], *, thorough: bool
) -> Search:
    """Measure the findings; search further if error stays unexplained or one has a subgraph."""
    for finding in search.findings:
        if finding.region in fixed:
            search.measured[finding.region] = Impact(result.agreement.relative_rms)

    def walk(baseline: Program, subject: Program) -> Search:
        inner = _aligned(result, baseline, subject, search.reduced_precision, thorough)
        return _measured(result, inner)

    with within_time("searching further"):
        return look_inside(_measured(result, search), walk)
    return search


def _aligned(
    result: StageResult, baseline: Program, subject: Program, reduced: bool, thorough: bool
) -> Search:
    links = (link if result.stage.flipped else link[::-1] for link in result.run.links)
    inputs = {a: b for a, b in links if a in subject.feeds and b in baseline.feeds}
    search = Search(baseline, subject, result.agreement, result.tolerance)
    search.reduced_precision = reduced
    with within_time("comparing the nodes"):
        align(search, inputs, thorough=thorough)
        search.compared.update(subject.live)
        if search.acceptance.holds_float64 and not reduced:
            if _is_only_past_float64(result) and not thorough:
                search.findings.clear()  # none of them can have reached the outputs
            add_float32_nodes(search)
    search.compared.update(subject.ancestors(search.pairs))  # as far as the time limit let it go
    _discount_uncompiled(result.stage, search)
    # Each pair's error in the two free runs, estimated from their fingerprints.
    for name, pair in search.pairs.items():
        ours, theirs = subject.fingerprints.get(name), baseline.fingerprints.get(pair.target)
        if ours and theirs and name in subject.producer:
            search.accumulated[subject.producer[name]] = theirs.distance(ours)
    return search


def _is_only_past_float64(result: StageResult) -> bool:
    seen = result.agreement
    return seen.exceeds_float64 and seen.error <= FLOAT32_TOLERANCE and not seen.acceptance.given


def _discount_uncompiled(stage: Stage, search: Search) -> None:
    """Mark every op as unchecked if the traced ops are not those that the user runs."""
    if stage.subject.is_graph:
        return
    for variant in (stage.baseline, stage.subject):
        if not variant.is_graph and variant.why_not_traced:
            search.unchecked.update(dict.fromkeys(search.subject.ops, variant.why_not_traced))


def _measured(result: StageResult, search: Search) -> Search:
    """Measure the impacts; if they do not explain the error, look for jumps in the drift."""
    measure_impacts(search, lambda: result.stage.subject.outputs)
    _measure_other_shapes(search)
    can_follow = search.can_replay and not search.reduced_precision
    if can_follow and not result.is_explained_by(search):
        tracker().begin("Following rounding errors", len(search.subject.ops))
        free = search.corrected(each.region.value for each in search.findings)
        for finding in Drift(search).follow(free, search.subject.live):
            search.add(finding)
        measure_impacts(search)
    return search


def _measure_other_shapes(search: Search) -> None:
    """Measure each wrong shape that seemed harmless again, this time in the subject.

    The baseline's own reshapes may have undone it.
    """
    for finding in search.findings:
        impact = search.measured.get(finding.region)
        if finding.local.difference.kind != "shape" or impact is None or impact.matters:
            continue
        others = [each.region.value for each in search.findings if each is not finding]
        ours = search.corrected(others).many(search.subject.outputs)
        theirs = search.values.many(search.baseline.outputs)
        outputs = zip(search.baseline.outputs, search.subject.outputs, strict=True)
        seen = [compare(theirs[a], ours[b]) for a, b in outputs if not is_close(theirs[a], ours[b])]
        if seen:
            effect = min(max(each.relative_rms for each in seen), UNRELATED_RMS)
            search.measured[finding.region] = Impact(effect)
