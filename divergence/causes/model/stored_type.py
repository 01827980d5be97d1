"""`stored-type`: the file does not load. It stores a wrong shape or type, or mixes types."""

from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, Need, Remedy, cause
from divergence.causes.messages import Evidence
from divergence.graph.mixed_types import Mismatch, mismatches
from divergence.graph.stored_types import first_contradiction
from divergence.rewriter.casts import with_casts
from divergence.rewriter.patch import Patch

_NOT_LOADED = Need(
    lambda case: (
        case.local.raised and case.local.difference.failure is case.result.stage.subject.failure
    ),
    "it is not what keeps the file from loading",
)


@cause(_NOT_LOADED)
def stored_type(case: Case) -> Diagnosis | None:
    model = case.search.graphs[1].model
    mixed = mismatches(model)
    if mixed and mixed[0].node.path == case.region.node.path:
        return _mixes_types(mixed)
    found = first_contradiction(model)
    if found is None:
        return None
    template = (
        "It gives {found.inferred}, where the file stores {found.stored} for {found.value!r}."
    )
    remedy = Remedy("drop the stored shapes and types", Patch(infers_types=True))
    return Diagnosis("stored-type", Evidence(template, found=found), (remedy,))


def _mixes_types(found: list[Mismatch]) -> Diagnosis:
    template = "Its inputs must have one type, but {first.inputs}."
    todo = f"put {found[0].cure} before it"
    if later := len({each.node for each in found}) - 1:
        template += " Later nodes mix types too: {later} of them."
        todo += ", and Casts before those others"
    remedy = Remedy(todo, with_casts(found), gist="give it a Cast")
    return Diagnosis("stored-type", Evidence(template, first=found[0], later=later), (remedy,))
