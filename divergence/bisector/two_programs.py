"""The export and model steps, whose two ends are built differently."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from divergence.bisector.align import align
from divergence.bisector.amplify import follow_drift
from divergence.bisector.inside import look_inside
from divergence.bisector.outcome import Outcome
from divergence.bisector.rank import rank
from divergence.bisector.search import Search
from divergence.graph import kinds
from divergence.graph.program import Program
from divergence.progress import tracker

# Tells whether mending what a search found was seen to make the two sides agree.
IsCured = Callable[[Outcome, Search], bool]


def search_two_programs(
    outcome: Outcome, links: Iterable[tuple[str, str]], is_cured: IsCured, *, thorough: bool
) -> Search:
    """`links` pairs the inputs of the user's reference with those of their candidate."""
    stride = outcome.stride
    tracker().begin("Recording both sides")
    plain, tested = stride.plain.program(outcome.notes), stride.tested.program(outcome.notes)
    pairs = (link if stride.flipped else link[::-1] for link in links)
    inputs = {a: b for a, b in pairs if a in tested.feeds and b in plain.feeds}
    outcome.allowed = max(plain.coarsest(), tested.coarsest())
    lossy = tested.narrowest() > plain.narrowest() or _is_quantised(tested) > _is_quantised(plain)

    def walk(reference: Program, candidate: Program) -> Search:
        search = outcome.new_search(reference, candidate)
        search.lossy = lossy
        align(search, inputs, thorough=thorough)
        lone = len(search.findings) == 1 and not (lossy or outcome.agreement.agrees)
        if lone and is_cured(outcome, search):  # that run has measured it already
            search.findings[0].effect = outcome.agreement.spread
        rank(search)
        if not lossy and not outcome.is_explained_by(search):
            follow_drift(search)
            rank(search)
        _accumulate(search)
        return search

    return look_inside(walk(plain, tested), walk)


def _accumulate(search: Search) -> None:
    """Estimate each pair's error in the two free runs from their fingerprints."""
    reference, candidate = search.reference, search.candidate
    for name, pair in search.pairs.items():
        ours, theirs = candidate.prints.get(name), reference.prints.get(pair.target)
        if ours and theirs and name in candidate.producer:
            search.accumulated[candidate.producer[name]] = theirs.distance(ours)


def _is_quantised(program: Program) -> bool:
    return any(kinds.quantises(op.kind) for op in program.ops)
