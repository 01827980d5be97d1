"""Works out what a stage's search has shown. Rounding is the reason only once it is measured."""

import math
from dataclasses import replace

from divergence.bisector.one_graph.repeats import variation, variation_note
from divergence.comparison.agreement import Agreement
from divergence.errors import LoadError
from divergence.numerics.tolerances import accumulated_rounding
from divergence.program.program import is_quantised
from divergence.progress import tracker
from divergence.search.drift import makes_choice
from divergence.search.finding import Finding, Impact, Kind
from divergence.search.impact import impact_together, impacts_of
from divergence.search.noise import explains, find_magnifier, measure_noise
from divergence.search.stage_result import Account, StageResult
from divergence.search.state import Search

_NARROW_MARGIN = 4
NOT_LOADED = "the runtime does not load it once it is cut out"
TOO_STRICT = (
    "Every node is within rounding: your rtol and atol, or your target, ask for more than the "
    "types hold."
)
COARSER_THAN_FLOAT64 = (
    "A float64 output differs by more than that type's rounding usually explains, though only as "
    "far as float32's goes. No node was seen to compute in float32. It may be a constant that is "
    "stored in it, as exporters store scalars, or an op that magnifies rounding."
)


def reportable(result: StageResult, *, thorough: bool) -> list[Finding]:
    """Return the findings to report, without rounding or amplifiers that no output shows."""
    search = result.search
    if search is None:
        return []

    def is_harmless(finding: Finding, matters: bool) -> bool:
        kind, tensors = finding.local.kind, finding.tensors
        amplifies = kind is Kind.AMPLIFIES
        if amplifies and tensors and not makes_choice(search, finding.region, tensors.actual):
            return search.within_rounding or not matters
        if finding.amplifier or kind is Kind.ILL_CONDITIONED:
            return result.agreement.agrees or not matters
        is_random = kind is Kind.VARIES or search.subject.draws(finding.region.node)
        is_expected = search.reduced_precision or is_random or (amplifies and not thorough)
        return (is_expected and not matters) or is_our_refusal(result, finding)

    impacts = impacts_of(search).items()
    return [f for f, impact in impacts if impact.is_hidden or not is_harmless(f, impact.matters)]


def is_our_refusal(result: StageResult, finding: Finding) -> bool:
    """Tell whether a part that was cut out does not load, although the whole model does."""
    failure = finding.local.difference.failure
    subject = result.stage.subject
    if failure is None or subject.raised:
        return False
    return failure.error is LoadError or (subject.is_graph and subject.backend.compiles)


def account_for(result: StageResult, search: Search) -> StageResult:
    """Set a ranked stage's `shown` account; if it stays unexplained, note what was tried."""
    if result.agreement.agrees:
        # A 16-bit output's tolerance is wide enough to hold a fault, so it acquits no op.
        exceeds = any(each.local.exceeds and it.matters for each, it in result.impacts.items())
        is_fault = exceeds and not result.run.acceptance.given
        return replace(result, shown=Account.FAULT) if is_fault else result
    faults = list(result.impacts)
    if result.is_within_rounding:
        faults = [each for each in faults if each.local.kind is not Kind.ROUNDS]
    if any(result.impacts[finding].matters for finding in faults):
        return replace(result, shown=Account.FAULT)
    if tracker().not_reached:
        return result
    # A narrower type's rounding has been measured already, node by node.
    is_measured = search.reduced_precision and result.is_within_rounding
    if is_measured or not result.needs_explaining:
        return replace(result, shown=Account.ROUNDING)
    if result.left_out and not faults:
        return replace(result, shown=Account.INHERITED)
    can_measure = not (search.reduced_precision or result.stage.subject.raised)
    if can_measure and search.can_replay and result.noise is None:
        result = replace(result, noise=measure_noise(search, result.tolerance))
    if explains(result.noise, result.agreement) and (as_rounding := _as_rounding(result, search)):
        return as_rounding
    wrong = [each for each in faults if each.local.kind is not Kind.AMPLIFIES]
    if len(wrong) > 1 and impact_together(search, wrong).matters:
        return replace(result, shown=Account.FAULT)
    return result.noting(_what_was_tried(result), *result.notes_if_unexplained)


def _as_rounding(result: StageResult, search: Search) -> StageResult | None:
    """Account for an error as rounding, unless it changes an answer or the leading digits."""
    assert result.noise is not None
    seen, noise = result.agreement, result.noise
    # The wide margin for noise assumes that every op was checked and found right.
    is_clear = search.within_rounding and seen.error <= _NARROW_MARGIN * noise.error
    if NOT_LOADED in search.unchecked.values() and not is_clear:
        return None
    if search.within_rounding and seen.exceeds_float64:
        return result.noting(COARSER_THAN_FLOAT64, shown=Account.ROUNDING)
    if search.within_rounding:
        return result.noting(
            f"In the {result.stage.kind} step the outputs' error is {seen.error:.1e}. That is "
            f"rounding: moving each op's result by a few ulps gives {noise.error:.1e}.",
            shown=Account.ROUNDING,
        )
    if seen.error <= accumulated_rounding(result.tolerance):
        return result.noting(why_too_strict(seen))
    # A crash, another shape or a quantisation step is no rounding, however sensitive the model.
    if seen.error == math.inf or is_quantised(search.subject):
        return None
    if (magnifier := find_magnifier(search, result.tolerance)) is None:
        return None
    search.add(magnifier, Impact(seen.relative_rms))
    return replace(result, impacts=impacts_of(search), shown=Account.FAULT)


def why_too_strict(seen: Agreement) -> str:
    if seen.score == math.inf:
        return "The metric is NaN or infinite, even for outputs that differ by rounding at most."
    return COARSER_THAN_FLOAT64 if seen.exceeds_float64 else TOO_STRICT


def _what_was_tried(result: StageResult) -> str:
    stage, subject, error = result.stage, result.stage.subject, result.agreement.error
    can_repeat = subject.exposes_values and not subject.raised
    if subject.is_graph and can_repeat and (gap := variation(result, subject)):
        return subject.unlike_rebuilt or variation_note(subject, gap)
    if result.run.acceptance.given and error <= result.tolerance:
        return why_too_strict(result.agreement)
    if failure := subject.failure:
        return f"{subject.label} fails on the whole model, but on no part of it: {failure.message}"
    words = f"In the {stage.kind} step, no op was found to explain a relative error of {error:.1e}."
    if result.noise and not explains(result.noise, result.agreement):
        words += f" Nor does rounding, which moves these outputs by {result.noise.error:.1e}."
    if any(not each.is_graph and each.module.is_compiled for each in (stage.baseline, subject)):
        words += " Ops are compared uncompiled, so the compiler may be at fault: try without it."
    return words
