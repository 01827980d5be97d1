"""Tries remedies on the user's own two sides: on every sample, and on an input that is new."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from divergence import budgets
from divergence.backends.backend import Runner, detached, run_model, try_loading
from divergence.causes.cause import Remedy
from divergence.causes.placement import check_placement
from divergence.comparison.agreement import Acceptance, Agreement
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.second_input import second_samples
from divergence.comparison.variants import Change, Variant
from divergence.graph.model import Model
from divergence.numerics.tolerances import MOST_OF, RESOLVED
from divergence.numerics.values import size_of
from divergence.progress import log
from divergence.rewriter.patch import apply
from divergence.safety import attempt

_SLACK, _FLOOR = 4, 0.01  # 4 times the expected remainder may stay, and at least 1% of the error
_NO_WORSE = 1.1  # any change alters later rounding, and so the error by this much
_UNMOVED = 1e-3  # an error that changes by less was not touched by the remedy

Changes = tuple[Sequence[Remedy], Sequence[Remedy]]  # to the reference, and to the candidate


class Outcome(NamedTuple):
    """How the sides agree under some remedies. `after` is for the sample that was searched."""

    after: Agreement
    others: list[Agreement]
    second: Agreement | None
    models: list[Model | None]  # each side's, if it was patched


class FixTrial:
    """Reruns both sides under remedies, and judges the outcome.

    `runs` are the samples to rerun, the searched one first, and `befores` how they agreed.
    `tolerance` is that of the model's ops, if both sides run them in 16 bits.
    """

    def __init__(self, runs: list[SampleRun], befores: list[Agreement], tolerance: float) -> None:
        self.runs, self.befores, self.before = runs, befores, befores[0]
        self.tolerance = tolerance
        self._seconds: dict[tuple[int, bool], _Second | None] = {}

    def run(self, changes: Changes) -> Outcome | None:
        """Run all samples with the remedies; None if the fault does not recur without them."""
        if not all(self._recurs(at) for at in (0, 1) if changes[at]):
            return None
        second = self._second(changes, resize=True) or self._second(changes, resize=False)
        samples: list[SampleRun | _Second] = [*self.runs, *filter(None, [second])]
        found, models = rerun(samples, changes)
        log.debug(
            "remedies %s: errors %s",
            [r.description for r in chain(*changes)],
            [each.error for each in found],
        )
        return Outcome(found[0], found[1 : len(self.runs)], found[-1] if second else None, models)

    def left_differing(self, changes: Changes, outcome: Outcome, share: float) -> set[int] | None:
        """Return the other samples that remedies do not help, or None if they make one worse."""
        left, found = self._allowed(changes, share), set()
        for run, before, after in zip(self.runs[1:], self.befores[1:], outcome.others, strict=True):
            if after.agrees or is_lower(before, after, left):
                continue
            is_no_worse = after.relative_rms <= _NO_WORSE * before.relative_rms
            if before.is_within_rounding() and after.is_within_rounding():
                found.update([] if self.is_gone(after) else [run.index])
            elif is_no_worse and not before.agrees:
                found.add(run.index)
            elif before.agrees or not self.is_gone(after):
                return None
        return found

    def cured(self, outcome: Outcome) -> set[int]:
        """Return the other samples whose whole difference the remedies took away."""
        found = set()
        for run, before, after in zip(self.runs[1:], self.befores[1:], outcome.others, strict=True):
            is_far_lower = after.error < before.error / RESOLVED
            if after.resolves(before) and (is_far_lower or not before.is_within_rounding()):
                found.add(run.index)
        return found

    def confirm(self, changes: Changes, outcome: Outcome, share: float) -> str | None:
        """Check remedies on a second input: return None if they fail, or else a caveat or ""."""
        left = self._allowed(changes, share)
        if (after := outcome.second) is None:
            return " It was checked only on your own inputs, since no other could be made."
        if (resized := self._second(changes, resize=True)) is None:
            same_size = self._second(changes, resize=False)
            return "" if same_size and self._holds(same_size, after, left) else None
        # Any numbers beat a wrong shape, so a remedy that cured that must cure it here too.
        must_be_gone = resized.before.error == math.inf and self.is_gone(outcome.after)
        if self.is_gone(after) or (is_lower(resized.before, after, left) and not must_be_gone):
            return ""
        may_hold_sizes = any(remedy.may_hold_sizes for remedy in chain(*changes))
        if may_hold_sizes or min(after.error, resized.before.error) < math.inf:
            return None
        # At that size the graph fails, or meets another fault. So only other values can tell.
        same_size = self._second(changes, resize=False)
        holds = same_size and self._holds(same_size, rerun([same_size], changes)[0][0], left)
        if not holds:
            return None
        if any(each.failure or each.kind == "shape" for each in after.differences):
            return " At other sizes the graph fails, with or without it."
        return " On an input of another size, the outputs differ with or without it."

    def left_by(self, changes: Changes, share: float) -> float:
        """Return the fraction of an rms error that may remain once this `share` is removed.

        Independent errors add as squares. At least half of the expected drop must happen, and if
        almost nothing should remain, little may. More is allowed in 16 bits, where much rounding
        always remains, and for a patch that was seen to cure its node, which may expose another
        fault.
        """
        are_proved = all(remedy.on_device for remedy in chain(*changes))
        floor = MOST_OF if self.tolerance or are_proved else _FLOOR
        left = math.sqrt(max(1 - share**2, 0))
        return min((1 + left) / 2, max(_SLACK * left, floor))

    def _allowed(self, changes: Changes, share: float) -> float:
        """Return the part of another sample's rms error that remedies with this share may leave."""
        if all(remedy.is_general for remedy in chain(*changes)):
            return _NO_WORSE  # among many layers that round, this one's share may be tiny there
        return math.sqrt(self.left_by(changes, share))  # its share is another in each sample

    def _holds(self, second: _Second, after: Agreement, left: float) -> bool:
        """Tell whether remedies remove or lower a new input's error, or leave it unchanged.

        A new input may meet a tie or a fault of its own, which no remedy here touches.
        """
        if self.is_gone(after) or is_lower(second.before, after, left):
            return True
        return after.error < math.inf and math.isclose(
            after.error, second.before.error, rel_tol=_UNMOVED
        )

    def is_gone(self, after: Agreement) -> bool:
        return after.resolves(self.before, self.tolerance)

    def _recurs(self, at: int) -> bool:
        """Tell whether the fault still shows in a new session of side `at`, without any remedy.

        A remedy needs a new session, and being new must not be what resolves the fault.
        """
        run = self.runs[0]
        variant = (run.reference, run.candidate)[at]
        if not (variant.is_graph and variant.unlike_rebuilt):
            return True
        outputs = [run.reference.outputs, run.candidate.outputs]
        outputs[at] = variant.rebuilt_outputs()
        return not self.is_gone(Agreement(outputs[0], outputs[1], run.acceptance))

    def _second(self, changes: Changes, *, resize: bool) -> _Second | None:
        """Return the first new sample that the side without remedies takes."""
        key = int(bool(changes[0]) and not changes[1]), resize
        if key not in self._seconds:
            run = self.runs[0]
            made = (
                _Second.make(run, given, key[0]) for given in second_samples(run, resize=resize)
            )
            self._seconds[key] = next(filter(None, made), None)
        return self._seconds[key]


