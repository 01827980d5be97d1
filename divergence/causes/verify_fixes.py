"""Chooses which remedies to try together, and makes a Fix of each that works.

A `Fix` is made nowhere else, and only from a trial on the user's own sides.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from divergence import budgets
from divergence.causes.case import Case
from divergence.causes.cause import Remedy
from divergence.causes.fix_trial import Changes, FixTrial, Outcome, is_lower, rerun
from divergence.causes.last_resort import last_resort
from divergence.causes.registry import Diagnoses
from divergence.comparison.end_to_end import EndToEnd
from divergence.comparison.sample_run import SampleRun
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, MOST_OF
from divergence.progress import tracker, within_time
from divergence.report.data import Fix
from divergence.report.text import counted
from divergence.safety import attempt
from divergence.search.finding import Region
from divergence.search.stage_result import StageResult


@dataclass(frozen=True)
class Fixes:
    checked: dict[Region, Fix] = field(default_factory=dict)
    # Regions whose first remedy worked on the searched sample, and then failed on another.
    refuted: frozenset[Region] = frozenset()
    # Regions whose remedies all ran without helping. The remedies of others may not have run.
    unhelpful: frozenset[Region] = frozenset()
    cured: frozenset[int] = frozenset()  # the other samples that agree once a fix is made
    # The other samples that each fix does not help. It counts only if they have other causes.
    left_differing: dict[Region, set[int]] = field(default_factory=dict)
    tried: frozenset[Region] = frozenset()  # all whose remedies have been run

    def without(self, regions: set[Region]) -> Fixes:
        checked = {region: fix for region, fix in self.checked.items() if region not in regions}
        return replace(self, checked=checked, refuted=self.refuted | regions)


_HELPS = 0.8  # a remedy that leaves less of the rms error has done something, if not enough
_VISIBLE_SHARE = 0.2  # taking less than this out of the rms error hardly changes it


class _Offer(NamedTuple):
    remedy: Remedy
    side: int  # 0 for the user's reference, 1 for their candidate
    is_narrower: bool  # its stage has fewer bits by design


class _Success(NamedTuple):
    words: str  # what the outputs then did
    outcome: Outcome
    left_differing: set[int]


def verify_fixes(
    results: list[StageResult],
    run: SampleRun,
    everyone: EndToEnd,
    diagnoses: Diagnoses,
    known: Fixes,
) -> Fixes:
    """Return the fixes that work, for one sample's findings. None that is `known` is run again."""
    cases = {}
    for result in results:
        for finding, impact in result.impacts.items():
            if impact.matters:
                cases[finding.region] = Case(result, finding)
    if known.tried >= cases.keys() or run.agreement.agrees:
        return known
    tracker().begin("Checking fixes")
    effects = {f.region: impact.effect for each in results for f, impact in each.impacts.items()}
    stages = [case.result for case in cases.values()]
    with within_time("checking fixes"):
        return _Checker(everyone, run, effects, stages).fixes(cases, diagnoses)
    return known


def _offer(case: Case, remedy: Remedy) -> _Offer:
    return _Offer(remedy, int(not case.result.stage.flipped), case.search.reduced_precision)


