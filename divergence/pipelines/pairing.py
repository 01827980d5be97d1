"""Pairs the calls of two programs.

First the models are matched, by their first calls. A model that is left over may continue another,
as a decoder's file for the later steps does. Such models form a family, and within a family the
calls pair in order.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean

from divergence import budgets
from divergence.numerics.fingerprint import Fingerprint
from divergence.pipelines.calls import Call, Model, Run
from divergence.pipelines.chunks import are_divided_differently, is_loop
from divergence.pipelines.links import SIMILAR, is_reshaped, link_inputs, similarity
from divergence.pipelines.pair import Memo, Pair

_ORDER_WEIGHT = 0.05  # penalty for each place out of order; similarities are up to 1


@dataclass(eq=False)
class Family:
    """Models of the reference, and the candidate's that do their work."""

    models: tuple[set[Model], set[Model]]
    is_unordered: bool = False  # so that calls pair by their inputs
    warm_ups: int = 0  # first calls of the candidate's, which have no partner

    def calls_in(self, side: int, run: Run) -> list[Call]:
        return [each for each in run.calls if each.model in self.models[side]]


@dataclass
class _Progress:
    waiting: list[Call]  # the reference's calls that have no partner yet
    warm_ups: int
    last: Pair | None = None


@dataclass
class Pairing:
    """Pairs the candidate's calls one at a time, so it also works while the program runs."""

    families: list[Family]
    reference: Run
    pairs: list[Pair] = field(default_factory=list)
    _progress: dict[Family, _Progress] = field(default_factory=dict)
    memo: Memo = field(default_factory=Memo)

    def add(self, call: Call) -> Pair | None:
        family = next((each for each in self.families if call.model in each.models[1]), None)
        if family is None:
            return None
        if family not in self._progress:
            self._progress[family] = _Progress(family.calls_in(0, self.reference), family.warm_ups)
        progress = self._progress[family]
        if progress.warm_ups or not progress.waiting:
            progress.warm_ups = max(progress.warm_ups - 1, 0)
            return None
        at = _nearest(progress.waiting, call) if family.is_unordered else 0
        progress.last = Pair(
            progress.waiting.pop(at), call, len(self.pairs), progress.last, self.memo
        )
        self.pairs.append(progress.last)
        return progress.last

    def strays(self, candidate: Run) -> tuple[list[Call], list[Call]]:
        """Return each side's calls of models that the other side has nothing like."""
        found = []
        for side, run in enumerate((self.reference, candidate)):
            known = {model for each in self.families for model in each.models[side]}
            found.append([each for each in run.model_calls if each.model not in known])
        return found[0], found[1]

    def uneven(self, candidate: Run) -> list[tuple[list[Call], list[Call]]]:
        """Return both sides' calls of each family that one side calls more often."""
        found = []
        for family in self.families:
            ours, theirs = family.calls_in(0, self.reference), family.calls_in(1, candidate)
            if len(ours) != len(theirs) - family.warm_ups:
                found.append((ours, theirs[family.warm_ups :]))
        return found


def pair_calls(reference: Run, candidate: Run) -> Pairing:
    pairing = Pairing(families_of(reference, candidate), reference)
    for call in candidate.calls:
        pairing.add(call)
    return pairing


def families_of(reference: Run, candidate: Run) -> list[Family]:
    runs = reference, candidate
    families = _matched(_first_calls(reference.model_calls), _first_calls(candidate.model_calls))
    for side in (1, 0):
        for first in _left_over(runs[side].model_calls, side, families):
            _join(first, side, families, runs)
    # What is still left may be the export of a module that has no weights.
    left = [_left_over(run.calls, side, families) for side, run in enumerate(runs)]
    families += _matched(*left, needs_a_session=True)
    comparable = []
    for family in families:
        ours, theirs = family.calls_in(0, reference), family.calls_in(1, candidate)
        _find_order(family, ours, theirs)
        is_shuffled = family.is_unordered and len(ours) == len(theirs)
        if is_shuffled or not are_divided_differently(ours, theirs[family.warm_ups :]):
            comparable.append(family)
    return comparable


def _first_calls(calls: Iterable[Call]) -> list[Call]:
    first: dict[Model, Call] = {}
    for call in calls:
        first.setdefault(call.model, call)
    return list(first.values())


