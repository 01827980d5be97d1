"""Finds where two programs diverge, once the subject's values have stopped matching.

A proposal says "this subject value should have been that baseline value". It is proved by forcing
it and seeing later values match that did not before. The earliest proved proposal ends the smallest
region that holds the fault.
"""

from collections.abc import Iterator, Mapping
from itertools import chain, islice, takewhile
from typing import Any

from divergence import budgets
from divergence.graph.products import is_foreign
from divergence.mapper.counterparts import (
    at_fork,
    between_steps,
    by_position,
    past_bias,
    past_last_op,
)
from divergence.mapper.lockstep import LockStep
from divergence.mapper.proposals import REACH, MatchProposer, Proposals
from divergence.numerics.compare import Failure, agree
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.values import shaped_like
from divergence.program.op_types import LAYOUT, MATMUL_LIKE, PICKING, kind_of
from divergence.program.program import Op, boundary, has_weights, products, results_of
from divergence.search.finding import Pair

_CHANGED = 1e-3  # an op that changes its input by less (log1p of tiny values) is not surplus


class Resync:
    """One attempt to get back in step. Its `cone` has the unpaired ops that lead to `end`."""

    def __init__(self, walk: LockStep, end: str) -> None:
        self._walk = walk
        self._search = search = walk.search
        self._baseline, self._subject = search.baseline, search.subject
        self.cone = walk.unpaired_behind(end)
        self._names = [n for n in results_of(self.cone) if n not in search.pairs]
        # Values known to be right go last. With fewer bits, a match proves no earlier value.
        if not search.reduced_precision:
            self._names.sort(key=walk.proved.__contains__)
        self._proposer = MatchProposer(walk)

    def proved(self) -> Proposals:
        """Return the earliest proposal that later values confirm, narrowed as far as it goes.

        Proposals that change a shape or swap layers come later: they fit by accident more easily.
        """
        proposer = self._proposer
        anchored = proposer.by_weights(self.cone)
        for propose in (proposer.same_shape, proposer.other_shape, proposer.other_layer):
            for name in self._names[: budgets.RESUMED_VALUES]:
                proposals = propose(name)
                is_fused = is_foreign(self._subject.producer[name])
                count = budgets.FUSED_PROPOSALS if is_fused else budgets.PROPOSALS
                for pair in dict.fromkeys([*anchored.pop(name, ()), *proposals[:count]]):
                    if self._is_confirmed(name, pair):
                        self._search.log_pair("confirmed by later values", name, pair.target)
                        return self._refined(name, pair, proposals)
                    self._search.log_pair("proposed, and no later value matched", name, pair.target)
        return {}

    def _refined(self, name: str, pair: Pair, proposals: list[Pair]) -> Proposals:
        """Move both ends of a confirmed pair to where the fault ends, and narrow its region.

        Later values may confirm a pair's neighbours too, so the first one can be an op or two off.
        """
        pair = self._earliest(name, pair, proposals)
        name = self._extend_over_bias(name, pair)
        name = self._extend_over_no_ops(name, pair)
        refined = {}
        for inner_name, inner_pair in self.narrowed(name, pair).items():
            inner_name, inner_pair = self._move_to_reshape(inner_name, inner_pair)
            refined[inner_name] = inner_pair
        return refined

    def alike(self) -> Proposals:
        """Return the first pair of similar values, since in a quantised model none are equal.

        If nothing in or around the first layer has a look-alike, that layer is paired by position.
        """
        alike = self._proposer.look_alikes(self._names[: budgets.RESUMED_VALUES], nearest=True)
        layer = next((op for op in self.cone if has_weights(self._subject, op)), None)
        if layer and alike.keys().isdisjoint(self._values_around(layer)):
            cut = by_position(self._search, layer, self._walk.fingerprints)
            if cut:
                return dict([cut])
        if not alike:
            return {}
        name, pair = next(iter(alike.items()))
        # In 16 bits later values match again, and so can prove a pair with fewer ops behind it.
        is_long = len(self._subject.computing(self._search.nodes_behind(name))) > 1
        proved = self.proved() if is_long and not self._walk.is_quantised else {}
        return proved or dict([self._tightened(name, pair)])

    def _tightened(self, name: str, pair: Pair) -> tuple[str, Pair]:
        """Move a pair of look-alikes back to any fork that it skips, or on to its layer's end."""
        search, walk = self._search, self._walk
        if cut := at_fork(search, search.region(name, pair.target)):
            return cut
        later = walk.nearest_after(name, walk.values.get(name), search.values.get(pair.target))
        if later != name and later in self._subject.fingerprints:
            name, pair = later, Pair.like(pair.target, self._subject.fingerprints[later])
        region = search.region(name, pair.target)
        return past_bias(search, region) or past_last_op(search, region) or (name, pair)

    def _values_around(self, layer: Op) -> list[str]:
        """Return the values from the last pairs, through a layer, up to the next layer or fork.

        A pair behind a fork would leave the layer's error in the other branch, such as a residual
        stream, where it would spoil every later region.
        """
        subject = self._subject
        ops = [*subject.ancestors(layer.inputs, self._search.pairs.__contains__), layer]
        while True:
            readers = {op for name in ops[-1].outputs for op in subject.consumers[name]}
            onward = [op for op in readers if subject.depends_on_input(op)]
            if len(onward) != 1 or onward[0].op_type in MATMUL_LIKE:
                return results_of(ops)
            ops += onward

    def narrowed(self, name: str, pair: Pair) -> Proposals:
        """Return pairs inside the region that ends in `pair`, or else that pair itself.

        In turn, this tries values that look alike, a computed constant or a value of another shape,
        and a cut after a step that both sides have.
        """
        region = self._search.region(name, pair.target)
        inside = set(results_of(region.ops)) - {pair.target}
        if not self._subject.is_alias(self._subject.producer[name]):
            inside -= set(self._walk.matcher.members(pair.target))
        names = [n for n in results_of(region.nodes[:-1]) if n not in self._search.pairs]
        dynamic = [n for n in names if n in self._subject.input_dependent]

        inner = {n: p for n, p in self._proposer.look_alikes(dynamic).items() if p.target in inside}
        if inner and self._resolves(inner, region.nodes, name, pair):
            return self._fewest(inner, region.nodes, name, pair)
        if inner and name in self._walk.failed:  # what raised leaves nothing to prove with
            return dict(islice(inner.items(), 1))

        constants = self._proposer.constants(names, inside)
        reshaping = self._other_shapes(dynamic, inside.union(boundary(region.ops)))
        for proposals in islice(chain(constants, reshaping), budgets.RESUMED_VALUES):
            if self._resolves(proposals, region.nodes, name, pair):
                return proposals

        cut = between_steps(self._search, region, self._walk.matcher, self._walk.fingerprints)
        return dict([cut or (name, pair)])

    def _other_shapes(self, names: list[str], among: set[str]) -> Iterator[Proposals]:
        """Yield proposals that one of `names` is one of `among`, with a wrong shape."""
        for name in names:
            for pair in self._proposer.other_shape(name)[: budgets.PROPOSALS]:
                if pair.target in among:
                    yield {name: pair}

    def _earliest(self, name: str, pair: Pair, proposals: list[Pair]) -> Pair:
        """Return the earliest baseline value that later values confirm as this one's pair.

        Relu is idempotent, so a Conv's output also appears to match the Relu after it. A surplus op
        likewise appears to match the op after it.
        """
        region, fingerprints = self._search.region(name, pair.target), self._baseline.fingerprints
        before = set(results_of(region.ops[:-1]))
        is_counterpart = region.op and kind_of(region.op.op_type) == kind_of(region.node.op_type)
        may_be_surplus = not products(region.nodes) and not is_counterpart
        # In 16 bits, later values also confirm the input of an op that moves it a few percent.
        if may_be_surplus and not self._search.reduced_precision:
            for start in fingerprints.keys() & self._walk.frontier.get(name, ()):
                if fingerprints[start].distance(fingerprints[pair.target]) > _CHANGED:
                    before.add(start)
        earlier = []
        for other in proposals:
            if other is not pair and other.target in before and other.shape == pair.shape:
                earlier.append(other)
        # A layer treats rows alike, so later values also confirm what a Transpose was given.
        in_shape = self._walk.matcher.in_shape
        if pair.shape and in_shape(pair.target, pair.shape):
            earlier = [other for other in earlier if in_shape(other.target, pair.shape)]
        earlier.sort(key=lambda other: self._walk.matcher.position(other.target))
        for other in earlier[-2:]:
            if self._is_confirmed(name, other):
                return other
        return pair

    def _extend_over_bias(self, name: str, pair: Pair) -> str:
        """Return the result of the bias after a MatMul, if that pairs with a whole Linear too.

        Otherwise return `name`. Softmax ignores a bias on the keys, so in attention later values
        confirm the MatMul alone, and the bias would be reported as missing.
        """
        add = self._walk.bias_add(name)
        maker = self._baseline.producer.get(self._baseline.origin(pair.target))
        is_linear = maker is not None and maker.op_type == "addmm"
        if add and is_linear and self._is_confirmed(add.outputs[0], pair):
            return add.outputs[0]
        return name

    def _extend_over_no_ops(self, name: str, pair: Pair) -> str:
        """Return the last value after `name` that equals the pair's target once that is forced.

        The nodes on the way do nothing to the right value, but may act on the wrong one, as the
        Where of an atan2 does. So they belong to the region. The walk ends at a layer, or at a node
        that has a counterpart in the baseline.
        """
        walk, subject = self._walk, self._subject
        forced = self._forced({name: pair})
        right, last, downstream = forced[name], name, {name}
        frontier = [walk.matcher.root(pair.target)]
        ahead = walk.unpaired_ahead(name)[:REACH]
        ahead = list(takewhile(lambda op: op.op_type not in MATMUL_LIKE, ahead))
        for op, later, value in subject.stream(ahead, walk.values.handle, forced):
            found = Fingerprint.of(value)
            if found and walk.matcher.find(op, value, found, frontier, dynamic=True):
                break
            if later in self._search.pairs or downstream.isdisjoint(op.inputs):
                continue
            downstream.add(later)
            only_converts = subject.is_alias(op) or op.op_type == "Cast"
            if not only_converts and agree(right, value):
                last = later
        return last

    def _move_to_reshape(self, name: str, pair: Pair) -> tuple[str, Pair]:
        """Move a proposal from a value to the reshape that reads it, if the value is known right.

        It is known right if another reader's result has matched. The fault is then that the reshape
        reads it, as when the keys are taken from the queries' projection.
        """
        for op in self.cone:
            if op.inputs[:1] != (name,) or not self._walk.reshapes_right_value(op):
                continue
            found = self._walk.fingerprints.get(op.outputs[0])
            if found and found.group == self._baseline.fingerprints[pair.target].group:
                return op.outputs[0], Pair.like(pair.target, found)
        return name, pair

    def _forced(self, proposals: Mapping[str, Pair]) -> dict[str, Any]:
        """Return the baseline's value for each proposal, in the subject's shape and type."""
        return {
            name: pair.convert(self._search.values.handle(pair.target))
            for name, pair in proposals.items()
        }

    def _is_confirmed(self, name: str, pair: Pair) -> bool:
        """Tell whether forcing a pair makes a later value match that did not before.

        An output that agrees confirms it, and a node that now raises refutes it. Any other match
        counts unless:

        - Its op only moves elements: any two values stay equal through the same Transpose. That is
          enough after a layer with weights, which each side has exactly once.
        - The pair skips layers, and no weights were used since. The next block's value passes
          through the same ops as this one's, so only weights can tell them apart.
        - It equals the forced value, so that the ops in between did nothing.
        """
        walk, subject = self._walk, self._subject
        ahead = walk.unpaired_ahead(name)[:REACH]
        outputs = dict(zip(subject.outputs, self._baseline.outputs, strict=True))
        found = walk.fingerprints.get(name)
        keeps_shape = found is not None and found.shape == pair.shape
        is_layer = keeps_shape and self._proposer.is_layer(name, pair)
        forced = self._forced({name: pair})
        unchanged = Fingerprint.of(forced[name])
        weighted = set() if self._proposer.skips_layers(name, pair) else {name}
        # Nothing tells what the nodes behind one that raised expect, so a guess could crash them.
        runner = subject.guarded() if name in walk.failed else subject
        for op, later, value in runner.stream(ahead, walk.values.handle, forced):
            if isinstance(value, Failure) and later not in walk.failed:
                return False
            if has_weights(subject, op) or not weighted.isdisjoint(op.inputs):
                weighted.add(later)
            if later in self._search.pairs or later not in subject.input_dependent:
                continue
            if later in outputs and agree(self._search.values.get(outputs[later]), value):
                return True
            only_moves = op.op_type in LAYOUT and op.op_type not in PICKING
            can_confirm = not only_moves or (is_layer and not subject.is_alias(op))
            if not can_confirm or later not in weighted:
                continue
            found = Fingerprint.of(value)
            if found is None or (unchanged and not unchanged.distance(found)):
                continue
            if self._is_new_match(op, value, found, pair):
                return True
        return False

    def _is_new_match(self, op: Op, value: Any, found: Fingerprint, pair: Pair) -> bool:
        """Tell whether a value equals an unmatched baseline value that follows from a pair."""
        matcher = self._walk.matcher
        frontier = [matcher.root(pair.target)]
        match = matcher.find(op, value, found, frontier, dynamic=True)
        if match is None or match.target in self._search.matched:
            return False
        return matcher.follows(match.target, frontier)

    def _resolves(self, proposals: Proposals, nodes: list[Op], name: str, pair: Pair) -> bool:
        """Tell whether forcing the proposals makes `nodes` give the right value for `name`."""
        ahead = self._subject.descendants(proposals, set(nodes))
        after = self._subject.run_ops(
            ahead, self._walk.values.handle, [name], self._forced(proposals)
        )
        right, result = self._forced({name: pair})[name], after[name]
        return agree(right, shaped_like(result, right))  # a fixed Reshape changes the shape too

    def _fewest(self, proposals: Proposals, nodes: list[Op], name: str, pair: Pair) -> Proposals:
        """Drop each proposal that the region is right without, latest first."""
        for dropped in reversed(list(proposals)):
            rest = {n: p for n, p in proposals.items() if n != dropped}
            if rest and self._resolves(rest, nodes, name, pair):
                proposals = rest
        return proposals
