"""Explains why two programs give other results for one sample."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from divergence.comparison.pairing import hugging_face
from divergence.numerics.dtypes import Array, family, is_float
from divergence.numerics.tolerances import NOISE_MARGIN, perturb_one_ulp, ulp_of
from divergence.pipelines.calls import Call, Run
from divergence.pipelines.ending import postprocessing_faults, rounding_fault
from divergence.pipelines.examined import InputFault
from divergence.pipelines.faults import Fault
from divergence.pipelines.guide import Altering, Guided, Step, run_guided
from divergence.pipelines.inputs import InputSearch
from divergence.pipelines.links import is_alike
from divergence.pipelines.models import (
    ModelSearch,
    is_within_own_noise,
    search_models,
    telling_steps,
)
from divergence.pipelines.results import Outcome
from divergence.pipelines.trial import Trial
from divergence.pipelines.variation import repeat
from divergence.pipelines.wanted import differing_inputs
from divergence.processing.results import SCALE
from divergence.progress import tracker, within_time
from divergence.safety import describe_error
from divergence.search.stage_result import Account

_ROLES = "reference", "candidate"


@dataclass
class Diagnosis:
    """What has been shown of one sample. `guided` is the candidate's run that was put right."""

    trial: Trial
    account: Account = Account.UNEXPLAINED
    faults: list[Fault] = field(default_factory=list)
    searches: list[ModelSearch] = field(default_factory=list)
    guided: Guided | None = None
    harmless: set[Step] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def diagnose(trial: Trial, *, thorough: bool) -> Diagnosis:
    found = Diagnosis(trial)
    with within_time("comparing the programs' calls"):
        if thorough or not trial.outcome.agreement.agrees:
            _Inquiry(found, thorough).run()
    if trial.outcome.agreement.agrees:
        found.account = Account.AGREES
    elif found.faults or any(each.has_fault for each in found.searches):
        found.account = Account.FAULT
    return found


