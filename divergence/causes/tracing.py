"""What tracing could have frozen, for causes that must not mistake it for their own."""

from __future__ import annotations

from divergence.bisector.places import locate
from divergence.causes.case import Case


def could_be_frozen(case: Case) -> bool:
    if case.stage != "export":
        return False
    sizes_vary = case.has_dynamic_axes or bool(case.reference.reads)
    resized = sizes_vary and case.finding.difference.kind == "shape"
    return case.may_hold_sizes or resized or could_be_branch(case)


def could_be_branch(case: Case) -> bool:
    """Tell whether the module's own code read a tensor's value, outside this very call."""
    place = locate(case.search, case.finding)
    return any(
        read.explicit or read.place.source != place.source or isinstance(read.value, bool)
        for read in case.reference.reads
        if read.place.source and read.place.module == place.module
    )


def tracing_hint(case: Case) -> str:
    if case.stage != "export" or not case.may_hold_sizes:
        return ""
    return " If a size decides whether or how often that runs, tracing froze it for the example."
