"""What every search works on: two programs, and the pairs and findings so far."""

from __future__ import annotations

from collections.abc import Container, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np

from divergence.bisector.finding import Evidence, Finding, Pair, principal
from divergence.graph import kinds
from divergence.graph.evaluator import Evaluator
from divergence.graph.program import Given, Op, Program, boundary
from divergence.numerics.values import shaped_like, size_of

_EVIDENCE_BYTES = 64 << 20


class Search:
    """Two programs that should agree. `reference` is the plainer one, whichever the user named."""

    def __init__(
        self, stage: str, reference: Program, candidate: Program, *, grey: bool = True
    ) -> None:
        self.grey = grey  # rounding could add up to the difference at the outputs
        self.stage = stage
        self.reference = reference
        self.candidate = candidate
        self.pairs: dict[str, Pair] = {}
        self.matched: set[str] = set()
        self.findings: list[Finding] = []
        self.own: dict[Op, float] = {}
        self.accumulated: dict[Op, float] = {}
        self.unchecked: dict[Op, str] = {}
        self.lossy = False  # the candidate has fewer bits by design
        self._kept_bytes = 0

    @cached_property
    def values(self) -> Evaluator:
        """The reference's own values."""
        known = self.reference.known
        return Evaluator(self.reference, {name: partial(known.get, name) for name in known})

    def release(self) -> None:
        """Drop what is cached. Everything can still be computed again."""
        self.__dict__.pop("values", None)
        self.reference.release()
        self.candidate.release()

    def clean(self, name: str) -> Any:
        """Return what a paired candidate value would be if nothing before it were wrong."""
        pair = self.pairs[name]
        return pair.convert(self.values.get(pair.target))

    def corrected(self, names: Iterable[str]) -> Evaluator:
        """Return the candidate's values, with these paired ones made clean."""
        return Evaluator(self.candidate, {name: partial(self.clean, name) for name in names})

    def skip_unused(self) -> None:
        for op in set(self.candidate.ops).difference(self.candidate.live):
            # What torch makes for its own use, such as an empty workspace, is not the user's.
            is_scratch = not self.candidate.is_graph and not self.candidate.is_dynamic(op)
            if op.kind != "Constant" and not is_scratch:
                self.unchecked[op] = "it leads to no output that was compared"

    def region(self, value: str, target: str) -> Finding:
        """Return the ops on each side between the nearest paired values and this pair."""
        nodes = _back_from(self.candidate, value, self.pairs)
        ops = _back_from(self.reference, target, self.matched)
        node = principal(self.candidate, nodes) or self._nearest_node(value)
        return Finding(nodes, ops, value, target, node, principal(self.reference, ops))

    def _nearest_node(self, value: str) -> Op:
        return next(iter(self.candidate.consumers.get(value, ())), self.candidate.ops[-1])

    def add(self, finding: Finding) -> None:
        """Keep a finding. Past a budget, evidence that can be computed again is let go."""
        if (evidence := finding.evidence) and not (finding.amplifies or finding.amplifier):
            size = size_of(
                [evidence.expected, evidence.actual, *evidence.candidate_inputs.values()]
            )
            if self.findings and self._kept_bytes + size > _EVIDENCE_BYTES:
                finding.evidence = None
            else:
                self._kept_bytes += size
        self.findings.append(finding)

    def evidence(self, finding: Finding, walked: Evaluator | None = None) -> Evidence:
        """Return the evidence kept, or else run both regions on the reference's values."""
        if finding.evidence:
            return finding.evidence
        given = self.values.many(
            _computed(self.reference, boundary(finding.ops) or [finding.target])
        )
        wanted = _computed(self.candidate, boundary(finding.nodes))
        walked = walked or self.corrected(self.pairs)
        evidence = Evidence(given, walked.many(wanted), self.values.get(finding.target), None)
        evidence.actual = actual = self.run_candidate(finding, evidence)
        pair = self.pairs.get(finding.value)
        if pair and pair.shape and np.size(actual) == np.size(evidence.expected):
            evidence.expected = evidence.expected.reshape(pair.shape)
        return evidence

    def run_reference(
        self,
        finding: Finding,
        evidence: Evidence,
        ops: Iterable[Op] | None = None,
        given: Given = None,
        *,
        reshape: bool = True,
    ) -> Any:
        """Run the reference's region, or other `ops` in its place, with some values replaced."""
        ops = finding.ops if ops is None else ops
        result = self.reference.result(ops, evidence.reference_inputs, finding.target, given)
        return shaped_like(result, evidence.expected) if reshape else result

    def run_candidate(
        self,
        finding: Finding,
        evidence: Evidence,
        nodes: Iterable[Op] | None = None,
        given: Given = None,
    ) -> Any:
        nodes = finding.nodes if nodes is None else nodes
        return self.candidate.result(nodes, evidence.candidate_inputs, finding.value, given)


def _back_from(program: Program, name: str, known: Container[str]) -> list[Op]:
    def stop(value: str) -> bool:
        maker = program.producer.get(value)
        return value in known or (maker is not None and maker.kind in kinds.SHAPE_ONLY)

    return program.ancestors([name], stop)


def _computed(program: Program, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in program.producer or name in program.feeds]
