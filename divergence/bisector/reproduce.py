"""Finds the smallest graph that still shows a finding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from divergence.bisector.finding import Finding
from divergence.bisector.search import Search
from divergence.errors import DivergenceError
from divergence.graph.program import Op, in_order
from divergence.numerics.compare import Failure, compare
from divergence.runtime.program import OnnxProgram
from divergence.runtime.reproducer import Example, write_reproducer

_RADII = (0, 1, 2, 3, 4, 6, 8, 16, 32)
_TRIMMED = 512


def save_reproducer(
    search: Search, finding: Finding, folder: Path, versions: Mapping[str, str]
) -> Path:
    program = search.candidate
    if not isinstance(program, OnnxProgram):
        raise DivergenceError("Both sides are modules, so there is no graph to cut. Use values().")
    # An error under the budget shows only together with the op that magnifies it.
    end = finding.amplifier or finding
    between = program.descendants([finding.value], set(program.ancestors([end.value])))
    core = program.without_constants({*finding.nodes, *between}) or [end.node]
    cutter = _Cutter(search, program, end)
    for nodes in _growing(program, core):
        if example := cutter.example(nodes):
            break
    else:
        raise DivergenceError(
            "The fault does not show once these nodes are cut out of the model. Report the whole "
            "model, with suspect.values()."
        )
    # From the back, since dropping a node also drops all that only it needed.
    for node in [each for each in reversed(nodes) if each not in core][:_TRIMMED]:
        rest = cutter.feeding_end([each for each in nodes if each is not node])
        if node in nodes and (smaller := cutter.example(rest)):
            nodes, example = rest, smaller
    return write_reproducer(example, program.backend, folder, versions)


def _growing(program: OnnxProgram, core: list[Op]) -> Iterator[list[Op]]:
    """Yield the core with more and more of what feeds it: a tie needs the rounding before it."""
    nodes, reached = set(core), 0
    for radius in _RADII:
        for _ in range(radius - reached):
            nodes.update(program.producer[n] for n in program.needs(nodes) if n in program.producer)
        reached = radius
        yield in_order(nodes)


class _Cutter:
    def __init__(self, search: Search, program: OnnxProgram, end: Finding) -> None:
        self._search, self._program, self._end = search, program, end
        self._evidence = search.evidence(end)
        self._clean = search.corrected(search.pairs)

    def feeding_end(self, nodes: list[Op]) -> list[Op]:
        outside = set(self._program.needs(nodes))
        feeding = self._program.ancestors([self._end.value], outside.__contains__)
        return in_order(set(feeding).intersection(nodes))

    def example(self, nodes: list[Op]) -> Example | None:
        """Return these nodes with their data, if the fault shows in them."""
        program, end, evidence = self._program, self._end, self._evidence
        nodes = self.feeding_end(nodes)
        if not nodes:
            return None
        needs = program.needs(nodes)
        own = not end.amplifies and set(needs) <= set(evidence.candidate_inputs)
        feeds = {n: evidence.candidate_inputs[n] for n in needs} if own else self._clean.many(needs)
        expected = evidence.expected if own else self._search.clean(end.value)
        actual = program.run_part(nodes, feeds, [end.value])[end.value]
        if isinstance(actual, Failure) and not end.raised:
            return None
        allowed = end.difference.error / 2 if end.rounding else end.allowed
        if compare(expected, actual).error <= max(allowed, end.difference.share(16)):
            return None
        model = program.part(nodes, feeds, [end.value])
        return Example(model, feeds, expected, allowed, end.optimizers)
