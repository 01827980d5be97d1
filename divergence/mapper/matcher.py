"""Finds the baseline value that a subject value equals. Fingerprints propose; values prove."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from divergence import budgets
from divergence.numerics.compare import Difference, compare
from divergence.numerics.fingerprint import Fingerprint, Index
from divergence.numerics.handle import is_tensor
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, type_tolerance
from divergence.program.op_types import LAYOUT
from divergence.program.program import Op, in_order
from divergence.progress import log
from divergence.search.state import Search

_NEARER = 4  # times; by this much a later value must beat an earlier one
_NEARER_IF_NARROW = 1.5  # with fewer bits, the next op may move a value little more than rounding
_EXACT = 1e-12  # the index's radius for values that must be equal
_VARIED = 8  # distinct values in a sample, past which chance does not make two tensors equal


@dataclass(frozen=True)
class Match:
    target: str
    difference: Difference
    tolerance: float
    expected: Any


class Matcher:
    """Looks up baseline values. Reshapes of one tensor form a class, whose `root` is the first."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._program = program = search.baseline
        self.live = set(program.live)
        self._roots: dict[str, str] = {}
        self._members: dict[str, list[str]] = defaultdict(list)
        proposed = {}
        self._widest = FLOAT32_TOLERANCE
        for op in in_order(self.live):
            for name in op.outputs:
                if program.is_alias(op):
                    self._roots[name] = self.root(op.inputs[0])
                    self._members[self._roots[name]].append(name)
                    continue
                found = program.fingerprints.get(name)
                if found and found.size and self.is_used(name):
                    proposed[name] = found
                    self._widest = max(self._widest, self.tolerance(name, found))
        self._index = Index(proposed)

    def is_used(self, name: str) -> bool:
        """Tell whether a value leads to an output. Batch norm's saved statistics do not."""
        program = self._program
        return not self.live.isdisjoint(program.consumers.get(name, ())) or name in program.outputs

    def root(self, name: str) -> str:
        return self._roots.get(name, name)

    def members(self, name: str) -> list[str]:
        root = self.root(name)
        return [root, *self._members.get(root, ())]

    def position(self, name: str) -> int:
        """Return the index of the op that makes a value, or -1 for an input or a weight."""
        op = self._program.producer.get(name)
        return -1 if op is None else op.index

    def in_shape(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Return the member of a value's class that has this shape."""
        fingerprints = self._program.fingerprints
        for member in self.members(name):
            if member in fingerprints and fingerprints[member].shape == shape:
                return member
        return None

    def tolerance(self, target: str, found: Fingerprint) -> float:
        """Return the error that the two values' types and the baseline's device allow."""
        if not (tolerance := type_tolerance(found.dtype)):
            return 0.0
        program, op = self._program, self._program.producer.get(target)  # an input has none
        theirs = type_tolerance(program.fingerprints[target].dtype)
        return max(tolerance, theirs, program.rounding(op) if op else 0)

    def find(
        self, op: Op, value: Any, found: Fingerprint, frontier: Collection[str], dynamic: bool
    ) -> Match | None:
        """Match a value computed by `op` from the baseline values in `frontier`."""
        extra = self._search.subject.rounding(op)
        if type_tolerance(found.dtype):
            extra = max(extra, self._of_narrow_inputs(op))
        for target in self._proposals(found, frontier, dynamic, extra):
            tolerance = max(self.tolerance(target, found), extra)
            expected = self._search.values.handle(target)
            if is_tensor(expected) and expected.size == value.size:
                expected = expected.reshape(value.shape)
                difference = compare(expected, value, tolerance)
                if difference.error <= tolerance:
                    shaped = self.in_shape(target, value.shape)
                    return Match(shaped or target, difference, tolerance, expected)
                self._search.log_pair(
                    "near miss", op.outputs[0], target, ", error %.1e", difference.error
                )
        return None

    def _of_narrow_inputs(self, op: Op) -> float:
        """Return the tolerance of an op's inputs, if it computes on them and they were rounded."""
        subject = self._search.subject
        if not self._search.reduced_precision or op.op_type in LAYOUT:
            return 0.0
        names = subject.input_dependent.intersection(op.inputs)
        found = filter(None, map(subject.fingerprints.get, names))
        return max((type_tolerance(each.dtype) for each in found), default=0.0)

    def _proposals(
        self, found: Fingerprint, frontier: Collection[str], dynamic: bool, extra: float
    ) -> list[str]:
        """Return the two likeliest baseline values, judged by their fingerprints and places."""
        close: list[tuple[float, str]] = []
        for name in islice(self._nearby(found, frontier, dynamic, extra), budgets.NEAR_VALUES):
            distance = self._program.fingerprints[name].distance(found)
            if distance <= 2 * max(self.tolerance(name, found), extra):
                close.append((distance, name))
        is_distinctive = _is_distinctive(found)
        if len(close) > 1 or not is_distinctive:
            related = [(distance, name) for distance, name in close if self.follows(name, frontier)]
            if related or not is_distinctive:
                close = related
        if len(close) > 1:
            log.debug("several values are as near, so the earliest comes first: %s", close)
        # With the earliest, a dropped `+ 1e-9` after it is still unmatched, and so can be found.
        best = min((distance for distance, _ in close), default=0.0)
        nearer = _NEARER_IF_NARROW if self._search.reduced_precision else _NEARER
        close.sort(key=lambda each: each[0] > nearer * best)
        return [name for _, name in close[:2]]

    def _nearby(
        self, found: Fingerprint, frontier: Collection[str], dynamic: bool, extra: float
    ) -> Iterator[str]:
        """Yield the values that the index finds near and that could follow from `frontier`.

        Those after the frontier come first, and of those the unmatched ones. In 16 bits, a
        recurrent layer's values are near those of all its steps, so the rest are seldom looked at.
        """
        tolerance = type_tolerance(found.dtype)
        radius = max(self._widest, extra, tolerance) if tolerance else _EXACT
        near, matched = self._index.near(found, radius), self._search.matched
        first_after = bisect_left(
            near, max(map(self.position, frontier), default=-1), key=self.position
        )
        earlier, later = near[:first_after], near[first_after:]

        def may_follow(name: str) -> bool:
            # A result is not its own input: a `roll` that does nothing has not matched anything.
            return name not in frontier and (name in self._program.input_dependent) == dynamic

        yield from (name for name in later if name not in matched and may_follow(name))
        yield from (name for name in later if name in matched and may_follow(name))
        if _is_distinctive(found):
            yield from (n for n in earlier if may_follow(n) and self._is_aside(n, frontier))

    def _is_aside(self, name: str, frontier: Collection[str]) -> bool:
        """Tell whether an earlier baseline value is unmatched, and does not lead to `frontier`.

        That is so for a duplicate of a value, where the exporter merged the two.
        """
        return name not in self._search.matched and not any(
            self.follows(each, [name]) for each in frontier
        )

    def twins(self, name: str) -> list[str]:
        """Return the baseline values that are bit for bit like this one, itself included."""
        found = self._program.fingerprints.get(name)
        if found is None or not _is_distinctive(found):
            return [name]
        near = self._index.near(found, _EXACT)[: budgets.NEAR_VALUES]
        return [name, *(n for n in near if not self._program.fingerprints[n].distance(found))]

    def follows(self, name: str, frontier: Collection[str]) -> bool:
        """Tell whether a value is computed from the latest value of `frontier`."""
        latest = max(frontier, key=self.position, default=None)
        if latest is None:
            return True
        start = self.position(latest)
        ops = self._program.ancestors([name], lambda value: self.position(value) <= start)
        return any(latest in op.inputs for op in ops)


def _is_distinctive(found: Fingerprint) -> bool:
    """Tell whether a value is too varied to equal another by chance."""
    return len(set(found.sample[:64].tolist())) > _VARIED and bool(type_tolerance(found.dtype))
