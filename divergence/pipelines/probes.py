"""Runs the reference with other outputs from its models, to see what depends on them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from divergence.numerics.dtypes import Array, family
from divergence.numerics.tolerances import NOISE_MARGIN, perturb_one_ulp, ulp_of
from divergence.pipelines.calls import Call, Run
from divergence.pipelines.links import is_alike
from divergence.pipelines.recorder import Steering
from divergence.pipelines.results import Outcome
from divergence.pipelines.trial import Trial
from divergence.watching.call import Arrays


def depends_on_earlier_calls(trial: Trial, call: Call) -> bool:
    """Tell whether the inputs of a reference's call change with the outputs of those before it."""
    at = trial.runs[0].calls.index(call)
    for alter in (_damped, _shuffled):
        again = _altered_run(trial, alter, until=at)
        if len(again.calls) <= at:
            return not again.error or alter is _damped  # shuffled outputs may crash any program
        inputs = again.calls[at].inputs
        if inputs.keys() != call.inputs.keys():
            return True
        if not all(is_alike(call.inputs[name], inputs[name]) for name in inputs):
            return True
    return False


def is_rounding_of_its_own(trial: Trial, seen: Outcome, tolerance: float) -> bool:
    """Tell whether the reference's result moves about as far when its outputs move by one ulp."""
    if not seen.agreement.is_within_rounding(tolerance):
        return False
    reference, perturb = trial.runs[0], partial(perturb_one_ulp, at_least=ulp_of(tolerance))
    moved = _altered_run(trial, perturb, until=len(reference.calls))
    noise = trial.judge.strict.compare(reference.parts, moved.result).agreement
    return seen.agreement.error <= NOISE_MARGIN * noise.error


def _altered_run(trial: Trial, alter: Callable[[Array], Array], until: int) -> Run:
    return trial.programs[0].run(trial.sample, _Altering(alter, trial.runs[0], until))


class _Altering(Steering):
    """Alters the outputs of the models' calls before call number `until`.

    From there on the program gets those that it had in `original`, so that it ends as it did then.
    """

    def __init__(self, alter: Callable[[Array], Array], original: Run, until: int) -> None:
        self._alter, self._original, self._until = alter, original.calls, until
        self._models = {call.model for call in original.model_calls}  # transforms are not altered
        self._seen = 0

    def outputs_for(self, call: Call) -> Arrays:
        at = self._seen
        self._seen += 1
        if call.model not in self._models:
            return {}
        if at < self._until:
            return {name: self._alter(value) for name, value in call.outputs.items()}
        if at >= len(self._original) or self._original[at].model != call.model:
            return {}
        restored = {}
        for name, value in self._original[at].outputs.items():
            if name in call.outputs and call.outputs[name].shape == value.shape:
                restored[name] = value
        return restored


def _damped(value: Array) -> Array:
    """Scale outputs by 0.7 to 0.9, so that they differ but a program can still use them."""
    if family(value.dtype) not in ("float", "int"):
        return value
    factors = np.resize(np.random.default_rng(0).uniform(0.7, 0.9, 101), value.shape)
    return np.asarray(value * factors).astype(value.dtype)


def _shuffled(value: Array) -> Array:
    """Return outputs that change what a program ranks first."""
    return np.asarray(np.random.default_rng(0).permutation(value.ravel()).reshape(value.shape))
