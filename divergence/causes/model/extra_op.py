"""`extra-op`: the subject had the right value, and then computed something more."""

from functools import partial

from divergence.causes.case import Case, once_per_case
from divergence.causes.cause import Diagnosis, Need, Remedy, cause
from divergence.causes.messages import Evidence, call_name, show
from divergence.causes.runner import Edit, first_to_agree
from divergence.causes.trace_guards import could_be_frozen, tracing_hint
from divergence.numerics.dtypes import is_float
from divergence.program.op_types import LAYOUT, kind_of
from divergence.program.program import Op, boundary
from divergence.rewriter.patch import Patch, passing_on

_RESCALING = ("add", "sub", "mul", "div")


@cause(Need(lambda case: case.region.extra, "the mapper found no surplus node"))
def extra_op(case: Case) -> Diagnosis | None:
    extra, before = _surplus(case), _inputs(case)
    if not extra:
        return None
    # One arm of a Where is the whole answer for an input that never takes the other.
    if not _right_before(case) and any(case.agrees(case.subject_value(name)) for name in before):
        return None
    ops = list(dict.fromkeys(map(call_name, extra)))[:6]
    text = "Nothing in {baseline} corresponds to {ops:join}: the value before it is already right."
    words = Evidence(
        text + "{twice}{hint}", ops=ops, twice=_preprocesses(case, before), hint=tracing_hint(case)
    )
    return Diagnosis("extra-op", words, () if could_be_frozen(case) else taking_out(case))


def taking_out(case: Case) -> tuple[Remedy, ...]:
    """Return the patch without the surplus nodes, if the value before them is always right."""
    extra, value = _surplus(case), _right_before(case)
    if not (extra and value and case.graph):
        return ()
    patch = Patch({extra[-1].path: passing_on(value)}, infers_types=case.local.changes_form)
    return (Remedy(f"take {show([op.label for op in extra])} out", patch, gist="take it out"),)


def _surplus(case: Case) -> list[Op]:
    return [op for op in case.region.extra if case.subject.depends_on_input(op)]


def _inputs(case: Case) -> list[str]:
    return [name for name in boundary(case.region.extra) if name in case.subject.input_dependent]


@once_per_case
def _right_before(case: Case) -> str | None:
    """Return the input of the surplus nodes that is already the right result, if one is."""
    return first_to_agree(case, (Edit(partial(str, name), stops_at=name) for name in _inputs(case)))


def _preprocesses(case: Case, before: list[str]) -> Evidence | None:
    """Warn that preprocessing may be done twice, if the surplus nodes rescale a model input."""
    program = case.subject
    ops = program.working([*program.ancestors(before), *case.region.extra])
    read = boundary(program.ancestors(before) or case.region.extra)
    inputs = [name for name in read if name in program.feeds]
    is_data = len(inputs) == 1 and is_float(program.feeds[inputs[0]])
    only_rescale = all(kind_of(op.op_type) in _RESCALING or op.op_type in LAYOUT for op in ops)
    if not (is_data and only_rescale):
        return None
    template = (
        " They preprocess the input {name!r}. If {baseline} gets it ready to use, that is done "
        "twice: feed {subject} the raw input, or take them out."
    )
    return Evidence(template, name=inputs[0])
