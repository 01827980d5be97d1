"""Finds out whether a program differs from itself, and where that first shows."""

from typing import Any

from divergence import budgets
from divergence.dialect import option
from divergence.pipelines.calls import Run
from divergence.pipelines.faults import Fault, place_of
from divergence.pipelines.links import is_alike
from divergence.pipelines.pairing import pair_calls
from divergence.pipelines.results import Judge, Outcome
from divergence.pipelines.run import Program
from divergence.processing.words import Named, describe_gap


def repeat(
    program: Program, sample: Any, first: Run, judge: Judge, role: str
) -> tuple[Run, Fault | None]:
    """Run a program again. Return its last run, and where that differs from the first, if it does.

    The last run is the one to go on with, since a first one may also load and warm up.
    """
    for _ in range(budgets.RANDOM_REPEATS if first.drew_random_numbers else 1):
        again = program.run(sample)
        if first.error:
            return again, None
        outcome = judge.compare(first.parts, again.result)
        if not outcome.agreement.is_within_rounding():
            return again, _located(first, again, outcome, f"The {role}", program.label)
    return again, None


def _located(first: Run, again: Run, outcome: Outcome, role: str, label: str) -> Fault:
    who = role if role.endswith(label) else f"{role}, {label},"
    how = (
        "It draws random numbers, as sampling, dropout and augmentation do. Turn that off"
        if first.drew_random_numbers
        else "It samples, keeps state from one run to the next, or reads a clock. Rule that out"
    )
    words = f"{who} differs from itself: two runs on this sample gave other results. {how}"
    pairs = pair_calls(first, again).pairs
    for pair in pairs:
        ours, theirs = pair.reference.inputs, pair.candidate.inputs
        for name in theirs if not pair.gap.agrees else ():
            if name in ours and not is_alike(ours[name], theirs[name]):
                return Fault(
                    "between-calls" if pair.position else "inputs",
                    "nondeterministic",
                    name,
                    *place_of(pair),
                    ours[name],
                    theirs[name],
                    f"Between two of its own runs, {describe_gap(ours[name], theirs[name])} here.",
                    Named("varies", f"{words}, and compare again."),
                )
        if not pair.gap.may_be_rounding:
            words += (
                f" in {pair.candidate.model.label}, which gave other outputs for the same inputs"
            )
            pairs = [pair]
            break
    name = outcome.differing[0]
    position, source, context = place_of(pairs[-1], is_after=True) if pairs else (None, None, "")
    one, other = (each[name] for each in outcome.arrays())
    return Fault(
        "outputs",
        "nondeterministic",
        name,
        position,
        source,
        context,
        one,
        other,
        f"Between two of its own runs, {describe_gap(one, other)}.",
        Named("varies", f"{words}, or leave this part out with {option('outputs')}."),
    )