class _Inquiry:
    def __init__(self, found: Diagnosis, thorough: bool) -> None:
        self._found, self._trial, self._thorough = found, found.trial, thorough
        self._judge = found.trial.judge.strict
        self._inputs: list[InputFault] = []
        self._keeps_own: set[Hashable] = set()  # the models whose differences are made up for

    def run(self) -> None:
        varying = self._repeat_both()
        self._found.faults = list(varying)
        trial = self._trial
        trial.open_modules()
        if obstacle := trial.why_not_paired():
            self._found.notes.append(obstacle)
            return
        tracker().begin("Running the candidate with the reference's values")
        guided = self._found.guided = run_guided(trial.programs[1], trial.sample, trial.pairing)
        self._search_inputs(guided)
        self._search_models(guided)
        if varying:
            self._keep_what_comes_before(varying)
        else:
            self._conclude(self._without_cancelling(guided))

    def _repeat_both(self) -> list[Fault]:
        trial = self._trial
        seen = self._judge.compare(trial.runs[0].parts, trial.runs[1].result).agreement
        if seen.is_within_rounding():
            return []  # a program that varies by so little does not explain more than rounding
        tracker().begin("Running both programs again")
        varying = []
        for at, program in enumerate(trial.programs):
            again, fault = repeat(program, trial.sample, trial.runs[at], self._judge, _ROLES[at])
            varying += [fault] if fault else []
            trial.take(at, trial.runs[at] if fault else again)
        return varying

    def _search_inputs(self, guided: Guided) -> None:
        tracker().begin("Comparing the calls' inputs")
        inputs = InputSearch(guided, self._trial.sample, self._depends_on_earlier_calls)
        inputs.run()
        self._inputs, self._found.harmless = inputs.found, inputs.harmless

    def _search_models(self, guided: Guided) -> None:
        steps = [each for each in guided.steps if each not in self._found.harmless]
        differing = [each for each in steps if self._thorough or not each.pair.gap.agrees]
        telling, after = telling_steps(differing), self._after(guided)
        has_other_fault = self._inputs or (
            after and not after.agreement.is_within_rounding(_tolerance(guided))
        )
        if has_other_fault and not self._thorough:  # a match rests on the full search
            telling = [each for each in telling if not is_within_own_noise(each)]
        searches = [search_models(each, thorough=self._thorough) for each in telling]
        self._found.searches = searches
        self._found.notes += filter(None, (each.doubt for each in searches))
        # An input is to blame only if the reference's value, or a fault in the model, explains
        # the call's outputs.
        doubted = {each.step.pair.models for each in searches if each.doubt}
        self._inputs = [
            each
            for each in self._inputs
            if each.step.pair.gap.may_be_rounding or each.step.pair.models not in doubted
        ]

    def _keep_what_comes_before(self, varying: list[Fault]) -> None:
        """From where a program varies, its inputs show nothing. Its models still do."""
        start = min(each.position or 0 for each in varying)
        earlier = [each for each in self._inputs if each.step.pair.position < start]
        is_after = all(each.stage == "outputs" for each in varying)
        if is_after:
            earlier = [each for each in self._inputs if each.step.pair.position <= start]
        self._found.faults = [self._with_evidence(each, None) for each in earlier]
        causes = {one.cause for each in self._found.searches for one in each.suspects}
        if not is_after or causes.isdisjoint(("training-mode", "nondeterministic")):
            self._found.faults += varying

    def _after(self, guided: Guided) -> Outcome | None:
        """Compare a guided run's result, unless it has none or could not be guided throughout."""
        reference = self._trial.runs[0]
        is_partial = reference.left_out or guided.run.left_out or guided.astray_from is not None
        if is_partial or guided.run.error:
            return None
        return self._judge.compare(reference.parts, guided.run.result)

    def _conclude(self, guided: Guided) -> None:
        found, trial, after = self._found, self._trial, self._after(guided)
        if self._is_mispaired(guided, after):
            found.searches, found.guided = [], None
            found.notes = [trial.both_lists("The calls could not be paired.")]
            return
        has_model_fault = any(each.has_fault for each in found.searches)
        found.faults = [self._with_evidence(each, after) for each in self._inputs]
        if after is None:
            found.notes += _why_unfinished(guided)
            return
        if not after.agreement.agrees and not self._take_ending(guided, after):
            return
        if not (found.faults or has_model_fault or found.notes):
            self._take_rounding(guided)

    def _without_cancelling(self, guided: Guided) -> Guided:
        """Drop a difference between models that the program makes up for, as a built-in softmax.

        Such a program is right with its model's own outputs, and wrong with the reference's.
        """
        found, trial = self._found, self._trial
        faulty = [each for each in found.searches if each.has_fault]
        for search in faulty if len(faulty) + len(self._inputs) > 1 else ():
            wrong = self._wrong_after(search.step, guided)
            if not wrong:
                continue
            keeps_own = {*self._keeps_own, search.step.pair.models}
            again = run_guided(trial.programs[1], trial.sample, trial.pairing, keeps_own)
            if self._after(again) and self._wrong_after(search.step, again) < wrong:
                found.guided = guided = again
                self._keeps_own = keeps_own
                found.searches.remove(search)
                self._search_inputs(guided)
                found.notes.append(
                    f"The models of call {search.step.pair.position} compute different things, "
                    "which the programs make up for."
                )
        return guided

    def _wrong_after(self, step: Step, guided: Guided) -> set[Call | None]:
        """Return the other models' first calls after a step that get other floats.

        None stands for a result that differs.
        """
        after = self._after(guided)
        wrong: set[Call | None] = {None} if after and not after.agreement.agrees else set()
        for later in guided.steps:
            pair = later.pair
            if pair.position > step.pair.position and pair.previous is None:
                own = pair.candidate.inputs
                if any(is_float(own.get(name)) for name in differing_inputs(pair, later.wanted())):
                    wrong.add(pair.original)
        return wrong

    def _is_mispaired(self, guided: Guided, after: Outcome | None) -> bool:
        """Where the programs divide their work differently, the values must bear the pairs out."""
        has_strays = any(guided.pairing.strays(guided.run))
        if not (has_strays or any(each.opened for each in self._trial.programs)):
            return False
        wrong_inputs = {each.step.pair.models for each in self._inputs}
        for search in self._found.searches:
            pair = search.step.pair
            if not search.matches and (pair.models in wrong_inputs or not pair.has_similar_outputs):
                return not guided.run.error
        is_cured = after is None or after.agreement.agrees or self._lingers
        return has_strays and not is_cured

    @property
    def _lingers(self) -> bool:
        return any(each.lingers for each in self._inputs)

    def _take_ending(self, guided: Guided, after: Outcome) -> bool:
        """Blame what follows the last call. Return whether that only rounds."""
        found, pairs = self._found, [each.pair for each in guided.steps]
        uneven = guided.pairing.uneven(guided.run)
        has_other_faults = bool(found.faults) or any(each.has_fault for each in found.searches)
        faults = postprocessing_faults(after, pairs, uneven, is_alone=not has_other_faults)
        is_named = bool(faults[0].named.kind)
        if self._lingers:  # its own tokens are still in its result
            faults = [each for each in faults if is_named and not uneven and is_float(each.ours)]
        elif not is_named and self._is_own_rounding(after, guided):
            return True
        elif not is_named and (lone := _unpaired_outputs(guided)):
            found.notes.append(
                f"With every paired call put right, the result still differs. The cause may be in "
                f"output {lone!r}, which only the candidate's model has, or in the code after it."
            )
            return False
        found.faults += filter(None, map(self._beside_input_faults, faults))
        return False

    def _beside_input_faults(self, fault: Fault) -> Fault | None:
        """Qualify or drop a fault in the result, if the program's own wrong input may be in it."""
        if not self._inputs or fault.named.kind not in ("", SCALE) or fault.ours.dtype == object:
            return fault
        for earlier in self._inputs:
            is_its_update = earlier.fault.ours.size == fault.ours.size  # as in a denoising loop
            if is_its_update and not fault.named.kind:
                return None
        name = self._inputs[0].fault.name
        hedge = f"If that code also uses how {name!r} was made, this is part of the same fault."
        return replace(fault, evidence=f"{fault.evidence} {hedge}")

    def _take_rounding(self, guided: Guided) -> None:
        """The calls differ only by rounding, and nothing else does. See what that rounding does."""
        trial = self._trial
        own = self._judge.compare(trial.runs[0].parts, trial.runs[1].result)
        # A search may have measured that a model's own rounding adds up to more than is usual.
        measured = [each.step.pair.gap.error for each in self._found.searches if each.matches]
        if own.agreement.is_within_rounding(max([_tolerance(guided), *measured])):
            self._found.account = Account.ROUNDING
        elif not trial.runs[1].error:
            self._found.faults.append(rounding_fault(own, trial.pairing.pairs))

    def _is_own_rounding(self, after: Outcome, guided: Guided) -> bool:
        """Tell whether the reference's result moves as far when its outputs move by one ulp."""
        tolerance = max(each.pair.gap.tolerance for each in guided.steps)
        reference = self._trial.runs[0]
        if not after.agreement.is_within_rounding(tolerance):
            return False
        perturb = partial(perturb_one_ulp, at_least=ulp_of(tolerance))
        moved = self._rerun_reference(Altering(perturb, reference, len(reference.calls)))
        noise = self._judge.compare(reference.parts, moved.result).agreement
        return after.agreement.error <= NOISE_MARGIN * noise.error

    def _depends_on_earlier_calls(self, call: Call) -> bool:
        """Run the reference with other outputs before a call, and see whether its inputs change."""
        reference = self._trial.runs[0]
        at = reference.calls.index(call)
        for alter in (_damped, _shuffled):
            again = self._rerun_reference(Altering(alter, reference, at))
            if len(again.calls) <= at:
                return not again.error or alter is _damped  # nonsense may stop any program
            inputs = again.calls[at].inputs
            if inputs.keys() != call.inputs.keys() or not all(
                is_alike(call.inputs[name], inputs[name]) for name in inputs
            ):
                return True
        return False

    def _rerun_reference(self, steering: Altering) -> Run:
        return self._trial.programs[0].run(self._trial.sample, steering)

    def _with_evidence(self, found: InputFault, after: Outcome | None) -> Fault:
        evidence = self._evidence(found.step, after)
        for earlier in self._inputs[: self._inputs.index(found)]:
            may_reach_it = earlier.lingers or earlier.fault.named.kind == "framing"
            is_elsewhere = earlier.step.pair.first is not found.step.pair.first
            if may_reach_it and is_elsewhere and found.fault.stage == "between-calls":
                evidence += f" It may only follow from the fault in {earlier.fault.name!r}."
                break
        return replace(found.fault, evidence=evidence)

    def _evidence(self, step: Step, after: Outcome | None) -> str:
        """Say what replacing a step's input was seen to do."""
        searches, start = self._found.searches, "Given the reference's value here"
        if not step.is_substituted:
            own = next(each for each in searches if each.step.pair.models == step.pair.models)
            verb = "agree" if own.matches else "differ as well"
            return f"The reference's value does not fit. On the candidate's, the models {verb}."
        if after and after.agreement.agrees:
            is_alone = len(self._inputs) == 1 and not any(each.has_fault for each in searches)
            others = "" if is_alone else ", and with the other suspects put right"
            return f"{start}{others}, the candidate's result agrees."
        if not step.pair.gap.may_be_rounding:
            return "Giving it the reference's value changes this call's outputs."
        assert self._found.guided is not None
        pairs = self._found.guided.pairing.pairs[step.pair.position + 1 :]
        later = [each for each in pairs if each.first is step.pair.first]
        if later and all(each.gap.may_be_rounding for each in later):
            return f"{start}, this model's outputs agree, then and in its later calls."
        return f"{start}, this call's outputs agree."


