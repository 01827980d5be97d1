"""In a reduced-precision model, clears the ops that do no rounding of their own.

A region is judged on the baseline's values, which are rounded on their way into the subject. So
even a Transpose seems to have an error, which is really that of the op before it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from divergence.numerics.compare import compare
from divergence.numerics.dtypes import epsilon, is_float
from divergence.numerics.tolerances import FLOAT32_TOLERANCE
from divergence.numerics.values import shaped_like
from divergence.program.op_types import CASTS, QDQ, SELECTING
from divergence.program.program import Op, Program, products
from divergence.search.finding import Finding, Kind, Region, Tensors
from divergence.search.state import Search


def own_rounding(search: Search, finding: Finding) -> Finding | None:
    """Return the finding if the region does some rounding of its own, or else None.

    It does none if both sides give the same result on the values that the subject really holds. If
    only the conversions at the region's ends make them differ, the finding names one of those.
    """
    region, subject = finding.region, search.subject
    if finding.local.difference.kind != "values" or products(region.nodes):
        return finding
    kinds = {node.op_type for node in subject.working(region.nodes)}
    if finding.local.kind is Kind.ROUNDS and _only_looks_up(subject, finding, kinds):
        return None
    tensors = search.tensors(finding)
    held = {name: _as_held(subject, name, value) for name, value in tensors.subject_inputs.items()}
    has_moved = any(held[name] is not value for name, value in tensors.subject_inputs.items())
    actual = subject.result(region.nodes, held, region.value) if has_moved else tensors.actual
    if _baseline_gives(search, region, tensors, held, actual):
        return None
    # Any other op between quantisers keeps its name: excluding that is what removes them.
    converting = CASTS if finding.local.kind is Kind.ROUNDS else frozenset()
    if kinds - QDQ and kinds - QDQ <= SELECTING:
        converting = QDQ
    converters = {node for node in subject.working(region.nodes) if node.op_type in converting}
    if converters and _is_exact_between(search, region, tensors, held, converters):
        return replace(finding, region=replace(region, node=_first_to_round(subject, converters)))
    return finding


def _only_looks_up(subject: Program, finding: Finding, kinds: set[str]) -> bool:
    """Tell whether a region only selects stored values, and is off only by how they are stored."""
    found = subject.fingerprints.get(finding.region.value)
    storing = epsilon(found.dtype) / 2 if found else 0.0
    return bool(kinds) and kinds <= SELECTING and finding.local.difference.error <= storing


def _as_held(subject: Program, name: str, value: Any) -> Any:
    """Return a value as the subject holds it: a quantised one is rounded to its grid.

    A 16-bit value has been rounded already.
    """
    value, op = subject.rounded(subject.origin(name), value), subject.producer.get(name)
    while op and op.op_type in SELECTING and _reads_one_value(subject, op):
        op = subject.producer.get(op.inputs[0])
    pack = subject.producer.get(op.inputs[0]) if op and op.op_type == "DequantizeLinear" else None
    if op is None or pack is None or pack.op_type != "QuantizeLinear":
        return value
    ops = subject.ancestors(op.outputs, stop=pack.inputs[:1].__contains__)
    result = subject.result(ops, {pack.inputs[0]: value}, op.outputs[0])
    return result if isinstance(result, np.ndarray) else value


def _reads_one_value(subject: Program, op: Op) -> bool:
    return subject.input_dependent.intersection(op.inputs) == set(op.inputs[:1])


def _is_exact_between(
    search: Search, region: Region, tensors: Tensors, held: dict[str, Any], converters: set[Op]
) -> bool:
    """Tell whether the sides agree from after a region's first conversions to before its last."""
    subject, converted, end = search.subject, dict(held), region.value
    for name in held:
        if first := subject.descendants([name], converters):
            converted[name] = subject.result(region.nodes, held, first[-1].outputs[0])
    while (last := subject.producer.get(end)) and last in converters:
        end = last.inputs[0]
    result = subject.result(region.nodes, held, end)
    return _baseline_gives(search, region, tensors, converted, result)


def _first_to_round(subject: Program, converters: set[Op]) -> Op:
    """Return the earliest converter, preferring one that is not a widening cast."""

    def widens(op: Op) -> bool:
        before, after = (subject.fingerprints.get(each[0]) for each in (op.inputs, op.outputs))
        return bool(before and after and epsilon(after.dtype) < epsilon(before.dtype))

    return min(converters, key=lambda op: (op.op_type in CASTS and widens(op), op.index))


def _baseline_gives(
    search: Search, region: Region, tensors: Tensors, inputs: dict[str, Any], actual: Any
) -> bool:
    """Tell whether the baseline gives the subject's result, once it has the subject's inputs."""
    baseline, pairs = search.baseline, search.pairs
    ours = {baseline.origin(pairs[n].target): value for n, value in inputs.items() if n in pairs}
    given = {}
    # Where the nodes only convert a value, it is the baseline's result that they start from.
    for name, clean in {**tensors.baseline_inputs, region.target: tensors.expected}.items():
        value: Any = ours.get(baseline.origin(name))
        if is_float(clean) and is_float(value) and np.size(value) == clean.size:
            given[name] = np.reshape(value, clean.shape).astype(clean.dtype)
    result = baseline.result(region.ops, tensors.baseline_inputs, region.target, given)
    seen = compare(shaped_like(result, actual), actual, by_parts=True)
    return seen.error <= FLOAT32_TOLERANCE
