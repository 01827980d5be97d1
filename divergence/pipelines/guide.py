"""Runs the candidate again, and puts it right at every call.

An input that differs is replaced by the reference's, and the program gets the reference's outputs
back. No difference is then inherited from an earlier call: each that shows is a new one.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from divergence import budgets
from divergence.comparison.pairing import hugging_face
from divergence.numerics.dtypes import Array, is_float
from divergence.pipelines.calls import Call, Run
from divergence.pipelines.links import is_reshaped
from divergence.pipelines.pair import Pair
from divergence.pipelines.pairing import Family, Pairing, families_of
from divergence.pipelines.run import Program, Steering
from divergence.pipelines.wanted import Wanted, can_take, differing_inputs, wanted_inputs
from divergence.safety import attempt
from divergence.watching.call import Arrays, Donor
from divergence.watching.sessions import run_session


@dataclass(eq=False)
class Step:
    """One pair of a guided run. With `is_substituted`, its outputs are for the wanted inputs."""

    pair: Pair
    may_guess: bool
    differing: list[str] = field(default_factory=list)
    guessed: set[str] = field(default_factory=set)
    is_substituted: bool = False

    def wanted(self) -> Wanted:
        return wanted_inputs(self.pair, may_guess=self.may_guess)

    def changes(self, but: Collection[str] = ()) -> dict[str, Array]:
        """Return the inputs that the call was given in place of its own, `but` for some."""
        values = self.wanted().values if self.is_substituted else {}
        return {name: values[name] for name in self.differing if name in values and name not in but}

    def sample(self, changes: Arrays) -> Any:
        """Return the candidate's call with those changes, as a sample."""
        call = self.pair.candidate
        if call.arguments is None:
            return {
                name: np.array(each, order="C") for name, each in {**call.inputs, **changes}.items()
            }
        return call.arguments.changed(call.inputs, changes, _donor(self.pair))

    def replay(self, changes: Arrays) -> dict[str, Array] | None:
        """Return the candidate model's outputs with those changes, or None if it raises."""
        call = self.pair.candidate
        if saved := call.arguments:
            return attempt(lambda: saved.run(self.sample(changes)))
        return attempt(lambda: run_session(call.model.target, {**call.inputs, **changes}))


@dataclass(frozen=True)
class Guided:
    run: Run
    pairing: Pairing
    steps: list[Step]


class Guide(Steering):
    """The `spared` calls of the reference have partners that agree as they are.

    The models in `keeps_own` give the program their own outputs.
    """

    def __init__(
        self,
        pairing: Pairing,
        spared: Collection[Call],
        may_guess: bool,
        keeps_own: Collection[Hashable],
    ) -> None:
        self.pairing, self.steps = pairing, dict[Call, Step]()
        self._spared, self._may_guess, self._keeps_own = spared, may_guess, keeps_own

    def inputs_for(self, call: Call) -> tuple[Arrays, Donor | None]:
        pair = self.pairing.add(call)
        if pair is None:
            return {}, None
        step = self.steps[call] = Step(pair, self._may_guess)
        if pair.reference in self._spared:
            return {}, None
        wanted = step.wanted()
        step.differing = differing_inputs(pair, wanted)
        step.guessed = wanted.guessed.intersection(step.differing)
        changes = {name: wanted.values[name] for name in step.differing}
        step.is_substituted = bool(changes) and all(
            can_take(call, *each) for each in changes.items()
        )
        return (changes, _donor(pair)) if step.is_substituted else ({}, None)

    def outputs_for(self, call: Call) -> Arrays:
        step = self.steps.get(call)
        if step is None or step.pair.models in self._keeps_own:
            return {}
        found = {}
        for name, ours in step.pair.reference_outputs().items():
            if not (hugging_face.slot_of(name) and step.pair.gap_of(name).agrees):
                found[name] = _in_place_of(call.outputs[name], ours, step.pair)
        return found


def run_guided(
    program: Program,
    sample: Any,
    free: Pairing,
    keeps_own: Collection[Hashable] = (),
) -> Guided:
    """Run the candidate as often as it takes to pair all that it calls, and to drop bad guesses."""
    spared = {pair.reference for pair in free.pairs if pair.gap.agrees}
    families, may_guess = free.families, True
    for _ in range(budgets.GUIDED_RUNS):
        guide = Guide(Pairing(families, free.reference), spared, may_guess, keeps_own)
        run = program.run(sample, guide)
        made = [
            each
            for each in guide.steps.values()
            if each.pair.candidate.outputs or each.pair.candidate.error
        ]
        guided = Guided(run, guide.pairing, made)
        if may_guess and any(each.guessed and not each.pair.gap.may_be_rounding for each in made):
            may_guess = False
        elif guide.pairing.strays(run)[1] and _size(
            more := families_of(free.reference, run)
        ) > _size(families):
            families = more
        else:
            break
    return guided


class Altering(Steering):
    """Changes the outputs of a program's first calls, to see what depends on them.

    From call number `until` on, the program gets the outputs that it had in `original`, so that it
    ends as it did then.
    """

    def __init__(self, alter: Callable[[Array], Array], original: Run, until: int) -> None:
        self._alter, self._original, self._until = alter, original.calls, until
        self._models = {call.model for call in original.model_calls}  # and no transform
        self._seen = 0

    def outputs_for(self, call: Call) -> Arrays:
        at, self._seen = self._seen, self._seen + 1
        if at < self._until:
            altered: Arrays = call.outputs if call.model in self._models else {}
            return {name: self._alter(value) for name, value in altered.items()}
        if at >= len(self._original) or self._original[at].model != call.model:
            return {}
        before = self._original[at].outputs
        return {
            n: before[n]
            for n, v in call.outputs.items()
            if n in before and before[n].shape == v.shape
        }


def _size(families: list[Family]) -> int:
    return sum(len(each.models[1]) for each in families)


def _donor(pair: Pair) -> Donor | None:
    saved = pair.reference.arguments
    return (saved, pair.reference.inputs) if saved else None


def _in_place_of(own: Array, ours: Array, pair: Pair) -> Array:
    """Return the reference's output in the form of the candidate's."""
    if own.shape != ours.shape and (part := pair.shared_part(ours, own)) is not None:
        merged = own.copy()
        merged[part] = ours[part]
        return merged
    ours = ours.reshape(own.shape) if is_reshaped(ours, own) else ours
    return ours.astype(own.dtype, copy=False) if is_float(own) or own.dtype != object else ours
