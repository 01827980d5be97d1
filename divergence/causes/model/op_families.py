"""Ops that take the same inputs, and that a converter or a person may confuse."""

from divergence.causes.case import Case
from divergence.program.op_types import kind_of

_NAMES = (
    "Add Sub Mul Div Max Min",
    "Greater GreaterOrEqual Less LessOrEqual",
    "Floor Ceil Round",
    "Relu Sigmoid Tanh Softplus HardSigmoid Erf Exp Abs Neg Sin Cos Sqrt Elu LeakyRelu Gelu",
    "ReduceMean ReduceSum ReduceMax ReduceMin",
    "Softmax LogSoftmax",
    "And Or Xor",
    "GlobalAveragePool GlobalMaxPool",
)
FAMILIES = tuple(each.split() for each in _NAMES)


def is_other_op(case: Case) -> bool:
    """Tell whether each side has a single op, and they are different members of one family."""
    ops = [*case.subject.computing(case.region.nodes), *case.baseline.computing(case.region.ops)]
    kinds = {kind_of(op.op_type) for op in ops}
    if not len(ops) == len(kinds) == 2:
        return False
    return any(kinds.issubset(map(kind_of, family)) for family in FAMILIES)
