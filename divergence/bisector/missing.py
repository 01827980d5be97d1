"""Finds the reference ops that the candidate leaves out: without them, both sides agree."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, chain, islice, product

import numpy as np

from divergence.bisector.finding import Finding, principal
from divergence.bisector.search import Search
from divergence.graph import kinds
from divergence.graph.program import Op, boundary, products
from divergence.numerics.compare import compare
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.values import shaped_like

_SHORTCUTS = 16
_TAIL = 256  # ops at the end of a region that shortcuts are looked for in


def find_missing(search: Search) -> None:
    """Find what each region lacks, and the other regions that only show the same loss."""
    for finding in search.findings:
        _find(search, finding)
    losses = [finding for finding in search.findings if finding.shortcut][:_SHORTCUTS]
    for loss, finding in product(losses, list(search.findings)):
        assert loss.shortcut is not None
        source, skipped = loss.shortcut
        if finding.missing or finding.raised or finding not in search.findings:
            continue
        if _agrees_without(search, finding, source, skipped):
            finding.missing, finding.op = loss.missing, loss.op
        elif _agrees_without(search, finding, skipped, source):
            search.findings.remove(finding)  # it was right until the search corrected its input


def _find(search: Search, finding: Finding) -> None:
    """Set `finding.missing`, and move the blame to those ops and the node that should read them."""
    working = set(search.reference.working(finding.ops))
    if not working or finding.raised or finding.rounding or finding.extra or search.lossy:
        return
    passes_on = _only_passes_on(search, finding)
    cuts = [islice(propose(search, finding), _SHORTCUTS) for propose in (_shortcuts, _long_cuts)]
    for source, skipped in chain(*cuts):
        known = {source, *boundary(finding.ops)}
        between = search.reference.ancestors([skipped], known.__contains__)
        between = [op for op in between if op in finding.ops]
        # Nodes that do nothing in place of one op translate it badly; they do not leave it out.
        if working <= set(between) and not (passes_on or _ends_early(search, finding, source)):
            continue
        if _agrees_without(search, finding, source, skipped):
            finding.shortcut = source, skipped
            _blame(search, finding, between, source)
            return


def _only_passes_on(search: Search, finding: Finding) -> bool:
    """A Cast does too, unless it stands for a conversion or a rounding."""
    converts = any(
        op.kind in kinds.STEPPED or op.kind == "_to_copy"
        for op in search.reference.working(finding.ops)
    )
    return all(
        kinds.weight(op.kind) <= 1 or (op.kind == "Cast" and not converts) for op in finding.nodes
    )


def _agrees_without(search: Search, finding: Finding, source: str, skipped: str) -> bool:
    """Tell whether the reference gives the candidate's result with `source` for `skipped`."""
    reference, inside = search.reference, [name for op in finding.ops for name in op.outputs]
    views = [
        name
        for name in boundary(finding.ops)
        if reference.origin(name) == reference.origin(skipped)
    ]
    names = [skipped] if skipped in inside else views
    if not names:
        return False
    evidence = search.evidence(finding)
    inputs = evidence.reference_inputs
    value = np.asarray(inputs[source] if source in inputs else search.values.get(source))
    given = {name: shaped_like(value, reference.prints.get(name)) for name in names}
    result = search.run_reference(finding, evidence, given=given, reshape=False)
    if finding.difference.kind != "shape":
        result = shaped_like(result, evidence.actual)
    return compare(result, evidence.actual).error <= finding.allowed


def _ends_early(search: Search, finding: Finding, source: str) -> bool:
    """Tell whether the candidate's last node computes `source`, so that nothing follows it."""
    is_output = finding.value in search.candidate.outputs
    computed = source in search.reference.producer and source in search.matched
    return computed and is_output and source not in _read(search, finding)


def _shortcuts(search: Search, finding: Finding) -> Iterator[tuple[str, str]]:
    """Yield earlier values, each with a later one whose place it could take, nearest first."""
    reference, inside = search.reference, set(finding.ops)
    prints, found = reference.prints, []
    spare = max(products(finding.ops) - products(finding.nodes), 0)  # layers that have no node
    made = [name for op in finding.ops[-_TAIL:] for name in op.outputs]
    for source in [*boundary(finding.ops), *made]:
        if source in prints and source in reference.dynamic:
            later = reference.working(reference.descendants([source], inside))
            layers = accumulate(products([op]) for op in later)
            found += [
                (distance, source, op.outputs[0])
                for distance, (op, count) in enumerate(zip(later, layers, strict=True))
                if count <= spare
                and _can_replace(prints[source], prints.get(op.outputs[0]), distance)
            ]
    return ((source, name) for _, source, name in sorted(found, key=lambda item: item[0]))


def _long_cuts(search: Search, finding: Finding) -> Iterator[tuple[str, str]]:
    """Yield shortcuts from the nodes' own inputs that leave as many layers as the nodes have."""
    reference, layers, known = search.reference, products(finding.nodes), set(boundary(finding.ops))
    sources = [name for name in _read(search, finding) if name in reference.dynamic]
    for op in reversed(finding.ops[-_TAIL:]) if products(finding.ops) > layers else ():
        name = op.outputs[0]
        rest = reference.ancestors([finding.target], {name, *known}.__contains__)
        if products(rest) == layers and name != finding.target:
            for source in filter(reference.prints.__contains__, sources):
                if _can_replace(reference.prints[source], reference.prints.get(name), 1):
                    yield source, name


def _read(search: Search, finding: Finding) -> list[str]:
    """Return the reference values that the candidate's nodes start from."""
    return [search.pairs[name].target for name in boundary(finding.nodes) if name in search.pairs]


def _can_replace(source: Fingerprint, later: Fingerprint | None, distance: int) -> bool:
    """One op, such as a pad, may also change the size."""
    if later is None:
        return False
    resized = not distance and (len(source.shape), source.dtype) == (len(later.shape), later.dtype)
    return source.group == later.group or resized


def _blame(search: Search, finding: Finding, missing: list[Op], source: str) -> None:
    finding.missing = missing
    finding.op = op = principal(search.reference, missing)
    maker = search.reference.producer.get(source)
    if op and op.call and maker and maker.call is op.call:
        # The nodes before did translate this call, but only its first part.
        for name, pair in search.pairs.items():
            if pair.target == source and name in search.candidate.producer:
                finding.node = search.region(name, source).node
                return
    nodes = search.candidate.working(finding.nodes)
    if nodes:
        nodes += filter(
            search.candidate.live.__contains__, search.candidate.consumers[finding.value]
        )
    if source in search.matched and (readers := [node for node in nodes if node.kind != "Cast"]):
        finding.node = readers[0]
