"""What a search finds: where (`Region`), how far off (`LocalError`), and its `Impact`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from divergence.errors import CrashError
from divergence.graph.products import is_foreign
from divergence.numerics.blocks import converted
from divergence.numerics.compare import Difference
from divergence.numerics.dtypes import Array, as_real_pairs
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.handle import Handle, is_tensor
from divergence.numerics.values import shaped_like
from divergence.program.op_types import prominence, quantises
from divergence.program.program import Op, Program


@dataclass(frozen=True)
class Pair:
    """The baseline value that a subject value stands for, and the form that it takes there."""

    target: str
    shape: tuple[int, ...] | None = None
    dtype: np.dtype[Any] | None = None

    @classmethod
    def like(cls, target: str, value: Array | Fingerprint) -> Pair:
        return cls(target, value.shape, value.dtype)

    def convert(self, value: Any) -> Any:
        """Give a baseline value the subject's shape and type."""
        if not is_tensor(value):
            return value
        if self.dtype is not None and self.dtype.kind != "c":
            value = as_real_pairs(value)
        if self.shape is not None and value.shape != self.shape:
            value = value.reshape(self.shape)
        if self.dtype is None:
            return value
        is_handle = isinstance(value, Handle)
        return value.astype(self.dtype) if is_handle else converted(value, self.dtype)


@dataclass(frozen=True, eq=False)
class Region:
    """Where: a stretch of each side, between paired values, that should compute the same."""

    nodes: list[Op]  # the subject's
    ops: list[Op]  # the baseline's
    value: str  # the result of the nodes
    target: str  # the result of the ops
    node: Op  # the node that represents the region in a report
    op: Op | None  # the same among the baseline's ops
    missing: Sequence[Op] = ()  # ops without which both sides agree
    extra: Sequence[Op] = ()  # nodes without which both sides agree

    @classmethod
    def in_one_graph(cls, nodes: Iterable[Op], value: str, node: Op) -> Region:
        """Make a region whose two sides are the same nodes, on two backends."""
        group = list(nodes)
        return cls(group, group, value, value, node, node)

    @property
    def is_quantised(self) -> bool:
        return any(quantises(node.op_type) for node in self.nodes)


@dataclass
class Tensors:
    """A region's inputs on each side, excluding weights, and each side's result."""

    baseline_inputs: dict[str, Any]
    subject_inputs: dict[str, Any]
    expected: Any
    actual: Any


class Kind(Enum):
    """What sort of difference a region makes."""

    WRONG = auto()  # its result is off on identical inputs
    ILL_CONDITIONED = auto()  # it is off, but one ulp on its inputs moves the baseline as far
    AMPLIFIES = auto()  # it is right on identical inputs, and magnifies their rounding
    OVERFLOWS = auto()  # its 16-bit result is infinite, which only a whole CPU run hides
    ROUNDS = auto()  # it is within the tolerance of the subject's narrower type
    NARROWS = auto()  # it is right to float32's precision, but the baseline computes in float64
    VARIES = auto()  # it differs between two runs of one side


class Allowance(NamedTuple):
    """The most that a 16-bit type's rounding does to a region: at the worst element, and in rms."""

    error: float
    rms: float

    def covers(self, seen: Difference) -> bool:
        return seen.error <= self.error and seen.relative_rms <= self.rms


@dataclass(frozen=True)
class LocalError:
    """How far off: a region's own error, and how much of it rounding explains."""

    difference: Difference
    tolerance: float = 0.0
    kind: Kind = Kind.WRONG
    gain: float = 0.0  # its factor on rounding; set only for the worst amplifier if no op is wrong
    exceeds: Allowance | None = None  # its 16-bit type's allowance, if the error is beyond that
    varies_on: str = ""  # the label of the backend on which it gives other results in each run

    @property
    def raised(self) -> bool:
        return self.difference.kind == "raised"

    @property
    def ends_the_worker(self) -> bool:
        """Whether it crashed or hung, so that each further run of it costs a process."""
        failure = self.difference.failure
        return failure is not None and issubclass(failure.error, CrashError)

    @property
    def by_parts(self) -> bool:
        """Whether the error shows only in a part whose values are small beside the rest."""
        return self.difference.whole_error is not None

    def aligned(self, result: Any, wanted: Any) -> Any:
        """Give a result the other side's shape, unless the shape is what differs."""
        return result if self.difference.kind == "shape" else shaped_like(result, wanted)

    @property
    def changes_form(self) -> bool:
        """Tell whether a cure gives the result another shape or type than the file stores."""
        return self.difference.kind in ("shape", "type", "raised")


@dataclass(frozen=True, eq=False)
class Finding:
    """A region that makes a difference of its own. `Search.tensors()` gives its tensors."""

    region: Region
    local: LocalError
    tensors: Tensors | None = None  # None if they were let go, to save memory
    amplifier: Finding | None = None  # the later op that magnifies an error within tolerance
    repeats: tuple[Finding, ...] = ()  # other outputs or iterations of the same node


@dataclass(frozen=True)
class Impact:
    """The relative rms error that one finding alone causes at the outputs."""

    effect: float
    matters: bool = True  # it does more than alter later rounding
    estimated: bool = False
    score: float | None = None  # the same in the user's metric, if they gave one
    is_hidden: bool = False  # an overflow that would matter, and that these outputs do not show


def representative_op(program: Program, ops: list[Op]) -> Op | None:
    """Choose the op that a group is about: a fused one, else the most prominent, else the last."""

    def rank(op: Op) -> tuple[bool, bool, int, int]:
        return (
            program.depends_on_input(op),
            is_foreign(op) and not quantises(op.op_type),
            prominence(op.op_type),
            op.index,
        )

    return max(ops, key=rank, default=None)
