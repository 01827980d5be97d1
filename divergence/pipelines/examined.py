"""One call of a guided run whose inputs differ: which of them matter, and what explains each."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from divergence import budgets
from divergence.comparison.pairing import hugging_face
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, is_float
from divergence.pipelines.calls import Call
from divergence.pipelines.faults import Fault, place_of
from divergence.pipelines.guide import Guided, Step
from divergence.pipelines.links import is_alike, is_auxiliary
from divergence.pipelines.pair import Pair
from divergence.pipelines.wanted import feeds_its_tokens_again
from divergence.processing.choices import CHOICE, TIE, explain_choice
from divergence.processing.handover import STATE, Handover, explain_handover
from divergence.processing.inputs import Inputs, explain_input, explain_state
from divergence.processing.words import Named, describe_gap
from divergence.report.text import listed

_CACHE = "the cache"
_LATER_DIFFERS = "All earlier calls agree, but this input does not"
_STALE = (
    "The candidate starts from a state that is not zero, and its model gives the reference's "
    "outputs with zeros. Check that the state is reset for each sample."
)
# Tells whether the inputs of a reference's call change with the outputs of the calls before it.
Dependence = Callable[[Call], bool]


@dataclass(frozen=True, eq=False)
class InputFault:
    fault: Fault
    step: Step
    lingers: bool  # the program may keep using its own wrong value, which guiding cannot replace

    @property
    def values(self) -> tuple[Array, Array]:
        return self.fault.ours, self.fault.theirs


class ExaminedCall:
    """One call whose inputs differ."""

    def __init__(self, step: Step, guided: Guided, sample: Any, depends: Dependence) -> None:
        self.step, self._pair, self._guided = step, step.pair, guided
        self._sample, self._depends = sample, depends
        self._wanted, self._own = step.wanted().values, step.pair.candidate.inputs
        self.agrees_as_it_is = False

    def values(self, name: str) -> tuple[Array, Array]:
        wanted = self._wanted[name]
        return wanted, self._own.get(name, np.empty(0, wanted.dtype))

    def matters(self, names: list[str]) -> bool:
        """Tell whether the outputs change if these inputs keep the candidate's own values."""
        if not self.step.is_substituted:
            return not self._pair.gap.agrees
        outputs = self.step.replay(self.step.changes(but=names))
        if outputs is None:
            return True
        self.agrees_as_it_is = self._pair.gap_to(self._pair.reference_outputs(), outputs).agrees
        is_unchanged = self._pair.gap_to(self._pair.candidate.outputs, outputs).agrees
        return not (self.agrees_as_it_is or is_unchanged)

    def is_inherited(self, name: str) -> bool:
        """Tell whether an input is an earlier output that differed, and that the program kept."""
        before, own = self._pair.previous, self._own.get(name)
        if before is None or own is None or before.gap.agrees:
            return False
        outputs = before.candidate.outputs
        differing = [each for each in before.output_links if not before.gap_of(each).agrees]
        return any(is_alike(outputs[each], own) for each in differing)

    def only_rounds(self, name: str) -> bool:
        """Tell whether an input differs only by the previous call's rounding, as in 16 bits."""
        ours, theirs = self.values(name)
        before = self._guided.pairing.pairs[: self._pair.position][-1:]
        tolerance = max((each.gap.tolerance for each in before), default=0.0)
        return is_float(ours) and compare(ours, theirs).error <= tolerance

    def faults(self, names: list[str]) -> Iterator[tuple[InputFault, list[str]]]:
        """Yield each fault with the inputs that it shows in."""
        groups = self._groups(names)
        if len(groups) > 1:
            tried = groups[: budgets.INPUT_TRIALS]
            necessary = [*filter(self.matters, tried), *groups[len(tried) :]]
            groups = necessary or groups  # each may be enough alone
        leads = {min(group, key=self._rank): group for group in groups}
        merged: dict[object, tuple[Named, list[str]]] = {}
        for lead in sorted(leads, key=lambda name: (not self._choice(name), self._rank(name))):
            named = self._explain(lead)
            _, members = merged.setdefault(self._fault_key(lead, named, merged), (named, [lead]))
            members += leads[lead]
        for named, members in merged.values():
            yield self._fault(named, list(dict.fromkeys(members))), members

    def _fault_key(self, name: str, named: Named, earlier: Collection[object]) -> object:
        """Return what the inputs that show one fault have in common."""
        value = self._wanted[name]
        if not (self.is_later or is_float(value)):
            return value.shape  # tokens, with their mask and positions
        if group_of(name) == _CACHE and not named.kind and CHOICE in earlier:
            return CHOICE  # beam search reorders the cache by what it chose
        return named.kind if named.kind in (STATE, CHOICE, "swapped") else name

    def _groups(self, names: list[str]) -> list[list[str]]:
        """Split the inputs into groups that can be substituted independently.

        Inputs whose shapes differ form one group, since sizes must change together.
        """
        resized = [
            name for name in names if self.values(name)[0].shape != self.values(name)[1].shape
        ]
        groups: dict[str, list[str]] = {}
        for name in names:
            goes_with_sizes = name in resized or (resized and self._follows_own_cache(name))
            groups.setdefault("" if goes_with_sizes else group_of(name), []).append(name)
        return list(groups.values())

    def _follows_own_cache(self, name: str) -> bool:
        """Tell whether an input holds positions that suit the candidate's own, wrong cache."""
        own, cached = self.values(name)[1], hugging_face.cached_length(self._own)
        if "pos" not in name.lower() or not own.size:
            return False
        return bool(own.flat[0] == cached != hugging_face.cached_length(self._wanted))

    def _rank(self, name: str) -> tuple[bool, bool, int]:
        """Return a sort key that puts first the input by which a fault should be named."""
        return group_of(name) != _CACHE, is_auxiliary(name), self.step.differing.index(name)

    @cached_property
    def is_later(self) -> bool:
        """Whether this call's inputs are made from what earlier calls gave."""
        if not self._pair.position:
            return False
        if any(map(self._is_carried, self._wanted)) or any(map(self._choice, self.step.differing)):
            return True
        is_a_loop = self.step.wanted().is_recast or feeds_its_tokens_again(self._pair)
        return is_a_loop or self._depends(self._pair.original)

    def _is_carried(self, name: str) -> bool:
        """Tell whether an input is a cache or a state from the same model's previous call."""
        value, before = self._wanted[name], self._pair.previous
        if before is None or not is_float(value):
            return False
        outputs = (*before.reference.outputs.values(), *before.candidate.outputs.values())
        is_output = (each.shape == value.shape and is_alike(each, value) for each in outputs)
        return bool(hugging_face.slot_of(name)) or any(is_output)

    def _choice(self, name: str) -> Named | None:
        """Explain an input as a different choice of ids from the preceding call's scores."""
        if is_auxiliary(name) or not self._pair.position:
            return None
        before = self._pair.previous or self._guided.pairing.pairs[self._pair.position - 1]
        are_tokens = self._pair.previous is not None and name.endswith("input_ids")
        return choice_after(before, *self.values(name), is_guided=True, are_tokens=are_tokens)

    def between_calls(self, name: str) -> Named | None:
        before = self._pair.previous
        if (choice := self._choice(name)) or before is None:
            return choice
        return explain_handover(
            Handover(
                name,
                self._wanted[name],
                self._own.get(name),
                self._pair.first.candidate.inputs.get(name),
                before.candidate.inputs.get(name),
                before.reference.inputs.get(before.input_links.get(name, name)),
                self._is_carried(name),
                bool(hugging_face.slot_of(name)),
            )
        )

    def _explain(self, name: str) -> Named:
        if name in self._pair.stale_inputs:
            return Named(STATE, _STALE)
        if self.is_later and (named := self.between_calls(name)):
            return named
        if name not in self._own:
            return Named("missing", "The reference passes it, and the candidate does not.")
        shared = {each: self._wanted[each] for each in self._own if each in self._wanted}
        inputs = Inputs(shared, self._own, self._sample)
        named = (
            explain_state(name, inputs) if self._is_carried(name) else explain_input(name, inputs)
        )
        if self.is_later and not named.kind:
            return Named(
                "", "No usual mistake explains it. Check how it is made from the earlier outputs."
            )
        return named

    def _fault(self, named: Named, names: list[str]) -> InputFault:
        lead, (ours, theirs) = names[0], self.values(names[0])
        gap = describe_gap(ours, theirs) if lead in self._own else "it is not passed"
        start = "This input differs"
        if self.is_later:
            earlier = self._guided.steps[: self._pair.position]
            do_agree = all(each.pair.gap.may_be_rounding and not each.differing for each in earlier)
            start = (
                _LATER_DIFFERS if do_agree else "With the earlier calls corrected, it still differs"
            )
        seen = f"{start}: {gap}.{_also_in(names)}"
        place = place_of(self._pair)
        fault = Fault("inputs", "preprocessing", lead, *place, ours, theirs, seen, named)
        if self.is_later:
            is_tie = named.kind == TIE
            fault = replace(fault, stage="between-calls", cause="tie" if is_tie else "handover")
        lingers = not is_float(ours) and not is_auxiliary(lead)
        return InputFault(fault, self.step, lingers)


