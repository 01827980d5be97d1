"""`frozen-value`: the module's code depends on a shape, and the graph holds one outcome."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from numbers import Number

from divergence.causes.case import Case, Diagnosis
from divergence.causes.resize import agreeing_run
from divergence.causes.wording import call_name
from divergence.graph import kinds
from divergence.graph.program import Call, Op, Place, Program, boundary


def explain(case: Case) -> Diagnosis | None:
    if case.stage != "export" or not case.may_hold_sizes:
        return None
    if (run := agreeing_run(case)) is None:
        return None
    sizes, other = run
    if _takes_other_path(case, other):
        return Diagnosis(
            "frozen-value",
            "A size decides what PyTorch runs here, or how often, and the graph holds one path. "
            f"With {sizes}, PyTorch takes that path, and the outputs agree.",
            advice="Write it without a Python branch or loop on the size (or script it), and "
            "export again.",
        )
    if case.finding.op and _passes_other_numbers(case, other) and not _reads_a_shape(case):
        return Diagnosis(
            "frozen-value",
            f"PyTorch works out an argument of {call_name(case.finding.op)} from a size, where the "
            f"graph holds a constant. With {sizes}, the outputs agree.",
            advice="Do not turn sizes into Python ints (no int() or len()), and export again.",
        )
    return None


def _calls(program: Program, ops: Iterable[Op]) -> dict[Call, tuple[str, Place]]:
    """Torch picks its own ops by size too, so only the user's calls tell of their branches."""
    return {op.call: (op.call.name, program.place(op)) for op in program.working(ops) if op.call}


def _takes_other_path(case: Case, other: Program) -> bool:
    program = case.reference
    now, then = (Counter(_calls(each, each.live).values()) for each in (program, other))
    if case.finding.extra or case.finding.op is None:
        return bool(then - now)
    ops = case.finding.missing or case.finding.ops
    return any(now[call] != then[call] for call in _calls(program, ops).values()) or any(
        place.module == program.place(case.finding.op).module for _, place in then - now
    )


def _passes_other_numbers(case: Case, other: Program) -> bool:
    from divergence.eager.ops import flat

    then = [(key, flat(call.template, Number)) for call, key in _calls(other, other.live).items()]
    now = _calls(case.reference, case.finding.ops).items()
    return any((key, flat(call.template, Number)) not in then for call, key in now)


def _reads_a_shape(case: Case) -> bool:
    """Tell whether the nodes could follow a size; if they do so wrongly, nothing is frozen."""
    program = case.candidate
    static = [name for name in boundary(case.finding.nodes) if name not in program.dynamic]
    return any(op.kind in kinds.SHAPE_ONLY for op in program.ancestors(static))
