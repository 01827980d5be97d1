"""Searches again inside any If, Loop, Scan or function that holds a finding."""

from collections.abc import Callable, Iterable

from divergence.backends.program import OnnxProgram
from divergence.backends.unroll import has_body, unroll
from divergence.numerics.compare import compare
from divergence.numerics.tolerances import accumulated_rounding
from divergence.program.evaluator import Evaluator, fingerprint_all
from divergence.program.program import Op, Program
from divergence.search.finding import Finding, Kind, Region
from divergence.search.impact import impacts_of
from divergence.search.state import Search

_REPRODUCED = 0.3  # a body is not at fault if unrolling leaves less than this share of the error


def look_inside(
    search: Search, walk: Callable[[Program, Program], Search], chosen: set[Op] | None = None
) -> Search:
    """Return the search of the unrolled graph, unless the outer node itself is at fault.

    The nodes to unroll are those that are `chosen`, or else those of the findings.
    """
    baseline, subject = search.graphs
    chosen = chosen or nodes_with_bodies(search)
    if not chosen:
        return search
    if search.has_one_graph:
        nodes = unroll(baseline, chosen)
        inner = walk(baseline.with_nodes(nodes), subject.with_nodes(nodes))
    else:
        if baseline.can_be_cut:
            ops = (op for each in search.findings for op in each.region.ops)
            baseline = _unrolled(baseline, _with_bodies(baseline, ops))
        inner = walk(baseline, _unrolled(subject, chosen))
    if not any(impact.matters for impact in impacts_of(inner).values()):
        _inherit_impacts(inner, search)
    inner.outer = search
    # A whole network in one body adds up more rounding than the tolerance of one op allows.
    only_adds_up = search.within_rounding and inner.compared.issuperset(inner.subject.live)
    return inner if inner.findings or only_adds_up else search


def nodes_with_bodies(search: Search) -> set[Op]:
    """Return the findings' nodes that can be looked inside."""
    if not search.subject.can_be_cut:
        return set()
    nodes = set(search.faulty_nodes)
    for finding in search.findings:
        if _has_other_trip_count(search, finding.region) or _goes_once_unrolled(search, finding):
            nodes.difference_update(finding.region.nodes)
    return _with_bodies(search.graphs[1], nodes)


def _goes_once_unrolled(search: Search, finding: Finding) -> bool:
    """Tell whether a finding's error disappears once its If, Loop, Scan or function is unrolled.

    The fault is then in how the subject runs the outer node, and no finding inside may replace it.
    """
    region, local = finding.region, finding.local
    baseline, subject = search.graphs
    may_be_rounding = local.difference.error <= accumulated_rounding(local.tolerance)
    if not search.has_one_graph or local.kind is not Kind.WRONG or may_be_rounding:
        return False
    if not (chosen := _with_bodies(subject, region.nodes)):
        return False
    unrolled = subject.with_nodes(unroll(baseline, chosen))
    paths = {node.path for node in region.nodes}
    nodes = [node for node in unrolled.ops if node.path[:1] in paths]
    tensors = search.tensors(finding)
    feeds = {name: tensors.subject_inputs[name] for name in unrolled.needs(nodes)}
    result = unrolled.run_part(nodes, feeds, [region.value])[region.value]
    remaining = compare(tensors.expected, result).relative_rms
    return remaining < _REPRODUCED * min(local.difference.relative_rms, 1.0)


def _has_other_trip_count(search: Search, region: Region) -> bool:
    """Tell whether both sides have a Loop here, with different constant trip counts."""
    if not search.baseline.can_be_cut:
        return False
    baseline, subject = search.graphs
    theirs, ours = _trip_counts(baseline, region.ops), _trip_counts(subject, region.nodes)
    return len(ours) == len(theirs) and ours != theirs


def _trip_counts(program: OnnxProgram, ops: Iterable[Op]) -> list[int]:
    names = [program.ops[op.index].proto.input[0] for op in ops if op.op_type == "Loop"]
    stored = [name for name in names if name and name not in program.input_dependent]
    return [Evaluator(program).get(name).item() for name in stored]


def _with_bodies(program: OnnxProgram, ops: Iterable[Op]) -> set[Op]:
    return {op for op in ops if has_body(program, program.ops[op.index])}


def _unrolled(program: OnnxProgram, chosen: set[Op]) -> OnnxProgram:
    unrolled = program.with_nodes(unroll(program, chosen))
    fingerprint_all(unrolled, unrolled.fingerprints)
    return unrolled


def _inherit_impacts(inner: Search, outer: Search) -> None:
    """Give each inner finding the impact of the node around it.

    Its own was measured with the later iterations correct, and those may have repaired it.
    """
    around = {node.path: each.region for each in outer.findings for node in each.region.nodes}
    for region in (each.region for each in inner.findings):
        if whole := around.get(region.node.path[:1]):
            del inner.measured[region]
            inner.measured.update(
                {region: outer.measured[whole]} if whole in outer.measured else {}
            )
