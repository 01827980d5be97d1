"""`translation`, where the nodes compute the torch call as if one argument had not been given."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

from divergence.causes.case import Case, Diagnosis
from divergence.causes.wording import call_name, example, show

if TYPE_CHECKING:
    from divergence.eager.ops import Argument, EagerOp

_CALLS = 3
_OPS = 8


def explain(case: Case) -> Diagnosis | None:
    if case.stage != "export":
        return None
    ops = [op for op in case.torch_ops if not case.reference.is_alias(op)]
    return _of_a_call(case, ops) or _of_an_op(case, ops)


def _of_a_call(case: Case, ops: list[EagerOp]) -> Diagnosis | None:
    from divergence.eager.rerun import without_each_option

    made = {name for op in case.finding.ops for name in op.outputs}
    last_ops = {op.call: op for op in ops if op.call}
    for call, op in list(last_ops.items())[-_CALLS:]:
        for argument, results in without_each_option(call, case.search.values.get):
            given = {name: value for name, value in results.items() if name in made}
            if given and case.reproduces(case.run_reference(given=given)):
                return _ignored(case, op, argument)
    return None


def _of_an_op(case: Case, ops: list[EagerOp]) -> Diagnosis | None:
    for op in ops[-_OPS:]:
        for argument in op.arguments():
            if argument.default is inspect.Parameter.empty or argument.value == argument.default:
                continue
            changed = op.with_argument(argument.name, argument.default)
            if case.reproduces(case.run_reference({op: changed})):
                return _ignored(case, op, argument)
    return None


def _ignored(case: Case, op: EagerOp, argument: Argument) -> Diagnosis:
    plain = isinstance(argument.value, int | float | str | list | tuple)
    given = f"{argument.name}={show(argument.value)}" if plain else argument.name
    return Diagnosis(
        "translation",
        f"The export ignores {given}: {call_name(op)} gives the graph's result without "
        f"it.{example(case)}",
        advice="Write that argument's effect out with other ops, or try the other exporter.",
        place=op.place,
    )
