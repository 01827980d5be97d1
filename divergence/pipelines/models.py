"""Compares the two models of a pair of calls on the same inputs, with the full search."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from divergence.assemble.report import assemble
from divergence.comparison.agreement import Acceptance
from divergence.comparison.screen import Screen
from divergence.comparison.side_runs import Side
from divergence.comparison.sides import resolve_sides
from divergence.errors import MachineError
from divergence.inquiry import inquire
from divergence.numerics.compare import is_close
from divergence.numerics.dtypes import is_float
from divergence.numerics.tolerances import NOISE_MARGIN, perturb_one_ulp
from divergence.pipelines.calls import Call
from divergence.pipelines.forms import ALL
from divergence.pipelines.guide import Step
from divergence.pipelines.pair import Pair
from divergence.progress import log
from divergence.report.data import Suspect
from divergence.report.report import Report
from divergence.report.text import listed
from divergence.safety import attempt

MOVABLE_CAUSES = ("missing-op", "extra-op")  # a program may take such a step outside its model


@dataclass(frozen=True)
class ModelSearch:
    """The search of one step's two models.

    Without a `report`, `obstacle` says why the models could not be compared.
    """

    step: Step
    report: Report | None = None
    obstacle: str = ""
    made_up_for: tuple[Suspect, ...] = ()  # steps that a program takes outside its model
    has_harmless_inputs: bool = False  # the differing inputs do not affect the reference's model

    @property
    def suspects(self) -> list[Suspect]:
        """The search's suspects, starting with the first divergence."""
        if self.report is None:
            return []
        first = self.report.first
        rest = [each for each in self.report.suspects if each not in self.made_up_for]
        return sorted(rest, key=lambda each: each is not first)

    @property
    def has_fault(self) -> bool:
        return self.report is not None and self.report.verdict == "diverged"

    @property
    def matches(self) -> bool:
        return self.report is not None and self.report.verdict == "match"

    @property
    def _reproduces_the_gap(self) -> bool:
        """Whether the search saw about as large an output error as the programs did."""
        assert self.report is not None
        gap, seen = self.step.pair.gap, max(each.error for each in self.report.outputs.values())
        return gap.may_be_rounding or gap.error <= 2 * seen

    @property
    def doubt(self) -> str:
        """A note on why this call's difference is still unexplained; "" if it is explained."""
        step, pair = self.step, self.step.pair
        had_other_inputs = step.differing and not step.is_substituted
        if self.has_fault or (self.matches and (had_other_inputs or self._reproduces_the_gap)):
            return ""
        start = f"The outputs of call {pair.position} differ"
        if pair.candidate.error:
            start = f"Call {pair.position} raised"
        if self.report is None:
            return f"{start}, and its models could not be compared: {self.obstacle.rstrip('.')}."
        if not self.matches:
            return f"{start}, and no node was found to blame. {' '.join(self.report.notes)}".strip()
        if step.wanted().is_repadded:
            return f"{start}, although its models agree on its inputs. Their padding may matter."
        lone = [repr(each) for each in pair.candidate.inputs if each not in pair.input_links]
        check = f"the inputs that the reference has no partner for ({listed(lone, 4)})"
        return (
            f"{start}, although its models agree outside the programs. Check "
            f"{check if lone else 'the order of its inputs'}, and any settings around the call."
        )


def telling_steps(steps: Iterable[Step]) -> list[Step]:
    """Choose one step per pair of models: the first that clearly differs, or else the worst."""
    chosen: dict[Hashable, Step] = {}
    for step in steps:
        known = chosen.setdefault(step.pair.models, step).pair.gap
        if known.may_be_rounding and step.pair.gap.error > known.error:
            chosen[step.pair.models] = step
    return list(chosen.values())


def is_within_own_noise(step: Step) -> bool:
    """Tell whether the candidate's outputs move about as far when its inputs move by one ulp."""
    pair = step.pair
    inputs = {**pair.candidate.inputs, **step.changes()}
    moved = {name: perturb_one_ulp(each) for name, each in inputs.items() if is_float(each)}
    if not (moved and pair.gap.may_be_rounding):
        return False
    outputs = step.replay({**step.changes(), **moved})
    noise = pair.gap_to(pair.candidate.outputs, outputs) if outputs else None
    return noise is not None and pair.gap.error <= NOISE_MARGIN * noise.error < math.inf


