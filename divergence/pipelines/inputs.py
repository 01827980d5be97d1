"""Finds the inputs that differ in a guided run although they should not, and says why.

An input counts only if putting the candidate's own value back changes the call's outputs. Each is
reported once, at the first call where it differs.
"""

from typing import Any

from divergence.numerics.dtypes import Array, is_float
from divergence.pipelines.examined import Dependence, ExaminedCall, InputFault, group_of
from divergence.pipelines.guide import Guided, Step
from divergence.pipelines.links import is_alike
from divergence.pipelines.pair import Pair
from divergence.processing.choices import CHOICE
from divergence.processing.handover import HISTORY, MASK, POSITIONS, STATE


class InputSearch:
    """Collects the input faults of a guided run in `found`.

    `harmless` are the steps whose own inputs, although they differ, give the right outputs.
    """

    def __init__(self, guided: Guided, sample: Any, depends: Dependence) -> None:
        self._guided, self._sample, self._depends = guided, sample, depends
        self.found: list[InputFault] = []
        self.harmless: set[Step] = set()
        self.doubts: list[str] = []
        self._known: dict[Pair, set[str]] = {}  # by a family's first pair: inputs to skip

    def run(self) -> None:
        for step in self._guided.steps:
            if step.differing:
                self._take(step)

    def _take(self, step: Step) -> None:
        call = ExaminedCall(step, self._guided, self._sample, self._depends)
        astray_from = self._guided.astray_from
        if astray_from is not None and step.pair.position > astray_from and call.is_later:
            return  # it inherits a difference
        known = self._known.setdefault(step.pair.first, set())
        names = [name for name in step.differing if self._may_be_new(call, name, known)]
        inherited = [name for name in names if call.is_inherited(name) or self._repeats(call, name)]
        known.update(map(group_of, inherited))
        names = [name for name in names if name not in inherited and not call.only_rounds(name)]
        if not names:
            return
        if not call.matters(names):
            if len(names) == len(step.differing) and call.agrees_as_it_is:
                self.harmless.add(step)
            return
        for found, members in call.faults(names):
            if doubt := self._doubt(found):
                self.doubts.append(doubt)
            else:
                self.found.append(found)
            known.update(map(group_of, members))

    def _doubt(self, found: InputFault) -> str:
        """Return a note if the fault may come from an output that could not be compared."""
        position, fault = found.step.pair.position, found.fault
        is_unexplained = fault.stage == "between-calls" and not fault.named.kind
        for pair in self._guided.pairing.pairs[:position] if is_unexplained else ():
            if pair.unpaired_output:
                return (
                    f"Input {fault.name!r} of call {position} differs. The cause may be in the "
                    f"program, or in output {pair.unpaired_output!r} of call {pair.position}, "
                    "which only the candidate's model has."
                )
        return ""

    def _may_be_new(self, call: ExaminedCall, name: str, known: set[str]) -> bool:
        """Tell whether an input's difference may be a new fault, not the effect of a known one.

        A program keeps the tokens and sizes that it made itself, so after a fault in those many
        later inputs differ too. Such an input counts only if it shows a recognised mistake of
        another kind.
        """
        disturbing = [each for each in self.found if _is_about_ids_or_sizes(*each.values)]
        first = call.step.pair.first
        own = [each for each in self.found if each.step.pair.first is first]
        is_in_same_loop = any(each.step.pair.first is first for each in disturbing)
        may_follow = disturbing and _is_about_ids_or_sizes(*call.values(name))
        if not (is_in_same_loop or (may_follow and call.is_later)):
            return group_of(name) not in known
        named = call.between_calls(name)
        kinds = {each.fault.named.kind for each in own}
        if named is None or named.kind in kinds:
            return False
        if named.kind == CHOICE:
            return not any(each.fault.name == name and each.fault.stage != "inputs" for each in own)
        return named.kind in (STATE, MASK, POSITIONS) and kinds.isdisjoint((STATE, HISTORY))

    def _repeats(self, call: ExaminedCall, name: str) -> bool:
        """Tell whether an earlier fault has these values, as when two models share an input."""
        return any(all(map(is_alike, each.values, call.values(name))) for each in self.found)


def _is_about_ids_or_sizes(ours: Array, theirs: Array) -> bool:
    return not is_float(ours) or ours.shape != theirs.shape
