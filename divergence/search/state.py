"""What every search works on: two programs, and the pairs and findings so far."""

from __future__ import annotations

import logging
from collections.abc import Container, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from divergence.comparison.agreement import Acceptance, Agreement
from divergence.numerics.handle import on_host
from divergence.numerics.values import size_of
from divergence.program.evaluator import Evaluator
from divergence.program.op_types import SHAPE_ONLY
from divergence.program.program import Op, Program, boundary, in_order
from divergence.progress import log
from divergence.search.finding import (
    Finding,
    Impact,
    Kind,
    Pair,
    Region,
    Tensors,
    representative_op,
)

if TYPE_CHECKING:
    from divergence.backends.program import OnnxProgram

_TENSOR_BYTES = 64 << 20  # of findings' tensors; later ones are computed again when asked for


class Search:
    """Two programs that should agree. `baseline` is the plainer one, whichever the user named.

    `outputs` is how far apart their outputs are, in a model whose coarsest op has `tolerance`.
    """

    def __init__(
        self,
        baseline: Program,
        subject: Program,
        outputs: Agreement | None = None,
        tolerance: float = 0.0,
    ) -> None:
        self.baseline, self.subject = baseline, subject
        # Rounding could add up to the difference at the outputs.
        self.within_rounding = not outputs or outputs.is_within_rounding(tolerance, as_a_whole=True)
        # The outputs differ most in a small part, so a fault may hide beside large values.
        self.by_parts = outputs is not None and outputs.error > outputs.whole_error
        self.raised = outputs is not None and any(each.failure for each in outputs.differences)
        self.acceptance = outputs.acceptance if outputs else Acceptance()
        self.reduced_precision = False  # the subject has fewer bits by design
        self.pairs: dict[str, Pair] = {}  # by the subject's value
        self.matched: set[str] = set()  # the baseline's values that have a pair
        # The position of each subject output that matched the baseline's output at another one.
        self.crossed: dict[int, int] = {}
        self.findings: list[Finding] = []
        self.measured: dict[Region, Impact] = {}
        self.local_errors: dict[Op, float] = {}
        self.accumulated: dict[Op, float] = {}
        self.compared: set[Op] = set()  # the subject's ops that were compared, alone or in a group
        self.unchecked: dict[Op, str] = {}  # those that could not be compared, and why
        self.can_replay = True  # False once replaying the baseline's ops gave other values
        self.outer: Search | None = None  # the search before bodies were unrolled, if they were
        self._kept_bytes = 0

    @classmethod
    def in_one_graph(
        cls,
        baseline: Program,
        subject: Program,
        outputs: Agreement | None = None,
        tolerance: float = 0.0,
    ) -> Search:
        """Start a search between the same ops on two backends, whose values pair by name."""
        search = cls(baseline, subject, outputs, tolerance)
        search.pairs = {name: Pair(name) for name in [*baseline.feeds, *baseline.producer]}
        search.matched = set(search.pairs)
        return search

    @property
    def graphs(self) -> tuple[OnnxProgram, OnnxProgram]:
        """The baseline and the subject, for the searches in which both are graphs."""
        return cast("tuple[OnnxProgram, OnnxProgram]", (self.baseline, self.subject))

    @property
    def has_one_graph(self) -> bool:
        """Tell whether the two programs are one model, on two backends."""
        baseline, subject = self.graphs
        return baseline.can_be_cut and subject.can_be_cut and baseline.model is subject.model

    @property
    def faulty_nodes(self) -> set[Op]:
        """The subject's ops that lie in any finding's region."""
        return {node for each in self.findings for node in each.region.nodes}

    @cached_property
    def values(self) -> Evaluator:
        """The baseline's own values."""
        known = self.baseline.kept | self.baseline.known
        return Evaluator(self.baseline, {name: partial(known.get, name) for name in known})

    def release(self) -> None:
        """Drop what is cached. Everything can still be computed again."""
        self.__dict__.pop("values", None)
        self.baseline.release()
        self.subject.release()

    def clean(self, name: str) -> Any:
        """Return a handle of what a paired subject value would be, with nothing wrong before it."""
        pair = self.pairs[name]
        return pair.convert(self.values.handle(pair.target))

    def all_clean(self, name: str) -> Any:
        """Return a handle of any subject value, computed from the `clean` paired values."""
        if name in self.pairs:
            return self.clean(name)
        if name not in self.subject.producer:
            return self.subject.handle(name)
        ops = self.subject.ancestors([name], self.pairs.__contains__)
        return self.subject.run_ops(ops, self.all_clean, [name])[name]

    def pairs_in_shape(self) -> dict[str, str]:
        """Map each subject value to its baseline value, for the pairs that have equal shapes."""
        shapes = {name: found.shape for name, found in self.baseline.fingerprints.items()}
        return {n: p.target for n, p in self.pairs.items() if shapes.get(p.target) == p.shape}

    def corrected(self, names: Iterable[str]) -> Evaluator:
        """Return the subject's values, with these paired ones made clean."""
        return Evaluator(self.subject, {name: partial(self.clean, name) for name in names})

    def skip_unused(self) -> None:
        """Mark the subject's ops that lead to no compared output as unchecked."""
        for op in set(self.subject.ops).difference(self.subject.live):
            # What torch makes for its own use, such as an empty workspace, is not the user's.
            is_scratch = self.subject.has_calls and not self.subject.depends_on_input(op)
            if op.op_type != "Constant" and not is_scratch:
                self.unchecked[op] = "it leads to no output that was compared"

    def region(self, value: str, target: str) -> Region:
        """Return the ops on each side between the nearest paired values and this pair."""
        nodes, ops = self.nodes_behind(value), self.ops_behind(target)
        node = representative_op(self.subject, nodes) or self._nearest_node(value)
        return Region(nodes, ops, value, target, node, representative_op(self.baseline, ops))

    def nodes_behind(self, value: str) -> list[Op]:
        return _back_from(self.subject, value, self.pairs)

    def ops_behind(self, target: str) -> list[Op]:
        return _back_from(self.baseline, target, self.matched)

    def _nearest_node(self, value: str) -> Op:
        return next(iter(self.subject.consumers.get(value, ())), self.subject.ops[-1])

    def add(self, finding: Finding, impact: Impact | None = None) -> None:
        """Keep a finding, with its impact if that is known already."""
        if (tensors := finding.tensors) and not (
            finding.local.kind is Kind.AMPLIFIES or finding.amplifier
        ):
            size = size_of([tensors.expected, tensors.actual, *tensors.subject_inputs.values()])
            if self.findings and self._kept_bytes + size > _TENSOR_BYTES:
                finding = replace(finding, tensors=None)
            else:
                self._kept_bytes += size
        self.findings.append(finding)
        if impact:
            self.measured[finding.region] = impact
        region, seen = finding.region, finding.local.difference.describe()
        sides = [[op.label for op in ops] for ops in (region.nodes, region.ops)]
        log.debug(
            "finding: %r, of the nodes %s against the ops %s: %s", region.node.label, *sides, seen
        )

    def log_pair(self, event: str, name: str, target: str, detail: str = "", *figures: Any) -> None:
        """Log what became of a subject value and a baseline value, and where each comes from."""
        if log.isEnabledFor(logging.DEBUG):
            ours, theirs = self.subject.describe(name), self.baseline.describe(target)
            log.debug(f"%s: %s with %s{detail}", event, ours, theirs, *figures, stacklevel=2)

    def tensors(self, finding: Finding) -> Tensors:
        return finding.tensors or self.run_region(finding.region)

    def run_region(self, region: Region, walked: Evaluator | None = None) -> Tensors:
        """Run both sides of a region on the baseline's values. `walked` has the subject's."""
        given = self.values.many(_computed(self.baseline, boundary(region.ops) or [region.target]))
        wanted = _computed(self.subject, boundary(region.nodes))
        inputs = walked.many(wanted) if walked else {n: on_host(self.all_clean(n)) for n in wanted}
        expected = self.values.get(region.target)
        actual = self.subject.result(region.nodes, inputs, region.value)
        pair = self.pairs.get(region.value)
        if pair and pair.shape and np.size(actual) == np.size(expected):
            expected = expected.reshape(pair.shape)
        if not region.is_quantised:
            expected = self.subject.rounded(region.value, expected)  # as its inputs were
        return Tensors(given, inputs, expected, actual)


def _back_from(program: Program, name: str, known: Container[str]) -> list[Op]:
    """Return the ops that compute a value, back to `known` values and to ops that read shapes."""

    def stop(value: str) -> bool:
        maker = program.producer.get(value)
        return value in known or (maker is not None and maker.op_type in SHAPE_ONLY)

    ops = program.ancestors([name], stop)
    # A shape that is taken inside the group changes with any experiment on it.
    made = {value for op in ops for value in op.outputs}
    shapes = (program.producer.get(value) for value in boundary(ops) if value not in known)
    return in_order([*ops, *(op for op in shapes if op and not made.isdisjoint(op.inputs))])


def _computed(program: Program, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in program.producer or name in program.feeds]
