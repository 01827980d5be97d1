"""The provider and optimiser stages, which run one graph on two backends."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from divergence import budgets
from divergence.backends.probes import check_builds_from_path
from divergence.bisector.one_graph.discrete_ops import follow_choices
from divergence.bisector.one_graph.fusions import (
    bisect,
    bisect_in_few_loads,
    sweep,
    widen_to_patterns,
)
from divergence.bisector.one_graph.node_replay import replay
from divergence.bisector.one_graph.passes import name_passes
from divergence.bisector.one_graph.repeats import (
    colliding_scatters,
    collision_note,
    find_varying,
    repeat_nodes,
    unrepeatable,
    variation_note,
)
from divergence.bisector.one_graph.windows import Windows
from divergence.comparison.variants import GraphVariant
from divergence.errors import LoadError
from divergence.graph.dataflow import is_seeded
from divergence.numerics.tolerances import type_tolerance
from divergence.program.program import Program, is_quantised
from divergence.progress import within_time
from divergence.search.finding import Finding, Kind
from divergence.search.impact import impacts_of, measure_impacts
from divergence.search.noise import explains, measure_noise
from divergence.search.overflow import add_overflows
from divergence.search.stage_result import StageResult
from divergence.search.state import Search
from divergence.search.subgraphs import look_inside

_SHORT_WINDOW = 24  # nodes; too few for rounding to grow far, and enough for any fused pattern


def search_same_model(result: StageResult, *, thorough: bool) -> StageResult:
    """Find and measure the nodes that differ, and the passes or the setting behind them."""
    baseline, subject = (each.bare_program() for each in result.stage.graphs)
    halves = type_tolerance(np.dtype(np.float16)) if baseline.model.has_16bit_floats else 0.0
    result = replace(result, tolerance=max(baseline.coarsest(), subject.coarsest(), halves))
    search = Search.in_one_graph(baseline, subject, result.agreement, result.tolerance)
    result = replace(result, search=search)
    with within_time(f"searching the {result.stage.kind} stage"):
        has_outputs_to_explain = result.needs_explaining and not result.stage.subject.raised
        if result.stage.kind == "optimizer" and has_outputs_to_explain:
            result = replace(result, noise=measure_noise(search, result.tolerance))
        if _is_worth_repeating(result):
            result = _repeat(result, search)
            if result.search is None:
                return result
        search = look_inside(
            _walk(result, search, thorough), partial(_walk_inside, result, thorough)
        )
        result = replace(result, search=search)
        if result.stage.kind == "optimizer":
            result = replace(result, passes=name_passes(result, search))
        # A race may skip a few runs under any setting, so none can be credited with a cure.
        if _is_unexplained(result, search) and not result.has_varied:
            result = result.noting(*_without_memory_reuse(result))
    return result


def _is_unexplained(result: StageResult, search: Search) -> bool:
    """Tell whether neither rounding, an earlier stage nor the findings account for the error."""
    return not (result.is_within_rounding or result.left_out or result.is_explained_by(search))


def _is_worth_repeating(result: StageResult) -> bool:
    is_expensive = result.stage.subject.on_device or explains(result.noise, result.agreement)
    return result.needs_explaining and not (result.is_within_rounding and is_expensive)


def _repeat(result: StageResult, search: Search) -> StageResult:
    """Add a finding for each node that varies. If a side varies but no node does, stop there."""
    varying = unrepeatable(result)
    if varying is None:
        _repeat_scatters(result, search)  # two runs of a race may agree by chance
        return result
    variant, error = varying
    if not variant.by_node:  # else a session was compared with lone nodes, and not with itself
        result = replace(result, varies=True)
    if not variant.backend.compiles:  # that would take a load for each node
        find_varying(search, variant.backend, result.left_out)
    were_other_runs = variant.unlike_rebuilt or variant.by_node
    if search.findings or result.left_out or were_other_runs:
        return result
    result = result.noting(variation_note(variant, error), search=None)
    scatters = colliding_scatters(search, result.left_out)
    return result.noting(collision_note(scatters)) if scatters else result


def _repeat_scatters(result: StageResult, search: Search) -> None:
    """Repeat the scatters that may race, on each variant that computes in several threads."""
    threaded = []
    for variant in reversed(result.stage.graphs):
        has_threads = variant.on_device or variant.may_use_fewer_threads
        if has_threads and not (variant.raised or variant.backend.compiles):
            threaded.append(variant)
    scatters = colliding_scatters(search, result.left_out) if threaded else []
    for variant in threaded:
        if scatters and not search.findings:
            repeat_nodes(search, variant.backend, scatters)
    # Padding is often written to a spare row, where a race explains nothing.
    measure_impacts(search)
    search.findings = [each for each, impact in impacts_of(search).items() if impact.matters]


def _walk_inside(
    result: StageResult, thorough: bool, baseline: Program, subject: Program
) -> Search:
    search = Search.in_one_graph(baseline, subject, result.agreement, result.tolerance)
    return _walk(result, search, thorough)


def _walk(result: StageResult, search: Search, thorough: bool) -> Search:
    """Search one graph, leaving out the nodes that vary or that an earlier stage blamed."""
    windows, varying = Windows(search), {each.region.node for each in search.findings}
    varying.update(n for n in windows.nodes if search.baseline.draws(n) and not is_seeded(n))
    windows.nodes = [
        n for n in windows.nodes if not (n in varying or n.path[:1] in result.left_out)
    ]
    if result.stage.kind == "provider":
        _providers(result, windows)
    else:
        _optimisers(result, windows, thorough)
    is_open = not search.findings and _is_unexplained(result, search)
    can_repeat = not (result.stage.subject.raised or windows.subject.compiles)
    if is_open and can_repeat:
        find_varying(search, windows.subject)  # a repeat of the whole may have agreed by chance
    measure_impacts(search)
    return search


def _providers(result: StageResult, windows: Windows) -> None:
    search = windows.search
    replay(search)
    if windows.subject.compiles:
        if any(each.local.difference.error == math.inf for each in search.findings):
            check_builds_from_path(windows.subject)
        widen_to_patterns(windows)
    add_overflows(result, search, lambda found: _subjects_result(search, found))
    if not (search.findings or result.is_within_rounding):
        # A provider may fuse nodes too, until they are exposed.
        if windows.subject.compiles:
            bisect_in_few_loads(windows)
        else:
            bisect(windows, windows.nodes)


def _subjects_result(search: Search, finding: Finding) -> Any:
    region = finding.region
    return search.subject.result(region.nodes, search.tensors(finding).subject_inputs, region.value)


def _optimisers(result: StageResult, windows: Windows, thorough: bool) -> None:
    search, is_noise = windows.search, explains(result.noise, result.agreement)
    if search.findings:  # what varies hides any other fault at the outputs
        bisect(windows, windows.nodes)
    elif result.needs_explaining and not (is_noise and result.is_within_rounding):
        follow_choices(windows)
        measure_impacts(search)
        is_open = not result.is_explained_by(search)
        if is_open and is_noise and not is_quantised(search.baseline):
            # Any long window of this model differs, so bisecting them would follow only rounding.
            sweep(windows, _SHORT_WINDOW, overlap=_SHORT_WINDOW // 2)
        elif is_open:
            bisect(windows, windows.nodes)
    if thorough and all(finding.local.kind is Kind.AMPLIFIES for finding in search.findings):
        baseline, subject = result.stage.graphs
        were_run_whole = search is result.search and not (baseline.by_node or baseline.raised)
        if were_run_whole and result.agreement.agrees:
            windows.of_the_whole = baseline.by_name, subject.by_name
        sweep(windows)


def _without_memory_reuse(result: StageResult) -> Iterator[str]:
    """Turn off memory reuse, and yield a note of whether that cures the fault.

    It is the one setting known to resolve faults that no part of a graph shows.
    """

    def agrees(variant: GraphVariant) -> bool:
        return result.against_baseline(variant.run_fresh()).is_within_rounding(result.tolerance)

    subject = result.stage.graphs[1]
    backend = subject.backend.switched("no memory reuse")
    if subject.failure and subject.failure.error is LoadError:
        return
    # A fresh session must show the fault first, or its being fresh would pass for the fix.
    if backend is not None and not explains(result.noise, result.agreement) and not agrees(subject):
        how = subject.backend.how_to("no memory reuse").removeprefix("pass ")
        for _ in range(budgets.CONFIRMATIONS):  # one run might agree by luck
            if not agrees(subject.varied(backend=backend)):
                yield f"{how} does not cure it."
                return
            if agrees(subject):  # the fault comes and goes by itself
                return
        yield f"{how} cures it."
