"""Proposes what an unpaired candidate value should have been."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from divergence.bisector.finding import Pair
from divergence.bisector.lockstep import LockStep
from divergence.graph import kinds
from divergence.graph.program import Op, products
from divergence.numerics.dtypes import family
from divergence.numerics.fingerprint import Fingerprint

Guesses = dict[str, Pair]
Front = frozenset[str]

REACH = 96  # ops to look ahead, on either side
_ALIKE = 0.9


class Guesser:
    """It caches what the walk has paired so far, so it serves for one stall only."""

    def __init__(self, walk: LockStep) -> None:
        self._walk, self._matcher, self._search = walk, walk.matcher, walk.search
        self._reference, self._candidate = walk.search.reference, walk.search.candidate
        self._fronts: dict[str, Front] = {}
        self._reach: dict[Front, list[str]] = {}

    def same_shape(self, name: str) -> list[Pair]:
        """Return guesses that change only a value's elements, likeliest first."""
        return [pair for pair in self._elementwise(name) if not self._is_foreign(name, pair)]

    def other_layer(self, name: str) -> list[Pair]:
        """Return the guesses which say that a layer has another layer's weights."""
        return [pair for pair in self._elementwise(name) if self._is_foreign(name, pair)]

    def _is_foreign(self, name: str, pair: Pair) -> bool:
        """Tell whether the candidate's weights here are, intact, those of another layer.

        It is then likelier that a layer was left out or repeated than that weights were swapped.
        """
        found, other = self._walk.prints[name], self._reference.prints[pair.target]
        if pair.target in self._search.matched or other.likeness(found) > 0.5:
            return False
        region, marks = self._search.region(name, pair.target), self._walk.marks
        ours = marks.of(self._candidate, region.nodes)
        return not ours <= marks.of(self._reference, region.ops) and ours <= marks.in_reference

    def _elementwise(self, name: str) -> list[Pair]:
        found, front = self._walk.prints.get(name), self._walk.front.get(name, frozenset())
        if found is None:
            return []

        def rank(target: str) -> tuple[bool, float]:
            likeness = round(self._reference.prints[target].likeness(found), 1)
            return self._front(target) != front, -likeness if likeness > 0.5 else 0

        targets = [
            t for t, other in self._options(front, aliases=False) if other.group == found.group
        ]
        ranked = self._usable(name, [Pair.like(t, found) for t in sorted(targets, key=rank)])
        return ranked[:1] + self._as_extra(name, found, front) + ranked[1:]

    def other_shape(self, name: str) -> list[Pair]:
        """Return guesses for a value whose shape is wrong, or whose op raised."""
        found, front = self._walk.prints.get(name), self._walk.front.get(name, frozenset())
        if found is None and name not in self._walk.failed:
            return []
        is_alias = self._candidate.is_alias(self._candidate.producer[name])
        guesses = [
            Pair(target, other.shape, (found or other).dtype)
            for target, other in self._options(front, aliases=is_alias)
            if _could_be(found, other, is_alias) and self._front(target) == front
        ]
        return self._usable(name, guesses)

    def look_alikes(self, names: list[str], *, nearest: bool = False) -> Guesses:
        """Pair each reference value with the last candidate value like it, or with the nearest."""
        chosen: dict[str, tuple[float, str, Pair]] = {}
        for name in names:
            found = self._walk.prints.get(name)
            if found is None or self._candidate.is_alias(self._candidate.producer[name]):
                continue
            options = [
                (other.gap(found), pair)
                for pair in self.same_shape(name)
                if pair.target not in self._search.matched
                if (other := self._reference.prints[pair.target]).likeness(found) > _ALIKE
                if self._front(pair.target) == self._walk.front[name]
            ]
            gap, pair = min(options, key=lambda option: option[0], default=(1.0, None))
            if nearest and gap >= self._gap_to_front(name, found):
                continue  # it is only a rounded copy of what it was made from
            if pair and gap < 1 and (not nearest or gap < chosen.get(pair.target, (1.0,))[0]):
                chosen[pair.target] = gap, name, pair
        return {name: pair for _, name, pair in chosen.values()}

    def _gap_to_front(self, name: str, found: Fingerprint) -> float:
        before = filter(None, map(self._reference.prints.get, self._walk.front[name]))
        return min((each.gap(found) for each in before if each.group == found.group), default=1.0)

    def constants(self, names: list[str], among: set[str]) -> Iterator[Guesses]:
        """Yield guesses for values, such as masks, that do not depend on the input's data."""
        prints = self._reference.prints
        targets = sorted(among - self._reference.dynamic, key=self._matcher.position)
        targets = [target for target in targets if target in prints and self._ends_call(target)]
        for name in names:
            found, maker = self._walk.prints.get(name), self._candidate.producer[name]
            if found and name not in self._candidate.dynamic and maker.kind not in kinds.LAYOUT:
                fitting = (target for target in targets if prints[target].group == found.group)
                yield from ({name: Pair.like(target, found)} for target in fitting)

    def is_layer(self, name: str, pair: Pair) -> bool:
        region = self._search.region(name, pair.target)
        return bool(products(region.nodes) and products(region.ops))

    def skips_layers(self, name: str, pair: Pair) -> bool:
        region = self._search.region(name, pair.target)
        more = products(region.ops) > products(region.nodes)
        return more and pair.target not in self._search.matched

    def _options(self, front: Front, *, aliases: bool) -> Iterator[tuple[str, Fingerprint]]:
        reference = self._reference
        if front not in self._reach:
            self._reach[front] = self._within_reach(front)
        for name in self._reach[front]:
            is_alias = reference.is_alias(reference.producer[name])
            if name in reference.prints and (aliases or not is_alias):
                yield name, reference.prints[name]

    def _usable(self, name: str, guesses: list[Pair]) -> list[Pair]:
        usable = [p for p in guesses if self._ends_call(p.target) or self.is_layer(name, p)]
        return sorted(usable, key=lambda pair: self.skips_layers(name, pair))

    def _as_extra(self, name: str, found: Fingerprint, front: Front) -> list[Pair]:
        """Guess that the ops since a paired value should not be there at all."""
        root = max(front, key=self._matcher.position, default="")
        other = self._reference.prints.get(root)
        fits = other and other.group == found.group and self._walk.depth[name]
        return [Pair.like(root, found)] if fits else []

    def _ends_call(self, target: str) -> bool:
        """Each side takes a torch function apart in its own way, so its insides need not match."""
        call = self._reference.producer[target].call
        return call is None or not set(call.results).isdisjoint(self._matcher.members(target))

    def _within_reach(self, front: Front) -> list[str]:
        """Return the unmatched reference values that follow `front`, in order."""
        matcher, reference = self._matcher, self._reference
        # An exporter merges equal values, so the candidate's one may stand for any of them.
        twins = [matcher.twins(name) for name in front]
        starts = front.union(*twins)
        after = max((min(map(matcher.position, each)) for each in twins), default=-1)
        queue = sorted(op.index for op in self._first_ops(front, starts))
        seen: set[int] = set()
        found: list[str] = []
        while queue and len(found) < REACH:
            op = reference.ops[heapq.heappop(queue)]
            if op.index in seen or op not in matcher.live:
                continue
            seen.add(op.index)
            for name in op.outputs:
                is_open = name not in self._search.matched or matcher.root(name) in starts
                if is_open and name in reference.dynamic:
                    usable = op.index >= after and matcher.is_used(name) and not self._is_step(op)
                    found += [name] if usable else []
                    for reader in reference.consumers[name]:
                        heapq.heappush(queue, reader.index)
        return found

    def _is_step(self, op: Op) -> bool:
        """Tell whether an op is in the middle of a recurrent layer that the graph runs whole."""
        if op.call is None or op.call.name not in kinds.RECURRENT or not self._walk.is_recurrent:
            return False
        joins = op.kind in ("stack", "cat") or "rnn" in op.kind
        return not joins and not self._ends_call(op.outputs[0])

    def _first_ops(self, front: Front, starts: Front) -> list[Op]:
        reference = self._reference
        if not front:
            return [op for op in reference.ops if op.kind in kinds.RANDOM]
        makers = [reference.producer[name] for name in front if name in reference.producer]
        readers = [op for name in starts for op in reference.consumers[name]]
        return readers + [op for op in makers if len(op.outputs) > 1]

    def _front(self, target: str) -> Front:
        """Return the matched values that a reference value's data comes from."""
        reference, matched, fronts = self._reference, self._search.matched, self._fronts

        def known(name: str) -> bool:
            return name in fronts or name in matched or name not in reference.dynamic

        def of(name: str) -> Front:
            if name in reference.dynamic and (name in matched or name in reference.feeds):
                return frozenset([self._matcher.root(name)])
            return fronts.get(name, frozenset())

        for op in [] if known(target) else reference.ancestors([target], known):
            fronts.update(dict.fromkeys(op.outputs, frozenset().union(*map(of, op.inputs))))
        return of(target)


def _could_be(found: Fingerprint | None, other: Fingerprint, is_alias: bool) -> bool:
    """Tell whether a value could be the other one with a wrong shape."""
    if found is None:
        return True
    related = is_alias or len(found.shape) == len(other.shape) or found.size == other.size
    return related and found.shape != other.shape and family(found.dtype) == family(other.dtype)
