"""Diagnoses the made-up inputs on which the sides differ, and tells which show a fault."""

import math
from dataclasses import replace

from divergence import budgets
from divergence.assemble.report import assemble
from divergence.comparison.end_to_end import EndToEnd
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.screen import Screen
from divergence.comparison.stages import narrowness
from divergence.explore import words
from divergence.explore.branches import turned_branch
from divergence.explore.dimensions import Dimensions
from divergence.explore.recipe import Recipe
from divergence.explore.shrinking import Failing, Shrinker
from divergence.explore.trials import Outcome, Trial, Trials
from divergence.inquiry import inquire_about
from divergence.program.decisions import Decision
from divergence.progress import tracker
from divergence.report.report import Report

# Causes that a made-up input provokes even in a correct model. Repeated values give ties and equal
# indices.
_HARMLESS = ("tie", "amplified", "precision", "unspecified", "nondeterministic")
_OTHER_OPS = ("missing-op", "extra-op")


class Examiner:
    """Diagnoses the trials that differ, and sets the harmless ones aside.

    `users` are the runs of the user's own samples. `notes` gains one for each harmless difference.
    """

    def __init__(
        self,
        screen: Screen,
        users: EndToEnd,
        trials: Trials,
        dimensions: Dimensions,
        notes: list[str],
    ) -> None:
        self._screen, self._users, self._trials, self._dimensions = (
            screen,
            users,
            trials,
            dimensions,
        )
        self.notes = list(notes)
        self._harmless: set[Recipe] = set()
        # Where the user accepts a loss of precision, any input differs somewhat.
        is_narrower = len(set(map(narrowness, users.worst.variants))) > 1
        self._is_lossy = is_narrower or screen.acceptance.target is not None

    def unexplained(self) -> list[Trial]:
        """Return the trials that differ, and are not known to be harmless.

        Clear differences come first. Among those, resized inputs come last, because resizing
        changes the values too. Then the largest error comes first.
        """

        def rank(trial: Trial) -> tuple[bool, bool, float]:
            return trial.outcome is Outcome.SLIGHT, bool(trial.recipe.sizes), -trial.error

        differing = (each for each in self._trials.made_up if each.differs)
        return sorted((each for each in differing if each.recipe not in self._harmless), key=rank)

    def first_fault(self) -> Report | None:
        """Search the inputs that differ, until one shows a fault."""
        for _ in range(budgets.HARMLESS_SEARCHES):
            if not (waiting := self.unexplained()):
                break
            if (found := self._examine(waiting[0])) is not None:
                return self._best_with(found, waiting)
            tracker().begin("Exploring other inputs")
        return None

    def without_time(self) -> Report | None:
        """Report an input that plainly differs, if the time limit came before its diagnosis."""
        if self._trials.worst is None or self._trials.worst[0].recipe in self._harmless:
            return None
        trial, run = self._trials.worst
        return self._diagnose(Failing(trial.recipe, trial.recipe), run, [])

    def _best_with(self, found: Report, waiting: list[Trial]) -> Report:
        """Return `found`, or, if its cause is unknown, a resized input's report that has one."""
        resized = [it for it in waiting if it.recipe.sizes and it.outcome is Outcome.CLEAR]
        if _cause(found) != "unknown" or waiting[0].recipe.sizes or not resized:
            return found
        other = self._examine(resized[0])
        return found if other is None or _cause(other) == "unknown" else other

    def _examine(self, trial: Trial) -> Report | None:
        """Shrink and diagnose an input that differs. Return None if it is harmless."""
        faults: list[Report] = []
        if trial.outcome is Outcome.SLIGHT or self._is_lossy or trial.is_unfair:
            faults = self._fault_as_found(trial)  # most such inputs are not worth shrinking
            if not faults:
                return None
        before = set(self.unexplained())
        for failing in Shrinker(self._trials, trial).shrunk(self._dimensions.free):
            report = self._search(failing)
            if report is not None and self._is_fault(report, self._trials.run(failing.recipe)):
                if _cause(report) == "frozen-value" or (report.first and report.first.fix):
                    return report
                faults.append(report)
            # Shrinking may have traded a fault for a tie.
            faults = faults or self._fault_as_found(trial)
            if not faults:
                self._harmless |= {each.recipe for each in set(self.unexplained()) - before}
                return None
        return max(faults, key=_how_much_it_tells)

    def _fault_as_found(self, trial: Trial) -> list[Report]:
        """Search an input without shrinking it.

        Return a list of its report if it shows a fault. Otherwise mark it harmless, and return [].
        """
        report = self._search(Failing(trial.recipe, trial.recipe))
        if report is not None and self._is_fault(report, trial):
            return [report]
        self._harmless.add(trial.recipe)
        if trial.outcome is Outcome.SLIGHT:  # and so are those that differ less
            self._harmless |= {it.recipe for it in self.unexplained() if it.error <= trial.error}
        if report is None:
            self.notes.append(words.why_it_went_unsearched(trial.recipe))
        elif report.verdict != "match":
            self.notes.append(words.why_it_is_harmless(trial.recipe, _cause(report)))
        return []

    def _is_fault(self, report: Report, trial: Trial) -> bool:
        if report.verdict == "match":
            return False
        cause = _cause(report)
        has_frozen = any(each.cause == "frozen-value" and each.impact for each in report.suspects)
        if has_frozen or cause == "frozen-value" or trial.has_raised:
            return True
        if trial.is_unfair or cause in _HARMLESS:
            return False
        if self._is_lossy:
            return cause in _OTHER_OPS
        if cause == "non-finite":
            return not trial.recipe.edits  # any model overflows once its input is large enough
        return cause != "unknown" or trial.outcome is Outcome.CLEAR

    def _search(self, failing: Failing) -> Report | None:
        controls = list(filter(None, map(self._trials.as_the_user_would, self._controls(failing))))
        run = self._trials.as_the_user_would(failing.recipe)
        return self._diagnose(failing, run, controls) if run else None

    def _controls(self, failing: Failing) -> list[Recipe]:
        """Return the made-up inputs that pass and are most like one that fails, nearest first."""
        recipe = failing.recipe
        near = [recipe.with_size(each, recipe.size_of(each) - 1) for each in failing.needs.resized]
        passing = {each.recipe for each in self._trials.counted if not each.differs}
        return [each for each in [*near, failing.control] if each in passing]

    def _diagnose(self, failing: Failing, run: SampleRun, controls: list[SampleRun]) -> Report:
        """Search a failing run, and build its report.

        The runs that agree are passed too: a fix must not break them, and causes use their sizes.
        """
        agreeing = [each for each in [*controls, *self._users.runs] if each.agreement.agrees]
        conclusion = inquire_about(self._screen, run, agreeing)
        report = assemble(conclusion, self._screen.fallback, self.notes, is_explored=True)
        users, is_frozen = len(self._users.agreements), _cause(report) == "frozen-value"
        sentences = [words.how_it_fails(failing, self._trials, users)]
        may_be_branch = is_frozen or _cause(report) in _OTHER_OPS
        has_time = not tracker().is_out_of_time
        branch = self._turned_branch(failing) if may_be_branch and has_time else None
        line = branch and branch.line
        if line and report.first and not (is_frozen and line == report.first.source):
            sentences.append(f"On it, Python takes another branch at {line}.")
        is_about_sizes = is_frozen or line or run.candidate.raised
        if failing.needs.sizes and (not is_about_sizes or self._follows_values(branch)):
            sentences.append("A size may matter only through the values that it brings.")
        position = {each.recipe: users + at for at, each in enumerate(self._trials.counted)}
        differing = tuple(sorted(position[each.recipe] for each in self.unexplained()))
        return replace(
            report,
            explored=" ".join(sentences),
            sample=position[failing.recipe],
            samples=users + len(position),
            samples_diverged=len(differing),
            diverged_at=differing,
            score=None,
        )

    def _follows_values(self, branch: Decision | None) -> bool:
        """Tell whether input values may decide which branch Python takes, or a size it reads."""
        if branch:
            return bool(branch.inputs)
        runs = self._trials.watch_example().values()
        return any(each.is_count for seen in runs for each in seen.decisions.values())

    def _turned_branch(self, failing: Failing) -> Decision | None:
        """Return the first branch that a failing and a passing input take differently."""
        watch, control = self._trials.watch, [*self._controls(failing), Recipe()][0]
        for at in self._trials.watch_example():
            if branch := turned_branch(watch(at, failing.recipe), watch(at, control)):
                return branch
        return None


def _cause(report: Report) -> str:
    return report.first.cause if report.first else "unknown"


def _how_much_it_tells(report: Report) -> tuple[bool, bool, int]:
    """Rank reports: diverged first, then with a known cause, then by the smallest input."""
    inputs = report.inputs.values() if isinstance(report.inputs, dict) else report.inputs
    size = sum(math.prod(getattr(each, "shape", ())) for each in inputs)
    return report.verdict == "diverged", _cause(report) != "unknown", -size
