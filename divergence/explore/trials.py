"""Runs made-up inputs on both sides, and sorts them by how far the outputs are apart."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import TypeVar

import numpy as np

from divergence import budgets
from divergence.comparison.agreement import Agreement
from divergence.comparison.pairing.binding import Binding
from divergence.comparison.pairing.masks import Where, read_where
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.screen import Screen
from divergence.comparison.variants import Variant
from divergence.explore.example import Example
from divergence.explore.guard import Guard
from divergence.explore.making import MadeUp, Maker
from divergence.explore.padding import all_of, padded_like, real_elements
from divergence.explore.recipe import Recipe
from divergence.numerics.compare import errors
from divergence.numerics.dtypes import Array, is_float
from divergence.numerics.tolerances import tolerance_of
from divergence.numerics.values import arrays
from divergence.program.decisions import Watched
from divergence.progress import log, tracker
from divergence.safety import describe_error, is_users_error

_T = TypeVar("_T")
_LIKE_THE_USERS = 4  # times the accepted error on the user's own sample
_FIXED_BY_SESSION = "Got invalid dimensions"  # as with an override of a dynamic axis


class Outcome(Enum):
    REFUSED = "the input does not count"
    AGREES = "the outputs agree"
    SLIGHT = "rounding could add up to the difference"
    CLEAR = "the outputs plainly differ"


@dataclass(frozen=True)
class Trial:
    """The outcome of one recipe.

    `error` is the outputs' relative rms error; it is infinite if their shapes differ.
    """

    recipe: Recipe
    outcome: Outcome
    error: float = 0.0
    has_raised: bool = False
    reads_padding: bool = False  # every output element that differs depends on padding

    @property
    def is_unfair(self) -> bool:
        """Whether correct sides may differ on this input.

        Then the difference is a fault only if a value was frozen, or the candidate raised.
        """
        return self.reads_padding or not self.recipe.is_finite

    @property
    def differs(self) -> bool:
        return self.outcome in (Outcome.SLIGHT, Outcome.CLEAR)


@dataclass(frozen=True)
class _Begun:
    """An input that the first side has run, and the second has yet to."""

    recipe: Recipe
    made: MadeUp
    binding: Binding
    first: Variant


class Trials:
    """Runs each recipe once, with TF32 off, whose rounding would hide a slight fault."""

    def __init__(
        self, screen: Screen, example: Example, maker: Maker, where: Where, *, has_sizes: bool
    ) -> None:
        self._screen, self._example, self._maker, self._where = screen, example, maker, where
        self._done = {Recipe(): Trial(Recipe(), Outcome.AGREES)}
        own = example.run.exact
        self._own = dict(zip(own.reference.names, own.agreement.differences, strict=True))
        results = own.reference.by_name
        self._never_finite = {name for name in self._own if not _is_finite(results.get(name))}
        # A module goes first, since it checks its input best.
        self._first = int(example.run.reference.is_graph and not example.run.candidate.is_graph)
        self._has_sizes = has_sizes
        self._watched: dict[tuple[int, Recipe], Watched | None] = {}
        self._guards: dict[int, Guard] = {}
        self.candidate_refuses: dict[Recipe, str] = {}  # errors that only a candidate module raised
        self.worst: tuple[Trial, SampleRun] | None = None

    @property
    def made_up(self) -> list[Trial]:
        """Every trial in its order, less the example itself."""
        return list(self._done.values())[1:]

    @property
    def counted(self) -> list[Trial]:
        return [each for each in self.made_up if each.outcome is not Outcome.REFUSED]

    def run(self, recipe: Recipe) -> Trial:
        self.run_all([recipe])
        return self._done.get(recipe, self._done[Recipe()])

    def run_all(self, recipes: Iterable[Recipe]) -> None:
        """Run each new recipe on both sides.

        A device holds one whole model at a time, so sides that share one take turns, in rounds.
        """
        held: list[_Begun] = []
        for recipe in recipes:
            if recipe not in self._done and not self._repeats_the_example(recipe):
                if begun := _unless_refused(partial(self._begin, recipe, exact=True)):
                    held.append(begun)
                else:
                    self._done[recipe] = Trial(recipe, Outcome.REFUSED)
            is_full = sum(each.first.nbytes for each in held) > budgets.ROUND_BYTES
            if is_full or not self._screen.shares_device:
                self._finish(held)
        self._finish(held)

    def is_taken(self, recipe: Recipe) -> bool:
        """Tell whether the model takes an input, by running one side."""
        return _unless_refused(partial(self._begin, recipe, exact=True)) is not None

    def as_the_user_would(self, recipe: Recipe) -> SampleRun | None:
        """Run an input with the user's own settings, TF32 included, to be diagnosed."""
        begun = _unless_refused(partial(self._begin, recipe, exact=False))
        run = _unless_refused(partial(self._compare, begun, exact=False)) if begun else None
        return run and self._screen.completed(run)

    def watch_example(self) -> dict[int, Watched]:
        """Watch each side that is a module. Of two that run the same code, one is enough."""
        found: dict[int, Watched] = {}
        for at, side in enumerate(self._example.run.variants):
            seen = None if side.is_graph else self.watch(at, Recipe())
            if seen and all(seen.decisions.keys() != it.decisions.keys() for it in found.values()):
                found[at] = seen
        return found

    def watch(self, at: int, recipe: Recipe) -> Watched | None:
        """Return what the module at that position decides on an input, unless it refuses it."""
        if (at, recipe) not in self._watched:
            self._watched[at, recipe] = _unless_refused(partial(self._watch, at, recipe))
        return self._watched[at, recipe]

    def _watch(self, at: int, recipe: Recipe) -> Watched:
        from divergence.pytorch.decisions.watch import watch

        side, binding = self._example.run.variants[at], self._bind(self._maker.make(recipe))
        assert not side.is_graph
        example = None if recipe == Recipe() else self.watch(at, Recipe())
        return watch(side.module, binding.given[at], example, sizes=self._has_sizes)

    def _bind(self, made: MadeUp) -> Binding:
        return self._screen.bind(self._example.sample(made.changed))

    def _repeats_the_example(self, recipe: Recipe) -> bool:
        """Tell whether a recipe changes nothing, as when it unpads a mask without padding."""
        if recipe.sizes:
            return False
        made, own = self._maker.make(recipe).changed, self._example.arrays
        return all(np.array_equal(value, own[name]) for name, value in made.items())

    def _begin(self, recipe: Recipe, *, exact: bool) -> _Begun | None:
        binding = self._bind(made := self._maker.make(recipe))
        first = self._run_side(self._first, binding, exact)
        return None if first.raised else _Begun(recipe, made, binding, first)

    def _run_side(self, at: int, binding: Binding, exact: bool) -> Variant:
        if at not in self._guards:
            side = self._example.run.variants[at]
            watched = None if side.is_graph else self.watch(at, Recipe())
            self._guards[at] = Guard(side, watched, is_first=at == self._first)
        self._guards[at].check(binding.given[at])
        return self._screen.run_side(at, binding, exact=exact)

    def _finish(self, held: list[_Begun]) -> None:
        while held:
            begun = held.pop(0)
            run = _unless_refused(partial(self._compare, begun, exact=True))
            trial = self._judge(begun, run) if run else Trial(begun.recipe, Outcome.REFUSED)
            if run and trial.outcome is Outcome.CLEAR and begun.recipe.padding == "left":
                reads_padding = _unless_refused(partial(self._only_padding_differs, begun, run))
                trial = replace(trial, reads_padding=bool(reads_padding))
            log.debug("%s: %s", begun.recipe, trial.outcome.value)
            self._done[begun.recipe] = trial
            is_worst = self.worst is None or trial.error > self.worst[0].error
            if run and trial.outcome is Outcome.CLEAR and is_worst:
                self.worst = trial, run

    def _compare(self, begun: _Begun, *, exact: bool) -> SampleRun | None:
        """Run the second side, and compare. Return None if the input does not count.

        A module declares no sizes, so it is no fault if it raises.
        """
        where, made = self._where, begun.made
        given = self._example.as_the_user_has_it(made.changed) if callable(where) else None
        masks = read_where(where, given)
        try:
            second = self._run_side(1 - self._first, begun.binding, exact)
        except Exception as error:
            if is_users_error(error):
                self.candidate_refuses[begun.recipe] = describe_error(error)
            raise
        reference, candidate = (second, begun.first) if self._first else (begun.first, second)
        if reference.raised:
            return None
        if candidate.failure and not _should_take_it(reference, candidate.failure.message):
            return None
        run = self._screen.compare_made_up(begun.binding, reference, candidate, masks)
        run = _judging_only(run, [real_elements(each, made.kept) for each in run.reference.outputs])
        outputs = run.reference.outputs
        for at, name in enumerate(run.reference.names):
            counted = run.acceptance.counted(at, outputs[at])
            if name not in self._never_finite and not _is_finite(counted):
                return None
        return None if run.agreement.is_blank else run

    def _only_padding_differs(self, begun: _Begun, run: SampleRun) -> bool:
        """Tell whether every output element that differs depends on the padded positions.

        For example, a result that is read at the first position does under left padding.
        """
        binding = self._bind(self._maker.with_other_padding(begun.made))
        results, masks = self._run_side(0, binding, exact=True).by_name, list[Array | None]()
        for name, value in zip(run.reference.names, run.reference.outputs, strict=True):
            is_alike = is_float(value) and getattr(results.get(name), "shape", None) == value.shape
            masks.append(errors(value, results[name]) <= tolerance_of(value) if is_alike else None)
        return not self._judge(begun, _judging_only(run, masks)).differs

    def _judge(self, begun: _Begun, run: SampleRun) -> Trial:
        recipe, agreement, open_errors = begun.recipe, run.agreement, []
        expected, actual = run.reference.outputs, run.candidate.outputs
        if any(each.kind == "shape" for each in agreement.differences):
            actual = list(map(partial(padded_like, kept=begun.made.kept), expected, actual))
            agreement = Agreement(expected, actual, run.acceptance)
        for at, seen in enumerate(agreement.differences):
            own = self._own.get(run.reference.names[at])
            is_like_the_users = (
                own is not None
                and seen.kind == "values"
                and seen.error <= _LIKE_THE_USERS * own.error
                and seen.relative_rms <= _LIKE_THE_USERS * own.relative_rms
            )
            is_rounding = seen.error <= 2 * tolerance_of(expected[at])
            if not (agreement.accepted[at] or is_like_the_users or is_rounding):
                open_errors.append(seen.relative_rms)
        if not open_errors:
            return Trial(recipe, Outcome.AGREES)
        if run.acceptance.given:
            agreement = Agreement(expected, actual, run.acceptance.default)
        is_slight = agreement.is_within_rounding(as_a_whole=True)
        outcome = Outcome.SLIGHT if is_slight else Outcome.CLEAR
        return Trial(recipe, outcome, max(open_errors), run.candidate.raised)


