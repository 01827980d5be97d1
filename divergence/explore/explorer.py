"""Tries made-up inputs until one shows a fault, and gives the report."""

import math
from dataclasses import replace
from functools import partial

from divergence import budgets
from divergence.assemble.report import assemble
from divergence.comparison.pairing.masks import Where
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.screen import Screen
from divergence.comparison.stages import narrowness
from divergence.explore import plan, words
from divergence.explore.branches import Branches, for_read_values, turned_line
from divergence.explore.dimensions import Dimensions
from divergence.explore.example import Example
from divergence.explore.making import Maker
from divergence.explore.recipe import Edit, Recipe
from divergence.explore.roles import find_roles
from divergence.explore.shrinking import Failing, Shrinker
from divergence.explore.trials import Outcome, Trial, Trials
from divergence.explore.values import is_constant, is_real_float
from divergence.inquiry import Conclusion, inquire_about
from divergence.program.decisions import Watched
from divergence.program.program import Source
from divergence.progress import tracker, within_time
from divergence.report.report import Report
from divergence.report.text import counted
from divergence.safety import ignoring_warnings

# What a made-up input provokes in a sound model. Repeated values give ties and equal indices.
_HARMLESS = ("tie", "amplified", "precision", "unspecified", "nondeterministic")
_RECORDED = "A recording cannot be run again, so no other input was tried."


def explore(screen: Screen, conclusion: Conclusion, where: Where, notes: list[str]) -> Report:
    """Return the report on two sides, after trying other inputs if the user's own agree."""
    if conclusion.verdict != "match":
        return assemble(conclusion, screen.fallback, notes)
    if any(each.is_graph and each.backend.recorded for each in conclusion.lead.run.variants):
        return assemble(conclusion, screen.fallback, [*notes, _RECORDED], is_explored=True)
    with ignoring_warnings():  # they would be about inputs that the user never gave
        return _Explorer(screen, conclusion, where, notes).report()


