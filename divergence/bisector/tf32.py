"""Searches the stage that adds TF32 to a side, once the sides are known to agree without it.

Moving the outputs a little is no fault. Changing an answer is one, and so is exceeding the user's
tolerance or, if they gave none, ten times TF32's own.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from divergence.bisector.one_graph.repeats import find_varying, variation
from divergence.comparison.agreement import Agreement
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.stages import Stage
from divergence.comparison.variants import GraphVariant
from divergence.graph.products import after_products, may_multiply
from divergence.numerics.compare import Difference, brief, compare
from divergence.numerics.dtypes import is_float
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, TF32_TOLERANCE, tolerance_of
from divergence.program.evaluator import Evaluator
from divergence.program.op_types import CONTROL_FLOW
from divergence.program.program import Op, Program
from divergence.progress import tracker
from divergence.report.text import listed
from divergence.search.choices import choices_to_cut_at
from divergence.search.drift import Drift
from divergence.search.finding import Finding, Impact, LocalError, Region, Tensors
from divergence.search.impact import impact_together, impacts_of, measure_impacts
from divergence.search.stage_result import Account, StageResult
from divergence.search.state import Search
from divergence.search.subgraphs import look_inside

# A choice counts if it moves the outputs at least this share of what TF32 does in all. One between
# nearly equal results, as in `where(x > 0, x, x / 10)`, is lost in the rounding around it.
_SHARE = 0.5
# Two sessions may pick different cuDNN algorithms, so TF32 moves one up to this much further.
_UNEVEN = 4
_LISTED_OUTPUTS = 8


def search_tf32(result: StageResult) -> StageResult:
    """Account for what TF32 does: as rounding, or by the op whose answer it changes."""
    subject, notes = result.stage.subject, list[str]()
    if subject.is_graph and not _is_due_to_tf32(result, subject):
        return result.noting(subject.unlike_rebuilt)
    is_far = not result.agreement.is_within_rounding(TF32_TOLERANCE)
    # Rounding may add up beyond one product's, but so may a race, and a second run tells which.
    may_be_race = result.agreement.error > TF32_TOLERANCE or _passes_tolerance(result.run)
    if may_be_race and (race := _search_race(result)):
        return race
    programs = cache(partial(_programs, result.stage, notes))
    search = _search_choices(result, programs)
    if not search and _changes_answer(result):
        search = _follow(result, *programs(), every_op=True)
    moves_too_far = is_far and not (result.run.acceptance.given or _changes_answer(result))
    if not (search and search.findings) and (moves_too_far or _passes_tolerance(result.run)):
        search = _search_products(result, *programs())
    if search and search.findings:
        found = replace(result, search=search, impacts=impacts_of(search))
        return found.noting(*notes, shown=Account.FAULT)
    if _changes_answer(result):
        return result.noting(*notes, "TF32 changes an answer, but no op did so when run again.")
    if moves_too_far:
        return result.noting(
            *notes, "TF32 moves the outputs far, but no single product moved when it was run again."
        )
    return replace(result, shown=Account.ROUNDING)


def movement_note(run: SampleRun) -> str:
    """Say how far TF32 moves each output, and how to turn it off; nothing if it moves none."""
    gaps: dict[str, float] = {}
    for variant in run.variants:
        if variant.without_tf32 is None:
            continue
        results = zip(run.output_names, variant.without_tf32.outputs, variant.outputs, strict=True)
        for name, exact, moved in results:
            seen = compare(exact, moved)
            if seen.error:
                gap = seen.worst if tolerance_of(exact) else math.inf
                gaps[name] = max(gaps.get(name, 0.0), gap)
    if not gaps or any(each.raised for each in run.exact.variants):
        return ""
    moves = []
    for name, gap in sorted(gaps.items(), key=lambda item: -item[1]):
        how = f"by up to {brief(gap)}" if 0 < gap < math.inf else "to another answer"
        moves.append(f"{name!r} {how}")
    worst = max(difference.worst for difference in run.exact.agreement.differences)
    left = f"differ by up to {brief(worst)}" if 0 < worst < math.inf else "still differ"
    return (
        f"TF32, which keeps 10 bits of each factor, moves {listed(moves, _LISTED_OUTPUTS)}. "
        f"To turn it off, {run.tf32_switch}; the sides then "
        f"{left if run.exact.agreement.error else 'agree exactly'}."
    )


def _is_due_to_tf32(result: StageResult, subject: GraphVariant) -> bool:
    """Tell whether our own session moves as far: the user's may differ in more than TF32."""
    rebuilt = Agreement(
        result.stage.baseline.outputs, subject.rebuilt_outputs(), result.run.acceptance.default
    )
    return result.agreement.relative_rms <= _UNEVEN * rebuilt.relative_rms


def _search_race(result: StageResult) -> StageResult | None:
    """Blame the nodes that vary from run to run. The run without TF32 may have agreed by luck."""
    subject = result.stage.subject
    if not subject.is_graph or subject.backend.compiles or not variation(result, subject):
        return None
    baseline, program = (each.bare_program() for each in result.stage.graphs)
    search = Search.in_one_graph(baseline, program, result.agreement, result.tolerance)
    find_varying(search, subject.backend)
    measure_impacts(search)
    impacts = {finding: impact for finding, impact in impacts_of(search).items() if impact.matters}
    search.findings = list(impacts)
    found = replace(result, search=search, impacts=impacts, shown=Account.FAULT, varies=True)
    return found if impacts else None


