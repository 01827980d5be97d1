"""Gives findings their causes and their checked fixes, and works each out only once."""

from __future__ import annotations

from divergence.bisector.finding import Finding
from divergence.bisector.outcome import Outcome
from divergence.bisector.search import Search
from divergence.bisector.trial import Trial
from divergence.causes.case import Diagnosis
from divergence.causes.check import check_fixes
from divergence.causes.explain import explain_all
from divergence.report.data import Fix


class Examiner:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._diagnoses: dict[Finding, Diagnosis] = {}
        self._fixes: dict[Finding, Fix] = {}

    def is_cured(self, outcome: Outcome, search: Search) -> bool:
        """Tell whether each finding has a fix that works on the user's own two sides."""
        _, fixes = self.examine(outcome, search, alone=True)
        return all(finding in fixes for finding in search.findings)

    def examine(
        self, outcome: Outcome, search: Search, *, alone: bool
    ) -> tuple[dict[Finding, Diagnosis], dict[Finding, Fix]]:
        diagnoses = explain_all(outcome, search, self._diagnoses)
        self._diagnoses.update(diagnoses)
        if not all(finding in self._fixes for finding in diagnoses):
            search.release()  # the whole model is about to be loaded again
            self._fixes.update(check_fixes(outcome, search, self._trial, diagnoses, alone=alone))
        return diagnoses, self._fixes
