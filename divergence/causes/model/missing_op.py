"""`missing-op`: the subject has nothing for an op of the baseline."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from divergence.causes.case import Case, Side, torch_ops_of
from divergence.causes.cause import (
    A_GRAPH,
    NOTHING_MISSING,
    TWO_PROGRAMS,
    Diagnosis,
    Proposals,
    Remedy,
    cause,
    proposes,
)
from divergence.causes.gaps import after_region, before_region
from divergence.causes.messages import Evidence, Wording, call_name
from divergence.causes.runner import Edit
from divergence.causes.stored.candidates import weight_candidates
from divergence.causes.trace_guards import could_be_branch, could_be_frozen, tracing_hint
from divergence.graph.dataflow import Node
from divergence.numerics.dtypes import Array
from divergence.program.op_types import MATMUL_LIKE, RECURRENT
from divergence.program.program import Op, boundary
from divergence.rewriter.patch import Patch, edited, reading

if TYPE_CHECKING:
    from divergence.pytorch.tracing.ops import EagerOp


_NEXT_TO_NOTHING = 1e-7  # export optimisers have taken constants up to this for zero
_BIAS_AT = {
    "Conv": 2,
    "ConvTranspose": 2,
    "Gemm": 2,
    "LayerNormalization": 2,
    "LSTM": 3,
    "GRU": 3,
    "RNN": 3,
}
_LEFT_OUT = "{baseline} gives the same result once that is left out."


@proposes(TWO_PROGRAMS, A_GRAPH, NOTHING_MISSING)
def absent_bias(case: Case) -> Proposals:
    """Try the baseline's biases on each node that lacks its optional one."""
    for node in case.nodes:
        at, names = _BIAS_AT.get(node.op_type, 0), list(node.proto.input)
        if not at or any(names[at : at + 1]) or len(node.path) > 1:
            continue
        weight, name = case.subject_value(names[1]), f"{node.outputs[0]}/bias"
        edit = reading([*[*names, ""][:at], name, *names[at + 1 :]])
        for option in weight_candidates(case):
            if "bias" in option.label and option.value.shape == _bias_shape(case, node, weight):
                given = {name: option.value.astype(weight.dtype)}
                wording = partial(_no_bias, node, option.label, Patch({node.path: edit}, given))
                yield Edit(wording, {node: edited(node, edit)}, given, is_guess=False)


def _bias_shape(case: Case, node: Node, weight: Array) -> tuple[int, ...] | None:
    if node.op_type in RECURRENT:
        return weight.shape[0], 2 * weight.shape[1]
    found = case.subject.fingerprints.get(node.outputs[0])
    return (found.shape[1 if "Conv" in node.op_type else -1],) if found else None


def _no_bias(node: Node, label: str, patch: Patch) -> Diagnosis:
    words = Evidence("It has no bias. With {baseline}'s {bias} it agrees.", bias=label)
    remedy = Remedy(f"give {node.label!r} that bias", patch, gist="give it that bias")
    return Diagnosis("missing-op", words, (remedy,), node=node)


def _missing_part(case: Case, op: Op) -> str:
    """Name a missing op: by its torch call, or as a part of it if the graph has the rest."""
    ops = case.baseline.ops if op.call else ()
    heavy = (each for each in ops if each.call is op.call and each.op_type in MATMUL_LIKE)
    is_part = any(each not in case.region.missing for each in heavy)
    return f"the {op.op_type} inside {call_name(op)}" if is_part else call_name(op)


@cause(topic="missing ops")
def missing_op(case: Case) -> Diagnosis | None:
    """Report the ops that the mapper found missing: without them, the baseline agrees."""
    missing = case.region.missing
    if not missing:
        return None
    words = "There is nothing in {subject} for {ops:join}: " + _LEFT_OUT
    advice = (
        "Write that line another way, or try the other exporter." if case.stage == "export" else ""
    )
    if _is_the_end(case):
        words = "{Subject} ends before {baseline} does: it gives the value before {ops:join}."
        advice = f"Do those steps after {Wording(case.result.stage).subject}, or add them to it."
    writes = any(map(_is_users_write, torch_ops_of(case.baseline, case.region.ops)))
    if writes:
        words += " It writes in place through a view, and the write never reaches the base tensor."
        advice = "Assign the result instead of writing through the view."
    elif case.graph and any(map(_adds_next_to_nothing, torch_ops_of(case.baseline, list(missing)))):
        advice = (
            "An export optimiser may take so small a constant for zero: use clamp(min=...), or "
            "export with optimize=False."
        )
    # A size seldom explains a lost write or a lost ending, so only a branch counts for those.
    may_be_frozen = could_be_branch(case) if writes or _is_the_end(case) else could_be_frozen(case)
    shown = case.baseline.working(missing) or list(missing)
    ops = [_missing_part(case, op) for op in shown]
    return Diagnosis(
        "missing-op",
        Evidence(words + "{hint}", ops=ops, hint=tracing_hint(case)),
        advice=advice,
        beside=before_region(case),
        holds_for_any_input=not may_be_frozen,
    )


def _is_the_end(case: Case) -> bool:
    """Tell whether the missing ops are the last ones before an output."""
    region = case.region
    return region.value in case.subject.outputs and region.target in region.missing[-1].outputs


def _is_users_write(op: EagerOp) -> bool:
    """Tell whether an op is an in-place write through a view in the user's own code.

    Functions such as `pad_packed_sequence` fill their own result through views.
    """
    return op.op_type == "write_through_view" and (op.call is None or op.call.name.endswith("_"))


def _adds_next_to_nothing(op: EagerOp) -> bool:
    other = op.argument("other")
    return op.op_type == "add" and isinstance(other, float) and 0 < abs(other) <= _NEXT_TO_NOTHING


@proposes(NOTHING_MISSING)
def lost_bias(case: Case) -> Proposals:
    """Try the baseline with a bias set to zero, and then also without the ops after it.

    A bias is no torch op of its own, so it is not found as a missing op.
    """
    program, ops = case.baseline, case.region.ops
    for name in boundary(case.torch_ops):
        label = program.weight_name(name)
        if not label.endswith("bias"):
            continue
        zeros = {name: np.zeros_like(program.stored(name))}
        yield Edit(partial(_not_added, case, label, []), values=zeros, side=Side.BASELINE)
        product = next(op for op in ops if name in op.inputs).outputs[0]
        if rest := program.working(program.descendants([product], set(ops))):
            wording = partial(_not_added, case, label, rest)
            yield Edit(wording, values=zeros, side=Side.BASELINE, stops_at=product)


def _not_added(case: Case, bias: str, rest: list[Op]) -> Diagnosis:
    template = "Nothing in {subject} adds {bias}"
    if rest:
        template += ", or stands for {ops:join} after it"
    words = Evidence(f"{template}: {_LEFT_OUT}", bias=bias, ops=list(map(call_name, rest)))
    # A MatMul has no bias of its own, so the Add is missing between it and its reader.
    is_between = rest or case.region.node.op_type == "MatMul"
    return Diagnosis("missing-op", words, beside=after_region(case) if is_between else ())
