"""Finds two values that were paired because they are equal, but that do not correspond.

A Cos that became a Sin equals the baseline's other Sin, and only its reader fails to match. So when
a region is wrong, the pairs that lead into it are put in doubt. Another pairing replaces them if it
changes the results of one node only, and the region is then right.
"""

from collections.abc import Container, Iterator, Mapping
from itertools import combinations, islice

from divergence import budgets
from divergence.mapper.matcher import Matcher
from divergence.numerics.compare import agree
from divergence.numerics.values import shaped_like
from divergence.program.op_types import SHAPE_ONLY
from divergence.program.program import Op, Program, boundary, has_weights, in_order
from divergence.search.finding import Pair, Region, Tensors
from divergence.search.state import Search

Pairs = dict[str, Pair]


class Doubt:
    """The pairs behind one faulty region.

    `partners` has the subject values of each pair. Those that are `settled` are not doubted again.
    """

    def __init__(
        self,
        search: Search,
        matcher: Matcher,
        region: Region,
        partners: Mapping[Pair, set[str]],
        settled: Container[str],
    ) -> None:
        self._partners = partners
        self._search, self._root, self._region = search, matcher.root, region
        self._subject, self._baseline = search.subject, search.baseline
        self._behind: list[Op] = []
        for node in _behind(search.subject, region.nodes):
            if not any(name in settled for name in node.outputs):
                self._behind.append(node)
        self._ours = {*self._behind, *region.nodes}
        self._theirs = in_order({*_behind(search.baseline, region.ops), *region.ops})

    def resolve(self, tensors: Tensors) -> Pairs:
        """Return other pairs, for one earlier node, with which the region is right; or else {}."""
        for pairs in islice(self._pairings(), budgets.OTHER_PAIRS):
            if self._makes_right(pairs, tensors):
                return pairs
        return {}

    def _pairings(self) -> Iterator[Pairs]:
        """Yield other pairs for the results of one node at a time, likeliest first."""
        for node in self._out_of_place():
            yield from self._of_siblings(node)
        for node in self._behind:
            yield from self._swapped(node)
        yield from self._unfolded()

    def _unfolded(self) -> Iterator[Pairs]:
        """Pair a node with an earlier baseline value, which this region reads and no node gives.

        The node then has too much folded into it, such as a norm that its other readers do not
        want. This is tried only if none of its readers is right with the value that it gives.
        """
        search, prints = self._search, self._baseline.fingerprints
        faulty = search.faulty_nodes.union(self._region.nodes)
        for name in boundary(self._region.nodes):
            pair, node = search.pairs.get(name), self._subject.producer.get(name)
            if pair is None or node not in self._behind:
                continue
            right = (op for op in self._data_readers(node) if op not in faulty)
            if any(each in search.pairs for op in right for each in op.outputs):
                continue
            folded = set(self._region.ops).intersection(self._baseline.ancestors([pair.target]))
            for op in in_order(folded)[::-1]:
                target = op.outputs[0]
                if target in prints and prints[target].shape == pair.shape:
                    yield {name: Pair(target, pair.shape, pair.dtype)}

    def _out_of_place(self) -> list[Op]:
        """Return the nodes that may be mispaired, in order. A node may be if either holds:

        - It is a repeat: another node gives the same baseline value.
        - It is a stray: the baseline does not use its pair here, and all its readers are strays or
          repeats too, up to the region's last node. A node with other readers is right for them.
        """
        subject, pairs = self._subject, self._search.pairs
        used = {self._root(name) for op in self._theirs for name in op.inputs}
        last = subject.producer.get(self._region.value)
        own, strays, found = {last}, {last}, []  # `own` nodes serve this region only, or repeat
        for node in reversed(in_order(self._ours)):
            readers = self._data_readers(node)
            names = [name for name in node.outputs if name in pairs and node in self._behind]
            is_repeat = bool(names and readers & own) and self._is_repeat(node, names[0])
            is_pair_used = any(self._root(pairs[name].target) in used for name in names)
            is_stray = readers <= strays and not is_pair_used
            if readers <= own or is_repeat:
                own.add(node)
            if is_stray or is_repeat:
                strays.add(node)
            if is_repeat or (is_stray and names and not subject.is_alias(node)):
                found.append(node)
        return found[::-1]

    def _data_readers(self, node: Op) -> set[Op]:
        """Return the nodes that read a node's results for more than their shape."""
        readers: set[Op] = set()
        for name in node.outputs:
            readers.update(self._subject.consumers.get(name, ()))
        return {op for op in readers if op.op_type not in SHAPE_ONLY}

    def _swapped(self, node: Op) -> Iterator[Pairs]:
        """Yield the pairs of two results of one node, such as a Split, the other way round."""
        pairs, read = self._search.pairs, {name for op in self._ours for name in op.inputs}
        paired = [name for name in node.outputs if name in pairs]
        for one, other in combinations(paired, 2):
            fewer, more = sorted(len(self._subject.consumers.get(n, ())) for n in (one, other))
            if not fewer and more > 1:
                continue  # one is read twice and the other never, which no swap would mend
            if pairs[one].shape == pairs[other].shape and not read.isdisjoint((one, other)):
                yield {one: pairs[other], other: pairs[one]}

    def _of_siblings(self, node: Op) -> Iterator[Pairs]:
        """Pair a node with each baseline op nearby whose results no node stands for."""
        pairs, prints = self._search.pairs, self._baseline.fingerprints
        names = [name for name in node.outputs if name in pairs]
        is_repeat = self._is_repeat(node, names[0])
        taken: set[str] = set()
        for op in self._ours:
            taken.update(self._root(pairs[name].target) for name in op.inputs if name in pairs)
        # An op that follows the node's pair is one that the subject lacks, and no sibling.
        after = self._baseline.descendants([pairs[names[0]].target], set(self._theirs))
        for op in self._theirs:
            if op in after and not is_repeat:
                continue
            options = [op.outputs] if len(names) > 1 else [(each,) for each in op.outputs]
            for targets in options:
                shapes = [prints[each].shape for each in targets if each in prints]
                fits = shapes == [pairs[name].shape for name in names]
                if fits and taken.isdisjoint(map(self._root, targets)):
                    yield {
                        name: Pair(target, pairs[name].shape, pairs[name].dtype)
                        for name, target in zip(names, targets, strict=True)
                    }

    def _is_repeat(self, node: Op, name: str) -> bool:
        """Tell whether another node gives the same baseline value, and neither just hands it on."""
        pairs, producer = self._search.pairs, self._subject.producer

        def is_new(op: Op) -> bool:
            return all(pairs.get(each) != pairs[name] for each in op.inputs)

        makers = {producer[each] for each in self._partners[pairs[name]] if each in producer}
        return is_new(node) and sum(map(is_new, makers)) > 1

    def _makes_right(self, pairs: Pairs, tensors: Tensors) -> bool:
        """Tell whether the region gives the expected result once these pairs are forced."""
        search, value = self._search, self._region.value
        given = {n: pair.convert(search.values.get(pair.target)) for n, pair in pairs.items()}
        nodes = self._subject.descendants(given, self._ours)
        result = self._subject.run_ops(nodes, search.all_clean, [value], given)
        return bool(nodes) and agree(tensors.expected, shaped_like(result[value], tensors.expected))


def _behind(program: Program, ops: list[Op]) -> list[Op]:
    """Return the nearest ops that feed a group, as far back as the first layer with weights.

    A value that is equal by accident does not stay so through a layer's own weights.
    """
    found: set[Op] = set()
    names = boundary(ops)
    for name in names:
        op = program.producer.get(name)
        if op is None or op in found or not program.depends_on_input(op):
            continue
        found.add(op)
        if len(found) == budgets.DOUBTED_OPS:
            break
        if not has_weights(program, op):
            names += op.inputs
    return in_order(found)
