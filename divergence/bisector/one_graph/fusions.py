"""The search for faults that vanish once inner values are exposed, such as a wrong fusion.

Invariant: the window in hand always differs. Bisection only ever replaces it by a smaller one that
was run and seen to differ, so nothing assumes that an error grows along the graph.
"""

from collections.abc import Callable
from dataclasses import replace

from divergence import budgets
from divergence.bisector.one_graph.discrete_ops import flipped_within
from divergence.bisector.one_graph.windows import Probe, Windows
from divergence.numerics.compare import compare
from divergence.numerics.tolerances import MUCH_OF, TRACE_OF
from divergence.program.op_types import MATMUL_LIKE
from divergence.program.program import Op, in_order
from divergence.progress import tracker
from divergence.rewriter.promote import spread_over
from divergence.search.finding import Finding, Kind, Region, Tensors, representative_op
from divergence.search.local_error import is_fault, measure_region

_CUTS = 24  # values exposed at once; more would be likelier to break up the faulty pattern
_SWEEP = 96  # nodes in a window; few fusions straddle two windows


def bisect(windows: Windows, nodes: list[Op], rounds: int = budgets.FUSION_ROUNDS) -> None:
    """Find the faults in a stretch of nodes, from the last to the first."""
    tracker().begin("Bisecting fusions")
    for _ in range(rounds):
        if not nodes or not (probe := _probe(windows, nodes)).exceeds():
            return
        probe = _shrink(windows, probe, probe.difference.share(MUCH_OF))
        probe = _trim(windows, _shrink(windows, probe, probe.difference.share(TRACE_OF)))
        if finding := flipped_within(windows, probe) or _finding(windows, probe):
            windows.search.add(finding)
        start = next((n for n in probe.nodes if n.op_type != "DequantizeLinear"), probe.nodes[0])
        nodes = [node for node in nodes if node.index < start.index]
    reason = f"the search stops after {budgets.FUSION_ROUNDS} rounds"
    windows.search.unchecked.update(dict.fromkeys(nodes if rounds > 1 else (), reason))


def bisect_in_few_loads(windows: Windows) -> None:
    """Find the faults from the first to the last, for a runtime whose loads are expensive.

    One load with a few values exposed shows the stretch that holds the first, unless one of them
    lies inside its pattern.
    """
    nodes = windows.nodes
    for _ in range(budgets.FUSION_ROUNDS):
        cuts = spread_over(nodes, _CUTS) if len(nodes) > _CUTS else []
        if not cuts or not (probe := windows.probe(nodes, cuts)).exceeds():
            break
        threshold = max(probe.tolerance, probe.difference.share(TRACE_OF))
        ends = [0, *(nodes.index(windows.program.producer[name]) + 1 for name in cuts), len(nodes)]
        errors = (compare(probe.expected[name], probe.actual[name]).error for name in cuts)
        first = next((at for at, error in enumerate(errors) if error > threshold), len(cuts))
        count, end = len(windows.search.findings), ends[first + 1]
        bisect(windows, nodes[ends[first] : end], rounds=1)
        if len(windows.search.findings) == count:
            break
        nodes = nodes[end:]
        if not nodes or not windows.probe(nodes).exceeds():
            return
    bisect(windows, nodes)


def widen_to_patterns(windows: Windows) -> None:
    """Widen each finding whose node is right alone to the fused pattern in which it is wrong."""
    search = windows.search
    for finding in [each for each in search.findings if each.local.kind is not Kind.AMPLIFIES][
        : budgets.WIDENED_FINDINGS
    ]:
        node = finding.region.node
        if finding.local.raised or node not in windows.nodes:
            continue
        if (alone := windows.probe([node])).is_refused or alone.exceeds():
            continue
        feeding, count = set(windows.program.ancestors(node.outputs)), len(search.findings)
        bisect(
            windows,
            [each for each in windows.nodes if each in feeding][-budgets.TRIMMED_WINDOW :],
            rounds=1,
        )
        if len(search.findings) > count and node in search.findings[-1].region.nodes:
            search.findings.remove(finding)
        else:
            del search.findings[count:]


