"""`nondeterministic`: a side disagrees with itself on identical inputs."""

import re
from itertools import pairwise
from typing import Any

import numpy as np

from divergence import budgets
from divergence.backends.backend import Backend
from divergence.causes.case import Case, Side
from divergence.causes.cause import A_RESULT, Diagnosis, Need, Remedy, cause
from divergence.causes.messages import Evidence, call_name
from divergence.causes.remedies import switching
from divergence.graph.dataflow import is_seeded
from divergence.numerics.compare import Difference, compare
from divergence.numerics.tolerances import SOME_OF
from divergence.search.finding import Kind

_WRITES_BY_INDEX = re.compile("[Ss]catter|index_|put")
_OFTEN = 8  # runs must differ without a remedy, or their all agreeing with it could be luck


@cause(
    A_RESULT,
    Need(
        lambda case: not (case.local.kind is Kind.ROUNDS or case.local.gain), "it is only rounding"
    ),
)
def nondeterministic(case: Case) -> Diagnosis | None:
    return _draws(case) or (_backend_varies(case) if case.same_graph else _side_varies(case))


def _draws(case: Case) -> Diagnosis | None:
    """Blame a random op, if other random numbers change the region's result.

    They need not: the noise may be scaled to nothing.
    """
    for program, ops, value_of, run in (
        (case.baseline, case.region.ops, case.baseline_value, case.run_baseline),
        (case.subject, case.region.nodes, case.subject_value, case.run_subject),
    ):
        for op in filter(program.draws, ops):
            if is_seeded(op) and case.stage == "optimizer" and case.local.kind is not Kind.VARIES:
                continue  # both sides are one runtime, and so draw alike
            drawn = np.asarray(value_of(name := op.outputs[0]))
            other = np.asarray(drawn == 0).astype(drawn.dtype)
            if drawn.size > 1 and drawn.min() < drawn.max():
                other = np.roll(drawn, 1)
            seen = compare(run(given={name: drawn}), run(given={name: other}))
            if seen.error > case.local.tolerance:
                template = "{op} draws random numbers, and each side has its own generator."
                if is_seeded(op):
                    template += " Its seed fixes only a runtime's first run in a session."
                advice = "Draw them outside the model and pass them in as an input."
                place = program.place(op) if case.baseline.has_calls else None
                return Diagnosis(
                    "nondeterministic", Evidence(template, op=call_name(op)), (), advice, place
                )
    return None


def _side_varies(case: Case) -> Diagnosis | None:
    if not case.region.ops or case.local.kind is Kind.AMPLIFIES:
        return None
    stage = case.result.stage
    for side, name, variant in (
        (Side.SUBJECT, "{Subject}", stage.subject),
        (Side.BASELINE, "{Baseline}", stage.baseline),
    ):
        seen = case.control(side).variation
        if _is_part_of_it(case, seen):
            return _diagnosis(case, name, variant.may_use_fewer_threads, seen)
    return None


def _backend_varies(case: Case) -> Diagnosis | None:
    for program in reversed(case.search.graphs):
        if (backend := program.backend).recorded:
            continue
        runs = (
            _repeated(case, backend)[: budgets.FRESH_SESSIONS]
            if backend.compiles
            else [case.run_on(backend) for _ in range(budgets.FRESH_SESSIONS)]
        )
        gaps = _gaps(case, runs)
        # A fault that does not recur is the sign of a race.
        if case.local.kind is Kind.VARIES or (
            program is case.subject and any(map(case.agrees, runs))
        ):
            gaps += _gaps(case, _repeated(case, backend))
        if gaps:
            fixed = backend.switched("deterministic") if program is case.subject else None
            is_sure = len(gaps) >= _OFTEN and fixed and _never_varies(case, fixed)
            remedies = (switching(case, "deterministic"),) if is_sure else ()
            worst = max(gaps, key=lambda seen: seen.error)
            return _diagnosis(case, backend.label, backend.may_use_fewer_threads, worst, remedies)
    if case.local.kind is Kind.VARIES:
        has_threads = all(each.backend.may_use_fewer_threads for each in case.search.graphs)
        return _diagnosis(case, case.local.varies_on, has_threads, case.local.difference)
    return None


def _never_varies(case: Case, backend: Backend) -> bool:
    return not any(_gaps(case, _repeated(case, backend)) for _ in range(budgets.CURED_SESSIONS))


def _repeated(case: Case, backend: Backend) -> list[Any]:
    graph, feeds = case.search.graphs[1], case.feeds()
    return [
        each[0]
        for each in graph.repeat(case.nodes, feeds, [case.region.value], backend, budgets.RACE_RUNS)
    ]


def _gaps(case: Case, runs: list[Any]) -> list[Difference]:
    return [seen for a, b in pairwise(runs) if _is_part_of_it(case, seen := compare(a, b))]


def _is_part_of_it(case: Case, seen: Difference) -> bool:
    """Tell whether a gap between two runs is large enough to be part of the suspect's error."""
    is_large = seen.error > case.local.tolerance and seen.error >= case.local.difference.share(
        SOME_OF
    )
    return is_large and not seen.failure


def _diagnosis(
    case: Case, side: str, has_threads: bool, seen: Difference, remedies: tuple[Remedy, ...] = ()
) -> Diagnosis:
    template = "{side} disagrees with itself here: between runs on the same inputs, {seen}."
    advice = "Its kernel may have a race, or read stale memory. Try another way to write it"
    if has_threads:
        advice = "Threads may be racing. Try one thread"
    has_indices = any(_WRITES_BY_INDEX.search(op.op_type) for op in case.region.nodes)
    advice += ", or indices that do not repeat." if has_indices else "."
    words = Evidence(template, side=side, seen=seen.describe())
    return Diagnosis("nondeterministic", words, remedies, advice)
