"""Explains why two programs give different results for one sample."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial

from divergence.numerics.dtypes import is_float
from divergence.pipelines.calls import Call
from divergence.pipelines.ending import postprocessing_faults, rounding_fault
from divergence.pipelines.evidence import beside_input_faults, why_unfinished, with_evidence
from divergence.pipelines.examined import InputFault
from divergence.pipelines.faults import Fault
from divergence.pipelines.guide import Guided, Step, run_guided
from divergence.pipelines.inputs import InputSearch
from divergence.pipelines.made_up_for import step_taken_outside
from divergence.pipelines.models import (
    ModelSearch,
    is_within_own_noise,
    search_models,
    telling_steps,
)
from divergence.pipelines.probes import depends_on_earlier_calls, is_rounding_of_its_own
from divergence.pipelines.results import Outcome
from divergence.pipelines.trial import NOT_PAIRED, Trial
from divergence.pipelines.variation import repeat
from divergence.pipelines.wanted import differing_inputs
from divergence.progress import tracker, within_time
from divergence.search.stage_result import Account

_ROLES = "reference", "candidate"
_NOT_AGAIN = (
    "The candidate did not make its calls again in a later run. Turn off any cache of results."
)


@dataclass
class Diagnosis:
    """The findings for one sample. `guided` is the candidate's guided run (see `guide.py`)."""

    trial: Trial
    account: Account = Account.UNEXPLAINED
    faults: list[Fault] = field(default_factory=list)
    searches: list[ModelSearch] = field(default_factory=list)
    guided: Guided | None = None
    is_paired: bool = True  # false once the values have shown the pairs to be wrong
    harmless: set[Step] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    @property
    def has_fault(self) -> bool:
        return bool(self.faults) or any(each.has_fault for each in self.searches)


def diagnose(trial: Trial, *, thorough: bool) -> Diagnosis:
    found = Diagnosis(trial)
    with within_time("comparing the programs' calls"):
        if thorough or not trial.outcome.agreement.agrees:
            _Inquiry(found, thorough).run()
    if trial.outcome.agreement.agrees:
        found.account = Account.AGREES
    elif found.has_fault:
        found.account = Account.FAULT
    return found


