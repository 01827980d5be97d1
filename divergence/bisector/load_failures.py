"""Finds the wrong stored shape or type that keeps a file from loading."""

from collections.abc import Iterable
from dataclasses import replace

from divergence.comparison.variants import Variant
from divergence.errors import LoadError
from divergence.graph.stored_types import Contradiction, first_contradiction, with_inferred_types
from divergence.numerics.compare import Failure, compare
from divergence.numerics.tolerances import UNRELATED_RMS
from divergence.search.finding import Finding, Impact, LocalError, Region, Tensors
from divergence.search.state import Search


def blocking_contradiction(subject: Variant) -> Contradiction | None:
    """Return the first contradiction, if the side does not load with it and does without."""
    if not (subject.is_graph and subject.failure and subject.failure.error is LoadError):
        return None
    if (found := first_contradiction(subject.model)) is None:
        return None
    failure = subject.varied(model=with_inferred_types(subject.model)).failure
    return None if failure and failure.error is LoadError else found


def follows_from(found: Contradiction, searches: Iterable[Search]) -> bool:
    """Tell whether a node that is wrong anyway gives the shape or type that is not as stored."""
    for search in searches:
        regions = [finding.region for finding in search.findings]
        nodes = search.subject.descendants(region.value for region in regions)
        nodes += [node for region in regions for node in region.nodes]
        if any(node.path[:1] == found.node.path for node in nodes):
            return True
    return False


def add_contradiction(search: Search, found: Contradiction, failure: Failure | None) -> None:
    region = Region([found.node], [], found.value, "", found.node, None)
    if pair := search.pairs.get(found.value):  # which gives it a module and a source line
        region = replace(
            search.region(found.value, pair.target), nodes=region.nodes, node=region.node
        )
    finding = Finding(region, LocalError(compare(None, failure)), Tensors({}, {}, None, failure))
    search.compared.add(found.node)
    search.add(finding, Impact(UNRELATED_RMS))
