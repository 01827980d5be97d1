"""Proves that the sides had the same inputs, by ruling out the rivals of their pairing.

Nothing is run while the outputs agree. At the first sample on which they do not:

1. A rival is out if the outputs differ under it on an earlier sample.
2. A rival under which they agree wins.
3. Failing that, the pairing wins under which most inner values agree, or the outputs far better.
4. If nothing wins, the pairing holds unless a rival was as likely from the start.

A winner takes over only if the user's names and order allow it, and no sample has yet been judged
without it. In every other case there is a `doubt`, and no node may be blamed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from divergence import budgets
from divergence.comparison.pairing.binder import Binder
from divergence.comparison.pairing.binding import Binding, Known, Pairing, Partner, Rival, describe
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.variants import Variant
from divergence.errors import DivergenceError, MachineError
from divergence.numerics.compare import compare
from divergence.numerics.fingerprint import Fingerprint, Index
from divergence.numerics.tolerances import MOST_OF, accumulated_rounding
from divergence.progress import log

_REORDERED = "the inputs agree only in another order"

Rerun = Callable[[SampleRun, Binding], SampleRun]  # runs the side that is fed again


class _Tried(NamedTuple):
    run: SampleRun
    rival: Rival | None = None  # None for the pairing in use


class Proof:
    """Checks each sample's run against the rival pairings.

    `is_near` tells whether a run's outputs agree well enough to prove that the inputs were the
    same.
    """

    def __init__(self, binder: Binder, rerun: Rerun, is_near: Callable[[SampleRun], bool]) -> None:
        self._binder, self._rerun, self._is_near = binder, rerun, is_near
        self._witnesses: list[SampleRun] = []
        self.doubt = ""

    def check(self, run: SampleRun) -> SampleRun:
        """Return a sample's run, under another pairing if that is the right one."""
        if run.binding.doubt and not self._is_near(run):
            self._doubt(run, run.binding.doubt)
        if self.doubt or not self._binder.rivals or run.agreement.is_blank:
            return run
        if any(rival.is_as_likely for rival in self._binder.rivals):
            run = _noting_pairing(run)
        if not self._is_near(run):
            return self._settle(run)
        self._witnesses = [*self._witnesses, run][: budgets.WITNESSES]
        return run

    def _settle(self, run: SampleRun) -> SampleRun:
        """Try each rival on a sample whose outputs differ, by the rules at the top of this file."""
        tried, untold = [_Tried(run)], []
        for rival in self._binder.rivals:
            binding = _under(run, rival.pairing)
            if binding and _has_same_feeds(run.binding, binding):
                untold.append(rival)  # only a later sample can tell them apart
            elif binding and all(self._agrees_under(each, rival) for each in self._witnesses):
                tried.append(_Tried(self._rerun(run, binding), rival))
                if self._is_near(tried[-1].run):
                    return self._give_way(run, tried[-1], "No op is at fault: the sides agree")
        self._binder.rivals = untold
        winner = _clearly_best(tried)
        if winner and winner.rival:
            return self._give_way(run, winner, "The sides agree further")
        if winner is None and any(each.rival and each.rival.is_as_likely for each in tried):
            self._doubt(run, "They can be paired in several ways, and no values tell which.")
        return run

    def _agrees_under(self, witness: SampleRun, rival: Rival) -> bool:
        binding = _under(witness, rival.pairing)
        return binding is not None and self._is_near(self._rerun(witness, binding))

    def _give_way(self, run: SampleRun, winner: _Tried, how: str) -> SampleRun:
        """Adopt a rival's pairing if that is allowed; otherwise record a doubt."""
        assert winner.rival is not None
        self._binder.rivals = []
        changed = {
            name: Partner(partner.source, Known.VALUE)
            for name, partner in winner.rival.pairing.items()
            if partner.source != run.binding.pairing[name].source
        }
        if self._witnesses or not winner.rival.is_allowed:
            advice = "Pass them in that order, or export again with input_names in the right order."
            self._doubt(run, f"{how} with {describe(changed)}. {advice}")
            return run
        self._binder.pairing = pairing = {**run.binding.pairing, **changed}
        taken = replace(winner.run, binding=replace(winner.run.binding, pairing=pairing))
        return replace(_noting_pairing(taken), caveats=(*taken.caveats, _REORDERED))

    def _doubt(self, run: SampleRun, reason: str) -> None:
        if self.doubt:
            return
        words = ["The sides may not have had the same inputs, so no node was searched."]
        if run.binding.pairing:
            words.append(f"The inputs were paired as {describe(run.binding.pairing)}.")
        words.append(reason)
        for side, variant in (("reference", run.reference), ("candidate", run.candidate)):
            if failure := variant.failure:
                words.append(f"The {side} {failure.verb}: {failure.message}")
        self.doubt = " ".join(words)


def _noting_pairing(run: SampleRun) -> SampleRun:
    start = "The inputs could be paired in several ways"
    others = [note for note in run.notes if not note.startswith(start)]
    return replace(run, notes=(*others, f"{start}; used {describe(run.binding.pairing)}."))


def _under(run: SampleRun, pairing: Pairing) -> Binding | None:
    try:
        return run.binding.under(pairing)
    except MachineError:
        raise
    except DivergenceError:  # this sample's shapes rule it out
        return None


def _has_same_feeds(one: Binding, other: Binding) -> bool:
    ours, theirs = one.given[one.fed], other.given[other.fed]
    return not any(compare(ours[name], theirs[name]).error for name in ours)


def _clearly_best(tried: list[_Tried]) -> _Tried | None:
    """Return the pairing that agrees on most inner values, or else far better on the outputs."""
    if len(tried) == 1:
        return tried[0]
    fed = tried[0].run.binding.fed
    known = _inner_values(tried[0].run.variants[1 - fed])
    counts = [_count_shared(known, _inner_values(each.run.variants[fed])) for each in tried]
    log.debug("inner values that agree under each pairing: %s", counts)
    leaders = [each for each, count in zip(tried, counts, strict=True) if count == max(counts)]
    if len(leaders) == 1:
        return leaders[0]
    best, second, *_ = sorted(leaders, key=lambda each: each.run.agreement.relative_rms)
    if best.run.agreement.relative_rms < MOST_OF * second.run.agreement.relative_rms:
        return best
    # If the pairing in use is not among the leaders, it has lost even if its rivals tie.
    return None if leaders[0].rival is None else _Tried(best.run, _barred(best.rival))


def _barred(rival: Rival | None) -> Rival | None:
    return rival and rival._replace(is_allowed=False)


def _inner_values(variant: Variant) -> dict[str, Fingerprint]:
    """Return the fingerprints of what a side computes from its inputs, if it can show them."""
    if variant.is_graph:
        backend = variant.backend.switched("plain cpu") or variant.backend
        if backend.compiles or not backend.exposes_values:
            return {}
        variant = variant.varied(backend=backend)
    program = variant.program([])
    computed = program.input_dependent.intersection(program.producer)
    return {name: found for name, found in program.fingerprints.items() if name in computed}


def _count_shared(known: dict[str, Fingerprint], values: dict[str, Fingerprint]) -> int:
    index, tolerance, count = Index(known), accumulated_rounding(0.0), 0
    for value in values.values():
        near = index.near(value, tolerance)
        count += any(known[name].distance(value) <= tolerance for name in near)
    return count
