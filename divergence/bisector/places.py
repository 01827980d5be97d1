"""Which of the user's modules and lines a candidate's ops stand for."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from divergence.bisector.finding import Finding
from divergence.bisector.search import Search
from divergence.graph.program import Op, Place, Program


def locate(search: Search, finding: Finding) -> Place:
    """Prefer what was seen while the module ran to what an exporter wrote down."""
    seen = search.reference.place(finding.op) if finding.op else Place()
    written = search.candidate.place(finding.node)
    if not search.candidate.is_graph:
        # Between two modules, the candidate's code is the one to mend, if it has any for this.
        return seen if finding.missing else written
    if (
        finding.extra or not finding.op
    ) and written.module is not None:  # the reference ran nothing
        return replace(written, module=_known_module(search.reference, written.module))
    # Hooks do not fire inside a scripted or exported module, so its scopes go deeper.
    opaque = seen.module is None or (finding.op and search.reference.is_opaque(finding.op))
    module = written.module if opaque and written.module is not None else seen.module
    return Place(module, seen.source or written.source)


def owners(search: Search) -> dict[Op, str | None]:
    """Return each candidate op's module: that of the reference op which it was paired with."""
    reference, candidate = search.reference, search.candidate
    found: dict[Op, str | None] = {}
    for region in _regions(search) if candidate.is_graph and not reference.is_graph else ():
        region.op = region.op or reference.producer.get(region.target)
        module = locate(search, region).module
        found.update((node, module) for node in region.nodes if node not in found)
    return {op: found[op] if op in found else candidate.place(op).module for op in candidate.ops}


def absorbers(search: Search) -> dict[str | None, set[Op]]:
    """Return, for each module, the candidate ops whose regions hold one of its ops."""
    found: dict[str | None, set[Op]] = {}
    for region in _regions(search):
        for op in search.reference.computing(region.ops):
            found.setdefault(search.reference.place(op).module, set()).add(region.node)
    return found


def _regions(search: Search) -> Iterator[Finding]:
    for name, pair in search.pairs.items():
        if name in search.candidate.producer:
            yield search.region(name, pair.target)


def _known_module(reference: Program, name: str) -> str:
    """The TorchScript exporter calls the fourth run of module `a` by the name `a_3`."""
    first = re.sub(r"_\d+(?=\.|$)", "", name)
    return first if name not in reference.modules and first in reference.modules else name
