"""The causes, in the order in which they are tried, and the step that tries them."""

from collections.abc import Iterable, Sequence
from itertools import filterfalse
from pkgutil import resolve_name

from divergence import budgets
from divergence.causes.case import Case
from divergence.causes.cause import Cause, Diagnosis
from divergence.causes.messages import Evidence
from divergence.causes.numeric.precision import precision
from divergence.causes.quantised.lost_clamp import lost_clamp
from divergence.causes.quantised.quantisation import coarse_quantisation, quantisation
from divergence.causes.runner import CouldNotRunError
from divergence.causes.unknown import unknown
from divergence.errors import MachineError, first_line
from divergence.progress import log, tracker, within_time
from divergence.search.finding import Kind, Region
from divergence.search.stage_result import StageResult

# The first cause whose experiment succeeds wins, so one that could mimic another comes after it.
_ORDER = (
    # These account for any difference in the region, so no later experiment would mean anything.
    "model.stored_type:stored_type",
    "numeric.float32_node:float32_node",
    "numeric.tf32:tf32_rounding",
    "numeric.tf32:tf32_stays_on",
    "model.training_mode:training_mode",
    "model.training_mode:exported_training",
    "model.training_mode:training_layer",
    "model.fast_path:fast_path",
    "numeric.hidden_overflow:hidden_overflow",
    "runtime.unspecified:unspecified",  # which holds for a race between repeated indices too
    "runtime.recorded:few_decimals",
    "numeric.their_precision:their_precision",
    "runtime.nondeterministic:nondeterministic",
    # The op is right on identical inputs. A tie is such a case too, but has remedies of its own.
    "numeric.tie:tie",
    "numeric.amplified:amplified",
    "runtime.cpu_kernel:inexact_kernel",
    "runtime.recorded:recorded",  # none of the experiments below can run on a recording
    # The next three go by the stage or the types, and would each also claim an int8 sum that clips.
    "runtime.int8_saturation:int8_saturation",
    "runtime.optimizer:optimizer",
    "runtime.kernel:kernel",
    "quantised.lost_clamp:lost_clamp",
    "quantised.quantisation:quantisation",
    "numeric.precision:precision",
    # A frozen value looks like a wrong weight or attribute, whose patch would suit one input only.
    "tracing.arguments:dropped_argument",
    "tracing.branches:frozen_branch",
    "tracing.loops:frozen_loop",
    "tracing.constants:frozen_number",
    "tracing.constants:frozen_result",
    "stored.extents:other_extent",  # it rules out freezing per axis, as sizes may be equal
    "tracing.sizes:frozen_size",
    "tracing.branches:frozen_index",
    "tracing.tensors:frozen_tensor",
    "stored.weights:weights",
    "tracing.shape_dependent:shape_dependent",  # it runs the module again, so it follows weights
    # One setting of one op, before a change to the graph's structure.
    "model.attribute:attribute",
    "model.attribute:argument",
    "stored.weights:misplaced_weights",  # a node may be meant to transpose those itself
    "quantised.quantisation:coarse_quantisation",  # a wrong attribute can hide in that much error
    "model.wrong_op:approximation",
    "model.opset:opset",
    # It costs a run of the module, and what it finds would pass for any of those below.
    "tracing.export_only:export_only",
    "stored.constants:lost_constant",
    "model.translation:ignored_statistics",
    "model.translation:ignored_argument",
    "model.missing_op:absent_bias",
    "model.absent_factor:absent_factor",
    "model.missing_op:missing_op",
    "model.missing_op:lost_bias",
    "model.extra_op:extra_op",
    "model.wrong_inputs:swapped_results",
    "model.wrong_inputs:wrong_inputs",
    "model.wrong_inputs:lost_input",
    "model.wrong_inputs:uncomputed_input",
    "model.wrong_op:wrong_op",
    "stored.constants:wrong_constant",  # after the op: a Div for a Mul is also a wrong factor
    "stored.constants:wrong_position",
    "stored.numbers:other_numbers",
    "stored.numbers:scale_falls_short",
    "stored.factors:misapplied_factor",
    "stored.constants:fitted_constant",
    "model.translation:special_values",  # on which runtimes may differ, and neither be wrong
    "runtime.cpu_kernel:cpu_kernel",
    "numeric.precision:lost_digits",
    "model.translation:translation",  # the least specific
)
CAUSES: tuple[Cause, ...] = tuple(resolve_name(f"{__package__}.{name}") for name in _ORDER)
_OF_FEWER_BITS = (lost_clamp, quantisation, precision, coarse_quantisation)

