"""A region where two programs differ, with the values that show it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from divergence.graph import kinds
from divergence.graph.program import Op, Program
from divergence.numerics.compare import Difference
from divergence.numerics.dtypes import Array
from divergence.numerics.fingerprint import Fingerprint


@dataclass(frozen=True)
class Pair:
    """The reference value that a candidate value stands for, and the form that it takes there."""

    target: str
    shape: tuple[int, ...] | None = None
    dtype: np.dtype[Any] | None = None

    @classmethod
    def like(cls, target: str, value: Array | Fingerprint) -> Pair:
        return cls(target, value.shape, value.dtype)

    def convert(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if self.shape is not None and value.shape != self.shape:
            value = value.reshape(self.shape)
        with np.errstate(all="ignore"):
            return value if self.dtype is None else value.astype(self.dtype, copy=False)


@dataclass
class Evidence:
    """What goes into a region on each side, weights apart, and what comes out."""

    reference_inputs: dict[str, Any]
    candidate_inputs: dict[str, Any]
    expected: Any
    actual: Any


@dataclass(eq=False)
class Finding:
    """A region that makes a difference: the candidate's `nodes` against the reference's `ops`.

    They end in `value` and `target`. `node` and `op` are the ones that stand for the region.
    """

    nodes: list[Op]
    ops: list[Op]
    value: str
    target: str
    node: Op
    op: Op | None
    difference: Difference = field(default_factory=Difference)
    allowed: float = 0.0
    evidence: Evidence | None = None
    amplifies: bool = False  # it is right on identical inputs
    amplifier: Finding | None = None  # it is within budget, and this is where that shows
    sensitive: bool = False  # one ulp on its inputs moves the reference as far
    overflows: bool = False  # on both sides when alone, but the CPU hides it in context
    rounding: bool = False  # it is within the budget of the candidate's narrower type
    missing: list[Op] = field(default_factory=list)  # ops without which both sides agree
    shortcut: tuple[str, str] | None = None  # the value that stands in, and the one it stands for
    extra: list[Op] = field(default_factory=list)  # nodes without which they do
    optimizers: tuple[str, ...] = ()
    twins: list[Finding] = field(default_factory=list)  # other outputs or iterations of the node
    effect: float | None = None  # the output error that it causes alone
    matters: bool = True

    @classmethod
    def in_one_graph(cls, nodes: Iterable[Op], value: str, node: Op) -> Finding:
        """Make a finding whose two sides are the same nodes, on two backends."""
        group = list(nodes)
        return cls(group, group, value, value, node, node)

    @property
    def raised(self) -> bool:
        return self.difference.kind == "raised"


def principal(program: Program, ops: list[Op]) -> Op | None:
    """Choose the op that a group is about: the weightiest, and of those the last."""

    def rank(op: Op) -> tuple[bool, int, int]:
        return program.is_dynamic(op), kinds.weight(op.kind), op.index

    return max(ops, key=rank, default=None)
