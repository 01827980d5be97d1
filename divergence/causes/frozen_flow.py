"""`frozen-value`: tracing kept one branch, or one count of a loop's turns."""

from __future__ import annotations

from divergence.bisector.rungs import ModuleRung
from divergence.causes.case import Case, Diagnosis
from divergence.causes.wording import call_name
from divergence.graph.program import Program, Read
from divergence.numerics.fingerprint import Fingerprint

_BRANCHES = 4


def explain(case: Case) -> Diagnosis | None:
    return (_branch(case) or _loop(case)) if case.stage == "export" else None


def _branch(case: Case) -> Diagnosis | None:
    branches = [read for read in case.reads if isinstance(read.value, bool)]
    for read in branches[:_BRANCHES]:
        if _other_way_reproduces(case, read):
            return Diagnosis(
                "frozen-value",
                f"The condition at {read.place.source or 'a branch'} is {read.value} for this "
                "input. The graph holds only the other branch, the one that the export's example "
                "took: PyTorch gives the graph's result when it is made to take it.",
                advice="Write the branch with torch.where or torch.cond, and export again.",
                place=read.place,
            )
    return None


def _other_way_reproduces(case: Case, read: Read) -> bool:
    """Run the module again with one `if tensor:` answered the other way."""
    from divergence.eager.trace import trace

    rung, found = case.outcome.stride.plain, Fingerprint.of(case.evidence.actual)
    assert isinstance(rung, ModuleRung)
    if found is None:
        return False

    def computes_it(program: Program) -> bool:
        later = [name for op in program.ops[read.position :] for name in op.outputs]
        prints = filter(None, map(program.prints.get, [*program.outputs, *later]))
        return any(each.distance(found) <= 2 * case.finding.allowed for each in prints)

    answers = {case.reference.reads.index(read): not read.value}
    try:
        other = trace(rung.module, rung.call, rung.names, answers=answers)
    except Exception:  # the other branch may well raise on this input
        return False
    return computes_it(other) and not computes_it(case.reference)


def _loop(case: Case) -> Diagnosis | None:
    """The ops that the graph lacks are further turns of a line whose first turns it does have."""
    program, missing, op = case.reference, case.finding.missing, case.finding.op
    if not missing or not op or not (case.has_dynamic_axes or program.reads):
        return None
    place = program.place(op)
    turns = [each for each in program.ops if each.kind == op.kind and program.place(each) == place]
    kept = [t for t in turns if t.outputs[0] in case.search.matched and t not in missing]
    enough = 1 if program.reads else 2
    if place.source is None or len(kept) < enough or kept[-1].index > missing[0].index:
        return None
    count = len({each.call or each for each in turns})
    return Diagnosis(
        "frozen-value",
        f"{call_name(op)} runs {count} times here for this input. Tracing unrolled the loop "
        "for the export's example: without the later turns, PyTorch gives the graph's result.",
        advice="Use a tensor op over the whole axis, or a scripted loop, and export again.",
    )
