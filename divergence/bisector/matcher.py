"""Finds the reference value that a candidate value equals. Fingerprints propose; values prove."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from divergence.bisector.search import Search
from divergence.graph.program import Op
from divergence.numerics.compare import Difference, compare
from divergence.numerics.fingerprint import Fingerprint, Index
from divergence.numerics.rounding import FLOAT32_BUDGET, type_budget

_TRIED = 8


@dataclass(frozen=True)
class Match:
    target: str
    difference: Difference
    allowed: float
    expected: Any


class Matcher:
    """Reshapes of one tensor form a class, which is known by its `root`: the first of them."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._program = program = search.reference
        self.live = set(program.live)
        self._roots: dict[str, str] = {}
        self._members: dict[str, list[str]] = defaultdict(list)
        proposed = {}
        self._widest = FLOAT32_BUDGET
        for op in program.ops:
            for name in op.outputs if op in self.live else ():
                if program.is_alias(op):
                    self._roots[name] = self.root(op.inputs[0])
                    self._members[self._roots[name]].append(name)
                elif (found := program.prints.get(name)) and found.size and self.is_used(name):
                    proposed[name] = found
                    self._widest = max(self._widest, self.allowed(name, found))
        self._index = Index(proposed)

    def is_used(self, name: str) -> bool:
        """Ops such as batch norm also return statistics that nothing reads."""
        program = self._program
        return not self.live.isdisjoint(program.consumers.get(name, ())) or name in program.outputs

    def root(self, name: str) -> str:
        return self._roots.get(name, name)

    def members(self, name: str) -> list[str]:
        root = self.root(name)
        return [root, *self._members.get(root, ())]

    def position(self, name: str) -> int:
        op = self._program.producer.get(name)
        return -1 if op is None else op.index

    def in_shape(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Return the member of a value's class that has this shape."""
        prints = self._program.prints
        return next(
            (m for m in self.members(name) if m in prints and prints[m].shape == shape), None
        )

    def allowed(self, target: str, found: Fingerprint) -> float:
        if not (allowed := type_budget(found.dtype)):
            return 0.0
        program, op = self._program, self._program.producer.get(target)  # an input has none
        return max(
            allowed, type_budget(program.prints[target].dtype), program.rounding(op) if op else 0
        )

    def find(
        self, op: Op, value: Any, found: Fingerprint, front: Collection[str], dynamic: bool
    ) -> Match | None:
        """Match a value computed by `op` from the reference values in `front`."""
        extra = self._search.candidate.rounding(op)
        for target in self._proposals(found, front, dynamic, extra):
            allowed = max(self.allowed(target, found), extra)
            expected = self._search.values.get(target)
            if isinstance(expected, np.ndarray) and expected.size == value.size:
                expected = expected.reshape(value.shape)
                difference = compare(expected, value, allowed)
                if difference.error <= allowed:
                    shaped = self.in_shape(target, value.shape)
                    return Match(shaped or target, difference, allowed, expected)
        return None

    def _proposals(
        self, found: Fingerprint, front: Collection[str], dynamic: bool, extra: float
    ) -> list[str]:
        program, matched = self._program, self._search.matched
        widest = max(self._widest, extra, type_budget(found.dtype))
        near = self._index.near(found, widest if type_budget(found.dtype) else 1e-12)
        # A result comes after its inputs: a `roll` that does nothing has not matched anything.
        after = max(map(self.position, front), default=-1)
        telling = _is_telling(found)
        near = [
            name
            for name in near
            if name not in front and (name in program.dynamic) == dynamic
            if self.position(name) >= after or (telling and self._is_aside(name, front))
        ]
        near.sort(key=lambda name: (self.position(name) < after, name in matched))
        close: list[tuple[float, str]] = []
        for name in near[:_TRIED]:
            distance = program.prints[name].distance(found)
            if distance <= 2 * max(self.allowed(name, found), extra):
                close.append((distance, name))
        if len(close) > 1 or not telling:
            related = [each for each in close if self.follows(each[1], front)]
            close = related or (close if telling else [])
        # The earliest keeps a dropped `+ 1e-9` in sight; a later one must be clearly nearer.
        best = min((distance for distance, _ in close), default=0.0)
        return [name for distance, name in sorted(close, key=lambda c: c[0] > 4 * best)][:2]

    def _is_aside(self, name: str, front: Collection[str]) -> bool:
        """Tell whether an earlier value lies on another path, as the twin of a merged one does."""
        return name not in self._search.matched and not any(
            self.follows(each, [name]) for each in front
        )

    def twins(self, name: str) -> list[str]:
        """Return the reference values that are bit for bit like this one, itself included."""
        found = self._program.prints.get(name)
        if found is None or not _is_telling(found):
            return [name]
        near = self._index.near(found, 1e-12)[:_TRIED]
        return [name, *(n for n in near if not self._program.prints[n].distance(found))]

    def follows(self, name: str, front: Collection[str]) -> bool:
        """Tell whether a value is computed from the latest value of `front`."""
        latest = max(front, key=self.position, default=None)
        if latest is None:
            return True
        start = self.position(latest)
        ops = self._program.ancestors([name], lambda value: self.position(value) <= start)
        return any(latest in op.inputs for op in ops)


def _is_telling(found: Fingerprint) -> bool:
    """Tell whether a value is too varied to equal another by chance."""
    return len(set(found.sample[:64].tolist())) > 8 and bool(type_budget(found.dtype))
