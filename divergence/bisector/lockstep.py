"""Runs the candidate in lock step with the reference, for two programs that are built differently.

Each candidate value that equals a reference value is replaced by it, so every region between
such pairs is judged on identical inputs, and an inherited error is never blamed.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from divergence.bisector import judge
from divergence.bisector.finding import Finding, Pair
from divergence.bisector.marks import Marks
from divergence.bisector.matcher import Match, Matcher
from divergence.bisector.namesake import namesake
from divergence.bisector.search import Search
from divergence.bisector.widen import mark_extra, take_in_repeat
from divergence.graph import kinds
from divergence.graph.evaluator import Evaluator
from divergence.graph.program import Op, boundary, in_order, products
from divergence.numerics.compare import Failure, compare
from divergence.numerics.dtypes import family, is_float
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.rounding import FLOAT32_BUDGET
from divergence.numerics.values import arrays

_SHAPE_SIZED = 8


class LockStep:
    """For each unpaired candidate value, `front` holds the paired reference values that it comes
    from and `depth` the number of ops since."""

    def __init__(self, search: Search, inputs: Mapping[str, str]) -> None:
        self.search = search
        self.matcher = Matcher(search)
        self.program = program = search.candidate
        self.values = Evaluator(program)
        self.prints: dict[str, Fingerprint] = {}
        self.marks = Marks(search.reference)
        self.is_recurrent = any(op.kind in kinds.RECURRENT for op in program.ops)
        self.failed: set[str] = set()
        self.front: dict[str, frozenset[str]] = {}
        self.depth: dict[str, int] = {}
        self.visited: set[Op] = set()
        self._reshapes: dict[str, str] = {}  # candidate value -> the reference class that it is in
        self._repeats: set[str] = set()  # paired with a value that already had its pair
        self._queue = [op.index for op in program.live]
        for name, target in inputs.items():
            if isinstance(value := program.feeds[name], np.ndarray):
                self._note_pair(name, Pair.like(target, value))

    def advance(self) -> Op | None:
        """Run and match the next op; return None when there is none left."""
        while self._queue:
            op = self.program.ops[heapq.heappop(self._queue)]
            if op not in self.visited:
                self.visited.add(op)
                for name, value in self.values.step(op).items():
                    if name not in self.search.pairs:
                        self._visit(op, name, value)
                return op
        return None

    def _visit(self, op: Op, name: str, value: Any) -> None:
        alias = self.program.is_alias(op)
        sources = [n for n in op.inputs[: 1 if alias else None] if n in self.front]
        if dynamic := name in self.program.dynamic:
            self.front[name] = frozenset().union(*(self.front[n] for n in sources))
            self.depth[name] = max((self.depth[n] for n in sources), default=0) + (not alias)
        self.failed.discard(name)
        self.prints.pop(name, None)
        if isinstance(value, Failure):
            self.failed.add(name)
        if op.kind == "Constant" or not (found := Fingerprint.of(value)):
            return
        self.prints[name] = found
        if alias and op.inputs[0] in self._reshapes:
            self._reshapes[name] = root = self._reshapes[op.inputs[0]]
            if target := self.matcher.in_shape(root, value.shape):
                self._pair(name, Pair.like(target, value), value)
                self.search.own[op] = 0.0
        elif dynamic or family(found.dtype) == "float" or found.size > _SHAPE_SIZED:
            match = self.matcher.find(op, value, found, self.front.get(name, ()), dynamic)
            if match and not self._next_is_nearer(name, value, match):
                self._matched(op, name, value, match)
            elif not match and dynamic and (target := self._namesake(op, name, found)):
                self.force(name, Pair.like(target, value))

    def _namesake(self, op: Op, name: str, found: Fingerprint) -> str | None:
        reference = self.search.reference
        is_live = reference.producer.get(name) in self.matcher.live
        if not (self.program.is_graph and is_live and name in reference.prints):
            return None
        return namesake(self.search, op, name, found, self.depth[name])

    def _next_is_nearer(self, name: str, value: Any, match: Match) -> bool:
        """A MatMul passes for the whole Linear while its bias, added next, is under the budget."""
        if match.difference.error <= match.allowed / 16 or not (op := self.bias_add(name)):
            return False
        after = self.program.run_ops([op], self.values.get, op.outputs, {name: value})
        return compare(match.expected, after[op.outputs[0]]).spread < match.difference.spread

    def bias_add(self, name: str) -> Op | None:
        """Return a value's only reader, if that adds a constant to it."""
        readers = self.program.consumers[name]
        if len(readers) != 1 or readers[0].kind != "Add":
            return None
        return (
            readers[0] if self.program.dynamic.intersection(readers[0].inputs) <= {name} else None
        )

    def _matched(self, op: Op, name: str, value: Any, match: Match) -> None:
        search = self.search
        if search.lossy and match.difference.error > FLOAT32_BUDGET and name in self.front:
            finding = search.region(name, match.target)
            finding.difference, finding.allowed = match.difference, match.allowed
            finding.rounding = True
            search.add(finding)
        if match.target in search.matched and name in self.front:
            self._repeats.add(name)
        pair = Pair.like(match.target, value)
        self._pair(name, pair, pair.convert(match.expected))
        search.own[op] = max(search.own.get(op, 0.0), match.difference.error)

    def force(self, name: str, pair: Pair) -> None:
        """Judge the region that ends in a pair, then make the two sides equal there and go on."""
        search = self.search
        finding = search.region(name, pair.target)
        mark_extra(search, finding)
        take_in_repeat(search, finding, self._repeats)
        self._note_pair(name, pair)
        evidence = search.evidence(finding, self.values)
        if isinstance(evidence.actual, Failure):
            finding.node = self.program.ops[evidence.actual.origin]
            if products(finding.nodes) > products(finding.ops):  # it may have no counterpart
                finding.op = None
        is_fault = judge.measure(search, finding, evidence)
        finding.rounding = search.lossy and not is_fault
        search.own[finding.node] = finding.difference.error
        if not self._replays_faithfully(pair.target, evidence.expected):
            reason = "PyTorch's result here depends on something that no torch op did"
            search.unchecked.update(dict.fromkeys(finding.nodes, reason))
        elif (is_fault or finding.rounding) and not self._inherited(finding):
            search.add(finding)
        self._pair(name, pair, search.clean(name))
        self._revisit(name)

    def _replays_faithfully(self, target: str, expected: Any) -> bool:
        recorded, found = self.search.reference.prints.get(target), Fingerprint.of(expected)
        if recorded is None or found is None or self.search.reference.is_graph:
            return True
        return recorded.distance(found) <= 100 * self.matcher.allowed(target, found)

    def _inherited(self, finding: Finding) -> bool:
        """Tell whether a correct input overflowed on its way into the candidate's narrower type."""
        evidence, pairs = finding.evidence, self.search.pairs
        assert evidence is not None
        if not self.search.lossy:
            return False
        return any(
            _overflowed(value)
            > _overflowed(evidence.reference_inputs.get(pairs[name].target, value))
            for name, value in evidence.candidate_inputs.items()
            if name in pairs and name in self.program.dynamic and name not in self.program.feeds
        )

    def _revisit(self, forced: str) -> None:
        stale = self.unpaired_ahead(forced)
        self.visited.difference_update(stale)
        self.values.expect(stale)
        for op in stale:
            heapq.heappush(self._queue, op.index)
            for name in op.outputs:
                if name not in self.search.pairs:
                    self.values.forget(name)
                    self._reshapes.pop(name, None)

    def _note_pair(self, name: str, pair: Pair) -> None:
        self.search.pairs[name] = pair
        self.search.matched.update(self.matcher.members(pair.target))
        self._reshapes[name] = root = self.matcher.root(pair.target)
        if name in self.program.dynamic:
            self.front[name], self.depth[name] = frozenset([root]), 0

    def _pair(self, name: str, pair: Pair, value: Any) -> None:
        self._note_pair(name, pair)
        self.values.pin(name, partial(self.search.clean, name))
        self.values.put(name, value)

    def unpaired_behind(self, name: str) -> list[Op]:
        """Return the ops between a value and the paired values that its data comes from."""
        pairs, dynamic = self.search.pairs, self.program.dynamic
        return self.program.ancestors([name], lambda n: n in pairs or n not in dynamic)

    def unpaired_ahead(self, name: str) -> list[Op]:
        """Return the ops that have run on a value since, and whose results did not all match."""
        pending, found = [name], set()
        while pending:
            for op in self.program.consumers.get(pending.pop(), ()):
                unpaired = [n for n in op.outputs if n not in self.search.pairs]
                if op in self.visited and op not in found and unpaired:
                    found.add(op)
                    pending += unpaired
        return in_order(found)

    def sources(self, ops: Iterable[Op]) -> set[str]:
        """Return the reference values that a stretch of the candidate starts from."""
        pairs = self.search.pairs
        targets = [pairs[name].target for name in boundary(ops) if name in pairs]
        return {member for target in targets for member in self.matcher.members(target)}


def _overflowed(value: Any) -> int:
    return sum(int(np.isinf(array).sum()) for array in filter(is_float, arrays(value)))
