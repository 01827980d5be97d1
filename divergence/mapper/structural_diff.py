"""Finds the ops that only one side has: without them, both sides agree."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from divergence import budgets
from divergence.numerics.compare import agree, compare
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.handle import is_tensor
from divergence.numerics.tolerances import INT8_RMS, MUCH_OF, quantised_remainder
from divergence.numerics.values import shaped_like
from divergence.program.op_types import QDQ, STEPPED, kind_of, prominence
from divergence.program.program import Op, boundary, in_order, products, results_of
from divergence.progress import log
from divergence.search.finding import Finding, Kind, Region, representative_op
from divergence.search.state import Search


class _Loss(NamedTuple):
    """The subject uses `source` where the baseline goes on to compute `skipped` from it."""

    region: Region
    source: str
    skipped: str


def find_missing(search: Search) -> None:
    """Find what each region lacks, and the other regions that only show the same loss."""
    found = {f: _find_loss(search, f) or _lost_ending(search, f) for f in search.findings}
    losses = list(filter(None, found.values()))[: budgets.SHORTCUTS]
    kept = []
    for finding, loss in found.items():
        region = loss.region if loss else _sharing(search, finding, losses)
        if region:
            kept.append(replace(finding, region=region))
    search.findings = kept


def _sharing(search: Search, finding: Finding, losses: list[_Loss]) -> Region | None:
    """Return a finding's region, marked with any of the `losses` that explains it too.

    Return None if the finding is no fault at all.
    """
    if finding.local.raised:
        return finding.region
    for loss in losses:
        if _agrees_without(search, finding, loss.source, loss.skipped):
            return replace(finding.region, missing=loss.region.missing, op=loss.region.op)
        if _agrees_without(search, finding, loss.skipped, loss.source):
            return None  # it was right until the search corrected its input
    return finding.region


def _lost_ending(search: Search, finding: Finding) -> _Loss | None:
    """Return the baseline's last ops as a loss, if the nodes' result is those ops' input.

    That happens where a graph ends early, or lacks a reshape that decides what the next op does.
    """
    region, baseline = finding.region, search.baseline
    is_output = region.value in search.subject.outputs
    if not region.nodes or region.extra or finding.local.raised:
        return None
    if finding.local.kind is Kind.ROUNDS:  # a narrow type's tolerance may hold the value before too
        return None
    source = baseline.origin(region.target)
    gives = partial(_gives, search, finding, cache(lambda: search.tensors(finding).actual))
    if is_output and source == region.target:
        read = boundary(region.ops)
        origins = set(map(baseline.origin, read))
        reshapes = reversed(baseline.ancestors(read, origins.__contains__))
        starts = dict.fromkeys([*read, *(op.inputs[0] for op in reshapes if baseline.is_alias(op))])
        source = next(filter(gives, starts), "")
    elif search.subject.is_alias(region.nodes[-1]) or source == region.target:
        return None
    if not source or not gives(source):
        return None
    missing = baseline.descendants([source], set(baseline.ancestors([region.target])))
    op, node = representative_op(baseline, missing), search.subject.producer[region.value]
    if source in _read(search, region) and _idles(search, region, op):
        return None
    return _Loss(replace(region, missing=missing, op=op, node=node), source, region.target)


def _gives(search: Search, finding: Finding, result: Callable[[], Any], name: str) -> bool:
    """Tell whether a region's result equals the baseline value `name`, also in shape."""
    if name not in search.baseline.input_dependent:
        return False
    actual, recorded = result(), search.baseline.fingerprints.get(name)
    if recorded and is_tensor(actual) and recorded.shape != actual.shape:
        return False  # known without running up to that value
    value = search.values.get(name)
    if np.shape(value) != np.shape(actual):
        return False
    left, seen = compare(value, actual, by_parts=finding.local.by_parts), finding.local.difference
    is_near = agree(value, actual) or (search.reduced_precision and left.relative_rms <= INT8_RMS)
    return is_near and left.error <= seen.share(MUCH_OF)


def _find_loss(search: Search, finding: Finding) -> _Loss | None:
    """Return the baseline ops that a region lacks, if skipping them reproduces its result."""
    region, working = finding.region, set(search.baseline.working(finding.region.ops))
    if not working or finding.local.raised or region.extra:
        return None
    if search.reduced_precision and not _may_lack_an_op(search, finding):
        return None
    if not search.baseline.has_calls and len(search.subject.working(region.nodes)) == len(working):
        return None  # each node has its op
    passes_on = _only_passes_on(search, region)
    short = islice(_shortcuts(search, region), budgets.SHORTCUTS)
    long = islice(_long_cuts(search, region), budgets.SHORTCUTS)
    for source, skipped in chain(short, long):
        known = {source, *boundary(region.ops)}
        between = search.baseline.ancestors([skipped], known.__contains__)
        missing = [op for op in between if op in region.ops]
        skips_all = working <= set(missing)
        if skips_all and not passes_on and not _ends_early(search, region, source):
            continue  # these ops have nodes, so they are mistranslated and not missing
        op = representative_op(search.baseline, missing)
        if _agrees_without(search, finding, source, skipped) and not _idles(search, region, op):
            node = _node_to_blame(search, region, op, source)
            log.debug("missing: %s; blaming %r", search.baseline.describe(skipped), node.label)
            return _Loss(replace(region, missing=missing, op=op, node=node), source, skipped)
    return None


