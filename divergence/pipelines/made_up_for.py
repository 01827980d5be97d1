"""Tells whether a program itself does an op that its model lacks, such as a softmax.

If the same model also has a real fault, a search reports both. So the program is run with each
suspect's patch: the real fault's patch cures the result, and the other has no effect or harms it.
"""

from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from divergence import budgets
from divergence.backends.ort.providers import CPU, runtime
from divergence.pipelines.calls import Call, Model
from divergence.pipelines.models import MOVABLE_CAUSES, ModelSearch
from divergence.pipelines.recorder import Steering
from divergence.pipelines.trial import Trial
from divergence.report.data import Fix, Suspect
from divergence.safety import attempt
from divergence.watching.call import Arrays
from divergence.watching.sessions import run_session
from divergence.watching.threads import Work, doing

_MUCH_WORSE = 3  # times the result's error


class MovedStep(NamedTuple):
    suspect: Suspect
    can_be_repeated: bool  # so that the program also works with the reference's outputs


class _Effect(Enum):
    NONE = auto()
    CURES = auto()
    HARMS = auto()
    OTHER = auto()


def step_taken_outside(trial: Trial, search: ModelSearch) -> MovedStep | None:
    model = search.step.pair.candidate.model
    movable = [each for each in search.suspects if each.cause in MOVABLE_CAUSES]
    others = [each for each in search.suspects if each not in movable]
    if len(movable) != 1 or not others or not model.is_session:
        return None
    for suspect in [*movable, *others][: budgets.FIXES_CHECKED_ALONE]:
        if suspect.fix is None or not suspect.fix.is_patch:
            continue
        effect = attempt(partial(_effect_of, suspect.fix, trial, model))
        if effect in ((_Effect.NONE, _Effect.HARMS) if suspect in movable else (_Effect.CURES,)):
            return MovedStep(movable[0], can_be_repeated=effect is _Effect.NONE)
    return None


def _effect_of(fix: Fix, trial: Trial, model: Model) -> _Effect:
    patched, judge = fix.model, trial.judge.strict
    assert patched is not None
    session = runtime().InferenceSession(patched.SerializeToString(), providers=[CPU])
    run = trial.programs[1].run(trial.sample, _Replacing(model, session))
    reference, own = trial.runs
    if run.error or own.error or run.left_out:
        return _Effect.OTHER
    if judge.compare(own.parts, run.parts).agreement.agrees:
        # Unchanged labels do not show that a patch has no effect.
        return _Effect.NONE if trial.outcome.has_floats else _Effect.OTHER
    before, after = (judge.compare(reference.parts, each.parts).agreement for each in (own, run))
    if after.resolves(before):
        return _Effect.CURES
    is_worse = after.relative_rms > _MUCH_WORSE * before.relative_rms
    return _Effect.HARMS if is_worse else _Effect.OTHER


class _Replacing(Steering):
    """Gives a program the outputs of another session in place of one model's."""

    def __init__(self, model: Model, session: Any) -> None:
        self._model, self._session = model, session

    def outputs_for(self, call: Call) -> Arrays:
        if call.model != self._model:
            return {}
        with doing(Work()):  # so that this run is not recorded as one of the program's calls
            return run_session(self._session, call.inputs)
