"""Decides whether rounding explains a region's own error."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from divergence.bisector.finding import Evidence, Finding
from divergence.bisector.search import Search
from divergence.graph import kinds
from divergence.graph.program import Op, Program
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import is_float
from divergence.numerics.rounding import (
    FLOAT32_BUDGET,
    NOISE_MARGIN,
    budget,
    nudge,
    sum_budget,
    type_budget,
)

# These round nothing, so a narrow type excuses nothing.
_EXACT = ("Floor", "Ceil", "Round", "Sign")
_INEXACT = ("exp", "pow", "log", "reciprocal", "rsqrt", "linspace")
_SUMS = ("Reduce", "Global", "Normalization", "CumSum", "Softmax")


def measure(search: Search, finding: Finding, evidence: Evidence) -> bool:
    """Record a region's error and budget; return whether it is worth reporting.

    An op that is only ill-conditioned is, but only where the outputs are clearly apart.
    """
    finding.evidence = evidence
    finding.allowed = allowance(search, finding, evidence)
    finding.difference = compare(evidence.expected, evidence.actual, finding.allowed)
    if finding.difference.error <= finding.allowed:
        return False
    finding.sensitive = _ill_conditioned(search, finding)
    return not (finding.sensitive and search.grey)


def allowance(search: Search, finding: Finding, evidence: Evidence) -> float:
    """Return the budget of the coarsest type, device mode or longest sum in a region."""
    if not (allowed := budget(evidence.expected, evidence.actual)):
        return 0.0
    if not search.lossy and all(node.kind in _EXACT for node in finding.nodes):
        return FLOAT32_BUDGET
    if search.lossy:
        allowed = max(allowed, budget(*evidence.candidate_inputs.values()))
    for program, ops in ((search.reference, finding.ops), (search.candidate, finding.nodes)):
        for op in ops:
            inner = [program.prints.get(name) for name in op.outputs if name in program.dynamic]
            allowed = max(
                allowed, program.rounding(op), *(type_budget(p.dtype) for p in inner if p)
            )
    return max(allowed, sum_budget(_terms(finding, evidence)))


def _terms(finding: Finding, evidence: Evidence) -> int:
    """Estimate how many values the longest sum in a region adds up."""
    sums = [op.kind for op in finding.nodes if any(word in op.kind for word in _SUMS)]
    floats = [value for value in evidence.candidate_inputs.values() if is_float(value)]
    if not sums or not floats or not isinstance(evidence.expected, np.ndarray):
        return 1
    largest = max(floats, key=np.size)
    shrinks = largest.size // max(evidence.expected.size, 1)
    spatial = any(kind != "LayerNormalization" and kind != "Softmax" for kind in sums)
    along = math.prod(largest.shape[2:]) if spatial and shrinks <= 1 else 1
    return int(max(shrinks, along, *largest.shape[-1:]))


def is_discrete(program: Program, ops: list[Op]) -> bool:
    """Tell whether a region makes a choice, so that no error in it is a small one."""
    return any(op.kind in kinds.CHOOSING and program.is_dynamic(op) for op in ops)


def _ill_conditioned(search: Search, finding: Finding) -> bool:
    """Tell whether moving the inputs by one ulp moves the reference about as far and as widely."""
    evidence, seen = finding.evidence, finding.difference
    assert evidence is not None
    if seen.kind != "values" or not is_float(evidence.expected):
        return False
    if is_discrete(search.reference, finding.ops):
        return False
    noise = compare(
        evidence.expected, nudged(search, finding, evidence), finding.allowed / NOISE_MARGIN
    )
    return noise.kind == "values" and (
        seen.error <= NOISE_MARGIN * noise.error and seen.count <= 2 * noise.count
    )


def nudged(search: Search, finding: Finding, evidence: Evidence, seed: int = 0) -> Any:
    """Run the reference's region with an ulp on its inputs, and on the constants that it computes.

    An exporter works those out in its own way, with its own rounding.
    """
    program, inputs = search.reference, evidence.reference_inputs
    given = {name: nudge(value, seed + at) for at, (name, value) in enumerate(inputs.items())}
    for op in finding.ops if not program.is_graph else ():
        if op.kind in _INEXACT and not program.is_dynamic(op):
            value = program.result(finding.ops, inputs, op.outputs[0], given)
            given[op.outputs[0]] = nudge(value, seed + op.index)
    return search.run_reference(finding, evidence, given=given)