def _may_lack_an_op(search: Search, finding: Finding) -> bool:
    """Tell whether a region with fewer bits is past its rounding, and lacks some kind of op."""
    region, local = finding.region, finding.local
    is_slight = region.is_quantised and local.difference.relative_rms <= INT8_RMS
    if local.kind is Kind.ROUNDS or is_slight:
        return False
    # Nothing is equal here, so the region may have been ended one node early.
    subject, names = search.subject, [region.value]
    for name in names:
        names += [op.outputs[0] for op in subject.consumers[name] if op.op_type in QDQ]
    readers = [op for name in names for op in subject.consumers[name]]
    ours = {kind_of(node.op_type.removeprefix("QLinear")) for node in [*region.nodes, *readers]}
    theirs = [op for op in search.baseline.computing(region.ops) if not products([op])]
    return any(kind_of(op.op_type) not in ours for op in theirs)


def _idles(search: Search, region: Region, op: Op | None) -> bool:
    """Tell whether a seemingly missing op does have a node, which a wrong setting makes a no-op."""
    if op is None:
        return False
    prints = search.subject.fingerprints
    for node in search.subject.working(region.nodes):
        if kind_of(node.op_type) == kind_of(op.op_type):
            before, after = prints.get(node.inputs[0]), prints.get(node.outputs[0])
            if before and after and not before.distance(after):
                return True
    return False


def _only_passes_on(search: Search, region: Region) -> bool:
    """Tell whether the nodes compute nothing.

    A Cast counts as computing only if the baseline's ops also convert or round to a step.
    """
    converts = any(
        op.op_type in STEPPED or op.op_type == "_to_copy"
        for op in search.baseline.working(region.ops)
    )
    idle = {"Cast", *QDQ} if search.reduced_precision else {"Cast"}
    return all(
        prominence(op.op_type) <= 1 or (op.op_type in idle and not converts) for op in region.nodes
    )


def _agrees_without(search: Search, finding: Finding, source: str, skipped: str) -> bool:
    """Tell whether the baseline gives the subject's result once `source` replaces `skipped`."""
    baseline, ops = search.baseline, finding.region.ops
    if skipped in results_of(ops):
        names = [skipped]
    else:  # the region may read it through a reshape
        origin = baseline.origin(skipped)
        names = [name for name in boundary(ops) if baseline.origin(name) == origin]
    if not names:
        return False
    tensors = search.tensors(finding)
    inputs = tensors.baseline_inputs
    value = inputs[source] if source in inputs else search.values.handle(source)
    value = value if is_tensor(value) else np.asarray(value)
    given = {name: shaped_like(value, baseline.fingerprints.get(name)) for name in names}
    result = baseline.result_as_handle(ops, inputs, finding.region.target, given)
    result = finding.local.aligned(result, tensors.actual)
    if search.reduced_precision and finding.region.is_quantised:
        left = quantised_remainder(finding.local.difference.relative_rms)
        return compare(result, tensors.actual).relative_rms <= left
    result = search.subject.rounded(finding.region.value, result)
    local = finding.local
    return compare(result, tensors.actual, by_parts=local.by_parts).error <= local.tolerance


def _ends_early(search: Search, region: Region, source: str) -> bool:
    """Tell whether the subject's last node computes `source`, so that nothing follows it."""
    is_output = region.value in search.subject.outputs
    computed = source in search.baseline.producer and source in search.matched
    return computed and is_output and source not in _read(search, region)


def _shortcuts(search: Search, region: Region) -> Iterator[tuple[str, str]]:
    """Yield earlier values, each with a later one whose place it could take, nearest first."""
    baseline, inside = search.baseline, set(region.ops)
    fingerprints, found = baseline.fingerprints, []
    spare = max(products(region.ops) - products(region.nodes), 0)  # layers that have no node
    for source in [*boundary(region.ops), *results_of(region.ops[-budgets.SHORTCUT_OPS :])]:
        if source not in fingerprints or source not in baseline.input_dependent:
            continue
        layers = 0
        for distance, op in enumerate(baseline.working(baseline.descendants([source], inside))):
            layers += products([op])
            if layers > spare:
                break
            if _can_replace(fingerprints[source], fingerprints.get(op.outputs[0]), distance):
                found.append((distance, source, op.outputs[0]))
    found.sort(key=lambda each: each[0])
    for _, source, name in found:
        yield source, name


