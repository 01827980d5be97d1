"""`frozen-value`: tracing kept one branch, or one index that Python read."""

from __future__ import annotations

import traceback
from functools import partial
from typing import TYPE_CHECKING, Any

from divergence import budgets
from divergence.causes.case import Case
from divergence.causes.cause import AN_EXPORT, Diagnosis, cause
from divergence.causes.messages import Evidence
from divergence.causes.tracing.dependence import holds_this_path
from divergence.comparison.agreement import Agreement
from divergence.errors import MachineError
from divergence.numerics.compare import Failure
from divergence.numerics.fingerprint import Fingerprint
from divergence.program.program import Program, Read, Source
from divergence.safety import attempt

if TYPE_CHECKING:
    from divergence.pytorch.tracing.program import EagerProgram

_FAR = 1e9
_AS_TENSOR_OPS = "Write the branch with torch.where or torch.cond, and export again."


@cause(AN_EXPORT)
def frozen_branch(case: Case) -> Diagnosis | None:
    return _branch(case, bool) or _guard(case)


@cause(AN_EXPORT)
def frozen_index(case: Case) -> Diagnosis | None:
    return _branch(case, int) or _branch(case, float)


def _branch(case: Case, kind: type) -> Diagnosis | None:
    """Rerun the module with other answers to its reads of this `kind`, until the graph agrees."""
    reads = [read for read in case.reads if type(read.value) is kind]
    reads.sort(key=lambda read: not read.explicit)
    later = case.later_conditions if kind is bool else []
    latest = reads[: budgets.MODULE_RERUNS] + later[: budgets.MODULE_RERUNS]
    trials = [(read, answer) for read in latest for answer in _other_answers(case, read.value)]
    for read, answer in trials[: 2 * budgets.MODULE_RERUNS]:
        if not _other_way_reproduces(case, read, answer):
            continue
        if isinstance(answer, bool):
            return _blame_condition(case, read)
        if isinstance(answer, float):
            template = (
                "Python reads {value:show} from a tensor at {line}, and that decides what runs. "
                "With {answer:show} instead, PyTorch takes the branch that the graph holds."
            )
            advice = _AS_TENSOR_OPS
        else:
            template = (
                "Python reads {value} from a tensor at {line}, and that decides what runs. With "
                "{answer} instead, PyTorch gives the graph's result, so tracing froze that."
            )
            advice = "Keep the value a tensor (no item() or int()), and export again."
        words = Evidence(
            template, line=read.place.source or "a branch", value=read.value, answer=answer
        )
        return Diagnosis("frozen-value", words, advice=advice, place=read.place)
    return None


def _blame_condition(case: Case, found: Read) -> Diagnosis:
    """Blame a condition that reproduces the graph, or an earlier one that does so too.

    Tracing may never have reached the later one: an `if` that drops a mask also skips a library's
    own test of that mask. The reruns cannot tell which it was, so both are named.
    """
    earliest: dict[Source | None, Read] = {}
    for read in case.baseline.reads[: case.baseline.reads.index(found)]:
        if type(read.value) is bool and read.place.source != found.place.source:
            earliest.setdefault(read.place.source, read)
    tried = list(earliest.values())[: budgets.MODULE_RERUNS]
    read = next((it for it in tried if _other_way_reproduces(case, it, not it.value)), found)
    template = (
        "The condition at {line} is {value} for this input. The graph holds only the other "
        "branch, the one that the export's example took: PyTorch gives the graph's result "
        "when it is made to take it. The graph is right only for inputs that take it."
    )
    if read is not found:
        template += " Turning the later condition at {later} gives that result too."
    line, later = (each.place.source or "a branch" for each in (read, found))
    words = Evidence(template, line=line, value=read.value, later=later)
    return Diagnosis("frozen-value", words, advice=_AS_TENSOR_OPS, place=read.place)


def _other_answers(case: Case, value: Any) -> list[Any]:
    """Return the values that the export's example may have given for this read.

    For an integer, the likeliest are a size that the graph holds, a small index, or a neighbour.
    """
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):  # on the other side of any likely threshold
        return [each for each in (0.0, _FAR, -_FAR) if each != value]
    ours, theirs = (getattr(it, "shape", ()) for it in (case.tensors.expected, case.tensors.actual))
    held = [size for own, size in zip(ours, theirs, strict=False) if own == value]
    answers = dict.fromkeys((*held, 0, 1, value - 1, value + 1, 2))
    return [each for each in answers if value != each >= 0]


def _other_way_reproduces(case: Case, read: Read, answer: Any) -> bool:
    """Tell whether the module gives the graph's result once a read returns `answer`."""
    variant, found = case.result.stage.baseline, Fingerprint.of(case.tensors.actual)
    if found is None or variant.is_graph:
        return False

    before = {op.index for op in case.baseline.live if op.index < read.position}

    def computes_it(program: Program) -> bool:
        # What comes before the read is the same in both runs, but only one may make use of it.
        later = [name for op in program.live if op.index not in before for name in op.outputs]
        fingerprints = filter(None, map(program.fingerprints.get, [*program.outputs, *later]))
        return any(each.distance(found) <= 2 * case.local.tolerance for each in fingerprints)

    other = attempt(partial(_answered, case, read, answer))  # it may well raise on this input
    if other is None or holds_this_path(case, other, case.baseline.live):
        return False
    outputs = list(other.returned.values()), case.result.stage.subject.outputs
    after = Agreement(*outputs, case.result.run.acceptance.default)
    return case.is_removed_in(after) or (computes_it(other) and not computes_it(case.baseline))


def _guard(case: Case) -> Diagnosis | None:
    """Find a frozen branch that guarded the line on which the graph raises.

    PyTorch must raise on that line too, when it is made to take the other branch.
    """
    if not (isinstance(case.tensors.actual, Failure) and case.region.op):
        return None
    program, line = case.baseline, case.baseline.place(case.region.op).source
    # Where the graph has only the node that raises, it lacks the ops of any other line.
    lacked = [op for op in program.computing(case.region.ops) if program.place(op).source != line]
    if not (line and lacked) or len(case.subject.computing(case.region.nodes)) > 1:
        return None
    conditions = [it for it in case.reads if type(it.value) is bool]
    for read in conditions[: budgets.MODULE_RERUNS]:
        if read.position <= lacked[-1].index and _other_way_raises_at(case, read, line):
            template = (
                "The condition at {condition} is {value} for this input. When PyTorch is made to "
                "take the other branch, it raises at {line}, as the graph does. Tracing keeps only "
                "the branch that the export's example took."
            )
            words = Evidence(template, condition=read.place.source, value=read.value, line=line)
            return Diagnosis("frozen-value", words, advice=_AS_TENSOR_OPS, place=read.place)
    return None


def _other_way_raises_at(case: Case, read: Read, line: Source) -> bool:
    try:
        _answered(case, read, not read.value)
    except (MachineError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        return any((each.filename, each.lineno) == (line.file, line.line) for each in frames)
    return False


def _answered(case: Case, read: Read, answer: Any) -> EagerProgram:
    """Run the module again with one `if tensor:` or `item()` answered otherwise."""
    from divergence.pytorch.tracing.trace import trace

    variant, answers = case.result.stage.baseline, {case.baseline.reads.index(read): answer}
    assert not variant.is_graph
    call, names = variant.given, variant.names
    return trace(variant.module, call, names, answers=answers, original=case.baseline)
