"""`kernel`: two providers compute one node differently from identical inputs, and do so again."""

import numpy as np

from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, Need, cause
from divergence.causes.clauses import example, magnified_later
from divergence.causes.messages import Evidence
from divergence.causes.remedies import keep_on_cpu
from divergence.causes.runtime.device_patch import device_patch
from divergence.causes.runtime.trigger import trigger
from divergence.causes.second_runtime import third_opinion
from divergence.dialect import reproducer
from divergence.errors import CrashError, HangError
from divergence.numerics.compare import Failure, compare
from divergence.numerics.dtypes import as_wide, epsilon, is_float
from divergence.numerics.tolerances import is_narrow
from divergence.report.text import listed
from divergence.search.finding import Kind

_BEFORE, _AFTER = 32, 8  # nodes around a suspect that count as its neighbours

_A_PROVIDER = Need(lambda case: case.stage == "provider", "this is not the provider stage")
_NOT_NUMERIC = Need(
    lambda case: case.local.kind is not Kind.ILL_CONDITIONED, "it is ill-conditioned"
)


@cause(_A_PROVIDER, _NOT_NUMERIC, cheap=True, topic="running it again")
def kernel(case: Case) -> Diagnosis | None:
    """Blame the provider's kernel if the difference recurs, alone or among its neighbours.

    A node that raises, or whose error a later op magnifies, was already run again by the search.
    """
    if case.finding.amplifier:
        return _with_remedies(case, magnified_later(case))
    if case.local.raised:
        return _raises(case)
    if case.graph_backend.compiles and (found := _compiled(case)):
        return found
    alone = case.run_subject()
    is_refused = isinstance(alone, Failure) and alone.error is not CrashError
    if not is_refused and not case.agrees(alone):
        return _differs_alone(case)
    return _among_neighbours(case, is_refused) if _recurs_among_neighbours(case) else None


def _with_remedies(case: Case, words: Evidence, advice: str = "") -> Diagnosis:
    """Offer a patch that stays on the device, and then the CPU."""
    patching, on_cpu = device_patch(case), keep_on_cpu(case)
    remedies = (*patching.remedies, *on_cpu)
    tried = " It was also run on the CPU, which did not help." if on_cpu else ""
    advice = advice or f"Report it with {reproducer()}."
    return Diagnosis(
        "kernel", words, remedies, advice, if_unfixed=tried, if_unpatched=patching.otherwise
    )


def _raises(case: Case) -> Diagnosis:
    failure, verb = case.local.difference.failure, "raises"
    if failure and issubclass(failure.error, CrashError):
        verb = "hangs" if failure.error is HangError else "crashes"
    template = "{subject} {verb} on inputs that {baseline} accepts.{needs}"
    if case.result.stage.baseline.on_device and not case.result.stage.subject.on_device:
        advice = "Check the inputs: a GPU does not notice an index out of range."
        return Diagnosis("kernel", Evidence(template, verb=verb, needs=None), advice=advice)
    return _with_remedies(case, Evidence(template, verb=verb, needs=trigger(case)))


def _compiled(case: Case) -> Diagnosis | None:
    """Diagnose from the search's results alone, for a runtime on which each run costs a load."""
    working = case.subject.working(case.nodes)
    if not case.is_leading:
        words = Evidence("It differs on the same inputs.{at}", at=example(case))
        return Diagnosis("kernel", words, device_patch(case).remedies)
    if len(working) < 2:
        return None
    template = (
        "{ops} differ when {subject} runs them together, and no shorter run of them was "
        "seen to, as when a pattern is fused wrongly.{example}"
    )
    words = Evidence(template, ops=listed([op.op_type for op in working], 8), example=example(case))
    advice = f"Write the pattern another way, or report it with {reproducer()}."
    return _with_remedies(case, words, advice)


def _differs_alone(case: Case) -> Diagnosis:
    template = "Run alone on the same inputs, it still differs.{needs}{example}{opinion}"
    clauses = {"needs": trigger(case), "example": example(case), "opinion": third_opinion(case)}
    return _with_remedies(case, Evidence(template, **clauses))


def _among_neighbours(case: Case, is_refused: bool) -> Diagnosis:
    template = "It differs only among its neighbours"
    template += ". Perhaps {subject} fuses them, or takes this node only beside them.{example}"
    if is_refused:
        template = "It differs among its neighbours, and {subject} does not run it alone.{example}"
    elif _is_within_input_rounding(case):
        template = (
            "Run alone it agrees. Among its neighbours it gives what a value less than one step "
            "from its 16-bit input would, as if {subject} did not round that input.{example}"
        )
        words = Evidence(template, example=example(case))
        advice = "Keep the nodes before it in float32, so that both sides round alike."
        return Diagnosis("precision", words, keep_on_cpu(case), advice)
    return _with_remedies(case, Evidence(template, example=example(case)))


def _recurs_among_neighbours(case: Case) -> bool:
    """Run the region in one session, and then with the nodes around it; see if it differs again."""
    together = case.run_on(None)
    if not isinstance(together, Failure) and not case.agrees(together):
        return True
    graph, name = case.search.graphs[1], case.region.value
    nodes = graph.without_constants(graph.live)
    at = nodes.index(case.region.node)
    window = nodes[max(at - _BEFORE, 0) : at + 1 + _AFTER]
    feeds = case.search.values.many(graph.needs(window))
    seen = feeds | graph.run_part(window, feeds, [each for op in window for each in op.outputs])
    needs = graph.needs(case.nodes)
    if isinstance(seen.get(name), Failure) or not seen.keys() >= {name, *needs}:
        return False
    expected = case.run_baseline(given={each: seen[each] for each in needs})
    return compare(expected, seen[name], by_parts=case.local.by_parts).error > case.local.tolerance


def _is_within_input_rounding(case: Case) -> bool:
    """Tell whether the result lies between those for 16-bit inputs one step lower and higher."""
    inputs = case.tensors.baseline_inputs
    narrow = {n: v for n, v in inputs.items() if is_float(v) and is_narrow(v.dtype)}
    if not narrow:
        return False
    results = [case.tensors.expected]
    for name, value in narrow.items():
        for sign in (-1, 1):
            moved = as_wide(value) * np.float32(1 + sign * epsilon(value.dtype))
            results.append(case.run_baseline(given={name: np.asarray(moved).astype(value.dtype)}))
    actual = case.tensors.actual
    if not all(isinstance(each, np.ndarray) and each.shape == actual.shape for each in results):
        return False
    bounds = np.stack([as_wide(each) for each in results])
    nearest = np.asarray(np.clip(as_wide(actual), bounds.min(0), bounds.max(0)))
    return compare(nearest, as_wide(actual)).error <= case.local.tolerance
