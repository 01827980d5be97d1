"""Measures what each finding does to the outputs.

One finding's faulty result is put into the baseline, which is the model with every other finding
corrected. So a small fault is not lost beside a large one, and NaN does not mask anything.
In a quantised or 16-bit model every layer is a finding, so those are measured in groups first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from divergence import budgets
from divergence.numerics.blocks import converted
from divergence.numerics.compare import agree, errors
from divergence.numerics.dtypes import as_wide, is_float
from divergence.numerics.handle import on_host
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, NO_ROUNDING_RMS, UNRELATED_RMS
from divergence.numerics.values import shaped_like
from divergence.program.evaluator import Evaluator
from divergence.program.program import boundary
from divergence.progress import log, tracker, within_time
from divergence.search.fills import harmless_fills
from divergence.search.finding import Finding, Impact, Kind, Region
from divergence.search.group_testing import Harm, measure_in_groups
from divergence.search.narrow_types import narrow_type
from divergence.search.state import Search

Impacts = dict[Finding, Impact]

# Any change at all alters later rounding. To matter, this much of an error must reach the outputs.
_REACHES = 1e-4
_FURTHER = 1.2  # times; an overflow that does no harm leaves a distance as it is, but for rounding
_NOTHING_LEFT = 0.9  # in relative rms; outputs that are all zero have 1


def measure_impacts(search: Search, seen: Callable[[], list[Any]] | None = None) -> None:
    """Merge the findings of each fault, sort them, and measure the impact of the largest.

    Earlier ones are measured too, until the first that matters is known. `seen` gives the outputs
    of the subject's whole run.
    """
    search.findings = _merged(search.findings)
    with within_time("measuring what each suspect does to the outputs"):
        if search.reduced_precision:
            if seen:
                _discount_hidden_overflows(search, seen)
            _measure_layers(search)
        else:
            _measure_likeliest(search)


def _measure_likeliest(search: Search) -> None:
    findings = [each for each in search.findings if each.region not in search.measured]
    if not findings:
        return
    outputs = search.values.many(search.baseline.outputs)
    leading = set(
        sorted(findings, key=lambda each: -each.local.difference.relative_rms)[
            : budgets.MEASURED_FINDINGS
        ]
    )
    spare, found = budgets.MEASURED_FINDINGS, False
    tracker().begin("Ranking suspects", len(findings))
    search.values.rewind()
    for done, finding in enumerate(findings):
        tracker().reach(done)
        if finding in leading or (spare and not found):
            spare -= finding not in leading
            search.measured[finding.region] = impact = _measure(search, [finding], outputs)
            log.debug("impact of %r: %s", finding.region.node.label, impact)
            found |= impact.matters
    # If none so far matters, the rest must not be blamed by default.
    rest = [each for each in findings if each.region not in search.measured]
    if rest and not found and not (together := _measure(search, rest, outputs)).matters:
        search.measured.update({each.region: together for each in rest})


def _discount_hidden_overflows(search: Search, seen: Callable[[], list[Any]]) -> None:
    """Give no share to an overflow that only running a graph op by op brings out.

    The CPU runs chains of 16-bit ops in float32. It has hidden an overflow if the outputs that it
    gave are nearer to the baseline's own than to those that the baseline gives with the overflow.
    """
    overflows = [each for each in search.findings if each.local.difference.kind == "non-finite"]
    if not (overflows and search.subject.can_be_cut):
        return
    names = search.baseline.outputs
    clean = search.values.many(names)

    def distance(outputs: dict[str, Any]) -> float:
        pairs = enumerate(zip(names, seen(), strict=True))
        found = (search.acceptance.compare(at, own, outputs[name]) for at, (name, own) in pairs)
        return max(each.relative_rms for each in found)

    if (without := distance(clean)) > _NOTHING_LEFT:
        return  # runtimes differ in what they make of an infinity, so any overflow may be the cause
    for finding in overflows:
        if narrow_type(search, finding.region) is not None:
            with_it = distance(clean | _run_on_from(search, [finding]))
            if with_it > _FURTHER * without:
                search.measured[finding.region] = Impact(0.0, False, score=0.0, is_hidden=True)


def _measure_layers(search: Search) -> None:
    """Measure the layers of a reduced-precision model: gross faults alone, the rest in groups.

    A layer's own error says little of its impact: trained models have a few huge channels.
    """
    findings = [each for each in search.findings if each.region not in search.measured]
    for finding in harmless_fills(search, findings):
        search.measured[finding.region] = Impact(0.0, matters=False)
        findings.remove(finding)
    outputs = search.values.many(search.baseline.outputs if findings else ())
    tracker().begin("Ranking layers", len(findings))
    done: set[Finding] = set()
    reached = math.inf

    def measure(group: Sequence[Finding]) -> Harm:
        nonlocal reached
        if group[0].region.node.index < reached:
            search.values.rewind()
        reached = group[-1].region.node.index
        impact = _measure(search, group, outputs)
        log.debug("impact of %s: %s", [each.region.node.label for each in group], impact)
        search.measured.update(_shared_out(impact, group))
        done.update(group if len(group) == 1 else ())
        tracker().reach(len(done))
        return Harm(impact.score or 0.0, impact.effect)

    # An error beyond any rounding is a fault, so it is measured alone whatever that costs.
    gross = [each for each in findings if each.local.difference.relative_rms > NO_ROUNDING_RMS]
    for finding in gross[: budgets.MEASURED_FINDINGS]:
        measure([finding])
    rest, most = [each for each in findings if each not in done], _affordable_runs(search)
    for _ in measure_in_groups(
        rest, measure, may_go_on=lambda measured: measured < most, may_stay_whole=_only_round
    ):
        pass


def _only_round(group: Sequence[Finding]) -> bool:
    """Tell whether a group's layers do nothing worse than round to 16 bits.

    Every layer does that, so it is not worth ranking the minor ones.
    """
    return all(each.local.kind is Kind.ROUNDS and not each.region.is_quantised for each in group)


def _affordable_runs(search: Search) -> int:
    baseline = search.baseline
    # A module's weights are values too, once it transposes them, and are not computed again.
    computed = baseline.input_dependent.intersection(baseline.fingerprints)
    elements = sum(baseline.fingerprints[name].size for name in computed)
    return budgets.RANKING_WORK // (elements + budgets.OP_OVERHEAD * len(baseline.ops) + 1)


def impact_together(search: Search, findings: Sequence[Finding]) -> Impact:
    """Measure what some findings do to the outputs in combination."""
    return _measure(search, findings, search.values.many(search.baseline.outputs))


def _shared_out(impact: Impact, group: Sequence[Finding]) -> dict[Region, Impact]:
    """Estimate each member's part of a group's impact. Independent errors add as squares."""
    if len(group) == 1:
        return {group[0].region: impact}
    effect = impact.effect / math.sqrt(len(group))
    score = impact.score and impact.score / len(group)
    estimate = replace(impact, effect=effect, score=score, estimated=True)
    return {each.region: estimate for each in group}


def impacts_of(search: Search) -> Impacts:
    """Return each finding's impact. One that was not measured is scaled like those that were."""
    errors = {each: each.local.difference.relative_rms for each in search.findings}
    ratios = [
        search.measured[each.region].effect / error
        for each, error in errors.items()
        if each.region in search.measured and 0 < error < math.inf
    ]
    ratio = median(ratios) if ratios else 1.0
    return {
        each: search.measured.get(each.region) or Impact(min(error, 1.0) * ratio, estimated=True)
        for each, error in errors.items()
    }


