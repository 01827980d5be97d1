"""Finds what triggers a kernel's fault, by removing one thing at a time from the cut-out node."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from divergence import budgets
from divergence.causes.case import Case, once_per_search
from divergence.causes.messages import Evidence, show
from divergence.causes.runtime.sites import site_of
from divergence.causes.runtime.trigger_values import count_past_range, needed_values
from divergence.graph.dataflow import Node
from divergence.graph.model import Axis
from divergence.numerics.compare import compare
from divergence.numerics.tolerances import CLEAR_DRIFT
from divergence.rewriter.equivalents.site import replacement
from divergence.rewriter.equivalents.widening import WIDER
from divergence.rewriter.patch import with_attributes
from divergence.safety import attempt
from divergence.search.shrink import keeping, length_of, shrink
from divergence.search.specimen import Specimen

_TRIVIAL = 4  # up to this length, many ops have nothing to do that could go wrong


def trigger(case: Case) -> Evidence | None:
    """Say what the fault needs. That is worked out for the first suspect of each op type."""
    op_type = case.region.node.op_type
    if not case.is_leading or case.local.ends_the_worker or op_type in _explored(case):
        return None
    _explored(case).add(op_type)
    needs = attempt(lambda: list(_needs(case, Specimen.of(case.search, case.finding))))
    if not needs:
        return None
    if len(needs) == 1:
        return Evidence(" The fault needs {need}. Without that, the two agree.", need=needs[0])
    template = " The fault needs each of these: {needs}. Without any one of them, the two agree."
    return Evidence(template, needs="; ".join(needs))


@once_per_search
def _explored(case: Case) -> set[str]:
    return set()


def _needs(case: Case, specimen: Specimen) -> Iterator[str]:
    if not specimen.shows_fault:
        return
    kind = needed_values(specimen)
    if kind:
        yield kind.words(specimen)
    if case.graph_backend.compiles:  # other values need no new load, but all the rest do
        return
    if kind is None or kind.is_ordinary:
        yield from _size(specimen)
    if len(specimen.nodes) == 1:
        yield from _element_type(case, specimen)
        yield from _attributes(case, specimen)


def _size(specimen: Specimen) -> Iterator[str]:
    smallest, settled = shrink(specimen)
    error = compare(smallest.expected, smallest.actual).error
    grows_slowly = error < CLEAR_DRIFT * smallest.local.tolerance
    bounds = [group[0] for group in settled if _needs_length(smallest, group, grows_slowly)]
    if not bounds:
        return
    lengths = " by ".join(str(length_of(smallest, each)) for each in bounds)
    axes = " and ".join(str(at) for _, at in bounds)
    about = "about " if grows_slowly else ""
    words = f"a size of {about}{lengths} or more along {'axes' if bounds[1:] else 'axis'} {axes}"
    yield words + count_past_range(smallest)


def _needs_length(smallest: Specimen, group: Sequence[Axis], grows_slowly: bool) -> bool:
    """Tell whether the fault goes on a shorter axis, whichever positions are left out."""
    length = length_of(smallest, group[0])
    positions = np.arange(length)
    shorter = [np.delete(positions, at) for at in (-1, length // 2, length // 3)]
    if length <= _TRIVIAL:
        return False
    if grows_slowly:  # the rounding of one position more or less may then decide
        shorter = [positions[: length // 2], positions[length // 2 :], positions[::2]]
    elif not keeping(smallest, group, np.arange(length + 1) % length).shows_fault:
        return False  # it may need this very length, or an even one
    are_right = (smallest.is_cured_in(keeping(smallest, group, kept)) for kept in shorter)
    return all(are_right)


def _element_type(case: Case, specimen: Specimen) -> Iterator[str]:
    if (site := site_of(case.search, specimen.nodes[0], specimen.feeds)) is None:
        return
    for widened in filter(None, (replacement(site, form) for form in WIDER)):
        if specimen.is_cured_in(specimen.edited({site.node: widened.edit})):
            yield f"the type {site.data.dtype}"
            return


def _attributes(case: Case, specimen: Specimen) -> Iterator[str]:
    node = case.search.graphs[1].ops[specimen.nodes[0].index]
    for name in _optional_attributes(node, case.search.graphs[1].model.opset()):
        if specimen.is_cured_in(specimen.edited({node: with_attributes({name: None})})):
            yield f"{name}={show(node.attributes[name])}"


def _optional_attributes(node: Node, opset: int) -> list[str]:
    names = [each.name for each in node.proto.attribute if not each.HasField("g")]
    if onnx.defs.has(node.op_type, node.proto.domain):
        declared = onnx.defs.get_schema(node.op_type, opset, node.proto.domain).attributes
        names = [name for name in names if not declared[name].required]
    return names[: budgets.DROPPED_ATTRIBUTES]
