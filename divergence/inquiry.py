"""Takes the samples in turn, until each is explained, and then gives the verdict.

A sample is explained if its outputs are accepted, if a search finds a fault or measures rounding,
or if a checked fix cures it. Once one fault is known, further samples that clearly differ are
searched only for as long as that turns up new faults.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from divergence import budgets
from divergence.bisector import verdict
from divergence.bisector.accounts import why_too_strict
from divergence.bisector.cross_model import has_lone_finding
from divergence.bisector.driver import locate, rank
from divergence.bisector.recording.mismatch import OBSTACLE, Mismatch
from divergence.bisector.recording.preprocessing import find_mismatch
from divergence.bisector.verdict import SampleEvidence
from divergence.causes.registry import Diagnoses, explain
from divergence.causes.verify_fixes import Fixes, verify_fixes
from divergence.comparison.end_to_end import EndToEnd, badness
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.screen import Screen
from divergence.comparison.stages import plan_stages
from divergence.progress import log, tracker
from divergence.report.data import Verdict
from divergence.report.text import listed
from divergence.search.finding import Finding
from divergence.search.stage_result import Account, StageResult

_SEVERITY = {"match": 0, "inconclusive": 1, "diverged": 2}
Places = frozenset[object]  # identifies a fault: a (stage, node) for each of its nodes


@dataclass(frozen=True)
class Searched:
    """One sample's stages, and what is known so far of why their findings differ."""

    run: SampleRun
    results: list[StageResult]
    diagnoses: Diagnoses = field(default_factory=dict)
    fixes: Fixes = field(default_factory=Fixes)
    mismatch: Mismatch | None = None

    def faults(self) -> Iterator[tuple[Finding, Places]]:
        """Yield each finding that changes an output, with where it is."""
        for result in self.results:
            for finding, impact in result.impacts.items():
                if impact.matters and result.account is Account.FAULT:
                    yield finding, _places(result, finding)

    @property
    def is_narrower(self) -> bool:
        """Whether one side has fewer bits by design, so that every layer is a finding."""
        return any(each.search and each.search.reduced_precision for each in self.results)


@dataclass(frozen=True)
class Conclusion:
    """`lead` is the sample that the report is about. `further` are those with other faults."""

    verdict: Verdict
    end_to_end: EndToEnd
    lead: Searched
    further: list[tuple[Searched, set[Finding]]]
    diverged_at: tuple[int, ...]
    left_out: str
    notes: tuple[str, ...]


def inquire(screen: Screen, samples: Iterable[Any], *, thorough: bool) -> Conclusion:
    inquiry = _Inquiry(screen, thorough)
    inquiry.add_all(screen.run_all(samples))
    inquiry.search_in_turn()
    return inquiry.conclude()


def inquire_about(screen: Screen, run: SampleRun, agreeing: Iterable[SampleRun]) -> Conclusion:
    """Explain one finished run, given other runs on which the sides agree."""
    inquiry = _Inquiry(screen, thorough=False)
    inquiry.add_all(replace(each, index=at) for at, each in enumerate([run, *agreeing]))
    inquiry.search_in_turn()
    return inquiry.conclude()


