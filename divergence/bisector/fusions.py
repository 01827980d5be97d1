"""The search for faults that hide when you look, such as a wrong fusion.

Invariant: the window in hand always differs. Bisection only ever replaces it by a smaller one that
was run and seen to differ, so nothing assumes that an error grows along the graph.
"""

from __future__ import annotations

from collections.abc import Callable

from divergence.bisector import judge
from divergence.bisector.choices import flipped_within
from divergence.bisector.finding import Evidence, Finding, principal
from divergence.bisector.windows import Probe, Windows
from divergence.graph import kinds
from divergence.graph.program import Op, in_order
from divergence.numerics.compare import compare
from divergence.progress import tracker

_ROUNDS = 8
_TRIMMED = 32  # windows up to this size are also trimmed node by node
_SWEEP = 96


def bisect(windows: Windows, nodes: list[Op]) -> None:
    """Find the faults in a stretch of nodes, from the last to the first."""
    tracker().begin("Bisecting fusions")
    for _ in range(_ROUNDS):
        if not nodes or not (probe := _probe(windows, nodes)).exceeds():
            return
        probe = _shrink(windows, probe, probe.difference.share(8))
        probe = _trim(windows, _shrink(windows, probe, probe.difference.share(64)))
        if finding := flipped_within(windows, probe) or _finding(windows, probe):
            windows.search.add(finding)
        start = next((n for n in probe.nodes if n.kind != "DequantizeLinear"), probe.nodes[0])
        nodes = [node for node in nodes if node.index < start.index]
    reason = f"the search stops after {_ROUNDS} rounds"
    windows.search.unchecked.update(dict.fromkeys(nodes, reason))


def sweep(windows: Windows) -> None:
    """Check every node with its fusions intact, also where no output shows a difference."""
    progress, search = tracker(), windows.search
    progress.begin("Comparing fused nodes", len(windows.nodes))
    for start in range(0, len(windows.nodes), _SWEEP):
        nodes = windows.nodes[start : start + _SWEEP]
        probe = windows.probe(nodes)
        if probe.exceeds():
            bisect(windows, nodes)
        for node in nodes:
            search.values.skip(node)
        for name, value in probe.expected.items():
            search.values.put(name, value)
            search.own[windows.program.producer[name]] = compare(value, probe.actual[name]).error
        progress.reach(start)


def first_true(count: int, holds: Callable[[int], bool]) -> int:
    """Return a point where `holds` turns true, given that it is false at 0 and true at `count`."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _probe(windows: Windows, nodes: list[Op]) -> Probe:
    """Cut off from its DequantizeLinear, a product is fused in a way that the model never is."""
    program = windows.program
    read = program.needs(node for node in nodes if node.kind in kinds.PRODUCT)
    makers = [op for name in read if (op := program.producer.get(name))]
    restoring = [op for op in makers if op.kind == "DequantizeLinear"]
    return windows.probe(in_order({*nodes, *restoring}))


def _shrink(windows: Windows, probe: Probe, threshold: float) -> Probe:
    """Move the window's start forward, then its end back, as far as it still differs."""
    best = probe

    def differs(nodes: list[Op]) -> bool:
        nonlocal best
        trial = _probe(windows, nodes)
        best = trial if trial.exceeds(threshold) else best
        return best is trial

    nodes = best.nodes
    first_true(len(nodes), lambda start: not differs(nodes[start:]))
    nodes = best.nodes
    first_true(len(nodes), lambda end: differs(nodes[:end]))
    return best


def _trim(windows: Windows, probe: Probe) -> Probe:
    """Drop the nodes that merely lie between the pattern's own in the file."""
    wanted, threshold = set(windows.program.ancestors([probe.name])), probe.difference.share(8)
    related = [node for node in probe.nodes if node in wanted]
    if len(related) < len(probe.nodes) and (trial := _probe(windows, related)).exceeds(threshold):
        probe = trial
    for node in probe.nodes[1:-1] if len(probe.nodes) <= _TRIMMED else ():
        if (trial := _probe(windows, [n for n in probe.nodes if n is not node])).exceeds(threshold):
            probe = trial
    return probe


def _finding(windows: Windows, probe: Probe) -> Finding | None:
    search, name = windows.search, probe.name
    finding = Finding.in_one_graph(
        windows.program.with_constants(probe.nodes), name, probe.nodes[-1]
    )
    evidence = Evidence(probe.feeds, probe.feeds, probe.expected[name], probe.actual[name])
    if not judge.measure(search, finding, evidence):
        return None
    finding.node = finding.op = _heart(windows, probe)
    search.own[finding.node] = finding.difference.error
    return finding


def _heart(windows: Windows, probe: Probe) -> Op:
    """Choose among the nodes whose exposure cures the window: they are in the pattern."""
    threshold = probe.difference.share(8)
    inner = [node for node in probe.nodes if probe.name not in node.outputs][:_TRIMMED]
    curing = [n for n in inner if not windows.probe(probe.nodes, n.outputs).exceeds(threshold)]
    # A product is fused with the DequantizeLinear that it reads, also when it ends the window.
    restored = {name for n in curing if n.kind == "DequantizeLinear" for name in n.outputs}
    curing += [n for n in probe.nodes if n.kind in kinds.PRODUCT and restored & {*n.inputs}]
    # The last node may be there only so that the pattern's result is not an output.
    node = principal(windows.program, curing or probe.nodes)
    assert node is not None
    return node
