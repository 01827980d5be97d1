"""Identifies the ops that choose: a change in an input's last bit can change their answer."""

from divergence.graph.dataflow import Node
from divergence.numerics.dtypes import family
from divergence.program.op_types import CHOOSING, CONTROL_FLOW, FLOAT_TYPES, quantises
from divergence.program.program import Op, Program


def chooses(program: Program, op: Op) -> bool:
    """Tell whether an op branches on, ranks, compares or discretises input-dependent data."""
    if not program.depends_on_input(op):
        return False
    return op.op_type in CHOOSING or op.op_type in CONTROL_FLOW or _truncates(program, op)


def choices_to_cut_at(program: Program, ops: list[Op]) -> list[Op]:
    """Return the ops that choose, except quantisers: cutting the graph there would undo fusions."""
    return [op for op in ops if chooses(program, op) and not quantises(op.op_type)]


def _truncates(program: Program, op: Op) -> bool:
    """Tell whether an op may cast floats to integers or booleans."""
    if op.op_type not in ("Cast", "_to_copy"):
        return False
    before = program.fingerprints.get(op.inputs[0])
    if before and family(before.dtype) != "float":
        return False
    if isinstance(op, Node):
        return op.attributes["to"] not in FLOAT_TYPES
    after = program.fingerprints.get(op.outputs[0])
    return after is not None and family(after.dtype) != "float"
