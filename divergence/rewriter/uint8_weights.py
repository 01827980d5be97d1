"""Shifts the int8 weights of integer products to uint8. The exact result stays the same."""

from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper

from divergence.graph.model import Model
from divergence.numerics.dtypes import Array
from divergence.program.program import NodePath
from divergence.rewriter.patch import NodeEdit, Patch, apply

# Input positions: those that tell the activation's type, and each weight with its zero point.
_PRODUCTS: dict[str, tuple[tuple[int, ...], dict[int, int]]] = {
    "MatMulInteger": ((0, 2), {1: 3}),
    "QLinearMatMul": ((0, 2), {3: 5}),
    "QLinearConv": ((0, 2), {3: 5}),
    "QGemm": ((0, 2), {3: 5}),
    "MatMulIntegerToFloat": ((0, 4), {1: 5}),
    "DynamicQuantizeMatMul": ((), {1: 3}),
    "QAttention": ((), {1: 7}),
    "DynamicQuantizeLSTM": ((), {1: 9, 2: 11}),
}
_SHIFT, _ZERO = "divergence/shift", "divergence/zero"


def with_unsigned_weights(model: Model) -> Model:
    signed = {v.name for v in model.inputs if v.type.tensor_type.elem_type == TensorProto.INT8}
    signed |= {n for n, t in model.initializers.items() if t.data_type == TensorProto.INT8}
    edits: dict[NodePath, NodeEdit] = {}
    for at, node in enumerate(model.skeleton.graph.node):
        activation, weights = _PRODUCTS.get(node.op_type, ((), {}))
        found = {place for place, name in enumerate(node.input) if name in signed}
        # No kernel takes int8 activations with uint8 weights.
        if weights and found.issuperset(weights) and found.isdisjoint(activation):
            edits[(at,)] = partial(_shifted, weights)
    constants: dict[str, Array] = {_SHIFT: np.array(128, np.int32), _ZERO: np.array(0, np.int8)}
    return apply(model, [Patch(edits, constants)]) if edits else model


def _shifted(weights: dict[int, int], node: onnx.NodeProto) -> list[onnx.NodeProto]:
    node.input.extend([""] * (max(weights.values()) + 1 - len(node.input)))
    stem, added = next(filter(None, node.output)), []
    for place in (*weights, *weights.values()):
        wide, moved, result = (f"{stem}/unsigned{place}.{step}" for step in range(3))
        added += [
            helper.make_node("Cast", [node.input[place] or _ZERO], [wide], to=TensorProto.INT32),
            helper.make_node("Add", [wide, _SHIFT], [moved]),
            helper.make_node("Cast", [moved], [result], to=TensorProto.UINT8),
        ]
        node.input[place] = result
    return [*added, node]
