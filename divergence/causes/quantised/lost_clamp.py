"""`missing-op`: a quantiser took out a Relu or a Clip, and the scale after it does not clip.

Quantisers leave that work to the range of the next QuantizeLinear. With symmetric activations or
another zero point, the range reaches below zero, and negative values pass.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import A_GRAPH, TWO_PROGRAMS, Diagnosis, Need, Remedy, cause
from divergence.causes.messages import Evidence, call_name, everywhere
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, is_float, largest
from divergence.numerics.values import shaped_like
from divergence.program.op_types import QDQ, kind_of
from divergence.program.program import NodePath, Op, boundary, is_quantised, results_of
from divergence.rewriter.patch import NodeEdit, Patch
from divergence.rewriter.writer import Writer
from divergence.search.finding import Region

_CLAMPS = ("relu", "clip")
_LATER_RANGES = 0.05  # the share of the error that ranges calibrated without the op may leave
_MAY_STAY = 0.5  # of the rms error; the region's rounding stays, and so does a range that clips


class _Loss(NamedTuple):
    """The subject's `value` needs the baseline's `op`, which keeps it within `bounds`."""

    op: Op
    value: str
    bounds: Array
    passing: int  # values that are outside them
    leaves: float  # the part of the region's rms error that stays once they are clipped


@once_per_search
def _is_quantised(case: Case) -> bool:
    return is_quantised(case.subject)


@cause(TWO_PROGRAMS, A_GRAPH, Need(_is_quantised, "it is not quantised"), cheap=True)
def lost_clamp(case: Case) -> Diagnosis | None:
    losses = _all_losses(case)
    if (loss := losses.get(case.region)) is None:
        return None
    template = (
        "There is nothing in {subject} for {op}: {count} values of {value!r} that it would clip "
        "pass. A quantiser drops such an op, and relies on the range of the next scale to clip. "
        "With it put back, {gone:.0%} of the error here goes."
    )
    facts = {"op": call_name(loss.op), "count": loss.passing, "value": loss.value}
    maker = case.subject.producer[loss.value]
    while maker.op_type in QDQ and maker.inputs[0] in case.subject.producer:
        maker = case.subject.producer[maker.inputs[0]]
    return Diagnosis(
        "missing-op",
        Evidence(template, gone=1 - loss.leaves, **facts),
        (_put_back(case),),
        place=case.baseline.place(loss.op) if case.baseline.has_calls else None,
        node=maker,
        beside=tuple(case.subject.consumers[loss.value]),
        also_try="Quantise again with asymmetric activations, or keep that op out of it.",
    )


@once_per_search
def _all_losses(case: Case) -> dict[Region, _Loss]:
    """Return the lost clamp of each finding that has one.

    A quantiser treats every such op alike, so the model needs all of them back.
    """
    found = {}
    for finding in case.result.impacts:
        if loss := next(_losses(Case(case.result, finding)), None):
            found[finding.region] = loss
    return found


def _losses(case: Case) -> Iterator[_Loss]:
    """Yield each missing clamp that, applied to a subject value, removes over half the error."""
    theirs, ours = _clamps(case.baseline.working(case.region.ops)), _clamps(case.region.nodes)
    seen = case.local.difference
    if len(theirs) <= len(ours) or seen.kind != "values":
        return
    expected = case.tensors.expected
    before = compare(expected, case.tensors.actual).relative_rms
    for op in theirs:
        data = case.baseline_value(op.inputs[0])
        bounds = _bounds(case, op, data)
        for name, value in _values_like(case, data):
            clipped = value.clip(*bounds)
            if not (passing := int(np.count_nonzero(clipped != value))):
                continue
            result = shaped_like(case.run_subject(given={name: clipped}), expected)
            after = compare(expected, result).relative_rms
            if after < _MAY_STAY * before:
                yield _Loss(op, name, bounds.astype(value.dtype), passing, after / before)


def _clamps(ops: list[Op]) -> list[Op]:
    return [op for op in ops if kind_of(op.op_type) in _CLAMPS]


def _bounds(case: Case, op: Op, data: Array) -> Array:
    """Return the least and the most that an op gives, whichever way its limits are passed to it."""
    ends = []
    for extreme in (-largest(data.dtype), largest(data.dtype)):
        given = {op.inputs[0]: np.full_like(data, extreme)}
        inputs = case.tensors.baseline_inputs
        ends.append(case.baseline.result(case.region.ops, inputs, op.outputs[0], given).flat[0])
    return np.array(ends)


def _values_like(case: Case, data: Array) -> Iterator[tuple[str, Array]]:
    """Yield the values in the subject's region, of the main graph, that could be the op's input."""
    subject, nodes = case.subject, case.region.nodes
    for name in [*boundary(nodes), *results_of(nodes)]:
        maker = subject.producer.get(name)
        if maker and len(maker.path) == 1 and name in subject.input_dependent:
            value = case.subject_value(name)
            if is_float(value) and value.size == data.size:
                yield name, value


@once_per_search
def _put_back(case: Case) -> Remedy:
    graph, losses = case.search.graphs[1], list(_all_losses(case).values())
    edits: dict[NodePath, NodeEdit] = {}
    for loss in losses:
        bounds = graph.raw(loss.value, loss.bounds)  # integers, if the value is held as such
        edit = partial(_then_clamped, loss.value, bounds, graph.model.opset())
        edits[graph.producer[loss.value].path] = edit
    ops = " and ".join(dict.fromkeys(call_name(loss.op) for loss in losses))
    leaves = max(_LATER_RANGES, *(loss.leaves for loss in losses))
    return Remedy(f"put the {ops} back{everywhere(len(edits))}", Patch(edits), leaves=leaves)


def _then_clamped(
    value: str, bounds: Array, opset: int, node: onnx.NodeProto
) -> list[onnx.NodeProto]:
    """Return a node, and new ones that keep one of its results within bounds."""
    graph, unclipped, (low, high) = Writer(f"{value}/", opset), f"{value}/unclipped", bounds
    node.output[:] = [unclipped if name == value else name for name in node.output]
    if is_float(bounds) and low == 0 and high == largest(bounds.dtype):
        graph.add("Relu", unclipped)
    elif "min" in onnx.defs.get_schema("Clip", opset).attributes:
        graph.add("Clip", unclipped, min=float(low), max=float(high))
    else:
        graph.add("Clip", unclipped, *(graph.constant(each, bounds.dtype) for each in bounds))
    graph.nodes[-1].output[0] = value
    return [node, *graph.nodes]
