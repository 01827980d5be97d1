"""Finds out whether a recorded run was fed other inputs, and which slip made them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from divergence import budgets
from divergence.backends.backend import run_model, try_loading
from divergence.backends.ort.backend import PLAIN_CPU
from divergence.backends.program import OnnxProgram
from divergence.backends.recording.values import Recorded
from divergence.backends.storage import narrowed_to
from divergence.bisector.recording.slips import slipped
from divergence.comparison.agreement import Agreement
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.variants import GraphVariant
from divergence.numerics.arithmetic import rounded_to
from divergence.numerics.compare import agree, compare, is_close
from divergence.numerics.dtypes import Array, as_wide, family
from divergence.numerics.tolerances import RESOLVED
from divergence.numerics.values import decimals
from divergence.program.evaluator import Evaluator
from divergence.progress import log, tracker, within_time

OBSTACLE = "The sides were fed different inputs."
_UNDER_ANY_SLIP = 1e-3  # an error that another machine's kernels can make, and no slip does
_LEFT = 0.5  # of a difference, at most, after each slip that is said to be part of it


@dataclass(frozen=True)
class Mismatch:
    """`slips` turn our value of an input into theirs. With theirs, the outputs agree as `after`."""

    name: str
    ours: Array
    theirs: Array
    is_recorded: bool  # otherwise it was worked out from the outputs
    slips: tuple[str, ...]
    after: Agreement
    is_whole: bool  # nothing else differs
    share: float = 1.0  # of the inputs' rms difference, which the slips account for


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


def _nearest_slips(ours: Array, theirs: Array) -> tuple[tuple[str, ...], float]:
    """An application seldom resizes just as Python did, so a slip may account only for most."""
    if exact := next((words for words, made in slipped(ours) if is_close(theirs, made)), ()):
        return exact, 1.0
    if ours.shape != theirs.shape or family(theirs.dtype) not in ("float", "int"):
        return (), 0.0

    def gap(value: Array) -> float:
        return float(np.sqrt(np.mean(np.square(as_wide(value) - as_wide(theirs)))))

    before = gap(ours)
    best: tuple[str, ...] = ()
    least = min(before, float(as_wide(theirs).std()))  # so that another picture fits no slip
    for words, made in slipped(ours):
        if (left := gap(made)) < (_LEFT * least if len(words) > len(best) else least):
            best, least = words, left
    return best, 1 - least / before if best else 0.0


class _Inquiry:
    """The recorded side's own model runs here, on our inputs and on others."""

    def __init__(self, run: SampleRun, variant: GraphVariant) -> None:
        assert variant.backend.recorded is not None
        self._variant, self._acceptance = variant, run.acceptance.default
        self._recorded: Recorded = variant.backend.recorded
        self._feeds = {n: v for n, v in variant.given.items() if isinstance(v, np.ndarray)}
        self._session: Any = None

    def mismatch(self) -> Mismatch | None:
        known = {
            n: self._recorded.as_input(n, v) for n, v in self._feeds.items() if n in self._recorded
        }
        if name := next((n for n in known if not self._is_same(n, known[n])), None):
            ours, theirs = self._feeds[name], known[name]
            (slips, share), after = _nearest_slips(ours, theirs), self._with(known)
            return Mismatch(name, ours, theirs, True, slips, after, self._is_rounding(after), share)
        unknown = [name for name in self._feeds if name not in known]
        return self._from_outputs(unknown) if unknown and not self._starts_right() else None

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
        if self._is_rounding(before := self._with({})):
            return None
        combinations = budgets.PREPROCESSING_WORK // self._variant.model.size
        for name in names:
            for tried, (words, made) in enumerate(slipped(self._feeds[name])):
                tracker().check_time()
                if len(words) > 1 and tried > combinations:
                    break
                after = self._with({name: made})
                log.debug("input %r, %s: error %.1e", name, words, after.error)
                if self._is_rounding(after) and after.error < before.error / RESOLVED:
                    return Mismatch(name, self._feeds[name], made, False, words, after, True)
        return None

    def _starts_right(self) -> bool:
        """If the first inner value that was recorded is right, so were the inputs."""
        variant = self._variant
        program = OnnxProgram(variant.model, PLAIN_CPU, variant.given, variant.names)
        made = (name for op in program.working(program.live) for name in op.outputs)
        name = next((n for n in made if n in self._recorded and n not in variant.names), None)
        if name is None or len(self._feeds) > 1:
            return False
        ours = Evaluator(program, keep=0).get(name)
        error = compare(ours, self._recorded.read(name, ours)).error
        return error <= max(variant.backend.rounding, _UNDER_ANY_SLIP)

    def _with(self, changed: dict[str, Array]) -> Agreement:
        variant = self._variant
        self._session = self._session or try_loading(variant.model, PLAIN_CPU)
        results = run_model(variant.model, self._session, {**variant.given, **changed})
        return Agreement(
            [results[name] for name in variant.names], variant.outputs, self._acceptance
        )

    def _is_rounding(self, agreement: Agreement) -> bool:
        return agreement.is_within_rounding(self._variant.backend.rounding)
