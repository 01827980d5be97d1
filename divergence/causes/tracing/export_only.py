"""`frozen-value`: the module asks whether it is being exported, and then runs other code."""

from divergence import budgets
from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import AN_EXPORT, Diagnosis, cause
from divergence.causes.messages import Evidence
from divergence.causes.model.extra_op import taking_out
from divergence.causes.runner import CouldNotRunError, under_change
from divergence.comparison.agreement import Agreement
from divergence.program.program import Place, Source
from divergence.safety import attempt
from divergence.search.locations import place_of_region


@cause(AN_EXPORT, topic="code that runs only while exporting")
def export_only(case: Case) -> Diagnosis | None:
    asked, after = _at_every_line(case)
    if after is None:
        raise CouldNotRunError
    if not asked or not case.is_removed_in(after):
        return None
    place = place_of_region(case.search, case.region)
    here = place.source or Source("", 0, "")
    nearest = sorted(asked, key=lambda each: (each.file != here.file, abs(each.line - here.line)))
    tried = nearest[: budgets.MODULE_RERUNS]
    alone = (line for line in tried if case.is_removed_in(_told(case, {}, line)))
    line = nearest[0] if len(asked) == 1 else next(alone, None)
    template = (
        "The module asks {flag}() at {line}, and runs other code while it is exported. PyTorch "
        "gives the graph's result when that is answered yes."
    )
    words = Evidence(template, flag=asked[line or nearest[0]], line=line or "several lines")
    advice = "Make the code for export compute the same as the other, and export again."
    place = Place(place.module, line or place.source)
    return Diagnosis("frozen-value", words, taking_out(case), advice, place)


@once_per_search
def _at_every_line(case: Case) -> tuple[dict[Source, str], Agreement | None]:
    asked: dict[Source, str] = {}
    return asked, _told(case, asked, None)


def _told(case: Case, asked: dict[Source, str], only: Source | None) -> Agreement | None:
    """Run the module while telling it that it is being exported: at every line, or `only` one."""
    from divergence.pytorch.export.flags import pretending_to_export

    # Code for export need not run eagerly.
    return attempt(lambda: under_change(case, lambda module: pretending_to_export(asked, only)))
