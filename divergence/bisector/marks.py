"""Recognises a layer by its weights, in a way that transposing them does not change."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from divergence.graph import kinds
from divergence.graph.program import Op, Program, boundary
from divergence.numerics.dtypes import is_float

Mark = tuple[int, float, float]  # a weight's size, least value and greatest value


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
        return {mark for name in stored if (mark := self._mark(program, name))}

    def _mark(self, program: Program, name: str) -> Mark | None:
        if (program, name) not in self._known:
            value, mark = program.source(name), None
            if is_float(value) and value.ndim > 1 and value.size:
                mark = value.size, float(value.min()), float(value.max())
            self._known[program, name] = mark
        return self._known[program, name]
