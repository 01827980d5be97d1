"""Finds the fewest optimiser passes to disable."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from divergence.bisector.finding import Finding
from divergence.bisector.fusions import first_true
from divergence.bisector.outcome import Outcome
from divergence.bisector.rungs import GraphRung
from divergence.bisector.windows import Windows
from divergence.progress import tracker
from divergence.runtime.backend import Ort
from divergence.runtime.passes import optimizer_names


def name_passes(outcome: Outcome, windows: Windows, finding: Finding) -> tuple[str, ...]:
    """Search on the small pattern, which is quick, and confirm on the whole model."""
    tested, before = outcome.stride.tested, outcome.agreement
    assert isinstance(tested, GraphRung) and isinstance(tested.backend, Ort)
    backend, threshold = tested.backend, finding.difference.share(8)
    nodes = windows.program.without_constants(finding.nodes)
    tracker().begin("Bisecting passes")

    def cures_pattern(names: tuple[str, ...]) -> bool:
        return not windows.probe(nodes, backend=backend.without(names)).exceeds(threshold)

    def cures_model(names: tuple[str, ...]) -> bool:
        after = outcome.against_plain(tested.varied(backend=backend.without(names)).control())
        return after.agrees or after.error < min(before.error, 1) / 30

    found = _fewest(cures_pattern)
    # In its full context, another pass may take the pattern once these are out of the way.
    if len(windows.search.findings) == 1 and not before.agrees and not cures_model(found):
        return _fewest(cures_model) or found
    return found


def _fewest(cures: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
    """Return passes that cure together and of which none can be spared, or () if none do.

    A later pass can repeat the mistake once the first is out of its way, so it may take several.
    """
    cured, names = cache(cures), optimizer_names()
    if not cured(names):
        return ()
    needed: tuple[str, ...] = ()
    while names and not (needed and cured(needed)):
        count = first_true(len(names), lambda n: cured(needed + names[:n]))  # noqa: B023
        needed, names = (*needed, names[count - 1]), names[: count - 1]
    return needed