def _long_cuts(search: Search, region: Region) -> Iterator[tuple[str, str]]:
    """Yield shortcuts from the nodes' inputs that leave both sides with equally many layers."""
    baseline, layers, known = search.baseline, products(region.nodes), set(boundary(region.ops))
    sources = [name for name in _read(search, region) if name in baseline.input_dependent]
    for op in reversed(region.ops[-budgets.SHORTCUT_OPS :]):
        name = op.outputs[0]
        rest = baseline.ancestors([region.target], {name, *known}.__contains__)
        if products(rest) == layers and name != region.target:
            for source in filter(baseline.fingerprints.__contains__, sources):
                if _can_replace(baseline.fingerprints[source], baseline.fingerprints.get(name), 1):
                    yield source, name


def _read(search: Search, region: Region) -> list[str]:
    """Return the baseline values that the subject's nodes start from."""
    return [search.pairs[name].target for name in boundary(region.nodes) if name in search.pairs]


def _can_replace(source: Fingerprint, later: Fingerprint | None, distance: int) -> bool:
    """Tell whether a value fits in a later one's place. One op, such as a pad, may resize it."""
    if later is None:
        return False
    resized = not distance and (len(source.shape), source.dtype) == (len(later.shape), later.dtype)
    return source.group == later.group or resized


def _node_to_blame(search: Search, region: Region, missing: Op | None, source: str) -> Op:
    """Return the node that should have computed a missing op, or read its result."""
    maker = search.baseline.producer.get(source)
    if missing and missing.call and maker and maker.call is missing.call:
        # The nodes before did translate this call, but only its first part.
        for name, pair in search.pairs.items():
            if pair.target == source and name in search.subject.producer:
                return search.region(name, source).node
    nodes = search.subject.working(region.nodes)
    if nodes:
        nodes += filter(search.subject.live.__contains__, search.subject.consumers[region.value])
    readers = [node for node in nodes if node.op_type != "Cast"]
    return readers[0] if readers and source in search.matched else region.node


def with_extra(search: Search, region: Region) -> Region:
    """Mark a region's nodes as extra if one of their inputs is already the right result.

    The region is then extended back over the ops that compute that input.
    """
    baseline, subject = search.baseline, search.subject
    right = baseline.origin(region.target)
    paired = filter(search.pairs.__contains__, boundary(region.nodes))
    name = next((n for n in paired if baseline.origin(search.pairs[n].target) == right), None)
    extra = [node for node in region.nodes if not subject.is_alias(node)]
    only_converts = search.reduced_precision and all(node.op_type == "Cast" for node in extra)
    if name is None or not subject.working(extra) or only_converts:
        return region
    start = subject.origin(name)
    earlier = search.region(start, right)
    reshapes = subject.descendants([start], set(subject.ancestors([name])))
    views = baseline.descendants([right], set(baseline.ancestors([region.target])))
    nodes = in_order({*earlier.nodes, *reshapes, *region.nodes})
    ops = in_order({*earlier.ops, *views, *region.ops})
    return replace(region, nodes=nodes, ops=ops, op=earlier.op, extra=extra)


def no_op_counterpart(search: Search, region: Region) -> str | None:
    """Return the result of a baseline op that the region's "extra" nodes really translate.

    Such an op is of the same kind as one of the nodes, and leaves the region's target unchanged,
    as an index by `arange` does. Its result equals its input, so later values cannot tell which of
    the two the nodes should have given.
    """
    baseline, prints = search.baseline, search.baseline.fingerprints
    kinds = {kind_of(node.op_type) for node in region.extra}
    right = prints.get(region.target)
    if not kinds or right is None:
        return None

    def is_right(name: str) -> bool:
        return name in prints and not right.distance(prints[name])

    done = set(baseline.ancestors([region.target]))
    for op in baseline.working(baseline.live):
        name = op.outputs[0]
        if op in done or not (is_right(op.inputs[0]) and is_right(name)):
            continue
        if kind_of(op.op_type) not in kinds:
            continue
        expected, result = search.values.get(region.target), search.values.get(name)
        if not _is_passed(search, name) and agree(expected, shaped_like(result, expected)):
            return name
    return None


def _is_passed(search: Search, name: str) -> bool:
    """Tell whether any baseline value after this one has been matched.

    This value's own match proves nothing, since it may be due to an identical value.
    """
    later = search.baseline.computing(search.baseline.descendants([name]))
    return any(not search.matched.isdisjoint(op.outputs) for op in later)
