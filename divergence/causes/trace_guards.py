"""What tracing could have frozen, for causes that must not mistake it for their own."""

from divergence.causes.case import Case
from divergence.causes.cause import Need
from divergence.causes.messages import Evidence
from divergence.graph.products import is_foreign
from divergence.program.program import Op
from divergence.search.locations import place_of_region


def could_be_frozen(case: Case) -> bool:
    """Tell whether tracing could have frozen a size or a branch in this region."""
    if case.stage != "export":
        return False
    sizes_vary = case.has_dynamic_axes or bool(case.baseline.reads)
    resized = sizes_vary and case.local.difference.kind == "shape"
    return case.may_hold_sizes or resized or could_be_branch(case)


def is_one_call(case: Case) -> bool:
    """Tell whether all that the baseline computes here comes from one call, or one node."""
    program, ops = case.baseline, case.region.ops

    def origin(op: Op) -> object:
        return (op.call or program.place(op).source or op) if program.has_calls else op

    return len(set(map(origin, program.computing(ops) or program.working(ops)))) <= 1


def cannot_be_frozen(case: Case) -> bool:
    """Tell whether tracing can be ruled out as the cause.

    It can if the exporter's metadata ties the nodes to this one call, if the node is a fused one
    (tracing makes none), or if there was nothing to freeze.
    """
    seen = case.baseline.place(case.region.op).source if case.region.op else None
    written = case.subject.place(case.region.node).source
    is_named = bool(seen and written and seen.text == written.text) and is_one_call(case)
    return is_named or is_foreign(case.region.node) or not could_be_frozen(case)


# A frozen branch or number would be "fixed" for this input alone.
NOT_FROZEN = Need(cannot_be_frozen, "tracing may have frozen a choice here")


def could_be_branch(case: Case) -> bool:
    """Tell whether the module's own code read a tensor's value, outside this very call."""
    place = place_of_region(case.search, case.region)
    return any(
        read.explicit or read.place.source != place.source or isinstance(read.value, bool)
        for read in case.baseline.reads
        if read.place.source and read.place.module == place.module
    )


def tracing_hint(case: Case) -> Evidence | None:
    words = " If a size decides whether or how often that runs, tracing froze it for the example."
    return Evidence(words) if case.stage == "export" and case.may_hold_sizes else None
