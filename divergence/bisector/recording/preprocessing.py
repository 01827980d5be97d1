"""Finds out whether a recorded run was fed other inputs, or had its outputs changed afterwards."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from divergence import budgets
from divergence.backends.backend import run_model, try_loading
from divergence.backends.ort.backend import PLAIN_CPU
from divergence.backends.program import OnnxProgram
from divergence.backends.recording.values import Recorded
from divergence.backends.storage import narrowed_to
from divergence.bisector.recording.mismatch import SIDES, Mismatch
from divergence.bisector.recording.postprocessing import changed_output
from divergence.comparison.agreement import Agreement
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.variants import GraphVariant
from divergence.dialect import either
from divergence.numerics.arithmetic import rounded_to
from divergence.numerics.compare import agree, compare, is_close
from divergence.numerics.dtypes import Array, as_wide
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, RESOLVED
from divergence.numerics.values import decimals
from divergence.processing.inputs import Inputs, by_slips, explain_input
from divergence.processing.slips import slipped
from divergence.program.evaluator import Evaluator
from divergence.progress import log, tracker, within_time

_UNDER_ANY_SLIP = 1e-3  # other kernels can be this far off; any processing mistake is further


def find_mismatch(run: SampleRun) -> Mismatch | None:
    sides = [
        each for each in (run.candidate, run.reference) if each.is_graph and each.backend.recorded
    ]
    if run.agreement.agrees or not sides:
        return None
    with within_time("trying other preprocessing"):
        tracker().begin("Comparing the inputs")
        return next(filter(None, (_Inquiry(run, each).mismatch() for each in sides)), None)
    return None


class _Inquiry:
    """Runs the recorded side's model locally, on the user's inputs and on variations of them."""

    def __init__(self, run: SampleRun, variant: GraphVariant) -> None:
        assert variant.backend.recorded is not None
        self._variant, self._acceptance = variant, run.acceptance.default
        self._recorded: Recorded = variant.backend.recorded
        self._feeds = {n: v for n, v in variant.given.items() if isinstance(v, np.ndarray)}
        self._session: Any = None
        self._shown = dict(zip(variant.names, run.output_names, strict=True))

    def mismatch(self) -> Mismatch | None:
        known = {
            n: self._recorded.as_input(n, v) for n, v in self._feeds.items() if n in self._recorded
        }
        if differing := [name for name in known if not self._is_same(name, known[name])]:
            # A mask only follows the tokens.
            return self._from_inputs(min(differing, key=lambda name: "mask" in name.lower()), known)
        unknown = [name for name in self._feeds if name not in known]
        found = self._from_outputs(unknown) if unknown and not self._starts_right() else None
        return found or self._after_the_model()

    def _from_inputs(self, name: str, known: dict[str, Array]) -> Mismatch:
        ours, theirs, after = self._feeds[name], known[name], self._with(known)
        observation = (
            f"The recorded input is not the one that you gave: {compare(ours, theirs).describe()}."
        )
        how = explain_input(name, Inputs(self._feeds, known, sides=SIDES)).words
        remedy = f"leave out {either('your own inputs', '--inputs')}"
        explanation = f"{how} {self._evidence(after, remedy)}"
        return Mismatch(
            "inputs", name, ours, theirs, observation, explanation, self._leaves_nothing(after)
        )

    def _evidence(self, after: Agreement, remedy: str) -> str:
        """Say what is left once the model gets that run's input, and how to search for that."""
        if self._leaves_nothing(after):
            how = "up to rounding" if after.error else "exactly"
            return f"Fed that run's input, the model gives the recorded outputs {how}."
        left = max(after.differences, key=lambda each: each.error).describe()
        doubt = " That may be rounding or another fault." if self._may_be_rounding(after) else ""
        return (
            f"Even fed that run's input, the outputs are not the recorded ones: {left}.{doubt} "
            f"To search for that too, {remedy}."
        )

    def _after_the_model(self) -> Mismatch | None:
        seen = self._with({})
        differing = [at for at, each in enumerate(seen.differences) if each.error > _UNDER_ANY_SLIP]
        if self._may_be_rounding(seen) or not differing:
            return None
        found = changed_output(self._variant, self._recorded, self._own_outputs, differing)
        return found and replace(found, name=self._shown[found.name])

    def _is_same(self, name: str, theirs: Array) -> bool:
        """Tell whether a recorded input is ours, as it is or rounded as it was stored."""
        ours = self._feeds[name]
        if agree(ours, theirs):
            return True
        if (count := decimals(theirs)) and is_close(theirs, as_wide(ours).round(count)):
            return True
        stored = narrowed_to(self._recorded.read(name, ours).dtype, ours.dtype)
        precisions = filter(None, (stored, self._recorded.precision))
        return any(agree(rounded_to(p, ours), theirs) for p in precisions)

    def _from_outputs(self, names: list[str]) -> Mismatch | None:
        """Try the usual preprocessing mistakes on unrecorded inputs, until the outputs match."""
        if self._may_be_rounding(before := self._with({})):
            return None
        combinations = budgets.PREPROCESSING_WORK // self._variant.model.size
        for name in names:
            for tried, (words, made) in enumerate(slipped(self._feeds[name])):
                tracker().check_time()
                if len(words) > 1 and tried > combinations:
                    break
                after = self._with({name: made})
                log.debug("input %r, %s: error %.1e", name, words, after.error)
                if self._may_be_rounding(after) and after.error < before.error / RESOLVED:
                    seen = "This input was not recorded, so the usual mistakes were tried on yours."
                    evidence = self._evidence(after, "mend this input first")
                    explanation = f"{by_slips(words, SIDES).words} {evidence}"
                    ours, is_whole = self._feeds[name], self._leaves_nothing(after)
                    return Mismatch("inputs", name, ours, made, seen, explanation, is_whole)
        return None

    def _starts_right(self) -> bool:
        """Tell whether the first recorded inner value is right, and so the only input was too."""
        variant = self._variant
        program = OnnxProgram(variant.model, PLAIN_CPU, variant.given, variant.names)
        made = (name for op in program.working(program.live) for name in op.outputs)
        name = next((n for n in made if n in self._recorded and n not in variant.names), None)
        if name is None or len(self._feeds) > 1:
            return False
        ours = Evaluator(program, keep=0).get(name)
        error = compare(ours, self._recorded.read(name, ours)).error
        return error <= max(variant.backend.rounding, _UNDER_ANY_SLIP)

    @cached_property
    def _own_outputs(self) -> list[Any]:
        return self._outputs_with({})

    def _with(self, changed: dict[str, Array]) -> Agreement:
        outputs = self._outputs_with(changed) if changed else self._own_outputs
        return Agreement(outputs, self._variant.outputs, self._acceptance)

    def _outputs_with(self, changed: dict[str, Array]) -> list[Any]:
        variant = self._variant
        self._session = self._session or try_loading(variant.model, PLAIN_CPU)
        results = run_model(variant.model, self._session, {**variant.given, **changed})
        return [results[name] for name in variant.names]

    def _leaves_nothing(self, agreement: Agreement) -> bool:
        """Tell whether outputs are as near as each side's last op could round them."""
        tolerance = max(self._variant.backend.rounding, FLOAT32_TOLERANCE)
        return agreement.agrees or agreement.error <= 2 * tolerance

    def _may_be_rounding(self, agreement: Agreement) -> bool:
        return agreement.is_within_rounding(self._variant.backend.rounding)
