"""Widens a region whose fault shows only together with what came just before it."""

from __future__ import annotations

from divergence.bisector.finding import Finding
from divergence.bisector.search import Search
from divergence.graph.program import boundary, in_order


def mark_extra(search: Search, finding: Finding) -> None:
    """Where the right value was already there, the nodes since then are the surplus."""
    reference, candidate = search.reference, search.candidate
    right = reference.origin(finding.target)
    for name in boundary(finding.nodes):
        if name in search.pairs and reference.origin(search.pairs[name].target) == right:
            finding.extra = [node for node in finding.nodes if not candidate.is_alias(node)]
            if finding.extra:
                start = candidate.origin(name)
                earlier = search.region(start, right)
                reshapes = candidate.descendants([start], set(candidate.ancestors([name])))
                views = reference.descendants([right], set(reference.ancestors([finding.target])))
                finding.nodes = in_order({*earlier.nodes, *reshapes, *finding.nodes})
                finding.ops = in_order({*earlier.ops, *views, *finding.ops})
                finding.op = earlier.op
            return


def take_in_repeat(search: Search, finding: Finding, repeats: set[str]) -> None:
    """A Slice with its sibling's bounds equals a right value, and is the fault all the same."""
    ops = search.reference.working(finding.ops)
    if finding.extra or len(ops) != len(search.candidate.working(finding.nodes)) + 1:
        return
    for name in filter(repeats.__contains__, boundary(finding.nodes)):
        node = search.candidate.producer[name]
        if node.kind.lower() == ops[0].kind.lower():
            earlier = search.region(name, search.pairs[name].target)
            finding.nodes = in_order({*earlier.nodes, *finding.nodes})
            finding.node, finding.op = node, ops[0]