def _merged(findings: list[Finding]) -> list[Finding]:
    """Make one finding of those that blame the same node or miss the same op, and sort them.

    The earliest stands for the rest, unless it is only rounding and another is not.
    """
    groups: dict[Any, list[Finding]] = {}
    for finding in sorted(findings, key=lambda each: each.region.node.index):
        region, node = finding.region, finding.region.node
        key = region.op if region.missing else node.path or node.call or node
        groups.setdefault(key, []).append(finding)
    merged = []
    for group in groups.values():
        first, *rest = sorted(group, key=lambda each: each.local.kind is Kind.ROUNDS)
        merged.append(replace(first, repeats=(*first.repeats, *rest)))
    return merged


def _measure(search: Search, group: Sequence[Finding], outputs: dict[str, Any]) -> Impact:
    """Put a group's errors into the baseline, and compare the result with its clean `outputs`."""
    baseline, acceptance = search.baseline, search.acceptance
    results = _run_on_from(search, group)
    changed = [(at, name) for at, name in enumerate(baseline.outputs) if name in results]
    seen = [acceptance.compare(at, outputs[name], results[name]) for at, name in changed]
    worst = max((each.error for each in seen), default=0.0)
    score = None
    if acceptance.has_metric:
        clean, moved = (
            [v[name] for name in baseline.outputs] for v in (outputs, outputs | results)
        )
        least = 0.0 if isinstance(acceptance.metric, str) else acceptance.score(clean, clean)
        score = max(acceptance.smooth.score(clean, moved) - least, 0.0)
    own = min(each.local.difference.error for each in group)
    if worst <= min(FLOAT32_TOLERANCE, _REACHES * own):
        return Impact(0.0, matters=False, score=score and 0.0)
    return Impact(min(max(each.relative_rms for each in seen), UNRELATED_RMS), score=score)


