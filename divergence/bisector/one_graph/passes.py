"""Finds the fewest optimiser passes to disable."""

from collections.abc import Callable
from functools import cache

from divergence.bisector.one_graph.fusions import first_true
from divergence.bisector.one_graph.windows import Windows
from divergence.numerics.tolerances import MUCH_OF, RESOLVED
from divergence.progress import log, tracker
from divergence.search.finding import Finding, Kind, Region
from divergence.search.stage_result import StageResult
from divergence.search.state import Search


def name_passes(result: StageResult, search: Search) -> dict[Region, tuple[str, ...]]:
    """Return the passes to disable for each finding that is a fault of the optimiser."""
    windows = Windows(search)
    faults = [
        each
        for each in search.findings
        if not (each.local.kind is Kind.AMPLIFIES or each.local.kind is Kind.VARIES)
    ]
    return {each.region: _passes_behind(result, windows, each) for each in faults}


def _passes_behind(result: StageResult, windows: Windows, finding: Finding) -> tuple[str, ...]:
    """Return the passes to disable for one finding.

    They are searched for on the small pattern, which is quick, and confirmed on the whole model.
    """
    subject, before = result.stage.graphs[1], result.agreement
    backend, threshold = subject.backend, finding.local.difference.share(MUCH_OF)
    nodes = windows.program.without_constants(finding.region.nodes)
    tracker().begin("Bisecting passes")

    def resolves_pattern(names: tuple[str, ...]) -> bool:
        return not windows.probe(nodes, backend=backend.without_passes(names)).exceeds(threshold)

    def resolves_model(names: tuple[str, ...]) -> bool:
        outputs = subject.varied(backend=backend.without_passes(names)).run_fresh()
        after = result.against_baseline(outputs)
        return after.agrees or after.error < min(before.error, 1) / RESOLVED

    found = fewest_passes(backend.passes(), resolves_pattern)
    # In its full context, another pass may take the pattern once these are out of the way.
    if len(windows.search.findings) == 1 and not before.agrees and not resolves_model(found):
        found = fewest_passes(backend.passes(), resolves_model) or found
    log.debug("passes behind %r: %s", finding.region.node.label, found)
    return found


def fewest_passes(
    names: tuple[str, ...], resolves: Callable[[tuple[str, ...]], bool]
) -> tuple[str, ...]:
    """Return a minimal set of passes whose disabling `resolves` the fault, or () if none does.

    A later pass can repeat the mistake once the first is out of its way, so it may take several.
    """
    resolved = cache(resolves)
    if not resolved(names):
        return ()
    needed: tuple[str, ...] = ()
    while names and not (needed and resolved(needed)):
        count = first_true(len(names), lambda n: resolved(needed + names[:n]))  # noqa: B023
        needed, names = (*needed, names[count - 1]), names[: count - 1]
    return needed
