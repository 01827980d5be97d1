"""Finds the matrix products and convolutions ("products") in a model, which TF32 can affect."""

from onnx import TensorProto

from divergence.graph.dataflow import Node
from divergence.graph.model import Model
from divergence.program.op_types import CONTROL_FLOW, HALF_TYPES, MATMUL_LIKE, SHAPE_ONLY
from divergence.program.program import Op, Program, in_order

_STANDARD = ("", "ai.onnx", "ai.onnx.ml")


def is_foreign(op: Op) -> bool:
    """Tell whether a node is a vendor's or a function, and so may stand for any number of ops."""
    return isinstance(op, Node) and op.proto.domain not in _STANDARD


def may_multiply(op: Op) -> bool:
    """Tell whether an op is a product, or may hold one: a subgraph, a function or a vendor's op."""
    return op.op_type in MATMUL_LIKE or op.op_type in CONTROL_FLOW or is_foreign(op)


def has_float32_products(model: Model) -> bool:
    """Tell whether a model has a product that may run in float32.

    A float16 model must keep TF32 on: `use_tf32=0` also drops its Conv's tensor-core plans.
    """
    products = [node for node in model.nodes if may_multiply(node)]
    if not model.has_16bit_floats:
        return bool(products)
    return any(not _is_half(model, node) for node in products)


def _is_half(model: Model, node: Node) -> bool:
    types = {model.initializers[n].data_type for n in node.inputs if n in model.initializers}
    types.update(model.types[n].type.tensor_type.elem_type for n in node.inputs if n in model.types)
    has_16bit_floats = not types.isdisjoint(HALF_TYPES)
    return has_16bit_floats and TensorProto.FLOAT not in types


def after_products(program: Program) -> list[Op]:
    """Return the products, and the ops whose data comes from one."""
    reached: set[str] = set()
    found = set()
    for op in program.ops:
        if may_multiply(op) or (op.op_type not in SHAPE_ONLY and reached.intersection(op.inputs)):
            reached.update(op.outputs)
            found.add(op)
    return in_order(found)
