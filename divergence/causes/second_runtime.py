"""Asks `onnx.reference`, as a second runtime, what the subject's nodes compute."""

import re
from typing import Any

import numpy as np

from divergence import budgets
from divergence.backends.program import OnnxProgram
from divergence.backends.reference import ReferenceBackend
from divergence.causes.case import Case, once_per_case, once_per_search
from divergence.causes.messages import Evidence
from divergence.comparison.agreement import Agreement
from divergence.comparison.variants import Variant
from divergence.numerics.compare import Failure, compare
from divergence.numerics.dtypes import is_float
from divergence.numerics.tolerances import MOST_OF
from divergence.numerics.values import arrays
from divergence.program.program import boundary

# onnx.reference computes these ops in Python loops.
_SLOW = re.compile("Pool|Conv|Resize|Sample|Roi|Col2Im|Scatter|GatherND|Suppression|LRN|FT$")


@once_per_search
def reference_program(case: Case) -> OnnxProgram:
    return case.search.graphs[1].with_backend(ReferenceBackend())


def is_affordable(case: Case) -> bool:
    """Tell whether a region is small enough for onnx.reference."""
    values = arrays([case.tensors.expected, *case.tensors.subject_inputs.values()])
    is_slow = any(_SLOW.search(node.op_type) for node in case.nodes)
    most = budgets.SLOW_REFERENCE_ELEMENTS if is_slow else budgets.REFERENCE_ELEMENTS
    return sum(each.size for each in values) <= most


@once_per_case
def reference_result(case: Case) -> Any:
    """Return the region's result, or a Failure if onnx.reference cannot compute it."""
    return _run(case, _inputs(case))


def float64_result(case: Case) -> Any:
    """Return the region's result on onnx.reference, with all floats, weights too, in float64."""
    values = _inputs(case) | case.constants
    return _run(case, {n: v.astype(np.float64) if is_float(v) else v for n, v in values.items()})


def third_opinion(case: Case) -> Evidence | None:
    """Say which side is nearer onnx.reference, run in float64."""
    sizes = [value.size for value in arrays(list(case.tensors.subject_inputs.values()))]
    if max(sizes, default=0) > budgets.REFERENCE_ELEMENTS or not case.is_leading:
        return None
    exact = float64_result(case)
    if isinstance(exact, Failure):
        return None
    errors = compare(exact, case.tensors.expected).error, compare(exact, case.tensors.actual).error
    if not min(errors) < MOST_OF * max(errors):
        return Evidence(" onnx.reference, in float64, sides with neither.")
    nearer = int(errors[1] < errors[0])
    if case.search.graphs[nearer].backend == ReferenceBackend():
        return Evidence(
            " It is not rounding. onnx.reference has faults of its own, so check the op's spec."
        )
    backed, other = ("{baseline}", "{subject}")[:: -1 if nearer else 1]
    stage = case.result.stage
    if witness := _witness(case, *(stage.subject, stage.baseline)[:: -1 if nearer else 1]):
        template = f" {{witness}} agrees with {other}. onnx.reference does not, but it has faults "
        return Evidence(template + "of its own.", witness=witness)
    if nearer != stage.flipped:
        template = f" Which side is right is not known: onnx.reference is nearer {backed}, but it "
        return Evidence(template + "has faults of its own. Check the op's spec.")
    return Evidence(f" onnx.reference, in float64, sides with {backed}.")


def _witness(case: Case, variant: Variant, against: Variant) -> str:
    """Name a user's side that has another model, and is clearly nearer `variant` than `against`."""
    run = case.result.run
    for side in (each for each in run.variants if each.model is not variant.model):
        near, far = (
            Agreement(side.outputs, e.outputs, run.acceptance.default) for e in (variant, against)
        )
        if near.is_within_rounding(case.result.tolerance) and near.error < MOST_OF * far.error:
            return side.label if side.model is None else "Your other file"
    return ""


def _inputs(case: Case) -> dict[str, Any]:
    return {name: case.subject_value(name) for name in boundary(case.nodes)}


def _run(case: Case, values: dict[str, Any]) -> Any:
    return reference_program(case).result(case.nodes, values, case.region.value, values)