def search_models(step: Step, *, thorough: bool) -> ModelSearch:
    pair = step.pair
    log.debug("searching the models of call %d", pair.position)
    if obstacle := _why_not_repeatable(step):
        return ModelSearch(step, obstacle=obstacle)
    for sample, ignored in _samples(step):
        try:
            screen = Screen(_sides(pair, ignored), Acceptance())
            conclusion = inquire(screen, [sample], thorough=thorough)
        except (MachineError, MemoryError):
            raise
        except Exception:  # one model may not take the other's form of the inputs
            log.debug("that sample did not run", exc_info=True)
            continue
        run = conclusion.lead.run
        has_other_shapes = any(each.kind == "shape" for each in run.agreement.differences)
        if has_other_shapes and pair.gap.error < math.inf:
            return ModelSearch(step, obstacle="one gives only a part of the other's outputs")
        report = assemble(conclusion, screen.fallback, [])
        return ModelSearch(
            step, report, has_harmless_inputs=_gives_the_same(pair, run.reference.by_name)
        )
    return ModelSearch(step, obstacle=_why_no_sample_ran(pair))


def _sides(pair: Pair, ignored: Collection[str]) -> tuple[Side, Side]:
    """Load both models as sides.

    A reference module is adapted to accept the `ignored` inputs, and to return only the positions
    that the candidate's graph returns.
    """
    calls = pair.reference, pair.candidate
    first, second = (
        each.arguments.side() if each.arguments else each.model.target for each in calls
    )
    sides = resolve_sides(first, second)
    if sides[0].is_graph or not sides[1].is_graph:
        return sides
    outputs = {}
    for name, path in pair.output_links.items():
        shared = pair.shared_part(pair.reference.outputs[path], pair.candidate.outputs[name])
        outputs[name] = path, shared.ours if shared and shared.theirs == ALL else ALL
    if ignored or any(index != ALL for _, index in outputs.values()):
        from divergence.pytorch.adapted import adapt

        adapt(sides[0], ignored, outputs)
    return sides


def _samples(step: Step) -> Iterator[tuple[Any, Collection[str]]]:
    """Yield the inputs that the candidate's model had, in each form that both models may take.

    Each comes with the names in it that are for the candidate's graph alone.
    """
    ours, theirs, wanted = step.pair.reference, step.pair.candidate, step.wanted()
    has_its_form = not (wanted.is_recast or wanted.is_repadded)
    is_the_references = (step.is_substituted or not step.differing) and has_its_form
    sample = step.sample(step.changes())
    if ours.arguments and is_the_references:
        lone = [name for name in theirs.inputs if name not in step.pair.input_links]
        is_empty = all(
            not theirs.inputs[name].size or not theirs.inputs[name].any() for name in lone
        )
        yield ours.arguments.sample(ours.inputs), ()
        if lone and theirs.model.is_session and is_empty:  # a state for which the module takes None
            yield ours.arguments.sample(ours.inputs, {name: sample[name] for name in lone}), lone
    if ours.model.is_session and theirs.model.is_session:
        renamed = {source: sample[name] for name, source in step.pair.input_links.items()}
        sample = {**ours.inputs, **renamed, **sample}
    yield sample, ()
    if ours.model.is_session and theirs.arguments and is_the_references:
        yield dict(ours.inputs), ()


def _gives_the_same(pair: Pair, outputs: Mapping[str, Any]) -> bool:
    """Tell whether the reference model's outputs in a search match those in its program."""
    again = {}
    for name, path in pair.output_links.items():
        if isinstance(value := outputs.get(path, outputs.get(name)), np.ndarray):
            again[name] = value
    return pair.gap_to(pair.reference_outputs(), again).may_be_rounding


def _why_no_sample_ran(pair: Pair) -> str:
    ours, theirs = (
        listed([f"{name!r} {list(value.shape)}" for name, value in call.inputs.items()], 4)
        for call in (pair.reference, pair.candidate)
    )
    return f"neither takes the other's inputs. The reference's are {ours}; the candidate's {theirs}"


def _why_not_repeatable(step: Step) -> str:
    """Say why a call cannot be made again outside its program, if it cannot."""
    pair = step.pair
    for call in (pair.reference, pair.candidate):
        if call.unread and call.model.is_session:
            return (
                f"input {call.unread[0]!r} of {call.model.label} could not be read. It is no plain "
                "tensor, or it was bound by its address before the program started"
            )
        if call.arguments and not call.error and not _repeats(call, step):
            return (
                f"{call.model.label} gives other outputs when that call is made again. It keeps "
                "state, or the program changes it around the call"
            )
    return ""


def _repeats(call: Call, step: Step) -> bool:
    """Tell whether a module gives the same outputs when its call is made again."""
    from divergence.pytorch.calls import is_training

    saved = call.arguments
    if saved is None or is_training(call.model.target):  # the search reports training mode
        return True
    if call is step.pair.candidate:
        again = step.replay(step.changes())
    else:
        again = attempt(lambda: saved.run(saved.sample(call.inputs)))
    names = [name for name in call.outputs if name in (again or {})]
    return again is not None and all(is_close(call.outputs[name], again[name]) for name in names)
