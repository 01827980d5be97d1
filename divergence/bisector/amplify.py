"""Finds where a difference that was within every op's budget becomes a different answer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from divergence.bisector import judge
from divergence.bisector.finding import Evidence, Finding
from divergence.bisector.search import Search
from divergence.graph import kinds
from divergence.graph.program import boundary
from divergence.numerics.compare import Difference, compare
from divergence.numerics.dtypes import Array, is_float, widen
from divergence.numerics.rounding import NOISE_MARGIN, budget
from divergence.progress import tracker

_JUMP = 100  # smooth ops rarely multiply an error by more than a few
_PRODUCERS = 6


def makes_choice(search: Search, finding: Finding, value: object) -> bool:
    branches = any(node.kind in kinds.CONTROL_FLOW for node in finding.nodes)
    return branches or not budget(value) or judge.is_discrete(search.candidate, finding.nodes)


def is_jump(
    search: Search, finding: Finding, value: object, seen: Difference, before: float
) -> bool:
    """Tell whether a region's result is much further off than its inputs were."""
    allowed = budget(value)
    if makes_choice(search, finding, value):
        return seen.error > max(allowed, min(NOISE_MARGIN * before, 0.5))
    return seen.error > max(10 * allowed, _JUMP * before)


def blame(search: Search, finding: Finding, evidence: Evidence) -> Finding:
    """Return the amplifier itself, or the op before it that is far off where it matters."""
    finding.evidence, finding.amplifies = evidence, True
    finding.allowed = budget(evidence.expected, evidence.actual)
    finding.difference = compare(evidence.expected, evidence.actual)
    for producer in islice(_upstream(search, finding), _PRODUCERS):
        # A sum's error is relative to its terms, so a small result that is far off shows nothing.
        sums = any(op.kind in kinds.PRODUCT or "Reduce" in op.kind for op in producer.nodes)
        if not sums and _explains(search, producer, finding):
            return producer
    return finding


def _upstream(search: Search, finding: Finding) -> Iterator[Finding]:
    queue, seen = [finding], set()
    for region in queue:
        for name in boundary(region.nodes):
            made = name in search.candidate.producer and name in search.candidate.dynamic
            if made and name in search.pairs and name not in seen:
                seen.add(name)
                queue.append(search.region(name, search.pairs[name].target))
                yield queue[-1]


def _explains(search: Search, producer: Finding, amplifier: Finding) -> bool:
    """Tell whether the producer's far-off elements alone reproduce the amplifier's error."""
    evidence = search.evidence(producer)
    seen = compare(evidence.expected, evidence.actual)
    if not is_float(evidence.expected) or seen.kind != "values":
        return False
    relative = _relative_errors(search, producer, evidence)
    if not relative.any():
        return False
    reference, clean = search.reference, search.values.get(producer.target)
    mixed = np.where(relative > 0, evidence.actual, evidence.expected).astype(clean.dtype)
    between = reference.descendants([producer.target], set(reference.ancestors([amplifier.target])))
    given = {producer.target: mixed.reshape(clean.shape)}
    result = reference.run_ops(between, search.values.get, [amplifier.target], given)
    caused = compare(search.values.get(amplifier.target), result[amplifier.target])
    if caused.error < amplifier.difference.share(4):
        return False
    index = tuple(map(int, np.unravel_index(relative.argmax(), relative.shape)))
    producer.evidence, producer.amplifier = evidence, amplifier
    producer.allowed = budget(evidence.expected)
    producer.difference = replace(seen, count=int(np.count_nonzero(relative)), index=index)
    return True


def _relative_errors(search: Search, producer: Finding, evidence: Evidence) -> Array:
    """Return each element's error relative to its own size, or 0 where rounding explains it."""
    expected = widen(evidence.expected)
    with np.errstate(all="ignore"):
        gap = np.abs(widen(evidence.actual) - expected)
        far = gap > 30 * budget(evidence.expected) * np.abs(expected)
        for seed in (0, 10, 20) if far.any() else ():
            moved = judge.nudged(search, producer, evidence, seed)
            if is_float(moved) and moved.shape == expected.shape:
                far &= gap > NOISE_MARGIN * np.abs(widen(moved) - expected)
        return np.where(far, gap / np.maximum(np.abs(expected), 1e-37), 0)


def follow_drift(search: Search) -> None:
    """Run an aligned candidate freely, known faults corrected, and blame each jump in its error.

    Lock step erases whatever is under the budget, so only this pass can see these.
    """
    candidate, progress = search.candidate, tracker()
    progress.begin("Following rounding errors", len(candidate.ops))
    corrected = {each.value for each in search.findings}
    free = search.corrected(corrected)
    drift: dict[str, float] = {}
    for op in candidate.live:
        progress.reach(op.index)
        before = max((drift.get(name, 0.0) for name in op.inputs), default=0.0)
        for name, value in free.step(op).items():
            drift[name] = 0.0 if name in corrected else before
            if name not in search.pairs or name in corrected:
                continue
            expected = search.clean(name)
            seen = compare(expected, value)
            drift[name] = seen.error
            if seen.error <= budget(value):
                continue
            finding = search.region(name, search.pairs[name].target)
            if is_jump(search, finding, value, seen, before):
                clean = search.evidence(finding)
                inputs = free.many(clean.candidate_inputs)
                evidence = Evidence(clean.reference_inputs, inputs, expected, value)
                search.add(blame(search, finding, evidence))
                free.pin(name, partial(search.clean, name))
                drift[name] = 0.0
