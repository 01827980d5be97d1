"""Lists the pairs of calls for the report."""

from collections.abc import Collection, Iterator

from divergence.pipelines.diagnosis import Diagnosis
from divergence.pipelines.guide import Step
from divergence.pipelines.links import is_auxiliary
from divergence.pipelines.pair import Pair
from divergence.pipelines.wanted import differing_inputs, wanted_inputs
from divergence.report.data import CallPair

_AGREE, _OUTPUTS_DIFFER = "agree", "the outputs differ"


def call_pairs(found: Diagnosis) -> Iterator[CallPair]:
    """List the guided run's calls, in which no difference is inherited; or else the first run's."""
    if not found.is_paired or found.trial.why_not_paired():
        return
    steps = found.guided.steps if found.guided else []
    for step in steps:
        yield _entry(step.pair, _guided_summary(step, found))
    pairing = found.trial.pairing
    # If some models are unpaired, a pair is listed only when its outputs agree.
    is_in_doubt = not steps and any(pairing.strays(found.trial.runs[1]))
    for pair in pairing.pairs[len(steps) :]:
        if not is_in_doubt or pair.gap.may_be_rounding:
            yield _entry(pair, "not reached again" if steps else _own_summary(pair))


def _entry(pair: Pair, summary: str) -> CallPair:
    ours, theirs = pair.reference, pair.candidate
    labels = ours.model.label, theirs.model.label
    return CallPair(*labels, summary == _AGREE, summary, pair.gap.error, ours.source, theirs.source)


def _guided_summary(step: Step, found: Diagnosis) -> str:
    if step in found.harmless:
        return _AGREE
    if step.pair.candidate.error:
        return "the candidate raised"
    do_models_differ = _do_models_differ(step, found)
    if not step.differing:
        return _OUTPUTS_DIFFER if do_models_differ else _AGREE
    if do_models_differ:
        return "inputs and models differ"
    return _input_differs(step.differing, blamed={each.name for each in found.faults})


def _do_models_differ(step: Step, found: Diagnosis) -> bool:
    pair = step.pair
    search = next((each for each in found.searches if each.step.pair.models == pair.models), None)
    if search is None:
        return not pair.gap.may_be_rounding
    return bool(search.has_fault or search.doubt) and not pair.gap.agrees


def _own_summary(pair: Pair) -> str:
    if pair.gap.may_be_rounding:
        return _AGREE
    names = differing_inputs(pair, wanted_inputs(pair, may_guess=False))
    return _input_differs(names) if names else _OUTPUTS_DIFFER


def _input_differs(names: list[str], blamed: Collection[str] = ()) -> str:
    lead = min(names, key=lambda name: (name not in blamed, is_auxiliary(name)))
    return f"input {lead!r} differs"
