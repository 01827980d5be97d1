"""Explains a result that differs although the calls agree: postprocessing, a tie, or rounding."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from divergence.comparison.pairing import hugging_face
from divergence.numerics.dtypes import Array, family, is_float
from divergence.pipelines.calls import Call
from divergence.pipelines.examined import choice_after
from divergence.pipelines.faults import Fault, place_of
from divergence.pipelines.links import is_auxiliary
from divergence.pipelines.pair import Pair
from divergence.pipelines.results import Outcome
from divergence.pipelines.wanted import differing_inputs, wanted_inputs
from divergence.processing.choices import TIE
from divergence.processing.results import ORDER, Results, explain_result
from divergence.processing.words import Named, describe_gap
from divergence.report.data import CauseName, StageName
from divergence.report.text import counted

CALLS = "calls"  # the kind of a fault in which one program makes more of them
_GIVEN = "The candidate was given the reference's outputs of every call, and still differs."
_CURED = "Given the reference's outputs bit for bit, the candidate's result agrees."
_LAST_CALLS = 4  # of different models, whose outputs a result may be made of


def postprocessing_faults(
    outcome: Outcome,
    pairs: Sequence[Pair],
    uneven: list[tuple[list[Call], list[Call]]],
    *,
    is_alone: bool,
) -> list[Fault]:
    """Return a fault for each recognised kind of difference, or else one unexplained fault."""
    ours, theirs = outcome.arrays()
    results = Results(
        ours,
        theirs,
        dict(_last_outputs(pairs)),
        masks=_masks(pairs),
        tolerance=max(each.gap.tolerance for each in pairs),
    )
    found: dict[str, tuple[str, Named]] = {}
    for name in outcome.differing:
        named = choice_after(pairs[-1], ours[name], theirs[name], is_guided=True)
        if named := named or explain_result(name, results):
            found.setdefault(named.kind, (name, _with_row_order(named, pairs)))
    lead = outcome.differing[0]
    if uneven:
        lead, named = next(iter(found.values()), (lead, Named("", "")))
        words = f"{_call_counts(*uneven[0])} {named.words}".strip()
        found = {CALLS: (lead, Named(CALLS, words))}
    start = "Every call agrees, but the result does not"
    start = start if is_alone else "With every call corrected, the result still differs"
    faults = []
    for name, named in found.values() or [(lead, _unrecognised(ours[lead]))]:
        values = ours[name], theirs[name]
        seen = f"{start}: {describe_gap(*values)}."
        place = place_of(pairs[-1], is_after=True)
        cause = _cause(named, "postprocessing")
        faults.append(Fault("outputs", cause, name, *place, *values, seen, named, _GIVEN))
    return faults


def rounding_fault(outcome: Outcome, pairs: Sequence[Pair]) -> Fault:
    """Find where the calls' rounding became a real difference, in the programs' own runs."""
    stage: StageName
    if found := next(_inputs_past_rounding(pairs), None):
        before, pair, name, values = found
        stage, place = "between-calls", place_of(pair)
        seen = "All earlier calls agree to rounding, but this input does not"
    else:
        before, name = pairs[-1], outcome.differing[0]
        ours, theirs = outcome.arrays()
        stage, place, values = (
            "outputs",
            place_of(before, is_after=True),
            (ours[name], theirs[name]),
        )
        seen = "Every call agrees to rounding, but the result does not"
    named = _tipped(before, *values)
    seen = f"{seen}: {describe_gap(*values)}."
    return Fault(stage, _cause(named, "amplified"), name, *place, *values, seen, named, _CURED)


def _inputs_past_rounding(
    pairs: Sequence[Pair],
) -> Iterator[tuple[Pair, Pair, str, tuple[Array, Array]]]:
    """Yield the calls' inputs that differ, ids first.

    Each is given as the earlier pair that it comes from, its own pair, its name and both values.
    """
    for before, pair in pairwise(pairs):
        if pair.gap.may_be_rounding:
            continue
        wanted = wanted_inputs(pair, may_guess=False)
        names = differing_inputs(pair, wanted)
        names.sort(key=lambda name: (is_float(wanted.values[name]), is_auxiliary(name)))
        for name in names:
            values = wanted.values[name], pair.candidate.inputs[name]
            yield pair.previous or before, pair, name, values


def _cause(named: Named, otherwise: CauseName) -> CauseName:
    return "tie" if named.kind == TIE else otherwise


def _tipped(before: Pair, ours: Array, theirs: Array) -> Named:
    """Explain how rounding in a pair's outputs led to these values: a tie, or amplification."""
    choice = choice_after(before, ours, theirs, is_guided=False)
    if choice and choice.kind == TIE:
        return choice
    if is_float(ours) and ours.shape == theirs.shape:
        words = "The program magnifies the rounding in the outputs, or that tips a choice."
        return Named("amplified", f"{words} Neither side is wrong.")
    words = "It is a tie: rounding in the outputs tips a ranking or a threshold."
    return Named(TIE, f"{words} Neither side is wrong.")


def _last_outputs(pairs: Sequence[Pair]) -> Iterator[tuple[str, Array]]:
    last = {pair.models: pair for pair in pairs}
    for pair in sorted(last.values(), key=lambda each: each.position)[-_LAST_CALLS:]:
        for name, value in pair.reference_outputs().items():
            if not hugging_face.slot_of(name):
                yield name or "0", np.asarray(value)


def _with_row_order(named: Named, pairs: Sequence[Pair]) -> Named:
    reordered = next((each for each in pairs if each.rows), None)
    if named.kind != ORDER or reordered is None:
        return named
    more = f"The rows of call {reordered.position} come in another order too: check that is undone."
    return Named(ORDER, f"{named.words} {more}")


def _masks(pairs: Sequence[Pair]) -> list[Array]:
    masks = []
    for pair in pairs[-_LAST_CALLS:]:
        masks += [value for name, value in pair.reference.inputs.items() if "mask" in name.lower()]
    return masks


def _call_counts(ours: list[Call], theirs: list[Call]) -> str:
    return (
        f"The candidate makes {counted(len(theirs), 'call')} where the reference makes {len(ours)} "
        f"of {ours[0].model.label}, so one stops early or passes over some: compare the length "
        "limit, the end token and any threshold."
    )


def _unrecognised(value: Array) -> Named:
    advice = {
        "text": "Check the list of labels, or how the text is decoded.",
        "float": "Check how the outputs are pooled, combined and converted.",
    }
    check = advice.get(family(value.dtype), "Check how it is picked or computed from the outputs.")
    return Named("", f"No usual mistake explains it. {check}")
