"""Which of the user's modules and lines a subject's ops stand for."""

import re
from collections.abc import Iterator
from dataclasses import replace

from divergence.program.op_types import kind_of
from divergence.program.program import Op, Place, Program, boundary
from divergence.search.finding import Region
from divergence.search.state import Search


def place_of_region(search: Search, region: Region) -> Place:
    """Return a region's module and source line.

    What was seen while the module ran is preferred to the exporter's metadata.
    """
    seen = search.baseline.place(region.op) if region.op else Place()
    written = search.subject.place(region.node)
    if search.subject.has_calls:
        # Between two modules, the subject's code is the one to fix, if it has any for this.
        return seen if region.missing else written
    if (region.extra or not region.op) and written.module is not None:  # the baseline ran nothing
        return replace(written, module=_known_module(search.baseline, written.module))
    # Hooks do not fire inside a scripted or exported module, so its scopes go deeper.
    opaque = seen.module is None or (region.op and search.baseline.is_opaque(region.op))
    module = written.module if opaque and written.module is not None else seen.module
    return Place(module, seen.source or written.source)


def place_of_node(search: Search, region: Region, node: Op) -> Place:
    """Return the place of one node of a region, which may span several modules."""
    kind = kind_of(node.op_type)
    ours, theirs = (
        [op for op in program.computing(ops) if kind_of(op.op_type) == kind]
        for program, ops in ((search.subject, region.nodes), (search.baseline, region.ops))
    )
    has_a_counterpart = node in ours and len(ours) == len(theirs) and not region.missing
    if has_a_counterpart and node is not region.node:
        region = replace(region, node=node, op=theirs[ours.index(node)])
    return place_of_region(search, region)


def unrecorded_inputs(search: Search, region: Region) -> list[str]:
    """Return the model's inputs that a region reads, if the subject is a recording without them."""
    recorded = search.graphs[1].backend.recorded if search.subject.can_be_cut else None
    inputs = (name for name in boundary(region.nodes) if name in search.subject.feeds)
    return [name for name in inputs if recorded and name not in recorded]


def owners(search: Search) -> dict[Op, str | None]:
    """Return each subject op's module: that of the baseline op which it was paired with."""
    baseline, subject = search.baseline, search.subject
    found: dict[Op, str | None] = {}
    if baseline.has_calls and not subject.has_calls:
        for region in _regions(search):
            op = region.op or baseline.producer.get(region.target)
            module = place_of_region(search, replace(region, op=op)).module
            found.update((node, module) for node in region.nodes if node not in found)
    return {op: found[op] if op in found else subject.place(op).module for op in subject.ops}


def absorbers(search: Search) -> dict[str | None, set[Op]]:
    """Return, for each module, the subject ops whose regions hold one of its ops."""
    found: dict[str | None, set[Op]] = {}
    for region in _regions(search):
        for op in search.baseline.computing(region.ops):
            found.setdefault(search.baseline.place(op).module, set()).add(region.node)
    return found


def _regions(search: Search) -> Iterator[Region]:
    for name, pair in search.pairs.items():
        if name in search.subject.producer:
            yield search.region(name, pair.target)


def _known_module(baseline: Program, name: str) -> str:
    """Strip the exporter's call counter from a module name that the baseline does not know.

    The TorchScript exporter calls the fourth run of module `a` by the name `a_3`.
    """
    first = re.sub(r"_\d+(?=\.|$)", "", name)
    return first if name not in baseline.modules and first in baseline.modules else name
