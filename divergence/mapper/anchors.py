"""Recognises a layer by its weights, also once they are transposed or have a norm folded in."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from divergence import budgets
from divergence.numerics.handle import holds_floats
from divergence.program.op_types import MATMUL_LIKE
from divergence.program.program import Op, Program, boundary, has_weights

Signature = tuple[int, float, float]


class WeightSignatures:
    def __init__(self, baseline: Program) -> None:
        self._baseline = baseline
        self._known: dict[tuple[Program, str], Signature | None] = {}

    @cached_property
    def in_baseline(self) -> set[Signature]:
        return self.of(self._baseline, self._baseline.ops)

    def of(self, program: Program, ops: Iterable[Op]) -> set[Signature]:
        """Return a signature for each weight matrix that the ops multiply by."""
        static = []
        for op in ops:
            if op.op_type in MATMUL_LIKE:
                static += [name for name in op.inputs if name not in program.input_dependent]
        signatures = set()
        for name in static + boundary(program.ancestors(static)):
            if name not in program.producer and (signature := self._cached(program, name)):
                signatures.add(signature)
        return signatures

    def same_layer(self, program: Program, op: Op, start: int) -> Op | None:
        """Return the baseline's first layer from position `start` on with this op's weights."""
        baseline, ours = self._baseline, self.of(program, [op])
        if not ours:
            return None
        layers = (each for each in baseline.ops[start:] if has_weights(baseline, each))
        for layer in islice(layers, budgets.ANCHOR_LAYERS):
            if self.of(baseline, [layer]) == ours:
                return layer
        return None

    def _cached(self, program: Program, name: str) -> Signature | None:
        if (program, name) not in self._known:
            self._known[program, name] = _signature(program.handle(name))
        return self._known[program, name]


def _signature(value: Any) -> Signature | None:
    """Summarise a matrix or a kernel by figures that transposing or folding leaves unchanged."""
    if not holds_floats(value) or len(value.shape) < 2 or not value.size:
        return None
    if len(value.shape) == 2:
        return value.size, float(value.min()), float(value.max())
    # Folding scales each filter, which leaves its proportions.
    first_filter = value.take(np.arange(value.size // value.shape[0]))
    sizes = np.abs(first_filter.astype(np.float64))
    sizes /= sizes.max() or 1
    return value.size, round(float(sizes.mean()), 4), round(float(sizes.std()), 4)
