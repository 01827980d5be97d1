"""What a cause experiments on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np

from divergence.backends.backend import Backend
from divergence.comparison.agreement import Agreement
from divergence.dialect import either_setting
from divergence.graph.dataflow import Node
from divergence.graph.model import dynamic_axes
from divergence.numerics.compare import Difference, compare
from divergence.numerics.dtypes import Array, is_float
from divergence.numerics.tolerances import MOST_OF, MUCH_OF, quantised_remainder
from divergence.numerics.values import shaped_like
from divergence.program.op_types import IN_FOUR_BITS, QDQ, computes_in_integers
from divergence.program.program import Given, Op, Program, Read, boundary
from divergence.search.finding import Finding, Tensors
from divergence.search.stage_result import StageResult

if TYPE_CHECKING:
    from divergence.pytorch.tracing.ops import EagerOp


_T = TypeVar("_T")


class Side(Enum):
    BASELINE = auto()
    SUBJECT = auto()


class Control(NamedTuple):
    """What a run of a region without any change gave."""

    variation: Difference  # from its first result
    recurs: bool  # it still differs from the other side


class Case:
    """One finding, with the means to run either side of it again under some change.

    `nodes` are the subject's ops if it is a graph, and `torch_ops` the baseline's if it is not.
    """

    def __init__(self, result: StageResult, finding: Finding, *, is_leading: bool = True) -> None:
        assert result.search is not None
        self.result, self.search, self.finding = result, result.search, finding
        self.region, self.local = finding.region, finding.local
        self.is_leading = is_leading  # it ranks high, and so gets the slower experiments
        self.stage, self.same_graph = result.stage.kind, result.stage.is_one_graph
        self.baseline, self.subject = self.search.baseline, self.search.subject
        self.graph = self.search.graphs[1] if self.subject.can_be_cut else None
        self.nodes = cast("list[Node]", self.region.nodes) if self.graph else []
        self.torch_ops = torch_ops_of(self.baseline, self.region.ops)
        self.is_quantised = self.region.is_quantised
        self.has_four_bits = any(node.op_type in IN_FOUR_BITS for node in self.region.nodes)
        self._controls: dict[Side, Control] = {}

    @cached_property
    def tensors(self) -> Tensors:
        return self.search.tensors(self.finding)

    @property
    def graph_backend(self) -> Backend:
        """What the subject runs on, if it is a graph."""
        return self.search.graphs[1].backend

    def agrees(self, value: Any) -> bool:
        """Tell whether a result of the edited subject is the baseline's result."""
        return self.gives_others_result(Side.SUBJECT, value)

    def gives_others_result(self, side: Side, value: Any) -> bool:
        """Tell whether a result of one side is the one that the other side gave."""
        wanted = self.tensors.expected if side is Side.SUBJECT else self.tensors.actual
        seen, tolerance = self.local.difference, self.local.tolerance
        value = self.local.aligned(value, wanted)
        if self.is_quantised and self.search.reduced_precision and seen.kind == "values":
            left = quantised_remainder(seen.relative_rms, has_four_bits=self.has_four_bits)
            return compare(wanted, value).relative_rms <= left
        if allowed := self.local.exceeds:  # its rounding stays, and may be a third of the fault
            after = compare(wanted, value, by_parts=self.local.by_parts)
            return allowed.covers(after) and after.error <= tolerance and _has_halved(seen, after)
        # An error near the tolerance must really go, not just drop under it.
        left = max(MOST_OF * seen.error, MUCH_OF * tolerance)
        return compare(wanted, value, by_parts=self.local.by_parts).error <= min(tolerance, left)

    def program_and_ops(self, side: Side) -> tuple[Program, list[Op]]:
        if side is Side.SUBJECT:
            return self.subject, self.region.nodes
        return self.baseline, self.region.ops

    def run(
        self,
        side: Side,
        changed: Mapping[Op, Op] | None = None,
        given: Given = None,
        stops_at: str | None = None,
    ) -> Any:
        """Run one side's region with ops swapped or values replaced; edits are crash-guarded."""
        program, ops = self.program_and_ops(side)
        if changed or given:
            program = _guarded_programs(self)[side]
        ops = [(changed or {}).get(op, op) for op in ops]
        inputs, result = self._ends(side)
        return program.result(ops, inputs, stops_at or result, given)

    def _ends(self, side: Side) -> tuple[dict[str, Any], str]:
        """Return the inputs of one side's region, and the name of its result."""
        if side is Side.SUBJECT:
            return self.tensors.subject_inputs, self.region.value
        return self.tensors.baseline_inputs, self.region.target

    def run_baseline(self, changed: Mapping[Op, Op] | None = None, given: Given = None) -> Any:
        return self.run(Side.BASELINE, changed, given)

    def run_subject(self, changed: Mapping[Op, Op] | None = None, given: Given = None) -> Any:
        return self.run(Side.SUBJECT, changed, given)

    def control(self, side: Side) -> Control:
        """Run one side's region again without any edit, and cache the outcome."""
        if side not in self._controls:
            before = self.tensors.actual if side is Side.SUBJECT else self.tensors.expected
            program, ops = self.program_and_ops(side)
            again = program.result_as_handle(ops, *self._ends(side))
            # The first result was put on the subject's grid, where that holds integers.
            on_grid = self.subject.rounded(self.region.value, shaped_like(again, before))
            variation = compare(before, shaped_like(again, before))
            variation = min(variation, compare(before, on_grid), key=lambda each: each.error)
            self._controls[side] = Control(variation, not self.gives_others_result(side, again))
        return self._controls[side]

    def is_removed_in(self, after: Agreement | None) -> bool:
        """Tell whether a change to the whole model took this suspect's share of the error away.

        The remaining error must be under a quarter of that share, or else all be rounding and
        under a quarter of what it was.
        """
        impact, before = self.result.impacts[self.finding], self.result.agreement
        if after is None or not impact.matters:
            return False
        if after.agrees and after.error < MOST_OF * before.error:
            return True
        return after.relative_rms < MOST_OF * min(impact.effect, before.relative_rms)

    def run_on(self, backend: Backend | None) -> Any:
        """Run the subject's nodes together, in a fresh session on some backend."""
        graph, name = self.search.graphs[1], self.region.value
        return graph.run_part(self.nodes, self.feeds(), [name], backend)[name]

    def feeds(self) -> dict[str, Any]:
        """Return what the subject's nodes must be fed, once they are cut out as a model."""
        return {name: self.subject_value(name) for name in self.search.graphs[1].needs(self.nodes)}

    def baseline_value(self, name: str) -> Any:
        return self.baseline.result(self.region.ops, self.tensors.baseline_inputs, name)

    def subject_value(self, name: str) -> Any:
        return self.subject.result(self.region.nodes, self.tensors.subject_inputs, name)

    @cached_property
    def constants(self) -> dict[str, Array]:
        """The subject's stored values in the region: initializers, Constant nodes, parameters."""
        made, fed = self.subject.producer, self.subject.feeds
        names = [
            name for name in boundary(self.region.nodes) if name not in made and name not in fed
        ]
        names += [node.outputs[0] for node in self.region.nodes if node.op_type == "Constant"]
        values = {name: self.subject_value(name) for name in names}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        return {name: each for name, each in arrays.items() if not self._is_a_scale(name, each)}

    def _is_a_scale(self, name: str, value: Array) -> bool:
        """Tell whether a constant is a quantisation scale, which has no baseline counterpart."""
        readers = self.subject.consumers[name]
        if not (readers and self.search.reduced_precision and is_float(value)):
            return False
        take_scales = all(op.op_type in QDQ or computes_in_integers(op.op_type) for op in readers)
        return take_scales and all(op.inputs[0] != name for op in readers)

    @cached_property
    def reads(self) -> list[Read]:
        """What Python had read from tensors by the end of the region, the latest first."""
        end = len(self.baseline.ops)
        last = max((op.index for op in self.region.ops), default=end)
        if self.region.extra:  # surplus nodes may stand for any line up to the value's last use
            origin, value = self.baseline.origin, self.baseline.origin(self.region.target)
            readers = [op for op in self.baseline.ops if value in map(origin, op.inputs)]
            last = max((op.index for op in readers), default=end)
        return [read for read in reversed(self.baseline.reads) if read.position <= last]

    @cached_property
    def later_conditions(self) -> list[Read]:
        """The conditions after the region, in the modules around it.

        One may choose between results that are already there, as an early exit does.
        """
        inner = self.baseline.place(self.region.op).module if self.region.op else None
        earlier, found = set(self.reads), []
        for read in self.baseline.reads:
            outer = read.place.module
            is_around = not outer or f"{inner}.".startswith(f"{outer}.")
            if type(read.value) is bool and is_around and read not in earlier:
                found.append(read)
        return found

    @cached_property
    def has_dynamic_axes(self) -> bool:
        """Tell whether the sample's sizes can differ from those that the export saw."""
        return self.graph is not None and bool(dynamic_axes(self.graph.model))

    @property
    def for_reference(self) -> str:
        """The words to put after a setting, if it is the user's reference that needs it."""
        words = either_setting(" to the reference", ", with the reference's file as the candidate")
        return words if self.result.stage.flipped else ""

    @property
    def may_hold_sizes(self) -> bool:
        """Tell whether the module's code looks at sizes that the export could have frozen."""
        return self.baseline.reads_sizes and self.has_dynamic_axes


