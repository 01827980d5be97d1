"""Finds the node where a size first differs.

Values are paired by their elements, whatever their shapes. That suits an op such as Relu, but a
Softmax that gets [4, 8] for [8, 4] does not have the same input, and is not at fault.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

from divergence import budgets
from divergence.numerics.compare import compare
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.values import shaped_like
from divergence.program.program import Op, Program, results_of
from divergence.search.finding import Pair, Region, Tensors
from divergence.search.state import Search


class ShapeTrail:
    """Traces inputs with a wrong shape back from one faulty region.

    `classes` maps a subject value to the first baseline value that has the same elements.
    """

    def __init__(
        self, search: Search, classes: Mapping[str, str], fingerprints: Mapping[str, Fingerprint]
    ) -> None:
        self._search, self._classes, self._fingerprints = search, classes, fingerprints
        self._subject, self._baseline = search.subject, search.baseline

    def start(self, region: Region, tensors: Tensors, tolerance: float) -> dict[str, Pair]:
        """Return pairs for the earliest values that, in the baseline's shapes, fix the region.

        Several may be needed together, as the query, key and value are with another head count.
        """
        trail = list(islice(self._behind(region), budgets.DOUBTED_OPS))
        starts = {name: pair for name, pair in reversed(trail) if self._can_start_at(name)}
        choices = [{name: pair} for name, pair in starts.items()]
        later = set(results_of(self._subject.descendants(starts)))
        earliest = {name: pair for name, pair in starts.items() if name not in later}
        choices += [each for each in (earliest, starts) if len(each) > 1]
        for pairs in choices:
            if self._error_with(pairs, region, tensors) <= tolerance:
                return pairs
        return {}

    def _behind(self, region: Region) -> Iterator[tuple[str, Pair]]:
        """Yield each value that is read in another shape, and then those that it is made from."""
        regions, seen = [region], set()
        for each in regions:
            for name, pair in self._misshaped_inputs(each):
                if name in seen or name not in self._subject.producer:
                    continue
                seen.add(name)
                yield name, pair
                if not self._subject.is_alias(self._subject.producer[name]):
                    regions.append(self._search.region(name, self._classes[name]))

    def _misshaped_inputs(self, region: Region) -> Iterator[tuple[str, Pair]]:
        baseline = self._baseline
        theirs: dict[str, list[str]] = {}
        for op in baseline.working(region.ops):
            for name in baseline.input_dependent.intersection(op.inputs):
                theirs.setdefault(baseline.origin(name), []).append(_as_passed(baseline, op, name))
        for node in self._subject.working(region.nodes):
            for name in node.inputs:
                ours, targets = (
                    self._fingerprints.get(name),
                    theirs.get(self._classes.get(name, "")),
                )
                found = [baseline.fingerprints.get(each) for each in targets or ()]
                if (
                    ours
                    and targets
                    and found[0]
                    and all(f and f.shape != ours.shape for f in found)
                ):
                    yield name, Pair(targets[0], found[0].shape, ours.dtype)

    def _can_start_at(self, name: str) -> bool:
        """Tell whether a wrong shape can originate at this value.

        It can at a reshape. After any other node, it can only if the baseline first makes that
        shape too (and so reshapes it later), and the value has one reader.
        """
        if self._subject.is_alias(self._subject.producer[name]):
            return True
        made = self._baseline.fingerprints.get(self._classes[name])
        is_made_right = made is not None and made.shape == self._fingerprints[name].shape
        return is_made_right and len(self._subject.consumers[name]) == 1

    def _error_with(self, pairs: dict[str, Pair], region: Region, tensors: Tensors) -> float:
        search, subject = self._search, self._subject
        nodes = subject.descendants(pairs, set(subject.ancestors([region.value])))
        given = {name: pair.convert(search.values.get(pair.target)) for name, pair in pairs.items()}
        result = subject.run_ops(nodes, search.all_clean, [region.value], given)[region.value]
        is_output = region.value in subject.outputs  # whose own shape counts too
        result = result if is_output else shaped_like(result, tensors.expected)
        return compare(tensors.expected, result).error


def _as_passed(program: Program, reader: Op, name: str) -> str:
    """Return a value as the user's code passed it, before the torch function reshaped it."""
    while reader.call and (op := program.producer.get(name)) and op.call is reader.call:
        if not program.is_alias(op):
            break
        name = op.inputs[0]
    return name