class _Checker:
    """Tries remedies on the whole model, and collects those that work.

    Remedies run with TF32 off. So where TF32 is the fault, its remedy need change nothing.
    """

    def __init__(
        self,
        everyone: EndToEnd,
        run: SampleRun,
        effects: dict[Region, float],
        at_fault: list[StageResult],
    ) -> None:
        adds_tf32 = any(each.stage.adds_tf32 for each in at_fault)
        tolerances = [each.tolerance for each in at_fault if each.stage.is_one_graph]
        narrow = max((each for each in tolerances if each > FLOAT32_TOLERANCE), default=0.0)
        runs = [run, *(each for each in everyone.runs if each.index != run.index)]
        befores = [(each if adds_tf32 else each.exact).agreement for each in runs]
        self._trial = FixTrial([each.exact for each in runs], befores, narrow)
        self._effects = effects
        self._refuted: set[int] = set()
        self._unhelpful: set[int] = set()
        self._with_tf32 = None if adds_tf32 or run.exact is run else run
        self._where = _which_samples(len(runs), len(everyone.agreements))
        self._successes: dict[Region, list[tuple[_Offer, _Success]]] = {}

    def fixes(self, cases: dict[Region, Case], diagnoses: Diagnoses) -> Fixes:
        """Try each finding's remedies in turn, and then the last resort where none has worked."""
        offers = {}
        for region, case in cases.items():
            remedies = diagnoses[region].remedies or [last_resort(case, diagnoses[region])]
            offers[region] = [_offer(case, remedy) for remedy in remedies if remedy]
        for turn in range(max(map(len, offers.values()))):
            self._try({region: each[turn] for region, each in offers.items() if len(each) > turn})
        last = {}
        for region, case in cases.items():
            if diagnoses[region].remedies and region not in self._successes:
                remedy = last_resort(case, diagnoses[region])
                last.update({region: _offer(case, remedy)} if remedy else {})
        if last:
            firsts = {region: each[0] for region, each in offers.items() if each}
            self._try(firsts | last, settled=set(self._successes))
        return self._gathered(offers)

    def _try(self, offered: dict[Region, _Offer], settled: Container[Region] = ()) -> None:
        for region, success in self._check(offered):
            if region not in settled:
                self._successes.setdefault(region, []).append((offered[region], success))

    def _gathered(self, offers: dict[Region, list[_Offer]]) -> Fixes:
        checked, cured, left_differing = {}, set(), {}
        for region, successes in self._successes.items():
            checked[region] = _as_fix(successes)
            left_differing[region] = successes[0][1].left_differing
            cured |= self._trial.cured(successes[0][1].outcome)
        refuted = [
            region for region, each in offers.items() if each and id(each[0]) in self._refuted
        ]
        unhelpful = [r for r, each in offers.items() if self._unhelpful.issuperset(map(id, each))]
        return Fixes(
            checked,
            frozenset(refuted),
            frozenset(unhelpful),
            frozenset(cured),
            left_differing,
            frozenset(offers),
        )

    def _check(self, offered: dict[Region, _Offer]) -> Iterator[tuple[Region, _Success]]:
        """Yield each region whose remedy works, with what the outputs then did.

        All are tried together, as a large fault hides a small one's fix; then the leading alone.
        """
        effect, everything = self._effects, list(offered.values())
        groups = self._by_remedy(offered)
        several = len(groups) > 1
        # With fewer bits by design, keeping every layer wide would be no fix.
        keeps_all_wide = several and any(each.is_narrower for each in everything)
        together = None if keeps_all_wide else self._run(everything)
        resolves = together and self._trial.is_gone(together.after)
        success = self._confirm(everything, together, 1.0) if together and resolves else None
        if success:
            if several:
                success = success._replace(words=_with_the_others(everything) + success.words)
            # A small fault could still be there, within what is left.
            after = success.outcome.after
            left = 0.0 if after.agrees or len(effect) == 1 else after.relative_rms
            yield from ((region, success) for region in offered if left <= MOST_OF * effect[region])
            return
        for offers in groups[: budgets.FIXES_CHECKED_ALONE]:
            if self._share(offers) >= _VISIBLE_SHARE:
                outcome = self._run(list(offers.values())) if several else together
                if outcome:
                    yield from self._improved(offers, outcome)

    def _by_remedy(self, offered: dict[Region, _Offer]) -> list[dict[Region, _Offer]]:
        """Group the regions that share a remedy, and put those that do most harm first."""
        groups: dict[object, dict[Region, _Offer]] = {}
        for region in sorted(offered, key=lambda each: -self._effects[each]):
            remedy = offered[region].remedy
            groups.setdefault((remedy.description, id(remedy.patch)), {})[region] = offered[region]
        return sorted(groups.values(), key=lambda offers: -self._share(offers))

    def _share(self, offers: dict[Region, _Offer]) -> float:
        """Return the part of the outputs' error that these remedies should take away."""
        total = math.hypot(*self._effects.values())
        removed = (
            self._effects[region] * math.sqrt(1 - offer.remedy.leaves**2)
            for region, offer in offers.items()
        )
        return math.hypot(*removed) / total if total else 0.0

    def _improved(
        self, offers: dict[Region, _Offer], outcome: Outcome
    ) -> Iterator[tuple[Region, _Success]]:
        """Yield the regions whose remedies took their share of the error away, if not all of it."""
        share = self._share(offers)
        left = self._trial.left_by(_changes(list(offers.values())), share)
        if not is_lower(self._trial.before, outcome.after, left):
            if not is_lower(self._trial.before, outcome.after, _HELPS):
                self._unhelpful.update(map(id, offers.values()))
            return
        if success := self._confirm(list(offers.values()), outcome, share):
            for region in offers:
                if outcome.after.relative_rms * _VISIBLE_SHARE <= self._effects[region]:
                    yield region, success

    def _run(self, offers: list[_Offer]) -> Outcome | None:
        """Run remedies on every sample. One that raises stands as unchecked advice."""
        return attempt(lambda: self._trial.run(_changes(offers)))

    def _confirm(self, offers: list[_Offer], outcome: Outcome, share: float) -> _Success | None:
        return attempt(lambda: self._on_other_inputs(offers, outcome, share))

    def _on_other_inputs(
        self, offers: list[_Offer], outcome: Outcome, share: float
    ) -> _Success | None:
        """Say what the outputs did, unless the remedies do not hold on other inputs."""
        changes = _changes(offers)
        differing = self._trial.left_differing(changes, outcome, share)
        reservation = None if differing is None else self._trial.confirm(changes, outcome, share)
        if differing is None or reservation is None:
            self._refuted.update(map(id, offers))
            return None
        words = _result(self._trial, outcome, self._where, differing)
        if self._with_tf32:  # the search ran without it, and the user's own side does not
            (after,), _ = rerun([self._with_tf32], changes)
            is_worse = after.relative_rms > 2 * self._with_tf32.agreement.relative_rms
            if is_worse or after.error == math.inf:
                return None
            words += f", without TF32. With it, their relative error is {after.error:.0e}"
        return _Success(f"{words}.{reservation}", outcome, differing)


