"""Tells which runs of an edited node are safe in the user's process. The rest go to a worker.

The CPU's kernels trust their integers: given other strides, counts, axes or divisors than a model
has, some divide by zero or write out of bounds. So only changes to floats are taken as safe.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto

from divergence.graph.dataflow import Node
from divergence.graph.products import is_foreign
from divergence.numerics.dtypes import family
from divergence.numerics.fingerprint import Fingerprint
from divergence.program.op_types import CONTROL_FLOW, FLOAT_TYPES
from divergence.program.program import Program

# These check their attributes, their inputs' shapes and any indices.
_CAREFUL = frozenset(
    """Identity Reshape Flatten Transpose Concat Gather Slice Cast Shape Constant Where MatMul Gemm
    Softmax LogSoftmax Add Sub Mul Max Min Pow Neg Abs Sqrt Exp Log Erf Tanh Sigmoid Relu Clip Gelu
    Elu LeakyRelu HardSigmoid Softplus Sin Cos Floor Ceil Round Not And Or Xor Equal Greater Less
    GreaterOrEqual LessOrEqual""".split()  # noqa: SIM905
)
_DIVIDING = ("Div", "Mod")
_HARMLESS_ATTRIBUTES = (AttributeProto.FLOAT, AttributeProto.FLOATS)


def is_safe(program: Program, node: Node, original: Node, inputs: Sequence[Any]) -> bool:
    """Tell whether a node can run on these inputs without risk of crashing the process.

    It can if only floats differ from the original run, or if its kernel checks its arguments.
    """
    tensors = {n: v for n, v in zip(node.inputs, inputs, strict=True) if isinstance(v, np.ndarray)}
    if node.op_type in _DIVIDING:
        return all(family(each.dtype) == "float" for each in tensors.values())
    if node.op_type in _CAREFUL and not is_foreign(node):
        return True
    if node.op_type in CONTROL_FLOW or _structure(node) != _structure(original):
        return False
    return all(_is_as_recorded(program, name, value) for name, value in tensors.items())


def has_usual_ranks(program: Program, node: Node, inputs: Sequence[Any]) -> bool:
    """Tell whether a node's inputs have their original ranks, or its kernel checks them.

    A substituted value may have fewer axes, and RoiAlign then aborts the process.
    """
    for name, value in zip(node.inputs, inputs, strict=True):
        usual = program.fingerprints.get(name)
        if usual and isinstance(value, np.ndarray) and value.ndim != len(usual.shape):
            return node.op_type in (*_CAREFUL, *_DIVIDING) and not is_foreign(node)
    return True


def divides_by_a_size(program: Any) -> bool:
    """Tell whether an ONNX program divides integers by a number that another input could make 0."""
    for node in (each for each in program.ops if each.op_type in _DIVIDING):
        divisor = node.inputs[-1]
        if not program.is_constant(divisor) and divisor not in program.input_dependent:
            known = program.model.types.get(divisor)
            if known is None or known.type.tensor_type.elem_type not in FLOAT_TYPES:
                return True
    return False


def _structure(node: Node) -> object:
    """Return all that decides how a node's kernel walks through memory."""
    attributes = [each for each in node.proto.attribute if each.type not in _HARMLESS_ATTRIBUTES]
    return node.op_type, list(node.proto.input), sorted(attributes, key=lambda each: each.name)


def _is_as_recorded(program: Program, name: str, value: Any) -> bool:
    """Tell whether an input has its usual shape, and its usual values if they may be indices."""
    may_index = family(value.dtype) == "int" and value.dtype.itemsize >= 4
    if name not in program.producer:
        usual = program.source(name)
        return value.shape == np.shape(usual) and (not may_index or np.array_equal(value, usual))
    recorded, found = program.fingerprints.get(name), Fingerprint.of(value)
    if recorded is None or found is None:
        return not may_index
    return value.shape == recorded.shape and not (may_index and recorded.distance(found))
