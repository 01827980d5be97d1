"""Proposes what an unpaired subject value should have been."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from divergence.mapper.counterparts import data_of, layer_end
from divergence.mapper.lockstep import LockStep
from divergence.numerics.dtypes import family
from divergence.numerics.fingerprint import RELATED, Fingerprint
from divergence.program.op_types import LAYOUT, RECURRENT
from divergence.program.program import Op, has_weights, products
from divergence.search.finding import Pair

Proposals = dict[str, Pair]
Frontier = frozenset[str]

REACH = 96  # ops to look ahead, on either side
_ALIKE = 0.9  # the likeness at which a pair is proposed without a later value to prove it


class MatchProposer:
    """Lists the baseline values that a subject value may stand for, likeliest first.

    It caches what the walk has paired so far, so each stall needs a new one.
    """

    def __init__(self, walk: LockStep) -> None:
        self._walk, self._matcher, self._search = walk, walk.matcher, walk.search
        self._baseline, self._subject = walk.search.baseline, walk.search.subject
        self._frontiers: dict[str, Frontier] = {}
        self._reach: dict[Frontier, list[str]] = {}
        self._ranked: dict[str, list[Pair]] = {}
        self._likenesses: dict[tuple[str, str], float] = {}
        self._nodes_behind = cache(walk.search.nodes_behind)
        self._ops_behind = cache(walk.search.ops_behind)

    def same_shape(self, name: str) -> list[Pair]:
        """Return proposals that change only a value's elements, likeliest first."""
        return [pair for pair in self._elementwise(name) if not self._has_other_weights(name, pair)]

    def by_weights(self, nodes: list[Op]) -> dict[str, list[Pair]]:
        """Propose pairs for the inputs of layers that have the same weights on both sides.

        If a layer reads a value that is paired otherwise, its result is proposed instead.
        """
        walk, subject, baseline = self._walk, self._subject, self._baseline
        found: dict[str, list[Pair]] = defaultdict(list)
        for node in (each for each in nodes[:REACH] if has_weights(subject, each)):
            frontier = walk.frontier.get(node.outputs[0], ())
            start = min(map(self._matcher.position, frontier), default=0)
            if (op := walk.signatures.same_layer(subject, node, max(start, 0))) is None:
                continue
            name, target = data_of(subject, node), data_of(baseline, op)
            if name in self._search.pairs:
                if self._matcher.root(self._search.pairs[name].target) == target:
                    continue
                name, target = layer_end(subject, node), layer_end(baseline, op)
            ours, theirs = walk.fingerprints.get(name), baseline.fingerprints.get(target)
            if ours and theirs and ours.group == theirs.group and target in baseline.producer:
                found[name].append(Pair.like(target, ours))
        return found

    def other_layer(self, name: str) -> list[Pair]:
        """Return the proposals which say that a layer has another layer's weights."""
        return [pair for pair in self._elementwise(name) if self._has_other_weights(name, pair)]

    def _has_other_weights(self, name: str, pair: Pair) -> bool:
        """Tell whether the subject's weights here are, intact, those of another layer.

        It is then likelier that a layer was left out or repeated than that weights were swapped.
        """
        if pair.target in self._search.matched or self._likeness(name, pair.target) > RELATED:
            return False
        signatures = self._walk.signatures
        ours = signatures.of(self._subject, self._nodes_behind(name))
        theirs = signatures.of(self._baseline, self._ops_behind(pair.target))
        return not ours <= theirs and ours <= signatures.in_baseline

    def _likeness(self, name: str, target: str) -> float:
        if (name, target) not in self._likenesses:
            found, other = self._walk.fingerprints[name], self._baseline.fingerprints[target]
            self._likenesses[name, target] = other.likeness(found)
        return self._likenesses[name, target]

    def _elementwise(self, name: str) -> list[Pair]:
        if name not in self._ranked:
            found = self._walk.fingerprints.get(name)
            self._ranked[name] = [] if found is None else self._rank(name, found)
        return self._ranked[name]

    def _rank(self, name: str, found: Fingerprint) -> list[Pair]:
        """Order the values of this size: those from the same pairs first, and then by likeness."""
        frontier = self._walk.frontier.get(name, frozenset())

        def rank(target: str) -> tuple[bool, float]:
            likeness = round(self._likeness(name, target), 1)
            return self._frontier(target) != frontier, -likeness if likeness > RELATED else 0

        targets = [
            t for t, other in self._options(frontier, aliases=False) if other.group == found.group
        ]
        ranked = self._usable(name, [Pair.like(t, found) for t in sorted(targets, key=rank)])
        return ranked[:1] + self._as_extra(name, found, frontier) + ranked[1:]

    def other_shape(self, name: str) -> list[Pair]:
        """Return proposals for a value whose shape is wrong, or whose op raised."""
        found = self._walk.fingerprints.get(name)
        frontier = self._walk.frontier.get(name, frozenset())
        if found is None and name not in self._walk.failed:
            return []
        is_alias = self._subject.is_alias(self._subject.producer[name])
        proposals = []
        for target, other in self._options(frontier, aliases=is_alias):
            if _could_be(found, other, is_alias) and self._frontier(target) == frontier:
                proposals.append(Pair(target, other.shape, (found or other).dtype))
        return self._usable(name, proposals)

    def look_alikes(self, names: list[str], *, nearest: bool = False) -> Proposals:
        """Pair each baseline value with the last subject value like it, or with the nearest."""
        chosen: dict[str, tuple[float, str, Pair]] = {}
        for name in names:
            found = self._walk.fingerprints.get(name)
            if found is None or self._subject.is_alias(self._subject.producer[name]):
                continue
            gap, pair = self._nearest_look_alike(name, found)
            if pair is None:
                continue
            if nearest:
                is_copy_of_input = gap >= self._gap_to_frontier(name, found)
                is_beaten = pair.target in chosen and gap >= chosen[pair.target][0]
                if is_copy_of_input or is_beaten:
                    continue
            chosen[pair.target] = gap, name, pair
        return {name: pair for _, name, pair in chosen.values()}

    def _nearest_look_alike(self, name: str, found: Fingerprint) -> tuple[float, Pair | None]:
        """Return the gap to, and the pair with, the nearest unmatched value from the same pairs."""
        smallest, nearest = 1.0, None
        for pair in self.same_shape(name):
            target = pair.target
            is_alike = target not in self._search.matched and self._likeness(name, target) > _ALIKE
            if is_alike and self._frontier(target) == self._walk.frontier[name]:
                gap = self._baseline.fingerprints[target].gap(found)
                if gap < smallest:
                    smallest, nearest = gap, pair
        return smallest, nearest

    def _gap_to_frontier(self, name: str, found: Fingerprint) -> float:
        """Return how near a value is to the paired values that it was made from."""
        before = filter(None, map(self._baseline.fingerprints.get, self._walk.frontier[name]))
        return min((each.gap(found) for each in before if each.group == found.group), default=1.0)

    def constants(self, names: list[str], among: set[str]) -> Iterator[Proposals]:
        """Yield proposals for values, such as masks, that do not depend on the input's data."""
        fingerprints = self._baseline.fingerprints
        static = sorted(among - self._baseline.input_dependent, key=self._matcher.position)
        targets = [each for each in static if each in fingerprints and self._ends_call(each)]
        for name in names:
            found, maker = self._walk.fingerprints.get(name), self._subject.producer[name]
            if found is None or name in self._subject.input_dependent or maker.op_type in LAYOUT:
                continue
            for target in targets:
                if fingerprints[target].group == found.group:
                    yield {name: Pair.like(target, found)}

    def is_layer(self, name: str, pair: Pair) -> bool:
        """Tell whether both sides of a proposal have a layer since their last pairs."""
        return bool(products(self._nodes_behind(name)) and products(self._ops_behind(pair.target)))

    def skips_layers(self, name: str, pair: Pair) -> bool:
        """Tell whether the baseline has more layers behind a proposal than the subject."""
        more = products(self._ops_behind(pair.target)) > products(self._nodes_behind(name))
        return more and pair.target not in self._search.matched

    def _options(self, frontier: Frontier, *, aliases: bool) -> Iterator[tuple[str, Fingerprint]]:
        baseline = self._baseline
        if frontier not in self._reach:
            self._reach[frontier] = self._within_reach(frontier)
        for name in self._reach[frontier]:
            is_alias = baseline.is_alias(baseline.producer[name])
            if name in baseline.fingerprints and (aliases or not is_alias):
                yield name, baseline.fingerprints[name]

    def _usable(self, name: str, proposals: list[Pair]) -> list[Pair]:
        """Keep the proposals that end a call or a layer, with those that skip layers last."""
        usable = [p for p in proposals if self._ends_call(p.target) or self.is_layer(name, p)]
        return sorted(usable, key=lambda pair: self.skips_layers(name, pair))

    def _as_extra(self, name: str, found: Fingerprint, frontier: Frontier) -> list[Pair]:
        """Propose that the ops since a paired value should not be there at all."""
        root = max(frontier, key=self._matcher.position, default="")
        other = self._baseline.fingerprints.get(root)
        if other and other.group == found.group and self._walk.depth[name]:
            return [Pair.like(root, found)]
        return []

    def _ends_call(self, target: str) -> bool:
        """Tell whether a value is the result of a torch call, and not an intermediate one.

        Each side takes a torch function apart in its own way, so its insides need not match.
        """
        call = self._baseline.producer[target].call
        return call is None or not set(call.results).isdisjoint(self._matcher.members(target))

    def _within_reach(self, frontier: Frontier) -> list[str]:
        """Return the unmatched baseline values that follow `frontier`, in order."""
        matcher, baseline = self._matcher, self._baseline
        # An exporter merges equal values, so the subject's one may stand for any of them.
        twins = [matcher.twins(name) for name in frontier]
        starts = frontier.union(*twins)
        after = max((min(map(matcher.position, each)) for each in twins), default=-1)
        queue = sorted(op.index for op in self._first_ops(frontier, starts))
        seen: set[int] = set()
        found: list[str] = []
        while queue and len(found) < REACH:
            op = baseline.ops[heapq.heappop(queue)]
            if op.index in seen or op not in matcher.live:
                continue
            seen.add(op.index)
            for name in op.outputs:
                is_open = name not in self._search.matched or matcher.root(name) in starts
                if not is_open or name not in baseline.input_dependent:
                    continue
                if op.index >= after and matcher.is_used(name) and not self._is_step(op):
                    found.append(name)
                for reader in baseline.consumers[name]:
                    heapq.heappush(queue, reader.index)
        return found

    def _is_step(self, op: Op) -> bool:
        """Tell whether an op is in the middle of a recurrent layer that the graph runs whole."""
        if op.call is None or op.call.name not in RECURRENT or not self._walk.is_recurrent:
            return False
        joins = op.op_type in ("stack", "cat") or "rnn" in op.op_type
        return not joins and not self._ends_call(op.outputs[0])

    def _first_ops(self, frontier: Frontier, starts: Frontier) -> list[Op]:
        """Return the ops to look ahead from. With no `frontier`, those are the random ops."""
        baseline = self._baseline
        if not frontier:
            return [op for op in baseline.ops if op.is_random]
        makers = [baseline.producer[name] for name in frontier if name in baseline.producer]
        readers = [op for name in starts for op in baseline.consumers[name]]
        return readers + [op for op in makers if len(op.outputs) > 1]

    def _frontier(self, target: str) -> Frontier:
        """Return the matched values that a baseline value's data comes from."""
        baseline, matched, frontiers = self._baseline, self._search.matched, self._frontiers

        def known(name: str) -> bool:
            return name in frontiers or name in matched or name not in baseline.input_dependent

        def of(name: str) -> Frontier:
            if name in baseline.input_dependent and (name in matched or name in baseline.feeds):
                return frozenset([self._matcher.root(name)])
            return frontiers.get(name, frozenset())

        if not known(target):
            for op in baseline.ancestors([target], known):
                frontiers.update(dict.fromkeys(op.outputs, frozenset().union(*map(of, op.inputs))))
        return of(target)


def _could_be(found: Fingerprint | None, other: Fingerprint, is_alias: bool) -> bool:
    """Tell whether a value could be the other one with a wrong shape."""
    if found is None:
        return True
    related = is_alias or len(found.shape) == len(other.shape) or found.size == other.size
    return related and found.shape != other.shape and family(found.dtype) == family(other.dtype)
