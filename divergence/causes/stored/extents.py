"""`attribute`: a reshape gives the right elements in another shape, because of one number."""

from functools import partial

import numpy as np

from divergence.causes.case import Case
from divergence.causes.cause import (
    A_GRAPH,
    A_RESULT,
    NOTHING_MISSING,
    TWO_PROGRAMS,
    Diagnosis,
    Proposals,
    Remedy,
    proposes,
)
from divergence.causes.messages import Evidence
from divergence.causes.runner import Edit
from divergence.causes.stored.patch import weight_patch
from divergence.causes.tracing.dependence import is_fixed, same_op
from divergence.numerics.dtypes import Array, family
from divergence.program.program import Program


@proposes(TWO_PROGRAMS, A_GRAPH, A_RESULT, NOTHING_MISSING, topic="sizes")
def other_extent(case: Case) -> Proposals:
    """Try the baseline's size in place of each integer constant that holds the wrong one.

    With dynamic axes, a shape is put together from measured sizes and single numbers.
    """
    ours, theirs = np.shape(case.tensors.actual), np.shape(case.tensors.expected)
    if len(ours) != len(theirs) or not case.subject.is_alias(case.region.node):
        return
    numbers = {n: v for n, v in case.constants.items() if v.size == 1 and family(v.dtype) == "int"}
    for axis, (old, new) in enumerate(zip(ours, theirs, strict=True)):
        changed = {
            name: np.full_like(v, new) for name, v in numbers.items() if v.item() == old != new
        }
        choices = [{name: value} for name, value in changed.items()]
        for values in [*choices, changed] if len(changed) > 1 else choices:
            yield Edit(partial(_diagnosis, case, axis, values), values=values)


def _diagnosis(case: Case, axis: int, values: dict[str, Array]) -> Diagnosis | None:
    if case.baseline.has_calls and not is_fixed(case, partial(_extent_in, case, axis)):
        return None
    old, new = (np.shape(each)[axis] for each in (case.tensors.actual, case.tensors.expected))
    names = " and ".join(map(repr, values))
    template = "It takes {old} for axis {axis} from {names}. With {baseline}'s {new} it agrees."
    words = Evidence(template, old=old, new=new, axis=axis, names=names)
    patch = weight_patch(case, values, private=True)
    remedies = (Remedy(f"set {names} to {new}", patch, gist=f"set it to {new}"),) if patch else ()
    return Diagnosis("attribute", words, remedies)


def _extent_in(case: Case, axis: int, program: Program) -> object:
    op = same_op(case, program, case.baseline.producer[case.region.target])
    found = op and program.fingerprints.get(op.outputs[0])
    return found.shape[axis : axis + 1] if found else None
