"""Finds what keeps a file from loading: a wrong stored shape or type, or inputs that mix types."""

from collections.abc import Iterable
from dataclasses import replace

from divergence.comparison.variants import GraphVariant, Variant
from divergence.errors import LoadError
from divergence.graph.mixed_types import Mismatch, mismatches
from divergence.graph.model import Model
from divergence.graph.stored_types import Contradiction, first_contradiction, with_inferred_types
from divergence.numerics.compare import Failure, compare
from divergence.numerics.tolerances import UNRELATED_RMS
from divergence.rewriter.casts import with_casts
from divergence.rewriter.patch import apply
from divergence.search.finding import Finding, Impact, Kind, LocalError, Region, Tensors
from divergence.search.state import Search

Obstacle = Contradiction | Mismatch


def obstacle_to_loading(subject: Variant) -> Obstacle | None:
    """Return the first obstacle, if the side does not load with it and does once it is cured."""
    if not (subject.is_graph and subject.failure and subject.failure.error is LoadError):
        return None
    found = first_contradiction(subject.model)
    if found and _loads(subject, with_inferred_types(subject.model)):
        return found
    mixed = mismatches(subject.model)
    return (
        mixed[0] if mixed and _loads(subject, apply(subject.model, [with_casts(mixed)])) else None
    )


def _loads(subject: GraphVariant, model: Model) -> bool:
    failure = subject.varied(model=model).failure
    return not (failure and failure.error is LoadError)


def follows_from(found: Obstacle, searches: Iterable[Search]) -> bool:
    """Tell whether the obstacle's node is in a finding's region, or downstream of one."""
    for search in searches:
        faults = [each for each in search.findings if not _only_shows(found, each)]
        regions = [finding.region for finding in faults]
        nodes = search.subject.descendants(region.value for region in regions)
        nodes += [node for region in regions for node in region.nodes]
        if any(node.path[:1] == found.node.path for node in nodes):
            return True
    return False


def add_obstacle(search: Search, found: Obstacle, failure: Failure | None) -> None:
    """Add a finding for the obstacle, in place of those that are only its symptoms."""
    region = Region([found.node], [], found.value, "", found.node, None)
    holders = [each.region for each in search.findings if found.node in each.region.nodes]
    if pair := search.pairs.get(found.value):  # which gives it a module and a source line
        holders = [search.region(found.value, pair.target)]
    if holders:
        region = replace(holders[0], nodes=region.nodes, node=region.node)
    finding = Finding(region, LocalError(compare(None, failure)), Tensors({}, {}, None, failure))
    search.findings = [each for each in search.findings if not _only_shows(found, each)]
    search.compared.add(found.node)
    search.add(finding, Impact(UNRELATED_RMS))


def _only_shows(found: Obstacle, finding: Finding) -> bool:
    """Tell whether a finding is only a symptom of mixed types: a node that raises or rounds."""
    is_no_fault = finding.local.raised or finding.local.kind is Kind.ROUNDS
    return isinstance(found, Mismatch) and is_no_fault
