"""Takes the samples through both programs, explains those that differ, and gives the verdict."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from divergence.bisector import verdict
from divergence.bisector.verdict import SampleEvidence
from divergence.comparison.agreement import Acceptance, Agreement
from divergence.comparison.pairing.masks import Where, read_where
from divergence.comparison.pairing.output_pairing import Selection, read_selection
from divergence.comparison.screen import from_user
from divergence.errors import DivergenceError
from divergence.pipelines.diagnosis import Diagnosis, diagnose
from divergence.pipelines.report import Summary, assemble_programs, hidden_difference
from divergence.pipelines.results import Judge
from divergence.pipelines.run import Program
from divergence.pipelines.side import kept
from divergence.pipelines.trial import Trial
from divergence.progress import tracker, within_time
from divergence.random_state import same_random_state
from divergence.report.report import Report
from divergence.search.stage_result import Account

_NOT_EXPLORED = "Programs are not explored: only your own samples were compared."


@dataclass(frozen=True)
class Request:
    """The user's options."""

    acceptance: Acceptance
    outputs: Selection
    where: Where
    thorough: bool
    explore: bool


def compare_programs(
    programs: tuple[Program, Program], samples: Iterable[Any], request: Request
) -> Report:
    with same_random_state(), programs[0].in_use(), programs[1].in_use():
        comparison = _Comparison(programs, request)
        comparison.run_all(samples)
        return comparison.conclude()


class _Comparison:
    """Compares two programs on all samples, and builds the report.

    Only the worst sample's runs are kept. Any other is run again if it needs explaining.
    """

    def __init__(self, programs: tuple[Program, Program], request: Request) -> None:
        self._programs, self._request = programs, request
        self._selection = read_selection(request.outputs)
        self._agreements: list[Agreement] = []
        self._caveats: dict[str, None] = {}
        self._vacuous: list[str] = []  # in every sample so far
        self._differing: dict[int, Any] = {}  # the samples
        self._accounts: dict[int, Account] = {}
        self._worst: Trial | None = None
        self._is_complete = True

    def run_all(self, samples: Iterable[Any]) -> None:
        tracker().begin("Running both programs")
        for index, sample in enumerate(from_user(samples)):
            trial = self._trial(kept(sample), index) if not index else self._in_time(sample, index)
            if trial is None:
                self._is_complete = False
                self._caveats[f"the time limit left out all samples after the first {index}"] = None
                break
            agreement = trial.outcome.agreement
            self._agreements.append(agreement)
            self._caveats.update(dict.fromkeys(trial.outcome.caveats))
            known = self._vacuous if index else trial.outcome.vacuous
            self._vacuous = [each for each in known if each in trial.outcome.vacuous]
            if not agreement.agrees:
                self._differing[index] = trial.sample
            elif not agreement.needs_users_tolerance and (caveat := hidden_difference(trial)):
                self._caveats.setdefault(caveat)
            if self._worst is None or _badness(trial) > _badness(self._worst):
                self._worst = trial
        if self._worst is None:
            raise DivergenceError("samples= is empty. Give at least one sample.")

    def conclude(self) -> Report:
        assert self._worst is not None
        scores = [each.score for each in self._agreements if each.score is not None]
        score, target = fmean(scores) if scores else None, self._request.acceptance.target
        meets_target = None if score is None or target is None else score <= target
        lead = Diagnosis(self._worst) if meets_target else self._explain_in_turn(self._worst)
        evidence = [self._evidence(at) for at in range(len(self._agreements))]
        found = verdict.decide(evidence, is_complete=self._is_complete, meets_target=meets_target)
        differing = [at for at, each in enumerate(evidence) if verdict.of_sample(each) != "match"]
        if meets_target:
            differing = []
        elif lead.trial.runs[1].error and lead.account is not Account.FAULT:
            raise lead.trial.runs[1].error  # nothing that was seen explains it
        unexplained = [at for at in differing if at not in self._accounts]
        caveats = [*self._vacuous, *self._caveats]
        summary = Summary(found, self._agreements, score, differing, unexplained, caveats)
        report = assemble_programs(lead, summary)
        notes = [_NOT_EXPLORED] if self._request.explore and found == "match" else []
        return replace(report, notes=(*report.notes, *notes), _inputs=(lead.trial.sample,))

    def _explain_in_turn(self, worst: Trial) -> Diagnosis:
        """Diagnose the differing samples, worst first, until one shows a fault.

        Return that diagnosis. If there is none, prefer one that left its difference unexplained.
        """
        lead = self._diagnosed(worst)
        for index, sample in self._differing.items():
            if lead.account is Account.FAULT:
                break
            if index != worst.index and (trial := self._in_time(sample, index)):
                lead = max(lead, self._diagnosed(trial), key=_gravity)
        return lead

    def _diagnosed(self, trial: Trial) -> Diagnosis:
        found = diagnose(trial, thorough=self._request.thorough)
        is_as_before = trial.outcome.agreement.agrees == self._agreements[trial.index].agrees
        if is_as_before:
            self._accounts[trial.index] = found.account
        return found

    def _trial(self, sample: Any, index: int) -> Trial:
        request = self._request
        masks = read_where(request.where, sample)
        judge = Judge(request.acceptance.with_sample(sample), self._selection, masks)
        return Trial(self._programs, sample, index, judge)

    def _in_time(self, sample: Any, index: int) -> Trial | None:
        with within_time(f"the sample at index {index}"):
            return self._trial(kept(sample), index)
        return None

    def _evidence(self, index: int) -> SampleEvidence:
        agreement = self._agreements[index]
        return SampleEvidence(
            is_accepted=agreement.agrees,
            allows_rounding=not agreement.acceptance.given,
            has_same_inputs=True,
            stages=(self._accounts[index],) if index in self._accounts else (),
        )


def _gravity(found: Diagnosis) -> tuple[bool, bool]:
    return found.account is Account.FAULT, found.account is Account.UNEXPLAINED


def _badness(trial: Trial) -> tuple[bool, float, float, float]:
    seen = trial.outcome.agreement
    return not seen.agrees, seen.score or 0.0, seen.error, seen.relative_rms