@dataclass(frozen=True)
class _Second:
    """A sample that the user did not give. A graph runs on it only when its outputs are needed."""

    reference: Variant
    candidate: Variant
    acceptance: Acceptance

    @classmethod
    def make(cls, run: SampleRun, given: tuple[Any, Any], trusted: int) -> _Second | None:
        sides = attempt(lambda: (run.reference.on(given[0]), run.candidate.on(given[1])))
        if sides is None or sides[trusted].raised:  # the model refuses it
            return None
        return cls(*sides, run.acceptance.without_sample)

    @cached_property
    def before(self) -> Agreement:
        return Agreement(self.reference.outputs, self.candidate.outputs, self.acceptance)


def rerun(
    samples: Sequence[SampleRun | _Second], changes: Changes
) -> tuple[list[Agreement], list[Model | None]]:
    """Run samples under remedies, one side after the other; also return any patched models."""
    # A change to a module, such as eval mode, is for whichever sides are modules.
    change = next((remedy.change for remedy in chain(*changes) if remedy.change), None)
    sides = [each.reference for each in samples], [each.candidate for each in samples]
    if sides[0][0].model is sides[1][0].model:
        shared = [remedy for remedy in chain(*changes) if remedy.is_for_both]
        changes = [*changes[0], *shared], [*changes[1], *shared]
    left, first = _rerun_side(sides[0], changes[0], change, is_kept=True)
    expected = list(left)
    del left  # and its session, before the other side's is made
    right, second = _rerun_side(sides[1], changes[1], change, is_kept=False)
    acceptances = (each.acceptance for each in samples)
    return list(map(Agreement, expected, right, acceptances)), [first, second]


def _rerun_side(
    variants: list[Variant], remedies: Sequence[Remedy], change: Change | None, *, is_kept: bool
) -> tuple[Iterator[list[Any]], Model | None]:
    """Return one side's outputs for each sample under its remedies, and any patched model.

    Each sample runs when its outputs are asked for, so that they need not all be held.
    """
    side, patches = variants[0], [remedy.patch for remedy in remedies if remedy.patch]
    settings = [remedy.setting for remedy in remedies if remedy.setting]
    if not (side.is_graph and (patches or settings)):
        return (each.rerun(change) if change else each.outputs for each in variants), None
    model, backend = apply(side.model, patches) if patches else side.model, side.backend
    for setting in settings:
        backend = setting(backend)
    runner: Runner | None
    runner = try_loading(model, backend)
    check_placement(remedies, side, backend.placement(runner))

    def outputs_for(feeds: dict[str, Any]) -> list[Any]:
        nonlocal runner
        runner = runner or try_loading(model, backend)
        results = run_model(model, runner, feeds)
        # A session's second run takes its memory anew, which can be far more than a load does.
        is_large = size_of(list(results.values())) > max(budgets.LARGE_OUTPUT_BYTES, model.size)
        if is_large and not (backend.on_device or backend.compiles):
            runner = None
        results = detached(results) if is_kept else results
        return [results[name] for name in side.names]

    outputs = (outputs_for(each.given) for each in variants if each.is_graph)
    return outputs, model if patches else None


def is_lower(before: Agreement, after: Agreement, left: float) -> bool:
    return after.error < math.inf and after.relative_rms <= left * before.relative_rms