def _run_on_from(search: Search, group: Sequence[Finding]) -> dict[str, Any]:
    """Return the baseline's outputs that change once these findings' errors are put into it."""
    baseline = search.baseline
    findings = [each for one in group for each in (one, *one.repeats[: budgets.MEASURED_FINDINGS])]
    after = baseline.descendants(each.region.target for each in findings)
    touched = {name for op in after for name in op.outputs}
    faulty: dict[str, Any] = {}
    added: dict[str, Any] = {}  # errors that come on top of those of earlier layers
    adds_up = len(group) > 1 or (search.reduced_precision and len(findings) > 1)
    computed = [name for name in boundary(after) if name in baseline.producer]
    with search.values.holding(computed):
        for finding in findings:
            name = finding.region.target
            with search.values.holding([name]):
                value, is_later = _faulty(search, finding), name in touched or name in faulty
                error = _error_in(search, finding, value) if adds_up and is_later else None
            if error is None:
                faulty[name] = value
            else:
                added[name] = added[name] + error if name in added else error
        return _with_errors(search, computed, faulty, added, touched)


def _with_errors(
    search: Search,
    computed: list[str],
    faulty: dict[str, Any],
    added: dict[str, Any],
    touched: set[str],
) -> dict[str, Any]:
    """Run the baseline from the `computed` values, with `faulty` ones and `added` errors put in."""
    baseline = search.baseline

    def with_error(name: str, value: Any) -> Any:
        if name not in added or getattr(value, "shape", None) != added[name].shape:
            return value
        return np.asarray(on_host(value) + added[name]).astype(value.dtype, copy=False)

    faulty = {name: with_error(name, value) for name, value in faulty.items()}
    pins = {name: partial(search.values.handle, name) for name in computed}
    pins.update({name: partial(faulty.get, name) for name in faulty})
    values = Evaluator(baseline, pins, keep=0, observe=with_error if added else None)
    return values.many(name for name in baseline.outputs if name in touched or name in faulty)


def _error_in(search: Search, finding: Finding, faulty: Any) -> Any:
    """Return a faulty value minus the clean one, or None unless both are floats of one shape."""
    clean = search.values.get(finding.region.target)
    if not (is_float(clean) and is_float(faulty) and clean.shape == faulty.shape):
        return None
    error = np.asarray(as_wide(faulty) - as_wide(clean))
    error[faulty == clean] = 0  # also where both are infinite
    return error


def _faulty(search: Search, finding: Finding) -> Any:
    """Return the baseline's value with this finding's error in it, and none of its rounding."""
    tensors, seen = search.tensors(finding), finding.local.difference
    expected, actual = tensors.expected, tensors.actual
    recorded = search.baseline.fingerprints.get(finding.region.target)
    if not is_float(expected) or not is_float(actual) or expected.shape != actual.shape:
        same = seen.kind == "values" and isinstance(actual, np.ndarray)
        return shaped_like(actual.astype(expected.dtype), recorded) if same else actual
    if search.subject.ops is search.baseline.ops and finding.local.kind is not Kind.AMPLIFIES:
        # In one graph its inputs were the subject's own, and may hold an earlier fault.
        clean = search.values.get(finding.region.target)
        if np.shape(clean) == expected.shape and not agree(clean, expected):
            actual = np.asarray(as_wide(clean) + as_wide(actual) - as_wide(expected))
            expected = clean
    dense = finding.local.by_parts or seen.count > seen.size // 2
    if not (
        finding.local.kind is Kind.ROUNDS or finding.amplifier or search.reduced_precision or dense
    ):
        actual = np.where(errors(expected, actual) > finding.local.tolerance, actual, expected)
    return shaped_like(converted(actual, expected.dtype), recorded)