class _Explorer:
    def __init__(
        self, screen: Screen, conclusion: Conclusion, where: Where, notes: list[str]
    ) -> None:
        self._screen, self._conclusion, self._notes = screen, conclusion, list(notes)
        self._users = len(conclusion.end_to_end.agreements)
        self._example = example = Example(conclusion.end_to_end.runs)
        self._is_pinned = bool(where) and not callable(where)
        self._roles = find_roles(example.arrays)
        self._dimensions = Dimensions(example, self._roles, are_pinned=self._is_pinned)
        self._maker = Maker(example, self._roles, self._dimensions)
        self._paddings = [] if self._is_pinned else self._maker.paddings
        self._trials = Trials(screen, example, self._maker, where)
        self._watched: dict[tuple[int, Recipe], Watched | None] = {}
        self._modules: dict[int, Watched] = {}
        self._branches: list[Branches] = []
        self._harmless: set[Recipe] = set()
        self._searches = 0
        # Where the user accepts a loss of precision, any input differs somewhat.
        is_narrower = narrowness(example.run.reference) != narrowness(example.run.candidate)
        self._is_lossy = is_narrower or screen.acceptance.target is not None

    def report(self) -> Report:
        with within_time("exploring other inputs"):
            found = self._first_fault()
            return self._match() if found is None else found
        if self._trials.worst and self._trials.worst[0].recipe not in self._harmless:
            trial, run = self._trials.worst
            return self._diagnose(Failing(trial.recipe, trial.recipe), run, [])
        return self._match()

    def _first_fault(self) -> Report | None:
        tracker().begin("Exploring other inputs")
        plan.join_what_goes_together(self._dimensions, self._trials.is_taken)
        dimensions, paddings, arrays = self._dimensions.free, self._paddings, self._example.arrays
        if self._is_pinned:  # the mask was made for these tokens and lengths
            arrays = {name: value for name, value in arrays.items() if is_real_float(value)}
        self._modules = self._watch_example()
        largest = [self._example.run.nbytes, *(each.largest for each in self._modules.values())]
        room, start = plan.Room(max(largest)), Recipe()
        if dimensions or paddings:
            start = replace(plan.starting_point(dimensions, room), edits=self._for_blank_data())
        recipes = plan.recipes(start, dimensions, paddings, room)
        for seen in self._modules.values():
            recipes += map(start.with_edit, for_read_values(seen, arrays, self._roles))
        self._trials.run_all(recipes)
        if (found := self._settle()) is not None:
            return found
        for at in self._modules:
            watch = partial(self._watch, at)
            self._branches.append(Branches(watch, arrays, self._roles, dimensions, paddings, room))
            self._trials.run_all(self._branches[-1].recipes(start))
        return self._settle()

    def _watch_example(self) -> dict[int, Watched]:
        """Watch each side that is a module. Of two that run the same code, one is enough."""
        found: dict[int, Watched] = {}
        for at, side in enumerate(self._example.run.variants):
            seen = None if side.is_graph else self._watch(at, Recipe())
            if seen and all(seen.decisions.keys() != it.decisions.keys() for it in found.values()):
                found[at] = seen
        return found

    def _watch(self, at: int, recipe: Recipe) -> Watched | None:
        if (at, recipe) not in self._watched:
            seen = self._trials.watch(at, recipe, sizes=bool(self._dimensions.free))
            self._watched[at, recipe] = seen
        return self._watched[at, recipe]

    def _for_blank_data(self) -> tuple[Edit, ...]:
        """Give values to an example of zeros or ones, on which most faults do not show."""
        data = {
            n: v for n, v in self._example.arrays.items() if n not in self._roles and v.ndim > 1
        }
        if not all(map(is_constant, data.values())):
            return ()
        return tuple(Edit(n, "draw") for n, v in data.items() if is_real_float(v) and v.size)

    def _unexplained(self) -> list[Trial]:
        """Return the trials that differ, and are not known to be harmless.

        The worst is first, but other sizes come after the rest: they bring other values too.
        """
        trials = [each for each in self._trials.made_up if each.differs]
        trials = [each for each in trials if each.recipe not in self._harmless]
        return sorted(
            trials,
            key=lambda each: (each.outcome is Outcome.SLIGHT, bool(each.recipe.sizes), -each.error),
        )

    def _settle(self) -> Report | None:
        """Search the inputs that differ, until one shows a fault."""
        limit = self._searches + budgets.HARMLESS_SEARCHES
        while self._searches < limit and (waiting := self._unexplained()):
            self._searches += 1
            if (found := self._examine(waiting[0])) is not None:
                return self._best_with(found, waiting)
            tracker().begin("Exploring other inputs")
        return None

    def _best_with(self, found: Report, waiting: list[Trial]) -> Report:
        """If other values showed a fault and not its cause, see whether other sizes show that."""
        resized = [it for it in waiting if it.recipe.sizes and it.outcome is Outcome.CLEAR]
        if _has_cause(found) or waiting[0].recipe.sizes or not resized:
            return found
        other = self._examine(resized[0])
        return other if other is not None and _has_cause(other) else found

    def _examine(self, trial: Trial) -> Report | None:
        """Diagnose an input, as small as its diagnosis allows. Return None if it is harmless."""
        faults: list[Report] = []
        is_likely_harmless = trial.outcome is Outcome.SLIGHT or self._is_lossy or trial.is_unfair
        if is_likely_harmless and not self._holds_as_found(trial, faults):
            return None
        before = set(self._unexplained())
        for failing in Shrinker(self._trials, trial).shrunk(self._dimensions.free):
            report = self._search(failing)
            if report is not None and self._is_fault(report, self._trials.run(failing.recipe)):
                if _is_explained(report):
                    return report
                faults.append(report)
            # Shrinking may have traded a fault for a tie.
            elif not faults and not self._holds_as_found(trial, faults):
                self._harmless |= {each.recipe for each in set(self._unexplained()) - before}
                return None
        return max(faults, key=_how_much_it_tells)

    def _holds_as_found(self, trial: Trial, faults: list[Report]) -> bool:
        """Search an input as it is. Add its report to `faults`, or note that it is harmless."""
        report = self._search(Failing(trial.recipe, trial.recipe))
        if report is not None and self._is_fault(report, trial):
            faults.append(report)
            return True
        self._excuse(trial, report)
        return False

    def _is_fault(self, report: Report, trial: Trial) -> bool:
        if report.verdict == "match":
            return False
        cause = report.first.cause if report.first else "unknown"
        has_frozen = any(each.cause == "frozen-value" and each.impact for each in report.suspects)
        if has_frozen or cause == "frozen-value" or trial.has_raised:
            return True
        if trial.is_unfair or cause in _HARMLESS:
            return False
        if self._is_lossy:
            return cause in ("missing-op", "extra-op")
        if cause == "non-finite":
            return not trial.recipe.edits  # any model overflows once its input is large enough
        return cause != "unknown" or trial.outcome is Outcome.CLEAR

    def _excuse(self, trial: Trial, report: Report | None) -> None:
        """Note that a difference is no fault. If it is slight, neither are the slighter ones."""
        self._harmless.add(trial.recipe)
        if trial.outcome is Outcome.SLIGHT:
            self._harmless |= {
                each.recipe for each in self._unexplained() if each.error <= trial.error
            }
        if report is not None and report.verdict != "match":
            cause = report.first.cause if report.first else "unknown"
            self._notes.append(
                f"The sides differ on a made-up input with {words.changes(trial.recipe)} (cause: "
                f"{cause}). Such an input can do that to a sound model, so it does not count."
            )

    def _search(self, failing: Failing) -> Report | None:
        controls = filter(None, map(self._trials.as_the_user_would, self._controls(failing)))
        run = self._trials.as_the_user_would(failing.recipe)
        return self._diagnose(failing, run, list(controls)) if run else None

    def _controls(self, failing: Failing) -> list[Recipe]:
        """Return the made-up inputs that pass and are most like one that fails, nearest first."""
        recipe = failing.recipe
        near = [recipe.with_size(each, recipe.size_of(each) - 1) for each in failing.needs.resized]
        trials = filter(None, map(self._trials.known, [*near, failing.control]))
        return [
            it.recipe for it in trials if it.outcome is Outcome.AGREES and it.recipe != Recipe()
        ]

    def _turning_line(self, failing: Failing) -> Source | None:
        """Return where Python parts ways for an input that fails and one that passes."""
        control = [*self._controls(failing), Recipe()][0]
        for at in self._modules:
            if line := turned_line(self._watch(at, failing.recipe), self._watch(at, control)):
                return line
        return None

    def _diagnose(self, failing: Failing, run: SampleRun, controls: list[SampleRun]) -> Report:
        """A fix must also keep right the inputs that were, and a cause looks at their sizes."""
        others = [*controls, self._example.run, *self._conclusion.end_to_end.runs]
        agreeing = [each for each in dict.fromkeys(others) if each.agreement.agrees]
        conclusion = inquire_about(self._screen, run, agreeing)
        report = assemble(conclusion, self._screen.fallback, self._notes, is_explored=True)
        tried = [each for each in self._trials.made_up if each.outcome is not Outcome.REFUSED]
        position = {each.recipe: self._users + at for at, each in enumerate(tried)}
        differing = tuple(sorted(position[each.recipe] for each in self._unexplained()))
        is_frozen = report.first is not None and report.first.cause == "frozen-value"
        line = self._turning_line(failing) if is_frozen and not tracker().is_out_of_time else None
        is_named = report.first is not None and report.first.source == line
        explored = words.how_it_fails(
            failing, self._trials, self._users, None if is_named else line
        )
        if failing.needs.sizes and not (is_frozen or run.candidate.raised):
            explored += " A size may matter only through the values that it brings."
        return replace(
            report,
            explored=explored,
            sample=position[failing.recipe],
            samples=self._users + len(tried),
            samples_diverged=len(differing),
            diverged_at=differing,
            score=None,
        )

    def _match(self) -> Report:
        self._screen.release()
        trials, dimensions, unsearched = (
            self._trials.made_up,
            self._dimensions.free,
            self._unexplained(),
        )
        tried = [each for each in trials if each.outcome is not Outcome.REFUSED]
        notes = list(self._notes)
        if not tracker().not_reached:
            declared = dimensions if self._example.has_graph else []
            notes += words.what_it_missed(trials, declared, self._branches)
        if self._is_pinned:
            notes.append("A fixed where= pins the sizes and the padding. A function would not.")
        report = assemble(self._conclusion, self._screen.fallback, notes, is_explored=True)
        caveats = report.caveats
        if unsearched:
            caveats += (
                f"{counted(len(unsearched), 'made-up input')} with other outputs went unsearched",
            )
        agreeing = [each for each in tried if not each.differs]
        explored = words.what_it_covered(agreeing, dimensions, self._branches)
        if not (trials or self._is_pinned or tracker().not_reached):
            explored = "Exploring found no dynamic axis, mask or branch that it could vary."
        return replace(report, explored=explored, samples=self._users + len(tried), caveats=caveats)


def _is_explained(report: Report) -> bool:
    first = report.first
    return first is not None and (first.cause == "frozen-value" or first.fix is not None)


def _has_cause(report: Report) -> bool:
    return report.first is not None and report.first.cause != "unknown"


def _how_much_it_tells(report: Report) -> tuple[bool, bool, int]:
    """Of reports that tell as much, the one with the smallest input is the best."""
    inputs = report.inputs.values() if isinstance(report.inputs, dict) else report.inputs
    size = sum(math.prod(getattr(each, "shape", ())) for each in inputs)
    return report.verdict == "diverged", _has_cause(report), -size