def choice_after(
    pair: Pair, ours: Array, theirs: Array, *, is_guided: bool, are_tokens: bool = False
) -> Named | None:
    """Explain differing ids as different choices from the scores that a pair's calls gave.

    With `is_guided`, the candidate chose from the reference's outputs.
    """
    scores = {}
    for name, expected in pair.reference_outputs().items():
        if not hugging_face.slot_of(name):
            own = pair.candidate.outputs[name]
            scores[name] = expected, own
            if is_guided and own.ndim and own.shape[-1:] == expected.shape[-1:]:
                scores[name] = expected, _with_last(own, expected)
    count = sum(1 for _ in pair.earlier())
    step = f"step {count}" if count == pair.position else f"step {count} (call {pair.position})"
    return explain_choice(ours, theirs, scores, step, are_tokens=are_tokens)


def _also_in(names: list[str]) -> str:
    _, *others = dict.fromkeys(map(group_of, names))
    shown = [each if each == _CACHE else repr(each) for each in others]
    return f" It also shows in {listed(shown, 4)}." if shown else ""


def _with_last(own: Array, expected: Array) -> Array:
    """Return `own` with its last position taken from `expected`, or else `expected` whole."""
    if own.ndim != 3 or expected.ndim != 3 or len(own) != len(expected) or not own.size:
        return expected
    return np.concatenate([own[:, :-1], expected[:, -1:].astype(own.dtype)], 1)


def group_of(name: str) -> str:
    """Return the group that an input is reported under. All tensors of a cache share one."""
    return _CACHE if hugging_face.slot_of(name) else name
