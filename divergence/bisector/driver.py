"""Searches each stage whose two variants disagree, and then ranks what was found."""

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial

from divergence.bisector.accounts import NOT_LOADED, account_for, is_our_refusal, reportable
from divergence.bisector.cross_model import measure_cross_model, search_cross_model
from divergence.bisector.load_failures import (
    add_obstacle,
    follows_from,
    obstacle_to_loading,
)
from divergence.bisector.one_graph.same_model import search_same_model
from divergence.bisector.recording.replay import search_recording
from divergence.bisector.tf32 import search_tf32
from divergence.bisector.verdict import is_only_rounding, of_stage
from divergence.comparison.agreement import Agreement
from divergence.comparison.stages import Plan, Stage
from divergence.comparison.variants import Variant
from divergence.errors import DivergenceError, RunError, TooOldError
from divergence.program.program import NodePath
from divergence.progress import log, tracker, within_time
from divergence.safety import describe_error
from divergence.search.finding import Kind, Region
from divergence.search.impact import impacts_of
from divergence.search.stage_result import StageResult
from divergence.search.state import Search


def locate(plan: Plan) -> list[StageResult]:
    """Return each stage's result, with its findings if it was searched.

    A stage that is not searched is given the error between the user's two sides.
    """
    results: dict[Stage, StageResult] = {}
    compared: list[StageResult] = []

    def compare_ends(stage: Stage) -> StageResult:
        compared.append(_compare_ends(plan, stage))
        return compared[-1]

    for stage in plan.stages:
        run = plan.run if stage.adds_tf32 else plan.inner_run
        result = StageResult(stage, run.agreement, run)
        is_wanted = plan.searches or (stage.narrows and not plan.run.acceptance.given)
        if plan.obstacle:
            result = result.noting(plan.obstacle)
        elif is_wanted and not stage.adds_tf32:
            result = _guarded(result, partial(compare_ends, stage))
        results[stage] = result
    _drop_outputs_between(plan, compared)
    done: list[StageResult] = []
    # An optimiser stage goes last: it must know which of its baseline's kernels are at fault.
    for stage in sorted(plan.stages, key=lambda each: each.kind == "optimizer"):
        if (result := results[stage]) in compared:
            results[stage] = _guarded(result, partial(_search_stage, plan, result, done))
            done.append(results[stage])
    return list(results.values())


def rank(plan: Plan, results: list[StageResult], fixed: Container[Region]) -> list[StageResult]:
    """Return the results with each finding's impact and each stage's account.

    A lone finding that is `fixed` needs no measuring: its fix has shown that it is the whole error.
    TF32 moves everything, so its stages are searched only once no other stage is at fault.
    """
    ranked = [_guarded(each, partial(_rank_stage, plan, each, fixed)) for each in results]
    others = [each.account for each in ranked if not each.stage.adds_tf32]
    for at, each in enumerate(ranked):
        if each.stage.adds_tf32 and is_only_rounding(others) and not each.agreement.agrees:
            ranked[at] = _guarded(each, partial(_search_tf32_stage, each))
            others.append(ranked[at].account)
    for each in ranked:
        log.debug(
            "stage %s: %s, %d finding(s)", each.stage, of_stage(each.account), len(each.impacts)
        )
    return ranked


def _search_tf32_stage(result: StageResult) -> StageResult:
    stage = result.stage
    moved = Agreement(stage.baseline.outputs, stage.subject.outputs, result.run.acceptance.default)
    result = replace(result, agreement=moved)
    return result if moved.agrees else search_tf32(result)


def _guarded(before: StageResult, work: Callable[[], StageResult]) -> StageResult:
    """Do some work on a stage. If it breaks, keep what was known before: how the outputs agree."""
    unfinished = replace(before, search=None, impacts={})
    try:
        with within_time(f"searching the {before.stage.kind} stage"):
            return work()
    except Exception as error:
        is_local = isinstance(error, RunError | TooOldError)
        if isinstance(error, DivergenceError | MemoryError) and not is_local:
            raise
        log.debug("the search raised", exc_info=True)
        stage, reason = before.stage.kind, describe_error(error)
        return unfinished.noting(f"The {stage} step could not be searched ({reason}).")
    return unfinished


def _faulty_kernels(variant: Variant, done: Iterable[StageResult]) -> frozenset[NodePath]:
    """Return the outermost nodes that a provider stage has found wrong on a variant's device."""
    results = [each for each in done if each.stage.subject is variant and variant.on_device]
    findings = [each for result in results for each in reportable(result, thorough=False)]
    return frozenset(
        each.region.node.path[:1] for each in findings if each.local.kind is not Kind.AMPLIFIES
    )


