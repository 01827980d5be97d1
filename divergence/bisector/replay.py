"""The search between two backends on one graph.

The candidate runs in segments, since a provider may treat a lone node differently. The reference
then replays each node on the very inputs that the candidate had.
"""

from __future__ import annotations

from typing import Any

from divergence.bisector import amplify, judge
from divergence.bisector.finding import Evidence, Finding
from divergence.bisector.search import Search
from divergence.graph.evaluator import Evaluator
from divergence.graph.program import Op
from divergence.numerics.compare import Difference, Failure, compare
from divergence.numerics.rounding import budget
from divergence.numerics.values import size_of
from divergence.progress import tracker
from divergence.runtime.program import OnnxProgram

SEGMENT_BYTES = 64 << 20
_SEGMENT_NODES = 256


def replay(search: Search) -> None:
    """Add a finding for each node that is wrong on identical inputs, or amplifies rounding."""
    _Replay(search).run()


class _Replay:
    def __init__(self, search: Search) -> None:
        assert isinstance(search.candidate, OnnxProgram)
        self._search, self._candidate = search, search.candidate
        self._seen = Evaluator(search.candidate, keep=0)  # holds the candidate's live values
        self._drift: dict[str, float] = {}

    def run(self) -> None:
        candidate, progress = self._candidate, tracker()
        # Constants are rebuilt in each segment, and so are checked with the node that reads them.
        nodes = candidate.without_constants(candidate.live)
        self._search.skip_unused()
        progress.begin("Comparing nodes", len(nodes))
        start, length = 0, _SEGMENT_NODES
        while start < len(nodes):
            done, clean = self._segment(nodes[start : start + length])
            start += done
            # A fault ends its segment early, so keep segments short where faults are dense.
            length = min(2 * length, _SEGMENT_NODES) if clean else max(length // 2, 8)
            progress.reach(start)

    def _segment(self, nodes: list[Op]) -> tuple[int, bool]:
        """Check nodes up to the first finding; return how many were done and whether all passed."""
        values, expected, size = self._search.values, {}, 0
        count = 0
        while count < len(nodes) and size <= SEGMENT_BYTES:
            node = nodes[count]
            expected.update(values.many([*self._candidate.needs([node]), *node.outputs]))
            size += size_of([expected[name] for name in node.outputs])
            count += 1
        ran, actual = self._run(nodes[:count])
        for done, node in enumerate(ran, 1):
            passed = self._check(node, expected, actual)
            self._seen.skip(node)
            for name in node.outputs:
                self._seen.put(name, (actual if passed else expected)[name])
            if not passed:
                self._drift.update(dict.fromkeys(node.outputs, 0.0))
                self._rewind(nodes[done:count], expected)
                return done, False
        self._rewind(nodes[len(ran) : count], expected)
        return len(ran), True

    def _rewind(self, nodes: list[Op], expected: dict[str, Any]) -> None:
        """Hand back the inputs of nodes that the reference ran ahead on, for the next segment."""
        values = self._search.values
        values.expect(nodes)
        for name in self._candidate.needs(nodes):
            values.put(name, expected[name])
        for node in nodes:
            for name in node.outputs:
                values.forget(name)

    def _run(self, nodes: list[Op]) -> tuple[list[Op], dict[str, Any]]:
        """Run as long a start of the segment as does not raise, or else its first node alone."""
        while True:
            feeds = self._seen.many(self._candidate.needs(nodes))
            outputs = [name for node in nodes for name in node.outputs]
            results = self._candidate.run_part(nodes, feeds, outputs)
            if len(nodes) == 1 or not isinstance(results[outputs[0]], Failure):
                return nodes, feeds | results
            nodes = nodes[: len(nodes) // 2]

    def _check(self, node: Op, expected: dict[str, Any], actual: dict[str, Any]) -> bool:
        search = self._search
        inputs = {name: actual[name] for name in self._candidate.needs([node])}
        before = max((self._drift.get(name, 0.0) for name in inputs), default=0.0)
        group = self._candidate.with_constants([node])
        replayed = expected
        if before:
            replayed = search.reference.run_ops([node], search.values.get, node.outputs, inputs)
        found = []
        for name in node.outputs:
            if isinstance(replayed[name], Failure):
                search.unchecked[node] = f"the reference cannot run it: {replayed[name].message}"
                return False
            finding = Finding.in_one_graph(group, name, node)
            evidence = Evidence(inputs, inputs, replayed[name], actual[name])
            is_fault = judge.measure(search, finding, evidence)
            drift = compare(expected[name], actual[name]) if before else finding.difference
            self._drift[name] = drift.error
            search.own[node] = max(search.own.get(node, 0.0), finding.difference.error)
            search.accumulated[node] = max(search.accumulated.get(node, 0.0), drift.error)
            if is_fault:
                found.append(finding)
            elif before and self._amplifies(finding, actual[name], drift, before):
                clean = {each: expected[each] for each in inputs}
                evidence = Evidence(clean, inputs, expected[name], actual[name])
                found.append(amplify.blame(search, finding, evidence))
        for finding in found:
            search.add(finding)
        return not found

    def _amplifies(self, finding: Finding, value: Any, drift: Difference, before: float) -> bool:
        if drift.error <= max(budget(value), finding.allowed):
            return False
        before = max(before, finding.difference.error)
        return amplify.is_jump(self._search, finding, value, drift, before)
