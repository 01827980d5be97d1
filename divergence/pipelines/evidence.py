"""Words the evidence for each fault in a program's code, claiming only what was tested."""

from dataclasses import replace

from divergence.pipelines.ending import CALLS
from divergence.pipelines.examined import InputFault
from divergence.pipelines.faults import Fault
from divergence.pipelines.guide import Guided, Step
from divergence.pipelines.models import ModelSearch
from divergence.processing.results import POOLING, SCALE
from divergence.safety import describe_error

_GIVEN = "When fed the reference's value here"


def with_evidence(
    inputs: list[InputFault], searches: list[ModelSearch], guided: Guided, *, is_cured: bool
) -> list[Fault]:
    """Return the faults in inputs. `is_cured` says that the guided run's result agrees."""
    is_alone = len(inputs) == 1 and not any(each.has_fault for each in searches)
    faults = []
    for at, found in enumerate(inputs):
        if not found.step.is_substituted:
            evidence = _without_substitution(found.step, searches)
        elif is_cured:
            others = "" if is_alone else ", and with the other suspects corrected"
            evidence = f"{_GIVEN}{others}, the candidate's result agrees."
        else:
            evidence = _in_its_calls(found.step, guided)
        faults.append(replace(found.fault, evidence=evidence + _may_follow(found, inputs[:at])))
    return faults


def beside_input_faults(fault: Fault, inputs: list[InputFault]) -> Fault | None:
    """Drop or qualify a fault in the result that may only follow from a fault in an input."""
    is_plain = fault.named.kind and fault.has_floats_of_one_shape
    if any(each.lingers for each in inputs) and not is_plain:
        return None
    if inputs and fault.named.kind == CALLS:
        return None  # a different input can change the number of steps
    if not inputs or fault.named.kind not in ("", POOLING, SCALE) or fault.ours.dtype == object:
        return fault
    # A program may return what it made between its calls, such as boxes, or its input with the
    # outputs added to it.
    may_hold_it = any(
        each.fault.stage == "between-calls" or each.fault.ours.size == fault.ours.size
        for each in inputs
    )
    if may_hold_it and not fault.named.kind:
        return None
    name = inputs[0].fault.name
    hedge = f"If that code also uses how {name!r} was made, this is part of the same fault."
    return replace(fault, evidence=f"{fault.evidence} {hedge}")


def why_unfinished(guided: Guided) -> list[str]:
    """Say why a guided run has no result to compare, unless calls were left out."""
    if guided.astray_from is not None:
        return [
            "The candidate's code cannot take outputs of the reference's size, so what it makes of "
            f"those of call {guided.astray_from} was not compared. Mend this, and run again."
        ]
    if guided.run.error is None:
        return []
    return [
        f"Fed the reference's values, the candidate raised {describe_error(guided.run.error)}. "
        "What follows that was not compared."
    ]


def _without_substitution(step: Step, searches: list[ModelSearch]) -> str:
    do_agree = any(each.matches for each in searches if each.step.pair.models == step.pair.models)
    verb = "agree" if do_agree else "differ as well"
    return f"The candidate's model cannot take the reference's value. On its own, the two {verb}."


def _in_its_calls(step: Step, guided: Guided) -> str:
    pair = step.pair
    if not pair.gap.may_be_rounding:
        return "Giving it the reference's value changes this call's outputs."
    later = [each for each in guided.pairing.pairs[pair.position + 1 :] if each.first is pair.first]
    if later and all(each.gap.may_be_rounding for each in later):
        return f"{_GIVEN}, this model's outputs agree, then and in its later calls."
    return f"{_GIVEN}, this call's outputs agree."


def _may_follow(found: InputFault, earlier: list[InputFault]) -> str:
    """Return a sentence if this fault may only follow from an earlier one, and else "".

    A program may reuse its own tokens or its own crop in what it feeds another model.
    """
    for each in earlier if found.fault.stage == "between-calls" else ():
        may_reach_it = each.lingers or each.fault.named.kind == "framing"
        if may_reach_it and each.step.pair.first is not found.step.pair.first:
            return f" It may only follow from the fault in {each.fault.name!r}."
    return ""
