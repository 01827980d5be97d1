"""Each node's figures, and the nodes that have none."""

from __future__ import annotations

from collections.abc import Iterator

from divergence.bisector.outcome import Outcome
from divergence.bisector.places import owners
from divergence.bisector.search import Search
from divergence.graph.program import in_order
from divergence.report.data import Row, Unchecked


def unchecked(search: Search) -> list[Unchecked]:
    return [Unchecked(op.label, search.unchecked[op]) for op in in_order(search.unchecked)]


def rows(outcomes: list[Outcome]) -> Iterator[Row]:
    count = 0
    for step, outcome in enumerate(outcomes):
        if (search := outcome.search) is None:
            continue
        program, modules = search.candidate, owners(search)
        ops = [op for op in program.ops if op.kind != "Constant"]
        numbers = {op: count + at for at, op in enumerate(ops)}
        count += len(ops)
        for op in ops:
            feeding = (numbers.get(program.producer[n]) for n in op.inputs if n in program.producer)
            yield Row(
                step,
                search.stage,
                op.label,
                op.kind,
                op.path,
                modules[op],
                search.own.get(op),
                search.accumulated.get(op),
                tuple(row for row in feeding if row is not None),
            )