def _has_halved(before: Difference, after: Difference) -> bool:
    return after.relative_rms <= before.relative_rms / 2 or after.error <= before.error / 2


def once_per_search(work: Callable[[Case], _T]) -> Callable[[Case], _T]:
    """Remember an experiment on the whole model, whose answer serves every finding."""
    return _remembered(work, lambda case: case.search)


def once_per_case(work: Callable[[Case], _T]) -> Callable[[Case], _T]:
    """Remember an experiment on one finding, whose answer serves several causes."""
    return _remembered(work, lambda case: case)


def _remembered(work: Callable[[Case], _T], owner: Callable[[Case], Any]) -> Callable[[Case], _T]:
    known: WeakKeyDictionary[Any, _T] = WeakKeyDictionary()

    @wraps(work)
    def remembered(case: Case) -> _T:
        if owner(case) not in known:
            known[owner(case)] = work(case)
        return known[owner(case)]

    return remembered


@once_per_case
def _guarded_programs(case: Case) -> dict[Side, Program]:
    return {Side.BASELINE: case.baseline.guarded(), Side.SUBJECT: case.subject.guarded()}


def torch_ops_of(program: Program, ops: list[Op]) -> list[EagerOp]:
    """Return the ops if they are torch ops, and none if they are nodes."""
    return cast("list[EagerOp]", ops) if program.has_calls else []
