"""Finds the node of a group that agrees once it is another op of its own family."""

from __future__ import annotations

from itertools import islice

import onnx

from divergence.causes.case import Case, Remedy
from divergence.causes.luck import agrees_at_large
from divergence.graph.dataflow import Node
from divergence.graph.patch import Edit, Patch, edited
from divergence.numerics.dtypes import is_float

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


def other_op(case: Case) -> tuple[Node, Remedy] | None:
    trials = (
        (node, kind)
        for node in reversed(case.nodes)
        for family in map(str.split, _FAMILIES)
        if node.kind in family
        for kind in family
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