def _left_over(calls: list[Call], side: int, families: list[Family]) -> list[Call]:
    known = {model for each in families for model in each.models[side]}
    return [each for each in _first_calls(calls) if each.model not in known]


def _matched(
    ours: list[Call], theirs: list[Call], *, needs_a_session: bool = False
) -> list[Family]:
    """Match models one to one, those with the most similar first calls first."""
    scored = []
    for (i, one), (j, other) in product(enumerate(ours), enumerate(theirs)):
        if needs_a_session and not (one.model.is_session or other.model.is_session):
            continue
        score = _affinity(one, other)
        if score is not None and not (needs_a_session and score < 1 + SIMILAR):
            scored.append((_ORDER_WEIGHT * abs(i - j) - score, i, j))
    partners: dict[int, int] = {}
    for _, i, j in sorted(scored):
        if i not in partners and j not in partners.values():
            partners[i] = j
    return [Family(({ours[i].model}, {theirs[j].model})) for i, j in sorted(partners.items())]


def _join(first: Call, side: int, families: list[Family], runs: tuple[Run, Run]) -> None:
    """Add a left-over model to the family where the other side's next call best fits `first`."""
    earlier = runs[side].calls[: runs[side].calls.index(first)]
    counts = Counter(call.model for call in earlier)
    scored = []
    for family in families:
        position = sum(counts[model] for model in family.models[side])
        others = family.calls_in(1 - side, runs[1 - side])
        own = family.calls_in(side, runs[side])
        if len(own) < len(others) and position < len(others):
            score = _affinity(*((others[position], first) if side else (first, others[position])))
            if score is not None and score >= 1:
                scored.append((score, family))
    if scored:
        max(scored, key=lambda each: each[0])[1].models[side].add(first.model)


def _affinity(ours: Call, theirs: Call) -> float | None:
    """Score how well two calls go together: 1 for outputs of like shapes, and more for values."""
    pair = Pair(ours, theirs, 0, None, Memo())
    inputs = [(ours.inputs[a], theirs.inputs[b]) for b, a in pair.input_links.items()]
    outputs = [(ours.outputs[a], theirs.outputs[b]) for b, a in pair.output_links.items()]
    has_raised, is_unread = ours.error or theirs.error, ours.unread or theirs.unread
    if not (inputs or is_unread) or not (outputs or has_raised):
        return None
    fits = has_raised or any(is_reshaped(*each) or pair.shared_part(*each) for each in outputs)
    scores = [
        fmean(max(similarity(*each), 0) for each in values[:8])
        for values in (inputs, outputs)
        if values
    ]
    return bool(fits) + sum(scores)


def _find_order(family: Family, ours: list[Call], theirs: list[Call]) -> None:
    """Set a family's `is_unordered` and `warm_ups` from its calls' inputs and threads."""
    if len(ours) == len(theirs) == 1:
        return
    is_threaded = any(len({call.thread for call in calls}) > 1 for calls in (ours, theirs))
    distance = _distance(ours[0], theirs[0])
    surplus = len(theirs) - len(ours)
    if surplus > 0 and not is_threaded and _distance(ours[0], theirs[surplus]) < distance / 4:
        family.warm_ups = surplus
        return
    is_elsewhere = (
        distance > 1e-3 and _distance(ours[_nearest(ours, theirs[0])], theirs[0]) < distance / 4
    )
    are_independent = len({tuple(call.inputs) for call in ours}) == 1 and not is_loop(ours)
    family.is_unordered = (is_threaded or is_elsewhere) and are_independent


def _nearest(waiting: list[Call], call: Call) -> int:
    distances = [_distance(each, call) for each in waiting[: budgets.UNORDERED_CALLS]]
    return distances.index(min(distances))


def _distance(ours: Call, theirs: Call) -> float:
    """Return how far two calls' inputs are apart: about 1 if they are unrelated."""
    gaps = []
    for name, source in link_inputs(ours.inputs, theirs.inputs).items():
        one, other = Fingerprint.of(ours.inputs[source]), Fingerprint.of(theirs.inputs[name])
        if one and other:
            gaps.append(min(one.gap(other), 2.0) if one.size == other.size else 2.0)
    return fmean(gaps) if gaps else 0.0
