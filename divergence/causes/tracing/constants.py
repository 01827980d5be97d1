"""`frozen-value`: tracing kept a number or a tensor that this input changes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from divergence.causes.case import Case, Side, torch_ops_of
from divergence.causes.cause import AN_EXPORT, Diagnosis, Proposals, proposes
from divergence.causes.messages import Evidence, call_name
from divergence.causes.runner import Edit
from divergence.causes.stored.patch import first_reader
from divergence.causes.tracing.dependence import changes_with, decider, same_ops
from divergence.numerics.dtypes import family, is_float
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.values import shaped_like
from divergence.program.op_types import MATMUL_LIKE, kind_of
from divergence.program.program import Op, Program, Read

if TYPE_CHECKING:
    from divergence.pytorch.tracing.ops import Argument, EagerOp

_KEEP = "Keep the value a tensor (no item(), int() or float()), and export again."
_AS_A_TENSOR = "Compute the number as a tensor, or pass it in as one, and export again."
_ONLY_THAT = "The graph is right only for inputs that give that number."


@proposes(AN_EXPORT, topic="values that tracing froze")
def frozen_number(case: Case) -> Proposals:
    """Try each of the graph's constants in place of a Python number that a torch op was given."""
    for op, argument, constant in _trials(case):
        if constant == argument.default and not _read_of(case, argument):
            continue  # then the argument was ignored, not frozen
        changed = op.with_argument(argument.name, constant)
        wording = partial(_if_it_varies, case, op, argument, constant)
        yield Edit(wording, {op: changed}, side=Side.BASELINE)


def _read_of(case: Case, argument: Argument) -> Read | None:
    """Return where Python read an argument's value from a tensor, if it did."""
    numbers = (each for each in case.reads if type(each.value) is not bool)
    return next((each for each in numbers if each.value == argument.value), None)


def _if_it_varies(case: Case, op: EagerOp, argument: Argument, constant: float) -> Diagnosis | None:
    if (holder := _holder(case, op, argument, constant)) is None:
        return None
    read = _read_of(case, argument)
    source = None if read else decider(case, partial(_numbers, case, op, argument.name))
    if not (read or source):
        return None  # it is the same for other inputs, and so merely wrong
    template = (
        "{call} gets the Python number {now:show}{origin}. The graph holds the constant "
        "{was:show} in {name!r}, with which PyTorch gives the graph's result. {only}"
    )
    words = Evidence(
        template,
        call=call_name(op),
        now=argument.value,
        origin=f", read from a tensor at {read.place.source}" if read else None,
        name=holder,
        was=constant,
        only=changes_with(source) if source else _ONLY_THAT,
    )
    return Diagnosis("frozen-value", words, advice=_KEEP if read else _AS_A_TENSOR, place=op.place)


def _holder(case: Case, op: EagerOp, argument: Argument, constant: float) -> str | None:
    """Name the constant that has an argument's role in the graph.

    An unrelated number may only switch off an op that the graph does not have at all.
    """
    for name, value in case.constants.items():
        if value.size == 1 and value.item() == constant:
            reader = first_reader(case, name)
            if reader and kind_of(reader.op_type) == kind_of(op.op_type):
                return name
            own = np.asarray(argument.value).astype(value.dtype).reshape(value.shape)
            if case.agrees(case.run_subject(given={name: own})):
                return name
    return None


def _numbers(case: Case, op: EagerOp, name: str, program: Program) -> object:
    """Return an argument's values in some run. A run that skips the line has not changed them."""
    ops = same_ops(case, program, op) or same_ops(case, case.baseline, op)
    return {repr(each.argument(name)) for each in torch_ops_of(program, ops)}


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
                others = constants
            elif _could_come_from_python(op, argument):
                others = list(filter(None, constants))  # zero would only drop the term
            else:
                continue
            yield from ((op, argument, each) for each in dict.fromkeys(others) if each != value)


def _could_come_from_python(op: EagerOp, argument: Argument) -> bool:
    """Tell whether an argument could be a number that the user's code computed.

    A whole layer, such as attention, is left out: its constants are derived from its arguments.
    """
    is_own = op.was_given(argument.value) and argument.value != argument.default
    return is_own and not argument.structural and op.op_type not in MATMUL_LIKE


@proposes(AN_EXPORT)
def frozen_result(case: Case) -> Proposals:
    """Try each of the graph's constants in place of a tensor that PyTorch computes."""
    # With 0 or 1 in a tensor's place, the graph may as well be ignoring that tensor.
    distinctive = {
        n: v for n, v in case.constants.items() if is_float(v) and not np.isin(v, (0, 1)).all()
    }
    for op, name, found in _float_results(case):
        for label, constant in distinctive.items():
            if constant.size == found.size:
                given = {name: shaped_like(constant, found).astype(found.dtype)}
                wording = partial(_held_constant, case, op, label)
                yield Edit(wording, values=given, side=Side.BASELINE, is_guess=False)


def _float_results(case: Case) -> Iterator[tuple[Op, str, Fingerprint]]:
    """Yield the floats that the user's calls return in the region, the latest first."""
    baseline = case.baseline
    for op in reversed(baseline.computing(case.region.ops)):
        for name in op.outputs:
            found, is_returned = (
                baseline.fingerprints.get(name),
                not op.call or name in op.call.results,
            )
            if is_returned and found and family(found.dtype) == "float":
                yield op, name, found


def _held_constant(case: Case, op: Op, label: str) -> Diagnosis:
    template = (
        "PyTorch computes {call} from the input here, where the graph holds the constant "
        "{name!r}. With that constant, PyTorch gives the graph's result."
        " The graph is right only for inputs that give it."
    )
    words = Evidence(template, call=call_name(op), name=label)
    advice = "Keep the value a traced tensor (no .data or numpy()), and export again."
    return Diagnosis("frozen-value", words, advice=advice, place=case.baseline.place(op))
