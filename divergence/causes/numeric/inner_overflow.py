"""`non-finite`: a value overflows inside a region, and a later op makes it finite and wrong."""

from typing import Any

import numpy as np

from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, Remedy
from divergence.causes.messages import Evidence
from divergence.causes.quantised.keep_float import keep_in_float32
from divergence.graph.arrays import element_type_of
from divergence.numerics.dtypes import is_float, largest
from divergence.numerics.tolerances import CLEAR_DRIFT
from divergence.numerics.values import peak
from divergence.program.program import Op
from divergence.rewriter.patch import Patch, with_attributes


def inner_overflow(case: Case, narrow: np.dtype[Any]) -> Diagnosis | None:
    """Name the first op that gives an infinity, in a region that is right in float32."""
    if case.local.difference.error <= CLEAR_DRIFT * case.local.tolerance:
        return None  # a mask's fill may overflow, and harm nothing
    node = next((op for op in case.subject.working(case.region.nodes) if _starts(case, op)), None)
    if node is None:
        return None
    template = (
        "Its result passes the range of {dtype}, which ends at {end:.5g}; its input reaches "
        "{reach:.3g}. The ops after it turn that infinity into a wrong number."
    )
    reach = max(peak(case.subject_value(name)) for name in node.inputs)
    words = Evidence(template, dtype=narrow, end=largest(narrow), reach=reach)
    remedy = _without_round_trip(case, node) or keep_in_float32(case, largest(narrow))
    advice = "" if remedy else "Keep this op in float32."
    return Diagnosis("non-finite", words, (remedy,) if remedy else (), advice, node=node)


def _starts(case: Case, op: Op) -> bool:
    """Tell whether an op gives an infinity although none of its inputs has one."""

    def is_infinite(name: str) -> bool:
        return is_float(value := case.subject_value(name)) and bool(np.isinf(value).any())

    return is_infinite(op.outputs[0]) and not any(map(is_infinite, op.inputs))


def _without_round_trip(case: Case, node: Op) -> Remedy | None:
    """Return the patch that keeps a value wide, where it is only cast down and up again.

    A converter puts such Casts between two ops that it keeps in float32.
    """
    readers = case.subject.consumers[node.outputs[0]]
    is_output = node.outputs[0] in case.subject.outputs
    if is_output or not case.graph or any(op.op_type != "Cast" for op in [node, *readers]):
        return None
    wide = case.subject_value(node.inputs[0]).dtype
    patch = Patch({node.path: with_attributes({"to": element_type_of(wide)})}, infers_types=True)
    return Remedy(f"leave that value in {wide}, without the Casts there and back", patch)