def _tolerance(guided: Guided) -> float:
    """Return the tolerance of the coarsest arithmetic in any call."""
    return max((each.pair.gap.coarsest for each in guided.steps), default=0.0)


def _damped(value: Array) -> Array:
    """Return other outputs that a program can still work with."""
    if family(value.dtype) not in ("float", "int"):
        return value
    factors = np.resize(np.random.default_rng(0).uniform(0.7, 0.9, 101), value.shape)
    return np.asarray(value * factors).astype(value.dtype)


def _shuffled(value: Array) -> Array:
    """Return outputs that change what a program ranks first."""
    return np.asarray(np.random.default_rng(0).permutation(value.ravel()).reshape(value.shape))


def _unpaired_outputs(guided: Guided) -> str:
    for step in guided.steps:
        for name in step.pair.candidate.outputs:
            if name not in step.pair.output_links and not hugging_face.slot_of(name):
                return name
    return ""


def _why_unfinished(guided: Guided) -> list[str]:
    if guided.astray_from is not None:
        return [
            "The candidate's code cannot take outputs of the reference's size, so what it makes of "
            f"those of call {guided.astray_from} was not compared. Mend this, and run again."
        ]
    if guided.run.error is None:
        return []  # calls were left out, which every report says
    return [
        f"Given the reference's values, the candidate raised {describe_error(guided.run.error)}. "
        "What follows that was not compared."
    ]
