"""Finds the ops that turn the harmless rounding of a fusion into another answer."""

from __future__ import annotations

from functools import partial
from itertools import groupby

from divergence.bisector import amplify
from divergence.bisector.finding import Evidence, Finding
from divergence.bisector.windows import Probe, Windows
from divergence.graph import kinds
from divergence.graph.evaluator import Evaluator
from divergence.graph.program import Op, Program
from divergence.numerics.compare import compare
from divergence.numerics.rounding import NOISE_MARGIN, budget, grey_limit
from divergence.runtime.program import OnnxProgram

_LAST_CHOOSERS = 4


def follow_choices(windows: Windows) -> None:
    """Run with fusions intact between the ops that choose, and blame each whose choice flips.

    A flipped choice is then corrected and the rounding around it is kept, so that a harmless
    reordering does not hide the tie that matters.
    """
    search, program = windows.search, windows.program
    stretches = [list(nodes) for _, nodes in groupby(windows.nodes, partial(_chooser, program))]
    seen, drift = Evaluator(program, keep=0), dict[str, float]()
    for nodes in stretches if len(stretches) > 1 else ():
        feeds, leaving = seen.many(program.needs(nodes)), windows.leaving(nodes)
        clean = search.values.many(feeds) if _chooser(program, nodes[0]) else {}
        before = max((drift.get(name, 0.0) for name in feeds), default=0.0)
        actual = program.run_part(nodes, feeds, leaving, windows.tested)
        for node in nodes:
            seen.skip(node)
        for name, expected in search.values.many(leaving).items():
            difference, value = compare(expected, actual[name]), actual[name]
            drift[name] = difference.error
            if clean and 0 < before <= grey_limit(budget(*clean.values())):
                finding = _flip(program, nodes[0], name, Evidence(clean, feeds, expected, value))
                if amplify.is_jump(search, finding, value, difference, before):
                    search.add(finding)
                    drift[name], value = 0.0, expected
            seen.put(name, value)


def flipped_within(windows: Windows, probe: Probe) -> Finding | None:
    """Return the choice in a differing window whose inputs are only rounding apart, if any."""
    program, made = windows.program, {name for node in probe.nodes for name in node.outputs}
    choosers = [node for node in probe.nodes if node.kind in kinds.CHOOSING or node.kind == "Cast"]
    for node in reversed(choosers[-_LAST_CHOOSERS:]):
        inputs = program.needs([node])
        seen = windows.probe(probe.nodes, [n for n in (*inputs, *node.outputs) if n in made])
        expected = {name: (seen.feeds | seen.expected)[name] for name in inputs}
        actual = {name: (seen.feeds | seen.actual)[name] for name in inputs}
        drift = max((compare(expected[n], actual[n]).error for n in inputs), default=0.0)
        allowed = budget(*expected.values())
        if not allowed or not 0 < drift <= min(
            grey_limit(allowed), 10 * max(allowed, seen.allowed)
        ):
            continue
        for name in node.outputs:
            evidence = Evidence(expected, actual, seen.expected[name], seen.actual[name])
            finding = _flip(program, node, name, evidence)
            if finding.difference.error > max(budget(evidence.expected), NOISE_MARGIN * drift):
                return finding
    return None


def _chooser(program: Program, node: Op) -> Op | None:
    """QuantizeLinear does not count: cutting the graph there would undo the fusions."""
    chooses = node.kind in kinds.CHOOSING or node.kind in kinds.CONTROL_FLOW
    return node if chooses and not kinds.quantises(node.kind) and program.is_dynamic(node) else None


def _flip(program: OnnxProgram, node: Op, name: str, evidence: Evidence) -> Finding:
    finding = Finding.in_one_graph(program.with_constants([node]), name, node)
    finding.difference = compare(evidence.expected, evidence.actual)
    finding.evidence, finding.amplifies = evidence, True
    return finding
