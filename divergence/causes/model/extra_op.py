"""`extra-op`: the subject had the right value, and then computed something more."""

from functools import partial

from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, Need, Remedy, cause
from divergence.causes.messages import Evidence, call_name, show
from divergence.causes.runner import Edit, first_to_agree
from divergence.causes.trace_guards import could_be_frozen, tracing_hint
from divergence.numerics.dtypes import is_float
from divergence.program.op_types import LAYOUT, kind_of
from divergence.program.program import boundary
from divergence.rewriter.patch import Patch, passing_on

_RESCALING = ("add", "sub", "mul", "div")


@cause(Need(lambda case: case.region.extra, "the mapper found no surplus node"))
def extra_op(case: Case) -> Diagnosis | None:
    extra = [op for op in case.region.extra if case.subject.depends_on_input(op)]
    before = [name for name in boundary(case.region.extra) if name in case.subject.input_dependent]
    if not extra:
        return None
    always = first_to_agree(case, (Edit(partial(str, name), stops_at=name) for name in before))
    # One arm of a Where is the whole answer for an input that never takes the other.
    if not always and any(case.agrees(case.subject_value(name)) for name in before):
        return None
    ops = list(dict.fromkeys(map(call_name, extra)))[:6]
    text = "Nothing in {baseline} corresponds to {ops:join}: the value before it is already right."
    words = Evidence(
        text + "{twice}{hint}", ops=ops, twice=_preprocesses(case, before), hint=tracing_hint(case)
    )
    remedies: tuple[Remedy, ...] = ()
    if always and case.graph and not could_be_frozen(case):
        patch = Patch({extra[-1].path: passing_on(always)})
        remedies = (
            Remedy(f"take {show([op.label for op in extra])} out", patch, gist="take it out"),
        )
    return Diagnosis("extra-op", words, remedies)


def _preprocesses(case: Case, before: list[str]) -> Evidence | None:
    """Say so if the surplus nodes rescale an input, as it is or as the baseline has rescaled it."""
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
