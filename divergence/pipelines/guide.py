"""Runs the candidate again, with the reference's values substituted at every call.

An input that differs is replaced by the reference's, and the program gets the reference's outputs
back. No difference is then inherited from an earlier call: each that shows is a new one.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from divergence import budgets
from divergence.comparison.pairing import hugging_face
from divergence.numerics.dtypes import Array, is_float
from divergence.pipelines.calls import Call, Run
from divergence.pipelines.links import is_reshaped, link_inputs
from divergence.pipelines.pair import Memo, Pair
from divergence.pipelines.pairing import Family, Pairing, families_of
from divergence.pipelines.recorder import Steering
from divergence.pipelines.run import Program
from divergence.pipelines.stale_state import stale_states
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
    is_guessed: bool = False  # whether the values that it was given rest on a guess
    is_substituted: bool = False

    @property
    def is_cured(self) -> bool:
        """Whether the outputs agree once the inputs are the reference's."""
        return self.is_substituted and self.pair.gap.may_be_rounding

    def wanted(self) -> Wanted:
        return wanted_inputs(self.pair, may_guess=self.may_guess)

    def changes(self, but: Collection[str] = ()) -> dict[str, Array]:
        """Return the inputs that were substituted in this call, except those named in `but`."""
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
    """A finished guided run.

    From the pair at position `astray_from` on, the program went on with its own outputs, because it
    could not take those of the reference's shape.
    """

    run: Run
    pairing: Pairing
    steps: list[Step]
    astray_from: int | None


@dataclass(frozen=True)
class Plan:
    """How to guide a run. `free` has the unguided run's pairs, by the reference's call.

    The models in `keeps_own` give the program their own outputs. With `keeps_shapes`, so does any
    call for which the reference's outputs have another shape than the program expects.
    """

    families: list[Family]
    free: Mapping[Call, Pair]
    keeps_own: Collection[Hashable]
    may_guess: bool = True
    keeps_shapes: bool = False
    links_by_value: bool = True


class Guide(Steering):
    def __init__(self, pairing: Pairing, plan: Plan) -> None:
        self.pairing, self.steps, self._plan = pairing, dict[Call, Step](), plan
        self.resized: list[int] = []  # the positions of the pairs whose outputs changed their shape

    def inputs_for(self, call: Call) -> tuple[Arrays, Donor | None]:
        pair = self.pairing.add(call)
        if pair is None:
            return {}, None
        step = self.steps[call] = Step(pair, self._plan.may_guess)
        free = self._plan.free.get(pair.original)
        if free and free.gap.agrees:  # whatever differs in its inputs does not matter
            return {}, None
        wanted = step.wanted()
        step.differing = differing_inputs(pair, wanted)
        step.is_guessed = wanted.is_repadded or not wanted.guessed.isdisjoint(step.differing)
        changes = {name: wanted.values[name] for name in step.differing}
        step.is_substituted = bool(changes) and all(
            can_take(call, *each) for each in changes.items()
        )
        return (changes, _donor(pair)) if step.is_substituted else ({}, None)

    def outputs_for(self, call: Call) -> Arrays:
        step = self.steps.get(call)
        if step is None or step.pair.models in self._plan.keeps_own:
            return {}
        found = {}
        for name, ours in step.pair.reference_outputs().items():
            if not (hugging_face.slot_of(name) and step.pair.gap_of(name).agrees):
                found[name] = _in_place_of(call.outputs[name], ours, step.pair)
        free = self._plan.free.get(step.pair.original)
        own: Arrays = free.candidate.outputs if free else {}
        if any(name in own and own[name].shape != value.shape for name, value in found.items()):
            self.resized.append(step.pair.position)
            return own if self._plan.keeps_shapes else found
        return found

    def finished(self, run: Run) -> Guided:
        calls = set(run.calls)
        steps = [step for call, step in self.steps.items() if call in calls]
        is_astray = self._plan.keeps_shapes and self.resized
        return Guided(run, self.pairing, steps, self.resized[0] if is_astray else None)


def run_guided(
    program: Program, sample: Any, free: Pairing, keeps_own: Collection[Hashable] = ()
) -> Guided:
    """Make a guided run of the candidate, retrying with a better plan where that may help.

    It is retried if a guessed input did not work, if the program raised on outputs of another
    shape, or if more of its calls can be paired.
    """
    plan = Plan(free.families, {pair.original: pair for pair in free.pairs}, keeps_own)
    stale = stale_states(free.pairs)

    def follow(plan: Plan) -> tuple[Guide, Guided]:
        memo = Memo(plan.links_by_value, stale)
        guide = Guide(Pairing(plan.families, free.reference, memo=memo), plan)
        return guide, guide.finished(program.run(sample, guide))

    guide, guided = follow(plan)
    for _ in range(budgets.GUIDED_RUNS):
        if (better := _better_plan(plan, guide, guided)) is None:
            break
        plan = better
        guide, guided = follow(plan)
    # Inputs that names could not link were linked by value, which hides two that are swapped.
    if any(
        not each.pair.gap.may_be_rounding and _has_crossed_links(each.pair) for each in guided.steps
    ):
        _, in_order = follow(replace(plan, links_by_value=False))
        return min(guided, in_order, key=_count_differing)
    return guided


def _better_plan(plan: Plan, guide: Guide, guided: Guided) -> Plan | None:
    has_bad_guess = any(
        each.is_guessed and not each.pair.gap.may_be_rounding for each in guided.steps
    )
    if has_bad_guess and plan.may_guess:
        return replace(plan, may_guess=False)
    if guided.run.error and guide.resized and not plan.keeps_shapes:
        return replace(plan, keeps_shapes=True)
    if guided.pairing.strays(guided.run)[1]:
        more = families_of(guided.pairing.reference, guided.run)
        return replace(plan, families=more) if _size(more) > _size(plan.families) else None
    return None


def _has_crossed_links(pair: Pair) -> bool:
    return pair.input_links != link_inputs(
        pair.reference.inputs, pair.candidate.inputs, by_value=False
    )


def _count_differing(guided: Guided) -> tuple[bool, int]:
    return bool(guided.run.error), sum(not each.pair.gap.may_be_rounding for each in guided.steps)


def _size(families: list[Family]) -> int:
    return sum(len(each.models[1]) for each in families)


def _donor(pair: Pair) -> Donor | None:
    saved = pair.reference.arguments
    return (saved, pair.reference.inputs) if saved else None


def _in_place_of(own: Array, ours: Array, pair: Pair) -> Array:
    """Return the reference's output in the form of the candidate's."""
    if shared := pair.shared_part(ours, own):
        merged = own.copy()
        merged[shared.theirs] = ours[shared.ours]
        return merged
    ours = ours.reshape(own.shape) if is_reshaped(ours, own) else ours
    return ours.astype(own.dtype, copy=False) if is_float(own) or own.dtype != object else ours