class _Inquiry:
    def __init__(self, found: Diagnosis, thorough: bool) -> None:
        self._found, self._trial, self._thorough = found, found.trial, thorough
        self._judge = found.trial.judge.strict
        self._inputs: list[InputFault] = []
        self._has_other_outputs = False  # the candidate's code cannot use the reference's outputs
        self._keeps_own: set[Hashable] = set()  # models whose difference a program compensates for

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
        if not guided.steps:
            self._found.guided = None
            self._found.notes.append(_NOT_AGAIN)
            return
        self._search_inputs(guided)
        self._search_models(guided)
        if varying:
            self._keep_what_comes_before(varying, guided)
        else:
            self._drop_steps_taken_outside()
            self._conclude(self._without_cancelling(guided))

    def _repeat_both(self) -> list[Fault]:
        """Run both programs again, and return a fault for each that differs from its first run."""
        trial = self._trial
        seen = self._judge.compare(trial.runs[0].parts, trial.runs[1].result).agreement
        # A difference within rounding needs no repeat, unless some calls are unpaired: a first run
        # may make extra calls to set things up.
        is_settled = seen.is_within_rounding() and not any(trial.pairing.strays(trial.runs[1]))
        if is_settled and not self._thorough:
            return []
        tracker().begin("Running both programs again")
        varying = []
        for at, program in enumerate(trial.programs):
            again, fault = repeat(program, trial.sample, trial.runs[at], self._judge, _ROLES[at])
            varying += [fault] if fault else []
            trial.take(at, trial.runs[at] if fault else again)
        return varying

    def _search_inputs(self, guided: Guided) -> None:
        tracker().begin("Comparing the calls' inputs")
        inputs = InputSearch(
            guided, self._trial.sample, partial(depends_on_earlier_calls, self._trial)
        )
        inputs.run()
        self._inputs, self._found.harmless = inputs.found, inputs.harmless
        self._found.notes += inputs.doubts

    def _search_models(self, guided: Guided) -> None:
        """Search the models whose outputs differ, and keep only the confirmed input faults."""
        found = self._found
        steps = [each for each in guided.steps if each not in found.harmless]
        telling = telling_steps(
            each for each in steps if self._thorough or not each.pair.gap.agrees
        )
        if self._has_fault_in_its_code(guided) and not self._thorough:  # a match needs the search
            telling = [each for each in telling if not is_within_own_noise(each)]
        with within_time("comparing the models"):
            for step in telling:
                found.searches.append(search_models(step, thorough=self._thorough))
        found.notes += filter(None, (each.doubt for each in found.searches))
        self._inputs = [each for each in self._inputs if self._is_borne_out(each.step)]

    def _is_borne_out(self, step: Step) -> bool:
        """Tell whether a step's inputs were shown to change its outputs."""
        searches = (
            each for each in self._found.searches if each.step.pair.models == step.pair.models
        )
        search = next(searches, None)
        if step.is_cured or search is None or search.doubt:
            return step.is_cured
        return step.is_substituted or not search.has_harmless_inputs

    def _has_fault_in_its_code(self, guided: Guided) -> bool:
        after = self._after(guided)
        ends_otherwise = after and not after.agreement.is_within_rounding(_tolerance(guided))
        return bool(self._inputs or ends_otherwise)

    def _keep_what_comes_before(self, varying: list[Fault], guided: Guided) -> None:
        """Keep only the input faults that come before the point where a program starts to vary.

        Later inputs prove nothing. Faults in the models still count.
        """
        found = self._found
        is_after_calls = all(each.stage == "outputs" for each in varying)
        start = min((each.position or 0) + (each.stage == "outputs") for each in varying)
        earlier = [each for each in self._inputs if each.step.pair.position < start]
        found.faults = with_evidence(earlier, found.searches, guided, is_cured=False)
        causes = {one.cause for each in found.searches for one in each.suspects}
        is_in_a_node = is_after_calls and not causes.isdisjoint(
            ("training-mode", "nondeterministic")
        )
        if not is_in_a_node:
            found.faults += varying

    def _after(self, guided: Guided) -> Outcome | None:
        """Compare a guided run's result with the reference's.

        Return None if the run has no result, or could not be guided throughout.
        """
        reference = self._trial.runs[0]
        is_partial = reference.left_out or guided.run.left_out or guided.astray_from is not None
        if is_partial or guided.run.error or self._has_other_outputs:
            return None
        return self._judge.compare(reference.parts, guided.run.result)

    def _conclude(self, guided: Guided) -> None:
        found, trial, after = self._found, self._trial, self._after(guided)
        if self._is_mispaired(guided, after):
            found.searches, found.guided, found.is_paired = [], None, False
            found.notes = [trial.both_lists(NOT_PAIRED)]
            return
        is_cured = after is not None and after.agreement.agrees
        found.faults = with_evidence(self._inputs, found.searches, guided, is_cured=is_cured)
        if after is None:
            found.notes += why_unfinished(guided)
            return
        if not is_cured and not self._take_ending(guided, after):
            return
        is_all_compared = not (found.notes or tracker().not_reached)
        if is_all_compared and not found.has_fault:
            self._take_rounding(guided)

    def _drop_steps_taken_outside(self) -> None:
        """Drop each missing or extra op that a program compensates for outside its model."""
        found = self._found
        for at, search in enumerate(found.searches):
            if moved := step_taken_outside(self._trial, search):
                found.searches[at] = replace(search, made_up_for=(moved.suspect,))
                self._has_other_outputs |= not moved.can_be_repeated
                found.notes.append(
                    f"The models of call {search.step.pair.position} also differ at "
                    f"{moved.suspect.label!r} ({moved.suspect.cause}), which the programs make up "
                    "for."
                )

    def _without_cancelling(self, guided: Guided) -> Guided:
        """Drop each difference between models that the program compensates for.

        For example, one model has a softmax built in, and the other program applies its own. Such a
        program is right with its model's own outputs, and wrong with the reference's. Return the
        guided run to go on with.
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
        """Return other models' first calls after a step whose float inputs still differ.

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
        """Tell whether the values show that the calls were paired wrongly.

        This is checked only where the programs divide their work differently among their models.
        """
        has_strays = any(guided.pairing.strays(guided.run))
        if not (has_strays or any(each.habits.opened for each in self._trial.programs)):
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
        """Record the faults in the code after the last call.

        Return whether the difference there is only rounding.
        """
        found, pairs = self._found, [each.pair for each in guided.steps]
        uneven = guided.pairing.uneven(guided.run)
        faults = postprocessing_faults(after, pairs, uneven, is_alone=not found.has_fault)
        tolerance = max(each.gap.tolerance for each in pairs)
        is_named = bool(faults[0].named.kind)
        if self._lingers and not any(each.has_floats_of_one_shape for each in faults):
            return False  # the result still holds the candidate's own wrong tokens
        if is_rounding_of_its_own(self._trial, after, tolerance):
            return True
        lone = next(filter(None, (each.unpaired_output for each in pairs)), "")
        if lone and not is_named and not self._lingers:
            found.notes.append(
                f"With every paired call corrected, the result still differs. The cause may be in "
                f"output {lone!r}, which only the candidate's model has, or in the code after it."
            )
            return False
        kept = list(filter(None, (beside_input_faults(each, self._inputs) for each in faults)))
        if faults and not kept:
            found.notes.append(
                "There may be a second fault, after the last call: the result still differs when "
                "every call is corrected. Mend this fault, and run again."
            )
        found.faults += kept
        return False

    def _take_rounding(self, guided: Guided) -> None:
        """Accept the result's difference as rounding, or else record where rounding grew.

        By this point the calls differ only by rounding, and no other fault was found.
        """
        trial = self._trial
        own = self._judge.compare(trial.runs[0].parts, trial.runs[1].result)
        # A search may have measured that a model's own rounding adds up to more than is usual.
        measured = [each.step.pair.gap.error for each in self._found.searches if each.matches]
        if own.agreement.is_within_rounding(max([_tolerance(guided), *measured])):
            self._found.account = Account.ROUNDING
        elif not trial.runs[1].error:
            self._found.faults.append(rounding_fault(own, trial.pairing.pairs))


def _tolerance(guided: Guided) -> float:
    """Return the tolerance of the coarsest arithmetic in any call."""
    return max((each.pair.gap.coarsest for each in guided.steps), default=0.0)
