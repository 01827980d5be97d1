"""Runs remedies on the whole model. Only one that is seen to work becomes a Fix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from divergence.bisector.agreement import Agreement
from divergence.bisector.finding import Finding
from divergence.bisector.outcome import Outcome
from divergence.bisector.rank import effects
from divergence.bisector.rungs import GraphRung
from divergence.bisector.search import Search
from divergence.bisector.trial import Trial
from divergence.causes.case import Diagnosis, Remedy
from divergence.graph.model import Model
from divergence.graph.patch import apply
from divergence.progress import tracker
from divergence.report.data import Fix

_CHECKED_ALONE = 3


@dataclass(frozen=True)
class _Result:
    agreement: Agreement
    model: Model | None


def check_fixes(
    outcome: Outcome,
    search: Search,
    trial: Trial,
    diagnoses: dict[Finding, Diagnosis],
    *,
    alone: bool,
) -> dict[Finding, Fix]:
    """`alone` says that no other step diverged, so the user's own two sides can be used."""
    tracker().begin("Checking fixes")
    return _Checker(outcome, search, trial, alone).run(
        {f: d.remedies for f, d in diagnoses.items() if f.matters}
    )


class _Checker:
    def __init__(self, outcome: Outcome, search: Search, trial: Trial, alone: bool) -> None:
        self._outcome, self._search, self._trial = outcome, search, trial
        stride = outcome.stride
        self._plain, self._tested, self._before = stride.plain, stride.tested, outcome.agreement
        self._subject = "the outputs" if alone else f"the {stride.stage} step's outputs"
        if alone:
            ends = trial.reference, trial.candidate
            self._plain, self._tested = ends[::-1] if stride.flipped else ends
            self._before = trial.agreement

    def run(self, remedies: dict[Finding, tuple[Remedy, ...]]) -> dict[Finding, Fix]:
        if self._before.agrees:
            return {}
        if self._outcome.cure:  # it was run while the step was searched
            fix = Fix(f"pass {self._outcome.cure}; {self._subject} then agree.")
            return dict.fromkeys(remedies, fix)
        said: dict[Finding, list[str]] = {}
        models: dict[Finding, Model] = {}
        for turn in range(max(map(len, remedies.values()), default=0)):
            offered = {
                finding: each[turn] for finding, each in remedies.items() if len(each) > turn
            }
            for finding, (words, model) in self._check(offered).items():
                which = "use fix.model, to " if model and finding in said else ""
                said.setdefault(finding, []).append(which + words)
                models.update({finding: model} if model else {})
        return {f: Fix(" Or ".join(words), f in models, models.get(f)) for f, words in said.items()}

    def _check(self, offered: dict[Finding, Remedy]) -> dict[Finding, tuple[str, Model | None]]:
        """Try all together, as a large fault hides a small one's cure; then the leading alone."""
        search = self._search
        several = len({(r.description, id(r.patch)) for r in offered.values()}) > 1
        result = None if search.lossy and several else self._run(list(offered.values()))
        if result and result.agreement.cures(self._before):
            others = "with the other suspects' fixes too, " if several else ""
            words = f"{others}{self._subject} then {_agree(result.agreement)}"
            return {f: (f"{r.description}; {words}.", result.model) for f, r in offered.items()}
        effect, checked = effects(search), {}
        total = math.hypot(*effect.values())
        removed = {f: effect[f] * math.sqrt(1 - r.leaves**2) for f, r in offered.items()}
        together = math.hypot(*removed.values())
        ranked = sorted(offered, key=lambda each: -effect[each])
        for finding in ranked[:_CHECKED_ALONE] if several else ranked:
            result = self._run([offered[finding]]) if several else result
            covered = removed[finding] if several else together
            if result and total and self._takes_share(result.agreement, covered / total):
                words = f"{self._subject}' rms error then {_change(self._before, result.agreement)}"
                checked[finding] = f"{offered[finding].description}; {words}.", result.model
        return checked

    def _takes_share(self, after: Agreement, share: float) -> bool:
        """Independent errors add as squares, so that is how much of the total should go."""
        if after.error == math.inf or share < 0.2:
            return False
        left = math.sqrt(max(1 - share**2, 0))
        # Half of what should go must go; where next to nothing should stay, little may.
        return after.spread <= self._before.spread * min((1 + left) / 2, max(4 * left, 0.01))

    def _run(self, remedies: Sequence[Remedy]) -> _Result | None:
        tested, model = self._tested, None
        try:
            if change := next((remedy.change for remedy in remedies if remedy.change), None):
                outputs = self._plain.rerun(change), tested.rerun(change)
            else:
                assert isinstance(tested, GraphRung)
                patches = [remedy.patch for remedy in remedies if remedy.patch]
                model, backend = apply(tested.model, patches) if patches else None, tested.backend
                for remedy in remedies:
                    backend = remedy.setting(backend) if remedy.setting else backend
                changed = tested.varied(model=model or tested.model, backend=backend)
                outputs = self._plain.outputs, changed.control()
        except Exception:  # the remedy then stands as unchecked advice
            return None
        return _Result(self._outcome.stride.agreement(*outputs, self._trial.tolerance), model)


def _agree(after: Agreement) -> str:
    return f"agree to {after.error:.0e}" if after.error else "agree exactly"


def _change(before: Agreement, after: Agreement) -> str:
    if before.error == math.inf:
        return f"is finite again, at {after.spread:.1e}"
    return f"goes from {before.spread:.1e} to {after.spread:.1e}"