def sweep(windows: Windows, length: int = _SWEEP, overlap: int = 0) -> None:
    """Check every node with its fusions intact, also where no output shows a difference."""
    progress, search = tracker(), windows.search
    progress.begin("Comparing fused nodes", len(windows.nodes))
    for start in range(0, len(windows.nodes), length - overlap):
        nodes = windows.nodes[start : start + length]
        probe = windows.probe(nodes)
        if probe.exceeds():
            bisect(windows, nodes)
        for node in nodes[: length - overlap]:
            search.values.skip(node)
        for name, value in probe.expected.items():
            search.values.put(name, value)
            error = compare(value, probe.actual[name]).error
            search.local_errors[windows.program.producer[name]] = error
        progress.reach(start)


def first_true(count: int, holds: Callable[[int], bool]) -> int:
    """Return a point where `holds` turns true, given that it is false at 0 and true at `count`."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _probe(windows: Windows, nodes: list[Op]) -> Probe:
    """Run a window together with the DequantizeLinear nodes that its products read.

    Cut off from them, a product is fused in a way that the model never is.
    """
    program = windows.program
    read = program.needs(node for node in nodes if node.op_type in MATMUL_LIKE)
    makers = [op for name in read if (op := program.producer.get(name))]
    restoring = [op for op in makers if op.op_type == "DequantizeLinear"]
    return windows.probe(in_order({*nodes, *restoring}))


def _shrink(windows: Windows, probe: Probe, threshold: float) -> Probe:
    """Move the window's start forward, then its end back, as far as it still differs."""
    best = probe

    def differs(nodes: list[Op]) -> bool:
        nonlocal best
        smaller = _probe(windows, nodes)
        best = smaller if smaller.exceeds(threshold) else best
        return best is smaller

    nodes = best.nodes
    first_true(len(nodes), lambda start: not differs(nodes[start:]))
    nodes = best.nodes
    first_true(len(nodes), lambda end: differs(nodes[:end]))
    return best


def _trim(windows: Windows, probe: Probe) -> Probe:
    """Drop the nodes that are not in the faulty pattern, but lie among its nodes in the file."""
    wanted = set(windows.program.ancestors([probe.name]))
    threshold = probe.difference.share(MUCH_OF)
    related = [node for node in probe.nodes if node in wanted]
    if len(related) < len(probe.nodes) and (smaller := _probe(windows, related)).exceeds(threshold):
        probe = smaller
    if len(probe.nodes) > budgets.TRIMMED_WINDOW or windows.subject.compiles:
        return probe  # a session for each node would cost too much
    for node in probe.nodes[1:-1]:
        smaller = _probe(windows, [each for each in probe.nodes if each is not node])
        if smaller.exceeds(threshold):
            probe = smaller
    return probe


def _finding(windows: Windows, probe: Probe) -> Finding | None:
    search, name = windows.search, probe.name
    region = Region.in_one_graph(windows.program.with_constants(probe.nodes), name, probe.nodes[-1])
    tensors = Tensors(probe.feeds, probe.feeds, probe.expected[name], probe.actual[name])
    local = measure_region(search, region, tensors).local
    if (
        not is_fault(search, local) or local.kind is Kind.ILL_CONDITIONED
    ):  # then neither side is the wrong one
        return None
    node = _representative_op(windows, probe)
    search.local_errors[node] = local.difference.error
    return Finding(replace(region, node=node, op=node), local, tensors)


def _representative_op(windows: Windows, probe: Probe) -> Op:
    """Choose the node to blame, among those that cure the window when their result is exposed.

    Those nodes are in the fused pattern.
    """
    threshold = probe.difference.share(MUCH_OF)
    inner = [node for node in probe.nodes if probe.name not in node.outputs][
        : budgets.TRIMMED_WINDOW
    ]
    inner = [] if windows.subject.compiles else inner
    resolving = [n for n in inner if not windows.probe(probe.nodes, n.outputs).exceeds(threshold)]
    # A product is fused with the DequantizeLinear that it reads, also when it ends the window.
    restored = {name for n in resolving if n.op_type == "DequantizeLinear" for name in n.outputs}
    resolving += [n for n in probe.nodes if n.op_type in MATMUL_LIKE and restored & {*n.inputs}]
    # The last node may be there only so that the pattern's result is not an output.
    node = representative_op(windows.program, resolving or probe.nodes)
    assert node is not None
    return node
