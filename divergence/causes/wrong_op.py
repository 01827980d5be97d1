"""Finds the node of a group that agrees once it is gone, or is another op of its own family."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

import onnx

from divergence.causes.case import Case, Remedy
from divergence.causes.luck import agrees_at_large
from divergence.graph.dataflow import Node
from divergence.graph.patch import Edit, Patch, edited, passing_on
from divergence.numerics.dtypes import family, is_float

_FAMILIES = (
    "Add Sub Mul Div Max Min",
    "Greater GreaterOrEqual Less LessOrEqual",
    "Floor Ceil Round",
    "Relu Sigmoid Tanh Softplus HardSigmoid Erf Exp Abs Neg Sin Cos Sqrt",
    "ReduceMean ReduceSum ReduceMax ReduceMin",
    "Softmax LogSoftmax",
    "And Or Xor",
)
_TRIALS = 32


def wrong_op(case: Case) -> tuple[Node, Remedy] | None:
    return _surplus(case) or _other_kind(case)


def _surplus(case: Case) -> tuple[Node, Remedy] | None:
    trials = (
        (node, name)
        for node in case.nodes
        if len(node.outputs) == 1 and node in case.candidate.computing([node])
        for name in node.inputs
        if name in case.candidate.dynamic and _is_like(case, name, node.outputs[0])
    )
    for node, name in islice(trials, _TRIALS):
        edit = passing_on(name)
        if agrees_at_large(
            case, {node: replace(edited(node, edit), kind="Identity", inputs=(name,))}
        ):
            return node, Remedy(f"take {node.label!r} out", Patch({node.path: edit}))
    return None


def _is_like(case: Case, one: str, other: str) -> bool:
    """Tell whether one value could take the place of another. An integer might be a divisor."""
    a, b = map(case.candidate.prints.get, (one, other))
    return bool(a and b and (a.shape, a.dtype) == (b.shape, b.dtype) and family(a.dtype) == "float")


def _other_kind(case: Case) -> tuple[Node, Remedy] | None:
    trials = (
        (node, kind)
        for node in reversed(case.nodes)
        for alike in map(str.split, _FAMILIES)
        if node.kind in alike
        for kind in alike
        # An integer division by zero kills the process.
        if kind != node.kind and (kind != "Div" or is_float(case.candidate_value(node.inputs[0])))
    )
    for node, kind in islice(trials, _TRIALS):
        if agrees_at_large(case, {node: edited(node, _as(kind))}):
            words = f"make {node.label!r} a {kind} instead of a {node.kind}"
            return node, Remedy(words, Patch({node.path: _as(kind)}))
    return None


def _as(kind: str) -> Edit:
    def edit(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        node.op_type = kind
        return [node]

    return edit
