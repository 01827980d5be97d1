"""Runs the subject in lock step with the baseline, for two programs that are built differently.

Each subject value that equals a baseline value is replaced by it, so every region between
such pairs is judged on identical inputs, and an inherited error is never blamed. `OwnValues` has
the exception, for a baseline on a device.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from divergence.mapper.anchors import WeightSignatures
from divergence.mapper.by_name import match_by_name
from divergence.mapper.correspondence import Doubt, Pairs
from divergence.mapper.counterparts import forks
from divergence.mapper.matcher import Match, Matcher
from divergence.mapper.own_values import OwnValues
from divergence.mapper.shapes import ShapeTrail
from divergence.mapper.structural_diff import no_op_counterpart, with_extra
from divergence.numerics.compare import Failure, compare
from divergence.numerics.dtypes import family, is_float
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, tolerance_of, ulp_of
from divergence.numerics.values import arrays, shaped_like
from divergence.program.evaluator import Evaluator
from divergence.program.op_types import ALIAS, CASTS, LAYOUT, QDQ, RECURRENT
from divergence.program.program import Op, boundary, in_order, is_quantised, products, results_of
from divergence.progress import log
from divergence.search.finding import Finding, Kind, LocalError, Pair, Region, Tensors
from divergence.search.local_error import is_fault, measure_region
from divergence.search.state import Search

_SHAPE_SIZED = 8  # constant integers up to this many are shapes, which match anything by chance
_EXACT_MATCH = 16  # a match within the tolerance divided by this hides no small bias
_USUAL_ULPS = 2  # a 16-bit op's usual error
_MUCH_NEARER = 2  # times
_ON_THE_WAY = ALIAS | CASTS | QDQ
_GAIN_OR_BIAS = _ON_THE_WAY | {"Add", "Sub", "Mul", "Div", "add", "sub", "mul", "div"}
_REPLAY_SLACK = 100  # tolerances by which a replayed op may differ from the recorded one


class LockStep:
    """Steps through the subject's ops, and pairs their results with the baseline's.

    For each unpaired subject value, `frontier` holds the paired baseline values that it comes from,
    and `depth` the number of ops since.
    """

    def __init__(self, search: Search, inputs: Mapping[str, str]) -> None:
        self.search = search
        self.matcher = Matcher(search)
        self.program = program = search.subject
        self.values = Evaluator(program)
        self.fingerprints: dict[str, Fingerprint] = {}
        self.signatures = WeightSignatures(search.baseline)
        self.is_recurrent = any(op.op_type in RECURRENT for op in program.ops)
        self.is_quantised = is_quantised(program)
        self.rounds = search.reduced_precision or self.is_quantised  # so little ever matches
        self.failed: set[str] = set()
        self.frontier: dict[str, frozenset[str]] = {}
        self.depth: dict[str, int] = {}
        self.visited: set[Op] = set()
        self._reshapes: dict[str, str] = {}  # subject value -> the baseline class that it is in
        self.proved: set[str] = set()  # unpaired, but what was computed from them has matched
        self.reassigned: set[str] = set()  # these equalled one value, and stand for another
        self._own = OwnValues(search, self.matcher, self.values, rounds=self.rounds)
        self._partners: dict[Pair, set[str]] = defaultdict(set)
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
                with self.values.holding(self._own.drifted(op.inputs)):
                    for name, value in self.values.advance(op).items():
                        if name not in self.search.pairs:
                            self._visit(op, name, value)
                return op
        return None

    def _visit(self, op: Op, name: str, value: Any) -> None:
        """Note what is known of a new value, and pair it if it has a counterpart."""
        is_dynamic = name in self.program.input_dependent
        if is_dynamic:
            self._note_distance(op, name)
        self._own.note_result(op, name)
        self.failed.discard(name)
        self.fingerprints.pop(name, None)
        if isinstance(value, Failure):
            self.failed.add(name)
        if op.op_type == "Constant" or not (found := Fingerprint.of(value)):
            return
        self.fingerprints[name] = found
        if self.program.is_alias(op) and op.inputs[0] in self._reshapes:
            self._match_reshape(op, name, value)
        elif is_dynamic or family(found.dtype) == "float" or found.size > _SHAPE_SIZED:
            self._match_value(op, name, value, found)

    def _note_distance(self, op: Op, name: str) -> None:
        """Set a value's `frontier` and `depth` from its inputs'. A reshape adds no depth."""
        is_alias = self.program.is_alias(op)
        inputs = op.inputs[:1] if is_alias else op.inputs
        sources = [each for each in inputs if each in self.frontier]
        self.frontier[name] = frozenset().union(*(self.frontier[each] for each in sources))
        deepest = max((self.depth[each] for each in sources), default=0)
        self.depth[name] = deepest if is_alias else deepest + 1

    def _match_reshape(self, op: Op, name: str, value: Any) -> None:
        """Pair a reshape of a paired value with the baseline's reshape of that shape, if any."""
        root = self._reshapes[op.inputs[0]]
        self._reshapes[name] = root
        target = self.matcher.in_shape(root, value.shape)
        if not target:
            return
        pair = Pair.like(target, value)
        if self.rounds:  # unpacking integers counts as a reshape, and shows their rounding
            value = pair.convert(self.search.values.handle(target))
        self._pair(name, pair, value)
        self.search.local_errors[op] = 0.0
        self.search.log_pair("matched as a reshape", name, target)

    def _match_value(self, op: Op, name: str, value: Any, found: Fingerprint) -> None:
        """Pair a value with one that it equals or, failing that, with the one of its name."""
        is_dynamic = name in self.program.input_dependent
        match = self.matcher.find(op, value, found, self.frontier.get(name, ()), is_dynamic)
        if match and self.search.reduced_precision and self._is_too_loose(op, name, match):
            match = None
        if match and not self._bias_improves_match(name, value, match):
            self._matched(op, name, value, match)
            return
        if not match and is_dynamic and self.program.has_names:
            depth = self.depth[name]
            if pair := match_by_name(self.search, op, name, found, depth, self.matcher.live):
                self.search.log_pair("paired by name", name, pair.target)
                self.force(name, pair)
                return
        log.debug("no match: %r (%s %r)", name, op.op_type, op.label)

    def _is_too_loose(self, op: Op, name: str, match: Match) -> bool:
        """Tell whether a match is due only to the wide tolerance of a narrow type.

        It is if a cast or moved weight is further off than storing it explains; if the error is
        past the usual rounding and there is a fork since the last pairs; or if the value is much
        nearer to its own input than to the match (for a cast, nearer at all).
        """
        if name not in self.frontier:
            storing = max(ulp_of(match.tolerance) / 2, FLOAT32_TOLERANCE)
            return op.op_type in LAYOUT and match.difference.error > storing
        usual = max(_USUAL_ULPS * ulp_of(match.tolerance), FLOAT32_TOLERANCE)
        if match.difference.error > usual and forks(self.program, self.unpaired_behind(name)):
            return True
        found, theirs = self.fingerprints[name], self.search.baseline.fingerprints
        inputs = filter(None, map(theirs.get, self.frontier[name]))
        gaps = [each.gap(found) for each in inputs if each.group == found.group]
        nearer = 1 if op.op_type in CASTS else _MUCH_NEARER
        return any(nearer * gap < theirs[match.target].gap(found) for gap in gaps)

    def _bias_improves_match(self, name: str, value: Any, match: Match) -> bool:
        """Tell whether the bias that is added next brings a value nearer to its match.

        If so, the match belongs to the Add. A MatMul alone also matches a whole Linear whose bias
        is under the tolerance, and pairing those two would add the bias twice. With fewer bits, a
        gain near one is under the tolerance too.
        """
        if match.difference.error <= match.tolerance / _EXACT_MATCH:
            return False
        return self.nearest_after(name, value, match.expected) != name

    def nearest_after(self, name: str, value: Any, expected: Any) -> str:
        """Return the value that is nearest to `expected`: this one, or one after a gain or bias."""
        kinds = _GAIN_OR_BIAS if self.search.reduced_precision else ("Add",)
        best, least = name, compare(expected, shaped_like(value, expected)).relative_rms
        while op := self.bias_add(name, kinds):
            given, name = {name: value}, op.outputs[0]
            value = self.program.run_ops([op], self.values.handle, [name], given)[name]
            if op.op_type not in _ON_THE_WAY:
                rms = compare(expected, shaped_like(value, expected)).relative_rms
                if rms < least:
                    best, least = name, rms
            if not self.search.reduced_precision:
                break
        return best

    def bias_add(self, name: str, kinds: Container[str] = ("Add",)) -> Op | None:
        """Return a value's only reader, if it is one of `kinds` and its other inputs are fixed."""
        readers = self.program.consumers[name]
        if len(readers) != 1 or readers[0].op_type not in kinds:
            return None
        others = set(readers[0].inputs) - {name}
        return readers[0] if self.program.input_dependent.isdisjoint(others) else None

    def _matched(self, op: Op, name: str, value: Any, match: Match) -> None:
        """Record a match. If the values are equal only as a whole, judge their region instead."""
        search, error = self.search, match.difference.error
        may_differ_in_part = search.by_parts and error and name in self.frontier
        if may_differ_in_part and not self._agrees_by_parts(name, value, match):
            if not self.go_back(name):
                self.force(name, Pair.like(match.target, value))
            return
        search.log_pair(
            "matched", name, match.target, ", error %.1e, tolerance %.0e", error, match.tolerance
        )
        if search.reduced_precision and error > FLOAT32_TOLERANCE and name in self.frontier:
            local = LocalError(match.difference, match.tolerance, Kind.ROUNDS)
            search.add(Finding(search.region(name, match.target), local))
        for earlier in self.unpaired_behind(name):
            self.proved.update(earlier.inputs)
        inherited = self._own.drift_of(name)
        self._pair(
            name, Pair.like(match.target, value), self._own.to_go_on_with(name, value, match)
        )
        own_error = math.sqrt(max(error**2 - inherited**2, 0))  # independent errors add as squares
        search.local_errors[op] = max(search.local_errors.get(op, 0.0), own_error)

    def _agrees_by_parts(self, name: str, value: Any, match: Match) -> bool:
        if compare(match.expected, value, by_parts=True).error <= match.tolerance:
            return True
        return bool(self._own.drift_of(name)) and self._own.agrees_by_parts(name, value, match)

    def go_back(self, end: str) -> bool:
        """Queue the ops behind a value again, if they ran on the subject's own drifted values.

        They then run on the baseline's values. Return whether they were queued.
        """
        behind = self.unpaired_behind(end)
        names = [name for name in results_of(behind) if name not in self.search.pairs]
        if not self._own.drifted(names):
            return False
        log.debug("going back before %r, to run on the baseline's values", end)
        self._own.forget_matches()
        ahead = {op for name in names for op in self.unpaired_ahead(name)}
        self._queue_again(in_order(ahead.union(behind)))
        return True

    def force(self, name: str, pair: Pair) -> None:
        """Judge the region that ends in a pair, then make the two sides equal there and go on."""
        search = self.search
        region = with_extra(search, search.region(name, pair.target))
        if target := no_op_counterpart(search, region):
            pair, region = replace(pair, target=target), search.region(name, target)
        if region.nodes and self.reshapes_right_value(region.nodes[-1]):
            region = replace(region, node=region.nodes[-1])
        self._note_pair(name, pair)
        self._own.forget_matches()
        self.values.forget(name)
        tensors = search.run_region(region, self.values)
        if isinstance(tensors.actual, Failure):
            # A surplus layer that raised may have no counterpart.
            op = None if products(region.nodes) > products(region.ops) else region.op
            region = replace(region, node=self.program.ops[tensors.actual.origin], op=op)
        local = measure_region(search, region, tensors).local
        faulty = is_fault(search, local)
        if faulty and (others := self._other_pairs(region, tensors, local)):
            self._reassign(others)
            return
        search.local_errors[region.node] = error = local.difference.error
        search.log_pair(
            "forced", name, pair.target, ", error %.1e, tolerance %.0e", error, local.tolerance
        )
        if not self._replays_faithfully(region, tensors, faulty=faulty):
            reason = "PyTorch's result here depends on something that no torch op did"
            search.unchecked.update(dict.fromkeys(region.nodes, reason))
            search.can_replay = False
        elif self._is_finding(error, tensors, faulty=faulty):
            local = local if faulty else replace(local, kind=Kind.ROUNDS)
            search.add(Finding(region, local, tensors))
        self._pair(name, pair, search.clean(name))
        self._queue_again(self.unpaired_ahead(name))

    def _other_pairs(self, region: Region, tensors: Tensors, local: LocalError) -> Pairs:
        """Return new pairs for earlier values, if a faulty region is right with those."""
        search = self.search
        tolerance = max(local.tolerance, tolerance_of(tensors.expected))
        trail = ShapeTrail(search, self._reshapes, self.fingerprints)
        reshaped = trail.start(region, tensors, tolerance)
        if reshaped and self.reassigned.isdisjoint(reshaped):
            return reshaped
        if local.raised or search.reduced_precision:
            return {}
        return Doubt(search, self.matcher, region, self._partners, self.reassigned).resolve(tensors)

    def _is_finding(self, error: float, tensors: Tensors, *, faulty: bool) -> bool:
        """Tell whether to report a region. With fewer bits, any error of its own is reported."""
        if not self.search.reduced_precision:
            return faulty
        return bool(error) and not self._input_overflowed(tensors)

    def reshapes_right_value(self, op: Op) -> bool:
        """Tell whether a node only reshapes an unpaired value that is known to be right.

        That is known once another reader's result has matched. With fewer bits it is never known,
        since a match is then too loose to clear the values before it.
        """
        if self.search.reduced_precision or not self.program.is_alias(op):
            return False
        value, result = op.inputs[0], op.outputs[0]
        return value in self.proved and value not in self.search.pairs and result not in self.proved

    def _reassign(self, pairs: Pairs) -> None:
        """Give some values new pairs, and undo all that was concluded from their old ones."""
        search = self.search
        stale = [op for op in self.program.descendants(pairs) if op in self.visited]
        names = set(pairs)
        for op in stale:
            names.update(op.outputs)
        for name in names:
            if name in search.pairs:
                self._partners[search.pairs.pop(name)].discard(name)
                self.values.pins.pop(name, None)
        search.matched = set()
        for kept in search.pairs.values():
            search.matched.update(self.matcher.members(kept.target))
        search.findings = [each for each in search.findings if each.region.value not in names]
        self.proved -= names
        self.reassigned.update(pairs)
        self._queue_again(stale)
        for name, pair in pairs.items():
            search.log_pair("equal to another value, but stands for this", name, pair.target)
            self.force(name, pair)

    def _replays_faithfully(self, region: Region, tensors: Tensors, *, faulty: bool) -> bool:
        """Tell whether the baseline's torch ops give the value that was recorded.

        A result that was kept from the traced run proves nothing, so before a region is blamed its
        ops are run.
        """
        baseline, target = self.search.baseline, region.target
        if not baseline.has_calls or target not in baseline.fingerprints:
            return True
        results = [self.search.values.handle(target)]
        if faulty and baseline.kept and region.ops:
            given = tensors.baseline_inputs
            results += baseline.run_ops_to_handles(
                region.ops, baseline.handle, [target], given
            ).values()
        for found in filter(None, map(Fingerprint.of, results)):
            allowed = _REPLAY_SLACK * self.matcher.tolerance(target, found)
            if baseline.fingerprints[target].distance(found) > allowed:
                return False
        return True

    def _input_overflowed(self, tensors: Tensors) -> bool:
        """Tell whether a correct input overflowed on its way into the subject's narrower type."""
        pairs, program = self.search.pairs, self.program
        for name, ours in tensors.subject_inputs.items():
            is_computed = name in program.input_dependent and name not in program.feeds
            if is_computed and name in pairs:
                theirs = tensors.baseline_inputs.get(pairs[name].target, ours)
                if _count_infinite(ours) > _count_infinite(theirs):
                    return True
        return False

    def _queue_again(self, stale: list[Op]) -> None:
        """Queue ops that ran on a value before it was corrected."""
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
        self._partners[pair].add(name)
        self.search.matched.update(self.matcher.members(pair.target))
        self._reshapes[name] = root = self.matcher.root(pair.target)
        if name in self.program.input_dependent:
            self.frontier[name], self.depth[name] = frozenset([root]), 0

    def _pair(self, name: str, pair: Pair, value: Any) -> None:
        self._note_pair(name, pair)
        self.values.pin(name, partial(self.search.clean, name))
        self.values.put(name, value)

    def unpaired_behind(self, name: str) -> list[Op]:
        """Return the ops between a value and the paired values that its data comes from."""
        pairs, dynamic = self.search.pairs, self.program.input_dependent
        return self.program.ancestors([name], lambda n: n in pairs or n not in dynamic)

    def unpaired_ahead(self, name: str) -> list[Op]:
        """Return the ops downstream of a value that have run, and have an unpaired result."""
        pending, found = [name], set()
        while pending:
            for op in self.program.consumers.get(pending.pop(), ()):
                unpaired = [n for n in op.outputs if n not in self.search.pairs]
                if op in self.visited and op not in found and unpaired:
                    found.add(op)
                    pending += unpaired
        return in_order(found)

    def sources(self, ops: Iterable[Op]) -> set[str]:
        """Return the baseline values that a stretch of the subject starts from."""
        pairs = self.search.pairs
        found: set[str] = set()
        for name in boundary(ops):
            if name in pairs:
                found.update(self.matcher.members(pairs[name].target))
        return found


def _count_infinite(value: Any) -> int:
    return sum(int(np.isinf(array).sum()) for array in filter(is_float, arrays(value)))