def _compare_ends(plan: Plan, stage: Stage) -> StageResult:
    """Run a stage's two variants whole, and compare their outputs."""
    tracker().begin(f"Running {stage.subject.label}")
    if stage.kind == "provider" and stage.baseline.raised and not stage.subject.raised:
        stage = Stage(stage.kind, stage.subject, stage.baseline, not stage.flipped)
    run = plan.inner_run
    agreement = stage.agreement(stage.baseline.outputs, stage.subject.outputs, run.acceptance)
    log.debug("stage %s: the outputs' error is %.1e", stage, agreement.error)
    return StageResult(stage, agreement, run)


def _drop_outputs_between(plan: Plan, results: list[StageResult]) -> None:
    """Free the large results of the variants that no later step reads.

    Only the search of one graph on two backends looks at its variants' outputs again.
    """
    needed, variants = set[Variant](), set[Variant]()
    for each in results:
        ends = each.stage.baseline, each.stage.subject
        variants.update(ends)
        if each.stage.is_one_graph and (plan.thorough or not each.agreement.agrees):
            needed.update(ends)
    for variant in variants - needed:
        if variant.is_graph:
            variant.drop_large_results()


def _search_stage(plan: Plan, result: StageResult, done: list[StageResult]) -> StageResult:
    stage, agreement = result.stage, result.agreement
    baseline, subject = stage.baseline, stage.subject
    left_out, varies = _faulty_kernels(baseline, done), any(each.has_varied for each in done)
    result = replace(result, left_out=left_out, varies=varies)
    if agreement.agrees and not plan.thorough and not stage.narrows:
        return result
    if baseline.raised and subject.raised:
        return result
    if baseline.raised:
        return result.noting(f"{baseline.label} raised, so this step has no baseline.")
    recorded = stage.graphs[1].backend.recorded if stage.is_one_graph else None
    if recorded and baseline.exposes_values:
        return search_recording(result, recorded)
    for variant in (baseline, subject):
        if not variant.exposes_values:
            return result.noting(
                f"{variant.label} gives only the model's outputs, so none of its nodes was checked."
            )
    return _search_nodes(result, done, thorough=plan.thorough)


def _search_nodes(result: StageResult, done: list[StageResult], *, thorough: bool) -> StageResult:
    """Compare a stage's nodes, and add a shape or type that keeps its file from loading."""
    stage, subject = result.stage, result.stage.subject
    found = obstacle_to_loading(subject)
    same_file = [each for each in done if each.stage.subject.model is subject.model]
    if found and follows_from(found, [each.search for each in same_file if each.search]):
        return result
    if not stage.is_one_graph:
        result = search_cross_model(result, thorough=thorough)
    elif found:  # its parts store no shapes, so no search of them shows this
        first, second = (each.bare_program() for each in stage.graphs)
        result = replace(result, search=Search.in_one_graph(first, second))
    else:
        result = search_same_model(result, thorough=thorough)
    if found and result.search and not follows_from(found, [result.search]):
        add_obstacle(result.search, found, subject.failure)
        return replace(result, impacts=impacts_of(result.search))
    return result


def _rank_stage(plan: Plan, result: StageResult, fixed: Container[Region]) -> StageResult:
    search = result.search
    if search is None:
        return result
    if result.is_within_rounding and not plan.ranks_rounding:
        search.findings = [each for each in search.findings if each.local.kind is not Kind.ROUNDS]
    if not result.stage.is_one_graph:  # in one graph, measuring has already steered the search
        search = measure_cross_model(result, search, fixed, thorough=plan.thorough)
    for finding in (each for each in search.findings if is_our_refusal(result, each)):
        search.unchecked.update(dict.fromkeys(finding.region.nodes, NOT_LOADED))
    search.findings = reportable(replace(result, search=search), thorough=plan.thorough)
    result = replace(result, search=search, impacts=impacts_of(search))
    overflows = any(each.local.difference.kind == "non-finite" for each in search.findings)
    subject = result.stage.subject
    is_hidden = overflows and subject.is_graph and result.agreement.error < math.inf
    if search.reduced_precision and subject.has_16bit_floats and is_hidden:
        result = result.noting(
            "The CPU runs chains of 16-bit ops in float32, which can hide an overflow. "
            "A provider that really uses 16 bits will not."
        )
    return account_for(result, search)
