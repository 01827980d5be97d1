"""The interface of a cause: it gets a Case, and returns a Diagnosis if its experiment succeeds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from divergence.bisector.finding import Evidence, Finding
from divergence.bisector.ladder import Stride
from divergence.bisector.outcome import Outcome
from divergence.bisector.rungs import Change
from divergence.bisector.search import Search
from divergence.graph import kinds
from divergence.graph.axes import dynamic_axes
from divergence.graph.dataflow import Node
from divergence.graph.patch import Patch
from divergence.graph.program import Given, Op, Place, Program, Read, boundary
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array
from divergence.numerics.values import shaped_like
from divergence.runtime.backend import Backend
from divergence.runtime.program import OnnxProgram

if TYPE_CHECKING:
    from divergence.eager.ops import EagerOp


@dataclass(frozen=True)
class Remedy:
    """A change to the graph, the backend or the module. It is a Fix once it is seen to work."""

    description: str
    patch: Patch | None = None
    setting: Callable[[Any], Backend] | None = None
    change: Change | None = None
    leaves: float = 0.0  # the part of the suspect's rms error that is known to stay


@dataclass(frozen=True)
class Diagnosis:
    """`advice` is for what cannot be checked here. `place` and `node` sharpen the location."""

    cause: str
    explanation: str
    remedies: tuple[Remedy, ...] = ()
    advice: str = ""
    place: Place | None = None
    node: Op | None = None


class Case:
    """One finding, with the means to run either side of it again under some change.

    `nodes` are the candidate's ops if it is a graph, and `torch_ops` the reference's if it is not.
    """

    def __init__(self, outcome: Outcome, search: Search, finding: Finding) -> None:
        self.outcome, self.search, self.finding = outcome, search, finding
        self.stage = search.stage
        self.reference: Program = search.reference
        self.candidate: Program = search.candidate
        self.same_graph = self.stage in ("provider", "optimizer")
        self.graph = self.candidate if isinstance(self.candidate, OnnxProgram) else None
        self.nodes = [node for node in finding.nodes if isinstance(node, Node)]
        self.is_quantised = any(kinds.quantises(node.kind) for node in finding.nodes)
        self.torch_ops = recorded(self.reference, finding.ops)
        self.plain, self.tested = _names(outcome.stride)

    @cached_property
    def evidence(self) -> Evidence:
        return self.search.evidence(self.finding)

    def agrees(self, value: Any) -> bool:
        """Tell whether a changed candidate now gives the reference's result."""
        return self._equal(self.evidence.expected, value)

    def reproduces(self, value: Any) -> bool:
        """Tell whether a changed reference now gives the candidate's result."""
        return self._equal(self.evidence.actual, value)

    def _equal(self, one: Any, other: Any) -> bool:
        seen, allowed = self.finding.difference, self.finding.allowed
        other = other if seen.kind == "shape" else shaped_like(other, one)
        if self.is_quantised and self.search.lossy and seen.kind == "values":
            return compare(one, other).spread <= min(seen.spread / 5, 0.05)  # the rounding stays
        # An error near the budget must really go, not just slip under it.
        return compare(one, other).error <= min(allowed, max(seen.error / 4, allowed / 8))

    def run_reference(self, changed: Mapping[Op, Op] | None = None, given: Given = None) -> Any:
        ops = [(changed or {}).get(op, op) for op in self.finding.ops]
        return self.search.run_reference(self.finding, self.evidence, ops, given, reshape=False)

    def run_candidate(self, changed: Mapping[Op, Op] | None = None, given: Given = None) -> Any:
        nodes = [(changed or {}).get(node, node) for node in self.finding.nodes]
        return self.search.run_candidate(self.finding, self.evidence, nodes, given)

    def reference_value(self, name: str) -> Any:
        return self.reference.result(self.finding.ops, self.evidence.reference_inputs, name)

    def candidate_value(self, name: str) -> Any:
        return self.candidate.result(self.finding.nodes, self.evidence.candidate_inputs, name)

    @cached_property
    def constants(self) -> dict[str, Array]:
        """The candidate's stored values in the region: initializers, Constant nodes, parameters."""
        program = self.candidate
        names = [
            n
            for n in boundary(self.finding.nodes)
            if n not in program.producer and n not in program.feeds
        ]
        names += [node.outputs[0] for node in self.finding.nodes if node.kind == "Constant"]
        values = {name: self.candidate_value(name) for name in names}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    @cached_property
    def reads(self) -> list[Read]:
        """What Python had read from tensors by the end of the region, the latest first."""
        last = max((op.index for op in self.finding.ops), default=len(self.reference.ops))
        return [read for read in reversed(self.reference.reads) if read.position <= last]

    @cached_property
    def has_dynamic_axes(self) -> bool:
        """Tell whether the sample's sizes can differ from those that the export saw."""
        return self.graph is not None and bool(dynamic_axes(self.graph.model))

    @property
    def to_side(self) -> str:
        """The words that follow a setting, if it is the user's reference that needs it."""
        return " to the reference" if self.outcome.stride.flipped else ""

    @property
    def may_hold_sizes(self) -> bool:
        """Tell whether the module's code looks at sizes that the export could have frozen."""
        return self.reference.reads_sizes and self.has_dynamic_axes


def recorded(program: Program, ops: list[Op]) -> list[EagerOp]:
    """Return the ops if they are torch ops, and none if they are nodes."""
    return [] if program.is_graph else cast("list[EagerOp]", ops)


def _names(stride: Stride) -> list[str]:
    """Return what to call the plain side and the tested one."""
    if stride.stage == "export":
        return ["PyTorch", "the graph"]
    if stride.stage == "model":
        roles = ["the reference", "the candidate"]
        return roles[::-1] if stride.flipped else roles
    # "ONNX Runtime (CPU, unoptimised)" is just "CPU", if that still tells the sides apart.
    labels = [stride.plain.label, stride.tested.label]
    short = [label.removeprefix("ONNX Runtime (").split(",")[0].rstrip(")") for label in labels]
    return short if short[0] != short[1] else labels
