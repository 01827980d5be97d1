"""Tries made-up inputs until one shows a fault, and gives the report."""

from dataclasses import replace
from functools import partial

from divergence.assemble.report import assemble
from divergence.comparison.pairing.masks import Where
from divergence.comparison.screen import Screen
from divergence.dialect import either
from divergence.explore import plan, words
from divergence.explore.branches import Branches, for_read_values
from divergence.explore.dimensions import Dimensions
from divergence.explore.examiner import Examiner
from divergence.explore.example import Example
from divergence.explore.making import Maker
from divergence.explore.recipe import Edit, Recipe
from divergence.explore.roles import find_roles
from divergence.explore.trials import Trials
from divergence.explore.values import is_constant, is_real_float
from divergence.inquiry import Conclusion
from divergence.progress import tracker, within_time
from divergence.report.report import Report
from divergence.report.text import counted
from divergence.safety import ignoring_warnings

_RECORDED = "A recording cannot be run again, so no other input was tried."
_UNWATCHED = "A module raised while it was watched, so its branches were not explored."
_NOTHING = "Exploring found no dynamic axis, mask or branch that it could vary."


def explore(screen: Screen, conclusion: Conclusion, where: Where, notes: list[str]) -> Report:
    """Return the report on two sides, after trying other inputs if the user's own agree."""
    if conclusion.verdict != "match":
        return assemble(conclusion, screen.fallback, notes)
    if conclusion.lead.run.has_recording:
        return assemble(conclusion, screen.fallback, [*notes, _RECORDED], is_explored=True)
    with ignoring_warnings():  # they would be about inputs that the user never gave
        return _Explorer(screen, conclusion, where, notes).report()


class _Explorer:
    def __init__(
        self, screen: Screen, conclusion: Conclusion, where: Where, notes: list[str]
    ) -> None:
        self._screen, self._conclusion = screen, conclusion
        self._example = example = Example(conclusion.end_to_end.runs)
        if not callable(where) and not example.run.acceptance.masks:
            where = None  # a mask of ones leaves nothing out, so it pins nothing
        self._is_pinned = bool(where) and not callable(where)
        self._roles = find_roles(example.arrays)
        self._dimensions = Dimensions(example, self._roles, are_pinned=self._is_pinned)
        maker = Maker(example, self._roles, self._dimensions)
        self._paddings = [] if self._is_pinned else maker.paddings
        self._trials = Trials(screen, example, maker, where, has_sizes=bool(self._dimensions.free))
        self._examiner = Examiner(
            screen, conclusion.end_to_end, self._trials, self._dimensions, notes
        )
        self._branches: list[Branches] = []

    def report(self) -> Report:
        with within_time("exploring other inputs"):
            found = self._first_fault()
            return self._match() if found is None else found
        found = self._examiner.without_time()
        return self._match() if found is None else found

    def _first_fault(self) -> Report | None:
        """Try the standard sizes and paddings first, and then inputs that flip each branch."""
        tracker().begin("Exploring other inputs")
        plan.join_what_goes_together(self._dimensions, self._trials.is_taken)
        dimensions, paddings, arrays = self._dimensions.free, self._paddings, self._example.arrays
        if self._is_pinned:  # the mask was made for these tokens and lengths
            arrays = {name: value for name, value in arrays.items() if is_real_float(value)}
        modules = self._trials.watch_example()
        modules_at = [at for at, it in enumerate(self._example.run.variants) if not it.is_graph]
        if any(self._trials.watch(at, Recipe()) is None for at in modules_at):
            self._examiner.notes.append(_UNWATCHED)
        largest = [self._example.run.nbytes, *(each.largest for each in modules.values())]
        room, start = plan.Room(max(largest)), Recipe()
        if dimensions or paddings:
            start = plan.starting_point(dimensions, room, self._trials.is_taken)
            start = replace(start, edits=self._for_blank_data())
        recipes = plan.recipes(start, dimensions, paddings, room)
        for seen in modules.values():
            recipes += map(start.with_edit, for_read_values(seen, arrays, self._roles))
        self._trials.run_all(recipes)
        if (found := self._examiner.first_fault()) is not None:
            return found
        for at in modules:
            watch = partial(self._trials.watch, at)
            self._branches.append(Branches(watch, arrays, self._roles, dimensions, paddings, room))
            self._trials.run_all(self._branches[-1].recipes(start))
        return self._examiner.first_fault()

    def _for_blank_data(self) -> tuple[Edit, ...]:
        """Return edits that randomise a constant example, on which most faults do not show."""
        arrays = self._example.arrays
        data = [name for name in arrays if name not in self._roles and arrays[name].ndim > 1]
        if not all(is_constant(arrays[name]) for name in data):
            return ()
        return tuple(Edit(name, "draw") for name in data if is_real_float(arrays[name]))

    def _match(self) -> Report:
        self._screen.release()
        trials, dimensions, is_cut_short = (
            self._trials,
            self._dimensions.free,
            tracker().not_reached,
        )
        notes = list(self._examiner.notes)
        if self._is_pinned:
            how = either("pass a function as where=", "give --where an input's name")
            notes.append(f"A fixed mask pins the sizes and the padding. To vary them, {how}.")
        if not is_cut_short:
            declared = dimensions if self._example.has_graph else []
            notes += words.what_it_missed(trials.counted, declared, self._branches)
        if trials.candidate_refuses:
            notes.append(words.what_only_the_candidate_refused(trials.candidate_refuses))
        report = assemble(self._conclusion, self._screen.fallback, notes, is_explored=True)
        if self._is_pinned and self._has_sizes_or_padding():
            caveat = "a fixed mask kept other sizes and padding from being tried"
            report = replace(report, caveats=(*report.caveats, caveat))
        if unsearched := len(self._examiner.unexplained()):
            caveat = f"{counted(unsearched, 'made-up input')} with other outputs went unsearched"
            report = replace(report, caveats=(*report.caveats, caveat))
        agreeing = [each for each in trials.counted if not each.differs]
        explored = words.what_it_covered(agreeing, dimensions, self._branches)
        if not (trials.made_up or self._is_pinned or is_cut_short):
            explored = _NOTHING
        return replace(report, explored=explored, samples=report.samples + len(trials.counted))

    def _has_sizes_or_padding(self) -> bool:
        """Tell whether there would be any to vary, without a fixed mask."""
        dimensions = Dimensions(self._example, self._roles, are_pinned=False)
        return bool(dimensions.free or Maker(self._example, self._roles, dimensions).paddings)