def _as_fix(successes: list[tuple[_Offer, _Success]]) -> Fix:
    """Join the remedies that worked for one finding. The last patch among them is its model."""
    said, model = list[str](), None
    for offer, success in successes:
        patched = success.outcome.models[offer.side] if offer.remedy.patch else None
        which = "use the patched model, to " if patched and said else ""
        said.append(f"{which}{offer.remedy.description}; {success.words}")
        model = patched or model
    return Fix(" Or ".join(said), model is not None, model)


def _which_samples(tried: int, total: int) -> str:
    if tried < total:
        return f" in {tried} of the {total} samples"
    return " in every sample" if total > 1 else ""


def _with_the_others(offers: list[_Offer]) -> str:
    if len({each.remedy.gist or each.remedy.description for each in offers}) == 1:
        return f"done in all {len(offers)} places, "
    return "with the other suspects' fixes too, "


def _changes(offers: list[_Offer]) -> Changes:
    first, second = ([each.remedy for each in offers if each.side == at] for at in (0, 1))
    return first, second


def _result(trial: FixTrial, outcome: Outcome, where: str, differing: set[int]) -> str:
    before, after, everyone = trial.before, outcome.after, [outcome.after, *outcome.others]
    if trial.is_gone(after) and differing:
        others = counted(len(differing), "other sample")
        return f"the outputs then agree for this sample, and for other reasons not for {others}"
    if all(each.agrees for each in everyone) and any(e.needs_users_tolerance for e in everyone):
        limit = "tolerance" if after.acceptance.has_tolerance else "target"
        return f"the outputs then agree within your {limit}{where}"
    if all(map(trial.is_gone, everyone)):
        if not any(each.error for each in everyone):
            return f"the outputs then agree exactly{where}"
        gap = max(seen.worst for each in everyone for seen in each.differences)
        return f"the outputs then agree{where} (largest gap {gap:.1g})"
    if trial.is_gone(after):
        return "the outputs then agree for this sample, and differ less for the others"
    change = (
        f"goes from {before.relative_rms:.1e} to"
        if before.error < math.inf
        else "is finite again, at"
    )
    is_near = after.is_within_rounding(trial.tolerance)
    agreed = "so they nearly agree" if is_near else "so they still differ"
    return f"the rms error of the outputs then {change} {after.relative_rms:.1e}, {agreed}"
