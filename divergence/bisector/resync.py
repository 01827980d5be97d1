"""Finds where two programs part, once the candidate's values have stopped matching.

A guess says "this candidate value should have been that reference value". It is proved by forcing
it and seeing later values match that did not before. The earliest proved guess ends the smallest
region that holds the fault.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain, islice, takewhile
from typing import Any

from divergence.bisector.finding import Pair
from divergence.bisector.guesses import REACH, Guesser, Guesses
from divergence.bisector.layers import first_layer
from divergence.bisector.lockstep import LockStep
from divergence.graph import kinds
from divergence.graph.program import Op, Program, boundary, products
from divergence.numerics.compare import Failure, agree
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.values import shaped_like

_VALUES = 48  # candidate values to guess about
_TARGETS = 4  # guesses for each


class Resync:
    """One attempt, on the unpaired values behind `end`."""

    def __init__(self, walk: LockStep, end: str) -> None:
        self._walk = walk
        self._search = search = walk.search
        self._reference, self._candidate = search.reference, search.candidate
        self.cone = walk.unpaired_behind(end)
        self._names = [n for op in self.cone for n in op.outputs if n not in search.pairs]
        self._guess = Guesser(walk)

    def proved(self) -> Guesses:
        """Return the earliest guess that later values bear out, narrowed as far as it goes.

        Guesses that change a shape or swap layers come later: they fit by accident more easily.
        """
        for propose in (self._guess.same_shape, self._guess.other_shape, self._guess.other_layer):
            for name in self._names[:_VALUES]:
                guesses = propose(name)
                for pair in guesses[:_TARGETS]:
                    if self._bears_out(name, pair):
                        earliest = self._earliest(name, pair, guesses)
                        last = self._last_equal(self._with_bias(name, earliest), earliest)
                        return self.narrowed(last, earliest)
        return {}

    def alike(self) -> Guesses:
        """Return the first pair of look-alikes. In a quantised model nothing ever matches."""
        return dict(islice(self._guess.look_alikes(self._names[:_VALUES], nearest=True).items(), 1))

    def narrowed(self, name: str, pair: Pair) -> Guesses:
        """Split a region that holds two faults, or trace its fault to a computed constant."""
        region = self._search.region(name, pair.target)
        inside = {n for op in region.ops for n in op.outputs} - {pair.target}
        if not self._candidate.is_alias(self._candidate.producer[name]):
            inside -= set(self._walk.matcher.members(pair.target))
        names = [n for op in region.nodes[:-1] for n in op.outputs if n not in self._search.pairs]
        dynamic = [n for n in names if n in self._candidate.dynamic]
        inner = {n: p for n, p in self._guess.look_alikes(dynamic).items() if p.target in inside}
        if inner and self._cures(inner, region.nodes, name, pair):
            return self._fewest(inner, region.nodes, name, pair)
        if layer := first_layer(self._walk, region):
            after = self._candidate.descendants([layer[0]], set(region.nodes))
            later = self._reference.descendants([layer[1].target], set(region.ops))
            if products(after) and products(later):
                return dict([layer])
        if inner and name in self._walk.failed:  # what raised leaves nothing to prove with
            return dict(islice(inner.items(), 1))
        reshaping = (
            {n: p}
            for n in dynamic
            for p in self._guess.other_shape(n)[:_TARGETS]
            if p.target in inside or p.target in boundary(region.ops)
        )
        for guesses in islice(chain(self._guess.constants(names, inside), reshaping), _VALUES):
            if self._cures(guesses, region.nodes, name, pair):
                return guesses
        return {name: pair}

    def _earliest(self, name: str, pair: Pair, guesses: list[Pair]) -> Pair:
        """A Conv passes for its own Relu too, since a second Relu changes nothing."""
        region, prints = self._search.region(name, pair.target), self._reference.prints
        before = {n for op in region.ops[:-1] for n in op.outputs}
        # So does a surplus op. But one that hardly changes its input, such as log1p of tiny
        # values, is not surplus.
        for root in () if products(region.nodes) else self._walk.front.get(name, ()):
            if root in prints and prints[root].distance(prints[pair.target]) > 1e-3:
                before.add(root)
        earlier = [
            g for g in guesses if g is not pair and g.target in before and g.shape == pair.shape
        ]
        earlier.sort(key=lambda guess: self._walk.matcher.position(guess.target))
        return next((g for g in earlier[-2:] if self._bears_out(name, g)), pair)

    def _with_bias(self, name: str, pair: Pair) -> str:
        """A MatMul passes for its whole Linear where softmax ignores a second bias on the keys."""
        add = self._walk.bias_add(name)
        maker = self._reference.producer.get(self._reference.origin(pair.target))
        if add and maker and maker.kind == "addmm" and self._bears_out(add.outputs[0], pair):
            return add.outputs[0]
        return name

    def _last_equal(self, name: str, pair: Pair) -> str:
        """Move past the nodes that hand the forced value on, such as the Where of an atan2.

        They belong to the same call, and only their result is the candidate's real answer.
        """
        walk, candidate = self._walk, self._candidate
        forced = self._forced({name: pair})
        right, last, carrying = forced[name], name, {name}
        front = [walk.matcher.root(pair.target)]
        ahead = walk.unpaired_ahead(name)[:REACH]
        ahead = list(takewhile(lambda op: op.kind not in kinds.PRODUCT, ahead))
        for op, later, value in candidate.stream(ahead, walk.values.get, forced):
            found = Fingerprint.of(value)
            if found and walk.matcher.find(op, value, found, front, dynamic=True):
                break  # the reference has an op of its own for this one
            if later not in self._search.pairs and not carrying.isdisjoint(op.inputs):
                carrying.add(later)
                if not candidate.is_alias(op) and op.kind != "Cast" and agree(right, value):
                    last = later
        return last

    def _forced(self, guesses: Mapping[str, Pair]) -> dict[str, Any]:
        return {
            name: pair.convert(self._search.values.get(pair.target))
            for name, pair in guesses.items()
        }

    def _bears_out(self, name: str, pair: Pair) -> bool:
        walk, pairs, candidate = self._walk, self._search.pairs, self._candidate
        ahead = walk.unpaired_ahead(name)[:REACH]
        outputs = dict(zip(candidate.outputs, self._reference.outputs, strict=True))
        front = [walk.matcher.root(pair.target)]
        # Any two values stay equal through the same Transpose, so that proves little. It is
        # enough for a layer with weights, which each side has exactly once.
        found = walk.prints.get(name)
        is_layer = (
            found is not None and found.shape == pair.shape and self._guess.is_layer(name, pair)
        )
        forced = self._forced({name: pair})
        unchanged = Fingerprint.of(forced[name])
        # The next block's value also passes through ops without weights, so only weights can tell.
        weighted = set() if self._guess.skips_layers(name, pair) else {name}
        for op, later, value in candidate.stream(ahead, walk.values.get, forced):
            if isinstance(value, Failure) and later not in walk.failed:
                return False
            if _has_weights(candidate, op) or not weighted.isdisjoint(op.inputs):
                weighted.add(later)
            if later in pairs or later not in candidate.dynamic:
                continue
            if later in outputs and agree(self._search.values.get(outputs[later]), value):
                return True
            telling = op.kind not in kinds.LAYOUT or (is_layer and not candidate.is_alias(op))
            telling = (telling or op.kind in kinds.PICKING) and later in weighted
            if telling and (found := Fingerprint.of(value)):
                if unchanged and not unchanged.distance(found):
                    continue  # an op that did nothing shows nothing
                match = walk.matcher.find(op, value, found, front, dynamic=True)
                is_new = match is not None and match.target not in self._search.matched
                if match and is_new and walk.matcher.follows(match.target, front):
                    return True
        return False

    def _cures(self, guesses: Guesses, nodes: list[Op], name: str, pair: Pair) -> bool:
        ahead = self._candidate.descendants(guesses, set(nodes))
        after = self._candidate.run_ops(ahead, self._walk.values.get, [name], self._forced(guesses))
        right, result = self._forced({name: pair})[name], after[name]
        return agree(right, shaped_like(result, right))  # a mended Reshape changes the shape too

    def _fewest(self, guesses: Guesses, nodes: list[Op], name: str, pair: Pair) -> Guesses:
        for dropped in reversed(list(guesses)):
            rest = {n: p for n, p in guesses.items() if n != dropped}
            if rest and self._cures(rest, nodes, name, pair):
                guesses = rest
        return guesses


def _has_weights(program: Program, op: Op) -> bool:
    return op.kind in kinds.PRODUCT and not program.dynamic.issuperset(op.inputs)
