"""Runs a region of the baseline as a runtime with fewer bits would."""

from typing import Any

import numpy as np

from divergence.graph.products import may_multiply
from divergence.numerics.arithmetic import Precision, rounded_to
from divergence.numerics.compare import Difference, compare
from divergence.numerics.dtypes import epsilon
from divergence.numerics.tolerances import perturb_one_ulp
from divergence.program.program import Program
from divergence.search.finding import Region, Tensors

# Kernels round in other places than the simulation, and some also add up in the narrow type.
_MARGIN = 4


def simulate(program: Program, region: Region, tensors: Tensors, precision: Precision) -> Any:
    """Return a region's result as it would be computed in a lower precision.

    TF32 rounds a product's factors. A 16-bit type rounds every op's inputs and results.
    """
    values = dict(tensors.baseline_inputs)
    for op in region.ops:
        inputs = [values[name] if name in values else program.source(name) for name in op.inputs]
        if precision != "tf32" or may_multiply(op):
            inputs = [rounded_to(precision, each) for each in inputs]
        results = program.run(op, inputs)
        if precision != "tf32":
            results = [rounded_to(precision, each) for each in results]
        values.update(zip(op.outputs, results, strict=True))
    return values[region.target]


def is_as_far(seen: Difference, simulated: Difference) -> bool:
    """Tell whether the simulated error is large enough to account for the one that was seen."""
    if not seen.kind == simulated.kind == "values":
        return False
    return (
        seen.error <= _MARGIN * simulated.error
        and seen.relative_rms <= _MARGIN * simulated.relative_rms
    )


def is_their_rounding(
    program: Program, region: Region, tensors: Tensors, precision: Precision
) -> bool:
    """Tell whether computing in `precision`, or storing the inputs in it, explains an error.

    A side may compute in float32 and output 16 bits. The inputs that we see are then rounded
    versions of those that it read.
    """
    seen = compare(tensors.expected, tensors.actual)
    if is_as_far(seen, compare(tensors.expected, simulate(program, region, tensors, precision))):
        return True
    if precision == "tf32":
        return False
    inputs, step = tensors.baseline_inputs, epsilon(np.dtype(precision)) / 4
    moved = {name: perturb_one_ulp(inputs[name], at, step) for at, name in enumerate(inputs)}
    return is_as_far(
        seen, compare(tensors.expected, program.result(region.ops, moved, region.target))
    )
