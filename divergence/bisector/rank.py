"""Measures what each finding does to the outputs.

One finding's faulty result is put into the reference, which is the model with every other finding
corrected. So a small fault is not lost beside a large one, and NaN does not mask anything.
"""

from __future__ import annotations

import math
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from divergence.bisector.finding import Finding
from divergence.bisector.search import Search
from divergence.graph.evaluator import Evaluator
from divergence.graph.program import boundary
from divergence.numerics.compare import compare, errors
from divergence.numerics.dtypes import is_float
from divergence.numerics.rounding import FLOAT32_BUDGET
from divergence.numerics.values import shaped_like
from divergence.progress import tracker

MEASURED = 10


def rank(search: Search) -> None:
    """Put the findings in order, one for each fault, and measure the leading ones."""
    _merge(search)
    if any(finding.effect is None for finding in search.findings):
        _measure_effects(search, search.values.many(search.reference.outputs))


def _merge(search: Search) -> None:
    """Make one finding of those that blame the same node or miss the same op, and sort them."""
    merged: dict[Any, Finding] = {}
    for finding in sorted(search.findings, key=lambda each: each.node.index):
        node = finding.node
        key = finding.op if finding.missing else node.path or node.call or node
        if merged.setdefault(key, finding) is not finding:
            merged[key].twins.append(finding)
    search.findings = list(merged.values())


def _measure_effects(search: Search, outputs: dict[str, Any]) -> None:
    """Measure the likeliest findings, then earlier ones until the first that matters is known."""
    findings = [finding for finding in search.findings if finding.effect is None]
    leading = set(sorted(findings, key=lambda each: -each.difference.spread)[:MEASURED])
    spare, found = MEASURED, False
    tracker().begin("Ranking suspects", len(findings))
    for done, finding in enumerate(findings):
        tracker().reach(done)
        if finding in leading or (spare and not found):
            spare -= finding not in leading
            _measure(search, finding, outputs)
            found |= finding.matters


def effects(search: Search) -> dict[Finding, float]:
    """Return each finding's effect. One that was not measured is scaled like those that were."""
    ratios = [
        finding.effect / finding.difference.spread
        for finding in search.findings
        if finding.effect is not None and 0 < finding.difference.spread < math.inf
    ]
    ratio = median(ratios) if ratios else 1.0
    return {
        finding: min(finding.difference.spread, 1.0) * ratio
        if finding.effect is None
        else finding.effect
        for finding in search.findings
    }


def _measure(search: Search, finding: Finding, outputs: dict[str, Any]) -> None:
    reference = search.reference
    faulty = {each.target: _faulty(search, each) for each in [finding, *finding.twins[:MEASURED]]}
    after = reference.descendants(faulty)
    pins = {name: partial(search.values.get, name) for name in boundary(after)}
    pins.update({name: partial(faulty.get, name) for name in faulty})
    touched = {*faulty, *(name for op in after for name in op.outputs)}
    results = Evaluator(reference, pins, keep=0).many(name for name in outputs if name in touched)
    seen = [compare(outputs[name], value) for name, value in results.items()]
    worst = max((each.error for each in seen), default=0.0)
    # Any change at all alters later rounding; to matter, it must do more than that.
    finding.matters = worst > min(FLOAT32_BUDGET, 1e-4 * finding.difference.error)
    finding.effect = min(max(each.spread for each in seen), 2.0) if finding.matters else 0.0


def _faulty(search: Search, finding: Finding) -> Any:
    """Return the reference's value with this finding's error in it, and none of its rounding."""
    evidence = search.evidence(finding)
    expected, actual = evidence.expected, evidence.actual
    recorded = search.reference.prints.get(finding.target)
    if not is_float(expected) or not is_float(actual) or expected.shape != actual.shape:
        same = finding.difference.kind == "values" and isinstance(actual, np.ndarray)
        return shaped_like(actual.astype(expected.dtype), recorded) if same else actual
    dense = finding.difference.count > finding.difference.size // 2
    if not (finding.rounding or finding.amplifier or search.lossy or dense):
        actual = np.where(errors(expected, actual) > finding.allowed, actual, expected)
    return shaped_like(actual.astype(expected.dtype, copy=False), recorded)
