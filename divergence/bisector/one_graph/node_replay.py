"""The search between two backends on one graph.

The subject runs in segments, since a provider may treat a lone node differently. The baseline
then replays each node on the very inputs that the subject had.
"""

from collections import Counter
from itertools import takewhile
from typing import Any

from divergence import budgets
from divergence.errors import CrashError, HangError
from divergence.numerics.compare import Failure, compare
from divergence.numerics.dtypes import is_float
from divergence.numerics.values import size_of
from divergence.program.evaluator import Evaluator
from divergence.program.program import Op
from divergence.progress import log, tracker
from divergence.search.drift import Drift
from divergence.search.finding import Region, Tensors
from divergence.search.local_error import is_fault, measure_region
from divergence.search.state import Search

SEGMENT_BYTES = 64 << 20  # all of a segment's results are held at once
_SEGMENT_NODES, _FEWEST_NODES = 256, 8  # longer costs fewer sessions; shorter loses less to a fault
_FINER = 16  # a segment that fails is run again in this many pieces: each crash costs a worker


def replay(search: Search) -> None:
    """Add a finding for each node that is wrong on identical inputs, or amplifies rounding."""
    _Replay(search).run()


class _Replay:
    def __init__(self, search: Search) -> None:
        self._search, self._subject = search, search.graphs[1]
        self._seen = Evaluator(search.subject, keep=0)  # holds the subject's live values
        self._compiles = self._subject.backend.compiles
        self._failed_loads = 0
        self._drift = Drift(search)
        self._crashes: Counter[str] = Counter()  # by op type
        self._suspected: dict[Op, int] = {}  # in a segment that failed: how many to run at once

    def run(self) -> None:
        subject, progress = self._subject, tracker()
        # Constants are rebuilt in each segment, and so are checked with the node that reads them.
        nodes = subject.without_constants(subject.live)
        self._search.skip_unused()
        progress.begin("Comparing nodes", len(nodes))
        start, length = 0, _SEGMENT_NODES
        while start < len(nodes):
            if self._failed_loads > budgets.FAILED_LOADS:
                reason = "the runtime failed on too many parts of the model"
                self._search.unchecked.update(dict.fromkeys(nodes[start:], reason))
                break
            done, clean = self._segment(self._next_segment(nodes[start : start + length]))
            start += done
            # A fault ends its segment early, so keep segments short where faults are dense.
            length = min(2 * length, _SEGMENT_NODES) if clean else max(length // 2, _FEWEST_NODES)
            progress.reach(start)

    def _next_segment(self, nodes: list[Op]) -> list[Op]:
        """Return the nodes to run next: fewer after a failure, and one if its type has crashed."""
        nodes = nodes[: self._suspected.get(nodes[0])]
        return list(takewhile(lambda node: node.op_type not in self._crashes, nodes)) or nodes[:1]

    def _segment(self, nodes: list[Op]) -> tuple[int, bool]:
        """Check nodes up to the first finding; return how many were done and whether all passed."""
        values, expected, size = self._search.values, {}, 0
        count = 0
        while count < len(nodes) and size <= SEGMENT_BYTES:
            node = nodes[count]
            expected.update(values.many([*self._subject.needs([node]), *node.outputs]))
            size += size_of([expected[name] for name in node.outputs])
            count += 1
        is_hopeless = self._crashes[nodes[0].op_type] >= budgets.CRASHES
        ran, actual = (nodes[:1], {}) if is_hopeless else self._run(nodes[:count])
        for done, node in enumerate(ran, 1):
            if is_hopeless:
                self._search.unchecked[node] = f"earlier {node.op_type} nodes crashed or hung"
            passed = not is_hopeless and self._may_go_on(node, expected, actual)
            self._seen.skip(node)
            for name in node.outputs:
                self._seen.put(name, (actual if passed else expected)[name])
            if not passed:
                self._drift.set(node.outputs, 0.0)
                self._rewind(nodes[done:count], expected)
                return done, False
        self._rewind(nodes[len(ran) : count], expected)
        return len(ran), True

    def _may_go_on(self, node: Op, expected: dict[str, Any], actual: dict[str, Any]) -> bool:
        """Check a node, and tell whether the rest of its segment can be judged on its results."""
        if self._check(node, expected, actual):
            return True
        # Each node is judged on the inputs that it got, so an expensive load need not be wasted.
        return self._compiles and all(_is_usable(expected[n], actual[n]) for n in node.outputs)

    def _rewind(self, nodes: list[Op], expected: dict[str, Any]) -> None:
        """Hand back the inputs of nodes that the baseline ran ahead on, for the next segment."""
        values = self._search.values
        values.expect(nodes)
        for name in self._subject.needs(nodes):
            values.put(name, expected[name])
        for node in nodes:
            for name in node.outputs:
                values.forget(name)

    def _run(self, nodes: list[Op]) -> tuple[list[Op], dict[str, Any]]:
        """Run the segment, or a start of it that does not fail, or else its first node alone."""
        while True:
            feeds = self._seen.many(self._subject.needs(nodes))
            outputs = [name for node in nodes for name in node.outputs]
            results = self._subject.run_part(nodes, feeds, outputs)
            failure = results[outputs[0]]
            if not isinstance(failure, Failure):
                return nodes, feeds | results
            self._failed_loads += self._compiles
            if len(nodes) == 1:
                if issubclass(failure.error, CrashError):
                    self._crashes[nodes[0].op_type] += (
                        budgets.CRASHES if failure.error is HangError else 1
                    )
                return nodes, feeds | results
            step = max(len(nodes) // (2 if self._compiles else _FINER), 1)
            self._suspected.update(dict.fromkeys(nodes, step))
            nodes = nodes[:step]

    def _check(self, node: Op, expected: dict[str, Any], actual: dict[str, Any]) -> bool:
        """Judge one node on the inputs that the subject gave it; return whether it passed."""
        search = self._search
        inputs = {name: actual[name] for name in self._subject.needs([node])}
        before = self._drift.of(inputs)
        group = self._subject.with_constants([node])
        replayed = expected
        if before:
            replayed = search.baseline.run_ops([node], search.values.get, node.outputs, inputs)
        found = []
        for name in node.outputs:
            if isinstance(replayed[name], Failure):
                search.unchecked[node] = f"the reference cannot run it: {replayed[name].message}"
                return False
            region = Region.in_one_graph(group, name, node)
            finding = measure_region(
                search, region, Tensors(inputs, inputs, replayed[name], actual[name])
            )
            error = finding.local.difference.error
            if before:
                self._drift.note(name, expected[name], actual[name])
            else:
                self._drift.set([name], error)
            drift = self._drift.of([name])
            search.local_errors[node] = max(search.local_errors.get(node, 0.0), error)
            search.accumulated[node] = max(search.accumulated.get(node, 0.0), drift)
            log.debug(
                "%s %r: own error %.1e, accumulated %.1e", node.op_type, node.label, error, drift
            )
            if is_fault(search, finding.local):
                found.append(finding)
            elif before and drift > finding.local.tolerance:
                jump = self._drift.jump(region, inputs, expected[name], actual[name], error)
                found += [jump] if jump else []
        search.compared.update(group)
        for finding in found:
            search.add(finding)
        return not found


def _is_usable(expected: Any, actual: Any) -> bool:
    """Tell whether the nodes after a wrong result can still be judged on it."""
    return is_float(expected) and compare(expected, actual).kind == "values"
