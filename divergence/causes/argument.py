"""`attribute` between two modules: a torch op agrees with another value of an argument."""

from __future__ import annotations

from itertools import islice
from typing import Any

from divergence.causes.case import Case, Diagnosis, recorded
from divergence.causes.legal_values import hints, is_safe
from divergence.causes.wording import call_name, show
from divergence.graph import kinds

_TRIALS = 100


def explain(case: Case) -> Diagnosis | None:
    if case.finding.missing:  # an argument could only make up for the lost op
        return None
    likely = hints(case)
    trials = (
        (op, argument, value)
        for op in recorded(case.candidate, case.finding.nodes)
        if op.kind not in kinds.PRODUCT
        for argument in op.arguments()
        if op.can_set(argument)
        for value in _alternatives(argument.value, likely)
        if not argument.structural or is_safe(argument.name, value)
    )
    for op, argument, value in islice(trials, _TRIALS):
        if case.agrees(case.run_candidate({op: op.with_argument(argument.name, value)})):
            words = (
                f"{call_name(op)} runs with {argument.name}={show(argument.value)}; with "
                f"{show(value)} both sides agree."
            )
            advice = "Change that argument."
            return Diagnosis("attribute", words, advice=advice, place=op.place, node=op)
    return None


def _alternatives(value: Any, likely: list[Any]) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    others: list[Any] = []
    if value is None or isinstance(value, int):
        others = [0, 1]
    elif isinstance(value, str):
        others = ["none", "tanh"]
    if isinstance(value, int | float | str | list):
        others += [hint for hint in likely if type(hint) is type(value)]
    return [other for other in others if other != value]
