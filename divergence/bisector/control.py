"""The control run: both sides untouched, on every sample. Only this shows what the user sees."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from divergence.bisector.agreement import Agreement, Tolerance
from divergence.bisector.inputs import Binding, bind
from divergence.bisector.outputs import Selection, pair_outputs
from divergence.bisector.rungs import GraphRung, ModuleRung, Rung
from divergence.bisector.trial import Trial
from divergence.errors import DivergenceError
from divergence.numerics.compare import Failure
from divergence.numerics.dtypes import is_float
from divergence.progress import tracker
from divergence.runtime.backend import Ort, Runner
from divergence.runtime.sides import Graph
from divergence.runtime.whole import detached, open_side, run_model

if TYPE_CHECKING:
    from divergence.eager.module import Module

ALL_NAN = "An output of the reference is all NaN, so agreeing on it shows little."


class Control:
    """Screens samples with one session for each side."""

    def __init__(
        self, sides: tuple[Graph | Module, Graph | Module], outputs: Selection, tolerance: Tolerance
    ) -> None:
        self._sides, self._tolerance = sides, tolerance
        self._selection = (
            outputs if outputs is None or isinstance(outputs, str | Mapping) else list(outputs)
        )
        self._runners: dict[int, Runner] = {}
        self.fallback: tuple[str, ...] = ()
        self.agreements: list[Agreement] = []

    def worst(self, samples: Iterable[Any], *, several: bool) -> Trial:
        worst = None
        tracker().begin("Running both sides")
        for index, sample in enumerate(_undisturbed(samples) if several else samples):
            trial = self._try_labelled(sample) if several else self._try(sample, several)
            trial.index = index
            self.agreements.append(trial.agreement)
            if worst is None or _badness(trial) > _badness(worst):
                worst = trial
        self._runners.clear()
        if worst is None:
            raise DivergenceError("samples= is empty. Give at least one sample.")
        return worst

    def _try(self, sample: Any, several: bool) -> Trial:
        notes: list[str] = []
        bindings = bind(*self._sides, sample, notes)
        keep = several or len(bindings) > 1
        best = self._run(bindings[0], notes, keep)
        for binding in bindings[1:]:
            if best.agreement.is_grey():
                break
            other = self._run(binding, notes, keep)
            if other.agreement.is_grey() and binding.against_names:
                best.mix_up = (
                    f"the sides agree with their inputs paired as {dict(other.links)}. Mend "
                    "input_names."
                )
                return best
            best = other if other.agreement.is_grey() else best
        if sum(not binding.against_names for binding in bindings) > 1:
            shown = ", ".join(f"{a} = {b}" for a, b in best.links[:8])
            best.notes.append(f"The inputs could be paired in several ways; used {shown}.")
        return best

    def _try_labelled(self, sample: Any) -> Trial:
        """A DataLoader yields [inputs, labels], which only trying can tell from two inputs."""
        try:
            return self._try(sample, several=True)
        except Exception as error:
            if not isinstance(sample, list | tuple) or len(sample) < 2:
                raise
            try:
                trial = self._try(tuple(sample[:-1]), several=True)
            except Exception:
                raise error from None
        trial.notes.append("The last item of each sample fits no input; it was taken as the label.")
        return trial

    def _run(self, binding: Binding, notes: list[str], keep: bool) -> Trial:
        notes = list(notes)
        if any(isinstance(side, Graph) and side.model.repeats_names for side in self._sides):
            notes.append(
                "Nodes share a name. ONNX Runtime refuses that, so a renamed copy was run."
            )
        results = [self._run_side(at, binding.given[at], keep) for at in (0, 1)]
        self._refuse_failures(results)
        pairs = pair_outputs(results[0], results[1], self._selection, notes)
        rungs: list[Rung] = []
        for at, side in enumerate(self._sides):
            names, given = [pair[at] for pair in pairs], binding.given[at]
            if isinstance(side, Graph):
                rungs.append(GraphRung(side.model, side.backend, given, names, results[at]))
            else:
                rungs.append(ModuleRung(side, given, names, results[at]))
        agreement = Agreement(rungs[0].outputs, rungs[1].outputs, self._tolerance)
        if any(_all_nan(value) for value in rungs[0].outputs):
            notes.append(ALL_NAN)
        return Trial(
            rungs[0], rungs[1], binding.links, pairs, agreement, self._tolerance, notes=notes
        )

    def _run_side(self, at: int, given: Any, keep: bool) -> dict[str, Any]:
        side = self._sides[at]
        if not isinstance(side, Graph):
            return side.run(given)
        runner = self._runners.get(at)
        if runner is None:
            runner, left = open_side(side)
            self.fallback = left or self.fallback
        if keep:  # otherwise it goes at once, so that two sessions never share the memory
            self._runners[at] = runner
        return detached(run_model(side.model, runner, given))

    def _refuse_failures(self, results: list[dict[str, Any]]) -> None:
        """One side raising is a finding. Both, or onnx.reference, leave nothing to compare."""
        failures = [
            next((v for v in each.values() if isinstance(v, Failure)), None) for each in results
        ]
        for side, failure in zip(self._sides, failures, strict=True):
            if failure and isinstance(side, Graph) and not isinstance(side.backend, Ort):
                raise DivergenceError(
                    f"{failure.message}. Compare against OnnxRuntime(model, optimize=False)."
                )
        if failures[0] and failures[1]:
            raise DivergenceError(
                f"Both sides raised: {failures[0].message} Check the inputs' shapes and values."
            )


def _all_nan(value: Any) -> bool:
    if not is_float(value) or not value.size or value.flat[0] == value.flat[0]:
        return False
    return bool(np.isnan(value).all())


def _badness(trial: Trial) -> tuple[bool, float, float]:
    return not trial.agreement.agrees, trial.agreement.error, trial.agreement.spread


def _undisturbed(samples: Iterable[Any]) -> Iterator[Any]:
    """Iterate without moving the user's random state, which a DataLoader draws its seed from."""
    guard: AbstractContextManager[None] = nullcontext()
    if "torch" in sys.modules:
        from divergence.eager.state import same_random_state

        guard = same_random_state()
    with guard:
        yield from samples
