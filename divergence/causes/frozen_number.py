"""`frozen-value`: tracing kept a number or a tensor that this input changes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from divergence.causes.case import Case, Diagnosis
from divergence.causes.wording import call_name, show
from divergence.graph import kinds
from divergence.numerics.dtypes import family, is_float
from divergence.numerics.values import shaped_like

if TYPE_CHECKING:
    from divergence.eager.ops import Argument, EagerOp

_TRIALS = 48
_KEEP = "Keep the value a tensor (no item(), int() or float()), and export again."
_STALE = "Export again; if the number depends on the input or its size, compute it as a tensor."
_POSITIONS = ("index", "start", "end")


def explain(case: Case) -> Diagnosis | None:
    return (_number(case) or _tensor(case)) if case.stage == "export" else None


def _number(case: Case) -> Diagnosis | None:
    """Give a torch op the graph's constant in place of its Python number."""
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
                advice=_KEEP if read else _STALE,
                place=op.place,
            )
    return None


def _trials(case: Case) -> Iterator[tuple[EagerOp, Argument, float]]:
    scalars = [value for value in case.constants.values() if value.size == 1]
    constants = [value.item() for value in scalars if family(value.dtype) in ("float", "int")]
    read = {each.value for each in case.reads if each.explicit}
    for op in case.torch_ops:
        for argument in op.arguments():
            value = argument.value
            if type(value) not in (int, float):
                continue
            if value in read:
                others = [each for each in constants if _may_replace(argument, each)]
            elif _could_come_from_python(op, argument):
                others = list(filter(None, constants))  # zero would only drop the term
            else:
                continue
            yield from ((op, argument, each) for each in dict.fromkeys(others) if each != value)


def _could_come_from_python(op: EagerOp, argument: Argument) -> bool:
    """The constants of a whole layer, such as attention, are derived from its arguments."""
    is_own = op.was_given(argument.value) and argument.value != argument.default
    return is_own and not argument.structural and op.kind not in kinds.PRODUCT


def _may_replace(argument: Argument, constant: float) -> bool:
    """An index may be zero. A divisor or a stride of zero kills the process."""
    return bool(constant) or type(argument.value) is float or argument.name in _POSITIONS


def _tensor(case: Case) -> Diagnosis | None:
    """Put the graph's constant in place of a tensor that PyTorch computes from the input."""
    reference = case.reference
    # With 0 or 1 in a tensor's place, the graph may as well be ignoring that tensor.
    telling = {
        n: v for n, v in case.constants.items() if is_float(v) and not np.isin(v, (0, 1)).all()
    }
    trials = (
        (op, name, label, shaped_like(constant, found).astype(found.dtype))
        for op in reversed(reference.computing(case.finding.ops))
        for name in op.outputs
        if op.call is None or name in op.call.results
        if (found := reference.prints.get(name)) and family(found.dtype) == "float"
        for label, constant in telling.items()
        if constant.size == found.size
    )
    for op, name, label, constant in islice(trials, _TRIALS):
        if case.reproduces(case.run_reference(given={name: constant})):
            return Diagnosis(
                "frozen-value",
                f"PyTorch computes {call_name(op)} from the input here, where the graph holds the "
                f"constant {label!r}. With that constant, PyTorch gives the graph's result.",
                advice="Keep the value in sight of the exporter (no .data or numpy()), and export "
                "again.",
                place=reference.place(op),
            )
    return None