Diagnoses = dict[Region, Diagnosis]
_Seen = dict[Cause, set[str]]  # the types of the ops that each cause was found for


def explain(results: Iterable[StageResult], known: Diagnoses) -> Diagnoses:
    """Return a diagnosis for every finding. Those that are `known` are not worked out again."""
    found = dict(known)
    for result in results:
        if result.search and any(each.region not in known for each in result.impacts):
            found |= _explain_stage(result, known)
            result.search.release()  # the whole model may be loaded again next
    return found


def _explain_stage(result: StageResult, known: Diagnoses) -> Diagnoses:
    """Try every cause on the leading findings, and the likely ones on the rest."""
    impacts, found, seen = result.impacts, Diagnoses(), _Seen()
    ranked = sorted(impacts, key=lambda each: -impacts[each].effect)
    # Any may head the report: the worst, the earliest, or the earliest that cannot be rounding.
    mattering = [each for each in impacts if impacts[each].matters]
    broken = [each for each in mattering if each.local.difference.kind != "values"]
    leading = {*ranked[: budgets.LEADING_FINDINGS], *mattering[:1], *broken[:1]}
    tracker().begin("Looking for causes", len(ranked))
    for finding in filter(leading.__contains__, impacts):
        diagnosis = known.get(finding.region)
        found[finding.region] = diagnosis or _first_to_succeed(Case(result, finding), CAUSES, seen)
        tracker().reach(len(found))
    followers, spare = set(ranked[: budgets.FOLLOWING_FINDINGS]), budgets.LEADING_FINDINGS
    for finding in filterfalse(leading.__contains__, ranked):
        case = Case(result, finding, is_leading=False)
        diagnosis = _as_rounding(case)
        # Among many layers that round, a fault need not be one of the costliest.
        if diagnosis is None and case.search.reduced_precision and spare:
            diagnosis, spare = _first_to_succeed(Case(result, finding), CAUSES, seen), spare - 1
        found[finding.region] = diagnosis or _follow(case, seen if finding in followers else {})
        tracker().reach(len(found))
    return found


def _as_rounding(case: Case) -> Diagnosis | None:
    """Return a diagnosis if the subject has fewer bits, and those explain this finding."""
    if not case.search.reduced_precision:
        return None
    diagnosis = _first_to_succeed(case, _OF_FEWER_BITS, {})
    return None if diagnosis.cause == "unknown" else diagnosis


def _follow(case: Case, seen: _Seen) -> Diagnosis:
    """Try the causes that the leading findings had: if they are cheap, or were for the same op."""
    op_type = case.region.node.op_type
    likely = {each for each in seen if each.cheap or op_type in seen[each]}
    if case.local.kind is Kind.ROUNDS:
        likely = set()
    diagnosis = _first_to_succeed(case, [each for each in CAUSES if each in likely], {})
    if diagnosis.cause != "unknown":
        return diagnosis
    template = "Only the {count} leading suspects are probed in full."
    return Diagnosis("unknown", Evidence(template, count=budgets.LEADING_FINDINGS))


def _first_to_succeed(case: Case, causes: Sequence[Cause], seen: _Seen) -> Diagnosis:
    with within_time("looking for causes"):
        return _try_each(case, causes, seen)
    return Diagnosis("unknown", Evidence("The time limit passed before a cause was found."))


def _try_each(case: Case, causes: Sequence[Cause], seen: _Seen) -> Diagnosis:
    tried, unrun, broken = list[str](), list[str](), ""
    for each in causes:
        tracker().check_time()
        try:
            diagnosis = each(case)
        except CouldNotRunError:
            log.debug("cause %s on %r: could not run", each.name, case.region.node.label)
            unrun.append(each.topic)
        except (MachineError, MemoryError):
            raise
        except Exception as error:  # an experiment must never cost the user the located suspect
            log.debug("cause %s raised", each.name, exc_info=True)
            broken += f" The {each.name} probe failed: {first_line(error, 120)}."
        else:
            if diagnosis:
                seen.setdefault(each, set()).add(case.region.node.op_type)
                return diagnosis
            if not each.why_not(case):
                tried.append(each.topic)
    return unknown(case, list(filter(None, tried)), list(filter(None, unrun)), broken)