def _unless_refused(run: Callable[[], _T]) -> _T | None:
    """Return what `run` gives, or None if it raises, even for lack of memory.

    The user did not choose this input, so its errors are not theirs to see.
    """
    tracker().check_time()
    try:
        return run()
    except Exception:
        log.debug("a made-up input was refused", exc_info=True)
        return None


def _should_take_it(reference: Variant, message: str) -> bool:
    """Tell whether a candidate graph that raised should have accepted the input.

    A device may let a wrong index pass, so a reference graph there is checked on the CPU too.
    """
    if _FIXED_BY_SESSION in message:
        return False
    if not reference.is_graph or reference.is_on_cpu:
        return True
    on_cpu = reference.backend.switched("plain cpu")
    return on_cpu is None or not reference.varied(backend=on_cpu).raised


def _is_finite(value: object) -> bool:
    return all(np.isfinite(each).all() for each in arrays(value) if is_float(each))


def _judging_only(run: SampleRun, masks: Sequence[Array | None]) -> SampleRun:
    """Compare a run again, with these masks applied on top of its own."""
    merged = dict(run.acceptance.masks)
    for at, (mask, output) in enumerate(zip(masks, run.reference.outputs, strict=True)):
        if mask is not None and not mask.all():
            merged[at] = all_of([mask, merged.get(at, mask)], output.shape)
    if all(mask is None for mask in masks):
        return run
    acceptance = replace(run.acceptance, masks=merged)
    return replace(
        run, agreement=Agreement(run.reference.outputs, run.candidate.outputs, acceptance)
    )