def _changes_answer(result: StageResult) -> bool:
    results = zip(result.stage.baseline.outputs, result.agreement.differences, strict=True)
    return any(_is_another_answer(value, seen) for value, seen in results)


def _is_another_answer(expected: Any, seen: Difference) -> bool:
    is_discrete = isinstance(expected, np.ndarray | list) and not tolerance_of(expected)
    return seen.kind != "values" or (is_discrete and seen.error > 0)


def _gives_another_answer(finding: Finding) -> bool:
    assert finding.tensors is not None
    return _is_another_answer(finding.tensors.expected, finding.local.difference)


def _passes_tolerance(run: SampleRun) -> bool:
    """Tell whether the user gave a tolerance, and the sides are within it without TF32."""
    outputs = run.exact.reference.outputs, run.exact.candidate.outputs
    return run.acceptance.given and Agreement(*outputs, run.acceptance).agrees


def _programs(stage: Stage, notes: list[str]) -> tuple[Program, Program]:
    """Return the same ops in float32 and with TF32. If it can, the first runs on the CPU."""
    baseline = stage.baseline
    if not baseline.is_graph:
        program = baseline.program(notes)
        return program, program.with_tf32()
    if not baseline.has_16bit_floats and (cpu := baseline.backend.switched("plain cpu")):
        baseline = baseline.varied(backend=cpu)
    return baseline.bare_program(), stage.graphs[1].bare_program()


def _search_choices(
    result: StageResult, programs: Callable[[], tuple[Program, Program]]
) -> Search | None:
    """Return a search of the choices that TF32 changes, or None unless they matter enough."""
    search = _follow(result, *programs())
    moved = {op for op in search.accumulated if op.op_type in CONTROL_FLOW}
    if moved and (not search.findings or moved & search.faulty_nodes):
        search = look_inside(search, partial(_follow, result), moved)
    caused = math.hypot(*(impact.effect for impact in impacts_of(search).values()))
    counts = caused >= _SHARE * result.agreement.relative_rms or _changes_answer(result)
    return search if search.findings and counts else None


def _follow(
    result: StageResult, baseline: Program, subject: Program, *, every_op: bool = False
) -> Search:
    """Run with TF32 from one choice, or op, to the next; keep each changed answer that matters."""
    search = Search.in_one_graph(baseline, subject, result.agreement, result.tolerance)
    branches = _read_by_python(result, baseline)
    results = zip(baseline.outputs, result.agreement.accepted, strict=True)
    relevant = branches.union(baseline.ancestors(name for name, is_same in results if not is_same))
    ops = [op for op in after_products(baseline) if op in relevant]
    ops = ops if every_op else choices_to_cut_at(baseline, ops)
    tracker().begin("Following TF32", len(baseline.ops))
    drift, own_error = Drift(search), dict.fromkeys(filter(may_multiply, ops), TF32_TOLERANCE)
    counts = _gives_another_answer if every_op else None
    for finding in drift.follow(Evaluator(subject), ops, own_error, counts):
        is_branch = finding.region.node in branches
        search.add(finding, Impact(result.agreement.relative_rms) if is_branch else None)
    search.compared.update(baseline.ancestors(name for op in ops for name in op.outputs))
    for op in ops:
        if op in search.faulty_nodes or drift.of(op.outputs) > FLOAT32_TOLERANCE:
            search.accumulated[op] = drift.of(op.outputs)
    measure_impacts(search)
    search.findings = [finding for finding, impact in impacts_of(search).items() if impact.matters]
    return search


def _read_by_python(result: StageResult, program: Program) -> set[Op]:
    """Return the ops that only Python's control flow reads, if the error is beyond TF32's own."""
    if program.reads and not result.agreement.is_within_rounding(TF32_TOLERANCE):
        return set(program.ops).difference(program.live)
    return set()


def _search_products(result: StageResult, baseline: Program, subject: Program) -> Search:
    """Blame the product whose rounding does most of the harm; or the first, if it only adds up."""
    search = Search.in_one_graph(baseline, subject)
    for op in filter(may_multiply, baseline.live):
        inputs, name = search.values.many(n for n in op.inputs if n in search.pairs), op.outputs[0]
        expected, actual = search.values.get(name), subject.result([op], inputs, name)
        local = LocalError(compare(expected, actual), FLOAT32_TOLERANCE)
        search.compared.add(op)
        if is_float(expected) and local.difference.error > FLOAT32_TOLERANCE:
            tensors = Tensors(inputs, inputs, expected, actual)
            search.add(Finding(Region.in_one_graph([op], name, op), local, tensors))
    group, whole = search.findings, result.agreement.relative_rms
    while len(group) > 1:
        halves = group[: len(group) // 2], group[len(group) // 2 :]
        effects = [impact_together(search, half).effect for half in halves]
        group = halves[effects[1] > effects[0]] if max(effects) >= _SHARE * whole else []
    search.findings = group or search.findings[:1]
    # Where the errors only add up, the first product stands for them all.
    search.measured = {each.region: Impact(whole, estimated=not group) for each in search.findings}
    return search
