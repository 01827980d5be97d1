"""`frozen-value`: tracing kept a number that this input changes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from divergence.causes.case import Case, Diagnosis
from divergence.causes.wording import call_name, show
from divergence.numerics.dtypes import family

if TYPE_CHECKING:
    from divergence.eager.ops import Argument, EagerOp

_TRIALS = 48


def explain(case: Case) -> Diagnosis | None:
    """Give a torch op the graph's constant in place of its Python number."""
    if case.stage != "export":
        return None
    for op, argument, constant in islice(_trials(case), _TRIALS):
        read = next((each for each in case.reads if each.value == argument.value), None)
        if not read and constant == argument.default:
            continue  # then the argument was ignored, not frozen
        if case.reproduces(case.run_reference({op: op.with_argument(argument.name, constant)})):
            origin = f", read from a tensor at {read.place.source}" if read else ""
            return Diagnosis(
                "frozen-value",
                f"{call_name(op)} gets the Python number {show(argument.value)}{origin}. The graph "
                f"holds the constant {show(constant)}, with which PyTorch gives the graph's "
                "result.",
                advice="Keep the value a tensor (no item(), int() or float()), and export again.",
                place=op.place,
            )
    return None


def _trials(case: Case) -> Iterator[tuple[EagerOp, Argument, float]]:
    scalars = [value for value in case.constants.values() if value.size == 1]
    constants = [value.item() for value in scalars if family(value.dtype) in ("float", "int")]
    return (
        (op, argument, constant)
        for op in case.torch_ops
        for argument in op.arguments()
        if type(argument.value) in (int, float) and op.was_given(argument.value)
        if not argument.structural and argument.value != argument.default
        for constant in dict.fromkeys(constants)
        if constant != argument.value and (constant or type(argument.value) is float)
    )