class _Inquiry:
    def __init__(self, screen: Screen, thorough: bool) -> None:
        self._screen, self._thorough, self._all = screen, thorough, EndToEnd()
        self._stages: dict[int, tuple[Account, ...]] = {}  # of each sample that is explained
        self._faults: dict[int, list[Places]] = {}  # of each sample that was searched
        self._lead: Searched | None = None
        self._further: list[Searched] = []
        self._tolerance = 0.0  # of the coarsest op that a search has met
        self._idle = 0  # searches since the first fault that found no new one

    def add_all(self, runs: Iterable[SampleRun]) -> None:
        """Add every run. One that differs and cannot be kept in memory is searched at once."""
        for run in runs:
            dropped = self._all.add(run)
            # With a target, only the mean tells whether anything needs explaining.
            if dropped and dropped.acceptance.target is None and self._needs_search(dropped):
                self._take(self._search(dropped, is_worst=False))

    def search_in_turn(self) -> None:
        worst, *others = self._all.runs
        if self._all.meets_target:
            worst, others = replace(worst, agreement=worst.agreement.as_accepted()), []
        self._take(self._search(self._all.to_search(worst), is_worst=True))
        while True:
            if self._has_fault:
                self._explain_lead()
            others = [run for run in others if self._needs_search(run)]
            if not others:
                break
            run = self._next_of(others)
            self._take(self._search(self._all.to_search(run), is_worst=False))
        self._explain_lead()

    def conclude(self) -> Conclusion:
        assert self._lead is not None
        evidence = [self._evidence(at) for at in range(len(self._all.agreements))]
        found = verdict.decide(
            evidence, is_complete=not self._screen.left_out, meets_target=self._all.meets_target
        )
        differing = [at for at, each in enumerate(evidence) if verdict.of_sample(each) != "match"]
        differing = [] if self._all.meets_target else differing
        lead, further = self._upheld(self._lead), []
        known = [places for _, places in lead.faults()]
        for each in self._further:
            new = {finding: places for finding, places in each.faults() if _is_new(places, known)}
            if new:
                further.append((self._upheld(self._explained(each)), set(new)))
                known += new.values()
        notes = tuple(self._notes(evidence[lead.run.index], differing))
        left_out = self._screen.left_out
        return Conclusion(found, self._all, lead, further, tuple(differing), left_out, notes)

    def _evidence(self, index: int) -> SampleEvidence:
        agreement, lead = self._all.agreements[index], self._lead
        return SampleEvidence(
            is_accepted=agreement.agrees and not self._hides_a_fault(index),
            allows_rounding=not agreement.acceptance.given,
            has_same_inputs=not self._screen.doubt,
            was_fed_otherwise=bool(lead and lead.run.index == index and lead.mismatch),
            stages=self._stages.get(index, ()),
        )

    def _hides_a_fault(self, index: int) -> bool:
        """Tell whether a sample has a fault that the wide 16-bit tolerance would let pass."""
        faults = self._lead.faults() if self._lead and self._lead.run.index == index else ()
        is_given = self._all.agreements[index].acceptance.given
        return not is_given and any(finding.local.exceeds for finding, _ in faults)

    def _severity(self, searched: Searched) -> int:
        return _SEVERITY[verdict.of_sample(self._evidence(searched.run.index))]

    @property
    def _has_fault(self) -> bool:
        return self._lead is not None and self._severity(self._lead) == _SEVERITY["diverged"]

    def _needs_search(self, run: SampleRun) -> bool:
        """Tell whether a search of a sample could still change the verdict, or name a new fault."""
        if run.agreement.agrees or run.index in self._stages:
            return False
        if self._screen.doubt or tracker().is_out_of_time:
            return False
        if self._may_be_rounding(run):
            return True
        if self._has_fault and self._lead and self._lead.is_narrower:
            return False  # every layer is a suspect already
        is_decided = self._has_fault or run.acceptance.target is not None
        return not is_decided or self._idle < budgets.IDLE_SEARCHES

    def _may_be_rounding(self, run: SampleRun) -> bool:
        seen = run.exact.agreement
        return not run.acceptance.given and seen.is_within_rounding(
            self._tolerance, as_a_whole=True
        )

    def _next_of(self, runs: list[SampleRun]) -> SampleRun:
        """Return the worst; or, once a fault is known, the one least like those searched so far."""
        if not self._has_fault:
            return runs[0]
        known = [_magnitude(self._all.agreements[at].relative_rms) for at in self._faults]

        def novelty(run: SampleRun) -> float:
            return min(abs(_magnitude(run.agreement.relative_rms) - each) for each in known)

        return max(runs, key=novelty)

    def _search(self, run: SampleRun, *, is_worst: bool) -> Searched:
        """Locate and rank one sample's findings."""
        log.debug("searching sample %d", run.index)
        if self._thorough or not run.agreement.agrees:
            self._screen.release()  # a search loads sessions of its own
        mismatch = find_mismatch(run)
        obstacle = OBSTACLE if mismatch else self._screen.doubt
        plan = plan_stages(run, thorough=self._thorough and is_worst, obstacle=obstacle)
        plan = replace(plan, ranks_rounding=is_worst)
        if any(stage.narrows for stage in plan.stages):
            self._screen.release()
        results, diagnoses, fixes = locate(plan), Diagnoses(), Fixes()
        if is_worst:
            # If a lone finding's fix works, ranking it would cost a run and tell nothing.
            lone = list(filter(has_lone_finding, results))
            diagnoses = explain(lone, known=diagnoses)
            _release(lone)
            fixes = verify_fixes(lone, run, self._all, diagnoses, known=fixes)
        return Searched(run, rank(plan, results, fixes.checked), diagnoses, fixes, mismatch)

    def _take(self, searched: Searched) -> None:
        """Record a search's evidence. Keep the search if it is the new lead or has a new fault."""
        index, lead = searched.run.index, self._lead
        known = [places for each in self._faults.values() for places in each]
        self._stages[index] = tuple(result.account for result in searched.results)
        self._faults[index] = [places for _, places in searched.faults()]
        for result in searched.results:
            self._tolerance = max(self._tolerance, result.tolerance)
        _release(searched.results)
        is_new = any(_is_new(places, known) for places in self._faults[index])
        is_decided = self._has_fault or searched.run.acceptance.target is not None
        if lead and is_decided and not (is_new or self._may_be_rounding(searched.run)):
            self._idle += 1
        if lead is None or self._rank(searched) > self._rank(lead):
            self._lead = searched
            self._further += [lead] if lead and self._faults[lead.run.index] else []
        elif is_new:
            self._further.append(searched)

    def _rank(self, searched: Searched) -> tuple[int, object]:
        return self._severity(searched), badness(searched.run)

    def _explain_lead(self) -> None:
        """Find the lead's causes and fixes. A sample that a fix cures needs no search."""
        assert self._lead is not None
        self._lead = self._explained(self._lead)
        if self._has_fault:
            for index in self._lead.fixes.cured:
                self._stages.setdefault(index, (Account.FAULT,))

    def _explained(self, searched: Searched) -> Searched:
        diagnoses = explain(searched.results, known=searched.diagnoses)
        fixes = verify_fixes(searched.results, searched.run, self._all, diagnoses, searched.fixes)
        return replace(searched, diagnoses=diagnoses, fixes=fixes)

    def _upheld(self, searched: Searched) -> Searched:
        """Withdraw each fix that leaves a sample differing, unless something else explains that."""
        withdrawn = set()
        for finding, places in searched.faults():
            for index in searched.fixes.left_differing.get(finding.region, ()):
                others = [each for each in self._faults.get(index, ()) if each.isdisjoint(places)]
                if not (others or verdict.is_only_rounding(self._stages.get(index, ()))):
                    withdrawn.add(finding.region)
        return replace(searched, fixes=searched.fixes.without(withdrawn))

    def _notes(self, lead: SampleEvidence, differing: list[int]) -> Iterator[str]:
        assert self._lead is not None
        if self._screen.doubt:
            yield self._screen.doubt
        if self._screen.doubt or self._all.meets_target:
            return
        if not (lead.is_accepted or lead.allows_rounding) and verdict.is_only_rounding(lead.stages):
            yield why_too_strict(self._lead.run.agreement)
        unsearched = [str(at) for at in differing if at not in self._stages]
        if unsearched and not self._lead.is_narrower:
            yield (
                f"These samples differ too, and were not searched: {listed(unsearched, 8)}. Pass "
                "one alone to search it."
            )


def _release(results: Iterable[StageResult]) -> None:
    """Free the searches' memory for whole runs. A search recomputes what it needs later."""
    for result in results:
        if result.search:
            result.search.release()


def _places(result: StageResult, finding: Finding) -> Places:
    """Identify a finding across samples: by its nodes' paths, or a module's ops' source lines."""
    assert result.search is not None
    program, found = result.search.subject, set[object]()
    for each in (finding, *finding.repeats):
        for op in [each.region.node, *program.working(each.region.nodes)]:
            found.add((result.stage.kind, op.path or program.place(op)))
    return frozenset(found)


def _is_new(places: Places, known: Iterable[Places]) -> bool:
    return all(map(places.isdisjoint, known))


def _magnitude(error: float) -> float:
    return math.log(max(error, 1e-30))
