"""Turns one step's findings into suspects."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from divergence.assemble.environment import versions
from divergence.bisector.finding import Finding
from divergence.bisector.outcome import Outcome
from divergence.bisector.places import locate
from divergence.bisector.reproduce import save_reproducer
from divergence.bisector.search import Search
from divergence.causes.case import Diagnosis
from divergence.causes.examiner import Examiner
from divergence.causes.wording import call_name, sentence
from divergence.graph.dataflow import Node
from divergence.graph.program import Op
from divergence.numerics.picture import picture
from divergence.report.data import Fix, Suspect, Values

_WIDE = 4  # torch calls in a region, past which its node would be a guess
_PICTURES = 20


@dataclass(frozen=True)
class _Handle:
    outcome: Outcome
    search: Search
    finding: Finding

    def values(self) -> Values:
        evidence = self.search.evidence(self.finding)
        self.search.release()
        results = evidence.expected, evidence.actual
        return Values(
            dict(evidence.candidate_inputs),
            *(results[::-1] if self.outcome.stride.flipped else results),
        )

    def save_reproducer(self, folder: Path) -> Path:
        try:
            return save_reproducer(self.search, self.finding, folder, versions())
        finally:
            self.search.release()


def suspects(
    outcome: Outcome, examiner: Examiner, shares: dict[Finding, float], alone: bool
) -> list[tuple[Finding, Suspect]]:
    search = outcome.search
    assert search is not None
    diagnoses, fixes = examiner.examine(outcome, search, alone=alone)
    pictured = set(sorted(search.findings, key=lambda each: -shares[each])[:_PICTURES])
    found = []
    for each in search.findings:
        handle = _Handle(outcome, search, each)
        suspect = _suspect(handle, diagnoses[each], fixes.get(each), shares[each], each in pictured)
        found.append((each, suspect))
    search.release()
    return found


def _suspect(
    handle: _Handle, diagnosis: Diagnosis, fix: Fix | None, impact: float, pictured: bool
) -> Suspect:
    search, finding = handle.search, handle.finding
    node = diagnosis.node or finding.node
    if finding.missing and finding.op and not search.candidate.is_graph:
        node = finding.op
    place, explanation = locate(search, finding), diagnosis.explanation
    if diagnosis.place and not (finding.op and search.reference.is_opaque(finding.op)):
        place = diagnosis.place
    group = _group(search, finding, node)
    if diagnosis.cause == "unknown" and len(group) > 1 and _is_wide(search, finding):
        explanation = (
            f"The fault is somewhere in these {len(group)} nodes, which could not be told apart. "
            f"{explanation}"
        )
        search.unchecked.update(
            dict.fromkeys(group, "it is in a region that holds a fault and could not be mapped")
        )
    if fix is None:
        explanation += _advice(diagnosis)
    evidence = search.evidence(finding) if pictured else None
    return Suspect(
        node=node.name if isinstance(node, Node) else None,
        op_type=node.kind if isinstance(node, Node) else call_name(node),
        path=node.path,
        nodes=tuple(each.name for each in group if isinstance(each, Node)),
        module=place.module,
        source=place.source,
        stage=search.stage,
        cause=diagnosis.cause,
        explanation=explanation,
        error=finding.difference.error,
        impact=impact,
        optimizers=finding.optimizers,
        fix=fix,
        estimated=finding.effect is None,
        context=node.context,
        observation=_observation(finding),
        picture=picture(evidence.expected, evidence.actual) if evidence else None,
        _live=handle,
    )


def _advice(diagnosis: Diagnosis) -> str:
    advice = diagnosis.advice
    if not advice and diagnosis.remedies:
        advice = f"{sentence(diagnosis.remedies[0].description)}."
    return advice and f" Unchecked advice: {advice}"


def _group(search: Search, finding: Finding, node: Op) -> list[Op]:
    """Leave out constants, shape arithmetic, and reshapes that only lead into the region."""
    program = search.candidate
    group = [each for each in finding.nodes if each is node or program.is_dynamic(each)]
    while len(group) > 1 and group[0] is not node and program.is_alias(group[0]):
        if any(op.kind == "Transpose" for op in program.consumers[group[0].outputs[0]]):
            break  # its shape decides where the elements go
        del group[0]
    return group if node in group else [node]


def _is_wide(search: Search, finding: Finding) -> bool:
    working = search.reference.computing(finding.ops)
    return len({op.call or op for op in working}) >= _WIDE


def _observation(finding: Finding) -> str:
    seen = finding.difference
    start = "Its inputs agree up to rounding" if finding.amplifies else "Its inputs agree"
    explains = seen.kind == "values" and finding.allowed and not finding.amplifier
    if finding.rounding:
        return f"{start}, and its values differ by up to {seen.worst:.2g}."
    measure = (
        f" (error {seen.error:.1e}; rounding explains {finding.allowed:.0e})" if explains else ""
    )
    return f"{start}, and {seen.describe()}{measure}".removesuffix(".") + "."
