"""Recognises a layer by its weights, also once they are transposed or have a norm folded in."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from divergence.graph import kinds
from divergence.graph.program import Op, Program, boundary
from divergence.numerics.dtypes import is_float

Mark = tuple[int, float, float]


class Marks:
    def __init__(self, reference: Program) -> None:
        self._reference = reference
        self._known: dict[tuple[Program, str], Mark | None] = {}

    @cached_property
    def in_reference(self) -> set[Mark]:
        return self.of(self._reference, self._reference.ops)

    def of(self, program: Program, ops: Iterable[Op]) -> set[Mark]:
        """Return a mark for each weight matrix that the ops multiply by."""
        inputs = [name for op in ops if op.kind in kinds.PRODUCT for name in op.inputs]
        static = [name for name in inputs if name not in program.dynamic]
        stored = [
            n for n in static + boundary(program.ancestors(static)) if n not in program.producer
        ]
        return {mark for name in stored if (mark := self._cached(program, name))}

    def _cached(self, program: Program, name: str) -> Mark | None:
        if (program, name) not in self._known:
            self._known[program, name] = _mark(program.source(name))
        return self._known[program, name]


def _mark(value: Any) -> Mark | None:
    if not is_float(value) or value.ndim < 2 or not value.size:
        return None
    if value.ndim == 2:
        return value.size, float(value.min()), float(value.max())
    # Folding scales each filter, which leaves its proportions.
    sizes = np.abs(value[0].astype(np.float64))
    sizes /= sizes.max() or 1
    return value.size, round(float(sizes.mean()), 4), round(float(sizes.std()), 4)
